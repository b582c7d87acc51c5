"""Sizes that vary from call to call: a `Dim`, and what is derived from one.

While a graph is described, each stands for its value at the maximum. The calls that take one
record it, and `resize` evaluates it again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from fuseplan.errors import GraphError

OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


def _arithmetic(symbol: str, op: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator and its reflection. Whole numbers give a size; all else, a run-time number."""

    def apply(a: Any, b: Any) -> Any:
        if symbol in OPERATORS and all(hasattr(x, "__index__") for x in (a, b)):
            return Formula(symbol, a, b)
        return Size.call_op(op, a, b)

    return apply, lambda a, b: apply(b, a)


class Size:
    __slots__ = ("largest",)
    __array_ufunc__ = None  # NumPy defers to the reflected operators below
    call_op: ClassVar[Callable[..., Any]]  # `calls` sets this

    def __init__(self, largest: int) -> None:
        self.largest = largest

    def __index__(self) -> int:
        return self.largest

    def __eq__(self, other: object) -> bool:
        return self.largest == other

    def __hash__(self) -> int:
        return hash(self.largest)

    def __repr__(self) -> str:
        return f"<up to {self.largest}>"

    def _varies(self, *args: Any) -> NoReturn:
        raise GraphError(
            f"the size {self!r} varies from call to call, so Python cannot order it or make a"
            " float of it. Use + - * // / ** on it, or pass it to an op, as in fp.sqrt(size)."
        )

    __float__ = __lt__ = __le__ = __gt__ = __ge__ = _varies
    __add__, __radd__ = _arithmetic("+", "add")
    __sub__, __rsub__ = _arithmetic("-", "subtract")
    __mul__, __rmul__ = _arithmetic("*", "multiply")
    __floordiv__, __rfloordiv__ = _arithmetic("//", "floor_divide")
    __mod__, __rmod__ = _arithmetic("%", "remainder")
    __truediv__, __rtruediv__ = _arithmetic("/", "divide")
    __pow__, __rpow__ = _arithmetic("**", "pow")

    def __neg__(self) -> Size:
        return Formula("-", 0, self)


class Dim(Size):
    """A size in an input's shape that each call chooses, up to `max`."""

    __slots__ = ("name",)

    def __init__(self, name: str, max: int) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"Dim: the first argument is a name, such as 'batch'; got {name!r}.")
        if isinstance(max, Size | bool) or not hasattr(max, "__index__") or max < 1:
            raise GraphError(f"Dim {name!r}: max must be a whole number, 1 or more; got {max!r}.")
        super().__init__(operator.index(max))
        self.name = name

    @property
    def max(self) -> int:
        return self.largest

    def __repr__(self) -> str:
        return f"Dim({self.name!r}, max={self.max})"


class Axis(Size):
    """The size of a tensor's axis."""

    __slots__ = ("axis", "tensor")

    def __init__(self, tensor: Any, axis: int) -> None:
        super().__init__(tensor.node.shape[axis])
        self.tensor, self.axis = tensor, axis


class Formula(Size):
    __slots__ = ("operands", "symbol")

    def __init__(self, symbol: str, a: Any, b: Any) -> None:
        super().__init__(calculate(symbol, operator.index(a), operator.index(b)))
        self.symbol = symbol
        self.operands = tuple(x if isinstance(x, Size) else operator.index(x) for x in (a, b))


def calculate(symbol: str, a: int, b: int) -> int:
    if symbol in ("//", "%") and b == 0:
        raise GraphError(f"a size is calculated as {a} {symbol} 0.")
    return int(OPERATORS[symbol](a, b))
