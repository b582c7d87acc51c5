"""Every engine against PyTorch in float64, on shapes either side of the tile edges.

M meets edges at 6, 8, 64, 128 and 256; N at 8, 16, 32, 64, 128 and 256; K at 16, 32,
64 and the CPU's blocks of 256 and 1152.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_graphs import CONVS, gradient
from support import (
    CHECKS_VENDORS,
    FLOATS,
    assert_within,
    channels_last,
    check,
    check_exactly,
    column_major,
    each_result,
    exact,
    normal,
    numpy_type,
    rounding,
    run,
    sum_slack,
    trace,
)

import fuseplan as fp


def check_matmul(device, a, b, **options):
    bias = normal(b.shape[-1:], str(a.dtype), seed=3)
    expected = F.relu(exact(a) @ exact(b) + exact(bias))
    slack = sum_slack(exact(a).abs() @ exact(b).abs() + 1, str(a.dtype))
    check(
        device,
        lambda a, b, c: fp.relu(a @ b + c),
        (a, b, bias),
        expected,
        slack,
        kernels=1,
        **options,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "m, k, n", [(1, 1, 1), (7, 15, 9), (63, 64, 64), (129, 72, 136), (257, 1200, 264)]
)
def test_matmul(device, dtype, m, k, n):
    check_matmul(device, normal((m, k), dtype), normal((k, n), dtype, seed=1))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("m, k, n", [(264, 328, 272), (131, 67, 65)])
@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
def test_every_config_with_either_operand_transposed(device, dtype, m, k, n, turn_a, turn_b):
    a, b = normal((m, k), dtype), normal((k, n), dtype, seed=1)
    every = dtype == "float16" if device == "cuda" else turn_a != turn_b and m == 264
    check_matmul(
        device, column_major(a) if turn_a else a, column_major(b) if turn_b else b, every=every
    )


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("m, n", [(150, 200), (600, 904)])
def test_clusters_that_split_a_long_sum(gpu, m, n, is_turned):
    a, b = normal((m, 1096), "bfloat16"), normal((1096, n), "bfloat16", seed=1)
    operands = (column_major(a), b) if is_turned else (a, column_major(b))
    graph, values = trace(lambda a, b: fp.relu(a @ b), *operands)
    found = [each for each in graph.candidates("cuda") if "cluster_k" in each.name]
    if not found:
        pytest.skip("this GPU has no clusters")
    expected = F.relu(exact(a) @ exact(b)).numpy()
    slack = np.asarray(sum_slack(exact(a).abs() @ exact(b).abs(), "bfloat16"))
    for each in found:
        (y,) = run(each.build(), graph, values, "cuda").values()
        assert_within(y, expected, rounding(expected, "bfloat16") + slack, each.name)


@pytest.mark.quick
def test_many_tiles_for_each_block(device):
    """Persistent kernels wrap their rings many times, with an odd number of tiles and steps."""
    check_matmul(
        device,
        normal((4200, 200), "float16"),
        normal((200, 1160), "float16"),
        every=device == "cuda",
    )


@pytest.mark.parametrize(
    "m, k, n", [(200, 2056, 328), (1500, 520, 1100), (48, 4100, 196), (650, 1024, 401)]
)
def test_tiles_that_are_cut_to_fit(gpu, m, k, n):
    """With K shared within clusters, and rows of results that are no whole vectors."""
    a, b = normal((m, k), "bfloat16"), column_major(normal((k, n), "bfloat16", seed=1))
    check_matmul("cuda", a, b, every=True, filters={"engines": ["cuda.wgmma"]})


@pytest.mark.parametrize("k, n", [(40, 72), (184, 256), (376, 136)])
@pytest.mark.parametrize("lay_out", [np.asarray, column_major])
def test_a_short_b_stays_in_its_stages(gpu, k, n, lay_out):
    a, b = normal((20000, k), "float16"), lay_out(normal((k, n), "float16", seed=1))
    check_matmul("cuda", a, b, every=True, filters={"engines": ["cuda.wgmma"]})


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize(
    "a, b",
    [
        ((3, 70, 40), (3, 40, 24)),
        ((3, 70, 40), (40, 24)),
        ((70, 40), (3, 40, 24)),
        ((2, 1, 9, 16), (3, 16, 8)),
        ((2, 1, 3, 9, 16), (1, 2, 1, 16, 8)),
        ((40,), (40, 24)),
        ((1, 3000), (3000, 301)),
        ((2, 70, 264), (264, 1)),
        ((5, 4096), (4096, 40)),
    ],
)
def test_batches_broadcast(device, dtype, a, b):
    check_matmul(device, normal(a, dtype), normal(b, dtype, seed=1))


@pytest.mark.parametrize(
    "dtype, result", [("int8", "int32"), ("uint8", "int32"), ("int32", "int32"), ("int64", "int64")]
)
@pytest.mark.parametrize("k", [37, 192])
def test_integer_matmul_is_exact(device, dtype, result, k):
    numbers = np.random.default_rng(0)
    a, b = (numbers.integers(-128, 128, shape).astype(dtype) for shape in ((70, k), (40, k)))
    assert trace(lambda a, b: a @ b.T, a, b)[0].outputs["y0"].dtype == result
    check_exactly(device, lambda a, b: a @ b.T, (a, b), a.astype(np.int64) @ b.T.astype(np.int64))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("wanted", ["float32", "int32"])
@pytest.mark.parametrize("kind", ["matmul", "conv", "conv_transpose", "conv_wgrad"])
def test_a_wide_result_stays_wide_between_kernels(device, dtype, wanted, kind):
    """The sums need more than 11 bits, and pass float16's greatest number."""
    a, b, more, theirs = {
        "matmul": ((72, 64), (64, 40), (), torch.matmul),
        "conv": ((2, 16, 9, 9), (24, 16, 2, 2), (), F.conv2d),
        "conv_transpose": ((2, 16, 9, 9), (16, 24, 2, 2), (), F.conv_transpose2d),
        "conv_wgrad": (
            (2, 16, 7, 7),
            (2, 24, 6, 6),
            [(24, 16, 2, 2)],
            lambda x, dy: torch.nn.grad.conv2d_weight(x, (24, 16, 2, 2), dy),
        ),
    }[kind]
    numbers = np.random.default_rng(0)
    a, b = (numbers.integers(20, 60, shape).astype(numpy_type(dtype)) for shape in (a, b))

    def ours(a, b):
        y = getattr(fp, kind)(a, b, *more, dtype=wanted)
        return y[1:] - y[:-1], y.max(1)

    y = theirs(exact(a), exact(b))
    assert y.max() > 2**16
    check_exactly(device, ours, (a, b), (y[1:] - y[:-1], y.amax(1)))


