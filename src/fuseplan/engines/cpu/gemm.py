"""cpu.gemm: every contraction, in register tiles. It needs no workspace.

A task takes a block of rows and columns. For each block of the depth it packs `b` into its own
scratch memory, and reads `a` through a table of row pointers, so there is never an im2col buffer.
A constant `b` is packed once, whole.
This file chooses the sizes; gemm_kernel.py writes the code.
"""

import math
from typing import NamedTuple

from fuseplan.engines.contract import PACKED, Config, Engine
from fuseplan.engines.cpu import gemm_kernel, machine
from fuseplan.engines.cpu.gemm_kernel import Feed, Knobs
from fuseplan.engines.cpu.kernel import Launch
from fuseplan.engines.cpu.map import map_step
from fuseplan.engines.gather import by_rows, gather
from fuseplan.fusion import describe
from fuseplan.fusion.problems import Access, Contraction, Problem
from fuseplan.fusion.terms import tidy
from fuseplan.layout import Shape, ceil_div, dense_strides, round_up
from fuseplan.runtime.steps import PACKING, Step, Target

# Rows by vectors, for 16 and for 32 registers. Each row's pointer takes an integer register.
TILES = {
    16: ((6, 2), (4, 3), (4, 2), (8, 1), (2, 4), (4, 1)),
    32: ((6, 4), (8, 3), (8, 2), (4, 4), (8, 1), (2, 4), (4, 2)),
}
SHALLOW_BLOCK = 256  # the other choice of depth block, for cores with less cache
SMALLEST_TASK = 1 << 19  # products


class Blocks(NamedTuple):
    taps: int
    channels: int


