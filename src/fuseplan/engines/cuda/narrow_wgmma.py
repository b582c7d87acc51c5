"""cuda.wgmma.narrow: products with weights of 4 or 8 bits, on Hopper. See narrow_wgmma.cuh."""

import functools
import math
from typing import NamedTuple

from fuseplan.engines.contract import SPLITS, Config
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper
from fuseplan.engines.cuda.narrow import INSTRUCTIONS, NarrowEngine, add_weights, token_counts
from fuseplan.engines.cuda.narrow_forms import NarrowForm, Weights
from fuseplan.engines.cuda.source import BLOCK_RESERVE, Launch
from fuseplan.fusion.contractions import exchanged
from fuseplan.fusion.problems import Body, Contraction
from fuseplan.layout import ceil_div
from fuseplan.runtime.steps import Step, Target
from fuseplan.symbolic import minimum

FEWEST_STAGES, MOST_STAGES, PREFETCHED = 3, 8, 4
SHAPES = ((1, 2), (2, 1))  # a block's consumers, and the blocks on a multiprocessor
START = {1: 1.6e-6, 2: 1e-6}  # seconds, by those blocks; small ones let the next kernel in early
STALLS = {1: 1.9, 2: 1.55}  # the time over that of its instructions, by the busy consumers


class NarrowTile(NamedTuple):
    """Its fields are the knobs."""

    rows: int  # tokens
    consumers: int
    blocks: int

    @property
    def columns(self) -> int:
        return 64 * self.consumers

    @property
    def fixed_bytes(self) -> int:
        return hopper.OVERHEAD + 4 * self.consumers * epilogue.staging_bytes(self.rows)

    def stage_bytes(self, form: NarrowForm) -> int:
        return self.columns * hopper.ROW_BYTES + self.rows * 2 * _stage_k(form)

    def stages(self, form: NarrowForm, target: Target) -> int:
        room = (target.shared_memory + BLOCK_RESERVE) // self.blocks - BLOCK_RESERVE
        return min(MOST_STAGES, (room - self.fixed_bytes) // self.stage_bytes(form))

    def fits(self, form: NarrowForm, target: Target) -> bool:
        return self.stages(form, target) >= FEWEST_STAGES

    def counts(self, problem: Contraction) -> tuple[int, int]:
        """Of tiles, along the tokens and along the weights' rows."""
        return ceil_div(problem.m, self.rows), ceil_div(problem.n, self.columns)


class WgmmaNarrow(NarrowEngine):
    name = "cuda.wgmma.narrow"

    def own_configs(
        self, problem: Contraction, form: NarrowForm, target: Target
    ) -> list[Config] | str:
        if reason := hopper.objection(problem, target):
            return reason
        tiles = (NarrowTile(m, *each) for m in token_counts(problem, fewest=16) for each in SHAPES)
        found = []
        for tile in (each for each in tiles if each.fits(form, target)):
            count = math.prod(tile.counts(problem))
            slots, steps = target.cores * 2 // tile.consumers, ceil_div(problem.k, _stage_k(form))
            wanted = epilogue.split_counts(problem, count, slots, parts=2)[-1]
            for splits in {1, int(ceil_div(steps, ceil_div(steps, wanted)))}:
                seconds = _seconds(problem, form, tile, splits, target)
                size = epilogue.partial_bytes(problem, splits)
                found.append(Config(tile._asdict() | {SPLITS: splits}, seconds, workspace=size))
        return found

    def own_steps(
        self, problem: Contraction, form: NarrowForm, config: Config, target: Target, workspace: int
    ) -> list[Step]:
        tile, splits = (
            NarrowTile(*(config.knobs[x] for x in NarrowTile._fields)),
            config.knobs[SPLITS],
        )
        step = functools.partial(_step, problem, form, tile, splits, target)
        return epilogue.split_k_steps(exchanged(problem), splits, target, workspace, step)


def _stage_k(form: NarrowForm) -> int:
    return 8 * hopper.ROW_BYTES // form.decoder.bits


def _step(
    problem: Contraction,
    form: NarrowForm,
    tile: NarrowTile,
    splits: int,
    target: Target,
    body: Body,
) -> Step:
    """The body runs over the transposed result."""
    stages, steps = tile.stages(form, target), ceil_div(problem.k, splits * _stage_k(form))
    launch = Launch(
        TOKENS=tile.rows,
        CONSUMERS=tile.consumers,
        BLOCKS_PER_SM=tile.blocks,
        STAGES=stages,
    )
    # The TMA is slow to fill tokens that do not exist, and their results are never stored.
    tokens, unused = minimum(tile.rows, problem.m), [(1, 0), (1, 0)]
    w_axes = [(problem.k * form.decoder.bits // 8, 1), (problem.n, form.codes.strides[0]), *unused]
    x_axes = [(problem.k, 1), (problem.m, problem.a.strides[0]), *unused]
    w_box = (hopper.ROW_BYTES, tile.columns, 1, 1)
    launch.field("TensorMap", "w", hopper.tensor_map(form.codes, w_axes, w_box))
    launch.field("TensorMap", "x", hopper.tensor_map(problem.a, x_axes, (64, tokens, 1, 1)))
    token_tiles, row_tiles = tile.counts(problem)
    tiles = token_tiles * row_tiles * splits
    launch.numbers(
        m=problem.n,
        tiles=tiles,
        steps=steps,
        prefetched=minimum(steps, PREFETCHED),
        stage_bytes=math.prod(w_box) + tokens * 2 * _stage_k(form),
    )
    launch.divisors(token_tiles=token_tiles, row_tiles=row_tiles)
    transposed = exchanged(problem)
    epilogue.add_epilogue(launch, transposed, body, (0,), splits, run=problem.n)
    epilogue.add_fragments(launch, transposed, tile.rows)
    parts = (
        "cluster.cuh",
        "hopper.cuh",
        hopper.wgmma_from_registers(problem.a.dtype, tile.rows, b_k_major=True),
        "Params",
        *add_weights(launch, problem, form),
        evaluate.epilogue(body.program),
        "fragment.cuh",
        "narrow_wgmma.cuh",
    )
    blocks = minimum(tiles, target.cores * tile.blocks)
    shared = tile.fixed_bytes + stages * tile.stage_bytes(form)
    return launch.step(WgmmaNarrow.name, parts, blocks, 128 * tile.consumers + 32, shared)


def _seconds(
    problem: Contraction, form: NarrowForm, tile: NarrowTile, splits: int, target: Target
) -> float:
    count = float(math.prod(tile.counts(problem))) * splits
    turns, depth = math.ceil(count / target.cores), _stage_k(form)
    issuing = tile.columns * depth * (INSTRUCTIONS[form.weights] + tile.rows / 128) / 128
    multiplying = tile.consumers * depth / 16 * hopper.wgmma_cycles(tile.rows)
    multiplying *= 2 if form.weights is Weights.AFFINE else 1
    each = costs.smooth_max(issuing, multiplying) * STALLS[min(turns, tile.blocks) * tile.consumers]
    cycles = turns * math.ceil(float(problem.k) / splits / depth) * each
    floor = costs.memory_time(float(problem.traffic()), target)
    joining = epilogue.join_time(problem, splits, target)
    start = costs.LAUNCH + START[tile.blocks]
    return start + costs.smooth_max(cycles / costs.CLOCK, floor) + joining
