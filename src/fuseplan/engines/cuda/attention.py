"""What the two attention engines share. See attention_tiles.cuh and attention_scores.cuh."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from fuseplan.dtypes import E4M3, FLOAT32, INT32
from fuseplan.engines import programs
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.reduce import reduction_step, short_step
from fuseplan.engines.cuda.source import NOTES, Launch, mode_of
from fuseplan.engines.programs import Mode
from fuseplan.fusion.problems import POSITION, Access, Attention, Instruction, Problem, Reduction
from fuseplan.fusion.rewrite import split_attention
from fuseplan.graph.attention.patterns import LARGEST_HEAD
from fuseplan.layout import Strides, ceil_div, round_up
from fuseplan.runtime.steps import Address, Step, Target
from fuseplan.symbolic import maximum, minimum

CACHED_BYTES = 24 << 20  # of what a swizzle group streams
FEWEST_SORTED = 512  # of its tiles; fewer would not go evenly among the multiprocessors
FEWEST_INSPECTED = 3  # steps; with fewer, looking for empty ones costs more than they do
LEAST_INSPECTED = 16 << 20  # bytes; few queries would read fewer in the time of a launch
FEWEST_READERS = 4  # heads or sequences that share a bias, for a copy of it to pay
SHORTEST_SPLIT = 256  # streamed positions
ENDS = {"": 0, "lengths": 1, "offsets": 2}
ROUGH = ("score", "slope")  # the formulas that end in 16-bit probabilities, or their gradients
# What one that a problem lacks gives for two scores.
NEUTRAL = {
    "keeps": "Array<bool, 2>{true, true}",
    "score": "Array<float, 2>{accum[0], accum[1]}",
    "slope": "Array<float, 2>{1, 1}",
    "factor": "Array<float, 2>{1, 1}",
}


class AttentionTile(NamedTuple):
    own: int
    step: int
    threads: int
    blocks: int  # on a multiprocessor

    def knobs(self) -> dict[str, int]:
        return {"rows": self.own, "columns": self.step, "threads": self.threads}


class Form:
    """A problem in the terms of a kernel. With `folds`, a group's heads share a tile. With
    `stages`, a bias may pass through shared memory."""

    def __init__(self, problem: Attention, folds: bool, stages: bool) -> None:
        self.problem, by_keys = problem, problem.is_by_keys
        self.sequences, heads, queries, keys = problem.space
        self.is_backward = problem.results != ("y",)
        self.adds_ds = problem.results[0] in ("dq", "dk")
        self.adds_p = problem.results[-1] in ("y", "dv")
        self.own, self.streamed = (
            (("k", "v"), ("q", "dy")) if by_keys else (("q", "dy"), ("k", "v"))
        )
        self.own_length, self.streamed_length = (keys, queries) if by_keys else (queries, keys)
        self.folds = folds and not by_keys and problem.group > 1
        self.own_heads = problem.key_shape[1] if by_keys or self.folds else heads
        self.ends = [self._ends("q"), self._ends("kv")]
        self.is_packed = self.ends[by_keys] == "offsets"
        self.size, self.value_size, self.columns = (
            int(round_up(size, 16)) for size in (problem.size, problem.value_size, problem.n)
        )
        self.size = round_up(self.size, 32 // problem.dtype.size)
        self.value_dtype = problem.operand("v")[0].dtype
        self.stages_bias = stages and self._may_stage_bias()

    def _ends(self, side: str) -> str:
        return next((kind for kind in ENDS if self.problem.has(f"{side}_{kind}")), "")

    def _may_stage_bias(self) -> bool:
        """Only the score may read it, and each step's keys must start at an aligned place."""
        problem = self.problem
        if problem.bias is None or self.ends[1] == "offsets":
            return False
        if problem.bias in self._loads([name for name in problem.formulas if name not in ROUGH]):
            return False
        bias, space = problem.operand("bias")
        readers = math.prod(n for n, stride in zip(space, bias.strides, strict=True) if not stride)
        return readers >= FEWEST_READERS or hopper.is_mappable(bias, space, -1, 2)

    def _needed(self, formulas: Sequence[str]) -> list[Instruction]:
        program = self.problem.scoring.program
        roots = dict(zip(self.problem.formulas, program.results, strict=True))
        indices = programs.needed(program, [roots[name] for name in formulas])
        return [program.instructions[index] for index in indices]

    def _loads(self, formulas: Sequence[str]) -> list[int]:
        return [step.value for step in self._needed(formulas) if step.op == "load"]

    @property
    def operands(self) -> tuple[str, ...]:
        return *self.streamed, *self.own[: 1 + self.adds_ds]

    @property
    def copies(self) -> dict[str, Strides]:
        """Each operand must lie in aligned runs."""
        names = (*self.operands, *["bias"] * self.stages_bias)
        found = {name: (*self.problem.operand(name), self.run(name), 2) for name in names}
        lacking = (name for name in found if not hopper.is_mappable(*found[name]))
        return {name: hopper.mappable_strides(*found[name]) for name in lacking}

    def run(self, name: str) -> int:
        """Its axis. Tensor cores cannot transpose FP8, so such a v runs along its keys."""
        return -2 if name == "v" and self.value_dtype.is_fp8 else -1

    @property
    def notes(self) -> frozenset[str]:
        sums_long = self.problem.dtype.is_fp8 and self.size > hopper.ROW_BYTES
        is_reduced = sums_long or self.value_dtype.is_fp8
        return frozenset({"reduced_precision_reduction"} if is_reduced else ())

    @property
    def accumulators(self) -> int:
        """For a thread's 16 rows."""
        return len(self.problem.results) * self.columns // 2

    @property
    def rows(self) -> int:
        """Of a head."""
        return self.own_length * (self.problem.group if self.folds else 1)

    def slots(self, tile: AttentionTile) -> int:
        """The tiles of a head."""
        rows = self.rows
        return rows // tile.own + self.sequences if self.is_packed else ceil_div(rows, tile.own)

    @property
    def all_heads(self) -> int:
        return self.own_heads * (1 if self.is_packed else self.sequences)

    def tiles(self, tile: AttentionTile) -> int:
        return self.all_heads * self.slots(tile)

    def steps(self, tile: AttentionTile) -> float:
        """Of an average tile."""
        problem, length = self.problem, float(self.streamed_length)
        density = problem.density * (0.5 if problem.has("keeps") else 1)  # most masks are causal
        seen = length * density * (float(self.sequences) if self.is_packed else 1)
        has_edges = density < 0.999
        steps = min(
            seen / tile.step + has_edges * tile.own / tile.step, math.ceil(length / tile.step)
        )
        steps = steps if has_edges else math.ceil(length / tile.step)
        return max(1, steps) * (float(problem.group) if problem.is_by_keys else 1)

    def most_steps(self, tile: AttentionTile) -> float:
        """Of any tile. Every query of a causal group sees the first keys."""
        problem = self.problem
        if not problem.is_by_keys or problem.band[0] is not None or self.is_packed:
            return self.steps(tile)
        return math.ceil(float(self.streamed_length) / tile.step) * float(problem.group)

    def instructions(self) -> float:
        """About how many a score takes, besides the matmuls."""
        steps = self._needed([name for name in self.problem.formulas if name != "keeps"])
        return 5 + sum(1 + epilogue.SLOW_OPS.get(x.op, 0) for x in steps if x.op != "number")

    def mask_sizes(self, tile: AttentionTile) -> tuple[int, ...]:
        """The sequences, heads, slots and steps that are inspected first; or ()."""
        problem = self.problem
        if not problem.has("keeps") or self.streamed_length <= (FEWEST_INSPECTED - 1) * tile.step:
            return ()
        streamed = self.sequences * self.own_heads * self.streamed_length * 2 * problem.depth
        if self.rows <= 16 and streamed < LEAST_INSPECTED:
            return ()
        loads = [problem.scoring.inputs[number] for number in self._loads(["keeps"])]
        by_sequence, by_head = (any(x.strides[axis] for x in loads) for axis in (0, 1))
        sequences = self.sequences if (by_sequence or any(self.ends)) and not self.is_packed else 1
        heads = problem.space[1] if problem.is_by_keys else self.own_heads
        length = ceil_div(self.streamed_length, tile.step)
        return sequences, heads if by_head else 1, self.slots(tile), length

    def bit_bytes(self, tile: AttentionTile) -> int:
        """Of the inspected mask; or 0, where that would not stay small beside the operands."""
        sizes = self.mask_sizes(tile)
        size = math.prod(sizes) * 2 * tile.own * 8
        return size if sizes and 2 * size <= self.problem.traffic() else 0


