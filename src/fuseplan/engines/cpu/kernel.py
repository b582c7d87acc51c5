"""A CPU kernel's arguments, and how its code reads operands and runs the fused program.

Engines plan a `Launch` for each problem, which is cheap. The IR is written once for each `Spec`:
the part of a launch that holds no size or address.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from fuseplan.dtypes import DType
from fuseplan.engines import programs
from fuseplan.engines.cpu import indexed
from fuseplan.engines.cpu.expressions import TYPES, Vectors, as_expr, stored_type
from fuseplan.engines.cpu.ir import Function, Integer, Value, Variable, vector
from fuseplan.engines.cpu.machine import Machine, machine_of
from fuseplan.fusion.problems import POSITION, Access, Body, Program
from fuseplan.runtime.steps import Argument, Step, Target
from fuseplan.scalar import casts
from fuseplan.scalar.expr import Expr
from fuseplan.symbolic import specialized

K = TypeVar("K", bound=Hashable)  # an engine's knobs
Result = TypeVar("Result", bound=Value | None)


class OperandSpec(NamedTuple):
    dtype: DType
    is_position: bool
    strides: tuple[int | None, ...]  # None comes with the call; the others are compiled in


class Spec(NamedTuple, Generic[K]):
    machine: Machine
    knobs: K
    fields: tuple[tuple[str, int], ...]  # each argument's name and its number of words
    operands: tuple[tuple[str, OperandSpec], ...]
    program: Program


class Launch:
    def __init__(self, body: Body, known_strides: Sequence[int] = (0, 1)) -> None:
        self._program, self._known_strides = body.program, known_strides
        self._fields: dict[str, Sequence[Argument]] = {}
        self._operands: dict[str, OperandSpec] = {}
        self.body(body)

    def body(self, body: Body, prefix: str = "") -> None:
        """With a prefix, the arguments of a further program."""
        self._fields[f"{prefix}scalars"] = [programs.scalar_argument(x) for x in body.scalars]
        for number, access in enumerate(body.inputs):
            self.operand(f"{prefix}in{number}", access)
        for number, access in enumerate(body.outputs):
            self.operand(f"{prefix}out{number}", access)

    def numbers(self, **values: int | Sequence[int]) -> None:
        self._fields |= {name: v if isinstance(v, Sequence) else [v] for name, v in values.items()}

    def operand(self, name: str, access: Access) -> None:
        self._fields[name] = [programs.address_of(access), *access.strides]
        known = tuple(int(n) if n in self._known_strides else None for n in access.strides)
        self._operands[name] = OperandSpec(access.dtype, access.buffer == POSITION, known)

    def step(
        self,
        engine: str,
        write: Callable[[Spec[K]], Kernel],
        knobs: K,
        tasks: int,
        target: Target,
    ) -> Step:
        fields = tuple((name, len(words)) for name, words in self._fields.items())
        operands = tuple(self._operands.items())
        spec = Spec(machine_of(target), specialized(knobs), fields, operands, self._program)
        arguments = tuple(word for words in self._fields.values() for word in words)
        return Step(engine, _source(write, spec), arguments, tasks)


@functools.lru_cache(1024)
def _source(write: Callable[[Spec[K]], Kernel], spec: Spec[K]) -> str:
    return write(spec).f.text()


class Operand(NamedTuple):
    spec: OperandSpec
    start: Value  # a pointer, or for a position its first value
    strides: list[Integer]

    def offset(self, coordinates: Sequence[Integer], first: int = 0) -> Value:
        """The offset of these coordinates, which start at axis `first`."""
        total = self.start.function.constant(0)
        for axis, coordinate in enumerate(coordinates, first):
            if self.spec.strides[axis] != 0:
                total = total + coordinate * self.strides[axis]
        return total

    def pointer(self, offset: Integer) -> Value:
        return self.start.function.at(self.start, offset, stored_type(self.spec.dtype))

    def moved(self, offset: Integer) -> Operand:
        start = self.start + offset if self.spec.is_position else self.pointer(offset)
        return self._replace(start=start)


Values = dict[int, Expr]  # by instruction


class Kernel:
    """The function being written, with its arguments loaded."""

    def __init__(self, spec: Spec[K], lanes: int) -> None:
        self.f = f = Function()
        self.program, self.machine, self.lanes = spec.program, spec.machine, lanes
        self.vectors = Vectors(f, spec.machine, lanes)
        self.lane_numbers = f.sequence(range(lanes))
        self._words: dict[str, list[Value]] = {}
        start = 0
        for name, count in spec.fields:
            self._words[name] = [f.at(f.arguments, start + i, "i64") for i in range(count)]
            start += count
        self._numbers = {
            name: [f.load("i64", at) for at in ats] for name, ats in self._words.items()
        }
        self.operands = {name: self._operand(name, operand) for name, operand in spec.operands}

    def _operand(self, name: str, spec: OperandSpec) -> Operand:
        start, *words = self._numbers[name]
        if not spec.is_position:
            start = self.f.load("ptr", self._words[name][0])
        pairs = zip(spec.strides, words, strict=True)
        return Operand(spec, start, [word if known is None else known for known, word in pairs])

    def shifted(self, offsets: Sequence[Value]) -> Kernel:
        """A view in which the program's operands, inputs first, start that much further on."""
        pairs = zip(self.program_operands().items(), offsets, strict=True)
        return self.viewing({name: x.moved(offset) for (name, x), offset in pairs})

    def program_operands(self) -> dict[str, Operand]:
        return {name: x for name, x in self.operands.items() if name.startswith(("in", "out"))}

    def viewing(self, operands: dict[str, Operand]) -> Kernel:
        """The same function, with these in the place of its operands."""
        view = copy.copy(self)
        view.operands = self.operands | operands
        return view

    def running(self, program: Program, prefix: str) -> Kernel:
        """The same function, with a further program of its launch."""
        named = self.operands.items()
        view = self.viewing({n.removeprefix(prefix): x for n, x in named if n.startswith(prefix)})
        view.program, view._words = program, {"scalars": self._words[f"{prefix}scalars"]}
        return view

    def numbers(self, name: str) -> list[Value]:
        return self._numbers[name]

    def number(self, name: str) -> Value:
        return self._numbers[name][0]

    def unflatten(self, flat: Value, sizes: Sequence[Value]) -> list[Value]:
        coordinates = []
        for size in reversed(sizes[1:]):
            coordinates.append(flat % size)
            flat = flat // size
        return [flat, *reversed(coordinates)] if sizes else []

    @contextmanager
    def runs(
        self, begin: Value, end: Value, sizes: Sequence[Value], longest: int | None = None
    ) -> Iterator[tuple[list[Value], Value]]:
        """Loop over flat indices in runs along the last axis: their start and length."""
        f, position = self.f, Variable(begin)
        with f.repeat_while(lambda: position.get() < end):
            coordinates = self.unflatten(position.get(), sizes)
            length = f.min(end - position.get(), sizes[-1] - coordinates[-1])
            length = length if longest is None else f.min(length, longest)
            yield coordinates, length
            position.set(position.get() + length)

    def each_vector(self, length: Value, visit: Callable[[Value, Value | None], None]) -> None:
        """`visit` takes how far along it is, and the count of a last vector that is not whole."""
        whole = length & -self.lanes
        with self.f.loop(0, whole, self.lanes, is_hot=True) as shift:
            visit(shift, None)
        with self.f.when(whole < length):
            visit(whole, length - whole)

    # Memory. `count` is the number of lanes that exist; None means all.

    def mask(self, count: Value) -> Value:
        f = self.f
        narrow = f.convert("trunc", f.min(count, self.lanes), "i32")
        return f.sequence(range(self.lanes), "i32") < narrow

    def prefetch(self, pointer: Value) -> None:
        """A Zen streams up to twice as fast into its L2 cache as into its L1."""
        self.f.prefetch(pointer, level=2 if self.machine.is_zen else 1)

    def read(self, operand: Operand, offset: Value, axis: int, count: Value | None = None) -> Value:
        """A vector along an axis, in its compute type. Lanes that do not exist are not touched."""
        step = operand.strides[axis]
        if operand.spec.is_position:
            first = self.f.spread(operand.start + offset, self.lanes)
            return first if step == 0 else first + self.lane_numbers * step
        return self.read_from(operand.pointer(offset), operand.spec.dtype, step, count)

    def read_from(
        self, first: Value, dtype: DType, step: Integer, count: Value | None = None
    ) -> Value:
        f, element = self.f, stored_type(dtype)
        type = vector(element, self.lanes)

        def whole() -> Value:
            if step == 1:
                return f.load(type, first)
            if step == 2 and (self.machine.has_masks or dtype.size >= 4):
                return f.spaced_load(element, first, 2, self.mask(f.constant(self.lanes)))
            loaded = f.constant("poison", type)
            for lane in range(self.lanes):
                loaded = f.insert(loaded, f.load(element, f.at(first, step * lane, element)), lane)
            return loaded

        def part() -> Value:
            assert count is not None
            pointer = first if step == 1 else f.at(first, self.lane_numbers * step, element)
            return f.masked_load(type, pointer, self.mask(count))

        stored = (
            f.spread(f.load(element, first), self.lanes)
            if step == 0
            else self._whole_or_part(count, step, whole, part)
        )
        return self.vectors.widen(stored, dtype)

    def write(
        self, operand: Operand, offset: Value, axis: int, value: Value, count: Value | None = None
    ) -> None:
        """Along an axis that the operand does not move on, there is one element: lane 0."""
        f, step, first = self.f, operand.strides[axis], operand.pointer(offset)
        stored = self.vectors.narrow(value, operand.spec.dtype)

        def whole() -> None:
            if step == 1:
                return f.store(stored, first)
            if step == 2 and self.machine.has_masks:
                return f.spaced_store(stored, first, 2)
            for lane in range(self.lanes):
                f.store(f.extract(stored, lane), f.at(first, step * lane, stored.element))

        def part() -> None:
            assert count is not None
            pointer = first if step == 1 else f.at(first, self.lane_numbers * step, stored.element)
            f.masked_store(stored, pointer, self.mask(count))

        if step == 0:
            f.store(f.extract(stored, 0), first)
        else:
            self._whole_or_part(count, step, whole, part)

    def _whole_or_part(
        self,
        count: Value | None,
        step: Integer,
        whole: Callable[[], Result],
        part: Callable[[], Result],
    ) -> Result | Value:
        if count is None:
            return whole()
        if step == 1 and self.machine.has_masks:
            return part()
        return self.f.either(count >= self.lanes, whole, part)

    # The program

    def compute(
        self, indices: Sequence[int], values: Values, load: Callable[[Operand], Value]
    ) -> Values:
        """`values` with these instructions added. It must hold the accumulator, if one is used."""
        values = dict(values)
        for index in indices:
            step = self.program.instructions[index]
            if step.op == "number":
                values[index] = programs.number(step)
            elif step.op == "load":
                values[index] = as_expr(load(self.operands[f"in{step.value}"]))
            elif step.op == "scalar":
                word = self.f.load(
                    TYPES[programs.word_type(step)], self._words["scalars"][step.value]
                )
                values[index] = self.rendered(
                    casts.cast(as_expr(self.f.spread(word, self.lanes)), step.dtype)
                )
            elif step.op == "gather":
                table, at = (self.vectors.value(values[arg]) for arg in step.args)
                values[index] = as_expr(indexed.gather(self.vectors, table, at, step.dtype))
            elif step.op not in ("accumulator", "scatter"):
                self.f.comment(step.op)
                args = [values[arg] for arg in step.args]
                values[index] = self.rendered(
                    programs.formula(step, args, self.program.approximate)
                )
        return values

    def invariant(self, axes: Sequence[int], indices: Sequence[int] | None = None) -> list[int]:
        """Those instructions whose values stay the same along these axes."""
        found: list[int] = []
        for index in range(len(self.program.instructions)) if indices is None else indices:
            step = self.program.instructions[index]
            if step.op == "load":
                stays = all(self.operands[f"in{step.value}"].spec.strides[a] == 0 for a in axes)
            else:
                is_pure = step.op not in ("accumulator", "reduce", "scatter")
                stays = is_pure and set(step.args) <= set(found)
            found += [index] if stays else []
        return found

    def rendered(self, expr: Expr) -> Expr:
        return as_expr(self.vectors.value(expr))

    def store(
        self,
        outputs: Sequence[int],
        values: Values,
        at: Sequence[Integer],
        axis: int,
        count: Value | None,
    ) -> None:
        for number in outputs:
            operand = self.operands[f"out{number}"]
            result = self.program.results[number]
            step = self.program.instructions[result]
            if step.op != "scatter":
                value = self.vectors.value(values[result])
                self.write(operand, operand.offset(at), axis, value, count)
                continue
            value, index, is_kept = (self.vectors.value(values[arg]) for arg in step.args)
            offsets = index + operand.offset(at) + self.lane_numbers * operand.strides[axis]
            mask = is_kept if count is None else is_kept & self.mask(count)
            stored = self.vectors.narrow(value, operand.spec.dtype)
            indexed.scatter(operand.start, offsets, stored, mask, keeps_max=step.value == "max")

    def evaluate(
        self,
        at: Sequence[Integer],
        count: Value | None,
        accumulators: Value | None = None,
        known: Values | None = None,
    ) -> None:
        """Run a program with no reduction on the vector that starts at these coordinates."""
        steps, values = self.program.instructions, dict(known or {})
        if accumulators:
            values |= {
                i: as_expr(accumulators) for i, x in enumerate(steps) if x.op == "accumulator"
            }
        values = self.compute_at(range(len(steps)), values, at, count)
        self.store(range(len(self.program.results)), values, at, -1, count)

    def compute_at(
        self, indices: Sequence[int], values: Values, at: Sequence[Integer], count: Value | None
    ) -> Values:
        """Those of these instructions that `values` lacks, for a vector along the last of `at`."""
        missing = [index for index in indices if index not in values]
        return self.compute(
            missing, values, lambda x: self.read(x, x.offset(at), len(at) - 1, count)
        )
