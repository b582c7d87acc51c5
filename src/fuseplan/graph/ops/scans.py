"""Running sums and products. Each level is a masked reduction within short blocks, so the order of
operations is fixed, and the work is a small multiple of the length."""

from __future__ import annotations

import math
from typing import NamedTuple

from fuseplan.dtypes import INT64, DTypeLike
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import maximum, minimum, where
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.pooling import pad_axis
from fuseplan.graph.ops.sources import coordinate
from fuseplan.graph.ops.views import along
from fuseplan.layout import ceil_div

__all__ = ["cumprod", "cumsum"]

BLOCK = 8
MOST_AT_ONCE = 1 << 18  # pairs of elements; a further level would cost more than they do
COMBINE = {"sum": Tensor.__add__, "prod": Tensor.__mul__, "max": maximum, "min": minimum}


class Segments(NamedTuple):
    """Sorted keys. An element counts for those after it that ask for the key which it offers."""

    offered: Tensor
    asked: Tensor


def _identity(combiner: str, x: Tensor) -> float:
    low, high = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.limits
    return {"sum": 0, "prod": 1, "max": low, "min": high}[combiner]


def _folded(combiner: str, x: Tensor, counts: Tensor | None, axis: int) -> Tensor:
    x = x if counts is None else where(counts, x, _identity(combiner, x))
    return retype(getattr(reductions, combiner)(x, axis), x.dtype)


def _within(combiner: str, x: Tensor, axis: int, keys: Segments | None, has_own: bool) -> Tensor:
    i, j = (coordinate(x.shape[axis], axis + n, x.ndim + 1) for n in (0, 1))
    counts = j <= i if has_own else j < i
    if keys:
        counts &= along(keys.offered, axis, None) == along(keys.asked, axis + 1, None)
    return _folded(combiner, along(x, axis, None), counts, axis + 1)


def scan(
    combiner: str, x: Tensor, axis: int, keys: Segments | None = None, has_own: bool = True
) -> Tensor:
    """Each element combined with all before it. Keys have x's rank, and broadcast to it."""
    length = x.shape[axis]
    if 0 in x.shape:
        return x
    if length <= 2 * BLOCK or math.prod(x.shape) * length <= MOST_AT_ONCE:
        return _within(combiner, x, axis, keys, has_own)
    blocks = ceil_div(length, BLOCK)

    def in_blocks(y: Tensor) -> Tensor:
        padded = pad_axis(y, axis, 0, blocks * BLOCK - length)  # nothing follows the last block
        return padded.reshape(*y.shape[:axis], blocks, BLOCK, *y.shape[axis + 1 :])

    x, inner = in_blocks(x), axis + 1
    keys = Segments(*map(in_blocks, keys)) if keys else None
    ends = Segments(along(keys.offered, inner, -1), along(keys.asked, inner, 0)) if keys else None
    is_open = keys.offered == along(ends.offered, inner, None) if keys and ends else None
    totals = _folded(combiner, x, is_open, inner)
    carried = along(scan(combiner, totals, axis, ends, has_own=False), inner, None)
    if keys and ends:
        continues = keys.asked == along(ends.asked, inner, None)
        carried = where(continues, carried, _identity(combiner, x))
    y = COMBINE[combiner](_within(combiner, x, inner, keys, has_own), carried)
    return along(y.reshape(*y.shape[:axis], -1, *y.shape[inner + 1 :]), axis, slice(length))


def _running(combiner: str, operand: Operand, axis: int | None, dtype: DTypeLike) -> Tensor:
    x = tensor_of(operand)
    x = x.reshape(-1) if axis is None or not x.ndim else x
    wanted = (x.dtype if x.dtype.is_float else INT64) if dtype is None else checks.dtype(dtype)
    wide = retype(x, wanted.compute if wanted.is_float else INT64)
    found = scan(combiner, wide, checks.axis(axis or 0, x.shape))
    return retype(found.reshape(x.shape), wanted)  # a varying size keeps its plain expression


@public()
def cumsum(x: Operand, axis: int | None = None, dtype: DTypeLike = None) -> Tensor:
    """The running sum along an axis, or of the flattened x. Integers and bool give int64."""
    return _running("sum", x, axis, dtype)


@public()
def cumprod(x: Operand, axis: int | None = None, dtype: DTypeLike = None) -> Tensor:
    """The running product along an axis, or of the flattened x. Integers and bool give int64."""
    return _running("prod", x, axis, dtype)
