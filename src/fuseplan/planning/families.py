"""A group whose sizes are expressions: its rankings by bucket, and its launches under guards."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from fuseplan import symbolic
from fuseplan.engines.contract import SPLITS, Config, Engine, Vendor
from fuseplan.fusion.alternatives import Alternatives
from fuseplan.fusion.problems import Contraction, Problem
from fuseplan.planning import ranking, vendors
from fuseplan.planning.choices import Choice, Ranking
from fuseplan.planning.filters import Filters
from fuseplan.planning.launches import Launches, concrete_launches, launches_of
from fuseplan.planning.vendors import Asking
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.steps import Target
from fuseplan.symbolic import Evaluator, Sizes, SymInt

MOST_RANKINGS = 256
MOST_GUARDED = 256  # launches of one choice


class Family:
    """Equal layers share one, in all plans."""

    def __init__(
        self, alternatives: Alternatives, target: Target, filters: Filters, asking: Asking
    ) -> None:
        self._alternatives, self._target = alternatives, target
        self._filters, self._asking = filters, asking
        self.dims = sorted(symbolic.dims_within(alternatives))
        self._m_bucket = _only_m(alternatives)
        self._rankings: LruCache[Hashable, Ranking] = LruCache(MOST_RANKINGS)
        self._guarded: dict[str, list[tuple[Evaluator, Launches | None]]] = defaultdict(list)

    def ranking(self, sizes: Sizes, nominal: Sizes) -> Ranking:
        """A matmul whose M alone varies has buckets of its own: those of a plan with no Dim."""
        bucket = self._m_bucket(sizes) if self._m_bucket else None
        key = bucket or tuple([nominal[name] for name in self.dims])
        if found := self._rankings.get(key):
            return found
        alternatives = symbolic.evaluated(self._alternatives, sizes if bucket else nominal)
        found = vendors.rank(
            alternatives, self._target, self._filters, ranking.Room(), self._asking
        )
        return self._rankings.put(key, found)

    def launches(self, choice: Choice, sizes: Sizes) -> Launches | None:
        """None if the choice, which was ranked at other sizes, is not on offer at these."""
        known = self._guarded[choice.key]
        for guards, found in reversed(known):
            if guards(sizes) is not None:
                return found
        with symbolic.Assumptions(sizes) as assumed:
            found = self._launches(choice)
        known[:] = [*known[1 - MOST_GUARDED :], (assumed.evaluator(), found)]
        return found

    def _launches(self, choice: Choice) -> Launches | None:
        alternative = self._alternatives[choice.alternative]
        if not self.dims:
            return concrete_launches(alternative, choice, self._target)
        parts = []
        for problem, part in zip(alternative.problems, choice.parts, strict=True):
            knobs = {k: n for k, n in part.config.knobs.items() if (k, n) not in alternative.knobs}
            config = self._counterpart(problem, part.engine, part.config._replace(knobs=knobs))
            if config is None:
                return None
            parts.append(part._replace(config=config))
        symbolic_choice = dataclasses.replace(choice, parts=tuple(parts))
        return launches_of(alternative, symbolic_choice, self._target)

    def _counterpart(self, problem: Problem, engine: Engine, wanted: Config) -> Config | None:
        """A config as its engine offers it for the symbolic problem."""
        if not isinstance(engine, Vendor):
            problem = ranking.with_m_rounded(problem)
        problem = problem if engine.is_symbolic else symbolic.specialized(problem)
        offered = ranking.offers(engine, problem, self._target, like=wanted)
        if isinstance(offered, str):
            return None
        allowed = [c for c in offered if (c.notes, c.variant) == (wanted.notes, wanted.variant)]
        alike = [config for config in allowed if _are_alike(config.knobs, wanted.knobs)]
        if isinstance(engine, Vendor):  # it may have other knobs for the very sizes
            return next(iter(alike + allowed), None)
        splits = wanted.knobs.get(SPLITS, 1)
        return min(alike, key=lambda each: abs(each.knobs.get(SPLITS, 1) - splits), default=None)


def _are_alike(offered: Mapping[str, int], wanted: Mapping[str, int]) -> bool:
    """The number of splits follows the sizes."""
    if offered.keys() != wanted.keys():
        return False
    if any(value != wanted[name] for name, value in offered.items() if name != SPLITS):
        return False
    return (offered.get(SPLITS, 1) > 1) == (wanted.get(SPLITS, 1) > 1)


def _only_m(alternatives: Alternatives) -> Callable[[Sizes], int | None] | None:
    """If nothing but a matmul's M varies, a function from sizes to its bucket."""
    (first, *others), main = alternatives, alternatives[0].main
    if others or first.problems[1:] or not isinstance(main, Contraction) or main.windows:
        return None
    if not isinstance(main.images, SymInt):
        return None
    if symbolic.dims_within(main._replace(images=1, origin=None)):
        return None
    counts = ranking.M_BUCKETS[main.a.dtype.is_half]
    return functools.partial(_bucket, symbolic.compiled((main.images,)), counts)


def _bucket(m_at: Evaluator, counts: tuple[int, ...], sizes: Sizes) -> int | None:
    (m,) = m_at(sizes) or ()
    return next((count for count in counts if count >= m > 1), None)


@functools.lru_cache(1024)
def family_of(
    alternatives: Alternatives, target: Target, filters: Filters, asking: Asking, engines: Hashable
) -> Family:
    """`engines` is only for the key, since a user may register another."""
    return Family(alternatives, target, filters, asking)
