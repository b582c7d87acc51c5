"""Stable sorting. An element's place is the number of those that precede it: within a block they
are counted, and in each merge of two runs they are found by bisection."""

from __future__ import annotations

import math
from typing import NamedTuple

from fuseplan.dtypes import BOOL, INT32
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.node import fail
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import isnan, minimum, where
from fuseplan.graph.ops.conversion import cast
from fuseplan.graph.ops.indexing import along_lines, moved_along_lines
from fuseplan.graph.ops.sources import coordinate, full
from fuseplan.graph.ops.views import along, array_of
from fuseplan.graph.sizes import Size

__all__ = ["argsort", "sort", "topk"]

MOST_COUNTED = 1 << 23  # pairs of elements, for which longer blocks save merges
SHORTEST_BLOCK = 32


class Lines(NamedTuple):
    """Keys along an axis, and where each stood at first."""

    keys: Tensor
    origins: Tensor
    axis: int
    descends: bool

    @property
    def length(self) -> int:
        return self.keys.shape[self.axis]

    @property
    def places(self) -> Tensor:
        return coordinate(self.length, self.axis, self.keys.ndim)

    def precedes(self, a: Tensor, b: Tensor, in_a_tie: Tensor) -> Tensor:
        """NaN is the largest."""
        low, high = (b, a) if self.descends else (a, b)
        if not a.dtype.is_float:
            return where(in_a_tie, low <= high, low < high)
        return where(in_a_tie, (low <= high) | isnan(high), ~((low >= high) | isnan(low)))

    def moved(self, to: Tensor, is_kept: Tensor, length: int) -> Lines:
        keys, origins = (moved_along_lines(x, to, is_kept, self.axis, length) for x in self[:2])
        return self._replace(keys=keys, origins=origins)

    def counted(self, block: int, kept: int) -> Lines:
        """With the first `kept` of each block, in order."""
        own, place = self.keys[..., None], self.places[..., None]
        other = coordinate(block, -1, own.ndim)
        if block < self.length:
            other = other + place // Size(block) * Size(block)
        precedes = self.precedes(along_lines(own, other, self.axis), own, other < place)
        ranks = reductions.sum(precedes & (other < Size(self.length)), -1, dtype=INT32)
        length = self.length // block * kept + min(self.length % block, kept)
        return self.moved(
            self.places // Size(block) * Size(kept) + ranks, ranks < Size(kept), length
        )

    def merged(self, run: int) -> Lines:
        """With sorted runs of twice the length, which is a power of two."""
        start = self.places & Size(-run)
        other = start ^ Size(run)
        end, found = minimum(other + Size(run), Size(self.length)), other
        for step in (run >> shift for shift in range(run.bit_length())):
            probe = along_lines(self.keys, found + Size(step - 1), self.axis)
            goes_on = (found + Size(step) <= end) & self.precedes(probe, self.keys, other < start)
            found = where(goes_on, found + Size(step), found)
        to = minimum(start, other) + (self.places - start) + (found - other)
        return self.moved(to, tensor_of(True), self.length)


def sorted_lines(x: Tensor, axis: int, descends: bool, wanted: int) -> Lines:
    """At least the first `wanted` of each."""
    keys = cast(x, INT32 if x.dtype is BOOL else x.dtype)  # each reading must give the same
    lines = Lines(keys, coordinate(x.shape[axis], axis, x.ndim), axis, descends)
    block = SHORTEST_BLOCK
    while block < lines.length and 2 * block * math.prod(x.shape) <= MOST_COUNTED:
        block *= 2
    while 4 * wanted <= block < lines.length:
        lines = lines.counted(block, wanted)
    if lines.length <= block:
        return lines.counted(lines.length, wanted)
    lines = lines.counted(block, block)
    while block < lines.length:
        lines, block = lines.merged(block), 2 * block
    return lines


def order_of(x: Tensor, axis: int, descends: bool = False, first: int | None = None) -> Tensor:
    """The indices that sort each line; or only so many of them."""
    wanted = x.shape[axis] if first is None else first
    shape = (*x.shape[:axis], wanted, *x.shape[axis + 1 :])
    if 0 in x.shape or wanted == 0:
        return full(shape, 0, "int64")
    origins = sorted_lines(x, axis, descends, wanted).origins
    return along(origins, axis, slice(wanted)).reshape(shape)


def _operand(operand: Operand, axis: int | None) -> tuple[Tensor, int]:
    x = Tensor(array_of(operand))
    x = x.reshape(-1) if axis is None else x
    return x, checks.axis(axis or 0, x.shape)


@public()
def argsort(x: Operand, axis: int | None = -1) -> Tensor:
    """The indices that sort each line, or the flattened x. It is stable, and NaN comes last."""
    return order_of(*_operand(x, axis))


@public()
def sort(x: Operand, axis: int | None = -1) -> Tensor:
    """Each line, or the flattened x, in rising order. NaN comes last."""
    x, axis = _operand(x, axis)
    return along_lines(x, order_of(x, axis), axis)


@public("values", "indices")
def topk(x: Operand, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The k largest of each line, the largest first, and their indices. NaN is the largest."""
    x, axis = _operand(x, axis)
    if (k := checks.integer(k, "k", least=0)) > x.shape[axis]:
        raise fail(f"k is {k}, but axis {axis} of {x.shape} has fewer elements.")
    indices = order_of(x, axis, descends=True, first=k)
    return along_lines(x, indices, axis), indices
