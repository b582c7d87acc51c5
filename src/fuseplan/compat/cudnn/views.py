"""Slices, transposes, reshapes and concatenation."""

from __future__ import annotations

import builtins
from collections.abc import Sequence

import fuseplan as fp
from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.operations import (
    DECLARED,
    Context,
    Operation,
    Stored,
    by_falling_stride,
    channels_innermost,
    in_order_of,
    operation,
)
from fuseplan.layout import Shape, Strides, collapse


def _sliced_strides(call: Operation, shape: Shape) -> Strides:
    steps = [each.step or 1 for each in call.arguments["slices"]] + [1] * len(shape)
    return tuple(a * b for a, b in zip(call.arguments["input"].stride, steps, strict=False))


@operation("Y", layout=_sliced_strides, is_view=True)
def _slice(op: Context, input: Stored, slices: Sequence[builtins.slice] = ()) -> fp.Tensor:
    if not all(isinstance(each, builtins.slice) for each in slices):
        raise TypeError(f"{op.operation.name}: it takes one slice for each axis, got {slices}.")
    if any(each.step is not None and each.step < 1 for each in slices):
        raise ValueError(f"{op.operation.name}: the steps of {slices} must be positive.")
    return input[tuple(slices)]


def _permuted_strides(call: Operation, shape: Shape) -> Strides:
    return tuple(call.arguments["input"].stride[axis] for axis in call.arguments["permutation"])


@operation("Y", layout=_permuted_strides, is_view=True)
def transpose(op: Context, input: Stored, permutation: Sequence[int]) -> fp.Tensor:
    return fp.transpose(input, permutation)


def flat_in_memory(value: fp.Tensor, strides: Sequence[int]) -> fp.Tensor:
    return value.transpose(by_falling_stride(strides)).reshape(-1)


def from_flat_memory(value: fp.Tensor, shape: Shape, strides: Sequence[int]) -> fp.Tensor:
    order = by_falling_stride(strides)
    stored = value.reshape([shape[axis] for axis in order])
    return stored.transpose([order.index(axis) for axis in range(len(shape))])


def _addresses(shape: Sequence[int], strides: Sequence[int]) -> object:
    """Equal for two views that cover the same memory."""
    order = by_falling_stride(strides)
    return collapse(tuple(shape[axis] for axis in order), [tuple(strides[axis] for axis in order)])


def _if_only_strides_differ(dims: Shape, before: Operation, after: Operation) -> Shape | None:
    is_logical = after.arguments["reshape_mode"] is enums.reshape_mode.LOGICAL
    is_alike = before.arguments["input"].dim == after.arguments["input"].dim
    return dims if is_logical and is_alike else None


@operation("Y", layout=channels_innermost, is_view=True, resizes={"Y": _if_only_strides_differ})
def reshape(
    op: Context, input: Stored, name: str = "", reshape_mode: Word = enums.reshape_mode.VIEW_ONLY
) -> fp.Tensor:
    shape, source = op.required_dims(), op.operation.arguments["input"]
    (result,) = op.operation.results
    if enums.checked(reshape_mode, enums.reshape_mode, "reshape_mode").name == "LOGICAL":
        return input.reshape(shape)
    assert result is not None
    strides = tuple(result.stride) or channels_innermost(op.operation, shape)
    again = op.reinterpret(source, shape, strides)
    if again is not None:
        return again

    # A computed tensor has nothing in its gaps, but a slice has the elements that it left out.
    is_part = source in op.producers and DECLARED[op.producers[source].kind].is_view
    if is_part and _addresses(shape, strides) != _addresses(source.dim, source.stride):
        raise ValueError(
            f"{op.operation.name}: dims {shape} with strides {strides} cover other memory than"
            f" {source.label}, which has {source.dim} and {source.stride}. Set strides that cover"
            " the same, or pass reshape_mode.LOGICAL."
        )
    return from_flat_memory(flat_in_memory(input, source.stride), shape, strides)


def _like_the_first(call: Operation, shape: Shape) -> Strides:
    return in_order_of(call.arguments["inputs"][0].stride, shape)


@operation("Y", layout=_like_the_first, is_view=True)
def concatenate(
    op: Context,
    inputs: Sequence[Stored],
    axis: int,
    in_place_index: int | None = None,
    name: str = "",
) -> fp.Tensor:
    return fp.concatenate(inputs, axis)
