"""cuda.mma.attention: attention and its gradients from sm_80 on, and for few queries on Hopper too.
See attention_mma.cuh."""

from fuseplan.engines.cuda import costs
from fuseplan.engines.cuda.attention import (
    AttentionEngine,
    AttentionTile,
    Form,
    add_array,
    shared_parts,
)
from fuseplan.engines.cuda.source import BLOCK_RESERVE, Launch
from fuseplan.layout import round_up
from fuseplan.runtime.steps import Step, Target

SHAPES = ((128, 128), (64, 128), (128, 256))  # a tile's own rows, and its threads
STEPS = (64, 32, 16)
STAGES = 2
MOST_HELD = 192  # registers for sums and scores
REGISTERS = 1 << 16  # of a multiprocessor


class MmaAttention(AttentionEngine):
    name, folds, stages = "cuda.mma.attention", True, False

    def tiles(self, form: Form, target: Target) -> list[AttentionTile] | str:
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        found = []
        for own, threads in SHAPES:
            tiles = (_resident(form, AttentionTile(own, n, threads, 0), target) for n in STEPS)
            found += [tile for tile in tiles if tile.blocks][:1]
        return [tile for tile in found if tile.step > 16] or found

    def cycles(self, form: Form, tile: AttentionTile, steps: float, busy: int) -> float:
        rows = float(form.rows)
        warp_rows = 32 * tile.own // tile.threads
        warps = min(tile.threads // 32, round_up(int(min(rows, tile.own)), warp_rows) // warp_rows)
        each = warp_rows * tile.step  # scores of a warp
        multiplying = each * float(form.problem.depth) / 1300 * (1.35 if warp_rows == 16 else 1)
        rest = each * form.instructions() / 128
        # A warp alone has one of the four schedulers, and nothing to hide its latency.
        step = max(busy * warps * costs.smooth_max(multiplying, rest, 2), 4 * (multiplying + rest))
        return steps * (step + 150) + 2500

    def launch(self, form: Form, tile: AttentionTile, target: Target) -> Launch:
        problem = form.problem
        launch = Launch(
            THREADS=tile.threads,
            BLOCKS_PER_SM=tile.blocks,
            WARP_TILES=2 * tile.own // tile.threads,
            STAGES=STAGES,
            WHOLE_VECTORS=problem.size % 8 == problem.value_size % 8 == 0,
        )
        names = (*form.operands, form.own[0])[:4]  # the last stands in for one that is not read
        for field, name in zip(("first", "second", "own_first", "own_second"), names, strict=True):
            add_array(launch, problem, field, name)
        launch.numbers(size=problem.size, value_size=problem.value_size)
        return launch

    def step(
        self, launch: Launch, form: Form, tile: AttentionTile, tiles: int, target: Target
    ) -> Step:
        parts = (*shared_parts(form.problem), "mma_sync.cuh", "attention_mma.cuh")
        return launch.step(self.name, parts, tiles, tile.threads, _shared_bytes(form, tile))


def _shared_bytes(form: Form, tile: AttentionTile) -> int:
    first, second = 2 * form.size + 16, 2 * form.value_size + 16
    stage = tile.step * (first + second + 8 * form.problem.is_by_keys)
    return max(STAGES * stage + tile.own * (first + form.adds_ds * second), 64 * tile.threads)


def _resident(form: Form, tile: AttentionTile, target: Target) -> AttentionTile:
    """With the number of blocks that fit, which may be 0."""
    scores = tile.step * (1 + form.adds_ds) // 2
    held = (form.accumulators + scores) * 2 * tile.own // tile.threads
    if held + 16 * form.adds_ds > MOST_HELD:
        return tile
    by_memory = (target.shared_memory + BLOCK_RESERVE) // (
        _shared_bytes(form, tile) + BLOCK_RESERVE
    )
    return tile._replace(blocks=min(by_memory, REGISTERS // (tile.threads * min(held + 64, 256))))
