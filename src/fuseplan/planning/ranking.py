"""Ranks the ways to run a group by estimated time. Its buffers have numbers of its own, so equal
layers share one ranking."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuseplan.engines.contract import NUMERIC_NOTES, Config, Engine, Vendor, engines_for
from fuseplan.errors import DeviceError
from fuseplan.fusion.alternatives import DECOMPOSED, Alternative, Alternatives
from fuseplan.fusion.problems import Attention, Contraction, Problem
from fuseplan.layout import round_up
from fuseplan.planning import copies, workspace
from fuseplan.planning.choices import Choice, Part, Ranking
from fuseplan.planning.filters import NO_FILTERS, Filters
from fuseplan.runtime.steps import Target

# By "is 16-bit".
M_BUCKETS = {False: (8, 64, 256, 512, 1024), True: (64, 128, 256, 512, 640, 768, 1024)}
SMALL = 1 << 16  # bytes of workspace that any problem may take
NO_COPIES = copies.Cost()


class Room(NamedTuple):
    """Where a group's scratch space would start, and where the plan's other buffers end."""

    base: int = 0
    top: int = 0

    @staticmethod
    def above(top: int) -> "Room":
        return Room(round_up(top, workspace.ALIGNMENT), top)

    def needs(self, scratch: int) -> int:
        return self.base + scratch if scratch else self.top


def rank(
    alternatives: Alternatives,
    target: Target,
    filters: Filters,
    room: Room,
    vendors: Sequence[Vendor] = (),
) -> Ranking:
    """With our engines for the main problems, or else with these vendors."""
    room = Room() if filters.max_workspace is None else room
    if not vendors:
        alternatives = tuple(each.changed(with_m_rounded) for each in alternatives)
    return _rank(alternatives, tuple(vendors) or engines_for(target.kind), target, filters, room)


def with_m_rounded(problem: Problem) -> Problem:
    """A matmul is ranked with its M rounded up. A model that meets every number of tokens then
    comes to few kernels, and ranks just once for each."""
    if not isinstance(problem, Contraction) or problem.windows or problem.images == 1:
        return problem
    if (
        problem.a.strides[-2] == 1 and problem.k > problem.m
    ):  # a weight's gradient: K has the tokens
        return problem
    counts = M_BUCKETS[problem.a.dtype.is_half]
    if (
        problem.prologues or problem.ends
    ):  # each further row counts, where weights are narrow or many
        counts = (2, 4, 8, 16, 32, *counts)
    m = next((count for count in counts if count >= problem.images), problem.images)
    return problem._replace(images=m, origin=None)


@functools.lru_cache(1024)
def _rank(
    alternatives: Alternatives,
    engines: tuple[Engine, ...],
    target: Target,
    filters: Filters,
    room: Room,
) -> Ranking:
    named: dict[str, Choice] = {}
    left_out: dict[str, str] = {}
    most_temporaries = _most_temporaries(alternatives)
    for number, alternative in enumerate(alternatives):
        if DECOMPOSED in alternative.knobs and isinstance(engines[0], Vendor):
            continue
        choices, reasons = _choices(number, alternative, engines, target, filters, room)
        if most_temporaries is not None and sum(alternative.temporaries) > most_temporaries:
            choices = [
                replace(x, parts=(x.parts[0]._replace(is_lavish=True), *x.parts[1:]))
                for x in choices
            ]
        named |= {choice.name: choice for choice in choices if choice.name not in named}
        left_out = reasons | left_out
    offering = {choice.parts[0].engine.name for choice in named.values()}
    left_out = {name: why for name, why in left_out.items() if name not in offering}
    return Ranking(sorted(named.values(), key=_rank_of), left_out)


def _most_temporaries(alternatives: Alternatives) -> int | None:
    """Wide operands that are stored should not outweigh all that prologues would touch."""
    for each in reversed(alternatives):
        if isinstance(each.main, Contraction) and each.main.prologues:
            return max(each.main.traffic(), SMALL)
    return None


def _rank_of(way: Choice | Part) -> tuple[bool, float]:
    return way.is_lavish, way.seconds


def _choices(
    number: int,
    alternative: Alternative,
    engines: Sequence[Engine],
    target: Target,
    filters: Filters,
    room: Room,
) -> tuple[list[Choice], dict[str, str]]:
    temporaries = workspace.stacked(alternative.temporaries)[-1]
    if temporaries:
        room = Room(room.base + temporaries, room.base + temporaries)
    mains, left_out = _parts(alternative.main, alternative.knobs, engines, target, filters, room)
    if DECOMPOSED in alternative.knobs:  # which has too many problems to vary one of them
        mains = [
            next(x for x in mains if x.engine is each) for each in {x.engine: 0 for x in mains}
        ]
        mains = [main._replace(is_lavish=True) for main in mains]
    others = []
    for problem in alternative.problems[1:] if mains else ():
        # A fill, or statistics, are ours to choose.
        is_phase = isinstance(problem, Contraction)
        rules = filters if is_phase else Filters(max_workspace=filters.max_workspace)
        found, why = _parts(problem, (), engines_for(target.kind), target, rules, room)
        if not found:
            return [], why | left_out
        others.append((found, is_phase and DECOMPOSED not in alternative.knobs))

    def completed(main: Part) -> Choice:
        return Choice(number, (main, *(_follower(main, *each) for each in others)), temporaries)

    return [completed(main) for main in mains], left_out


def _follower(main: Part, found: list[Part], is_phase: bool) -> Part:
    """Other phases do as the first where they can, and a steady choice is steady throughout."""
    if is_phase:
        return next((part for part in found if part.name == main.name), found[0])
    steady = (part for part in found if part.engine is main.engine and part.config.is_steady)
    return next(steady, found[0]) if main.config.is_steady else found[0]


def offers(
    engine: Engine, problem: Problem, target: Target, like: Config | None = None
) -> list[Config] | str:
    if lacking := problem.features - engine.features:
        return f"it does not take {' or '.join(sorted(lacking))}"
    try:
        if like:
            return engine.configs_like(problem, target, like.knobs)
        return engine.configs(problem, target)
    except DeviceError as error:  # a library is missing, is too old, or has failed
        return str(error)


def _parts(
    problem: Problem,
    knobs: Sequence[tuple[str, int]],
    engines: Sequence[Engine],
    target: Target,
    filters: Filters,
    room: Room,
) -> tuple[list[Part], dict[str, str]]:
    parts, left_out = [], {}
    contracts = isinstance(problem, Contraction | Attention)
    own = max(problem.traffic(), SMALL) if isinstance(problem, Contraction) else math.inf
    for engine in engines:
        offered = filters.bars_engine(engine) or offers(engine, problem, target)
        if isinstance(offered, str):
            left_out[engine.name] = offered
            continue
        copying: dict[int, copies.Cost] = {}  # configs often share one request
        reasons = []
        for config in offered:
            if config.copies and id(config.copies) not in copying:
                copying[id(config.copies)] = copies.cost(problem, config, target)
            seconds, size, planar = copying.get(id(config.copies), NO_COPIES)
            named = config._replace(knobs={**config.knobs, **dict(knobs)}) if knobs else config
            scratch = size + config.workspace
            is_lavish = scratch - planar > own and not isinstance(engine, Vendor)
            part = Part(engine, named, config.seconds + seconds, scratch, is_lavish)
            reason = None
            if filters is not NO_FILTERS or not part.notes.isdisjoint(NUMERIC_NOTES):
                reason = filters.bars(part.name, part.notes, room.needs(part.scratch), contracts)
            reasons.append(reason)
            if reason is None:
                parts.append(part)
        if None not in reasons:
            left_out[engine.name] = next(filter(None, reasons), "it has no config for these sizes")
    return sorted(parts, key=_rank_of), left_out
