"""cuda.wgmma: Hopper matmul and convolution, persistent and warp-specialized."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper
from fuseplan.engines.cuda.hopper import is_mappable, mappable_strides, tensor_map
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.fusion.problems import Access, Body, Contraction, Problem
from fuseplan.graph.windows import Window
from fuseplan.layout import Strides, ceil_div, collapse
from fuseplan.runtime.steps import Step, Target, TensorMap

BAND = 8  # as in wgmma.cuh
MOST_STAGES = 8
L2_BYTES_PER_CYCLE = 40  # that one multiprocessor gets when all are loading
CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's offsets, by the number of spatial axes


class Kind(IntEnum):
    """As in wgmma.cuh."""

    MATRIX = 0
    IMAGE = 1
    FILTER_GRADIENT = 2


class Tile(NamedTuple):
    rows: int
    columns: int
    ping_pong: int


TILES = (
    Tile(128, 256, 0),
    Tile(256, 128, 0),
    Tile(128, 192, 0),
    Tile(128, 128, 0),
    Tile(128, 128, 1),
    Tile(64, 256, 1),
    Tile(256, 64, 1),
    Tile(128, 64, 1),
    Tile(64, 128, 1),
    Tile(64, 64, 1),
    Tile(256, 32, 1),
    Tile(64, 32, 1),
)


class Form(NamedTuple):
    """A problem as the kernel reads it."""

    kind: Kind
    windows: tuple[Window, ...]  # of the forward convolution
    rows: int  # for a filter gradient, with each tap's channels padded to whole slabs
    steps: int  # of 64 elements of depth
    a_by_line: bool
    b_by_line: bool
    copies: dict[str, Strides]


class Wgmma(Engine):
    name, device, notes = "cuda.wgmma", "cuda", NOTES | epilogue.TENSOR_CORE

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if reason := hopper.objection(problem, target):
            return reason
        assert isinstance(problem, Contraction)
        form = _form(problem)
        if isinstance(form, str):
            return form
        floor = costs.memory_time(problem.traffic(), target)
        finishing = epilogue.instructions(problem.body.program)
        found = []
        for tile in TILES:
            is_wasteful = tile.columns >= 2 * max(problem.columns, 64) or tile.rows >= 2 * max(
                form.rows, 128
            )
            if is_wasteful or (tile.columns < 64 and not form.b_by_line):
                continue
            count = _tile_count(problem, form, tile)
            for wanted in epilogue.piece_counts(problem, count, target.cores):
                pieces = _whole_pieces(form, wanted)
                if pieces == 1 and wanted > 1:
                    continue
                cycles = _cycles(
                    tile, count * pieces, ceil_div(form.steps, pieces), finishing, target
                )
                busy = cycles / costs.CLOCK
                seconds = costs.LAUNCH + max(busy, floor) + 0.1 * min(busy, floor)
                seconds += epilogue.join_time(problem, pieces, target)
                size = epilogue.partial_bytes(problem, pieces)
                knobs = {**tile._asdict(), "pieces": pieces}
                found.append(Config(knobs, seconds, workspace=size, copies=form.copies))
        return found

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        return epilogue.in_pieces(
            problem,
            config.knobs["pieces"],
            target,
            workspace,
            lambda body: _step(problem, body, config.knobs, target),
        )


def _form(problem: Contraction) -> Form | str:
    if not problem.windows:
        return _matrix_form(problem)
    windows, b = problem.windows, problem.b

    # A filter gradient shows as a convolution whose "filter" is far larger than its result.
    if problem.taps > math.prod(window.count for window in windows) and problem.taps > 9:
        turned = tuple(
            Window(w.size, w.taps, w.count, w.dilation, w.stride, w.before) for w in windows
        )
        if _fits_im2col(turned) and problem.a.strides[-1] != 1:
            copies = {}
            a, a_shape = problem.operand("a")
            if not is_mappable(a, a_shape, run=0):
                copies["a"] = mappable_strides(a, a_shape, run=0)
            if not is_mappable(*problem.operand("b"), run=0) or not _positions_step(problem):
                copies["b"] = _position_major(b, problem)
            rows = problem.rows // problem.images * ceil_div(problem.images, 64) * 64
            return Form(
                Kind.FILTER_GRADIENT,
                turned,
                rows,
                ceil_div(problem.depth, 64),
                False,
                False,
                copies,
            )

    if not _fits_im2col(windows):
        return "the window, stride or padding is beyond what the TMA's im2col mode can address"
    copies = hopper.convolution_copies(problem, filter_runs=(-1, 0))
    b_by_line = "b" in copies or is_mappable(*problem.operand("b"), run=-1)
    steps = problem.taps * ceil_div(problem.channels, 64)
    return Form(Kind.IMAGE, windows, problem.rows, steps, True, b_by_line, copies)


def _matrix_form(problem: Contraction) -> Form | str:
    rank = len(problem.batch)
    if rank > 2:
        return f"its strides leave {rank} batch axes, and a tensor map has room for 2"
    copies, by_line = {}, {}
    for name in "ab":
        access, shape = problem.operand(name)
        run = next((run for run in (-1, -2) if is_mappable(access, shape, run, rank)), None)
        if run is None:
            run = (
                -2 if access.strides[-2] == 1 and shape[-2] >= 8 else -1
            )  # a copy that does not transpose
            copies[name] = mappable_strides(access, shape, run, rank)
        by_line[name] = run == -1
    steps = ceil_div(problem.channels, 64)
    return Form(Kind.MATRIX, (), problem.rows, steps, by_line["a"], by_line["b"], copies)


def _corners(window: Window) -> tuple[int, int, int]:
    """Where the first and last windows start, from the first and last element; and the stride."""
    last = (window.count - 1) * window.stride - window.before
    return -window.before, last - (window.size - 1), window.stride


def _fits_im2col(windows: tuple[Window, ...]) -> bool:
    limit = 1 << CORNER_BITS[len(windows)]
    return all(
        w.stride <= 8
        and (w.taps - 1) * w.dilation < limit
        and all(-limit // 2 <= corner < limit // 2 for corner in _corners(w)[:2])
        for w in windows
    )


def _positions_step(problem: Contraction) -> int:
    """For a filter gradient: dy's stride over (image, positions...) as one axis, or 0."""
    *taps, image = problem.b.strides[1:]
    sizes = (problem.channels, *(window.taps for window in problem.windows))
    merged, (steps,) = collapse(sizes, [(image, *taps)])
    return steps[0] if len(merged) == 1 else 0


