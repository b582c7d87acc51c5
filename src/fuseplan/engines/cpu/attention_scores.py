"""What cpu.attention does between its products. Own rows lie along the lanes, so the online softmax
needs no exchange between them."""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fuseplan.dtypes import DType
from fuseplan.engines import programs
from fuseplan.engines.cpu.attention_tiles import SCORING, Knobs, Stretch, Tile
from fuseplan.engines.cpu.expressions import TYPES, as_expr
from fuseplan.engines.cpu.ir import Integer, Value, Variable, vector
from fuseplan.engines.cpu.kernel import Kernel, Operand
from fuseplan.layout import round_up
from fuseplan.scalar import functions
from fuseplan.scalar.expr import Expr, constant, convert, maximum, where


class Scratch:
    """Hands out a task's memory as matrices."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._used = kernel, 0

    def matrix(self, dtype: DType, rows: int, pitch: int) -> "Matrix":
        start = self._kernel.f.at(self._kernel.f.scratch, self._used)
        self._used += round_up(rows * pitch * dtype.size, 64)
        return Matrix(self._kernel, start, dtype, pitch)


class Matrix(NamedTuple):
    kernel: Kernel
    start: Value
    dtype: DType
    pitch: int

    def at(self, row: Integer, column: Integer = 0) -> Value:
        return self.kernel.f.at(self.start, row * self.pitch + column, TYPES[self.dtype])

    def get(self, row: Integer, column: Integer, step: int = 1) -> Expr:
        """A vector; with a step of 0, of one element."""
        return as_expr(self.kernel.read_from(self.at(row, column), self.dtype, step))

    def put(self, row: Integer, column: Integer, value: Expr) -> None:
        self.kernel.f.store(self.kernel.vectors.value(value), self.at(row, column))


class Block(NamedTuple):
    """A panel of own rows, and the streamed positions of one step that it sees."""

    tile: Tile
    rows: Stretch
    head: Value  # that streams
    positions: Stretch

    @property
    def top(self) -> Value:
        """Within the tile."""
        return self.rows.begin - self.tile.own.begin

    @property
    def height(self) -> Value:
        return self.rows.end - self.rows.begin

    @property
    def length(self) -> Value:
        return self.positions.end - self.positions.begin


class Scores:
    """`weights` and `gradients` have a block's positions by its rows. They come as products, and
    leave as P and dS."""

    def __init__(self, kernel: Kernel, knobs: Knobs, dtype: DType, scratch: Scratch) -> None:
        self._kernel, self._f, self._knobs, self._dtype = kernel, kernel.f, knobs, dtype
        self._scoring = kernel.running(knobs.scoring, SCORING)
        self._is_masked = any(knobs.sides) or "keeps" in knobs.formulas
        self.weights, self.gradients, self._kept = (
            scratch.matrix(dtype, knobs.step, knobs.panel) for _ in range(3)
        )
        # For each own row: its largest score so far, the sum of the exponentials, and what the
        # last step shrank the earlier ones by.
        self._largest, self._total, self.shrink = (
            scratch.matrix(dtype, 1, knobs.own + knobs.lanes) for _ in range(3)
        )
        self.scale = convert(self._formula("scale", [0] * 4, None), dtype)

    def _number(self, value: float) -> Expr:
        return constant(value, self._dtype)

    def _variable(self, first: Expr) -> Variable:
        return Variable(self._kernel.vectors.value(first))

    def _read(self, x: Operand, at: list[Integer], count: Value | None) -> Value:
        return self._kernel.read(x, x.offset(at), self._knobs.axis, count)

    def _formula(
        self, name: str, at: list[Integer], count: Value | None, score: Expr | None = None
    ) -> Expr:
        """One that the problem lacks changes nothing."""
        program = self._knobs.scoring
        if name not in self._knobs.formulas:
            return self._number(1) if score is None or name != "score" else score
        root = program.results[self._knobs.formulas.index(name)]
        needed = programs.needed(program, [root])
        known = {
            i: score
            for i in needed
            if program.instructions[i].op == "accumulator" and score is not None
        }
        return self._scoring.compute(needed, known, lambda x: self._read(x, at, count))[root]

    @contextmanager
    def _each_position(self, block: Block, lane: Value) -> Iterator[tuple[Value, list[Integer]]]:
        with self._f.loop(0, block.length, is_hot=True) as n:
            yield n, block.tile.site(block.rows.begin + lane, block.head, block.positions.begin + n)

    def start(self, count: Value) -> None:
        with self._f.loop(0, count, self._knobs.lanes) as row:
            self._largest.put(0, row, self._number(-math.inf))
            self._total.put(0, row, self._number(0))

    def mask(self, block: Block) -> Value:
        """Notes which scores are kept, and gives whether any is."""
        f, kernel, lanes = self._f, self._kernel, self._knobs.lanes
        if not self._is_masked:
            return block.length > 0
        none = Variable(f.constant("true", vector("i1", lanes)))
        with f.loop(0, block.height, lanes) as lane:
            exists = kernel.mask(block.height - lane)
            with self._each_position(block, lane) as (n, at):
                found = block.tile.band(block.rows.begin + lane, block.positions.begin + n)
                if "keeps" in self._knobs.formulas:
                    keeps = self._formula("keeps", at, block.height - lane)
                    found.append(kernel.vectors.value(keeps))
                kept = functools.reduce(operator.and_, found, exists)
                self._kept.put(n, lane, where(as_expr(kept), self._number(1), 0))
                none.set(none.get() & ~kept)
        return ~f.all(none.get())

    def _masked(self, n: Value, lane: Value, score: Expr) -> Expr:
        return where(self._kept.get(n, lane) > 0, score, -math.inf) if self._is_masked else score

    def exponentiate(self, block: Block) -> None:
        render = self._kernel.vectors.value
        with self._f.loop(0, block.height, self._knobs.lanes) as lane:
            row, count = block.top + lane, block.height - lane
            old = self._largest.get(0, row)
            largest = self._variable(old)
            with self._each_position(block, lane) as (n, at):
                scaled = self.weights.get(n, lane) * self.scale
                score = self._masked(n, lane, self._formula("score", at, count, scaled))
                score, high = self._kernel.rendered(score), as_expr(largest.get())
                self.weights.put(n, lane, score)
                largest.set(render(where(score > high, score, high)))  # a NaN reaches the sum
            high = as_expr(largest.get())
            shift = self._kernel.rendered(where(high.equals(-math.inf), 0, high))
            total = self._variable(self._number(0))
            with self._each_position(block, lane) as (n, at):
                weight = self._kernel.rendered(functions.weight(self.weights.get(n, lane) - shift))
                total.set(render(as_expr(total.get()) + weight))
                self.weights.put(n, lane, weight * self._formula("factor", at, count))
            shrink = self._kernel.rendered(functions.weight(old - shift))
            self.shrink.put(0, row, shrink)
            self._total.put(0, row, self._total.get(0, row) * shrink + as_expr(total.get()))
            self._largest.put(0, row, high)

    def differentiate(self, block: Block, needs_ds: bool) -> None:
        rendered, operands = self._kernel.rendered, self._kernel.operands
        with (
            self._f.loop(0, block.height, self._knobs.lanes) as lane,
            self._each_position(block, lane) as (n, at),
        ):
            count = block.height - lane
            lse, delta = (as_expr(self._read(operands[x], at, count)) for x in ("lse", "delta"))
            scaled = rendered(self.weights.get(n, lane) * self.scale)
            score = self._masked(n, lane, self._formula("score", at, count, scaled))
            is_hidden = score.equals(-math.inf) | lse.equals(-math.inf)
            weight = rendered(where(is_hidden, 0, functions.weight(score - lse)))
            factor = self._formula("factor", at, count)
            self.weights.put(n, lane, weight * factor)
            if needs_ds:
                slope = self._formula("slope", at, count, scaled)
                gradient = weight * (self.gradients.get(n, lane) * factor - delta) * slope
                self.gradients.put(n, lane, where(weight.equals(0), 0, gradient))

    def normalize(self, tile: Tile) -> None:
        """Stores the lse, and leaves in `shrink` what each row is to be multiplied by."""
        kernel, knobs, own = self._kernel, self._knobs, tile.own
        lse = kernel.operands.get("lse")

        def store_lse(row: Value, value: Expr, count: Value) -> None:
            assert lse
            offset = lse.offset(tile.own_row(row))
            kernel.write(lse, offset, knobs.axis, kernel.vectors.value(value), count)

        if lse:
            with self._f.loop(*tile.writes, knobs.lanes) as row:
                store_lse(row, self._number(-math.inf), tile.writes.end - row)
        with self._f.loop(*own, knobs.lanes) as row:
            place, count, kept = row - own.begin, own.end - row, self._number(1)
            high, total = self._largest.get(0, place), self._total.get(0, place)
            if "sinks" in knobs.arrays:
                sink = as_expr(self._read(kernel.operands["sinks"], tile.own_row(row), count))
                both = maximum(high, sink)
                both = where(both.equals(-math.inf), 0, both)
                kept = functions.weight(high - both)
                high, total = both, total * kept + functions.weight(sink - both)
            if lse:
                store_lse(row, high + functions.log(total), count)
            factor = kept / total
            self.shrink.put(
                0, place, factor if knobs.is_strict else where(total.equals(0), 0, factor)
            )
