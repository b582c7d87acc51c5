"""A matmul's operands as programs, which kernels run along lines: rows of K, or of M or N.

Where a byte holds several values, the program has a result for each, so that a vector is always
loaded whole. A line's elements then come as so many vectors, in turns.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32, INT8, INT64
from fuseplan.engines.cpu.expressions import TYPES
from fuseplan.engines.cpu.ir import Integer, Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Launch, Operand, Values
from fuseplan.fusion.problems import POSITION, Access, Body, Contraction, Program
from fuseplan.fusion.terms import Term, Terms, formulas_of, results_of
from fuseplan.graph.ops.packing import DECODE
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

    def step(self, input: int) -> int:
        """Its stride within a run."""
        return self.body.inputs[input].strides[sum(map(len, self.axes[: self.along + 1])) - 1]

    def add_to(self, launch: Launch, name: str) -> None:
        launch.body(self.body, f"{name}_")
        launch.numbers(**{f"{name}_axis{axis}": sizes for axis, sizes in enumerate(self.axes)})


def lines_of(problem: Contraction, name: str, along: int | None = None) -> Lines:
    """By default they run as the operand's largest input does."""
    operand, shape = problem.operand(name)
    axes: tuple[Shape, ...] = tuple((size,) for size in shape)
    body = formulas_of([Terms().load(operand)], approximate=False)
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
    """About, to compute one vector. What stays the same within a run does not count."""
    varying: dict[int, str] = {}
    for index, step in enumerate(lines.body.program.instructions):
        moves = step.op == "load" and lines.step(step.value) != 0
        if moves or any(arg in varying for arg in step.args):
            varying[index] = step.op
    work = sum({"retype": 0.1, "gather": 6}.get(op, 0.2) for op in varying.values())
    return (work + 8 * (lines.step(lines.lead) != 1)) / lines.form.parts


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
                return _simplified(terms, term)
            whole: Access = term.value
            shift = sum(n * step for n, step in zip(place, whole.strides[first:], strict=False))
            access = whole.moved(whole.strides[:first] + whole.strides[stop:], by=shift)
            is_known = access.buffer == POSITION and not any(access.strides)
            is_known = is_known and type(access.offset) is int
            return terms.number(access.offset, INT64) if is_known else terms.load(access)

        results += results_of(body, terms, fixed)
    return formulas_of(results, body.program.approximate)


def _simplified(terms: Terms, term: Term) -> Term:
    """Once it is known which half of a byte is meant, it takes fewer instructions."""
    first = term.args[0] if term.args else term
    if term.op == "where" and first.op == "equal":
        a, b = first.args
        if a.op == b.op == "number" and a.dtype is b.dtype is INT64:
            return term.args[1 if a is b else 2]
    if term.op == DECODE.name and ("kind", "int4") in term.value and first.op == "load":
        signed = terms.load(first.value._replace(dtype=INT8))  # the high half is then one shift
        return terms.make(term.op, term.dtype, (signed,), term.value, (INT8,))
    is_widened = term.op in ("cast", "retype") and term.dtype.compute is FLOAT32
    if is_widened and first.op == DECODE.name and first.value == (("kind", "int4"), ("shift", 0)):
        attrs = (*first.value, ("as_float", True))
        return terms.make(first.op, term.dtype, first.args, attrs, first.operand_types)
    return term


class Reader:
    """Writes the code that computes an operand's vectors, from some place in it on.

    LLVM hoists nothing out of our loops, so each loop moves a reader as far as it knows.
    """

    def __init__(self, kernel: Kernel, name: str, form: Form) -> None:
        self.kernel, self.f, self.form = kernel.running(form.program, f"{name}_"), kernel.f, form
        self.sizes = [kernel.numbers(f"{name}_axis{axis}") for axis in (BATCH, MN, K)]
        self._starts = [0, *itertools.accumulate(map(len, self.sizes))]
        self._axis = self._starts[form.along + 1] - 1

    @property
    def lead(self) -> Operand:
        return self.kernel.operands[f"in{self.form.lead}"]

    def moved(self, axis: int, coordinates: Sequence[Value]) -> "Reader":
        """On the first factors of an axis."""
        reader, steps = copy.copy(self), self.form.program.instructions
        inputs = {
            f"in{x.value}": self.kernel.operands[f"in{x.value}"] for x in steps if x.op == "load"
        }
        moved = {n: x.moved(x.offset(coordinates, self._starts[axis])) for n, x in inputs.items()}
        reader.kernel = self.kernel.viewing(moved)
        return reader

    def at(self, axis: int, flat: Value) -> "Reader":
        return self.moved(axis, self.kernel.unflatten(flat, self.sizes[axis]))

    def steady(self, axis: int | None = None) -> list[int]:
        """The instructions that stay the same along an axis's last factor; by default, in a run."""
        return self.kernel.invariant([self._axis if axis is None else self._starts[axis + 1] - 1])

    def compute(
        self, indices: Sequence[int], known: Values, shift: Integer = 0, count: Value | None = None
    ) -> Values:
        """For the vector that lies so far along the run."""

        def load(x: Operand) -> Value:
            return self.kernel.read(x, x.offset([shift], self._axis), self._axis, count)

        return self.kernel.compute([index for index in indices if index not in known], known, load)

    @contextmanager
    def runs(self, begin: Value, end: Value) -> Iterator[tuple[list[Value], Value, Value]]:
        """Within a line: each run's first place, its length, and how far it is from `begin`."""
        done = Variable(self.f.constant(0))
        with self.kernel.runs(begin, end, self.sizes[self.form.along]) as (start, length):
            yield start, length, done.get()
            done.set(done.get() + length)

    def fill(self, to: Value, begin: Value, count: Value) -> None:
        """Store a stretch of this line. A few vectors before and after it may be overwritten."""
        f, parts, program = self.f, self.form.parts, self.form.program
        element = TYPES[program.instructions[program.results[0]].dtype.compute]
        to, end = f.at(to, 0 - begin % parts, element), (begin + count + (parts - 1)) // parts
        with self.runs(begin // parts, end) as (start, length, done):
            run, first = self.moved(self.form.along, start), f.at(to, done * parts, element)
            known = run.compute(self.steady(), {})

            def store(shift: Value, left: Value | None) -> None:
                values = run.compute(range(len(program.instructions)), known, shift, left)
                vectors = [self.kernel.vectors.value(values[result]) for result in program.results]
                f.store(f.interleaved(vectors), f.at(first, shift * parts, element))

            self.kernel.each_vector(length, store)
