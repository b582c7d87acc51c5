"""Pooling and interpolation, which NVIDIA's frontend offers in C++ only."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import fuseplan as fp
from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.operations import (
    Computed,
    Context,
    Results,
    channels_innermost,
    operation,
)
from fuseplan.graph.ops.pooling import pad_axis
from fuseplan.graph.ops.views import along

Steps = Sequence[int | Fraction]
MODES, PADDINGS = enums.resample_mode, enums.padding_mode
FINEST_GRID = 64  # samples between two elements


def _padded(x: fp.Tensor, axis: int, before: int, after: int, mode: Word) -> fp.Tensor:
    if mode is not PADDINGS.EDGE_VAL_PAD:
        return pad_axis(x, axis, before, after, 0 if mode is PADDINGS.ZERO_PAD else -math.inf)
    first, last = along(x, axis, slice(1)), along(x, axis, slice(-1, None))
    return fp.concatenate([*[first] * before, x, *[last] * after], axis)


def _interpolated(
    x: fp.Tensor, axis: int, geometry: Sequence[Fraction], mode: Word, padding: Word
) -> fp.Tensor:
    """Positions are whole numbers on a finer grid, onto which the elements are repeated."""
    window, stride, before, after = geometry
    count = (x.shape[axis] + before + after - window) // stride + 1
    start = -before + (stride / 2 if mode is MODES.BILINEAR else 0)
    fine = math.lcm(start.denominator, stride.denominator)
    if count < 1 or fine > FINEST_GRID:
        raise ValueError(f"resample: {list(map(str, geometry))} leaves nothing, or is too fine.")

    lead = max(0, math.ceil(-start))
    beyond = max(0, math.floor(start + (count - 1) * stride) + 2 - x.shape[axis])
    scale = [fine if a == axis else 1 for a in range(2, x.ndim)]
    grid = fp.upsample(_padded(x, axis, lead, beyond, padding), scale)
    first, step = int((start + lead) * fine), int(stride * fine)
    span = (count - 1) * step + 1
    low, high = (along(grid, axis, slice(at, at + span, step)) for at in (first, first + fine))
    if mode is MODES.NEAREST:
        return low
    places = (fp.arange(count) * step + first).reshape(-1, *[1] * (x.ndim - 1 - axis))
    share = fp.cast(places % fine, x.dtype) / fine
    return fp.where(share == 0, low, low * (1 - share) + high * share)


@operation(
    *("Y", "Index"),
    layout=channels_innermost,
    count=lambda arguments: 2 if arguments["generate_index"] else 1,
)
def resample(
    op: Context,
    input: Computed,
    mode: Word,
    window: Steps,
    stride: Steps,
    pre_padding: Steps,
    post_padding: Steps,
    padding_mode: Word | None = None,
    generate_index: bool = False,
) -> Results:
    lists, where = (window, stride, pre_padding, post_padding), op.operation.name
    if any(len(each) != input.ndim - 2 for each in lists) or min(stride, default=0) <= 0:
        raise ValueError(f"{where}: {lists} need an entry for each spatial axis, and strides > 0.")
    usual = {MODES.MAXPOOL: PADDINGS.NEG_INF_PAD, MODES.BILINEAR: PADDINGS.EDGE_VAL_PAD}
    natural = usual.get(enums.checked(mode, MODES, "mode"), PADDINGS.ZERO_PAD)
    padding = enums.checked(padding_mode or natural, PADDINGS, "padding_mode")
    if generate_index and (mode, padding) != (MODES.MAXPOOL, PADDINGS.NEG_INF_PAD):
        raise ValueError(f"{where}: only MAXPOOL with NEG_INF_PAD has an index.")

    if mode in (MODES.NEAREST, MODES.BILINEAR):
        for axis, geometry in enumerate(zip(*lists, strict=True), 2):
            input = _interpolated(input, axis, list(map(Fraction, geometry)), mode, padding)
        return (input,)

    if any(Fraction(number).denominator > 1 for each in lists for number in each):
        raise ValueError(f"{where}: pooling takes whole numbers, got {lists}.")
    taps, steps, before, after = ([int(number) for number in each] for each in lists)
    widths = list(zip(before, after, strict=True))
    if padding is not natural and mode is not MODES.AVGPOOL_EXCLUDE_PADDING:
        for axis, pair in enumerate(widths, 2):
            input = _padded(input, axis, pair[0], pair[1], padding)
        widths = [(0, 0)] * len(widths)
    if mode is MODES.MAXPOOL:
        return fp.max_pool(input, taps, steps, widths, return_indices=True)
    counts = mode is MODES.AVGPOOL_INCLUDE_PADDING
    return (fp.avg_pool(input, taps, steps, widths, count_padding=counts),)
