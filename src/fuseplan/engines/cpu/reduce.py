"""cpu.reduce: reductions, norms and softmax. Vectors lie along a row, or across a panel of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.contract import SPLITS, Config, Engine
from fuseplan.engines.cpu import machine, tiles
from fuseplan.engines.cpu.expressions import TYPES, as_expr
from fuseplan.engines.cpu.folds import Folds
from fuseplan.engines.cpu.ir import Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Launch, Operand, Spec, Values
from fuseplan.engines.programs import Sweep, Sweeps
from fuseplan.fusion.problems import Contraction, Problem, Reduction
from fuseplan.fusion.rewrite import as_reduction, in_two_stages, split_reduction
from fuseplan.layout import ceil_div, round_up
from fuseplan.runtime.steps import CPU_SCRATCH, Step, Target

SHORTEST_ROW = 8  # below this, vectors along a row are mostly empty
ROW_BLOCK = 1024  # elements that are summed in float32 before they join the total
PANEL_BLOCK = 8  # the same across rows; so many streams are also what a prefetcher can follow
WIDEST_PANEL = 4096
CHAINS = 4  # vectors of a row that are folded side by side: neighbours on a Zen, else streams
LONGEST_UNROLLED = 8  # instructions; a longer formula hides that latency by itself
LONGEST_KEPT = 1 << 15  # elements of a row
KEPT_BYTES = 8 * LONGEST_KEPT + 128  # for each value
AHEAD = 1024  # elements, at least. A processor's own prefetcher stops at the end of each page.
ZEN_AHEAD = 640  # in its single stream; any further is slower than no prefetch
# In elements. Never a function of the thread count, so that results are not either.
SPLIT_LENGTH = 1 << 17


class Knobs(NamedTuple):
    sweeps: Sweeps
    is_split: bool  # the first kept axis numbers the splits of a row
    panel: int  # rows, at most; 0 if vectors lie along the rows
    kept: frozenset[int]  # inner values that wait in scratch memory for a later sweep
    prefetches: bool = True


class Reduce(Engine):
    name, device, general, notes = "cpu.reduce", "cpu", True, machine.NOTES
    features = programs.FEATURES | {"accumulators", "prologues"}
    is_symbolic = True

    def configs(self, given: Problem, target: Target) -> list[Config] | str:
        problem = as_reduction(given)
        if problem is None:
            return "it takes reductions and products with a vector only"
        moving = problem.body.traffic(problem.kept + problem.reduced) / machine.BYTES_PER_SECOND
        if isinstance(given, Contraction) and given.prologues:  # these may be bound by arithmetic
            moving += 0.1 * given.products * len(problem.body.program.instructions) / machine.CLOCK
        width = 1 if _along_rows(problem) else min(problem.kept[-1], WIDEST_PANEL)
        splits = min(64, problem.length * width // SPLIT_LENGTH, problem.length // 32)
        if (
            problem.rows // width >= 16
            or splits < 2
            or not programs.can_split(programs.row_sweeps(problem))
        ):
            return [Config({SPLITS: 1}, machine.CALL + moving)]
        size = split_reduction(problem, splits, 0).workspace
        return [
            Config({SPLITS: splits}, 2 * machine.CALL + moving, workspace=size),
            Config({SPLITS: 1}, machine.CALL + 2 * moving),
        ]

    def steps(self, given: Problem, config: Config, target: Target, workspace: int) -> list[Step]:
        problem = as_reduction(given)
        assert problem is not None
        splits = config.knobs[SPLITS]
        if splits == 1:
            return [reduction_step(problem, target)]
        first, second = in_two_stages(problem, splits, workspace)
        return [reduction_step(first, target, splits), reduction_step(second, target)]


def _along_rows(problem: Reduction) -> bool:
    is_short = problem.reduced[-1] < SHORTEST_ROW <= problem.kept[-1]
    return problem.along_rows and not is_short


def reduction_step(problem: Reduction, target: Target, splits: int = 1) -> Step:
    launch = Launch(problem.body)
    span = ceil_div(problem.length, splits)
    sweeps = programs.row_sweeps(problem)
    rows = max(1, tiles.task_size(problem.rows * span, target) // span)
    grid, panel, width = problem.kept, 0, 1
    if not _along_rows(problem):
        # Each instruction may need two cells of 8 bytes for each row of a panel.
        room = CPU_SCRATCH // (16 * len(problem.body.program.instructions))
        panel = min(WIDEST_PANEL, room // 64 * 64)
        # Later sweeps should find the panel in the cache, and every thread should get one.
        cached = panel if len(sweeps.sweeps) == 1 else (1 << 17) // span
        width = min(panel, round_up(max(1, min(cached, problem.rows // target.cores)), 64))
        grid = (*grid[:-1], ceil_div(grid[-1], width))
    share = max(1, rows // min(width, problem.kept[-1]))
    launch.numbers(
        grid=grid, count=math.prod(grid), share=share, width=width, edge=problem.kept[-1]
    )
    launch.numbers(reduced=problem.reduced, length=problem.length, span=span)
    reused, kept = programs.reusing(problem.body.program, sweeps)
    if panel or span > LONGEST_KEPT or len(kept) * KEPT_BYTES > CPU_SCRATCH:
        reused, kept = sweeps, frozenset()
    knobs = Knobs(reused, splits > 1, panel, kept)
    return launch.step(Reduce.name, _write, knobs, ceil_div(math.prod(grid), share), target)


def _is_plain_stream(spec: Spec[Knobs]) -> bool:
    """A Zen reads rows fastest in halves of a cache line, with its own prefetcher alone. That
    wins where wide elements are folded just as they are loaded."""
    first, *later = spec.knobs.sweeps.sweeps
    if not spec.machine.is_zen or spec.knobs.panel or later or len(first.inner) != 1:
        return False
    return all(operand.dtype.size >= 4 for _, operand in spec.operands)


def _write(spec: Spec[Knobs]) -> Kernel:
    is_plain = _is_plain_stream(spec)
    kernel = Kernel(spec, min(8, spec.machine.lanes()) if is_plain else spec.machine.lanes())
    knobs = spec.knobs._replace(prefetches=not is_plain)
    f, share, span = kernel.f, kernel.number("share"), kernel.number("span")
    with f.loop(f.task * share, f.min((f.task + 1) * share, kernel.number("count"))) as flat:
        row = kernel.unflatten(flat, kernel.numbers("grid"))
        begin = row[0] * span if knobs.is_split else f.constant(0)
        end = f.min(begin + span, kernel.number("length"))
        (Panel if knobs.panel else Row)(kernel, knobs, row, begin, end).write()
    return kernel


def _streams(kernel: Kernel, sweep: Sweep, axis: int) -> list[Operand]:
    """The operands worth prefetching: contiguous ones, but for a vector that all rows share."""
    steps = (kernel.program.instructions[index] for index in sweep.inner)
    loaded = (kernel.operands[f"in{step.value}"] for step in steps if step.op == "load")
    found = [x for x in loaded if x.spec.strides[axis] == 1 and not x.spec.is_position]
    return [x for x in found if None in x.spec.strides] or found


class Row:
    """One row, in vectors. Outer values are the same in every lane."""

    def __init__(
        self, kernel: Kernel, knobs: Knobs, row: list[Value], begin: Value, end: Value
    ) -> None:
        self.kernel, self.plan, self.row, self.bounds = kernel, knobs.sweeps, row, (begin, end)
        self.kept, self.prefetches = sorted(knobs.kept), knobs.prefetches
        self.visited: set[int] = set()  # the instructions of earlier sweeps

    def write(self) -> None:
        values: Values = {}
        for sweep in self.plan.sweeps:
            values = self._outer(sweep.before, values)
            values |= self._sweep(sweep, values)
        self.kernel.store(
            self.plan.stores, self._outer(self.plan.after, values), self.row, -1, None
        )

    def _outer(self, indices: Sequence[int], values: Values) -> Values:
        return self.kernel.compute(
            indices, values, lambda x: self.kernel.read(x, x.offset(self.row), -1)
        )

    def _sweep(self, sweep: Sweep, outer: Values) -> Values:
        kernel, f, folds = self.kernel, self.kernel.f, Folds(self.kernel, sweep)
        chains = CHAINS if sweep.folds and len(sweep.inner) <= LONGEST_UNROLLED else 1
        totals = [Variable(part) for part in folds.as_total(folds.identity())]
        done = Variable(f.constant(0))
        with kernel.runs(*self.bounds, kernel.numbers("reduced"), chains * ROW_BLOCK) as (
            start,
            length,
        ):
            blocks = [[Variable(part) for part in folds.identity()] for _ in range(chains)]

            def visit(chain: int, shift: Value, count: Value | None) -> None:
                at = [*self.row, *start[:-1], start[-1] + shift]
                self._prefetch(sweep, at, length)
                values = self._inner(sweep, outer, at, done.get() + shift, count)
                kernel.store(sweep.stores, values, at, -1, count)
                folds.take(blocks[chain], values, count and kernel.mask(count))

            whole = length & -(chains * kernel.lanes)
            share = whole // chains
            with f.loop(0, share, kernel.lanes) as shift:
                for chain in range(chains):
                    adjacent, apart = shift * chains + chain * kernel.lanes, shift + share * chain
                    visit(chain, adjacent if kernel.machine.is_zen else apart, None)
            with f.loop(whole, length, kernel.lanes) as shift:
                visit(0, shift, length - shift)
            for block in blocks[1:]:
                folds.absorb(blocks[0], [part.get() for part in block])
            folds.absorb(totals, folds.as_total([part.get() for part in blocks[0]]))
            done.set(done.get() + length)
        self.visited.update(sweep.inner)
        return folds.results(folds.across_lanes([total.get() for total in totals]))

    def _prefetch(self, sweep: Sweep, at: list[Value], length: Value) -> None:
        """The next block of a single sweep. With several, the second fetches the next row."""
        kernel, f, sweeps = self.kernel, self.kernel.f, self.plan.sweeps
        if sweep is not sweeps[:2][-1] or not self.prefetches:
            return
        ahead = kernel.number("span") if len(sweeps) > 1 else length
        ahead = f.select(ahead < AHEAD, AHEAD, ahead)
        if kernel.machine.is_zen and len(sweeps) == 1:
            ahead = f.constant(ZEN_AHEAD)
        for x in _streams(kernel, sweeps[0], -1):
            kernel.prefetch(x.pointer(x.offset(at) + ahead))

    def _inner(
        self, sweep: Sweep, outer: Values, at: list[Value], position: Value, count: Value | None
    ) -> Values:
        kernel, f, values = self.kernel, self.kernel.f, dict(outer)

        def load(x: Operand) -> Value:
            return kernel.read(x, x.offset(at), -1, count)

        for index in sweep.inner:
            if index not in self.kept:
                values = kernel.compute([index], values, load)
                continue
            cell = f.at(f.scratch, self.kept.index(index) * KEPT_BYTES)
            dtype = kernel.program.instructions[index].dtype.compute
            cell = f.at(cell, position, TYPES[dtype])
            if index in self.visited:
                values[index] = as_expr(f.load(kernel.vectors.type(dtype), cell))
            else:
                values = kernel.compute([index], values, load)
                f.store(kernel.vectors.value(values[index]), cell)
        return values


class Panel:
    """Neighbouring rows, a lane each. What outlives a vector waits in cells of scratch memory."""

    def __init__(
        self, kernel: Kernel, knobs: Knobs, row: list[Value], begin: Value, end: Value
    ) -> None:
        self.kernel, self.plan, self.bounds = kernel, knobs.sweeps, (begin, end)
        self.cell_bytes, self.cells_used = 8 * knobs.panel, 0
        self.outer, self.first = row[:-1], row[-1] * kernel.number("width")
        self.width = kernel.f.min(kernel.number("width"), kernel.number("edge") - self.first)
        self.axis = len(row) - 1
        self.constants: Values = {}
        self.saved: dict[int, Cell] = {}

    def write(self) -> None:
        kernel, f = self.kernel, self.kernel.f
        totals: list[Cell] = []
        folds = Folds(kernel, Sweep((), (), (), ()))
        for sweep in self.plan.sweeps:
            with f.loop(0, self.width, kernel.lanes) as shift:
                values = self._outer(sweep.before, folds, totals, shift)
                for index in sorted(values.keys() - self.saved.keys()):
                    if values[index].is_constant:
                        self.constants[index] = values[index]
                    else:
                        self.saved[index] = self._cell(kernel.vectors.value(values[index]), shift)
                folds = Folds(kernel, sweep)
                totals = [self._cell(part, shift) for part in folds.as_total(folds.identity())]
            self._sweep(sweep, folds, totals)
        with f.loop(0, self.width, kernel.lanes) as shift:
            values = self._outer(self.plan.after, folds, totals, shift)
            kernel.store(self.plan.stores, values, self._row(shift), self.axis, self.width - shift)

    def _row(self, shift: Value) -> list[Value]:
        return [*self.outer, self.first + shift]

    def _cell(self, first: Value, shift: Value) -> "Cell":
        cell = Cell(self.cells_used * self.cell_bytes, first.type, first.element)
        self.cells_used += 1
        cell.set(shift, first)
        return cell

    def _known(self, shift: Value) -> Values:
        return self.constants | {
            index: as_expr(cell.get(shift)) for index, cell in self.saved.items()
        }

    def _compute(
        self, indices: Sequence[int], values: Values, at: list[Value], shift: Value
    ) -> Values:
        kernel, count = self.kernel, self.width - shift
        return kernel.compute(
            indices, values, lambda x: kernel.read(x, x.offset(at), self.axis, count)
        )

    def _outer(
        self, indices: Sequence[int], folds: Folds, totals: list["Cell"], shift: Value
    ) -> Values:
        """The outer values so far, given the totals of the sweep that has just ended."""
        values = self._known(shift) | folds.results([total.get(shift) for total in totals])
        return self._compute(indices, values, self._row(shift), shift)

    def _ahead(self, x: Operand) -> Value:
        """The next block; or further along a wide panel, if that would overfill the L1 cache."""
        f = self.kernel.f
        block = f.integer(x.strides[-1]) * PANEL_BLOCK
        return block if self.kernel.machine.is_zen else f.select(self.width > 512, 128, block)

    def _sweep(self, sweep: Sweep, folds: Folds, totals: list["Cell"]) -> None:
        kernel, f = self.kernel, self.kernel.f
        with (
            kernel.runs(*self.bounds, kernel.numbers("reduced"), PANEL_BLOCK) as (start, length),
            f.loop(0, self.width, kernel.lanes) as shift,
        ):
            outer = self._known(shift)
            block = [Variable(part) for part in folds.identity()]

            def visit(position: Value) -> None:
                at = [*self._row(shift), *start[:-1], position]
                for x in _streams(kernel, sweep, self.axis):
                    kernel.prefetch(x.pointer(x.offset(at) + self._ahead(x)))
                values = self._compute(sweep.inner, outer, at, shift)
                kernel.store(sweep.stores, values, at, self.axis, self.width - shift)
                folds.take(block, values)

            def rolled() -> None:
                with f.loop(start[-1], start[-1] + length) as position:
                    visit(position)

            def unrolled() -> None:
                """Each load then walks along one stream, as a prefetcher expects."""
                for step in range(PANEL_BLOCK):
                    visit(start[-1] + step)

            if len(sweep.inner) <= LONGEST_UNROLLED:
                f.either(length.equals(PANEL_BLOCK), unrolled, rolled)
            else:
                rolled()
            new = folds.as_total([part.get() for part in block])
            for cell, part in zip(
                totals, folds.combine([t.get(shift) for t in totals], new), strict=True
            ):
                cell.set(shift, part)


class Cell(NamedTuple):
    """One value for each row of a panel."""

    start: int  # bytes into scratch memory
    type: str
    element: str

    def _at(self, shift: Value) -> Value:
        f = shift.function
        return f.at(f.at(f.scratch, self.start), shift, self.element)

    def get(self, shift: Value) -> Value:
        return shift.function.load(self.type, self._at(shift))

    def set(self, shift: Value, value: Value) -> None:
        shift.function.store(value, self._at(shift))
