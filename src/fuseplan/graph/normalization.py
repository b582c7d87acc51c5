"""The arithmetic of the norms and their gradients, which the ops and the front ends share.

Operands come checked, in the type to compute in, and ready to broadcast. Only public ops are
called, so that a front end's graph can be stored and resized like any other.
"""

import math
from collections.abc import Sequence

from fuseplan.graph.calls import Tensor
from fuseplan.graph.ops.elementary import rsqrt
from fuseplan.graph.sizes import Size


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of x, ready to broadcast."""
    return parameter.reshape(1, -1, *[1] * (x.ndim - 2))


def batch_axes(x: Tensor) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != 1]


def _batch_count(x: Tensor) -> Size:
    return Size(math.prod(x.shape[axis] for axis in batch_axes(x)))


def normalized(x: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    """RMS norm has no mean."""
    return (x if mean is None else x - mean) * rstd


def affine(y: Tensor, scale: Tensor | None, bias: Tensor | None = None) -> Tensor:
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def folded_batch_norm(
    x: Tensor, mean: Tensor, var: Tensor, scale: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """y and rstd. An element takes one multiply-add, once the parameters are folded."""
    rstd = rsqrt(var + eps)
    gain = affine(rstd, scale)
    shift = -mean * gain if bias is None else bias - mean * gain
    return x * gain + shift, rstd


def running_statistics(
    x: Tensor, batch: Sequence[Tensor], running: Sequence[Tensor], momentum: Tensor | float
) -> list[Tensor]:
    """The next running mean and variance, from the batch's mean and biased variance."""
    (mean, var), count = batch, _batch_count(x)
    pairs = zip((mean, var * (count / (count - 1))), running, strict=True)
    return [momentum * new + (1 - momentum) * old for new, old in pairs]


def input_gradient(
    g: Tensor, normed: Tensor, rstd: Tensor, axes: Sequence[int], is_centered: bool = True
) -> Tensor:
    """dx, from the gradient g of `normed`, whose statistics were taken of x along the axes."""
    offset = g.mean(axes, keepdims=True) if is_centered else None
    slope = (g * normed).mean(axes, keepdims=True)
    return _residual(g, normed, offset, slope) * rstd


def _residual(g: Tensor, normed: Tensor, offset: Tensor | None, slope: Tensor) -> Tensor:
    """g less its projections on a constant and on `normed`, which the statistics absorb."""
    return (g if offset is None else g - offset) - normed * slope


def parameter_gradients(dy: Tensor, normed: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """dscale and dbias, for parameters that are constant along the axes."""
    return (dy * normed).sum(axes, keepdims=True), dy.sum(axes, keepdims=True)


def batch_gradients(
    dy: Tensor, normed: Tensor, rstd: Tensor, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, dscale and dbias. The scale is constant over the batch, so dx needs no sum of its own."""
    dscale, dbias = parameter_gradients(dy, normed, batch_axes(dy))
    gain, count = affine(rstd, scale), _batch_count(dy)
    dx = _residual(dy, normed, dbias * (1 / count), dscale * (1 / count)) * gain
    return dx, dscale, dbias
