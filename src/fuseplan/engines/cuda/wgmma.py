"""cuda.wgmma: Hopper matmul and convolution, persistent and warp-specialized."""

import functools
import math
from collections.abc import Mapping

from fuseplan.dtypes import FLOAT32, FLOAT64
from fuseplan.engines import programs
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cuda import epilogue, evaluate, fp8, hopper, summary
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.source import NOTES, Launch, cluster_dims
from fuseplan.engines.cuda.wgmma_costs import Estimate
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
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import Body, Contraction, Problem
from fuseplan.layout import ceil_div
from fuseplan.runtime.steps import Step, Target

SWIZZLE_GROUP = 8  # rows of tiles that are finished together
EXPERTS = 4  # times as many for groups, each of which would else read its weights again
ENDS = {"m": 1, "k": 2}
PREFETCHED_ROWS = 256  # of the operands; any more would hold up the first loads


class Wgmma(Engine):
    name, device, notes = "cuda.wgmma", "cuda", NOTES | epilogue.TENSOR_CORE
    features = summary.FEATURES | {"accumulators", "amax", "ends", "fp8", "picks"}
    is_symbolic = True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        return self.configs_like(problem, target, {})

    def configs_like(
        self, problem: Problem, target: Target, knobs: Mapping[str, int]
    ) -> list[Config] | str:
        if reason := hopper.objection(problem, target):
            return reason
        assert isinstance(problem, Contraction)
        dtype = problem.a.dtype
        if not dtype.is_float or dtype is FLOAT64:
            return f"it takes FP8, float16, bfloat16 and TF32, not {dtype}"
        form = fp8.objection(problem) or form_of(problem)
        if isinstance(form, str):
            return form
        if knobs:
            tiles = [x for x in [WgmmaTile.from_knobs(knobs)] if x.suits(problem, form, target)]
        else:
            tiles = tiles_for(problem, form, target)
        estimate = Estimate(problem, form, target)
        found = []
        for tile in tiles:
            notes = _notes(problem, tile)
            for splits in estimate.split_counts(tile):
                if problem.k > splits * epilogue.LONGEST_SUM:
                    continue
                seconds = estimate.seconds(tile, splits)
                size = epilogue.partial_bytes(problem, splits)
                config = Config(tile.knobs() | {SPLITS: splits}, seconds, notes, size, form.copies)
                if not problem.statistics:
                    found.append(config)
                elif splits == tile.cluster_size == 1 and tile.n % 32 == 0:
                    found += _with_statistics(problem, form, tile, config, target)
        return found or f"it adds at most {epilogue.LONGEST_SUM:,} products in one accumulator"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        step = functools.partial(_step, problem, config, target, workspace)
        steps = epilogue.split_k_steps(problem, config.knobs[SPLITS], target, workspace, step)
        team = steps[0].blocks // ceil_div(problem.n, config.knobs["columns"])
        return steps + summary.joins(problem, team, workspace)


def _notes(problem: Contraction, tile: WgmmaTile) -> frozenset[str]:
    if problem.a.dtype.is_fp8 and not tile.promoted:
        return frozenset({"reduced_precision_reduction"})
    return frozenset({"tf32"} if problem.a.dtype is FLOAT32 else ())


