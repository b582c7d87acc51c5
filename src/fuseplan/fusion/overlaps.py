"""Finds the values that are read through slices which overlap, as a stencil reads its field."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from fuseplan.graph.node import Kind, Node
from fuseplan.graph.ops.views import BROADCAST, SLICE
from fuseplan.layout import present_count


def extra_reads(nodes: Sequence[Node]) -> dict[Node, float]:
    """For each such value, how many times more than once its elements are read, on average."""
    views: dict[Node, tuple[Node, int]] = {}  # what each shows, and a number that equal ones share
    numbers: dict[Hashable, int] = {}
    reads: dict[Node, dict[int, float]] = defaultdict(dict)
    if not any(node.op is SLICE for node in nodes):
        return {}
    for node in nodes:
        for operand in node.inputs:
            base, number = views.get(operand, (operand, -1))
            if node.op is SLICE or (number >= 0 and _moves_elements(node)):
                key = number, node.op, *node.attrs.values()
                views[node] = base, numbers.setdefault(key, len(numbers))
            elif not _moves_elements(node):
                reads[base][number] = present_count(operand.shape)
    shares = {x: sum(each.values()) / max(present_count(x.shape), 1) for x, each in reads.items()}
    return {base: share - 1 for base, share in shares.items() if share > 1}


def _moves_elements(node: Node) -> bool:
    return node.op.kind is Kind.VIEW and node.op is not BROADCAST
