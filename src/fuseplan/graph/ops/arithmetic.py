"""Pointwise arithmetic, comparison and logic: what the operators call."""

from __future__ import annotations

import numpy as np

from fuseplan.dtypes import NumPyArray
from fuseplan.graph.calls import Operand, public
from fuseplan.graph.ops.declare import (
    bitwise,
    comparison,
    logical,
    numeric,
    pointwise,
    same,
    selection,
    variant,
)
from fuseplan.scalar import expr, functions
from fuseplan.scalar.expr import Expr, primitive

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "ceil",
    "clip",
    "divide",
    "equal",
    "floor",
    "floor_divide",
    "fmod",
    "greater",
    "greater_equal",
    "invert",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "pow",
    "remainder",
    "round",
    "subtract",
    "where",
]


@pointwise(np.add, same)
def add(a: Expr, b: Expr) -> Expr:
    """a + b."""
    return a + b


@pointwise(np.subtract, numeric)
def subtract(a: Expr, b: Expr) -> Expr:
    """a - b."""
    return a - b


@pointwise(np.multiply, same)
def multiply(a: Expr, b: Expr) -> Expr:
    """a * b."""
    return a * b


@pointwise(np.divide)
def divide(a: Expr, b: Expr) -> Expr:
    """a / b, as floats."""
    return a / b


@pointwise(np.negative, numeric)
def negative(x: Expr) -> Expr:
    """-x."""
    return -x


@pointwise(np.abs, numeric)
def abs(x: Expr) -> Expr:
    """|x|."""
    return x.__abs__()


@pointwise(np.floor_divide, numeric)
def floor_divide(a: Expr, b: Expr) -> Expr:
    """a // b. An integer divided by zero gives 0."""
    rest = functions.truncated_remainder(a, b)
    if not a.dtype.is_float:
        quotient = functions.truncated_quotient(a, b)
        return expr.where(functions.needs_floor(rest, b), quotient - 1, quotient)
    # a - rest is a multiple of b, so rounding cannot carry the quotient over a whole number.
    quotient = primitive("round", (a - rest) / b)
    quotient = expr.where(functions.needs_floor(rest, b), quotient - 1, quotient)
    return expr.where(b.equals(0), a / b, expr.copysign(quotient, a / b))


@pointwise(np.remainder, numeric)
def remainder(a: Expr, b: Expr) -> Expr:
    """a % b, with the sign of b."""
    rest = functions.truncated_remainder(a, b)
    rest = expr.where(functions.needs_floor(rest, b), rest + b, rest)
    return expr.copysign(rest, b) if a.dtype.is_float else rest


@pointwise(np.fmod, numeric)
def fmod(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of a."""
    return functions.truncated_remainder(a, b)


def _power(a: NumPyArray, b: NumPyArray) -> NumPyArray:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


@pointwise(_power, numeric)
def pow(a: Expr, b: Expr) -> Expr:
    """a ** b. A negative power of an integer truncates to 0, as in PyTorch."""
    return functions.power(a, b)


@pointwise(np.maximum, same)
def maximum(a: Expr, b: Expr) -> Expr:
    """The greater value, or NaN if either is."""
    return expr.maximum(a, b)


@pointwise(np.minimum, same)
def minimum(a: Expr, b: Expr) -> Expr:
    """The lesser value, or NaN if either is."""
    return expr.minimum(a, b)


_at_least = variant("at_least", "maximum", same)
_at_most = variant("at_most", "minimum", same)


@public()
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Operand:
    """x limited to [min, max]; None leaves that side open."""
    x = x if min is None else _at_least(x, min)
    return x if max is None else _at_most(x, max)


def _whole(op: str, x: Expr) -> Expr:
    return primitive(op, x) if x.dtype.is_float else x


@pointwise(lambda x: np.floor(x) if x.dtype.kind == "f" else x, same)
def floor(x: Expr) -> Expr:
    """The greatest whole number not above x."""
    return _whole("floor", x)


@pointwise(lambda x: np.ceil(x) if x.dtype.kind == "f" else x, same)
def ceil(x: Expr) -> Expr:
    """The least whole number not below x."""
    return _whole("ceil", x)


@pointwise(np.round, same)
def round(x: Expr) -> Expr:
    """The nearest whole number; halves go to the even one."""
    return _whole("round", x)


@pointwise(np.equal, comparison)
def equal(a: Expr, b: Expr) -> Expr:
    """a == b."""
    return a.equals(b)


@pointwise(np.not_equal, comparison)
def not_equal(a: Expr, b: Expr) -> Expr:
    """a != b."""
    return a.differs(b)


@pointwise(np.less, comparison)
def less(a: Expr, b: Expr) -> Expr:
    """a < b."""
    return a < b


@pointwise(np.less_equal, comparison)
def less_equal(a: Expr, b: Expr) -> Expr:
    """a <= b."""
    return a <= b


@pointwise(np.greater, comparison)
def greater(a: Expr, b: Expr) -> Expr:
    """a > b."""
    return a > b


@pointwise(np.greater_equal, comparison)
def greater_equal(a: Expr, b: Expr) -> Expr:
    """a >= b."""
    return a >= b


@pointwise(np.isnan, comparison)
def isnan(x: Expr) -> Expr:
    """Whether x is NaN."""
    return expr.isnan(x)


@pointwise(np.logical_and, logical)
def logical_and(a: Expr, b: Expr) -> Expr:
    """Whether both are nonzero."""
    return a & b


@pointwise(np.logical_or, logical)
def logical_or(a: Expr, b: Expr) -> Expr:
    """Whether either is nonzero."""
    return a | b


@pointwise(np.logical_xor, logical)
def logical_xor(a: Expr, b: Expr) -> Expr:
    """Whether just one is nonzero."""
    return a ^ b


@pointwise(np.logical_not, logical)
def logical_not(x: Expr) -> Expr:
    """Whether x is zero."""
    return ~x


@pointwise(np.bitwise_and, bitwise)
def bitwise_and(a: Expr, b: Expr) -> Expr:
    """a & b, of bool or integers."""
    return a & b


@pointwise(np.bitwise_or, bitwise)
def bitwise_or(a: Expr, b: Expr) -> Expr:
    """a | b, of bool or integers."""
    return a | b


@pointwise(np.bitwise_xor, bitwise)
def bitwise_xor(a: Expr, b: Expr) -> Expr:
    """a ^ b, of bool or integers."""
    return a ^ b


@pointwise(np.invert, bitwise)
def invert(x: Expr) -> Expr:
    """~x, of bool or integers."""
    return ~x


@pointwise(lambda condition, a, b: np.where(condition, a, b), selection)
def where(condition: Expr, a: Expr, b: Expr) -> Expr:
    """a where the condition is nonzero, else b."""
    return expr.where(condition, a, b)