def _position_major(b: Access, problem: Contraction) -> Strides:
    column, *taps, image = problem.operand("b")[1]
    shape = (column, image, *taps)
    column, image, *taps = mappable_strides(b.moved([1] * len(shape)), shape, run=0)
    return (column, *taps, image)


def _tile_count(problem: Contraction, form: Form, tile: Tile) -> int:
    down, across = ceil_div(form.rows, tile.rows), ceil_div(problem.columns, tile.columns)
    return math.prod(problem.batch) * down * across


def _whole_pieces(form: Form, wanted: int) -> int:
    """Pieces are equal. Steps past the end read zeros, but for an image they would read pixels."""
    if form.kind is Kind.IMAGE:
        return max(pieces for pieces in range(1, wanted + 1) if form.steps % pieces == 0)
    return ceil_div(form.steps, ceil_div(form.steps, wanted))


def _cycles(tile: Tile, tiles: int, steps: int, finishing: float, target: Target) -> float:
    multiplying = 4 * tile.rows / 64 * hopper.multiply_cycles(tile.columns)
    crowding = max(0.6, min(1, tiles / target.cores))
    loading = (tile.rows + tile.columns) * hopper.ROW_BYTES / L2_BYTES_PER_CYCLE * crowding
    main = steps * (max(multiplying, loading) + 0.1 * min(multiplying, loading))
    ending = tile.rows * tile.columns * (finishing + 2) / 128 + 300
    turns = ceil_div(tiles, target.cores)
    if tile.ping_pong:  # one warpgroup alone issues instructions less densely than two
        return main + (turns - 1) * max(main, (main + 1.4 * ending) / 2) + 1.4 * ending
    return turns * (main + ending)


