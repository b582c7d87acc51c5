"""Activations and their derivatives. Every backward op takes dy and the forward input x."""

import math
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from fuseplan.dtypes import FLOAT32
from fuseplan.graph.ops.declare import numeric, pointwise
from fuseplan.scalar import functions
from fuseplan.scalar.expr import Expr, clamp, fma, maximum, minimum, where

__all__ = [
    "elu",
    "elu_backward",
    "gelu",
    "gelu_backward",
    "leaky_relu",
    "leaky_relu_backward",
    "relu",
    "relu6",
    "relu6_backward",
    "relu_backward",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "softplus",
    "softplus_backward",
    "tanh",
    "tanh_backward",
]

Floats: TypeAlias = npt.NDArray[np.float64]

# The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715
DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
GELU_FORMS = ("none", "tanh")
GELU_LIMIT = 40.0  # beyond it, GELU equals ReLU in every type


@pointwise(lambda x: np.maximum(x, 0), numeric)
def relu(x: Expr) -> Expr:
    """max(x, 0)."""
    return maximum(x, 0)


@pointwise(lambda dy, x: np.where(x <= 0, 0, dy), numeric)
def relu_backward(dy: Expr, x: Expr) -> Expr:
    """dy where x > 0, else 0."""
    return where(x <= 0, 0, dy)


@pointwise(lambda x: np.clip(x, 0, 6), numeric)
def relu6(x: Expr) -> Expr:
    """x limited to [0, 6]."""
    return clamp(x, 0, 6)


@pointwise(lambda dy, x: np.where((x <= 0) | (x >= 6), 0, dy), numeric)
def relu6_backward(dy: Expr, x: Expr) -> Expr:
    """dy where 0 < x < 6, else 0."""
    return where((x <= 0) | (x >= 6), 0, dy)


@pointwise(lambda x, slope: np.where(x > 0, x, x * slope))
def leaky_relu(x: Expr, slope: Expr | float = 0.01) -> Expr:
    """x where x > 0, else slope * x. The slope may be a tensor."""
    return where(x > 0, x, x * slope)


@pointwise(lambda dy, x, slope: np.where(x > 0, dy, dy * slope))
def leaky_relu_backward(dy: Expr, x: Expr, slope: Expr | float = 0.01) -> Expr:
    """dy where x > 0, else slope * dy."""
    return where(x > 0, dy, dy * slope)


@pointwise(lambda x: np.where(x > 0, x, np.expm1(x)))
def elu(x: Expr) -> Expr:
    """x where x > 0, else exp(x) - 1."""
    return where(x > 0, x, functions.expm1(x))


@pointwise(lambda dy, x: np.where(x > 0, dy, dy * np.exp(x)))
def elu_backward(dy: Expr, x: Expr) -> Expr:
    """dy where x > 0, else dy * exp(x)."""
    return where(x > 0, dy, dy * functions.exp(x))


def _sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _sigmoid_slope(x: Expr) -> Expr:
    small = functions.exp(-abs(x))
    return functions.moderate_quotient(small, fma(small, small + 2, 1))


@pointwise(_sigmoid)
def sigmoid(x: Expr) -> Expr:
    """1 / (1 + exp(-x))."""
    return functions.sigmoid(x)


@pointwise(lambda dy, x: dy * (_sigmoid(x) * _sigmoid(-x)))
def sigmoid_backward(dy: Expr, x: Expr) -> Expr:
    """dy * sigmoid(x) * (1 - sigmoid(x))."""
    return dy * _sigmoid_slope(x)


@pointwise(np.tanh)
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent."""
    return functions.tanh(x)


@pointwise(lambda dy, x: dy / np.cosh(x) ** 2)
def tanh_backward(dy: Expr, x: Expr) -> Expr:
    """dy * (1 - tanh(x)^2)."""
    return dy * (_sigmoid_slope(x * 2) * 4)


@pointwise(lambda x: x * _sigmoid(x))
def silu(x: Expr) -> Expr:
    """x * sigmoid(x)."""
    return functions.sigmoid(x, times=x)


@pointwise(lambda dy, x: dy * (_sigmoid(x) * (1 + x * _sigmoid(-x))))
def silu_backward(dy: Expr, x: Expr) -> Expr:
    """dy times the derivative of silu at x."""
    return dy * fma(x, _sigmoid_slope(x), functions.sigmoid(x))


@pointwise(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))
def softplus(x: Expr) -> Expr:
    """log(1 + exp(x))."""
    return functions.softplus(x)


@pointwise(lambda dy, x: dy * _sigmoid(x))
def softplus_backward(dy: Expr, x: Expr) -> Expr:
    """dy * sigmoid(x)."""
    return dy * functions.sigmoid(x)


def _gate(x: Floats, approximate: str) -> Floats:
    """The factor of x in GELU."""
    if approximate == "tanh":
        return _sigmoid(x * (LINEAR + CUBIC * x * x))
    return np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def _gelu_slope(x: Floats, approximate: str) -> Floats:
    x = np.clip(x, -GELU_LIMIT, GELU_LIMIT)
    gate = _gate(x, approximate)
    if approximate == "tanh":
        return gate + x * gate * _gate(-x, approximate) * (LINEAR + 3 * CUBIC * x * x)
    return gate + x * DENSITY_AT_ZERO * np.exp(-x * x / 2)


@pointwise(
    lambda x, approximate: np.maximum(x, -GELU_LIMIT) * _gate(x, approximate),
    approximate=GELU_FORMS,
)
def gelu(x: Expr, approximate: str = "none") -> Expr:
    """x * Phi(x), or its tanh form with approximate="tanh"."""
    if approximate == "tanh":
        x = maximum(x, -GELU_LIMIT)
        return functions.sigmoid(x * fma(x * x, CUBIC, LINEAR), times=x)
    # x Phi(x) = max(x, 0) - |x| Phi(-|x|), which needs only one tail.
    size = minimum(abs(x), GELU_LIMIT)
    if x.dtype is FLOAT32:
        return fma(-size, functions.fast_normal_tail(size), maximum(x, 0))
    return maximum(x, 0) - functions.normal_tail(size, times=size)


@pointwise(lambda dy, x, approximate: dy * _gelu_slope(x, approximate), approximate=GELU_FORMS)
def gelu_backward(dy: Expr, x: Expr, approximate: str = "none") -> Expr:
    """dy times the derivative of gelu at x."""
    x = clamp(x, -GELU_LIMIT, GELU_LIMIT)
    square = x * x
    if approximate == "tanh":
        inner = x * fma(square, CUBIC, LINEAR)
        stretch = x * fma(square, 3 * CUBIC, LINEAR)
        return dy * fma(stretch, _sigmoid_slope(inner), functions.sigmoid(inner))
    tail = functions.normal_tail(abs(x))
    density = functions.exp(square * -0.5) * DENSITY_AT_ZERO
    return dy * fma(x, density, where(x < 0, tail, 1 - tail))