class Gemm(Engine):
    name, device, general, notes = "cpu.gemm", "cpu", True, machine.NOTES

    def configs(self, problem: Problem, target: Target) -> list[Config] | str:
        if not isinstance(problem, Contraction):
            return "it takes contractions only"
        cpu = machine.machine_of(target)
        lanes = cpu.lanes(problem.accumulator.size)
        deepest = gemm_kernel.DEEPEST_BYTES // problem.accumulator.size
        found = []
        for rows, vectors in TILES[cpu.registers]:
            # Cycles for each element of depth: two multiply-adds or two loads each, or the latency.
            cycles = max(rows * vectors / 2, 4) + 0.1 * (rows + 3 * vectors)
            count = ceil_div(problem.rows, rows) * ceil_div(problem.columns, vectors * lanes)
            busy = math.prod(problem.batch) * count * (cycles * problem.depth + 6 * rows * vectors)
            for depth in (deepest, SHALLOW_BLOCK)[: 1 + (problem.depth > SHALLOW_BLOCK)]:
                seconds = machine.CALL + busy * (1 if depth == deepest else 1.05) / machine.CLOCK
                knobs = {"rows": rows, "columns": vectors * lanes, "depth": depth}
                found.append(Config(knobs, seconds, packed=_packed_bytes(problem, vectors * lanes)))
        return found

    def steps(self, problem: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(problem, Contraction)
        packing: list[Step] = []
        if config.packed:
            packing, problem = _pack(problem, config.knobs["columns"], target)
        view = gather(problem, channels_last=True)
        lanes = machine.machine_of(target).lanes(problem.accumulator.size)
        rows, columns = config.knobs["rows"], config.knobs["columns"]
        depth = _depth_blocks(problem, config.knobs["depth"])
        height, width = _task_size(problem, rows, columns, depth, target)
        grid = (ceil_div(problem.rows, height), ceil_div(problem.columns, width))

        lead, body = by_rows(problem.shape, problem.body, view.row_order)
        launch = Launch(body)
        a_taps, b_taps = view.taps
        rank = len(problem.batch)
        launch.operand("a", view.a.access.moved([problem.a.strides[-1]]))
        launch.operand("b", view.b.access.moved([problem.b.strides[rank], problem.b.strides[-1]]))
        launch.numbers(
            lead=lead, grid=(math.prod(problem.batch), *grid), block=(height, width, *depth)
        )
        launch.numbers(sizes=(problem.rows, problem.columns, problem.taps, problem.channels))
        launch.numbers(
            guard_starts=[g.start for g in view.guards], guard_sizes=[g.size for g in view.guards]
        )
        walks = {
            "a_batch": view.a.batch,
            "b_batch": view.b.batch,
            "a_rows": view.a.lines,
            "a_taps": a_taps,
            "b_taps": b_taps,
        }
        for name, walk in walks.items():
            steps = [step for strides in (walk.strides, *walk.shifts) for step in strides]
            launch.numbers(**{f"{name}_sizes": walk.sizes, f"{name}_steps": steps})

        # Many small matrices share a task.
        count = math.prod(problem.batch) * math.prod(grid)
        share = max(1, SMALLEST_TASK // (min(height, problem.rows) * width * problem.depth))
        launch.numbers(count=count, share=share)
        knobs = Knobs(rows, columns // lanes, _feed(problem), bool(packing))
        step = launch.step(self.name, gemm_kernel.write, knobs, ceil_div(count, share), target)
        return [*packing, step]


def _distinct_batch(problem: Contraction) -> Shape:
    """The batch, with size 1 where every matrix shares one `b`."""
    return tuple(
        n if step else 1 for n, step in zip(problem.batch, problem.b.strides, strict=False)
    )


def _packed_bytes(problem: Contraction, panel: int) -> int:
    if "b" not in problem.constants:
        return 0
    matrix = round_up(problem.columns, panel) * problem.depth * problem.accumulator.size
    return math.prod(_distinct_batch(problem)) * matrix


def _pack(problem: Contraction, panel: int, target: Target) -> tuple[list[Step], Contraction]:
    """Copies that lay out all of a constant `b` in panels, and the problem that reads those."""
    batch, rank = _distinct_batch(problem), len(problem.batch)
    depth = problem.operand("b")[1][rank + 1 :]
    whole, rest = divmod(problem.columns, panel)
    shape = (*batch, whole + bool(rest), *depth, panel)
    packed = tidy(Access(PACKED, problem.accumulator, 0, dense_strides(shape)), shape)
    steps, column = problem.b.strides, problem.b.strides[rank]
    source = problem.b.moved([*steps[:rank], panel * column, *steps[rank + 1 :], column])

    found = []
    for first, count, width in ((0, whole, panel), (whole, 1, rest)):
        if count and width:
            ends = (x.moved(x.strides, by=first * x.strides[rank]) for x in (source, packed))
            copy = describe.copy((*batch, count, *depth, width), *ends)
            found.append(map_step(copy, target)._replace(purpose=PACKING))
    return found, problem.with_operand(
        "b", packed.moved(packed.strides[:rank] + (0,) * (1 + len(depth)))
    )


def _feed(problem: Contraction) -> Feed:
    if problem.a.strides[-1] != 1 and problem.channels > 1:
        return Feed.ACROSS_ROWS
    return Feed.DIRECT if problem.a.dtype is problem.accumulator else Feed.CONVERTED


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal blocks, each at most `most` (a multiple itself), that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)


def _depth_blocks(problem: Contraction, most: int) -> Blocks:
    """These fix the order of summation, so they never depend on the number of threads."""
    if problem.channels > most:
        return Blocks(1, _even(problem.channels, most, 16))
    return Blocks(
        _even(problem.taps, min(most // problem.channels, gemm_kernel.MOST_TAPS)), problem.channels
    )


def _task_size(
    problem: Contraction, rows: int, columns: int, depth: Blocks, target: Target
) -> tuple[int, int]:
    """A task's rows and columns: as large as scratch allows, while every thread gets several."""
    size, deep = problem.accumulator.size, depth.taps * depth.channels
    most_panels = max(1, min(gemm_kernel.PACKED_BYTES // (deep * size), 1024) // columns)
    panels, tiles = ceil_div(problem.columns, columns), ceil_div(problem.rows, rows)
    width = _even(panels, most_panels)
    most_rows = gemm_kernel.MOST_ROWS
    if deep < problem.depth:
        most_rows = min(most_rows, gemm_kernel.PARTIAL_BYTES // (width * columns * size))
    height = _even(tiles, most_rows // rows)

    batches = math.prod(problem.batch)
    wanted = min(
        6 * target.cores, batches * problem.rows * problem.columns * problem.depth // SMALLEST_TASK
    )
    while target.cores > 1 and batches * ceil_div(tiles, height) * ceil_div(panels, width) < wanted:
        # A shorter task packs `b` more often, and a narrower one reads `a` more often.
        if height > 1 and (width == 1 or height * rows > 4 * width * columns):
            height = ceil_div(height, 2)
        elif width > 1:
            width = ceil_div(width, 2)
        else:
            break
    return height * rows, width * columns
