"""The code of cpu.gemv. A task takes some columns of one matrix, and sums into scratch memory."""

import itertools
from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.cpu import groups
from fuseplan.engines.cpu.expressions import TYPES
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Operand, Spec
from fuseplan.engines.cpu.operands import BATCH, MN, Form, K, Reader
from fuseplan.engines.cpu.products import LINE
from fuseplan.fusion.problems import Program
from fuseplan.runtime.steps import CPU_SCRATCH
from fuseplan.scalar.expr import Expr

MOST_COLUMNS = 4096
PITCH = MOST_COLUMNS + 256  # of a row of sums, whose last vectors overshoot
ROW_BLOCK = 16  # rows that meet a column while it is in a cache
assert PITCH * (ROW_BLOCK + 4) * 8 <= CPU_SCRATCH


class Knobs(NamedTuple):
    rows: int
    lines: int  # of `b` that are read side by side
    lanes: int
    b: Form
    is_grouped: bool


def write(spec: Spec[Knobs]) -> Kernel:
    kernel = Kernel(spec, spec.knobs.lanes)
    (Dots if spec.knobs.b.along == K else Axpys)(kernel, spec.knobs).write()
    return kernel


class Task:
    def __init__(self, kernel: Kernel, knobs: Knobs) -> None:
        self.kernel, self.knobs, self.f = kernel, knobs, kernel.f
        self.matrix, across = kernel.unflatten(self.f.task, kernel.numbers("grid"))
        self.a, self.b = kernel.operands["a"], Reader(kernel, "b", knobs.b).at(BATCH, self.matrix)
        self.element = TYPES[self.a.spec.dtype.compute]
        self.type = vector(self.element, kernel.lanes)
        self.zero = self.f.constant("zeroinitializer", self.type)
        self.m, n, self.k = kernel.numbers("sizes")
        self.left = across * kernel.number("width")
        self.width = self.f.min(kernel.number("width"), n - self.left)

        # With one row, scales would take a third of the arithmetic. They go on partial sums.
        scaled = _scaled_parts(knobs.b.program, self.b.steady(K)) if knobs.rows == 1 else None
        if not scaled or (knobs.b.along == K and len(set(scaled[1])) > 1):  # a dot has one sum
            scaled = [*knobs.b.program.results], []
        self.parts, self.scales = scaled
        self.needed = programs.needed(knobs.b.program, self.parts)

    def write(self) -> None:
        f, kernel = self.f, self.kernel
        begin, end, rows_before = f.constant(0), self.m, self.matrix * self.m
        if self.knobs.is_grouped:
            (begin, end), rows_before = groups.stretch(kernel, self.matrix, self.m), f.constant(0)
            self.k = f.select(groups.is_past_last(kernel, self.matrix), 0, self.k)
        with f.loop(begin, end, ROW_BLOCK) as self.top:
            self.height = f.min(ROW_BLOCK, end - self.top)
            self.multiply()
            with f.loop(0, self.height) as row:
                flat = rows_before + self.top + row
                self.finish(row, kernel.unflatten(flat, kernel.numbers("lead")))

    def multiply(self) -> None:
        raise NotImplementedError

    def finish(self, row: Value, at: list[Value]) -> None:
        with self.f.loop(0, self.width, self.kernel.lanes) as column:
            sums = self.f.load(self.type, self.sums(row, column))
            self.kernel.evaluate([*at, self.left + column], self.width - column, sums)

    def sums(self, row: Integer, column: Integer) -> Value:
        return self.f.at(self.f.scratch, self.f.integer(row) * PITCH + column, self.element)

    def rows_of_a(self, first: Value) -> list[Operand]:
        """Those past the end repeat the last, and their sums are never used."""
        batch = self.kernel.unflatten(self.matrix, self.kernel.numbers("batch"))
        rows = (self.top + self.f.min(first + i, self.height - 1) for i in range(self.knobs.rows))
        return [self.a.moved(self.a.offset([*batch, row])) for row in rows]

    def add(self, total: Variable, a: Value, b: Expr, count: Value | None = None) -> None:
        f, old = self.f, total.get()
        new = f.intrinsic("fmuladd", a, self.kernel.vectors.value(b), old)
        total.set(new if count is None else f.select(self.kernel.mask(count), new, old))


