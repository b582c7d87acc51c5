"""Builds the problems without a contraction, with axes sorted by stride and collapsed."""

import math
from collections.abc import Iterable, Sequence

from fuseplan.fusion.problems import (
    Access,
    Body,
    Instruction,
    Pointwise,
    Program,
    Reduction,
    Windowed,
    distinct_bytes,
    regroup,
)
from fuseplan.graph.windows import Window
from fuseplan.layout import Shape


def outermost_first(axes: Iterable[int], lead: Access) -> list[int]:
    """The axes by falling stride; those that the access never steps along come first."""
    return sorted(axes, key=lambda axis: -abs(lead.strides[axis]) or -math.inf)


def pointwise(shape: Shape, body: Body) -> Pointwise:
    axes = outermost_first(range(len(shape)), body.outputs[0])
    (sizes,), accesses = regroup(shape, body.accesses, axes)
    if not sizes:
        return Pointwise((1,), body.remap(lambda access: access.moved([1])))
    return Pointwise(sizes, body.with_accesses(accesses))


def copy(shape: Shape, source: Access, target: Access) -> Pointwise:
    program = Program((Instruction("load", source.dtype, value=0),), results=(0,))
    return pointwise(shape, Body(program, (source,), (target,)))


def reduction(shape: Shape, axes: Sequence[int], body: Body) -> Reduction:
    lead = max(body.accesses, key=lambda access: distinct_bytes(access, shape) // access.dtype.size)
    kept = outermost_first(set(range(len(shape))) - set(axes), lead)
    (rows, length), accesses = regroup(shape, body.accesses, kept, outermost_first(axes, lead))
    densest = outermost_first((a for a in range(len(shape)) if shape[a] > 1), lead)[-1]
    if not rows:
        accesses = [access.moved([0, *access.strides]) for access in accesses]
    return Reduction(rows or (1,), length, body.with_accesses(accesses), densest in axes)


def windowed(shape: Shape, sliding: dict[int, Window], transposed: bool, body: Body) -> Windowed:
    """Strides may stop short of the source or tap coordinates; the rest are then 0."""
    rank = len(shape)
    width = rank + 2 * len(sliding)
    body = body.remap(lambda access: access.moved((access.strides + (0,) * width)[:width]))

    # Runs of plain axes collapse; a window's axis stays by itself, even at size 1.
    sizes: list[int] = []
    accesses = [access.moved(()) for access in body.accesses]
    place_of: dict[int, int] = {}
    run: list[int] = []
    for axis in [*outermost_first(range(rank), body.outputs[0]), rank]:
        if axis < rank and axis not in sliding:
            run.append(axis)
            continue
        (merged,), steps = regroup(shape, body.accesses, run)
        sizes += merged
        own = slice(axis, width if axis == rank else axis + 1)
        accesses = [
            access.moved(access.strides + step.strides + old.strides[own])
            for access, step, old in zip(accesses, steps, body.accesses, strict=True)
        ]
        if axis < rank:
            place_of[axis] = len(sizes)
            sizes.append(shape[axis])
        run = []
    axes = tuple(place_of[axis] for axis in sliding)
    windows = tuple(sliding.values())
    return Windowed(tuple(sizes), axes, windows, transposed, body.with_accesses(accesses))
