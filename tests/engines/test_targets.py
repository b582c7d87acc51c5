"""Kernels for processors that this machine may not have: compiled for all, and run where it can."""

import io
import re

import numpy as np
import pytest
import torch.nn.functional as F
from support import (
    X86,
    channels_last,
    check,
    exact,
    first_of_each_engine,
    hard_angles,
    normal,
    trace,
)

import fuseplan as fp
from fuseplan.runtime.binaries import binary
from fuseplan.runtime.cpu.compiler import LIBRARY_SYMBOLS
from fuseplan.runtime.steps import Target

GPUS = ("sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120")
CPUS = {arch: ("x86_64", each) for arch, each in X86.items()} | {"generic": ("aarch64", "+neon")}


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
    if arch in GPUS[1:] and dtype == "bfloat16":
        expected |= {"cuda.grouped"}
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


def indexing(x, w):
    """A gather in each family, and each kind of scatter."""
    i = fp.argmax(w[:24, :, 0, 0], 1)
    y = fp.conv(x, w, padding=1) + x[:, :1, i[:17]]
    return y, fp.max_pool(x[:, i], 3, 2), fp.softmax(w[i], 1), w.at[i].set(w[16:])


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_index_terms_compile(arch):
    pytest.importorskip("cuda.bindings")
    found = first_of_each_engine(trace(indexing, *operands("float16"))[0].candidates(arch))
    kernels = [kernel for candidate in found for kernel in candidate.build().kernels]
    gather = re.compile(r"read_(one|from<\d+>)\(reinterpret_cast")
    engines = {kernel.engine for kernel in kernels if gather.search(kernel.source)}
    assert engines >= {"cuda.simt", "cuda.map", "cuda.reduce", "cuda.window"}
    assert arch == "sm_75" or engines >= {"cuda.mma", "cuda.wgmma"}


def every_function(x):
    """Those that a processor may have no instruction for."""
    rounded = fp.floor(x) + fp.ceil(x) + fp.round(x) + fp.cast(x, "int64") // 3
    return rounded + fp.sin(x) * fp.cos(x) + fp.tan(x) + x**x + x % 3 + fp.gelu(x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("arch", CPUS)
def test_cpu_kernels_compile_with_no_unresolved_symbol(arch, dtype):
    elffile = pytest.importorskip("elftools.elf.elffile")
    family, features = CPUS[arch]
    target = Target("cpu", arch, 2, triple=f"{family}-unknown-linux-gnu", features=features)
    x, w = operands(dtype)
    planar = trace(everything, np.ascontiguousarray(x), np.ascontiguousarray(w))
    for graph, _ in (
        trace(everything, x, w),
        planar,
        trace(every_function, x),
        trace(indexing, x, w),
    ):
        planner = graph._planner(target, {})
        for source in planner.draft(planner.best()).sources:
            code = elffile.ELFFile(io.BytesIO(binary(source, target)))
            symbols = code.get_section_by_name(".symtab").iter_symbols()
            needed = {each.name for each in symbols if each["st_shndx"] == "SHN_UNDEF"}
            assert code["e_machine"] == f"EM_{family.upper()}"
            assert needed <= {"", *LIBRARY_SYMBOLS}


def test_angles_with_and_without_fma(each_x86):
    x = hard_angles()
    expected = tuple(function(x.astype(np.float64)) for function in (np.sin, np.cos, np.tan))
    check("cpu", lambda x: (fp.sin(x), fp.cos(x), fp.tan(x)), (x,), expected, ulps=4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_cpu_kernels_of_each_vector_width(each_x86, dtype):
    x, w = operands(dtype)
    y = F.elu(F.conv2d(exact(x), exact(w), padding=1) + 1)
    expected = (F.max_pool2d(y, 3, 2).softmax(1), exact(w).sin())
    check("cpu", everything, (x, w), expected, ulps=64 if dtype == "float32" else 8)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
def test_rows_of_two_elements(each_x86, dtype):
    x, y = (normal((3, 37, 2), dtype, seed, scale=9) for seed in (0, 1))
    expected = np.maximum(x[..., ::-1], y[..., :1])
    check("cpu", lambda x, y: fp.maximum(x[..., ::-1], y[..., :1]), (x, y), expected, ulps=0)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
def test_a_sum_of_one_product_is_pointwise_work_on_the_cpu(dtype):
    def function(x, w):
        return fp.conv(x, w, groups=24)

    x, w = channels_last(normal((2, 24, 9, 9), dtype, scale=9)), normal((24, 1, 1, 1), dtype, 1, 9)
    check("cpu", function, (x, w), exact(x).double() * exact(w)[:, 0])
    assert trace(function, x, w)[0].build("cpu").kernels[0].engine == "cpu.map"
