"""cuda.wgmma.attention: attention and its gradients on Hopper. See attention_wgmma.cuh."""

import math

from fuseplan.engines.cuda import costs, epilogue, hopper
from fuseplan.engines.cuda.attention import AttentionEngine, AttentionTile, Form, shared_parts
from fuseplan.engines.cuda.source import Launch
from fuseplan.layout import round_up
from fuseplan.runtime.steps import Step, Target, TensorMap
from fuseplan.symbolic import minimum

STEPS = (128, 112, 96, 80, 64, 48, 32)
MOST_HELD = {2: 200, 3: 132}  # registers for sums and scores, by the number of consumers
FEWEST_STAGES, MOST_STAGES = 4, 8
TIGHT_STEPS = (80, 112)  # for one or two steps that would be far from full
RAGGED_ROW = 4.5  # cycles that the TMA takes for a row of a slab, if heads start within lines
FP8_SOFTMAX = {128: 1.6, 192: 1.2}  # its packing takes longer, and two consumers cannot hide that
SMALLEST_BOX = 8  # rows, after which the swizzle repeats


class WgmmaAttention(AttentionEngine):
    name, folds, stages = "cuda.wgmma.attention", False, True
    features = AttentionEngine.features | {"fp8"}

    def tiles(self, form: Form, target: Target) -> list[AttentionTile] | str:
        if target.arch != "sm_90":
            return f"it needs sm_90, and the target is {target.arch}"
        if _box(form, STEPS[0]) < SMALLEST_BOX:
            return f"it takes pages of a multiple of {SMALLEST_BOX} keys"
        if form.value_dtype.is_fp8 and (form.ends[1] or form.problem.has("factor")):
            return "it takes a v of FP8 with whole sequences of keys and no dropout only"
        found, steps = [], [n for n in STEPS if n * form.value_dtype.size % 32 == 0]
        for consumers, most in MOST_HELD.items():
            tiles = (AttentionTile(64 * consumers, n, hopper.threads(consumers), 1) for n in steps)
            # For each streamed position.
            held = 1 if form.adds_ds else 0.5 + form.value_dtype.size / 8
            fitting = (x for x in tiles if form.accumulators + held * x.step <= most)
            usable = [x for x in fitting if _stages(form, x, 1, target) >= FEWEST_STAGES]
            found += [_tightest(form, usable)] if usable else []
        return [tile for tile in found if tile is found[0] or tile.step >= 64]

    def cycles(self, form: Form, tile: AttentionTile, steps: float, busy: int) -> float:
        scores = tile.own * tile.step
        narrow = (form.size, form.problem.dtype), (form.value_size, form.value_dtype)
        depth = form.problem.depth - sum(size / 2 for size, dtype in narrow if dtype.is_fp8)
        multiplying = scores * depth / 2048 * max(1, 0.75 + 20 / tile.step)
        rest = scores * max(form.instructions() / 128, 1 / 16)
        rest *= FP8_SOFTMAX[tile.own] if form.value_dtype.is_fp8 else 1
        computing = costs.smooth_max(float(multiplying), rest, 2 if tile.own == 128 else 3)
        sizes = (float(form.problem.size), float(form.problem.value_size))
        loading = tile.step * sum(RAGGED_ROW * math.ceil(x / 64) for x in sizes if x % 32)
        return steps * max(computing, loading) + 1500 + 8 * form.columns

    def launch(self, form: Form, tile: AttentionTile, target: Target) -> Launch:
        problem, box, own_stages = (
            form.problem,
            _box(form, tile.step),
            _own_stages(form, tile, target),
        )
        launch = Launch(
            CONSUMERS=tile.own // 64,
            STAGES=_stages(form, tile, own_stages, target),
            OWN_STAGES=own_stages,
            BOX=box,
            KEY_BYTES=problem.dtype.size,
        )
        operands = [problem.operand(name) for name in form.operands]
        heights = zip(form.operands, (box, box, tile.own, tile.own), strict=False)
        maps = [_tensor_map(form, name, rows) for name, rows in heights]
        launch.array("TensorMap", "maps", maps)
        launch.numbers(
            by_batch=[int(x.strides[0] != 0) for x, _ in operands],
            by_head=[int(x.strides[1] != 0) for x, _ in operands],
        )
        return launch

    def step(
        self, launch: Launch, form: Form, tile: AttentionTile, tiles: int, target: Target
    ) -> Step:
        problem, own_stages = form.problem, _own_stages(form, tile, target)
        stages = _stages(form, tile, own_stages, target)
        launch.numbers(tiles=tiles)
        parts = (
            "cluster.cuh",
            "hopper.cuh",
            hopper.wgmma(problem.dtype, tile.step, b_dtype=problem.operand("k")[0].dtype),
            hopper.wgmma_from_registers(form.value_dtype, form.columns, b_k_major=False),
            *shared_parts(problem),
            "attention_wgmma.cuh",
        )
        shared = _fixed_bytes(form, tile, own_stages) + stages * _stage_bytes(form, tile)
        return launch.step(self.name, parts, minimum(tiles, target.cores), tile.threads, shared)


