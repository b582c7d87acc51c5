"""Executables for the handler of xla.ll, which XLA calls with a key.

XLA does not tell when it has dropped a program, so whatever is offered here stays loaded.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from pathlib import Path

from fuseplan.errors import UnsupportedError
from fuseplan.runtime import binaries, devices, faults, native
from fuseplan.runtime.cpu import compiler
from fuseplan.runtime.cpu.pool import shared_pool
from fuseplan.runtime.devices import CPU
from fuseplan.runtime.executable import Executable
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.steps import CPU_SCRATCH

LISTS = 256
ALIGNMENT = 256  # to which the handler rounds its memory's address


class Job(ctypes.Structure):
    _fields_ = (
        ("table", c_char_p),
        ("slots", c_char_p),
        ("count", c_int64),
        ("workspace_slot", c_int64),
        ("scratch", c_int64),
        ("fault_slot", c_int64),
        ("pool", c_void_p),
        ("set_current", c_void_p),
        ("context", c_void_p),
        ("message", c_char_p),
    )


class Entry(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        ("key", c_int64),
        ("count", c_int64),
        ("jobs", POINTER(POINTER(Job))),
    )


_offered: dict[int, object] = native.immortal({})  # by key, all that its entry points to
_loaded: list[Mapping[str, int]] = []


def _library() -> Mapping[str, int]:
    if not _loaded:
        source = Path(__file__).with_suffix(".ll").read_text()
        code = binaries.binary(source, devices.target_of(CPU), counted=False)
        libc = {
            name: compiler.address_of(ctypes.CDLL(None), name) for name in ("memcpy", "snprintf")
        }
        imports = libc | {"run_table": native.library()["run_table"]}
        link = functools.partial(compiler.link, code, ("handle", "entries", "version"), imports)
        with setup_lock:
            _loaded[:] = _loaded or [native.immortal(link())]
    return _loaded[0]


def handler(major: int, minor: int) -> Callable[[int], int]:
    """It reports this version of the interface."""
    (ctypes.c_int32 * 2).from_address(_library()["version"])[:] = [major, minor]
    return ctypes.CFUNCTYPE(c_void_p, c_void_p)(_library()["handle"])


def memory_size(executable: Executable) -> int:
    """The bytes of a call's last result."""
    size = executable.workspace_size + CPU_SCRATCH * (executable.device == CPU)
    return size + ALIGNMENT if size else 0


def offer(key: int, executables: Sequence[Executable], scalars: bytes) -> None:
    """For calls with this key, one executable for each device that may run them."""
    count = 1 if len(executables) == 1 else 1 + max(each.device.ordinal for each in executables)
    jobs = (POINTER(Job) * count)()
    for executable in executables:
        jobs[executable.device.ordinal % count] = ctypes.pointer(_job(executable, scalars))
    heads = (c_void_p * LISTS).from_address(_library()["entries"])
    with setup_lock:
        if key not in _offered:
            entry = Entry(heads[key % LISTS], key, count, jobs)
            _offered[key] = entry, executables
            heads[key % LISTS] = ctypes.addressof(entry)


def _job(executable: Executable, scalars: bytes) -> Job:
    signature, device = executable.signature, executable.device
    table, labels = executable.program.table, executable.program.labels
    if table is None:
        raise UnsupportedError(
            "the plan calls a library through Python, which XLA cannot wait for. Name its engine"
            " in exclude_engines."
        )
    job, fault = Job(table, workspace_slot=signature.workspace_slot), [0] * bool(labels)
    if device == CPU:
        places = " or ".join(dict.fromkeys(labels.values())).replace("%", "%%")
        message = f"fuseplan: the index %lld is out of range for the size %lld, in {places}."
        job.pool, job.scratch = shared_pool().with_own_workers(), CPU_SCRATCH
        job.fault_slot = signature.workspace_slot + 1 if labels else 0
    else:
        from fuseplan.runtime.cuda import driver

        message = "fuseplan could not launch a kernel: the CUDA driver reports the error %lld."
        job.set_current = driver.entry_point("cuCtxSetCurrent")
        job.context = int(driver.context(device.ordinal))
        fault = [ctypes.addressof(faults.fault_of(device.ordinal)) for _ in fault]
    arrays = native.pack([0] * (len(signature.inputs) + len(signature.outputs)))
    slots = arrays + scalars + native.pack([0, *fault]) + executable.fixed
    job.slots, job.count, job.message = slots, len(slots) // 8, message.encode()
    return job
