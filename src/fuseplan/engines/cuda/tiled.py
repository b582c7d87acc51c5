"""cuda.simt and cuda.mma: contractions as implicit GEMMs, so any strides will do."""

import math
from abc import abstractmethod
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from fuseplan.engines import programs
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.source import NOTES, Launch, fast_divmod
from fuseplan.engines.cuda.structs import Struct
from fuseplan.engines.implicit_gemm import Guard, ImplicitGemm, Operand, Walk, implicit_gemm
from fuseplan.engines.programs import address_of
from fuseplan.fusion.problems import Access, Body, Contraction, Problem
from fuseplan.layout import Strides, ceil_div, dense_strides, reach, round_up
from fuseplan.runtime.steps import Step, Target

LONGEST_SUM = 1 << 14  # float32 products in one accumulator; a longer sum is made in blocks
BLOCK = 1 << 10


class BlockTile(NamedTuple):
    m: int
    n: int
    k: int
    threads: int
    blocks_per_sm: int
    rate: float  # products a cycle on each multiprocessor, at best


class Vector(NamedTuple):
    """How a loader reads an operand."""

    k_major: bool
    width: int


class Tiled(Engine):
    device, notes = "cuda", NOTES
    features, is_symbolic = programs.FEATURES, True

    @abstractmethod
    def tiles(self, dtype: DType, target: Target) -> list[BlockTile] | str: ...

    @abstractmethod
    def vector(self, operand: Operand) -> Vector: ...

    @abstractmethod
    def finish(
        self, launch: Launch, problem: Contraction, tile: BlockTile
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
        self,
        problem: Contraction,
        tiles: list[BlockTile],
        target: Target,
        copies: dict[str, Strides],
    ) -> list[Config]:
        view = implicit_gemm(problem)
        widths = self.vector(view.a).width, self.vector(view.b).width
        traffic, rates = problem.traffic(), costs.RATES[self.name]
        finishing = (rates.store + rates.instruction * epilogue.instructions(problem)) / 64
        # All blocks ask the same few banks of the L2 cache for `b`, the more if it splits sectors.
        queuing = rates.hot * (float(problem.channels) * problem.a.dtype.size % 32 > 0)
        notes, k = self.tile_notes(problem.a.dtype), problem.k
        found = []
        for tile in tiles:
            count = _tile_count(problem, tile)
            # Cycles for one step along K: the products, and the instructions of each load.
            loads = tile.k * (tile.m / widths[0] + tile.n / widths[1])
            step = tile.m * tile.n * tile.k / tile.rate + loads * rates.load
            for wanted in epilogue.split_counts(problem, count, target.cores * tile.blocks_per_sm):
                k_per_split = round_up(ceil_div(k, wanted), tile.k)
                splits = ceil_div(k, k_per_split)
                turns = ceil_div(count * splits, target.cores)
                waves = ceil_div(turns, tile.blocks_per_sm)
                cycles = k_per_split // tile.k * max(turns * step, waves * rates.latency)
                cycles += turns * tile.m * tile.n * finishing + waves * rates.wave
                seconds = costs.streaming_time(self.name, cycles, traffic, target)
                seconds += queuing * float(problem.m) / tile.m / costs.CLOCK
                seconds += epilogue.join_time(problem, splits, target)
                knobs = {"rows": tile.m, "columns": tile.n, SPLITS: splits}
                knobs |= {"copy": 1} if copies else {}
                size = epilogue.partial_bytes(problem, splits)
                found.append(Config(knobs, seconds, notes, size, copies))
        return found

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        size, splits = (config.knobs["rows"], config.knobs["columns"]), config.knobs[SPLITS]
        tiles = self.tiles(problem.a.dtype, target)
        assert not isinstance(tiles, str)
        tile = next(tile for tile in tiles if (tile.m, tile.n) == size)
        view = implicit_gemm(problem)

        def step(body: Body) -> Step:
            launch = self._launch(problem, view, tile, splits)
            width, run = (min(4, tile.n // 16), 1) if self.general else (8, problem.m)
            epilogue.add_epilogue(launch, problem, body, view.m_order, splits, width, run)
            files, shared = self.finish(launch, problem, tile)
            program = (evaluate.pointwise if self.general else evaluate.epilogue)(body.program)
            parts = ("walk.cuh", "Params", program, "implicit_gemm.cuh", *files)
            blocks = _tile_count(problem, tile) * splits
            return launch.step(self.name, parts, blocks, tile.threads, shared)

        return epilogue.split_k_steps(problem, splits, target, workspace, step)

    def _launch(
        self, problem: Contraction, view: ImplicitGemm, tile: BlockTile, splits: int
    ) -> Launch:
        a, b = self.vector(view.a), self.vector(view.b)
        launch = Launch(
            THREADS=tile.threads,
            BLOCKS_PER_SM=tile.blocks_per_sm,
            TILE_M=tile.m,
            TILE_N=tile.n,
            TILE_K=tile.k,
            A_K_MAJOR=a.k_major,
            A_WIDTH=a.width,
            B_K_MAJOR=b.k_major,
            B_WIDTH=b.width,
            INTERLEAVED=0 < abs(view.a.batch.strides[-1]) < abs(view.a.mn.strides[-1]),
        )
        _add_operand(launch, "a", view.a, view.guards)
        _add_operand(launch, "b", view.b, ())
        k_per_split = round_up(ceil_div(problem.k, splits), tile.k)
        is_long = k_per_split > LONGEST_SUM and problem.accumulator is FLOAT32
        launch.constants["BLOCK_STEPS"] = BLOCK // tile.k if is_long else 0
        launch.numbers(k=problem.k, k_per_split=k_per_split)
        launch.divisors(
            n_tiles=ceil_div(problem.n, tile.n),
            m_tiles=ceil_div(problem.m, tile.m),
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


def _tile_count(problem: Contraction, tile: BlockTile) -> int:
    down, across = ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n)
    return math.prod(problem.batch) * down * across


def _packed_walk(walk: Walk) -> Struct:
    return Struct(
        f"Walk<{len(walk.sizes)}, {len(walk.shifts)}>",
        sizes=[fast_divmod(size) for size in walk.sizes],
        steps=[step for steps in (walk.strides, *walk.shifts) for step in steps],
    )


def _add_operand(launch: Launch, name: str, operand: Operand, guards: tuple[Guard, ...]) -> None:
    """A `GemmOperand` structure of walk.cuh."""
    walks = operand.batch, operand.mn, operand.k
    axes = ", ".join(str(len(walk.sizes)) for walk in walks)
    packed = Struct(
        f"GemmOperand<{STORED_TYPES[operand.access.dtype]}, {axes}, {len(guards)}>",
        base=[address_of(operand.access)],
        mn_size=[operand.mn.length],
        batch=[_packed_walk(operand.batch)],
        mn=[_packed_walk(operand.mn)],
        k=[_packed_walk(operand.k)],
        guard_starts=[*(guard.start for guard in guards), 0],
        guard_sizes=[*(guard.size for guard in guards), 0],
    )
    launch.field(packed.name, name, packed)

    sizes = tuple(size for walk in walks for size in walk.sizes)
    launch.covers(*reach(sizes, tuple(step for walk in walks for step in walk.strides)))
    for number, guard in enumerate(guards):
        shifts = operand.mn.shifts[number] + operand.k.shifts[number]
        launch.covers(guard.start, guard.size, *reach(operand.mn.sizes + operand.k.sizes, shifts))
    launch.covers(operand.mn.length)


def _best_vector(operand: Operand, limit: int, mn_limit: int) -> Vector:
    along_k = operand.run(operand.k, limit)
    along_mn = operand.run(operand.mn, mn_limit)
    if along_k != along_mn:
        return Vector(along_k > along_mn, max(along_k, along_mn))
    # No vectors either way: neighbouring threads should still read neighbouring elements.
    k_step, mn_step = (abs(w.strides[-1]) or math.inf for w in (operand.k, operand.mn))
    return Vector(k_step <= mn_step, along_k)


class Simt(Tiled):
    """The ordinary arithmetic units: every type, and float32 with no loss of precision."""

    name, general = "cuda.simt", True

    def tiles(self, dtype: DType, target: Target) -> list[BlockTile]:
        wide = dtype.bits == 64
        peak = {FLOAT64: 64 if target.capability in (80, 90, 100) else 2, INT64: 16, INT32: 64}
        rate = peak.get(dtype.compute, 128)
        k, most = (8, 1) if wide else (16, 2)
        return [
            BlockTile(m=128, n=128, k=8, threads=256, blocks_per_sm=most, rate=0.85 * rate),
            BlockTile(m=128, n=64, k=k, threads=256, blocks_per_sm=2, rate=0.75 * rate),
            BlockTile(m=64, n=64, k=k, threads=256, blocks_per_sm=2, rate=0.6 * rate),
            BlockTile(m=128, n=16, k=k, threads=256, blocks_per_sm=3, rate=0.3 * rate),
            BlockTile(m=16, n=64, k=16, threads=256, blocks_per_sm=3, rate=0.25 * rate),
            BlockTile(m=32, n=32, k=16, threads=256, blocks_per_sm=3, rate=0.3 * rate),
        ]

    def vector(self, operand: Operand) -> Vector:
        limit = min(4, 16 // operand.access.dtype.size)
        return _best_vector(operand, limit, limit)

    def finish(
        self, launch: Launch, problem: Contraction, tile: BlockTile
    ) -> tuple[tuple[str, ...], int]:
        return ("simt.cuh",), 0


class Mma(Tiled):
    """Tensor cores from compute capability 8.0 on."""

    name = "cuda.mma"
    STAGES = 3

    def tiles(self, dtype: DType, target: Target) -> list[BlockTile] | str:
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        if dtype in (INT32, INT64):
            return f"tensor cores do not take {dtype}"
        if dtype is FLOAT64:
            if target.capability not in (80, 90, 100):
                return f"{target.arch} has no float64 tensor cores"
            return [
                BlockTile(m=128, n=64, k=16, threads=256, blocks_per_sm=2, rate=110),
                BlockTile(m=64, n=64, k=16, threads=128, blocks_per_sm=3, rate=100),
                BlockTile(m=32, n=32, k=16, threads=128, blocks_per_sm=4, rate=60),
            ]
        k, rate = 64 // dtype.size, 2400 / dtype.size
        return [
            BlockTile(m=128, n=128, k=k, threads=256, blocks_per_sm=2, rate=rate),
            BlockTile(m=128, n=64, k=k, threads=256, blocks_per_sm=2, rate=0.8 * rate),
            BlockTile(m=128, n=32, k=k, threads=128, blocks_per_sm=3, rate=0.7 * rate),
            BlockTile(m=128, n=16, k=k, threads=128, blocks_per_sm=5, rate=0.4 * rate),
            BlockTile(m=64, n=64, k=k, threads=128, blocks_per_sm=3, rate=0.7 * rate),
            BlockTile(m=32, n=32, k=k, threads=128, blocks_per_sm=4, rate=0.3 * rate),
        ]

    def tile_notes(self, dtype: DType) -> frozenset[str]:
        return epilogue.TENSOR_CORE | ({"tf32"} if dtype is FLOAT32 else set())

    def vector(self, operand: Operand) -> Vector:
        size = operand.access.dtype.size
        # No instruction transposes bytes on their way from shared memory.
        return _best_vector(operand, 16 // size, 1 if size == 1 else 16 // size)

    def finish(
        self, launch: Launch, problem: Contraction, tile: BlockTile
    ) -> tuple[tuple[str, ...], int]:
        warp_n = 16 if tile.m == tile.n == 32 else min(32, tile.n)
        warps_m = tile.threads // 32 // (tile.n // warp_n)
        launch.constants.update(STAGES=self.STAGES, WARPS_M=warps_m)
        epilogue.add_fragments(launch, problem, warp_n)
        # No less than either layout of `Staged` takes.
        size = problem.a.dtype.size
        pitch = tile.k * size + (32 if size == 8 else 16)
        stage = sum(
            max(mn * pitch, tile.k * (mn * size + 32) * (size > 1)) for mn in (tile.m, tile.n)
        )
        return ("cp_async.cuh", "fragment.cuh", "mma_sync.cuh", "mma.cuh"), self.STAGES * stage
