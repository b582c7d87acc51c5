"""Replaces each longest stretch of a captured graph that we can run by one call of a `Region`."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from fuseplan.frontends.pytorch import layouts, nodes, registered
from fuseplan.frontends.pytorch.contractions import CONVOLUTIONS, MATMULS
from fuseplan.frontends.pytorch.examples import examples, is_filler
from fuseplan.frontends.pytorch.frozen import Weights
from fuseplan.frontends.pytorch.internals import is_mutating
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.frontends.pytorch.narrow import GROUPED
from fuseplan.frontends.pytorch.randomness import draws_seeds
from fuseplan.frontends.pytorch.region import Options, Precision, Region


@dataclass(eq=False)
class Stretch:
    device: torch.device
    precision: Precision | None = None
    members: list[Node] = field(default_factory=list)


class Partition:
    """`frozen` inputs become constants. The `unpinned` outputs are only for a backward graph,
    and may have layouts of ours. So may the inputs of a graph that `is_backward`."""

    def __init__(
        self,
        module: GraphModule,
        frozen: set[Node],
        unpinned: set[int],
        is_backward: bool,
        options: Options,
    ) -> None:
        self._frozen, self._is_backward, self._options = frozen, is_backward, options
        self.regions: list[Region] = []
        self.left: dict[Node, str] = {}  # to PyTorch, and why
        self._objections: dict[Node, str | None] = {}
        self._views: dict[Node, Node] = {}  # that a region can repeat, and what each is a view of
        self._home: dict[Node, Stretch] = {}
        layouts.loosen_views(module.graph)
        self._order = {node: place for place, node in enumerate(module.graph.nodes)}
        items = self._schedule(module.graph)

        *_, output = module.graph.nodes
        pinned = (x for place, x in enumerate(output.args[0]) if place not in unpinned)
        self._pinned = {self._root(x) for x in pinned if isinstance(x, Node)}
        read = {self._root(x) for node in self.left for x in node.all_input_nodes}
        self._pinned |= read
        self._graph = Graph()
        self._copies: dict[Node, Node | None] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self._copy(node)
        for node in module.graph.find_nodes(op="placeholder"):
            if is_backward and node in read:
                self._copies[node] = layouts.as_traced(self._graph, self._copies[node], node)
        for item in items:
            if isinstance(item, Stretch):
                self._call(item)
            else:
                self._copy(item)
        self.module = GraphModule(module, self._graph)
        known: dict[Hashable, Weights] = {}
        for region in self.regions:
            region.share_plans(known)

    def _root(self, node: Node) -> Node:
        return self._views.get(node, node)

    def _schedule(self, graph: Graph) -> list[Node | Stretch]:
        """PyTorch's nodes keep their order. One ends a stretch only if it needs a result of it."""
        items: list[Node | Stretch] = []
        current: Stretch | None = None
        for node in graph.nodes:
            reason = self._objection(node)
            if nodes.is_source(node) and all(map(self._objection, node.users)):
                reason = reason or (
                    None if current and _is_result(node) else "only PyTorch reads it"
                )
            if reason is None and nodes.is_view(node):
                self._views[node] = self._root(node.args[0]) if node.args else node
                continue
            if reason is None and node.target is operator.getitem:
                home = self._home[node] = self._home[node.args[0]]
                home.members.append(node)
                continue
            needs = any(self._home.get(self._root(x), 0) is current for x in node.all_input_nodes)
            needs = needs or is_mutating(node)  # the stretch may read the old value
            if current and (needs or node.op == "output" if reason else not _suits(current, node)):
                items.append(current)
                current = None
            if reason:
                items.append(node)
                is_op = node.op == "call_function" and node.target is not operator.getitem
                if is_op and examples(node) and not draws_seeds(node):
                    self.left[node] = reason
                continue
            current = current or Stretch(examples(node)[0].device)
            current.precision = _precision(node) or current.precision
            current.members.append(node)
            self._home[node] = current
        return items

    def _objection(self, node: Node) -> str | None:
        if node.target is not operator.getitem:
            if node not in self._objections:
                self._objections[node] = nodes.objection(node)
            return self._objections[node]
        is_ours = node.args[0] in self._views or node.args[0] in self._home
        return None if is_ours else "it is a part of PyTorch's result"

    def _copy(self, node: Node) -> Node:
        """Views are made only when PyTorch needs them."""
        pending = [node]
        while pending:
            last = pending[-1]
            if last in self._copies:
                pending.pop()
            elif missing := [x for x in last.all_input_nodes if x not in self._copies]:
                pending += missing
            else:
                self._copies[last] = self._graph.node_copy(last, self._copies.__getitem__)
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

        if not any(map(examples, inputs)):
            for node in stretch.members:
                self._copy(node)
            self.left |= {
                x: "it has no tensor to run beside" for x in stretch.members if examples(x)
            }
            return
        outputs = {}
        for node in (node for node in stretch.members if self._escapes(node, stretch)):
            example = node.meta.get("val")
            if example is None or (node.target is operator.getitem and is_filler(example)):
                self._copies[node] = None if example is None else self._empty(example)
            else:
                outputs[node] = node in self._pinned
        if not outputs:
            return
        ordered = sorted(members, key=self._order.__getitem__)
        region = Region(
            ordered,
            list(inputs),
            outputs,
            self._frozen,
            stretch.precision,
            self._is_backward,
            self._options,
        )
        self.regions.append(region)
        results = self._graph.call_function(region, tuple(inputs.values()))
        for place, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, place))

    def _empty(self, example: torch.Tensor) -> Node:
        placement = {"dtype": example.dtype, "device": example.device}
        return self._graph.call_function(aten.empty.memory_format, ([0],), placement)

    def _escapes(self, node: Node, stretch: Stretch) -> bool:
        if nodes.overwrites(node):
            return True
        users = list(node.users)
        for user in users:
            if user in self._views:
                users += user.users
            elif self._home.get(user) is not stretch:
                return True
        return False


def _is_result(node: Node) -> bool:
    return all(user.op == "output" for user in node.users)


def _precision(node: Node) -> Precision | None:
    """The TF32 switch that PyTorch would consult for a node."""
    example, op = examples(node)[0], nodes.op_of(node)
    if example.device.type != "cuda" or example.dtype is not torch.float32:
        return None
    switch: Precision = (
        torch.backends.cudnn.conv if op in CONVOLUTIONS else torch.backends.cuda.matmul
    )
    contracts = nodes.lowering_of(node, CONVOLUTIONS | MATMULS | GROUPED)
    return switch if contracts or registered.contracts(node) else None


def _suits(stretch: Stretch, node: Node) -> bool:
    precision = _precision(node)
    is_alike = None in (precision, stretch.precision) or precision is stretch.precision
    return is_alike and stretch.device == examples(node)[0].device
