"""Models make numbers such as `torch.tensor(64.0).sqrt()` on the CPU, and use them on the GPU.

Each use would be PyTorch's, and cut a region in two. So they are computed once, and made there.
"""

import operator

import torch
from torch.fx import GraphModule, Node, map_arg

from fuseplan.frontends.pytorch import internals, nodes
from fuseplan.frontends.pytorch.examples import examples
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.frontends.pytorch.pointwise import POINTWISE


def fold(module: GraphModule) -> None:
    graph, known = module.graph, dict[Node, torch.Tensor]()
    if all(example.is_cpu for node in graph.nodes for example in examples(node)):
        return
    for node in list(graph.nodes):
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            continue
        if example.is_cpu:
            if example.ndim == 0 and (value := _value(node, module, known)) is not None:
                known[node] = value
        elif nodes.op_of(node) in POINTWISE:
            for operand in (x for x in node.all_input_nodes if x in known):
                node.replace_input_with(operand, _made_beside(node, known[operand]))
    for node in reversed(known):
        if not node.users:
            graph.erase_node(node)


def _value(node: Node, module: GraphModule, known: dict[Node, torch.Tensor]) -> torch.Tensor | None:
    if node.op == "get_attr":
        constant: torch.Tensor = operator.attrgetter(node.target)(module)
        return constant
    is_pure = nodes.op_of(node) in POINTWISE or nodes.is_source(node)
    if not is_pure or internals.is_mutating(node) or not known.keys() >= {*node.all_input_nodes}:
        return None
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    with internals.without_modes():
        result: torch.Tensor = node.target(*args, **kwargs)
    return result


def _made_beside(user: Node, value: torch.Tensor) -> Node:
    example = user.meta["val"]
    with internals.without_modes():
        number = value.item()
    placement = {"dtype": value.dtype, "device": example.device}
    with user.graph.inserting_before(user):
        made = user.graph.call_function(aten.full.default, ([], number), placement)
    made.meta = user.meta | {"val": example.new_empty((), dtype=value.dtype)}
    return made
