"""Scales of FP8 operands that stay the same along K are applied to the sums.

The operands are then exact in 16 bits, whatever type they were dequantized to, and so the product
runs on tensor cores.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fuseplan.dtypes import E8M0, FLOAT32, FLOAT64
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import Node, ancestors, calling
from fuseplan.graph.ops.contractions import MATMUL, matmul
from fuseplan.graph.ops.conversion import CAST, RETYPE, retype
from fuseplan.graph.ops.declare import POINTWISE_OPS
from fuseplan.graph.ops.views import TRANSPOSE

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


def _with_scaled_sums(node: Node, made: Mapping[Node, Node]) -> Node | None:
    if node.op is not MATMUL or node.dtype is FLOAT64:
        return None
    with calling(node.call):
        a, b = (_scaled(made[operand]) for operand in node.inputs)
        if not a or not b:
            return None
        if any(x.shape[-1] != 1 for x in a.scales) or any(x.shape[-2] != 1 for x in b.scales):
            return None
        sums = matmul(a.values, b.values)
        for scale in (*a.scales, *b.scales):
            sums = sums * scale
        return retype(sums, node.dtype).node


def with_scaled_sums(graph: Graph) -> Graph:
    nodes = ancestors(port.node for port in graph.outputs.values())
    return graph.rewritten(_with_scaled_sums) if any(x.dtype.is_fp8 for x in nodes) else graph
