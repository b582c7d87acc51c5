"""A kernel that would misread the arguments that Python packs does not compile."""

import re

import pytest
from support import channels_last, normal, trace

import fuseplan as fp
from fuseplan.engines.cuda.source import Launch
from fuseplan.engines.cuda.structs import Struct
from fuseplan.runtime import devices
from fuseplan.runtime.cuda.compiler import compile_source
from fuseplan.runtime.steps import Address, TensorMap

pytest.importorskip("cuda.bindings")

TWINS = """
template <class T, int N> struct Span { T* base; i64 sizes[N]; };
struct alignas(64) TensorMap { u64 opaque[16]; };
"""
KERNEL = 'extern "C" __global__ void kernel(const __grid_constant__ Params p) {}'
MAP = TensorMap(Address(0), width=2, sizes=(64,), strides=(), box=(64,))


def compiled(source):
    return compile_source(source, devices.resolve("sm_90")[0])


def source_with(*fields):
    launch = Launch(RANK=1)
    for field in fields:
        launch.field(*field)
    return launch.step("test", (TWINS, "Params", KERNEL), blocks=1, threads=1).source


def span(**members):
    return "Span<float, 2>", "span", Struct("Span<float, 2>", **members)


def test_a_layout_that_matches_compiles_whatever_its_values():
    small, large = (span(base=[Address(n)], sizes=[n, n]) for n in (1, 1000))
    assert source_with(small) == source_with(large)
    assert compiled(source_with(("TensorMap", "map", MAP), small))


MISMATCHES = {
    "an extra word": ([span(base=[0], sizes=[1, 2, 3])], "Span<float, 2>::sizes as 24 bytes at 8"),
    "a missing word": ([span(base=[0], sizes=[1])], "Span<float, 2>::sizes as 8 bytes at 8"),
    "swapped members": ([span(sizes=[1, 2], base=[0])], "Span<float, 2>::base as 8 bytes at 16"),
    "a missing member": ([span(base=[0])], "Span<float, 2> as 8 bytes"),
    "a gap before a map": ([("i64", "n", 1), ("TensorMap", "map", MAP)], "Params::map as 128"),
    "a narrow member in padding": ([("TensorMap", "map", MAP), ("int", "n", 1)], "Params::n as 8"),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_a_mismatch_names_the_structure(mismatch):
    fields, message = MISMATCHES[mismatch]
    with pytest.raises(fp.DeviceError, match=re.escape(f"Python packs {message}")):
        compiled(source_with(*fields))


@pytest.mark.parametrize(
    "old, new, member",
    [
        ("i64 divisor, multiplier, shift;", "i64 divisor, shift, multiplier;", "FastDivmod::shift"),
        ("i64 strides[SIDES];", "i64 strides[SIDES + 1];", "Operand<.*>::strides"),
        ("i64 steps[1 + GUARDS][AXES];", "i64 steps[2 + GUARDS][AXES];", "Walk<.*>::steps"),
        ("i64 mn_size;", "i64 spare, mn_size;", "GemmOperand<.*>::mn_size"),
    ],
)
def test_a_change_to_a_kernels_structure_is_noticed(old, new, member):
    x, w = (channels_last(normal(shape)) for shape in ((2, 5, 9, 11), (7, 5, 3, 3)))
    graph, _ = trace(fp.conv, x, w)
    source = graph.build("sm_90", engines=["cuda.simt"]).kernels[0].source
    assert old in source
    with pytest.raises(fp.DeviceError, match=f"Python packs {member}"):
        compiled(source.replace(old, new))
