"""cuda.wgmma: Hopper matmul and convolution, persistent and warp-specialized."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.engines.cuda.wgmma_forms import (
    Form,
    Kind,
    form_of,
    loaded_bytes,
    step_depth,
    tensor_maps,
)
from fuseplan.fusion.problems import Body, Contraction, Problem
from fuseplan.layout import ceil_div
from fuseplan.runtime.steps import Step, Target

BAND = 8  # rows of tiles that are finished together
MOST_STAGES = 8
L2_BYTES_PER_CYCLE = 40  # that one multiprocessor gets when all are loading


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


TILES = (
    Tile(128, 256, 0),
    Tile(128, 256, 0, 2),
    Tile(256, 128, 0),
    Tile(256, 128, 0, 2),
    Tile(128, 192, 0),
    Tile(128, 128, 0),
    Tile(128, 128, 0, 2),
    Tile(192, 128, 1),
    Tile(192, 128, 1, 2),
    Tile(128, 128, 1),
    Tile(128, 128, 1, 2),
    Tile(64, 256, 1),
    Tile(64, 256, 1, 2),
    Tile(256, 64, 1),
    Tile(128, 64, 1),
    Tile(64, 128, 1),
    Tile(64, 128, 1, 2),
    Tile(64, 64, 1),
    Tile(256, 32, 1),
    Tile(64, 32, 1),
)


class Wgmma(Engine):
    name, device, notes = "cuda.wgmma", "cuda", NOTES | epilogue.TENSOR_CORE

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
        floor = costs.memory_time(problem.traffic(), target)
        finishing = epilogue.instructions(problem)
        found = []
        for tile in TILES:
            if not tile.suits(problem, form):
                continue
            count = math.prod(problem.batch + tile.counts(problem, form)) * tile.cluster
            wanted = epilogue.piece_counts(problem, count, target.cores)
            for pieces in dict.fromkeys(_whole_pieces(form, each) for each in wanted):
                steps = ceil_div(form.steps, pieces)
                busy = _cycles(tile, count * pieces, steps, finishing, target) / costs.CLOCK
                seconds = costs.LAUNCH + max(busy, floor) + 0.1 * min(busy, floor)
                seconds += epilogue.join_time(problem, pieces, target)
                size = epilogue.partial_bytes(problem, pieces)
                knobs = {**tile._asdict(), "pieces": pieces}
                found.append(Config(knobs, seconds, notes, size, form.copies))
        return found

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        step = functools.partial(_step, problem, config.knobs, target)
        return epilogue.in_pieces(problem, config.knobs["pieces"], target, workspace, step)


def _whole_pieces(form: Form, wanted: int) -> int:
    """Pieces are equal. Steps past the end read zeros, but for an image they would read pixels."""
    if form.kind is Kind.IMAGE:
        return max(pieces for pieces in range(1, wanted + 1) if form.steps % pieces == 0)
    return ceil_div(form.steps, ceil_div(form.steps, wanted))


def _cycles(tile: Tile, tiles: int, steps: int, finishing: float, target: Target) -> float:
    multiplying = 4 * tile.rows / 64 * hopper.multiply_cycles(tile.columns)
    crowding = max(0.6, min(1, tiles / target.cores))
    lines = tile.rows + tile.columns / tile.cluster
    loading = lines * hopper.ROW_BYTES / L2_BYTES_PER_CYCLE * crowding
    main = steps * (max(multiplying, loading) + 0.1 * min(multiplying, loading))
    ending = tile.rows * tile.columns * (finishing + 2) / 128 + 300
    turns = ceil_div(tiles, target.cores)
    if tile.ping_pong:  # one warpgroup alone issues instructions less densely than two
        return main + (turns - 1) * max(main, (main + 1.4 * ending) / 2) + 1.4 * ending
    return turns * (main + ending)


def _batched(problem: Contraction, name: str) -> list[int]:
    """Whether an operand moves along the inner and the outer batch axis."""
    steps = problem.operand(name)[0].strides[: len(problem.batch)]
    return [int(step != 0) for step in (*reversed(steps), 0, 0)[:2]]


def _step(problem: Contraction, knobs: Mapping[str, int], target: Target, body: Body) -> Step:
    tile, pieces = Tile(*(knobs[name] for name in Tile._fields)), knobs["pieces"]
    form = form_of(problem)
    assert isinstance(form, Form) and not form.copies
    fixed = hopper.OVERHEAD + 8 * epilogue.staging_bytes(tile.columns)
    stage = (tile.rows + tile.columns) * hopper.ROW_BYTES
    stages = min(MOST_STAGES, (target.shared_memory - fixed) // stage)
    launch = Launch(
        KIND=form.kind.value,
        SPATIAL=len(form.windows),
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        STEP_DEPTH=step_depth(problem),
        PING_PONG=tile.ping_pong,
        CLUSTER=tile.cluster,
        BAND=BAND,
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
    launch.numbers(
        tiles=tiles,
        row_tiles=down,
        row_count=problem.rows,
        slabs=ceil_div(form.rows, 64),
        channels=channels,
        steps=ceil_div(form.steps, pieces),
        stage_bytes=loaded_bytes(a, tile.rows, form.a_by_line)
        + loaded_bytes(b, share, form.b_by_line) * tile.cluster,
        a_batched=_batched(problem, "a"),
        b_batched=_batched(problem, "b"),
        stride=[window.stride for window in form.windows],
        dilation=[window.dilation for window in form.windows],
        before=[window.before for window in form.windows],
    )
    launch.divisors(
        matrix_tiles=down * across,
        band_tiles=BAND * across,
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
    epilogue.add_fragments(launch, problem, tile.columns, tile.columns)
    parts = (
        f"#define CLUSTER_DIMS {'__cluster_dims__(CLUSTER)' if tile.cluster > 1 else ''}\n",
        "hopper.cuh",
        hopper.multiply(problem.a.dtype, tile.columns, form.a_by_line, form.b_by_line),
        "Params",
        evaluate.epilogue(body.program),
        "fragment.cuh",
        "wgmma.cuh",
    )
    blocks = min(tiles, target.cores // tile.cluster) * tile.cluster
    return launch.step(Wgmma.name, parts, blocks, hopper.THREADS, fixed + stages * stage)