@pytest.mark.parametrize("turned", [False, True])
def test_tf32_runs_when_allowed(gpu, turned):
    a, b = normal((136, 200)), normal((200, 72), seed=1)
    a, b = (column_major(a), column_major(b)) if turned else (a, b)
    slack = 2.0**-10 * (exact(a).abs() @ exact(b).abs())
    check(
        "cuda",
        fp.matmul,
        (a, b),
        exact(a) @ exact(b),
        slack,
        every=True,
        filters={"require": ["tf32"]},
    )


@pytest.mark.parametrize("swapped", [False, True])
def test_tf32_rounds_as_float16_does(gpu, swapped):
    """Both have 10 bits of fraction. A quarter of these values are ties."""
    if CHECKS_VENDORS or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("it holds for our own kernels, from Hopper on")
    steps = np.arange(136 * 136, dtype="float32").reshape(136, 136) % 4096
    values = np.sign(normal((136, 136))) * (1 + steps / 4096)
    operands = (values, np.eye(136, dtype="float32"))[:: -1 if swapped else 1]
    expected, filters = values.astype("float16"), {"require": ["tf32"]}
    check_exactly("cuda", fp.matmul, operands, expected, every=True, filters=filters)


@pytest.mark.quick
def test_tf32_convolution(gpu):
    x, w = channels_last(normal((3, 40, 13, 11))), channels_last(normal((72, 40, 3, 3), seed=1))
    slack = 2.0**-10 * F.conv2d(exact(x).abs(), exact(w).abs(), padding=1)
    expected, filters = F.conv2d(exact(x), exact(w), padding=1), {"require": ["tf32"]}
    check("cuda", lambda x, w: fp.conv(x, w, padding=1), (x, w), expected, slack, filters=filters)


