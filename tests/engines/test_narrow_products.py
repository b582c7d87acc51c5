"""Products of FP8, of narrow weights and of groups.

Operands are small multiples of powers of two, so every order of summation gives the same bits.
"""

import numpy as np
import pytest
import torch
from quantized import E4M3, E5M2, FP4, scales_for, small, unpacked, weights
from support import (
    check,
    check_exactly,
    column_major,
    numpy_type,
    run,
    trace,
)

import fuseplan as fp


@pytest.mark.quick
@pytest.mark.parametrize(
    "rows, shape, kind, block, is_k_last, dtype",
    [
        (1, (70, 256), "int4", (1, 128), True, "float32"),
        (1, (77, 70), "uint4", (16, 1), False, "float16"),
        (3, (38, 1300), "int8", (1, 128), True, "bfloat16"),
        (7, (96, 140), FP4, (1, 20), False, "float32"),
        (40, (50, 2400), "int4", (1, 32), True, "float16"),
        (40, (136, 200), E4M3, (128, 128), False, "float64"),
    ],
)
def test_narrow_weights(device, rows, shape, kind, block, is_k_last, dtype):
    def layer(x, stored, scales, bias):
        w = fp.dequantize(unpacked(stored, kind), scales, block, dtype=dtype)
        return fp.relu(x @ (w.T if is_k_last else w) + bias)

    (stored, values), (scales, spread) = weights(shape, kind), scales_for(shape, block)
    w = (values * spread).T if is_k_last else values * spread
    x, bias = small((rows, len(w)), dtype), small(w.shape[1:], dtype)
    expected = np.maximum(x.astype(float) @ w + bias.astype(float), 0)
    check(device, layer, [x, stored, scales, bias], expected, kernels=1)


def test_each_processor_takes_narrow_weights(each_x86):
    def layers(x, stored, scales):
        w = fp.dequantize(fp.unpack(stored, "int4"), scales, (1, 16))
        return x[:1] @ w.T, x @ w.T, x[:1] @ w

    (stored, values), (scales, spread) = weights((48, 48), "int4"), scales_for((48, 48), (1, 16))
    x, w = small((40, 48)), values * spread
    graph, given = trace(layers, x, stored, scales)
    found = run(graph.build("cpu"), graph, given, "cpu")
    for y, expected in zip(found.values(), (x[:1] @ w.T, x @ w.T, x[:1] @ w), strict=True):
        np.testing.assert_array_equal(y, expected)


