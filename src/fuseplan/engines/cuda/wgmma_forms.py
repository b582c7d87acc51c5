"""How cuda.wgmma reads a problem: as matrices, as an image, or as a filter's gradient."""

import math
from enum import IntEnum
from typing import NamedTuple

from fuseplan.engines.cuda import hopper
from fuseplan.engines.cuda.hopper import is_mappable, mappable_strides, tensor_map
from fuseplan.fusion.problems import Access, Contraction
from fuseplan.graph.windows import Window
from fuseplan.layout import Strides, ceil_div, collapse, dense_strides, round_up
from fuseplan.runtime.steps import TensorMap

CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's offsets, by the number of spatial axes
FEWEST_GROUPED = 24  # channels; with fewer, a tile is mostly zeros


class Kind(IntEnum):
    """As in wgmma.cuh."""

    MATRIX = 0
    IMAGE = 1
    FILTER_GRADIENT = 2


class WgmmaForm(NamedTuple):
    kind: Kind
    windows: tuple[Window, ...]  # those of the forward convolution, as the TMA sees them
    m: int  # for a filter gradient, with each tap's channels padded to whole slabs
    k_tiles: int  # of 128 bytes
    a_k_major: bool
    b_k_major: bool
    copies: dict[str, Strides]
    group_step: int = 0  # from one group to the next, in a's pixels or a filter gradient's channels


def tile_k(problem: Contraction) -> int:
    return hopper.ROW_BYTES // problem.a.dtype.size


def form_of(problem: Contraction) -> WgmmaForm | str:
    """Only 16-bit operands can be transposed by the MMA."""
    if not problem.windows:
        return _matrix_form(problem)
    is_half = problem.a.dtype.is_half
    if is_half and (gradient := _gradient_form(problem)):
        return gradient
    rank, windows = len(problem.batch), problem.windows
    is_grouped = any(problem.a.strides[:rank])
    if is_grouped:
        # Groups take the place of the images, which become a spatial axis. So channels past a
        # group's last read as zero, and not as the next group's.
        windows = (Window(problem.images, problem.images, 1), *windows)
    if rank > (1 if is_grouped or problem.taps > 1 else 2) or len(windows) > 3:
        return "its groups and windows have more axes than a tensor map"
    if is_grouped and problem.channels < FEWEST_GROUPED:
        return f"it takes groups of {FEWEST_GROUPED} channels or more"
    if not _fits_im2col(windows) or math.prod(problem.batch) * problem.m >= hopper.MAP_LIMIT:
        return "the window, stride or padding is beyond what the TMA's im2col mode can address"
    rising = _rising_taps(problem)
    copies = hopper.convolution_copies(rising, filter_runs=(-1, rank) if is_half else (-1,))
    b_k_major = "b" in copies or is_mappable(*rising.operand("b"), -1, rank)
    k_tiles = problem.taps * ceil_div(problem.channels, tile_k(problem))
    return WgmmaForm(
        Kind.IMAGE,
        windows,
        problem.m,
        k_tiles,
        a_k_major=True,
        b_k_major=b_k_major,
        copies=copies,
        group_step=problem.m if is_grouped else 0,
    )


def tap_order(problem: Contraction) -> tuple[int, int]:
    """The filter's first tap in its tensor map, and the step to the next. A data gradient reads
    the taps backwards, and a map has no negative strides."""
    count, stride = (hopper.filter_taps(problem) if problem.windows else None) or (1, 0)
    return (count - 1, -1) if stride < 0 else (0, 1)


def _rising_taps(problem: Contraction) -> Contraction:
    if tap_order(problem)[1] > 0:
        return problem
    first = len(problem.batch) + 1
    *taps, channel = problem.b.strides[first:]
    lowest = sum((w.taps - 1) * step for w, step in zip(problem.windows, taps, strict=True))
    strides = [*problem.b.strides[:first], *(-step for step in taps), channel]
    return problem.with_operand("b", problem.b.moved(strides, by=lowest))


def _runs(problem: Contraction, name: str) -> tuple[int, ...]:
    """The axes along which an operand may run. A group starts anywhere, but a run cannot."""
    axis = problem.ends and problem.ends.axis
    if axis == "k":
        return (-2,)
    return (-1, -2) if problem.a.dtype.is_half and (name, axis) != ("a", "m") else (-1,)


def _matrix_form(problem: Contraction) -> WgmmaForm | str:
    rank = len(problem.batch)
    if problem.ends and problem.ends.axis == "k" and not problem.a.dtype.is_half:
        return "it takes groups along K in float16 and bfloat16 only"
    if rank > 2:
        return f"its strides leave {rank} batch axes, and a tensor map has room for 2"
    copies, k_major = {}, {}
    for name in "ab":
        (access, shape), runs = problem.operand(name), _runs(problem, name)
        run = next((run for run in runs if is_mappable(access, shape, run, rank)), None)
        if run is None:
            # A copy that need not transpose is faster.
            run = runs[-1] if access.strides[-2] == 1 and shape[-2] >= 8 else runs[0]
            copies[name] = mappable_strides(access, shape, run, rank)
        k_major[name] = run == -1
    if problem.picks and ("a" in copies or problem.channels % 8 or not problem.a.dtype.is_half):
        return "it picks 16-bit rows that are aligned, whole vectors only"
    for a, b in problem.further:
        is_alike = a == problem.a and (b.dtype, b.strides) == (problem.b.dtype, problem.b.strides)
        is_aligned = is_mappable(b, problem.operand("b")[1], -1 if k_major["b"] else -2, rank)
        if not is_alike or not is_aligned or "b" in copies or len(problem.further) > 1:
            return "it takes two products only if they share a, and each b is aligned alike"
    k_tiles = ceil_div(problem.channels, tile_k(problem))
    return WgmmaForm(Kind.MATRIX, (), problem.m, k_tiles, k_major["a"], k_major["b"], copies)


