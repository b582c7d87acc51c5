"""Matmul, the three convolutions, and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import fuseplan as fp
from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.enums import Word, data_type, reduction_mode
from fuseplan.compat.cudnn.operations import (
    Computed,
    Context,
    Operation,
    Stored,
    channels_innermost,
    operation,
    row_major,
)
from fuseplan.dtypes import BOOL
from fuseplan.graph.node import Attrs
from fuseplan.layout import Shape

CROSS_CORRELATION = enums.convolution_mode.CROSS_CORRELATION
CONVOLUTIONS = ("conv_fprop", "conv_dgrad", "conv_wgrad")
Sizes = Sequence[int]


def contract(op: Context, function: Callable[..., fp.Tensor], *operands: fp.Tensor) -> fp.Tensor:
    """Operands that the compute type holds exactly stay narrow, for the tensor cores."""
    wide = op.compute.compute
    if others := [x.dtype for x in operands if not x.dtype.is_fp8]:  # FP8 mixes only with its like
        common = others[0] if others[0].is_half else op.compute
        operands = tuple(fp.cast(x, common) if x.dtype.is_fp8 else x for x in operands)

    def held(x: fp.Tensor) -> fp.Tensor:
        is_exact = x.dtype.category == op.compute.category and x.dtype.bits < op.compute.bits
        is_exact |= x.dtype.is_integer and x.dtype.bits == 8
        return x if is_exact or op.compute is BOOL else fp.cast(x, op.compute)

    return function(*(x if x.dtype is op.compute else held(x) for x in operands), dtype=wide)


@operation("C", layout=row_major)
def matmul(
    op: Context,
    A: Stored,
    B: Stored,
    compute_data_type: Word = data_type.NOT_SET,
    padding: float = 0.0,
) -> fp.Tensor:
    return contract(op, fp.matmul, A, B)


def with_two_paddings(args: tuple[object, ...], kwargs: Attrs) -> tuple[tuple[object, ...], Attrs]:
    """A convolution's call with one `padding`, as the overload with two."""
    lists = sum(isinstance(arg, list | tuple) for arg in args[2:6])
    if "padding" in kwargs:
        padding = kwargs.pop("padding")
        return args, kwargs | {"pre_padding": padding, "post_padding": padding}
    is_short = lists + len(kwargs.keys() & {"post_padding", "stride", "dilation"}) < 4
    return (args[:3] + args[2:] if lists and is_short else args), kwargs


def _geometry(op: Context, rank: int) -> Attrs:
    given = op.operation.arguments
    enums.checked(given["convolution_mode"], enums.convolution_mode, "convolution_mode")
    for name in ("pre_padding", "post_padding", "stride", "dilation"):
        if len(given[name]) != rank - 2:
            raise ValueError(
                f"{op.operation.name}: {name} is {list(given[name])}, but needs an entry for each"
                f" of the {rank - 2} spatial axes."
            )
    padding = list(zip(given["pre_padding"], given["post_padding"], strict=True))
    return {"stride": given["stride"], "padding": padding, "dilation": given["dilation"]}


def _oriented(op: Context, w: fp.Tensor) -> fp.Tensor:
    if op.operation.arguments["convolution_mode"] is CROSS_CORRELATION:
        return w
    return w[(..., *[slice(None, None, -1)] * (w.ndim - 2))]


