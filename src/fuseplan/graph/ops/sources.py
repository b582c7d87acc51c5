"""Tensors made from nothing."""

from __future__ import annotations

import math

import numpy as np

from fuseplan.dtypes import FLOAT32, INT64, DTypeLike
from fuseplan.graph import checks, precision
from fuseplan.graph.calls import Number, Operand, Tensor, node_of, public
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import INDEX, NUMBER, Attribute, Node, fail
from fuseplan.graph.ops.conversion import CAST, RETYPE, cast, retype
from fuseplan.graph.ops.views import BROADCAST, broadcast_to
from fuseplan.graph.sizes import Size
from fuseplan.layout import Shape
from fuseplan.symbolic import SymInt, dims_in, is_assuming, maximum, specialized, symbol

__all__ = ["arange", "full"]


def number_in(node: Node) -> object:
    """The number that fills it, before any rounding; or None."""
    while node.op in (BROADCAST, CAST, RETYPE) and node.dtype.is_float:
        node = node.inputs[0]
    return node.attrs["value"] if node.op is NUMBER and "is_size" not in node.attrs else None


def positions(shape: Shape) -> Tensor:
    """0, 1, 2, ... in row-major order."""
    return Tensor(Node(INDEX, (), shape, INT64))


def coordinate(size: int, axis: int, rank: int) -> Tensor:
    """0, 1, 2, ... along one of `rank` axes."""
    return positions(tuple(size if each == axis % rank else 1 for each in range(rank)))


@public()
def full(shape: Integers, value: Operand, dtype: DTypeLike = None) -> Tensor:
    """A tensor filled with a number or a run-time scalar."""
    node = node_of(value)
    if dtype is None and node.weak:
        return broadcast_to(node, shape)
    return broadcast_to(cast(node, node.dtype if dtype is None else dtype), shape)


def _plain(number: Attribute) -> Attribute:
    if isinstance(number, Size):
        return number.value
    return number.item() if isinstance(number, np.generic) else number


def _length(start: Attribute, stop: Attribute, step: Attribute) -> int:
    if not any(isinstance(x, float) for x in (start, stop, step)):
        return maximum(-((start - stop) // step), 0)
    # No expression rounds as floats do, so the length holds for these very sizes alone. While a
    # user describes the graph, a symbol of its own says that it varies.
    dims = dims_in((start, stop, step))
    start, stop, step = specialized((start, stop, step))
    length = int(min(max(np.ceil((stop - start) / step), 0), 2**63))
    return symbol(f"arange of {sorted(dims)}", 0, length) if dims and not is_assuming() else length


@public()
def arange(
    start: Number, stop: Number | None = None, step: Number = 1, dtype: DTypeLike = None
) -> Tensor:
    """start, start + step, ... up to but without stop. arange(n) counts from 0."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = map(_plain, bounds)
    numbers = (start, stop, step)
    if not all(isinstance(x, int | float | SymInt) and math.isfinite(x) for x in numbers):
        raise fail(f"start, stop and step must be finite numbers, got {bounds}.")
    if step == 0:
        raise fail("step must not be 0.")
    exact = not any(isinstance(x, float) for x in numbers)
    values = positions(checks.shape(_length(*numbers), "the length"))
    if not exact:
        values = cast(values, "float64")
    if any(isinstance(x, SymInt) for x in (start, step)) or (start, step) != (0, 1):
        values = values * bounds[2] + bounds[0]
    if dtype is not None:
        return retype(values, checks.dtype(dtype))
    if exact:
        return values
    rounded = retype(values, FLOAT32)
    precision.mark_defaulted(rounded.node, values.node)
    return rounded
