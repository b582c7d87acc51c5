"""Many models repeat each head of k and v for its group of queries. In training that would store
and save the copies, and sum their gradients. Attention is given the heads themselves instead."""

from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fuseplan.frontends.pytorch.attention import BACKWARD, FORWARD
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.frontends.pytorch.nodes import op_of

COPIES, RESHAPES = (aten._to_copy, aten.clone), (aten.view, aten._unsafe_view)
COPY_AXIS = 2  # of (batch, heads, copies, length, size)


def remove_repeats(joint: Graph) -> None:
    for backward in joint.find_nodes(op="call_function", target=BACKWARD.default):
        operands = backward.args[2:4]
        forward = [x for x in operands[0].users if op_of(x) is FORWARD and x.args[1:3] == operands]
        repeats = [_repeat(x, {backward, *forward}) for x in operands]
        if not all(repeats) or _heads(repeats[0]) != _heads(repeats[1]):
            continue
        gradients = [x for x in backward.users if x.args[1] in (1, 2) and x.users]
        sums = [_summed(x, repeats[x.args[1] - 1][0]) for x in gradients]
        if not all(sums):
            continue
        for expand, reshape, *casts in repeats:
            reshape.target, reshape.args = _without_copy_axis(expand.args[0])
            _retrace(reshape, *casts)
        _retrace(backward)
        for *earlier, reshape in sums:
            reshape.target, reshape.args = aten.unsqueeze.default, (reshape.args[0], COPY_AXIS)
            _retrace(*earlier, reshape)


def _repeat(operand: Node, readers: set[Node]) -> list[Node]:
    """The expansion, the reshape and any casts that make this operand, which only these read."""
    steps = [operand]
    while op_of(steps[0]) in COPIES:
        steps.insert(0, steps[0].args[0])
    is_shared = any(len(x.users) > 1 for x in steps[:-1]) or not readers.issuperset(operand.users)
    if is_shared or op_of(steps[0]) not in RESHAPES:
        return []
    expand = steps[0].args[0]
    expand = expand.args[0] if op_of(expand) is aten.clone else expand
    if op_of(expand) is not aten.expand or expand.meta["val"].ndim != 5:
        return []
    batch, heads, copies, *matrix = expand.meta["val"].shape
    is_repeat = _has_shape(expand.args[0], batch, heads, 1, *matrix)
    is_repeat = is_repeat and _has_shape(operand, batch, heads * copies, *matrix)
    return [expand, *steps] if is_repeat else []


def _without_copy_axis(node: Node) -> tuple[object, tuple[object, ...]]:
    """As an op and its arguments."""
    if op_of(node) is aten.unsqueeze and node.args[1] == COPY_AXIS:
        return aten.alias.default, node.args[:1]
    return aten.squeeze.dim, (node, COPY_AXIS)


def _heads(repeat: list[Node]) -> int:
    heads: int = repeat[0].meta["val"].shape[1]
    return heads


def _summed(gradient: Node, expand: Node) -> list[Node]:
    """The gradient, any casts and the reshape, if all that follows is the sum over its copies."""
    steps = [gradient]
    while len(steps[-1].users) == 1:
        (user,) = steps[-1].users
        if op_of(steps[-1]) in RESHAPES:
            is_sum = op_of(user) is aten.sum and user.args[1:] == ([COPY_AXIS], True)
            return steps if is_sum and _has_shape(steps[-1], *expand.meta["val"].shape) else []
        if op_of(user) not in (*COPIES, *RESHAPES):
            break
        steps.append(user)
    return []


def _has_shape(node: Node, *shape: int) -> bool:
    own = tuple(node.meta["val"].shape)
    return len(own) == len(shape) and bool(statically_known_true(sym_eq(own, shape)))


def _retrace(*nodes: Node) -> None:
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        node.meta["val"] = node.target(*args, **kwargs)
