"""cpu.gemm: every contraction, in register tiles. It needs no workspace.

A task takes a block of M and N. For each block of K it packs `b` into its own scratch memory, and
reads `a` through a table of row pointers, so there is never an im2col buffer.
A constant `b` is packed once, whole.
This file chooses the sizes; gemm_kernel.py writes the code.
"""

import math
from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import gemm_kernel, gemm_tables, groups, machine, operands
from fuseplan.engines.cpu.gemm_kernel import Feed, Knobs
from fuseplan.engines.cpu.kernel import Launch
from fuseplan.engines.cpu.map import map_step
from fuseplan.engines.cpu.products import RegisterTile, tiles_for
from fuseplan.engines.implicit_gemm import Walk, epilogue_over_mn, implicit_gemm
from fuseplan.fusion import describe
from fuseplan.fusion.problems import PACKED, POSITION, Access, Contraction, Problem
from fuseplan.fusion.terms import tidy
from fuseplan.layout import Shape, ceil_div, dense_strides, present_count, round_up
from fuseplan.runtime.steps import PACKING, Step, Target

SHORT_K_BLOCK = 256  # the other choice of K block, for cores with less cache
FEW_CHANNELS = 8
MOST_LISTED_ROWS = 6  # more would run out of integer registers
SMALLEST_TASK = 1 << 19  # products


class KBlock(NamedTuple):
    taps: int
    channels: int


class Gemm(Engine):
    name, device, general, notes = "cpu.gemm", "cpu", True, machine.NOTES
    features, is_symbolic = programs.FEATURES | {"prologues", "ends"}, True

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        most_k = gemm_tables.MOST_K_BYTES // problem.accumulator.size
        sizes = (problem.batch, problem.m, problem.n, problem.k)
        extra = strided_cycles(problem) + _computing_cycles(problem, target)
        if problem.ends:  # the matrices share out an axis
            share = ceil_div(problem.k if problem.ends.axis == "k" else problem.m, problem.batch[0])
            m, k = (problem.m, share) if problem.ends.axis == "k" else (share + 2, problem.k)
            sizes = (problem.batch, m, problem.n, k)
        if _feed(problem) is Feed.ACROSS_ROWS:  # packed anew for each block of columns
            elements = math.prod(problem.batch) * problem.m * problem.k
            is_strided = any(window.stride > 1 for window in problem.windows)
            extra += elements * ceil_div(problem.n, 128) * (5 if is_strided else 1)
        if _feed(problem) is Feed.LISTED:
            extra += math.prod(problem.batch) * problem.m * problem.k / 2
        if 1 not in (problem.b.strides[-1], problem.b.strides[len(problem.batch)]):
            extra += 2 * problem.n * problem.k * ("b" not in problem.constants)
        found = []
        for tile in tiles_for(problem.accumulator, target):
            if _feed(problem) is Feed.LISTED and tile.m > MOST_LISTED_ROWS:
                continue
            busy, packed = tile.cycles(*sizes) + extra, _packed_bytes(problem, tile.n)
            for block_k in (most_k, SHORT_K_BLOCK)[: 1 + (problem.k > SHORT_K_BLOCK)]:
                knobs = tile.knobs() | {"depth": block_k}
                cycles = busy * (1 if block_k == most_k else 1.05)
                found.append(Config(knobs, seconds(problem, cycles), packed=packed))
        return found

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        packing: list[Step] = []
        if config.packed:
            packing, problem = _pack(problem, config.knobs["columns"], target)
        launch, knobs, tasks = launch_of(problem, config, target)
        return [*packing, launch.step(self.name, gemm_kernel.write, knobs, tasks, target)]


def seconds(problem: Contraction, cycles: float) -> float:
    return machine.CALL + cycles / machine.CLOCK + problem.traffic() / machine.BYTES_PER_SECOND


def _computing_cycles(problem: Contraction, target: Target) -> float:
    lanes, total = machine.machine_of(target).lanes(problem.accumulator.size), 0.0
    for name, lines in _computed(problem).items():
        elements = present_count(
            problem.operand(name)[1][-2:]
            if name == "a" and problem.ends
            else problem.operand(name)[1]
        )
        passes = ceil_div(problem.n, 128) if name == "a" else 1  # one for each block of columns
        total += elements * passes * (operands.cycles(lines) + 1) / lanes
    return total


