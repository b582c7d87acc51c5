"""Interpolation to any size, an axis at a time. Positions are computed as PyTorch computes them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32, INT64, DType
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import fail
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import clip, floor, maximum, minimum, where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.indexing import along_lines
from fuseplan.graph.ops.sources import coordinate
from fuseplan.graph.sizes import Size
from fuseplan.graph.windows import spatial_rank

__all__ = ["resize"]

MODES = ("nearest", "linear", "area")
REACH = {"linear": 1, "cubic": 2}  # the elements on each side that count
MOST_UNROLLED = 4  # taps
CUBIC = -0.75  # the slope of its kernel at 1


class Resampling(NamedTuple):
    """Along one axis. Besides MODES, it may be "nearest-exact" or "cubic"."""

    mode: str
    size: int
    new_size: int
    align_corners: bool = False
    scale: float | None = None  # the factor that was asked for, if not that of the sizes

    def _step(self, dtype: DType) -> Tensor:
        if self.align_corners:
            return cast(Size(self.size - 1), dtype) / cast(
                maximum(Size(self.new_size - 1), 1), dtype
            )
        if self.scale:
            return cast(1 / self.scale, dtype)
        return cast(Size(self.size), dtype) / cast(Size(self.new_size), dtype)

    def window(self, new: Tensor) -> tuple[Tensor, Tensor]:
        """Of the mode "area"."""
        size, count = Size(self.size), Size(self.new_size)
        return new * size // count, ((new + 1) * size + (count - 1)) // count

    def taps(self, new: Tensor, dtype: DType) -> list[tuple[Tensor, Tensor | None]]:
        """The elements that make one of the result, and their weights."""
        last = Size(self.size - 1)
        if self.mode.startswith("nearest"):
            middle = cast(new, FLOAT32) + 0.5 * (self.mode != "nearest")
            return [(minimum(cast(middle * self._step(FLOAT32), INT64), last), None)]
        half = 0.5 * (not self.align_corners)
        place = (cast(new, dtype) + half) * self._step(dtype) - half
        place = maximum(place, 0) if self.mode == "linear" else place
        below = minimum(cast(floor(place), INT64), last)
        share, reach = clip(place - cast(below, dtype), 0, 1), REACH[self.mode]
        weigh = _cubic if self.mode == "cubic" else lambda x, _: 1 - x
        return [
            (clip(below + n, 0, last), weigh(n - share if n > 0 else share - n, 0 <= n <= 1))
            for n in range(1 - reach, 1 + reach)
        ]

    def weight(self, new: Tensor, old: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
        """Whether an old element counts for a new one, and how much."""
        if self.mode == "area":
            begin, end = self.window(new)
            return (old >= begin) & (old < end), 1 / cast(end - begin, dtype)
        taps = [
            (index == old, cast(1 if w is None else w, dtype)) for index, w in self.taps(new, dtype)
        ]
        counts = functools.reduce(operator.or_, (is_it for is_it, _ in taps))
        return counts, functools.reduce(operator.add, (where(is_it, w, 0) for is_it, w in taps))

    def forward(self, x: Tensor, axis: int) -> Tensor:
        new = coordinate(self.new_size, axis, x.ndim)
        if self.mode == "area":
            weight = lambda old: self.weight(new[..., None], old, x.dtype)  # noqa: E731
            return _banded(x, axis, self.window(new)[0], self.size // self.new_size + 2, weight)
        taps = self.taps(new, x.dtype)
        parts = (
            along_lines(x, i, axis) if w is None else along_lines(x, i, axis) * w for i, w in taps
        )
        return functools.reduce(operator.add, parts)

    def backward(self, dy: Tensor, axis: int) -> Tensor:
        """Each old element gathers from a stretch that surely has all its readers."""
        old, reach = coordinate(self.size, axis, dy.ndim), REACH.get(self.mode, 0) + 1
        ratio = self.scale or int(self.new_size) / int(self.size)
        if self.align_corners:
            ratio = (int(self.new_size) - 1) / (int(self.size) - 1 or 0.1) or 1
        first = maximum(cast(floor(cast(old - reach + 0.5, "float64") * ratio), INT64) - 1, 0)
        taps = min(math.ceil((2 * reach + 0.5) * ratio) + 3, self.new_size)
        return _banded(
            dy, axis, first, taps, lambda new: self.weight(new, old[..., None], dy.dtype)
        )


def _cubic(x: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((CUBIC + 2) * x - (CUBIC + 3)) * x * x + 1
    return ((CUBIC * x - 5 * CUBIC) * x + 8 * CUBIC) * x - 4 * CUBIC


def _banded(
    x: Tensor,
    axis: int,
    first: Tensor,
    taps: int,
    weight: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    index = first[..., None] + coordinate(taps, -1, x.ndim + 1)
    counts, factor = weight(index)
    terms = along_lines(x[..., None], index, axis) * factor
    return reductions.sum(where(counts & (index < Size(x.shape[axis])), terms, 0), -1)


def resampled(x: Tensor, each: Sequence[Resampling], is_backward: bool = False) -> Tensor:
    """Along the last axes."""
    is_exact = not is_backward and all(one.mode.startswith("nearest") for one in each)
    y, dtype = (x, x.dtype) if is_exact else reductions.widened(x)
    for axis, one in reversed(list(enumerate(each, x.ndim - len(each)))):
        if one.size < 1 or one.new_size < 1:
            raise fail(f"an axis of {one.size} elements cannot be resized to {one.new_size}.")
        y = one.backward(y, axis) if is_backward else one.forward(y, axis)
    return retype(y, dtype)


@public()
def resize(
    x: Operand, size: Integers, mode: str = "nearest", align_corners: bool = False
) -> Tensor:
    """The spatial axes of (N, C, ...) at any sizes, as PyTorch's interpolate gives them. `mode` is
    "nearest", "linear" or "area"."""
    x = tensor_of(x)
    sizes = checks.per_axis(size, spatial_rank(x.shape), "size", least=1)
    if mode not in MODES:
        raise fail(f"mode must be one of {MODES}, got {mode!r}.")
    if checks.flag(align_corners, "align_corners") and mode != "linear":
        raise fail(f"align_corners has a meaning only for the mode 'linear', not {mode!r}.")
    pairs = zip(x.shape[2:], sizes, strict=True)
    return resampled(x, [Resampling(mode, old, new, bool(align_corners)) for old, new in pairs])
