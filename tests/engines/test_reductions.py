"""Reductions, softmax and the norms."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, channels_last, check, check_exactly, exact, normal, sum_slack

import fuseplan as fp

ALL_AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


@pytest.mark.parametrize("axes", ALL_AXES)
@pytest.mark.parametrize(
    "shape, dtype",
    [((5, 33, 17), "float64"), ((64, 72, 128), "float16"), ((3, 40001, 3), "float32")],
)
def test_one_pass_over_any_axes(device, shape, dtype, axes):
    x = normal(shape, dtype, scale=0.1)
    wide = exact(x)

    def ours(x):
        return fp.sum(x, axes), fp.sum(x * x, axes), fp.max(x, axes) * 2, x + 1

    expected = (wide.sum(axes), (wide * wide).sum(axes), wide.amax(axes) * 2, wide + 1)
    check(
        device,
        ours,
        (x,),
        expected,
        sum_slack(wide.abs().sum(axes).max(), dtype),
        kernels=1,
        every=True,
    )


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("shape", [(70, 19), (300, 2048)])
@pytest.mark.quick
def test_the_first_of_tied_extremes_wins(device, shape, axis):
    x = np.random.default_rng(0).integers(0, 50, shape).astype("float32")
    if axis is not None:
        x[5:, 7] = x[9, 3:] = np.nan
    expected = (x.argmax(axis), x.argmin(axis), x.min(axis))
    check_exactly(
        device,
        lambda x: (fp.argmax(x, axis), fp.argmin(x, axis), fp.min(x, axis)),
        (x,),
        expected,
        every=True,
    )


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_statistics(device, axis):
    x = 1 + normal((37, 45), scale=0.01)
    wide = x.astype(float)

    def ours(x):
        norms = (fp.norm(x, order, axis) for order in (0, 1, 2, 3, np.inf, -np.inf))
        return (
            fp.mean(x, axis, keepdims=True),
            fp.var(x, axis, ddof=1),
            fp.std(x, axis),
            fp.prod(x, axis),
            *norms,
        )

    flat = wide.ravel() if axis is None else wide
    norms = (np.linalg.norm(flat, order, axis) for order in (0, 1, 2, 3, np.inf, -np.inf))
    expected = (
        wide.mean(axis, keepdims=True),
        wide.var(axis, ddof=1),
        wide.std(axis),
        wide.prod(axis),
        *norms,
    )
    check(device, ours, (x,), expected, ulps=64)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int64"])
def test_integers_and_bool(device, dtype):
    x = (np.random.default_rng(0).integers(-99, 99, (40, 300)) * np.arange(40)[:, None]).astype(
        dtype
    )
    names = ("sum", "max", "min", "any", "all", "argmax")
    check_exactly(
        device,
        lambda x: tuple(getattr(fp, n)(x, axis=1) for n in names),
        (x,),
        tuple(getattr(np, n)(x, axis=1).astype(int) for n in names),
    )


@pytest.mark.parametrize("shape, axis", [((2**23 + 5,), 0), ((2**21, 4), 0)])
def test_long_sums_stay_accurate(device, shape, axis):
    x = np.full(shape, 0.1, "float32")
    check(device, lambda x: fp.sum(x, axis), (x,), exact(x).sum(axis), ulps=64, every=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(9, 5), (33, 768), (3, 4099), (130, 16384), (2, 50257)])
@pytest.mark.quick
def test_residual_norm_and_activation_are_one_kernel(device, shape, dtype):
    x, r, scale, bias = (
        normal(shape, dtype),
        normal(shape, dtype, seed=1),
        normal(shape[1:], dtype),
        normal(shape[1:], dtype, seed=2),
    )
    total = exact(x) + exact(r)
    expected = (total, F.silu(F.layer_norm(total, shape[1:], exact(scale), exact(bias))))

    def ours(x, r, scale, bias):
        total = x + r
        return total, fp.silu(fp.layer_norm(total, scale, bias))

    check(device, ours, (x, r, scale, bias), expected, sum_slack(8, dtype), kernels=1)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_row_normalization_written_by_hand_is_one_kernel(device, axis):
    def normalize(library, x, **keep):
        centered = x - library.mean(x, axis, **keep)
        grown = library.exp(centered - library.max(centered, axis, **keep))
        return grown / library.sum(grown, axis, **keep)

    x = normal((20, 35, 136))
    expected = normalize(np, x.astype(float), keepdims=True)
    check(device, lambda x: normalize(fp, x, keepdims=True), (x,), expected, ulps=32, kernels=1)


def gradients(function, dy, *arrays):
    leaves = [exact(array).requires_grad_() for array in arrays]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, exact(dy))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.quick
def test_softmax(device, dtype, axis):
    x, dy = normal((70, 200), dtype, scale=3), normal((70, 200), dtype, seed=1)
    x[3, 5:9] = -np.inf

    def ours(x, dy):
        y = fp.softmax(x, axis)
        return y, fp.softmax_backward(dy, y, axis)

    check(
        device,
        ours,
        (x, dy),
        gradients(lambda x: x.softmax(axis), dy, x),
        sum_slack(4, dtype),
        kernels=1,
    )


def layer(dy, x, scale, bias):
    y, *statistics = fp.layer_norm(x, scale, bias, axis=(2, 3), return_stats=True)
    return y, *fp.layer_norm_backward(dy, x, *statistics, scale, axis=(2, 3))


def rms(dy, x, scale, bias):
    y, rstd = fp.rms_norm(x, scale, bias, return_stats=True)
    return y, *fp.rms_norm_backward(dy, x, rstd, scale)


def group(dy, x, scale, bias):
    y, *statistics = fp.group_norm(x, 3, scale, bias, return_stats=True)
    return y, *fp.group_norm_backward(dy, x, 3, *statistics, scale)


def batch(dy, x, scale, bias):
    y, *statistics = fp.batch_norm(x, scale=scale, bias=bias, return_stats=True)
    return y, *fp.batch_norm_backward(dy, x, *statistics, scale)


NORMS = {  # the axes of the scale, and PyTorch's version
    layer: (slice(2, 4), lambda x, s, b: F.layer_norm(x, s.shape, s, b)),
    rms: (slice(3, 4), lambda x, s, b: F.rms_norm(x, s.shape, s, eps=1e-5) + b),
    group: (slice(1, 2), lambda x, s, b: F.group_norm(x, 3, s, b)),
    batch: (slice(1, 2), lambda x, s, b: F.batch_norm(x, None, None, s, b, training=True)),
}


@pytest.mark.parametrize(
    "shape, dtype, layout",
    [((4, 12, 9, 12), "float64", np.asarray), ((8, 24, 48, 50), "float32", channels_last)],
)
@pytest.mark.parametrize("ours", NORMS)
def test_norms_forward_and_backward(device, ours, shape, dtype, layout):
    axes, theirs = NORMS[ours]
    dy, x = layout(normal(shape, dtype, scale=0.01)), layout(normal(shape, dtype, seed=1) + 3)
    scale, bias = normal(shape[axes], dtype), normal(shape[axes], dtype, seed=1)
    check(
        device,
        ours,
        (dy, x, scale, bias),
        gradients(theirs, dy, x, scale, bias),
        sum_slack(8, dtype),
    )


def test_inference_batch_norm_joins_the_convolution(device):
    x, w = channels_last(normal((2, 8, 9, 9))), normal((16, 8, 3, 3), scale=0.1)
    mean, var, scale, bias = (abs(normal((16,), seed=i)) + 0.5 for i in range(4))
    expected = F.batch_norm(F.conv2d(exact(x), exact(w)), *map(exact, (mean, var, scale, bias)))
    check(
        device,
        lambda x, w, *rest: fp.batch_norm(fp.conv(x, w), *rest),
        (x, w, mean, var, scale, bias),
        expected,
        slack=2e-5,
        kernels=1,
    )


@pytest.mark.parametrize("length", [8, 15, 16, 64, 65])
def test_short_rows_on_the_cpu(length):
    x = normal((1003, length))

    def ours(x):
        return fp.softmax(x, 1), fp.argmax(x, 1), fp.sum(x, 1)

    wide = exact(x)
    check("cpu", ours, (x,), (wide.softmax(1), wide.argmax(1), wide.sum(1)), slack=1e-5)
    check("cpu", lambda x: fp.softmax(x, 1), (x,), wide.softmax(1), slack=1e-6)
