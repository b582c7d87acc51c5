"""Softmax and the norms, written with the other ops. Statistics are at least float32."""

from __future__ import annotations

from typing import TypeAlias

from fuseplan.dtypes import DType
from fuseplan.graph import checks, normalization
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import fail
from fuseplan.graph.normalization import affine, input_gradient, normalized
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.elementary import exp, rsqrt
from fuseplan.graph.ops.reductions import Axes, widened
from fuseplan.graph.ops.views import broadcast_to, reshape
from fuseplan.layout import Shape

__all__ = [
    "batch_norm",
    "batch_norm_backward",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "softmax",
    "softmax_backward",
]

Results: TypeAlias = Tensor | tuple[Tensor, ...]  # y, with its statistics if those are asked for
Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor]


def _mean(x: Tensor, axes: Axes) -> Tensor:
    return reductions.mean(x, axes, keepdims=True)


def _others(axes: Axes, x: Tensor) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


def _along(value: Operand, name: str, x: Tensor, axes: Axes) -> Tensor:
    """A parameter or statistic that varies along these axes of x, ready to broadcast."""
    tensor = retype(value, x.dtype)
    sizes = tuple(x.shape[axis] for axis in axes)
    if tensor.shape == sizes:
        return reshape(tensor, [size if a in axes else 1 for a, size in enumerate(x.shape)])
    # A lower rank would line up from the right, which is only right if the axes end there.
    lines_up = tensor.ndim in (0, x.ndim) or x.ndim - 1 in axes
    pairs = zip(tensor.shape[::-1], x.shape[::-1], strict=False)
    if tensor.ndim > x.ndim or not lines_up or any(size not in (1, own) for size, own in pairs):
        raise fail(f"{name} is {tensor.shape}, but x is {x.shape}, so it must be {sizes}.")
    return tensor


def _optional(value: Operand | None, name: str, x: Tensor, axes: Axes) -> Tensor | None:
    return None if value is None else _along(value, name, x, axes)


def _scaled(y: Tensor, scale: Operand | None, axes: Axes) -> Tensor:
    return affine(y, _optional(scale, "scale", y, axes))


def _affine(
    y: Tensor, scale: Operand | None, bias: Operand | None, axes: Axes, dtype: DType
) -> Tensor:
    y = _scaled(y, scale, axes)
    return retype(affine(y, None, _optional(bias, "bias", y, axes)), dtype)


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    mean = _mean(x, axes)
    deviation = x - mean
    return mean, _mean(deviation * deviation, axes)


def _results(return_stats: object, y: Tensor, *statistics: Tensor) -> Results:
    return (y, *statistics) if checks.flag(return_stats, "return_stats") else y


def _gradient(dy: Operand, x: Operand, name: str = "x") -> tuple[Tensor, Tensor, DType]:
    """dy and x in the type to compute in, and the type of the results."""
    wide, dtype = widened(tensor_of(x))
    gradient = retype(dy, wide.dtype)
    if gradient.shape != wide.shape:
        raise fail(f"dy is {gradient.shape} and {name} is {wide.shape}; they must be equal.")
    return gradient, wide, dtype


def _parameter_gradients(
    dy: Tensor, normed: Tensor, scale: Operand | None, axes: Axes, dtype: DType
) -> tuple[Tensor, Tensor]:
    """dscale and dbias, in the shape and type of the scale."""
    shape: Shape = tuple(dy.shape[axis] for axis in axes)
    summed = _others(axes, dy)
    if scale is not None:
        given, placed = tensor_of(scale), _along(scale, "scale", dy, axes).shape
        placed = (1,) * (dy.ndim - len(placed)) + placed
        summed = tuple(axis for axis, size in enumerate(placed) if size == 1)
        shape, dtype = given.shape, widened(given)[1]
    dscale, dbias = normalization.parameter_gradients(dy, normed, summed)
    return reshape(retype(dscale, dtype), shape), reshape(retype(dbias, dtype), shape)