def _tensor_map(form: Form, name: str, rows: int) -> TensorMap:
    access, shape = form.problem.operand(name)
    channels, positions, *outer = [*zip(shape, access.strides, strict=True)][::-1]
    if form.run(name) == -2:
        box = (hopper.ROW_BYTES, form.columns, 1, 1)
        return hopper.tensor_map(access, [positions, channels, *outer], box)
    box = (hopper.ROW_BYTES // access.dtype.size, rows, 1, 1)
    return hopper.tensor_map(access, [channels, positions, *outer], box)


def _row_bytes(form: Form) -> tuple[int, int]:
    """For each position of the first and of the second operands, in shared memory."""
    first = round_up(form.size * form.problem.dtype.size, hopper.ROW_BYTES)
    return first, form.value_size if form.value_dtype.is_fp8 else 2 * round_up(form.value_size, 64)


def _tightest(form: Form, tiles: list[AttentionTile]) -> AttentionTile:
    """The first, unless shorter steps are as few."""
    usual, length = tiles[0], form.streamed_length
    count = 1 if length <= usual.step else 2
    tight = (x for x in tiles[::-1] if x.step in TIGHT_STEPS and length <= count * x.step)
    return next(tight, usual)


def _box(form: Form, step: int) -> int:
    """The rows of one load, which lie in one page."""
    return (
        math.gcd(int(form.problem.key_shape[2]), step) if form.problem.has("page_table") else step
    )


def _fixed_bytes(form: Form, tile: AttentionTile, own_stages: int) -> int:
    first, second = _row_bytes(form)
    staging = tile.own // 16 * epilogue.staging_bytes(form.columns)
    rows, columns = (tile.step, 16) if form.problem.is_by_keys else (16, tile.step)
    staging += form.stages_bias * tile.own // 16 * rows * (2 * columns + 16)
    return hopper.OVERHEAD + own_stages * tile.own * (first + form.adds_ds * second) + staging


def _stage_bytes(form: Form, tile: AttentionTile) -> int:
    statistics = 8 * form.problem.is_by_keys
    first, second = _row_bytes(form)
    positions = hopper.ROW_BYTES if form.value_dtype.is_fp8 else tile.step
    return max(tile.step * first, positions * second) + tile.step * statistics


def _own_stages(form: Form, tile: AttentionTile, target: Target) -> int:
    return 2 if _stages(form, tile, 2, target) >= FEWEST_STAGES else 1


def _stages(form: Form, tile: AttentionTile, own_stages: int, target: Target) -> int:
    room = target.shared_memory - _fixed_bytes(form, tile, own_stages)
    return min(MOST_STAGES, room // _stage_bytes(form, tile))
