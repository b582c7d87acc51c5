"""cpu.attention's main loop.

A tile has own operands, and two that stream. The first of each side give the scores, and the second
ones dP. The probabilities then multiply the second that streams, and dS the first. Each step is
copied to scratch memory, so strides, pages and narrow types end there.

Register tiles overshoot, but never into what another kernel left in scratch memory: its offsets and
pointers would be subnormal floats, which take a hundred times as long to multiply.
"""

import functools
from collections.abc import Sequence

from fuseplan.engines.cpu.attention_scores import Block, Matrix, Scores, Scratch
from fuseplan.engines.cpu.attention_tiles import KEYS, Knobs, Stretch, Tile, each_tile
from fuseplan.engines.cpu.expressions import as_expr
from fuseplan.engines.cpu.ir import Integer, Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Operand, Spec
from fuseplan.engines.cpu.products import Accumulators, RegisterTile
from fuseplan.layout import ceil_div, round_up
from fuseplan.scalar.expr import constant, fma, where

ROWS_ADDED = 6  # at once; a panel is a multiple
MOST_MULTIPLIED = 8  # positions at once


def write(spec: Spec[Knobs]) -> Kernel:
    kernel = Kernel(spec, spec.knobs.lanes)
    loop = (FewRows if spec.knobs.few else MainLoop)(kernel, spec.knobs)
    with each_tile(kernel, spec.knobs) as tile:
        loop.run(tile)
    return kernel


