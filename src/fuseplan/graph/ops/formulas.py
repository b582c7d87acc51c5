"""Everyday functions that are a line of other ops."""

from __future__ import annotations

import math

from fuseplan.dtypes import BOOL, DTypeLike
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import maximum, multiply, where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.declare import same, variant
from fuseplan.graph.ops.elementary import exp, log, log1p
from fuseplan.graph.ops.reductions import widened
from fuseplan.graph.ops.sources import full
from fuseplan.graph.ops.views import along, array_of

__all__ = [
    "diff",
    "full_like",
    "isfinite",
    "isinf",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "ones_like",
    "reciprocal",
    "sign",
    "square",
    "stop_gradient",
    "zeros_like",
]

_detached = variant("detached", multiply.__name__, same)


@public()
def square(x: Operand) -> Tensor:
    """x * x."""
    return multiply(x, x)


@public()
def reciprocal(x: Operand) -> Tensor:
    """1 / x, as a float."""
    return 1 / tensor_of(x)


@public()
def stop_gradient(x: Operand) -> Tensor:
    """x, as a constant for automatic differentiation."""
    x = tensor_of(x)
    return _detached(x, 1) if x.dtype.is_float else x


def _stored(x: Operand) -> Tensor:
    """With the values that it would have in memory, for a function that jumps."""
    x = tensor_of(x)
    return cast(x, x.dtype) if x.dtype.is_half else x


@public()
def sign(x: Operand) -> Tensor:
    """-1, 0 or 1; and NaN for NaN."""
    x = _stored(x)
    return x if x.dtype is BOOL else where(x > 0, 1, where(x < 0, -1, stop_gradient(x)))


@public()
def isinf(x: Operand) -> Tensor:
    """Whether x is infinite."""
    return abs(_stored(x)) == math.inf


@public()
def isfinite(x: Operand) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return abs(_stored(x)) < math.inf


@public()
def logaddexp(a: Operand, b: Operand) -> Tensor:
    """log(exp(a) + exp(b)), with no overflow."""
    larger = maximum(a, b)
    wide, dtype = widened(larger)
    gap = abs(retype(a, wide.dtype) - retype(b, wide.dtype))
    return retype(wide + log1p(exp(-where(isinf(wide), math.inf, gap))), dtype)


@public()
def logsumexp(x: Operand, axis: Integers | None = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), with no overflow."""
    x, dtype = widened(tensor_of(x))
    axes = checks.axes(axis, x.shape)
    if 0 in x.shape:
        return retype(log(reductions.sum(x, axes, keepdims)), dtype)
    largest = reductions.shift(x, axes)
    shift = where(isinf(largest), 0, largest)
    total = log(reductions.sum(exp(x - shift), axes, keepdims=True)) + shift
    return reductions.finish(total, axes, keepdims, dtype)


@public()
def log_softmax(x: Operand, axis: Integers | None = -1) -> Tensor:
    """The logarithm of softmax, accurate where that would be 0."""
    x, dtype = widened(tensor_of(x))
    axes = checks.axes(axis, x.shape)
    if 0 in x.shape:
        return retype(x, dtype)
    shifted = x - reductions.shift(x, axes)
    return retype(shifted - log(reductions.sum(exp(shifted), axes, keepdims=True)), dtype)


@public()
def diff(x: Operand, n: int = 1, axis: int = -1) -> Tensor:
    """Each element less the one before it along an axis, n times over."""
    x = tensor_of(x)
    axis = checks.axis(axis, x.shape)
    for _ in range(min(checks.integer(n, "n", least=0), x.shape[axis])):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype is BOOL else later - earlier
    return x


@public()
def full_like(x: Operand, value: Operand, dtype: DTypeLike = None) -> Tensor:
    """A tensor of x's shape, and by default of its type, filled with a number."""
    node = array_of(x)
    return full(node.shape, value, node.dtype if dtype is None else dtype)


@public()
def zeros_like(x: Operand, dtype: DTypeLike = None) -> Tensor:
    """full_like(x, 0)."""
    return full_like(x, 0, dtype)


@public()
def ones_like(x: Operand, dtype: DTypeLike = None) -> Tensor:
    """full_like(x, 1)."""
    return full_like(x, 1, dtype)
