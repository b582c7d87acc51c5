"""Indices out of range. A kernel reports one in three words: the index, the size of its axis, and
a number for the check that found it. The size is inverted if negative indices do not wrap."""

import ctypes
from collections.abc import Mapping

from fuseplan.errors import IndexRangeError
from fuseplan.runtime import native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.steps import Launch

Fault = ctypes.c_int64 * 3
BYTES = ctypes.sizeof(Fault)
LABEL = 2  # the word that is never 0 in a report

_labels: dict[int, str] = {}
_on_gpus: dict[int, ctypes.Array[ctypes.c_int64]] = {}  # in host memory, by ordinal


def watching(launch: Launch, device: Device, slot: int, labels: Mapping[int, str]) -> Launch:
    """Takes the slots without that of the fault's address."""
    _labels.update(labels)

    def on_cpu(words: bytes, stream: int) -> None:
        fault = Fault()
        launch(_inserted(words, slot, ctypes.addressof(fault)), stream)
        if fault[LABEL]:
            raise _error(fault, "")

    if device == CPU:
        return on_cpu
    shared = fault_of(device.ordinal)

    def on_gpu(words: bytes, stream: int) -> None:
        if shared[LABEL] and not _is_capturing(device.ordinal, stream):
            _check(device.ordinal, " This call has not run.")
        launch(_inserted(words, slot, ctypes.addressof(shared)), stream)

    return on_gpu


def ignoring(launch: Launch, device: Device, slot: int) -> Launch:
    """The same for trials, whose made-up indices mean nothing."""
    unread = adapters.filled(BYTES, 0, device)

    def run(words: bytes, stream: int) -> None:
        launch(_inserted(words, slot, adapters.read("a fault", unread)[0]), stream)

    return run


def _inserted(words: bytes, slot: int, address: int) -> bytes:
    return words[: 8 * slot] + native.pack([address]) + words[8 * slot :]


def _is_capturing(ordinal: int, stream: int) -> bool:
    from fuseplan.runtime.cuda import driver, streams

    with driver.using(ordinal):
        return streams.is_capturing(stream)


def fault_of(ordinal: int) -> ctypes.Array[ctypes.c_int64]:
    from fuseplan.runtime.cuda import driver

    with setup_lock:
        if ordinal not in _on_gpus:
            address = driver.mapped_zeros(ordinal, BYTES)
            _on_gpus[ordinal] = Fault.from_address(address)
    return _on_gpus[ordinal]


def check_indices() -> None:
    """Wait for the GPUs, and raise IndexRangeError if a call has had an index out of range."""
    for ordinal in list(_on_gpus):
        _check(ordinal)


def _check(ordinal: int, more: str = "") -> None:
    from fuseplan.runtime.cuda import driver

    driver.synchronize(ordinal)  # or the report may be half written, or come again
    fault = _on_gpus[ordinal]
    if fault[LABEL]:
        error = _error(
            fault, f" An earlier call on cuda:{ordinal} had it, and its results are wrong.{more}"
        )
        fault[LABEL] = 0
        raise error


def _error(fault: ctypes.Array[ctypes.c_int64], more: str) -> IndexRangeError:
    index, size, label = fault
    low, high = (0, ~size - 1) if size < 0 else (-size, size - 1)
    return IndexRangeError(
        f"{_labels[label]}: the index {index} is out of range. Pass indices from {low} to"
        f" {high}.{more}"
    )
