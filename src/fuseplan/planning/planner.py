"""From a graph to its ranked choices, and from those to a draft. Nothing is compiled here."""

import functools
from collections.abc import Sequence

from fuseplan import symbolic
from fuseplan.engines.contract import vendors_for
from fuseplan.errors import UnsupportedError
from fuseplan.graph import resize
from fuseplan.graph.graph import Graph
from fuseplan.planning import vendors
from fuseplan.planning.choices import Choice, Ranking
from fuseplan.planning.drafts import Draft, Kernel, check_outputs, fused
from fuseplan.planning.filters import Filters
from fuseplan.planning.launches import Launches, concrete_launches
from fuseplan.planning.ranking import Room
from fuseplan.planning.specializer import Specializer
from fuseplan.planning.vendors import Asking
from fuseplan.runtime.devices import Device
from fuseplan.runtime.steps import Target


def specializer_of(graph: Graph, target: Target, filters: Filters) -> Specializer:
    maxima = {name: dim.max for name, dim in graph.dims.items()}
    return Specializer(functools.partial(resize.resized, graph), maxima, target, filters)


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
        self.graph = graph = graph.snapshot()
        self.target, self.device, self.filters = target, device, filters
        self.specializer = specializer_of(graph, target, filters)
        if maxima := self.specializer.maxima:
            check_outputs(graph)
            self.fusion = symbolic.evaluated(
                self.specializer.valid_variant_at(maxima).fusion, maxima
            )
        else:
            self.fusion = fused(graph)
        self.work, self.layout = self.fusion.work, self.fusion.layout

        ranked: dict[object, Ranking] = {}  # equal layers are one object
        self.rankings = []
        for number, task in enumerate(self.work.tasks):
            key = id(task.alternatives), filters.max_workspace is None or self.layout.tops[number]
            ranked[key] = ranked.get(key) or self.rank(number, filters, asking)
            self.rankings.append(ranked[key])

    def rank(self, task: int, filters: Filters, asking: Asking = Asking.NONE) -> Ranking:
        obstacle = None if self.device else "it needs a GPU to ask"
        obstacle = obstacle or ("it plans for one size, not a Dim" if self.graph.dims else None)
        alternatives, room = self.work.tasks[task].alternatives, Room.above(self.layout.tops[task])
        return vendors.rank(alternatives, self.target, filters, room, asking, obstacle)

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

    def launches(self, task: int, choice: Choice) -> Launches:
        alternative = self.work.tasks[task].alternatives[choice.alternative]
        return concrete_launches(alternative, choice, self.target)

    def sources(self, task: int, choice: Choice) -> frozenset[str]:
        return self.launches(task, choice).sources

    def kernels(self, chosen: Sequence[Choice]) -> tuple[Kernel, ...]:
        return self.draft(chosen).kernels

    def draft(self, chosen: Sequence[Choice]) -> Draft:
        return Draft(self.fusion, [self.launches(*pair) for pair in enumerate(chosen)], self.target)
