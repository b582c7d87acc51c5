"""The steps of a choice, and how they are pointed at a plan's buffers."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.problems import (
    KEPT,
    PACKED,
    SCRATCH,
    Attention,
    Contraction,
    Problem,
    temporary,
)
from fuseplan.lazy import cached_property
from fuseplan.planning import copies, workspace
from fuseplan.planning.choices import Choice, Part
from fuseplan.planning.names import named
from fuseplan.runtime.steps import (
    PACKING,
    Address,
    Argument,
    Scalar,
    Step,
    Target,
    TensorMap,
    sources_of,
)
from fuseplan.symbolic import Evaluator, Sizes, compiled, specialized


@dataclass(frozen=True, eq=False)
class Launches:
    """Their slots are the group's own buffers, SCRATCH, and from KEPT on, packed constants."""

    choice: Choice
    steps: tuple[Step, ...]  # of each call
    packing: tuple[Step, ...]  # these run once
    kept: tuple[int, ...]  # the bytes of each buffer that they fill
    scratch: int

    @cached_property
    def sources(self) -> frozenset[str]:
        return frozenset(sources_of(self.packing + self.steps))

    @cached_property
    def slots(self) -> frozenset[int]:
        """Those that each call points into."""
        return frozenset(slots_of(self.steps))

    def scratch_at(self, sizes: Sizes) -> int:
        return self.scratch if type(self.scratch) is int else sum(self._scratch(sizes) or ())

    @cached_property
    def _scratch(self) -> Evaluator:
        return compiled((self.scratch,))


def launches_of(alternative: Alternative, choice: Choice, target: Target) -> Launches:
    *starts, base = workspace.stacked(alternative.temporaries)
    shared = {temporary(number): Address(SCRATCH, start) for number, start in enumerate(starts)}
    steps, kept, scratch = list[Step](), list[int](), base
    for number in alternative.order:
        problem, part = alternative.problems[number], choice.parts[number]
        problem = problem if part.engine.is_symbolic else specialized(problem)
        own: dict[int, Address] = {}
        found = list(_steps(problem, part, target, own, base, kept))
        steps += placed(found, shared | own)
        scratch = workspace.largest([scratch, own[SCRATCH].offset + part.config.workspace])
    packing = specialized(tuple(step for step in steps if step.purpose == PACKING))
    calls = tuple(step for step in steps if step.purpose != PACKING)
    return Launches(choice, calls, packing, specialized(tuple(kept)), scratch)


concrete_launches = functools.lru_cache(1024)(launches_of)


def _steps(
    problem: Problem,
    part: Part,
    target: Target,
    places: dict[int, Address],
    start: int,
    kept: list[int],
) -> Iterator[Step]:
    """It fills in the `places` of its own buffers, from `start` in the scratch space."""

    def keep(size: int) -> Address:
        kept.append(size)
        return Address(KEPT + len(kept) - 1)

    if part.config.packed:
        places[PACKED] = keep(part.config.packed)
    for copy in list(copies.copies_of(problem, part.config)):
        assert isinstance(problem, Contraction | Attention)
        if copy.is_constant:
            places[copy.result.buffer], purpose = keep(copy.size), PACKING
        else:
            places[copy.result.buffer], purpose = Address(SCRATCH, start), "layout copy"
            start += copy.size
        engine, config = copies.copier(copy.problem, target)
        for step in engine.steps(copy.problem, config, target, SCRATCH):
            yield named(step, copy.problem, target, engine.name)._replace(purpose=purpose)
        problem = problem.with_operand(copy.operand, copy.result)
    places[SCRATCH] = Address(SCRATCH, start)
    for step in part.engine.steps(problem, part.config, target, SCRATCH):
        yield named(step, problem, target, part.engine.name)


def placed(steps: Sequence[Step], places: Mapping[int, Address]) -> Iterator[Step]:
    """With each slot that `places` has moved to its place."""

    def address(old: Address) -> Address:
        place = places.get(old.slot)
        return old if place is None else Address(place.slot, place.offset + old.offset)

    def argument(old: Argument) -> Argument:
        if isinstance(old, Address):
            return address(old)
        if isinstance(old, Scalar):
            return Scalar(address(Address(old.slot)).slot)
        return old._replace(address=address(old.address)) if isinstance(old, TensorMap) else old

    for step in steps:
        arguments = [each if type(each) is int else argument(each) for each in step.arguments]
        yield step._replace(arguments=tuple(arguments))


def slots_of(steps: Sequence[Step]) -> list[int]:
    """Those that the steps point into."""
    arguments = (argument for step in steps for argument in step.arguments)
    pointers = (each.address if isinstance(each, TensorMap) else each for each in arguments)
    return list({each.slot: None for each in pointers if isinstance(each, Address)})
