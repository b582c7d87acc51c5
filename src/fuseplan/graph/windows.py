"""The geometry of a sliding window, which convolution and pooling share."""

import itertools
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple

from fuseplan.graph import checks
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import fail
from fuseplan.layout import Shape, ceil_div
from fuseplan.symbolic import maximum, minimum


class Window(NamedTuple):
    """One axis. Tap t of position p reads element p * stride + t * dilation - before."""

    size: int
    count: int  # type: ignore[assignment]  # of positions
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def after(self) -> int:
        """How far the last window reaches past the end; negative if it stops short."""
        span = (self.taps - 1) * self.dilation + 1
        return (self.count - 1) * self.stride + span - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.after > 0

    def turned(self) -> "Window":
        """With positions and taps exchanged, as the filter's gradient sees it."""
        return Window(self.size, self.taps, self.count, self.dilation, self.stride, self.before)

    def inside(self, tap: int) -> tuple[slice, slice]:
        """The positions at which this tap meets an element, and those elements."""
        shift = tap * self.dilation - self.before
        first = max(0, ceil_div(-shift, self.stride))
        stop = max(first, min(self.count, ceil_div(self.size - shift, self.stride)))
        start = first * self.stride + shift
        return slice(first, stop), slice(start, start + (stop - first) * self.stride, self.stride)


Index = tuple[EllipsisType | int | slice, ...]


def each_tap(windows: Sequence[Window]) -> Iterator[tuple[Index, Index, Index]]:
    """For the references: NumPy indices of each tap, its positions and its elements."""
    for tap in itertools.product(*(range(window.taps) for window in windows)):
        pairs = [window.inside(t) for window, t in zip(windows, tap, strict=True)]
        yield (..., *tap), (..., *(p for p, _ in pairs)), (..., *(e for _, e in pairs))


def paddings(padding: Integers, count: int) -> list[tuple[int, int]]:
    """(before, after) for each axis, from a number or from entries that are numbers or pairs."""
    entries = list(padding) if isinstance(padding, list | tuple) else [padding]
    if len(entries) not in (1, count):
        raise fail(
            f"padding {padding!r} has {len(entries)} entries for {count} spatial axes."
            " Uneven padding is one pair an axis, as in [(1, 2)]."
        )
    pairs = [checks.integers(entry, "padding", least=0) for entry in entries]
    if any(len(pair) not in (1, 2) for pair in pairs):
        raise fail(f"each entry of padding {padding!r} must be a number or a (before, after) pair.")
    return [(pair[0], pair[-1]) for pair in pairs] * (count if len(pairs) == 1 else 1)


def slide(
    shape: Shape,
    taps: Shape,
    stride: Integers,
    padding: Integers,
    dilation: Integers,
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """The windows over the spatial axes of an (N, C, ...) shape."""
    rank = len(taps)
    strides = checks.per_axis(stride, rank, "stride", least=1)
    dilations = checks.per_axis(dilation, rank, "dilation", least=1)
    windows = []
    for axis, (before, after) in enumerate(paddings(padding, rank)):
        size, step = shape[axis + 2], strides[axis]
        span = (taps[axis] - 1) * dilations[axis] + 1
        room = size + before + after - span
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode:  # as in PyTorch, a last window that starts in the trailing padding is dropped
            count = maximum(count - 1, minimum(count, ceil_div(size + before, step)))
        if count < 1 or taps[axis] < 1:
            raise fail(
                f"a window of {taps} does not fit the input {shape}: on axis {axis + 2} it spans"
                f" {max(span, 0)} elements, and the padded input has {size + before + after}."
                " Add padding, or use a smaller window or dilation."
            )
        windows.append(Window(size, count, taps[axis], step, dilations[axis], before))
    return tuple(windows)


def spatial_rank(shape: Shape, what: str = "the input") -> int:
    if not 3 <= len(shape) <= 5:
        raise fail(f"{what} is {shape}, but must be (N, C) followed by 1 to 3 spatial axes.")
    return len(shape) - 2