@pytest.mark.quick
def test_epilogue_with_every_kind_of_operand(device):
    a, b = normal((2, 137, 72), "float16"), normal((72, 72), "float16", scale=0.2)
    extras = [
        normal(shape, dtype, seed=5)
        for shape, dtype in [
            ((72,), "float32"),
            ((137, 1), "float16"),
            ((2, 137, 72), "float16"),
            ((2, 1, 1), "bfloat16"),
        ]
    ]
    extras.append(column_major(normal((137, 72), "float32")))

    def ours(a, b, columns, rows, full, batches, turned, k):
        t = fp.matmul(a, b, dtype="float32") * k + columns
        return t, fp.cast(fp.tanh(t * rows) + full, "float16"), t * batches - turned, rows > 0

    columns, rows, full, batches, turned = map(exact, extras)
    t = exact(a) @ exact(b) * 0.5 + columns
    expected = (t, torch.tanh(t * rows) + full, t * batches - turned, rows > 0)
    check(device, ours, (a, b, *extras, 0.5), expected, slack=5e-5, kernels=2)


CONVOLUTIONS = {  # input, filter, and the geometry
    "3x3": ((2, 64, 17, 23), (32, 64, 3, 3), {"padding": 1}),
    "ragged channels": ((3, 72, 9, 16), (40, 72, 3, 3), {"padding": 1}),
    "few channels": ((2, 16, 24, 9), (8, 16, 5, 3), {"padding": (2, 0)}),
    "stem": ((2, 3, 33, 30), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "one channel": ((3, 1, 40, 24), (70, 1, 3, 3), {"padding": 1}),
    "whole rows of eight": ((3, 32, 5, 24), (27, 32, 3, 3), {"padding": 1}),
    "1x1": ((2, 40, 13, 11), (136, 40, 1, 1), {}),
    "1x1 strided": ((2, 40, 13, 11), (24, 40, 1, 1), {"stride": 2}),
    "dilated, uneven": (
        (1, 24, 19, 20),
        (17, 24, 3, 2),
        {"padding": [(2, 1), (0, 3)], "dilation": (2, 3)},
    ),
    "strided, dilated": (
        (2, 8, 20, 21),
        (8, 8, 3, 4),
        {"padding": 2, "stride": (2, 3), "dilation": 2},
    ),
    "deep": ((1, 320, 5, 5), (72, 320, 3, 3), {"padding": 1}),
    "patches": ((2, 8, 24, 24), (16, 8, 12, 12), {"stride": 12}),
    "patches of a picture": ((3, 3, 16, 24), (40, 3, 4, 8), {"stride": (4, 8)}),
    "1-D": ((3, 32, 131), (48, 32, 5), {"padding": [(4, 0)], "stride": 2}),
    "3-D": ((2, 16, 5, 7, 9), (24, 16, 3, 2, 3), {"padding": (1, 0, 1), "stride": (1, 2, 1)}),
    "grouped": ((2, 32, 10, 11), (48, 8, 3, 3), {"padding": 1, "groups": 4}),
    "groups of 2": ((2, 32, 9, 7), (32, 2, 3, 3), {"padding": 1, "groups": 16, "stride": 2}),
    "groups of 4": ((1, 48, 5, 200), (48, 4, 1, 99), {"padding": (0, 9), "groups": 12}),
    "groups of 40": ((3, 120, 10, 11), (72, 40, 3, 3), {"padding": 1, "groups": 3}),
    "groups of 8": ((3, 32, 10, 11), (32, 8, 3, 3), {"padding": 1, "groups": 4}),
    "depthwise": ((2, 40, 14, 15), (40, 1, 3, 3), {"padding": 1, "groups": 40}),
    "depthwise, wide": ((1, 20, 17, 19), (20, 1, 9, 11), {"padding": (4, 3), "groups": 20}),
    "depthwise twice": ((2, 6, 14, 15), (12, 1, 5, 5), {"padding": 2, "groups": 6, "stride": 2}),
}
LAYOUTS = {"nchw": np.ascontiguousarray, "nhwc": channels_last}
VARIANTS = [("float16", "nhwc"), ("bfloat16", "nchw"), ("float32", "nhwc"), ("float64", "nchw")]


def convolve(x, w, padding=0, **geometry):
    rank = x.ndim - 2
    pairs = [
        p if isinstance(p, tuple) else (p, p)
        for p in ([padding] * rank if isinstance(padding, int) else padding)
    ]
    return CONVS[rank](F.pad(x, [n for pair in reversed(pairs) for n in pair]), w, **geometry)


def operands(case, dtype, layout):
    shape, filters, geometry = CONVOLUTIONS[case]
    x, w = normal(shape, dtype), normal(filters, dtype, seed=1, scale=0.1)
    dy = normal(convolve(exact(x), exact(w), **geometry).shape, dtype, seed=2)
    return *map(LAYOUTS[layout], (x, w, dy)), geometry


@pytest.mark.parametrize("dtype, layout", VARIANTS)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_conv(device, case, dtype, layout):
    x, w, z, geometry = operands(case, dtype, layout)
    bias = normal((z.shape[1],) + (1,) * (z.ndim - 2), dtype)
    expected = F.elu(convolve(exact(x), exact(w), **geometry) + exact(z) + exact(bias))
    slack = sum_slack(convolve(exact(x).abs(), exact(w).abs(), **geometry) + 4, dtype)
    every = device == "cuda" and dtype == "float16"
    check(
        device,
        lambda x, w, z, b: fp.elu(fp.conv(x, w, **geometry) + z + b),
        (x, w, z, bias),
        expected,
        slack,
        kernels=1,
        every=every,
    )


@pytest.mark.parametrize("dtype, layout", VARIANTS[:3])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_data_gradient(device, case, dtype, layout):
    x, w, dy, geometry = operands(case, dtype, layout)

    def theirs(dy, w):
        return gradient(lambda x: convolve(x, w, **geometry), x.shape, dy)

    expected = theirs(exact(dy), exact(w)) * (exact(x) > 0) + 1
    slack = sum_slack(theirs(exact(dy).abs(), exact(w).abs()) + 1, dtype)
    check(
        device,
        lambda dy, w, x: fp.relu_backward(fp.conv_dgrad(dy, w, x.shape, **geometry), x) + 1,
        (dy, w, x),
        expected,
        slack,
        kernels=1,
    )


@pytest.mark.parametrize("dtype, layout", VARIANTS[:3])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_filter_gradient(device, case, dtype, layout):
    x, w, dy, geometry = operands(case, dtype, layout)

    def theirs(x, dy):
        return gradient(lambda w: convolve(x, w, **geometry), w.shape, dy)

    expected = exact(w) - 0.25 * theirs(exact(x), exact(dy))
    slack = sum_slack(theirs(exact(x).abs(), exact(dy).abs()) + 1, dtype)
    every = device == "cuda" and dtype == "float16" and case in ("3x3", "ragged channels")
    check(
        device,
        lambda x, dy, w: w - 0.25 * fp.conv_wgrad(x, dy, w.shape, **geometry),
        (x, dy, w),
        expected,
        slack,
        kernels=1,
        every=every,
    )


@pytest.mark.quick
def test_many_patches_for_each_block(device):
    x, w = (
        channels_last(normal((5, 96, 100, 90), "float16")),
        channels_last(normal((48, 96, 3, 3), "float16", scale=0.1)),
    )
    slack = sum_slack(F.conv2d(exact(x).abs(), exact(w).abs(), padding=1), "float16")
    check(
        device,
        lambda x, w: fp.conv(x, w, padding=1),
        (x, w),
        F.conv2d(exact(x), exact(w), padding=1),
        slack,
        every=device == "cuda",
    )


@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": 2, "padding": 1, "output_padding": 1},
        {"stride": (1, 3), "dilation": 2, "groups": 2},
    ],
)
@pytest.mark.quick
def test_conv_transpose(device, geometry):
    x, w = normal((2, 8, 7, 9)), normal((8, 6, 3, 3), seed=1)
    expected = F.conv_transpose2d(exact(x), exact(w), **geometry)
    check(
        device,
        lambda x, w: fp.conv_transpose(x, w, **geometry),
        (x, w),
        expected,
        slack=2e-5,
        kernels=1,
    )


