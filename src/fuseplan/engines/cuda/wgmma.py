"""cuda.wgmma: Hopper matmul and convolution, persistent and warp-specialized."""

import functools
import math
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper, summary
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.engines.cuda.wgmma_forms import (
    Form,
    Kind,
    form_of,
    loaded_bytes,
    step_depth,
    tap_order,
    tensor_maps,
)
from fuseplan.fusion.problems import Body, Contraction, Problem
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Step, Target

BAND = 8  # rows of tiles that are finished together
MOST_STAGES = 8
# Tensor cores truncate as they add, so that so many positive terms lose about one float16 rounding.
LONGEST_SUM = 1 << 18
LINE_CYCLES, PIXEL_CYCLES = 1.4, 3.0  # to load one row of a matrix, or of an image


class Tile(NamedTuple):
    rows: int
    columns: int
    ping_pong: int
    cluster: int = 1

    def counts(self, problem: Contraction, form: Form) -> tuple[int, int]:
        """Of a cluster's tiles, down and across one matrix."""
        down = ceil_div(form.rows, self.rows * self.cluster)
        return down, ceil_div(problem.columns, self.columns)

    def suits(self, problem: Contraction, form: Form) -> bool:
        """It can be loaded, and is not mostly empty."""
        is_full = self.columns < 2 * max(problem.columns, 32 if form.b_by_line else 64)
        is_full &= self.rows * self.cluster < 2 * max(form.rows, 64)
        return is_full and (form.b_by_line or self.columns // self.cluster % 64 == 0)

    @property
    def sums(self) -> int:
        """That each consumer holds."""
        return self.rows * self.columns // (1 if self.ping_pong else 2)


TILES = (
    Tile(128, 256, 0),
    Tile(128, 256, 0, 2),
    Tile(256, 128, 0),
    Tile(128, 192, 0),
    Tile(128, 96, 0),
    Tile(192, 128, 1),
    Tile(128, 128, 1),
    Tile(64, 256, 1),
    Tile(256, 64, 1),
    Tile(64, 128, 1),
    Tile(128, 64, 1),
    Tile(64, 64, 1),
    Tile(256, 32, 1),
    Tile(64, 32, 1),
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
            for pieces in estimate.piece_counts(tile):
                if problem.depth > pieces * LONGEST_SUM:
                    continue
                knobs = {**tile._asdict(), "pieces": pieces}
                seconds = estimate.seconds(tile, pieces)
                size = epilogue.partial_bytes(problem, pieces)
                config = Config(knobs, seconds, notes, size, form.copies)
                if not problem.statistics:
                    found.append(config)
                elif pieces == tile.cluster == 1:
                    found += _with_statistics(problem, form, tile, config, target)
        return found or f"it adds at most {LONGEST_SUM:,} products in one accumulator"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        step = functools.partial(_step, problem, config, target, workspace)
        steps = epilogue.in_pieces(problem, config.knobs["pieces"], target, workspace, step)
        team = steps[0].blocks // ceil_div(problem.columns, config.knobs["columns"])
        return steps + summary.joins(problem, team, workspace)


def _with_statistics(
    problem: Contraction, form: Form, tile: Tile, config: Config, target: Target
) -> list[Config]:
    """Each block then keeps to one column of tiles, which may leave multiprocessors idle."""
    down, across = tile.counts(problem, form)
    team = min(down, target.cores // across)
    slowdown = ceil_div(down, max(team, 1)) / ceil_div(down * across, target.cores)
    return summary.offered(problem, config, team, slowdown)


class Estimate:
    """The constants are fitted to 600 timings of the benchmark's cases on an H100."""

    def __init__(self, problem: Contraction, form: Form, target: Target) -> None:
        self.problem, self.form, self.target = problem, form, target
        self.floor = 1.08 * costs.memory_time(problem.traffic(), target)
        self.finishing = epilogue.instructions(problem)
        self.has_residual = any(any(x.strides[:-1]) for x in problem.body.inputs)
        # The TMA is slow to fill a step's missing channels with zeros.
        used = min(1, problem.channels / round_up(problem.channels, step_depth(problem)))
        self.slowdown = 1 if form.kind is Kind.FILTER_GRADIENT else max(3 - 2 * used, 0.5 / used)

    def tiles(self, tile: Tile) -> int:
        return math.prod(self.problem.batch + tile.counts(self.problem, self.form)) * tile.cluster

    def piece_counts(self, tile: Tile) -> set[int]:
        """Pieces are equal. Steps past the end read zeros, but not in an image."""
        steps = self.form.steps
        wanted = epilogue.piece_counts(self.problem, self.tiles(tile), self.target.cores)[-1]
        if self.form.kind is Kind.IMAGE:
            return {1, max(pieces for pieces in range(1, wanted + 1) if steps % pieces == 0)}
        return {1, ceil_div(steps, ceil_div(steps, wanted))}

    def seconds(self, tile: Tile, pieces: int) -> float:
        multiplying = tile.rows / 16 * hopper.multiply_cycles(tile.columns)
        loading = tile.rows * (PIXEL_CYCLES if self.form.windows else LINE_CYCLES)
        loading = (loading + tile.columns * LINE_CYCLES) * self.slowdown + 40
        main = ceil_div(self.form.steps, pieces) * costs.smooth_max(multiplying, loading, 2)
        # With most registers taken by sums, the epilogue has few left to overlap its work.
        crowding = 4 if tile.sums > 128 * 128 else 1
        ending = tile.rows * tile.columns * (crowding * self.finishing * (pieces == 1) + 4.4) / 128
        turns = ceil_div(self.tiles(tile) * pieces, self.target.cores)
        if tile.ping_pong:
            cycles = main + (turns - 1) * max(main, (main + ending) / 2) + ending
        else:
            cycles = turns * (main + ending)
        if tile.cluster > 1:  # sharing loads saves power, which shows in long runs only
            cycles = 0.98 * cycles + 3000
        floor = self.floor * (1.1 if self.has_residual and tile.sums > 64 * 128 else 1)
        joining = epilogue.join_time(self.problem, pieces, self.target)
        return costs.LAUNCH + costs.smooth_max(cycles / 1.05 / costs.CLOCK, floor) + joining


def _batched(problem: Contraction, name: str) -> list[int]:
    """Whether an operand moves along the inner and the outer batch axis."""
    steps = problem.operand(name)[0].strides[: len(problem.batch)]
    return [int(step != 0) for step in (*reversed(steps), 0, 0)[:2]]


def _step(problem: Contraction, config: Config, target: Target, workspace: int, body: Body) -> Step:
    knobs = config.knobs
    tile, pieces = Tile(*(knobs[name] for name in Tile._fields)), knobs["pieces"]
    form = form_of(problem)
    assert isinstance(form, Form) and not form.copies
    fixed = hopper.OVERHEAD + 8 * epilogue.staging_bytes(tile.columns)
    stage = (tile.rows + tile.columns) * hopper.ROW_BYTES
    stages = min(MOST_STAGES, (target.shared_memory - fixed) // stage)
    band = 1 if problem.statistics else BAND
    launch = Launch(
        KIND=form.kind.value,
        SPATIAL=len(form.windows),
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        STEP_DEPTH=step_depth(problem),
        PING_PONG=tile.ping_pong,
        CLUSTER=tile.cluster,
        BAND=band,
        STAGES=stages,
        A_BY_LINE=form.a_by_line,
        B_BY_LINE=form.b_by_line,
    )
    share = tile.columns // tile.cluster
    a, b = tensor_maps(problem, form, tile.rows, share)
    launch.field("TensorMap a, b", (a, b))

    is_gradient = form.kind is Kind.FILTER_GRADIENT
    channels = problem.images if is_gradient else problem.channels
    down, across = tile.counts(problem, form)
    tiles = math.prod(problem.batch) * down * across * pieces
    all_rows = down * tile.cluster * tile.rows
    a_bytes = loaded_bytes(a, tile.rows, form.a_by_line)
    b_bytes = loaded_bytes(b, share, form.b_by_line)
    launch.numbers(
        tiles=tiles,
        row_tiles=down,
        row_count=problem.rows,
        last_row=max(0, problem.rows - tile.rows) if form.a_by_line else all_rows,
        tap_order=tap_order(problem),
        slabs=ceil_div(form.rows, 64),
        channels=channels,
        steps=ceil_div(form.steps, pieces),
        stage_bytes=a_bytes + b_bytes * tile.cluster,
        a_batched=_batched(problem, "a"),
        b_batched=_batched(problem, "b"),
        stride=[window.stride for window in form.windows],
        dilation=[window.dilation for window in form.windows],
        before=[window.before for window in form.windows],
    )
    launch.divisors(
        matrix_tiles=down * across,
        band_tiles=band * across,
        batches=math.prod(problem.batch),
        inner_batch=problem.batch[-1] if problem.batch else 1,
        channel_blocks=ceil_div(channels, step_depth(problem)),
        positions=[window.count for window in form.windows],
        taps=[window.taps for window in form.windows],
    )
    spatial = range(1, len(form.windows) + 1)
    order = (*spatial, 0) if is_gradient else (0, *spatial)
    epilogue.add_epilogue(
        launch, problem, body, order, pieces, run=channels if is_gradient else problem.rows
    )
    epilogue.add_fragments(launch, tile.columns)
    summarizing = summary.add_summary(launch, problem, workspace)
    parts = (
        f"#define CLUSTER_DIMS {'__cluster_dims__(CLUSTER)' if tile.cluster > 1 else ''}\n",
        "hopper.cuh",
        hopper.multiply(problem.a.dtype, tile.columns, form.a_by_line, form.b_by_line),
        "Params",
        evaluate.epilogue(body.program),
        "fragment.cuh",
        *summarizing,
        "wgmma.cuh",
    )
    blocks = min(tiles, target.cores // tile.cluster) * tile.cluster
    blocks -= blocks % across if problem.statistics else 0
    return launch.step(Wgmma.name, parts, blocks, hopper.THREADS, fixed + stages * stage)
