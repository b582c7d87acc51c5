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
from fuseplan.frontends.pytorch import internals
from fuseplan.frontends.pytorch.promotion import (
    Value,
    continuous,
    converted,
    promoted,
    rounded,
    stepped,
    truncated,
    type_of,
)
from fuseplan.graph import derivatives
from fuseplan.graph.calls import Tensor, as_one_call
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
COMPOSITES: dict[Lowering, Lowering] = {}  # what each of them wraps
SIXTH = float(np.float32(1 / 6))  # PyTorch's, even for float64


def composite(lower: Lowering) -> Lowering:
    """One that makes nodes itself, and not by public ops alone."""

    def as_call(*args: object, **kwargs: object) -> Lowered:
        is_single = []

        def results() -> Sequence[Tensor]:
            found: Attribute = lower(*args, **kwargs)
            is_single.append(isinstance(found, Tensor))
            return [found] if is_single[0] else found

        name = lower.__name__.strip("_").replace("<lambda>", "index")
        found = as_one_call(name, (*args, *kwargs.values()), results)
        return found[0] if is_single[0] else found

    COMPOSITES[as_call] = lower
    return as_call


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


CASTS = (aten._to_copy, torch.ops.prims.convert_element_type)


def _to_copy(
    x: Tensor, dtype: torch.dtype | None = None, *, device: torch.device, **placement: object
) -> Tensor:
    wanted = as_dtype(dtype or x.dtype, "_to_copy")
    if x.dtype.is_float and dtype in (torch.int32, torch.int64):
        return truncated(x, wanted, device)
    return converted(x, wanted)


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


def _reduction(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(
        x: Tensor, dim: Sizes | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        x = x if dtype is None else converted(x, as_dtype(dtype, "dtype"))
        return op(x, dim if dim and x.ndim else None, keepdim)

    return lower


def _variance(
    x: Tensor, dim: Sizes | None = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return fp.var(
        x, dim if dim and x.ndim else None, keepdim, ddof=1 if correction is None else correction
    )


def batched(function: Lowering, rank: int, *images: Tensor) -> Attribute:
    """ATen's pools also take one image, with no batch."""
    if images[0].ndim == rank + 2:
        return function(*images)
    found: Attribute = function(*(x[None] for x in images))
    return [x[0] for x in found] if isinstance(found, tuple) else found[0]


def _pooling(rank: int) -> Lowerings:
    def largest(
        x: Tensor,
        window: Sizes,
        stride: Sizes = (),
        padding: Integers = 0,
        dilation: Integers = 1,
        ceil_mode: bool = False,
    ) -> Lowered:
        geometry = window, stride or None, padding, dilation, ceil_mode
        return batched(lambda x: fp.max_pool(x, *geometry, return_indices=True), rank, x)

    def largest_backward(
        dy: Tensor, x: Tensor, window: Sizes, stride: Sizes, *rest: Attribute
    ) -> Tensor:
        def spread(dy: Tensor, indices: Tensor, x: Tensor) -> Tensor:
            return fp.max_pool_backward(dy, indices, x.shape, window, stride or None, *rest[:-1])

        return batched(spread, rank, dy, rest[-1], x)

    def geometry(window: Sizes, stride: Sizes = (), *rest: Attribute) -> tuple[Attribute, ...]:
        if rest[3:] not in ((), (None,)):
            raise fail("it has no divisor_override.")
        return window, stride or None, *rest[:3]

    def average(x: Tensor, *rest: Attribute) -> Tensor:
        pool = fp.avg_pool if x.dtype.is_float else integer_avg_pool
        return batched(lambda x: pool(x, *geometry(*rest)), rank, x)

    def average_backward(dy: Tensor, x: Tensor, *rest: Attribute) -> Tensor:
        return batched(
            lambda dy, x: fp.avg_pool_backward(dy, x.shape, *geometry(*rest)), rank, dy, x
        )

    found: dict[str, Lowering] = {
        "max_pool{}d_with_indices": largest,
        "max_pool{}d_with_indices_backward": largest_backward,
        "avg_pool{}d": average,
        "avg_pool{}d_backward": average_backward,
    }
    return {getattr(aten, name.format(rank)): lower for name, lower in found.items()}


def _position(op: Callable[..., Tensor]) -> Lowering:
    def lower(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return op(rounded(x), dim if x.ndim else None, keepdim)

    return lower


def _extreme(name: str) -> Lowering:
    """Of all elements; along an axis, with its place; or of two tensors."""

    def lower(x: Tensor, dim: Attribute = None, keepdim: bool = False) -> Attribute:
        if isinstance(dim, Tensor):
            return continuous(getattr(fp, f"{name}imum"))(x, dim)
        value = _reduction(getattr(fp, name))(rounded(x), None if dim is None else [dim], keepdim)
        return (
            value if dim is None else (value, _position(getattr(fp, f"arg{name}"))(x, dim, keepdim))
        )

    return lower


def _truth(op: Callable[..., Tensor]) -> Lowering:
    return lambda x, dim=None, keepdim=False: op(rounded(x), dim if x.ndim else None, keepdim)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """An empty vector goes with any shape, as a cache starts."""
    return fp.concatenate([x for x in tensors if x.ndim != 1 or x.shape[0]] or tensors, dim)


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
    aten.prod: lambda x, dim=None, keepdim=False, dtype=None: _reduction(fp.prod)(
        x, None if dim is None else [dim], keepdim, dtype
    ),
    aten.argmax: _position(fp.argmax),
    aten.argmin: _position(fp.argmin),
    aten.max: _extreme("max"),
    aten.min: _extreme("min"),
    aten.any: _truth(fp.any),
    aten.all: _truth(fp.all),
    aten.var: _variance,
    aten.var_mean: lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim),
        _reduction(fp.mean)(x, dim, keepdim),
    ),
    aten.cat: _cat,
    aten.stack: lambda xs, dim=0: fp.concatenate([_unsqueezed(x, dim) for x in xs], dim),
    aten.constant_pad_nd: _constant_pad,
    **_pooling(2),
    **_pooling(3),
}
