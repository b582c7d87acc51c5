"""cuDNN, cuBLASLt and CUB. `--vendors` also runs the other files' checks of results on them."""

import functools
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attention_reference import assert_close, attention, operands
from commands import SIZES
from support import (
    VENDORS,
    assert_within,
    channels_last,
    exact,
    is_vendors,
    normal,
    python,
    rounding,
    run,
    trace,
)

import fuseplan as fp
from fuseplan.engines.contract import NUMERIC_NOTES, Engine, register, vendors_for
from fuseplan.engines.vendor import cudnn_graphs
from fuseplan.frontends.cli import flags, problems
from fuseplan.frontends.cli.main import main
from fuseplan.fusion.work import split
from fuseplan.planning import ranking
from fuseplan.runtime import devices
from fuseplan.runtime.binaries import binary
from fuseplan.runtime.vendor import cudnn_backend
from fuseplan.runtime.vendor.cudnn_backend import Descriptor
from fuseplan.runtime.vendor.cudnn_constants import KINDS, TYPES, WORDS

ROUGH = ["reduced_precision_reduction", "drops_nan", "nondeterministic"]


@pytest.fixture
def header():
    package = pytest.importorskip("nvidia.cudnn")
    return (Path(next(iter(package.__path__))) / "include" / "cudnn_graph_v9.h").read_text()


def test_every_constant_is_the_headers(header):
    pairs = re.findall(r"CUDNN_(\w+)\s+(?:CUDNN_DEPRECATED_ENUM\s*)?=\s*(\d+)", header)
    ours = {f"TYPE_{name}": number for name, number in TYPES.items()}
    ours |= {word: number for words in WORDS.values() for word, number in words.items()}
    for kind, (number, attributes) in KINDS.items():
        ours[f"BACKEND_{kind}_DESCRIPTOR"] = number
        prefix = f"ATTR_{kind.replace('BACKWARD', 'BWD')}_"
        ours |= {prefix + name.upper(): number for name, number in attributes.items()}
    assert ours == {name: int(number) for name, number in pairs if name in ours}


def test_descriptors_take_and_give_python_values(header):
    given = {"unique_id": 7, "data_type": "DATA_HALF", "byte_alignment": 16, "is_virtual": True}
    tensor = Descriptor("TENSOR", dimensions=[2, 3, 4], strides=[12, 4, 1], **given)
    assert tensor.one("unique_id", int) == 7 and tensor.one("is_virtual", bool) is True
    assert tensor.one("data_type", "DATA_TYPE") == "DATA_HALF"
    assert tensor.some("dimensions", int, 8) == [2, 3, 4]
    with pytest.raises(fp.DeviceError, match=r"cuDNN reports CUDNN_STATUS_BAD_PARAM\w*: ."):
        Descriptor("TENSOR", dimensions=[2, 3, 4], strides=[1], **given)


@pytest.mark.parametrize("dtype, axis", [("bfloat16", -1), ("float64", None)])
def test_cub_compiles(header, dtype, axis):
    graph, _ = trace(lambda x: fp.max(x, axis) + 1, normal((300, 301), dtype))
    (problem,), target = split(graph).tasks[0].alternatives[0].problems, devices.resolve("sm_90")[0]
    cub = next(vendor for vendor in vendors_for("cuda") if vendor.name == "cub")
    steps = cub.steps(problem, cub.configs(problem, target)[0], target, 9)
    assert {binary(step.source, target)[:4] for step in steps} == {b"\x7fELF"}


def test_a_target_with_no_gpu_and_doctor_give_reasons(capsys):
    graph, _ = trace(fp.matmul, normal((64, 64)), normal((64, 64)))
    assert "left out, cudnn: it needs a GPU" in graph.explain("sm_90")
    with pytest.raises(fp.UnsupportedError, match="cublaslt: it needs a GPU"):
        graph.check_support("sm_90", engines=["cublaslt"])
    assert main(["doctor"]) == 0
    assert set(VENDORS) <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}


def test_an_engine_needs_a_free_name():
    class Twin(Engine):
        name, device, configs, steps = "cpu.gemm", "cpu", None, None

    with pytest.raises(fp.UnsupportedError, match=r"'cpu\.gemm' already"):
        register(Twin())
    with pytest.raises(fp.UnsupportedError, match="takes an Engine"):
        register(Twin)


def layer(x, w, b):
    return fp.relu(fp.conv(x, w, padding=1) + b.reshape(-1, 1, 1))


def convolution(dtype="float16"):
    x, w = normal((2, 32, 14, 15), dtype), normal((64, 32, 3, 3), dtype, scale=0.06)
    return trace(layer, channels_last(x), channels_last(w), normal((64,), dtype))


def product(dtype="float16", activation=fp.relu):
    a, b = normal((136, 264), dtype), normal((264, 72), dtype, scale=0.06)
    return trace(lambda a, b, c: activation(a @ b + c), a, b, normal((72,), dtype))


