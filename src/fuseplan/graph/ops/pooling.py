"""Pooling with its gradients, and padding. All are one primitive: a fold over a window."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fuseplan.dtypes import BOOL, INT32, INT64, NumPyArray
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import Kind, Node, Op, fail
from fuseplan.graph.ops.arithmetic import fmod, maximum, minimum, where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.indexing import along_lines
from fuseplan.graph.ops.reductions import widened
from fuseplan.graph.ops.sources import coordinate, positions
from fuseplan.graph.ops.views import broadcast_to
from fuseplan.graph.sizes import Size
from fuseplan.graph.windows import Window, each_tap, paddings, slide, spatial_rank
from fuseplan.layout import Shape
from fuseplan.symbolic import are_identical

__all__ = ["avg_pool", "avg_pool_backward", "max_pool", "max_pool_backward", "pad"]

PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")

Windows = tuple[Window, ...]  # one for each of the trailing axes


def _window_reduce(
    x: NumPyArray, position: NumPyArray | None = None, *, combiner: str, windows: Windows
) -> NumPyArray:
    shape = x.shape[: -len(windows)] + tuple(window.count for window in windows)
    lowest = -math.inf if x.dtype.kind == "f" else INT64.limits[0]
    y = np.full(shape, 0 if combiner == "sum" else lowest, x.dtype)
    chosen = np.full(shape, -1)
    for _, here, elements in each_tap(windows):
        new, old = x[elements], y[here]
        if position is not None:
            wins = (chosen[here] < 0) | (new > old) | (np.isnan(new) & ~np.isnan(old))
            chosen[here] = np.where(wins, position[elements], chosen[here])
        y[here] = old + new if combiner == "sum" else np.maximum(old, new)
    return y if position is None else chosen


def _window_transpose(
    dy: NumPyArray,
    indices: NumPyArray | None = None,
    position: NumPyArray | None = None,
    *,
    windows: Windows,
) -> NumPyArray:
    dx = np.zeros(dy.shape[: -len(windows)] + tuple(window.size for window in windows), dy.dtype)
    for _, here, elements in each_tap(windows):
        is_mine = (
            True if indices is None or position is None else indices[here] == position[elements]
        )
        dx[elements] += np.where(is_mine, dy[here], 0)
    return dx


# Each position folds the elements under its window. In the transpose, each element sums the
# positions that cover it.
WINDOW_REDUCE = Op("window_reduce", Kind.WINDOW, _window_reduce)
WINDOW_TRANSPOSE = Op("window_transpose", Kind.WINDOW, _window_transpose)


def fold(combiner: str, windows: Windows, *operands: Tensor) -> Tensor:
    nodes = tuple(operand.node for operand in operands)
    shape = nodes[0].shape[: -len(windows)] + tuple(window.count for window in windows)
    attrs = {"combiner": combiner, "windows": windows}
    return Tensor(Node(WINDOW_REDUCE, nodes, checks.shape(shape), nodes[-1].dtype, attrs))


def spread(windows: Windows, shape: Shape, *operands: Tensor) -> Tensor:
    nodes = tuple(operand.node for operand in operands)
    return Tensor(Node(WINDOW_TRANSPOSE, nodes, shape, nodes[0].dtype, {"windows": windows}))


def _windows(
    shape: Shape,
    window: Integers,
    stride: Integers | None,
    padding: Integers,
    dilation: Integers,
    ceil_mode: object,
) -> Windows:
    taps = checks.per_axis(window, spatial_rank(shape), "window", least=1)
    stride = taps if stride is None else stride
    windows = slide(shape, taps, stride, padding, dilation, checks.flag(ceil_mode, "ceil_mode"))
    for axis, w in enumerate(windows, 2):
        # Only a dilated window can step over the whole input; any other misses it at an end.
        suspects = range(w.count) if w.dilation > w.size > 0 else (0, w.count - 1)
        for start in (position * w.stride - w.before for position in suspects):
            first = start if start >= 0 else start % w.dilation
            if first >= w.size or first > start + (w.taps - 1) * w.dilation:
                raise fail(
                    f"with padding {padding!r}, a window of {taps} on axis {axis} of {shape}"
                    " covers nothing but padding. Use less padding."
                )
    return windows


def _check_gradient(name: str, given: Shape, shape: Shape, windows: Windows) -> None:
    expected = shape[:2] + tuple(window.count for window in windows)
    if given != expected:
        raise fail(
            f"{name} is {given}, but pooling an input {shape} gives {expected}."
            " Pass the window, stride and padding of the forward op."
        )


def _plane_positions(shape: Shape) -> Tensor:
    return broadcast_to(positions(shape[2:]), shape)


def _largest(windows: Windows, x: Tensor) -> Tensor:
    return retype(fold("max", windows, retype(x, INT32) if x.dtype is BOOL else x), x.dtype)


@public("y", "indices")
def max_pool(
    x: Operand,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The greatest element of each window. Indices are flat within the input plane."""
    x = tensor_of(x)
    windows = _windows(x.shape, window, stride, padding, dilation, ceil_mode)
    y = _largest(windows, x)
    if not checks.flag(return_indices, "return_indices"):
        return y
    x = retype(x, INT32) if x.dtype is BOOL else x
    return y, fold("argmax", windows, x, _plane_positions(x.shape))


