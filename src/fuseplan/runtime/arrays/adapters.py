"""Finds an array's framework, and copies arrays to and from NumPy."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from fuseplan.dtypes import UINT8
from fuseplan.errors import BindError
from fuseplan.layout import alignment_of
from fuseplan.runtime import native
from fuseplan.runtime.arrays.foreign import FOREIGN, DeviceArray, download
from fuseplan.runtime.arrays.form import Array, Form, Forms, Framework, Pack, Seen
from fuseplan.runtime.arrays.host import NUMPY, address_of, view_of
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import CPU, Device

_by_type: dict[type, Framework] = {np.ndarray: NUMPY}
_described: LruCache[Hashable, Forms] = LruCache(4096)
_new = tuple.__new__  # a named tuple's own constructor takes twice as long


def framework_of(array: object) -> Framework | None:
    """The adapter for an array; None for anything else."""
    framework = _by_type.get(type(array)) or _find(array)
    if framework not in (None, FOREIGN):  # a foreign object may have the protocol by itself
        _by_type[type(array)] = framework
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


def read(name: str, array: object) -> tuple[int, Form]:
    """An array's address and form. `name` is how an error refers to it."""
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
    if described and (forms := _described.get((read, described[0]))):
        return _new(Pack, (forms, described[1], arrays, None))
    seen = list(map(read, names, arrays))
    forms = forms_of(tuple([(form, address % 16) for address, form in seen]))
    if described:
        _described.put((read, described[0]), forms)
    return _new(Pack, (forms, native.pack([address for address, _ in seen]), arrays, seen))


@functools.lru_cache(4096)
def forms_of(pairs: tuple[tuple[Form, int], ...]) -> Forms:
    """From each form, with its address modulo 16."""
    alignments = (alignment_of(rest if form.high else 0) for form, rest in pairs)
    return Forms(tuple(form for form, _ in pairs), tuple(alignments))


def to_numpy(name: str, array: object) -> np.ndarray[Any, Any]:
    """Any array in NumPy. A host array is viewed, and a GPU array is copied."""
    address, form = read(name, array)
    if form.device == CPU:
        return np.asarray(view_of(address, form, owner=(array, address)).view(form.dtype.numpy))
    return np.asarray(download(address, form)[0])


def from_numpy(array: np.ndarray[Any, Any], device: Device) -> Any:
    """The array on a device, with the same strides, for any stream and with no framework's help."""
    if device == CPU:
        return array
    from fuseplan.runtime.cuda import driver

    _, form = NUMPY.read(array)
    copy = DeviceArray(form.shape, form.strides, form.dtype, device, any_stream=True)
    if array.size:
        source = address_of(array) + form.low
        driver.upload(device.ordinal, copy.address + form.low, source, form.high - form.low)
    return copy


def filled(size: int, byte: int, device: Device) -> Any:
    """An array of this many equal bytes, likewise."""
    if device == CPU:
        array = NUMPY.empty((size,), (1,), UINT8, device)[0]
        array.fill(byte)
        return array
    from fuseplan.runtime.cuda import driver

    array = DeviceArray((size,), (1,), UINT8, device, any_stream=True)
    driver.fill(device.ordinal, array.address, size, byte)
    return array
