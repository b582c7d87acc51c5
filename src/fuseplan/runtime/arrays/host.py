"""NumPy arrays."""

import ctypes
from types import SimpleNamespace

import numpy as np

from fuseplan.dtypes import DType, NumPyArray
from fuseplan.layout import Shape, Strides, reach
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Framework, make_meta
from fuseplan.runtime.devices import CPU, Device

CACHE_LINE = 64

# An array's data pointer follows the object header; NumPy's C API fixes that. Reading it there
# is five times as fast as `array.ctypes.data`.
_DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


def address_of(array: NumPyArray) -> int:
    return _pointer_at(id(array) + _DATA_FIELD).value


class NumPy(Framework):
    name = "NumPy"

    def read(self, array: Array) -> tuple[int, ArrayMeta]:
        writable = array.flags.writeable
        meta = make_meta(self, array.shape, array.strides, array.dtype, CPU, writable, None, True)
        return address_of(array), meta

    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Array, int]:
        low, high = reach(shape, strides)
        memory = np.empty((high - low) * dtype.size + CACHE_LINE, np.uint8)
        base = address_of(memory)
        start = -low * dtype.size
        start += -(base + start) % CACHE_LINE
        steps = [stride * dtype.size for stride in strides]
        return np.ndarray(shape, dtype.numpy, memory, start, steps), base + start


NUMPY = NumPy()


def view_of(address: int, meta: ArrayMeta, owner: object = None) -> NumPyArray:
    """A NumPy array over this memory, with unsigned elements of the right size."""
    interface = {
        "version": 3,
        "data": (address or CACHE_LINE, False),  # an empty array may have no address
        "shape": meta.shape,
        "strides": tuple(stride * meta.dtype.size for stride in meta.strides),
        "typestr": f"u{meta.dtype.size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
