"""Matmul, and convolution with its two gradients."""

from __future__ import annotations

import math

import numpy as np

from fuseplan.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
    DTypeLike,
    NumPyArray,
    promote,
)
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, node_of, public
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import Attrs, Kind, Node, Op, fail
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.declare import check_fp8
from fuseplan.graph.ops.views import reshape
from fuseplan.graph.windows import Window, each_tap, paddings, slide, spatial_rank
from fuseplan.layout import Shape

__all__ = ["conv", "conv_dgrad", "conv_transpose", "conv_wgrad", "matmul"]

MAX_PHASES = 2**16  # a data gradient takes a launch for each phase of its strides


def _grouped(x: NumPyArray, axis: int, groups: int) -> NumPyArray:
    """Split an axis into (group, member)."""
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _conv(
    x: NumPyArray, w: NumPyArray, windows: tuple[Window, ...], groups: int, shape: Shape
) -> NumPyArray:
    y = np.zeros(shape, x.dtype)
    x, w, total = _grouped(x, 1, groups), _grouped(w, 0, groups), _grouped(y, 1, groups)
    for tap, positions, elements in each_tap(windows):
        total[positions] += np.einsum("ngc...,gkc->ngk...", x[elements], w[tap], optimize=True)
    return y


def _dgrad(
    dy: NumPyArray, w: NumPyArray, windows: tuple[Window, ...], groups: int, shape: Shape
) -> NumPyArray:
    dx = np.zeros(shape, dy.dtype)
    dy, w, total = _grouped(dy, 1, groups), _grouped(w, 0, groups), _grouped(dx, 1, groups)
    for tap, positions, elements in each_tap(windows):
        total[elements] += np.einsum("ngk...,gkc->ngc...", dy[positions], w[tap], optimize=True)
    return dx


def _wgrad(
    x: NumPyArray, dy: NumPyArray, windows: tuple[Window, ...], groups: int, shape: Shape
) -> NumPyArray:
    dw = np.zeros(shape, x.dtype)
    x, dy, total = _grouped(x, 1, groups), _grouped(dy, 1, groups), _grouped(dw, 0, groups)
    space = "pqr"[: len(windows)]
    for tap, positions, elements in each_tap(windows):
        rule = f"ngk{space},ngc{space}->gkc"
        total[tap] = np.einsum(rule, dy[positions], x[elements], optimize=True)
    return dw


MATMUL = Op("matmul", Kind.CONTRACTION, lambda a, b: np.matmul(a, b))
CONV = Op("conv", Kind.CONTRACTION, _conv)
DGRAD = Op("conv_dgrad", Kind.CONTRACTION, _dgrad)
WGRAD = Op("conv_wgrad", Kind.CONTRACTION, _wgrad)


def is_convolution(node: Node) -> bool:
    return node.op in (CONV, DGRAD, WGRAD)


def _types(a: DType, b: DType) -> tuple[DType, DType]:
    """In which such operands are multiplied, and that of their sums."""
    if a.is_fp8 and b.is_fp8:
        return BFLOAT16, FLOAT32  # which holds every FP8 value, and has tensor cores
    check_fp8([a, b])
    common = promote(a, b)
    if common is BOOL:
        raise fail("it is not defined for bool. Cast the operands to a number type.")
    if common.is_float:
        return common, common
    return common if common.bits == 8 else common.compute, promote(common, INT32)


def contract(
    op: Op, a: Node, b: Node, shape: Shape, dtype: DTypeLike, attrs: Attrs, *ends: Node
) -> Tensor:
    """Bring both operands to one type, contract them, and give the result the type asked for."""
    phases = math.prod(min(w.stride, w.size) for w in attrs["windows"]) if op is DGRAD else 1
    if phases > MAX_PHASES:
        raise fail(f"its strides multiply to {phases:,}; the limit is {MAX_PHASES:,}.")
    common, natural = _types(a.dtype, b.dtype)
    wanted: DType = natural if dtype is None else checks.dtype(dtype)
    if wanted.bits == 64 and wanted.category >= natural.category:
        # A 64-bit result promises a 64-bit sum.
        common = natural = FLOAT64 if wanted.is_float else wanted
    if natural.is_half and wanted is not natural:
        # Sums of a 16-bit type could be stored in it, on their way to the type that is wanted.
        natural = natural.compute
    operands = (retype(a, common).node, retype(b, common).node, *ends)
    return retype(Node(op, operands, checks.shape(shape), natural, attrs), wanted)


@public()
def matmul(a: Operand, b: Operand, dtype: DTypeLike = None) -> Tensor:
    """The matrix product, as in NumPy: leading axes broadcast, and a vector is a row or column."""
    left, right = node_of(a), node_of(b)
    shapes = f"a is {left.shape} and b is {right.shape}"
    if not left.shape or not right.shape:
        raise fail(f"{shapes}; both need at least one axis. Use * to scale by a number.")
    rows, columns = left.shape[-2:-1], right.shape[1:][-1:]
    if not rows:
        left = reshape(left, (1, *left.shape)).node
    if not columns:
        right = reshape(right, (*right.shape, 1)).node
    if left.shape[-1] != right.shape[-2]:
        hint = " Is b transposed?" if left.shape[-1] == right.shape[-1] else ""
        raise fail(
            f"{shapes}; a's last axis ({left.shape[-1]}) must equal the axis of b that it meets"
            f" ({right.shape[-2]}).{hint}"
        )
    batch = checks.broadcast([left.shape[:-2], right.shape[:-2]], f"{shapes}; their batch axes")
    product = contract(MATMUL, left, right, (*batch, left.shape[-2], right.shape[-1]), dtype, {})
    return reshape(product, batch + rows + columns)


