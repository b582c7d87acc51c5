"""ATen's softmax and norms, written with our ops. See `lowering`."""

import math
from collections.abc import Sequence

import torch

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowered, Lowerings, aten
from fuseplan.graph import normalization
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute


def _wide(x: Tensor) -> Tensor:
    return x.astype(x.dtype.compute) if x.dtype.is_half else x


def _safe_softmax(x: Tensor, axis: int, dtype: None = None) -> Tensor:
    return fp.where(x.max(axis, keepdims=True) == -math.inf, 0, fp.softmax(x, axis))


def _last_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _layer_norm(
    x: Tensor, shape: Sequence[int], scale: Tensor | None, bias: Tensor | None, eps: float
) -> Lowered:
    return fp.layer_norm(x, scale, bias, eps, _last_axes(shape), return_stats=True)


def _layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    scale: Tensor | None,
    *_: object,
) -> Lowered:
    return fp.layer_norm_backward(dy, x, mean, rstd, scale, _last_axes(shape))


def _rms_norm(x: Tensor, shape: Sequence[int], scale: Tensor | None, eps: float | None) -> Lowered:
    eps = 2.0 ** (-52 if x.dtype.bits == 64 else -23) if eps is None else eps
    return fp.rms_norm(x, scale, None, eps, _last_axes(shape), return_stats=True)


def _rms_norm_backward(
    dy: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, scale: Tensor | None, mask: object
) -> Lowered:
    return fp.rms_norm_backward(dy, x, rstd, scale, _last_axes(shape))[:2]


def _group_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, *sizes: Attribute) -> Lowered:
    *_, groups, eps = sizes
    return fp.group_norm(x, groups, scale, bias, eps, return_stats=True)


def _group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, scale: Tensor | None, *sizes: Attribute
) -> Lowered:
    *_, groups, _mask = sizes
    return fp.group_norm_backward(dy, x, groups, mean, rstd, scale)


def _channels(x: Tensor, parameter: Tensor) -> Tensor:
    return normalization.per_channel(_wide(parameter), x)


def _stored_batch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    _: float,
    eps: float,
) -> tuple[Tensor, ...]:
    scale, bias = (p if p is None else _channels(x, p) for p in (scale, bias))
    mean, var = _channels(x, mean), _channels(x, var)
    y, rstd = normalization.folded_batch_norm(x, mean, var, scale, bias, eps)
    return y, mean, rstd


def _batch_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, *rest: Attribute) -> Lowered:
    """With running statistics, their new values are further results."""
    *running, training, momentum, eps = rest
    if not training:
        return *_stored_batch_norm(x, scale, bias, running[0], running[1], momentum, eps), *running
    y, mean, var = fp.batch_norm(x, None, None, scale, bias, eps, return_stats=True)
    results = y, mean, fp.rsqrt(var + eps)
    if not running:
        return results
    old = [_wide(each) for each in running]
    return *results, *normalization.running_statistics(x, (mean, var), old, momentum)


def _batch_norm_backward(dy: Tensor, x: Tensor, scale: Tensor | None, *rest: Attribute) -> Lowered:
    running_mean, running_var, mean, rstd, training, eps, _ = rest
    if not training:
        return fp.batch_norm_backward(dy, x, running_mean, running_var, scale, eps, training=False)
    scale = scale if scale is None else _channels(x, scale)
    mean, rstd = _channels(x, mean), _channels(x, rstd)
    dy, normed = _wide(dy), normalization.normalized(x, mean, rstd)
    return normalization.batch_gradients(dy, normed, rstd, scale)


def reads_as_statistic(node: torch.fx.Node) -> bool:
    """Whether a batch norm takes a node of a captured graph as its running mean or variance."""
    return any("batch_norm" in str(user.target) and node in user.args[3:5] for user in node.users)


NORMS: Lowerings = {
    aten._softmax: lambda x, axis, half_to_float: fp.softmax(
        _wide(x) if half_to_float else x, axis
    ),
    aten._safe_softmax: _safe_softmax,
    aten._softmax_backward_data: lambda dy, y, axis, dtype: fp.softmax_backward(dy, y, axis),
    aten.native_layer_norm: _layer_norm,
    aten.native_layer_norm_backward: _layer_norm_backward,
    aten._fused_rms_norm: _rms_norm,
    aten._fused_rms_norm_backward: _rms_norm_backward,
    aten.native_group_norm: _group_norm,
    aten.native_group_norm_backward: _group_norm_backward,
    aten._native_batch_norm_legit: _batch_norm,
    aten._native_batch_norm_legit_functional: _batch_norm,
    aten._native_batch_norm_legit_no_training: _stored_batch_norm,
    aten.native_batch_norm_backward: _batch_norm_backward,
}
