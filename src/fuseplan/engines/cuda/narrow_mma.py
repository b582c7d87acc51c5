"""cuda.mma.narrow: products with weights of 4 or 8 bits, from sm_80 on. See narrow_mma.cuh."""

import math
from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.contract import Config
from fuseplan.engines.cuda import costs, evaluate
from fuseplan.engines.cuda.narrow import INSTRUCTIONS, NarrowEngine, add_weights, token_counts
from fuseplan.engines.cuda.narrow_forms import NarrowForm, Weights
from fuseplan.engines.cuda.source import BLOCK_RESERVE, Launch, mode_of
from fuseplan.fusion.problems import Access, Contraction
from fuseplan.layout import ceil_div
from fuseplan.runtime.steps import Step, Target

CHUNK = 128  # of K
FEWEST_STAGES, MOST_STAGES = 3, 6
# A block's warps along N and along K, and the blocks on a multiprocessor.
SHAPES = ((4, 2, 1), (4, 1, 2), (2, 4, 2), (2, 2, 2), (1, 4, 2))
MMA_CYCLES, COPIED_BYTES = 1.5, 40  # a multiprocessor's; the bytes are those of a cycle
START = {1: 1.2e-6, 2: 0}  # seconds, by those blocks; small ones let the next kernel in early


class NarrowTile(NamedTuple):
    """Its fields are the knobs."""

    rows: int
    columns: int
    depth: int
    blocks: int  # on a multiprocessor

    @property
    def threads(self) -> int:
        return self.columns * self.depth // CHUNK

    def stage_bytes(self, bits: int) -> int:
        weights = self.columns * (self.depth * bits // 8 + 16)
        return weights + self.rows * (2 * self.depth + 256 // bits)

    def stages(self, bits: int, target: Target) -> int:
        room = (target.shared_memory + BLOCK_RESERVE) // self.blocks - BLOCK_RESERVE
        return min(MOST_STAGES, room // self.stage_bytes(bits))

    def fits(self, bits: int, target: Target) -> bool:
        """Four warps for each scheduler leave too few registers for many tokens."""
        has_registers = self.threads * self.blocks <= 256 or self.rows <= 16
        return has_registers and self.stages(bits, target) >= FEWEST_STAGES


class MmaNarrow(NarrowEngine):
    name = "cuda.mma.narrow"

    def own_configs(
        self, problem: Contraction, form: NarrowForm, target: Target
    ) -> list[Config] | str:
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        tokens = token_counts(problem, fewest=8)
        tiles = (NarrowTile(m, 32 * n, CHUNK * k, each) for m in tokens for n, k, each in SHAPES)
        fitting = (tile for tile in tiles if tile.fits(form.decoder.bits, target))
        return [Config(tile._asdict(), _seconds(problem, form, tile, target)) for tile in fitting]

    def own_steps(
        self, problem: Contraction, form: NarrowForm, config: Config, target: Target, workspace: int
    ) -> list[Step]:
        tile, bits = NarrowTile(*(config.knobs[x] for x in NarrowTile._fields)), form.decoder.bits
        stages, token_tiles = tile.stages(bits, target), ceil_div(problem.m, tile.rows)
        launch = Launch(
            TOKENS=tile.rows,
            WARPS_N=tile.columns // 32,
            WARPS_K=tile.depth // CHUNK,
            BLOCKS_PER_SM=tile.blocks,
            STAGES=stages,
        )
        _add_matrix(launch, "x", problem.a)
        _add_matrix(launch, "w", form.codes)
        launch.numbers(m=problem.m, n=problem.n, early_blocks=target.cores)
        launch.divisors(token_tiles=token_tiles)
        body = problem.body
        launch.body(body, problem.shape, [mode_of(access, -1, 4) for access in body.accesses])
        parts = (
            "Params",
            *add_weights(launch, problem, form),
            evaluate.pointwise(body.program),
            "rectangle.cuh",
            "cp_async.cuh",
            "mma_sync.cuh",
            "narrow_mma.cuh",
        )
        totals = 4 * tile.depth // CHUNK * tile.rows * (tile.columns + 4)
        shared = max(stages * tile.stage_bytes(bits), totals)
        blocks = token_tiles * ceil_div(problem.n, tile.columns)
        return [launch.step(self.name, parts, blocks, tile.threads, shared)]


def _add_matrix(launch: Launch, name: str, access: Access) -> None:
    launch.field("const void*", name, programs.address_of(access))
    launch.field("i64", f"{name}_pitch", access.strides[0] * access.dtype.size)


def _seconds(problem: Contraction, form: NarrowForm, tile: NarrowTile, target: Target) -> float:
    count = float(ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns))
    turns, steps = math.ceil(count / target.cores), math.ceil(float(problem.k) / tile.depth)
    weights, warps = tile.columns * tile.depth, tile.threads / 32 * min(turns, tile.blocks)
    issuing = weights * (INSTRUCTIONS[form.weights] + tile.rows / 32) / 128 * (1 + 3 / warps)
    multiplying = weights / 256 * tile.rows / 8 * MMA_CYCLES
    multiplying *= 1.5 if form.weights is Weights.AFFINE else 1
    tokens = min(tile.rows, float(problem.m))
    loading = (weights * form.decoder.bits / 8 + tokens * 2 * tile.depth) / COPIED_BYTES
    each = costs.smooth_max(issuing, multiplying) + loading  # the same warps do both, in step
    floor = costs.memory_time(float(problem.traffic()), target)
    start = costs.LAUNCH + START[tile.blocks]
    return start + costs.smooth_max(turns * steps * each / costs.CLOCK, floor)