def _geometry(
    x: Shape, w: Shape, stride: Integers, padding: Integers, dilation: Integers, groups: int
) -> tuple[Attrs, Shape]:
    """The attributes of a convolution of these shapes, and the shape of its result."""
    shapes = f"the input is {x} and the filter is {w}"
    spatial_rank(x)
    if len(w) != len(x):
        raise fail(f"{shapes}; they must have the same number of axes.")
    groups = checks.integer(groups, "groups", least=1)
    if x[1] != w[1] * groups:
        fits = w[1] and x[1] and x[1] % w[1] == 0
        hint = f"Did you mean groups={x[1] // w[1]}?" if fits else "Dims are (N, C, ...) always."
        raise fail(
            f"{shapes}; the input has {x[1]} channels, but the filter takes {w[1]} in each of"
            f" {groups} group(s). {hint}"
        )
    if w[0] % groups:
        raise fail(f"{shapes}; {w[0]} filters do not divide into {groups} groups.")
    windows = slide(x, w[2:], stride, padding, dilation)
    return {"windows": windows, "groups": groups}, (x[0], w[0], *(w.count for w in windows))


def _check_gradient(dy: Node, expected: Shape, x: Shape, w: Shape) -> None:
    if dy.shape != expected:
        raise fail(
            f"dy is {dy.shape}, but convolving an input {x} with a filter {w} gives {expected}."
            " Pass the stride, padding and dilation of the forward convolution."
        )


@public()
def conv(
    x: Operand,
    w: Operand,
    stride: Integers = 1,
    padding: Integers = 0,
    dilation: Integers = 1,
    groups: int = 1,
    dtype: DTypeLike = None,
) -> Tensor:
    """Cross-correlation of x (N, C, ...) with w (K, C / groups, ...), over 1 to 3 axes."""
    x, w = node_of(x), node_of(w)
    attrs, shape = _geometry(x.shape, w.shape, stride, padding, dilation, groups)
    return contract(CONV, x, w, shape, dtype, attrs | {"shape": shape})


@public()
def conv_dgrad(
    dy: Operand,
    w: Operand,
    input_shape: Integers,
    stride: Integers = 1,
    padding: Integers = 0,
    dilation: Integers = 1,
    groups: int = 1,
    dtype: DTypeLike = None,
) -> Tensor:
    """The gradient of conv with respect to its input."""
    dy, w, shape = node_of(dy), node_of(w), checks.shape(input_shape, "input_shape")
    attrs, result = _geometry(shape, w.shape, stride, padding, dilation, groups)
    _check_gradient(dy, result, shape, w.shape)
    return contract(DGRAD, dy, w, shape, dtype, attrs | {"shape": shape})


@public()
def conv_wgrad(
    x: Operand,
    dy: Operand,
    filter_shape: Integers,
    stride: Integers = 1,
    padding: Integers = 0,
    dilation: Integers = 1,
    groups: int = 1,
    dtype: DTypeLike = None,
) -> Tensor:
    """The gradient of conv with respect to its filter."""
    x, dy, shape = node_of(x), node_of(dy), checks.shape(filter_shape, "filter_shape")
    attrs, result = _geometry(x.shape, shape, stride, padding, dilation, groups)
    _check_gradient(dy, result, x.shape, shape)
    return contract(WGRAD, x, dy, shape, dtype, attrs | {"shape": shape})


@public()
def conv_transpose(
    x: Operand,
    w: Operand,
    stride: Integers = 1,
    padding: Integers = 0,
    dilation: Integers = 1,
    groups: int = 1,
    dtype: DTypeLike = None,
    output_padding: Integers = 0,
) -> Tensor:
    """Transposed convolution of x (N, C, ...) with w (C, K / groups, ...), as in PyTorch."""
    x, w = node_of(x), node_of(w)
    rank = spatial_rank(x.shape)
    groups = checks.integer(groups, "groups", least=1)
    shapes = f"the input is {x.shape} and the filter is {w.shape}"
    if len(w.shape) != len(x.shape) or w.shape[0] != x.shape[1] or w.shape[0] % groups:
        raise fail(f"{shapes}; the filter must be (C, K / groups, ...), with {groups} dividing C.")
    strides = checks.per_axis(stride, rank, "stride", least=1)
    dilations = checks.per_axis(dilation, rank, "dilation", least=1)
    extras = checks.per_axis(output_padding, rank, "output_padding", least=0)
    windows = []
    for axis, (before, after) in enumerate(paddings(padding, rank)):
        count, taps = x.shape[axis + 2], w.shape[axis + 2]
        step, spacing = strides[axis], dilations[axis]
        if extras[axis] >= max(step, spacing):
            raise fail(f"output_padding {extras} must be less than the stride or the dilation.")
        size = (count - 1) * step + (taps - 1) * spacing + 1 - before - after + extras[axis]
        if min(size, count, taps) < 1:
            raise fail(f"{shapes}; with padding {padding!r}, nothing is left of axis {axis + 2}.")
        windows.append(Window(size, count, taps, step, spacing, before))
    shape = (x.shape[0], w.shape[1] * groups, *(window.size for window in windows))
    attrs = {"windows": tuple(windows), "groups": groups, "shape": shape}
    return contract(DGRAD, x, w, shape, dtype, attrs)
