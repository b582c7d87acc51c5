"""The pointwise operations. Each backward one takes the gradient, and then the forward input."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import fuseplan as fp
from fuseplan.compat.cudnn.enums import Word, data_type
from fuseplan.compat.cudnn.operations import Computed, Context, Stored, operation
from fuseplan.graph.derivatives import clip_backward

Function = Callable[..., fp.Tensor]
pointwise = functools.partial(operation, "OUT_0")


def _divide(a: fp.Tensor, b: fp.Tensor) -> fp.Tensor:
    """Integers truncate, as in C."""
    return a / b if a.dtype.is_float else (a - fp.fmod(a, b)) // b


def _unary(kind: str, function: Function) -> None:
    @pointwise(kind=kind)
    def _(op: Context, input: Computed) -> fp.Tensor:
        return function(input)


def _backward(kind: str, function: Function) -> None:
    @pointwise(kind=kind)
    def _(op: Context, loss: Computed, input: Computed) -> fp.Tensor:
        return function(loss, input)


def _arithmetic(kind: str, function: Function) -> None:
    @pointwise(kind=kind)
    def _(op: Context, a: Computed, b: Computed) -> fp.Tensor:
        return function(a, b)


def _numbered(kind: str, function: Function) -> None:
    @pointwise(kind=kind)
    def _(op: Context, input0: Computed, input1: Computed) -> fp.Tensor:
        return function(input0, input1)


def _comparison(kind: str, function: Function) -> None:
    @pointwise(kind=kind)
    def _(op: Context, input: Computed, comparison: Computed) -> fp.Tensor:
        return function(input, comparison)


_SAME_NAMES = "abs ceil floor sqrt rsqrt exp log erf sin cos tan logical_not"
_ACTIVATIONS = ("tanh", "sigmoid", "elu", "softplus", "gelu")
_FAMILIES: dict[Callable[..., None], Mapping[str, Function]] = {
    _unary: {
        **{name: getattr(fp, name) for name in (*_SAME_NAMES.split(), *_ACTIVATIONS)},
        "neg": fp.negative,
        "reciprocal": lambda x: 1 / x,
        "identity": lambda x: x,
        "gelu_approx_tanh": lambda x: fp.gelu(x, "tanh"),
    },
    _backward: {
        **{f"{name}_backward": getattr(fp, f"{name}_backward") for name in _ACTIVATIONS},
        "gelu_approx_tanh_backward": lambda dy, x: fp.gelu_backward(dy, x, "tanh"),
    },
    _arithmetic: {
        "add": fp.add,
        "sub": fp.subtract,
        "mul": fp.multiply,
        "div": _divide,
        "add_square": lambda a, b: a + b * b,
        "logical_and": fp.logical_and,
        "logical_or": fp.logical_or,
    },
    _numbered: {"max": fp.maximum, "min": fp.minimum, "pow": fp.pow, "mod": fp.fmod},
    _comparison: {
        "cmp_eq": fp.equal,
        "cmp_neq": fp.not_equal,
        "cmp_gt": fp.greater,
        "cmp_ge": fp.greater_equal,
        "cmp_lt": fp.less,
        "cmp_le": fp.less_equal,
    },
}
for _declare, _functions in _FAMILIES.items():
    for _kind, _function in _functions.items():
        _declare(_kind, _function)


@pointwise()
def bias(op: Context, input: Computed, bias: Computed) -> fp.Tensor:
    return input + bias


@pointwise()
def scale(op: Context, input: Computed, scale: Computed) -> fp.Tensor:
    return input * scale


@pointwise()
def relu(
    op: Context,
    input: Computed,
    negative_slope: float | None = None,
    lower_clip: float | None = None,
    upper_clip: float | None = None,
) -> fp.Tensor:
    if negative_slope:
        return fp.clip(fp.leaky_relu(input, negative_slope), lower_clip or None, upper_clip)
    return fp.clip(input, lower_clip or 0, upper_clip)


@pointwise()
def relu_backward(
    op: Context,
    loss: Computed,
    input: Computed,
    negative_slope: float | None = None,
    lower_clip: float | None = None,
    upper_clip: float | None = None,
) -> fp.Tensor:
    return clip_backward(loss, input, lower_clip or 0, upper_clip, negative_slope)


@pointwise()
def leaky_relu(op: Context, input: Computed, negative_slope: float) -> fp.Tensor:
    return fp.leaky_relu(input, negative_slope)


@pointwise()
def leaky_relu_backward(
    op: Context, loss: Computed, input: Computed, negative_slope: float
) -> fp.Tensor:
    return fp.leaky_relu_backward(loss, input, negative_slope)


@pointwise()
def swish(op: Context, input: Computed, swish_beta: float | None = None) -> fp.Tensor:
    return fp.silu(input) if swish_beta in (None, 1) else input * fp.sigmoid(input * swish_beta)


@pointwise()
def swish_backward(
    op: Context,
    loss: Computed,
    input: Computed,
    compute_data_type: Word = data_type.NOT_SET,
    swish_beta: float | None = None,
) -> fp.Tensor:
    return fp.silu_backward(loss, input if swish_beta is None else input * swish_beta)


@pointwise()
def binary_select(op: Context, input0: Computed, input1: Computed, mask: Stored) -> fp.Tensor:
    return fp.where(mask, input0, input1)


@pointwise()
def gen_index(op: Context, input: Stored, axis: int) -> fp.Tensor:
    if not -input.ndim <= axis < input.ndim:
        raise ValueError(f"{op.operation.name}: there is no axis {axis} in {input.shape}.")
    along = [size if a == axis % input.ndim else 1 for a, size in enumerate(input.shape)]
    return fp.broadcast_to(fp.arange(input.shape[axis]).reshape(along), input.shape)
