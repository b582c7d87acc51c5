"""Counts of the slow things that this process has done or been spared."""

from collections import Counter
from dataclasses import dataclass

from fuseplan.runtime.locks import state_lock


@dataclass(frozen=True)
class Stats:
    compiles: int = 0
    memory_hits: int = 0
    disk_hits: int = 0
    tunings: int = 0


_counts: Counter[str] = Counter()


def count(event: str) -> None:
    with state_lock:
        _counts[event] += 1


def stats() -> Stats:
    """Kernels compiled, found in memory and found on disk, and candidates timed, so far."""
    return Stats(**_counts)
