"""A border of zeros that only convolutions read becomes their own padding, and is not stored.

PyTorch's convolutions pad both ends alike, so causal ones and TensorFlow's "same" are written so.
"""

from collections.abc import Mapping

from fuseplan.graph.graph import Graph
from fuseplan.graph.node import Node, ancestors, calling, users_of
from fuseplan.graph.ops.contractions import CONV, WGRAD
from fuseplan.graph.ops.pooling import WINDOW_REDUCE, Windows
from fuseplan.graph.ops.sources import number_in
from fuseplan.symbolic import dims_in


def _borders(node: Node) -> Windows | None:
    """Those of the spatial axes, if it is what `pad` makes with zeros and fixed widths on these."""
    if node.op.name != "where" or node.inputs[1].op is not WINDOW_REDUCE:
        return None
    _, shifted, border = node.inputs
    windows: Windows = shifted.attrs["windows"]
    is_pad = shifted.attrs["combiner"] == "max" and len(windows) == len(node.shape)  # not pooling
    widths = [width for w in windows for width in (w.before, w.after)]
    if not is_pad or number_in(border) != 0 or dims_in(widths) or any(widths[:4]):
        return None
    return windows[2:]


def _unpadded(user: Node | None, padded: Node, borders: Windows) -> Windows | None:
    """The user's windows, if it can do without the border."""
    if not user or user.op not in (CONV, WGRAD) or user.inputs[1] is padded:
        return None
    pairs = list(zip(user.attrs["windows"], borders, strict=True))
    # A longer border could keep it from being a matmul, or pass the limits of the TMA.
    if any(max(b.before, b.after) > (w.taps - 1) * w.dilation for w, b in pairs):
        return None
    return tuple(w._replace(size=b.size, before=w.before + b.before) for w, b in pairs)


def with_padded_convolutions(graph: Graph) -> Graph:
    roots = [port.node for port in graph.outputs.values()]
    nodes = ancestors(roots)
    pads = {node: borders for node in nodes if (borders := _borders(node))}
    if not pads:
        return graph
    users = users_of(nodes, roots)
    windows: dict[Node | None, Windows | None] = {}
    for padded, borders in pads.items():
        found = {user: _unpadded(user, padded, borders) for user in users[padded]}
        windows |= found if all(found.values()) else {}

    def replacement(node: Node, made: Mapping[Node, Node]) -> Node | None:
        if not (own := windows.get(node)):
            return None
        padded, other = (made[x] for x in node.inputs)
        operands = (padded.inputs[1].inputs[0], other)
        with calling(node.call):
            return Node(node.op, operands, node.shape, node.dtype, node.attrs | {"windows": own})

    return graph.rewritten(replacement) if windows else graph
