"""What cuda.depthwise and cuda.grouped share: they work from patches of an image in shared memory,
which hold all that a tile of positions reads. See patch_tiles.cuh."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue
from fuseplan.engines.cuda.patch_forms import PatchForm, add_operands, form_of, vector_width
from fuseplan.engines.cuda.reduce import reduction_step
from fuseplan.engines.cuda.source import BLOCK_RESERVE, Launch
from fuseplan.engines.programs import Mode
from fuseplan.fusion.describe import outermost_first
from fuseplan.fusion.problems import Contraction, Problem
from fuseplan.fusion.rewrite import split_contraction
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import Step, Target

SHORT_SIDES, LONG_SIDES = (8, 7, 5, 4), (16, 14, 12, 10)
MOST_THREADS, REGISTERS = 1536, 1 << 16  # of a multiprocessor


class PatchTile(NamedTuple):
    """Its fields are the knobs."""

    down: int
    across: int
    columns: int

    def spans(self, form: PatchForm) -> list[int]:
        """The patch's height and length."""
        pairs = zip(self[:2], form.windows, strict=True)
        return [(side - 1) * w.stride + (w.taps - 1) * w.dilation + 1 for side, w in pairs]

    def counts(self, form: PatchForm) -> list[int]:
        pairs = zip(self[:2], form.windows, strict=True)
        return [form.images, *(ceil_div(window.count, side) for side, window in pairs)]


class Layout(NamedTuple):
    """How a kernel takes on a tile."""

    channels: int  # that its columns read
    threads: int
    registers: int  # of a thread, roughly
    own_bytes: int  # of shared memory, besides the stages
    constants: Mapping[str, int]
    # The cycles that a tile takes of a multiprocessor's arithmetic, and of its shared memory.
    math: float
    shared: float


class PatchEngine(Engine):
    device, is_symbolic = "cuda", True

    @abstractmethod
    def slices(self, form: PatchForm) -> list[int] | str:
        """The numbers of columns that a block might take."""

    @abstractmethod
    def layout(self, form: PatchForm, tile: PatchTile) -> Layout: ...

    @abstractmethod
    def parts(self, launch: Launch, form: PatchForm, tile: PatchTile) -> tuple[str, ...]:
        """The kernel's own. It adds a forward convolution's epilogue to the launch."""

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        return self.configs_like(problem, target, {})

    def configs_like(
        self, problem: Problem, target: Target, knobs: Mapping[str, int]
    ) -> list[Config] | str:
        if not isinstance(problem, Contraction) or not problem.windows:
            return "it takes convolutions only"
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        if problem.channels > 64 and problem.images > 64:
            return "it takes up to 64 channels a group"
        form = form_of(problem)
        if isinstance(form, str):
            return form
        slices = self.slices(form)
        if isinstance(slices, str):
            return slices
        sides = [(knobs["down"], knobs["across"])] if knobs else _sides(form)
        found = []
        for tile in (PatchTile(*each, columns) for each in sides for columns in slices):
            grid = Grid(self, form, tile, target)
            if grid.fits():
                size = epilogue.partial_bytes(problem, grid.team) if form.is_gradient else 0
                found.append(Config(tile._asdict(), grid.seconds(), frozenset(), size, form.copies))
        return found or "its filter and patches do not fit in a multiprocessor"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        form = form_of(problem)
        assert isinstance(form, PatchForm) and not form.copies
        tile = PatchTile(*(config.knobs[name] for name in PatchTile._fields))
        grid = Grid(self, form, tile, target)
        launch, joins = grid.launch(), []
        parts = ["cp_async.cuh", "images.cuh", "Params", "patch_tiles.cuh"]
        if form.is_gradient:
            shape = form.problem.shape
            order = outermost_first(range(len(shape)), form.problem.body.outputs[0])
            stages = split_contraction(form.problem, grid.team, workspace, order)
            launch.body(stages.first, (grid.team, *shape), [Mode.STRIDED])
            parts.append("patch_gradients.cuh")
            joins.append(reduction_step(stages.second, target))
        parts += self.parts(launch, form, tile)
        blocks, threads = grid.team * grid.slices, grid.layout.threads
        return [launch.step(self.name, tuple(parts), blocks, threads, grid.shared_bytes), *joins]


def _sides(form: PatchForm) -> list[tuple[int, int]]:
    """A small, a middling and a large tile, each of the sides that overhang least."""
    height, length = (window.count for window in form.windows)
    if height == 1:
        return [(1, 64), (1, 128)] if length > 64 else [(1, 64)]

    def best(count: int, sides: tuple[int, ...]) -> int:
        return min(sides, key=lambda side: ceil_div(count, side) * (side + 1))

    low, narrow = best(height, SHORT_SIDES), best(length, SHORT_SIDES)
    wide = best(length, LONG_SIDES) if length > 8 else narrow
    tall = best(height, LONG_SIDES) if height > 8 else low
    return list(dict.fromkeys([(low, narrow), (low, wide), (tall, wide)]))


