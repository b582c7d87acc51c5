"""A user's score_mod and mask_mod.

Each is traced once, on arguments with no axes, so its calls are stored as any others are. Its nodes
are then lifted to all the scores at once, as vmap would.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuseplan.dtypes import DType
from fuseplan.graph import checks
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import ARGUMENT, Kind, Node, ancestors, fail
from fuseplan.graph.ops.conversion import CAST
from fuseplan.graph.ops.indexing import CHECK_INDEX, GATHER, Selection
from fuseplan.graph.ops.views import RESHAPE, SLICE, Span, broadcast_to, reshape
from fuseplan.layout import Shape

INDICES = ("b", "h", "i", "j")
RANK = len(INDICES)


def argument(role: str, shape: Shape, dtype: DType) -> Node:
    return Node(ARGUMENT, (), shape, dtype, {"role": role})


class ScoreMod(NamedTuple):
    """Pointwise work on the scaled scores. Its nodes are only a recipe: it may be applied to others
    in the place of `scores` and `captured`."""

    scores: Node
    captured: tuple[Node, ...]
    steps: tuple[Node, ...]
    results: tuple[Node, ...]  # the new scores; and for a gradient, their slope by the old

    @staticmethod
    def between(scores: Node, results: Sequence[Node]) -> ScoreMod:
        steps = {scores: None}
        for node in ancestors(results):
            if not steps.keys().isdisjoint(node.inputs):
                if node.op.kind is not Kind.POINTWISE:
                    raise fail("score_mod may only compute with the score, and not index by it.")
                steps[node] = None
        operands = (*(operand for node in steps for operand in node.inputs), *results)
        captured = tuple(node for node in dict.fromkeys(operands) if node not in steps)
        return ScoreMod(scores, captured, tuple(steps)[1:], tuple(results))

    def applied(self, scores: Tensor, captured: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip((self.scores, *self.captured), (scores, *captured), strict=True)
        made = {old: new.node for old, new in pairs}
        for step in self.steps:
            made[step] = with_operands(step, [made[operand] for operand in step.inputs])
        return [Tensor(made[result]) for result in self.results]

    def __repr__(self) -> str:
        return " ".join(step.op.name for step in self.steps)


def with_operands(node: Node, operands: Sequence[Node]) -> Node:
    """A pointwise op, or a check, on others."""
    shape = checks.broadcast([operand.shape for operand in operands])
    return Node(
        node.op, tuple(operands), shape, node.dtype, node.attrs, operand_types=node.operand_types
    )


def lifted(result: Node, name: str, bound: Mapping[str, Tensor], limits: Mapping[str, int]) -> Node:
    """A mod's result at every score. `bound` has its arguments, whose values lie below `limits`."""
    if result.shape:
        raise fail(
            f"{name} must give one value for each score, but gave the shape {result.shape}."
            " Index each tensor that it uses down to one element, as in table[h, i - j]."
        )
    made: dict[Node, Node] = {}
    for node in ancestors([result]):
        if node.op is ARGUMENT:
            if node.attrs["role"] not in bound:
                raise fail(f"{name} has no argument {node.attrs['role']!r}.")
            made[node] = bound[node.attrs["role"]].node
        elif node.op is CHECK_INDEX and _is_surely_in_range(node, limits):
            made[node] = made[node.inputs[0]]
        elif not made.keys().isdisjoint(node.inputs):
            made[node] = _lifted(node, name, made)
    return made.get(result, result)


def _is_surely_in_range(check: Node, limits: Mapping[str, int]) -> bool:
    """As in doc[i]. A check would cost a kernel."""
    (index,) = check.inputs
    source = index.inputs[0] if index.op is CAST else index
    return source.op is ARGUMENT and limits.get(source.attrs["role"], 2**63) <= check.attrs["size"]


def _lifted(node: Node, name: str, made: Mapping[Node, Node]) -> Node:
    """With the scores' axes in front of its own."""
    lead = checks.broadcast([made[x].shape[:RANK] for x in node.inputs if x in made])

    def aligned(x: Node) -> Node:
        if x not in made:
            return x
        ones = (1,) * (len(node.shape) - len(x.shape))
        return reshape(made[x], (*made[x].shape[:RANK], *ones, *x.shape)).node

    if node.op.kind is Kind.POINTWISE or node.op is CHECK_INDEX:
        return with_operands(node, [*map(aligned, node.inputs)])
    x, shape = node.inputs[0], lead + node.shape
    whole = tuple(Span(0, size, 1) for size in lead)
    if node.op is RESHAPE:
        return reshape(made[x], shape).node
    if node.op is SLICE:
        return Node(SLICE, (made[x],), shape, x.dtype, {"spans": whole + node.attrs["spans"]})
    if node.op is not GATHER:
        culprit = node.call.op if node.call else node.op.name
        raise fail(
            f"{name} calls {culprit} on what depends on its arguments. It may use pointwise ops and"
            " indexing only. Compute the rest outside it."
        )
    _, spans, axes = node.attrs["selection"]
    axes = tuple(axis + RANK if axis >= 0 else axis for axis in axes)
    if x in made:
        x, spans, axes = (
            broadcast_to(made[x], lead + x.shape).node,
            whole + spans,
            (0, 1, 2, 3, *axes),
        )
    operands = (x, *map(aligned, node.inputs[1:]))
    return Node(GATHER, operands, shape, x.dtype, {"selection": Selection(shape, spans, axes)})
