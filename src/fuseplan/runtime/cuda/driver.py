"""The CUDA driver: devices, contexts, streams and memory."""

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from fuseplan.errors import DeviceError
from fuseplan.runtime.steps import LEGACY_STREAM, Target

RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

_started_in = os.getpid()


def check(result: tuple[Any, ...]) -> Any:
    """A driver call's value, or its status as an error."""
    if result[0]:
        raise failure(result[0])
    return result[1] if len(result) > 1 else None


def failure(status: cu.CUresult) -> DeviceError:
    if os.getpid() != _started_in:
        return DeviceError(
            "a forked process cannot use its parent's GPU. Start it with"
            " multiprocessing's 'spawn' method, or use the device 'cpu'."
        )
    text = cu.cuGetErrorString(status)[1] or b"no description"
    return DeviceError(f"the CUDA driver reports {status.name}: {text.decode()}.")


def start() -> str | None:
    """Initialize the driver. Returns why that failed, or None."""
    try:
        (status,) = cu.cuInit(0)
    except Exception:  # the loader's exceptions vary with its version
        return "no NVIDIA driver was found. Install one, or use the device 'cpu'."
    if status:
        return f"no GPU can be used: {failure(status)} Use the device 'cpu'."
    have, need = version() // 1000, cu.CUDA_VERSION // 1000
    if have < need:
        return (
            f"the NVIDIA driver supports CUDA {have}, but cuda-bindings is built for CUDA {need}."
            f" Update the driver, or install fuseplan's extra 'cu{have}'."
        )
    return None


def version() -> int:
    """The latest CUDA that the driver supports: 12030 for 12.3."""
    return int(check(cu.cuDriverGetVersion()))


@functools.cache
def entry_point(name: str) -> int:
    """The address of a driver function, as CUDA 12.0 declares it."""
    flags = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return int(check(cu.cuGetProcAddress(name.encode(), 12000, flags)))


@functools.cache
def device_count() -> int:
    return int(check(cu.cuDeviceGetCount()))


def attribute(ordinal: int, name: str) -> int:
    if ordinal >= device_count():
        raise DeviceError(f"there is no cuda:{ordinal}; this machine has {device_count()} GPU(s).")
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(key, check(cu.cuDeviceGet(ordinal)))))


@functools.cache
def describe(ordinal: int) -> Target:
    major, minor = (attribute(ordinal, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    cores = attribute(ordinal, "MULTIPROCESSOR_COUNT")
    shared = attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return Target("cuda", f"sm_{major}{minor}", cores, shared)


@functools.cache
def device_name(ordinal: int) -> str:
    name: bytes = check(cu.cuDeviceGetName(128, check(cu.cuDeviceGet(ordinal))))
    return name.split(b"\0")[0].decode()


def current_ordinal() -> int:
    """The GPU that "cuda" means: PyTorch's current one, or that of the thread's context."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def ordinal_of(address: int) -> int:
    key = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cu.cuPointerGetAttribute(key, address))) if address else current_ordinal()


@functools.cache
def context(ordinal: int) -> cu.CUcontext:
    """The primary context, which every framework shares."""
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(ordinal))))


@contextlib.contextmanager
def using(ordinal: int) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(context(ordinal)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """For a call that would otherwise spoil a stream capture that is under way elsewhere."""
    before = check(cu.cuThreadExchangeStreamCaptureMode(RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)


class Event:
    """A point in a stream."""

    def __init__(self, ordinal: int, *, timed: bool = False) -> None:
        self._ordinal = ordinal
        flags = 0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        with using(ordinal):
            self.handle = check(cu.cuEventCreate(flags))
        weakref.finalize(self, cu.cuEventDestroy, self.handle).atexit = False

    def record(self, stream: int) -> "Event":
        with using(self._ordinal):
            check(cu.cuEventRecord(self.handle, stream))
        return self

    def is_reached(self) -> bool:
        with beside_captures():
            return not cu.cuEventQuery(self.handle)[0]

    def seconds_since(self, earlier: "Event") -> float:
        check(cu.cuEventSynchronize(self.handle))
        return float(check(cu.cuEventElapsedTime(earlier.handle, self.handle))) / 1000


def order(ordinal: int, first: int, then: int) -> None:
    """Make later work on stream `then` wait for what is queued on `first`. The host goes on."""
    if (first or LEGACY_STREAM) != (then or LEGACY_STREAM):
        event = Event(ordinal).record(first)
        with using(ordinal):
            check(cu.cuStreamWaitEvent(then, event.handle, 0))


class Memory:
    """Device memory, for callers with no framework. It is freed with this object.

    With a stream, both happen in that stream's order. Without one, freeing waits for the device.
    """

    def __init__(self, ordinal: int, size: int, stream: int | None = None) -> None:
        self.ordinal, self.size = ordinal, size
        room = max(size, 1)
        with using(ordinal), beside_captures():
            found = cu.cuMemAlloc(room) if stream is None else cu.cuMemAllocAsync(room, stream)
            self.address = int(check(found))
        weakref.finalize(self, _free, ordinal, self.address, stream).atexit = False


def _free(ordinal: int, address: int, stream: int | None) -> None:
    # A forked child has no context.
    with contextlib.suppress(DeviceError), using(ordinal), beside_captures():
        check(cu.cuMemFree(address) if stream is None else cu.cuMemFreeAsync(address, stream))


def upload(ordinal: int, device: int, host: int, size: int) -> None:
    with using(ordinal):
        check(cu.cuMemcpyHtoD(device, host, size))
    finish(ordinal)  # the copy may still be in flight


def copy(ordinal: int, target: int, source: int, size: int, stream: int) -> None:
    with using(ordinal):
        check(cu.cuMemcpyDtoDAsync(target, source, size, stream))


def fill(ordinal: int, address: int, size: int, byte: int) -> None:
    """On the default stream."""
    with using(ordinal):
        check(cu.cuMemsetD8Async(address, byte, size, 0))


def finish(ordinal: int) -> None:
    """Wait for the default stream."""
    with using(ordinal):
        check(cu.cuStreamSynchronize(0))


def synchronize(ordinal: int) -> None:
    """Wait for all work on the device."""
    with using(ordinal):
        check(cu.cuCtxSynchronize())


def download(ordinal: int, host: int, device: int, size: int) -> None:
    synchronize(ordinal)
    with using(ordinal):
        check(cu.cuMemcpyDtoH(host, device, size))


def mapped_zeros(ordinal: int, size: int) -> int:
    """Host memory that kernels can write, at the same address. It is never freed."""
    with using(ordinal), beside_captures():
        address = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
    ctypes.memset(address, 0, size)
    return address
