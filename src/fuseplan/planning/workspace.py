"""Lays out the buffers that pass between kernels, reusing the space of those that are dead."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fuseplan import symbolic
from fuseplan.fusion.work import Work
from fuseplan.layout import round_up

ALIGNMENT = 256


class Layout(NamedTuple):
    offsets: dict[int, int]  # by buffer
    tops: list[int]  # for each task, the end of the last buffer that is alive while it runs

    def needs(self, task: int, scratch: int) -> int:
        """The bytes in use while a task runs with this much scratch space of its own."""
        is_none = symbolic.are_identical([scratch], [0])
        return self.tops[task] if is_none else self.scratch_start(task) + scratch

    def scratch_start(self, task: int) -> int:
        return round_up(self.tops[task], ALIGNMENT)

    def spread_scratch(self, sizes: Sequence[int], total: int) -> Iterator[int]:
        """Where each task's scratch space starts. If the total has room, that is clear of all that
        its neighbours use, so that they can run side by side."""
        start = end = 0
        for task, size in enumerate(sizes):
            clear = round_up(max(self.tops[max(task - 1, 0) : task + 2]), ALIGNMENT)
            if clear < end and start < clear + size:
                clear = round_up(end, ALIGNMENT)
            start = clear if clear + size <= total else self.scratch_start(task)
            end = start + size
            yield start


class Extent(NamedTuple):
    start: int
    end: int
    buffer: int


def lay_out(work: Work) -> Layout:
    """First fit, at the sizes that are being assumed. At others, buffers keep their order."""
    last_use = {
        buffer: i for i, task in enumerate(work.tasks) for buffer in (*task.reads, *task.writes)
    }
    starts: dict[int, int] = {}
    below: dict[int, list[int]] = defaultdict(list)  # neighbours, while both are alive
    highest: list[int | None] = []
    alive: list[Extent] = []  # in order
    dying = defaultdict(list)
    for index, task in enumerate(work.tasks):
        for buffer in sorted(task.writes):
            if buffer in work.temporaries and buffer not in starts:
                size = symbolic.value_of(work.temporaries[buffer])
                starts[buffer] = start = _first_gap(alive, size)
                place = bisect.bisect(alive, extent := Extent(start, start + size, buffer))
                alive.insert(place, extent)
                for lower, upper in itertools.pairwise(alive[max(place - 1, 0) : place + 2]):
                    below[upper.buffer].append(lower.buffer)
                dying[last_use[buffer]].append(extent)
        highest.append(alive[-1].buffer if alive else None)
        for extent in dying.pop(index, ()):
            alive.remove(extent)

    sizes = work.temporaries
    offsets = _settled(starts, below, sizes) if symbolic.dims_in(sizes.values()) else starts
    return Layout(offsets, [0 if top is None else offsets[top] + sizes[top] for top in highest])


def _first_gap(alive: list[Extent], size: int) -> int:
    start = 0
    # Only the newest few are searched once there are many, which keeps planning linear.
    if len(alive) > 64:
        start, alive = round_up(alive[-65].end, ALIGNMENT), alive[-64:]
    for taken, end, _ in alive:
        if start + size <= taken:
            break
        start = round_up(end, ALIGNMENT)
    return start


def _settled(
    starts: Mapping[int, int], below: Mapping[int, list[int]], sizes: Mapping[int, int]
) -> dict[int, int]:
    """Each buffer just above all that are ever below it."""
    offsets: dict[int, int] = {}
    for buffer in sorted(starts, key=starts.__getitem__):
        ends = (offsets[lower] + round_up(sizes[lower], ALIGNMENT) for lower in below[buffer])
        offsets[buffer] = largest(ends)
    return offsets


def largest(sizes: Iterable[int]) -> int:
    """Of sizes that may be symbolic, by a shallow tree; 0 of none."""
    level = list(dict.fromkeys(sizes)) or [0]
    while len(level) > 1:
        level = [*map(symbolic.maximum, level[::2], level[1::2]), *level[len(level) // 2 * 2 :]]
    return level[0]


def stacked(sizes: Iterable[int]) -> list[int]:
    """The starts of buffers that lie one after another, and the end of the last."""
    return list(itertools.accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0))
