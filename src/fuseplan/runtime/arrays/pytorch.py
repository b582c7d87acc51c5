"""PyTorch tensors."""

import functools
from collections.abc import Hashable

import torch

from fuseplan.dtypes import UINT8, DType
from fuseplan.errors import BindError
from fuseplan.layout import Shape, Strides
from fuseplan.lazy import cached_property
from fuseplan.runtime.arrays import exchange, pages, torch_internals
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Framework, make_meta
from fuseplan.runtime.devices import CPU, Device

_TYPES = {dtype: getattr(torch, dtype) for dtype in DType}

# A tensor without memory gives its offset as its address. Real memory is seldom so low.
LOW_ADDRESSES = 1 << 40
RECORDED = (
    "PyTorch is tracing, and its trace would leave our kernels out. Use a fused function and"
    " not a plan, and torch.export or torch.compile in place of torch.jit.trace."
)


def check_class(kind: type[torch.Tensor]) -> None:
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BindError(
            f"it is a {kind.__name__}, a subclass of Tensor that gives its memory a meaning of its"
            " own. Pass a plain tensor."
        )


@functools.cache
def _torch_device(device: Device) -> torch.device:
    return torch.device(str(device))


@functools.lru_cache(4096)
def _meta(shape: Shape, strides: Strides, dtype: torch.dtype, device: torch.device) -> ArrayMeta:
    if device.type not in ("cpu", "cuda"):
        raise BindError(f"it is on the device {device}. Move it to the CPU or a CUDA device.")
    where = CPU if device.type == "cpu" else Device("cuda", device.index)
    return make_meta(PYTORCH, shape, strides, dtype, where)


_is_negated = torch.Tensor.is_neg


def _has_no_memory(array: Array) -> bool:
    return bool(array.data_ptr() in (0, array.storage_offset() * array.element_size()))


class PyTorch(Framework):
    name = "PyTorch"

    def read(self, array: Array) -> tuple[int, ArrayMeta]:
        if torch.jit.is_tracing():  # its sizes are tensors then, which must reach no cache
            raise BindError(RECORDED)
        try:
            if array.is_neg():
                raise BindError("it is a lazily negated view. Pass tensor.resolve_neg().")
            address = array.data_ptr()
            meta = _meta(array.shape, array.stride(), array.dtype, array.device)
        except RuntimeError as error:
            raise BindError(f"it has no plain memory ({error}). Pass a dense tensor.") from error
        if address < LOW_ADDRESSES and meta.high and _has_no_memory(array):
            raise BindError("it has a shape, but no memory. Pass a tensor that holds its values.")
        if torch_internals.has_tangent(array):
            raise BindError(
                "it has a forward-mode tangent, which would be lost. Use reverse mode, or pass its"
                " primal."
            )
        return address, meta

    @cached_property
    def _describe(self) -> exchange.Describe | None:
        return exchange.describer(torch.Tensor, torch.nn.Parameter)

    def describe(self, arrays: tuple[Array, ...]) -> tuple[Hashable, bytes] | None:
        describe = self._describe
        found = describe(arrays) if describe else None
        # DLPack tells of neither a lazy sign nor a tangent.
        if not found or any(map(_is_negated, arrays)) or torch_internals.is_in_forward_mode():
            return None
        return found

    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Array, int]:
        if torch_internals.is_recording():
            raise BindError(RECORDED)
        try:
            array = torch.empty_strided(
                shape, strides, dtype=_TYPES[dtype], device=_torch_device(device)
            )
        except RuntimeError as error:
            if min(strides, default=0) >= 0:
                raise
            raise BindError(f"PyTorch cannot hold a result with strides {strides}.") from error
        address = array.data_ptr() if type(array) is torch.Tensor else 0
        if not address and 0 not in shape:
            raise BindError(
                "PyTorch makes tensors without memory here, as under FakeTensorMode or"
                " functionalize. Call fuseplan outside that."
            )
        if device.kind == "cpu" and array.nbytes >= pages.WORTHWHILE:
            pages.prefer_huge(address, array.nbytes)
        return array, address

    def will_write(self, array: Array) -> None:
        if torch_internals.is_recording():
            raise BindError(RECORDED)
        # So that autograd notices, if it has saved the old values.
        torch_internals.increment_versions((array,))

    def workspace(self, size: int, device: Device, stream: int | None) -> tuple[Array, int]:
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
        return torch_internals.current_stream(device.ordinal)


PYTORCH = PyTorch()
