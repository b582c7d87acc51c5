"""What a call must know of PyTorch, and no public function tells quickly enough."""

from typing import Any

import torch
from torch.autograd import forward_ad

_is_jit_tracing = torch._C._is_tracing
_count_function_modes = torch._C._len_torch_function_stack


def is_recording() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is noting the ops that run, to replay them."""
    if not _count_function_modes():  # `make_fx` always has one
        return bool(_is_jit_tracing())
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return bool(_is_jit_tracing()) or get_proxy_mode() is not None


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def has_tangent(tensor: Any) -> bool:
    return is_in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def is_zero_tensor(tensor: Any) -> bool:
    """Autograd's stand-in for a gradient of zeros, which has no memory."""
    return bool(tensor._is_zerotensor())


def current_autograd_node() -> Any:
    """The node whose backward is running, if any."""
    return torch._C._current_autograd_node()


def current_stream(ordinal: int) -> int:
    stream: int = torch._C._cuda_getCurrentRawStream(ordinal)
    return stream
