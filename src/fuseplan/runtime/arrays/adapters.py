"""Finds an array's framework, and copies arrays to and from NumPy."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from fuseplan.dtypes import UINT8, NumPyArray
from fuseplan.errors import BindError
from fuseplan.layout import alignment_of
from fuseplan.runtime import native
from fuseplan.runtime.arrays.foreign import FOREIGN, DeviceArray, download
from fuseplan.runtime.arrays.host import NUMPY, address_of, view_of
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Framework, Pack, PackMeta, Seen
from fuseplan.runtime.devices import CPU, Device

MOST_DESCRIBED = 4096  # kinds of call that are known at sight

_by_type: dict[type, Framework] = {np.ndarray: NUMPY}
ARRAY_TYPES: set[type] = {np.ndarray}  # its keys
_described: dict[Hashable, PackMeta] = {}
_new = tuple.__new__  # a named tuple's own constructor takes twice as long


def framework_of(array: object) -> Framework | None:
    """The adapter for an array; None for anything else."""
    if framework := _by_type.get(type(array)):
        return framework
    framework = _find(array)
    if framework not in (None, FOREIGN):  # a foreign object may have the protocol by itself
        _by_type[type(array)] = framework
        ARRAY_TYPES.add(type(array))
    return framework


def _find(array: object) -> Framework | None:
    def is_a(module: str, kind: str) -> bool:
        return isinstance(array, getattr(sys.modules.get(module), kind, ()))

    if is_a("numpy.ma", "MaskedArray"):
        raise BindError("a masked array would lose its mask. Pass array.filled(value).")
    if isinstance(array, np.ndarray):
        return NUMPY
    if is_a("torch", "Tensor"):
        from fuseplan.runtime.arrays.pytorch import PYTORCH, check_class

        check_class(type(array))
        return PYTORCH
    if is_a("cupy", "ndarray"):
        from fuseplan.runtime.arrays.cupy_arrays import CUPY

        return CUPY
    if is_a("jax", "Array"):
        from fuseplan.runtime.arrays.jax_arrays import JAX

        return JAX
    if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
        return FOREIGN
    return None


def read(name: str, array: object) -> tuple[int, ArrayMeta]:
    """An array's address and metadata. `name` is how an error refers to it."""
    try:
        framework = _by_type.get(type(array)) or framework_of(array)
        if framework is None:
            raise BindError(
                f"it is a {type(array).__name__}. Pass an array: NumPy, PyTorch, CuPy, JAX, or"
                " anything with DLPack or the CUDA array interface."
            )
        return framework.read(array)
    except BindError as error:
        raise BindError(f"{name!r}: {error}") from error.__cause__


def read_all(
    arrays: tuple[Array, ...], names: Iterable[str], read: Callable[[str, Array], Seen] = read
) -> Pack:
    framework = _by_type.get(type(arrays[0])) if arrays else None
    described = framework and framework.describe(arrays)
    if described and (metas := _described.get((read, described[0]))):
        return _new(Pack, (metas, described[1], arrays, None))
    seen = list(map(read, names, arrays))
    metas = metas_of(tuple([(meta, address % 16) for address, meta in seen]))
    if described:
        if len(_described) >= MOST_DESCRIBED:
            _described.clear()
        _described[read, described[0]] = metas
    return _new(Pack, (metas, native.pack([address for address, _ in seen]), arrays, seen))


@functools.lru_cache(4096)
def metas_of(pairs: tuple[tuple[ArrayMeta, int], ...]) -> PackMeta:
    """From each array's metadata, with its address modulo 16."""
    alignments = (alignment_of(rest if meta.high else 0) for meta, rest in pairs)
    return PackMeta(tuple(meta for meta, _ in pairs), tuple(alignments))


def to_numpy(name: str, array: object) -> NumPyArray:
    """Any array in NumPy. A host array is viewed, and a GPU array is copied."""
    address, meta = read(name, array)
    if meta.device == CPU:
        return np.asarray(view_of(address, meta, owner=(array, address)).view(meta.dtype.numpy))
    return np.asarray(download(address, meta)[0])


def from_numpy(array: NumPyArray, device: Device) -> Array:
    """The array on a device, with the same strides, for any stream and with no framework's help."""
    if device == CPU:
        return array
    from fuseplan.runtime.cuda import driver

    _, meta = NUMPY.read(array)
    copy = DeviceArray(meta.shape, meta.strides, meta.dtype, device, any_stream=True)
    if array.size:
        source = address_of(array) + meta.low
        driver.upload(device.ordinal, copy.address + meta.low, source, meta.high - meta.low)
    return copy


def filled(size: int, byte: int, device: Device) -> Array:
    """An array of this many equal bytes, likewise."""
    if device == CPU:
        array = NUMPY.empty((size,), (1,), UINT8, device)[0]
        array.fill(byte)
        return array
    from fuseplan.runtime.cuda import driver

    array = DeviceArray((size,), (1,), UINT8, device, any_stream=True)
    driver.fill(device.ordinal, array.address, size, byte)
    return array
