"""A matmul's operands as programs, which kernels run along lines: rows of K, or of M or N.

Where a byte holds several values, the program has a result for each, so that a vector is always
loaded whole. A line's elements then come as so many vectors, in turns.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fuseplan.dtypes import INT64
from fuseplan.engines.cpu.expressions import TYPES
from fuseplan.engines.cpu.ir import Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Launch, Operand, Values
from fuseplan.fusion.problems import POSITION, Access, Body, Contraction, Program
from fuseplan.fusion.terms import Term, Terms, formulas_of, results_of
from fuseplan.layout import Shape

MOST_PARTS = 8
BATCH, MN, K = range(3)


class Form(NamedTuple):
    """What of an operand is compiled in."""

    program: Program
    along: int  # the axis of its lines: MN or K
    lead: int  # the input that has most of its bytes

    @property
    def parts(self) -> int:
        return len(self.program.results)


class Lines(NamedTuple):
    axes: tuple[Shape, ...]  # the factors of BATCH, MN and K, less those that the results stand for
    body: Body
    along: int
    lead: int

    @property
    def form(self) -> Form:
        return Form(self.body.program, self.along, self.lead)

    @property
    def run(self) -> int:
        """How far vectors go along a line before other factors step."""
        return self.axes[self.along][-1]

    @property
    def is_contiguous(self) -> bool:
        last = sum(map(len, self.axes[: self.along + 1])) - 1
        return self.body.inputs[self.lead].strides[last] == 1

    def add_to(self, launch: Launch, name: str) -> None:
        launch.body(self.body, f"{name}_")
        launch.numbers(**{f"{name}_axis{axis}": sizes for axis, sizes in enumerate(self.axes)})


def lines_of(problem: Contraction, name: str, along: int | None = None) -> Lines:
    """By default they run as the operand's largest input does."""
    operand, shape = problem.operand(name)
    axes, body = tuple((size,) for size in shape), formulas_of([Terms().load(operand)], False)
    if prologue := problem.prologue(operand):
        axes, body = prologue.axes, prologue.body
    groups = [tuple(itertools.chain(*axes[:-2])), *axes[-2:]]
    for axis in (axis for axis in (BATCH, MN, K) if not groups[axis]):
        at, groups[axis] = sum(map(len, groups[:axis])), (1,)
        body = body.with_accesses(
            [x.moved([*x.strides[:at], 0, *x.strides[at:]]) for x in body.inputs]
        )

    sizes = [*itertools.chain(*groups)]
    lead = body.inputs[_largest(body, sizes)]
    starts = [0, *itertools.accumulate(map(len, groups))]
    if along is None:
        along = MN if 1 in lead.strides[starts[MN] : starts[K]] else K
    own = range(starts[along], starts[along + 1])
    last = next((at for at in reversed(own) if lead.strides[at] == 1), own[-1])
    inner = sizes[last + 1 : own.stop]
    if inner and all(type(size) is int for size in inner) and math.prod(inner) <= MOST_PARTS:
        body = _unrolled(body, last + 1, inner)
        groups[along] = groups[along][: -len(inner)]
    return Lines(tuple(groups), body, along, _largest(body, [*itertools.chain(*groups)]))


def cycles(lines: Lines) -> float:
    """About, to compute one vector."""
    ops = [step.op for step in lines.body.program.instructions]
    working = sum(op not in ("number", "scalar", "retype") for op in ops) + 30 * ops.count("gather")
    return (0.2 * working + 8 * (not lines.is_contiguous)) / lines.form.parts


def _largest(body: Body, sizes: Sequence[int]) -> int:
    def elements(number: int) -> tuple[float, bool]:
        access = body.inputs[number]
        moving = (float(n) for n, step in zip(sizes, access.strides, strict=True) if step)
        return math.prod(moving), access.buffer != POSITION

    return max(range(len(body.inputs)), key=elements)


def _unrolled(body: Body, first: int, sizes: Sequence[int]) -> Body:
    """With a result for each place on the factors from `first` on, which it loses."""
    terms, results, stop = Terms(), [], first + len(sizes)
    for place in itertools.product(*map(range, sizes)):

        def fixed(term: Term, place: Shape = place) -> Term:
            if term.op != "load":
                return term
            whole: Access = term.value
            shift = sum(n * step for n, step in zip(place, whole.strides[first:], strict=False))
            access = whole.moved(whole.strides[:first] + whole.strides[stop:], by=shift)
            is_known = access.buffer == POSITION and not any(access.strides)
            is_known = is_known and type(access.offset) is int
            return terms.number(access.offset, INT64) if is_known else terms.load(access)

        results += results_of(body, terms, fixed)
    return formulas_of(results, body.program.approximate)


class Reader:
    """Writes the code that computes an operand's vectors."""

    def __init__(self, kernel: Kernel, name: str, form: Form) -> None:
        self.kernel, self.f, self.form = kernel.running(form.program, f"{name}_"), kernel.f, form
        self.sizes = [kernel.numbers(f"{name}_axis{axis}") for axis in (BATCH, MN, K)]
        self._axis = sum(map(len, self.sizes[: form.along + 1])) - 1

    @property
    def lead(self) -> Operand:
        return self.kernel.operands[f"in{self.form.lead}"]

    def place(self, axis: int, flat: Value) -> list[Value]:
        return self.kernel.unflatten(flat, self.sizes[axis])

    def coordinates(self, batch: list[Value], line: list[Value], along: list[Value]) -> list[Value]:
        return [*batch, *line, *along] if self.form.along == K else [*batch, *along, *line]

    def steady(self) -> list[int]:
        """The instructions that stay the same within a run."""
        return self.kernel.invariant([self._axis])

    def compute(
        self, indices: Sequence[int], known: Values, at: list[Value], count: Value | None = None
    ) -> Values:
        kernel, missing = self.kernel, [index for index in indices if index not in known]
        return kernel.compute(
            missing, known, lambda x: kernel.read(x, x.offset(at), self._axis, count)
        )

    def vectors(self, known: Values, at: list[Value], count: Value | None) -> list[Value]:
        program = self.form.program
        values = self.compute(range(len(program.instructions)), known, at, count)
        return [self.kernel.vectors.value(values[result]) for result in program.results]

    @contextmanager
    def runs(self, begin: Value, end: Value) -> Iterator[tuple[list[Value], Value, Value]]:
        """Within a line: each run's first place, its length, and how far it is from `begin`."""
        done = Variable(self.f.constant(0))
        with self.kernel.runs(begin, end, self.sizes[self.form.along]) as (start, length):
            yield start, length, done.get()
            done.set(done.get() + length)

    def fill(self, to: Value, batch: Value, line: Value, begin: Value, count: Value) -> None:
        """Store a stretch of a line. A few vectors before and after it may be overwritten."""
        f, parts, program = self.f, self.form.parts, self.form.program
        element = TYPES[program.instructions[program.results[0]].dtype.compute]
        outer = self.place(BATCH, batch), self.place(MN + K - self.form.along, line)
        to = f.at(to, 0 - begin % parts, element)
        with self.runs(begin // parts, (begin + count + (parts - 1)) // parts) as (
            start,
            length,
            done,
        ):
            known = self.compute(self.steady(), {}, self.coordinates(*outer, start))

            def store(shift: Value, left: Value | None) -> None:
                at = self.coordinates(*outer, [*start[:-1], start[-1] + shift])
                place = f.at(to, (done + shift) * parts, element)
                f.store(f.interleaved(self.vectors(known, at, left)), place)

            self.kernel.each_vector(length, store)
