"""The layout copies that a config asks for."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fuseplan.engines.contract import Config, Engine, engines_for
from fuseplan.fusion import describe
from fuseplan.fusion.problems import COPIES, Access, Attention, Contraction, Pointwise, Problem
from fuseplan.layout import reach, round_up
from fuseplan.planning.workspace import ALIGNMENT
from fuseplan.runtime.steps import Target


class Copy(NamedTuple):
    operand: str
    problem: Pointwise
    result: Access
    size: int  # bytes
    is_constant: bool


def copies_of(problem: Problem, config: Config) -> Iterator[Copy]:
    for name, strides in config.copies.items():
        assert isinstance(problem, Contraction | Attention)
        source, shape = problem.operand(name)
        result = Access(COPIES[name], source.dtype, 0, strides)
        size = round_up(reach(shape, strides)[1] * source.dtype.size, ALIGNMENT)
        distinct = tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))
        copy = describe.copy(distinct, source, result)
        yield Copy(name, copy, result, size, name in problem.constants)


def copier(problem: Pointwise, target: Target) -> tuple[Engine, Config]:
    for engine in engines_for(target.kind):
        if engine.general and not isinstance(offered := engine.configs(problem, target), str):
            return engine, offered[0]
    raise AssertionError(f"no general engine copies on {target.kind}")


class Cost(NamedTuple):
    """What each call pays for a config's copies."""

    seconds: float = 0
    size: int = 0  # bytes
    planar: int = 0  # those of them that come from planes, as in NCHW


def cost(problem: Problem, config: Config, target: Target) -> Cost:
    copies = [copy for copy in copies_of(problem, config) if not copy.is_constant]
    seconds = math.fsum(copier(copy.problem, target)[1].seconds for copy in copies)
    planar = sum(copy.size for copy in copies if _is_planar(problem, copy.operand))
    return Cost(seconds, sum(copy.size for copy in copies), planar)


def _is_planar(problem: Problem, operand: str) -> bool:
    if not isinstance(problem, Contraction):
        return False
    first, *spatial, last = problem.operand(operand)[0].strides[len(problem.batch) :]
    return 1 in spatial and first != 0 and last != 0
