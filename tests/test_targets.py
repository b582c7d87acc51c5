"""Kernels for processors that this machine may not have: compiled for all, and run where it can."""

import dataclasses
import platform

import pytest
import torch.nn.functional as F
from support import channels_last, check, exact, first_of_each_engine, normal, trace

import fuseplan as fp
from fuseplan.runtime import devices
from fuseplan.runtime.binaries import binary
from fuseplan.runtime.steps import Target

GPUS = ("sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
X86 = {
    "x86-64": "+sse2",
    "haswell": "+avx2,+fma,+f16c",
    "skylake-avx512": "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq",
}


def everything(x, w):
    """One kernel of each family."""
    y = fp.elu(fp.conv(x, w, padding=1) + 1)
    return fp.softmax(fp.max_pool(y, 3, 2), axis=1), fp.sin(w)


def operands(dtype):
    x, w = normal((2, 24, 17, 18), dtype), normal((40, 24, 3, 3), dtype, scale=0.1)
    return channels_last(x), channels_last(w)


@pytest.mark.parametrize("arch", GPUS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_every_cuda_engine_compiles(arch, dtype):
    pytest.importorskip("cuda.bindings")
    found = first_of_each_engine(trace(everything, *operands(dtype))[0].candidates(arch))
    engines = {kernel.engine for candidate in found for kernel in candidate.build().kernels}

    expected = {"cuda.simt", "cuda.map", "cuda.reduce", "cuda.window"}
    if arch in (GPUS[1:] if dtype == "bfloat16" else ("sm_80", "sm_90", "sm_100")):
        expected |= {"cuda.mma"}
    if (arch, dtype) == ("sm_90", "bfloat16"):
        expected |= {"cuda.wgmma", "cuda.halo"}
    assert engines == expected


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
@pytest.mark.parametrize("dtype", ["int8", "float32", "float16"])
def test_each_tensor_core_type_compiles(arch, dtype):
    pytest.importorskip("cuda.bindings")
    graph, _ = trace(fp.matmul, normal((70, 64), dtype), normal((64, 40), dtype))
    plan = graph.build(arch, require=["tensor_core"], allow=["tf32"])
    assert plan.kernels[0].engine == "cuda.mma"


@pytest.mark.parametrize("arch", GPUS[1:])
def test_a_first_layer_compiles_with_planar_results(arch):
    pytest.importorskip("cuda.bindings")
    graph, _ = trace(fp.conv, normal((2, 3, 18, 18), "float16"), normal((8, 3, 3, 3), "float16"))
    assert "TRANSPOSED, 0b" in graph.build(arch, engines=["cuda.stem"]).kernels[0].source


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_cpu_kernels_compile_for_aarch64(dtype):
    target = Target("cpu", "generic", 2, triple="aarch64-unknown-linux-gnu", features="+neon")
    planner = trace(everything, *operands(dtype))[0]._planner(target, {})
    steps = planner.draft(planner.best()).steps
    assert [binary(step.source, target)[18] for step in steps] == [183] * 4  # ELF's number for it


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("arch", X86)
def test_cpu_kernels_of_each_vector_width(arch, dtype, monkeypatch):
    host = devices.target_of(devices.CPU)
    if platform.machine() != "x86_64" or not all(host.has(f[1:]) for f in X86[arch].split(",")):
        pytest.skip(f"this processor cannot run code for {arch}")
    older = dataclasses.replace(host, arch=arch, features=X86[arch])
    monkeypatch.setattr(devices, "_host", lambda: older)

    x, w = operands(dtype)
    y = F.elu(F.conv2d(exact(x), exact(w), padding=1) + 1)
    expected = (F.max_pool2d(y, 3, 2).softmax(1), exact(w).sin())
    check("cpu", everything, (x, w), expected, ulps=64 if dtype == "float32" else 8)
