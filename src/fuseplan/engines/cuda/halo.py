"""cuda.halo: Hopper convolution with few channels, which loads each input patch once."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cuda import costs, epilogue, evaluate, hopper, summary
from fuseplan.engines.cuda.source import NOTES, Launch
from fuseplan.fusion.problems import Contraction, Problem
from fuseplan.layout import ceil_div, next_power_of_two, round_up
from fuseplan.runtime.steps import Step, Target

SQUARES = ((1, 2), (2, 1), (1, 1))  # of 8 x 8 pixels, down and across a tile
MOST_STAGES = 4  # of each consumer
MOST_TAPS = 49


class HaloTile(NamedTuple):
    down: int
    across: int
    n: int

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, int]) -> Self:
        return cls(knobs["down"], knobs["across"], knobs["columns"])

    def knobs(self) -> dict[str, int]:
        return {"down": self.down, "across": self.across, "columns": self.n}

    def patch(self, problem: Contraction) -> tuple[int, int]:
        """The height and width of the pixels that a tile reads."""
        height, width = ((w.taps - 1) * w.dilation for w in problem.windows)
        return 8 * self.down + height, 8 * self.across + width

    def memory(self, problem: Contraction, target: Target) -> tuple[int, int]:
        """The stages that each consumer gets, and the block's bytes of shared memory."""
        filters = ceil_div(problem.channels, 64) * problem.taps * self.n * hopper.ROW_BYTES
        fixed = hopper.OVERHEAD + filters + 8 * epilogue.staging_bytes(self.n)
        pair = 2 * round_up(math.prod(self.patch(problem)) * hopper.ROW_BYTES, 1024)
        stages = min(MOST_STAGES, (target.shared_memory - fixed) // pair)
        return stages, fixed + stages * pair

    def counts(self, problem: Contraction, target: Target) -> tuple[int, int, int, int]:
        """Tiles down, across and along the filters; and the blocks that share a set of filters."""
        vertical, horizontal = problem.windows
        down = ceil_div(vertical.count, 8 * self.down)
        across = ceil_div(horizontal.count, 8 * self.across)
        n_tiles = ceil_div(problem.n, self.n)
        team = max(1, min(target.cores // n_tiles, problem.images * down * across))
        return down, across, n_tiles, team


class Halo(Engine):
    name, device, notes = "cuda.halo", "cuda", NOTES | epilogue.TENSOR_CORE
    features, is_symbolic = summary.FEATURES, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if reason := hopper.objection(problem, target):
            return reason
        assert isinstance(problem, Contraction)
        if problem.windows and problem.batch:
            return "it takes no grouped convolution"
        if not problem.a.dtype.is_half:
            return f"it takes float16 and bfloat16, not {problem.a.dtype}"
        if len(problem.windows) != 2 or any(window.stride > 1 for window in problem.windows):
            return "it takes 2-D convolution with stride 1 only"
        if not 1 < problem.taps <= MOST_TAPS:
            return f"it takes filters of 2 to {MOST_TAPS} taps, not {problem.taps}"
        reach = max(abs(window.before) + window.count for window in problem.windows)
        if reach >= hopper.MAP_LIMIT:
            return "the padding is too large for a tensor map"
        copies = hopper.convolution_copies(problem, filter_runs=(-1,))
        widest = min(128, max(16, next_power_of_two(problem.n)))
        tiles = [
            HaloTile(down, across, n)
            for n in {widest, min(widest, 64), min(widest, 32)}
            for down, across in SQUARES
        ]
        found = []
        for tile in sorted(tiles):
            if math.prod(tile) <= 256 and tile.memory(problem, target)[0] >= 1:
                config = Config(tile.knobs(), _seconds(problem, tile, target), copies=copies)
                found += summary.offered(problem, config, tile.counts(problem, target)[-1])
        return found or "its filters and one patch for each consumer do not fit in shared memory"

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        tile = HaloTile.from_knobs(config.knobs)
        vertical, horizontal = problem.windows
        stages, shared = tile.memory(problem, target)
        launch = Launch(
            CONSUMERS=2,
            THREADS=hopper.threads(2),
            DOWN=tile.down,
            ACROSS=tile.across,
            TILE_N=tile.n,
            STAGES=stages,
            TAPS_DOWN=vertical.taps,
            TAPS_ACROSS=horizontal.taps,
            DILATION_DOWN=vertical.dilation,
            DILATION_ACROSS=horizontal.dilation,
            CHANNEL_BLOCKS=ceil_div(problem.channels, 64),
            K_STEPS=_k_steps(problem),
        )
        a, b = (list(zip(shape, x.strides, strict=True)) for x, shape in map(problem.operand, "ab"))
        taps = hopper.filter_taps(problem) or (1, 0)
        a_map = hopper.tensor_map(problem.a, a[::-1], (64, *tile.patch(problem)[::-1], 1))
        b_map = hopper.tensor_map(problem.b, [b[-1], b[0], taps, (1, 0)], (64, tile.n, 1, 1))
        launch.field("TensorMap", "a", a_map)
        launch.field("TensorMap", "b", b_map)

        down, across, n_tiles, team = tile.counts(problem, target)
        launch.numbers(
            tiles=problem.images * down * across,
            team=team,
            height=vertical.count,
            width=horizontal.count,
            before=[vertical.before, horizontal.before],
        )
        launch.divisors(n_tiles=n_tiles, tiles_down=down, tiles_across=across)
        epilogue.add_epilogue(launch, problem, problem.body, (0, 1, 2), run=horizontal.count)
        epilogue.add_fragments(launch, problem, tile.n)
        summarizing = summary.add_summary(launch, problem, workspace)
        parts = (
            "cluster.cuh",
            "hopper.cuh",
            hopper.wgmma(problem.a.dtype, tile.n),
            "Params",
            evaluate.epilogue(problem.body.program),
            "fragment.cuh",
            *summarizing,
            "halo.cuh",
        )
        step = launch.step(self.name, parts, team * n_tiles, hopper.threads(2), shared)
        return [step, *summary.joins(problem, team, workspace)]


def _k_steps(problem: Contraction) -> int:
    """The MMAs of 16 channels that one block of channels takes."""
    return ceil_div(min(problem.channels, 64), 16)


def _seconds(problem: Contraction, tile: HaloTile, target: Target) -> float:
    down, across, n_tiles, team = tile.counts(problem, target)
    squares, blocks = tile.down * tile.across, ceil_div(problem.channels, 64)
    wgmmas = squares * blocks * problem.taps * _k_steps(problem)
    main = wgmmas * hopper.wgmma_cycles(tile.n) * 1.1
    loading = blocks * math.prod(tile.patch(problem)) * hopper.ROW_BYTES / 40
    finishing = epilogue.instructions(problem, problem.windows[1].count) + 2
    ending = squares * tile.n * finishing * 0.7 + 300
    if any(any(x.strides[:-1]) for x in problem.body.inputs):  # a short tile waits for a residual
        ending += max(0, 1700 - main)
    waiting = 0 if tile.memory(problem, target)[0] > 1 else blocks * 1000
    turns = ceil_div(problem.images * down * across, team) * ceil_div(n_tiles, target.cores)
    each = max(main, loading, (main + ending + waiting) / 2) + 0.1 * loading
    return costs.streaming_time(Halo.name, turns * each + ending, problem.traffic(), target)
