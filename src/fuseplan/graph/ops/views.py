"""Views. Each maps its operand's offset and strides to its own, or gives None if it cannot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuseplan.dtypes import NumPyArray
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, node_of, public
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import Kind, Node, Op, fail
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.declare import common_type
from fuseplan.graph.windows import spatial_rank
from fuseplan.layout import Shape, Strides, restride
from fuseplan.symbolic import are_identical, maximum, minimum

__all__ = ["broadcast_to", "concatenate", "reshape", "transpose", "upsample"]

NO_MASKS = "an index must not be a bool. Use fp.where to mask a tensor."

Moved = tuple[int, Strides] | None  # the change of offset, and the new strides


class Span(NamedTuple):
    """The elements that a slice takes of one axis. Unlike a `range`, it may be symbolic."""

    start: int
    length: int
    step: int

    def range(self) -> range:
        return range(self.start, self.start + self.length * self.step, self.step)


def _reshape_strides(source: Shape, strides: Strides, shape: Shape) -> Moved:
    moved = restride(source, strides, shape)
    return None if moved is None else (0, moved)


def _transpose_strides(source: Shape, strides: Strides, axes: tuple[int, ...]) -> Moved:
    return 0, tuple(strides[axis] for axis in axes)


def _broadcast_strides(source: Shape, strides: Strides, shape: Shape) -> Moved:
    kept = (stride if size > 1 else 0 for size, stride in zip(source, strides, strict=True))
    return 0, (0,) * (len(shape) - len(source)) + tuple(kept)


def _slice_strides(source: Shape, strides: Strides, spans: tuple[Span, ...]) -> Moved:
    pairs = list(zip(spans, strides, strict=True))
    offset = sum(span.start * stride for span, stride in pairs if span.length)
    return offset, tuple(span.step * stride if span.length > 1 else 0 for span, stride in pairs)


def _take(x: NumPyArray, spans: tuple[Span, ...]) -> NumPyArray:
    return x[np.ix_(*(span.range() for span in spans))] if spans else x


def _repeat(x: NumPyArray, scale: tuple[int, ...]) -> NumPyArray:
    for axis, times in enumerate(scale):
        x = np.repeat(x, times, axis)
    return x


RESHAPE = Op("reshape", Kind.VIEW, lambda x, shape: x.reshape(shape), _reshape_strides)
TRANSPOSE = Op("transpose", Kind.VIEW, np.transpose, _transpose_strides)
BROADCAST = Op("broadcast", Kind.VIEW, np.broadcast_to, _broadcast_strides)
SLICE = Op("slice", Kind.VIEW, _take, _slice_strides)
CONCATENATE = Op("concatenate", Kind.ASSEMBLY, lambda *parts, axis: np.concatenate(parts, axis))
REPEAT = Op("repeat", Kind.ASSEMBLY, _repeat)


def array_of(x: Operand) -> Node:
    """A number stops being weak once it has a shape."""
    node = node_of(x)
    return retype(node, common_type([node])).node if node.weak else node


@public()
def reshape(x: Operand, shape: Integers) -> Node:
    """The same elements in row-major order, in another shape. One size may be -1."""
    node = array_of(x)
    sizes = checks.integers(shape, "shape", least=-1)
    total, known = math.prod(node.shape), math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known and total % known == 0:
        sizes = tuple(total // known if size == -1 else size for size in sizes)
    if -1 in sizes or math.prod(sizes) != total:
        raise fail(f"the {total} elements of shape {node.shape} do not fill shape {shape}.")
    if are_identical(sizes, node.shape):
        return node
    return Node(RESHAPE, (node,), sizes, node.dtype, {"shape": sizes})


@public()
def transpose(x: Operand, axes: Integers | None = None) -> Node:
    """Axis i of the result is axis axes[i] of x. By default the axes are reversed."""
    node = array_of(x)
    rank = len(node.shape)
    given = range(rank)[::-1] if axes is None else checks.integers(axes, "axes")
    moved = tuple(checks.axis(axis, node.shape) for axis in given)
    if sorted(moved) != list(range(rank)):
        raise fail(f"axes {axes!r} must name each axis of shape {node.shape} once.")
    shape = tuple(node.shape[axis] for axis in moved)
    return Node(TRANSPOSE, (node,), shape, node.dtype, {"axes": moved})


@public()
def broadcast_to(x: Operand, shape: Integers) -> Node:
    """x repeated along new leading axes and along its axes of size 1."""
    node, sizes = array_of(x), checks.shape(shape)
    if checks.broadcast([node.shape, sizes]) != sizes:
        raise fail(f"shape {node.shape} does not broadcast to {sizes}.")
    if are_identical(sizes, node.shape):
        return node
    return Node(BROADCAST, (node,), sizes, node.dtype, {"shape": sizes})


@public()
def _slice(x: Operand, index: object) -> Tensor:
    """x[index], for integers, slices, None and an ellipsis."""
    node = array_of(x)
    spans: list[Span] = []
    shape = []
    for entry in one_entry_an_axis(index, node.shape):
        if entry is None:
            shape.append(1)
            continue
        spans.append(span_of(entry, len(spans), node.shape))
        if isinstance(entry, slice):
            shape.append(spans[-1].length)

    sliced = tuple(span.length for span in spans)
    is_reversed = any(span.step < 0 and not are_identical([span.length], [1]) for span in spans)
    if is_reversed or not are_identical(sliced, node.shape):
        node = Node(SLICE, (node,), sliced, node.dtype, {"spans": tuple(spans)})
    return reshape(node, tuple(shape))


def span_of(entry: object, axis: int, shape: Shape) -> Span:
    """What an integer or a slice takes of an axis."""
    size = shape[axis]
    if isinstance(entry, slice):
        bounds = (entry.start, entry.stop, entry.step)
        whole = [b if b is None else checks.integer(b, "a slice's bound") for b in bounds]
        if whole[2] == 0:
            raise fail("a slice's step must not be 0.")
        return _span(size, *whole)
    if "bool" in str(getattr(entry, "dtype", type(entry))):
        raise fail(NO_MASKS)
    if isinstance(entry, tuple):
        raise fail(f"the index {entry!r:.60} picks several elements of axis {axis}. Use take.")
    position = checks.integer(entry, "an index that is no slice, None or ellipsis")
    if not -size <= position < size:
        raise fail(f"index {position} is out of range on axis {axis} of {shape}.")
    return Span(position + size if position < 0 else position, 1, 1)


def _span(size: int, start: int | None, stop: int | None, step: int | None) -> Span:
    """As `slice.indices`, by a formula that holds at every size."""
    step = 1 if step is None else step
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int) -> int:
        from_end = -minimum(maximum(-bound, 0), 1)  # -1 for a bound that counts from the end
        return minimum(maximum(bound - from_end * size, first), last)

    begin = (first if step > 0 else last) if start is None else clamped(start)
    end = (last if step > 0 else first) if stop is None else clamped(stop)
    return Span(begin, maximum(-((begin - end) // step), 0), step)


def along(x: Tensor, axis: int, entry: object) -> Tensor:
    """x indexed on one axis. With None, the new axis gets that number."""
    return x[(*[slice(None)] * axis, entry)]


def one_entry_an_axis(index: object, shape: Shape) -> list[object]:
    entries = list(index) if isinstance(index, tuple) else [index]
    gaps = [position for position, entry in enumerate(entries) if entry is ...]
    missing = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(gaps) > 1:
        raise fail(f"index {index!r} has too many entries for shape {shape}.")
    gap = gaps[0] if gaps else len(entries)
    entries[gap : gap + 1] = [slice(None)] * missing
    return entries


@public()
def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Node:
    """The tensors joined along an axis. Each producer writes its part in place."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise fail(f"expected a list of one or more tensors, got {tensors!r}.")
    nodes = [array_of(tensor) for tensor in tensors]
    shapes = [node.shape for node in nodes]
    axis = checks.axis(axis, shapes[0])
    rests = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
    if any(rest != rests[0] for rest in rests):
        raise fail(f"shapes {', '.join(map(str, shapes))} must agree except on axis {axis}.")
    dtype = common_type(nodes)
    shape = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    parts = tuple(retype(node, dtype).node for node in nodes)
    return Node(CONCATENATE, parts, shape, dtype, {"axis": axis})


@public()
def upsample(x: Operand, scale: float | Integers) -> Node:
    """Nearest-neighbour upsampling of the spatial axes of (N, C, ...), by whole factors."""
    node = node_of(x)
    given = scale if isinstance(scale, list | tuple) else [scale]
    whole = [int(s) if isinstance(s, float) and s.is_integer() else s for s in given]
    factors = (1, 1, *checks.per_axis(whole, spatial_rank(node.shape), "scale", least=1))
    shape = checks.shape([size * times for size, times in zip(node.shape, factors, strict=True)])
    return Node(REPEAT, (node,), shape, node.dtype, {"scale": factors})
