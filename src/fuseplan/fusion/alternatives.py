"""The forms in which a group can run: fused, or decomposed into problems that more engines take.

The planner ranks them all by estimated time. Some alternative of each group always has general
engines for all its problems.
"""

from collections.abc import Callable
from typing import NamedTuple

from fuseplan.fusion.problems import Problem

DECOMPOSED = ("decomposed", 1)  # the knob of attention or a grouped product, as simpler ops


class Alternative(NamedTuple):
    main: Problem  # whose engine names the kernel
    before: tuple[Problem, ...] = ()
    after: tuple[Problem, ...] = ()
    temporaries: tuple[int, ...] = ()  # bytes; see `problems.temporary`
    knobs: tuple[tuple[str, int], ...] = ()  # they join the main engine's, to tell it apart

    @property
    def problems(self) -> tuple[Problem, ...]:
        return self.main, *self.before, *self.after

    @property
    def order(self) -> list[int]:
        """In which `problems` run."""
        count = len(self.before)
        return [*range(1, count + 1), 0, *range(count + 1, len(self.problems))]

    def changed(self, change: Callable[[Problem], Problem]) -> "Alternative":
        before, after = (tuple(map(change, problems)) for problems in (self.before, self.after))
        return Alternative(change(self.main), before, after, self.temporaries, self.knobs)


Alternatives = tuple[Alternative, ...]
