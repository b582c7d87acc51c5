"""Saving, loading and showing plans. The files in fixtures/ stay for good."""

import hashlib
import json
import math
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import TESTS, assert_within, exact, iota, normal, python, run, trace

import fuseplan as fp
from fuseplan.frontends.cli.main import main
from fuseplan.planning import files, variants

FIXTURES = TESTS / "fixtures"


def layer(batch=6):
    g = fp.Graph()
    y = g.input("x", (batch, 16)) @ g.constant("w", iota(16, 8) / 64) * g.scalar("k")
    g.output("y", fp.softmax(y + fp.tanh(g.constant("b", iota(8)))))
    return g


def assert_is_layer(plan, device="cpu", batch=6):
    x = normal((batch, 16))
    expected = (exact(x) @ exact(iota(16, 8)) / 128 + exact(iota(8)).tanh()).softmax(-1)
    y = plan(x=torch.from_numpy(x).to(device), k=0.5)
    assert_within(y.cpu().numpy(), expected, 1e-5)


def rewritten(data, change=lambda index: None, blobs=lambda old: old):
    """The file with other contents, and a checksum to match."""
    start = files.HEAD.size + files.HEAD.unpack_from(data)[2]
    index = json.loads(data[files.HEAD.size : start])
    change(index)
    text = json.dumps(index).encode()
    body = files.HEAD.pack(files.MAGIC, 1, len(text)) + text + blobs(data[start:-32])
    return body + hashlib.sha256(body).digest()


def without_code(data):
    constants = 4 * (16 * 8 + 8)
    return rewritten(data, blobs=lambda old: old[:constants] + bytes(len(old) - constants))


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.quick
def test_a_plan_comes_back_as_it_was(device, trust, tmp_path):
    plan = layer().candidates(device, exclude=["tensor_core"])[2].build()
    plan.save(tmp_path / "p.plan")
    loaded = fp.load(tmp_path / "p.plan", trust=trust)
    assert (loaded.kernels, loaded.explain()) == (plan.kernels, plan.explain())
    assert loaded.to_bytes() == plan.to_bytes()
    assert_is_layer(loaded, device)


def test_a_fresh_process_serves_every_batch_with_no_compile(device, tmp_path):
    layer(fp.Dim("batch", max=256)).build(device).save(tmp_path / "p.plan")
    program = f"""
        import numpy as np, fuseplan as fp
        from fuseplan.planning.trials import on_device
        from fuseplan.runtime import devices
        from fuseplan.runtime.arrays.adapters import to_numpy
        plan = fp.load({str(tmp_path / "p.plan")!r}, trust=True)
        row = np.exp(np.tanh(np.arange(8)))
        for n in range(1, 257):
            y = plan(on_device(dict(x=np.ones((n, 16), "f"), k=0), devices.resolve({device!r})[1]))
            assert np.allclose(to_numpy("y", y), np.tile(row / row.sum(), (n, 1)))
        print(fp.stats().compiles)
    """
    assert python(program, FUSEPLAN_CACHE_DIR=tmp_path / "cache") == "0\n"
    assert not (tmp_path / "cache").exists()


def test_a_trusted_file_is_planned_only_for_the_sizes_that_come(monkeypatch):
    built = layer(fp.Dim("batch", max=256)).build("cpu")
    data, x, fusions = built.to_bytes(), normal((5, 16)), []
    expected = built(x=x, k=1.0)
    fused = variants.fused
    monkeypatch.setattr(variants, "fused", lambda graph: fusions.append(graph) or fused(graph))
    plan = fp.Plan.from_bytes(data, trust=True)
    assert (plan.workspace_size, len(fusions)) == (built.workspace_size, 0)
    assert (plan(x=x, k=1.0) == expected).all() and len(fusions) == 1
    assert (plan.kernels, plan.to_bytes()) == (built.kernels, data)


