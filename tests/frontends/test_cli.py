import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
from commands import CONV, MATMUL, SIZES
from support import iota, trace

import fuseplan as fp
from fuseplan.frontends.cli.files import read_arrays, write_arrays
from fuseplan.frontends.cli.flags import GRAPHS
from fuseplan.frontends.cli.main import main


def test_the_two_commands_of_the_readme(device, facts):
    conv = facts(f"{CONV} --device {device}")
    assert (conv["graph_name"], conv["kernels"]) == ("ConvBiasEluGraph", 1)
    assert (conv["output_dims"], conv["output_strides"]) == (
        [8, 32, 128, 128],
        [524288, 1, 4096, 32],
    )
    matmul = facts(f"{MATMUL} --device {device}")
    assert (matmul["graph_name"], matmul["output_dims"]) == ("MatMulBiasGeluExactGraph", [1, 8, 32])
    assert matmul["engine"].startswith(device)
    plain = facts(f"matmul -a 8,16 -b 16,32 --graph matmul --device {device}")
    assert (plain["graph_name"], plain["output_dims"]) == ("MatMulGraph", [8, 32])


@pytest.mark.parametrize("data_type", [0, 1])
@pytest.mark.parametrize("data_format", [0, 1])
@pytest.mark.parametrize(
    "command, index", [(command, index) for command in GRAPHS for index in GRAPHS[command]]
)
def test_every_graph_is_one_verified_kernel(
    device, facts, command, index, data_type, data_format, monkeypatch
):
    monkeypatch.setattr("fuseplan.frontends.cli.report.TIMING_SECONDS", 0)
    found = facts(
        f"{command} {SIZES[command]} -graph_index {index}"
        f" -data_type {data_type} -data_format {data_format} --device {device}"
    )
    assert (found["graph_name"], found["kernels"]) == (GRAPHS[command][index] + "Graph", 1)


def test_readable_flags(facts):
    found = facts(
        "conv --input 1x8x9x9 --filter '4, 8, 3, 3' --graph conv-bias-elu"
        " --dtype BF16 --layout NCHW --stride 2,1 --output 1,4,5,9"
    )
    assert (found["output_strides"], found["outputs"]["y"]["dtype"]) == (
        [180, 45, 9, 1],
        "bfloat16",
    )


def test_transposing_swaps_the_strides(facts):
    found = facts("matmul -a 1,8,16 -b 1,16,32 -transpose_a 1 -transpose_b 1")
    assert [found["inputs"][name]["strides"] for name in "ab"] == [[128, 1, 8], [512, 1, 16]]
    assert found["output_strides"] == [256, 32, 1]


@pytest.mark.parametrize("op", ["sum", "prod", "var", "argmax", "any"])
def test_reduce(device, facts, op):
    assert facts(f"reduce -input 40,50,60 --axis 0,2 --op {op} --device {device}")[
        "output_dims"
    ] == [50]


def test_the_text_report(capsys):
    assert main(shlex.split(MATMUL)) == 0
    text = capsys.readouterr().out
    assert all(
        word in text
        for word in ("MatMulBiasGeluExactGraph", "128,16,1", "float16", "verified", "GFLOP/s")
    )


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_run_reads_and_writes_files(device, facts, tmp_path, suffix, dtype):
    x = iota(3, 4, dtype=dtype)
    graph, _ = trace(lambda x, k: fp.relu(x - k), x.T, 0.0)
    (tmp_path / "g.json").write_text(graph.to_json(), encoding="utf-16")
    write_arrays(f"{tmp_path}/in{suffix}", {"x0": x.T, "x1": np.array(2.0)})
    facts(f"run {tmp_path}/g.json --device {device}")
    files = f"--inputs {tmp_path}/in{suffix} --outputs {tmp_path}/out{suffix}"
    facts(f"run {tmp_path}/g.json {files} --device {device}")
    y = read_arrays(f"{tmp_path}/out{suffix}")["y0"]
    assert y.dtype == x.dtype and (y.astype(float) == np.maximum(x.T.astype(float) - 2, 0)).all()