def _gradient_form(problem: Contraction) -> WgmmaForm | None:
    """A filter gradient shows as a convolution whose "filter" is far larger than its result."""
    positions = problem.m // problem.images
    if problem.taps <= max(positions, 9) or problem.a.strides[-1] == 1:
        return None
    turned = tuple(window.turned() for window in problem.windows)
    if not _fits_im2col(turned):
        return None
    copies, rank = {}, len(problem.batch)
    if rank > 1 or (rank and (problem.images % 8 or problem.images < FEWEST_GROUPED)):
        return None
    a, shape = problem.operand("a")
    if not is_mappable(a, shape, run=rank) or (rank and a.strides[0] != problem.images):
        side_by_side = dense_strides(shape, (*range(2, len(shape)), 0, 1))
        copies["a"] = side_by_side if rank else mappable_strides(a, shape, run=0)
    if not is_mappable(*problem.operand("b"), rank, rank) or not _positions_step(problem):
        copies["b"] = _position_major(problem)
    return WgmmaForm(
        Kind.FILTER_GRADIENT,
        turned,
        m=positions * round_up(problem.images, 64),
        k_tiles=ceil_div(problem.k, 64),
        a_k_major=False,
        b_k_major=False,
        copies=copies,
        group_step=problem.images,
    )


def _corners(window: Window) -> tuple[int, int, int]:
    """Where the first and last windows start, from the first and last element; and the stride."""
    last = (window.count - 1) * window.stride - window.before
    return -window.before, last - (window.size - 1), window.stride


def _fits_im2col(windows: tuple[Window, ...]) -> bool:
    limit = 1 << CORNER_BITS[len(windows)]
    return all(
        w.stride <= 8
        and (w.taps - 1) * w.dilation < limit
        and all(-limit // 2 <= corner < limit // 2 for corner in _corners(w)[:2])
        for w in windows
    )


def _positions_step(problem: Contraction) -> int:
    """For a filter gradient: dy's stride over (image, positions...) as one axis, or 0."""
    *taps, image = problem.b.strides[len(problem.batch) + 1 :]
    sizes = (problem.channels, *(window.taps for window in problem.windows))
    merged, (steps,) = collapse(sizes, [(image, *taps)])
    return steps[0] if len(merged) == 1 else 0


def _position_major(problem: Contraction) -> Strides:
    rank, shape = len(problem.batch), problem.operand("b")[1]
    reordered = (*shape[: rank + 1], shape[-1], *shape[rank + 1 : -1])
    strides = mappable_strides(problem.b, reordered, rank, rank)
    return (*strides[: rank + 1], *strides[rank + 2 :], strides[rank + 1])


def _matrix_map(
    access: Access, axes: list[tuple[int, int]], tile_mn: int, k_major: bool
) -> TensorMap:
    """`axes` are M or N, then K, and up to two slower ones."""
    mn, k, *outer = axes
    outer += [(1, 0)] * (2 - len(outer))
    if not k_major:
        return tensor_map(access, [mn, k, *outer], (64, 64, 1, 1))
    # The TMA is slow to fill rows that do not exist. They may hold anything, since their results
    # are never stored.
    box = (hopper.ROW_BYTES // access.dtype.size, min(tile_mn, mn[0]), 1, 1)
    return tensor_map(access, [k, mn, *outer], box)


def tensor_maps(
    problem: Contraction, form: WgmmaForm, tile_m: int, tile_n: int
) -> tuple[TensorMap, TensorMap]:
    """For a block that loads `tile_m` of `a`'s M and `tile_n` of `b`'s N."""
    problem = _rising_taps(problem) if form.kind is Kind.IMAGE else problem
    a, b = (list(zip(shape, x.strides, strict=True)) for x, shape in map(problem.operand, "ab"))
    corners = tuple(_corners(window) for window in reversed(form.windows))
    rank = len(problem.batch)
    if form.kind is Kind.MATRIX:
        a_map = _matrix_map(problem.a, a[-2:] + a[:-2][::-1], tile_m, form.a_k_major)
        b_axes = b[-2:]
    elif form.kind is Kind.IMAGE:
        box = (tile_k(problem), min(tile_m, problem.m))
        a_map = tensor_map(problem.a, a[::-1][: len(corners) + 2], box, corners)
        b_axes = [b[rank], b[-1]]
        b_axes += [hopper.filter_taps(problem) or (1, 0)] if problem.taps > 1 else []
    else:
        channels = (math.prod(problem.batch) * problem.images, 1)
        a_map = tensor_map(problem.a, [channels, *a[-2:rank:-1], a[-1]], (64, 64), corners)
        b_axes = [b[rank], (problem.k, _positions_step(problem))]
    return a_map, _matrix_map(problem.b, b_axes + b[:rank][::-1], tile_n, form.b_k_major)


def loaded_bytes(tensor: TensorMap, tile_mn: int, k_major: bool) -> int:
    """What arrives when a block loads a tile of this M or N."""
    if k_major:
        return math.prod(tensor.box) * tensor.width
    return round_up(tile_mn, 64) * hopper.ROW_BYTES
