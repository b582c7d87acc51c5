"""cuTENSOR: on a GPU where its library is; and anywhere, against what its header promises."""

import contextlib
import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_within, normal, numpy_type, rounding, run, sum_slack, trace

import fuseplan as fp
from fuseplan.engines.vendor import heads
from fuseplan.engines.vendor.cutensor import CuTensor
from fuseplan.fusion.work import split
from fuseplan.planning.filters import Filters
from fuseplan.runtime import devices
from fuseplan.runtime.vendor import cutensor

CASES = [
    ("sum", (0, 2), "float32"),
    ("sum", None, "float64"),
    ("max", 1, "float16"),
    ("min", 0, "bfloat16"),
    ("prod", 2, "float32"),
]
CALLS = """
    create create_tensor_descriptor create_reduction create_plan_preference create_plan reduce
    estimate_workspace_size plan_get_attribute destroy_plan destroy_plan_preference
    destroy_tensor_descriptor destroy_operation_descriptor
"""


def case(combiner, axis, dtype, finish=lambda y: y):
    x = normal((12, 40, 9), dtype)[:, ::2, 1:]
    exact = getattr(np, combiner)(x.astype("float64"), axis)
    slack = sum_slack(np.abs(x.astype("float64")).sum(axis), dtype) + rounding(exact, dtype, 8)
    return *trace(lambda x: finish(getattr(fp, combiner)(x, axis)), x), finish(exact), slack


@pytest.fixture
def bindings():
    return pytest.importorskip("nvmath.bindings.cutensor")


def parameters_of(function):
    return re.findall(r"(\w+)[,)]", function.__doc__.partition("\n")[0])


class StandIn:
    """Takes the bindings' parameters, demands what cutensor.h does, and computes on the host."""

    WORKSPACE = 1000

    def __init__(self, bindings):
        self._bindings, self._objects = bindings, [None]
        self.ComputeDesc = SimpleNamespace(COMPUTE_32F=lambda: "f4", COMPUTE_64F=lambda: "f8")

    def __getattr__(self, name):
        if name not in CALLS.split():
            return getattr(self._bindings, name)

        def call(*args):
            names = parameters_of(getattr(self._bindings, name))
            given = SimpleNamespace(**dict(zip(names, args, strict=True)))
            self._objects.append(given)
            known = vars(StandIn).get(f"_{name}")
            return known(self, given) if known else len(self._objects) - 1

        return call

    def _estimate_workspace_size(self, given):
        return 2 * self.WORKSPACE

    def _plan_get_attribute(self, given):
        assert given.size_in_bytes == 8
        ctypes.c_uint64.from_address(given.buf).value = self.WORKSPACE

    def _array(self, descriptor, address):
        x = self._objects[descriptor]
        dtype = numpy_type({0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}[x.data_type])
        assert x.num_modes == len(x.extent) and min([*x.extent, *x.stride, 1]) > 0
        assert address % x.alignment_requirement == 0
        memory = (ctypes.c_char * (1 << 20)).from_address(address)
        return np.ndarray(x.extent, dtype, memory, 0, [n * dtype.itemsize for n in x.stride])

    def _reduce(self, given):
        plan, words = self._objects[given.plan], self._bindings.Operator
        op = self._objects[plan.desc]
        a, d = self._array(op.desc_a, given.a), self._array(op.desc_d, given.d)
        assert (op.desc_c, op.mode_c, op.op_a, op.op_c) == (op.desc_d, op.mode_d, 1, 1)
        assert a.dtype == d.dtype and op.desc_compute == f"f{max(a.itemsize, 4)}"
        assert min(given.workspace_size, plan.workspace_size_limit) >= self.WORKSPACE
        assert given.workspace % 256 == 0
        scalar = np.ctypeslib.as_ctypes_type(op.desc_compute).from_address
        assert (scalar(given.alpha).value, scalar(given.beta).value) == (1, 0)
        folds = {words.OP_ADD: np.sum, words.OP_MUL: np.prod, words.OP_MAX: np.max}
        fold = (folds | {words.OP_MIN: np.min})[op.op_reduce]
        kept = [op.mode_a.index(mode) for mode in op.mode_d]
        turned = np.moveaxis(a, kept, range(len(kept))).astype("float64")
        d[...] = fold(turned.reshape(*d.shape, -1), -1)


@pytest.mark.parametrize("combiner, axis, dtype", CASES)
def test_its_calls_mean_the_reduction(bindings, monkeypatch, combiner, axis, dtype):
    stand_in = StandIn(bindings)
    monkeypatch.setattr(cutensor, "_bindings", lambda: stand_in)
    monkeypatch.setattr(cutensor, "_using", lambda ordinal: contextlib.nullcontext(1))
    monkeypatch.setattr(heads, "ordinal_of", lambda target: 0)
    graph, values, expected, slack = case(combiner, axis, dtype)
    problem, target = split(graph).tasks[0].alternatives[0].main, devices.resolve("sm_90")[0]
    (config,) = CuTensor().configs(problem, target)
    (step,) = CuTensor().steps(problem, config, target, 2)
    arrays = [values["x0"], np.empty(expected.shape, numpy_type(dtype)), np.empty(2000, "uint8")]
    words = [arrays[slot].ctypes.data + offset for slot, offset in step.arguments]
    step.library(step.source, devices.CPU).bind(words)(0)
    assert_within(arrays[1], expected, slack)
    assert ("drops_nan" in config.notes) == (combiner in ("max", "min"))


def test_the_bindings_are_the_headers(bindings):
    folder = Path(next(iter(pytest.importorskip("cutensor").__path__)), "include")
    header = (folder / "cutensor.h").read_text() + (folder / "cutensor" / "types.h").read_text()
    for name in CALLS.split():
        pattern = rf"cutensorStatus_t cutensor{name.title().replace('_', '')}\((.*?)\);"
        declared = re.search(pattern, header, re.DOTALL)[1].count(",") + 1
        gives = name.startswith(("create", "estimate"))  # through a pointer
        assert len(parameters_of(getattr(bindings, name))) == declared - gives
    for word in (*cutensor.OPERATORS.values(), "OP_IDENTITY"):
        assert f"CUTENSOR_{word} = {bindings.Operator[word].value}," in header


def test_it_is_off_unless_it_is_named():
    def reason(**filters):
        return Filters.parse(filters).bars_engine(CuTensor())

    assert "it is off unless" in reason() and "it is off unless" in reason(engines=["cuda", "cub"])
    assert reason(engines=["cuda", "cutensor"]) is reason(engines="cutensor.reduce") is None


@pytest.fixture
def library(gpu):
    try:
        cutensor.version()
    except fp.DeviceError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y * 2 + 1], ids=["bare", "with a rest"])
@pytest.mark.parametrize("combiner, axis, dtype", CASES)
def test_its_results(library, combiner, axis, dtype, finish):
    graph, values, expected, slack = case(combiner, axis, dtype, finish)
    allowed = ["drops_nan", "reduced_precision_reduction"]
    for options in ({"engines": ["cutensor"]}, {"engines": ["cutensor", "cuda"], "tune": True}):
        plan = graph.build("cuda", allow=allowed, **options)
        assert options.get("tune") or plan.kernels[0].engine == "cutensor.reduce"
        bound = 2 * slack + rounding(expected, dtype)
        assert_within(run(plan, graph, values, "cuda")["y0"], expected, bound)