@pytest.mark.parametrize("dtype, layout", VARIANTS)
@pytest.mark.parametrize("padding", [0, 1, [(2, 0), (0, 3)]])
@pytest.mark.parametrize("shape, filters", [((3, 24, 17, 30), 40), ((8, 70, 40, 9), 133)])
def test_winograd(dtype, layout, padding, shape, filters):
    x, w = normal(shape, dtype), normal((filters, shape[1], 3, 3), dtype, seed=1, scale=0.1)
    x, bias = LAYOUTS[layout](x), normal((filters, 1, 1), dtype)
    expected = F.elu(convolve(exact(x), exact(w), padding) + exact(bias))
    # A result shares its roundings with the rest of its patch.
    slack = sum_slack(convolve(exact(x).abs(), exact(w).abs(), padding).max(), dtype)
    options = {"filters": {"require": ["winograd"]}, "every": (padding, dtype) == (1, "float32")}

    def ours(x, w, b):
        return fp.elu(fp.conv(x, w, padding=padding) + b)

    check("cpu", ours, (x, w, bias), expected, slack, kernels=1, **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("channels, taps", [(1072, 3), (16, 17)])  # several blocks of each
def test_narrow_groups_side_by_side(dtype, channels, taps):
    x = LAYOUTS["nhwc"](normal((1, channels, 10, 9), dtype))
    w = normal((channels, 2, taps, taps), dtype, seed=1)
    geometry = {"padding": taps // 2, "groups": channels // 2}
    expected = convolve(exact(x), exact(w), **geometry)
    slack = sum_slack(convolve(exact(x).abs(), exact(w).abs(), **geometry), dtype)
    check("cpu", lambda x, w: fp.conv(x, w, **geometry), (x, w), expected, slack)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(
    "shape, taps",
    [
        ((3, 137, 7, 7), 3),  # the second block of K starts within a window
        ((2, 2, 5, 6), 35),  # a window is longer than a block
        ((11, 9, 2, 5), 1),  # a vector spans several images
        ((3, 5, 31, 19), 3),  # too large to join, at stride 1
    ],
)
def test_results_in_planes(layout, stride, shape, taps):
    x, w = LAYOUTS[layout](normal(shape)), normal((10, shape[1], taps, taps), seed=1)
    geometry = {"padding": taps // 2, "stride": stride}
    product = convolve(exact(x), exact(w), **geometry)
    z, by_image = normal(product.shape, seed=2), normal((shape[0], 1, 1, 1), seed=3)
    graph, inputs = fp.Graph(), {"x": x, "w": w, "z": z, "by_image": by_image}
    t = {name: graph.input_like(name, array) for name, array in inputs.items()}
    y = fp.conv(t["x"], t["w"], **geometry) + t["z"] + t["by_image"]
    y = y + fp.cast(fp.arange(shape[0]).reshape(-1, 1, 1, 1), "float32")
    graph.output("y", y, strides=[step // z.itemsize for step in z.strides])

    result = np.full_like(z, np.nan)
    graph.build("cpu", engines=["cpu.planar"]).execute(inputs | {"y": result})
    expected = product + exact(z) + exact(by_image) + torch.arange(shape[0]).reshape(-1, 1, 1, 1)
    slack = sum_slack(convolve(exact(x).abs(), exact(w).abs(), **geometry) + 16, "float32")
    assert_within(result, expected.numpy(), slack)


@pytest.mark.quick
def test_int8_conv(device):
    numbers = np.random.default_rng(0)
    x, w = (
        channels_last(numbers.integers(-128, 128, s).astype("int8"))
        for s in ((2, 32, 9, 9), (24, 32, 3, 3))
    )
    expected = F.conv2d(exact(x).double(), exact(w).double(), padding=1).long()
    check_exactly(device, lambda x, w: fp.conv(x, w, padding=1), (x, w), expected)


def test_tile_padding_spreads_no_nan(device):
    x, w = (
        channels_last(normal((1, 24, 9, 9), "float16")),
        channels_last(normal((24, 24, 3, 3), "float16")),
    )
    x[0, 23, 8, 8], w[23, 0, 1, 1] = np.inf, np.nan
    expected = F.conv2d(exact(x), exact(w)).numpy()
    for name, (y,) in each_result(device, fp.conv, x, w):
        assert_within(y, expected, rounding(expected, "float16") + 1e-3, name)


@pytest.mark.quick
def test_several_contractions_pass_through_workspace(device):
    x, w1, w2 = normal((33, 48)), normal((48, 96), scale=0.2), normal((96, 48), scale=0.2)
    expected = exact(x) + F.gelu(exact(x) @ exact(w1)) @ exact(w2)
    check(
        device, lambda x, a, b: x + fp.gelu(x @ a) @ b, (x, w1, w2), expected, slack=2e-5, kernels=2
    )
