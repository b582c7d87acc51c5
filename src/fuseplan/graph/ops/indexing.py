"""Reading and replacing the elements that tensors of indices pick, as NumPy's indexing does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuseplan.dtypes import BOOL, INT64, NumPyArray
from fuseplan.errors import IndexRangeError
from fuseplan.graph import checks
from fuseplan.graph.calls import PICK, IndexOperand, Operand, Tensor, node_of, public, tensor_of
from fuseplan.graph.node import EMPTY, LITERAL, NUMBER, Attrs, Kind, Node, Op, fail
from fuseplan.graph.ops.arithmetic import maximum, minimum, where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.sources import positions
from fuseplan.graph.ops.views import (
    NO_MASKS,
    Span,
    array_of,
    broadcast_to,
    one_entry_an_axis,
    reshape,
    span_of,
)
from fuseplan.graph.sizes import Size
from fuseplan.layout import Shape
from fuseplan.symbolic import are_identical

__all__ = ["take", "take_along_axis"]

DROPPED, PICKED = -1, -2  # an axis of which one element is taken, and one that indices run over


class Selection(NamedTuple):
    """Which element of an array lies at each point of `shape`."""

    shape: Shape
    spans: tuple[Span, ...]  # on each axis of the array
    axes: tuple[int, ...]  # for each, the axis of `shape` along which its span runs; or see above

    def coordinates(self, indices: Sequence[NumPyArray]) -> tuple[NumPyArray, ...]:
        picks, found = iter(indices), []
        for span, axis in zip(self.spans, self.axes, strict=True):
            shape = [-1 if each == axis else 1 for each in range(len(self.shape))]
            along = next(picks) if axis == PICKED else np.reshape(span.range(), shape).astype(int)
            found.append(np.broadcast_to(along, self.shape))
        return tuple(found)


def _check(index: NumPyArray, size: int, place: str, wraps: bool) -> NumPyArray:
    if (wrong := index[(index < -size * wraps) | (index >= size)]).size:
        limit = f"of size {size}" if wraps else f"which takes 0 to {size - 1}"
        raise IndexRangeError(f"index {wrong[0]} is out of range {place}, {limit}.")
    return index


def _gather_values(x: NumPyArray, *indices: NumPyArray, selection: Selection) -> NumPyArray:
    return np.broadcast_to(x[selection.coordinates(indices)], selection.shape)


def _update_values(
    x: NumPyArray, *operands: NumPyArray, selection: Selection, combiner: str | None
) -> NumPyArray:
    values, is_kept, *indices = operands
    result, kept = x[None].copy(), np.broadcast_to(is_kept, selection.shape)
    coordinates = (np.zeros(selection.shape, int), *selection.coordinates(indices))
    at = tuple(each[kept] for each in coordinates)
    if combiner:
        np.maximum.at(result, at, values[kept])
    else:
        result[at] = values[kept]
    return result.reshape(x.shape)


# An index as it is. If it is out of range, the call reports that.
CHECK_INDEX = Op("check_index", Kind.INDEXING, _check)
# Of an array and indices that are in range.
GATHER = Op("gather", Kind.INDEXING, _gather_values)
# Of an array, values, whether each is kept, and such indices. Kept values whose indices repeat
# land in any order, so only the combiner "max" makes that well defined.
UPDATE = Op("update", Kind.INDEXING, _update_values)


class Pick(NamedTuple):
    """The indices into one axis."""

    positions: Tensor  # from 0, and clamped
    is_valid: Tensor
    size: int


def _index_tensor(given: object) -> Tensor:
    if isinstance(given, list | tuple):
        items = np.array(given, dtype=object)
        if any(isinstance(item, bool | np.bool_) for item in items.flat):
            raise fail(NO_MASKS)
        if not all(isinstance(i, int | np.integer) and abs(int(i)) < 2**63 for i in items.flat):
            raise fail(f"a list of indices must be a block of integers, got {given!r:.60}.")
        return Tensor(Node(LITERAL, (), items.shape, INT64, {"values": items.astype(np.int64)}))
    node = node_of(given)
    if node.dtype is BOOL:
        raise fail(NO_MASKS)
    if not node.dtype.is_integer:
        raise fail(f"indices must be integers, got {node.dtype}. Cast them.")
    return Tensor(node)


def checked(index: Tensor, size: int, place: str, wraps: bool = False) -> Tensor:
    attrs = {"size": size, "place": place, "wraps": wraps}
    return Tensor(Node(CHECK_INDEX, (retype(index, INT64).node,), index.shape, INT64, attrs))


def pick(index: Tensor, axis: int, shape: Shape, wraps: bool = True) -> Pick:
    size, node = shape[axis], index.node
    if size == 0 and 0 not in node.shape:
        raise fail(f"axis {axis} of {shape} is empty, so no index is in range.")
    if node.op not in (LITERAL, NUMBER) or "is_size" in node.attrs:
        node = checked(index, size, f"on axis {axis}", wraps).node
    elif 0 not in node.shape:
        (known,) = node.attrs.values()
        for extreme in (np.min(known), np.max(known)):
            span_of(extreme, axis, shape)  # which fails if it is out of range
    index = retype(node, INT64)
    wrapped = where(index < 0, index + Size(size), index) if wraps else index
    clamped = minimum(maximum(wrapped, 0), Size(size - 1))
    return Pick(clamped, clamped == wrapped, size)


def selected(
    shape: Shape, index: object, given: Sequence[object], wraps: bool = True
) -> tuple[Selection, list[Pick]]:
    """`index` has PICK in the place of each of the given indices."""
    entries = one_entry_an_axis(index, shape)
    is_picked = [isinstance(entry, str) and entry == PICK for entry in entries]
    if not isinstance(given, list | tuple) or len(given) != sum(is_picked):
        raise fail(f"index {index!r:.60} must have one {PICK!r} for each of its indices.")
    tensors = iter(map(_index_tensor, given))
    picks: list[Pick] = []
    spans: list[Span] = []
    sizes: list[int] = []  # of the axes that slices and None give
    axes: list[int] = []
    start = None  # of the indices' own axes, among those
    for entry, picked in zip(entries, is_picked, strict=True):
        if picked:
            picks.append(pick(next(tensors), len(spans), shape, wraps))
            spans.append(Span(0, shape[len(spans)], 1))
        elif entry is not None:
            spans.append(span_of(entry, len(spans), shape))
        if entry is None:
            sizes.append(1)
        elif isinstance(entry, slice):
            axes.append(len(sizes))
            sizes.append(spans[-1].length)
        else:
            axes.append(PICKED if picked else DROPPED)
            start = len(sizes) if start is None else start

    start = start if start is not None and _are_neighbours(index) else 0
    common = checks.broadcast([each.positions.shape for each in picks]) if picks else ()
    axes = [axis + len(common) if axis >= start else axis for axis in axes]
    whole = checks.shape((*sizes[:start], *common, *sizes[start:]))

    def placed(x: Tensor) -> Tensor:
        ones = (1,) * (len(sizes) - start)
        return reshape(x, (1,) * (len(whole) - len(ones) - x.ndim) + x.shape + ones)

    picks = [Pick(placed(each.positions), placed(each.is_valid), each.size) for each in picks]
    return Selection(whole, tuple(spans), tuple(axes)), picks


def _are_neighbours(index: object) -> bool:
    """Whether nothing stands between the indices and integers. Else their axes come first."""
    entries = enumerate(index if isinstance(index, tuple) else (index,))
    places = [at for at, x in entries if not (x is None or x is ... or isinstance(x, slice))]
    return places[-1] - places[0] < len(places)


def gathered(x: Node, selection: Selection, picks: Sequence[Pick]) -> Node:
    operands = (x, *(each.positions.node for each in picks))
    return Node(GATHER, operands, selection.shape, x.dtype, {"selection": selection})


def updated(
    x: Node,
    selection: Selection,
    picks: Sequence[Pick],
    values: Tensor,
    is_kept: Tensor,
    combiner: str | None = None,
) -> Node:
    operands = (broadcast_to(values, selection.shape), is_kept, *(each.positions for each in picks))
    attrs = {"selection": selection, "combiner": combiner}
    return Node(UPDATE, (x, *(each.node for each in operands)), x.shape, x.dtype, attrs)


def _is_last(picks: Sequence[Pick], is_valid: Tensor) -> Tensor:
    """Whether no later index is the same. A table notes each element's last writer, and is only
    touched where the indices point."""
    sizes = tuple(each.size for each in picks)
    spans = tuple(Span(0, size, 1) for size in sizes)
    selection = Selection(is_valid.shape, spans, (PICKED,) * len(picks))
    writer = positions(is_valid.shape)
    table = updated(Node(EMPTY, (), sizes, INT64), selection, picks, writer, is_valid)
    table = updated(table, selection, picks, writer, is_valid, "max")
    return Tensor(gathered(table, selection, picks)) == writer


def replaced(
    x: Node, selection: Selection, picks: Sequence[Pick], values: Tensor, last_wins: bool = True
) -> Node:
    is_kept = tensor_of(True)
    for each in picks:
        is_kept = is_kept & each.is_valid
    if last_wins and not are_identical(is_kept.shape, (1,) * is_kept.ndim):
        is_kept = is_kept & _is_last(picks, is_kept)
    return updated(x, selection, picks, retype(values, x.dtype), is_kept)


def rows_of(x: Tensor, index: Tensor) -> Tensor:
    """x[index], with no check: an index that is out of range is clamped."""
    shape, spans = index.shape + x.shape[1:], tuple(Span(0, size, 1) for size in x.shape)
    selection = Selection(shape, spans, (PICKED, *range(index.ndim, len(shape))))
    placed = reshape(index, index.shape + (1,) * (x.ndim - 1))
    return Tensor(gathered(x.node, selection, [_clamped(placed, x.shape[0])]))


def lines(shape: Shape, axis: int, source: Shape) -> Selection:
    axes = tuple(PICKED if each == axis else each for each in range(len(shape)))
    return Selection(shape, tuple(Span(0, size, 1) for size in source), axes)


def _clamped(index: Tensor, size: int) -> Pick:
    return Pick(minimum(maximum(retype(index, INT64), 0), Size(size - 1)), tensor_of(True), size)


def _along_lines(x: Node, index: Pick, axis: int) -> Node:
    shape = checks.broadcast([(*x.shape[:axis], 1, *x.shape[axis + 1 :]), index.positions.shape])
    source = broadcast_to(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    return gathered(source.node, lines(shape, axis, source.shape), [index])


def along_lines(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """take_along_axis, with no check: an index that is out of range is clamped."""
    return Tensor(_along_lines(x.node, _clamped(index, x.shape[axis]), axis))


def moved_along_lines(x: Tensor, to: Tensor, is_kept: Tensor, axis: int, length: int) -> Tensor:
    """Its inverse, for indices that are distinct. What gets no kept value is not written."""
    empty = Node(EMPTY, (), (*to.shape[:axis], length, *to.shape[axis + 1 :]), x.dtype)
    selection = lines(to.shape, axis, empty.shape)
    return Tensor(updated(empty, selection, [_clamped(to, length)], x, is_kept))


def scattered(values: Tensor, index: Tensor, is_kept: Tensor, size: int) -> Tensor:
    """The same into a vector, from any shape."""
    selection = Selection(values.shape, (Span(0, size, 1),), (PICKED,))
    empty = Node(EMPTY, (), (size,), values.dtype)
    return Tensor(updated(empty, selection, [_clamped(index, size)], values, is_kept))


def fitted(values: Tensor, selection: Selection) -> Tensor:
    """Without leading axes of size 1 that the selection lacks."""
    while values.ndim > len(selection.shape) and values.shape[0] == 1:
        values = reshape(values, values.shape[1:])
    return broadcast_to(values, selection.shape)


def list_indices(arguments: Attrs) -> None:
    """NumPy arrays of indices are recorded as lists, which keep any shape but an empty one."""

    def listed(indices: object) -> object:
        if isinstance(indices, np.ndarray) and (indices.size or indices.ndim == 1):
            return indices.tolist()
        return [*map(listed, indices)] if isinstance(indices, list | tuple) else indices

    arguments["indices"] = listed(arguments["indices"])


@public(prepare=list_indices)
def _gather(x: Operand, indices: Sequence[IndexOperand], index: object) -> Node:
    """x[index], where each "*" in the index stands for the next tensor or list of indices."""
    node = array_of(x)
    return gathered(node, *selected(node.shape, index, indices))


@public(prepare=list_indices)
def _update(x: Operand, values: Operand, indices: Sequence[IndexOperand], index: object) -> Node:
    """x.at[index].set(values), with indices as in gather. Of those that repeat, the last wins."""
    node = array_of(x)
    selection, picks = selected(node.shape, index, indices)
    return replaced(node, selection, picks, fitted(cast(values, node.dtype), selection))


@public(prepare=list_indices)
def take(x: Operand, indices: IndexOperand, axis: int | None = None) -> Tensor:
    """The elements at these indices along an axis, or of the flattened x. Negative ones wrap."""
    node = array_of(x)
    if axis is None:
        return _gather(reshape(node, -1), [indices], PICK)
    return _gather(node, [indices], (*[slice(None)] * checks.axis(axis, node.shape), PICK))


@public(prepare=list_indices)
def take_along_axis(x: Operand, indices: IndexOperand, axis: int | None = -1) -> Node:
    """Each line of x along an axis, at the indices of its own line. The other axes broadcast."""
    node, index = array_of(x), _index_tensor(indices)
    if axis is None:
        node, axis = reshape(node, -1).node, 0
    axis = checks.axis(axis, node.shape)
    if index.ndim != len(node.shape):
        raise fail(f"indices of shape {index.shape} must have as many axes as {node.shape}.")
    return _along_lines(node, pick(index, axis, node.shape), axis)
