"""The code of cpu.gemm. gemm.py describes the design and chooses the block sizes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from fuseplan.engines.cpu.expressions import TYPES, Vectors, stored_type
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Spec
from fuseplan.engines.cpu.products import Accumulators, RegisterTile
from fuseplan.runtime.steps import CPU_SCRATCH

MOST_K_BYTES = 4608  # of one row in a block of K
MOST_TAPS = 256
MOST_M = 4096
MOST_N = 1024
PACKED_BYTES = 384 << 10  # of `b`; it should stay in a core's L2 cache
PARTIAL_BYTES = 512 << 10  # of accumulators that wait for the next block of K
ROW_LANES = 8  # no tile has more rows
ROW_PITCH = MOST_K_BYTES + 64  # of `a` after conversion

# The parts of scratch memory. Tables have one array for offsets and one for each of three guards.
_SIZES = {
    "packed": 3 * PACKED_BYTES // 2,  # a single panel may be larger, and packing overshoots
    "partial": PARTIAL_BYTES,
    "rows": 4 * 8 * (MOST_M + ROW_LANES),
    "taps": 5 * 8 * MOST_TAPS,  # the fifth is `b`'s offsets
    "columns": 5 * 8 * MOST_N,  # cpu.planar's; the fifth is each vector's image
    "spare": 128,  # two vectors
    "pointers": 8 * ROW_LANES * MOST_TAPS,
    "zeros": max(MOST_K_BYTES, 8 * MOST_N),
    "a": ROW_LANES * ROW_PITCH,
}
_STARTS = dict(zip(_SIZES, itertools.accumulate(_SIZES.values(), initial=0), strict=False))
assert sum(_SIZES.values()) <= CPU_SCRATCH and _SIZES["packed"] >= MOST_K_BYTES * 64 + 4096


class Feed(Enum):
    """How a tile gets the elements of `a`."""

    DIRECT = auto()  # through row pointers
    CONVERTED = auto()  # the same, once widened into scratch memory
    ACROSS_ROWS = auto()  # packed into scratch memory, since channels are not contiguous


class Knobs(NamedTuple):
    tile: RegisterTile
    feed: Feed
    is_packed: bool  # all of `b` lies in panels already
    channels: int  # if they are so few that a loop over them would cost more than they do; or 0


def write(spec: Spec[Knobs], kind: type["Block"] | None = None) -> Kernel:
    kernel = Kernel(spec, spec.knobs.tile.lanes)
    f, share = kernel.f, kernel.number("share")
    with f.loop(f.task * share, f.min((f.task + 1) * share, kernel.number("count"))) as block:
        (kind or Block)(kernel, spec.knobs, block).write()
    return kernel


class Block:
    """A block of M and N of one matrix of the batch."""

    def __init__(self, kernel: Kernel, knobs: Knobs, number: Value) -> None:
        self.kernel, self.knobs, self.f = kernel, knobs, kernel.f
        f = self.f
        self.a, self.b = kernel.operands["a"], kernel.operands["b"]
        self.dtype = self.a.spec.dtype
        self.element = TYPES[self.dtype.compute]
        self.type = vector(self.element, kernel.lanes)
        self.panel = knobs.tile.n
        self.scratch = {name: f.at(f.scratch, start) for name, start in _STARTS.items()}
        self.guards = len(kernel.numbers("guard_sizes"))

        self.m, n, self.all_taps, self.all_channels = kernel.numbers("sizes")
        height, width, self.most_taps, self.most_channels = kernel.numbers("block")
        outer, down, inner, across = kernel.unflatten(number, kernel.numbers("grid"))
        self.batch = outer + inner  # one of the two is always 0
        self.top, self.left = down * height, across * width
        self.block_m = f.min(height, self.m - self.top)
        self.block_n = f.min(width, n - self.left)
        self.partial_pitch = width

    def write(self) -> None:
        f = self.f
        self._list_rows()
        if self.guards and self.knobs.feed is not Feed.ACROSS_ROWS:
            with f.loop(0, self.most_channels, self.kernel.lanes) as channel:
                f.store(
                    f.constant("zeroinitializer", self.type),
                    f.at(self.scratch["zeros"], channel, self.element),
                )
        with (
            f.loop(0, self.all_taps, self.most_taps) as first_tap,
            f.loop(0, self.all_channels, self.most_channels) as self.channel,
        ):
            self.taps = f.min(self.most_taps, self.all_taps - first_tap)
            self.channels = f.min(self.most_channels, self.all_channels - self.channel)
            self.block_k = self.taps * self.channels
            is_first = (first_tap | self.channel).equals(0)
            is_last = (first_tap + self.taps).equals(self.all_taps)
            is_last = is_last & (self.channel + self.channels).equals(self.all_channels)
            self._list_taps(first_tap)
            self._prepare_b(first_tap * self.all_channels + self.channel)
            with f.loop(0, self.block_m, self.knobs.tile.m) as row:
                self._feed_a(row)
                with f.loop(0, self.block_n, self.panel) as column:
                    self._finish(self._multiply(column), row, column, is_first, is_last)

    # Tables of offsets, and of the coordinates that say what is padding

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

    def _tap_entry(self, array: int, tap: Value) -> Value:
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

    def _list_rows(self) -> None:
        f = self.f
        origins = [*self._walk("a_batch", self.batch), *self.kernel.numbers("guard_starts")]
        self._list("a_m", self.top, self.block_m, origins, self._row_entry)
        # Rows past the end repeat the last. Their results are never stored.
        for array in range(1 + self.guards):
            repeated = f.spread(f.load("i64", self._row_entry(array, self.block_m - 1)), ROW_LANES)
            f.store(repeated, self._row_entry(array, self.block_m))

    def _list_taps(self, first: Value) -> None:
        with self.f.loop(0, self.taps) as tap:
            for array, place in enumerate(self._walk("a_taps", first + tap)):
                self.f.store(place, self._tap_entry(array, tap))
            self.f.store(self._walk("b_taps", first + tap)[0], self._tap_entry(4, tap))

    # Operands

    def _packed(self, column: Value, k: Integer) -> Value:
        """Panels lie one after another, each with all its columns together at every k."""
        within = column % self.panel
        index = (column - within) * self.panel_k + k * self.panel + within
        return self.f.at(self.panels, index, self.element)

    def _prepare_b(self, first: Value) -> None:
        """For the block of K that starts at `first`."""
        if self.knobs.is_packed:
            self.panel_k = self.all_taps * self.all_channels
            matrix = self._walk("b_batch", self.batch)[0]
            self.panels = self.b.pointer(matrix + self.left * self.panel_k + first * self.panel)
        else:
            self.panels, self.panel_k = self.scratch["packed"], self.block_k
            self._pack_b()

    def _pack_b(self) -> None:
        kernel, f, lanes = self.kernel, self.f, self.kernel.lanes
        start = self._walk("b_batch", self.batch)[0] + self.b.offset([self.left, self.channel])
        if self.b.spec.strides[1] != 1 or self.b.spec.strides[0] == 1:
            with f.loop(0, self.taps) as tap, f.loop(0, self.channels) as channel:
                first = start + f.load("i64", self._tap_entry(4, tap)) + self.b.offset([channel], 1)
                with f.loop(0, self.block_n, self.panel) as panel:
                    for shift in range(0, self.panel, lanes):
                        left = self.block_n - panel - shift
                        column = f.min(panel + shift, self.block_n - 1)
                        values = kernel.read(self.b, first + self.b.offset([column]), 0, left)
                        f.store(values, self._packed(panel + shift, tap * self.channels + channel))
            return

        # Contiguous along K: transpose squares. What overshoots is overwritten next.
        padded = (self.block_n + (self.panel - 1)) // self.panel * self.panel
        with f.loop(0, padded, lanes) as column, f.loop(0, self.taps) as tap:
            first = start + f.load("i64", self._tap_entry(4, tap))
            starts = [
                first + self.b.offset([f.min(column + i, self.block_n - 1)]) for i in range(lanes)
            ]
            with f.loop(0, self.channels, lanes) as channel:
                left = self.channels - channel
                square = [kernel.read(self.b, each + channel, 1, left) for each in starts]
                for i, values in enumerate(self._transposed(square)):
                    f.store(values, self._packed(column, tap * self.channels + channel + i))

    def _transposed(self, square: list[Value]) -> list[Value]:
        """Swap the off-diagonal blocks, from single elements up to halves."""
        lanes, size = len(square), 1
        while size < lanes:
            low = [lanes + i - size if i & size else i for i in range(lanes)]
            high = [lanes + i if i & size else i + size for i in range(lanes)]
            square = [
                self.f.shuffle(square[i & ~size], square[i | size], high if i & size else low)
                for i in range(lanes)
            ]
            size *= 2
        return square

    def _feed_a(self, row: Value) -> None:
        """Get the tile's rows ready for every tap of this block of K."""
        f, type = self.f, vector("i64", ROW_LANES)
        offsets, *places = (f.load(type, self._row_entry(a, row)) for a in range(1 + self.guards))
        offsets = offsets + self.a.offset([self.channel])
        with f.loop(0, self.taps) as tap:
            inside = f.constant("true", vector("i1", ROW_LANES))
            for guard, size in enumerate(self.kernel.numbers("guard_sizes")):
                shifted = places[guard] + f.load("i64", self._tap_entry(1 + guard, tap))
                inside = inside & shifted.in_range(size)
            first = offsets + f.load("i64", self._tap_entry(0, tap))
            if self.knobs.feed is Feed.ACROSS_ROWS:
                self._pack_rows(tap, first, inside)
                return
            pointers = f.select(inside, self.a.pointer(first), self.scratch["zeros"])
            if self.knobs.feed is Feed.DIRECT:
                f.store(pointers, f.at(self.scratch["pointers"], tap * ROW_LANES, "ptr"))
            else:
                self._convert_rows(tap, pointers)

    def _convert_rows(self, tap: Value, pointers: Value) -> None:
        f = self.f
        rows = [f.extract(pointers, i) for i in range(self.knobs.tile.m)]
        with f.loop(0, self.channels, self.kernel.lanes) as channel:
            for i, pointer in enumerate(rows):
                source = f.at(pointer, channel, stored_type(self.dtype))
                values = self.kernel.read_from(source, self.dtype, 1, self.channels - channel)
                f.store(
                    values, f.at(self._converted(i), tap * self.channels + channel, self.element)
                )

    def _converted(self, row: int) -> Value:
        return self.f.at(self.scratch["a"], row * ROW_PITCH)

    def _pack_rows(self, tap: Value, offsets: Value, inside: Value) -> None:
        f, stored = self.f, vector(stored_type(self.dtype), ROW_LANES)
        vectors = Vectors(f, self.kernel.machine, ROW_LANES)
        lanes = f.sequence(range(ROW_LANES))
        is_spare = lanes >= self.knobs.tile.m
        inside = inside & (lanes < self.knobs.tile.m)
        first = f.extract(offsets, 0)

        def copy(read: Callable[[Value], Value]) -> None:
            with f.loop(0, self.channels) as channel:
                values = vectors.widen(read(self.a.offset([channel])), self.dtype)
                k = tap * self.channels + channel
                f.store(values, f.at(self.scratch["a"], k * ROW_LANES, self.element))

        f.either(
            f.all(offsets.equals(first + lanes) | is_spare),
            lambda: copy(lambda step: f.masked_load(stored, self.a.pointer(first + step), inside)),
            lambda: copy(
                lambda step: f.masked_load(stored, self.a.pointer(offsets + step), inside)
            ),
        )

    # The register tile

    def _multiply(self, column: Value) -> list[list[Variable]]:
        f, count = self.f, self.knobs.tile.m
        accumulators = Accumulators(self.kernel, self.knobs.tile, self.dtype.compute)
        panel = self._packed(column, 0)
        if self.knobs.feed is Feed.DIRECT:
            with f.loop(0, self.taps) as tap:
                table = f.at(self.scratch["pointers"], tap * ROW_LANES, "ptr")
                rows = [f.load("ptr", f.at(table, i, "ptr")) for i in range(count)]
                start = f.at(panel, tap * self.channels * self.panel, self.element)
                accumulators.add(rows, 1, start, self.knobs.channels or self.channels)
        elif self.knobs.feed is Feed.CONVERTED:
            accumulators.add([self._converted(i) for i in range(count)], 1, panel, self.block_k)
        else:
            rows = [f.at(self.scratch["a"], i, self.element) for i in range(count)]
            accumulators.add(rows, ROW_LANES, panel, self.block_k)
        return accumulators.rows

    def _finish(
        self,
        accumulators: list[list[Variable]],
        row: Value,
        column: Value,
        is_first: Value,
        is_last: Value,
    ) -> None:
        """Add the earlier blocks of K; then keep the accumulators for the next, or end them."""
        f, flat = self.f, [total for totals in accumulators for total in totals]
        partial = f.at(
            self.scratch["partial"],
            row * self.partial_pitch + column * self.knobs.tile.m,
            self.element,
        )

        def add_earlier() -> None:
            for i, total in enumerate(flat):
                earlier = f.load(self.type, f.at(partial, i, self.type))
                total.set(f.binary("fadd" if self.dtype.is_float else "add", earlier, total.get()))

        def leave() -> None:
            for i, total in enumerate(flat):
                f.store(total.get(), f.at(partial, i, self.type))

        f.either(is_first, lambda: None, add_earlier)
        f.either(is_last, lambda: self._epilogue(accumulators, row, column), leave)

    def _epilogue(self, accumulators: list[list[Variable]], first: Value, column: Value) -> None:
        """The rows move up by one each turn, so the code is written once and stays in registers."""
        kernel, f = self.kernel, self.f
        lead, start = kernel.numbers("lead"), self.batch * self.m + self.top
        place = [Variable(each) for each in kernel.unflatten(start + first, lead)]
        with f.loop(first, f.min(first + self.knobs.tile.m, self.block_m)) as row:
            if len(lead) > 1:
                with f.when(place[-1].get().equals(lead[-1])):  # dividing is slow, and rarely due
                    for variable, value in zip(
                        place, kernel.unflatten(start + row, lead), strict=True
                    ):
                        variable.set(value)
            at = [each.get() for each in place]
            place[-1].set(at[-1] + 1)
            for j, total in enumerate(accumulators[0]):
                shift = column + j * kernel.lanes
                with f.when(shift < self.block_n):
                    self._end_vector(at, shift, total.get())
            for above, below in itertools.pairwise(accumulators):
                for target, source in zip(above, below, strict=True):
                    target.set(source.get())

    def _end_vector(self, at: list[Value], column: Value, accumulators: Value) -> None:
        self.kernel.evaluate([*at, self.left + column], self.block_n - column, accumulators)
