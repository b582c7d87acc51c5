"""States convolution and pooling as they were written, which is how libraries take them."""

from fuseplan.fusion.anchors import ContractionAnchor, WindowAnchor
from fuseplan.fusion.groups import Group
from fuseplan.fusion.problems import POSITION, Body, Origin
from fuseplan.graph.calls import Registry
from fuseplan.graph.ops.contractions import is_convolution
from fuseplan.graph.windows import Window

POOLS = ("max_pool", "avg_pool", "avg_pool_backward")


def of_contraction(anchor: ContractionAnchor, body: Body) -> Origin | None:
    node = anchor.node
    if not is_convolution(node):
        return None
    shapes = (*(operand.shape for operand in node.inputs), node.shape)
    return Origin(node.op.name, node.attrs["windows"], shapes, (anchor.a, anchor.b), body)


def of_window(group: Group, anchor: WindowAnchor, body: Body) -> Origin | None:
    """Only for a pool that has nothing fused to it."""
    loads = [access for access in body.inputs if access.buffer != POSITION]
    if (len(group.calls), len(loads), len(body.outputs)) != (1, 1, 1):
        return None
    (call,), (x,) = group.calls, loads
    if call.op not in POOLS:
        return None
    given = Registry.ops[call.op].signature.bind(*call.args, **call.kwargs).arguments
    counts_padding = call.op != "max_pool" and bool(given.get("count_padding", True))
    if counts_padding and given.get("ceil_mode"):  # the divisor would leave out the overhang
        return None

    sliding, transposed, shape = anchor.sliding, anchor.transposed, group.shape
    windows = tuple(sliding.get(a, Window(n, n, 1)) for a, n in enumerate(shape) if a >= 2)
    source = (*shape[:2], *(w.count if transposed else w.size for w in windows))
    steps = dict(enumerate(x.strides[: len(shape)]))
    steps |= zip(sliding, x.strides[len(shape) :], strict=False)
    plain = body._replace(inputs=())
    x = x.moved(list(steps.values()))
    return Origin(call.op, windows, (source, shape), (x,), plain, counts_padding)
