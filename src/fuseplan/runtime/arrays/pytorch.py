"""PyTorch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuseplan.dtypes import UINT8, DType
from fuseplan.errors import BindError
from fuseplan.layout import Shape, Strides
from fuseplan.runtime.arrays import pages
from fuseplan.runtime.arrays.form import Form, Framework, make_form
from fuseplan.runtime.devices import CPU, Device

_TYPES = {dtype: getattr(torch, dtype) for dtype in DType}


@functools.cache
def _torch_device(device: Device) -> Any:
    return torch.device(str(device))


@functools.lru_cache(4096)
def _form(shape: Any, strides: Strides, dtype: Any, device: Any) -> Form:
    if device.type not in ("cpu", "cuda"):
        raise BindError(f"it is on the device {device}. Move it to the CPU or a CUDA device.")
    where = CPU if device.type == "cpu" else Device("cuda", device.index)
    return make_form(PYTORCH, shape, strides, dtype, where)


class PyTorch(Framework):
    name = "PyTorch"

    def read(self, array: Any) -> tuple[int, Form]:
        try:
            if array.is_neg():
                raise BindError("it is a lazily negated view. Pass tensor.resolve_neg().")
            return array.data_ptr(), _form(array.shape, array.stride(), array.dtype, array.device)
        except RuntimeError as error:
            raise BindError(f"it has no plain memory ({error}). Pass a dense tensor.") from error

    def recognizer(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        """Dynamo's guard compares types, devices, flags, shapes and strides in one native call."""
        guards = torch._C._dynamo.guards.TensorGuards
        are_alike = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        address = torch.Tensor.data_ptr
        addresses = [*map(address, arrays)]
        return lambda *others: are_alike(*others) and [*map(address, others)] == addresses

    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Any, int]:
        try:
            array = torch.empty_strided(
                shape, strides, dtype=_TYPES[dtype], device=_torch_device(device)
            )
        except RuntimeError as error:
            if min(strides, default=0) >= 0:
                raise
            raise BindError(f"PyTorch cannot hold a result with strides {strides}.") from error
        if device.kind == "cpu" and array.nbytes >= pages.WORTHWHILE:
            pages.prefer_huge(array.data_ptr(), array.nbytes)
        return array, array.data_ptr()

    def workspace(self, size: int, device: Device, stream: int | None) -> tuple[Any, int]:
        if device == CPU or stream is None or stream == self.current_stream(device):
            return self.empty((size,), (1,), UINT8, device)
        # The allocator reuses freed memory in the order of the stream that it was taken on.
        where = _torch_device(device)
        named = (
            torch.cuda.ExternalStream(stream, where) if stream else torch.cuda.default_stream(where)
        )
        with torch.cuda.stream(named):
            return self.empty((size,), (1,), UINT8, device)

    def current_stream(self, device: Device) -> int:
        stream: int = torch._C._cuda_getCurrentRawStream(device.ordinal)
        return stream


PYTORCH = PyTorch()
