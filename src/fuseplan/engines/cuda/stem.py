"""cuda.stem: 2-D convolution of at most four channels, in any layout, on tensor cores."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, summary
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.engines.programs import address_of
from fuseplan.fusion.problems import Contraction, Problem
from fuseplan.layout import ceil_div, next_power_of_two, reach
from fuseplan.runtime.steps import Step, Target

SIDE = 16  # of a tile, in positions
PIXEL_BYTES = 8
LARGEST_SHARE = 12  # pixels of a patch that a thread holds in registers


class StemTile(NamedTuple):
    rows: int  # of the image, for each warp
    n: int

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, int]) -> Self:
        return cls(knobs["rows"], knobs["columns"])

    def knobs(self) -> dict[str, int]:
        return {"rows": self.rows, "columns": self.n}

    @property
    def warps(self) -> int:
        return SIDE // self.rows

    def shared_memory(self, problem: Contraction) -> int:
        pixels = math.prod(_patch(problem)) + 4 * ceil_div(problem.taps, 4) * self.n
        return pixels * PIXEL_BYTES + self.warps * epilogue.staging_bytes(self.n)

    def blocks_per_sm(self, problem: Contraction, target: Target) -> int:
        """As registers and shared memory allow."""
        fitting = target.shared_memory // (self.shared_memory(problem) + 1024)
        return min(fitting, 3 if self.warps == 4 and self.n < 64 else 2)

    def team(self, problem: Contraction, target: Target) -> int:
        """The blocks that share a set of filters."""
        blocks = target.cores * self.blocks_per_sm(problem, target)
        return max(1, min(_tiles(problem), blocks // ceil_div(problem.n, self.n)))


class Stem(Engine):
    name, device, notes = "cuda.stem", "cuda", NOTES | epilogue.TENSOR_CORE
    features, is_symbolic = summary.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        if target.capability < 80:
            return f"it needs sm_80 or later, and the target is {target.arch}"
        if len(problem.windows) != 2 or problem.batch or problem.channels > 4:
            return "it takes 2-D convolution of at most 4 channels only, with no groups"
        if not problem.a.dtype.is_half:
            return f"it takes float16 and bfloat16, not {problem.a.dtype}"
        n = min(64, max(16, next_power_of_two(problem.n)))
        found = []
        for tile in (StemTile(rows=4, n=n), StemTile(rows=2, n=n)):
            fits = math.prod(_patch(problem)) <= LARGEST_SHARE * 32 * tile.warps
            if fits and tile.blocks_per_sm(problem, target):
                config = Config(tile.knobs(), _seconds(problem, tile, target))
                found += summary.offered(problem, config, tile.team(problem, target))
        return found or "its filters and one patch do not fit in shared memory and registers"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        tile, windows = StemTile.from_knobs(config.knobs), problem.windows
        launch = Launch(
            ROWS=tile.rows,
            TILE_N=tile.n,
            BLOCKS_PER_SM=tile.blocks_per_sm(problem, target),
            CHANNELS=problem.channels,
        )
        for way, w in zip(("DOWN", "ACROSS"), windows, strict=True):
            geometry = {"TAPS": w.taps, "STRIDE": w.stride, "DILATION": w.dilation}
            launch.constants |= {f"{name}_{way}": value for name, value in geometry.items()}
            launch.covers(w.count * w.stride + w.taps * w.dilation)
        for name in "ab":
            access, shape = problem.operand(name)
            launch.field("const Stored*", name, address_of(access))
            launch.numbers(**{f"{name}_steps": access.strides})
            launch.covers(*reach(shape, access.strides))

        down, across = (ceil_div(w.count, SIDE) for w in windows)
        team, n_tiles = tile.team(problem, target), ceil_div(problem.n, tile.n)
        launch.numbers(
            tiles=_tiles(problem),
            team=team,
            sizes=[w.size for w in windows],
            counts=[w.count for w in windows],
            before=[w.before for w in windows],
        )
        launch.divisors(n_tiles=n_tiles, tiles_down=down, tiles_across=across)
        epilogue.add_epilogue(launch, problem, problem.body, (0, 1, 2), run=windows[1].count)
        epilogue.add_fragments(launch, problem, tile.n)
        summarizing = summary.add_summary(launch, problem, workspace)
        parts = (
            f"using Stored = {STORED_TYPES[problem.a.dtype]};\n",
            "Params",
            evaluate.epilogue(problem.body.program),
            "fragment.cuh",
            *summarizing,
            "mma_sync.cuh",
            "stem.cuh",
        )
        shared = tile.shared_memory(problem)
        step = launch.step(self.name, parts, team * n_tiles, 32 * tile.warps, shared)
        return [step, *summary.joins(problem, team, workspace)]


def _tiles(problem: Contraction) -> int:
    return problem.images * math.prod(ceil_div(w.count, SIDE) for w in problem.windows)


def _patch(problem: Contraction) -> list[int]:
    """The height and width of the pixels that a tile reads."""
    return [(SIDE - 1) * w.stride + (w.taps - 1) * w.dilation + 1 for w in problem.windows]


def _seconds(problem: Contraction, tile: StemTile, target: Target) -> float:
    turns = ceil_div(_tiles(problem) * ceil_div(problem.n, tile.n), target.cores)
    main = ceil_div(problem.taps, 4) * tile.n * (3.2 + 1 / tile.rows)
    ending = 2 * tile.n * (epilogue.instructions(problem, problem.windows[1].count) + 2)
    cycles = turns * (main + ending + math.prod(_patch(problem)) / 4)
    return costs.streaming_time(Stem.name, cycles, problem.traffic(), target)
