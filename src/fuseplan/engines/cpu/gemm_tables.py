"""The scratch memory of cpu.gemm, with its tables of offsets and of the coordinates that say what
is padding."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuseplan.engines.cpu.ir import Integer, Value, Variable
from fuseplan.engines.cpu.kernel import Kernel
from fuseplan.runtime.steps import CPU_SCRATCH

MOST_K_BYTES = 4608  # of one row in a block of K
MOST_TAPS = 256
MOST_M = 4096
MOST_N = 1024
PACKED_BYTES = 384 << 10  # of `b`; it should stay in a core's L2 cache
PARTIAL_BYTES = 512 << 10  # of accumulators that wait for the next block of K
ROW_LANES = 8  # no tile has more rows
ROW_PITCH = MOST_K_BYTES + 64  # of `a` after conversion
MARGIN = 64  # before a line that is computed, which may begin within a byte
LINE_PITCH = MOST_K_BYTES + 9 * 64  # its last vectors overshoot

# The parts of scratch memory. Tables have one array for offsets and one for each of three guards.
_SIZES = {
    "packed": 3 * PACKED_BYTES // 2,  # a single panel may be larger, and packing overshoots
    "partial": PARTIAL_BYTES,
    "rows": 4 * 8 * (MOST_M + ROW_LANES),
    "taps": 6 * 8 * MOST_TAPS,  # the fifth is `b`'s offsets, and the sixth those of a packed `a`
    "columns": 5 * 8 * MOST_N,  # cpu.planar's; the fifth is each vector's image
    "pointers": 8 * ROW_LANES * MOST_TAPS,
    "zeros": max(MOST_K_BYTES, 8 * MOST_N),
    "a": ROW_LANES * ROW_PITCH,
    "lines": 17 * LINE_PITCH,
}
_STARTS = dict(zip(_SIZES, itertools.accumulate(_SIZES.values(), initial=0), strict=False))
assert sum(_SIZES.values()) <= CPU_SCRATCH and _SIZES["packed"] >= MOST_K_BYTES * 64 + 4096


class Tables:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.f = kernel, kernel.f
        self.scratch = {name: self.f.at(self.f.scratch, start) for name, start in _STARTS.items()}
        self.guards = len(kernel.numbers("guard_sizes"))

    def _locate(self, walk: str, at: Sequence[Value]) -> list[Value]:
        steps = self.kernel.numbers(f"{walk}_steps")
        totals = []
        for start in range(0, len(steps), len(at)):
            terms = (coordinate * step for coordinate, step in zip(at, steps[start:], strict=False))
            totals.append(sum(terms, self.f.constant(0)))
        return totals

    def _walk(self, walk: str, flat: Value) -> list[Value]:
        return self._locate(walk, self.kernel.unflatten(flat, self.kernel.numbers(f"{walk}_sizes")))

    def _row_entry(self, array: int, row: Integer) -> Value:
        return self.f.at(self.scratch["rows"], row + array * (MOST_M + ROW_LANES), "i64")

    def _tap_entry(self, array: int, tap: Integer) -> Value:
        return self.f.at(self.scratch["taps"], tap + array * MOST_TAPS, "i64")

    @contextmanager
    def _each(self, walk: str, first: Value, count: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Loop over a stretch of a walk: the number of each place in it, and the place."""
        number, sizes = Variable(self.f.constant(0)), self.kernel.numbers(f"{walk}_sizes")
        with (
            self.kernel.runs(first, first + count, sizes) as (at, length),
            self.f.loop(at[-1], at[-1] + length) as last,
        ):
            yield number.get(), self._locate(walk, [*at[:-1], last])
            number.set(number.get() + 1)

    def _list(
        self,
        walk: str,
        first: Value,
        count: Value,
        origins: list[Value],
        entry: Callable[..., Value],
    ) -> None:
        with self._each(walk, first, count) as (number, places):
            for array, place in enumerate(places):
                self.f.store(origins[array] + place, entry(array, number))

    def _list_rows(self, batch: Value, top: Value, count: Value) -> None:
        f = self.f
        origins = [*self._walk("a_batch", batch), *self.kernel.numbers("guard_starts")]
        self._list("a_m", top, count, origins, self._row_entry)
        # Rows past the end repeat the last. Their results are never stored.
        for array in range(1 + self.guards):
            repeated = f.spread(f.load("i64", self._row_entry(array, count - 1)), ROW_LANES)
            f.store(repeated, self._row_entry(array, count))

    def _list_taps(self, first: Value, taps: Value) -> None:
        with self.f.loop(0, taps) as tap:
            for array, place in enumerate(self._walk("a_taps", first + tap)):
                self.f.store(place, self._tap_entry(array, tap))
            self.f.store(self._walk("b_taps", first + tap)[0], self._tap_entry(4, tap))

    def _list_reaches(self, taps: Value, channels: Value) -> list[tuple[Value, Value]]:
        """List each tap's offset once packed. Gives each guard's least and greatest shift."""
        f, guards = self.f, range(1, 1 + self.guards)
        firsts = [f.load("i64", self._tap_entry(guard, 0)) for guard in guards]
        reaches = [(Variable(first), Variable(first)) for first in firsts]
        with f.loop(0, taps) as tap:
            f.store(tap * channels * ROW_LANES, self._tap_entry(5, tap))
            for guard, (low, high) in zip(guards, reaches, strict=True):
                shift = f.load("i64", self._tap_entry(guard, tap))
                low.set(f.min(low.get(), shift))
                high.set(f.intrinsic("smax", high.get(), shift))
        return [(low.get(), high.get()) for low, high in reaches]
