"""Rates for estimating times, from an H100. Other GPUs scale by their multiprocessors."""

from fuseplan.runtime.steps import Target

LAUNCH = 2e-6  # seconds that one more kernel costs
CLOCK = 1.7e9
BYTES_PER_CORE = 3.0e12 / 132  # each second, from device memory


def memory_time(traffic: float, target: Target) -> float:
    return traffic / (BYTES_PER_CORE * target.cores)


def smooth_max(a: float, b: float, sharpness: int = 4) -> float:
    """The time of two things that overlap, though never perfectly."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))
