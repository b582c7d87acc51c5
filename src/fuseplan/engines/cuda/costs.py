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
SECTOR, LINE = 32, 128  # bytes
# A load from a line of its own, and a store to a part of a sector, take as long as so many bytes.
LOAD_REQUEST, STORE_REQUEST = 10, 40

# Each engine's own, which tools/fit_costs.py fits. Its estimate shows what they mean.
RATES_FILE = Path(__file__).with_name("rates.json")
RATES = {name: SimpleNamespace(**own) for name, own in json.loads(RATES_FILE.read_bytes()).items()}


def memory_time(traffic: float, target: Target) -> float:
    return traffic / (BYTES_PER_CORE * target.cores)


def crossing_time(problem: Reduction | Windowed, lanes: int, reads: float, target: Target) -> float:
    """Of the accesses that lie across a kernel's way, if so many lanes of a warp follow that way,
    and an input's element is read so often. The other lanes take the rows beside theirs."""
    if isinstance(problem, Windowed):
        shape, beside = problem.shape, -2
    else:
        shape, beside = problem.kept + problem.reduced, len(problem.kept) - 1
    each = 0.0
    for access, step in crossing(problem):
        size = access.dtype.size
        run = 32 / lanes if value_of(access.strides[beside]) == 1 else 1  # that share a request
        if access not in problem.body.outputs:
            each += LOAD_REQUEST * reads * min(1, abs(value_of(step)) * size / LINE) / run
        elif run * size < SECTOR:
            each += STORE_REQUEST / run
    return memory_time(present_count(shape) * each, target)


def smooth_max(a: float, b: float, sharpness: int = 4) -> float:
    """The time of two things that overlap, though never perfectly."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))


def streaming_time(engine: str, cycles: float, traffic: float, target: Target) -> float:
    """Of a kernel that computes for about so many cycles, with its loads running ahead."""
    rates = RATES[engine]
    busy, floor = rates.busy * cycles / CLOCK, rates.memory * memory_time(traffic, target)
    return float(rates.launch * 1e-6 + smooth_max(busy, floor))
