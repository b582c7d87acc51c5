"""Chooses each value's order in memory, for the whole graph, by what its readers and writers pay.

Pointwise ops and views tie an axis of one value to an axis of the next. Whatever makes or uses any
of those values says what it would save if that axis were innermost, and the largest total wins. So
a residual stream takes the order of its many layers, and not of whichever value came first.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fuseplan.dtypes import DType
from fuseplan.graph.attention.nodes import ATTENTION
from fuseplan.graph.node import Kind, Node
from fuseplan.graph.ops.contractions import is_convolution
from fuseplan.graph.ops.views import RESHAPE, TRANSPOSE
from fuseplan.layout import (
    Order,
    Shape,
    channels_last,
    dense_strides,
    memory_order,
    restride,
    round_up,
)
from fuseplan.lazy import cached_property
from fuseplan.symbolic import dims_in, value_of

# What the wrong innermost axis costs, in passes over the value.
TRANSPOSING = 1  # in a kernel that runs anyway
SWEEPING_AGAIN = 1  # a norm whose rows are strided takes a kernel for each of its reductions
CONVOLVING = 3  # a copy to channels-last, and a launch for it
LONGEST_ROW = 2**18  # that one kernel reduces and then sweeps again
SHORTEST_PADDED = 256  # elements of a row
ROW_ALIGNMENT = 8  # the same, of 16 bits each

Axis = tuple[Node, int]
Saving = tuple[Node, Iterable[int], int]  # passes, if any of these axes is innermost


def innermost(shape: Shape, order: Order | None) -> int | None:
    """Of the axes that have several elements."""
    axes = range(len(shape)) if order is None else order
    return next((axis for axis in reversed(axes) if value_of(shape[axis]) > 1), None)


def with_aligned_rows(shape: Shape, dtype: DType, order: Order | None) -> Shape | None:
    """The shape of a buffer whose rows start where tensor cores need; None if they do anyway."""
    axis = innermost(shape, order)
    if axis is None or len(shape) < 2 or not dtype.is_half or dims_in([run := shape[axis]]):
        return None
    if run < SHORTEST_PADDED or run % ROW_ALIGNMENT == 0:
        return None
    return (*shape[:axis], round_up(run, ROW_ALIGNMENT), *shape[axis + 1 :])


def natural_order(contraction: Node) -> Order:
    rank = len(contraction.shape)
    return channels_last(rank) if is_convolution(contraction) else tuple(range(rank))


class Layouts:
    """Sizes are taken at their present values: any order is right at every size."""

    def __init__(self, nodes: Sequence[Node], given: Mapping[Node, Order | None]) -> None:
        """`nodes` follow their operands. `given` has the orders of inputs and outputs."""
        self._shapes = {node: tuple(map(value_of, node.shape)) for node in nodes}
        self._parents: dict[Axis, Axis] = {}
        for node in nodes:
            for operand in node.inputs:
                for own, its in self._ties(node, operand):
                    self._tie((node, own), (operand, its))

        self._totals: dict[Axis, int] = defaultdict(int)
        for node, axes, passes in self._savings(nodes, given):
            for root in {self._root((node, axis)) for axis in axes}:
                self._totals[root] += passes * math.prod(self._shapes[node])
        for table, axis, elements in [*self._table_reads(nodes)]:
            self._totals[self._root((table, axis))] += TRANSPOSING * elements

        self.orders: dict[Node, Order | None] = {}
        for node in nodes:
            self.orders[node] = self._chosen(node) if node.inputs else given.get(node)

    def rows_meet_matmul(self, node: Node, order: Order) -> bool:
        """Whether its innermost axis is tied to one of a matrix that a matmul takes or gives."""
        axis = innermost(node.shape, order)
        return axis is not None and self._root((node, axis)) in self._matrix_axes

    @cached_property
    def _matrix_axes(self) -> set[Axis]:
        products = (x for x in self._shapes if x.op.kind is Kind.CONTRACTION)
        matrices = (
            x for each in products if not is_convolution(each) for x in (each, *each.inputs)
        )
        return {self._root((x, axis)) for x in matrices for axis in range(len(x.shape))[-2:]}

    def _ties(self, node: Node, operand: Node) -> Iterable[tuple[int, int]]:
        """Pairs of axes, the node's and the operand's. A value that is broadcast ties nothing."""
        shape, source = self._shapes[node], self._shapes[operand]
        own, its = _long_axes(shape), _long_axes(source)
        if node.op is TRANSPOSE:
            return enumerate(node.attrs["axes"])
        if node.op is RESHAPE:
            steps, source_steps = dense_strides(shape), dense_strides(source)
            return ((a, b) for a in own for b in its if steps[a] == source_steps[b])
        if node.op.kind is Kind.ATTENTION:
            return ()
        is_alike = len(own) == len(its) and node.op.kind is not Kind.CONTRACTION
        return zip(own, its, strict=True) if is_alike else ()

    def _tie(self, first: Axis, second: Axis) -> None:
        first, second = self._root(first), self._root(second)
        if first != second:
            self._parents[first] = second

    def _root(self, axis: Axis) -> Axis:
        path = []
        while axis in self._parents:
            path.append(axis)
            axis = self._parents[axis]
        self._parents.update(dict.fromkeys(path, axis))
        return axis

    def _savings(
        self, nodes: Sequence[Node], given: Mapping[Node, Order | None]
    ) -> Iterator[Saving]:
        for node, order in given.items():
            if (
                order
                and node in self._shapes
                and (axis := innermost(node.shape, order)) is not None
            ):
                yield node, [axis], TRANSPOSING
        for node in nodes:
            if is_convolution(node):
                yield from ((x, [1], CONVOLVING) for x in (node, *node.inputs))
            elif node.op.kind is Kind.CONTRACTION:
                yield node, [len(node.shape) - 1], TRANSPOSING
                yield from ((x, range(len(x.shape))[-2:], TRANSPOSING) for x in node.inputs)
            elif node.op is ATTENTION:
                yield from ((x, [3], CONVOLVING) for x in (node, *node.inputs[:3]))
                at_scores = node.inputs[len(node.attrs["arrays"]) :]
                yield from ((x, [len(x.shape) - 1], TRANSPOSING) for x in at_scores if x.shape)
        for reduction in self._swept_again(nodes):
            source = reduction.inputs[0]
            shape, long = self._shapes[source], _long_axes(self._shapes[source])
            axes = [axis for axis in long if axis in reduction.attrs["axes"]]
            is_one_run = axes and long.index(axes[-1]) - long.index(axes[0]) < len(axes)
            if is_one_run and math.prod(shape[axis] for axis in axes) <= LONGEST_ROW:
                yield source, axes, SWEEPING_AGAIN

    def _table_reads(self, nodes: Sequence[Node]) -> Iterator[tuple[Node, int, int]]:
        """What is broadcast, such as a rotary embedding's angles, follows the value it meets."""
        for node in (x for x in nodes if x.op.kind is Kind.POINTWISE):
            shape, totals = self._shapes[node], self._worth(node)
            best = max(totals, key=totals.__getitem__, default=None)
            if best is None or not totals[best]:
                continue
            for operand in node.inputs:
                own = _long_axes(self._shapes[operand])
                axis = best + len(operand.shape) - len(shape)
                if 1 < len(own) < len(totals) and axis in own:
                    yield operand, axis, math.prod(shape)

    def _worth(self, node: Node) -> dict[int, int]:
        """Of each long axis, as the innermost."""
        axes = _long_axes(self._shapes[node])
        return {axis: self._totals.get(self._root((node, axis)), 0) for axis in axes}

    def _swept_again(self, nodes: Sequence[Node]) -> Iterable[Node]:
        """The reductions whose results are spread back over their operands' shape."""
        derived_from: dict[Node, Node] = {}
        found: dict[Node, None] = {}
        for node in nodes:
            if node.op.kind is Kind.REDUCTION:
                derived_from[node] = node
            elif node.op.kind in (Kind.POINTWISE, Kind.VIEW):
                for reduction in filter(None, map(derived_from.get, node.inputs)):
                    if self._shapes[node] == self._shapes[reduction.inputs[0]]:
                        found[reduction] = None
                    else:
                        derived_from[node] = reduction
        return found

    def _chosen(self, node: Node) -> Order | None:
        """The order in which its elements arrive, unless another axis is worth more."""
        order, shape = self._arriving(node), self._shapes[node]
        totals, present = self._worth(node), innermost(shape, order)
        best = max(totals, key=totals.__getitem__, default=None)
        if best is None or present is None or totals[best] <= totals[present]:
            return order
        usual = (tuple(range(len(shape))), channels_last(len(shape)))
        moved = (*(axis for axis in order or usual[0] if axis != best), best)
        return next(each for each in (*usual, moved) if innermost(shape, each) == best)

    def _arriving(self, node: Node) -> Order | None:
        rank, first = len(node.shape), node.inputs[0]
        if node.op.kind is Kind.CONTRACTION:
            return natural_order(node)
        if node.op is ATTENTION:
            order = self.orders[node.inputs[node.attrs["result"] in ("dk", "dv")]]
            return order if order and order[-1] == 3 else None
        if node.op is TRANSPOSE:
            return tuple(map(node.attrs["axes"].index, self.orders[first] or range(rank)))
        if node.op is RESHAPE:
            shape, source = self._shapes[node], self._shapes[first]
            strides = restride(source, dense_strides(source, self.orders[first]), shape)
            return memory_order(shape, strides) if strides and self.orders[first] else None
        inherited = (self.orders[x] for x in node.inputs if len(x.shape) == rank)
        return next(filter(None, inherited), None)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]