def _matrix_map(
    access: Access, axes: list[tuple[int, int]], lines: int, by_line: bool
) -> TensorMap:
    """`axes` are the lines, the depth, and up to two slower ones."""
    line, depth, *outer = axes
    outer += [(1, 0)] * (2 - len(outer))
    if by_line:
        return tensor_map(access, [depth, line, *outer], (64, lines, 1, 1))
    return tensor_map(access, [line, depth, *outer], (64, 64, 1, 1))


def _maps(problem: Contraction, form: Form, tile: Tile) -> tuple[TensorMap, TensorMap]:
    a, b = (list(zip(shape, x.strides, strict=True)) for x, shape in map(problem.operand, "ab"))
    corners = tuple(_corners(window) for window in reversed(form.windows))
    if form.kind is Kind.MATRIX:
        a_map = _matrix_map(problem.a, a[-2:] + a[:-2][::-1], tile.rows, form.a_by_line)
        b_axes = b[-2:] + b[:-2][::-1]
    elif form.kind is Kind.IMAGE:
        a_map = tensor_map(problem.a, a[::-1], (64, tile.rows), corners)
        b_axes = [b[0], b[-1], hopper.filter_taps(problem) or (1, 0)]
    else:
        a_map = tensor_map(problem.a, [a[0], *a[-2:0:-1], a[-1]], (64, 64), corners)
        b_axes = [b[0], (problem.depth, _positions_step(problem))]
    return a_map, _matrix_map(problem.b, b_axes, tile.columns, form.b_by_line)


def _step(problem: Contraction, body: Body, knobs: Mapping[str, int], target: Target) -> Step:
    tile, pieces = Tile(*(knobs[name] for name in Tile._fields)), knobs["pieces"]
    form = _form(problem)
    assert isinstance(form, Form) and not form.copies
    fixed = hopper.OVERHEAD + 8 * epilogue.staging_bytes(tile.columns)
    stage = (tile.rows + tile.columns) * hopper.ROW_BYTES
    stages = min(MOST_STAGES, (target.shared_memory - fixed) // stage)
    launch = Launch(
        KIND=form.kind.value,
        SPATIAL=len(form.windows),
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        PING_PONG=tile.ping_pong,
        STAGES=stages,
        A_BY_LINE=form.a_by_line,
        B_BY_LINE=form.b_by_line,
    )
    launch.field("TensorMap a, b", _maps(problem, form, tile))

    is_gradient = form.kind is Kind.FILTER_GRADIENT
    channels = problem.images if is_gradient else problem.channels
    row_tiles, column_tiles = (
        ceil_div(form.rows, tile.rows),
        ceil_div(problem.columns, tile.columns),
    )
    tiles = _tile_count(problem, form, tile) * pieces
    rank = len(problem.batch)
    a_batched, b_batched = (
        [int(bool(step)) for step in (0, 0, *x.strides[:rank])[:-3:-1]]
        for x in (problem.a, problem.b)
    )
    launch.numbers(
        tiles=tiles,
        row_tiles=row_tiles,
        row_count=problem.rows,
        slabs=ceil_div(form.rows, 64),
        channels=channels,
        steps=ceil_div(form.steps, pieces),
        a_batched=a_batched,
        b_batched=b_batched,
        stride=[window.stride for window in form.windows],
        dilation=[window.dilation for window in form.windows],
        before=[window.before for window in form.windows],
    )
    launch.divisors(
        matrix_tiles=row_tiles * column_tiles,
        band_tiles=BAND * column_tiles,
        batches=math.prod(problem.batch),
        inner_batch=problem.batch[-1] if rank else 1,
        channel_blocks=ceil_div(channels, 64),
        positions=[window.count for window in form.windows],
        taps=[window.taps for window in form.windows],
    )
    spatial = range(1, len(form.windows) + 1)
    epilogue.add_epilogue(
        launch, problem, body, (*spatial, 0) if is_gradient else (0, *spatial), pieces
    )
    epilogue.add_fragments(launch, problem, tile.columns, tile.columns)
    parts = (
        "hopper.cuh",
        hopper.multiply(problem.a.dtype, tile.columns, form.a_by_line, form.b_by_line),
        "Params",
        evaluate.pointwise(body.program),
        "fragment.cuh",
        "wgmma.cuh",
    )
    blocks = min(tiles, target.cores)
    return launch.step(Wgmma.name, parts, blocks, hopper.THREADS, fixed + stages * stage)
