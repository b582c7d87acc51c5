"""Ways in which libraries of this kind have given wrong numbers, each with the right ones."""

import math
import mmap

import numpy as np
import pytest
import torch
from support import (
    Placed,
    candidates_of,
    channels_last,
    check,
    check_exactly,
    each_result,
    iota,
    run,
    trace,
)

import fuseplan as fp

NAN, INF = math.nan, math.inf


def f32(*values):
    return np.array(values, "float32")


def signal(*values):
    return f32(*values).reshape(1, 1, -1)


def restrided(array, strides, shape=None):
    return np.lib.stride_tricks.as_strided(array, shape, [s * array.itemsize for s in strides])


def on(device, array):
    return torch.from_numpy(array.copy()).to(device)


# Strides, alignment and views


@pytest.mark.parametrize("x_strides", [(9, 9, 3, 1), (9, 1, 3, 1), (1, 777, 3, 1)])
@pytest.mark.parametrize("w_strides", [(4, 4, 2, 1), (4, 1, 2, 1)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_strides_of_size_one_axes_mean_nothing(device, x_strides, w_strides, dtype):
    x, w = (
        restrided(iota(1, 1, 3, 3, dtype=dtype), x_strides),
        restrided(iota(2, 1, 2, 2, dtype=dtype), w_strides),
    )
    check_exactly(device, fp.conv, (x, w), [[[[19, 25], [37, 43]], [[51, 73], [117, 139]]]])


@pytest.mark.parametrize("copies", [1, 64])
def test_zero_strides(device, copies):
    x = np.broadcast_to(np.tile(f32(1, 2, 3), copies), (4, 3 * copies))
    check_exactly(
        device,
        lambda x: (x.sum(0), x.sum(1), x.sum()),
        (x,),
        ([4, 8, 12] * copies, [6 * copies] * 4, 24 * copies),
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_negative_strides(device, dtype):
    x = signal(1, 2, 4, 8, 16).astype(dtype)[..., ::-1]
    check_exactly(device, fp.conv, (x, signal(1, 10).astype(dtype)), signal(96, 48, 24, 12))


def test_misalignment_after_warm_up(device):
    memory, ones = (
        on(device, (np.arange(80) % 7).astype("float16")),
        on(device, np.ones((16, 8), "float16")),
    )
    product = fp.fuse(lambda a, b: a @ b)
    for offset, step, column in [
        (0, 16, [43, 47, 51, 48]),
        (1, 16, [45, 49, 53, 43]),
        (0, 17, [43, 49, 48, 47]),
    ]:
        assert (
            product(memory.as_strided((4, 16), (step, 1), offset), ones).T.tolist() == [column] * 8
        )

    plan = trace(fp.matmul, memory[:64].view(4, 16), ones)[0].build(device)
    with pytest.raises(fp.BindError, match="aligned to 2 bytes"):
        plan(x0=memory[1:65].view(4, 16), x1=ones)
    arrays = (memory.cpu().numpy(), ones.cpu().numpy())
    check_exactly(
        device, lambda x, b: (x[1:65].reshape(4, 16) @ b).T, arrays, [[45, 49, 53, 43]] * 8
    )


def test_a_strided_output_with_a_ragged_tail(device):
    buffer = on(device, np.full((3, 24), -7, "float32"))
    fp.sum(on(device, iota(3, 5, 17)), axis=1, out=buffer[:, 2:19])
    assert buffer.tolist() == [
        [-7] * 2 + [425 * i + 5 * j + 170 for j in range(17)] + [-7] * 5 for i in range(3)
    ]


# Cache keys


def test_constants_keep_every_bit(device):
    for c in (2, 3, 2 + 2**-22, -1.0, -2.0):
        check_exactly(device, lambda x, c=c: x * c, (f32(1, 2),), f32(c, 2 * c))
    for zero, expected in ((0.0, INF), (-0.0, -INF)):
        check_exactly(device, lambda x, zero=zero: 1 / (x * zero), (f32(1),), [expected])


def test_the_same_shape_with_other_strides(device):
    memory = on(device, iota(6))
    for strides, expected in [((3, 1), [3, 12]), ((1, 2), [6, 9]), ((3, 1), [3, 12])]:
        assert fp.sum(memory.as_strided((2, 3), strides), axis=1).tolist() == expected
    with pytest.raises(fp.BindError, match=r"strides \(1, 2\)"):
        trace(fp.sum, iota(2, 3))[0].build(device)(x0=memory.as_strided((2, 3), (1, 2)))


# Fusion that changes the meaning


@pytest.mark.parametrize("dtype, copies", [("float32", 1), ("float16", 64)])
@pytest.mark.parametrize(
    "shape, expected", [((2, 1), [[119, 122], [243, 250]]), ((1, 2), [[119, 222], [143, 250]])]
)
def test_the_broadcast_axis_of_a_square_result(device, shape, expected, dtype, copies):
    a, b = np.tile(f32([1, 2], [3, 4]), (copies, 1)), np.tile(f32([5, 6], [7, 8]), (1, copies))
    bias = np.tile(f32(100, 200), copies).reshape([-1 if size == 2 else 1 for size in shape])
    check_exactly(
        device,
        lambda a, b, c: a @ b + c,
        [x.astype(dtype) for x in (a, b, bias)],
        np.tile(expected, (copies, copies)),
    )


def test_an_intermediate_that_is_also_an_output(device):
    def ours(x, w):
        t = fp.conv(x, w) + 0.5
        return t, fp.relu(t)

    check_exactly(
        device,
        ours,
        (signal(3, 1, 4, 1), signal(1, -1)),
        (signal(2.5, -2.5, 3.5), signal(2.5, 0, 3.5)),
        kernels=1,
    )


@pytest.mark.parametrize("size", [2, 1024])
def test_an_output_that_overlaps_an_input(device, size):
    x = on(device, iota(size, size))
    with pytest.raises(fp.BindError, match="overlaps"):
        fp.fuse(lambda x: x + x.T)(x, out=x)
    assert (x.cpu().numpy() == iota(size, size)).all()


def test_an_output_may_be_its_own_pointwise_operand(device):
    c = on(device, np.ones((200, 136), "float16"))
    fp.fuse(lambda c, a, b: c + a @ b)(c, c[:, :8] * 2, c[:8] * 3, out=c)
    assert (c == 49).all()
    fp.softmax(c, out=c)
    assert (c == 1 / 136).all()


# NaN, infinity and signed zero


@pytest.mark.parametrize("dtype, copies", [("float32", 1), ("float16", 100)])
def test_nan_passes_through_relu_and_max(device, dtype, copies):
    x = np.tile(signal(NAN, -1, 2, -INF, INF), copies).astype(dtype)
    check_exactly(
        device,
        lambda x, w: fp.relu(fp.conv(x, w)),
        (x, signal(1).astype(dtype)),
        np.tile(signal(NAN, 0, 2, 0, INF), copies),
    )
    check_exactly(device, fp.max, (np.tile(f32(1, NAN, 3), copies).astype(dtype),), NAN)


@pytest.mark.parametrize("channels", [1, 32])
def test_max_pool_with_nan_ties_and_padding(device, channels):
    def wide(*values):
        return channels_last(np.tile(signal(*values), (1, channels, 1)))

    def ours(x, dy):
        y, indices = fp.max_pool(x, 2, return_indices=True)
        return y, indices, fp.max_pool_backward(dy, indices, x.shape, 2)

    expected = (wide(-INF, NAN, 5), wide(0, 3, 4), wide(10, 0, 0, 20, 30, 0))
    check_exactly(device, ours, (wide(-INF, -INF, 1, NAN, 5, 5), wide(10, 20, 30)), expected)
    check_exactly(device, lambda x: fp.max_pool(x, 3, 1, 1), (wide(-3, -2, -1),), wide(-2, -1, -1))


def test_no_algebra_ignores_zero(device):
    expected = ([INF, INF], [INF, -INF], [NAN, NAN])
    check_exactly(
        device,
        lambda x, y: (1 / (x + 0.0), 1 / -x, y * 0),
        (f32(-0.0, 0.0), f32(INF, NAN)),
        expected,
    )
    check_exactly(
        device, fp.matmul, (f32([1, 2], [3, 4]), f32([5, 6], [7, 8])), [[19, 22], [43, 50]]
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_activations_do_not_overflow(device, dtype):
    def ours(x):
        return fp.gelu(x, "tanh"), fp.gelu_backward(1.0, x, "tanh"), fp.tanh(x)

    check(
        device,
        ours,
        (np.array([-100, -14, 11, 100], dtype),),
        ([0, 0, 11, 100], [0, 0, 1, 1], [-1, -1, 1, 1]),
        slack=1e-6,
        ulps=0,
    )


# Lost precision


def test_float16_accumulates_in_float32(device):
    ones = np.ones(70_000, "float16")
    check_exactly(device, fp.sum, (np.array([40000, 40000, -40000, -40000], "float16"),), 0)
    check_exactly(device, fp.mean, (ones,), 1, every=True)
    check_exactly(device, fp.matmul, (ones[None, :4096], ones[:4096, None]), [[4096]])


@pytest.mark.parametrize(
    "norm",
    [
        fp.layer_norm,
        lambda x: fp.batch_norm(x.reshape(-1, 1)).reshape(-1),
        lambda x: fp.group_norm(x.reshape(1, -1), 1).reshape(-1),
        lambda x: fp.group_norm(x.reshape(1, 1, -1), 1).reshape(-1),
    ],
)
def test_variance_does_not_cancel(device, norm):
    check(
        device,
        norm,
        (f32(30000, 30001, 30002, 30003),),
        [-1.341635, -0.447212, 0.447212, 1.341635],
        slack=1e-6,
    )
    check_exactly(device, norm, (np.full(256, 777, "float32"),), np.zeros(256))


def test_tf32_is_never_silent(device):
    a = np.full((64, 64), 1 + 2**-12, "float32")
    check_exactly(device, fp.matmul, (a, np.eye(64, dtype="float32")), a, every=True)


# Empty tensors and window edges


def test_empty_extents(device):
    empty = np.zeros((2, 0), "float32")
    check_exactly(
        device,
        lambda a, b, c: fp.relu(a @ b + c),
        (empty, iota(0, 3), f32(1, -2, 3)),
        [[1, 0, 3]] * 2,
    )
    check_exactly(device, fp.matmul, (iota(0, 4), iota(4, 3)), iota(0, 3))
    check_exactly(
        device,
        lambda x, y: (fp.sum(x, 1), fp.sum(y, [])),
        (empty, iota(2, 3)),
        ([0, 0], iota(2, 3)),
    )
    with pytest.raises(fp.GraphError, match="empty"):
        fp.max(empty, axis=1)


def test_a_filter_wider_than_the_input():
    with pytest.raises(fp.GraphError, match="spans 5 elements, and the padded input has 4"):
        fp.conv(signal(1, 2, 3, 4), signal(1, 1, 1), stride=3, dilation=2)


@pytest.mark.parametrize("length", [5, 6])
def test_a_data_gradient_writes_its_gaps(device, length):
    expected = signal(10, 0, 20, 0, 30, 0)[..., :length]
    check_exactly(
        device,
        lambda dy, w: fp.conv_dgrad(dy, w, (1, 1, length), stride=2),
        (signal(1, 2, 3), signal(10)),
        expected,
    )


@pytest.mark.parametrize("counts, expected", [(True, [1, 3, 5, 3]), (False, [1.5, 3, 5, 6])])
def test_the_average_pool_divisor(device, counts, expected):
    check_exactly(
        device,
        lambda x: fp.avg_pool(x, 3, 2, 1, True, counts),
        (signal(1, 2, 3, 4, 5, 6),),
        signal(*expected),
    )


# Size limits


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_offsets_past_31_bits(device, layout):
    if device == "cpu" and layout is torch.channels_last:
        pytest.skip("one 4 GiB array is enough for the CPU, whose offsets always have 64 bits")
    x = torch.empty(
        (1, 513, 2048, 2048), dtype=torch.float16, device=device, memory_format=layout
    ).fill_(1)
    x[:, -1] = 3
    w = torch.ones((1, 513, 1, 1), dtype=torch.float16, device=device)
    found = candidates_of(trace(fp.conv, x, w)[0], device)
    for candidate in {c.name.split("_")[0]: c for c in reversed(found)}.values():
        assert (candidate.build()(x0=x, x1=w) == 515).all(), candidate.name


def test_a_tiny_view_with_huge_strides(device):
    size = 2**31 + 2
    if device == "cpu":  # untouched pages cost nothing
        memory = torch.frombuffer(mmap.mmap(-1, 4 * size), dtype=torch.float32)
    else:
        memory = torch.empty(size, device=device)
    x = memory.as_strided((3, 2), (2**30, 1))
    x.copy_(torch.tensor([[1, 2], [3, 4], [5, 6]]))
    assert fp.sum(x, axis=1).tolist() == [3, 7, 11]
    assert (fp.add(x, 1)[2].tolist(), fp.matmul(x, x[0]).tolist()) == ([6, 7], [5, 11, 17])


def test_more_than_65535_blocks(device):
    numbers = np.arange(70_000, dtype="float32")[:, None, None]
    x = numbers * np.ones((2, 2), "float32")
    check_exactly(device, fp.matmul, (x, np.ones_like(x)), 2 * x)
    check_exactly(device, fp.conv, (x, np.ones((1, 2, 2), "float32")), 4 * numbers)
    check_exactly(device, lambda x: fp.max_pool(x, 2), (x,), x[..., :1])
    check_exactly(
        device,
        lambda x: fp.layer_norm(x, eps=0.0),
        (x + f32(0, 2),),
        np.broadcast_to(f32(-1, 1), x.shape),
    )


def test_a_workspace_one_byte_short_is_refused(device):
    graph, values = trace(lambda x: x @ x @ x, np.eye(32, dtype="float32"))
    plan, y = graph.build(device), Placed((32, 32), (32, 1), "float32", device)
    short = Placed((plan.workspace_size - 1,), (1,), "uint8", device)
    with pytest.raises(fp.BindError, match="4095 bytes"):
        plan.execute({"x0": on(device, values["x0"]), "y0": y.array}, short.array)
    assert np.isnan(y.result()).all()
    assert (run(plan, graph, values, device)["y0"] == np.eye(32)).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_group_can_do_without_workspace(device, dtype):
    x, w = np.ones((2, 16, 32, 32), dtype), np.ones((16, 16, 3, 3), dtype)
    for _, (y,) in each_result(
        device, lambda x, w: fp.conv(x, w, padding=1), x, w, filters={"max_workspace": 0}
    ):
        assert (y[:, :, [0, 0, 1], [0, 1, 1]] == [64, 96, 144]).all()