def _computed(problem: Contraction) -> dict[str, operands.Lines]:
    names = (name for name in "ab" if problem.prologue(problem.operand(name)[0]))
    return {
        name: operands.lines_of(problem, name, operands.K if name == "a" else None)
        for name in names
    }


def strided_cycles(problem: Contraction) -> float:
    """For the epilogue's operands whose columns lie apart, and so move one element at a time."""
    apart = sum(abs(access.strides[-1]) > 1 for access in problem.body.accesses)
    return 1.5 * apart * math.prod(problem.shape)


def tile_of(problem: Contraction, config: Config, target: Target) -> RegisterTile:
    lanes = machine.machine_of(target).lanes(problem.accumulator.size)
    return RegisterTile(config.knobs["rows"], config.knobs["columns"] // lanes, lanes)


def add_walks(launch: Launch, **walks: Walk) -> None:
    for name, walk in walks.items():
        steps = [step for strides in (walk.strides, *walk.shifts) for step in strides]
        launch.numbers(**{f"{name}_sizes": walk.sizes, f"{name}_steps": steps})


def launch_of(problem: Contraction, config: Config, target: Target) -> tuple[Launch, Knobs, int]:
    """The arguments of gemm_kernel, its knobs, and its number of tasks."""
    view, tile = implicit_gemm(problem, channels_last=True), tile_of(problem, config, target)
    most_k = gemm_tables.MOST_K_BYTES // problem.accumulator.size
    k_block = _k_block(problem, config.knobs.get("depth", most_k))
    height, width = _task_size(problem, tile.m, tile.n, k_block, target)
    batches, inner = groups.matrices(problem), 1
    if 0 < abs(view.a.batch.strides[-1]) * problem.a.dtype.size <= 128 and problem.windows:
        # Narrow groups share cache lines, so they take short turns at the same rows.
        batches, inner, height = 1, batches, min(height, round_up(128, tile.m))
    down, across = ceil_div(problem.m, height), ceil_div(problem.n, width)
    # A thread takes a stretch of the grid, and so meets only its own part of `b`, or else of `a`
    # and the result.
    is_b_larger = problem.n * problem.k > problem.m * (problem.channels + problem.n)
    grid = (batches, across, down, inner, 1) if is_b_larger else (batches, 1, down, inner, across)
    # Many small matrices share a task.
    share = max(1, SMALLEST_TASK // (min(height, problem.m) * width * problem.k))
    share = max(share, min(inner, math.prod(grid) // (4 * target.cores)))

    lead, body = epilogue_over_mn(problem.shape, problem.body, view.m_order)
    launch = Launch(body)
    computed = _computed(problem)
    a_steps, b_steps = [problem.a.strides[-1]], [*view.b.mn.strides, problem.b.strides[-1]]
    for name, access in (("a", view.a.access.moved(a_steps)), ("b", view.b.access.moved(b_steps))):
        if name in computed:  # it has a type, and no address
            access = access._replace(buffer=POSITION)
        launch.operand(name, access)
    launch.numbers(
        lead=lead,
        grid=grid,
        block=(height, width, *k_block),
        sizes=(problem.m, problem.n, problem.taps, problem.channels),
        guard_starts=[guard.start for guard in view.guards],
        guard_sizes=[guard.size for guard in view.guards],
        count=math.prod(grid),
        share=share,
    )
    add_walks(launch, a_batch=view.a.batch, b_batch=view.b.batch, a_m=view.a.mn)
    add_walks(launch, a_taps=view.taps[0], b_taps=view.taps[1])
    feed = _feed(problem)
    is_unrolled = feed in (Feed.DIRECT, Feed.LISTED) and _has_few_channels(problem)
    knobs = Knobs(tile, feed, config.packed > 0, problem.channels if is_unrolled else 0)
    for name, lines in computed.items():
        lines.add_to(launch, name)
    groups.add_ends(launch, problem)
    a, b = (computed[name].form if name in computed else None for name in "ab")
    knobs = knobs._replace(a=a, b=b, ends=problem.ends.axis if problem.ends else "")
    return launch, knobs, ceil_div(math.prod(grid), share)


def row_blocks(problem: Contraction, tile: RegisterTile, target: Target) -> int:
    """How often each part of `b` is packed, if it is no constant."""
    k_block = _k_block(problem, gemm_tables.MOST_K_BYTES // problem.accumulator.size)
    return ceil_div(problem.m, _task_size(problem, tile.m, tile.n, k_block, target)[0])


def panel_runs(n: int, panel: int) -> list[tuple[int, int, int]]:
    """For the whole panels, and for a narrower last one: the first, the count and the width."""
    whole, rest = divmod(n, panel)
    return [run for run in ((0, whole, panel), (whole, 1, rest)) if run[1] and run[2]]


def _distinct_batch(problem: Contraction) -> Shape:
    """The batch, with size 1 where every matrix shares one `b`."""
    return tuple(
        n if step else 1 for n, step in zip(problem.batch, problem.b.strides, strict=False)
    )


def _packed_bytes(problem: Contraction, panel: int) -> int:
    if "b" not in problem.constants:
        return 0
    matrix = round_up(problem.n, panel) * problem.k * problem.accumulator.size
    return math.prod(_distinct_batch(problem)) * matrix


def _pack(problem: Contraction, panel: int, target: Target) -> tuple[list[Step], Contraction]:
    """Copies that lay out all of a constant `b` in panels, and the problem that reads those."""
    batch, rank = _distinct_batch(problem), len(problem.batch)
    k_axes = problem.operand("b")[1][rank + 1 :]
    shape = (*batch, ceil_div(problem.n, panel), *k_axes, panel)
    packed = tidy(Access(PACKED, problem.accumulator, 0, dense_strides(shape)), shape)
    steps, column = problem.b.strides, problem.b.strides[rank]
    source = problem.b.moved([*steps[:rank], panel * column, *steps[rank + 1 :], column])

    found = []
    for first, count, width in panel_runs(problem.n, panel):
        ends = (x.moved(x.strides, by=first * x.strides[rank]) for x in (source, packed))
        copy = describe.copy((*batch, count, *k_axes, width), *ends)
        found.append(map_step(copy, target)._replace(purpose=PACKING))
    return found, problem.with_operand(
        "b", packed.moved(packed.strides[:rank] + (0,) * (1 + len(k_axes)))
    )


def _has_few_channels(problem: Contraction) -> bool:
    return problem.taps > 1 and problem.channels <= FEW_CHANNELS


def _feed(problem: Contraction) -> Feed:
    if problem.prologue(problem.a):
        return Feed.CONVERTED
    if problem.a.strides[-1] != 1 and problem.channels > 1:
        is_listed = _has_few_channels(problem) and problem.a.dtype is problem.accumulator
        return Feed.LISTED if is_listed else Feed.ACROSS_ROWS
    return Feed.DIRECT if problem.a.dtype is problem.accumulator else Feed.CONVERTED


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal blocks, each at most `most` (a multiple itself), that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)


def _k_block(problem: Contraction, most: int) -> KBlock:
    """These fix the order of summation, so they never depend on the number of threads."""
    if problem.channels > most:
        return KBlock(1, _even(problem.channels, most, 16))
    return KBlock(
        _even(problem.taps, min(most // problem.channels, gemm_tables.MOST_TAPS)), problem.channels
    )


def _task_size(
    problem: Contraction, tile_m: int, tile_n: int, k_block: KBlock, target: Target
) -> tuple[int, int]:
    """A task's M and N: as large as scratch allows, while every thread gets several."""
    size, block_k = problem.accumulator.size, k_block.taps * k_block.channels
    most_panels = max(
        1, min(gemm_tables.PACKED_BYTES // (block_k * size), gemm_tables.MOST_N) // tile_n
    )
    panels, tiles = ceil_div(problem.n, tile_n), ceil_div(problem.m, tile_m)
    width = _even(panels, most_panels)
    most_m = gemm_tables.MOST_M
    if block_k < problem.k:
        most_m = min(most_m, gemm_tables.PARTIAL_BYTES // (width * tile_n * size))
    height = _even(tiles, most_m // tile_m)

    batches = math.prod(problem.batch)
    wanted = min(6 * target.cores, problem.products // SMALLEST_TASK)
    if problem.ends and problem.ends.axis == "m":  # one group may have all the rows
        batches = 1
    cost_of_b = 1 if "b" in problem.constants else 4  # if a task must pack it too
    while target.cores > 1 and batches * ceil_div(tiles, height) * ceil_div(panels, width) < wanted:
        # A shorter task reads `b` more often, and a narrower one reads `a` more often.
        if height > 1 and (width == 1 or height * tile_m > cost_of_b * width * tile_n):
            height = ceil_div(height, 2)
        elif width > 1:
            width = ceil_div(width, 2)
        else:
            break
    return height * tile_m, width * tile_n
