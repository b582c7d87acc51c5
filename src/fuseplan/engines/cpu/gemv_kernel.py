"""The code of cpu.gemv. A task takes some columns of one matrix, and sums into scratch memory."""

from typing import NamedTuple

from fuseplan.engines import programs
from fuseplan.engines.cpu import groups
from fuseplan.engines.cpu.expressions import TYPES
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Spec, Values
from fuseplan.engines.cpu.operands import BATCH, MN, Form, K, Reader
from fuseplan.engines.cpu.products import LINE
from fuseplan.runtime.steps import CPU_SCRATCH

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
        self.a, self.b = kernel.operands["a"], Reader(kernel, "b", knobs.b)
        self.element = TYPES[self.a.spec.dtype.compute]
        self.type = vector(self.element, kernel.lanes)
        self.zero = self.f.constant("zeroinitializer", self.type)
        self.m, n, self.k = kernel.numbers("sizes")
        self.matrix, across = kernel.unflatten(self.f.task, kernel.numbers("grid"))
        self.left = across * kernel.number("width")
        self.width = self.f.min(kernel.number("width"), n - self.left)
        self.batch = self.b.place(BATCH, self.matrix)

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
                self.finish(
                    row, kernel.unflatten(rows_before + self.top + row, kernel.numbers("lead"))
                )

    def multiply(self) -> None:
        raise NotImplementedError

    def finish(self, row: Value, at: list[Value]) -> None:
        with self.f.loop(0, self.width, self.kernel.lanes) as column:
            sums = self.f.load(self.type, self.sums(row, column))
            self.kernel.evaluate([*at, self.left + column], self.width - column, sums)

    def sums(self, row: Integer, column: Integer) -> Value:
        return self.f.at(self.f.scratch, self.f.integer(row) * PITCH + column, self.element)

    def rows_of_a(self, first: Value) -> list[Value]:
        """Their offsets. Those past the end repeat the last, and their sums are never used."""
        batch = self.kernel.unflatten(self.matrix, self.kernel.numbers("batch"))
        rows = (self.top + self.f.min(first + i, self.height - 1) for i in range(self.knobs.rows))
        return [self.a.offset([*batch, row]) for row in rows]

    def add(self, total: Variable, a: Value, b: Value, count: Value | None) -> None:
        new = self.f.intrinsic("fmuladd", a, b, total.get())
        total.set(
            new if count is None else self.f.select(self.kernel.mask(count), new, total.get())
        )


def _scaled_parts(b: Reader) -> tuple[list[int], int] | None:
    """If every part is some value times one scale that lasts a run: those values, and the scale."""
    steps, steady = b.form.program.instructions, set(b.steady())
    values, scales = [], set()
    for index in b.form.program.results:
        dtype = steps[index].dtype.compute
        while steps[index].op == "retype" and steps[steps[index].args[0]].dtype.compute is dtype:
            (index,) = steps[index].args
        args = sorted(steps[index].args, key=steady.__contains__)
        if steps[index].op != "multiply" or any(steps[x].dtype.compute is not dtype for x in args):
            return None
        values.append(args[0])
        scales.add(args[1])
    return (values, scales.pop()) if len(scales) == 1 and scales <= steady else None


