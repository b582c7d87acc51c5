"""A kernel's arguments as Python packs them, and the assertions that C++ reads them alike."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from fuseplan.runtime.steps import MAP_BYTES, Argument, TensorMap


class StructLayout(NamedTuple):
    """It holds no argument's value, so sizes share a binary."""

    name: str  # of the C++ type
    members: tuple[tuple[str, int], ...]  # each one's name and bytes, with no gap between them

    def assertions(self) -> Iterator[str]:
        """In the macros of scalar.cuh."""
        offset = 0
        for member, size in self.members:
            yield f"ASSERT_MEMBER({member}, {offset}, {size}, {self.name});"
            offset += size
        yield f"ASSERT_SIZE({offset}, {self.name});"


class Struct:
    """The value of a C++ structure. A member is a list of arguments, or of other structures."""

    def __init__(self, name: str, /, **members: Iterable[Argument | Self]) -> None:
        self.name = name
        self.arguments: list[Argument] = []
        self._members: dict[str, int] = {}
        self._inner: list[StructLayout] = []
        self._size = 0
        for member, items in members.items():
            self.add(member, items)

    def add(self, member: str, items: Iterable[Argument | Self]) -> None:
        start = self._size
        for item in items:
            if isinstance(item, Struct):
                self.arguments += item.arguments
                self._inner += item.layouts()
                self._size += item._size
            else:
                self.arguments.append(item)
                self._size += MAP_BYTES if isinstance(item, TensorMap) else 8
        self._members[member] = self._size - start

    def layouts(self) -> tuple[StructLayout, ...]:
        """Those of the structures within it, once each, and then its own."""
        return *dict.fromkeys(self._inner), StructLayout(self.name, tuple(self._members.items()))
