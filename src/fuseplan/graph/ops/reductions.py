"""Reductions over any set of axes."""

from __future__ import annotations

import math

import numpy as np

from fuseplan.dtypes import BOOL, FLOAT32, INT32, INT64, DType, DTypeLike, NumPyArray
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import Kind, Node, Op, fail
from fuseplan.graph.ops.arithmetic import maximum, pow
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.declare import floating, numeric, variant
from fuseplan.graph.ops.elementary import sqrt
from fuseplan.graph.ops.sources import positions
from fuseplan.graph.ops.views import broadcast_to, reshape
from fuseplan.graph.sizes import Size

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "max",
    "mean",
    "min",
    "norm",
    "prod",
    "std",
    "sum",
    "var",
]

Axes = tuple[int, ...]


def _fold(
    x: NumPyArray,
    position: NumPyArray | None = None,
    *,
    combiner: str,
    axes: Axes,
    is_shift: bool = False,
) -> NumPyArray:
    if position is None:
        return getattr(np, combiner)(x, axes, keepdims=True)
    best = getattr(np, combiner.removeprefix("arg"))(x, axes, keepdims=True)
    is_best = (x == best) | np.isnan(x)
    return np.where(is_best, position, INT64.limits[1]).min(axes, keepdims=True)


REDUCE = Op("reduce", Kind.REDUCTION, _fold)

# A norm has a corner at zero, where the slope of its root is infinite.
_norm_sqrt = variant("norm_sqrt", sqrt.__name__, floating)
_norm_root = variant("norm_root", pow.__name__, numeric)


def _reduce(combiner: str, x: Tensor, axes: Axes) -> Tensor:
    """Fold x over the axes, which stay with size 1."""
    if combiner not in ("sum", "prod") and 0 in (x.shape[axis] for axis in axes):
        raise fail(f"axes {axes} of shape {x.shape} are empty, so there is no element to pick.")
    dtype, operands = x.dtype, [retype(x, INT32) if x.dtype is BOOL else x]
    if combiner.startswith("arg"):
        reduced = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        dtype = INT64
        operands.append(broadcast_to(positions(reduced), x.shape))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    nodes = tuple(operand.node for operand in operands)
    node = Node(REDUCE, nodes, shape, nodes[-1].dtype, {"combiner": combiner, "axes": axes})
    return retype(node, dtype)


def shift(x: Tensor, axes: Axes) -> Tensor:
    """The largest, where it only keeps an exponential in range, and so needs no gradient."""
    node = _reduce("max", x, axes).node
    node.attrs = node.attrs | {"is_shift": True}
    return Tensor(node)


def finish(result: Tensor, axes: Axes, keepdims: object, dtype: DType | None = None) -> Tensor:
    result = retype(result, dtype or result.dtype)
    if checks.flag(keepdims, "keepdims"):
        return result
    return reshape(result, [size for axis, size in enumerate(result.shape) if axis not in axes])


def _operand(x: Operand, axis: Integers | None) -> tuple[Tensor, Axes]:
    tensor = tensor_of(x)
    return tensor, checks.axes(axis, tensor.shape)


def widened(x: Tensor, dtype: DTypeLike = None) -> tuple[Tensor, DType]:
    """x in the float type that statistics are computed in, and the type of their result."""
    wanted = (x.dtype if x.dtype.is_float else FLOAT32) if dtype is None else checks.dtype(dtype)
    if not wanted.is_float:
        raise fail(f"dtype must be a float type, got {wanted}.")
    return retype(x, wanted.compute), wanted


def _accumulate(
    combiner: str, x: Operand, axis: Integers | None, keepdims: object, dtype: DTypeLike
) -> Tensor:
    x, axes = _operand(x, axis)
    wanted = (x.dtype if x.dtype.is_float else INT64) if dtype is None else checks.dtype(dtype)
    x = retype(x, wanted.compute if wanted.is_float else wanted)
    return finish(_reduce(combiner, x, axes), axes, keepdims, wanted)