@public()
def max_pool_backward(
    dy: Operand,
    indices: Operand,
    input_shape: Integers,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The gradient of max_pool: each dy goes to the element that its index names."""
    dy, indices, shape = tensor_of(dy), tensor_of(indices), checks.shape(input_shape, "input_shape")
    windows = _windows(shape, window, stride, padding, dilation, ceil_mode)
    _check_gradient("dy", dy.shape, shape, windows)
    _check_gradient("indices", indices.shape, shape, windows)
    if not indices.dtype.is_integer:
        raise fail(f"indices must be integers, as max_pool returns them; got {indices.dtype}.")
    dy, dtype = widened(dy)
    return retype(spread(windows, shape, dy, cast(indices, INT64), _plane_positions(shape)), dtype)


def _count(windows: Windows, padding: Integers, count_padding: object) -> Tensor | Size | int:
    """The number of elements in each position's window."""
    padded = checks.flag(count_padding, "count_padding")
    count: Tensor | Size | int = 1
    for axis, (before, after) in enumerate(paddings(padding, len(windows))):
        w = windows[axis]
        # Overhang beyond the declared padding never counts.
        low, high = (-before, w.size + after) if padded else (0, w.size)
        start = coordinate(w.count, axis, len(windows)) * w.stride - w.before
        if low <= -w.before and w.size + w.after <= high:
            count = count * Size(w.taps)
        else:
            count = count * cast(minimum(start + w.taps, Size(high)) - maximum(start, low), INT32)
    return count


def _divide(
    x: Tensor, windows: Windows, padding: Integers, count_padding: object, approximate: bool
) -> Tensor:
    count = retype(_count(windows, padding, count_padding), x.dtype)
    # All channels can share one reciprocal, where 16 bits hide its extra rounding.
    return x * (1 / count) if approximate else x / count


@public()
def avg_pool(
    x: Operand,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Tensor:
    """The average of each window. count_padding=False leaves padding out of the divisor."""
    x, dtype = widened(tensor_of(x))
    windows = _windows(x.shape, window, stride, padding, 1, ceil_mode)
    total = fold("sum", windows, x)
    return retype(_divide(total, windows, padding, count_padding, dtype.is_half), dtype)


@public()
def integer_avg_pool(
    x: Operand,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Tensor:
    """PyTorch's average of integers, which truncates. The package does not export it."""
    x = tensor_of(x)
    windows = _windows(x.shape, window, stride, padding, 1, ceil_mode)
    total, count = fold("sum", windows, x), _count(windows, padding, count_padding)
    return (total - fmod(total, count)) // count


@public()
def avg_pool_backward(
    dy: Operand,
    input_shape: Integers,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Tensor:
    """The gradient of avg_pool."""
    dy, dtype = widened(tensor_of(dy))
    shape = checks.shape(input_shape, "input_shape")
    windows = _windows(shape, window, stride, padding, 1, ceil_mode)
    _check_gradient("dy", dy.shape, shape, windows)
    share = _divide(dy, windows, padding, count_padding, dtype.is_half)
    return retype(spread(windows, shape, share), dtype)


@public()
def pad(x: Operand, pad_width: Integers, value: Operand = 0, mode: str = "constant") -> Tensor:
    """x with a border. As in NumPy: a width, a (before, after) pair, or one an axis. The border is
    `value`, or by `mode` one of "edge", "wrap", "reflect" and "symmetric"."""
    x = tensor_of(x)
    widths: Sequence[object] = pad_width if isinstance(pad_width, list | tuple) else [pad_width]
    if not any(isinstance(width, list | tuple) for width in widths):
        widths = [widths]
    pairs = [checks.integers(width, "pad_width", least=0) for width in widths]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise fail(f"pad_width {pad_width!r} needs one (before, after) pair an axis of {x.shape}.")
    if tensor_of(value).shape:
        raise fail(f"value must be a number or a scalar, got shape {tensor_of(value).shape}.")
    pairs = pairs * x.ndim if len(pairs) == 1 else pairs
    if mode != "constant":
        for axis, pair in enumerate(pairs):
            x = continued(x, axis, pair[0], pair[-1], mode)
        return x
    windows = tuple(
        Window(size, pair[0] + size + pair[-1], taps=1, before=pair[0])
        for size, pair in zip(x.shape, pairs, strict=True)
    )
    padded = [not are_identical(pair, [0] * len(pair)) for pair in pairs]
    if not any(padded):
        return x
    inside: Tensor | bool = True
    for axis, window in enumerate(windows):
        if padded[axis]:
            source = coordinate(window.count, axis, x.ndim) - Size(window.before)
            inside = (source >= 0) & (source < Size(window.size)) & inside
    border = retype(value, x.dtype) if x.node.is_defaulted else cast(value, x.dtype)
    return where(inside, _largest(windows, x), border)


def continued(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """x with a border of its own elements."""
    if mode not in PAD_MODES:
        raise fail(f"mode must be one of {', '.join(PAD_MODES)}; got {mode!r}.")
    if are_identical((before, after), (0, 0)):
        return x
    if not (size := x.shape[axis]):
        raise fail(f"axis {axis} of {x.shape} is empty, so mode {mode!r} has nothing to repeat.")
    place = coordinate(size + before + after, axis, x.ndim) - Size(before)
    period = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}.get(mode)
    if period and max(before, after) < size:  # which spares a division
        place = where(place < 0, place + Size(period), place)
        place = where(place < Size(period), place, place - Size(period))
    elif period:
        place = place % Size(period)
    if mode in ("reflect", "symmetric"):
        place = minimum(place, Size(2 * size - 1 - (mode == "reflect")) - place)
    return along_lines(x, place, axis)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: Operand = 0) -> Tensor:
    return pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.ndim)], value)
