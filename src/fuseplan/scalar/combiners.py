"""How reductions fold elements. A state is a tuple: a value, and for argmax its position."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fuseplan.dtypes import INT64, DType
from fuseplan.scalar.expr import Expr, constant, isnan, maximum, minimum, where

State = tuple[Expr, ...]


class Combiner(NamedTuple):
    """`combine` is associative and commutative. The result is the state's last entry."""

    identity: Callable[[DType], State]
    combine: Callable[[State, State], State]


def _lowest(dtype: DType) -> Expr:
    return constant(-math.inf if dtype.is_float else dtype.limits[0], dtype)


def _highest(dtype: DType) -> Expr:
    return constant(math.inf if dtype.is_float else dtype.limits[1], dtype)


def _position_of_best(beats: Callable[[Expr, Expr], Expr]) -> Callable[[State, State], State]:
    """NaN beats every number, and among equals the first wins."""

    def combine(a: State, b: State) -> State:
        (x, i), (y, j) = a, b
        better = beats(y, x) | (isnan(y) & ~isnan(x))
        tied = y.equals(x) | (isnan(x) & isnan(y))
        take = better | (tied & (j < i))
        return where(take, y, x), where(take, j, i)

    return combine


COMBINERS = {
    "sum": Combiner(lambda dtype: (constant(0, dtype),), lambda a, b: (a[0] + b[0],)),
    "prod": Combiner(lambda dtype: (constant(1, dtype),), lambda a, b: (a[0] * b[0],)),
    "max": Combiner(lambda dtype: (_lowest(dtype),), lambda a, b: (maximum(a[0], b[0]),)),
    "min": Combiner(lambda dtype: (_highest(dtype),), lambda a, b: (minimum(a[0], b[0]),)),
    "argmax": Combiner(
        lambda dtype: (_lowest(dtype), _highest(INT64)), _position_of_best(lambda y, x: y > x)
    ),
    "argmin": Combiner(
        lambda dtype: (_highest(dtype), _highest(INT64)), _position_of_best(lambda y, x: y < x)
    ),
}