class AttentionEngine(Engine):
    device, notes, is_symbolic = "cuda", NOTES | epilogue.TENSOR_CORE, True
    features = programs.FEATURES | {"attention"}
    folds: bool
    stages: bool

    @abstractmethod
    def tiles(self, form: Form, target: Target) -> list[AttentionTile] | str: ...

    @abstractmethod
    def cycles(self, form: Form, tile: AttentionTile, steps: float, busy: int) -> float:
        """Of a tile with so many steps, while its multiprocessor works on `busy` tiles."""

    @abstractmethod
    def launch(self, form: Form, tile: AttentionTile, target: Target) -> Launch:
        """With the kernel's own constants, and its q, k, v and dy."""

    @abstractmethod
    def step(
        self, launch: Launch, form: Form, tile: AttentionTile, tiles: int, target: Target
    ) -> Step: ...

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Attention):
            return "it takes attention only"
        if problem.dtype.size > 2:
            return f"it takes float16 and bfloat16, not {problem.dtype}"
        if max(problem.size, problem.value_size) > LARGEST_HEAD:
            return f"it takes heads of up to {LARGEST_HEAD} channels"
        if problem.space[2] * problem.group >= 2**30:
            return "a group of heads has too many queries"
        form = Form(problem, self.folds, self.stages)
        tiles = self.tiles(form, target)
        if isinstance(tiles, str):
            return tiles
        found, copies = [], form.copies
        for tile in tiles:
            for splits in _split_counts(form, tile, target):
                size = _mask_bytes(form, tile) + _partial_bytes(problem, splits)
                seconds = self._seconds(form, tile, splits, target)
                found.append(
                    Config(tile.knobs() | {SPLITS: splits}, seconds, form.notes, size, copies)
                )
        return found or "its tiles do not fit in a multiprocessor"

    def _seconds(self, form: Form, tile: AttentionTile, splits: int, target: Target) -> float:
        count = float(form.tiles(tile) * splits) / target.cores
        busy = min(math.ceil(count), tile.blocks)
        turns = math.ceil(count / busy) if count < 4 * busy else count / busy + 0.5
        cycles = turns * self.cycles(form, tile, form.steps(tile) / splits, busy)
        cycles = max(cycles, self.cycles(form, tile, form.most_steps(tile) / splits, 1))
        traffic = float(form.problem.traffic()) + 2 * float(_partial_bytes(form.problem, splits))
        floor = costs.memory_time(traffic, target) / min(1, 0.2 + count)
        launches = 1 + (splits > 1) + 2 * bool(form.mask_sizes(tile))
        return launches * costs.LAUNCH + costs.smooth_max(cycles / costs.CLOCK, floor)

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Attention)
        form, splits = Form(problem, self.folds, self.stages), config.knobs[SPLITS]
        tiles = self.tiles(form, target)
        assert not isinstance(tiles, str)
        tile = next(each for each in tiles if each.knobs().items() <= config.knobs.items())
        masks, joins = Address(workspace, _partial_bytes(problem, splits)), []
        inspection, bit_bytes = _inspection(form, tile, masks), form.bit_bytes(tile)
        if splits > 1:
            first, join = split_attention(problem, splits, workspace)
            form = Form(first, self.folds, self.stages)
            joins = [short_step(join) if _is_short(join) else reduction_step(join, target)]
        launch = self.launch(form, tile, target)
        _add_tiles(launch, form, tile, splits, masks, bit_bytes)
        _add_results(launch, form, splits)
        main = self.step(launch, form, tile, form.tiles(tile) * splits, target)
        return [*inspection, main, *joins]


