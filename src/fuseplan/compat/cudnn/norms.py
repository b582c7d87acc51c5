"""The norms and their gradients. `inv_variance` is 1 / sqrt(variance + epsilon)."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import fuseplan as fp
from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.contractions import axes_of_ones, over_the_same_axes
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.errors import cudnnGraphNotSupportedError
from fuseplan.compat.cudnn.operations import (
    Computed,
    Context,
    Operation,
    Results,
    channels_innermost,
    in_order_of,
    operation,
    row_major,
)
from fuseplan.graph import normalization
from fuseplan.graph.node import Attrs
from fuseplan.graph.normalization import affine, normalized
from fuseplan.layout import Shape, Strides

DEFAULT_EPSILON = 1e-5  # for a gradient that is given no statistics


def _like_the_input(call: Operation, shape: Shape) -> Strides:
    x = call.arguments["input"]
    return tuple(x.stride) if tuple(x.dim) == shape else in_order_of(x.stride, shape)


def _by_phase(arguments: Attrs) -> int:
    """In inference, only the first result exists."""
    phase = enums.checked(arguments["norm_forward_phase"], enums.norm_forward_phase, "the phase")
    return 3 if phase is enums.norm_forward_phase.TRAINING else 1


forward = functools.partial(operation, layout=_like_the_input, count=_by_phase)


def _like_the_scale(dims: Shape, before: Operation, after: Operation) -> Shape | None:
    old, new = (call.arguments["scale"] for call in (before, after))
    is_alike = old is not None and tuple(old.dim) == dims
    return tuple(new.dim) if is_alike else over_the_same_axes(dims, before, after)


gradient = functools.partial(
    operation,
    layout=channels_innermost,
    resizes=dict.fromkeys(("DSCALE", "DBIAS", "Dscale", "Dbias"), _like_the_scale),
)
backward = functools.partial(gradient, "DX", "DSCALE", "DBIAS")


def _number(op: Context, value: fp.Tensor | None, name: str) -> fp.Tensor:
    if value is None:
        raise ValueError(f"{op.operation.name}: it needs {name}, a tensor of one element.")
    return value.reshape(())


def _scaled_axes(x: fp.Tensor, scale: fp.Tensor | None, first: int = 0) -> list[int]:
    """Those from `first` on along which the scale varies; with no scale, all but axis 0."""
    if scale is None:
        return list(range(1, x.ndim))
    return [axis for axis in range(first, x.ndim) if axis not in axes_of_ones(scale.shape, x)]


def _normalized(
    op: Context,
    x: fp.Tensor,
    scale: fp.Tensor | None,
    bias: fp.Tensor | None,
    epsilon: fp.Tensor | None,
    axes: list[int],
) -> Results:
    eps = _number(op, epsilon, "epsilon")
    y, mean, rstd = fp.layer_norm(x, eps=eps, axis=axes, return_stats=True)
    return affine(y, scale, bias), mean, rstd


@forward("Y", "MEAN", "INV_VARIANCE")
def layernorm(
    op: Context,
    norm_forward_phase: Word,
    input: Computed,
    scale: Computed | None = None,
    bias: Computed | None = None,
    epsilon: Computed | None = None,
) -> Results:
    return _normalized(op, input, scale, bias, epsilon, _scaled_axes(input, scale))


@forward("Y", "MEAN", "INV_VARIANCE")
def adalayernorm(
    op: Context,
    norm_forward_phase: Word,
    input: Computed,
    scale: Computed,
    bias: Computed | None = None,
    epsilon: Computed | None = None,
) -> Results:
    return _normalized(op, input, scale, bias, epsilon, _scaled_axes(input, scale, first=1))


@forward("Y", "MEAN", "INV_VARIANCE")
def instancenorm(
    op: Context,
    norm_forward_phase: Word,
    input: Computed,
    scale: Computed,
    bias: Computed,
    epsilon: Computed,
) -> Results:
    return _normalized(op, input, scale, bias, epsilon, list(range(2, input.ndim)))


@forward("Y", "INV_VARIANCE")
def rmsnorm(
    op: Context,
    norm_forward_phase: Word,
    input: Computed,
    scale: Computed | None = None,
    bias: Computed | None = None,
    epsilon: Computed | None = None,
) -> Results:
    eps, axes = _number(op, epsilon, "epsilon"), _scaled_axes(input, scale)
    y, rstd = fp.rms_norm(input, eps=eps, axis=axes, return_stats=True)
    return affine(y, scale, bias), rstd


def _refuse_peers(peer_stats: Sequence[fp.Tensor]) -> None:
    if peer_stats:
        raise cudnnGraphNotSupportedError.about("batch norm across GPUs (peer_stats)")


@operation(
    *("Y", "MEAN", "INV_VARIANCE", "NEXT_RUNNING_MEAN", "NEXT_RUNNING_VAR"),
    layout=_like_the_input,
    count=lambda arguments: 3 if arguments["in_running_mean"] is None else 5,
)
def batchnorm(
    op: Context,
    input: Computed,
    scale: Computed,
    bias: Computed,
    in_running_mean: Computed | None = None,
    in_running_var: Computed | None = None,
    epsilon: Computed | None = None,
    momentum: Computed | None = None,
    peer_stats: Sequence[Computed] = (),
) -> Results:
    _refuse_peers(peer_stats)
    eps = _number(op, epsilon, "epsilon")
    y, *statistics = fp.batch_norm(input, eps=eps, return_stats=True)
    mean, var = (normalization.per_channel(each, input) for each in statistics)
    results = affine(y, scale, bias), mean, fp.rsqrt(var + eps)
    if in_running_mean is None:
        return results

    if in_running_var is None:
        raise ValueError(f"{op.operation.name}: with in_running_mean, it needs in_running_var.")
    running, share = (in_running_mean, in_running_var), _number(op, momentum, "momentum")
    return *results, *normalization.running_statistics(input, (mean, var), running, share)


@operation("Y", layout=_like_the_input)
def batchnorm_inference(
    op: Context,
    input: Computed,
    mean: Computed,
    inv_variance: Computed,
    scale: Computed,
    bias: Computed,
) -> Results:
    return affine(normalized(input, mean, inv_variance), scale, bias)


def _gradients(
    op: Context,
    dy: fp.Tensor,
    x: fp.Tensor,
    scale: fp.Tensor | None,
    mean: fp.Tensor | None,
    rstd: fp.Tensor,
) -> Results:
    """The statistics' dims say along which axes they were taken. RMS norm has no mean."""
    axes, normed = axes_of_ones(rstd.shape, x), normalized(x, mean, rstd)
    dx = normalization.input_gradient(affine(dy, scale), normed, rstd, axes, mean is not None)

    def summed(port: int) -> tuple[fp.Tensor, fp.Tensor]:
        dims = op.dims(port) or (scale.shape if scale is not None else (1, *x.shape[1:]))
        return normalization.parameter_gradients(dy, normed, axes_of_ones(dims, x))

    # A program may give the two results different dims.
    (dscale, _), (_, dbias) = summed(1), summed(2)
    return dx, dscale, dbias


