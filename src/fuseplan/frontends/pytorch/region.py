"""A stretch of a captured graph that we run. It is planned anew for each shape, type or layout.

A call that it cannot take runs its ATen nodes. A failure of an engine or a compiler is raised.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

import fuseplan as fp
from fuseplan import settings
from fuseplan.frontends.pytorch import layouts, nodes
from fuseplan.frontends.pytorch.autograd import in_memory
from fuseplan.frontends.pytorch.frozen import Snapshot, Weights
from fuseplan.frontends.pytorch.norms import reads_as_statistic
from fuseplan.runtime.arrays import adapters


class Planned(NamedTuple):
    plan: fp.Plan
    passed: dict[str, int]  # the place of each input among the region's arguments


class Region:
    def __init__(
        self,
        members: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Mapping[Node, bool],  # whether it must have the layout that PyTorch would give it
        frozen: set[Node],
        precision: Any,  # PyTorch's TF32 switch for its float32 contractions, if it has any
        options: Mapping[str, Any],
    ) -> None:
        self.members, self.__name__ = members, "fuseplan"
        self.latest: fp.Plan | None = None
        self._inputs, self._outputs = inputs, outputs
        self._precision, self._options = precision, options
        weights = {place: node for place, node in enumerate(inputs) if node in frozen}
        statistics = {place for place, node in weights.items() if reads_as_statistic(node)}
        self._weights = Weights(list(weights), statistics)
        self._unwatched = 0  # weights that could not be frozen
        self._declined, self._reason = 0, ""  # calls, and why the last of them was

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        allowed = self._allowed()
        try:
            snapshot = self._weights.snapshot(args)
            key = (allowed, *[_key(args[place]) for place in snapshot.varying])
        except RuntimeError as error:
            return self._decline(args, f"a tensor has no plain memory: {error}")
        try:
            plans = snapshot.plans
            found = plans.get(key) or plans.put(key, self._build(args, snapshot, allowed))
            if isinstance(found, Planned):
                results = found.plan({name: args[place] for name, place in found.passed.items()})
                self.latest = found.plan
                return results if len(self._outputs) > 1 else (results,)
        except fp.BindError as error:  # nothing was written
            found = str(error)
        return self._decline(args, found)

    def describe(self) -> list[str]:
        """Its lines of the report."""
        line = (
            f"  fuseplan, as {len(self.latest.kernels)} kernel(s)" if self.latest else "  fuseplan"
        )
        lines = [f"{line}: {self._ops}"] if self.latest or not self._declined else []
        if self._unwatched:
            lines.append(
                f"    {self._unwatched} weight(s) are not frozen: a change could be missed"
            )
        return [*lines, self._declined_line] if self._declined else lines

    @property
    def _ops(self) -> str:
        computing = (node for node in self.members if not nodes.is_view(node))
        ops = Counter(nodes.op_of(node).__name__ for node in computing)
        del ops["getitem"]
        return ", ".join(f"{count} {op}" for op, count in ops.items())

    @property
    def _declined_line(self) -> str:
        return f"  PyTorch: {self._ops} (in {self._declined} call(s), at run time: {self._reason})"

    def _decline(self, args: Sequence[Any], why: str) -> tuple[Any, ...]:
        reason = why.partition("\n")[0].partition(". ")[0].rstrip(".")  # no remedy is needed
        is_news = reason != self._reason
        self._declined, self._reason = self._declined + 1, reason
        if is_news:
            settings.log.info("a region's call is left to PyTorch:\n%s", self._declined_line)
        return tuple(map(in_memory, self._in_aten(*args)))

    @functools.cached_property
    def _in_aten(self) -> Callable[..., Any]:
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self._inputs}
        copies = {node: layouts.as_traced(graph, copy, node) for node, copy in copies.items()}
        for node in self.members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self._outputs))
        forward: Callable[..., Any] = GraphModule({}, graph).forward
        return forward

    def _allowed(self) -> frozenset[str]:
        given = self._options.get("allow") or ()
        notes = {given} if isinstance(given, str) else set(given)
        if self._precision is not None and self._precision.fp32_precision == "tf32":
            notes.add("tf32")
        if torch.are_deterministic_algorithms_enabled():
            notes.discard("nondeterministic")
        return frozenset(notes)

    def _build(self, args: Sequence[Any], snapshot: Snapshot, allowed: Any) -> Planned | str:
        """A plan, or why no call with such sizes and addresses can have one."""
        names = [node.name for node in self._inputs]
        tensors = [place for place, arg in enumerate(args) if torch.is_tensor(arg)]
        passed = {names[place]: place for place in sorted({*tensors} - {*snapshot.frozen})}
        for place in tensors:
            # This raises for what the key does not tell, such as a lazy sign, so none is cached.
            address, form = adapters.read(names[place], args[place])
            if names[place] in passed and form.high and address % form.dtype.size:
                return f"{names[place]!r} is not aligned to its elements"

        self._unwatched = snapshot.unwatched
        device = nodes.examples(next(iter(self._outputs)))[0].device
        try:
            graph = self._lowered(args, passed)
            return Planned(graph.build(str(device), **{**self._options, "allow": allowed}), passed)
        except fp.GraphError as error:
            return str(error)

    def _lowered(self, args: Sequence[Any], passed: Mapping[str, int]) -> fp.Graph:
        graph, values = fp.Graph(), {}
        for node, arg in zip(self._inputs, args, strict=True):
            declare = graph.input_like if node.name in passed else graph.constant
            values[node] = declare(node.name, arg) if torch.is_tensor(arg) else arg
        for node in self.members:
            values[node] = nodes.lower(node, values.__getitem__)
        for node, is_pinned in self._outputs.items():
            layout = layouts.of_output(node, values[node], is_pinned)
            graph.output(node.name, values[node], layout=layout)
        return graph


def _key(arg: Any) -> Any:
    if not isinstance(arg, torch.Tensor):
        return arg
    return arg.shape, arg.stride(), arg.data_ptr() % 16
