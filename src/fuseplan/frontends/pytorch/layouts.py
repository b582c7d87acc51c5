"""Our results may have other strides than PyTorch's. Its nodes must not mind, or must not see."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import fuseplan as fp
from fuseplan.dtypes import BFLOAT16
from fuseplan.frontends.pytorch import internals
from fuseplan.frontends.pytorch.examples import examples, is_plain, order_of, traced
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.fusion.layouts import Layouts, innermost, with_aligned_rows
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import ancestors
from fuseplan.layout import Order, Strides, dense_strides, is_dense, memory_order

HALVES = (torch.float16, torch.bfloat16)


def of_outputs(
    graph: fp.Graph, values: Mapping[Node, Tensor], pinned: Mapping[Node, bool], is_backward: bool
) -> dict[Node, dict[str, Any]]:
    """Keywords for `Graph.output`, which give PyTorch's orders of axes. A result that only our
    regions read may have our innermost one, and aligned rows if a matmul is likely to read it."""
    orders = {node: order_of(*examples(node)) for node in pinned}
    found: dict[Node, dict[str, Any]] = {node: {"layout": orders[node]} for node in pinned}
    if all(pinned.values()):
        return found
    given = {values[node].node: orders[node] for node in pinned if pinned[node]}
    inputs = {port.node: port.order for port in graph.inputs.values()}
    ours = Layouts(ancestors(values[node].node for node in pinned), {**given, **inputs})
    for node in (node for node in pinned if not pinned[node]):
        value = values[node].node
        order = ours.orders[value]
        if not order or innermost(value.shape, order) == innermost(value.shape, orders[node]):
            order = orders[node]
        room = with_aligned_rows(value.shape, value.dtype, order)
        if room and (is_backward or ours.rows_meet_matmul(value, order)):
            found[node] = {"strides": dense_strides(room, order)}
        else:
            found[node] = {"layout": order}
    return found


def _aligned_strides(x: object) -> Strides | None:
    """Those that we would give its gradient, if that is of fixed sizes and has ragged rows."""
    if not isinstance(x, torch.Tensor) or x.dtype not in HALVES or not is_plain(x):
        return None
    if not all(type(size) is int for size in x.shape) or not is_dense(*traced(x)):
        return None
    room = with_aligned_rows(tuple(x.shape), BFLOAT16, order_of(x))
    return room and dense_strides(room, order_of(x))


def handed_back(inputs: Sequence[object]) -> set[int]:
    """The inputs whose gradients get aligned rows, since a compiled graph will read them. So do
    the logits, if a graph ends between a model and its loss."""
    compiled = (place for place, x in enumerate(inputs) if internals.is_compiled_result(x))
    return {place for place in compiled if _aligned_strides(inputs[place])}


def accept_aligned_gradients(facts: internals.ForwardMetadata) -> None:
    """PyTorch would copy those to the strides that it traced."""
    for tangent, meta in zip(facts.traced_tangents, facts.subclass_tangent_meta, strict=True):
        if type(meta) is internals.PlainTensorMeta and (strides := _aligned_strides(tangent)):
            internals.accept_strides(meta, tangent, strides)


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
