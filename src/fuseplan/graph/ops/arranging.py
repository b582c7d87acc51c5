"""Ops that only move elements about, as NumPy's of the same names do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import fail
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.indexing import along_lines
from fuseplan.graph.ops.sources import coordinate, full
from fuseplan.graph.ops.views import along, array_of, broadcast_to, concatenate, reshape
from fuseplan.graph.sizes import Size
from fuseplan.symbolic import maximum, minimum

__all__ = [
    "diagonal",
    "expand_dims",
    "flip",
    "moveaxis",
    "repeat",
    "roll",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "tile",
    "tril",
    "triu",
    "unstack",
]


MOST_PARTS = 10_000


def _tensor(x: Operand) -> Tensor:
    return Tensor(array_of(x))


@public()
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """x with two axes exchanged."""
    x = _tensor(x)
    order, first, second = (
        [*range(x.ndim)],
        checks.axis(axis1, x.shape),
        checks.axis(axis2, x.shape),
    )
    order[first], order[second] = second, first
    return x.transpose(order)


@public()
def moveaxis(x: Operand, source: Integers, destination: Integers) -> Tensor:
    """x with these axes at new places. The others keep their order."""
    x = _tensor(x)
    moved, places = (
        [checks.axis(axis, x.shape) for axis in checks.integers(axes, "an axis")]
        for axes in (source, destination)
    )
    if not len(moved) == len(places) == len({*moved}) == len({*places}):
        raise fail(f"source {source!r} and destination {destination!r} must pair distinct axes.")
    arrivals, others = (
        dict(zip(places, moved, strict=True)),
        (a for a in range(x.ndim) if a not in moved),
    )
    return x.transpose([arrivals[at] if at in arrivals else next(others) for at in range(x.ndim)])


@public()
def expand_dims(x: Operand, axis: Integers = 0) -> Tensor:
    """x with new axes of size 1, at these places of the result."""
    x, count = _tensor(x), len(checks.integers(axis, "axis"))
    new, sizes = checks.axes(axis, x.shape + (1,) * count), iter(x.shape)
    return reshape(x, [1 if place in new else next(sizes) for place in range(x.ndim + count)])


@public()
def squeeze(x: Operand, axis: Integers | None = None) -> Tensor:
    """x without these axes of size 1; by default, without all such."""
    x = _tensor(x)
    named = checks.axes(axis, x.shape)
    dropped = [each for each in named if x.shape[each] == 1]
    if axis is not None and len(dropped) < len(named):
        raise fail(f"axis {axis!r} of shape {x.shape} must have the size 1.")
    return reshape(x, [size for each, size in enumerate(x.shape) if each not in dropped])


@public()
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise fail(f"expected a list of one or more tensors, got {tensors!r}.")
    shapes = [array_of(x).shape for x in tensors]
    if any(shape != shapes[0] for shape in shapes):
        raise fail(f"shapes {', '.join(map(str, shapes))} must be equal.")
    axis = checks.integer(axis, "axis")
    return concatenate([expand_dims(x, axis) for x in tensors], axis)


@public()
def unstack(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    """A tuple of the slices along an axis."""
    x = _tensor(x)
    axis = checks.axis(axis, x.shape)
    return tuple(along(x, axis, at) for at in range(_count(x.shape[axis], f"axis {axis}")))


def _count(parts: object, what: str) -> int:
    count = checks.integer(parts, what)
    if type(count) is not int or not 1 <= count <= MOST_PARTS:
        raise fail(f"{what} must give from 1 to {MOST_PARTS:,} parts always, got {count}.")
    return count


@public()
def split(x: Operand, indices_or_sections: Integers, axis: int = 0) -> tuple[Tensor, ...]:
    """A tuple of so many equal parts along an axis, or of the parts between these indices."""
    x = _tensor(x)
    axis = checks.axis(axis, x.shape)
    if isinstance(indices_or_sections, list | tuple):
        cuts = checks.integers(indices_or_sections, "indices_or_sections")
    else:
        size, count = x.shape[axis], _count(indices_or_sections, "indices_or_sections")
        if size % count:
            raise fail(f"axis {axis} of {x.shape} has no {count} equal parts. Pass their bounds.")
        cuts = tuple(size // count * part for part in range(1, count))
    return tuple(along(x, axis, slice(*pair)) for pair in itertools.pairwise((None, *cuts, None)))


@public()
def flip(x: Operand, axis: Integers | None = None) -> Tensor:
    """x in reverse order along these axes; by default, along all."""
    x = _tensor(x)
    axes = checks.axes(axis, x.shape)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


@public()
def roll(x: Operand, shift: Integers, axis: Integers | None = None) -> Tensor:
    """x shifted along axes, or as if flat. What leaves at one end enters at the other."""
    x = _tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    shifts, axes = checks.integers(shift, "shift"), checks.integers(axis, "axis")
    (count,) = checks.broadcast([(len(shifts),), (len(axes),)], "the lengths of shift and axis")
    for number in range(count):
        each = checks.axis(axes[number % len(axes)], x.shape)
        if 0 not in x.shape:
            size = x.shape[each]
            place = coordinate(size, each, x.ndim) - Size(shifts[number % len(shifts)] % size)
            x = along_lines(x, where(place < 0, place + Size(size), place), each)
    return x


@public()
def tile(x: Operand, reps: Integers) -> Tensor:
    """The whole of x, so many times along each of the last axes."""
    x, given = _tensor(x), checks.integers(reps, "reps", least=0)
    times, sizes = (1,) * (x.ndim - len(given)) + given, (1,) * (len(given) - x.ndim) + x.shape
    pairs = list(zip(times, sizes, strict=True))
    spaced = reshape(x, [n for size in sizes for n in (1, size)])
    spread = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(spread, [count * size for count, size in pairs])


@public()
def repeat(x: Operand, repeats: int, axis: int | None = None) -> Tensor:
    """Each element so many times in a row, along an axis or of the flattened x."""
    x = _tensor(x) if axis is not None else reshape(x, -1)
    axis, times = checks.axis(axis or 0, x.shape), checks.integer(repeats, "repeats", least=0)
    before, (size, *after) = x.shape[:axis], x.shape[axis:]
    spread = broadcast_to(along(x, axis + 1, None), (*before, size, times, *after))
    return reshape(spread, (*before, size * times, *after))


@public()
def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements [i, i + offset] of two axes, as a new last axis."""
    x, offset = moveaxis(x, (axis1, axis2), (-2, -1)), checks.integer(offset, "offset")
    x = x[..., maximum(-offset, 0) :, maximum(offset, 0) :]
    length = minimum(*x.shape[-2:])
    if not length:
        return full((*x.shape[:-2], 0), 0, x.dtype)
    return along_lines(x[..., :length, :], coordinate(length, -2, x.ndim), x.ndim - 1)[..., 0]


def _triangle(x: Operand, k: int, is_lower: bool) -> Tensor:
    x, bound = _tensor(x), Size(checks.integer(k, "k"))
    if not x.ndim:
        raise fail("x needs an axis or more; the last two are its rows and columns.")
    rows, columns = (x.shape * 2)[-2:]  # a vector stands for each row of a square
    distance = coordinate(columns, 1, 2) - coordinate(rows, 0, 2)
    return where(distance <= bound if is_lower else distance >= bound, x, False)


@public()
def tril(x: Operand, k: int = 0) -> Tensor:
    """Each matrix of x with zeros above its k-th diagonal."""
    return _triangle(x, k, is_lower=True)


@public()
def triu(x: Operand, k: int = 0) -> Tensor:
    """Each matrix of x with zeros below its k-th diagonal."""
    return _triangle(x, k, is_lower=False)
