"""The ways to run one fused group, ranked; and the steps of the way that is chosen."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fuseplan.engines.contract import NUMERIC_NOTES, Config, Engine, Vendor, engines_for
from fuseplan.errors import DeviceError
from fuseplan.fusion import describe
from fuseplan.fusion.problems import (
    COPIES,
    PACKED,
    SCRATCH,
    Access,
    Contraction,
    Pointwise,
    Problem,
)
from fuseplan.layout import Strides, reach, round_up
from fuseplan.planning.filters import NO_FILTERS, Filters
from fuseplan.planning.workspace import ALIGNMENT
from fuseplan.runtime.steps import PACKING, Address, Argument, Step, Target, TensorMap

ROW_COUNTS = {False: (8, 64, 256, 512, 1024), True: (64, 128, 256, 512, 1024)}  # by "is 16-bit"


class Part(NamedTuple):
    """The engine and config for one of a group's problems."""

    engine: Engine
    config: Config
    seconds: float  # with its layout copies
    scratch: int  # likewise

    @property
    def engine_name(self) -> str:
        return f"{self.engine.name}.{self.config.variant}".rstrip(".")

    @property
    def name(self) -> str:
        return "_".join([self.engine_name, *(f"{k}={v}" for k, v in self.config.knobs.items())])

    @property
    def notes(self) -> frozenset[str]:
        return self.engine.notes | self.config.notes


class Choice(NamedTuple):
    """A way to run a group. The first part names it."""

    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def notes(self) -> frozenset[str]:
        return frozenset().union(*(part.notes for part in self.parts))

    @property
    def seconds(self) -> float:
        return sum(part.seconds for part in self.parts)

    @property
    def scratch(self) -> int:
        return max(part.scratch for part in self.parts)


class Ranking(NamedTuple):
    choices: list[Choice]  # the best first
    left_out: dict[str, str]  # why, for each engine that offers nothing

    def find(self, name: object) -> Choice | None:
        return next((choice for choice in self.choices if choice.name == name), None)


def rank(
    problems: Sequence[Problem],
    target: Target,
    filters: Filters,
    base: int,
    top: int,
    vendors: Sequence[Vendor] = (),
) -> Ranking:
    """By our engines, or else by these vendors. Scratch space would start at `base`; the plan's
    other buffers end at `top`."""
    room = (0, 0) if filters.max_workspace is None else (base, top)
    ranked = tuple(problems if vendors else map(_nominal, problems))
    return _rank(ranked, tuple(vendors) or engines_for(target.kind), target, filters, *room)


def _nominal(problem: Problem) -> Problem:
    """A matmul is ranked with its rows rounded up. A model that meets every number of tokens then
    comes to few kernels, and ranks just once for each."""
    if not isinstance(problem, Contraction) or problem.windows or problem.images == 1:
        return problem
    counts = ROW_COUNTS[problem.a.dtype.is_half]
    rows = next((count for count in counts if count >= problem.images), problem.images)
    return problem._replace(images=rows, origin=None)


@functools.lru_cache(1024)
def _rank(
    problems: tuple[Problem, ...],
    engines: tuple[Engine, ...],
    target: Target,
    filters: Filters,
    base: int,
    top: int,
) -> Ranking:
    firsts, left_out = _parts(problems[0], engines, target, filters, base, top)
    others = []
    for problem in problems[1:]:
        # Other phases follow the first where they can. A fill, or statistics, are ours to choose.
        is_phase = isinstance(problem, Contraction)
        rules = filters if is_phase else Filters(max_workspace=filters.max_workspace)
        found, why = _parts(problem, engines_for(target.kind), target, rules, base, top)
        if not found:
            firsts, left_out = [part for part in firsts if part.config.is_whole], why | left_out
        others.append(found)

    def completed(first: Part) -> Choice:
        later = () if first.config.is_whole else others
        alike = (next((p for p in found if p.name == first.name), found[0]) for found in later)
        return Choice((first, *alike))

    choices = [completed(part) for part in firsts]
    return Ranking(sorted(choices, key=lambda c: c.seconds) if others else choices, left_out)


def _offers(engine: Engine, problem: Problem, target: Target) -> list[Config] | str:
    try:
        return engine.configs(problem, target)
    except DeviceError as error:  # a library is missing, is too old, or has failed
        return str(error)