def _scaled_parts(program: Program, steady: list[int]) -> tuple[list[int], list[int]] | None:
    """If every part is some value times a steady scale: those values, and the scales."""
    steps, values, scales = program.instructions, [], []
    for index in program.results:
        dtype = steps[index].dtype.compute
        while steps[index].op == "retype" and steps[steps[index].args[0]].dtype.compute is dtype:
            (index,) = steps[index].args
        args = sorted(steps[index].args, key=steady.__contains__)
        if steps[index].op != "multiply" or args[1] not in steady:
            return None
        if any(steps[arg].dtype.compute is not dtype for arg in args):
            return None
        values.append(args[0])
        scales.append(args[1])
    return values, scales


class Dots(Task):
    """For `b` that runs along K: a tile of dot products, with a vector of partial sums for each."""

    def multiply(self) -> None:
        f, knobs = self.f, self.knobs
        *outer, length = self.b.sizes[K]
        self.plane = self.k // len(self.parts)
        runs = self.plane // length
        with (
            f.loop(0, self.width, knobs.lines) as column,
            f.loop(0, self.height, knobs.rows) as row,
        ):
            columns = (self.left + f.min(column + j, self.width - 1) for j in range(knobs.lines))
            lines, rows = [self.b.at(MN, each) for each in columns], self.rows_of_a(row)
            ahead = self.b.at(MN, self.left + column + knobs.lines).lead
            self.ahead = None if ahead.spec.is_position else Variable(ahead.start)
            totals = [[Variable(self.zero) for _ in rows] for _ in lines]
            with f.loop(0, runs) as run:
                start = self.kernel.unflatten(run, outer)
                moved = [line.moved(K, start) for line in lines]
                self._add_run(totals, moved, [x.moved(run * length) for x in rows], length)
            for j, line in enumerate(totals):
                for i, total in enumerate(line):
                    f.store(f.sum_of_lanes(total.get()), self.sums(row + i, column + j))

    def _prefetch(self) -> None:
        """The next tile's lines, as one stream: a processor follows that better than several."""
        if self.ahead:
            size = self.knobs.lines * self.kernel.lanes * self.b.lead.spec.dtype.size
            for line in range(0, size, LINE):
                self.kernel.prefetch(self.f.at(self.ahead.get(), line))
            self.ahead.set(self.f.at(self.ahead.get(), size))

    def _add_run(
        self, totals: list[list[Variable]], lines: list[Reader], rows: list[Operand], length: Value
    ) -> None:
        steady = [i for i in self.b.steady() if i in self.needed]
        known = [line.compute(steady, {}) for line in lines]
        planes = [[x.moved(self.plane * part) for x in rows] for part in range(len(self.parts))]
        sums = [[Variable(self.zero)] for _ in lines] if self.scales else totals

        def visit(shift: Value, count: Value | None) -> None:
            self._prefetch()
            pairs = zip(lines, known, strict=True)
            computed = [line.compute(self.needed, values, shift, count) for line, values in pairs]
            for index, plane in zip(self.parts, planes, strict=True):
                for i, row in enumerate(plane):
                    a = self.kernel.read_from(row.pointer(shift), row.spec.dtype, 1, count)
                    for own, values in zip(sums, computed, strict=True):
                        self.add(own[i], a, values[index], count)

        self.kernel.each_vector(length, visit)
        if self.scales:
            scaling = programs.needed(self.knobs.b.program, self.scales)
            for (total,), (partial,), line in zip(totals, sums, lines, strict=True):
                self.add(total, partial.get(), line.compute(scaling, {})[self.scales[0]])


