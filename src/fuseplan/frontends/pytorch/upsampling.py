"""Keeps upsampling whole while PyTorch captures a graph.

Left alone, PyTorch spells it out with index tensors, which is slow whoever runs it. So it passes
through the capture as an op of ours, and is ATen's own again afterwards.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch.autograd.function import FunctionCtx
from torch.fx import GraphModule

from fuseplan.frontends.pytorch.internals import is_functionalized, suggest_memory_format
from fuseplan.graph.node import Attribute

NAMES = {  # of ATen's ops, by the mode and the input's rank
    **{("nearest", rank + 2): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank + 2): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 3): "upsample_linear1d",
    ("bilinear", 4): "upsample_bilinear2d",
    ("bicubic", 4): "upsample_bicubic2d",
    ("trilinear", 5): "upsample_trilinear3d",
}


def _aten_call(
    x: torch.Tensor,
    name: str,
    shape: Sequence[int],
    output_size: Sequence[int],
    align_corners: bool,
    scales: Sequence[float],
) -> tuple[Callable[..., torch.Tensor], tuple[object, ...]]:
    sizes = (output_size, shape) if name.endswith("backward") else (output_size,)
    corners = () if "nearest" in name else (align_corners,)
    return getattr(torch.ops.aten, name).default, (x, *sizes, *corners, *scales)


@torch.library.custom_op("fuseplan::upsample", mutates_args=())  # type: ignore[untyped-decorator]
def _upsample(
    x: torch.Tensor,
    name: str,
    shape: Sequence[int],
    output_size: Sequence[int],
    align_corners: bool,
    scales: Sequence[float],
) -> torch.Tensor:
    """ATen's op of this name, forward or backward. Its result has this shape."""
    op, args = _aten_call(x, name, shape, output_size, align_corners, scales)
    return op(*args)


def _example(x: torch.Tensor, name: str, shape: Sequence[int], *_: object) -> torch.Tensor:
    layout = suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _save(ctx: FunctionCtx, inputs: Sequence[Attribute], output: torch.Tensor) -> None:
    x, name, _, *geometry = inputs
    ctx.arguments = f"{name}_backward", x.shape, *geometry


def _backward(ctx: FunctionCtx, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _upsample(dy, *ctx.arguments), None, None, None, None, None


_upsample.register_fake(_example)
_upsample.register_autograd(_backward, setup_context=_save)


def _interpolate(
    input: torch.Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    rest = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    name = NAMES.get((mode, input.ndim))
    # Only PyTorch's decomposition of the smooth modes has a deterministic gradient.
    must_decompose = "nearest" not in mode and torch.are_deterministic_algorithms_enabled()
    if name is None or antialias or must_decompose or not is_functionalized(input):
        return F.interpolate(input, *rest)

    example = F.interpolate(input.detach(), *rest)  # for its shape and type; nothing reads it
    given = () if scale_factor is None or recompute_scale_factor else scale_factor
    scales = given if isinstance(given, Sequence) else [given] * (input.ndim - 2)
    x, shape = input.to(example.dtype), example.shape
    return _upsample(x, name, shape, shape[2:], bool(align_corners), [*map(float, scales)])


def _bilinear(
    input: torch.Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
) -> torch.Tensor:
    return _interpolate(input, size, scale_factor, "bilinear", align_corners=True)


SPELLINGS = {
    F.interpolate: _interpolate,
    F.upsample: _interpolate,
    F.upsample_nearest: _interpolate,
    F.upsample_bilinear: _bilinear,
}


def restore(module: GraphModule) -> None:
    """In a graph of ATen's ops."""
    ours = torch.ops.fuseplan.upsample.default
    for node in module.graph.nodes:
        if node.target is ours:
            node.target, node.args = _aten_call(*node.args)