def interleaved(stored, scales):
    codes = fp.concatenate([(stored & 15)[..., None], (stored // 16)[..., None]], -1)
    groups = (fp.cast(codes, "float32") - 8).reshape(256, -1, 64)
    return (groups * scales[..., None]).reshape(256, -1)


def halves(stored, scales):
    return fp.cast(fp.concatenate([stored & 15, stored // 16], 1), "float32") * scales[:, :1]


def in_one_tensor(stored, scales):
    return fp.dequantize(fp.unpack(stored, "uint4"), scales, (1, 64), 8)[128:]


@pytest.mark.parametrize("formula", [interleaved, halves, in_one_tensor])
@pytest.mark.parametrize("rows", [1, 100])
def test_wide_weights_are_never_stored_on_the_cpu(formula, rows):
    stored, scales = weights((256, 512), "uint4")[0], scales_for((256, 512), (1, 64))[0]
    g, x = fp.Graph(), small((rows, 512))
    w = formula(g.constant("w", stored), g.constant("s", scales))
    g.output("y", g.input_like("x", x) @ w.T)
    plan = g.build("cpu")
    assert [kernel.knobs["prologues"] for kernel in plan.kernels] == [1]
    assert plan.workspace_size <= x.nbytes and "once" not in g.passes("cpu")["groups"]
    np.testing.assert_array_equal(plan(x=x), fp.reference(g, {"x": x})["y"])


def test_narrow_weights_on_the_left_of_a_batch(device):
    def layer(stored, scales, x):
        return fp.dequantize(fp.unpack(stored, "int4"), scales, (1, 32)) @ x

    (stored, values), (scales, spread) = (
        weights((2, 50, 64), "int4"),
        scales_for((2, 50, 64), (1, 32)),
    )
    x = small((64, 3))
    check_exactly(device, layer, [stored, scales, x], values * spread @ x, kernels=1)


def test_a_gate_of_narrow_weights_is_one_kernel_at_one_row(device):
    def gate(x, a, b, scales):
        return fp.relu(x @ fp.dequantize(a, scales).T) * (x @ fp.dequantize(b, scales).T)

    x, a, b = small((1, 96)), small((40, 96), "int8", 1), small((40, 96), "int8", 2)
    scales, spread = scales_for((40, 96), (1, 96))
    expected = np.maximum(x @ (a * spread).T, 0) * (x @ (b * spread).T)
    check(device, gate, [x, a, b, scales], expected, kernels=1)


@pytest.mark.quick
@pytest.mark.parametrize(
    "blocks", [((40, 256), (256, 72)), ((1, 256), (256, 1)), ((1, 128), (128, 128))]
)
def test_fp8_with_scales_by_tensor_row_and_block(device, blocks):
    def product(a, sa, b, sb):
        return fp.dequantize(a, sa, blocks[0]) @ fp.dequantize(b, sb, blocks[1])

    a, b = small((40, 256), E4M3), column_major(small((256, 72), E5M2))
    (sa, a_spread), (sb, b_spread) = map(scales_for, (a.shape, b.shape), blocks)
    expected = (a.astype(float) * a_spread) @ (b.astype(float) * b_spread)
    check_exactly(device, product, [a, sa, b, sb], expected, kernels=1)
    # Scales that last along K go on the sums, which leaves exact operands for any tensor core.
    notes = trace(product, a, sa, b, sb)[0].candidates("sm_80")[0].notes
    assert ("tensor_core" in notes) == (blocks[0][1] == 256)


def test_fp8_accumulation(device):
    a = np.array([[256] + [0.125] * 4095] * 2, numpy_type(E4M3))
    check(device, lambda a: a @ a.T, [a], np.full((2, 2), 65599.984375), slack=65600 * 1e-4)


def test_fp8_convolution_with_a_quantized_result(device):
    def layer(x, w):
        y = fp.conv(x, w, padding=1)
        return fp.cast(y / 4, E4M3), abs(y).max()

    x, w = small((2, 16, 6, 6), E4M3), small((8, 16, 3, 3), E4M3)
    y = torch.conv2d(*(torch.from_numpy(each.astype(float)) for each in (x, w)), padding=1).numpy()
    check_exactly(device, layer, [x, w], ((y / 4).astype(numpy_type(E4M3)), np.abs(y).max()))


# Groups


def with_gradients(x, w, dy, ends):
    dx, dw = fp.grouped_matmul(dy, w.mT, ends), fp.grouped_matmul_wgrad(x, dy, ends)
    return fp.grouped_matmul(x, w, ends), dx, dw


def by_definition(x, w, dy, ends):
    x, w, dy = (each.astype(float) for each in (x, w, dy))
    y, dx, dw, start = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape), 0
    for group, end in enumerate(ends):
        rows = slice(start, start := max(start, min(end, len(x))))
        y[rows], dx[rows], dw[group] = (
            x[rows] @ w[group],
            dy[rows] @ w[group].T,
            x[rows].T @ dy[rows],
        )
    return y, dx, dw


@pytest.mark.parametrize(
    "x, w, ends, y, dx, dw",
    [
        ([1, 2, 3], [10, 20, 30], [2, 2, 3], [10, 20, 90], [10, 10, 30], [3, 0, 3]),
        ([1, 2, 3, np.nan], [10, 20], [1, 3], [10, 40, 60, 0], [10, 20, 20, 0], [1, 5]),
    ],
    ids=["an empty group", "rows past the last end"],
)
def test_hazards_of_groups(device, x, w, ends, y, dx, dw):
    x, w = np.reshape(x, (-1, 1)).astype("float32"), np.reshape(w, (-1, 1, 1)).astype("float32")
    expected = np.reshape(y, x.shape), np.reshape(dx, x.shape), np.reshape(dw, w.shape)
    check_exactly(
        device, with_gradients, [x, w, np.ones_like(x), np.array(ends, "int32")], expected
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "rows, k, n, dtype, ends",
    [
        (1300, 24, 40, "bfloat16", [1250, 1250, 1251, 1290]),
        (30, 72, 20, "float32", [0, 3, 3, 9, 10, 10, 10, 22, 25, 26]),
        (70, 8, 8, "int8", [-5, 40, 20, 2**40, 60]),
    ],
    ids=["one group has most", "few rows each", "ends that fall and pass the rows"],
)
def test_grouped_products(device, rows, k, n, dtype, ends):
    arrays = small((rows, k), dtype), small((len(ends), k, n), dtype), small((rows, n), dtype, 1)
    check(device, with_gradients, [*arrays, np.array(ends)], by_definition(*arrays, ends))


def test_a_nan_stays_in_its_group(device):
    x, w, dy, ends = small((60, 8)), small((3, 8, 8)), small((60, 8)), np.array([7, 50, 55])
    x[20], dy[58], w[0] = np.nan, np.inf, np.nan
    check_exactly(device, with_gradients, [x, w, dy, ends], by_definition(x, w, dy, ends))


@pytest.mark.parametrize("rows", [4, 150])
def test_picked_tokens_meet_narrow_experts(device, rows):
    def layer(x, picks, stored, scales, ends):
        w = fp.dequantize(fp.unpack(stored, "int4"), scales, (1, 32))
        return fp.grouped_matmul(x[picks], w.mT, ends) + 1

    (stored, values), (scales, spread) = (
        weights((3, 24, 64), "int4"),
        scales_for((3, 24, 64), (1, 32)),
    )
    x, picks, ends = small((9, 64)), np.arange(rows) * 7 % 9, np.array([1, rows // 2, rows - 1])
    y = by_definition(x[picks], (values * spread).swapaxes(1, 2), np.zeros((rows, 24)), ends)[0]
    check_exactly(device, layer, [x, picks, stored, scales, ends], y + 1)


def test_constant_experts_are_packed(device):
    g, x, w, ends = fp.Graph(), small((200, 16)), small((2, 16, 40)), np.array([90, 195], "int32")
    g.output(
        "y", fp.grouped_matmul(g.input_like("x", x), g.constant("w", w), g.input_like("e", ends))
    )
    y = run(g.build(device), g, {"x": x, "e": ends}, device)["y"]
    np.testing.assert_array_equal(y, by_definition(x, w, y, ends)[0])


def test_grouped_products_have_gradients_of_two_orders():
    x, w = (torch.rand(s, dtype=torch.float64, requires_grad=True) for s in ((5, 2), (2, 2, 3)))
    given = x, w, torch.tensor([1, 4])
    assert torch.autograd.gradcheck(fp.grouped_matmul, given)
    assert torch.autograd.gradgradcheck(fp.grouped_matmul, given)


def test_the_decomposition_takes_no_more_memory_for_more_groups():
    for groups in (8, 512):
        g = fp.Graph()
        x, w = g.input("x", (8192, 256), "float16"), g.input("w", (groups, 256, 256), "float16")
        g.output("y", fp.grouped_matmul(x, w, g.input("ends", groups, "int32")))
        assert g.candidates("sm_80")[0].workspace_size < 2.1 * 2 * 256 * (2 * 8192 + groups * 256)


@pytest.mark.parametrize(
    "describe, words",
    [
        (
            lambda x, w, e: fp.grouped_matmul(x, w.mT, e),
            r"grouped_matmul: x is \(6, 4\).*Pass w.mT",
        ),
        (lambda x, w, e: fp.grouped_matmul(x, w[0], e), r"\(groups, K, N\)"),
        (lambda x, w, e: fp.grouped_matmul(x, w[:2], e), "2 groups, but there are 3 ends. Leave"),
        (lambda x, w, e: fp.grouped_matmul(x, w, e / 2), "ends is float32"),
        (lambda x, w, e: fp.grouped_matmul_wgrad(x, x[:5], e), r"dy is \(5, 4\)"),
    ],
)
def test_errors(describe, words):
    g = fp.Graph()
    with pytest.raises(fp.GraphError, match=words):
        describe(g.input("x", (6, 4)), g.input("w", (3, 4, 5)), g.input("e", 3, "int32"))
