"""The ATen ops that are spelled out in others while a graph is captured."""

import functools
from collections.abc import Callable

import torch

from fuseplan.frontends.pytorch import attention, internals, randomness
from fuseplan.frontends.pytorch.lowering import aten
from fuseplan.graph.node import Attribute

# PyTorch's own decompositions turn these into ops that we have.
THEIRS = """
    _prelu_kernel _prelu_kernel_backward _weight_norm_interface addcdiv addcmul addmv addr
    alias_copy aminmax binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu channel_shuffle count_nonzero deg2rad diag_embed
    diagonal_copy dist dot elu_backward empty_like expand_copy frac glu glu_backward hardshrink
    hardshrink_backward hardsigmoid hardswish hardswish_backward heaviside huber_loss
    huber_loss_backward im2col isneginf isposinf lerp linalg_cross linalg_vector_norm
    log_sigmoid_backward log_sigmoid_forward logaddexp logaddexp2 logit logit_backward logsumexp
    mish mish_backward mse_loss mse_loss_backward nan_to_num nansum narrow_copy
    native_dropout_backward new_empty permute_copy pixel_shuffle pixel_unshuffle rad2deg norm
    rot90 sinc smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    softplus_backward softshrink softshrink_backward special_entr special_xlog1py
    split_with_sizes_copy squeeze_copy std std_mean t_copy threshold trace transpose_copy
    unbind_copy unsafe_split unsqueeze_copy vdot view_copy xlogy
"""
FOREACH = """
    abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp log max maximum minimum mul neg
    norm pow reciprocal rsqrt sigmoid sign sqrt sub tanh zero
"""


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> object:
    """As differences from each row's statistics, which are then all that backward needs of it."""
    if x.numel() == 0:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = (shifted - shifted.exp().sum(dim, keepdim=True).log()).contiguous()
    return result if half_to_float else result.to(x.dtype)


def _one_of_each(name: str, *args: Attribute, **kwargs: Attribute) -> torch.Tensor:
    if name in ("addcdiv", "addcmul") and len(args) > 3:
        return getattr(torch, name)(*args[:3], value=args[3])
    if name == "norm":
        return torch.linalg.vector_norm(*args, **kwargs)
    single = {"max": aten.max.default, "pow": torch.pow}.get(name) or getattr(aten, name)
    return single(*args, **kwargs)


def _foreach(name: str, *args: Attribute, **kwargs: Attribute) -> object:
    if name.startswith("addc") and torch.is_tensor(args[-1]):
        return NotImplemented  # its values lie on the host
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
    return [_one_of_each(name, *each, **kwargs) for each in zip(*columns, strict=True)]


@functools.cache
def table() -> dict[object, Callable[..., object]]:
    found = dict(internals.get_decompositions([getattr(aten, name) for name in THEIRS.split()]))
    for name in FOREACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        overloads = (getattr(packet, each) for each in packet.overloads() if "out" not in each)
        found |= dict.fromkeys(overloads, functools.partial(_foreach, name))
    found[aten._log_softmax.default] = _log_softmax
    return found | attention.DECOMPOSITIONS | randomness.DECOMPOSITIONS