def _parts(
    problem: Problem,
    engines: Sequence[Engine],
    target: Target,
    filters: Filters,
    base: int,
    top: int,
) -> tuple[list[Part], dict[str, str]]:
    parts, left_out = [], {}
    contracts = isinstance(problem, Contraction)
    for engine in engines:
        offered = filters.bars_engine(engine) or _offers(engine, problem, target)
        if isinstance(offered, str):
            left_out[engine.name] = offered
            continue
        copying: dict[int, tuple[float, int]] = {}  # configs often share one request
        reasons = []
        for config in offered:
            if config.copies and id(config.copies) not in copying:
                copying[id(config.copies)] = _copy_cost(problem, config, target)
            seconds, size = copying.get(id(config.copies), (0, 0))
            part = Part(engine, config, config.seconds + seconds, size + config.workspace)
            needed = base + part.scratch if part.scratch else top
            reason = None
            if filters is not NO_FILTERS or not part.notes.isdisjoint(NUMERIC_NOTES):
                reason = filters.bars(part.name, part.notes, needed, contracts)
            reasons.append(reason)
            if reason is None:
                parts.append(part)
        if None not in reasons:
            left_out[engine.name] = next(filter(None, reasons), "it has no config for these sizes")
    return sorted(parts, key=lambda part: part.seconds), left_out


def _copies(problem: Problem, config: Config) -> Iterator[tuple[str, Pointwise, Access, int]]:
    """For each layout copy: the operand's name, the copy, its result and that result's bytes."""
    for name, strides in config.copies.items():
        assert isinstance(problem, Contraction)
        source, shape = problem.operand(name)
        copied = Access(COPIES[name], source.dtype, 0, strides)
        size = round_up(reach(shape, strides)[1] * source.dtype.size, ALIGNMENT)
        yield name, describe.copy(_distinct(shape, strides), source, copied), copied, size


def _distinct(shape: Sequence[int], strides: Strides) -> tuple[int, ...]:
    return tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))


def _copier(problem: Pointwise, target: Target) -> tuple[Engine, Config]:
    for engine in engines_for(target.kind):
        if engine.general and not isinstance(offered := engine.configs(problem, target), str):
            return engine, offered[0]
    raise AssertionError(f"no general engine copies on {target.kind}")


def _is_constant(problem: Problem, operand: str) -> bool:
    return isinstance(problem, Contraction) and operand in problem.constants


def _copy_cost(problem: Problem, config: Config, target: Target) -> tuple[float, int]:
    copies = [copy for copy in _copies(problem, config) if not _is_constant(problem, copy[0])]
    seconds = math.fsum(_copier(copy, target)[1].seconds for _, copy, _, _ in copies)
    return seconds, sum(size for *_, size in copies)


def steps_of(
    problems: Sequence[Problem],
    choice: Choice,
    target: Target,
    places: dict[int, Address],
    scratch: Address,
    keep: Callable[[int], int],
) -> list[Step]:
    """`places` says where the temporary buffers are, and `scratch` where this choice's may go.
    `keep` gives the slot of a new buffer of so many bytes, for packed constants."""
    steps = []
    for problem, part in zip(problems, choice.parts, strict=False):
        found, start = [], scratch.offset
        own = {PACKED: Address(keep(part.config.packed))} if part.config.packed else {}
        for name, copy, copied, size in list(_copies(problem, part.config)):
            assert isinstance(problem, Contraction)
            if name in problem.constants:
                own[copied.buffer], purpose = Address(keep(size)), PACKING
            else:
                own[copied.buffer], purpose = Address(scratch.slot, start), "layout copy"
                start += size
            engine, config = _copier(copy, target)
            found += [
                s._replace(purpose=purpose) for s in engine.steps(copy, config, target, SCRATCH)
            ]
            problem = problem.with_operand(name, copied)
        own[SCRATCH] = Address(scratch.slot, start)
        found += part.engine.steps(problem, part.config, target, SCRATCH)
        for step in found:
            arguments = [a if type(a) is int else _placed(a, own, places) for a in step.arguments]
            steps.append(step._replace(arguments=tuple(arguments)))
    return steps


def _placed(argument: Argument, own: dict[int, Address], places: dict[int, Address]) -> Argument:
    if isinstance(argument, TensorMap):
        return argument._replace(address=_moved(argument.address, own, places))
    return _moved(argument, own, places) if isinstance(argument, Address) else argument


def _moved(address: Address, own: dict[int, Address], places: dict[int, Address]) -> Address:
    place = own.get(address.slot) or places.get(address.slot)
    return address if place is None else Address(place.slot, place.offset + address.offset)
