"""cuda.stem: 2-D convolution of at most four channels, in any layout, on tensor cores."""

import math
from typing import NamedTuple

from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, summary
from fuseplan.engines.cuda.source import NOTES, STORED_TYPES, Launch
from fuseplan.engines.programs import address_of
from fuseplan.fusion.problems import Contraction, Problem
from fuseplan.layout import ceil_div, next_power_of_two, reach
from fuseplan.runtime.steps import Step, Target

SIDE = 16  # of a tile, in positions
PIXEL_BYTES = 8
LARGEST_SHARE = 12  # pixels of a patch that a thread holds in registers


class Tile(NamedTuple):
    rows: int  # of each warp
    columns: int

    @property
    def warps(self) -> int:
        return SIDE // self.rows

    def shared_memory(self, problem: Contraction) -> int:
        pixels = math.prod(_patch(problem)) + 4 * ceil_div(problem.taps, 4) * self.columns
        return pixels * PIXEL_BYTES + self.warps * epilogue.staging_bytes(self.columns)

    def resident(self, problem: Contraction, target: Target) -> int:
        """Blocks on each multiprocessor, as registers and shared memory allow."""
        fitting = target.shared_memory // (self.shared_memory(problem) + 1024)
        return min(fitting, 3 if self.warps == 4 and self.columns < 64 else 2)

    def team(self, problem: Contraction, target: Target) -> int:
        """The blocks that share a set of filters."""
        blocks = target.cores * self.resident(problem, target)
        return max(1, min(_tiles(problem), blocks // ceil_div(problem.columns, self.columns)))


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
        columns = min(64, max(16, next_power_of_two(problem.columns)))
        found = []
        for tile in (Tile(4, columns), Tile(2, columns)):
            fits = math.prod(_patch(problem)) <= LARGEST_SHARE * 32 * tile.warps
            if fits and tile.resident(problem, target):
                config = Config(tile._asdict(), _seconds(problem, tile, target))
                found += summary.offered(problem, config, tile.team(problem, target))
        return found or "its filters and one patch do not fit in shared memory and registers"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        tile, windows = Tile(config.knobs["rows"], config.knobs["columns"]), problem.windows
        launch = Launch(
            ROWS=tile.rows,
            TILE_COLUMNS=tile.columns,
            RESIDENT=tile.resident(problem, target),
            CHANNELS=problem.channels,
        )
        for way, w in zip(("DOWN", "ACROSS"), windows, strict=True):
            geometry = {"TAPS": w.taps, "STRIDE": w.stride, "DILATION": w.dilation}
            launch.constants |= {f"{name}_{way}": value for name, value in geometry.items()}
            launch.covers(w.count * w.stride + w.taps * w.dilation)
        for name in "ab":
            access, shape = problem.operand(name)
            launch.field(f"const Stored* {name}", [address_of(access)])
            launch.numbers(**{f"{name}_steps": access.strides})
            launch.covers(*reach(shape, access.strides))

        down, across = (ceil_div(w.count, SIDE) for w in windows)
        team, columns = tile.team(problem, target), ceil_div(problem.columns, tile.columns)
        launch.numbers(
            tiles=_tiles(problem),
            team=team,
            sizes=[w.size for w in windows],
            counts=[w.count for w in windows],
            before=[w.before for w in windows],
        )
        launch.divisors(column_tiles=columns, tiles_down=down, tiles_across=across)
        epilogue.add_epilogue(launch, problem, problem.body, (0, 1, 2), run=windows[1].count)
        epilogue.add_fragments(launch, tile.columns)
        summarizing = summary.add_summary(launch, problem, workspace)
        parts = (
            f"using Stored = {STORED_TYPES[problem.a.dtype]};\n",
            "Params",
            evaluate.epilogue(problem.body.program),
            "fragment.cuh",
            *summarizing,
            "multiply.cuh",
            "stem.cuh",
        )
        shared = tile.shared_memory(problem)
        step = launch.step(self.name, parts, team * columns, 32 * tile.warps, shared)
        return [step, *summary.joins(problem, team, workspace)]


def _tiles(problem: Contraction) -> int:
    return problem.images * math.prod(ceil_div(w.count, SIDE) for w in problem.windows)


def _patch(problem: Contraction) -> list[int]:
    """The height and width of the pixels that a tile reads."""
    return [(SIDE - 1) * w.stride + (w.taps - 1) * w.dilation + 1 for w in problem.windows]


def _seconds(problem: Contraction, tile: Tile, target: Target) -> float:
    turns = ceil_div(_tiles(problem) * ceil_div(problem.columns, tile.columns), target.cores)
    main = ceil_div(problem.taps, 4) * tile.columns * (3.2 + 1 / tile.rows)
    ending = 2 * tile.columns * (epilogue.instructions(problem, problem.windows[1].count) + 2)
    busy = (turns * (main + ending + math.prod(_patch(problem)) / 4) + 4000) / costs.CLOCK
    return costs.streaming_time(busy, problem.traffic(), target)
