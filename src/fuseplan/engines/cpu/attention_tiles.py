"""How cpu.attention shares out the scores.

A tile is some rows of the results, along one axis of the scores: queries, keys, or for a lone
query the heads of a group. Those are its own rows, and the other side streams past them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fuseplan.dtypes import INT64
from fuseplan.engines.cpu.expressions import as_expr
from fuseplan.engines.cpu.ir import Integer, Value
from fuseplan.engines.cpu.kernel import Kernel
from fuseplan.fusion.problems import Program
from fuseplan.scalar.expr import convert

HEADS, QUERIES, KEYS = 1, 2, 3
SCORING = "scoring_"  # the prefix of the formulas' arguments
SIDES = {QUERIES: "q", KEYS: "kv"}


class Knobs(NamedTuple):
    results: tuple[str, ...]
    arrays: tuple[str, ...]
    formulas: tuple[str, ...]
    scoring: Program
    sides: tuple[bool, bool]  # whether the band ends on the left, and on the right
    is_bottom_right: bool
    is_strict: bool
    sizes: tuple[int, int]  # of a key and of a value
    axis: int  # of the own rows
    lanes: int
    panel: int  # own rows that are worked on together
    own: int  # most rows of a tile
    step: int  # streamed positions
    few: int  # if there are no more own rows than this; else 0

    @property
    def is_packed(self) -> bool:
        return f"{SIDES.get(self.axis)}_offsets" in self.arrays


class Stretch(NamedTuple):
    begin: Value
    end: Value

    def within(self, begin: Integer, end: Integer) -> "Stretch":
        f = self.begin.function
        first = f.max(self.begin, begin)
        return Stretch(first, f.max(first, f.min(self.end, end)))


class Tile:
    """A task's rows in one sequence: all that it `writes`, and its `own`, which exist."""

    def __init__(
        self, kernel: Kernel, knobs: Knobs, sequence: Value, head: Value, writes: Stretch
    ) -> None:
        self._kernel, self._knobs, self._f = kernel, knobs, kernel.f
        self.sequence, self.head, self.writes = sequence, head, writes
        queries, keys = self._stretch(QUERIES), self._stretch(KEYS)
        diagonal = keys.end - queries.end if knobs.is_bottom_right else keys.begin - queries.begin
        left, right = kernel.numbers("band")
        # How far past an own position a streamed one may be; None for any distance.
        low = diagonal - left if knobs.sides[0] else None
        high = diagonal + right if knobs.sides[1] else None
        if knobs.axis == KEYS:
            self.own, self._streamed = writes.within(*keys), queries
            self._low, self._high = (x and 0 - x for x in (high, low))
        else:
            own = queries if knobs.axis == QUERIES else (0, queries.end * writes.end)
            self.own, self._streamed, self._low, self._high = writes.within(*own), keys, low, high

    def _stretch(self, axis: int) -> Stretch:
        kernel, zero = self._kernel, self._f.constant(0)
        length, side = kernel.numbers("space")[axis], SIDES[axis]
        if f"{side}_lengths" in self._knobs.arrays:
            return Stretch(zero, _entry(kernel, f"{side}_lengths", [self.sequence], length))
        if f"{side}_offsets" in self._knobs.arrays:
            ends = (_entry(kernel, f"{side}_offsets", [self.sequence + n], length) for n in (0, 1))
            return Stretch(*ends).within(0, length)
        return Stretch(zero, length)

    def seen_by(self, rows: Stretch) -> Stretch:
        """The streamed positions within the band of some own rows."""
        top, bottom = (0, 1) if self._knobs.axis == HEADS else rows
        begin, end = self._streamed
        return self._streamed.within(
            self._low + top if self._low else begin, self._high + bottom if self._high else end
        )

    def band(self, row: Value, position: Value) -> list[Value]:
        """Conditions under which the own rows from `row` on, one in each lane, see a position."""
        f, lanes = self._f, range(self._knobs.lanes)
        is_folded = self._knobs.axis == HEADS
        distance = f.convert("trunc", position - (0 if is_folded else row), "i32")
        distances = distance - f.sequence([0 if is_folded else lane for lane in lanes], "i32")
        found = [distances >= f.convert("trunc", self._low, "i32")] if self._low else []
        return found + ([f.convert("trunc", self._high, "i32") >= distances] if self._high else [])

    @contextmanager
    def each_streamed_head(self) -> Iterator[Value]:
        group = self._kernel.number("group")
        if self._knobs.axis == KEYS:
            with self._f.loop(self.head * group, (self.head + 1) * group) as head:
                yield head
        else:
            yield self.head // group if self._knobs.axis == QUERIES else self.head

    def own_row(self, row: Value) -> list[Integer]:
        """Its coordinates in the own operands and in the results."""
        if self._knobs.axis == HEADS:
            return [self.sequence, row, 0]
        return [self.sequence, self.head, row]

    def streamed_row(self, head: Value, position: Value) -> list[Integer]:
        if "page_table" not in self._knobs.arrays:
            return [self.sequence, head, position]
        pages, size = self._kernel.numbers("pages")
        page = _entry(self._kernel, "page_table", [self.sequence, 0, position // size], pages - 1)
        return [page, head, position % size]

    def site(self, row: Value, head: Value, position: Value) -> list[Integer]:
        """A score's coordinates."""
        if self._knobs.axis == KEYS:
            return [self.sequence, head, position, row]
        return [*self.own_row(row), position]


def _entry(kernel: Kernel, name: str, at: list[Integer], most: Value) -> Value:
    """Whatever a length or a page is, it stays within its array. Another kernel reports it."""
    f, table = kernel.f, kernel.operands[name]
    entries = kernel.read_from(table.pointer(table.offset(at)), table.spec.dtype, 0)
    entry = f.extract(kernel.vectors.value(convert(as_expr(entries), INT64)), 0)
    return f.min(f.max(entry, 0), most)


@contextmanager
def each_tile(kernel: Kernel, knobs: Knobs) -> Iterator[Tile]:
    """A task has one, or one for each packed sequence among its rows."""
    f, height, space = kernel.f, kernel.number("height"), kernel.numbers("space")
    sequence, head, slot = kernel.unflatten(f.task, kernel.numbers("grid"))
    length = kernel.number("group") if knobs.axis == HEADS else space[knobs.axis]
    first = head * length if knobs.axis == HEADS else 0
    rows = Stretch(first + slot * height, first + f.min((slot + 1) * height, length))
    if not knobs.is_packed:
        yield Tile(kernel, knobs, sequence, head, rows)
        return
    with f.loop(0, space[0]) as sequence:
        # The rows before the first sequence, and after the last, are theirs to clear.
        name = f"{SIDES[knobs.axis]}_offsets"
        begin = f.select(sequence > 0, _entry(kernel, name, [sequence], length), 0)
        end = f.select(
            sequence + 1 < space[0], _entry(kernel, name, [sequence + 1], length), length
        )
        writes = rows.within(begin, end)
        with f.when(writes.begin < writes.end):
            yield Tile(kernel, knobs, sequence, head, writes)
