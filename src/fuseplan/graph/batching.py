"""vmap. It works on primitives, so every composite op comes with it.

A function is traced on one example. Each node that depends on the example is then made again, with
the batch as its first axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuseplan.graph.attention import mods
from fuseplan.graph.attention.nodes import ATTENTION, BYPRODUCT, Attending
from fuseplan.graph.calls import Tensor, as_one_call
from fuseplan.graph.node import EMPTY, Attribute, Kind, Node, Op, ancestors, calling, current_call
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.contractions import CONV, DGRAD, MATMUL, WGRAD
from fuseplan.graph.ops.experts import GROUPED, GROUPED_WGRAD
from fuseplan.graph.ops.indexing import CHECK_INDEX, GATHER, UPDATE, Selection
from fuseplan.graph.ops.sources import full
from fuseplan.graph.ops.views import (
    BROADCAST,
    CONCATENATE,
    REPEAT,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    Span,
    broadcast_to,
    concatenate,
    reshape,
    transpose,
)

# The axes of a convolution's operands and result in which the batch becomes further groups.
GROUP_AXES = {CONV: (1, 0, 1), DGRAD: (1, 0, 1), WGRAD: (1, 1, 0)}
SHARED_BY_SEQUENCES = ("q_offsets", "kv_offsets", "page_table")


def vmapped(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    is_batched: Sequence[bool],
) -> list[Tensor]:
    """The function's results for each element along the first axis of the batched inputs."""
    batches = {n: x for n, x in enumerate(inputs) if is_batched[n]}
    examples = {n: _example(x) for n, x in batches.items()}
    results = function([examples.get(n, x) for n, x in enumerate(inputs)])
    batcher = Batcher({examples[n].node: x.node for n, x in batches.items()})
    return as_one_call("vmap", (*results, *batches.values()), lambda: batcher.lifted(results))


def _example(x: Tensor) -> Tensor:
    def one() -> list[Tensor]:
        return [Tensor(Node(EMPTY, (), x.node.shape[1:], x.dtype))]

    return as_one_call("vmap", (x,), one)[0]


