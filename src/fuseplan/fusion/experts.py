"""The forms in which a grouped product can run: decomposed, or as a contraction with ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fuseplan.fusion import prologues
from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.anchors import ContractionAnchor
from fuseplan.fusion.decompositions import ProblemsOf, apart
from fuseplan.fusion.groups import Group, Value
from fuseplan.graph import experts
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import INPUT, Node
from fuseplan.graph.ops.experts import GROUPED

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser


def decomposed(group: Group, fuser: Fuser, problems_of: ProblemsOf) -> Alternative:
    anchor, terms = group.anchor, fuser.terms
    assert isinstance(anchor, ContractionAnchor) and anchor.ends
    node, b = anchor.node, anchor.b
    shapes = [operand.shape for operand in node.inputs]
    is_transposed = node.op is GROUPED and b.strides[1] == 1
    if is_transposed:
        b = b.moved([b.strides[0], b.strides[2], b.strides[1]])
        shapes[1] = (shapes[1][0], shapes[1][2], shapes[1][1])
    known = {
        Node(INPUT, (), shape, access.dtype): Value(terms.load(access), shape)
        for access, shape in zip((anchor.a, b, anchor.ends), shapes, strict=True)
    }
    x, other, ends = map(Tensor, known)
    if node.op is GROUPED:
        root = experts.product(x, other, ends, node.dtype, is_transposed)
    else:
        root = experts.weight_gradient(x, other, ends, node.dtype)
    totals = {root.node: terms.make("accumulator", node.dtype)}
    whole = apart(group.shape, known, totals, group.stores, {}, fuser, problems_of)
    return prologues.after_storing(whole, anchor.computed)
