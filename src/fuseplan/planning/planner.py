"""From a graph to its candidates, and from a candidate to a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuseplan.errors import GraphError, UnsupportedError
from fuseplan.fusion.work import split
from fuseplan.graph.graph import Graph, Port
from fuseplan.planning import choices, workspace
from fuseplan.planning.choices import Choice
from fuseplan.planning.filters import Filters
from fuseplan.planning.plan import Kernel, Plan
from fuseplan.runtime.binaries import binaries
from fuseplan.runtime.binder import Parameter, Signature
from fuseplan.runtime.devices import Device
from fuseplan.runtime.steps import Address, Target


class Planner:
    """A graph, fused and ranked for one target. Making one compiles nothing."""

    def __init__(
        self, graph: Graph, target: Target, device: Device | None, filters: Filters
    ) -> None:
        if not graph.outputs:
            raise GraphError("the graph has no output. Declare one with g.output(name, tensor).")
        self.graph = graph = graph.snapshot()
        self.target, self.device, self.filters = target, device, filters
        self.work = split(graph)
        self.layout = workspace.lay_out(self.work)
        self.rankings = [
            choices.rank(
                task.problems, target, filters, self.layout.scratch_start(i), self.layout.tops[i]
            )
            for i, task in enumerate(self.work.tasks)
        ]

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

    def candidates(self) -> list["Candidate"]:
        """The best choice for every group; then each change of one group, the cheapest first."""
        best = self.best()
        changes = [
            (choice.seconds - best[task].seconds, task, choice)
            for task, ranking in enumerate(self.rankings)
            for choice in ranking.choices[1:]
        ]
        changes.sort(key=lambda change: change[0])
        listed = [{}, *({task: choice} for _, task, choice in changes)]
        return [Candidate(self, best, change, rank) for rank, change in enumerate(listed)]

    def explain(self) -> str:
        is_supported = all(ranking.choices for ranking in self.rankings)
        found = self.candidates() if is_supported else []
        ranks = {id(choice): c.rank for c in found for choice in c._change.values()}
        lines = [f"{len(found)} candidate(s) on {self.target.kind} {self.target.arch}"]
        for number, (task, ranking) in enumerate(zip(self.work.tasks, self.rankings, strict=True)):
            lines.append(f"kernel {number}: {', '.join(task.nodes)}")
            for choice in ranking.choices:
                facts = [f"about {choice.seconds * 1e6:.1f} us", f"workspace {choice.scratch}"]
                listed = ", ".join([*facts, *sorted(choice.notes)])
                lines.append(f"  {ranks.get(id(choice), 0):3}  {choice.name}  ({listed})")
            lines += [f"  left out, {name}: {why}" for name, why in ranking.left_out.items()]
        return "\n".join(lines)

    def workspace_size(self, chosen: Sequence[Choice]) -> int:
        return max(
            (self.layout.needs(i, choice.scratch) for i, choice in enumerate(chosen)), default=0
        )

    def signature(self) -> Signature:
        def parameter(port: Port, is_output: bool) -> Parameter:
            return Parameter(
                port.name, port.shape, port.strides, port.dtype, port.alignment, is_output
            )

        return Signature(
            tuple(parameter(port, False) for port in self.graph.inputs.values()),
            tuple(parameter(port, True) for port in self.graph.outputs.values()),
            tuple((name, tensor.dtype) for name, tensor in self.graph.scalars.items()),
            self.work.in_place,
        )

    def kernels(self, chosen: Sequence[Choice]) -> list[Kernel]:
        slot = len(self.graph.inputs) + len(self.graph.outputs) + len(self.graph.scalars)
        places = {buffer: Address(slot, offset) for buffer, offset in self.layout.offsets.items()}
        kernels = []
        for index, (task, choice) in enumerate(zip(self.work.tasks, chosen, strict=True)):
            scratch = Address(slot, self.layout.scratch_start(index))
            steps = tuple(choices.steps_of(choice, self.target, places, scratch))
            part = choice.parts[0]
            knobs = dict(part.config.knobs)
            kernels.append(
                Kernel(part.engine.name, knobs, task.nodes, choice.notes, steps, task.reason)
            )
        return kernels

    def build(self, chosen: Sequence[Choice]) -> Plan:
        kernels = self.kernels(chosen)
        code = binaries((step.source for kernel in kernels for step in kernel.steps), self.target)
        size = self.workspace_size(chosen)
        return Plan(self.graph, self.signature(), self.target, self.device, kernels, size, code)


@dataclass(frozen=True, eq=False, repr=False)
class Candidate:
    """One way to run a whole graph. Nothing is compiled until `build`."""

    _planner: Planner
    _best: list[Choice]
    _change: dict[int, Choice] = field(default_factory=dict)
    rank: int = 0

    @property
    def _chosen(self) -> list[Choice]:
        return [self._change.get(task, choice) for task, choice in enumerate(self._best)]

    @property
    def name(self) -> str:
        """Each kernel's engine and knobs."""
        return " + ".join(choice.name for choice in self._chosen) or "nothing"

    @property
    def notes(self) -> frozenset[str]:
        return frozenset().union(*(choice.notes for choice in self._chosen))

    @property
    def workspace_size(self) -> int:
        return self._planner.workspace_size(self._chosen)

    def build(self) -> Plan:
        return self._planner.build(self._chosen)

    def __repr__(self) -> str:
        return f"Candidate({self.rank}, {self.name!r}, workspace_size={self.workspace_size})"
