"""The runtime's own machine code: the step loop, the thread pool and the reader of arrays."""

import ctypes
import dataclasses
import functools
import os
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from fuseplan.errors import DeviceError
from fuseplan.runtime import binaries, devices
from fuseplan.runtime.locks import setup_lock

T = TypeVar("T")

FILES = ("table.ll", "arrays/describe.ll", "cpu/pool.ll")
FAMILIES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
EXPORTS = ("launch", "run_table", "skip_if_same", "stop_if_set", "describe", "run", "work")
IMPORTS = (
    *("PyThread_acquire_lock", "PyThread_release_lock", "PyTuple_Size", "PyTuple_GetItem"),
    *("PyObject_Type", "Py_DecRef", "PyErr_Clear", "PyBytes_FromStringAndSize", "Py_BuildValue"),
    *("PyBytes_AsString", "PyLong_AsUnsignedLongLongMask", "PyLong_FromLongLong"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "memcpy", "sched_yield"),
)
METH_O, METH_FASTCALL = 0x08, 0x80  # CPython's conventions for one argument, and for several

_loaded: list[Mapping[str, int]] = []


@functools.cache
def source() -> str:
    """For this host. It names the system, so that no other's binary is taken for it."""
    triple = devices.target_of(devices.CPU).triple
    family = FAMILIES.get(triple.split("-")[0], "other")
    files = (*FILES, f"cpu/pool_{family}.ll")
    return f"; For {triple}\n" + "".join((Path(__file__).parent / f).read_text() for f in files)


def binary(trusted: Mapping[str, bytes]) -> bytes:
    """It suits every processor of the host's family, so a plan file can carry it."""
    generic = dataclasses.replace(devices.target_of(devices.CPU), arch="generic", features="")
    return trusted.get(source()) or binaries.binary(source(), generic, counted=False)


def library(trusted: Mapping[str, bytes] = MappingProxyType({})) -> Mapping[str, int]:
    """The address of each function. `trusted` may hold the binary, by its source."""
    if _loaded:
        return _loaded[0]
    if os.name != "posix":
        raise DeviceError(f"fuseplan runs on a Unix, such as Linux, not {sys.platform}. Use WSL.")
    code = binary(trusted)  # the cache takes a file lock, which must not wait under LLVM's
    from fuseplan.runtime.cpu import compiler

    imports = {name: compiler.address_of(ctypes.pythonapi, name) for name in IMPORTS}
    with setup_lock:
        if not _loaded:
            _loaded.append(immortal(compiler.link(code, EXPORTS, imports)))
    return _loaded[0]


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _method(name: str, convention: int) -> _MethodDef:
    return immortal(_MethodDef(name.encode(), library()[name], convention, None))


def builtin(name: str, convention: int, data: bytes) -> Callable[..., object]:
    """One of our functions as a method of `data`. A call through ctypes takes ten times as long."""
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = kind(("PyCFunction_NewEx", ctypes.pythonapi))
    made: Callable[..., object] = new(ctypes.addressof(_method(name, convention)), data, None)
    return made


def immortal(thing: T) -> T:
    """Workers outlive the interpreter's teardown, and so must all that they touch."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def pack(words: Sequence[int]) -> bytes:
    """Signed words of 64 bits, as native code reads them."""
    return struct.pack(f"{len(words)}q", *words)


def unpack(words: bytes) -> tuple[int, ...]:
    return struct.unpack(f"{len(words) // 8}q", words)
