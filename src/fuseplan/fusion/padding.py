"""Uneven padding that is written around a convolution becomes its own.

PyTorch's convolutions pad both ends alike. So causal ones and TensorFlow's "same" either pad their
input first, which would be stored, or cut off their last positions, which would end their kernel.
"""

from collections.abc import Mapping

from fuseplan.graph.graph import Graph
from fuseplan.graph.node import Attrs, Kind, Node, Users, ancestors, calling, users_of
from fuseplan.graph.ops.contractions import CONV, WGRAD
from fuseplan.graph.ops.pooling import WINDOW_REDUCE, Windows
from fuseplan.graph.ops.sources import number_in
from fuseplan.graph.ops.views import SLICE
from fuseplan.symbolic import are_identical, dims_in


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


def _trimmed(cut: Node, users: Users) -> dict[Node, Attrs]:
    """If the slice only takes padding off the end of a convolution: that and the pointwise work
    between them, each with the attributes that it then has."""
    spans, (node,), found = cut.attrs["spans"], cut.inputs, {}
    if not all(are_identical((span.start, span.step), (0, 1)) for span in spans):
        return {}
    while node.op.kind is Kind.POINTWISE and len(users[node]) == 1:
        spatial = [x for x in node.inputs if not _is_per_channel(x, node)]
        if len(spatial) != 1 or not are_identical(spatial[0].shape, node.shape):
            return {}
        found[node], node = node.attrs, spatial[0]
    is_alone = node.op is CONV and len(users[node]) == 1
    if not is_alone or not are_identical(node.shape[:2], cut.shape[:2]):
        return {}
    pairs = zip(node.attrs["windows"], cut.shape[2:], strict=True)
    windows = tuple(w._replace(count=count) for w, count in pairs)
    if dims_in(w.after for w in windows) or any(w.after <= -w.stride for w in windows):
        return {}
    return found | {node: node.attrs | {"windows": windows, "shape": cut.shape}}


def _is_per_channel(operand: Node, user: Node) -> bool:
    spatial = operand.shape[::-1][: len(user.shape) - 2]
    return are_identical(spatial, [1] * len(spatial))


def with_trimmed_convolutions(graph: Graph) -> Graph:
    roots = [port.node for port in graph.outputs.values()]
    nodes = ancestors(roots)
    if not any(node.op is CONV for node in nodes):
        return graph
    users = users_of(nodes, roots)
    cuts = {x: found for x in nodes if x.op is SLICE and (found := _trimmed(x, users))}
    changes = {x: (cut.shape, attrs) for cut in cuts for x, attrs in cuts[cut].items()}

    def replacement(node: Node, made: Mapping[Node, Node]) -> Node | None:
        if node in cuts:
            return made[node.inputs[0]]
        if node not in changes:
            return None
        (shape, attrs), operands = changes[node], tuple(made[x] for x in node.inputs)
        types = node.operand_types
        with calling(node.call):
            return Node(node.op, operands, shape, node.dtype, attrs, operand_types=types)

    return graph.rewritten(replacement) if cuts else graph
