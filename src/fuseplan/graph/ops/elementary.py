"""Pointwise elementary functions."""

import math

import numpy as np

from fuseplan.graph.ops.declare import pointwise
from fuseplan.scalar import functions
from fuseplan.scalar.expr import Expr, primitive

__all__ = ["cos", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sin", "sqrt", "tan"]


@pointwise(np.exp)
def exp(x: Expr) -> Expr:
    """e to the x."""
    return functions.exp(x)


@pointwise(np.expm1)
def expm1(x: Expr) -> Expr:
    """exp(x) - 1, accurate near 0."""
    return functions.expm1(x)


@pointwise(np.log)
def log(x: Expr) -> Expr:
    """The natural logarithm."""
    return functions.log(x)


@pointwise(np.log1p)
def log1p(x: Expr) -> Expr:
    """log(1 + x), accurate near 0."""
    return functions.log1p(x)


@pointwise(np.vectorize(math.erf, otypes=[float]))
def erf(x: Expr) -> Expr:
    """The error function."""
    return functions.erf(x)


@pointwise(np.sqrt)
def sqrt(x: Expr) -> Expr:
    """The square root."""
    return functions.sqrt(x)


@pointwise(lambda x: 1 / np.sqrt(x))
def rsqrt(x: Expr) -> Expr:
    """1 / sqrt(x)."""
    return functions.rsqrt(x)


@pointwise(np.sin)
def sin(x: Expr) -> Expr:
    """The sine."""
    return primitive("sin", x)


@pointwise(np.cos)
def cos(x: Expr) -> Expr:
    """The cosine."""
    return primitive("cos", x)


@pointwise(np.tan)
def tan(x: Expr) -> Expr:
    """The tangent."""
    return primitive("tan", x)
