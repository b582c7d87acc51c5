"""Replaces each longest stretch of a captured graph that we can run by one call of a `Region`."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fuseplan.frontends.pytorch import nodes
from fuseplan.frontends.pytorch.lowering import CONVOLUTIONS, MATMULS, aten
from fuseplan.frontends.pytorch.region import Region


@dataclass(eq=False)
class Stretch:
    device: Any
    precision: Any = None
    members: list[Node] = field(default_factory=list)


class Partition:
    """`frozen` inputs become constants. Outputs from `saved` on are only for the backward graph."""

    def __init__(
        self, module: GraphModule, frozen: set[Node], saved: int, options: Mapping[str, Any]
    ) -> None:
        self._frozen, self._options = frozen, options
        self.regions: list[Region] = []
        self.left: dict[Node, str] = {}  # to PyTorch, and why
        self._views: set[Node] = set()  # that a region can repeat
        self._home: dict[Node, Stretch] = {}
        _loosen_views(module.graph)
        self._order = {node: place for place, node in enumerate(module.graph.nodes)}
        items = self._schedule(module.graph)

        *_, output = module.graph.nodes
        self._pinned = {self._root(x) for x in output.args[0][:saved] if isinstance(x, Node)}
        self._pinned |= {self._root(x) for node in self.left for x in node.all_input_nodes}
        self._graph, self._copies = Graph(), {}  # type: ignore[var-annotated]
        for item in items:
            if isinstance(item, Stretch):
                self._call(item)
            else:
                self._copy(item)
        self.module = GraphModule(module, self._graph)

    def _root(self, node: Node) -> Node:
        while node in self._views:
            node = node.args[0]
        return node

    def _schedule(self, graph: Graph) -> list[Node | Stretch]:
        """PyTorch's nodes keep their order. One ends a stretch only if it needs a result of it."""
        items: list[Node | Stretch] = []
        current: Stretch | None = None
        for node in graph.nodes:
            reason = self._objection(node)
            if reason is None and nodes.is_view(node):
                self._views.add(node)
                continue
            if reason is None and node.target is operator.getitem:
                home = self._home[node] = self._home[node.args[0]]
                home.members.append(node)
                continue
            needs = any(self._home.get(self._root(x), 0) is current for x in node.all_input_nodes)
            if current and (needs or node.op == "output" if reason else not _suits(current, node)):
                items.append(current)
                current = None
            if reason:
                items.append(node)
                if (
                    node.op == "call_function"
                    and node.target is not operator.getitem
                    and nodes.examples(node)
                ):
                    self.left[node] = reason
                continue
            current = current or Stretch(nodes.examples(node)[0].device)
            current.precision = _precision(node) or current.precision
            current.members.append(node)
            self._home[node] = current
        return items

    def _objection(self, node: Node) -> str | None:
        if node.target is not operator.getitem:
            return nodes.objection(node)
        is_ours = node.args[0] in self._views or node.args[0] in self._home
        return None if is_ours else "it is a part of PyTorch's result"

    def _copy(self, node: Node) -> Node:
        """Views are made only when PyTorch needs them."""
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _call(self, stretch: Stretch) -> None:
        members, inputs = set(stretch.members), {}
        pending = [x for node in stretch.members for x in node.all_input_nodes]
        while pending:
            node = pending.pop()
            if node in self._views and node not in members:
                members.add(node)
                pending += node.all_input_nodes
            elif node not in members:
                inputs[node] = self._copy(node)

        outputs = {}
        for node in (node for node in stretch.members if self._escapes(node, stretch)):
            example = node.meta.get("val")
            if example is None or (
                isinstance(example, torch.Tensor)
                and nodes.hint(example.numel()) == 0
                and self._is_filler(node)
            ):
                self._copies[node] = None if example is None else self._empty(example)
            else:
                outputs[node] = node in self._pinned
        if not outputs:
            return
        ordered = sorted(members, key=self._order.__getitem__)
        region = Region(
            ordered, list(inputs), outputs, self._frozen, stretch.precision, self._options
        )
        self.regions.append(region)
        results = self._graph.call_function(region, tuple(inputs.values()))
        for place, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, place))

    def _is_filler(self, node: Node) -> bool:
        """Such as the batch statistics of a norm that uses none."""
        return node.target is operator.getitem and node.meta["val"].ndim == 1

    def _empty(self, example: Any) -> Node:
        placement = {"dtype": example.dtype, "device": example.device}
        return self._graph.call_function(aten.empty.memory_format, ([0],), placement)

    def _escapes(self, node: Node, stretch: Stretch) -> bool:
        return any(
            self._escapes(user, stretch)
            if user in self._views
            else self._home.get(user) is not stretch
            for user in node.users
        )


def _loosen_views(graph: Graph) -> None:
    """Our results may have other strides than PyTorch's, which `reshape` does not mind."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten.as_strided.default and _moves_nothing(node):
            node.target, node.args = aten.alias.default, node.args[:1]


def _moves_nothing(node: Node) -> bool:
    """Global pooling gives its axes of one element other strides, and changes nothing else."""

    def placement(x: Any) -> list[Any]:
        axes = zip(map(nodes.hint, x.shape), map(nodes.hint, x.stride()), strict=True)
        return [nodes.hint(x.storage_offset()), *(n if n == 1 else (n, step) for n, step in axes)]

    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return not node.kwargs and placement(before) == placement(after)


def _precision(node: Node) -> Any:
    """The TF32 switch that PyTorch would consult for a node."""
    example, op = nodes.examples(node)[0], nodes.op_of(node)
    if example.device.type != "cuda" or example.dtype is not torch.float32:
        return None
    if op in CONVOLUTIONS:
        return torch.backends.cudnn.conv
    return torch.backends.cuda.matmul if op in MATMULS else None


def _suits(stretch: Stretch, node: Node) -> bool:
    precision = _precision(node)
    is_alike = None in (precision, stretch.precision) or precision is stretch.precision
    return is_alike and stretch.device == nodes.examples(node)[0].device