def _with_statistics(
    problem: Contraction, form: WgmmaForm, tile: WgmmaTile, config: Config, target: Target
) -> list[Config]:
    """Each block then keeps to one column of tiles, which may leave multiprocessors idle."""
    down, across = tile.counts(problem, form)
    slots = target.cores * tile.blocks
    team = min(down, slots // across)
    slowdown = ceil_div(down, max(team, 1)) / ceil_div(down * across, slots)
    return summary.offered(problem, config, team, slowdown)


def _batch_axes(problem: Contraction, form: WgmmaForm) -> tuple[int, list[int], list[int]]:
    """The size of the inner batch axis, and whether `a` and `b` move along it and the outer one.
    A filter's taps take the inner one's place."""
    has_taps = form.kind is Kind.IMAGE and problem.taps > 1
    sizes = (*problem.batch, 1) if has_taps or not problem.batch else problem.batch
    a, b = (x.strides[: len(problem.batch)] + (0,) * has_taps for x in (problem.a, problem.b))
    a_moves, b_moves = ([int(step != 0) for step in (*reversed(x), 0, 0)[:2]] for x in (a, b))
    return sizes[-1], a_moves, b_moves


def _add_ends(launch: Launch, problem: Contraction, across: int) -> None:
    """What scheduler.cuh needs for groups."""
    launch.constants["ENDS"] = ENDS[problem.ends.axis] if problem.ends else 0
    if problem.ends:
        launch.operand("ends", problem.ends.access, problem.batch)
        limit = problem.m if problem.ends.axis == "m" else problem.k
        launch.numbers(ends_limit=limit, n_tiles=across)


def _add_picks(launch: Launch, problem: Contraction) -> list[str]:
    """Returns the parts of the source that load picked rows."""
    launch.constants["PICKS"] = problem.picks is not None
    if problem.picks is None:
        return ["picked_rows.cuh"]
    offsets, stored = problem.picks.offsets, STORED_TYPES[problem.a.dtype]
    launch.field(f"const {stored}*", "table", programs.address_of(problem.a))
    launch.operands(offsets, (problem.m,), [Mode.STRIDED] * len(offsets.inputs), "picks_")
    launch.covers(problem.picks.reach)
    return [evaluate.formulas(offsets.program, ("row",), "picks_"), "picked_rows.cuh"]


def _step(problem: Contraction, config: Config, target: Target, workspace: int, body: Body) -> Step:
    knobs = config.knobs
    tile, splits = WgmmaTile.from_knobs(knobs), knobs[SPLITS]
    form = form_of(problem)
    assert isinstance(form, WgmmaForm) and not form.copies
    stages, threads = tile.stages(form, target), hopper.threads(tile.consumers)
    products, words = len(problem.pairs), epilogue.words_held(body)
    keeps_b = splits == 1 and tile.keeps_b(problem, form, target)
    keeps_column = keeps_b or problem.statistics is not None
    group = 1 if keeps_column else SWIZZLE_GROUP * (EXPERTS if problem.ends else 1)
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
        CLUSTER_M=tile.cluster,
        CLUSTER_N=tile.cluster_n,
        CLUSTER_K=tile.cluster_k,
        STAGES=stages,
        A_K_MAJOR=form.a_k_major,
        B_K_MAJOR=form.b_k_major,
        PRODUCTS=products,
        ACCUMULATORS_APART=tile.n // products // 2,
        PROMOTED=tile.promoted,
        HAS_ROOM=tile.has_room(words),
    )
    a_share, b_share = tile.m // tile.cluster_n, tile.n // products // tile.cluster
    maps = [tensor_maps(problem._replace(b=b), form, a_share, b_share) for _, b in problem.pairs]
    a, b = maps[0]
    launch.field("TensorMap", "a", a)
    launch.array("TensorMap", "b", [each for _, each in maps])

    is_gradient = form.kind is Kind.FILTER_GRADIENT
    channels = problem.images if is_gradient else problem.channels
    down, across = tile.counts(problem, form)
    tiles = math.prod(problem.batch) * down * across * splits
    if problem.ends and problem.ends.axis == "m":  # at most
        tiles = (down + problem.batch[0]) * across
    padded_m = down * tile.cluster * tile.m
    k_tiles = ceil_div(form.k_tiles, splits * tile.cluster_k)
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
        swizzle_group=group,
        k_tiles=k_tiles,
        prefetched=min(k_tiles, PREFETCHED_ROWS // (a_share + products * b_share)),
        keeps_b=int(keeps_b),
        stages=stages - stages % k_tiles if keeps_b else stages,
        a_bytes=0 if problem.picks else loaded_bytes(a, a_share, form.a_k_major) * tile.cluster_n,
        b_bytes=loaded_bytes(b, b_share, form.b_k_major) * tile.cluster * products,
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
    _add_ends(launch, problem, across)
    fp8.add_scales(launch, problem)
    if problem.ends and problem.ends.axis == "m":  # the groups share one matrix of results
        shared_body = body.remap(lambda access: access.moved(access.strides[1:]))
        epilogue.add_epilogue(launch, problem._replace(batch=()), shared_body, order)
    else:
        run = channels if is_gradient else problem.m
        epilogue.add_epilogue(launch, problem, body, order, splits, run=run)
    widest = tile.fragment_width(words)
    epilogue.add_fragments(launch, problem, tile.n // products // tile.cluster_k, widest)
    summarizing = summary.add_summary(launch, problem, workspace)
    parts = (
        cluster_dims(tile.cluster_size),
        "cluster.cuh",
        "hopper.cuh",
        hopper.wgmma(
            problem.a.dtype,
            tile.promoted or tile.n,
            form.a_k_major,
            form.b_k_major,
            problem.b.dtype,
        ),
        "Params",
        evaluate.epilogue(body.program),
        "fragment.cuh",
        *summarizing,
        "scheduler.cuh",
        "block_scales.cuh",
        *_add_picks(launch, problem),
        "wgmma.cuh",
    )
    clusters = tiles if tile.cluster_k > 1 else min(tiles, tile.slots(target))
    blocks = (clusters - clusters % across if keeps_column else clusters) * tile.cluster_size
    shared = tile.fixed_bytes + stages * tile.stage_bytes(form)
    return launch.step(Wgmma.name, parts, blocks, threads, shared)
