"""Expressions over one element: the primitives that a renderer must know."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuseplan.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

Number: TypeAlias = bool | int | float
Term: TypeAlias = "Expr | Number"


def _operator(op: str, result: DType | None = None) -> Callable[[Expr, Term], Expr]:
    return lambda a, b: primitive(op, a, b, dtype=result)


def _reflected(op: str) -> Callable[[Expr, Term], Expr]:
    return lambda a, b: primitive(op, b, a)


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    """A primitive applied to expressions, or a leaf: a "constant" or a "variable".

    `goal` is the type that the result is headed for. Where that has 16 bits, functions choose
    a cheaper approximation.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    value: Any = None  # a constant's number or a variable's name, as `op` tells
    goal: DType | None = None

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")  # integers truncate
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")  # the right shift keeps the sign
    __lt__, __le__ = _operator("lt", BOOL), _operator("le", BOOL)
    __gt__, __ge__ = _operator("gt", BOOL), _operator("ge", BOOL)
    equals, differs = _operator("eq", BOOL), _operator("ne", BOOL)

    def __neg__(self) -> Expr:
        return primitive("neg", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype is BOOL else -1)

    def __abs__(self) -> Expr:
        return primitive("abs", self) if self.dtype.is_float else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use where()")

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_rough(self) -> bool:
        """Whether 16-bit accuracy is enough."""
        return self.goal is not None and self.goal.is_half


def constant(value: Number, dtype: DType) -> Expr:
    if dtype is FLOAT32:
        return Expr("constant", dtype, value=ctypes.c_float(value).value)
    kind = float if dtype.is_float else int if dtype.is_integer else bool
    return Expr("constant", dtype, value=kind(value))


def variable(name: str, dtype: DType, goal: DType | None = None) -> Expr:
    """A value that the generated code already holds under this name."""
    return Expr("variable", dtype, value=name, goal=goal)


def primitive(op: str, *args: Term, dtype: DType | None = None) -> Expr:
    """Apply `op` to operands of one type; numbers take the type of the expressions."""
    known = [arg for arg in args if isinstance(arg, Expr)]
    common = known[0].dtype
    if any(arg.dtype is not common for arg in known):
        raise TypeError(f"{op} of mixed types: {[arg.dtype for arg in known]}")
    operands = tuple(arg if isinstance(arg, Expr) else constant(arg, common) for arg in args)
    goal = next((arg.goal for arg in known if arg.goal), None)
    return Expr(op, dtype or common, operands, goal=goal)


def where(condition: Expr, a: Term, b: Term) -> Expr:
    choice = primitive("select", a, b)
    return Expr("select", choice.dtype, (condition, *choice.args), goal=choice.goal)


def maximum(a: Term, b: Term) -> Expr:
    """The greater value, or NaN if either is."""
    return primitive("max", a, b)


def minimum(a: Term, b: Term) -> Expr:
    """The lesser value, or NaN if either is."""
    return primitive("min", a, b)


def clamp(x: Expr, low: Term, high: Term) -> Expr:
    return minimum(maximum(x, low), high)


def isnan(x: Expr) -> Expr:
    return x.differs(x)


def fma(a: Term, b: Term, c: Term) -> Expr:
    """a * b + c, rounded once where the processor can."""
    return primitive("fma", a, b, c)


def copysign(magnitude: Term, sign: Expr) -> Expr:
    return primitive("copysign", magnitude, sign)


def convert(x: Expr, dtype: DType) -> Expr:
    """C's conversion: integers wrap, and a float must be in range of an integer type."""
    if x.dtype is dtype:
        return x
    if x.is_constant and dtype.is_float:
        return constant(x.value, dtype)
    if x.is_constant and x.dtype is INT64 and dtype is INT32:
        return constant((x.value + 2**31) % 2**32 - 2**31, dtype)
    if dtype is BOOL:
        return x.differs(0)
    return primitive("convert", x, dtype=dtype)


def bits(x: Expr) -> Expr:
    """A float's bit pattern, as the signed integer of its width."""
    return primitive("bitcast", x, dtype=INT32 if x.dtype is FLOAT32 else INT64)


def from_bits(x: Expr) -> Expr:
    return primitive("bitcast", x, dtype=FLOAT32 if x.dtype is INT32 else FLOAT64)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def render(root: Expr, emit: Callable[[Expr, list[str]], str]) -> str:
    """Call `emit` on each distinct subexpression, operands first, and return the root's name."""
    names: dict[Expr, str] = {}
    pending = [root]
    while pending:
        expr = pending[-1]
        missing = [arg for arg in expr.args if arg not in names]
        if missing:
            pending.extend(reversed(missing))
            continue
        pending.pop()
        if expr.op == "variable":
            names[expr] = expr.value
        elif expr not in names:
            names[expr] = emit(expr, [names[arg] for arg in expr.args])
    return names[root]
