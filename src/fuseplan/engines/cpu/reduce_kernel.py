"""The code of cpu.reduce. reduce.py chooses between a row and a panel, and their sizes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuseplan.engines.cpu.expressions import TYPES, as_expr
from fuseplan.engines.cpu.folds import Folds
from fuseplan.engines.cpu.ir import Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Operand, Spec, Values
from fuseplan.engines.programs import Sweep, Sweeps

ROW_BLOCK = 1024  # elements that are summed in float32 before they join the total
PANEL_BLOCK = 8  # the same across rows; so many streams are also what a prefetcher can follow
CHAINS = 4  # vectors of a row that are folded side by side: neighbours on a Zen, else streams
LONGEST_UNROLLED = 8  # instructions; a longer formula hides that latency by itself
LONGEST_KEPT = 1 << 15  # elements of a row
KEPT_BYTES = 8 * LONGEST_KEPT + 128  # for each value
AHEAD = 1024  # elements, at least. A processor's own prefetcher stops at the end of each page.
ZEN_AHEAD = 640  # in its single stream; any further is slower than no prefetch


Shared = Callable[[Value], Values]  # given a position within a block


class Knobs(NamedTuple):
    sweeps: Sweeps
    is_split: bool  # the first kept axis numbers the splits of a row
    panel: int  # rows, at most; 0 if vectors lie along the rows
    kept: frozenset[int]  # inner values that wait in scratch memory for a later sweep
    has_strands: bool  # neighbours in a panel are parts of one row
    prefetches: bool = True


def _is_plain_stream(spec: Spec[Knobs]) -> bool:
    """A Zen reads rows fastest in halves of a cache line, with its own prefetcher alone. That
    wins where wide elements are folded just as they are loaded."""
    first, *later = spec.knobs.sweeps.sweeps
    if not spec.machine.is_zen or spec.knobs.panel or later or len(first.inner) != 1:
        return False
    return all(operand.dtype.size >= 4 for _, operand in spec.operands)


def write(spec: Spec[Knobs]) -> Kernel:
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
        self.has_strands = knobs.has_strands
        self.cell_bytes, self.cells_used = 8 * knobs.panel, 0
        self.outer, self.first = row[:-1], row[-1] * kernel.number("width")
        self.width = kernel.f.min(kernel.number("width"), kernel.number("edge") - self.first)
        self.axis = len(row) - 1
        self.saved: dict[int, Cell] = {}
        self.common, self.zero = kernel.invariant([self.axis]), kernel.f.constant(0)
        outer = {i for sweep in self.plan.sweeps for i in sweep.before}.union(self.plan.after)
        alike = [index for index in self.common if index in outer]
        self.alike = self._compute(alike, {}, self._row(self.zero), self.zero)  # in every row

    def write(self) -> None:
        kernel, f = self.kernel, self.kernel.f
        totals: list[Cell] = []
        folds = Folds(kernel, Sweep((), (), (), ()))
        for sweep in self.plan.sweeps:
            with f.loop(0, self.width, kernel.lanes) as shift:
                values = self._outer(sweep.before, folds, totals, shift)
                for index in sorted(values.keys() - self.saved.keys() - self.alike.keys()):
                    self.saved[index] = self._cell(kernel.vectors.value(values[index]), shift)
                folds = Folds(kernel, sweep)
                totals = [self._cell(part, shift) for part in folds.as_total(folds.identity())]
            self._sweep(sweep, folds, totals)
            if self.has_strands and totals:
                self._join(folds, totals)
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
        return self.alike | {index: as_expr(cell.get(shift)) for index, cell in self.saved.items()}

    def _compute(
        self, indices: Sequence[int], values: Values, at: list[Value], shift: Value
    ) -> Values:
        """Those that `values` lacks."""
        kernel, count = self.kernel, self.width - shift
        missing = [index for index in indices if index not in values]
        return kernel.compute(
            missing, values, lambda x: kernel.read(x, x.offset(at), self.axis, count)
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
        with kernel.runs(*self.bounds, kernel.numbers("reduced"), PANEL_BLOCK) as (start, length):
            shared = self._shared(sweep, start, length)
            with f.loop(0, self.width, kernel.lanes) as shift:
                block = self._block(sweep, folds, start, length, shift, shared)
                new = folds.combine([total.get(shift) for total in totals], folds.as_total(block))
                for cell, part in zip(totals, new, strict=True):
                    cell.set(shift, part)

    def _join(self, folds: Folds, totals: list["Cell"]) -> None:
        """Each strand gets the totals of its whole row."""
        kernel, f, strands = self.kernel, self.kernel.f, self.kernel.number("strands")

        def parts(strand: Value) -> list[Value]:
            return [f.spread(total.one.get(strand), kernel.lanes) for total in totals]

        with f.loop(0, self.width, strands) as first:
            whole = [Variable(part) for part in parts(first)]
            with f.loop(first + 1, first + strands) as strand:
                folds.absorb(whole, parts(strand))
            with f.loop(first, first + strands) as strand:
                for total, part in zip(totals, whole, strict=True):
                    total.one.set(strand, f.extract(part.get(), 0))

    def _shared(self, sweep: Sweep, start: list[Value], length: Value) -> Shared:
        """What all rows compute alike, such as a gather's index, is done once for each position."""
        kernel, f, steps = self.kernel, self.kernel.f, self.kernel.program.instructions
        common = [index for index in sweep.inner if index in self.common]
        own = [index for index in sweep.inner if index not in self.common]
        used = {arg for index in own for arg in steps[index].args}
        wanted = [index for index in common if index in used and steps[index].args]
        if not wanted:
            return lambda step: {}
        lists = {index: self._list(TYPES[steps[index].dtype.compute]) for index in wanted}
        with f.loop(0, length) as step:
            at = [*self._row(self.zero), *start[:-1], start[-1] + step]
            values = self._compute(common, self.alike, at, self.zero)
            for index, (first, element) in lists.items():
                value = f.extract(kernel.vectors.value(values[index]), 0)
                f.store(value, f.at(first, step, element))

        def at_step(step: Value) -> Values:
            loaded = {i: f.load(x, f.at(first, step, x)) for i, (first, x) in lists.items()}
            return {i: as_expr(f.spread(value, kernel.lanes)) for i, value in loaded.items()}

        return at_step

    def _list(self, element: str) -> tuple[Value, str]:
        return self.kernel.f.allocate(f"[{PANEL_BLOCK} x {element}]"), element

    def _block(
        self,
        sweep: Sweep,
        folds: Folds,
        start: list[Value],
        length: Value,
        shift: Value,
        shared: Shared,
    ) -> list[Value]:
        """The states of one vector of rows, over a block of positions."""
        kernel, f, outer = self.kernel, self.kernel.f, self._known(shift)
        block = [Variable(part) for part in folds.identity()]

        def visit(step: Value) -> None:
            at = [*self._row(shift), *start[:-1], start[-1] + step]
            for x in _streams(kernel, sweep, self.axis):
                kernel.prefetch(x.pointer(x.offset(at) + self._ahead(x)))
            values = self._compute(sweep.inner, outer | shared(step), at, shift)
            kernel.store(sweep.stores, values, at, self.axis, self.width - shift)
            folds.take(block, values)

        def rolled() -> None:
            with f.loop(0, length) as step:
                visit(step)

        def unrolled() -> None:
            """Each load then walks along one stream, as a prefetcher expects."""
            for step in range(PANEL_BLOCK):
                visit(f.constant(step))

        if len(sweep.inner) <= LONGEST_UNROLLED:
            f.either(length.equals(PANEL_BLOCK), unrolled, rolled)
        else:
            rolled()
        return [part.get() for part in block]


class Cell(NamedTuple):
    """One value for each row of a panel."""

    start: int  # bytes into scratch memory
    type: str
    element: str

    @property
    def one(self) -> "Cell":
        """The same memory, a row at a time."""
        return self._replace(type=self.element)

    def _at(self, shift: Value) -> Value:
        f = shift.function
        return f.at(f.at(f.scratch, self.start), shift, self.element)

    def get(self, shift: Value) -> Value:
        return shift.function.load(self.type, self._at(shift))

    def set(self, shift: Value, value: Value) -> None:
        shift.function.store(value, self._at(shift))
