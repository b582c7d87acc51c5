"""A step's arguments as the words that its kernel reads."""

import ctypes
from collections.abc import Sequence
from typing import Any

from fuseplan.runtime.steps import Address, Argument, Scalar, TensorMap

MAP_WORDS = 16


class Template:
    """The words that never change, and the places of those that each call fills in.

    `spare` more words follow, for the launcher's own use.
    """

    def __init__(self, arguments: Sequence[Argument], spare: int) -> None:
        words: list[Any] = []
        self.patches: list[tuple[int, int, int]] = []  # word, slot, and what to add
        self.maps: list[tuple[int, TensorMap]] = []
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
            elif isinstance(argument, Address | Scalar):
                offset = argument.offset if isinstance(argument, Address) else 0
                self.patches.append((len(words), argument.slot, offset))
                words.append(0)
            else:
                self.maps.append((len(words), argument))
                words += [0] * MAP_WORDS
        self._type = ctypes.c_uint64 * (len(words) + spare)
        self.words = self._type()
        self.words[: len(words)] = words

    def fill(self, slots: Sequence[int]) -> Any:
        """A copy for one call, so that threads can share a plan."""
        words = self._type.from_buffer_copy(self.words)
        for word, slot, offset in self.patches:
            words[word] = slots[slot] + offset
        return words
