"""Any contraction as a matmul whose operands are gathered: the general engines' view of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuseplan.fusion.describe import outermost_first
from fuseplan.fusion.problems import Access, Body, Contraction, regroup
from fuseplan.layout import Shape, Strides, collapse, common_power_of_two


class Walk(NamedTuple):
    """How a flat index moves through an operand. It has at least one axis."""

    sizes: Shape
    strides: Strides
    shifts: tuple[Strides, ...] = ()  # the steps of each guarded coordinate

    @property
    def length(self) -> int:
        return math.prod(self.sizes)


class Operand(NamedTuple):
    """An element lies at the sum of three walks: by batch, by line (row or column), by depth."""

    access: Access  # for its buffer and offset
    batch: Walk
    lines: Walk
    depth: Walk

    def run(self, walk: Walk, limit: int) -> int:
        """How many elements along a walk, up to `limit`, always make one aligned, whole vector."""
        if walk.strides[-1] != 1 or any(shift[-1] for shift in walk.shifts):
            return 1
        across = self.depth if walk is self.lines else self.lines
        others = self.batch.strides + across.strides + walk.strides[:-1]
        aligned = self.access.base_alignment // self.access.dtype.size
        return common_power_of_two(limit, aligned, self.access.offset, walk.sizes[-1], *others)


class Guard(NamedTuple):
    """An element of `a` is zero unless start + its shifts lies in range(size)."""

    start: int
    size: int


class Gather(NamedTuple):
    a: Operand
    b: Operand
    guards: tuple[Guard, ...]
    row_order: tuple[int, ...]  # of (image, positions...), outermost first
    taps: tuple[Walk, Walk]  # a's and b's depth without the channels


def _walk(sizes: Sequence[int], order: Sequence[int], *views: Sequence[int]) -> Walk:
    shape = tuple(sizes[axis] for axis in order)
    merged, steps = collapse(shape, [tuple(view[axis] for axis in order) for view in views])
    if not merged:
        return Walk((1,), (0,), ((0,),) * (len(views) - 1))
    return Walk(merged, steps[0], tuple(steps[1:]))


def gather(problem: Contraction, *, channels_last: bool = False) -> Gather:
    """Rows and depth are ordered for locality; `channels_last` fixes the depth's last axis."""
    rank, windows = len(problem.batch), problem.windows
    count = len(windows)
    image, *spatial, channel = problem.a.strides[rank:]
    padded = [axis for axis, window in enumerate(windows) if window.is_padded]

    def on(axis: int, step: int) -> list[int]:
        return [step if other == axis else 0 for other in range(count)]

    row_sizes = [problem.images, *(w.count for w in windows)]
    row_steps = [image, *(w.stride * step for w, step in zip(windows, spatial, strict=True))]
    row_shifts = [[0, *on(axis, windows[axis].stride)] for axis in padded]
    rows = [*range(1, count + 1), 0] if image == 1 else list(range(count + 1))

    depth_sizes = [*(w.taps for w in windows), problem.channels]
    depth_steps = [*(w.dilation * step for w, step in zip(windows, spatial, strict=True)), channel]
    depth_shifts = [[*on(axis, windows[axis].dilation), 0] for axis in padded]
    b_steps = problem.b.strides[rank + 1 :]
    depth = list(range(count + 1))
    if not channels_last and channel != 1:
        depth = outermost_first(depth, problem.b.moved(b_steps))

    start = -sum(w.before * step for w, step in zip(windows, spatial, strict=True))
    a = Operand(
        problem.a.moved((), by=start),
        _walk(problem.batch, range(rank), problem.a.strides),
        _walk(row_sizes, rows, row_steps, *row_shifts),
        _walk(depth_sizes, depth, depth_steps, *depth_shifts),
    )
    b = Operand(
        problem.b,
        _walk(problem.batch, range(rank), problem.b.strides),
        Walk((problem.columns,), (problem.b.strides[rank],)),
        _walk(depth_sizes, depth, b_steps),
    )
    guards = tuple(Guard(-windows[axis].before, windows[axis].size) for axis in padded)
    taps = range(count)
    walks = _walk(depth_sizes, taps, depth_steps, *depth_shifts), _walk(depth_sizes, taps, b_steps)
    return Gather(a, b, guards, tuple(rows), walks)


def by_rows(shape: Shape, body: Body, row_order: Sequence[int]) -> tuple[Shape, Body]:
    """An epilogue over (rows..., column), where the rows' axes include any batch before them.

    Flattened, those axes count rows as the kernel does: batch by batch, then in `row_order`.
    """
    first = len(shape) - 1 - len(row_order)
    axes = [*range(first), *(first + axis for axis in row_order)]
    (sizes,), heads = regroup(shape, body.accesses, axes)
    pairs = zip(heads, body.accesses, strict=True)
    accesses = [head.moved((head.strides or (0,)) + old.strides[-1:]) for head, old in pairs]
    return sizes or (1,), body.with_accesses(accesses)