def _pick(combiner: str, x: Operand, axis: Integers | None, keepdims: object) -> Tensor:
    x, axes = _operand(x, axis)
    return finish(_reduce(combiner, x, axes), axes, keepdims)


def _average(x: Tensor, axes: Axes, ddof: float = 0) -> Tensor:
    count = tensor_of(Size(math.prod(x.shape[axis] for axis in axes)))
    return _reduce("sum", x, axes) / (maximum(count - ddof, 0) if ddof else count)


@public()
def sum(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, dtype: DTypeLike = None
) -> Tensor:
    """The sum. Integers and bool give int64."""
    return _accumulate("sum", x, axis, keepdims, dtype)


@public()
def prod(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, dtype: DTypeLike = None
) -> Tensor:
    """The product. Integers and bool give int64."""
    return _accumulate("prod", x, axis, keepdims, dtype)


@public()
def mean(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, dtype: DTypeLike = None
) -> Tensor:
    """The average. Integers and bool give float32."""
    x, axes = _operand(x, axis)
    x, wanted = widened(x, dtype)
    return finish(_average(x, axes), axes, keepdims, wanted)


def _variance(x: Tensor, axes: Axes, ddof: object) -> Tensor:
    if not isinstance(ddof, int | float | np.number):
        raise fail(f"ddof must be a number, got {ddof!r}.")
    # Two passes: the mean of squares less the squared mean would cancel.
    deviation = x - _average(x, axes)
    return _average(deviation * deviation, axes, float(ddof))


@public()
def var(
    x: Operand,
    axis: Integers | None = None,
    keepdims: bool = False,
    dtype: DTypeLike = None,
    ddof: float = 0,
) -> Tensor:
    """The variance: the sum of squared deviations over (count - ddof)."""
    x, axes = _operand(x, axis)
    x, wanted = widened(x, dtype)
    return finish(_variance(x, axes, ddof), axes, keepdims, wanted)


@public()
def std(
    x: Operand,
    axis: Integers | None = None,
    keepdims: bool = False,
    dtype: DTypeLike = None,
    ddof: float = 0,
) -> Tensor:
    """The square root of the variance."""
    x, axes = _operand(x, axis)
    x, wanted = widened(x, dtype)
    return finish(_norm_sqrt(_variance(x, axes, ddof)), axes, keepdims, wanted)


@public()
def norm(
    x: Operand, ord: float = 2, axis: Integers | None = None, keepdims: bool = False
) -> Tensor:
    """The vector norm of any order: 0 counts the nonzero elements, inf takes the largest."""
    if not isinstance(ord, int | float | np.number) or math.isnan(ord):
        raise fail(f"ord must be a number, got {ord!r}. Matrix norms are not offered.")
    x, axes = _operand(x, axis)
    x, wanted = widened(x)
    if math.isinf(ord):
        result = _reduce("max" if ord > 0 else "min", abs(x), axes)
    elif ord == 0:
        result = _reduce("sum", retype(x != 0, INT64), axes)
    else:
        result = _norm_root(_reduce("sum", abs(x) ** ord, axes), 1 / ord)
    return finish(result, axes, keepdims, wanted)


@public()
def max(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one."""
    return _pick("max", x, axis, keepdims)


@public()
def min(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one."""
    return _pick("min", x, axis, keepdims)


@public()
def argmax(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first greatest element or NaN, flat within the reduced axes."""
    return _pick("argmax", x, axis, keepdims)


@public()
def argmin(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first least element or NaN, flat within the reduced axes."""
    return _pick("argmin", x, axis, keepdims)


def _none(x: Tensor, axes: Axes) -> Tensor:
    """Whether no element is true. A product, since it has a value for empty axes too."""
    return _reduce("prod", cast(~x, INT32), axes) != 0


@public()
def any(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """Whether any element is nonzero."""
    x, axes = _operand(x, axis)
    return finish(~_none(cast(x, BOOL), axes), axes, keepdims)


@public()
def all(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""
    x, axes = _operand(x, axis)
    return finish(_none(~cast(x, BOOL), axes), axes, keepdims)
