"""cuda.wgmma: Hopper matmul and convolution, persistent and warp-specialized."""

import functools
import math
from collections.abc import Mapping

from fuseplan.dtypes import FLOAT32
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper, summary
from fuseplan.engines.cuda.source import NOTES, Launch, cluster_dims
from fuseplan.engines.cuda.wgmma_forms import (
    Kind,
    WgmmaForm,
    form_of,
    loaded_bytes,
    tap_order,
    tensor_maps,
    tile_k,
)
from fuseplan.engines.cuda.wgmma_tiles import WgmmaTile, tiles_for
from fuseplan.fusion.problems import Body, Contraction, Problem
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Step, Target

SWIZZLE_GROUP = 8  # rows of tiles that are finished together


class Wgmma(Engine):
    name, device, notes = "cuda.wgmma", "cuda", NOTES | epilogue.TENSOR_CORE
    features, is_symbolic = summary.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        return self.configs_like(problem, target, {})

    def configs_like(
        self, problem: Problem, target: Target, knobs: Mapping[str, int]
    ) -> list[Config] | str:
        if reason := hopper.objection(problem, target):
            return reason
        assert isinstance(problem, Contraction)
        if not problem.a.dtype.is_half and problem.a.dtype is not FLOAT32:
            return f"it takes float16, bfloat16 and TF32, not {problem.a.dtype}"
        form = form_of(problem)
        if isinstance(form, str):
            return form
        if knobs:
            tiles = [x for x in [WgmmaTile.from_knobs(knobs)] if x.suits(problem, form, target)]
        else:
            tiles = tiles_for(problem, form, target)
        notes = frozenset({"tf32"} if problem.a.dtype is FLOAT32 else ())
        estimate = Estimate(problem, form, target)
        found = []
        for tile in tiles:
            for splits in estimate.split_counts(tile):
                if problem.k > splits * tile.cluster_k * epilogue.LONGEST_SUM:
                    continue
                seconds = estimate.seconds(tile, splits)
                size = epilogue.partial_bytes(problem, splits)
                config = Config(tile.knobs() | {SPLITS: splits}, seconds, notes, size, form.copies)
                if not problem.statistics:
                    found.append(config)
                elif splits == tile.cluster == tile.cluster_k == 1 and tile.n % 32 == 0:
                    found += _with_statistics(problem, form, tile, config, target)
        return found or f"it adds at most {epilogue.LONGEST_SUM:,} products in one accumulator"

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
    slots = target.cores * tile.blocks
    team = min(down, slots // across)
    slowdown = ceil_div(down, max(team, 1)) / ceil_div(down * across, slots)
    return summary.offered(problem, config, team, slowdown)


class Estimate:
    """In cycles, but for the last step."""

    def __init__(self, problem: Contraction, form: WgmmaForm, target: Target) -> None:
        self.problem, self.form, self.target = problem, form, target
        self.rates = rates = costs.RATES[Wgmma.name]
        self.batches = math.prod(problem.batch)
        self.floor = rates.memory * costs.memory_time(problem.traffic(), target)
        self.finishing = epilogue.instructions(problem)
        self.has_residual = any(any(x.strides[:-1]) for x in problem.body.inputs)
        self.m, self.k_tiles = float(form.m), float(form.k_tiles)

        # The TMA is slow to fill missing channels with zeros, and on rows that straddle lines.
        channels = problem.images if form.kind is Kind.FILTER_GRADIENT else problem.channels
        missing = 1 - channels / round_up(channels, tile_k(problem))
        a_run = channels if form.a_k_major or form.windows else form.m
        b_run = problem.channels if form.b_k_major else problem.n
        a_row = rates.pixel if form.windows else rates.row
        self.a_row = a_row * (1 + rates.missing * missing + rates.straddling * _straddles(a_run))
        self.b_row = rates.row * (
            1 + rates.missing * missing + rates.straddling * _straddles(b_run)
        )

    def tiles(self, tile: WgmmaTile) -> int:
        down, across = tile.counts(self.problem, self.form)
        return self.batches * down * across * tile.cluster * tile.cluster_k

    def split_counts(self, tile: WgmmaTile) -> set[int]:
        """Splits are equal. K tiles past the end read zeros, but not in an image."""
        slots = tile.cores(self.target)
        wanted = epilogue.split_counts(self.problem, self.tiles(tile), slots, tile.cluster_k)[-1]
        if wanted == 1:
            return {1}
        k_tiles = ceil_div(self.form.k_tiles, tile.cluster_k)
        if self.form.kind is Kind.IMAGE:
            return {1, max(splits for splits in range(1, wanted + 1) if k_tiles % splits == 0)}
        return {1, ceil_div(k_tiles, ceil_div(k_tiles, wanted))}

    def seconds(self, tile: WgmmaTile, splits: int) -> float:
        rates, count = self.rates, float(self.tiles(tile) * splits)
        cores = tile.cores(self.target)
        turns = math.ceil(count / cores)
        main, ending = self._main(tile, splits, min(1, count / cores)), self._ending(tile, splits)
        if tile.ping_pong or tile.blocks > 1:
            hidden = (main + ending) * (rates.pair if tile.blocks < 3 else rates.trio)
            cycles = main + (turns - 1) * costs.smooth_max(main, hidden, 6) + ending
        else:
            cycles = turns * (main + ending)
        cycles += rates.start * (tile.blocks == 1) + rates.start_small * (tile.blocks > 1)
        cycles += rates.start_cluster * (tile.cluster > 1)
        if tile.cluster_k > 1:
            exchanged = min(tile.m, self.m) * tile.n
            cycles += rates.start_cluster_k + rates.rank * tile.cluster_k
            cycles += rates.exchange * exchanged
        is_roomy = tile.accumulators <= 64 or not self.has_residual
        floor = self.floor * (1 if is_roomy else 1.1) * (1 + rates.idle * max(0, 1 - count / cores))
        joining = rates.join * epilogue.join_time(self.problem, splits, self.target)
        return float(rates.launch * 1e-6 + costs.smooth_max(cycles / costs.CLOCK, floor) + joining)

    def _main(self, tile: WgmmaTile, splits: int, busy: float) -> float:
        """Of a tile's main loop, when this share of the multiprocessors is loading."""
        rates, stage = self.rates, tile.stage_bytes(self.form) / hopper.ROW_BYTES
        multiplying = tile.m / 16 * (rates.column * tile.n + rates.wgmma)
        a_rows = min(tile.m, self.m) if self.form.a_k_major else tile.m
        b_rows = (stage - tile.m) * (rates.multicast if tile.cluster > 1 else 1)
        loading = (a_rows * self.a_row + b_rows * self.b_row) * (1 + rates.contention * busy)
        waiting = rates.latency / tile.stages(self.form, self.target)
        each = (multiplying**4 + (loading + rates.step) ** 4 + waiting**4) ** 0.25
        return float(math.ceil(self.k_tiles / splits / tile.cluster_k) * each)

    def _ending(self, tile: WgmmaTile, splits: int) -> float:
        rates = self.rates
        work = rates.store + rates.instruction * self.finishing if splits == 1 else rates.partial
        warps = 1 if tile.ping_pong else tile.consumers  # on each scheduler
        elements = tile.m * tile.n / tile.cluster_k / 128
        # With most registers taken by accumulators, it has few left to overlap its work.
        crowding = 1 + rates.crowding * (tile.accumulators > 128)
        return float(elements * work * crowding * (1 + rates.stall / warps) + rates.tile)


def _straddles(run: int) -> float:
    """Whether rows of this many 16-bit elements start off a line, and off a sector too."""
    length = float(run)
    return (length > 64 and length % 64 > 0) * (1 if length % 16 else 0.5)


def _batch_axes(problem: Contraction, form: WgmmaForm) -> tuple[int, list[int], list[int]]:
    """The size of the inner batch axis, and whether `a` and `b` move along it and the outer one.
    A filter's taps take the inner one's place."""
    has_taps = form.kind is Kind.IMAGE and problem.taps > 1
    sizes = (*problem.batch, 1) if has_taps or not problem.batch else problem.batch
    a, b = (x.strides[: len(problem.batch)] + (0,) * has_taps for x in (problem.a, problem.b))
    a_moves, b_moves = ([int(step != 0) for step in (*reversed(x), 0, 0)[:2]] for x in (a, b))
    return sizes[-1], a_moves, b_moves


def _step(problem: Contraction, config: Config, target: Target, workspace: int, body: Body) -> Step:
    knobs = config.knobs
    tile, splits = WgmmaTile.from_knobs(knobs), knobs[SPLITS]
    form = form_of(problem)
    assert isinstance(form, WgmmaForm) and not form.copies
    stages, threads = tile.stages(form, target), hopper.threads(tile.consumers)
    group = 1 if problem.statistics else SWIZZLE_GROUP
    launch = Launch(
        KIND=form.kind.value,
        SPATIAL=len(form.windows),
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile_k(problem),
        PING_PONG=tile.ping_pong,
        CONSUMERS=tile.consumers,
        THREADS=threads,
        BLOCKS_PER_SM=tile.blocks,
        CLUSTER=tile.cluster,
        CLUSTER_K=tile.cluster_k,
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
    inner_batch, a_moves, b_moves = _batch_axes(problem, form)
    launch.covers(math.prod(problem.batch) * form.group_step)
    launch.numbers(
        tiles=tiles,
        m_tiles=down,
        m=problem.m,
        last_m=max(0, problem.m - tile.m) if form.a_k_major else padded_m,
        tap_order=tap_order(problem),
        slabs=ceil_div(form.m, 64),
        channels=channels,
        k_tiles=ceil_div(form.k_tiles, splits * tile.cluster_k),
        stage_bytes=a_bytes + b_bytes * tile.cluster,
        a_batched=a_moves,
        b_batched=b_moves,
        group_step=form.group_step,
        stride=[window.stride for window in form.windows],
        dilation=[window.dilation for window in form.windows],
        before=[window.before for window in form.windows],
    )
    launch.divisors(
        matrix_tiles=down * across,
        group_tiles=group * across,
        batches=math.prod(problem.batch),
        inner_batch=inner_batch,
        channel_blocks=ceil_div(channels, tile_k(problem)),
        positions=[window.count for window in form.windows],
        taps=[window.taps for window in form.windows],
    )
    spatial = range(1, len(problem.windows) + 1)
    order = (*spatial, 0) if is_gradient else (0, *spatial)
    epilogue.add_epilogue(
        launch, problem, body, order, splits, run=channels if is_gradient else problem.m
    )
    epilogue.add_fragments(launch, problem, tile.n // tile.cluster_k)
    summarizing = summary.add_summary(launch, problem, workspace)
    cluster = tile.cluster * tile.cluster_k
    parts = (
        cluster_dims(cluster),
        "cluster.cuh",
        "hopper.cuh",
        hopper.wgmma(problem.a.dtype, tile.n, form.a_k_major, form.b_k_major),
        "Params",
        evaluate.epilogue(body.program),
        "fragment.cuh",
        *summarizing,
        "scheduler.cuh",
        "wgmma.cuh",
    )
    slots = tiles if tile.cluster_k > 1 else target.cores * tile.blocks // cluster
    blocks = min(tiles, slots) * cluster
    blocks -= blocks % across if problem.statistics else 0
    shared = tile.fixed_bytes + stages * tile.stage_bytes(form)
    return launch.step(Wgmma.name, parts, blocks, threads, shared)
