"""Runs plans on poisoned memory, and compares results element by element."""

import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import ml_dtypes
import mpmath
import numpy as np
import torch

import fuseplan as fp

TESTS = Path(__file__).parent
FLOATS = ("float16", "bfloat16", "float32", "float64")
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
SMALLEST = {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float32": 2.0**-149, "float64": 5e-324}
MARGIN = 256  # bytes of poison on both sides of every array
POISON = 0xFF  # NaN in every float type
VENDORS = ("cudnn", "cublaslt", "cub")
X86 = {
    "x86-64": "+sse2",
    "haswell": "+avx2,+fma,+f16c",
    "znver3": "+avx2,+fma,+f16c",
    "znver4": "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq",
    "skylake-avx512": "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq",
}
CHECKS_VENDORS = False  # set by --vendors
CHECKED = Counter()  # in the running test: the checks that had results, and those that had nothing


def python(program, **environment):
    """What a program prints in a fresh process."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, str(dtype), str(dtype)))


def normal(shape, dtype="float32", seed=0, scale=1.0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return np.asarray(values).astype(numpy_type(dtype))


def hard_angles():
    """At every exponent, float32 numbers that are all but multiples of pi / 2."""
    found = []
    with mpmath.workprec(300):
        for exponent in range(-23, 105):
            # The denominators of a continued fraction come closest.
            rest, before, last = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            while last < 2**24:
                found.append(float(last) * 2.0**exponent)
                before, last, rest = last, int(1 / rest) * last + before, mpmath.frac(1 / rest)
    return np.array([*sorted(found), *(-x for x in found)], np.float32)


def iota(*shape, dtype="float32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(numpy_type(dtype))


def exact(array):
    """As a PyTorch tensor of 64-bit floats, or of its own integers."""
    array = np.asarray(array)
    return torch.from_numpy(array.copy() if array.dtype.kind in "biu" else array.astype(np.float64))


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def column_major(array):
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


class Placed:
    """An array with any strides and alignment, on either device, in a field of poison."""

    def __init__(self, shape, strides, dtype, device, alignment=16, values=None):
        self.shape, self.dtype = tuple(shape), numpy_type(dtype)
        self.steps = tuple(stride * self.dtype.itemsize for stride in strides)
        spans = [max(size - 1, 0) * step for size, step in zip(shape, self.steps, strict=True)]
        below, above = -sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        self.start = -(-(MARGIN + below) // 64) * 64 + alignment % 16  # no better aligned than told
        size = self.start + above + MARGIN
        self.memory = torch.full((size,), POISON, dtype=torch.uint8)
        if values is not None:
            self._view(self.memory.numpy())[...] = values
        self.memory = self.memory.to(device)

    def _view(self, raw):
        return np.ndarray(self.shape, self.dtype, raw, self.start, self.steps)

    @property
    def array(self):
        """What to pass to a plan."""
        return self if self.memory.is_cuda else self._view(self.memory.numpy())

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.steps,
            "typestr": self.dtype.str,
            "data": (self.memory.data_ptr() + self.start, False),
        }

    def result(self):
        """Its values, once it is certain that nothing around or between them was written."""
        raw = self.memory.cpu().numpy().copy()
        values = self._view(raw).copy()
        self._view(raw).view(f"u{self.dtype.itemsize}")[...] = 256**self.dtype.itemsize - 1
        assert (raw == POISON).all(), "memory outside the array was written"
        return values


def place(port, device, values=None):
    return Placed(port.shape, port.strides, port.dtype, device, port.alignment, values)


def run(plan, graph, values, device):
    """A plan's outputs by name. Outputs and workspace start as poison."""
    arrays = {name: values[name] for name in graph.scalars}
    for name, port in graph.inputs.items():
        if name not in graph.constants:
            arrays[name] = place(port, device, values[name]).array
    outputs = {name: place(port, device) for name, port in graph.outputs.items()}
    workspace = Placed((plan.workspace_size,), (1,), "uint8", device)
    plan.execute(arrays | {name: out.array for name, out in outputs.items()}, workspace.array)
    workspace.result()
    return {name: out.result() for name, out in outputs.items()}


def trace(function, *arrays, **output_options):
    """The graph of a function of arrays and floats, and the values to run it on."""
    graph = fp.Graph()
    values = {f"x{i}": array for i, array in enumerate(arrays)}
    tensors = [
        graph.scalar(name) if isinstance(value, float) else graph.input_like(name, value)
        for name, value in values.items()
    ]
    results = function(*tensors)
    for i, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{i}", result, **output_options)
    return graph, values


def is_vendors(candidate):
    return any(part.split(".")[0] in VENDORS for part in candidate.name.split(" + "))


def candidates_of(graph, device, **filters):
    """All of ours; or with --vendors, one for each of their engines and each way to use it."""
    if not CHECKS_VENDORS:
        barred = [*VENDORS, *filters.pop("exclude_engines", ())]
        ours = graph.candidates(device, exclude_engines=barred, **filters)
        assert ours, "there is no candidate, so nothing would be checked"
        return ours
    found = {}
    for candidate in filter(is_vendors, graph.candidates(device, **filters)):
        found.setdefault(re.sub(r"_(?!rest)[a-z0-9]+=-?\d+", "", candidate.name), candidate)
    CHECKED["results" if found else "nothing"] += 1
    return list(found.values())


def first_of_each_engine(candidates):
    found = {}
    for candidate in candidates:
        engines = tuple(part.split("_")[0] for part in candidate.name.split(" + "))
        found.setdefault((engines, candidate.workspace_size > 0), candidate)
    return list(found.values())


def each_result(device, function, *arrays, kernels=None, every=False, filters=None, **options):
    """Yields (candidate's name, outputs) for each engine, or for `every` candidate."""
    graph, values = trace(function, *arrays, **options)
    is_finite = all(np.isfinite(np.asarray(x, float)).all() for x in arrays if CHECKS_VENDORS)
    allowed = {"allow": ["drops_nan"]} if CHECKS_VENDORS and is_finite else {}
    found = candidates_of(graph, device, **allowed | (filters or {}))
    for candidate in found if every or CHECKS_VENDORS else first_of_each_engine(found):
        plan = candidate.build()
        assert kernels in (None, len(plan.kernels)), plan.explain()
        yield candidate.name, list(run(plan, graph, values, device).values())


def assert_within(result, expected, bound=0.0, label=""):
    """Each element within its bound; NaN and infinity in the same places."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape, f"{label}: shape {result.shape}, not {expected.shape}"
    if result.dtype.kind in "biu":
        wrong = result != expected
    else:
        with np.errstate(all="ignore"):
            got, wanted = result.astype(np.float64), expected.astype(np.float64)
            rounded = wanted.astype(result.dtype).astype(np.float64)
            same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            same |= np.isinf(got) & (got == rounded)
            wrong = ~same & ~(np.isfinite(wanted) & (np.abs(got - wanted) <= np.asarray(bound)))
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{label}: {wrong.sum()} of {wrong.size} elements are wrong."
            f" At {at}: {result[at]}, not {expected[at]}"
        )


def rounding(expected, dtype, ulps=1):
    """The bound of a result that is right to so many units in the last place."""
    dtype = str(dtype)
    if dtype not in EPSILON:
        return 0.0
    with np.errstate(all="ignore"):
        binade = np.ldexp(1.0, np.frexp(np.asarray(expected, np.float64))[1] - 1)
    return ulps * np.maximum(
        np.where(np.asarray(expected) == 0, 0, binade) * EPSILON[dtype], SMALLEST[dtype]
    )


def check(device, function, arrays, expected, slack=0.0, ulps=1, **options):
    """Every engine gives `expected` (one array, or a tuple), to rounding plus `slack`."""
    wanted = [np.asarray(e) for e in (expected if isinstance(expected, tuple) else [expected])]
    for name, results in each_result(device, function, *arrays, **options):
        for result, values in zip(results, wanted, strict=True):
            assert_within(
                result, values, rounding(values, result.dtype, ulps) + np.asarray(slack), name
            )


def check_exactly(device, function, arrays, expected, **options):
    check(device, function, arrays, expected, ulps=0, **options)


def sum_slack(magnitudes, dtype):
    """What a sum may lose, given the sum of its terms' magnitudes. Inputs are exact."""
    return np.asarray(magnitudes) * 16 * EPSILON["float64" if dtype == "float64" else "float32"]
