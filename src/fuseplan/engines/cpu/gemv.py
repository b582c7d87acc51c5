"""cpu.gemv: a few rows times narrow or grouped weights, which go from memory straight to registers.

This file chooses the sizes; gemv_kernel.py writes the code.
"""

import math

from fuseplan.engines import programs
from fuseplan.engines.contract import Config, Engine
from fuseplan.engines.cpu import gemv_kernel, groups, machine, operands
from fuseplan.engines.cpu.gemv_kernel import MOST_COLUMNS, Knobs
from fuseplan.engines.cpu.kernel import Launch
from fuseplan.engines.cpu.map import map_step
from fuseplan.engines.cpu.operands import K, Lines
from fuseplan.engines.implicit_gemm import epilogue_over_mn
from fuseplan.fusion import describe
from fuseplan.fusion.contractions import exchanged
from fuseplan.fusion.problems import Access, Contraction, Pointwise, Problem
from fuseplan.fusion.terms import tidy
from fuseplan.layout import ceil_div, dense_strides, restride, round_up
from fuseplan.runtime.steps import Step, Target

MOST_ROWS = 32  # a matrix, on average
# Rows by columns, for 16 and for 32 registers.
TILES = {16: ((1, 4), (2, 4), (4, 2)), 32: ((1, 4), (2, 4), (4, 4))}
SMALLEST_TASK = 1 << 16  # products


class Gemv(Engine):
    name, device, notes = "cpu.gemv", "cpu", machine.NOTES
    features, is_symbolic = programs.FEATURES | {"prologues", "ends"}, True

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        if not isinstance(given, Contraction) or not (given.prologues or given.ends):
            return "it takes matmuls with computed or grouped weights only"
        problem = _weights_as_b(given)
        if problem.prologue(problem.a) or (problem.ends and problem.ends.axis == "k"):
            return "it computes one operand only, and takes no weight gradient"
        if not problem.accumulator.is_float:
            return "it takes floats only"
        count = math.prod(problem.batch)
        rows = problem.m
        if problem.ends:  # a group with no rows costs nothing
            count, rows = min(count, problem.m), ceil_div(problem.m, count)
        if rows > MOST_ROWS:
            return f"it takes up to {MOST_ROWS} rows a matrix"

        lines, cpu = operands.lines_of(problem, "b"), machine.machine_of(target)
        vectors = count * problem.n * problem.k / _lanes(problem, lines, target)
        decoding = operands.cycles(lines)
        copy = _staging(problem, lines, 0)
        size = math.prod(copy.shape) * problem.accumulator.size if copy else 0
        found = []
        for height, width in TILES[cpu.registers]:
            # Rows fall unevenly into groups, so their last tile is half empty.
            turns = (
                rows / height + 0.5 * (1 - 1 / height) if problem.ends else ceil_div(rows, height)
            )
            cycles = vectors * turns * (decoding + 0.55 * height)
            seconds = (
                machine.CALL + cycles / machine.CLOCK + problem.traffic() / machine.BYTES_PER_SECOND
            )
            found.append(Config({"rows": height, "columns": width}, seconds, workspace=size))
        return found

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        assert isinstance(given, Contraction)
        problem = _weights_as_b(given)
        lines = operands.lines_of(problem, "b")
        copy = _staging(problem, lines, workspace)
        a = _staged(problem, workspace) if copy else problem.a

        matrices, tasks = groups.matrices(problem), 4 * target.cores
        if lines.along != K:  # each task reads a strip of every line, and narrow strips are slow
            tasks = target.cores
        tasks = min(
            ceil_div(tasks, min(matrices, problem.m) if problem.ends else matrices),
            problem.n * problem.k // SMALLEST_TASK,
        )
        whole = 64 * lines.form.parts
        width = min(
            round_up(ceil_div(problem.n, max(tasks, 1)), whole), MOST_COLUMNS // whole * whole
        )
        grid = (matrices, ceil_div(problem.n, width))

        lead, body = epilogue_over_mn(problem.shape, problem.body, (0,))
        launch = Launch(body)
        launch.operand("a", a if problem.batch else a.moved([0, *a.strides]))
        launch.numbers(lead=lead, grid=grid, width=width, batch=problem.batch or 1)
        launch.numbers(sizes=(problem.m, problem.n, problem.k))
        lines.add_to(launch, "b")
        groups.add_ends(launch, problem)
        tile = config.knobs["rows"], config.knobs["columns"]
        if lines.along != K:  # more lines spare loads of scales, but collide in the L1 cache
            most = 8 if tile[0] == 1 and lines.form.parts > 1 else 4
            tile = tile[0], min(most, lines.axes[K][-1])
        knobs = Knobs(*tile, _lanes(problem, lines, target), lines.form, problem.ends is not None)
        step = launch.step(self.name, gemv_kernel.write, knobs, math.prod(grid), target)
        return [map_step(copy, target), step] if copy else [step]


def _weights_as_b(problem: Contraction) -> Contraction:
    is_left = problem.prologue(problem.a) and not problem.prologue(problem.b)
    return exchanged(problem) if is_left and not problem.ends else problem


def _lanes(problem: Contraction, lines: Lines, target: Target) -> int:
    """Fewer, if only then short runs are whole vectors."""
    lanes = machine.machine_of(target).lanes(problem.accumulator.size)
    is_short = len(lines.axes[lines.along]) > 1 and lines.run < lanes
    return lanes // 2 if is_short and lanes > 4 else lanes


def _distinct(problem: Contraction) -> tuple[int, ...]:
    a, shape = problem.operand("a")
    return (*(n if step else 1 for n, step in zip(shape[:-1], a.strides, strict=False)), problem.k)


def _staged(problem: Contraction, workspace: int) -> Access:
    shape = _distinct(problem)
    return tidy(Access(workspace, problem.accumulator, 0, dense_strides(shape)), shape)


def _staging(problem: Contraction, lines: Lines, workspace: int) -> Pointwise | None:
    """The copy after which the elements of `a` that meet one vector of `b` lie side by side: each
    row has those for the first part of all bytes, then those for the second."""
    parts, a = lines.form.parts, problem.a
    is_ready = parts == 1 and a.strides[-1] == 1 and a.dtype is problem.accumulator
    if lines.along != K or is_ready:
        return None
    *lead, depth = shape = _distinct(problem)
    split = (*lead, depth // parts, parts)
    source = a.moved(restride(shape, a.strides, split) or ())
    staged = _staged(problem, workspace)
    return describe.copy(split, source, staged.moved([*staged.strides[:-1], 1, depth // parts]))