class Dots(Task):
    """For `b` that runs along K: a tile of dot products, with a vector of partial sums for each."""

    def multiply(self) -> None:
        f, knobs = self.f, self.knobs
        # With one row, the scale would take a third of the arithmetic; it goes on each run's sum.
        scaled = _scaled_parts(self.b) if knobs.rows == 1 else None
        self.parts, self.scale = scaled or (list(knobs.b.program.results), None)
        with (
            f.loop(0, self.width, knobs.lines) as column,
            f.loop(0, self.height, knobs.rows) as row,
        ):
            columns = (self.left + f.min(column + j, self.width - 1) for j in range(knobs.lines))
            self.lines = [self.b.place(MN, each) for each in columns]
            self.rows = self.rows_of_a(row)
            self.ahead = Variable(self._next_tile(column))
            totals = [[Variable(self.zero) for _ in self.rows] for _ in self.lines]
            with self.b.runs(f.constant(0), self.k // knobs.b.parts) as run:
                self._run(totals, *run)
            for j, line in enumerate(totals):
                for i, total in enumerate(line):
                    f.store(f.sum_of_lanes(total.get()), self.sums(row + i, column + j))

    def _next_tile(self, column: Value) -> Value:
        line = self.b.place(MN, self.left + column + self.knobs.lines)
        lead = self.b.lead
        return (
            self.f.scratch
            if lead.spec.is_position
            else lead.pointer(lead.offset([*self.batch, *line]))
        )

    def _prefetch(self) -> None:
        """The next tile's lines, as one stream: a processor follows that better than several."""
        size = self.knobs.lines * self.kernel.lanes * self.b.lead.spec.dtype.size
        for line in range(0, size, LINE):
            self.kernel.prefetch(self.f.at(self.ahead.get(), line))
        self.ahead.set(self.f.at(self.ahead.get(), size))

    def _run(
        self, totals: list[list[Variable]], start: list[Value], length: Value, done: Value
    ) -> None:
        f, b, value = self.f, self.b, self.kernel.vectors.value
        steady = [
            b.compute(b.steady(), {}, b.coordinates(self.batch, x, start)) for x in self.lines
        ]
        # By line, part and row.
        sums = [[line] * len(self.parts) for line in totals]
        if self.scale is not None:
            chains = [[[Variable(self.zero)] for _ in self.parts[:2]] for _ in totals]
            sums = [[own[part % 2] for part in range(len(self.parts))] for own in chains]
        needed = programs.needed(b.form.program, self.parts)

        def visit(shift: Value, count: Value | None) -> None:
            self._prefetch()
            along = [*start[:-1], start[-1] + shift]
            computed: list[Values] = [
                b.compute(needed, known, b.coordinates(self.batch, line, along), count)
                for line, known in zip(self.lines, steady, strict=True)
            ]
            for part, index in enumerate(self.parts):
                k = self.k // len(self.parts) * part + done + shift
                for i, row in enumerate(self.rows):
                    a = self.kernel.read_from(self.a.pointer(row + k), self.a.spec.dtype, 1, count)
                    for own, values in zip(sums, computed, strict=True):
                        self.add(own[part][i], a, value(values[index]), count)

        self.kernel.each_vector(length, visit)
        if self.scale is not None:
            for (total,), own, known in zip(totals, chains, steady, strict=True):
                run = (
                    f.binary("fadd", own[0][0].get(), own[1][0].get())
                    if own[1:]
                    else own[0][0].get()
                )
                self.add(total, run, value(known[self.scale]), None)


class Axpys(Task):
    """For `b` that runs along N: a few lines at a time are added to the sums, part by part."""

    def _part(self, row: Integer, part: int, shift: Value) -> Value:
        return self.sums(row, shift + PITCH // self.knobs.b.parts * part)

    def multiply(self) -> None:
        f, step = self.f, self.knobs.lines
        with f.loop(0, self.height, self.knobs.rows) as row:
            with f.loop(0, PITCH * self.knobs.rows, self.kernel.lanes) as column:
                f.store(self.zero, self.sums(row, column))
            rows, whole = self.rows_of_a(row), self.k - self.k % step
            with f.loop(0, whole, step) as k:
                self._add_lines(row, rows, [k + j for j in range(step)])
            with f.loop(whole, self.k) as k:
                self._add_lines(row, rows, [k])

    def _add_lines(self, first: Value, rows: list[Value], ks: list[Value]) -> None:
        f, b, a, parts = self.f, self.b, self.a, self.knobs.b.parts
        lines = [b.place(K, k) for k in ks]
        ahead = [b.place(K, k + len(ks)) for k in ks]
        factors = [
            [
                self.kernel.read_from(a.pointer(row + k * a.strides[-1]), a.spec.dtype, 0)
                for row in rows
            ]
            for k in ks
        ]
        with b.runs(self.left // parts, (self.left + self.width) // parts) as (start, length, done):
            steady = [b.compute(b.steady(), {}, b.coordinates(self.batch, x, start)) for x in lines]

            def visit(shift: Value, count: Value | None) -> None:
                along = [*start[:-1], start[-1] + shift]
                for line in ahead if not b.lead.spec.is_position else ():
                    self.kernel.prefetch(
                        b.lead.pointer(b.lead.offset(b.coordinates(self.batch, line, along)))
                    )
                places = [
                    [self._part(first + i, part, done + shift) for part in range(parts)]
                    for i in range(len(rows))
                ]
                totals = [[Variable(f.load(self.type, place)) for place in own] for own in places]
                for line, known, column in zip(lines, steady, factors, strict=True):
                    vectors = b.vectors(known, b.coordinates(self.batch, line, along), count)
                    for own, factor in zip(totals, column, strict=True):
                        for total, values in zip(own, vectors, strict=True):
                            self.add(total, factor, values, count)
                for own, own_places in zip(totals, places, strict=True):
                    for total, place in zip(own, own_places, strict=True):
                        f.store(total.get(), place)

            self.kernel.each_vector(length, visit)

    def finish(self, row: Value, at: list[Value]) -> None:
        f, parts, spare = self.f, self.knobs.b.parts, self.f.constant(ROW_BLOCK)
        with f.loop(0, self.width // parts, self.kernel.lanes) as shift:
            vectors = [f.load(self.type, self._part(row, part, shift)) for part in range(parts)]
            f.store(f.interleaved(vectors), self.sums(spare, shift * parts))
        super().finish(spare, at)
