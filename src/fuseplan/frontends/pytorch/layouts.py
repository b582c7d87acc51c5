"""Our results may have other strides than PyTorch's. Its nodes must not mind, or must not see."""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import fuseplan as fp
from fuseplan.frontends.pytorch.examples import examples, is_plain, order_of, traced
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.fusion.layouts import Layouts, innermost
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import ancestors
from fuseplan.layout import Order, is_dense, memory_order


def of_outputs(
    graph: fp.Graph, values: Mapping[Node, Tensor], pinned: Mapping[Node, bool]
) -> dict[Node, Order]:
    """PyTorch's orders of axes. A result that only our regions read may have our innermost one."""
    orders = {node: order_of(*examples(node)) for node in pinned}
    if all(pinned.values()):
        return orders
    given = {values[node].node: orders[node] for node in pinned if pinned[node]}
    inputs = {port.node: port.order for port in graph.inputs.values()}
    ours = Layouts(ancestors(values[node].node for node in pinned), {**given, **inputs}).orders
    for node in (node for node in pinned if not pinned[node]):
        shape, order = values[node].node.shape, ours[values[node].node]
        if order and innermost(shape, order) != innermost(shape, orders[node]):
            orders[node] = order
    return orders


def as_traced(graph: Graph, value: Node, original: Node) -> Node:
    """A node that gives `value` in the order of axes that `original` had when it was traced."""
    for example in examples(original):
        if is_plain(example) and is_dense(*traced(example)):
            order = memory_order(*traced(example))
            return graph.call_function(in_order, (value, order)) if order else value
    return value


def in_order(x: torch.Tensor, order: Order) -> torch.Tensor:
    turned = x.permute(order)
    if turned.is_contiguous():
        return x
    return turned.contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def loosen_views(graph: Graph) -> None:
    """`reshape` takes any strides, where `view` does not."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten.as_strided.default and _moves_nothing(node):
            node.target, node.args = aten.alias.default, node.args[:1]


def _moves_nothing(node: Node) -> bool:
    """Global pooling gives its axes of one element other strides, and changes nothing else.

    That must hold at every size which the guards admit, and not just at the traced one.
    """

    def same(a: int | torch.SymInt, b: int | torch.SymInt) -> bool:
        return bool(statically_known_true(a == b))

    before, after = node.args[0].meta["val"], node.meta["val"]
    if node.kwargs or before.ndim != after.ndim:
        return False
    axes = zip(before.shape, after.shape, before.stride(), after.stride(), strict=True)
    return same(before.storage_offset(), after.storage_offset()) and all(
        same(size, new_size) and (same(size, 1) or same(step, new_step))
        for size, new_size, step, new_step in axes
    )
