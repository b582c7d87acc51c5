"""Finds the values that are wider than what they are computed from, as dequantized weights are."""

from collections.abc import Sequence

from fuseplan.graph.node import INDEX, Kind, Node
from fuseplan.graph.ops.indexing import GATHER
from fuseplan.graph.ops.views import CONCATENATE, SLICE
from fuseplan.layout import present_count

MOST_NODES = 64  # in one formula
MOST_PACKED = 8  # values in an element

Shares = dict[Node, float]  # the bytes of each source that one element of a value takes


def _share(node: Node) -> float:
    """Of a value that is read as it is."""
    if node.op is INDEX or node.weak:
        return 0
    if node.op is GATHER and (count := present_count(node.shape)):
        return node.dtype.size * min(1, present_count(node.inputs[0].shape) / count)
    return node.dtype.size


def _is_narrow(node: Node) -> bool:
    return node.dtype.is_fp8 or (node.dtype.is_integer and node.dtype.bits <= 32)


class Widening:
    """Follows each value back through pointwise ops and views, for as long as that leads to fewer
    bytes. Sizes are taken at their present values: any answer is right at every size."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.shares: dict[Node, Shares] = {}
        self._lengths: dict[Node, int] = {}  # of the formulas; a source has none
        for node in nodes if any(map(_is_narrow, nodes)) else ():
            length = 1 + sum(self._lengths.get(x, 0) for x in node.inputs)
            shares = self._through(node) if length <= MOST_NODES else None
            self.shares[node] = shares or {node: _share(node)}
            if shares:
                self._lengths[node] = length

    def narrow_source(self, node: Node) -> Node | None:
        """If a float value is mostly made from narrower elements, their node."""
        shares = self.shares.get(node)
        if not shares or not node.dtype.is_float or sum(shares.values()) >= node.dtype.size:
            return None
        largest = max(shares, key=shares.__getitem__)
        is_dense = shares[largest] * MOST_PACKED >= largest.dtype.size
        return largest if is_dense and _is_narrow(largest) else None

    def _through(self, node: Node) -> Shares | None:
        count, first = present_count(node.shape), self.shares[node.inputs[0]] if node.inputs else {}
        if node.op is SLICE:
            return None if any(span.step != 1 for span in node.attrs["spans"]) else first
        if node.op is CONCATENATE:  # only parts that are cut from the same elements
            read = [{x for x, share in self.shares[part].items() if share} for part in node.inputs]
            is_even = all(part.shape == node.inputs[0].shape for part in node.inputs)
            if not is_even or any(each != read[0] for each in read):
                return None
        elif node.op.kind not in (Kind.POINTWISE, Kind.VIEW):
            return None
        shares: Shares = {}
        for operand in node.inputs if count else ():
            for source, share in self.shares[operand].items():
                spread = share * present_count(operand.shape) / count
                shares[source] = max(shares.get(source, 0), spread)
        total = sum(shares.values())
        # Integers may be on their way to being unpacked.
        is_free = node.op.kind is Kind.VIEW or (node.dtype.is_integer and total == node.dtype.size)
        return shares if is_free or total < node.dtype.size else None
