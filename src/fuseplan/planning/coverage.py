"""Finds the kernels and the workspace that serve every size of a graph's Dims.

The graph is planned at one size after another, the largest first. A size adds a kernel only if
none found so far comes close to its best. A call takes the best choice among those kernels.
"""

import itertools
import math
import random
from collections.abc import Iterable, Sequence

from fuseplan.errors import BindError, UnsupportedError
from fuseplan.graph.resize import Sizes, resized
from fuseplan.graph.sizes import Dim
from fuseplan.planning.choices import Choice, Ranking
from fuseplan.planning.planner import Draft, Planner

MOST_SIZES = 1100  # that are planned; a larger range is sampled
CLOSE_ENOUGH = 1.2  # times the estimate of the best choice


class Coverage:
    """`landmarks` are the sizes that added something. Given those, no others are planned."""

    def __init__(
        self, planner: Planner, chosen: Sequence[Choice], landmarks: Iterable[Sizes] | None = None
    ) -> None:
        self.planner = planner
        self.names = [choice.name for choice in chosen]
        self.largest = planner.draft(chosen)
        self.sources: dict[str, None] = {}
        self.workspace_size = 0
        self.notes: frozenset[str] = frozenset()
        self.landmarks: list[Sizes] = []
        self._include(self.largest)

        dims = list(planner.graph.dims.values())
        self._is_sampled = math.prod(dim.max + 1 for dim in dims) > MOST_SIZES
        if dims and landmarks is None:
            points = _sample(dims) if self._is_sampled else _every(dims)
            landmarks = (dict(zip(planner.graph.dims, point, strict=True)) for point in points)
        for sizes in landmarks or ():
            self._cover(sizes)

    def draft_at(self, sizes: Sizes) -> Draft:
        if all(sizes[name] == dim.max for name, dim in self.planner.graph.dims.items()):
            return self.largest
        planner = self._planner_at(sizes)
        chosen = []
        for task, ranking in enumerate(planner.rankings):
            needs = planner.layout.needs
            fitting = [c for c in ranking.choices if needs(task, c.scratch) <= self.workspace_size]
            chosen.append(self._known(planner, task, fitting) or (fitting or ranking.choices)[0])
        return planner.draft(chosen)

    def _planner_at(self, sizes: Sizes) -> Planner:
        first = self.planner
        planner = Planner(resized(first.graph, sizes), first.target, first.device, first.filters)
        planner.check()
        return planner

    def _known(self, planner: Planner, task: int, choices: Iterable[Choice]) -> Choice | None:
        return next((c for c in choices if planner.sources(task, c) <= self.sources.keys()), None)

    def _cover(self, sizes: Sizes) -> None:
        try:
            planner = self._planner_at(sizes)
        except (BindError, UnsupportedError):
            return  # a call with these sizes gets the error
        before = len(self.sources), self.workspace_size, self.notes
        chosen = []
        for task, ranking in enumerate(planner.rankings):
            best = ranking.choices[0]
            close = (c for c in ranking.choices if c.seconds <= CLOSE_ENOUGH * best.seconds)
            chosen.append(self._known(planner, task, close) or best)
        self._include(planner.draft(chosen))
        if self._is_sampled:
            self._include(planner.draft([_spare(ranking) for ranking in planner.rankings]))
        if before != (len(self.sources), self.workspace_size, self.notes):
            self.landmarks.append(sizes)

    def _include(self, draft: Draft) -> None:
        self.sources |= dict.fromkeys(draft.sources)
        self.workspace_size = max(self.workspace_size, draft.workspace_size)
        self.notes = self.notes.union(*(kernel.notes for kernel in draft.kernels))


def _spare(ranking: Ranking) -> Choice:
    """The choice that is surest to serve the sizes between the samples too."""

    def doubts(choice: Choice) -> tuple[bool, bool, bool, str]:
        part = choice.parts[0]
        return not part.config.is_steady, not part.engine.general, choice.scratch > 0, choice.name

    return min(ranking.choices, key=doubts)


def _every(dims: Sequence[Dim]) -> Iterable[tuple[int, ...]]:
    return itertools.product(*(range(dim.max, -1, -1) for dim in dims))


def _sample(dims: Sequence[Dim]) -> list[tuple[int, ...]]:
    """Kernels tell sizes apart by their magnitude, by being small, and by their powers of two."""

    def telling(largest: int) -> list[int]:
        rounds = [factor << bit for bit in range(4, largest.bit_length()) for factor in (2, 3)]
        near = (n - step for n in (largest, *rounds) for step in (0, 1, 2, 3, 4, 8, 16))
        return sorted({n for n in (*range(25), *near) if 0 <= n <= largest})

    numbers = random.Random(0)
    lists = [telling(dim.max) for dim in dims]
    corners = itertools.product(*({1, min(2, dim.max), dim.max} for dim in dims))
    points = set(itertools.islice(corners, MOST_SIZES // 4))
    while len(points) < min(MOST_SIZES, math.prod(map(len, lists))):
        points.add(tuple(numbers.choice(sizes) for sizes in lists))
    return sorted(points, reverse=True)
