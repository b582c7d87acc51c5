"""cuda.simt and cuda.mma: contractions that gather their tiles, so any strides will do."""

import math
from abc import abstractmethod
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate
from fuseplan.engines.cuda.source import NOTES, STORED_TYPES, Launch, divisor
from fuseplan.engines.gather import Gather, Guard, Operand, gather
from fuseplan.engines.programs import address_of
from fuseplan.fusion.problems import Access, Body, Contraction, Problem
from fuseplan.layout import Strides, ceil_div, dense_strides, reach, round_up
from fuseplan.runtime.steps import Step, Target

LONGEST_SUM = 1 << 14  # float32 products in one accumulator; a longer sum is made in blocks
BLOCK = 1 << 10


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int
    resident: int  # blocks on each multiprocessor
    rate: float  # products a cycle on each multiprocessor, at best


class Vector(NamedTuple):
    """How a loader reads an operand."""

    along_depth: bool
    width: int


class Tiled(Engine):
    device, notes = "cuda", NOTES
    is_symbolic = True
    load_cycles = 0.16  # of a multiprocessor, for each vector

    @abstractmethod
    def tiles(self, dtype: DType, target: Target) -> list[Tile] | str: ...

    @abstractmethod
    def vector(self, operand: Operand) -> Vector: ...

    @abstractmethod
    def finish(
        self, launch: Launch, problem: Contraction, tile: Tile
    ) -> tuple[tuple[str, ...], int]:
        """Add the kernel's own constants. Returns its files and its dynamic shared memory."""

    def tile_notes(self, dtype: DType) -> frozenset[str]:
        return frozenset()

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        tiles = self.tiles(problem.a.dtype, target)
        if isinstance(tiles, str):
            return tiles
        found = self._configs(problem, tiles, target, {})
        if not self.general and (copies := _channels_last_copies(problem)):
            for name, strides in copies.items():
                fresh = Access(0, problem.a.dtype, 0, strides)
                problem = problem.with_operand(name, fresh)
            found += self._configs(problem, tiles, target, copies)
        return found

    def _configs(
        self, problem: Contraction, tiles: list[Tile], target: Target, copies: dict[str, Strides]
    ) -> list[Config]:
        view = gather(problem)
        widths = self.vector(view.a).width, self.vector(view.b).width
        floor = costs.memory_time(problem.traffic(), target)
        finishing = epilogue.instructions(problem) / 64
        notes, depth = self.tile_notes(problem.a.dtype), problem.depth
        found = []
        for tile in tiles:
            count = _tile_count(problem, tile)
            # Cycles for one step of depth: the products, and the instructions of each load.
            loads = tile.depth * (tile.rows / widths[0] + tile.columns / widths[1])
            step = tile.rows * tile.columns * tile.depth / tile.rate + loads * self.load_cycles
            for wanted in epilogue.piece_counts(problem, count, target.cores * tile.resident):
                span = round_up(ceil_div(depth, wanted), tile.depth)
                pieces = ceil_div(depth, span)
                turns = ceil_div(count * pieces, target.cores)
                latency = ceil_div(turns, tile.resident) * 500
                cycles = span // tile.depth * max(turns * step, latency) + 2 * latency
                cycles += turns * tile.rows * tile.columns * finishing
                seconds = costs.LAUNCH + costs.smooth_max(cycles / costs.CLOCK, 1.1 * floor)
                seconds += epilogue.join_time(problem, pieces, target)
                knobs = {"rows": tile.rows, "columns": tile.columns, "pieces": pieces}
                knobs |= {"copy": 1} if copies else {}
                size = epilogue.partial_bytes(problem, pieces)
                found.append(Config(knobs, seconds, notes, size, copies))
        return found

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        size, pieces = (config.knobs["rows"], config.knobs["columns"]), config.knobs["pieces"]
        tiles = self.tiles(problem.a.dtype, target)
        tile = next(tile for tile in tiles if isinstance(tile, Tile) and tile[:2] == size)
        view = gather(problem)

        def step(body: Body) -> Step:
            launch = self._launch(problem, view, tile, pieces)
            width, run = (min(4, tile.columns // 16), 1) if self.general else (8, problem.rows)
            epilogue.add_epilogue(launch, problem, body, view.row_order, pieces, width, run)
            files, shared = self.finish(launch, problem, tile)
            program = (evaluate.pointwise if self.general else evaluate.epilogue)(body.program)
            parts = ("walk.cuh", "Params", program, "gather.cuh", *files)
            blocks = _tile_count(problem, tile) * pieces
            return launch.step(self.name, parts, blocks, tile.threads, shared)

        return epilogue.in_pieces(problem, pieces, target, workspace, step)

    def _launch(self, problem: Contraction, view: Gather, tile: Tile, pieces: int) -> Launch:
        a, b = self.vector(view.a), self.vector(view.b)
        launch = Launch(
            THREADS=tile.threads,
            RESIDENT=tile.resident,
            TILE_ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            TILE_DEPTH=tile.depth,
            A_ALONG_DEPTH=a.along_depth,
            A_WIDTH=a.width,
            B_ALONG_DEPTH=b.along_depth,
            B_WIDTH=b.width,
            INTERLEAVED=0 < abs(view.a.batch.strides[-1]) < abs(view.a.lines.strides[-1]),
        )
        _add_operand(launch, "a", view.a, view.guards)
        _add_operand(launch, "b", view.b, ())
        span = round_up(ceil_div(problem.depth, pieces), tile.depth)
        is_long = span > LONGEST_SUM and problem.accumulator is FLOAT32
        launch.constants["BLOCK_STEPS"] = BLOCK // tile.depth if is_long else 0
        launch.numbers(depth=problem.depth, span=span)
        launch.divisors(
            column_tiles=ceil_div(problem.columns, tile.columns),
            row_tiles=ceil_div(problem.rows, tile.rows),
            batches=math.prod(problem.batch),
        )
        return launch


def _channels_last_copies(problem: Contraction) -> dict[str, Strides]:
    """Copies after which a convolution's operands can be read in whole vectors of channels."""
    if not problem.windows or problem.channels * problem.a.dtype.size % 16:
        return {}
    copies = {}
    for name in "ab":
        access, shape = problem.operand(name)
        rank, last = len(problem.batch), len(shape) - 1
        if access.run_alignment(-1) < 16 and 0 not in access.strides[:rank]:
            # The groups of an image lie side by side, as they do in NHWC.
            order = [*range(rank, last), *range(rank), last] if name == "a" else None
            copies[name] = dense_strides(shape, order)
    return copies


def _tile_count(problem: Contraction, tile: Tile) -> int:
    down, across = ceil_div(problem.rows, tile.rows), ceil_div(problem.columns, tile.columns)
    return math.prod(problem.batch) * down * across


def _add_operand(launch: Launch, name: str, operand: Operand, guards: tuple[Guard, ...]) -> None:
    """A `Gathered` structure of walk.cuh."""
    walks = operand.batch, operand.lines, operand.depth
    words = [address_of(operand.access), operand.lines.length]
    for walk in walks:
        words += [word for size in walk.sizes for word in divisor(size)]
        words += [step for steps in (walk.strides, *walk.shifts) for step in steps]
    words += [*(guard.start for guard in guards), 0, *(guard.size for guard in guards), 0]
    axes = ", ".join(str(len(walk.sizes)) for walk in walks)
    launch.field(
        f"Gathered<{STORED_TYPES[operand.access.dtype]}, {axes}, {len(guards)}> {name}", words
    )

    sizes = tuple(size for walk in walks for size in walk.sizes)
    launch.covers(*reach(sizes, tuple(step for walk in walks for step in walk.strides)))
    for number, guard in enumerate(guards):
        shifts = operand.lines.shifts[number] + operand.depth.shifts[number]
        launch.covers(
            guard.start, guard.size, *reach(operand.lines.sizes + operand.depth.sizes, shifts)
        )
    launch.covers(operand.lines.length)


def _best_vector(operand: Operand, limit: int, line_limit: int) -> Vector:
    along_depth = operand.run(operand.depth, limit)
    along_lines = operand.run(operand.lines, line_limit)
    if along_depth != along_lines:
        return Vector(along_depth > along_lines, max(along_depth, along_lines))
    # No vectors either way: neighbouring threads should still read neighbouring elements.
    depth_step, line_step = (abs(w.strides[-1]) or math.inf for w in (operand.depth, operand.lines))
    return Vector(depth_step <= line_step, along_depth)


class Simt(Tiled):
    """The ordinary arithmetic units: every type, and float32 with no loss of precision."""

    name, general = "cuda.simt", True

    def tiles(self, dtype: DType, target: Target) -> list[Tile]:
        wide = dtype.bits == 64
        peak = {FLOAT64: 64 if target.capability in (80, 90, 100) else 2, INT64: 16, INT32: 64}
        rate = peak.get(dtype.compute, 128)
        depth = 8 if wide else 16
        return [
            Tile(128, 128, 8, 256, 1 if wide else 2, 0.85 * rate),
            Tile(128, 64, depth, 256, 2, 0.75 * rate),
            Tile(64, 64, depth, 256, 2, 0.6 * rate),
            Tile(128, 16, depth, 256, 3, 0.3 * rate),
            Tile(16, 64, 16, 256, 3, 0.25 * rate),
            Tile(32, 32, 16, 256, 3, 0.3 * rate),
        ]

    def vector(self, operand: Operand) -> Vector:
        limit = min(4, 16 // operand.access.dtype.size)
        return _best_vector(operand, limit, limit)

    def finish(
        self, launch: Launch, problem: Contraction, tile: Tile
    ) -> tuple[tuple[str, ...], int]:
        return ("simt.cuh",), 0


class Mma(Tiled):
    """Tensor cores from compute capability 8.0 on."""

    name = "cuda.mma"
    load_cycles = 0.4
    STAGES = 3

    def tiles(self, dtype: DType, target: Target) -> list[Tile] | str:
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        if dtype in (INT32, INT64):
            return f"tensor cores do not take {dtype}"
        if dtype is FLOAT64:
            if target.capability not in (80, 90, 100):
                return f"{target.arch} has no float64 tensor cores"
            return [
                Tile(128, 64, 16, 256, 2, 110),
                Tile(64, 64, 16, 128, 3, 100),
                Tile(32, 32, 16, 128, 4, 60),
            ]
        depth, rate = 64 // dtype.size, 2400 / dtype.size
        return [
            Tile(128, 128, depth, 256, 2, rate),
            Tile(128, 64, depth, 256, 2, 0.8 * rate),
            Tile(128, 32, depth, 128, 3, 0.7 * rate),
            Tile(128, 16, depth, 128, 5, 0.4 * rate),
            Tile(64, 64, depth, 128, 3, 0.7 * rate),
            Tile(32, 32, depth, 128, 4, 0.3 * rate),
        ]

    def tile_notes(self, dtype: DType) -> frozenset[str]:
        return epilogue.TENSOR_CORE | ({"tf32"} if dtype is FLOAT32 else set())

    def vector(self, operand: Operand) -> Vector:
        size = operand.access.dtype.size
        # No instruction transposes bytes on their way from shared memory.
        return _best_vector(operand, 16 // size, 1 if size == 1 else 16 // size)

    def finish(
        self, launch: Launch, problem: Contraction, tile: Tile
    ) -> tuple[tuple[str, ...], int]:
        warp_columns = 16 if tile[:2] == (32, 32) else min(32, tile.columns)
        warps_down = tile.threads // 32 // (tile.columns // warp_columns)
        launch.constants.update(STAGES=self.STAGES, WARPS_DOWN=warps_down)
        epilogue.add_fragments(launch, warp_columns)
        # No less than either layout of `Staged` takes.
        size = problem.a.dtype.size
        pitch = tile.depth * size + (32 if size == 8 else 16)
        stage = sum(max(n * pitch, tile.depth * (n * size + 32) * (size > 1)) for n in tile[:2])
        return ("fragment.cuh", "multiply.cuh", "mma.cuh"), self.STAGES * stage
