"""What the forward graph saves for the backward one. PyTorch finds the least that lets pointwise
work be done again, since that fuses. It must be told of what fuses into our ops too."""

import math
from collections.abc import Sequence

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from fuseplan.frontends.pytorch import attention, grouped_heads, host_numbers, nodes
from fuseplan.frontends.pytorch.examples import examples
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.frontends.pytorch.pointwise import POINTWISE
from fuseplan.frontends.pytorch.randomness import KEEPS
from fuseplan.graph.node import Attribute

SAME_ELEMENTS = (aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.clone)
READING_LOGARITHMS = (
    aten._log_softmax_backward_data,
    aten.nll_loss_backward,
    aten.nll_loss2d_backward,
)
NARROW_TYPES = torch.int16, torch.int32
READING_POSITIONS = (aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)


def _mask_as_bias(node: Node) -> list[Node]:
    """The nodes that make a bias of a mask, if that is what this is."""
    if (nodes.is_view(node) or nodes.op_of(node) is aten._to_copy) and node.args:
        earlier = _mask_as_bias(node.args[0])
        return earlier and [*earlier, node]
    is_selected = nodes.op_of(node) is aten.where and all(map(nodes.is_source, node.args[1:]))
    return [*_formula(node.args[0]), *node.args[1:], node] if is_selected else []


def _formula(mask: Node) -> list[Node]:
    """The nodes that make it, if they read no tensor. Backward can then see what it keeps."""
    found = [mask]
    for node in found:
        if not (nodes.is_source(node) or nodes.is_view(node) or nodes.op_of(node) in POINTWISE):
            return []
        found += (x for x in node.all_input_nodes if examples(x) and x not in found)
    return found


def _from_logits(node: Node, differences: int = 2) -> list[Node]:
    """The nodes that make log_softmax's result of its operand and of each row's statistics."""
    op = nodes.op_of(node)
    if op is aten._to_copy:
        result, source = (x.meta["val"] for x in (node, node.args[0]))
        goes_on = result.device == source.device and (
            differences or result.itemsize > source.itemsize
        )
    else:
        goes_on = op in SAME_ELEMENTS or (op is aten.sub and differences)
    return [node, *_from_logits(node.args[0], differences - (op is aten.sub))] if goes_on else []


def _through_narrow_type(backward: Node) -> list[Node]:
    """Passes a pooling's indices through the least type that holds them. Gives the way back."""
    x, indices = backward.args[1], backward.args[-1]
    plane = math.prod(x.meta["val"].shape[-2 - READING_POSITIONS.index(nodes.op_of(backward)) :])
    fitting = (t for t in NARROW_TYPES if statically_known_true(plane <= torch.iinfo(t).max))
    if (narrow := next(fitting, None)) is None:
        return []
    for dtype in (narrow, torch.int64):
        with backward.graph.inserting_after(source := indices):
            indices = backward.graph.call_function(
                aten._to_copy.default, (source,), {"dtype": dtype}
            )
        indices.meta = source.meta | {"val": source.meta["val"].to(dtype)}
    backward.args = (*backward.args[:-1], indices)
    return [indices]


def partition(joint: GraphModule, inputs: Sequence[torch.Tensor], **options: Attribute) -> object:
    host_numbers.fold(joint)
    grouped_heads.remove_repeats(joint.graph)
    for node in joint.graph.nodes:
        if node.target is aten.detach.default:  # PyTorch would save whatever is detached
            node.target = aten.alias.default
        repeated = [node] if nodes.op_of(node) is KEEPS else []
        if nodes.op_of(node) is attention.BACKWARD:
            repeated = [x for operand in node.all_input_nodes for x in _mask_as_bias(operand)]
        elif nodes.op_of(node) in READING_LOGARITHMS:
            repeated = _from_logits(node.args[1])
        elif nodes.op_of(node) in READING_POSITIONS:
            repeated = _through_narrow_type(node)
        for each in repeated:
            each.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            each.meta.setdefault("ac_graph_id", 0)
    return min_cut_rematerialization_partition(joint, inputs, **options)
