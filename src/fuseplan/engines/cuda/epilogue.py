"""The end of every CUDA contraction: its epilogue's arguments, and the join of a split depth."""

import math
from collections.abc import Callable, Sequence

from fuseplan.engines.cuda import costs
from fuseplan.engines.cuda.reduce import reduction_step
from fuseplan.engines.cuda.source import Launch, mode_of
from fuseplan.engines.gather import by_rows
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import Access, Body, Contraction
from fuseplan.fusion.rewrite import split_contraction
from fuseplan.layout import common_power_of_two
from fuseplan.runtime.steps import Step, Target

TENSOR_CORE = frozenset({"tensor_core"})
SHORTEST_PIECE = 256  # elements of depth

# Roughly, the instructions that an op costs an element beyond the first.
SLOW_OPS = {"gelu": 8, "elu": 7, "tanh": 7, "sigmoid": 7, "silu": 7, "exp": 3, "divide": 8}
TURNED, SCATTERED = 8, 60  # the same for an operand whose columns lie apart


def add_epilogue(
    launch: Launch,
    problem: Contraction,
    body: Body,
    row_order: Sequence[int],
    pieces: int = 1,
    width: int = 8,
    run: int = 1,
) -> None:
    """With several pieces, they are the body's first axis. Vectors are `width` columns wide.
    The kernel's tiles start afresh every `run` rows."""
    shape = problem.shape if pieces == 1 else (pieces, *problem.shape)
    rows, body = by_rows(shape, body, row_order)
    launch.divisors(rows=rows)
    launch.numbers(columns=problem.columns)
    launch.covers(math.prod(rows))

    def mode(access: Access) -> Mode:
        across = mode_of(access, -1, width)
        if across is Mode.CONTIGUOUS:
            return Mode.STRIDED if problem.columns % width else across
        is_turned = access.dtype.is_half and across is Mode.STRIDED
        is_turned = is_turned and mode_of(access, -2, 8) is Mode.CONTIGUOUS
        is_turned = is_turned and common_power_of_two(8, run, rows[-1]) == 8
        return Mode.TRANSPOSED if is_turned else across

    launch.body(body, (*rows, problem.columns), [mode(access) for access in body.accesses])


def add_fragments(launch: Launch, warp_columns: int) -> None:
    """The constant of fragment.cuh."""
    launch.constants["EPILOGUE_WIDTH"] = math.gcd(warp_columns, 64)


def staging_bytes(warp_columns: int) -> int:
    """The shared memory that each warp's fragments need."""
    return 16 * math.gcd(warp_columns, 64) * 2


def instructions(problem: Contraction, run: int = 8) -> float:
    """About how many instructions the epilogue takes for one element. See `add_epilogue`."""
    program = problem.body.program
    ops = [step.op for step in program.instructions if step.op not in ("number", "scalar")]
    count = sum(1 + SLOW_OPS.get(op, 0) * (1 if program.rough else 2) for op in ops)
    for access in problem.body.accesses:
        if access.strides[-1] > 1 and any(access.strides[:-1]):
            count += TURNED if run % 8 == 0 and access.strides[-1] % 8 == 0 else SCATTERED
    return count


def piece_counts(problem: Contraction, tiles: int, slots: int) -> list[int]:
    """The ways worth cutting the depth: not at all, and into enough pieces to fill the GPU."""
    pieces = min(slots // tiles, problem.depth // SHORTEST_PIECE)
    return [1, pieces] if pieces > 1 else [1]


def partial_bytes(problem: Contraction, pieces: int) -> int:
    return 0 if pieces == 1 else pieces * math.prod(problem.shape) * problem.accumulator.size


def join_time(problem: Contraction, pieces: int, target: Target) -> float:
    if pieces == 1:
        return 0
    traffic = 1.8 * partial_bytes(problem, pieces)
    if problem.body.outputs[0].strides[-1] > 1:  # each element is stored on its own
        traffic += 64 * math.prod(problem.shape)
    return 0.9 * costs.LAUNCH + costs.memory_time(traffic, target)


def in_pieces(
    problem: Contraction, pieces: int, target: Target, workspace: int, step: Callable[[Body], Step]
) -> list[Step]:
    """The step for the problem's own body; or for partial sums, and one that joins them."""
    if pieces == 1:
        return [step(problem.body)]
    stages = split_contraction(problem, pieces, workspace)
    return [step(stages.first), reduction_step(stages.second, target)]
