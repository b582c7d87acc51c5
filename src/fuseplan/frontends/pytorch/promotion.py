"""PyTorch's conversions of operands, where they are not ours.

Its integers wrap where our casts saturate. And it rounds each 16-bit value and each number beside
one, which we hold wider; that shows wherever an op has a step, as a comparison has.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, overload

import numpy as np
import torch

import fuseplan as fp
from fuseplan.dtypes import BOOL, E4M3, DType, as_dtype, promote
from fuseplan.frontends.pytorch import internals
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
    if dtype.is_fp8:
        x = fp.cast(rounded(x), "float32")
    if dtype is E4M3 and not _saturates():
        x = fp.where(abs(x) > 464, math.nan, x)  # that is halfway to where 480 would be
    if not dtype.is_integer or x.dtype is BOOL:
        return fp.cast(rounded(x), dtype)
    if x.dtype.is_float:
        raise fail("a float that is cast to an integer saturates here, and not in PyTorch.")
    if x.dtype.limits[0] < dtype.limits[0] or x.dtype.limits[1] > dtype.limits[1]:
        x = _wrapped(fp.cast(x, promote(x.dtype.compute, dtype.compute)), dtype)
    return fp.cast(x, dtype)


def truncated(x: Value, like: torch.Tensor) -> Value:
    """Floats as the int32 or int64 of `like`, with what PyTorch gives on its device for those that
    do not fit. All else stays as it is."""
    is_wide = like.dtype in (torch.int32, torch.int64)
    if not (isinstance(x, Tensor) and x.dtype.is_float and is_wide):
        return x
    dtype = as_dtype(like.dtype, "dtype")
    undefined, above, below = _misfits(x.dtype, dtype, like.device)
    wide, limit = fp.cast(rounded(x), x.dtype.compute), -float(dtype.limits[0])
    y = fp.where(wide >= limit, above, fp.where(wide < -limit, below, fp.cast(wide, dtype)))
    return fp.where(fp.isnan(wide), undefined, y)


@functools.cache
def _misfits(source: DType, dtype: DType, device: torch.device) -> list[int]:
    """C++ leaves them to the processor, so PyTorch is asked."""
    with internals.without_modes():
        x = torch.tensor([math.nan, math.inf, -math.inf], device=device)
        return x.to(getattr(torch, str(source))).to(getattr(torch, str(dtype))).tolist()


@functools.cache
def _saturates() -> bool:
    """Earlier releases of PyTorch give NaN for what float8_e4m3fn cannot hold."""
    with internals.without_modes():
        return not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def _wrapped(x: Tensor, dtype: DType) -> Tensor:
    low, high = dtype.limits
    return ((x - low) & (high - low)) + low


def _wrapped_number(x: int, dtype: DType) -> int:
    low, high = dtype.limits
    return (x - low) % (high - low + 1) + low


def _number(x: Size | float, dtype: DType) -> Value:
    if isinstance(x, Size | SymInt):
        return Size(_wrapped_number(number_of(x), dtype)) if dtype.is_integer else fp.cast(x, dtype)
    if dtype.is_half or dtype.is_fp8:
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
