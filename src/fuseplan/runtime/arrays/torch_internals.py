"""What a call must know of PyTorch, and no public function tells quickly enough."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.autograd import forward_ad

increment_versions = torch._C._increment_version  # the public wrapper doubles its time
# From a GPU's ordinal to a handle. A build without CUDA lacks it.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
_is_jit_tracing = torch._C._is_tracing
_count_function_modes = torch._C._len_torch_function_stack
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
is_autocasting = torch._C._is_any_autocast_enabled


def is_intercepting() -> bool:
    """Whether PyTorch would do more with one of its own ops than run it and note its gradient."""
    return bool(is_autocasting() or needs_op())


def needs_op() -> bool:
    """Whether a transform, a mode or a tracer must see each call."""
    return bool(
        _is_transforming()
        or _count_dispatch_modes()
        or forward_ad._current_level >= 0
        or (_count_function_modes() and _is_proxying())
    )


def is_abstract(value: object) -> bool:
    """Whether it is a tensor that has a shape and a type alone."""
    if not isinstance(value, torch.Tensor):
        return False
    return bool(value.is_meta or isinstance(value, torch._subclasses.FakeTensor))


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is noting the ops that run, to replay them."""
    return bool(_is_jit_tracing() or (_count_function_modes() and _is_proxying()))


def _is_proxying() -> bool:
    """`make_fx` always has a function mode too, which is quicker to rule out."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0  # type: ignore[no-any-return]


def is_differentiating() -> bool:
    """Whether forward mode, or a derivative of `torch.func`, is under way."""
    kinds = torch._C._functorch.TransformType
    layers = torch._C._functorch.get_interpreter_stack() or ()
    return is_in_forward_mode() or any(x.key() in (kinds.Grad, kinds.Jvp) for x in layers)


def forward_mode_enabled() -> AbstractContextManager[None]:
    manager: AbstractContextManager[None] = forward_ad._set_fwd_grad_enabled(True)
    return manager


def has_tangent(tensor: torch.Tensor) -> bool:
    is_live = is_in_forward_mode() and torch._C._is_fwd_grad_enabled()
    return is_live and forward_ad.unpack_dual(tensor).tangent is not None


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for a gradient of zeros, which has no memory."""
    return bool(tensor._is_zerotensor())


def current_autograd_node() -> torch.autograd.graph.Node | None:
    """The node whose backward is running, if any."""
    return torch._C._current_autograd_node()