@public()
def softmax(x: Operand, axis: Integers | None = -1) -> Tensor:
    """exp(x) over its sum along an axis."""
    x, dtype = widened(tensor_of(x))
    axes = checks.axes(axis, x.shape)
    if 0 in x.shape:
        return retype(x, dtype)
    # The exponential has the result's type, so that 16 bits get the cheaper approximation.
    grown = retype(exp(retype(x - reductions.shift(x, axes), dtype)), x.dtype)
    return retype(grown * (1 / reductions.sum(grown, axes, keepdims=True)), dtype)


@public()
def softmax_backward(dy: Operand, y: Operand, axis: Integers | None = -1) -> Tensor:
    """The gradient of softmax, from its result y."""
    dy, y, dtype = _gradient(dy, y, "y")
    return retype(y * (dy - reductions.sum(dy * y, axis, keepdims=True)), dtype)


@public("y", "mean", "rstd")
def layer_norm(
    x: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    eps: Operand = 1e-5,
    axis: Integers | None = -1,
    return_stats: bool = False,
) -> Results:
    """(x - mean) * rstd * scale + bias along the axes. The statistics keep the rank of x."""
    x, dtype = widened(tensor_of(x))
    axes = checks.axes(axis, x.shape)
    mean, variance = _moments(x, axes)
    rstd = rsqrt(variance + eps)
    return _results(
        return_stats, _affine(normalized(x, mean, rstd), scale, bias, axes, dtype), mean, rstd
    )


@public("dx", "dscale", "dbias")
def layer_norm_backward(
    dy: Operand,
    x: Operand,
    mean: Operand,
    rstd: Operand,
    scale: Operand | None = None,
    axis: Integers | None = -1,
) -> Gradients:
    """The gradients of layer_norm, from the statistics that it returned."""
    dy, x, dtype = _gradient(dy, x)
    axes = checks.axes(axis, x.shape)
    rstd = _along(rstd, "rstd", x, _others(axes, x))
    normed = normalized(x, _along(mean, "mean", x, _others(axes, x)), rstd)
    dx = input_gradient(_scaled(dy, scale, axes), normed, rstd, axes)
    return retype(dx, dtype), *_parameter_gradients(dy, normed, scale, axes, dtype)


@public("y", "rstd")
def rms_norm(
    x: Operand,
    scale: Operand | None = None,
    bias: Operand | None = None,
    eps: Operand = 1e-5,
    axis: Integers | None = -1,
    return_stats: bool = False,
) -> Results:
    """x * rstd * scale + bias, where rstd is 1 / sqrt(mean(x^2) + eps) along the axes."""
    x, dtype = widened(tensor_of(x))
    axes = checks.axes(axis, x.shape)
    rstd = rsqrt(_mean(x * x, axes) + eps)
    return _results(return_stats, _affine(x * rstd, scale, bias, axes, dtype), rstd)


@public("dx", "dscale", "dbias")
def rms_norm_backward(
    dy: Operand, x: Operand, rstd: Operand, scale: Operand | None = None, axis: Integers | None = -1
) -> Gradients:
    """The gradients of rms_norm, from the statistic that it returned."""
    dy, x, dtype = _gradient(dy, x)
    axes = checks.axes(axis, x.shape)
    rstd = _along(rstd, "rstd", x, _others(axes, x))
    normed = normalized(x, None, rstd)
    dx = input_gradient(_scaled(dy, scale, axes), normed, rstd, axes, is_centered=False)
    return retype(dx, dtype), *_parameter_gradients(dy, normed, scale, axes, dtype)


def _check_channels(x: Tensor) -> None:
    if x.ndim < 2:
        raise fail(f"x is {x.shape}, but must be (N, C, ...).")


