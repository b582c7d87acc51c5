"""Narrow values with a scale for each block of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuseplan.dtypes import BOOL, E8M0, FLOAT32, FLOAT64, DType, DTypeLike
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.node import fail
from fuseplan.graph.ops import arithmetic, packing, reductions
from fuseplan.graph.ops.arithmetic import clip, where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.indexing import along_lines
from fuseplan.graph.ops.pooling import pad
from fuseplan.graph.ops.sources import coordinate, full
from fuseplan.graph.ops.views import array_of, broadcast_to
from fuseplan.graph.sizes import Size
from fuseplan.layout import Shape, ceil_div, common_power_of_two
from fuseplan.scalar.casts import NARROW_FLOATS

__all__ = ["dequantize", "quantize"]

Block = int | Sequence[int | None] | None
LEAST_NORMAL = 2.0**-126  # of float32; below it, a scale's reciprocal would overflow
WIDEST_SCALE = 2.0**127


class Blocks:
    """How a shape is cut. The last block on an axis may be short."""

    def __init__(self, shape: Shape, block: Block) -> None:
        given: list[object] = [*block] if isinstance(block, list | tuple) else [block]
        given = [None] * len(shape) if block is None else given
        if len(given) > len(shape):
            raise fail(f"block {block} has {len(given)} sizes, but the values are {shape}.")
        given = [*[1] * (len(shape) - len(given)), *given]
        self.shape, self.block = shape, block
        # None spans its axis.
        self._sizes = [n if n is None else checks.integer(n, "a block's size", 1) for n in given]
        pairs = zip(shape, self._sizes, strict=True)
        self.counts = tuple(1 if size is None else ceil_div(n, size) for n, size in pairs)

    def _is_cut(self, axis: int) -> bool:
        """Into several blocks of several values."""
        return self._sizes[axis] not in (None, 1) and self.counts[axis] > 1

    def _runs(self, axis: int) -> Shape:
        """An axis as (run, place), where each run lies within one block."""
        length, size = self.shape[axis], self._sizes[axis]
        if size is None or not self._is_cut(axis):
            return (length,)
        run = common_power_of_two(size, length) if length % size else size
        return length // run, run

    def in_runs(self, values: Tensor) -> Tensor:
        return values.reshape([n for axis in range(values.ndim) for n in self._runs(axis)])

    def spread(self, scales: Tensor) -> Tensor:
        """So that they broadcast to the values `in_runs`."""
        shape: list[int] = []
        for axis, size in enumerate(self._sizes):
            if size is None or not self._is_cut(axis):
                shape.append(scales.shape[axis])
                continue
            count, run = self._runs(axis)
            if run != size:
                owners = coordinate(count, axis, scales.ndim) // Size(size // run)
                scales = along_lines(scales, owners, axis)
            shape += [count, 1]
        return scales.reshape(shape)

    def fitted(self, given: Operand, what: str) -> Tensor:
        """Scales or zero points, with the values' rank."""
        x, rank = Tensor(array_of(given)), len(self.shape)
        if x.dtype is BOOL:
            raise fail(f"{what} must be numbers, got bool. Cast them.")
        is_single = all(n == 1 for n in x.shape)
        shape = (1,) * rank if is_single else (1,) * (rank - x.ndim) + x.shape
        if self.block is None:
            fits = x.ndim == rank and all(
                n in (1, m) for n, m in zip(shape, self.shape, strict=True)
            )
            if fits or is_single:
                return x.reshape(shape)
            raise fail(
                f"the values are {self.shape} and {what} {x.shape}. With no block, give one number,"
                " or a tensor of the same rank that broadcasts. Or say what each is for, such as"
                " block=(1, 128)."
            )
        if is_single and what == "zero_points":
            return broadcast_to(x.reshape(shape), self.counts)
        if x.shape != self.counts:
            raise fail(
                f"the values are {self.shape}, so blocks of {self.block} need {what} of shape"
                f" {self.counts}; got {x.shape}. Transpose or reshape them, or change the block."
            )
        return x

    def largest(self, x: Tensor) -> Tensor:
        """In each block, of values that are not negative."""
        if 0 in self.shape:
            return full(self.counts, 0, x.dtype)
        shape: list[int] = []
        widths, within = [], []
        for axis, (length, size) in enumerate(zip(self.shape, self._sizes, strict=True)):
            is_cut = size is not None and self._is_cut(axis)
            shape += [self.counts[axis], size or 1] if is_cut else [length]
            widths.append((0, -length % shape[-1] if is_cut else 0))
            within += [len(shape) - 1] if size != 1 else []
        padded = pad(x, widths) if widths else x
        return reductions.max(padded.reshape(shape), within, keepdims=True).reshape(self.counts)


