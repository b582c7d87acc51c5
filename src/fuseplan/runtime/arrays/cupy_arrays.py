"""CuPy arrays."""

from collections.abc import Hashable
from types import SimpleNamespace

import cupy

from fuseplan.dtypes import UINT8, DType
from fuseplan.layout import Shape, Strides, reach
from fuseplan.runtime import native
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Framework, make_meta
from fuseplan.runtime.devices import Device


class CuPy(Framework):
    name = "CuPy"

    def read(self, array: Array) -> tuple[int, ArrayMeta]:
        data = array.data
        device = Device("cuda", data.device_id)
        return data.ptr, make_meta(
            self, array.shape, array.strides, array.dtype, device, True, None, True
        )

    def describe(self, arrays: tuple[Array, ...]) -> tuple[Hashable, bytes] | None:
        if {*map(type, arrays)} != {cupy.ndarray}:
            return None
        memory = [x.data for x in arrays]
        addresses = [each.ptr for each in memory]
        facts = (
            (x.shape, x.strides, x.dtype, each.device_id, address % 16)
            for x, each, address in zip(arrays, memory, addresses, strict=True)
        )
        return tuple(facts), native.pack(addresses)

    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Array, int]:
        low, high = (offset * dtype.size for offset in reach(shape, strides))
        lead = -low + low % 256
        with cupy.cuda.Device(device.ordinal):
            memory = cupy.cuda.alloc(lead + high)
        first = memory + lead if lead else memory
        steps = tuple(stride * dtype.size for stride in strides)
        return cupy.ndarray(shape, dtype.numpy, first, steps), first.ptr

    def workspace(self, size: int, device: Device, stream: int | None) -> tuple[Array, int]:
        if stream is None or stream == self.current_stream(device):
            return self.empty((size,), (1,), UINT8, device)
        # The pool reuses freed memory in the order of the stream that it was taken on.
        with cupy.cuda.Device(device.ordinal), _wrapped(stream):
            return self.empty((size,), (1,), UINT8, device)

    def current_stream(self, device: Device) -> int:
        stream: int = cupy.cuda.get_current_stream(device.ordinal).ptr
        return stream


def _wrapped(stream: int) -> cupy.cuda.Stream:
    if hasattr(cupy.cuda.Stream, "from_external"):  # since CuPy 14
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
    return cupy.cuda.ExternalStream(stream)


CUPY = CuPy()