def _in_groups(x: Tensor, groups: object) -> tuple[Tensor, Axes]:
    """x as (N, groups, C / groups, ...), and the axes of one group."""
    _check_channels(x)
    groups = checks.integer(groups, "groups", least=1)
    if x.shape[1] % groups:
        raise fail(f"the {x.shape[1]} channels of {x.shape} do not divide into {groups} groups.")
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return grouped, tuple(range(2, x.ndim + 1))


@public("y", "mean", "rstd")
def group_norm(
    x: Operand,
    groups: int,
    scale: Operand | None = None,
    bias: Operand | None = None,
    eps: Operand = 1e-5,
    return_stats: bool = False,
) -> Results:
    """Normalize each group of channels of each sample. The statistics are (N, groups)."""
    x, dtype = widened(tensor_of(x))
    grouped, axes = _in_groups(x, groups)
    mean, variance = _moments(grouped, axes)
    rstd = rsqrt(variance + eps)
    y = _affine(reshape(normalized(grouped, mean, rstd), x.shape), scale, bias, (1,), dtype)
    return _results(return_stats, y, *(reshape(s, grouped.shape[:2]) for s in (mean, rstd)))


@public("dx", "dscale", "dbias")
def group_norm_backward(
    dy: Operand, x: Operand, groups: int, mean: Operand, rstd: Operand, scale: Operand | None = None
) -> Gradients:
    """The gradients of group_norm, from the statistics that it returned."""
    dy, x, dtype = _gradient(dy, x)
    grouped, axes = _in_groups(x, groups)
    rstd = _along(rstd, "rstd", grouped, (0, 1))
    normed = normalized(grouped, _along(mean, "mean", grouped, (0, 1)), rstd)
    g = reshape(_scaled(dy, scale, (1,)), grouped.shape)
    dx = reshape(input_gradient(g, normed, rstd, axes), x.shape)
    return retype(dx, dtype), *_parameter_gradients(
        dy, reshape(normed, x.shape), scale, (1,), dtype
    )


@public("y", "mean", "var")
def batch_norm(
    x: Operand,
    mean: Operand | None = None,
    var: Operand | None = None,
    scale: Operand | None = None,
    bias: Operand | None = None,
    eps: Operand = 1e-5,
    return_stats: bool = False,
) -> Results:
    """Normalize each channel, by the batch's own mean and biased variance if none are given."""
    x, dtype = widened(tensor_of(x))
    _check_channels(x)
    if (mean is None) != (var is None):
        raise fail("give both mean and var, or neither to use the batch's own statistics.")
    if mean is None or var is None:
        mean, var = _moments(x, _others((1,), x))
    else:
        mean, var = _along(mean, "mean", x, (1,)), _along(var, "var", x, (1,))
    y = _affine((x - mean) * rsqrt(var + eps), scale, bias, (1,), dtype)
    if not checks.flag(return_stats, "return_stats"):
        return y
    per_channel = (1, x.shape[1]) + (1,) * (x.ndim - 2)
    return y, *(reshape(broadcast_to(s, per_channel), x.shape[1]) for s in (mean, var))


@public("dx", "dscale", "dbias")
def batch_norm_backward(
    dy: Operand,
    x: Operand,
    mean: Operand,
    var: Operand,
    scale: Operand | None = None,
    eps: Operand = 1e-5,
    training: bool = True,
) -> Gradients:
    """The gradients of batch_norm. training=False treats the statistics as constants."""
    dy, x, dtype = _gradient(dy, x)
    _check_channels(x)
    rstd = rsqrt(_along(var, "var", x, (1,)) + eps)
    normed = normalized(x, _along(mean, "mean", x, (1,)), rstd)
    gain = affine(rstd, _optional(scale, "scale", x, (1,)))
    if checks.flag(training, "training"):
        dx = input_gradient(dy, normed, gain, _others((1,), x))
    else:
        dx = dy * gain
    return retype(dx, dtype), *_parameter_gradients(dy, normed, scale, (1,), dtype)
