"""cuda.wgmma: Hopper matmul and convolution, persistent and warp-specialized."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from fuseplan.dtypes import FLOAT32
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper, summary
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.engines.cuda.wgmma_forms import (
    Kind,
    WgmmaForm,
    form_of,
    loaded_bytes,
    tap_order,
    tensor_maps,
    tile_k,
)
from fuseplan.fusion.problems import Body, Contraction, Problem
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Step, Target

SWIZZLE_GROUP = 8  # rows of tiles that are finished together
MOST_STAGES = 8
# Tensor cores truncate as they add, so that so many positive terms lose about one float16 rounding.
LONGEST_SUM = 1 << 18
ROW_CYCLES, PIXEL_CYCLES = 1.4, 3.0  # to load one row of a matrix, or of an image


class WgmmaTile(NamedTuple):
    m: int
    n: int
    ping_pong: bool
    cluster: int = 1

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, int]) -> Self:
        return cls(knobs["rows"], knobs["columns"], bool(knobs["ping_pong"]), knobs["cluster"])

    def knobs(self) -> dict[str, int]:
        schedule = {"ping_pong": int(self.ping_pong), "cluster": self.cluster}
        return {"rows": self.m, "columns": self.n, **schedule}

    def counts(self, problem: Contraction, form: WgmmaForm) -> tuple[int, int]:
        """Of a cluster's tiles, down and across one matrix."""
        down = ceil_div(form.m, self.m * self.cluster)
        return down, ceil_div(problem.n, self.n)

    def suits(self, problem: Contraction, form: WgmmaForm) -> bool:
        """It can be loaded, and is not mostly empty."""
        is_full = self.n < 2 * max(problem.n, 32 if form.b_k_major else 64)
        is_full &= self.m * self.cluster < 2 * max(form.m, 64)
        return is_full and (form.b_k_major or self.n // self.cluster % 64 == 0)

    @property
    def accumulators(self) -> int:
        """That each consumer holds."""
        return self.m * self.n // (1 if self.ping_pong else 2)


TILES = (
    WgmmaTile(m=128, n=256, ping_pong=False),
    WgmmaTile(m=128, n=256, ping_pong=False, cluster=2),
    WgmmaTile(m=256, n=128, ping_pong=False),
    WgmmaTile(m=128, n=192, ping_pong=False),
    WgmmaTile(m=128, n=96, ping_pong=False),
    WgmmaTile(m=192, n=128, ping_pong=True),
    WgmmaTile(m=128, n=128, ping_pong=True),
    WgmmaTile(m=64, n=256, ping_pong=True),
    WgmmaTile(m=256, n=64, ping_pong=True),
    WgmmaTile(m=64, n=128, ping_pong=True),
    WgmmaTile(m=128, n=64, ping_pong=True),
    WgmmaTile(m=64, n=64, ping_pong=True),
    WgmmaTile(m=256, n=32, ping_pong=True),
    WgmmaTile(m=64, n=32, ping_pong=True),
)


class Wgmma(Engine):
    name, device, notes = "cuda.wgmma", "cuda", NOTES | epilogue.TENSOR_CORE
    features, is_symbolic = summary.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if reason := hopper.objection(problem, target):
            return reason
        assert isinstance(problem, Contraction)
        if not problem.a.dtype.is_half and problem.a.dtype is not FLOAT32:
            return f"it takes float16, bfloat16 and TF32, not {problem.a.dtype}"
        form = form_of(problem)
        if isinstance(form, str):
            return form
        notes = frozenset({"tf32"} if problem.a.dtype is FLOAT32 else ())
        estimate = Estimate(problem, form, target)
        found = []
        for tile in (tile for tile in TILES if tile.suits(problem, form)):
            for splits in estimate.split_counts(tile):
                if problem.k > splits * LONGEST_SUM:
                    continue
                knobs = {**tile.knobs(), SPLITS: splits}
                seconds = estimate.seconds(tile, splits)
                size = epilogue.partial_bytes(problem, splits)
                config = Config(knobs, seconds, notes, size, form.copies)
                if not problem.statistics:
                    found.append(config)
                elif splits == tile.cluster == 1:
                    found += _with_statistics(problem, form, tile, config, target)
        return found or f"it adds at most {LONGEST_SUM:,} products in one accumulator"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        step = functools.partial(_step, problem, config, target, workspace)
        steps = epilogue.split_k_steps(problem, config.knobs[SPLITS], target, workspace, step)
        team = steps[0].blocks // ceil_div(problem.n, config.knobs["columns"])
        return steps + summary.joins(problem, team, workspace)


def _with_statistics(
    problem: Contraction, form: WgmmaForm, tile: WgmmaTile, config: Config, target: Target
) -> list[Config]:
    """Each block then keeps to one column of tiles, which may leave multiprocessors idle."""
    down, across = tile.counts(problem, form)
    team = min(down, target.cores // across)
    slowdown = ceil_div(down, max(team, 1)) / ceil_div(down * across, target.cores)
    return summary.offered(problem, config, team, slowdown)


class Estimate:
    """The constants are fitted to 600 timings of the benchmark's cases on an H100."""

    def __init__(self, problem: Contraction, form: WgmmaForm, target: Target) -> None:
        self.problem, self.form, self.target = problem, form, target
        self.floor = 1.08 * costs.memory_time(problem.traffic(), target)
        self.finishing = epilogue.instructions(problem)
        self.has_residual = any(any(x.strides[:-1]) for x in problem.body.inputs)
        # The TMA is slow to fill a step's missing channels with zeros.
        used = min(1, problem.channels / round_up(problem.channels, tile_k(problem)))
        self.slowdown = 1 if form.kind is Kind.FILTER_GRADIENT else max(3 - 2 * used, 0.5 / used)

    def tiles(self, tile: WgmmaTile) -> int:
        return math.prod(self.problem.batch + tile.counts(self.problem, self.form)) * tile.cluster

    def split_counts(self, tile: WgmmaTile) -> set[int]:
        """Splits are equal. K tiles past the end read zeros, but not in an image."""
        k_tiles = self.form.k_tiles
        wanted = epilogue.split_counts(self.problem, self.tiles(tile), self.target.cores)[-1]
        if self.form.kind is Kind.IMAGE:
            return {1, max(splits for splits in range(1, wanted + 1) if k_tiles % splits == 0)}
        return {1, ceil_div(k_tiles, ceil_div(k_tiles, wanted))}

    def seconds(self, tile: WgmmaTile, splits: int) -> float:
        multiplying = tile.m / 16 * hopper.wgmma_cycles(tile.n)
        loading = tile.m * (PIXEL_CYCLES if self.form.windows else ROW_CYCLES)
        loading = (loading + tile.n * ROW_CYCLES) * self.slowdown + 40
        main = ceil_div(self.form.k_tiles, splits) * costs.smooth_max(multiplying, loading, 2)
        # With most registers taken by accumulators, the epilogue has few left to overlap its work.
        crowding = 4 if tile.accumulators > 128 * 128 else 1
        ending = tile.m * tile.n * (crowding * self.finishing * (splits == 1) + 4.4) / 128
        turns = ceil_div(self.tiles(tile) * splits, self.target.cores)
        if tile.ping_pong:
            cycles = main + (turns - 1) * max(main, (main + ending) / 2) + ending
        else:
            cycles = turns * (main + ending)
        if tile.cluster > 1:  # sharing loads saves power, which shows in long runs only
            cycles = 0.98 * cycles + 3000
        floor = self.floor * (1.1 if self.has_residual and tile.accumulators > 64 * 128 else 1)
        joining = epilogue.join_time(self.problem, splits, self.target)
        return costs.LAUNCH + costs.smooth_max(cycles / 1.05 / costs.CLOCK, floor) + joining


def _batched(problem: Contraction, name: str) -> list[int]:
    """Whether an operand moves along the inner and the outer batch axis."""
    steps = problem.operand(name)[0].strides[: len(problem.batch)]
    return [int(step != 0) for step in (*reversed(steps), 0, 0)[:2]]


def _step(problem: Contraction, config: Config, target: Target, workspace: int, body: Body) -> Step:
    knobs = config.knobs
    tile, splits = WgmmaTile.from_knobs(knobs), knobs[SPLITS]
    form = form_of(problem)
    assert isinstance(form, WgmmaForm) and not form.copies
    fixed = hopper.OVERHEAD + 8 * epilogue.staging_bytes(tile.n)
    stage = (tile.m + tile.n) * hopper.ROW_BYTES
    stages = min(MOST_STAGES, (target.shared_memory - fixed) // stage)
    group = 1 if problem.statistics else SWIZZLE_GROUP
    launch = Launch(
        KIND=form.kind.value,
        SPATIAL=len(form.windows),
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile_k(problem),
        PING_PONG=tile.ping_pong,
        CLUSTER=tile.cluster,
        SWIZZLE_GROUP=group,
        STAGES=stages,
        A_K_MAJOR=form.a_k_major,
        B_K_MAJOR=form.b_k_major,
    )
    share = tile.n // tile.cluster
    a, b = tensor_maps(problem, form, tile.m, share)
    launch.field("TensorMap", "a", a)
    launch.field("TensorMap", "b", b)

    is_gradient = form.kind is Kind.FILTER_GRADIENT
    channels = problem.images if is_gradient else problem.channels
    down, across = tile.counts(problem, form)
    tiles = math.prod(problem.batch) * down * across * splits
    padded_m = down * tile.cluster * tile.m
    a_bytes = loaded_bytes(a, tile.m, form.a_k_major)
    b_bytes = loaded_bytes(b, share, form.b_k_major)
    launch.numbers(
        tiles=tiles,
        m_tiles=down,
        m=problem.m,
        last_m=max(0, problem.m - tile.m) if form.a_k_major else padded_m,
        tap_order=tap_order(problem),
        slabs=ceil_div(form.m, 64),
        channels=channels,
        k_tiles=ceil_div(form.k_tiles, splits),
        stage_bytes=a_bytes + b_bytes * tile.cluster,
        a_batched=_batched(problem, "a"),
        b_batched=_batched(problem, "b"),
        stride=[window.stride for window in form.windows],
        dilation=[window.dilation for window in form.windows],
        before=[window.before for window in form.windows],
    )
    launch.divisors(
        matrix_tiles=down * across,
        group_tiles=group * across,
        batches=math.prod(problem.batch),
        inner_batch=problem.batch[-1] if problem.batch else 1,
        channel_blocks=ceil_div(channels, tile_k(problem)),
        positions=[window.count for window in form.windows],
        taps=[window.taps for window in form.windows],
    )
    spatial = range(1, len(form.windows) + 1)
    order = (*spatial, 0) if is_gradient else (0, *spatial)
    epilogue.add_epilogue(
        launch, problem, body, order, splits, run=channels if is_gradient else problem.m
    )
    epilogue.add_fragments(launch, tile.n)
    summarizing = summary.add_summary(launch, problem, workspace)
    parts = (
        f"#define CLUSTER_DIMS {'__cluster_dims__(CLUSTER)' if tile.cluster > 1 else ''}\n",
        "hopper.cuh",
        hopper.wgmma(problem.a.dtype, tile.n, form.a_k_major, form.b_k_major),
        "Params",
        evaluate.epilogue(body.program),
        "fragment.cuh",
        *summarizing,
        "scheduler.cuh",
        "wgmma.cuh",
    )
    blocks = min(tiles, target.cores // tile.cluster) * tile.cluster
    blocks -= blocks % across if problem.statistics else 0
    return launch.step(Wgmma.name, parts, blocks, hopper.THREADS, fixed + stages * stage)
