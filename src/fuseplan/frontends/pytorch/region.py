"""A stretch of a captured graph that we run. It is lowered again only where a guard fails.

A call that it cannot take runs its ATen nodes. A failure of an engine or a compiler is raised.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

import fuseplan as fp
from fuseplan import settings
from fuseplan.dtypes import NumPyArray
from fuseplan.frontends.dynamic import DynamicPlan, Extent, Pattern
from fuseplan.frontends.graph import share_constant
from fuseplan.frontends.pytorch import layouts, nodes
from fuseplan.frontends.pytorch.autograd import in_memory
from fuseplan.frontends.pytorch.examples import examples, traced
from fuseplan.frontends.pytorch.frozen import Planned, Snapshot, Weights
from fuseplan.frontends.pytorch.norms import reads_as_statistic
from fuseplan.frontends.pytorch.symbols import Symbols
from fuseplan.lazy import cached_property
from fuseplan.planning.drafts import Draft
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, Pack, PackMeta
from fuseplan.runtime.executable import Call
from fuseplan.symbolic import Sizes

Options: TypeAlias = Mapping[str, Any]  # the keywords of `Graph.build`

# They hear of each call that runs a plan, on any thread: a backward pass has its own.
observers: list[Callable[[Planned, Pack], None]] = []


class Precision(Protocol):
    """One of PyTorch's TF32 switches."""

    fp32_precision: str


