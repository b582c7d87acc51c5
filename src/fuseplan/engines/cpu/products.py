"""The register tile that every CPU contraction is built on: M rows times a panel of N columns."""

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


class RegisterTile(NamedTuple):
    m: int
    vectors: int
    lanes: int

    @property
    def n(self) -> int:
        return self.vectors * self.lanes

    def knobs(self) -> dict[str, int]:
        return {"rows": self.m, "columns": self.n}

    def cycles(self, batch: Sequence[int], m: int, n: int, k: int) -> float:
        # For each element of K: two multiply-adds or two loads a cycle, or their latency.
        each = max(self.m * self.vectors / 2, 4) + 0.2 * (self.m + 1.5 * self.vectors)
        count = math.prod(batch) * ceil_div(m, self.m) * ceil_div(n, self.n)
        return count * (each * k + 6 * self.m * self.vectors)


def tiles_for(dtype: DType, target: Target) -> Iterator[RegisterTile]:
    cpu = machine_of(target)
    return (RegisterTile(m, vectors, cpu.lanes(dtype.size)) for m, vectors in TILES[cpu.registers])


class Accumulators:
    """A register tile's running totals, from zero. `dtype` is a compute type."""

    def __init__(self, kernel: Kernel, tile: RegisterTile, dtype: DType) -> None:
        self._f, self._tile, self._dtype = kernel.f, tile, dtype
        self._type = vector(TYPES[dtype], tile.lanes)
        zero = kernel.f.constant("zeroinitializer", self._type)
        self.rows = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.m)]

    def add(self, rows: Sequence[Value], step: int, panel: Value, k_size: Integer) -> None:
        """A row's elements are `step` apart. A panel's columns lie together at each k."""
        if isinstance(k_size, int):
            for k in map(self._f.constant, range(k_size)):
                self._add_one(rows, step, panel, k)
            return
        f, whole = self._f, k_size & -UNROLL
        with f.loop(0, whole, UNROLL) as k:
            for shift in range(UNROLL):
                self._add_one(rows, step, panel, f.binary("add nsw", k, shift))
        with f.loop(whole, k_size) as k:
            self._add_one(rows, step, panel, k)

    def _add_one(self, rows: Sequence[Value], step: int, panel: Value, k: Value) -> None:
        f, tile, element = self._f, self._tile, TYPES[self._dtype]
        starts = (k * tile.n + j * tile.lanes for j in range(tile.vectors))
        right = [f.load(self._type, f.at(panel, start, element)) for start in starts]
        for row, totals in zip(rows, self.rows, strict=True):
            left = f.spread(f.load(element, f.at(row, k * step, element)), tile.lanes)
            for b, total in zip(right, totals, strict=True):
                if self._dtype.is_float:
                    total.set(f.intrinsic("fmuladd", left, b, total.get()))
                else:
                    total.set(left * b + total.get())