class MainLoop:
    def __init__(self, kernel: Kernel, knobs: Knobs) -> None:
        self.kernel, self.f, self.knobs, self.lanes = kernel, kernel.f, knobs, knobs.lanes
        self.dtype = dtype = kernel.operands["q"].spec.dtype.compute
        self.is_forward, self.needs_ds = knobs.results == ("y",), knobs.results[0] in ("dq", "dk")
        own, streamed = (("k", "v"), ("q", "dy"))[:: 1 if knobs.axis == KEYS else -1]
        self.own_operands = [kernel.operands[name] for name in own[: 1 + self.needs_ds]]
        self.streamed_operands = [kernel.operands[name] for name in streamed]
        # The streamed operand that each result sums.
        self.summed = [0 if name in ("dq", "dk") else 1 for name in knobs.results]

        scratch = Scratch(kernel)
        self.scores = Scores(kernel, knobs, dtype, scratch)
        self.widths = [round_up(size, knobs.lanes) for size in knobs.sizes]
        self.own = [scratch.matrix(dtype, knobs.own, width) for width in self.widths]
        self.streamed = [scratch.matrix(dtype, 2 * knobs.step, width) for width in self.widths]
        self.totals = [scratch.matrix(dtype, knobs.own, self.widths[n]) for n in self.summed]

    def run(self, tile: Tile) -> None:
        f, knobs, own = self.f, self.knobs, tile.own
        count = own.end - own.begin
        self.scores.start(count)
        for totals in self.totals:
            with f.loop(0, count * totals.pitch, self.lanes) as at:
                totals.put(0, at, constant(0, self.dtype))
        with f.when(count > 0):
            for which in range(len(self.own_operands)):
                self.load_own(tile, which)
            seen = tile.seen_by(own)
            # Steps begin at multiples, so no sum's order depends on how the rows are shared out.
            start = seen.begin // knobs.step * knobs.step
            with tile.each_streamed_head() as head, f.loop(start, seen.end, knobs.step) as first:
                self._step(tile, head, seen.within(first, first + knobs.step))
        if self.is_forward:
            self.scores.normalize(tile)
        self._finish(tile)

    def _step(self, tile: Tile, head: Value, step: Stretch) -> None:
        f, scores, is_loaded = self.f, self.scores, Variable(self.f.constant("false", "i1"))
        with f.loop(*tile.own, self.knobs.panel) as top:
            rows = tile.own.within(top, top + self.knobs.panel)
            block = Block(tile, rows, head, step.within(*tile.seen_by(rows)))
            with f.when(scores.mask(block)):
                with f.when(~is_loaded.get()):
                    self._load_streamed(tile, head, step)
                    is_loaded.set(f.constant("true", "i1"))
                skipped = block.positions.begin - step.begin
                streamed = [x._replace(start=x.at(skipped)) for x in self.streamed]
                self.multiply(block, 0, streamed[0], scores.weights)
                if self.needs_ds:
                    self.multiply(block, 1, streamed[1], scores.gradients)
                if self.is_forward:
                    scores.exponentiate(block)
                else:
                    scores.differentiate(block, self.needs_ds)
                for which, totals in zip(self.summed, self.totals, strict=True):
                    weights = scores.weights if which else scores.gradients
                    self._add(block, weights, streamed[which], totals)

    def _channels(self, x: Operand, at: Sequence[Integer], count: Value | None) -> Value:
        """Lanes past the last are zeros, even where an operand is broadcast along its channels."""
        values = self.kernel.read(x, x.offset(at), 3, count)
        if count is None or x.spec.strides[3] != 0:
            return values
        exists = as_expr(self.kernel.mask(count))
        return self.kernel.vectors.value(where(exists, as_expr(values), 0))

    def _own_vector(self, tile: Tile, which: int, row: Value, channel: Value) -> Value:
        """A row past the last repeats that."""
        x, at = self.own_operands[which], tile.own_row(self.f.min(row, tile.own.end - 1))
        return self._channels(x, [*at, channel], self.knobs.sizes[which] - channel)

    def _panel(self, which: int, top: Value) -> Matrix:
        """Its channels by its rows."""
        return self.own[which]._replace(start=self.own[which].at(top), pitch=self.knobs.panel)

    def load_own(self, tile: Tile, which: int) -> None:
        f, lanes = self.f, self.lanes
        with f.loop(*tile.own, lanes) as top, f.loop(0, self.widths[which], lanes) as channel:
            square = [self._own_vector(tile, which, top + i, channel) for i in range(lanes)]
            place = top - tile.own.begin
            column = place % self.knobs.panel
            panel = self._panel(which, place - column)
            for i, values in enumerate(f.transposed(square)):
                f.store(values, panel.at(channel + i, column))

    def _load_streamed(self, tile: Tile, head: Value, step: Stretch) -> None:
        f, lanes = self.f, self.lanes
        with f.loop(*step) as position:
            at = tile.streamed_row(head, position)
            for x, size, to in zip(
                self.streamed_operands, self.knobs.sizes, self.streamed, strict=True
            ):
                for channel in range(0, size, lanes):
                    count = f.constant(size - channel) if size - channel < lanes else None
                    values = self._channels(x, [*at, channel], count)
                    f.store(values, to.at(position - step.begin, channel))
        for to in () if self.knobs.few else self.streamed[: 1 + self.needs_ds]:
            with f.loop(0, (MOST_MULTIPLIED - 1) * to.pitch, lanes) as spare:
                to.put(step.end - step.begin, spare, constant(0, self.dtype))

    def multiply(self, block: Block, which: int, streamed: Matrix, to: Matrix) -> None:
        """Streamed times own, transposed."""
        f, lanes, panel = self.f, self.lanes, self._panel(which, block.top)
        size, vectors = f.constant(self.knobs.sizes[which]), self.knobs.panel // lanes

        def in_tiles(tile: RegisterTile) -> None:
            with f.loop(0, block.height, tile.n) as lane, f.loop(0, block.length, tile.m) as first:
                rows = [streamed.at(first + i) for i in range(tile.m)]
                sums = Accumulators(self.kernel, tile, self.dtype)
                sums.add(rows, panel.at(0, lane), size, pitch=panel.pitch)
                for i, row in enumerate(sums.rows):
                    for j, total in enumerate(row):
                        f.store(total.get(), to.at(first + i, lane + j * lanes))

        wide = RegisterTile(self.kernel.machine.registers // 4, vectors, lanes)
        f.either(
            block.height > (vectors - 1) * lanes,
            lambda: in_tiles(wide),
            lambda: in_tiles(RegisterTile(MOST_MULTIPLIED, 1, lanes)),
        )

    def _add(self, block: Block, weights: Matrix, streamed: Matrix, totals: Matrix) -> None:
        """The weights, transposed, times streamed."""
        f, lanes, vectors = self.f, self.lanes, totals.pitch // self.lanes
        rows, most = self.knobs.few or ROWS_ADDED, self.kernel.machine.registers // 8

        def in_tiles(tile: RegisterTile, begin: int, end: int) -> None:
            with f.loop(begin, end, tile.n) as left, f.loop(0, block.height, tile.m) as top:
                sums = Accumulators(self.kernel, tile, self.dtype)
                starts = [weights.at(0, f.min(top + i, block.height - 1)) for i in range(tile.m)]
                along = streamed.at(0, left)
                sums.add(starts, along, block.length, lambda k: k * weights.pitch, streamed.pitch)
                for i, row in enumerate(sums.rows):
                    with f.when(top + i < block.height):
                        self._merge(totals, block.top + top + i, left, row)

        # Even tiles, so that the last is not left with a single vector.
        width = ceil_div(vectors, ceil_div(vectors, most))
        whole = vectors // width * width
        in_tiles(RegisterTile(rows, width, lanes), 0, whole * lanes)
        if whole < vectors:
            in_tiles(RegisterTile(rows, vectors - whole, lanes), whole * lanes, vectors * lanes)

    def _merge(self, totals: Matrix, row: Value, left: Value, sums: Sequence[Variable]) -> None:
        shrink = self.scores.shrink.get(0, row, step=0) if self.is_forward else 1
        for j, total in enumerate(sums):
            column = left + j * self.lanes
            totals.put(row, column, fma(totals.get(row, column), shrink, as_expr(total.get())))

    def _finish(self, tile: Tile) -> None:
        """Rows that do not exist are zeros."""
        f, kernel, own = self.f, self.kernel, tile.own
        size, steps = self.knobs.sizes[self.summed[0]], kernel.program.instructions
        with f.loop(*tile.writes) as row:
            exists = (row - own.begin).in_range(own.end - own.begin)
            place = f.select(exists, row - own.begin, 0)
            is_kept = as_expr(f.spread(exists, self.lanes))
            factors = [self.scores.scale, constant(1, self.dtype)]
            if self.is_forward:
                factors[1] = self.scores.shrink.get(0, place, step=0)
                is_kept &= factors[1].differs(0)
            with f.loop(0, size, self.lanes) as channel:
                results = [
                    kernel.rendered(where(is_kept, totals.get(place, channel) * factors[which], 0))
                    for which, totals in zip(self.summed, self.totals, strict=True)
                ]
                known = {
                    i: results[x.value or 0] for i, x in enumerate(steps) if x.op == "accumulator"
                }
                count = size - channel if size % self.lanes else None
                kernel.evaluate([*tile.own_row(row), channel], count, known=known)


class FewRows(MainLoop):
    """Each score is a dot product along the lanes."""

    def load_own(self, tile: Tile, which: int) -> None:
        with self.f.loop(0, self.widths[which], self.lanes) as channel:
            for i in range(self.knobs.few):
                values = self._own_vector(tile, which, tile.own.begin + i, channel)
                self.f.store(values, self.own[which].at(i, channel))

    def multiply(self, block: Block, which: int, streamed: Matrix, to: Matrix) -> None:
        f, render = self.f, self.kernel.vectors.value
        channels, zero = range(0, streamed.pitch, self.lanes), constant(0, self.dtype)
        with f.loop(0, block.length, is_hot=True) as n:
            other, scores = [streamed.get(n, channel) for channel in channels], render(zero)
            for i in range(self.knobs.few):
                pairs = zip((self.own[which].get(i, c) for c in channels), other, strict=True)
                total = render(
                    functools.reduce(lambda x, pair: fma(pair[0], pair[1], x), pairs, zero)
                )
                for shift in (1 << bit for bit in range(self.lanes.bit_length() - 1)):
                    swapped = f.shuffle(total, total, [lane ^ shift for lane in range(self.lanes)])
                    total = f.binary("fadd", total, swapped)
                scores = f.insert(scores, f.extract(total, 0), i)
            f.store(scores, to.at(n))
