"""ATen ops, written with ours.

A function here has its op's own parameters. It raises GraphError for a form that it does not take,
which PyTorch then runs. Results are brought to PyTorch's type and shape afterwards.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import torch

import fuseplan as fp
from fuseplan.dtypes import as_dtype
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
from fuseplan.graph.checks import Integers
from fuseplan.graph.derivatives import clip_backward
from fuseplan.graph.node import Attribute, fail
from fuseplan.graph.ops.pooling import integer_avg_pool
from fuseplan.graph.ops.views import along

aten = torch.ops.aten
Lowered: TypeAlias = Value | Sequence[Value | None]
Lowering = Callable[..., Lowered]
Lowerings: TypeAlias = dict[Hashable, Lowering]  # by ATen op, with all its overloads
Sizes: TypeAlias = Sequence[int]
V = TypeVar("V", Tensor, Value)
SIXTH = float(np.float32(1 / 6))  # PyTorch's, even for float64


def _scaled(x: V, factor: Value) -> V:
    return x if factor == 1 else x * factor


def _index(x: Tensor, axis: int, entry: int | slice) -> Tensor:
    return along(x, axis % x.ndim, entry)


def _swapped(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.transpose(axes)


def _squeezed(x: Tensor, dim: int | Sizes | None = None) -> Tensor:
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % max(x.ndim, 1) for axis in named}
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def _unsqueezed(x: Tensor, dim: int) -> Tensor:
    return along(x, dim % (x.ndim + 1), None)


def _expanded(x: Tensor, size: Sizes, implicit: bool = False) -> Tensor:
    return fp.broadcast_to(
        x, [x.shape[a - len(size)] if n == -1 else n for a, n in enumerate(size)]
    )


def _sliced(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return _index(x, dim, slice(start, end if end is None else min(end, x.shape[dim]), step))


def _split(x: Tensor, sizes: int | Sizes, dim: int = 0) -> list[Tensor]:
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * max(1, -(-x.shape[dim] // max(sizes, 1)))
    starts = (sum(sizes[:number]) for number in range(len(sizes)))
    return [_sliced(x, dim, start, start + n) for start, n in zip(starts, sizes, strict=True)]


# These cost nothing, so each user repeats them for itself.
VIEWS: Lowerings = {
    aten.alias: lambda x: x,
    aten.detach: lambda x: x,
    aten.reshape: fp.reshape,
    aten.t: fp.transpose,
    aten.transpose: _swapped,
    aten.permute: fp.transpose,
    aten.expand: _expanded,
    aten.squeeze: _squeezed,
    aten.unsqueeze: _unsqueezed,
    aten.slice: _sliced,
    aten.select: _index,
    aten.split: _split,
    aten.split_with_sizes: _split,
    aten.unbind: lambda x, dim=0: [_index(x, dim, i) for i in range(x.shape[dim])],
}


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        raise fail("there is no division that truncates.")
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
        return op(a, _scaled(b, alpha))

    return lower


def _clamp(x: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    return continuous(fp.clip)(x, min, max)


def _hardtanh(x: Tensor, min_val: Value = -1, max_val: Value = 1) -> Tensor:
    """Unlike clamp's, its bounds never promote."""
    bounds = (min_val, max_val)
    return _clamp(x, *(bounds if x.dtype.is_float else (converted(b, x.dtype) for b in bounds)))


def _to_copy(x: Tensor, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    return converted(x, as_dtype(dtype or x.dtype, "_to_copy"))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if (alpha, scale, input_scale) == (1, 1, 1):
        return fp.elu(x)
    return fp.where(x > 0, x, alpha * fp.expm1(x * input_scale)) * scale


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = _scaled(
        fp.softplus(_scaled(x, beta)), 1 / beta if beta else math.copysign(math.inf, beta)
    )
    return fp.where(_scaled(x, beta) > threshold, x, smooth)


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
    aten.neg: fp.negative,
    aten.reciprocal: lambda x: 1 / x,
    aten.bitwise_not: fp.invert,
    aten.where: lambda condition, a, b: fp.where(condition, *promoted(a, b)),
    aten.masked_fill: lambda x, mask, value: fp.where(mask, converted(value, x.dtype), x),
    aten.clamp: _clamp,
    aten.clamp_min: continuous(fp.maximum),
    aten.clamp_max: continuous(fp.minimum),
    aten.clone: lambda x, memory_format=None: x,
    aten.lift_fresh_copy: lambda x: x,
    aten._to_copy: _to_copy,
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


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Value = 1, alpha: Value = 1) -> Tensor:
    product = _scaled(a @ b, alpha)
    return product if beta == 0 else product + _scaled(bias, beta)


def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    if transposed:
        y = fp.conv_transpose(x, w, stride, padding, dilation, groups, None, output_padding)
    else:
        y = fp.conv(x, w, stride, padding, dilation, groups)
    return y if bias is None else y + _per_channel(bias, y)


