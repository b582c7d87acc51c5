"""Any array with DLPack or the CUDA array interface, and the GPU array that we return for it."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from fuseplan.dtypes import BFLOAT16, DType, find_dtype
from fuseplan.errors import BindError
from fuseplan.layout import Shape, Strides, dense_strides
from fuseplan.runtime import devices
from fuseplan.runtime.arrays import dlpack
from fuseplan.runtime.arrays.host import NUMPY, view_of
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Framework, Lent, make_meta
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.steps import LEGACY_STREAM

NUMPY_HAS_DLPACK_1 = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


class DeviceArray:
    """A GPU result for a caller with no framework that we know. Hand it to any library through
    DLPack or the CUDA array interface.

    It is freed in the default stream's order. One for `any_stream` waits for the device instead.
    """

    def __init__(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device, any_stream: bool = False
    ) -> None:
        from fuseplan.runtime.cuda import driver

        self.shape, self.dtype = shape, dtype
        self.meta = make_meta(FOREIGN, shape, strides, dtype, device, True, LEGACY_STREAM)
        lead = -self.meta.low + self.meta.low % 256
        stream = None if any_stream else LEGACY_STREAM
        self._memory = driver.Memory(device.ordinal, lead + self.meta.high, stream)
        self.address = self._memory.address + lead

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.size for stride in self.meta.strides),
            "typestr": "<V2" if self.dtype is BFLOAT16 else self.dtype.numpy.str,
            "stream": LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICES[0], self.meta.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        from fuseplan.runtime.cuda import driver

        here, meta = self.__dlpack_device__(), self.meta
        place = here if dl_device is None else tuple(map(int, dl_device))
        if place == here:
            owner = self._copy() if copy else self
            address = owner.address
            if stream not in (None, -1):
                driver.order(meta.device.ordinal, LEGACY_STREAM, stream or 0)
        elif place == (dlpack.HOST_DEVICES[0], 0) and copy is not False:
            owner, address = download(self.address, meta)
        else:
            raise BufferError(
                f"the array is on {meta.device}, and cannot be exported to the DLPack device"
                f" {place} with copy={copy}. It can only be copied, and only to the CPU."
            )

        # NumPy builds the capsule and its deleter, and never reads the memory.
        view: Array = view_of(address, meta, owner)
        versioned = {"max_version": max_version} if max_version and NUMPY_HAS_DLPACK_1 else {}
        capsule = view.__dlpack__(**versioned)
        tensor, _ = dlpack.contents(capsule)
        tensor.device_type, tensor.device_id = place
        tensor.code = dlpack.type_code(self.dtype)
        if owner is not self:
            dlpack.mark_copied(capsule)
        return capsule

    def _copy(self) -> "DeviceArray":
        from fuseplan.runtime.cuda import driver

        meta = self.meta
        other = DeviceArray(meta.shape, meta.strides, meta.dtype, meta.device)
        target, source = other.address + meta.low, self.address + meta.low
        driver.copy(meta.device.ordinal, target, source, meta.high - meta.low, LEGACY_STREAM)
        return other


def download(address: int, meta: ArrayMeta) -> tuple[Array, int]:
    """A GPU array's copy in NumPy, with the same strides, and its address."""
    from fuseplan.runtime.cuda import driver

    copy, first = NUMPY.empty(meta.shape, meta.strides, meta.dtype, CPU)
    if size := meta.high - meta.low:
        driver.download(meta.device.ordinal, first + meta.low, address + meta.low, size)
    return copy, first


class Foreign(Framework):
    """Kernels go on the default stream, in order with each array's own."""

    name = "DLPack"
    has_streams = False

    def read(self, array: Array) -> tuple[int, ArrayMeta]:
        if isinstance(array, DeviceArray):
            return array.address, array.meta
        if hasattr(array, "__dlpack__"):
            return self._read_dlpack(array)
        return self._read_interface(array.__cuda_array_interface__, getattr(array, "dtype", None))

    def _read_dlpack(self, array: Array) -> tuple[int, ArrayMeta]:
        try:
            kind, ordinal = array.__dlpack_device__()
            if kind not in dlpack.HOST_DEVICES + dlpack.CUDA_DEVICES:
                raise BindError(f"it is on DLPack device type {kind}. Move it to CPU or CUDA.")
            stream = LEGACY_STREAM if kind in dlpack.CUDA_DEVICES else None
            try:
                capsule = array.__dlpack__(stream=stream, max_version=dlpack.VERSION)
            except TypeError:  # a producer from before DLPack 1.0
                capsule = array.__dlpack__(stream=stream) if stream else array.__dlpack__()
            tensor, flags = dlpack.contents(capsule)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise BindError(f"it cannot be exported through DLPack: {error}") from error

        if flags & dlpack.COPIED:
            raise BindError("it exports only a copy of itself. Convert it to an array first.")
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = dense_strides(shape)
        if tensor.strides:
            # Some producers divide a negative stride in bytes as if it had no sign.
            size = max(tensor.bits // 8, 1)
            signed = ((s * size + 2**63) % 2**64 - 2**63 for s in tensor.strides[: tensor.ndim])
            strides = tuple(stride // size for stride in signed)
        device = Device("cuda", ordinal) if stream else CPU
        writable = not (flags & dlpack.READ_ONLY or self.is_immutable)
        meta = make_meta(self, shape, strides, dlpack.type_name(tensor), device, writable, stream)
        address = Lent((tensor.data or 0) + tensor.byte_offset)
        address.owner = capsule
        return address, meta

    def _read_interface(self, interface: dict[str, Any], own_type: object) -> tuple[int, ArrayMeta]:
        if reason := devices.why_no_gpu():
            raise BindError(f"it is a GPU array, but {reason}")
        from fuseplan.runtime.cuda import driver

        if interface.get("mask") is not None:
            raise BindError("it is masked. Pass its data, with the masked elements filled.")
        address, read_only = interface["data"]
        shape, typestr = tuple(interface["shape"]), interface["typestr"]
        dtype: Hashable
        if typestr[1:] in ("V1", "f1"):  # the interface cannot tell the FP8 types apart
            dtype = find_dtype(own_type) or typestr
        else:
            dtype = BFLOAT16 if typestr[1:] == "V2" else np.dtype(typestr)
        size = (find_dtype(dtype) or BFLOAT16).size
        strides = interface.get("strides") or [stride * size for stride in dense_strides(shape)]
        device = Device("cuda", driver.ordinal_of(address))
        stream = interface.get("stream")
        meta = make_meta(self, shape, tuple(strides), dtype, device, not read_only, stream, True)
        return address, meta

    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Array, int]:
        if device == CPU:
            return NUMPY.empty(shape, strides, dtype, device)
        array = DeviceArray(shape, strides, dtype, device)
        return array, array.address

    def workspace(self, size: int, device: Device, stream: int | None) -> tuple[Array, int]:
        if device == CPU:
            return NUMPY.workspace(size, device, stream)
        from fuseplan.runtime.cuda import driver

        memory = driver.Memory(device.ordinal, size, stream)
        return memory, memory.address


FOREIGN = Foreign()