class Batcher:
    def __init__(self, batches: dict[Node, Node]) -> None:
        self._made = batches  # for each node of one example, that of the whole batch
        self._size = next(iter(batches.values())).shape[0]
        self._attentions: dict[Node, list[Node]] = {}

    def lifted(self, results: Sequence[Tensor]) -> list[Tensor]:
        if not self._size:
            return [full((0, *y.node.shape), 0, y.dtype) for y in results]
        for node in ancestors(y.node for y in results):
            if not self._made.keys().isdisjoint(node.inputs):
                with calling(node.call or current_call.get()):
                    self._made[node] = self._lifted(node)
        return [Tensor(self._whole(y.node)) for y in results]

    def _lifted(self, node: Node) -> Node:
        op, attrs, shape = node.op, node.attrs, (self._size, *node.shape)
        if op.kind is Kind.POINTWISE or op in (CHECK_INDEX, MATMUL):
            return self._like(node, [self._aligned(x, node) for x in node.inputs])
        if op in (GATHER, UPDATE):
            return self._indexing(node)
        if op in (ATTENTION, BYPRODUCT):
            return self._attention(node)
        if op in GROUP_AXES:
            return self._convolution(node)
        if op in (GROUPED, GROUPED_WGRAD):
            each = (Node(op, x, node.shape, node.dtype, attrs) for x in self._examples(node))
            return self._stacked([*each], node)
        if op is RESHAPE:
            return reshape(self._made[node.inputs[0]], shape).node
        if op is BROADCAST:
            return broadcast_to(self._aligned(node.inputs[0], node), shape).node
        changed = {} if op.kind is Kind.WINDOW else _SHIFTED[op](self._size, **attrs)
        return self._like(node, [*map(self._whole, node.inputs)], **changed)

    def _like(self, node: Node, operands: Sequence[Node], **changed: Attribute) -> Node:
        shape, attrs, types = (self._size, *node.shape), node.attrs | changed, node.operand_types
        return Node(node.op, tuple(operands), shape, node.dtype, attrs, operand_types=types)

    def _whole(self, x: Node) -> Node:
        """With the batch's axis, even if it is the same for each example."""
        if x in self._made:
            return self._made[x]
        shape = (self._size, *x.shape)
        return Node(EMPTY, (), shape, x.dtype) if x.op is EMPTY else broadcast_to(x, shape).node

    def _aligned(self, x: Node, user: Node | Selection) -> Node:
        """Ready to broadcast against the user's shape, behind the batch's axis."""
        if x not in self._made:
            return x
        ones = (1,) * (len(user.shape) - len(x.shape))
        return reshape(self._made[x], (self._size, *ones, *x.shape)).node

    def _folded(self, x: Node, axis: int) -> Node:
        """With the batch as the outer part of one of its axes."""
        rank, shape = len(x.shape), list(x.shape)
        shape[axis] *= self._size
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)]
        return reshape(transpose(self._whole(x), order), shape).node

    def _indexing(self, node: Node) -> Node:
        x, *others = node.inputs
        _, spans, axes = old = node.attrs["selection"]
        axes = tuple(axis + 1 if axis >= 0 else axis for axis in axes)
        if x in self._made or node.op is UPDATE:
            x, spans, axes = self._whole(x), (Span(0, self._size, 1), *spans), (0, *axes)
        operands = [self._aligned(each, old) for each in others]
        if node.op is UPDATE:
            operands[0] = self._whole(others[0])
        selection = Selection((self._size, *old.shape), spans, axes)
        return self._like(node, [x, *operands], selection=selection)

    def _convolution(self, node: Node) -> Node:
        (a, b), groups, size = node.inputs, node.attrs["groups"], self._size
        if node.op is not WGRAD and b not in self._made:  # one filter for more images
            operands, axis = (self._folded(a, 0), b), 0
        else:
            first, second, axis = GROUP_AXES[node.op]
            operands, groups = (self._folded(a, first), self._folded(b, second)), groups * int(size)
        before, (inner, *after) = node.shape[:axis], node.shape[axis:]
        shape = (*before, size * inner, *after)
        attrs = node.attrs | {"shape": shape, "groups": groups}
        y = reshape(
            Node(node.op, operands, shape, node.dtype, attrs), (*before, size, inner, *after)
        )
        return transpose(y, [axis, *range(axis), *range(axis + 1, y.ndim)]).node

    def _attention(self, node: Node) -> Node:
        if node.op is BYPRODUCT:
            parts = [Attending.of(x).byproduct(x) for x in self._attentions[node.inputs[0]]]
        else:
            each = self._attendings(node)
            parts = self._attentions[node] = [
                x.node(node.attrs["result"], node.dtype) for x in each
            ]
        return self._stacked(parts, node)

    def _examples(self, node: Node) -> list[tuple[Node, ...]]:
        """Its operands for each example, where it has no form for a batch."""
        made = self._made
        return [
            tuple(Tensor(made[x])[n].node if x in made else x for x in node.inputs)
            for n in range(self._size)
        ]

    def _stacked(self, parts: Sequence[Node], node: Node) -> Node:
        joined = parts[0] if len(parts) == 1 else concatenate(parts)
        return reshape(joined, (self._size, *node.shape)).node

    def _attendings(self, node: Node) -> list[Attending]:
        """One with more sequences, if their operands can tell them apart; or one an example."""
        one, made = Attending.of(node), self._made
        single = (one.formulas["scale"], one.arrays.get("sinks"))
        varies = any(x is not None and x.node in made for x in single)
        if varies or any(name in one.arrays for name in SHARED_BY_SEQUENCES):
            return [Attending.of(node, inputs) for inputs in self._examples(node)]

        def folded(x: Tensor) -> Tensor:
            _, *rest = padded = (1,) * (4 - x.ndim) + x.shape
            if x.node not in made and padded[0] == 1:
                return x
            whole = reshape(self._whole(x.node), (self._size, *padded))
            spread = broadcast_to(whole, (self._size, one.space[0], *rest))
            return reshape(spread, (self._size * one.space[0], *rest))

        arrays = {
            name: x if name == "sinks" else Tensor(self._folded(x.node, 0))
            for name, x in one.arrays.items()
        }
        formulas = {name: folded(x) for name, x in one.formulas.items()}
        checks = tuple(Tensor(made.get(x.node, x.node)) for x in one.checks)
        many = replace(one, arrays=arrays, formulas=formulas, checks=checks)
        if one.mod is None:
            return [many]
        scores = mods.argument("score", many.space, one.mod.scores.dtype)
        results = one.mod.applied(Tensor(scores), [*map(folded, one.captured)])
        mod = mods.ScoreMod.between(scores, [x.node for x in results])
        return [replace(many, mod=mod, captured=tuple(map(Tensor, mod.captured)))]


# From the batch's size and a node's attributes, those that change.
_SHIFTED: dict[Op, Callable[..., dict[str, Attribute]]] = {
    TRANSPOSE: lambda size, axes: {"axes": (0, *(axis + 1 for axis in axes))},
    SLICE: lambda size, spans: {"spans": (Span(0, size, 1), *spans)},
    CONCATENATE: lambda size, axis: {"axis": axis + 1},
    REPEAT: lambda size, scale: {"scale": (1, *scale)},
    reductions.REDUCE: lambda size, axes, **_: {"axes": tuple(axis + 1 for axis in axes)},
}
