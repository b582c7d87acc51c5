"""cuda.narrow: products with weights of 4 or 8 bits. See narrow.cuh."""

import math
from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.narrow_forms import NarrowForm, Weights, form_of
from fuseplan.engines.cuda.source import BLOCK_RESERVE, NOTES, Launch, mode_of
from fuseplan.engines.programs import Mode
from fuseplan.fusion.contractions import exchanged
from fuseplan.fusion.problems import Access, Contraction, Problem
from fuseplan.layout import ceil_div, common_power_of_two
from fuseplan.runtime.steps import Step, Target

CHUNK, SHORTEST_SPAN = 128, 32  # of K
FEWEST_STAGES, MOST_STAGES = 3, 6
TOKENS = (8, 16, 32, 64)
# A block's warps along N and along K, and the blocks on a multiprocessor.
SHAPES = ((4, 4, 1), (4, 2, 1), (4, 2, 2), (2, 4, 1), (2, 4, 2), (1, 8, 1), (4, 1, 2), (2, 2, 2))
# For one weight.
INSTRUCTIONS = {Weights.PLAIN: 2.2, Weights.SCALED: 2.4, Weights.AFFINE: 2.6, Weights.FORMULA: 7}
MMA_CYCLES, L2_BYTES = 1.5, 36  # a multiprocessor's; the bytes are those of a cycle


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


class Narrow(Engine):
    name, device, notes = "cuda.narrow", "cuda", NOTES | epilogue.TENSOR_CORE
    features, is_symbolic = programs.FEATURES | {"prologues"}, True

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        if not isinstance(given, Contraction) or len(given.prologues) != 1 or given.batch:
            return "it takes a matrix of narrow weights only"
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        if not given.a.dtype.is_half:
            return f"it takes float16 and bfloat16, not {given.a.dtype}"
        problem, form = _with_weights_as_b(given), form_of(given.prologues[0])
        if isinstance(form, str):
            return form
        if common_power_of_two(CHUNK, form.group) < SHORTEST_SPAN:
            return f"it takes K, and groups along it, in multiples of {SHORTEST_SPAN}"
        if any(x.run_alignment(-1) < 16 for x in (problem.a, form.codes)):
            return "it takes rows along K that are aligned to 16 bytes"
        if problem.k > epilogue.LONGEST_SUM:
            return f"it adds at most {epilogue.LONGEST_SUM:,} products in one accumulator"
        tokens = [count for count in TOKENS if count == 8 or count < 2 * problem.m][-2:]
        tiles = (NarrowTile(m, 32 * n, CHUNK * k, each) for m in tokens for n, k, each in SHAPES)
        fitting = (tile for tile in tiles if tile.fits(form.decoder.bits, target))
        return [Config(tile._asdict(), _seconds(problem, form, tile, target)) for tile in fitting]

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(given, Contraction)
        problem, form = _with_weights_as_b(given), form_of(given.prologues[0])
        assert isinstance(form, NarrowForm)
        tile, decoder = NarrowTile(*(config.knobs[x] for x in NarrowTile._fields)), form.decoder
        stages, token_tiles = tile.stages(decoder.bits, target), ceil_div(problem.m, tile.rows)
        launch = Launch(
            TOKENS=tile.rows,
            WARPS_N=tile.columns // 32,
            WARPS_K=tile.depth // CHUNK,
            BLOCKS_PER_SM=tile.blocks,
            STAGES=stages,
            CODE=decoder.code,
            FLIP=decoder.flip,
            HIGH_FIRST=decoder.is_high_first,
            WEIGHTS=form.weights,
            SPAN=common_power_of_two(CHUNK, form.group),
            N_AXES=len(form.n_axes),
            K_AXES=len(form.k_axes),
        )
        _add_matrix(launch, "x", problem.a)
        _add_matrix(launch, "w", form.codes)
        launch.numbers(m=problem.m, n=problem.n, k=problem.k, early_blocks=target.cores)
        launch.divisors(
            token_tiles=token_tiles, n_axes=form.n_axes, k_axes=form.k_axes, group=form.group
        )
        modes = [Mode.STRIDED] * len(form.formulas.inputs)
        launch.operands(form.formulas, form.n_axes + form.k_axes, modes, prefix="weights_")
        body = problem.body
        launch.body(body, problem.shape, [mode_of(access, -1, 4) for access in body.accesses])
        parts = (
            f"using Stored = {STORED_TYPES[problem.a.dtype]};",
            "Params",
            evaluate.pointwise(body.program),
            evaluate.formulas(form.formulas.program, ("weight", "offset"), "weights_"),
            "rectangle.cuh",
            "cp_async.cuh",
            "mma_sync.cuh",
            "narrow_codes.cuh",
            "narrow.cuh",
        )
        totals = 4 * tile.depth // CHUNK * tile.rows * (tile.columns + 4)
        shared = max(stages * tile.stage_bytes(decoder.bits), totals)
        blocks = token_tiles * ceil_div(problem.n, tile.columns)
        return [launch.step(self.name, parts, blocks, tile.threads, shared)]


def _with_weights_as_b(problem: Contraction) -> Contraction:
    return problem if problem.prologue(problem.b) else exchanged(problem)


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
    loading = tile.stage_bytes(form.decoder.bits) / L2_BYTES
    each = costs.smooth_max(costs.smooth_max(issuing, multiplying), loading)
    floor = costs.memory_time(float(problem.traffic()), target)
    return costs.LAUNCH + costs.smooth_max(turns * (steps * each + 1000) / costs.CLOCK, floor)
