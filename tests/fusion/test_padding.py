"""Uneven padding: a border of zeros before a convolution, or a slice after it."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_within, channels_last, check, exact, normal

import fuseplan as fp


def padded(x, widths, value=0):
    return F.pad(exact(x), [n for pair in reversed(widths) for n in pair], value=value)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "filters", "widths", "geometry"),
    [
        ((2, 16, 10, 9), (32, 16, 3, 3), [(0, 1), (1, 1)], {"stride": 2}),
        ((2, 3, 12, 12), (16, 3, 3, 3), [(0, 1), (0, 1)], {"stride": 2}),
        ((2, 16, 7, 9), (16, 1, 5, 5), [(1, 2), (2, 0)], {"groups": 16, "padding": 1}),
        ((2, 16, 21), (16, 1, 4), [(3, 0)], {"groups": 16}),
        ((1, 16, 5), (8, 16, 2), [(8, 0)], {"dilation": 8}),
    ],
)
def test_the_convolution_pads_for_itself(device, dtype, shape, filters, widths, geometry):
    x, w = channels_last(normal(shape, dtype)), channels_last(normal(filters, dtype, scale=0.1))
    convolve = F.conv2d if len(shape) == 4 else F.conv1d
    expected = convolve(padded(x, widths), exact(w), **geometry).relu()

    def ours(x, w):
        return fp.relu(fp.conv(fp.pad(x, [(0, 0), (0, 0), *widths]), w, **geometry))

    check(device, ours, (x, w), expected, slack=1e-5, kernels=1)


def test_so_does_the_gradient_of_its_filter(device):
    x, dy = channels_last(normal((2, 8, 6, 6))), channels_last(normal((2, 16, 3, 3)))
    widths, filters = [(0, 0), (0, 0), (0, 1), (0, 1)], (16, 8, 3, 3)
    expected = torch.nn.grad.conv2d_weight(padded(x, widths), filters, exact(dy), stride=2)

    def ours(x, dy):
        return fp.conv_wgrad(fp.pad(x, widths), dy, filters, stride=2)

    check(device, ours, (x, dy), expected, slack=1e-5, kernels=1)


@pytest.mark.parametrize(
    ("widths", "value"),
    [
        ([(0, 0), (0, 0), (1, 0), (0, 1)], 1),
        ([(0, 0), (1, 0), (1, 0), (0, 1)], 0),
        ([(0, 1), (0, 0), (1, 0), (0, 1)], 0),
        ([(0, 0), (0, 0), (5, 0), (0, 1)], 0),
    ],
)
def test_any_other_border_is_stored(device, widths, value):
    x, w = normal((2, 4, 6, 6)), normal((8, 4 + widths[1][0], 3, 3), scale=0.1)
    expected = F.conv2d(padded(x, widths, value), exact(w))

    def ours(x, w):
        return fp.conv(fp.pad(x, widths, value), w)

    check(device, ours, (x, w), expected, slack=1e-5, kernels=2)


def test_a_border_with_other_readers_and_a_masked_pooling(device):
    x, w, widths = normal((2, 4, 6, 6)), normal((8, 4, 3, 3)), [(0, 0), (0, 0), (1, 0), (0, 1)]
    wide, pooled = padded(x, widths), F.max_pool2d(exact(x), 3, 1, 1)
    masked = torch.where(exact(x) > 0, pooled, 0)
    expected = (F.conv2d(wide, exact(w)), F.conv2d(wide, wide), F.conv2d(masked, exact(w)))

    def ours(x, w):
        wide, masked = fp.pad(x, widths), fp.where(x > 0, fp.max_pool(x, 3, 1, 1), 0)
        return fp.conv(wide, w), fp.conv(wide, wide), fp.conv(masked, w)

    check(device, ours, (x, w), expected, slack=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("groups", [1, 16])
def test_cutting_off_the_last_positions_keeps_the_epilogue(device, dtype, groups):
    x, bias = channels_last(normal((2, 16, 21), dtype)), normal((16, 1), dtype)
    w = channels_last(normal((16, 16 // groups, 4), dtype, scale=0.1))
    whole = F.conv1d(exact(x), exact(w), padding=3, groups=groups) + exact(bias)

    def ours(x, w, bias):
        return fp.relu((fp.conv(x, w, padding=3, groups=groups) + bias)[..., :21]) * x

    expected = whole[..., :21].relu() * exact(x)
    check(device, ours, (x, w, bias), expected, slack=1e-5, kernels=1)


@pytest.mark.parametrize(
    "after",
    [
        lambda y, z: y[..., 2:],
        lambda y, z: y[..., :3],
        lambda y, z: y[..., :10:2],
        lambda y, z: y[:1, :, :9],
        lambda y, z: y[:, :3, :9],
        lambda y, z: (y + z)[..., :9],
        lambda y, z: (y * y)[..., :9],
        lambda y, z: y[..., :9] + y[..., 2:],
        lambda y, z: (y + 1)[..., :9] * y.sum(),
        lambda y, z: (y + z[:2, None, None, None])[..., :9],
    ],
)
def test_any_other_slice_of_a_convolution(device, after):
    x, w, z = normal((2, 4, 9)), normal((8, 4, 3), scale=0.1), normal((11,))
    expected = after(F.conv1d(exact(x), exact(w), padding=2), exact(z))

    def ours(x, w, z):
        return after(fp.conv(x, w, padding=2), z)

    check(device, ours, (x, w, z), expected, slack=1e-4)


def test_a_causal_stack_at_every_length():
    w, widths = normal((8, 8, 3), scale=0.2), [(0, 0), (0, 0), (2, 0)]
    graph = fp.Graph()
    y, filters = graph.input("x", (2, 8, fp.Dim("length", max=40))), graph.constant("w", w)
    y = fp.tanh(fp.conv(y, filters, padding=2)[..., :-2])
    for stride in (1, 2):
        y = fp.tanh(fp.conv(fp.pad(y, widths), filters, stride))
    graph.output("y", y)
    plan = graph.build("cpu")

    assert len(plan.kernels) == 3
    for length in (1, 2, 3, 17, 40):
        expected = x = normal((2, 8, length))
        for stride in (1, 1, 2):
            expected = F.conv1d(padded(expected, widths), exact(w), stride=stride).tanh().numpy()
        assert_within(plan(x=x), expected, 1e-5)
