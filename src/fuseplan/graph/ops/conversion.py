"""Changes of type."""

from __future__ import annotations

import numpy as np

from fuseplan.dtypes import BOOL, E4M3, E8M0, FLOAT64, INT64, DType, DTypeLike, NumPyArray
from fuseplan.graph import checks, precision
from fuseplan.graph.calls import Operand, Tensor, node_of, public
from fuseplan.graph.node import Node, fail
from fuseplan.graph.ops.declare import declare
from fuseplan.scalar import casts
from fuseplan.scalar.expr import Expr

__all__ = ["cast"]


def rounded_array(x: NumPyArray, form: casts.FloatFormat) -> NumPyArray:
    """To nearest even, with no upper limit."""
    exponent = np.maximum(np.frexp(x)[1] - 1, form.least_exponent)
    step = np.ldexp(1.0, exponent - form.mantissa_bits)
    return np.rint(x / step) * step


def cast_array(x: NumPyArray, dtype: DType) -> NumPyArray:
    """The reference's cast. Floats come back as float64, and integers as int64."""
    if dtype is BOOL:
        return x != 0
    if form := casts.NARROW_FLOATS.get(dtype):
        # ml_dtypes would round twice, by way of float32.
        given, x = np.abs(x), rounded_array(np.asarray(x, np.float64), form)
        if dtype is E8M0:  # PyTorch rounds up whatever exceeds the least value
            least = np.where(given > form.smallest, 2 * form.smallest, form.smallest)
            return np.where(abs(x) > form.largest, np.nan, np.maximum(abs(x), least))
        beyond = form.largest if dtype is E4M3 else np.inf
        return np.where(abs(x) > form.largest, np.copysign(beyond, x), x)
    if dtype.is_float:
        return x.astype(dtype.numpy).astype(np.float64)
    low, high = dtype.limits
    if x.dtype.kind != "f":
        return np.clip(x.astype(np.int64), low, high)
    too_large = x >= float(high + 1)
    safe = np.where(too_large | np.isnan(x), 0, np.maximum(x, low))
    return np.where(too_large, high, safe.astype(np.int64))


def _cast(x: Expr, dtype: DType) -> Expr:
    return casts.cast(x, dtype)


def _retype(x: Expr, dtype: DType) -> Expr:
    return casts.hold(x, dtype)


CAST = declare(_cast, cast_array)
RETYPE = declare(_retype, lambda x, dtype: x.astype(np.float64))


@public()
def cast(x: Operand, dtype: DTypeLike) -> Node:
    """Floats round to nearest even, and integers truncate. Those and float8_e4m3fn saturate."""
    dtype = checks.dtype(dtype)
    node = precision.as_operand(node_of(x), dtype)
    return Node(CAST, (node,), node.shape, dtype, {"dtype": dtype}, operand_types=(node.dtype,))


@public()
def as_number(x: Operand) -> Node:
    """A tensor with no axes as a number, which has no say in the width of a result."""
    node = node_of(x)
    if node.shape:
        raise fail(f"a number has no axes, but x has the shape {node.shape}.")
    dtype = (BOOL, INT64, FLOAT64)[node.dtype.category]
    op, types = RETYPE if dtype.is_float else CAST, (node.dtype,)
    return Node(op, (node,), (), dtype, {"dtype": dtype}, weak=True, operand_types=types)


def retype(x: Operand, dtype: DType) -> Tensor:
    """Give `x` another type. Unlike a cast, a float stays wide until it is stored."""
    node = precision.as_operand(node_of(x), dtype)
    if node.dtype is dtype and not node.weak:
        return Tensor(node)
    op = RETYPE if dtype.is_float and not dtype.is_fp8 else CAST
    attrs = {"dtype": dtype}
    return Tensor(Node(op, (node,), node.shape, dtype, attrs, operand_types=(node.dtype,)))