GRAPHS = {
    "convolution": convolution,
    "matmul": product,
    "gelu": lambda dtype: product(dtype, lambda x: fp.gelu(x, "tanh")),
    "bare convolution": lambda dtype: trace(fp.conv, *list(convolution(dtype)[1].values())[:2]),
    "data gradient": lambda dtype: trace(
        lambda dy, w: fp.conv_dgrad(dy, w, (2, 16, 29, 31), stride=2),
        convolution(dtype)[1]["x0"],
        channels_last(normal((32, 16, 3, 3), dtype, scale=0.1)),
    ),
    "filter gradient": lambda dtype: trace(
        lambda x, dy: fp.conv_wgrad(x, dy, (32, 32, 3, 3), padding=1),
        convolution(dtype)[1]["x0"],
        channels_last(normal((2, 32, 14, 15), dtype, seed=1, scale=0.05)),
    ),
    "max pool": lambda dtype: trace(lambda x: fp.max_pool(x, 3, 2, 1), convolution(dtype)[1]["x0"]),
    "max": lambda dtype: trace(lambda x: fp.max(x, -1), normal((64, 5000), dtype)),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", GRAPHS)
def test_every_config_is_as_good_as_its_notes_say(gpu, name, dtype):
    graph, values = GRAPHS[name](dtype)
    tainted = values | {"x0": values["x0"].copy("K")}
    tainted["x0"][(1,) * tainted["x0"].ndim] = np.nan
    expected, with_nan = (fp.reference(graph, each)["y0"] for each in (values, tainted))

    found = list(filter(is_vendors, graph.candidates("cuda", allow=NUMERIC_NOTES)))
    assert found
    faults = {}  # the first of each engine
    for candidate in found:
        notes, engine = candidate.notes, candidate.name.split("_")[0]
        is_rough = notes & {"tf32", "reduced_precision_reduction", "winograd", "fft"}
        bound = rounding(expected, dtype) + (2e-2 if is_rough else 2e-5)
        try:
            plan = candidate.build()
            assert_within(run(plan, graph, values, "cuda")["y0"], expected, bound)
            if not notes & {"drops_nan", "winograd", "fft"}:
                assert_within(run(plan, graph, tainted, "cuda")["y0"], with_nan, bound, "NaN")
        except (AssertionError, fp.DeviceError) as error:
            faults.setdefault(engine, f"{candidate.name}: {error}")
    assert not faults, "\n".join(faults.values())


def weighted_sum(x, count):
    """Two operations for each of its branches, less one."""
    return functools.reduce(fp.add, (x * (branch + 2) for branch in range(count)))


@pytest.mark.parametrize(
    "function, sizes",
    [
        (lambda a: weighted_sum(a, 8), [15]),
        (lambda a: weighted_sum(a, 9), []),
        (lambda a: weighted_sum(a @ a, 8), [16, 1]),
        (lambda a: weighted_sum(a @ a, 9), [1]),
    ],
)
def test_cudnn_is_offered_no_large_graph(function, sizes):
    (task,) = split(trace(function, normal((64, 64)))[0]).tasks
    assert [
        len(graph.operations) for graph in cudnn_graphs.graphs(task.alternatives[0].main)
    ] == sizes


@pytest.mark.parametrize("count", [8, 40])
def test_cudnn_runs_a_matmul_with_many_branches(gpu, count):
    a = normal((64, 64)).round()
    graph, values = trace(lambda a, b: weighted_sum(a @ b, count), a, a)
    found = graph.candidates("cuda", engines=["cudnn"], allow=["tf32"])
    assert found
    for candidate in found:
        y = run(candidate.build(), graph, values, "cuda")["y0"]
        assert_within(y, a @ a * sum(range(2, count + 2)), label=candidate.name)


@pytest.mark.parametrize("data_type, data_format", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    "command, index", [(command, index) for command in SIZES for index in flags.GRAPHS[command]]
)
def test_each_graph_index_lists_and_runs_cudnn(gpu, facts, command, index, data_type, data_format):
    line = (
        f"{command} {SIZES[command]} -graph_index {index} -data_type {data_type}"
        f" -data_format {data_format} --device cuda --allow {','.join(['tf32', *ROUGH])}"
    )
    graph = getattr(problems, command)(flags.parse(line.split())).graph
    found = graph.candidates("cuda", allow=["tf32", *ROUGH])
    ranks = [each.rank for each in found if each.name.startswith("cudnn.eng")]
    assert bool(ranks) == (index != 203)  # cuDNN cannot read max_pool's indices
    if ranks:
        assert facts(f"{line} -engine_index {ranks[0]}")["engine"].startswith("cudnn.eng")


def test_filters_name_an_engine_of_cudnn(gpu):
    graph, _ = convolution()
    names = [each.name for each in graph.candidates("cuda", engines=["cudnn"], allow=ROUGH)]
    assert all(re.fullmatch(r"cudnn\.eng\d+(_k\d+=-?\d+)*(_rest=\d+)?", name) for name in names)
    engine = names[0].split("_")[0]
    left = graph.candidates("cuda", engines=["cudnn"], exclude_engines=[engine], allow=ROUGH)
    assert [each.name for each in left] == [n for n in names if n.split("_")[0] != engine]


def test_libraries_are_loaded_only_when_needed(gpu):
    program = """
        import fuseplan as fp
        g = fp.Graph()
        g.output("y", g.input("a", (2048, 2048), "{}") @ g.input("b", (2048, 2048), "{}"))
        def loaded():
            maps = open("/proc/self/maps").read()
            return [name for name in ("libcudnn", "libcublasLt") if name in maps]
        g.check_support("cuda", max_workspace=1 << 30)
        print(loaded(), g.build("cuda").kernels[0].engine.split(".")[0], loaded())
    """
    is_hopper = devices.resolve("cuda")[0].arch == "sm_90"
    asked = "[] cublaslt ['libcublasLt']\n"
    assert python(program.format("float16", "float16")) == ("[] cuda []\n" if is_hopper else asked)
    assert python(program.format("float32", "float32")) == asked


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.quick
def test_a_saved_plan_needs_no_library(gpu, vendor, monkeypatch):
    graph, values = GRAPHS["max" if vendor == "cub" else "matmul"]("float16")
    plan = next(c for c in graph.candidates("cuda") if c.name.startswith(f"{vendor}.")).build()
    expected = run(plan, graph, values, "cuda")["y0"]
    again = fp.Plan.from_bytes(plan.to_bytes(), trust=True)
    assert again.kernels[0].engine == plan.kernels[0].engine
    assert_within(run(again, graph, values, "cuda")["y0"], expected)

    def missing(*arguments):
        raise fp.DeviceError("it was not found.")

    engine = next(each for each in vendors_for("cuda") if each.name == vendor)
    monkeypatch.setattr(type(engine), "configs", missing)
    monkeypatch.setattr(ranking, "_rank", ranking._rank.__wrapped__)
    assert f"left out, {vendor}: it was not found" in graph.explain("cuda")
    without = fp.Plan.from_bytes(plan.to_bytes())
    assert without.kernels[0].engine.startswith("cuda.")
    assert_within(run(without, graph, values, "cuda")["y0"], expected, 4e-3)


def test_an_old_cudnn_is_refused(header, monkeypatch):
    monkeypatch.setattr(cudnn_backend, "OLDEST", 99999)
    with pytest.raises(fp.DeviceError, match=r"is not 9\.2 or a later 9.*pip install"):
        cudnn_backend.library.__wrapped__()


@pytest.mark.parametrize("vendor", ["cudnn", "cublaslt"])
@pytest.mark.quick
def test_threads_streams_and_graph_capture(gpu, vendor):
    graph, values = product()
    plan, wrong = graph.build("cuda", engines=[vendor]), []
    a, b, c = (torch.from_numpy(x).cuda() for x in values.values())

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            mine = a * scale
            expected = F.relu(mine.float() @ b.float() + c)
            results = [plan(x0=mine, x1=b, x2=c) for _ in range(50)]
            wrong.append(any(not torch.allclose(y.float(), expected, 2e-3, 1e-2) for y in results))

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(1, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 6

    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        y = plan(x0=a, x1=b, x2=c)
    a.zero_()
    captured.replay()
    assert torch.equal(y, c.relu().expand_as(y))


def test_a_tuned_plan_is_right_with_every_note_allowed(gpu):
    graph, values = convolution()
    y = run(graph.build("cuda", tune=True, allow=ROUGH), graph, values, "cuda")["y0"]
    x, w, b = map(exact, values.values())
    assert_within(y, F.relu(F.conv2d(x, w, b, padding=1)), 1e-2)


@pytest.mark.parametrize("causal", [False, True])
def test_cudnns_attention(header, device, causal):
    qkv = operands("bfloat16", 2, 4, 2, 150, 200, 64)
    graph, values = trace(lambda *qkv: fp.attention(*qkv, causal=causal, return_lse=True), *qkv)
    (chain,) = cudnn_graphs.graphs(split(graph).tasks[0].alternatives[-1].main)
    assert len(cudnn_backend.described(chain.operations)) == 10 + 4 * causal
    if device == "cuda":
        plan = graph.build(device, engines=["cudnn", "cuda.map"], allow=["drops_nan"])
        y, lse = run(plan, graph, values, device).values()
        expected = attention(*map(exact, qkv), causal=causal)
        assert_close(y, expected[0], "bfloat16", "y")
        assert_within(lse, expected[1], 1e-4)
