"""Ragged tensors. Their dims are padded, (batch, heads, length, size), but each sample starts at
an offset, and has the rows that fit before the next. Operations see a padded copy."""

import fuseplan as fp
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import INT64
from fuseplan.graph.calls import as_one_call
from fuseplan.graph.ops import indexing
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.sizes import Size


def span(tensor: Tensor) -> int:
    """The elements that its buffer would have, if it were padded."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.dim, tensor.stride, strict=True))


def _places(tensor: Tensor, offsets: fp.Tensor, extent: int) -> tuple[fp.Tensor, fp.Tensor]:
    """Each element's place in the buffer, and whether it has one."""
    if len(tensor.dim) != 4 or offsets.shape != (tensor.dim[0] + 1, 1, 1, 1):
        raise ValueError(
            f"{tensor.label} has dims {tensor.dim}, and its ragged offset {offsets.shape}. They"
            " must be [B, H, S, D] and [B + 1, 1, 1, 1]."
        )
    (_, heads, length, size), (_, *steps) = tensor.dim, map(Size, tensor.stride)
    offsets = retype(offsets, INT64) * Size(tensor.ragged_offset_multiplier)
    rows = fp.clip((offsets[1:] - offsets[:-1]) // fp.maximum(steps[1], 1), 0, Size(length))
    reach = (rows - 1) * steps[1] + steps[0] * (heads - 1) + steps[2] * (size - 1)
    place = f"in the buffer of {tensor.label}"
    first, last = (
        indexing.checked(fp.where(rows > 0, offsets[:-1] + shift, 0), extent, place)
        for shift in (0, reach)
    )
    h, s, d = fp.arange(heads)[:, None, None], fp.arange(length)[:, None], fp.arange(size)
    exists = (s < rows) & (first >= 0) & (last < Size(extent))
    return first + h * steps[0] + s * steps[1] + d * steps[2], exists


def padded(memory: fp.Tensor, tensor: Tensor, offsets: fp.Tensor) -> fp.Tensor:
    def read() -> list[fp.Tensor]:
        places, exists = _places(tensor, offsets, memory.shape[0])
        return [fp.where(exists, indexing.rows_of(memory, fp.where(exists, places, 0)), 0)]

    return as_one_call("ragged", (memory, offsets), read)[0]


def packed(value: fp.Tensor, tensor: Tensor, offsets: fp.Tensor, extent: int) -> fp.Tensor:
    """The buffer. What lies between the rows is not written."""

    def write() -> list[fp.Tensor]:
        return [indexing.scattered(value, *_places(tensor, offsets, extent), extent)]

    return as_one_call("ragged", (value, offsets), write)[0]