def _is_short(join: Reduction) -> bool:
    """Decoding has few results and many splits, so a thread that took them in turn would wait."""
    return join.length >= 8 and join.rows * 32 <= 1 << 18


def _split_counts(form: Form, tile: AttentionTile, target: Target) -> list[int]:
    """1, and those that fill one wave or two."""
    slots, tiles = target.cores * tile.blocks, form.tiles(tile)
    if tiles > slots:
        return [1]
    most = form.streamed_length // SHORTEST_SPLIT
    counts = (minimum(waves * slots // tiles, most) for waves in (1, 2, 3))
    return [1, *dict.fromkeys(int(count) for count in counts if count > 1)]


def _partial_bytes(problem: Attention, splits: int) -> int:
    if splits == 1:
        return 0
    rows = math.prod(problem.shape[:3]) * (len(problem.results) * problem.n + 1)
    return round_up(splits * rows * FLOAT32.size, 16)


def _mask_bytes(form: Form, tile: AttentionTile) -> int:
    sizes = form.mask_sizes(tile)
    return form.bit_bytes(tile) + round_up(math.prod(sizes), 16) if sizes else 0


def _add_tiles(
    launch: Launch, form: Form, tile: AttentionTile, splits: int, masks: Address, bit_bytes: int
) -> None:
    """What attention_tiles.cuh and the formulas need."""
    problem, sizes = form.problem, form.mask_sizes(tile)
    sequences, _, queries, keys = problem.space
    launch.constants.update(
        OWN=tile.own,
        STEP=tile.step,
        BY_KEYS=problem.is_by_keys,
        FOLDS=form.folds,
        QUERY_ENDS=ENDS[form.ends[0]],
        KEY_ENDS=ENDS[form.ends[1]],
        HAS_KEEPS=problem.has("keeps"),
        HAS_BITS=bit_bytes > 0,
    )
    add_array(launch, problem, "query_ends", f"q_{form.ends[0]}")
    add_array(launch, problem, "key_ends", f"kv_{form.ends[1]}")
    left, right = (
        queries + keys if x is None else minimum(x, queries + keys) for x in problem.band[:2]
    )
    streamed = 2 * form.streamed_length * (problem.size + problem.value_size)
    streamed *= problem.group if problem.is_by_keys else 1
    sharers = 1 if problem.is_by_keys or form.folds else problem.group
    is_even = problem.band[:2] == (None, None) and not sizes
    wanted = maximum(
        sharers * (CACHED_BYTES // streamed), ceil_div(FEWEST_SORTED, form.slots(tile))
    )
    groups = ceil_div(form.all_heads, wanted)
    swizzle = sharers * (1 if is_even else ceil_div(form.all_heads, sharers * groups))
    launch.numbers(
        sequences=sequences,
        queries=queries,
        keys=keys,
        left=left,
        right=right,
        is_bottom_right=int(problem.band.is_bottom_right),
        slots=form.slots(tile),
        all_heads=form.all_heads,
        swizzle_group=swizzle,
        mask_steps=[
            math.prod(sizes[a + 1 :]) if sizes and (a == 2 or sizes[a] > 1) else 0 for a in range(3)
        ],
    )
    launch.divisors(
        group=problem.group,
        own_heads=form.own_heads,
        splits=splits,
        group_tiles=swizzle * form.slots(tile),
    )
    launch.field("u64*", "mask_bits", masks if sizes else 0)
    launch.field(
        "u8*", "step_kinds", masks._replace(offset=masks.offset + bit_bytes) if sizes else 0
    )
    launch.covers(math.prod(sizes))
    modes = [_mode(form, number) for number in range(len(problem.scoring.inputs))]
    launch.operands(problem.scoring, problem.space, modes, prefix="scoring_")


def _mode(form: Form, number: int) -> Mode:
    """Of an input of the formulas."""
    if form.stages_bias and number == form.problem.bias:
        return Mode.STAGED
    has_pairs = form.problem.space[3] % 2 == 0 and form.ends[1] != "offsets"
    return mode_of(form.problem.scoring.inputs[number], 3, 2) if has_pairs else Mode.STRIDED


def add_array(launch: Launch, problem: Attention, field: str, name: str) -> None:
    """One that the problem lacks is never read."""
    if problem.has(name):
        launch.operand(field, *problem.operand(name))
    else:
        launch.operand(field, Access(POSITION, INT32, 0, (0,) * 4), (1,) * 4, stored="float")


def _add_results(launch: Launch, form: Form, splits: int) -> None:
    """What attention_scores.cuh needs besides."""
    problem = form.problem
    launch.constants |= {
        "SIZE": form.size,
        "VALUE_SIZE": form.value_size,
        "COLUMNS": form.columns,
        "ACCUMULATORS_APART": form.columns // 2,
        "EPILOGUE_WIDTH": epilogue.widest_fragment(form.columns),
        "BACKWARD": form.is_backward,
        "ADDS_DS": form.adds_ds,
        "ADDS_P": form.adds_p,
        "PAGED": problem.has("page_table"),
        "IS_STRICT": problem.is_strict,
        "HAS_STAGED": form.stages_bias,
        **{f"HAS_{x.upper()}": problem.has(x) for x in ("score", "factor", "sinks", "lse")},
    }
    for name in ("lse", "delta", "sinks", "page_table"):
        add_array(launch, problem, name, name)
    add_array(launch, problem, "bias", "bias" if form.stages_bias else "")
    launch.numbers(result_heads=problem.shape[1], pages=problem.key_shape[0])
    launch.divisors(page_size=problem.key_shape[2])
    launch.covers(splits * math.prod(problem.shape))
    epilogue.add_epilogue(launch, problem, problem.body, range(3), splits)


def shared_parts(problem: Attention) -> tuple[str, ...]:
    """A kernel's files and generated code, up to its own."""
    stored = problem.operand("v")[0].dtype
    return (
        f"using Stored = {STORED_TYPES[E4M3 if stored.is_fp8 else stored]};  // the probabilities",
        "Params",
        evaluate.epilogue(problem.body.program),
        _formulas(problem),
        "fragment.cuh",
        "cp_async.cuh",
        "attention_tiles.cuh",
        "attention_matrix.cuh",
        "attention_scores.cuh",
    )


def _formulas(problem: Attention) -> str:
    own = evaluate.formulas(problem.scoring.program, problem.formulas, "scoring_", ROUGH)
    absent = (name for name in NEUTRAL if name not in problem.formulas)
    return "\n".join([own, *(evaluate.formula(x, [f"return {NEUTRAL[x]};"]) for x in absent)])


def _inspection(form: Form, tile: AttentionTile, masks: Address) -> list[Step]:
    sizes, problem = form.mask_sizes(tile), form.problem
    if not sizes:
        return []
    launch = Launch()
    _add_tiles(launch, form, tile, 1, masks, form.bit_bytes(tile))
    launch.divisors(mask_sizes=sizes)
    parts = ("Params", _formulas(problem), "attention_tiles.cuh", "attention_masks.cuh")
    return [launch.step("empty tiles", parts, math.prod(sizes), 2 * tile.own)]
