"""ATen's upsampling and adaptive pooling. See `lowering`. Whole factors have cheaper forms."""

import math
from collections.abc import Sequence

import fuseplan as fp
from fuseplan.frontends.pytorch.indexing import scatter_add
from fuseplan.frontends.pytorch.lowering import (
    Lowered,
    Lowering,
    Lowerings,
    Sizes,
    aten,
    batched,
    composite,
)
from fuseplan.frontends.pytorch.promotion import rounded
from fuseplan.graph.calls import Tensor, tensor_of
from fuseplan.graph.node import Attribute, fail
from fuseplan.graph.ops.indexing import along_lines
from fuseplan.graph.ops.resizing import Resampling, resampled
from fuseplan.graph.ops.sources import coordinate
from fuseplan.graph.sizes import Size

SMOOTH = {
    "linear1d": "linear",
    "bilinear2d": "linear",
    "trilinear3d": "linear",
    "bicubic2d": "cubic",
}

_resampled = composite(resampled)


def _factors(small: Sizes, large: Sizes, scales: Sequence[float | None] = ()) -> list[int] | None:
    found = [int(big // max(size, 1)) for size, big in zip(small, large, strict=True)]
    is_whole = all(found) and [size * n for size, n in zip(small, found, strict=True)] == list(
        large
    )
    return (
        found
        if is_whole and all(s in (None, n) for s, n in zip(scales, found, strict=False))
        else None
    )


def _upsampling(name: str, mode: str) -> Lowerings:
    def axes(old: Sizes, new: Sizes, rest: Sequence[Attribute]) -> list[Resampling]:
        corners, *scales = (False, *rest) if "nearest" in mode else rest
        found = zip(old, new, [*scales, None, None, None], strict=False)
        each = [Resampling(mode, size, count, corners, scale) for size, count, scale in found]
        # There PyTorch's kernels follow the sizes or the factor, and not all alike.
        if any(
            x.scale and x.new_size in (x.size, 2 * x.size) and x.scale * x.size != x.new_size
            for x in each
        ):
            raise fail("its factor is not that of its sizes.")
        return each

    def forward(x: Tensor, size: Sizes, *rest: Attribute) -> Tensor:
        if mode == "nearest" and (factors := _factors(x.shape[2:], size, rest)):
            return fp.upsample(x, factors)
        if not x.dtype.is_float and "nearest" not in mode:
            raise fail("it interpolates floats only.")
        return resampled(x, axes(x.shape[2:], size, rest))

    def backward(dy: Tensor, size: Sizes, shape: Sizes, *rest: Attribute) -> Tensor:
        if mode == "nearest" and (factors := _factors(shape[2:], size, rest)):
            return fp.avg_pool(dy, factors) * math.prod(factors)
        return resampled(dy, axes(shape[2:], size, rest), is_backward=True)

    return {
        getattr(aten, name): composite(forward),
        getattr(aten, f"{name}_backward"): composite(backward),
    }


def _adaptive(rank: int) -> Lowerings:
    def axes(x: Tensor, size: Sizes) -> list[Resampling]:
        return [Resampling("area", *pair) for pair in zip(x.shape[-rank:], size, strict=True)]

    def forward(x: Tensor, size: Sizes) -> Lowered:
        if window := _factors(size, x.shape[-rank:]):
            return batched(lambda x: fp.avg_pool(x, window), rank, x)
        return _resampled(x, axes(x, size))

    def backward(dy: Tensor, x: Tensor) -> Lowered:
        if window := _factors(dy.shape[-rank:], x.shape[-rank:]):
            return batched(lambda dy, x: fp.avg_pool_backward(dy, x.shape, window), rank, dy, x)
        return _resampled(dy, axes(x, dy.shape[-rank:]), True)

    def largest(x: Tensor, size: Sizes) -> Lowered:
        """A window's last element stands in for those that it lacks."""
        plane, places = x.reshape(*x.shape[:-rank], -1), tensor_of(0)
        for axis, each in enumerate(axes(x, size)):
            begin, end = each.window(coordinate(each.new_size, axis, 2 * rank))
            taps = coordinate(each.size // each.new_size + 2, rank + axis, 2 * rank)
            places = places * Size(each.size) + fp.minimum(begin + taps, end - 1)
        places = places.reshape(*[1] * (plane.ndim - 1), math.prod(size), -1)
        windows = along_lines(rounded(plane)[..., None], places, plane.ndim - 1)
        best = along_lines(places, fp.argmax(windows, -1, True), plane.ndim)
        return [y.reshape(*x.shape[:-rank], *size) for y in (windows.max(-1), best)]

    def largest_backward(dy: Tensor, x: Tensor, places: Tensor) -> Tensor:
        zeros = fp.full((*x.shape[:-rank], math.prod(x.shape[-rank:])), 0, dy.dtype)
        flat = (y.reshape(*x.shape[:-rank], -1) for y in (places, dy))
        return scatter_add(zeros, -1, *flat).reshape(x.shape)

    found: dict[str, Lowering] = {
        "_adaptive_avg_pool{}d": forward,
        "_adaptive_avg_pool{}d_backward": backward,
        "adaptive_max_pool{}d": composite(largest),
        "adaptive_max_pool{}d_backward": composite(largest_backward),
    }
    return {getattr(aten, name.format(rank)): lower for name, lower in found.items()}


RESAMPLING: Lowerings = _adaptive(2) | _adaptive(3)
for _name, _mode in SMOOTH.items():
    RESAMPLING |= _upsampling(f"upsample_{_name}", _mode)
for _rank in (1, 2, 3):
    RESAMPLING |= _upsampling(f"upsample_nearest{_rank}d", "nearest")
    RESAMPLING |= _upsampling(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