def _groups(image: Shape, weight: Shape) -> int:
    return max(1, image[1] // max(weight[1], 1)) if min(len(image), len(weight)) > 1 else 1


@operation("Y", layout=channels_innermost)
def conv_fprop(
    op: Context,
    image: Stored,
    weight: Stored,
    pre_padding: Sizes = (),
    post_padding: Sizes = (),
    stride: Sizes = (),
    dilation: Sizes = (),
    convolution_mode: Word = CROSS_CORRELATION,
) -> fp.Tensor:
    geometry = _geometry(op, image.ndim) | {"groups": _groups(image.shape, weight.shape)}
    return contract(op, functools.partial(fp.conv, **geometry), image, _oriented(op, weight))


def _with_the_new_batch(dims: Shape, before: Operation, after: Operation) -> Shape | None:
    (old_loss, old_filter), (loss, filter) = before.operands(), after.operands()
    is_alike = (old_loss.dim[1:], old_filter.dim[1:]) == (loss.dim[1:], filter.dim[1:])
    return (loss.dim[0], *dims[1:]) if is_alike else None


@operation("DX", layout=channels_innermost, resizes={"DX": _with_the_new_batch})
def conv_dgrad(
    op: Context,
    loss: Stored,
    filter: Stored,
    pre_padding: Sizes = (),
    post_padding: Sizes = (),
    stride: Sizes = (),
    dilation: Sizes = (),
    convolution_mode: Word = CROSS_CORRELATION,
) -> fp.Tensor:
    geometry, w = _geometry(op, loss.ndim), _oriented(op, filter)
    if not op.dims():  # the smallest input that gives this loss
        return contract(op, functools.partial(fp.conv_transpose, **geometry), loss, w)
    geometry |= {"input_shape": op.dims(), "groups": _groups(op.dims(), filter.shape)}
    return contract(op, functools.partial(fp.conv_dgrad, **geometry), loss, w)


def _the_same_filter(dims: Shape, before: Operation, after: Operation) -> Shape | None:
    old, new = ([x.dim[1:2] for x in call.operands()] for call in (before, after))
    return dims if old == new else None


@operation("DW", layout=channels_innermost, resizes={"DW": _the_same_filter})
def conv_wgrad(
    op: Context,
    image: Stored,
    loss: Stored,
    pre_padding: Sizes = (),
    post_padding: Sizes = (),
    stride: Sizes = (),
    dilation: Sizes = (),
    convolution_mode: Word = CROSS_CORRELATION,
) -> fp.Tensor:
    geometry, shape = _geometry(op, image.ndim), op.required_dims()
    geometry |= {"filter_shape": shape, "groups": _groups(image.shape, shape)}
    return _oriented(op, contract(op, functools.partial(fp.conv_wgrad, **geometry), image, loss))


REDUCTIONS: dict[Word, Callable[..., fp.Tensor]] = {
    reduction_mode.ADD: fp.sum,
    reduction_mode.MUL: fp.prod,
    reduction_mode.MIN: fp.min,
    reduction_mode.MAX: fp.max,
    reduction_mode.AVG: fp.mean,
    reduction_mode.AMAX: lambda x, *rest: fp.max(abs(x), *rest),
    reduction_mode.NORM1: lambda x, *rest: fp.sum(abs(x), *rest),
    reduction_mode.NORM2: lambda x, *rest: fp.sqrt(fp.sum(x * x, *rest)),
    reduction_mode.MUL_NO_ZEROS: lambda x, *rest: fp.prod(fp.where(x == 0, 1, x), *rest),
}


def axes_of_ones(dims: Shape, x: fp.Tensor) -> list[int]:
    """Where a result of these dims, lined up from the right, has one element."""
    return [axis for axis, size in enumerate((1,) * (x.ndim - len(dims)) + dims) if size == 1]


def over_the_same_axes(dims: Shape, before: Operation, after: Operation) -> Shape | None:
    """An axis that was declared with one element may have been meant as reduced, or as kept."""
    old, new = (call.arguments["input"].dim for call in (before, after))
    if not len(dims) == len(old) == len(new):
        return None
    if any(was == 1 and size != 1 for was, size in zip(old, new, strict=True)):
        return None
    return tuple(1 if kept == 1 else size for kept, size in zip(dims, new, strict=True))


@operation("Y", layout=channels_innermost, resizes={"Y": over_the_same_axes})
def reduction(op: Context, input: Computed, mode: Word) -> fp.Tensor:
    if enums.checked(mode, reduction_mode, "mode") not in REDUCTIONS:
        raise ValueError(f"{op.operation.name}: its mode is not set.")
    return REDUCTIONS[mode](input, axes_of_ones(op.dims() or input.shape, input), True)


@operation("_sum_output", "_sq_sum_output", layout=channels_innermost)
def genstats(op: Context, input: Computed) -> tuple[fp.Tensor, fp.Tensor]:
    axes = [axis for axis in range(input.ndim) if axis != 1]
    return input.sum(axes, True), (input * input).sum(axes, True)