class Region:
    def __init__(
        self,
        members: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Mapping[Node, bool],  # whether it must have the layout that PyTorch would give it
        frozen: set[Node],
        precision: Precision | None,  # for its float32 contractions, if it has any
        is_backward: bool,
        options: Options,
    ) -> None:
        self.members, self.__name__ = members, "fuseplan"
        self.latest: Draft | None = None
        self._inputs, self._outputs, self._is_backward = inputs, outputs, is_backward
        self._precision, self._options = precision, options
        weights = {place: node for place, node in enumerate(inputs) if node in frozen}
        statistics = {place for place, node in weights.items() if reads_as_statistic(node)}
        self._weights = Weights(list(weights), statistics)
        self._symbols = Symbols(inputs)
        self._unwatched = 0  # weights that could not be frozen
        self._declined, self._reason = 0, ""  # calls, and why the last of them was

    def share_plans(self, known: dict[Hashable, Weights]) -> None:
        """With the known regions that do the same, as a model's layers do. Each new size is then
        planned once for all. Frozen weights, and the CUDA graphs of fixed sizes, are its own."""
        if self._symbols.vary and not self._weights.places:
            self._weights = known.setdefault(self._structure(), self._weights)

    def _structure(self) -> Hashable:
        """All that its plans depend on, besides a call's arguments."""
        numbers = {node: number for number, node in enumerate((*self._inputs, *self.members))}
        calls = [
            (node.target, repr(map_arg((node.args, node.kwargs), lambda x: {numbers[x]})))
            for node in self.members
        ]
        types = [tuple((x.dtype, x.device, *traced(x)) for x in examples(node)) for node in numbers]
        outputs = [(numbers[node], is_pinned) for node, is_pinned in self._outputs.items()]
        return len(self._inputs), *calls, *types, *outputs

    def __call__(self, *args: Array) -> tuple[torch.Tensor, ...]:
        try:
            snapshot = self._weights.snapshot(args)
        except RuntimeError as error:
            return self._decline(args, f"a weight has no plain memory: {error}")
        try:
            pack = adapters.read_all(snapshot.passed(args), self._names_of(snapshot))
            key = (self._allowed(), pack.metas, *snapshot.numbers(args))
            found = snapshot.calls.get(key)
            found = found or snapshot.calls.put(key, self._plan(args, snapshot, pack.metas))
            if isinstance(found, Planned):
                results = found.call.allocating(pack)
                self.latest = found.draft
                for observe in observers:
                    observe(found, pack)
                return tuple(results)
        except fp.BindError as error:  # nothing was written
            found = str(error)
        return self._decline(args, found)

    def _names_of(self, snapshot: Snapshot) -> Iterator[str]:
        return (self._inputs[place].name for place in snapshot.tensors)

    def describe(self) -> list[str]:
        """Its lines of the report."""
        line = (
            f"  fuseplan, as {len(self.latest.kernels)} kernel(s)" if self.latest else "  fuseplan"
        )
        lines = [f"{line}: {self._ops}"] if not self.has_only_declined else []
        if self._unwatched:
            lines.append(
                f"    {self._unwatched} weight(s) are not frozen: a change could be missed"
            )
        return [*lines, self._declined_line] if self._declined else lines

    @property
    def has_only_declined(self) -> bool:
        return bool(self._declined) and not self.latest

    @property
    def ops(self) -> Counter[str]:
        computing = (node for node in self.members if not nodes.is_view(node))
        ops = Counter(nodes.op_of(node).__name__ for node in computing)
        del ops["getitem"]
        return ops

    @property
    def _ops(self) -> str:
        return ", ".join(f"{count} {op}" for op, count in self.ops.items())

    @property
    def _declined_line(self) -> str:
        return f"  PyTorch: {self._ops} (in {self._declined} call(s), at run time: {self._reason})"

    def _decline(self, args: Sequence[Array], why: str) -> tuple[torch.Tensor, ...]:
        reason = why.partition("\n")[0].partition(". ")[0].rstrip(".")  # no remedy is needed
        is_news = reason != self._reason
        self._declined, self._reason = self._declined + 1, reason
        if is_news:
            settings.log.info("a region's call is left to PyTorch:\n%s", self._declined_line)
        return tuple(map(in_memory, self._in_aten(*args)))

    @cached_property
    def _in_aten(self) -> Callable[..., Sequence[torch.Tensor]]:
        graph, root = Graph(), self.members[0].graph.owning_module
        copies = {node: graph.placeholder(node.name) for node in self._inputs}
        given = copies
        copies = {node: layouts.as_traced(graph, copy, node) for node, copy in given.items()}
        for node in self.members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if nodes.overwrites(node):
                copies[node].update_arg(0, given[node.args[0]])
        graph.output(tuple(copies[node] for node in self._outputs))
        forward: Callable[..., Sequence[torch.Tensor]] = GraphModule(root, graph).forward
        return forward

    def _allowed(self) -> tuple[bool, bool]:
        """Whether PyTorch's switches allow TF32, and what is nondeterministic."""
        has_tf32 = self._precision is not None and self._precision.fp32_precision == "tf32"
        return has_tf32, not torch.are_deterministic_algorithms_enabled()

    def _filters(self) -> Options:
        given = self._options.get("allow") or ()
        notes = {given} if isinstance(given, str) else set(given)
        has_tf32, may_vary = self._allowed()
        notes |= {"tf32"} if has_tf32 else set()
        notes -= set() if may_vary else {"nondeterministic"}
        filters = {name: value for name, value in self._options.items() if name != "tune"}
        return filters | {"allow": sorted(notes)}

    def _plan(self, args: Sequence[Array], snapshot: Snapshot, metas: PackMeta) -> Planned | str:
        """Or why no call with such arguments can have one."""
        sizes: dict[str, int] = {}
        inputs: dict[int, Pattern | Extent] = {}
        for place, meta, alignment in zip(
            snapshot.tensors, metas.each, metas.alignments, strict=True
        ):
            if alignment < meta.dtype.size:
                return f"{self._inputs[place].name!r} is not aligned to its elements"
            inputs[place] = self._symbols.of_tensor(place, meta, alignment, sizes)
        for place in snapshot.others:
            inputs[place] = self._symbols.of_number(place, args[place], sizes)
        self._unwatched = snapshot.unwatched
        trace = functools.partial(self._lowered, inputs, snapshot.copies(args))
        device, sizes, tune = (
            metas.each[0].device,
            self._symbols.dims(sizes),
            self._options.get("tune"),
        )
        try:
            if tune or not sizes:
                plan = trace(sizes).build(str(device), tune=bool(tune), **self._filters())
                return Planned(Call(plan._executable(), metas), plan._buckets.largest, {})
            key = (self._allowed(), device, *inputs.values(), *sizes)
            dynamic = snapshot.plans.get(key)
            dynamic = dynamic or snapshot.plans.put(
                key, DynamicPlan(trace, [*sizes], device, self._filters())
            )
            draft, executable = dynamic.at(sizes)
            return Planned(Call(executable, metas), draft, sizes)
        except fp.GraphError as error:
            return str(error)

    def _lowered(
        self, inputs: Mapping[int, Pattern | Extent], weights: Mapping[int, NumPyArray], dims: Sizes
    ) -> fp.Graph:
        graph, sizes = fp.Graph(), self._symbols.with_derived(dims)
        values: dict[Node, nodes.Translated] = {}
        for place, node in enumerate(self._inputs):
            if place in weights:
                values[node] = share_constant(graph, node.name, weights[place])
            elif isinstance(given := inputs[place], Pattern):
                values[node] = given.declare(graph, node.name, sizes)
            else:
                values[node] = sizes[given] if isinstance(given, str) else given
        for node in self.members:
            values[node] = nodes.lower(node, values.__getitem__)
        placed = layouts.of_outputs(graph, values, self._outputs, self._is_backward)
        for node, layout in placed.items():
            if nodes.overwrites(node):
                graph.overwrite(node.args[0].name, node.name, values[node])
            else:
                graph.output(node.name, values[node], **layout)
        return graph
