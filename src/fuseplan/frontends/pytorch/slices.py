"""The gradients of slices that tile an axis, as a rotary embedding's halves do, are concatenated.

PyTorch pads each with zeros and adds them up. Every reader would gather from all of them.
"""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fuseplan.frontends.pytorch.lowering import aten


class Piece(NamedTuple):
    axis: int
    start: int
    end: int
    gradient: Node


def concatenate_gradients(graph: Graph) -> None:
    sums: dict[Node, list[Piece]] = {}
    for node in graph.nodes:
        if node.target is aten.slice_backward.default and (piece := _piece(node)):
            sums[node] = [piece]
        elif node.target is aten.add.Tensor and all(x in sums for x in node.args):
            if node.kwargs or not _are_alike(*(x.meta["val"] for x in node.args)):
                continue
            sums[node] = sorted((x for each in node.args for x in sums[each]), key=lambda x: x[:3])
            if _tile(sums[node], node):
                gradients = [piece.gradient for piece in sums[node]]
                node.target, node.args = aten.cat.default, (gradients, sums[node][0].axis)
    for node in reversed(sums):
        if not node.users:
            graph.erase_node(node)


def _piece(node: Node) -> Piece | None:
    """None where its place varies, or it has gaps."""
    gradient, _, dim, start, _, step = node.args
    axis = dim % node.meta["val"].ndim
    size, length = (each.meta["val"].shape[axis] for each in (node, gradient))
    if step != 1 or not all(isinstance(each, int) for each in (start, size, length)):
        return None
    first, _, _ = slice(start, None).indices(size)
    return Piece(axis, first, first + length, gradient)


def _are_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether their sum neither broadcasts nor promotes."""
    return a.dtype == b.dtype and bool(statically_known_true(sym_eq(a.shape, b.shape)))


def _tile(pieces: list[Piece], whole: Node) -> bool:
    axis = pieces[0].axis
    starts, ends = [x.start for x in pieces], [x.end for x in pieces]
    is_one_axis = all(piece.axis == axis for piece in pieces)
    return is_one_axis and [0, *ends] == [*starts, whole.meta["val"].shape[axis]]
