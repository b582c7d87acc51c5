"""Rates for estimating times, from an H100. Other GPUs scale by their multiprocessors."""

import json
from pathlib import Path
from types import SimpleNamespace

from fuseplan.fusion.crossings import crossing
from fuseplan.fusion.problems import Reduction, Windowed
from fuseplan.layout import present_count
from fuseplan.runtime.steps import Target
from fuseplan.symbolic import value_of

LAUNCH = 2e-6  # seconds that one more kernel costs
CLOCK = 1.7e9
BYTES_PER_CORE = 3.0e12 / 132  # each second, from device memory
SECTOR = 32  # bytes, the least that a cache moves

# Each engine's own, which tools/fit_costs.py fits. Its estimate shows what they mean.
RATES_FILE = Path(__file__).with_name("rates.json")
RATES = {name: SimpleNamespace(**own) for name, own in json.loads(RATES_FILE.read_bytes()).items()}


def memory_time(traffic: float, target: Target) -> float:
    return traffic / (BYTES_PER_CORE * target.cores)


def crossing_time(problem: Reduction | Windowed, target: Target) -> float:
    """What is lost on arrays of whose sectors a warp takes only a part."""
    shape = problem.shape if isinstance(problem, Windowed) else problem.kept + problem.reduced
    count = present_count(shape)
    spans = [(x.dtype.size, abs(value_of(step))) for x, step in crossing(problem)]
    return memory_time(count * sum(min(size * step, SECTOR) - size for size, step in spans), target)


def smooth_max(a: float, b: float, sharpness: int = 4) -> float:
    """The time of two things that overlap, though never perfectly."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))


def streaming_time(engine: str, cycles: float, traffic: float, target: Target) -> float:
    """Of a kernel that computes for about so many cycles, with its loads running ahead."""
    rates = RATES[engine]
    busy, floor = rates.busy * cycles / CLOCK, rates.memory * memory_time(traffic, target)
    return float(rates.launch * 1e-6 + smooth_max(busy, floor))
