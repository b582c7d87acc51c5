"""pack, unpack, quantize and dequantize, against their definitions in NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_within, check, check_exactly, normal, numpy_type, trace

import fuseplan as fp

FP4, E4M3, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"
LARGEST = {E4M3: 448, "float8_e5m2": 57344, "int8": 127, "int4": 7, FP4: 6}


def test_nibble_order(device):
    def function(packed, x):
        return (
            fp.unpack(packed, "int4"),
            fp.unpack(packed, FP4),
            fp.cast(fp.unpack(packed, "int4"), "float32") @ x,
        )

    arrays = np.array([0xF2, 0x78], np.uint8), np.array([1, 2, 3, 4], np.float32)
    check_exactly(device, function, arrays, ([2, -1, -8, 7], [1, -6, 0, 6], 4.0))


@pytest.mark.parametrize("kind", ["int4", "uint4", FP4])
def test_every_byte_unpacks_and_packs(device, kind):
    def function(packed, x):
        return (
            fp.unpack(packed, kind),
            fp.pack(fp.unpack(packed, kind), kind),
            fp.unpack(fp.pack(x, kind), kind),
        )

    packed, x = np.arange(256, dtype=np.uint8).reshape(8, 32), np.arange(-20, 20, 0.125, np.float32)
    values = np.stack([packed & 15, packed >> 4], -1).reshape(8, 64).view(numpy_type(kind))
    limits = {"int4": (-8, 7), "uint4": (0, 15), FP4: (-6, 6)}[kind]
    expected = values.astype(float), packed, x.clip(*limits).astype(numpy_type(kind)).astype(float)
    check_exactly(device, function, [packed, x], expected)
    for result, wanted in zip(
        fp.reference(*trace(function, packed, x)).values(), expected, strict=True
    ):
        assert_within(result, wanted)


def blocks_of(shape, block):
    sizes = [1] * (len(shape) - len(block)) + [
        b or n for b, n in zip(block, shape[-len(block) :], strict=True)
    ]
    counts = [-(-n // b) for n, b in zip(shape, sizes, strict=True)]
    for at in itertools.product(*map(range, counts)):
        yield at, tuple(slice(i * b, (i + 1) * b) for i, b in zip(at, sizes, strict=True))


@pytest.mark.parametrize(
    "shape, dtype, block, scale_dtype, kernels",
    [
        ((6, 256), E4M3, (1, 128), "float32", 1),
        ((6, 64), "float8_e5m2", (32,), E8M0, 1),
        ((2, 40, 48), "int8", (16, 32), "float16", None),
        ((5, 21), "int4", (None, 1), "float32", None),
        ((4, 32), FP4, (1, 16), E4M3, 1),
    ],
)
def test_quantize_and_back(device, shape, dtype, block, scale_dtype, kernels):
    x = normal(shape, scale=30)
    values, back, scales = np.empty(shape), np.empty(shape), {}
    for at, part in blocks_of(shape, block):
        scale = np.abs(x[part]).max() / np.float32(LARGEST[dtype])
        scale = 2 ** np.ceil(np.log2(scale)) if scale_dtype == E8M0 else scale
        scales[at] = scale = np.float32(scale.astype(numpy_type(scale_dtype)))
        ratios = (x[part] / scale).clip(-LARGEST[dtype] - ("int" in dtype), LARGEST[dtype])
        values[part] = ratios.round() if "int" in dtype else ratios.astype(numpy_type(dtype))
        back[part] = values[part] * scale

    def function(x):
        quantized = fp.quantize(x, dtype, block, scale_dtype)
        return *quantized, fp.dequantize(*quantized, block)

    expected = values, np.reshape([*scales.values()], np.add(max(scales), 1)), back
    check(device, function, [x], expected, kernels=kernels)


@pytest.mark.parametrize("scale_dtype", ["float32", "float16", E4M3, E8M0])
def test_scales_are_finite_and_positive(device, scale_dtype):
    rows = [[0, 0], [1e-44, 0], [np.inf, 448], [np.nan, -448], [3e38, 1]]
    values, scales = fp.quantize(torch.tensor(rows, device=device), E4M3, (1, None), scale_dtype)
    values, scales = values.cpu().double(), scales.cpu().double()
    assert scales.isfinite().all() and (scales > 0).all() and scales[2] == scales[3] == 1
    assert_within(values[[0, 2, 3]].numpy(), [[0, 0], [448, 448], [np.nan, -448]])


def test_zero_points_and_scales_that_broadcast(device):
    def function(values, scales, zeros):
        return fp.dequantize(values, scales, (1, 2), zeros), fp.dequantize(
            values, scales[:, :1], None, 8
        )

    values, zeros = np.array([[0, 255, 7, 9]] * 2, np.uint8), np.array([[1, 8], [128, 0]], np.uint8)
    scales, wide = np.array([[2, 0.5], [4, 8]], np.float16), values.astype(float)
    expected = (wide - zeros.repeat(2, 1)) * scales.repeat(2, 1), (wide - 8) * scales[:, :1]
    check_exactly(device, function, [values, scales, zeros], expected)


def test_scales_have_gradients():
    values = torch.arange(-8, 8, dtype=torch.int8).reshape(2, 8)
    scales, x = (torch.rand(s, dtype=torch.float64, requires_grad=True) for s in ((2, 2), (3, 8)))
    layer = fp.fuse(lambda x, s, w: x @ fp.dequantize(w, s, (1, 4), dtype="float64").T)
    assert torch.autograd.gradcheck(layer, (x, scales, values))


@pytest.mark.parametrize(
    "describe, words",
    [
        (lambda x, s: fp.pack(x[:, :3], "int4"), r"pack: x is \(4, 3\).*even"),
        (lambda x, s: fp.unpack(x, "int3"), "unknown 4-bit kind 'int3'.*int4"),
        (lambda x, s: fp.unpack(s, "int4"), "unpack: x is float32.*uint8"),
        (lambda x, s: fp.dequantize(x, s, (1, 16)), r"need scales of shape \(4, 4\); got \(4, 2\)"),
        (lambda x, s: fp.dequantize(x, s.T, (1, 32)), r"got \(2, 4\). Transpose"),
        (lambda x, s: fp.dequantize(x, s), r"dequantize: .*block=\(1, 128\)"),
        (lambda x, s: fp.dequantize(x, s, (1, 32), s[:2]), "need zero_points of shape"),
        (lambda x, s: fp.dequantize(x, s, (1, 1, 32)), "has 3 sizes"),
        (lambda x, s: fp.dequantize(x, s, (1, 32), dtype="int8"), "dtype must be a float"),
        (lambda x, s: fp.quantize(s, E4M3, (1, 0)), "at least 1"),
        (lambda x, s: fp.quantize(s, "float16"), "quantize: it cannot make float16"),
        (lambda x, s: fp.quantize(s, "int8", scale_dtype="int8"), "scale_dtype must be a float"),
    ],
)
def test_errors(describe, words):
    g = fp.Graph()
    with pytest.raises(fp.GraphError, match=words):
        describe(g.input("x", (4, 64), "uint8"), g.input("s", (4, 2)))


def test_graphs_and_plans_are_stored_and_serve_any_number_of_rows(device, tmp_path):
    g, weights = fp.Graph(), normal((3, 16, 64))
    x, ends = g.input("x", (fp.Dim("rows", max=24), 64)), g.input("ends", 3, "int32")
    values, scales = fp.quantize(g.constant("w", weights), ml_dtypes.int4, (1, 32))
    w = fp.dequantize(fp.unpack(fp.pack(values, "int4"), "int4"), scales, (1, 32))
    bias = g.constant("bias", normal((16,), E4M3))
    g.output("y", fp.grouped_matmul(x, w.mT, ends) + fp.cast(bias, "float32"))

    stored = fp.Graph.from_json(g.to_json())
    stored.build(device).save(tmp_path / "experts.plan")
    plan = fp.load(tmp_path / "experts.plan")
    for rows in (0, 1, 5, 24):
        given = {"x": normal((rows, 64)), "ends": np.array([rows // 3, rows // 2, rows], np.int32)}
        y = plan(**{name: torch.from_numpy(each).to(device) for name, each in given.items()})
        assert_within(y.cpu().numpy(), fp.reference(g, given)["y"], 1e-4)
