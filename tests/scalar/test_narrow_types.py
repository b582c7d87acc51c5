"""FP8, int16, uint16 and uint32: their casts, their promotion, and their way in and out."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_within, check_exactly, numpy_type, trace

import fuseplan as fp

FP8 = E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
INTEGERS = ("int16", "uint16", "uint32")


def every(dtype):
    return np.arange(256, dtype=np.uint8).view(numpy_type(dtype))


def near_every_tie(dtype):
    values = every(dtype).astype(np.float64)
    values = np.sort(values[np.isfinite(values)])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    ends = [0, -0.0, 1e-45, 464, 465, 61439, 61440, -1e30, 3e38, np.inf, -np.inf, np.nan]
    return np.concatenate([values, ties, *beside, ends]).astype(np.float32)


def as_pytorch_casts(x, dtype):
    x = torch.from_numpy(x)
    return (x.clamp(-448, 448) if dtype == E4M3 else x).to(getattr(torch, dtype)).double().numpy()


@pytest.mark.quick
@pytest.mark.parametrize("dtype", FP8)
def test_casts_to_and_from_fp8(device, dtype):
    def casts(narrow, wide):
        rounded = fp.cast(wide, dtype)
        return fp.cast(narrow, "float32"), rounded, fp.cast(rounded, "float64"), rounded[::3]

    operands = every(dtype), near_every_tie(dtype)
    rounded = as_pytorch_casts(operands[1], dtype)
    expected = operands[0].astype(np.float64), rounded, rounded, rounded[::3]
    check_exactly(device, casts, operands, expected)
    for result, wanted in zip(
        fp.reference(*trace(casts, *operands)).values(), expected, strict=True
    ):
        assert_within(result, wanted)


def test_fp8_saturates(device):
    x = torch.tensor([448, 460, 500, -10000.0], device=device)
    assert fp.cast(x, E4M3).view(torch.uint8).tolist() == [0x7E, 0x7E, 0x7E, 0xFE]


def test_float64_is_rounded_once(device):
    x = np.array([1.0625 + 2.0**-40, 1.0625])
    check_exactly(device, lambda x: fp.cast(x, E4M3), [x], np.array([1.125, 1]))


def test_an_fp8_result_is_rounded_even_if_it_is_not_stored(device):
    x = np.array([1, 1.125, 448], numpy_type(E4M3))
    check_exactly(device, lambda x: fp.cast(x * 1.05, "float32"), [x], np.array([1, 1.125, 448]))


@pytest.mark.parametrize("other", [E5M2, "float32", "bfloat16", "int8"])
@pytest.mark.parametrize("shape", [(), (4, 4)])
def test_fp8_never_promotes_unasked(other, shape):
    g = fp.Graph()
    a, b = g.input("a", (4, 4), E4M3), g.input("b", shape, other)
    with pytest.raises(fp.GraphError, match=f"multiply: .*{other}.*Cast or dequantize"):
        a * b
    if shape and other == E5M2:
        assert (a @ b).dtype == "float32" and fp.matmul(a, b, "float16").dtype == "float16"
    elif shape:
        with pytest.raises(fp.GraphError, match=r"matmul: .*never promotes"):
            a @ b


@pytest.mark.parametrize("other", ["uint8", "int8", "int32", "int64", *INTEGERS])
def test_integers_promote_as_in_numpy(other):
    for dtype in INTEGERS:
        g = fp.Graph()
        assert (g.input("a", 2, dtype) + g.input("b", 2, other)).dtype == np.promote_types(
            dtype, other
        ).name


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_in_arithmetic_and_saturate_in_casts(device, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.resize(np.array([low, low + 1, 0, 3, high // 2, high - 1, high], dtype), (16, 16))
    floats, ints = (
        np.array([-1e20, -2.5, 2.5, 1e20, np.nan], "float32"),
        np.array([-(2**31), -1, 70000], "int32"),
    )

    def function(x, floats, ints):
        casts = fp.cast(x, "int32"), fp.cast(floats, dtype), fp.cast(ints, dtype)
        return x * x + 5, x // 3, x.max(0), x @ x + x[0], *casts

    wide = x.astype(np.int64 if dtype == "uint32" else np.int32)
    casts = (
        np.minimum(wide, 2**31 - 1),
        [low, max(low, -2), 2, high, 0],
        ints.astype(int).clip(low, high),
    )
    expected = x * x + 5, x // 3, x.max(0), wide @ wide + wide[0], *casts
    check_exactly(device, function, [x, floats, ints], expected)


@pytest.mark.parametrize("dtype", [*FP8, *INTEGERS])
def test_pytorch_tensors_come_and_go(device, dtype):
    x = torch.tensor([1.0, 2, 64]).to(getattr(torch, dtype)).to(device)
    y = fp.cast(fp.cast(x, "float32"), dtype)
    assert y.dtype == x.dtype and y.cpu().float().tolist() == [1, 2, 64]


@pytest.mark.parametrize("dtype", [*FP8, "uint16"])
def test_jax_arrays_come_and_go(device, needs, dtype):
    jax = needs("jax")
    x = jax.device_put(np.array([1, 2, 64], numpy_type(dtype)), jax.devices(device)[0])
    y = fp.cast(fp.cast(x, "float32"), x.dtype)
    assert y.dtype == x.dtype and np.asarray(y).astype(float).tolist() == [1, 2, 64]


def test_cupy_arrays_come_and_go(gpu, needs):
    x = needs("cupy").asarray([1, 2, 64], "uint32")
    assert fp.cast(x + x, "int16").tolist() == [2, 4, 128]


def test_pytorchs_pairs_of_fp4_are_bytes(device):
    pairs = torch.tensor([0xF2], dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    assert fp.unpack(pairs, torch.float4_e2m1fn_x2).tolist() == [1, -6]


def test_numpys_4_bit_types_name_a_kind_and_hold_no_array():
    assert fp.unpack(np.array([0xF2], np.uint8), ml_dtypes.int4).tolist() == [2, -1]
    with pytest.raises(fp.BindError, match=r"int4\. Convert it"):
        fp.pack(np.zeros(2, ml_dtypes.int4), "int4")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_they_compile_for_each_gpu(arch):
    pytest.importorskip("cuda.bindings")

    def function(x, *narrow):
        y = x @ x + sum(fp.cast(each, "float32") + fp.cast(each[0], "float32") for each in narrow)
        return tuple(fp.cast(y, each.dtype) for each in narrow)

    arrays = [np.ones((64, 64), numpy_type(dtype)) for dtype in ("float16", *FP8, *INTEGERS)]
    assert len(trace(function, *arrays)[0].build(arch).kernels) == 1
