"""Samplers: pure functions from a candidate's trial times so far to its figure, or to None for
another trial. All times are seconds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, SupportsFloat

import numpy as np

from fuseplan.errors import UnsupportedError

Sampler = Callable[[Sequence[float]], float | None]


@dataclass(frozen=True)
class _Summary:
    trials: int = 10
    warmups: int = 1
    cutoff: float | None = 1.0
    _summarize: ClassVar[Callable[..., SupportsFloat]]

    def __post_init__(self) -> None:
        counts = isinstance(self.trials, int) and isinstance(self.warmups, int)
        has_cutoff = self.cutoff is None or isinstance(self.cutoff, int | float)
        if not (counts and has_cutoff and self.trials >= 1 and self.warmups >= 0):
            raise UnsupportedError(
                f"{self!r} needs at least 1 trial, 0 or more warm-ups, and a cutoff in seconds."
            )

    def __call__(self, times: Sequence[float]) -> float | None:
        cutoff = math.inf if self.cutoff is None else self.cutoff
        for count, seconds in enumerate(times, 1):
            if seconds > cutoff or count == self.warmups + self.trials:
                return float(self._summarize(times[self.warmups : count] or [seconds]))
        return None


class AverageSampler(_Summary):
    """The average of `trials` runs that follow `warmups` more. A run longer than `cutoff` ends
    the trials at once, and counts even if it is a warm-up."""

    _summarize = staticmethod(np.mean)


class MedianSampler(_Summary):
    """As `AverageSampler`, with the median, which one disturbed run cannot move."""

    _summarize = staticmethod(np.median)


def sample(sampler: Sampler, trial: Callable[[], float]) -> float:
    """Run trials until the sampler has its figure."""
    times: tuple[float, ...] = ()
    while True:
        times += (trial(),)
        figure = sampler(times)
        if figure is not None:
            return figure
