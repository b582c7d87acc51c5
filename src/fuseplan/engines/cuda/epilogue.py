"""The end of every CUDA contraction: its epilogue's arguments, and the reduction after split-K."""

import math
from collections.abc import Callable, Sequence

from fuseplan.engines.cuda import costs
from fuseplan.engines.cuda.reduce import reduction_step
from fuseplan.engines.cuda.source import Launch, mode_of
from fuseplan.engines.implicit_gemm import epilogue_over_mn
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import POSITION, Access, Attention, Body, Contraction
from fuseplan.fusion.rewrite import split_contraction
from fuseplan.layout import common_power_of_two
from fuseplan.runtime.steps import Step, Target

TENSOR_CORE = frozenset({"tensor_core"})
SHORTEST_SPLIT = 256  # elements of K
# Tensor cores truncate as they add, so that so many positive terms lose about one float16 rounding.
LONGEST_SUM = 1 << 18

# Roughly, the instructions that an op costs an element beyond the first.
SLOW_OPS = {"gelu": 8, "elu": 7, "tanh": 7, "sigmoid": 7, "silu": 7, "exp": 3, "divide": 8}
SLOW_OPS |= {"gelu_backward": 19, "silu_backward": 13, "sigmoid_backward": 8, "tanh_backward": 8}
SLOW_OPS |= {"elu_backward": 5, "uniform": 30, "dropout_mask": 8, "gather": 4}
TRANSPOSED_COST, STRIDED_COST = 8, 60  # the same for an operand whose columns lie apart
UNALIGNED_COST = 5  # and for rows that are no whole vectors


def add_epilogue(
    launch: Launch,
    problem: Contraction | Attention,
    body: Body,
    m_order: Sequence[int],
    splits: int = 1,
    width: int = 8,
    run: int = 1,
) -> None:
    """With several splits, they are the body's first axis. Vectors are `width` columns wide.
    The kernel's tiles start afresh every `run` rows."""
    shape = problem.shape if splits == 1 else (splits, *problem.shape)
    m_axes, body = epilogue_over_mn(shape, body, m_order)
    launch.divisors(m_axes=m_axes)
    launch.numbers(n=problem.n)
    launch.covers(math.prod(m_axes))

    def mode(access: Access) -> Mode:
        across = mode_of(access, -1, width)
        if across is Mode.BROADCAST or (across is Mode.CONTIGUOUS and problem.n % width == 0):
            return across
        if access.run_alignment(-1):
            has_pairs = mode_of(access, -1, 2) is Mode.CONTIGUOUS and problem.n % 2 == 0
            return Mode.PAIRED if has_pairs else Mode.UNALIGNED
        is_transposed = access.dtype.is_half and mode_of(access, -2, 8) is Mode.CONTIGUOUS
        is_transposed = is_transposed and common_power_of_two(8, run, m_axes[-1]) == 8
        return Mode.TRANSPOSED if is_transposed else Mode.STRIDED

    modes = [mode(access) for access in body.accesses]
    if isinstance(problem, Contraction) and problem.has_amax:
        modes[-1] = Mode.LARGEST
    launch.body(body, (*m_axes, problem.n), modes)


def add_fragments(launch: Launch, problem: Contraction, warp_n: int, most: int = 64) -> None:
    """The constant of fragment.cuh. Statistics need fragments of one width."""
    width = math.gcd(warp_n, 64) if problem.statistics else min(most, widest_fragment(warp_n))
    launch.constants["EPILOGUE_WIDTH"] = width


def words_held(body: Body) -> int:
    """The 16-bit words that an epilogue holds for each element, besides one result."""
    by_column = [x for x in body.inputs if x.strides[-1]]
    large = [x for x in by_column if x.buffer != POSITION and any(x.strides[:-1])]
    gathers = "gather" in body.features and any(x.buffer == POSITION for x in by_column)
    results = sum(bool(x.strides[-1]) for x in body.outputs)
    return sum(max(1, x.dtype.size // 2) for x in large) + 2 * max(0, results - 1) + 4 * gathers


def widest_fragment(warp_n: int) -> int:
    return next(width for width in (64, 32, 16) if width <= warp_n)


def staging_bytes(warp_n: int) -> int:
    """The shared memory that each warp's fragments need."""
    return 16 * widest_fragment(warp_n) * 2


def instructions(problem: Contraction, run: int = 8) -> float:
    """About how many instructions the epilogue takes for one element. See `add_epilogue`."""
    program = problem.body.program
    ops = [step.op for step in program.instructions if step.op not in ("number", "scalar")]
    count = sum(1 + SLOW_OPS.get(op, 0) * (1 if program.approximate else 2) for op in ops)
    for access in problem.body.accesses:
        if access.strides[-1] > 1 and any(access.strides[:-1]):
            is_transposed = run % 8 == 0 and access.strides[-1] % 8 == 0
            count += TRANSPOSED_COST if is_transposed else STRIDED_COST
    return count + UNALIGNED_COST * (problem.n % 8 > 0)


def split_counts(problem: Contraction, tiles: int, slots: int, parts: int = 1) -> list[int]:
    """The split-K factors worth trying: 1, and enough to fill the GPU. K is in `parts` already."""
    splits = min(slots // tiles, problem.k // (SHORTEST_SPLIT * parts))
    splits = min(splits, most_splits(problem)) if splits > 1 else 1
    return [1, splits] if splits > 1 else [1]


def most_splits(problem: Contraction) -> int:
    """Their partial sums take no more memory than the problem's own tensors."""
    return max(1, 2 * problem.traffic() // partial_bytes(problem, 2))


def partial_bytes(problem: Contraction, splits: int) -> int:
    return 0 if splits == 1 else splits * math.prod(problem.shape) * problem.accumulator.size


def join_time(problem: Contraction, splits: int, target: Target) -> float:
    if splits == 1:
        return 0
    traffic = 1.8 * partial_bytes(problem, splits)
    if problem.body.outputs[0].strides[-1] > 1:  # each element is stored on its own
        traffic += 64 * math.prod(problem.shape)
    return 0.9 * costs.LAUNCH + costs.memory_time(traffic, target)


def split_k_steps(
    problem: Contraction, splits: int, target: Target, workspace: int, step: Callable[[Body], Step]
) -> list[Step]:
    """The step for the problem's own body; or for split-K's partials, and one that joins them."""
    if splits == 1:
        return [step(problem.body)]
    stages = split_contraction(problem, splits, workspace)
    return [step(stages.first), reduction_step(stages.second, target)]
