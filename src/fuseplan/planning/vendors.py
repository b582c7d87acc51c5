"""When the vendors' libraries are asked, and where their configs stand among ours.

Asking loads a library and opens the GPU. Their heuristics give an order and no times, so a vendor
comes first where it is known to win, and otherwise follows all of ours until it is timed.
"""

import dataclasses
from collections.abc import Sequence
from enum import Enum

from fuseplan.engines.contract import Vendor, vendors_for
from fuseplan.fusion.alternatives import DECOMPOSED, Alternatives
from fuseplan.fusion.problems import Problem
from fuseplan.planning import ranking
from fuseplan.planning.choices import Choice, Ranking
from fuseplan.planning.filters import Filters
from fuseplan.planning.ranking import Room
from fuseplan.runtime.steps import Target

FAVOURED, OTHERS = 0.9, 1.3  # times our best estimate


class Asking(Enum):
    """If the filters leave none of our engines, all vendors are asked, unless that is NEVER."""

    NEVER = "never"
    NONE = "none"
    FAVOURED = "those that are known to win"
    ALL = "all"


def rank(
    alternatives: Alternatives,
    target: Target,
    filters: Filters,
    room: Room,
    asking: Asking,
    obstacle: str | None = None,
) -> Ranking:
    """Our engines' choices with theirs. With an `obstacle`, that is why none of them is asked."""
    ours = ranking.rank(alternatives, target, filters, room)
    problem = next(each.main for each in alternatives if DECOMPOSED not in each.knobs)
    asked = _asked(vendors_for(target.kind), asking, ours, problem, target)
    if not asked:
        return ours
    if obstacle:
        return ours._replace(left_out=ours.left_out | {vendor.name: obstacle for vendor in asked})
    return _merged(ours, ranking.rank(alternatives, target, filters, room, asked), problem, target)


def _asked(
    vendors: Sequence[Vendor], asking: Asking, ours: Ranking, problem: Problem, target: Target
) -> Sequence[Vendor]:
    if asking is Asking.ALL or (not ours.choices and asking is not Asking.NEVER):
        return vendors
    is_asking = asking is Asking.FAVOURED
    return [vendor for vendor in vendors if is_asking and vendor.is_favoured(problem, target)]


def _merged(ours: Ranking, theirs: Ranking, problem: Problem, target: Target) -> Ranking:
    best = ours.choices[0].seconds if ours.choices else 1e-5

    def wins(choice: Choice) -> bool:
        engine, config = choice.parts[0][:2]
        return (
            isinstance(engine, Vendor) and config.may_lead and engine.is_favoured(problem, target)
        )

    def priced(choice: Choice, seconds: float) -> Choice:
        first, *rest = choice.parts
        return dataclasses.replace(choice, parts=(first._replace(seconds=seconds), *rest))

    winner = next(filter(wins, theirs.choices), None)
    ahead = [priced(winner, FAVOURED * best)] if winner else []
    slowest = max([OTHERS * best, *(choice.seconds for choice in ours.choices[:3])])
    behind = [priced(choice, slowest) for choice in theirs.choices if choice is not winner]
    return Ranking(ahead + ours.choices + behind, ours.left_out | theirs.left_out)
