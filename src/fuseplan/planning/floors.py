"""The least time that a fused group could take: its bytes or its products, at the device's best.

Those rates are measured, once in a process, on a plain sum and a plain matmul.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from fuseplan.dtypes import FLOAT32, DType
from fuseplan.fusion.alternatives import DECOMPOSED
from fuseplan.fusion.problems import (
    Access,
    Attention,
    Bundle,
    Contraction,
    Problem,
    Reduction,
    Windowed,
    distinct_bytes,
)
from fuseplan.fusion.work import Task
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph
from fuseplan.graph.ops import reductions
from fuseplan.layout import Shape, reach
from fuseplan.planning import trials
from fuseplan.planning.bench import Bench
from fuseplan.planning.filters import Filters
from fuseplan.planning.planner import Planner
from fuseplan.planning.vendors import Asking
from fuseplan.runtime.devices import CPU, Device, target_of

TRIALS = 40  # short ones, of which some are not disturbed
ROW = 1024  # elements that are summed together
MOST_BYTES = 256 << 20  # beyond any cache


def floor(task: Task, notes: frozenset[str], device: Device) -> float:
    """In seconds. `notes` are those of the kernel that runs it."""
    whole = task.alternatives[-1].main
    apart = task.alternatives[0]
    problems = (whole,) if DECOMPOSED in apart.knobs else apart.problems
    size = traffic(problems)
    multiplying = sum(
        _products(problem) / _product_rate(problem.accesses[0].dtype, "tf32" in notes, device)
        for problem in problems
        if isinstance(problem, Contraction | Attention)
    )
    # What fits a cache is read faster, so the rate is that of a like size.
    like = min(max(1 << size.bit_length(), 1 << 20), MOST_BYTES)
    return max(size / _byte_rate(like, device), multiplying)


def traffic(problems: tuple[Problem, ...]) -> int:
    """The bytes of the group's own buffers that it reads or writes, each counted once."""
    uses = defaultdict(set)
    for access, shape in (use for problem in problems for use in _uses(problem)):
        if access.buffer >= 0:
            uses[access.buffer].add((access, shape))
    total = 0
    for each in uses.values():
        ends = [(x.offset + end) * x.dtype.size for x, at in each for end in reach(at, x.strides)]
        total += min(sum(distinct_bytes(*use) for use in each), max(ends) - min(ends))
    return total


def _uses(problem: Problem) -> Iterator[tuple[Access, Shape]]:
    """Each access, with the sizes that its strides run over."""
    assert not isinstance(problem, Bundle)  # the first alternative has its parts
    if isinstance(problem, Contraction):
        shapes = (problem.operand(name)[1] for name in "ab")
        sides = zip(zip(*problem.pairs, strict=True), shapes, strict=True)
        operands = {access: shape for side, shape in sides for access in side}
        yield from (use for use in operands.items() if not problem.prologue(use[0]))
        for prologue in problem.prologues:
            yield from ((access, prologue.factors) for access in prologue.body.inputs)
    if isinstance(problem, Attention):
        yield from (problem.operand(name) for name, _ in problem.arrays)
        yield from ((access, problem.space) for access in problem.scoring.inputs)
    if isinstance(problem, Reduction):
        space = problem.kept + problem.reduced
    else:
        space = problem.space if isinstance(problem, Windowed) else problem.shape
    yield from ((access, space) for access in problem.body.accesses)


def _products(problem: Contraction | Attention) -> float:
    if isinstance(problem, Attention):
        return math.prod(problem.space) * problem.density * problem.depth
    return problem.products * len(problem.pairs)


@functools.cache
def _byte_rate(size: int, device: Device) -> float:
    def summed(graph: Graph) -> Tensor:
        x = graph.input("x", (size // (ROW * FLOAT32.size), ROW), FLOAT32)
        return cast(Tensor, reductions.sum(x, 1))

    return size / _least_seconds(summed, Filters(), device)


@functools.cache
def _product_rate(dtype: DType, has_tf32: bool, device: Device) -> float:
    size = 384 if device == CPU else 4096

    def product(graph: Graph) -> Tensor:
        x, w = (graph.input(name, (size, size), dtype) for name in "xw")
        graph.hold("w", np.zeros(w.shape, dtype.numpy))  # so that it is packed beforehand
        return x @ w

    filters = Filters.parse({"allow": ["tf32"] if has_tf32 else []})
    return size**3 / _least_seconds(product, filters, device)


def _least_seconds(build: Callable[[Graph], Tensor], filters: Filters, device: Device) -> float:
    graph = Graph()
    graph.output("y", build(graph))
    planner = Planner(graph, target_of(device), device, filters, Asking.NONE)
    run = Bench(planner, 0, device, is_exact=False).load(planner.best()[0])
    watch = trials.Stopwatch(device, is_cold=False)
    return min(watch.seconds(run) for _ in range(TRIALS))
