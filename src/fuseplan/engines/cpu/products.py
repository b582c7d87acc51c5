"""The register tile that every CPU contraction is built on: rows times a panel of columns."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fuseplan.dtypes import DType
from fuseplan.engines.cpu.expressions import TYPES
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel
from fuseplan.engines.cpu.machine import machine_of
from fuseplan.layout import ceil_div
from fuseplan.runtime.steps import Target

# Rows by vectors, for 16 and for 32 registers. Each row's pointer takes an integer register.
TILES = {
    16: ((6, 2), (4, 3), (4, 2), (8, 1), (2, 4), (4, 1)),
    32: ((6, 4), (8, 3), (8, 2), (4, 4), (8, 1), (2, 4), (4, 2)),
}
UNROLL = 4


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, batch: Sequence[int], rows: int, columns: int, depth: int) -> float:
        # For each element of depth: two multiply-adds or two loads a cycle, or their latency.
        each = max(self.rows * self.vectors / 2, 4) + 0.2 * (self.rows + 1.5 * self.vectors)
        count = math.prod(batch) * ceil_div(rows, self.rows) * ceil_div(columns, self.columns)
        return count * (each * depth + 6 * self.rows * self.vectors)


def tiles_for(dtype: DType, target: Target) -> Iterator[Tile]:
    cpu = machine_of(target)
    return (Tile(rows, vectors, cpu.lanes(dtype.size)) for rows, vectors in TILES[cpu.registers])


class Sums:
    """A tile's accumulators, from zero. `dtype` is a compute type."""

    def __init__(self, kernel: Kernel, tile: Tile, dtype: DType) -> None:
        self._f, self._tile, self._dtype = kernel.f, tile, dtype
        self._type = vector(TYPES[dtype], tile.lanes)
        zero = kernel.f.constant("zeroinitializer", self._type)
        self.lines = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add(self, rows: Sequence[Value], step: int, panel: Value, depth: Integer) -> None:
        """A row's elements are `step` apart. A panel's columns lie together at each depth."""
        if isinstance(depth, int):
            for k in map(self._f.constant, range(depth)):
                self._add_one(rows, step, panel, k)
            return
        f, whole = self._f, depth & -UNROLL
        with f.loop(0, whole, UNROLL) as k:
            for shift in range(UNROLL):
                self._add_one(rows, step, panel, f.binary("add nsw", k, shift))
        with f.loop(whole, depth) as k:
            self._add_one(rows, step, panel, k)

    def _add_one(self, rows: Sequence[Value], step: int, panel: Value, k: Value) -> None:
        f, tile, element = self._f, self._tile, TYPES[self._dtype]
        starts = (k * tile.columns + j * tile.lanes for j in range(tile.vectors))
        right = [f.load(self._type, f.at(panel, start, element)) for start in starts]
        for row, line in zip(rows, self.lines, strict=True):
            left = f.spread(f.load(element, f.at(row, k * step, element)), tile.lanes)
            for b, total in zip(right, line, strict=True):
                if self._dtype.is_float:
                    total.set(f.intrinsic("fmuladd", left, b, total.get()))
                else:
                    total.set(left * b + total.get())