class Grid:
    """The blocks of a kernel. Those that take the same slice of the columns are a team."""

    def __init__(
        self, engine: PatchEngine, form: PatchForm, tile: PatchTile, target: Target
    ) -> None:
        self.form, self.tile, self.target = form, tile, target
        self.rates = costs.RATES[engine.name + " gradient" * form.is_gradient]
        self.has_tensor_cores = "tensor_core" in engine.notes
        self.layout = layout = engine.layout(form, tile)
        height, length = tile.spans(form)
        self.patches = {"a": (height, length, layout.channels)}
        self.patches |= {"b": tile} if form.is_gradient else {}
        stage = sum(self._patch_bytes(*sizes) for sizes in self.patches.values())
        self.shared_bytes = 2 * stage + layout.own_bytes
        self.resident = min(
            (target.shared_memory + BLOCK_RESERVE) // (self.shared_bytes + BLOCK_RESERVE),
            MOST_THREADS // round_up(layout.threads, 32),
            REGISTERS // layout.registers // round_up(layout.threads, 128),
        )
        self.slices = ceil_div(form.columns, tile.columns)
        self.tiles = math.prod(tile.counts(form))
        self.team = min(self.tiles, max(1, target.cores * self.resident // self.slices))
        if form.is_gradient:
            self.team = max(2, min(self.team, epilogue.most_splits(form.problem)))

    def _patch_bytes(self, height: int, length: int, depth: int) -> int:
        """As in images.cuh."""
        pixel = depth * self.form.problem.a.dtype.size
        return height * (length * (pixel | 16) if self.has_tensor_cores else (length | 1) * pixel)

    def fits(self) -> bool:
        if self.has_tensor_cores and self.form.problem.k > self.team * epilogue.LONGEST_SUM:
            return False
        vectors = (sizes[2] // vector_width(self.form, x) for x, sizes in self.patches.items())
        return self.resident > 0 and max(vectors) <= self.layout.threads <= 1024

    def launch(self) -> Launch:
        form, tile, windows = self.form, self.tile, self.form.windows
        launch = Launch(
            THREADS=self.layout.threads,
            BLOCKS_PER_SM=self.resident,
            TENSOR_CORES=self.has_tensor_cores,
            DOWN=tile.down,
            ACROSS=tile.across,
            COLUMNS=tile.columns,
            CHANNELS=self.layout.channels,
            SPAN=tile.spans(form),
            TAPS=[window.taps for window in windows],
            STRIDE=[window.stride for window in windows],
            DILATION=[window.dilation for window in windows],
            **self.layout.constants,
        )
        add_operands(launch, form)
        launch.numbers(
            tiles=self.tiles,
            team=self.team,
            channels=form.channels,
            positions=[window.count for window in windows],
            before=[window.before for window in windows],
        )
        launch.covers(*(window.count * window.stride for window in windows))
        launch.divisors(slices=self.slices, filters=form.filters, tile_counts=tile.counts(form))
        return launch

    def seconds(self) -> float:
        form, layout, rates, problem = self.form, self.layout, self.rates, self.form.problem
        size, team, tiles = problem.a.dtype.size, float(self.team), float(self.tiles)
        blocks = math.ceil(team * float(self.slices) / self.target.cores)  # on a multiprocessor
        turns = math.ceil(tiles / team)
        vectors = sum(math.prod(each) / vector_width(form, x) for x, each in self.patches.items())
        results = 0 if form.is_gradient else math.prod(self.tile)
        issuing = rates.math * layout.math + rates.fetch * vectors / 128
        issuing += rates.ending * results * (2 + epilogue.instructions(problem)) / 128
        warps = min(blocks, self.resident) * layout.threads / 32
        each = costs.smooth_max(issuing, rates.shared * layout.shared) * (1 + rates.stall / warps)
        weights = self.tile.columns * form.taps * float(form.channels)
        mean_turns = (turns + tiles / team) / 2
        busy = blocks * (mean_turns * each + rates.filter * weights) + rates.turn * turns

        fetched = tiles * float(self.slices) * size * sum(map(math.prod, self.patches.values()))
        traffic = rates.memory * float(problem.traffic()) + rates.halo * fetched
        if self.slices > 1:  # then a pixel comes in pieces
            traffic *= 1 + rates.narrow * 64 / (layout.channels * size)
        floor = costs.memory_time(traffic, self.target)
        # Nothing overlaps the first tile's way in, or the last one's work.
        seconds = costs.smooth_max(busy / costs.CLOCK, floor)
        seconds += rates.fill * min(busy / costs.CLOCK, floor) / turns
        joining = epilogue.join_time(problem, self.team, self.target) if form.is_gradient else 0
        return float(rates.launch * 1e-6 + seconds + rates.join * joining)
