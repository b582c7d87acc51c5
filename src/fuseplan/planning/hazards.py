"""Finds the steps that have no data hazard with those before them, and so can run beside them.

A step that waits sees all earlier ones ended. So what may still run is the last that waited, and
all after it. Beside them, a step fills the cores that they leave idle, and its launch is hidden.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fuseplan.runtime.steps import Address, Step


class Span(NamedTuple):
    """Bytes of a slot that a step may touch."""

    slot: int
    is_written: bool
    start: int = 0
    end: float = math.inf

    @staticmethod
    def of(start: Address, size: int | None, is_written: bool) -> "Span":
        """All of the slot, unless the place and the size are known and fixed."""
        if type(start.offset) is not int or type(size) is not int:
            return Span(start.slot, is_written)
        return Span(start.slot, is_written, start.offset, start.offset + size)

    def conflicts_with(self, other: "Span") -> bool:
        is_shared = self.start < other.end and other.start < self.end
        return is_shared and (self.is_written or other.is_written)


class Hazards:
    """It is shown a plan's steps in order."""

    def __init__(self, in_place: Iterable[tuple[int, int]]) -> None:
        """Each pair of an input's slot and an output's may be one array."""
        self._inputs = defaultdict(list)
        for input, output in in_place:
            self._inputs[output].append(input)
        self._running: dict[int, list[Span]] | None = None  # by slot, unless that is not known

    def marked(self, step: Step, spans: Iterable[Span]) -> Step:
        if step.library or step.skipped_if_same:  # it may not wait
            self._running = None
            return step
        spans = list(self._with_aliases(spans))
        is_independent = self._allows(spans)
        if self._running is None or not is_independent:
            self._running = defaultdict(list)
        for span in spans:
            self._running[span.slot].append(span)
        return step._replace(is_independent=is_independent)

    def _allows(self, spans: Iterable[Span]) -> bool:
        if (running := self._running) is None:
            return False
        return not any(new.conflicts_with(old) for new in spans for old in running[new.slot])

    def _with_aliases(self, spans: Iterable[Span]) -> Iterator[Span]:
        for span in spans:
            yield span
            yield from (span._replace(slot=input) for input in self._inputs.get(span.slot, ()))