def _convolution_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias_sizes: object, *rest: Attribute
) -> tuple[Tensor, ...]:
    stride, padding, dilation, transposed, _, groups, _ = rest
    geometry, dbias = (stride, padding, dilation, groups), dy.sum([0, *range(2, dy.ndim)])
    if transposed:
        return fp.conv(dy, w, *geometry), fp.conv_wgrad(dy, x, w.shape, *geometry), dbias
    return fp.conv_dgrad(dy, w, x.shape, *geometry), fp.conv_wgrad(x, dy, w.shape, *geometry), dbias


CONVOLUTIONS: Lowerings = {
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution_backward,
}
MATMULS: Lowerings = {
    aten.mm: fp.matmul,
    aten.bmm: fp.matmul,
    aten.mv: fp.matmul,
    aten.addmm: _addmm,
    aten.baddbmm: _addmm,
}


def _reduction(op: Callable[..., Tensor]) -> Lowering:
    def lower(
        x: Tensor, dim: Sizes | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        return op(
            x if dtype is None else converted(x, as_dtype(dtype, "dtype")), dim or None, keepdim
        )

    return lower


def _variance(
    x: Tensor, dim: Sizes | None = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return fp.var(x, dim or None, keepdim, ddof=1 if correction is None else correction)


def _batched(x: Tensor, rank: int) -> Tensor:
    if x.ndim != rank + 2:
        raise fail("it takes a batch, as (N, C, ...).")
    return x


def _pooling(rank: int) -> Lowerings:
    def largest(
        x: Tensor,
        window: Sizes,
        stride: Sizes = (),
        padding: Integers = 0,
        dilation: Integers = 1,
        ceil_mode: bool = False,
    ) -> Lowered:
        return fp.max_pool(
            _batched(x, rank), window, stride or None, padding, dilation, ceil_mode, True
        )

    def largest_backward(
        dy: Tensor, x: Tensor, window: Sizes, stride: Sizes, *rest: Attribute
    ) -> Tensor:
        *geometry, indices = rest
        return fp.max_pool_backward(
            _batched(dy, rank), indices, x.shape, window, stride or None, *geometry
        )

    def geometry(window: Sizes, stride: Sizes = (), *rest: Attribute) -> tuple[Attribute, ...]:
        if rest[3:] not in ((), (None,)):
            raise fail("it has no divisor_override.")
        return window, stride or None, *rest[:3]

    def average(x: Tensor, *rest: Attribute) -> Tensor:
        pool = fp.avg_pool if x.dtype.is_float else integer_avg_pool
        return pool(_batched(x, rank), *geometry(*rest))

    def adaptive(x: Tensor, result: Sizes) -> list[int]:
        pairs = list(zip(_batched(x, rank).shape[2:], result, strict=True))
        if any(not count or size % count for size, count in pairs):
            raise fail("its windows are uneven.")
        return [size // count for size, count in pairs]

    def factors(small: Sizes, large: Sizes, *scales: float | None) -> list[int]:
        found = [int(big // size) for size, big in zip(small, large, strict=True)]
        is_whole = [size * n for size, n in zip(small, found, strict=True)] == list(large)
        if not is_whole or any(s not in (None, n) for s, n in zip(scales, found, strict=False)):
            raise fail("it takes whole factors only.")
        return found

    def upsample_backward(dy: Tensor, large: Sizes, small: Sizes, *scales: float | None) -> Tensor:
        window = factors(small[2:], large, *scales)
        return fp.avg_pool(dy, window) * math.prod(window)

    found: dict[str, Lowering] = {
        "max_pool{}d_with_indices": largest,
        "max_pool{}d_with_indices_backward": largest_backward,
        "avg_pool{}d": average,
        "avg_pool{}d_backward": lambda dy, x, *rest: fp.avg_pool_backward(
            _batched(dy, rank), x.shape, *geometry(*rest)
        ),
        "_adaptive_avg_pool{}d": lambda x, size: fp.avg_pool(x, adaptive(x, size)),
        "_adaptive_avg_pool{}d_backward": lambda dy, x: fp.avg_pool_backward(
            dy, x.shape, adaptive(x, dy.shape[2:])
        ),
        "upsample_nearest{}d": lambda x, size, *scales: fp.upsample(
            x, factors(x.shape[2:], size, *scales)
        ),
        "upsample_nearest{}d_backward": upsample_backward,
    }
    return {getattr(aten, name.format(rank)): lower for name, lower in found.items()}


def _constant_pad(x: Tensor, widths: Sizes, value: Value = 0) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    for axis, (before, after) in enumerate(pairs):  # a negative width crops
        x = _sliced(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return fp.pad(
        x, [(max(before, 0), max(after, 0)) for before, after in pairs], converted(value, x.dtype)
    )


OTHERS: Lowerings = {
    aten.sum: _reduction(fp.sum),
    aten.mean: _reduction(fp.mean),
    aten.amax: _reduction(fp.max),
    aten.amin: _reduction(fp.min),
    aten.var: _variance,
    aten.cat: lambda tensors, dim=0: fp.concatenate(tensors, dim),
    aten.stack: lambda xs, dim=0: fp.concatenate([_unsqueezed(x, dim) for x in xs], dim),
    aten.constant_pad_nd: _constant_pad,
    **_pooling(2),
    **_pooling(3),
}
