"""Scales of FP8 operands that stay the same along K are applied to the sums.

The operands are then exact in 16 bits, whatever type they were dequantized to, and so a matmul
or attention runs on tensor cores.
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fuseplan.dtypes import E8M0, FLOAT16, FLOAT32, FLOAT64
from fuseplan.graph.attention.mods import ScoreMod, argument
from fuseplan.graph.attention.nodes import ATTENTION, BYPRODUCT, Attending
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import Node, ancestors, calling
from fuseplan.graph.ops.contractions import MATMUL, matmul
from fuseplan.graph.ops.conversion import CAST, RETYPE, retype
from fuseplan.graph.ops.declare import POINTWISE_OPS
from fuseplan.graph.ops.views import TRANSPOSE, broadcast_to

DEEPEST = 8  # nodes between an operand and its FP8 values


class Scaled(NamedTuple):
    values: Tensor
    scales: tuple[Tensor, ...]  # of the same rank


def _scaled(node: Node, depth: int = DEEPEST) -> Scaled | None:
    if node.dtype.is_fp8:
        return None if node.dtype is E8M0 or node.weak else Scaled(Tensor(node), ())
    if not depth or not node.dtype.is_float:
        return None
    if node.op is POINTWISE_OPS["multiply"]:
        for x, scale in (node.inputs, node.inputs[::-1]):
            if x.shape == node.shape and (found := _scaled(x, depth - 1)):
                shape = (1,) * (len(x.shape) - len(scale.shape)) + scale.shape
                wide = retype(scale, FLOAT32).reshape(shape)
                return Scaled(found.values, (*found.scales, wide))
    found = _scaled(node.inputs[0], depth - 1) if node.op in (TRANSPOSE, RETYPE, CAST) else None
    if found and node.op is TRANSPOSE:
        values, *scales = (x.transpose(node.attrs["axes"]) for x in (found.values, *found.scales))
        return Scaled(values, tuple(scales))
    rounds_scaled = found and found.scales and node.op is CAST and node.dtype.is_half
    return None if rounds_scaled else found


def _times(x: Tensor, scales: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, scales, x)


def _matmul(node: Node, operands: list[Node]) -> Node | None:
    a, b = map(_scaled, operands)
    if not a or not b:
        return None
    if any(x.shape[-1] != 1 for x in a.scales) or any(x.shape[-2] != 1 for x in b.scales):
        return None
    return retype(_times(matmul(a.values, b.values), (*a.scales, *b.scales)), node.dtype).node


def _by_query_head(scale: Tensor, heads: int) -> Tensor:
    batch, count, *rest = scale.shape
    if count == 1:
        return scale
    repeated: Tensor = broadcast_to(scale[:, :, None], (batch, count, heads // count, *rest))
    return repeated.reshape(batch, heads, *rest)


def _attention(attending: Attending) -> tuple[Attending, list[Tensor]] | None:
    """On the values themselves, and the scales of its result."""
    q, k, v = (_scaled(attending.arrays[name].node) for name in "qkv")
    if not q or not k or not v:
        return None
    if any(x.shape[3] != 1 for x in q.scales + k.scales) or any(x.shape[2] != 1 for x in v.scales):
        return None
    if "page_table" in attending.arrays and any(
        x.shape[0] != 1 or x.shape[2] != 1 for x in k.scales + v.scales
    ):
        return None
    heads = attending.space[1]
    factors = [*q.scales, *(_by_query_head(x, heads).mT for x in k.scales)]
    single = [x for x in factors if x.shape == (1, 1, 1, 1)]
    varying = [x for x in factors if x.shape != (1, 1, 1, 1)]
    scale = attending.formulas["scale"]
    formulas = attending.formulas | {"scale": _times(scale, single).reshape(scale.shape)}
    narrow = zip("qkv", (q, k, v), strict=True)
    arrays = attending.arrays | {name: retype(x.values, FLOAT16) for name, x in narrow}
    changed = replace(attending, arrays=arrays, formulas=formulas)
    if varying:
        old = Tensor(argument("score", attending.space, FLOAT32))
        new = _times(old, varying)
        new = attending.mod.applied(new, attending.captured)[0] if attending.mod else new
        mod = ScoreMod.between(old.node, [broadcast_to(new, attending.space).node])
        changed = replace(changed, mod=mod, captured=tuple(map(Tensor, mod.captured)))
    return changed, [_by_query_head(x, heads) for x in v.scales]


def with_scaled_sums(graph: Graph) -> Graph:
    nodes = ancestors(port.node for port in graph.outputs.values())
    lses: dict[Node, Node] = {}  # by the attention that was replaced

    def replacement(node: Node, made: Mapping[Node, Node]) -> Node | None:
        if node.op is BYPRODUCT:
            return lses.get(node.inputs[0])
        is_forward = node.op is ATTENTION and node.attrs["result"] == "y"
        if not (is_forward or node.op is MATMUL) or node.dtype is FLOAT64:
            return None
        operands = [made[operand] for operand in node.inputs]
        with calling(node.call):
            if node.op is MATMUL:
                return _matmul(node, operands)
            if not (found := _attention(Attending.of(node, operands))):
                return None
            attending, scales = found
            y = attending.node("y", FLOAT32)
            lses[node] = attending.byproduct(y)
            return retype(_times(Tensor(y), scales), node.dtype).node

    return graph.rewritten(replacement) if any(x.dtype.is_fp8 for x in nodes) else graph
