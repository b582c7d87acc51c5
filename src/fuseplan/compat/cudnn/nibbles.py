"""4-bit tensors. Their dims and strides count values, and two of those share a byte."""

import fuseplan as fp
from fuseplan.compat.cudnn.datatypes import PACKED
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.graph.calls import as_one_call
from fuseplan.graph.ops import packing
from fuseplan.layout import Shape, Strides


def _axis(tensor: Tensor) -> int:
    """Along which values pair up."""
    long = [axis for axis, size in enumerate(tensor.dim) if size > 1]
    odd = [axis for axis in long if tensor.stride[axis] % 2]
    if len(odd) != 1 or tensor.stride[odd[0]] != 1 or tensor.dim[odd[0]] % 2:
        raise ValueError(
            f"{tensor.label} has two values a byte, but dims {tensor.dim} and strides"
            f" {tensor.stride}. One even axis needs stride 1, and the others even strides."
        )
    return odd[0]


def in_bytes(tensor: Tensor) -> tuple[Shape, Strides]:
    axis = _axis(tensor)
    shape = tuple(n // 2 if at == axis else n for at, n in enumerate(tensor.dim))
    return shape, tuple(1 if at == axis else step // 2 for at, step in enumerate(tensor.stride))


def _swapped(x: fp.Tensor, tensor: Tensor) -> fp.Tensor:
    axes, axis = [*range(x.ndim)], _axis(tensor)
    axes[axis], axes[-1] = axes[-1], axes[axis]
    return x.transpose(axes)


def unpacked(memory: fp.Tensor, tensor: Tensor) -> fp.Tensor:
    return _swapped(fp.unpack(_swapped(memory, tensor), PACKED[tensor.data_type]), tensor)


def packed(value: fp.Tensor, tensor: Tensor) -> fp.Tensor:
    return _swapped(fp.pack(_swapped(value, tensor), PACKED[tensor.data_type]), tensor)


def rounded(value: fp.Tensor, tensor: Tensor) -> fp.Tensor:
    kind = PACKED[tensor.data_type]
    return as_one_call("cast", (value,), lambda: [packing.rounded(value, kind)])[0]
