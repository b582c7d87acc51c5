"""The scales of FP8 operands in cuda.wgmma: the host's side of block_scales.cuh."""

from fuseplan.engines.cuda.source import Launch
from fuseplan.fusion.problems import Contraction, Scale
from fuseplan.layout import ceil_div

TILE_K, FEWEST_COLUMNS = 128, 64  # the latter of a wgmma whose sums are promoted
UNSCALED, BY_K_TILE, AT_END = range(3)


def scales_by_k_tile(problem: Contraction) -> bool:
    return any(scale.access.strides[-1] for scale in problem.scales)


def has_column_scales(problem: Contraction) -> bool:
    """Whether those of `b` may change within a wgmma's columns."""
    if not problem.scales or not problem.scales[1].access.strides[-2]:
        return False
    return not scales_by_k_tile(problem) or problem.scales[1].rows % FEWEST_COLUMNS > 0


def objection(problem: Contraction) -> str | None:
    if problem.scales and len(problem.batch) > 1:
        return "it takes scales with one batch axis at most"
    if any(scale.access.strides[-1] and scale.depth % TILE_K for scale in problem.scales):
        return f"it takes scales for blocks of a multiple of {TILE_K} along K"
    return None


def add_scales(launch: Launch, problem: Contraction) -> None:
    scaling = BY_K_TILE if scales_by_k_tile(problem) else AT_END if problem.scales else UNSCALED
    launch.constants |= {"SCALING": scaling, "COLUMN_SCALES": has_column_scales(problem)}
    if not problem.scales:
        return
    a, *bs = problem.scales
    _add(launch, problem, "a", [a], problem.m)
    _add(launch, problem, "b", bs, problem.n)
    launch.numbers(last_k_tile=(problem.k - 1) // TILE_K)


def _add(launch: Launch, problem: Contraction, name: str, scales: list[Scale], size: int) -> None:
    _, rows, depth = scales[0]
    space = (*(problem.batch or (1,)), ceil_div(size, rows), ceil_div(problem.k, depth))
    accesses = [scale.access.moved((0, *scale.access.strides)[-3:]) for scale in scales]
    launch.alike(f"{name}_scales", accesses, space)
    launch.divisors(**{f"{name}_block": (rows, ceil_div(depth, TILE_K))})
