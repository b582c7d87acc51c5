"""The alternative in which a group's anchor is written with simpler ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from fuseplan.fusion import describe
from fuseplan.fusion.alternatives import DECOMPOSED, Alternative
from fuseplan.fusion.groups import Group, Value
from fuseplan.fusion.problems import Access, Contraction, Problem, temporary
from fuseplan.fusion.schedule import Schedule
from fuseplan.fusion.terms import Term, body_of, tidy
from fuseplan.graph.node import Node
from fuseplan.layout import Shape, dense_strides

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

ProblemsOf = Callable[[Group], Sequence[Problem]]


def apart(
    shape: Shape,
    known: dict[Node, Value],
    totals: Mapping[Node, Term],
    stores: list[tuple[Term, Access]],
    targets: dict[Node, list[Access]],
    parent: Fuser,
    problems_of: ProblemsOf,
) -> Alternative:
    """Another fuser takes the decomposition. A last kernel does the work that follows it.

    `known` has its inputs, `totals` the accumulator of the group's `stores` that each result
    stands for, and `targets` the results that are written as they are.
    """
    terms, first = parent.terms, parent.schedule.first_temporary + len(parent.schedule.temporaries)
    schedule, sizes = Schedule(first + len(totals), set(), terms), {}
    is_bare = all(term in totals.values() for term, _ in stores)
    for buffer, (root, total) in enumerate(totals.items(), first):
        if is_bare:
            targets[root] = [to for term, to in stores if term is total]
            continue
        targets[root] = [tidy(Access(buffer, root.dtype, 0, dense_strides(shape)), shape)]
        sizes[buffer] = math.prod(shape) * root.dtype.size
        stores = [(terms.swap(x, total, terms.load(targets[root][0])), to) for x, to in stores]
    type(parent)(parent.graph, schedule, targets, known).run()

    groups = schedule.live_groups()
    problems = [problem for each in groups for problem in problems_of(each)]
    problems += [] if is_bare else [describe.pointwise(shape, body_of(stores))]
    written = {to.buffer for each in groups for _, to in each.stores}
    sizes |= {buffer: size for buffer, size in schedule.temporaries.items() if buffer in written}
    numbers = {buffer: temporary(number) for number, buffer in enumerate(sizes)}
    problems = [each.renumbered(lambda buffer: numbers.get(buffer, buffer)) for each in problems]
    main = next((n for n, each in enumerate(problems) if isinstance(each, Contraction)), 0)
    before, after = tuple(problems[:main]), tuple(problems[main + 1 :])
    return Alternative(problems[main], before, after, tuple(sizes.values()), (DECOMPOSED,))