def test_run_reads_and_writes_narrow_types(facts, tmp_path):
    import safetensors.torch
    import torch

    g = fp.Graph()
    w = fp.unpack(g.input("w", (2, 2), "uint8"), "float4_e2m1fn")
    g.output("y", fp.dequantize(w, g.input("s", (2, 1), "float8_e8m0fnu")), "float8_e4m3fn")
    (tmp_path / "g.json").write_text(g.to_json())
    w = torch.tensor([[0xF2, 0x01]] * 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    s = torch.tensor([[2.0], [128.0]]).to(torch.float8_e8m0fnu)
    safetensors.torch.save_file({"w": w, "s": s}, tmp_path / "in.safetensors")
    files = f"--inputs {tmp_path}/in.safetensors --outputs {tmp_path}/out.safetensors"
    facts(f"run {tmp_path}/g.json {files} --device cpu")
    y = safetensors.torch.load_file(tmp_path / "out.safetensors")["y"]
    assert y.dtype == torch.float8_e4m3fn and y.tolist() == [[2, -12, 1, 0], [128, -448, 64, 0]]


@pytest.fixture
def run_on(tmp_path, monkeypatch, capsys):
    """Doubles the array "x" of a file. Gives the status, the result and what was complained of."""
    monkeypatch.chdir(tmp_path)

    def run(name, **declared):
        g = fp.Graph()
        g.output("y", g.input("x", (2, 3), **declared) * 2)
        (tmp_path / "g.json").write_text(g.to_json())
        status = main(["run", "g.json", "--device", "cpu", "--inputs", name, "--outputs", "y.npz"])
        result = read_arrays("y.npz")["y"].tolist() if (tmp_path / "y.npz").exists() else None
        return status, result, capsys.readouterr().err

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("saved", ["<f8", ">f8"])
def test_float64_is_converted_to_the_declared_type(run_on, dtype, saved):
    np.savez("x.npz", x=iota(2, 3).astype(saved))
    note = f"fuseplan: 'x' is converted from float64 to {dtype}.\n"
    assert run_on("x.npz", dtype=dtype) == (0, (2 * iota(2, 3)).tolist(), note)


def test_an_input_whose_elements_share_memory(run_on):
    np.savez("x.npz", x=np.array([[1, 2, np.inf]] * 2, "float32"))
    assert run_on("x.npz", strides=(0, 1)) == (0, [[2, 4, np.inf]] * 2, "")


def damaged(path):
    np.savez_compressed(path, x=iota(2, 3), more=iota(99, 99))
    data = bytearray(Path(path).read_bytes())
    data[60:200] = bytes(140)
    Path(path).write_bytes(data)


def with_a_note(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x", "no array")


def in_complex(path):
    import safetensors.torch
    import torch

    safetensors.torch.save_file({"x": torch.zeros(2, 3, dtype=torch.complex64)}, path)


BAD_INPUTS = {
    "damaged.npz": (damaged, {}, "is damaged"),
    "note.npz": (with_a_note, {}, "its member 'x' is no array"),
    "text.npz": (lambda path: Path(path).write_text("1, 2, 3"), {}, "not an .npz"),
    "complex.safetensors": (in_complex, {}, "'x' is of type C64"),
    "rows.npz": (lambda path: np.savez(path, x=iota(2, 3)), {"strides": (0, 1)}, "share memory"),
    "windows.npz": (lambda path: np.savez(path, x=iota(2, 3)), {"strides": (1, 1)}, "share memory"),
    "large.npz": (lambda path: np.savez(path, x=np.full((2, 3), 1e300)), {}, "cannot hold"),
    "ints.npz": (lambda path: np.savez(path, x=np.ones((2, 3))), {"dtype": "int32"}, "declares"),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_a_bad_file_of_inputs_is_one_line_and_status_2(run_on, name):
    write, declared, message = BAD_INPUTS[name]
    write(name)
    status, result, complaint = run_on(name, **declared)
    assert (status, result, complaint.count("\n")) == (2, None, 1) and message in complaint


@pytest.mark.parametrize(
    "command, message",
    [
        ("", "COMMAND"),
        ("conv -input 8,a,3", "whole numbers"),
        ("conv -input 1,3,8,8 -filter 4,5,3,3", "(1, 3, 8, 8) and the filter is (4, 5, 3, 3)"),
        ("conv -output 8,32,64,64", "(8, 32, 128, 128)"),
        ("conv -graph_index 100", "4 conv-bias-elu"),
        ("conv -graph_index 4 -bias 1,31,1,1", "-bias (1, 31, 1, 1)"),
        ("conv -data_type 2", "0 (float32)"),
        ("conv -data_format nwhc", "nhwc"),
        ("conv -stride 0", "at least 1"),
        ("conv --device tpu", "unknown device"),
        ("matmul -bais 1,1,32", "Did you mean '-bias'?"),
        ("matmul -transpose_a 2", "invalid choice"),
        ("matmul -engine_index -1", "0 or more"),
        ("matmul -engine_index 99 --device cpu", "candidates: 0 cpu.gemm"),
        ("matmul --require tensor_core --device cpu", "lacks"),
        ("pool -window 0", "at least 1"),
        ("reduce --axis 3", "out of range"),
        ("run missing.json", "cannot read missing.json"),
    ],
)
def test_a_bad_flag_is_one_line_and_status_2(capsys, command, message):
    assert main(shlex.split(command)) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_run_with_a_profile(tmp_path, facts, capsys):
    path = tmp_path / "graph.json"
    path.write_text(trace(lambda x: fp.softmax(x @ x), iota(8, 8) / 64)[0].to_json())
    rows = facts(f"run {path} --profile --device cpu")["profile"]
    assert {row["engine"] for row in rows} == {"cpu.gemm", "cpu.reduce"}
    assert rows[0]["time_ms"] >= rows[1]["time_ms"] and rows[0]["floor_ms"] > 0

    assert main(["run", str(path), "--profile"]) == 0
    assert "in all, 2 kernel(s)" in capsys.readouterr().out
