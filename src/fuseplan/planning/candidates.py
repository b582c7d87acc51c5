"""The ways to run a whole graph, as users list them."""

from dataclasses import dataclass

from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.choices import Choice
from fuseplan.planning.plan import Plan
from fuseplan.planning.planner import Planner


@dataclass(frozen=True, eq=False, repr=False)
class Candidate:
    """One way to run a whole graph. Nothing is compiled until `build`."""

    _planner: Planner
    _best: list[Choice]
    _change: dict[int, Choice]
    rank: int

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
        return Plan(ShapeBuckets(self._planner, self._chosen))

    def __repr__(self) -> str:
        return f"Candidate({self.rank}, {self.name!r}, workspace_size={self.workspace_size})"


def candidates(planner: Planner) -> list[Candidate]:
    """The best choice for every group; then each change of one group, the cheapest first."""
    best = planner.best()
    changes = [
        (choice.seconds - best[task].seconds, task, choice)
        for task, ranking in enumerate(planner.rankings)
        for choice in ranking.choices[1:]
    ]
    changes.sort(key=lambda change: change[0])
    listed = [{}, *({task: choice} for _, task, choice in changes)]
    return [Candidate(planner, best, change, rank) for rank, change in enumerate(listed)]


def explain(planner: Planner) -> str:
    is_supported = all(ranking.choices for ranking in planner.rankings)
    found = candidates(planner) if is_supported else []
    ranks = {(task, c.name): each.rank for each in found for task, c in each._change.items()}
    lines = [f"{len(found)} candidate(s) on {planner.target.kind} {planner.target.arch}"]
    for number, ranking in enumerate(planner.rankings):
        lines.append(f"kernel {number}: {', '.join(planner.work.tasks[number].nodes)}")
        for choice in ranking.choices:
            facts = [f"about {choice.seconds * 1e6:.1f} us", f"workspace {choice.scratch}"]
            listed = ", ".join([*facts, *sorted(choice.notes)])
            lines.append(f"  {ranks.get((number, choice.name), 0):3}  {choice.name}  ({listed})")
        lines += [f"  left out, {name}: {why}" for name, why in ranking.left_out.items()]
    return "\n".join(lines)
