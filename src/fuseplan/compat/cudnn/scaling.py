"""Block scaling, and the tiles of 128 by 4 in which its scales may lie."""

from __future__ import annotations

import math
from collections.abc import Sequence

import fuseplan as fp
from fuseplan.compat.cudnn.datatypes import PACKED, dtype_of
from fuseplan.compat.cudnn.enums import tensor_reordering
from fuseplan.compat.cudnn.operations import (
    Computed,
    Context,
    Operation,
    Stored,
    by_falling_stride,
    operation,
)
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.layout import Shape, Strides, ceil_div, dense_strides, round_up

TILE_ROWS, TILE_COLUMNS = 128, 4
# Between (batch, tile row, quarter, row, tile column, column) and memory. It is its own inverse.
TILED = (0, 1, 4, 3, 2, 5)


def is_tiled(tensor: Tensor, operations: Sequence[Operation]) -> bool:
    """Whether it is so reordered, and only ever stands for block scales."""
    uses = [x for x in operations if tensor in (*x.operands(), *x.results)]
    scales = (x.arguments.get("descale", x.results[-1]) for x in uses if "block_scale" in x.kind)
    is_scale = sum(each is tensor for each in scales) == len(uses)
    return is_scale and tensor.reordering_type is tensor_reordering.F8_128x4


def _blocks_last(x: fp.Tensor, axis: int) -> fp.Tensor:
    if x.ndim < 2 or axis % x.ndim < x.ndim - 2:
        raise ValueError(f"F8_128x4 needs blocks along one of the last two axes, not axis {axis}.")
    return x if axis % x.ndim == x.ndim - 1 else x.mT


def tiled(scales: fp.Tensor, producer: Operation) -> fp.Tensor:
    """As flat memory, padded with zeros."""
    matrices = _blocks_last(scales, _axis(producer))
    rows, columns = matrices.shape[-2:]
    widths = [(0, 0), (0, -rows % TILE_ROWS), (0, -columns % TILE_COLUMNS)]
    padded = fp.pad(matrices.reshape(-1, rows, columns), widths)
    shape = (-1, ceil_div(rows, TILE_ROWS), 4, 32, ceil_div(columns, TILE_COLUMNS), TILE_COLUMNS)
    return padded.reshape(shape).transpose(TILED).reshape(-1)


def _untiled(op: Context, counts: Shape, axis: int) -> fp.Tensor | None:
    """None if the graph makes them. Their own dims may be padded, and do not count."""
    *batch, rows, columns = counts if axis == len(counts) - 1 else (*counts[:-2], *counts[:-3:-1])
    padded = (round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS))
    tiles = (padded[0] // TILE_ROWS, padded[1] // TILE_COLUMNS)
    shape = (math.prod(batch), *tiles, 32, 4, TILE_COLUMNS)
    memory = op.reinterpret(op.operation.arguments["descale"], shape, dense_strides(shape))
    if memory is None:
        return None
    return _blocks_last(
        memory.transpose(TILED).reshape(*batch, *padded)[..., :rows, :columns], axis
    )


@operation("OUT_0")
def block_scale_dequantize(
    op: Context,
    input: Stored,
    descale: Stored,
    block_size: Sequence[int] | int,
    is_negative_scale: bool = False,
) -> fp.Tensor:
    block = [block_size] if isinstance(block_size, int) else [*block_size]
    block = [1] * (input.ndim - len(block)) + block
    if len(block) != input.ndim or descale.ndim != input.ndim or min(block) < 1:
        raise ValueError(
            f"{op.operation.name}: blocks of {block_size} do not suit dims {input.shape} with"
            f" scales of dims {descale.shape}."
        )
    counts = (*descale.shape[:-2], *map(ceil_div, input.shape[-2:], block[-2:]))
    if op.operation.arguments["descale"].reordering_type is tensor_reordering.F8_128x4:
        untiled = _untiled(op, counts, block.index(max(block)))
        descale = descale if untiled is None else untiled
    if math.prod(descale.shape[:-2]) == 1:  # they serve the whole batch
        descale = fp.broadcast_to(
            descale, (*map(ceil_div, input.shape[:-2], block), *descale.shape[-2:])
        )
    return fp.dequantize(input, descale, block, dtype=op.compute.compute)


def _axis(call: Operation) -> int:
    axis: int | None = call.arguments["axis"]
    return -1 if axis is None else axis


def _quantized_strides(call: Operation, shape: Shape) -> Strides:
    """In the input's order; `transpose` turns that until the blocks' axis is innermost."""
    order = by_falling_stride(call.arguments["input"].stride)
    turn = order.index(_axis(call) % len(shape)) + 1 if call.arguments["transpose"] else 0
    return dense_strides(shape, order[turn:] + order[:turn])


@operation("Y", "scale", layout=_quantized_strides)
def block_scale_quantize(
    op: Context,
    input: Computed,
    block_size: int,
    axis: int | None = None,
    transpose: bool = False,
) -> tuple[fp.Tensor, fp.Tensor]:
    name, axis = op.operation.name, _axis(op.operation)
    if not -input.ndim <= axis < input.ndim:
        raise ValueError(f"{name}: axis {axis} is out of range for dims {input.shape}.")
    block = [block_size if each == axis % input.ndim else 1 for each in range(input.ndim)]
    values, scales = map(op.result_type, (0, 1))
    dtype = PACKED.get(values) or dtype_of(values, f"{name}'s values")
    return fp.quantize(input, dtype, block, dtype_of(scales, f"{name}'s scales"))