class Axpys(Task):
    """For `b` that runs along N: a few lines at a time are added to the sums. Until the end, those
    of each part lie together."""

    def _plane(self, row: Integer, part: int, shift: Integer) -> Value:
        return self.sums(row, shift + PITCH // len(self.parts) * part)

    def multiply(self) -> None:
        f, kernel, step = self.f, self.kernel, self.knobs.lines
        with f.loop(0, self.height, self.knobs.rows) as row:
            with f.loop(0, PITCH * self.knobs.rows, kernel.lanes) as column:
                f.store(self.zero, self.sums(row, column))
            rows, (*outer, length) = self.rows_of_a(row), self.b.sizes[K]
            with f.loop(0, self.k // length) as run:
                start, whole = kernel.unflatten(run, outer), length - length % step

                def add_lines(first: Value, count: int) -> None:
                    lines = [self.b.moved(K, [*start, first + j]) for j in range(count)]
                    ks = [run * length + first + j for j in range(count)]
                    places = [[x.pointer(k * x.strides[-1]) for x in rows] for k in ks]
                    dtype = self.a.spec.dtype
                    factors = [[kernel.read_from(at, dtype, 0) for at in own] for own in places]
                    self._add_lines(row, lines, factors, self.b.at(K, ks[0] + count))

                with f.loop(0, whole, step) as first:
                    add_lines(first, step)
                with f.loop(whole, length) as first:
                    add_lines(first, 1)

    def _add_lines(
        self, row: Value, lines: list[Reader], factors: list[list[Value]], ahead: Reader
    ) -> None:
        f, parts = self.f, len(self.parts)
        with self.b.runs(self.left // parts, (self.left + self.width) // parts) as run:
            start, length, done = run
            moved = [line.moved(MN, start) for line in lines]
            known = [line.compute(self.b.steady(), {}) for line in moved]
            rows, following = range(self.knobs.rows), ahead.moved(MN, start).lead
            planes = [self._plane(row + i, part, done) for i in rows for part in range(parts)]

            def visit(shift: Value, count: Value | None) -> None:
                self._prefetch(following, shift, len(lines))
                places = [f.at(plane, shift, self.element) for plane in planes]
                totals = [Variable(f.load(self.type, place)) for place in places]
                sums = [Variable(self.zero) for _ in totals] if self.scales else totals
                shared = moved[0].compute(self.b.steady(K), known[0], shift, count)
                shared = {index: shared[index] for index in self.b.steady(K)}
                for line, steady, column in zip(moved, known, factors, strict=True):
                    values = line.compute(self.needed, steady | shared, shift, count)
                    pairs = itertools.product(column, self.parts)
                    for total, (factor, part) in zip(sums, pairs, strict=True):
                        self.add(total, factor, values[part], count)
                for total, partial, scale in zip(totals, sums, self.scales, strict=False):
                    self.add(total, partial.get(), shared[scale], count)
                for total, place in zip(totals, places, strict=True):
                    f.store(total.get(), place)

            self.kernel.each_vector(length, visit)

    def _prefetch(self, first: Operand, shift: Value, count: int) -> None:
        """The next lines take turns: each vector fetches a longer stretch of one of them."""
        if not first.spec.is_position:
            turn = shift // self.kernel.lanes % count
            at = first.pointer(shift - turn * self.kernel.lanes + turn * first.strides[-1])
            for line in range(0, count * self.kernel.lanes * first.spec.dtype.size, LINE):
                self.kernel.prefetch(self.f.at(at, line))

    def finish(self, row: Value, at: list[Value]) -> None:
        f, parts, spare = self.f, len(self.parts), self.f.constant(ROW_BLOCK)
        with f.loop(0, self.width // parts, self.kernel.lanes) as shift:
            vectors = [f.load(self.type, self._plane(row, part, shift)) for part in range(parts)]
            f.store(f.interleaved(vectors), self.sums(spare, shift * parts))
        super().finish(spare, at)
