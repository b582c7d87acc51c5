"""Products of one operand with several constant matrices, as q, k and v are, become one product.

That is done only where each result would be stored anyway, so no epilogue is lost.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fuseplan.fusion.widening import Widening
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import INPUT, NUMBER, Kind, Node, Users, ancestors, calling, users_of
from fuseplan.graph.ops.contractions import MATMUL
from fuseplan.graph.ops.sources import full
from fuseplan.graph.ops.views import SLICE, concatenate

FUSING = (Kind.POINTWISE, Kind.REDUCTION, Kind.WINDOW)


class Projection(NamedTuple):
    product: Node
    bias: Node | None
    result: Node

    @property
    def columns(self) -> int:
        return self.product.shape[-1]


def _constants(graph: Graph, nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        is_given = node.op is INPUT and node.attrs["name"] in graph.constants
        is_number = node.op is NUMBER and "is_size" not in node.attrs
        if is_given or is_number or (node.inputs and found.issuperset(node.inputs)):
            found.add(node)
    return found


def _identity(node: Node) -> Hashable:
    """The same for equal views of one value."""
    if node.op.kind is not Kind.VIEW:
        return node
    return node.op, *node.attrs.values(), _identity(node.inputs[0])


def _is_stored(node: Node, users: Users) -> bool:
    def stores(user: Node | None) -> bool:
        if user is None or user.op is SLICE:
            return user is not None
        return _is_stored(user, users) if user.op.kind is Kind.VIEW else user.op.kind not in FUSING

    return any(map(stores, users[node]))


def _projection(product: Node, users: Users, constants: set[Node]) -> Projection:
    user, *others = users[product]
    if user and not others and user.op.name == "add" and user.dtype is product.dtype:
        bias = user.inputs[user.inputs[0] is product]
        if bias in constants and bias.shape == product.shape[-1:] and bias.dtype is product.dtype:
            return Projection(product, bias, user)
    return Projection(product, None, product)


def _joined(parts: Sequence[Projection], a: Node) -> Tensor:
    first = parts[0].product
    b = concatenate([part.product.inputs[1] for part in parts], 1)
    shape = (*first.shape[:-1], b.shape[1])
    y = Tensor(Node(MATMUL, (a, b.node), shape, first.dtype, first.attrs))
    if not any(part.bias for part in parts):
        return y
    biases = [part.bias or full(part.columns, 0, first.dtype) for part in parts]
    result: Tensor = y + concatenate(biases)
    return result


def with_joined_projections(graph: Graph) -> Graph:
    if len(graph.constants) < 2:
        return graph
    roots = [port.node for port in graph.outputs.values()]
    nodes = ancestors(roots)
    users, constants = users_of(nodes, roots), _constants(graph, nodes)
    widening = Widening(nodes)  # joined, narrow weights would be stored wide
    families = defaultdict[Hashable, list[Projection]](list)
    for node in (node for node in nodes if node.op is MATMUL and node not in constants):
        (a, b), part = node.inputs, _projection(node, users, constants)
        is_joinable = b in constants and len(b.shape) == 2 and not widening.narrow_source(b)
        if is_joinable and _is_stored(part.result, users):
            families[_identity(a), b.dtype, node.dtype].append(part)
    family_of = {x.result: parts for parts in families.values() if len(parts) > 1 for x in parts}
    wholes: dict[int, Tensor] = {}

    def replacement(node: Node, made: Mapping[Node, Node]) -> Node | None:
        if (parts := family_of.get(node)) is None:
            return None
        place = next(n for n, part in enumerate(parts) if part.result is node)
        start, product = sum(part.columns for part in parts[:place]), parts[place].product
        with calling(product.call):
            if id(parts) not in wholes:
                wholes[id(parts)] = _joined(parts, made[product.inputs[0]])
            return wholes[id(parts)][..., start : start + parts[place].columns].node

    return graph.rewritten(replacement) if family_of else graph