def _largest_value(dtype: DTypeLike) -> float:
    if kind := packing.find_kind(dtype):
        return packing.LIMITS[kind][1]
    found = checks.dtype(dtype)
    if found.is_fp8 and found is not E8M0:
        return NARROW_FLOATS[found].largest
    if found.is_integer and found.bits <= 16:
        return found.limits[1]
    raise fail(
        f"it cannot make {found}. Take float8_e4m3fn, float8_e5m2, an integer type of 8 or 16 bits,"
        f" or one of {', '.join(packing.UNPACKED)}."
    )


def _scales(exact: Tensor, dtype: DType) -> Tensor:
    form = NARROW_FLOATS.get(dtype)
    least = max(form.smallest, LEAST_NORMAL) if form else LEAST_NORMAL
    exact = clip(exact, least, min(form.largest, WIDEST_SCALE) if form else WIDEST_SCALE)
    if dtype is not E8M0:
        return cast(exact, dtype)
    nearest = cast(cast(exact, dtype), exact.dtype)
    return cast(where(nearest < exact, 2 * nearest, nearest), dtype)


def _rounded(x: Tensor, dtype: DTypeLike) -> Tensor:
    kind = packing.find_kind(dtype)
    if kind:
        return packing.rounded(x if kind == packing.FP4 else arithmetic.round(x), kind)
    if checks.dtype(dtype).is_integer:
        return cast(arithmetic.round(x), dtype)
    return cast(clip(x, -_largest_value(dtype), _largest_value(dtype)), dtype)


def _float_type(named: DTypeLike, what: str) -> DType:
    dtype = checks.dtype(named)
    if not dtype.is_float:
        raise fail(f"{what} must be a float type, got {dtype}.")
    return dtype


@public("values", "scales")
def quantize(
    x: Operand, dtype: DTypeLike, block: Block = None, scale_dtype: DTypeLike = "float32"
) -> tuple[Tensor, Tensor]:
    """x over its block's scale, rounded and saturated. A scale is the block's largest finite
    magnitude over the type's, and is always finite and positive. `block` has a size for each
    trailing axis, where None spans the axis. 4-bit values come unpacked."""
    largest, scale_dtype = _largest_value(dtype), _float_type(scale_dtype, "scale_dtype")
    x = tensor_of(x)
    # Both readings of x must give the same, whether or not it was stored in between.
    x = cast(cast(x, x.dtype), FLOAT64 if x.dtype is FLOAT64 else FLOAT32)
    blocks, size = Blocks(x.shape, block), abs(x)
    scales = _scales(blocks.largest(where(size < math.inf, size, 0)) / largest, scale_dtype)
    ratios = blocks.in_runs(x) / retype(blocks.spread(scales), x.dtype)
    return _rounded(ratios, dtype).reshape(x.shape), scales.reshape(()) if block is None else scales


@public()
def dequantize(
    values: Operand,
    scales: Operand,
    block: Block = None,
    zero_points: Operand | None = None,
    dtype: DTypeLike = "float32",
) -> Tensor:
    """(values - zero_points) * scales, with one of those for each block, as in quantize. With no
    block, they broadcast."""
    values, dtype = Tensor(array_of(values)), _float_type(dtype, "dtype")
    blocks = Blocks(values.shape, block)
    wide = retype(blocks.in_runs(values), dtype.compute)
    if zero_points is not None:
        wide = wide - retype(blocks.spread(blocks.fitted(zero_points, "zero_points")), wide.dtype)
    wide = wide * retype(blocks.spread(blocks.fitted(scales, "scales")), wide.dtype)
    return retype(wide, dtype).reshape(values.shape)