def test_stored_code_does_not_run_without_trust(device):
    assert_is_layer(fp.Plan.from_bytes(without_code(layer().build(device).to_bytes())), device)
    with pytest.raises(fp.PlanFileError, match="True or False"):
        fp.Plan.from_bytes(layer().build(device).to_bytes(), trust="no")


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["target"].update(triple="aarch64-unknown-linux-gnu"),
        lambda index: index["target"].update(features="+future"),
        lambda index: index.update(binaries={k[::-1]: v for k, v in index["binaries"].items()}),
        lambda index: index.update(binaries={}, choices=["cpu.gone"]),
    ],
)
def test_code_for_another_processor_or_release_is_rebuilt(change):
    data = rewritten(without_code(layer(fp.Dim("n", 9)).build("cpu").to_bytes()), change)
    assert_is_layer(fp.Plan.from_bytes(data, trust=True))


def test_a_plan_for_a_gpu_is_built_anywhere_and_runs_anywhere(device):
    pytest.importorskip("cuda.bindings")
    data = layer().build("sm_80", engines=["cuda"]).to_bytes()
    assert_is_layer(fp.Plan.from_bytes(data, trust=True, device=device), device)
    assert "sm_80" in repr(fp.Plan.from_bytes(data, trust=True, device="sm_80"))
    here = "cuda" if torch.cuda.is_available() else "cpu"
    assert_is_layer(fp.Plan.from_bytes(layer().build("sm_90").to_bytes(), trust=True), here)


def test_no_field_is_lost(tmp_path):
    g = fp.Graph()
    g.output("y", g.input("x", (3,), "float64", alignment=8) * 0.1)
    g.build("cpu").save(tmp_path / "0.plan")
    python(f"import fuseplan; fuseplan.load('{tmp_path}/0.plan').save('{tmp_path}/1.plan')")
    plan = fp.load(tmp_path / "1.plan", trust=True)
    assert fp.Graph.to_json(plan._graph) == g.to_json()
    assert run(plan, g, {"x": [1, -2, -math.inf]}, "cpu")["y"].tolist() == [0.1, -0.2, -math.inf]


def test_every_cut_and_every_changed_byte_is_noticed():
    data = trace(fp.relu, iota(4))[0].build("cpu").to_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(fp.PlanFileError):
                fp.Plan.from_bytes(damaged, trust=True)
    with pytest.raises(fp.PlanFileError, match=r"format version 2.*upgrade"):
        fp.Plan.from_bytes(data[:8] + b"\2" + data[9:])


@pytest.mark.parametrize("key", ["graph", "constants", "target", "filters", "sizes", "binaries"])
@pytest.mark.parametrize("value", [7, "text", [[1]], {"a": 1}])
def test_a_senseless_index_is_refused(key, value):
    data = layer(fp.Dim("n", 2)).build("cpu").to_bytes()
    with pytest.raises(fp.PlanFileError):
        fp.Plan.from_bytes(rewritten(data, lambda index: index.update({key: value})))


def test_file_errors_name_the_file(tmp_path):
    with pytest.raises(fp.PlanFileError, match=r"cannot read .*missing\.plan"):
        fp.load(tmp_path / "missing.plan")
    with pytest.raises(fp.PlanFileError, match=r"graph-1\.json: this is not a plan file"):
        fp.load(FIXTURES / "graph-1.json")
    with pytest.raises(fp.PlanFileError, match="cannot write"):
        layer().build("cpu").save(tmp_path / "no" / "p.plan")


