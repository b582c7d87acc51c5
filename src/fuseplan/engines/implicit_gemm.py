"""Any contraction as an implicit GEMM: a matmul whose operands are found by address arithmetic."""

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
    """An element lies at the sum of three walks: along the batch, along M or N, and along K."""

    access: Access  # for its buffer and offset
    batch: Walk
    mn: Walk
    k: Walk

    def run(self, walk: Walk, limit: int) -> int:
        """How many elements along a walk, up to `limit`, always make one aligned, whole vector."""
        if walk.strides[-1] != 1 or any(shift[-1] for shift in walk.shifts):
            return 1
        across = self.k if walk is self.mn else self.mn
        others = self.batch.strides + across.strides + walk.strides[:-1]
        aligned = self.access.base_alignment // self.access.dtype.size
        return common_power_of_two(limit, aligned, self.access.offset, walk.sizes[-1], *others)


class Guard(NamedTuple):
    """An element of `a` is zero unless start + its shifts lies in range(size)."""

    start: int
    size: int


class ImplicitGemm(NamedTuple):
    a: Operand
    b: Operand
    guards: tuple[Guard, ...]
    m_order: tuple[int, ...]  # of (image, positions...), outermost first
    taps: tuple[Walk, Walk]  # a's and b's K without the channels


def _walk(sizes: Sequence[int], order: Sequence[int], *views: Sequence[int]) -> Walk:
    shape = tuple(sizes[axis] for axis in order)
    merged, steps = collapse(shape, [tuple(view[axis] for axis in order) for view in views])
    if not merged:
        return Walk((1,), (0,), ((0,),) * (len(views) - 1))
    return Walk(merged, steps[0], tuple(steps[1:]))


def implicit_gemm(problem: Contraction, *, channels_last: bool = False) -> ImplicitGemm:
    """The axes of M and K are ordered for locality; `channels_last` fixes K's last axis."""
    rank, windows = len(problem.batch), problem.windows
    count = len(windows)
    image, *spatial, channel = problem.a.strides[rank:]
    padded = [axis for axis, window in enumerate(windows) if window.is_padded]

    def on(axis: int, step: int) -> list[int]:
        return [step if other == axis else 0 for other in range(count)]

    m_sizes = [problem.images, *(w.count for w in windows)]
    m_steps = [image, *(w.stride * step for w, step in zip(windows, spatial, strict=True))]
    m_shifts = [[0, *on(axis, windows[axis].stride)] for axis in padded]
    m_order = [*range(1, count + 1), 0] if image == 1 else list(range(count + 1))

    k_sizes = [*(w.taps for w in windows), problem.channels]
    k_steps = [*(w.dilation * step for w, step in zip(windows, spatial, strict=True)), channel]
    k_shifts = [[*on(axis, windows[axis].dilation), 0] for axis in padded]
    b_steps = problem.b.strides[rank + 1 :]
    k_order = list(range(count + 1))
    if not channels_last and channel != 1:
        k_order = outermost_first(k_order, problem.b.moved(b_steps))

    start = -sum(w.before * step for w, step in zip(windows, spatial, strict=True))
    a = Operand(
        problem.a.moved((), by=start),
        _walk(problem.batch, range(rank), problem.a.strides),
        _walk(m_sizes, m_order, m_steps, *m_shifts),
        _walk(k_sizes, k_order, k_steps, *k_shifts),
    )
    b = Operand(
        problem.b,
        _walk(problem.batch, range(rank), problem.b.strides),
        Walk((problem.n,), (problem.b.strides[rank],)),
        _walk(k_sizes, k_order, b_steps),
    )
    guards = tuple(Guard(-windows[axis].before, windows[axis].size) for axis in padded)
    taps = range(count)
    walks = _walk(k_sizes, taps, k_steps, *k_shifts), _walk(k_sizes, taps, b_steps)
    return ImplicitGemm(a, b, guards, tuple(m_order), walks)


def epilogue_over_mn(shape: Shape, body: Body, m_order: Sequence[int]) -> tuple[Shape, Body]:
    """An epilogue over (M..., N), where M's axes include any batch before them.

    Flattened, those axes count rows as the kernel does: batch by batch, then in `m_order`.
    """
    first = len(shape) - 1 - len(m_order)
    axes = [*range(first), *(first + axis for axis in m_order)]
    (sizes,), heads = regroup(shape, body.accesses, axes)
    pairs = zip(heads, body.accesses, strict=True)
    accesses = [head.moved((head.strides or (0,)) + old.strides[-1:]) for head, old in pairs]
    return sizes or (1,), body.with_accesses(accesses)
