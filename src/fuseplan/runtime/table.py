"""Steps as a table, which the loop of table.ll runs without coming back to Python.

A table is the number of its records, the most words that one has, and the records. A record is
words and their patches. The loop copies the words, adds a slot's value wherever a patch says so,
and makes the calls that the words end with. So addresses, scalars and sizes arrive in one way.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from fuseplan import symbolic
from fuseplan.lazy import cached_property
from fuseplan.runtime import native
from fuseplan.runtime.steps import Address, Scalar
from fuseplan.symbolic import Sizes, SymInt

CALL_WORDS = 16
RECORD, STREAM = -1, Scalar(-2)  # slots that the loop fills: the words' own address, and the stream

Word = int | Address | Scalar


class Patch(NamedTuple):
    offset: int
    slot: int
    width: int


class Slots:
    """Gives each symbolic size a slot, from the first that the caller leaves free."""

    def __init__(self, first: int) -> None:
        self.first = first
        self._sizes: dict[int, int] = {}

    def of(self, size: int) -> int:
        return self._sizes.setdefault(size, self.first + len(self._sizes))

    @cached_property
    def _evaluate(self) -> Callable[[Sizes], Sequence[int] | None]:
        return symbolic.compiled(tuple(self._sizes))

    def values(self, sizes: Sizes) -> bytes:
        return native.pack(self._evaluate(sizes) or ())


class Record:
    """The words and calls of one step."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._data = bytearray()
        self._patches: list[Patch] = []
        self._calls: list[Sequence[Word]] = []

    @property
    def end(self) -> Address:
        """Where the next word will lie."""
        return Address(RECORD, len(self._data))

    def add(self, words: Iterable[Word], width: int = 8) -> Address:
        """Appends words of this many bytes, and gives their address."""
        start = self.end
        known = []
        for number, word in enumerate(words):
            offset = start.offset + number * width
            if isinstance(word, Scalar):
                word = Address(word.slot)
            if isinstance(word, Address):
                self._patches.append(Patch(offset, word.slot, width))
                word = word.offset
            if isinstance(word, SymInt):
                self._patches.append(Patch(offset, self._slots.of(word), width))
                word = 0
            known.append(word % (1 << 8 * width))
        self._data += struct.pack(f"{len(known)}{'Q' if width == 8 else 'I'}", *known)
        self._data += bytes(-len(self._data) % 8)
        return start

    def call(self, function: int, *arguments: Word) -> None:
        """The function gives 0 if all is well."""
        self._calls.append((function, *arguments, *[0] * (CALL_WORDS - 1 - len(arguments))))

    def skip_if_same(self, addresses: tuple[Address, Address] | None) -> None:
        """The later calls are not made if these are equal."""
        if addresses:
            self.call(native.library()["skip_if_same"], *addresses)

    def encoded(self) -> bytes:
        for call in self._calls:
            self.add(call)
        header = (len(self._data) // 8, len(self._patches), len(self._calls))
        patches = [number for patch in self._patches for number in patch]
        return native.pack(header) + self._data + native.pack(patches)

    def filled(self, slots: Sequence[int]) -> list[int]:
        """Its words as the loop would patch them, for a library that Python calls."""
        words = list(native.unpack(bytes(self._data)))
        for offset, slot, _ in self._patches:
            words[offset // 8] += slots[slot]
        return words


def of(records: Sequence[Record]) -> bytes:
    encoded = [record.encoded() for record in records]
    most = max((struct.unpack_from("q", each)[0] for each in encoded), default=0)
    return native.pack((len(records), most)) + b"".join(encoded)


def runner(table: bytes) -> Callable[[bytes, int], int]:
    """A function of the slots and the stream. See `run_table` for what it gives."""
    return cast(Callable[[bytes, int], int], native.builtin("launch", native.METH_FASTCALL, table))
