"""The code of cpu.gemm. gemm.py describes the design and chooses the block sizes."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fuseplan.engines.cpu import epilogue, groups
from fuseplan.engines.cpu.expressions import TYPES, Vectors, stored_type
from fuseplan.engines.cpu.gemm_tables import LINE_PITCH, MARGIN, ROW_LANES, ROW_PITCH, Tables
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Spec
from fuseplan.engines.cpu.operands import BATCH, MN, Form, K, Reader
from fuseplan.engines.cpu.products import (
    LINE,
    UNROLL,
    Accumulators,
    RegisterTile,
    Stream,
    lines_ahead,
)

FEW_ROWS = 2  # a last tile with no more has a loop of its own
LINES_AHEAD = 16


class Feed(Enum):
    """How a tile gets the elements of `a`."""

    DIRECT = auto()  # through row pointers
    CONVERTED = auto()  # the same, once widened into scratch memory
    ACROSS_ROWS = auto()  # packed into scratch memory, since channels are not contiguous
    LISTED = auto()  # the same at the edges; elsewhere in place, through a table of offsets


class Knobs(NamedTuple):
    tile: RegisterTile
    feed: Feed
    is_packed: bool  # all of `b` lies in panels already
    channels: int  # if they are so few that a loop over them would cost more than they do; or 0
    a: Form | None = None  # if it is computed
    b: Form | None = None
    ends: str = ""  # the axis that groups cut


def write(spec: Spec[Knobs], kind: type["Block"] | None = None) -> Kernel:
    kernel = Kernel(spec, spec.knobs.tile.lanes)
    f, share = kernel.f, kernel.number("share")
    with f.loop(f.task * share, f.min((f.task + 1) * share, kernel.number("count"))) as block:
        (kind or Block)(kernel, spec.knobs, block).write()
    return kernel


class Block(Tables):
    """A block of M and N of one matrix of the batch."""

    def __init__(self, kernel: Kernel, knobs: Knobs, number: Value) -> None:
        super().__init__(kernel)
        self.knobs, f = knobs, self.f
        self.a, self.b = kernel.operands["a"], kernel.operands["b"]
        self.dtype = self.a.spec.dtype
        self.element = TYPES[self.dtype.compute]
        self.type = vector(self.element, kernel.lanes)
        self.panel = knobs.tile.n
        self.instructions = range(len(kernel.program.instructions))

        self.readers = {
            name: Reader(kernel, name, form)
            for name, form in (("a", knobs.a), ("b", knobs.b))
            if form
        }

        self.m, n, self.all_taps, self.all_channels = kernel.numbers("sizes")
        height, width, self.most_taps, self.most_channels = kernel.numbers("block")
        self.batch, down, across = self._place(number)
        self.top, self.left = down * height, across * width
        self.rows_before, bottom = self.batch * self.m, self.m
        self.k_begin, self.k_end = f.constant(0), self.all_channels
        if knobs.ends == "k":
            self.k_begin, self.k_end = groups.stretch(kernel, self.batch, self.all_channels)
        elif knobs.ends:
            first, bottom = groups.stretch(kernel, self.batch, self.m)
            self.rows_before, self.top = f.constant(0), first + self.top
            self.k_end = f.select(groups.is_past_last(kernel, self.batch), 0, self.k_end)
        self.next_left = self._place(number + 1)[2] * width if knobs.is_packed else self.left
        self.block_m = f.min(height, bottom - self.top)
        self.block_n = f.min(width, n - self.left)
        self.partial_pitch = width

    def _place(self, number: Value) -> tuple[Value, Value, Value]:
        """A block's matrix, row and column. The grid has two places for some; one is always 0."""
        outer, early, down, inner, late = self.kernel.unflatten(number, self.kernel.numbers("grid"))
        return outer + inner, down, early + late

    def write(self) -> None:
        if not self.knobs.ends:
            return self._write(self.k_end)
        with self.f.when(self.block_m > 0):  # with no K, one turn still stores the zeros
            return self._write(self.f.max(self.k_end, self.k_begin + 1))

    def _write(self, k_stop: Value) -> None:
        f = self.f
        self._list_rows(self.batch, self.top, self.block_m)
        if self.guards and self.knobs.feed in (Feed.DIRECT, Feed.CONVERTED):
            with f.loop(0, self.most_channels, self.kernel.lanes) as channel:
                f.store(
                    f.constant("zeroinitializer", self.type),
                    f.at(self.scratch["zeros"], channel, self.element),
                )
        with (
            f.loop(0, self.all_taps, self.most_taps) as first_tap,
            f.loop(self.k_begin, k_stop, self.most_channels) as self.channel,
        ):
            self.taps = f.min(self.most_taps, self.all_taps - first_tap)
            self.channels = f.min(self.most_channels, self.k_end - self.channel)
            self.block_k = self.taps * self.channels
            is_first = (first_tap | self.channel).equals(self.k_begin)  # groups have one tap
            is_last = (first_tap + self.taps).equals(self.all_taps)
            is_last = is_last & (self.channel + self.channels).equals(self.k_end)
            self._list_taps(first_tap, self.taps)
            if self.knobs.feed is Feed.LISTED:
                self.reaches = self._list_reaches(self.taps, self.channels)
            self._prepare_b(first_tap * self.all_channels + self.channel)
            with f.loop(0, self.block_m, self.knobs.tile.m) as row:
                self._feed_a(row)
                with f.loop(0, self.block_n, self.panel) as column:
                    self._finish(self._multiply(row, column), row, column, is_first, is_last)

    # Operands

    def _panel(self, column: Value) -> Value:
        """The one that starts at this column."""
        return self.f.at(self.panels, column * self.panel_k, self.element)

    def _packed(self, column: Value, k: Integer) -> Value:
        """Panels lie one after another, each with all its columns together at every k."""
        within = column % self.panel
        return self.f.at(self._panel(column - within), k * self.panel + within, self.element)

    def _prepare_b(self, first: Value) -> None:
        """For the block of K that starts at `first`."""
        if self.knobs.is_packed:
            self.panel_k = self.all_taps * self.all_channels
            matrix = self._walk("b_batch", self.batch)[0]
            self.panels = self.b.pointer(matrix + self.left * self.panel_k + first * self.panel)
            self._plan_prefetch(first)
        else:
            self.panels, self.panel_k = self.scratch["packed"], self.block_k
            (self._compute_b if self.knobs.b else self._pack_b)()

    def _plan_prefetch(self, first: Value) -> None:
        """Weights are seldom in a cache. So while a panel is read, its tiles fetch between them
        the one that comes in its place: in the next block of K, or else in the next block."""
        f, size, height = self.f, self.panel * self.dtype.compute.size, self.knobs.tile.m
        to_next_block = (self.next_left - self.left) * self.panel_k - first * self.panel
        is_last = (first + self.block_k).equals(self.panel_k)
        self.to_next_panel = f.select(is_last, to_next_block, self.block_k * self.panel)
        tiles = (self.block_m + (height - 1)) // height
        self.pace = f.min((tiles + (size - 1)) // tiles, lines_ahead(size) * LINE // UNROLL)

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
                for i, values in enumerate(f.transposed(square)):
                    f.store(values, self._packed(column, tap * self.channels + channel + i))

    def _compute_b(self) -> None:
        """A few lines at a time pass through scratch memory, on their way into the panels."""
        f, lanes, b = self.f, self.kernel.lanes, self.readers["b"].at(BATCH, self.batch)
        lines = [f.at(self.scratch["lines"], i * LINE_PITCH + MARGIN) for i in range(lanes)]
        padded = (self.block_n + (self.panel - 1)) // self.panel * self.panel
        if b.form.along != K:
            with f.loop(0, self.channels) as k:
                self._prefetch_line(b.at(K, self.channel + k + LINES_AHEAD))
                b.at(K, self.channel + k).fill(lines[0], self.left, self.block_n)
                with f.loop(0, self.block_n, self.panel) as column:
                    type = vector(self.element, self.panel)
                    values = f.load(type, f.at(lines[0], column, self.element))
                    f.store(values, f.at(self._panel(column), k * self.panel, self.element))
            return
        with f.when(self.channels > 0), f.loop(0, padded, lanes) as column:
            with f.loop(0, lanes) as i:
                line = self.left + f.min(column + i, self.block_n - 1)
                b.at(MN, line).fill(f.at(lines[0], i * LINE_PITCH), self.channel, self.channels)
            with f.loop(0, self.channels, lanes) as k:
                square = [f.load(self.type, f.at(line, k, self.element)) for line in lines]
                for shift, values in enumerate(f.transposed(square)):
                    f.store(values, self._packed(column, k + shift))

    def _prefetch_line(self, line: Reader) -> None:
        """The block's stretch of it. Those lie too far apart for a processor to foresee."""
        lead, parts = line.at(MN, self.left // line.form.parts).lead, line.form.parts
        if not lead.spec.is_position:
            with self.f.loop(0, self.block_n // parts * lead.spec.dtype.size + LINE, LINE) as at:
                self.kernel.prefetch(self.f.at(lead.start, at))

    def _compute_a(self, row: Value) -> None:
        f, a = self.f, self.readers["a"].at(BATCH, self.batch)
        with f.when(self.channels > 0), f.loop(0, self.knobs.tile.m) as i:
            line = self.top + f.min(row + i, self.block_m - 1)
            a.at(MN, line).fill(self._converted(i), self.channel, self.channels)

    def _feed_a(self, row: Value) -> None:
        """Get the tile's rows ready for every tap of this block of K."""
        if self.knobs.a:
            return self._compute_a(row)
        f, type = self.f, vector("i64", ROW_LANES)
        offsets, *places = (f.load(type, self._row_entry(a, row)) for a in range(1 + self.guards))
        offsets = offsets + self.a.offset([self.channel])
        if self.knobs.feed is not Feed.LISTED:
            return self._feed_taps(offsets, places)
        inside = f.constant("true", vector("i1", ROW_LANES))
        for place, ends, size in zip(
            places, self.reaches, self.kernel.numbers("guard_sizes"), strict=True
        ):
            for end in ends:
                inside = inside & (place + end).in_range(size)
        f.store(self.a.pointer(offsets), self.scratch["pointers"])
        self.tap_offsets, self.step = (
            Variable(self._tap_entry(0, 0)),
            Variable(f.integer(self.a.strides[0])),
        )
        with f.when(~f.all(inside)):
            self._feed_taps(offsets, places)
            packed = f.at(self.scratch["a"], f.sequence(range(ROW_LANES)), self.element)
            f.store(packed, self.scratch["pointers"])
            self.tap_offsets.set(self._tap_entry(5, 0))
            self.step.set(f.constant(ROW_LANES))

    def _feed_taps(self, offsets: Value, places: Sequence[Value]) -> None:
        f = self.f
        with f.loop(0, self.taps) as tap:
            inside = f.constant("true", vector("i1", ROW_LANES))
            for guard, size in enumerate(self.kernel.numbers("guard_sizes")):
                shifted = places[guard] + f.load("i64", self._tap_entry(1 + guard, tap))
                inside = inside & shifted.in_range(size)
            first = offsets + f.load("i64", self._tap_entry(0, tap))
            if self.knobs.feed in (Feed.ACROSS_ROWS, Feed.LISTED):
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

    def _converted(self, row: Integer) -> Value:
        if self.knobs.a:
            return self.f.at(self.scratch["lines"], row * LINE_PITCH + MARGIN)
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

    def _multiply(self, row: Value, column: Value) -> list[list[Variable]]:
        ahead = self._ahead(row, column) if self.knobs.is_packed else None
        accumulators = Accumulators(self.kernel, self.knobs.tile, self.dtype.compute, ahead)
        height = self.knobs.tile.m
        # If `b` must be packed, that costs a short matrix far more than its spare rows do.
        if height <= FEW_ROWS * 2 or not self.knobs.is_packed:
            self._add_rows(accumulators, height, column)
        else:
            self.f.either(
                self.block_m - row > FEW_ROWS,
                lambda: self._add_rows(accumulators, height, column),
                lambda: self._add_rows(accumulators, FEW_ROWS, column),
            )
        return accumulators.rows

    def _ahead(self, row: Value, column: Value) -> Stream:
        panel = self.f.at(self._panel(column), self.to_next_panel, self.element)
        earlier_tiles = row // self.knobs.tile.m * self.block_k * self.pace
        return Stream(Variable(self.f.at(panel, earlier_tiles)), self.pace)

    def _add_rows(self, accumulators: Accumulators, count: int, column: Value) -> None:
        """For the tile's first rows."""
        f, panel = self.f, self._panel(column)
        if self.knobs.feed is Feed.DIRECT:
            with f.loop(0, self.taps, is_hot=self.knobs.channels > 0) as tap:
                rows = self._row_pointers(tap, count)
                start = f.at(panel, tap * self.channels * self.panel, self.element)
                accumulators.add(rows, start, self.knobs.channels or self.channels)
        elif self.knobs.feed is Feed.LISTED:
            rows, step = self._row_pointers(0, count), self.step.get()
            with f.loop(0, self.taps, is_hot=True) as tap:
                first = f.load("i64", f.at(self.tap_offsets.get(), tap, "i64"))
                start = f.at(panel, tap * (self.knobs.channels * self.panel), self.element)
                accumulators.add(rows, start, self.knobs.channels, lambda k: first + k * step)
        elif self.knobs.feed is Feed.CONVERTED:
            accumulators.add([self._converted(i) for i in range(count)], panel, self.block_k)
        else:
            rows = [f.at(self.scratch["a"], i, self.element) for i in range(count)]
            accumulators.add(rows, panel, self.block_k, lambda k: k * ROW_LANES)

    def _row_pointers(self, tap: Integer, count: int) -> list[Value]:
        table = self.f.at(self.scratch["pointers"], tap * ROW_LANES, "ptr")
        return [self.f.load("ptr", self.f.at(table, i, "ptr")) for i in range(count)]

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
        own = row * self.partial_pitch + column * self.knobs.tile.m
        # With one block of K, all tiles share a place, which stays in the L1 cache.
        partial = f.at(self.scratch["partial"], f.select(is_first & is_last, 0, own), self.element)
        with f.when(~is_first):
            for i, total in enumerate(flat):
                earlier = f.load(self.type, f.at(partial, i, self.type))
                total.set(f.binary("fadd" if self.dtype.is_float else "add", earlier, total.get()))

        def through_memory() -> None:
            for i, total in enumerate(flat):
                f.store(total.get(), f.at(partial, i, self.type))
            with f.when(is_last):
                self._epilogue(partial, row, column)

        if not self._unrolls_epilogue():
            return through_memory()
        lead, height = self.kernel.numbers("lead"), self.knobs.tile.m
        at = self.kernel.unflatten(self.rows_before + self.top + row, lead)
        is_whole = (self.block_n - column >= self.panel) & (self.block_m - row >= height)
        f.either(
            is_last & is_whole & (lead[-1] - at[-1] >= height),
            lambda: self._unrolled_epilogue(accumulators, [*at, self.left + column]),
            through_memory,
        )
        return None

    def _unrolls_epilogue(self) -> bool:
        return epilogue.is_light(self.kernel, self.instructions, axis=-1)

    def _unrolled_epilogue(self, accumulators: list[list[Variable]], first: list[Value]) -> None:
        def end(spot: epilogue.Spot) -> None:
            assert isinstance(spot.row, int)
            sums = accumulators[spot.row][spot.number].get()
            spot.view.evaluate([0] * len(first), None, sums, spot.shared)

        tile = self.knobs.tile
        epilogue.each_vector(self.kernel, self.instructions, first, tile.m, None, end, tile.vectors)

    def _epilogue(self, tile: Value, row: Value, column: Value) -> None:
        """Column by column, in loops, so that a long program is written only twice."""
        kernel, f = self.kernel, self.f
        first = self.rows_before + self.top + row
        end = first + f.min(self.knobs.tile.m, self.block_m - row)
        done = Variable(tile)
        with kernel.runs(first, end, kernel.numbers("lead")) as (at, rows):
            with f.loop(0, f.min(self.panel, self.block_n - column), kernel.lanes) as shift:
                self._end_column(at, rows, column + shift, f.at(done.get(), shift, self.element))
            done.set(f.at(done.get(), rows * self.panel, self.element))

    def _end_column(self, at: list[Value], rows: Value, column: Value, first: Value) -> None:
        """`first` points to the accumulators of its top vector."""
        kernel, place, count = self.kernel, [*at, self.left + column], self.block_n - column
        if self._unrolls_epilogue():  # so this is seldom reached
            return self._evaluate(kernel, place, rows, count, first)
        self.f.either(
            count >= kernel.lanes,
            lambda: self._evaluate(kernel, place, rows, None, first),
            lambda: self._evaluate(kernel, place, rows, count, first),
        )
        return None

    def _evaluate(
        self, kernel: Kernel, place: list[Value], rows: Value, count: Value | None, first: Value
    ) -> None:
        def end(spot: epilogue.Spot) -> None:
            sums = self.f.load(self.type, self.f.at(first, spot.row * self.panel, self.element))
            spot.view.evaluate([0] * len(place), count, sums, spot.shared)

        epilogue.each_vector(kernel, self.instructions, place, rows, count, end)
