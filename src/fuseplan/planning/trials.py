"""Runs a plan on buffers of its own, to time it and to compare its results."""

import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fuseplan.dtypes import (
    BFLOAT16,
    BOOL,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    DType,
    NumPyArray,
)
from fuseplan.graph.graph import Graph
from fuseplan.layout import Shape, Strides
from fuseplan.runtime import launchers, native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.host import NUMPY
from fuseplan.runtime.arrays.meta import Array
from fuseplan.runtime.binaries import binary
from fuseplan.runtime.devices import CPU, Device, target_of
from fuseplan.runtime.steps import Address, Step

# The error that a right result may show, relative to its own size plus the typical size.
TOLERANCES = {FLOAT16: 2.0**-9, BFLOAT16: 2.0**-6, FLOAT32: 2.0**-15, FLOAT64: 2.0**-42}
TOLERANCES |= {E4M3: 2.0**-3, E5M2: 2.0**-2, E8M0: 1.0}
CPU_L2_BYTES = 2 << 20
SWEEPS = 5  # they also keep the GPU busy while the host queues all that is timed
RANDOM_PERIOD = 262_139  # a prime, so that repeats line up with no row


@functools.cache
def _noise() -> NumPyArray:
    return np.random.default_rng(0).standard_normal(RANDOM_PERIOD)


def random_values(shape: Shape, dtype: DType, seed: int, scale: float = 1.0) -> NumPyArray:
    """Normal floats, or small integers. A large array repeats, which makes it quick to fill."""
    noise = np.roll(_noise(), 7919 * seed)[: int(np.prod(shape))] * scale
    noise = np.exp2(noise) if dtype is E8M0 else noise  # which has neither a sign nor a zero
    values = noise if dtype.is_float else noise > 0 if dtype is BOOL else np.abs(3 * noise)
    return np.resize(values.astype(dtype.numpy), shape)


def exact_values(count: int, dtype: DType, seed: int) -> NumPyArray:
    """Small multiples of 1/16. Their products add up to the same bits in any order, so right
    kernels agree even where the epilogue rounds, compares or divides."""
    noise = np.roll(_noise(), 7919 * seed)[:count]
    values = np.clip(np.rint(4 * noise), -8, 8) / 16 if dtype.is_float else np.abs(3 * noise) // 2
    values = np.exp2(np.sign(values)) if dtype is E8M0 else values
    return np.resize(values.astype(dtype.numpy), count)


def laid_out(values: npt.ArrayLike, shape: Shape, strides: Strides, dtype: DType) -> NumPyArray:
    array: NumPyArray = NUMPY.empty(shape, strides, dtype, CPU)[0]
    array[...] = values
    return array


def poisoned(shape: Shape, strides: Strides, dtype: DType) -> NumPyArray:
    return laid_out(np.nan if dtype.is_float else 101, shape, strides, dtype)


class Difference(NamedTuple):
    largest: float  # absolute
    agrees: bool


def compare(result: NumPyArray, expected: NumPyArray, tolerance: float) -> Difference:
    """Element by element. NaN and infinity must be in the same places."""
    if not tolerance:
        wrong = result != expected
        gap = np.abs(result[wrong].astype(float) - expected[wrong].astype(float))
        return Difference(float(gap.max(initial=0)), not gap.size)
    wide: npt.DTypeLike = np.float64 if max(result.itemsize, expected.itemsize) > 4 else np.float32
    with np.errstate(all="ignore"):
        got, wanted = result.astype(wide), expected.astype(wide)
        overflowed = np.isinf(got) & (got == expected.astype(result.dtype).astype(wide))
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted)) | overflowed
        gap = np.where(same, 0, np.abs(got - wanted))
        size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        allowed = tolerance * (size + size.sum(dtype=np.float64) / max(size.size, 1))
    underflow = 2.0**-24 if result.dtype == np.float16 else 0
    return Difference(float(gap.max(initial=0)), bool(np.all(gap <= allowed + underflow)))


def agree(result: NumPyArray, expected: NumPyArray, tolerance: float) -> bool:
    """As `compare`, for two flat arrays of one type whose bits are mostly equal."""
    unsigned = f"u{result.itemsize}"
    differing = np.flatnonzero(result.view(unsigned) != expected.view(unsigned))
    return compare(result[differing], expected[differing], tolerance).agrees


def private_arrays(graph: Graph, device: Device) -> dict[str, Array]:
    """Something to execute a graph on."""
    arrays: dict[str, Array] = dict.fromkeys(graph.scalars, 1)
    for seed, (name, port) in enumerate((graph.inputs | graph.outputs).items()):
        if name not in graph.constants:
            values = random_values(port.shape, port.dtype, seed)
            arrays[name] = laid_out(values, port.shape, port.strides, port.dtype)
    return on_device(arrays, device)


def on_device(values: Mapping[str, Array], device: Device) -> dict[str, Array]:
    return {
        k: adapters.from_numpy(v, device) if isinstance(v, np.ndarray) else v
        for k, v in values.items()
    }


class Stopwatch:
    """Times one run. It first sweeps the L2 cache, as a network's other layers do."""

    def __init__(self, device: Device, is_cold: bool = True) -> None:
        """Only a CPU can do without: a GPU's sweep also hides the time of the launch."""
        self._device = device
        if device == CPU:
            self._zeros = adapters.filled(2 * CPU_L2_BYTES * is_cold, 0, device)
            return
        from fuseplan.runtime.cuda import driver

        # By reading: lines that were written would have to be stored while the run is timed.
        blocks = 2 * driver.attribute(device.ordinal, "L2_CACHE_SIZE") // (16 * 1024)
        self._zeros = adapters.filled(16 * 1024 * blocks, 0, device)
        source = (Path(driver.__file__).parent / "sweep.cuh").read_text()
        code = {source: binary(source, target_of(device), counted=False)}
        step = Step("sweep", source, (Address(0),), blocks, 1024)
        self._sweep = launchers.load([step] * SWEEPS, code, device, 1).launch

    def seconds(self, run: Callable[..., object]) -> float:
        if self._device == CPU:
            self._zeros += 1
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        from fuseplan.runtime.cuda import driver

        before, after = (driver.Event(self._device.ordinal, timed=True) for _ in range(2))
        self._sweep(native.pack([self._zeros.address]), 0)
        before.record(0)
        run(0)
        after.record(0)
        return after.seconds_since(before)
