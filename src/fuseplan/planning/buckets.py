"""Finds the kernels and the workspace that serve every size of a graph's Dims.

Each family of groups goes through the sizes, the largest first. A size adds a kernel only if none
found so far comes close to its best. A call takes the best choice among those kernels.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

from fuseplan import symbolic
from fuseplan.fusion.alternatives import DECOMPOSED
from fuseplan.lazy import cached_property
from fuseplan.planning.choices import Choice
from fuseplan.planning.drafts import Draft, setup_launches
from fuseplan.planning.families import Family
from fuseplan.planning.launches import Launches
from fuseplan.planning.planner import Planner
from fuseplan.planning.ranking import Room
from fuseplan.planning.specializer import Variant
from fuseplan.planning.variants import Bucketing
from fuseplan.symbolic import Sizes

MOST_SIZES = 1100  # that are gone through; a larger range is sampled
CLOSE_ENOUGH = 1.2  # times the estimate of the best choice

Point = tuple[int, ...]  # a size for each Dim
Fits = Callable[[Launches], bool]  # within the workspace's limit


class ShapeBuckets:
    """`landmarks` are the sizes that added something. Given those, no others are gone through."""

    def __init__(
        self, planner: Planner, chosen: Sequence[Choice], landmarks: Iterable[Sizes] | None = None
    ) -> None:
        self.planner = planner
        self.graph, self.device, self.target = planner.graph, planner.device, planner.target
        self.names = [choice.name for choice in chosen]
        self.largest = planner.draft(chosen)
        self.sources = dict.fromkeys(self.largest.sources)
        self.workspace_size, self.notes = self.largest.workspace_size, self.largest.notes
        self.landmarks: list[Sizes] = []

        self._maxima = {name: dim.max for name, dim in planner.graph.dims.items()}
        self._is_sampled = math.prod(n + 1 for n in self._maxima.values()) > MOST_SIZES
        if not self._maxima:
            return
        if landmarks is None:
            maxima = tuple(self._maxima.values())
            self._cover(_sample(maxima) if self._is_sampled else _every(maxima))
        else:
            self._cover([tuple(sizes[name] for name in self._maxima) for sizes in landmarks])

    def draft_at(self, sizes: Sizes) -> Draft:
        if sizes == self._maxima:
            return self.largest
        return self.planner.specializer.draft_at(sizes, self._serves)

    def _serves(self, launches: Launches, needs: int) -> bool:
        return needs <= self.workspace_size and launches.sources <= self.sources.keys()

    def _cover(self, points: Iterable[Point]) -> None:
        specializer, landmarks = self.planner.specializer, set[Point]()
        shares: dict[int, tuple[Variant, list[Point]]] = {}
        for point in points:
            # A call with sizes at which the graph is not valid gets the error.
            if variant := specializer.variant_at(dict(zip(self._maxima, point, strict=True))):
                shares.setdefault(id(variant), (variant, []))[1].append(point)
        for variant, share in shares.values():
            sweep = Sweep(variant.bucketing, tuple(share), specializer.limit, self._is_sampled)
            for members in variant.members:
                needed = _needs(members.family, members.top, sweep)
                self.sources |= dict.fromkeys(needed.sources)
                self.workspace_size = max(self.workspace_size, needed.workspace)
                self.notes |= needed.notes
                landmarks |= needed.landmarks
            for task in variant.fusion.work.setup:
                self.sources |= dict.fromkeys(setup_launches(task, specializer.target).sources)
            landmarks.add(share[0])  # where the variant's layouts were chosen
        self.landmarks = [dict(zip(self._maxima, p, strict=True)) for p in sorted(landmarks)[::-1]]


class Sweep:
    """The sizes that fall to a variant. It equals that of any variant with the same guards."""

    def __init__(
        self, bucketing: Bucketing, points: tuple[Point, ...], limit: int | None, is_sampled: bool
    ) -> None:
        self._bucketing, self._points = bucketing, points
        self.limit, self.is_sampled = limit, is_sampled
        self._key = (bucketing.key, points, limit, is_sampled)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sweep) and self._hash == other._hash and self._key == other._key

    @cached_property
    def stops(self) -> list[tuple[Point, Sizes, Sizes]]:
        """Each point, with its sizes and its nominal sizes."""
        names, nominal = self._bucketing.domain.maxima, self._bucketing.nominal
        every = [dict(zip(names, point, strict=True)) for point in self._points]
        return list(zip(self._points, every, map(nominal, every), strict=True))


class Needs(NamedTuple):
    sources: tuple[str, ...]
    workspace: int
    notes: frozenset[str]
    landmarks: frozenset[Point]


@functools.lru_cache(1024)
def _needs(family: Family, top: int, sweep: Sweep) -> Needs:
    sources: dict[str, None] = {}
    workspace, notes, landmarks = 0, frozenset[str](), set[Point]()
    top_at = symbolic.compiled((top,))
    for point, sizes, nominal in sweep.stops:
        room = Room.above(*top_at(sizes) or ())

        def fits(launches: Launches, room: Room = room, sizes: Sizes = sizes) -> bool:
            return sweep.limit is None or room.needs(launches.scratch_at(sizes)) <= sweep.limit

        taken = [_close_and_known(family, sizes, nominal, fits, sources.keys())]
        taken += [_spare(family, sizes, nominal, fits)] if sweep.is_sampled else []
        for launches in filter(None, taken):
            needs = room.needs(launches.scratch_at(sizes))
            if needs > workspace or not launches.sources <= sources.keys():
                sources |= dict.fromkeys(sorted(launches.sources))
                workspace, notes = max(workspace, needs), notes | launches.choice.notes
                landmarks.add(point)
    return Needs(tuple(sources), workspace, notes, frozenset(landmarks))


def _close_and_known(
    family: Family, sizes: Sizes, nominal: Sizes, fits: Fits, known: Set[str]
) -> Launches | None:
    best, limit = None, math.inf
    for choice in family.ranking(sizes, nominal).choices:
        if choice.seconds > limit:
            break
        if (launches := family.launches(choice, sizes)) and fits(launches):
            if launches.sources <= known:
                return launches
            best, limit = best or launches, min(limit, CLOSE_ENOUGH * choice.seconds)
    if best is None and nominal != sizes:
        return _close_and_known(family, sizes, sizes, fits, known)
    return best


def _spare(family: Family, sizes: Sizes, nominal: Sizes, fits: Fits) -> Launches | None:
    """The choice that is surest to serve the sizes between the samples too."""

    def doubts(choice: Choice) -> tuple[bool | str, ...]:
        engine, config = choice.parts[0][:2]
        stores_scores = DECOMPOSED in config.knobs.items()
        return (
            stores_scores,
            not config.is_steady,
            not engine.general,
            choice.scratch > 0,
            choice.key,
        )

    ranked = sorted(family.ranking(sizes, nominal).choices, key=doubts)
    offered = (family.launches(choice, sizes) for choice in ranked)
    return next((launches for launches in offered if launches and fits(launches)), None)


def _every(maxima: Point) -> Iterable[Point]:
    return itertools.product(*(range(largest, -1, -1) for largest in maxima))


@functools.lru_cache(64)
def _sample(maxima: Point) -> list[Point]:
    """Kernels tell sizes apart by their magnitude, by being small, and by their powers of two."""

    def telling(largest: int) -> list[int]:
        rounds = [factor << bit for bit in range(4, largest.bit_length()) for factor in (2, 3)]
        near = (n - step for n in (largest, *rounds) for step in (0, 1, 2, 3, 4, 8, 16))
        return sorted({n for n in (*range(25), *near) if 0 <= n <= largest})

    numbers = random.Random(0)
    lists = [telling(largest) for largest in maxima]
    corners = itertools.product(*({1, min(2, largest), largest} for largest in maxima))
    points = set(itertools.islice(corners, MOST_SIZES // 4))
    for axis, sizes in enumerate(lists):  # where all others are 1, the graph fuses otherwise
        ones = [min(1, largest) for largest in maxima]
        points.update((*ones[:axis], size, *ones[axis + 1 :]) for size in sizes)
    while len(points) < min(MOST_SIZES, math.prod(map(len, lists))):
        points.add(tuple(numbers.choice(sizes) for sizes in lists))
    return sorted(points, reverse=True)
