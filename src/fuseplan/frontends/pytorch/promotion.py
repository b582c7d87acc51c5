"""PyTorch's conversions of operands, where they are not ours.

Its integers wrap where our casts saturate. And it rounds each 16-bit value and each number beside
one, which we hold wider; that shows wherever an op has a step, as a comparison has.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

import numpy as np

import fuseplan as fp
from fuseplan.dtypes import BOOL, INT64, DType
from fuseplan.graph.calls import Tensor, node_of
from fuseplan.graph.node import INPUT, Kind, fail
from fuseplan.graph.ops.conversion import CAST
from fuseplan.graph.ops.declare import common_type
from fuseplan.graph.sizes import Size, number_of
from fuseplan.symbolic import SymInt

# What a node of a captured graph is in our terms. ATen lets most operands be either.
Value: TypeAlias = Tensor | Size | float


@overload
def rounded(x: Tensor) -> Tensor: ...
@overload
def rounded(x: Value) -> Value: ...
def rounded(x: Value) -> Value:
    """A 16-bit tensor with the values that it would have in memory."""
    if not isinstance(x, Tensor) or not x.dtype.is_half:
        return x
    node = x.node
    while node.op.kind is Kind.VIEW:
        (node,) = node.inputs
    return x if node.op in (INPUT, CAST) else fp.cast(x, x.dtype)


@overload
def converted(x: Tensor, dtype: DType) -> Tensor: ...
@overload
def converted(x: Value, dtype: DType) -> Value: ...
def converted(x: Value, dtype: DType) -> Value:
    """A tensor or a number in another type."""
    if not isinstance(x, Tensor):
        return _number(x, dtype)
    if x.dtype is dtype:
        return x
    if not dtype.is_integer or x.dtype is BOOL:
        return fp.cast(rounded(x), dtype)
    if x.dtype.is_float:
        raise fail("a float that is cast to an integer saturates here, and not in PyTorch.")
    if x.dtype.bits >= dtype.bits:
        x = _wrapped(fp.cast(x, INT64 if x.dtype is INT64 else "int32"), dtype)
    return fp.cast(x, dtype)


def _wrapped(x: Tensor, dtype: DType) -> Tensor:
    low, high = dtype.limits
    return ((x - low) & (high - low)) + low


def _wrapped_number(x: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (x - low) % (high - low + 1) + low


def _number(x: Size | float, dtype: DType) -> Value:
    if isinstance(x, Size | SymInt):
        return Size(_wrapped_number(number_of(x), dtype)) if dtype.is_integer else fp.cast(x, dtype)
    if dtype.is_half:
        with np.errstate(over="ignore"):
            return float(np.float32(x).astype(dtype.numpy))
    if dtype.is_integer:
        return _wrapped_number(int(x), dtype)
    return bool(x) if dtype is BOOL else x


def type_of(*operands: Value | None) -> DType:
    return common_type([node_of(x) for x in operands if x is not None])


@overload
def promoted(*operands: Value) -> Sequence[Value]: ...
@overload
def promoted(*operands: Value | None) -> Sequence[Value | None]: ...
def promoted(*operands: Value | None) -> Sequence[Value | None]:
    """The operands of a continuous op. Floats, and numbers beside floats, stay wide."""
    dtype = type_of(*operands)

    def operand(x: Value | None) -> Value | None:
        if x is None or not dtype.is_float:
            return x if x is None else converted(x, dtype)
        if not isinstance(x, Tensor) or x.dtype.is_float:
            return x
        return converted(x, dtype if x.ndim else dtype.compute)

    return [operand(x) for x in operands]


def continuous(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: op(*promoted(*operands))


def stepped(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an op whose result jumps, so that it must see the very values that PyTorch's would."""

    def lower(*operands: Value) -> Tensor:
        dtype = type_of(*operands)
        return op(*(rounded(converted(x, dtype)) for x in operands))

    return lower
