"""ATen's pointwise ops. See `lowering`."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

import fuseplan as fp
from fuseplan.dtypes import as_dtype
from fuseplan.frontends.pytorch import internals
from fuseplan.frontends.pytorch.lowering import Lowering, Lowerings, aten
from fuseplan.frontends.pytorch.promotion import (
    Value,
    continuous,
    converted,
    promoted,
    rounded,
    stepped,
    type_of,
)
from fuseplan.graph import derivatives
from fuseplan.graph.calls import Tensor
from fuseplan.graph.derivatives import clip_backward
from fuseplan.graph.node import fail

V = TypeVar("V", Tensor, Value)
SIXTH = float(np.float32(1 / 6))  # PyTorch's, even for float64


def scaled(x: V, factor: Value) -> V:
    return x if factor == 1 else x * factor


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        if type_of(a, b).is_float:
            raise fail("it truncates the quotients of integers only.")
        return stepped(lambda a, b: (a - fp.fmod(a, b)) // b)(a, b)
    if not rounding_mode:
        return fp.divide(*(promoted(a, b) if type_of(a, b).is_float else (a, b)))
    is_number = not getattr(b, "ndim", 0) and type_of(a, b).is_float  # which is not rounded
    if is_number:
        return rounded(converted(a, type_of(a, b))) // b
    return stepped(fp.floor_divide)(a, b)


def _with_alpha(op: Callable[..., Tensor]) -> Lowering:
    def lower(a: Value, b: Value, alpha: Value = 1) -> Tensor:
        dtype = type_of(a, b)
        a, b = promoted(a, b)
        if alpha != 1 and not dtype.is_float:
            return op(a, converted(b * converted(alpha, dtype), dtype))
        return op(a, scaled(b, alpha))

    return lower


def _clamp(x: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    return continuous(fp.clip)(x, min, max)


def _hardtanh(x: Tensor, min_val: Value = -1, max_val: Value = 1) -> Tensor:
    """Unlike clamp's, its bounds never promote."""
    bounds = (min_val, max_val)
    return _clamp(x, *(bounds if x.dtype.is_float else (converted(b, x.dtype) for b in bounds)))


CASTS = (aten._to_copy, torch.ops.prims.convert_element_type)


def _to_copy(x: Tensor, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    return converted(x, as_dtype(dtype or x.dtype, "_to_copy"))


def _copy(x: Tensor, source: Value, non_blocking: bool = False) -> Tensor:
    value = converted(source, x.dtype)
    return fp.broadcast_to(value if isinstance(value, Tensor) else fp.cast(value, x.dtype), x.shape)


def _refused(argument: str) -> Tensor:
    raise fail(f"it does not take {argument}.")


def _floating(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.astype("float32")


def _sign(x: Tensor) -> Tensor:
    return x if x.dtype == "bool" else fp.where(rounded(x) > 0, 1, fp.where(rounded(x) < 0, -1, 0))


def _truncated(x: Tensor) -> Tensor:
    return fp.where(x < 0, fp.ceil(x), fp.floor(x))


def _logarithm(x: Tensor, base: int) -> Tensor:
    """In float64, so that a power of the base gives a whole number."""
    if x.dtype == "float64":
        raise fail("it would not be exact at the powers of its base.")
    return fp.log(x.astype("float64")) / math.log(base)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if (alpha, scale, input_scale) == (1, 1, 1):
        return fp.elu(x)
    return fp.where(x > 0, x, alpha * fp.expm1(x * input_scale)) * scale


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = scaled(
        fp.softplus(scaled(x, beta)), 1 / beta if beta else math.copysign(math.inf, beta)
    )
    return fp.where(scaled(x, beta) > threshold, x, smooth)


_SAME_NAMES = """
    abs cos erf exp expm1 isnan log log1p pow relu rsqrt sigmoid silu silu_backward sin sqrt
    tan tanh
"""
_CONTINUOUS = "bitwise_and bitwise_or bitwise_xor maximum minimum"
_STEPPED = "ceil floor fmod logical_and logical_not logical_or logical_xor remainder"
_COMPARISONS = {"eq": fp.equal, "ne": fp.not_equal, "lt": fp.less, "le": fp.less_equal}
_COMPARISONS |= {"gt": fp.greater, "ge": fp.greater_equal}
POINTWISE: Lowerings = {
    **{getattr(aten, name): getattr(fp, name) for name in _SAME_NAMES.split()},
    **{getattr(aten, name): continuous(getattr(fp, name)) for name in _CONTINUOUS.split()},
    **{getattr(aten, name): stepped(getattr(fp, name)) for name in _STEPPED.split()},
    **{getattr(aten, name): stepped(op) for name, op in _COMPARISONS.items()},
    aten.add: _with_alpha(fp.add),
    aten.sub: _with_alpha(fp.subtract),
    aten.rsub: lambda a, b, alpha=1: _with_alpha(fp.subtract)(b, a, alpha),
    aten.mul: continuous(fp.multiply),
    aten.div: _divide,
    aten.floor_divide: lambda a, b: _divide(a, b, "floor"),
    internals.FMA: lambda a, b, c: continuous(fp.add)(continuous(fp.multiply)(a, b), c),
    aten.neg: fp.negative,
    aten.reciprocal: lambda x: 1 / x,
    aten.bitwise_not: fp.invert,
    aten.where: lambda condition, a, b: fp.where(condition, *promoted(a, b)),
    aten.masked_fill: lambda x, mask, value: fp.where(mask, converted(value, x.dtype), x),
    aten.clamp: _clamp,
    aten.clamp_min: continuous(fp.maximum),
    aten.clamp_max: continuous(fp.minimum),
    aten.clone: lambda x, memory_format=None: x,
    **dict.fromkeys((aten.copy, aten.copy_, aten.fill), _copy),
    aten.zero: lambda x: _copy(x, 0),
    **dict.fromkeys((aten.sign, aten.sgn), _sign),
    aten.round: lambda x, decimals=0: (
        fp.round(rounded(x)) if decimals == 0 else _refused("decimals")
    ),
    aten.trunc: lambda x: _truncated(rounded(x)),
    aten.isinf: lambda x: (abs(rounded(x)) == math.inf) if x.dtype.is_float else x != x,
    aten.exp2: lambda x: 2.0 ** _floating(x),
    aten.log2: lambda x: _logarithm(x, 2),
    aten.log10: lambda x: _logarithm(x, 10),
    aten.atanh: lambda x: (fp.log1p(x) - fp.log1p(-_floating(x))) / 2,
    aten.lift_fresh_copy: lambda x: x,
    **dict.fromkeys(CASTS, _to_copy),
    aten.elu: _elu,
    aten.gelu: fp.gelu,
    aten.gelu_backward: fp.gelu_backward,
    aten.softplus: _softplus,
    aten.leaky_relu: lambda x, negative_slope=0.01: fp.leaky_relu(x, negative_slope),
    aten.leaky_relu_backward: lambda dy, x, slope, is_result: fp.leaky_relu_backward(dy, x, slope),
    aten.hardtanh: _hardtanh,
    aten.hardtanh_backward: lambda dy, x, low, high: clip_backward(dy, rounded(x), low, high),
    aten.hardsigmoid_backward: lambda dy, x: fp.where(abs(rounded(x)) < 3, dy * SIXTH, 0),
    aten.threshold_backward: lambda dy, x, threshold: clip_backward(dy, rounded(x), threshold),
    aten.sigmoid_backward: derivatives.sigmoid_backward_from_result,
    aten.tanh_backward: derivatives.tanh_backward_from_result,
}
