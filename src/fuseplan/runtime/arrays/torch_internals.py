"""What a call must know of PyTorch, and no public function tells quickly enough."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

increment_versions = torch._C._increment_version  # the public wrapper doubles its time
# From a GPU's ordinal to a handle. A build without CUDA lacks it.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
_is_jit_tracing = torch._C._is_tracing
_count_function_modes = torch._C._len_torch_function_stack


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is noting the ops that run, to replay them."""
    if _is_jit_tracing():
        return True
    if not _count_function_modes():  # `make_fx` always has one
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0  # type: ignore[no-any-return]


def has_tangent(tensor: torch.Tensor) -> bool:
    return is_in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for a gradient of zeros, which has no memory."""
    return bool(tensor._is_zerotensor())


def current_autograd_node() -> torch.autograd.graph.Node | None:
    """The node whose backward is running, if any."""
    return torch._C._current_autograd_node()
