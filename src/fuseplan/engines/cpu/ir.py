"""A small builder of LLVM IR text: values with operators, variables, loops and conditions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

Integer: TypeAlias = "Value | int"


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>"


def _operator(op: str) -> Callable[[Value, Integer], Value]:
    return lambda a, b: a.function.binary(op, a, b)


def _reflected(op: str) -> Callable[[Value, Integer], Value]:
    return lambda a, b: a.function.binary(op, b, a)


@functools.cache
def _lanes(type: str) -> int:
    return int(type[1:].split()[0]) if type.startswith("<") else 0


@dataclass(slots=True, eq=False)
class Value:
    """A named value or a constant. The operators are for integers; a scalar spreads over lanes."""

    function: Function
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return _lanes(self.type)

    @property
    def element(self) -> str:
        return self.type.removesuffix(">").split()[-1]

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of numbers that are not negative
    __and__, __or__ = _operator("and"), _operator("or")
    __lt__, __gt__, __ge__ = _operator("icmp slt"), _operator("icmp sgt"), _operator("icmp sge")
    equals = _operator("icmp eq")
    in_range = _operator("icmp ult")  # 0 <= self < other, in one comparison

    def __invert__(self) -> Value:
        return self.function.binary("xor", self, -1)


class Variable:
    """A mutable value. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._function, self._type = first.function, first.type
        self._slot = self._function.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        return self._function.emit(self._type, f"load {self._type}, {self._slot}")

    def set(self, value: Value) -> None:
        self._function.do(f"store {value}, {self._slot}")


