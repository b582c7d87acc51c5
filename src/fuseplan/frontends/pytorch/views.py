"""ATen's views, and its ops that join and pad. See `lowering`."""

from collections.abc import Sequence

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowerings, Sizes, aten
from fuseplan.frontends.pytorch.promotion import Value, converted
from fuseplan.graph.calls import Tensor
from fuseplan.graph.ops.views import along


def _index(x: Tensor, axis: int, entry: int | slice) -> Tensor:
    return along(x, axis % x.ndim, entry)


def _swapped(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.transpose(axes)


def _squeezed(x: Tensor, dim: int | Sizes | None = None) -> Tensor:
    named = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis % max(x.ndim, 1) for axis in named}
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def _unsqueezed(x: Tensor, dim: int) -> Tensor:
    return along(x, dim % (x.ndim + 1), None)


def _expanded(x: Tensor, size: Sizes, implicit: bool = False) -> Tensor:
    return fp.broadcast_to(
        x, [x.shape[a - len(size)] if n == -1 else n for a, n in enumerate(size)]
    )


def _sliced(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return _index(x, dim, slice(start, end if end is None else min(end, x.shape[dim]), step))


def _split(x: Tensor, sizes: int | Sizes, dim: int = 0) -> list[Tensor]:
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * max(1, -(-x.shape[dim] // max(sizes, 1)))
    starts = (sum(sizes[:number]) for number in range(len(sizes)))
    return [_sliced(x, dim, start, start + n) for start, n in zip(starts, sizes, strict=True)]


# These cost nothing, so each user repeats them for itself.
VIEWS: Lowerings = {
    aten.alias: lambda x: x,
    aten.detach: lambda x: x,
    aten.reshape: fp.reshape,
    aten.t: fp.transpose,
    aten.transpose: _swapped,
    aten.permute: fp.transpose,
    aten.expand: _expanded,
    aten.squeeze: _squeezed,
    aten.unsqueeze: _unsqueezed,
    aten.slice: _sliced,
    aten.select: _index,
    aten.split: _split,
    aten.split_with_sizes: _split,
    aten.unbind: lambda x, dim=0: [_index(x, dim, i) for i in range(x.shape[dim])],
}


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """An empty vector goes with any shape, as a cache starts."""
    return fp.concatenate([x for x in tensors if x.ndim != 1 or x.shape[0]] or tensors, dim)


def _constant_pad(x: Tensor, widths: Sizes, value: Value = 0) -> Tensor:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    for axis, (before, after) in enumerate(pairs):  # a negative width crops
        x = _sliced(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return fp.pad(
        x, [(max(before, 0), max(after, 0)) for before, after in pairs], converted(value, x.dtype)
    )


JOINS: Lowerings = {
    aten.cat: _cat,
    aten.stack: lambda xs, dim=0: fp.concatenate([_unsqueezed(x, dim) for x in xs], dim),
    aten.constant_pad_nd: _constant_pad,
}
