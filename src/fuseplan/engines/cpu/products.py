"""The register tile that every CPU contraction is built on: M rows times a panel of N columns."""

import math
from collections.abc import Callable, Iterator, Sequence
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
    32: ((6, 4), (8, 3), (8, 2), (4, 4), (6, 2), (8, 1), (2, 4), (4, 2)),
}
UNROLL = 4
LINE = 64  # bytes of a cache line
PANEL_AHEAD = 1024  # bytes
TILES_A_PANEL = 8  # so many can prefetch a whole panel between them

Offset = Callable[[Value], Value]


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


class Stream(NamedTuple):
    """Memory that is prefetched while a tile multiplies."""

    next: Variable
    pace: Value  # bytes for each element of K


def lines_ahead(panel_bytes: int) -> int:
    """That a turn of the main loop prefetches, given the bytes of a panel at one k."""
    return ceil_div(panel_bytes * UNROLL, TILES_A_PANEL * LINE)


class Accumulators:
    """A register tile's running totals, from zero. `dtype` is a compute type."""

    def __init__(
        self, kernel: Kernel, tile: RegisterTile, dtype: DType, ahead: Stream | None = None
    ) -> None:
        self._f, self._tile, self._dtype, self._ahead = kernel.f, tile, dtype, ahead
        self._element, self._is_zen = TYPES[dtype], kernel.machine.is_zen
        self._type = vector(self._element, tile.lanes)
        zero = kernel.f.constant("zeroinitializer", self._type)
        self.rows = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(tile.m)]

    def add(
        self,
        rows: Sequence[Value],
        panel: Value,
        k_size: Integer,
        offset: Offset = lambda k: k,
        pitch: int = 0,
    ) -> None:
        """For the tile's first rows. `offset` leads to a row's element k, and a panel's columns
        lie together at each k. If it is part of a wider one, that has `pitch` columns."""
        f, columns = self._f, Variable(panel)

        def add_next(k: Value) -> None:
            at = offset(k)
            self._prefetch_panel(columns.get())
            self._add_one([f.at(row, at, self._element) for row in rows], columns.get())
            columns.set(f.at(columns.get(), pitch or self._tile.n, self._element))

        if isinstance(k_size, int):
            for k in map(f.constant, range(k_size)):
                add_next(k)
            return
        whole = k_size & -UNROLL
        with f.loop(0, whole, UNROLL, is_hot=True) as k:
            self._prefetch_stream()
            for shift in range(UNROLL):
                add_next(f.binary("add nsw", k, shift))
        with f.loop(whole, k_size) as k:
            add_next(k)

    def _prefetch_panel(self, columns: Value) -> None:
        """A panel outgrows the L1 cache. A Zen is left to its own prefetcher."""
        if self._ahead and not self._is_zen:
            for line in range(0, self._tile.n * self._dtype.size, LINE):
                self._f.prefetch(self._f.at(columns, PANEL_AHEAD + line), level=1)

    def _prefetch_stream(self) -> None:
        if self._ahead:
            f, (place, pace) = self._f, self._ahead
            for line in range(lines_ahead(self._tile.n * self._dtype.size)):
                f.prefetch(f.at(place.get(), line * LINE), level=2)
            place.set(f.at(place.get(), pace * UNROLL))

    def _add_one(self, elements: Sequence[Value], columns: Value) -> None:
        f, tile = self._f, self._tile
        right = [f.load(self._type, f.at(columns, j, self._type)) for j in range(tile.vectors)]
        for element, totals in zip(elements, self.rows, strict=False):
            left = f.spread(f.load(self._element, element), tile.lanes)
            for b, total in zip(right, totals, strict=True):
                if self._dtype.is_float:
                    total.set(f.intrinsic("fmuladd", left, b, total.get()))
                else:
                    total.set(left * b + total.get())
