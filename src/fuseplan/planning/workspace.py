"""Lays out the buffers that pass between kernels, reusing the space of those that are dead."""

import bisect
from collections import defaultdict
from typing import NamedTuple

from fuseplan.fusion.work import Work
from fuseplan.layout import round_up

ALIGNMENT = 256


class Layout(NamedTuple):
    offsets: dict[int, int]  # by buffer
    tops: list[int]  # for each task, the end of the last buffer that is alive while it runs

    def needs(self, task: int, scratch: int) -> int:
        """The bytes in use while a task runs with this much scratch space of its own."""
        return self.scratch_start(task) + scratch if scratch else self.tops[task]

    def scratch_start(self, task: int) -> int:
        return round_up(self.tops[task], ALIGNMENT)


def lay_out(work: Work) -> Layout:
    last_use = {
        buffer: i for i, task in enumerate(work.tasks) for buffer in (*task.reads, *task.writes)
    }
    offsets: dict[int, int] = {}
    tops = []
    alive: list[tuple[int, int]] = []  # (start, end), in order
    dying = defaultdict(list)
    for index, task in enumerate(work.tasks):
        for buffer in sorted(task.writes):
            if buffer in work.temporaries and buffer not in offsets:
                size = work.temporaries[buffer]
                offsets[buffer] = start = _first_gap(alive, size)
                bisect.insort(alive, (start, start + size))
                dying[last_use[buffer]].append((start, start + size))
        tops.append(alive[-1][1] if alive else 0)
        for extent in dying.pop(index, ()):
            alive.remove(extent)
    return Layout(offsets, tops)


def _first_gap(alive: list[tuple[int, int]], size: int) -> int:
    start = 0
    # Only the newest few are searched once there are many, which keeps planning linear.
    if len(alive) > 64:
        start, alive = round_up(alive[-65][1], ALIGNMENT), alive[-64:]
    for taken, end in alive:
        if start + size <= taken:
            break
        start = round_up(end, ALIGNMENT)
    return start
