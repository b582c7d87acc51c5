"""From a graph to its ranked choices, and from those to steps. Nothing is compiled here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseplan.engines.contract import vendors_for
from fuseplan.errors import GraphError, UnsupportedError
from fuseplan.fusion.fuser import slot_names
from fuseplan.fusion.work import Task, split
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import MAX_NODES, ancestors
from fuseplan.planning import choices, vendors, workspace
from fuseplan.planning.choices import Choice, Ranking
from fuseplan.planning.filters import Filters
from fuseplan.planning.vendors import Asking
from fuseplan.runtime.binder import Parameter, Signature
from fuseplan.runtime.devices import Device
from fuseplan.runtime.steps import PACKING, Address, Step, Target, sources_of

SETUP_FILTERS = Filters(max_workspace=0)  # the user's speak of what each call runs


@dataclass(frozen=True)
class Kernel:
    """One fused group, as an engine runs it."""

    engine: str
    knobs: Mapping[str, int]
    nodes: tuple[str, ...]
    notes: frozenset[str]
    steps: tuple[Step, ...] = field(repr=False)
    reason: str = field(repr=False)  # why it is not part of an earlier kernel

    @property
    def source(self) -> str:
        """CUDA C++, LLVM IR, or what a library is told."""
        return next(step.source for step in self.steps if step.purpose != "layout copy")


class Draft(NamedTuple):
    """All of a plan for one set of sizes, but its binaries."""

    signature: Signature
    kernels: tuple[Kernel, ...]
    workspace_size: int
    setup: tuple[Step, ...]  # these run once, when the plan is loaded
    kept: tuple[int, ...]  # the bytes of each buffer that they fill; slots follow the workspace's

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for kernel in self.kernels for step in kernel.steps)

    @property
    def sources(self) -> Iterator[str]:
        return sources_of(self.setup + self.steps)


def check_outputs(graph: Graph) -> None:
    if not graph.outputs:
        raise GraphError("the graph has no output. Declare one with g.output(name, tensor).")
    if (count := len(ancestors(port.node for port in graph.outputs.values()))) > MAX_NODES:
        raise GraphError(f"the graph has {count:,} nodes; the limit is {MAX_NODES:,}. Split it.")


class Planner:
    """A graph, fused and ranked for one target. With Dims, it is at their maximum."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        device: Device | None,
        filters: Filters,
        asking: Asking = Asking.FAVOURED,
    ) -> None:
        check_outputs(graph)
        self.graph = graph = graph.snapshot()
        self.target, self.device, self.filters = target, device, filters
        self.work = split(graph)
        self.layout = workspace.lay_out(self.work)
        self.rankings = [
            self.rank(number, filters, asking) for number in range(len(self.work.tasks))
        ]
        self._workspace_slot = slot = len(slot_names(graph))
        self._places = {
            buffer: Address(slot, start) for buffer, start in self.layout.offsets.items()
        }
        self._places |= {buffer: Address(i) for i, buffer in enumerate(self.work.kept, slot + 1)}

    def rank(self, task: int, filters: Filters, asking: Asking = Asking.NONE) -> Ranking:
        problems, target = self.work.tasks[task].problems, self.target
        room = self.layout.scratch_start(task), self.layout.tops[task]
        ours = choices.rank(problems, target, filters, *room)
        asked = vendors.asked(vendors_for(target.kind), asking, ours, problems[0], target)
        if not asked:
            return ours
        if self.device is None or self.graph.dims:
            why = "it plans for one size, not a Dim" if self.device else "it needs a GPU to ask"
            return ours._replace(left_out=ours.left_out | {vendor.name: why for vendor in asked})
        theirs = choices.rank(problems, target, filters, *room, asked)
        return vendors.merged(ours, theirs, problems[0], target)

    def check(self) -> None:
        for number, (task, ranking) in enumerate(zip(self.work.tasks, self.rankings, strict=True)):
            if not ranking.choices:
                reasons = "".join(f"\n  {name}: {why}" for name, why in ranking.left_out.items())
                raise UnsupportedError(
                    f"the filters leave no engine on {self.target.arch} for kernel {number}"
                    f" ({', '.join(task.nodes)}). Relax the one named below.{reasons}"
                )

    def best(self) -> list[Choice]:
        self.check()
        return [ranking.choices[0] for ranking in self.rankings]

    def named(self, names: Sequence[str]) -> list[Choice]:
        """These choices, one a group. The best stands in for one that is not on offer."""
        if len(names) != len(self.rankings):
            return self.best()
        pairs = enumerate(zip(names, self.best(), strict=True))
        return [self.find(task, name) or best for task, (name, best) in pairs]

    def find(self, task: int, name: object) -> Choice | None:
        """A vendor is asked only if the name is one of its."""
        if any(str(name).startswith(f"{each.name}.") for each in vendors_for(self.target.kind)):
            return self.rank(task, self.filters, Asking.ALL).find(name)
        return self.rankings[task].find(name)

    def workspace_size(self, chosen: Sequence[Choice]) -> int:
        needs = (self.layout.needs(task, choice.scratch) for task, choice in enumerate(chosen))
        return max(needs, default=0)

    def steps(self, task: int, choice: Choice) -> list[Step]:
        """With no regard to where their buffers are."""
        problems = self.work.tasks[task].problems
        return choices.steps_of(problems, choice, self.target, {}, Address(0), lambda size: 0)

    def sources(self, task: int, choice: Choice) -> set[str]:
        return set(sources_of(self.steps(task, choice)))

    def kernels(self, chosen: Sequence[Choice]) -> tuple[Kernel, ...]:
        return self.draft(chosen).kernels

    def draft(self, chosen: Sequence[Choice]) -> Draft:
        kept = list(self.work.kept.values())

        def keep(size: int) -> int:
            kept.append(size)
            return self._workspace_slot + len(kept)

        def steps(task: Task, choice: Choice, scratch: int) -> list[Step]:
            start = Address(self._workspace_slot, scratch)
            return choices.steps_of(task.problems, choice, self.target, self._places, start, keep)

        setup = []
        for task in self.work.setup:
            ranking = choices.rank(task.problems, self.target, SETUP_FILTERS, 0, 0)
            setup += steps(task, ranking.choices[0], 0)
        kernels = []
        for number, (task, choice) in enumerate(zip(self.work.tasks, chosen, strict=True)):
            found = steps(task, choice, self.layout.scratch_start(number))
            setup += [step for step in found if step.purpose == PACKING]
            kernels.append(_kernel(task, choice, [s for s in found if s.purpose != PACKING]))
        size = self.workspace_size(chosen)
        return Draft(self._signature(), tuple(kernels), size, tuple(setup), tuple(kept))

    def _signature(self) -> Signature:
        return Signature(
            tuple(_parameter(port, False) for port in self.graph.inputs.values()),
            tuple(_parameter(port, True) for port in self.graph.outputs.values()),
            tuple((name, tensor.dtype) for name, tensor in self.graph.scalars.items()),
            self.work.in_place,
        )


def _kernel(task: Task, choice: Choice, steps: Sequence[Step]) -> Kernel:
    part = choice.parts[0]
    knobs = dict(part.config.knobs)
    return Kernel(part.engine_name, knobs, task.nodes, choice.notes, tuple(steps), task.reason)


def _parameter(port: Port, is_output: bool) -> Parameter:
    return Parameter(port.name, port.shape, port.strides, port.dtype, port.alignment, is_output)