@backward()
def layernorm_backward(
    op: Context,
    grad: Computed,
    input: Computed,
    scale: Computed | None = None,
    mean: Computed | None = None,
    inv_variance: Computed | None = None,
) -> Results:
    if mean is None or inv_variance is None:
        raise TypeError(f"{op.operation.name}: it needs the forward pass's mean and inv_variance.")
    return _gradients(op, grad, input, scale, mean, inv_variance)


@backward(layout=row_major)
def adalayernorm_backward(
    op: Context,
    grad: Computed,
    input: Computed,
    scale: Computed,
    mean: Computed,
    inv_variance: Computed,
) -> Results:
    return _gradients(op, grad, input, scale, mean, inv_variance)


@backward()
def instancenorm_backward(
    op: Context,
    grad: Computed,
    input: Computed,
    scale: Computed,
    mean: Computed | None = None,
    inv_variance: Computed | None = None,
) -> Results:
    if mean is None or inv_variance is None:
        spatial = list(range(2, input.ndim))
        _, mean, inv_variance = fp.layer_norm(input, None, None, DEFAULT_EPSILON, spatial, True)
    return _gradients(op, grad, input, scale, mean, inv_variance)


@backward()
def batchnorm_backward(
    op: Context,
    grad: Computed,
    input: Computed,
    scale: Computed,
    mean: Computed,
    inv_variance: Computed,
    peer_stats: Sequence[Computed] = (),
) -> Results:
    _refuse_peers(peer_stats)
    return _gradients(op, grad, input, scale, mean, inv_variance)


@gradient("DX", "Dscale", "Dbias", count=lambda arguments: 3 if arguments["has_dbias"] else 2)
def rmsnorm_backward(
    op: Context,
    grad: Computed,
    input: Computed,
    scale: Computed | None = None,
    inv_variance: Computed | None = None,
    has_dbias: bool = True,
) -> Results:
    if inv_variance is None:
        raise TypeError(f"{op.operation.name}: it needs the forward pass's inv_variance.")
    return _gradients(op, grad, input, scale, None, inv_variance)
