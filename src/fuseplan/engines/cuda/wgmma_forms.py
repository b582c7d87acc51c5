"""How cuda.wgmma reads a problem: as matrices, as an image, or as a filter's gradient."""

import math
from enum import IntEnum
from typing import NamedTuple

from fuseplan.engines.cuda import hopper
from fuseplan.engines.cuda.hopper import is_mappable, mappable_strides, tensor_map
from fuseplan.fusion.problems import Access, Contraction
from fuseplan.graph.windows import Window
from fuseplan.layout import Strides, ceil_div, collapse
from fuseplan.runtime.steps import TensorMap

CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's offsets, by the number of spatial axes


class Kind(IntEnum):
    """As in wgmma.cuh."""

    MATRIX = 0
    IMAGE = 1
    FILTER_GRADIENT = 2


class WgmmaForm(NamedTuple):
    kind: Kind
    windows: tuple[Window, ...]  # of the forward convolution
    m: int  # for a filter gradient, with each tap's channels padded to whole slabs
    k_tiles: int  # of 128 bytes
    a_k_major: bool
    b_k_major: bool
    copies: dict[str, Strides]


def tile_k(problem: Contraction) -> int:
    return hopper.ROW_BYTES // problem.a.dtype.size


def form_of(problem: Contraction) -> WgmmaForm | str:
    """Only 16-bit operands can be transposed by the MMA."""
    if not problem.windows:
        return _matrix_form(problem)
    is_half = problem.a.dtype.is_half
    if is_half and (gradient := _gradient_form(problem)):
        return gradient
    if not _fits_im2col(problem.windows):
        return "the window, stride or padding is beyond what the TMA's im2col mode can address"
    rising = _rising_taps(problem)
    copies = hopper.convolution_copies(rising, filter_runs=(-1, 0) if is_half else (-1,))
    b_k_major = "b" in copies or is_mappable(*rising.operand("b"), run=-1)
    k_tiles = problem.taps * ceil_div(problem.channels, tile_k(problem))
    return WgmmaForm(
        Kind.IMAGE,
        problem.windows,
        problem.m,
        k_tiles,
        a_k_major=True,
        b_k_major=b_k_major,
        copies=copies,
    )


def tap_order(problem: Contraction) -> tuple[int, int]:
    """The filter's first tap in its tensor map, and the step to the next. A data gradient reads
    the taps backwards, and a map has no negative strides."""
    count, stride = (hopper.filter_taps(problem) if problem.windows else None) or (1, 0)
    return (count - 1, -1) if stride < 0 else (0, 1)


def _rising_taps(problem: Contraction) -> Contraction:
    if tap_order(problem)[1] > 0:
        return problem
    column, *taps, channel = problem.b.strides
    lowest = sum((w.taps - 1) * step for w, step in zip(problem.windows, taps, strict=True))
    strides = [column, *(-step for step in taps), channel]
    return problem.with_operand("b", problem.b.moved(strides, by=lowest))


def _matrix_form(problem: Contraction) -> WgmmaForm | str:
    rank = len(problem.batch)
    if rank > 2:
        return f"its strides leave {rank} batch axes, and a tensor map has room for 2"
    runs = (-1, -2) if problem.a.dtype.is_half else (-1,)
    copies, k_major = {}, {}
    for name in "ab":
        access, shape = problem.operand(name)
        run = next((run for run in runs if is_mappable(access, shape, run, rank)), None)
        if run is None:
            # A copy that need not transpose is faster.
            run = runs[-1] if access.strides[-2] == 1 and shape[-2] >= 8 else -1
            copies[name] = mappable_strides(access, shape, run, rank)
        k_major[name] = run == -1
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
    copies = {}
    if not is_mappable(*problem.operand("a"), run=0):
        copies["a"] = mappable_strides(*problem.operand("a"), run=0)
    if not is_mappable(*problem.operand("b"), run=0) or not _positions_step(problem):
        copies["b"] = _position_major(problem)
    m, k_tiles = positions * ceil_div(problem.images, 64) * 64, ceil_div(problem.k, 64)
    return WgmmaForm(
        Kind.FILTER_GRADIENT, turned, m, k_tiles, a_k_major=False, b_k_major=False, copies=copies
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
    *taps, image = problem.b.strides[1:]
    sizes = (problem.channels, *(window.taps for window in problem.windows))
    merged, (steps,) = collapse(sizes, [(image, *taps)])
    return steps[0] if len(merged) == 1 else 0


def _position_major(problem: Contraction) -> Strides:
    column, *taps, image = problem.operand("b")[1]
    shape = (column, image, *taps)
    column, image, *taps = mappable_strides(problem.b, shape, run=0)
    return (column, *taps, image)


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
    if form.kind is Kind.MATRIX:
        a_map = _matrix_map(problem.a, a[-2:] + a[:-2][::-1], tile_m, form.a_k_major)
        b_axes = b[-2:] + b[:-2][::-1]
    elif form.kind is Kind.IMAGE:
        box = (tile_k(problem), min(tile_m, problem.m))
        a_map = tensor_map(problem.a, a[::-1], box, corners)
        b_axes = [b[0], b[-1], hopper.filter_taps(problem) or (1, 0)]
    else:
        a_map = tensor_map(problem.a, [a[0], *a[-2:0:-1], a[-1]], (64, 64), corners)
        b_axes = [b[0], (problem.k, _positions_step(problem))]
    return a_map, _matrix_map(problem.b, b_axes, tile_n, form.b_k_major)


def loaded_bytes(tensor: TensorMap, tile_mn: int, k_major: bool) -> int:
    """What arrives when a block loads a tile of this M or N."""
    return math.prod(tensor.box) * tensor.width if k_major else tile_mn * hopper.ROW_BYTES