@pytest.mark.parametrize("name", ["graph-1.json", "cpu-1.plan", "sm_90-1.plan"])
def test_files_of_format_1_open(device, name):
    if name.endswith(".json"):
        plan = fp.Graph.from_json((FIXTURES / name).read_bytes()).build(device)
    else:
        plan = fp.load(FIXTURES / name, trust=True, device=device)
    x = normal((3, 2, 9, 9))
    y, at = plan(x=torch.from_numpy(x).to(device, memory_format=torch.channels_last), k=0.25)
    features = F.conv2d(exact(x), exact(iota(4, 2, 3, 3)) / 64 - 0.5, padding=1)
    pooled, indices = F.max_pool2d(F.gelu(features * 0.25), 2, return_indices=True)
    assert_within(y.cpu().numpy(), pooled[:, 1:, ::2].flatten(1) / 3, 1e-3)
    assert (y.dtype, at.tolist()) == (torch.float16, indices.tolist())


# Seeing a plan


def test_explain_tells_what_fused_and_why_it_was_cut():
    text = layer().build("cpu").explain()
    assert "folded once: tanh" in text and "nodes: matmul, multiply, add" in text
    assert "cut: it reads a result of kernel 0" in text


def test_the_picture_outlines_each_kernel_and_holds_names_as_text(tmp_path):
    g, name = fp.Graph(), '<b a="1">&\0'
    x = g.input(name, (fp.Dim("n", 4), 4))
    g.output("y", fp.softmax(x @ x.T, 0) @ x)
    plan = g.build("cpu")
    plan.draw(tmp_path / "p.svg")
    root = ElementTree.parse(tmp_path / "p.svg").getroot()
    texts = [item.text for item in root.iter("{http://www.w3.org/2000/svg}text")]
    assert {'<b a="1">&�', "float32 n×4", "softmax", "y"} <= set(texts)
    assert sum(text.startswith("kernel") for text in texts) == len(root[1]) == 3
    assert plan._repr_svg_() == (tmp_path / "p.svg").read_text(encoding="utf-8")


# The command line


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("g.json").write_text(layer(fp.Dim("batch", 12)).to_json())

    def call(text, status=0):
        assert main(shlex.split(text)) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


def test_build_then_run_and_inspect_either_file(device, command):
    assert "kernel 1" in command(f"build g.json -o g.plan --device {device} --tune")
    np.savez("in.npz", x=normal((5, 16)), k=2.0)
    for file in (f"g.json --device {device}", "g.plan", "g.plan --trust"):
        facts = json.loads(command(f"run {file} --inputs in.npz --json"))
        assert (facts["verified"], facts["output_dims"]) == (True, [5, 8])
        assert facts["device"].startswith(device)
    assert json.loads(command("run g.plan --json"))["output_dims"] == [12, 8]

    before = fp.stats()
    for file in ("g.json", "g.plan"):
        assert "input x: float32 batch×16" in command(f"inspect {file} --svg g.svg")
        assert command(f"inspect {file} --svg").strip() == Path("g.svg").read_text(encoding="utf-8")
    assert fp.stats() == before
    assert "choices are made" in command("run g.plan -engine_index 0", status=2)
    Path("g.plan").write_bytes(Path("g.plan").read_bytes()[:-1])
    assert "cut short" in command("run g.plan", status=2)


def test_building_for_a_target(command):
    pytest.importorskip("cuda.bindings")
    command("build g.json -o g.plan --device sm_90")
    assert "cuda sm_90" in command("inspect g.plan")
    assert "target to plan for" in command("build g.json -o g.plan --device sm_90 --tune", status=2)


def test_listing_engines_with_their_times(device, command):
    text = command(f"reduce -input 64,4096 --device {device} --list-engines --tune")
    assert f"left out, {device}.map" in text
    assert f"{device}.reduce" in text.partition("measured")[2]


def test_cache_and_doctor(command, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEPLAN_CACHE_DIR", str(tmp_path / "cache"))
    command("matmul --device cpu --tune")
    Path("cache/notes.txt").touch()
    assert "tuning       1 entries" in command("cache info")
    assert command("cache clear").count(" 0 entries") == 2 and Path("cache/notes.txt").exists()
    report = command("doctor")
    assert all(word in report for word in ("cpu", "cuda", "LLVM", "NVRTC", "torch", "cache"))
