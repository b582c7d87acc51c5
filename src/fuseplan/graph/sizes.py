"""Sizes that vary from call to call: a `Dim`, and what is derived from one.

These are what a user holds, and what calls record. Each has a symbolic `value`, which is what the
shapes of nodes are made of.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NoReturn, SupportsIndex, TypeGuard, cast

from fuseplan import symbolic
from fuseplan.errors import GraphError
from fuseplan.graph.node import Attribute
from fuseplan.graph.registry import Registry, Returned
from fuseplan.symbolic import SymInt

if TYPE_CHECKING:
    from fuseplan.graph.calls import Tensor

MOST_STEPS = 20
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": symbolic.maximum,
    "min": symbolic.minimum,
}


def is_whole(value: object) -> TypeGuard[SupportsIndex]:
    return hasattr(value, "__index__")


def _arithmetic(symbol: str, op: str) -> tuple[Callable[..., Returned], Callable[..., Returned]]:
    """An operator and its reflection. Whole numbers give a size; all else, a run-time number."""

    def apply(a: object, b: object) -> object:
        if symbol in OPERATORS and is_whole(a) and is_whole(b):
            return Formula(symbol, a, b)
        return Registry.ops[op].function(a, b)

    return apply, lambda a, b: apply(b, a)


def _comparison(compare: Callable[[Attribute, Attribute], bool]) -> Callable[..., Returned]:
    def apply(size: Size, other: Attribute) -> Returned:
        if hasattr(other, "node"):  # a tensor can
            return NotImplemented
        if not symbolic.is_assuming():
            size._varies()
        return (
            compare(size.value, number_of(other)) if is_whole(other) else compare(int(size), other)
        )

    return apply


def array_ufunc(
    _: object, ufunc: object, method: str, *inputs: object, **kwargs: object
) -> Returned:
    """NumPy calls this for a ufunc of a tensor or a size."""
    from fuseplan.graph import numpy_calls

    return numpy_calls.ufunc(ufunc, method, inputs, kwargs)


class Size:
    """A whole number that kernels take as an argument, so that no binary depends on it.

    Python can order it, or make a float of it, only where a guard can note the outcome.
    """

    __slots__ = ("value", "varies_with")
    __array_ufunc__ = array_ufunc

    def __init__(self, value: int, dims: frozenset[Dim] = frozenset()) -> None:
        self.value, self.varies_with = value, dims

    @property
    def largest(self) -> int:
        return symbolic.value_of(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __eq__(self, other: object) -> bool:
        return (
            NotImplemented
            if hasattr(other, "node")
            else self.value == getattr(other, "value", other)
        )

    def __hash__(self) -> int:
        return hash(self.largest)

    def __repr__(self) -> str:
        return str(self.largest)

    def _varies(self) -> NoReturn:
        raise GraphError(
            f"the size {self!r} varies from call to call, so Python cannot order it or make a"
            " float of it. Use + - * // / ** on it, or pass it to an op, as in fp.sqrt(size)."
        )

    def __float__(self) -> float:
        return float(operator.index(self)) if symbolic.is_assuming() else self._varies()

    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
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
        super().__init__(symbolic.symbol(name, 0, operator.index(max)))
        self.name = name
        self.varies_with = frozenset({self})

    def __reduce__(self) -> tuple[object, ...]:
        return Dim, (self.name, self.max)

    @property
    def max(self) -> int:
        return cast(SymInt, self.value).high

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) if not isinstance(other, Dim) else repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.max)

    def __repr__(self) -> str:
        return f"Dim({self.name!r}, max={self.max})"


class Axis(Size):
    """The size of a tensor's axis."""

    __slots__ = ("axis", "tensor")

    def __init__(self, tensor: Tensor, axis: int) -> None:
        super().__init__(tensor.node.shape[axis], tensor.varies_with)
        self.tensor, self.axis = tensor, axis


class Formula(Size):
    __slots__ = ("operands", "steps", "symbol")

    def __init__(self, symbol: str, a: SupportsIndex, b: SupportsIndex) -> None:
        sizes = [x for x in (a, b) if isinstance(x, Size)]
        dims = frozenset[Dim]().union(*(size.varies_with for size in sizes))
        super().__init__(calculate(symbol, number_of(a), number_of(b)), dims)
        self.symbol = symbol
        self.steps: int = 1 + sum(x.steps for x in (a, b) if isinstance(x, Formula))
        if self.steps > MOST_STEPS:
            raise GraphError(
                f"a varying size takes over {MOST_STEPS} steps of arithmetic. Simplify it."
            )
        self.operands = tuple(x if isinstance(x, Size) else operator.index(x) for x in (a, b))


def calculate(symbol: str, a: int, b: int) -> int:
    if symbol in ("//", "%") and b == 0:
        raise GraphError(f"a size is calculated as {a} {symbol} 0.")
    result: int = OPERATORS[symbol](a, b)
    return result


def number_of(size: SupportsIndex) -> int:
    """A whole number, which is symbolic if it varies. A TypeError for anything else."""
    if isinstance(size, Size):
        return size.value
    return cast(int, size) if isinstance(size, SymInt) else operator.index(size)


def axis_size(tensor: Tensor, axis: int) -> int | Size:
    """An int if the axis is the same at every size, the Dim that it follows, or else an `Axis`."""
    size = tensor.node.shape[axis]
    if not isinstance(size, SymInt):
        return size
    return next((dim for dim in tensor.varies_with if dim.value is size), None) or Axis(
        tensor, axis
    )


def leaves(value: object) -> Iterator[object]:
    """The tensors, Dims and plain values that an argument of a call is made of."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending += reversed(item)
        elif isinstance(item, slice):
            pending += (item.start, item.stop, item.step)
        elif isinstance(item, Formula):
            pending += item.operands
        else:
            yield item.tensor if isinstance(item, Axis) else item


def evaluated(
    value: object, sizes: Mapping[str, int], counterpart: Callable[[Tensor], Tensor]
) -> Attribute:
    """An argument of a call at these sizes. `counterpart` gives each tensor's at those."""

    def at(item: Attribute) -> Attribute:
        if isinstance(item, tuple):
            return tuple(map(at, item))
        if isinstance(item, slice):
            return slice(*at((item.start, item.stop, item.step)))
        if isinstance(item, Dim):
            return Size(sizes.get(item.name, item.max))
        if isinstance(item, Axis):
            return Size(counterpart(item.tensor).node.shape[item.axis])
        if isinstance(item, Formula):
            return Size(calculate(item.symbol, *map(number_of, at(item.operands))))
        return counterpart(item) if hasattr(item, "node") else item

    return at(value)