class Function:
    """The kernel being written: void(ptr arguments, i64 task, ptr scratch)."""

    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._uniform: set[str] = set()
        self.arguments = Value(self, "ptr", "%arguments")
        self.task = Value(self, "i64", "%task")
        self.scratch = Value(self, "ptr", "%scratch")

    def text(self) -> str:
        head = "define void @kernel(ptr noalias %arguments, i64 %task, ptr %scratch) nounwind {"
        body = (line if line.endswith(":") else f"  {line}" for line in self._entry + self._lines)
        return "\n".join([head, *body, "  ret void", "}", *self._declarations, ""])

    # Instructions

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def comment(self, text: str) -> None:
        self._lines.append(f"; {text}")

    def emit(self, type: str, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, type, name)

    def _lanewise(self, result: Value, *operands: Value) -> Value:
        if all(map(self.is_uniform, operands)):
            self._uniform.add(result.name)
        return result

    def is_uniform(self, value: Value) -> bool:
        """Whether all its lanes are known to be equal."""
        return not value.lanes or value.name in self._uniform or value.name.startswith("splat")

    def allocate(self, type: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca {type}")
        return Value(self, "ptr", name)

    def constant(self, value: int | str, type: str = "i64") -> Value:
        if type.startswith("<") and value not in ("poison", "zeroinitializer"):
            value = f"splat ({Value(self, type, '').element} {value})"
        return Value(self, type, str(value))

    def integer(self, value: Integer) -> Value:
        return self.constant(value) if isinstance(value, int) else value

    def sequence(self, numbers: Sequence[int], element: str = "i64") -> Value:
        items = ", ".join(f"{element} {number}" for number in numbers)
        return Value(self, vector(element, len(numbers)), f"<{items}>")

    def call(self, type: str, name: str, *args: Value) -> Value:
        self._declarations[f"declare {type} @{name}({', '.join(arg.type for arg in args)})"] = None
        instruction = f"call {type} @{name}({', '.join(map(str, args))})"
        if type != "void":
            return self.emit(type, instruction)
        self.do(instruction)
        return Value(self, type, "")

    def intrinsic(self, name: str, *args: Value) -> Value:
        """One whose result and operands have the same type."""
        result = self.call(args[0].type, f"llvm.{name}.{mangled(args[0].type)}", *args)
        return self._lanewise(result, *args)

    def alike(self, a: Integer, b: Integer) -> tuple[Value, Value]:
        if isinstance(a, int):
            b = self.integer(b)
            return self.constant(a, b.type), b
        if isinstance(b, int):
            return a, self.constant(b, a.type)
        if a.type == b.type:
            return a, b
        return self.spread(a, b.lanes), self.spread(b, a.lanes)

    def binary(self, op: str, a: Integer, b: Integer) -> Value:
        left, right = self.alike(a, b)
        # Offsets are full of zeros and ones. LLVM would take far longer to remove them.
        for kept, other in ((left, right), (right, left)):
            if (op, other.name) in (("add", "0"), ("mul", "1")):
                return kept
            if (op, other.name) == ("mul", "0"):
                return other
        result = left.type.replace(left.element, "i1") if "cmp" in op else left.type
        return self._lanewise(self.emit(result, f"{op} {left}, {right.name}"), left, right)

    def min(self, a: Integer, b: Integer) -> Value:
        return self.intrinsic("smin", *self.alike(a, b))

    def max(self, a: Integer, b: Integer) -> Value:
        return self.intrinsic("smax", *self.alike(a, b))

    def select(self, condition: Value, a: Integer, b: Integer) -> Value:
        a, b = (self.spread(value, condition.lanes) for value in self.alike(a, b))
        return self._lanewise(self.emit(a.type, f"select {condition}, {a}, {b}"), condition, a, b)

    def convert(self, op: str, value: Value, element: str) -> Value:
        type = value.type.replace(value.element, element)
        if type == value.type:
            return value
        return self._lanewise(self.emit(type, f"{op} {value} to {type}"), value)

    # Vectors

    def spread(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if value.lanes or not lanes:
            return value
        one = self.insert(self.constant("poison", vector(value.type, lanes)), value, 0)
        return self._lanewise(self.shuffle(one, one, [0] * lanes), value)

    def insert(self, into: Value, value: Value, lane: int) -> Value:
        return self.emit(into.type, f"insertelement {into}, {value}, i32 {lane}")

    def extract(self, value: Value, lane: Integer) -> Value:
        return self.emit(value.element, f"extractelement {value}, {self.integer(lane)}")

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        type = vector(a.element, len(picks))
        return self.emit(type, f"shufflevector {a}, {b}, {self.sequence(picks, 'i32')}")

    def transposed(self, square: list[Value]) -> list[Value]:
        """Swap the off-diagonal blocks, from single elements up to halves."""
        lanes, size = len(square), 1
        while size < lanes:
            low = [lanes + i - size if i & size else i for i in range(lanes)]
            high = [lanes + i if i & size else i + size for i in range(lanes)]
            square = [
                self.shuffle(square[i & ~size], square[i | size], high if i & size else low)
                for i in range(lanes)
            ]
            size *= 2
        return square

    def interleaved(self, vectors: Sequence[Value]) -> Value:
        """The first lane of each, then the second of each, and so on."""
        lanes, count, level = vectors[0].lanes, len(vectors), list(vectors)
        while len(level) > 1:
            pairs = itertools.zip_longest(level[::2], level[1::2], fillvalue=level[0])
            level = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
        picks = [n % count * lanes + n // count for n in range(count * lanes)]
        return self.shuffle(level[0], level[0], picks)

    def sum_of_lanes(self, floats: Value) -> Value:
        while (half := floats.lanes // 2) > 0:
            low, high = (self.shuffle(floats, floats, range(n, n + half)) for n in (0, half))
            floats = self.binary("fadd", low, high)
        return self.extract(floats, 0)

    def all(self, mask: Value) -> Value:
        return self.call("i1", f"llvm.vector.reduce.and.{mangled(mask.type)}", mask)

    def first_true(self, mask: Value) -> Value:
        """Its lane, or the number of lanes."""
        bits = self.emit(f"i{mask.lanes}", f"bitcast {mask} to i{mask.lanes}")
        zeros = self.call(bits.type, f"llvm.cttz.{bits.type}", bits, self.constant(0, "i1"))
        return self.convert("zext", zeros, "i64")

    # Memory. Nothing is assumed about alignment.

    def at(self, pointer: Value, index: Integer, element: str = "i8") -> Value:
        index = self.integer(index)
        if index.name == "0":
            return pointer
        type = vector("ptr", index.lanes) if index.lanes else pointer.type
        return self.emit(type, f"getelementptr {element}, {pointer}, {index}")

    def load(self, type: str, pointer: Value) -> Value:
        return self.emit(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def masked_load(self, type: str, pointer: Value, mask: Value) -> Value:
        """From one pointer or a vector of them. Lanes that are masked off read as zero."""
        verb = "gather" if pointer.lanes else "load"
        name = f"llvm.masked.{verb}.{mangled(type)}.{mangled(pointer.type)}"
        zeros = self.constant("zeroinitializer", type)
        return self.call(type, name, pointer, self.constant(1, "i32"), mask, zeros)

    def spaced_load(self, element: str, first: Value, step: int, mask: Value) -> Value:
        """Every `step`-th element, by one contiguous load that leaves the others alone."""
        lanes, nothing = mask.lanes, self.constant("false", mask.type)
        picks = [lanes if i % step else i // step for i in range(step * lanes)]
        run = self.masked_load(
            vector(element, len(picks)), first, self.shuffle(mask, nothing, picks)
        )
        return self.shuffle(run, run, range(0, len(picks), step))

    def spaced_store(self, value: Value, first: Value, step: int) -> None:
        """Its inverse, for all lanes."""
        places = range(step * value.lanes)
        run = self.shuffle(value, value, [i // step for i in places])
        self.masked_store(run, first, self.sequence([int(i % step == 0) for i in places], "i1"))

    def prefetch(self, pointer: Value, level: int) -> None:
        """For reading, into this level of the cache. Any address will do."""
        options = (self.constant(number, "i32") for number in (0, 4 - level, 1))
        self.call("void", "llvm.prefetch.p0", pointer, *options)

    def masked_store(self, value: Value, pointer: Value, mask: Value) -> None:
        verb = "scatter" if pointer.lanes else "store"
        name = f"llvm.masked.{verb}.{mangled(value.type)}.{mangled(pointer.type)}"
        self.call("void", name, value, pointer, self.constant(1, "i32"), mask)

    # Control flow

    def _label(self, role: str) -> str:
        return f"{role}{next(self._numbers)}"

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, done = self._label("then"), self._label("done")
        self._lines += [f"br {condition}, label %{then}, label %{done}", f"{then}:"]
        yield
        self._lines += [f"br label %{done}", f"{done}:"]

    def either(
        self,
        condition: Value,
        then: Callable[[], Value | None],
        otherwise: Callable[[], Value | None],
    ) -> Value:
        """Run one of two branches, and give its value if they have one."""
        labels = [self._label("then"), self._label("otherwise")]
        done, slot, result = self._label("done"), None, None
        self.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, branch in zip(labels, (then, otherwise), strict=True):
            self.do(f"{label}:")
            result = branch()
            if result is not None:
                slot = slot or self.allocate(result.type)
                self.do(f"store {result}, {slot}")
            self.do(f"br label %{done}")
        self.do(f"{done}:")
        return (
            condition if result is None else self.emit(result.type, f"load {result.type}, {slot}")
        )

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value], is_hot: bool = False) -> Iterator[None]:
        """A hot loop has the first claim on registers."""
        test, body, done = self._label("test"), self._label("loop"), self._label("done")
        self._lines += [f"br label %{test}", f"{test}:"]
        weights = ', !prof !{!"branch_weights", i32 1000, i32 1}' if is_hot else ""
        self.do(f"br {condition()}, label %{body}, label %{done}{weights}")
        self.do(f"{body}:")
        yield
        self._lines += [f"br label %{test}", f"{done}:"]

    @contextmanager
    def loop(
        self, start: Integer, stop: Integer, step: Integer = 1, is_hot: bool = False
    ) -> Iterator[Value]:
        counter = Variable(self.integer(start))
        with self.repeat_while(lambda: counter.get() < stop, is_hot):
            index = counter.get()
            yield index
            counter.set(self.binary("add nsw", index, step))


def mangled(type: str) -> str:
    """A type as the names of intrinsics spell it."""
    text = type.replace("float", "f32").replace("double", "f64").replace("ptr", "p0")
    return text.replace("<", "v").replace(" x ", "").replace(">", "")
