"""Adding at indices that may repeat, which is also indexing's gradient. Values with the same index
are summed first, in a fixed order, and then each sum is stored once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuseplan.dtypes import BOOL
from fuseplan.graph.calls import IndexOperand, Operand, Tensor, public, tensor_of
from fuseplan.graph.node import Node, fail
from fuseplan.graph.ops import indexing, reductions
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.indexing import PICKED, Pick, Selection, along_lines
from fuseplan.graph.ops.scans import Segments, scan
from fuseplan.graph.ops.sorting import sorted_lines
from fuseplan.graph.ops.sources import coordinate, full
from fuseplan.graph.ops.views import array_of, broadcast_to
from fuseplan.graph.sizes import Size
from fuseplan.layout import Shape
from fuseplan.symbolic import dims_in

FEW = 16  # indices, or places for them; every pair is then compared, and nothing sorted
SMALL_TABLE = 4096  # elements; that each looks at every index takes less time than sorting those


class Addends:
    """A selection's values with one axis in front, along which indices may repeat. Behind it are
    the axes that slices give. The key of an element is its indices as one number, or -1."""

    def __init__(self, selection: Selection, picks: Sequence[Pick], values: Tensor) -> None:
        shape, self._sizes = selection.shape, [pick.size for pick in picks]
        rest = sorted(axis for axis in selection.axes if axis >= 0)
        front = [axis for axis in range(len(shape)) if axis not in rest]
        self.count = math.prod(shape[axis] for axis in front)

        def arranged(x: Tensor) -> Tensor:
            x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
            x = broadcast_to(x, [n if a in rest else shape[a] for a, n in enumerate(x.shape)])
            return x.transpose(front + rest).reshape(self.count, *(x.shape[a] for a in rest))

        key, is_valid = tensor_of(0), tensor_of(True)
        for pick in picks:
            key, is_valid = key * Size(pick.size) + pick.positions, is_valid & pick.is_valid
        self.keys, self.values = (
            arranged(where(is_valid, key, -1)),
            arranged(broadcast_to(values, shape)),
        )
        axes = tuple(1 + rest.index(axis) if axis >= 0 else axis for axis in selection.axes)
        self.selection = Selection(self.values.shape, selection.spans, axes)

    @property
    def has_small_table(self) -> bool:
        shape = (*self._sizes, *self.values.shape[1:])
        return not dims_in(shape) and 0 < math.prod(shape) <= SMALL_TABLE

    @property
    def every_key(self) -> Tensor:
        return coordinate(math.prod(self._sizes), 0, self.keys.ndim)

    def sums_at(self, keys: Tensor) -> Tensor:
        return reductions.sum(where(keys[:, None] == self.keys, self.values, 0), 1)

    def totals(self) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and their sums; and whether each is to be stored, as only one of a key is."""
        keys, place = self.keys, coordinate(self.count, 0, self.keys.ndim)
        if self.count <= FEW:
            is_repeated = (keys[:, None] == keys) & (place < place[:, None])
            return keys, self.sums_at(keys), ~reductions.any(is_repeated, 1) & (keys >= 0)
        if self.has_small_table:
            every = self.every_key
            return every, self.sums_at(every), reductions.any(every[:, None] == keys, 1)
        lines = sorted_lines(keys, 0, descends=False, wanted=self.count)
        keys, order = (x.reshape(keys.shape) for x in (lines.keys, lines.origins))
        values = along_lines(self.values, order, 0)
        is_last = (place == Size(self.count - 1)) | (along_lines(keys, place + 1, 0) != keys)
        return keys, scan("sum", values, 0, Segments(keys, keys)), is_last & (keys >= 0)

    def picks(self, keys: Tensor, is_kept: Tensor) -> list[Pick]:
        keys, found = where(keys < 0, 0, keys), []
        for size in reversed(self._sizes[1:]):
            found.append(Pick(keys % Size(size), is_kept, size))
            keys = keys // Size(size)
        return [Pick(keys, is_kept, self._sizes[0]), *reversed(found)]


def added(x: Node, selection: Selection, picks: Sequence[Pick], values: Tensor) -> Node:
    values, is_kept = retype(values, x.dtype.compute), tensor_of(True)
    if picks and 0 not in selection.shape:
        addends = Addends(selection, picks, values)
        keys, values, is_kept = addends.totals()
        selection = addends.selection._replace(shape=values.shape)
        picks = addends.picks(keys, is_kept)
    new = retype(Tensor(indexing.gathered(x, selection, picks)) + values, x.dtype)
    return indexing.updated(x, selection, picks, new, is_kept)


def gradient_of(shape: Shape, selection: Selection, picks: Sequence[Pick], g: Tensor) -> Tensor:
    """Of an array, from that of its selection. Where there are few indices or few places, as with
    a loss's targets, each place looks for its own, and so the result is never stored."""
    pairs = zip(selection.spans, selection.axes, shape, strict=True)
    is_whole = all(axis == PICKED or (axis >= 0 and span == (0, n, 1)) for span, axis, n in pairs)
    addends, sizes = Addends(selection, picks, g), [pick.size for pick in picks]
    if not is_whole or not (min(addends.count, math.prod(sizes)) <= FEW or addends.has_small_table):
        return Tensor(added(full(shape, 0, g.dtype).node, selection, picks, g))
    sums = addends.sums_at(addends.every_key)
    numbers = iter(range(len(picks)))
    axes = [next(numbers) if a == PICKED else len(picks) + a - 1 for a in addends.selection.axes]
    return sums.reshape(*sizes, *sums.shape[1:]).transpose(axes)


@public(prepare=indexing.list_indices)
def _add_at(x: Operand, values: Operand, indices: Sequence[IndexOperand], index: object) -> Node:
    """x.at[index].add(values), with indices as in gather. Those that repeat all count."""
    node = array_of(x)
    if node.dtype is BOOL:
        raise fail("bool cannot be added to. Cast x to an integer type.")
    selection, picks = indexing.selected(node.shape, index, indices)
    return added(
        node, selection, picks, indexing.fitted(cast(values, node.dtype.compute), selection)
    )
