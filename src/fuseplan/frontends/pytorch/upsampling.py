"""Keeps upsampling whole while PyTorch captures a graph.

Left alone, PyTorch spells it out with index tensors, which is slow whoever runs it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size

NAMES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d")
KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


def _by_size(op: Any, x: Any, size: Any, *rest: Any) -> Any:
    """The overload that takes a size or factors, in terms of the one that takes a size."""
    *corners, factors = rest
    size = upsample_compute_output_size(x.shape, size, factors)
    return op(x, size, *corners, *factors or ())


@contextlib.contextmanager
def _replaced(op: Any, kernel: Any) -> Iterator[None]:
    saved = dict(op.py_kernels)
    for key in KEYS:
        op.py_kernels.pop(key, None)
        if kernel:
            op.py_kernels[key] = kernel
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(saved)
        op._dispatch_cache.clear()


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in NAMES:
            op = getattr(torch.ops.aten, f"upsample_{name}")
            stack.enter_context(_replaced(op.default, None))
            stack.enter_context(_replaced(op.vec, functools.partial(_by_size, op.default)))
        yield
