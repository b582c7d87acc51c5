"""Batch statistics, which tensor-core kernels prepare in their epilogue."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_within, candidates_of, channels_last, exact, normal, rounding, run, trace

import fuseplan as fp


def layer(x, w, b):
    y = fp.conv(x, w, padding=w.shape[-1] // 2) + b.reshape(-1, 1, 1)
    normed, mean, var = fp.batch_norm(y, return_stats=True)
    return y, mean, var, normed


def operands(dtype, images, channels, size, filters, taps, bias=0.0):
    x = normal((images, channels, size, size + 1), dtype)
    w = normal((filters, channels, taps, taps), dtype, scale=1 / taps / channels**0.5)
    return channels_last(x), channels_last(w), (normal((filters,)) + bias).astype(x.dtype)


def results(device, arrays, function=layer):
    """Of the first candidate, and of each that has the statistics in its epilogue."""
    graph, values = trace(function, *arrays)
    for candidate in candidates_of(graph, device):
        if candidate.rank == 0 or "statistics" in candidate.name.split(" + ")[0]:
            yield candidate.name, run(candidate.build(), graph, values, device).values()


SHAPES = {  # images, channels, size, filters, taps
    "cuda.wgmma": (9, 72, 37, 264, 1),
    "cuda.halo": (5, 24, 45, 40, 3),
    "cuda.stem": (6, 3, 70, 24, 5),
}


@pytest.mark.parametrize("engine", SHAPES)
def test_the_statistics_are_in_the_kernel_of_the_convolution(engine):
    pytest.importorskip("cuda.bindings")
    graph, _ = trace(layer, *operands("float16", *SHAPES[engine]))
    first, second = graph.build("sm_90").kernels
    assert (first.engine, first.knobs["statistics"], second.engine) == (engine, 1, "cuda.map")
    assert [step.purpose for step in first.steps] == [engine, "cuda.reduce"]
    assert graph.build("sm_90", max_workspace=1 << 14).workspace_size <= 1 << 14


@pytest.mark.parametrize("dtype, bias", [("float16", 0), ("float16", 300), ("bfloat16", 30)])
@pytest.mark.parametrize("engine", SHAPES)
@pytest.mark.quick
def test_they_are_those_of_the_stored_result(device, engine, dtype, bias):
    """Far from zero, E[x^2] - E[x]^2 would lose most of its digits."""
    x, w, b = arrays = operands(dtype, *SHAPES[engine], bias)
    expected = F.conv2d(exact(x), exact(w), exact(b), padding=w.shape[-1] // 2)
    for name, (y, mean, var, normed) in results(device, arrays):
        assert_within(y, expected, rounding(expected, dtype) + 1e-4, name)
        stored = exact(y)
        assert_within(mean, stored.mean((0, 2, 3)), 1e-6 * (bias + 4), name)
        assert_within(var, stored.var((0, 2, 3), correction=0), 2e-5, name)
        wanted = F.batch_norm(stored, None, None, training=True)
        assert_within(normed, wanted, rounding(wanted, dtype) + 1e-6 * (bias + 4), name)


def test_a_constant_channel_has_no_variance_and_infinity_stays_in_its_own(device):
    x, w, b = operands("float16", *SHAPES["cuda.wgmma"])
    w[:3], b[:3] = 0, (777, np.inf, np.nan)
    for name, (_, mean, var, normed) in results(device, (x, w, b)):
        assert_within(mean[:3], [777, np.inf, np.nan], 1e-4, name)
        assert_within(var[:3], [0, np.nan, np.nan], 1e-8, name)
        assert np.isfinite(var[3:]).all() and np.abs(normed[:, 0]).max() < 0.05


def test_plain_sums_and_sums_of_squares(device):
    def sums(a, b):
        y = a @ b
        wide = fp.cast(y, "float32")
        return y, y.sum(0, dtype="float32"), (wide * wide).sum(0)

    arrays = normal((777, 64), "float16"), normal((64, 136), "float16")
    for name, (y, total, squares) in results(device, arrays, sums):
        assert_within(total, exact(y).sum(0), 1e-6 * exact(y).abs().sum(0), name)
        assert_within(squares, exact(y).square().sum(0), 2e-3 * exact(y).square().sum(0), name)


def test_what_a_reduction_can_compute_again_is_not_stored():
    def gradient(dy, w, x, mean):
        dy = fp.conv_dgrad(dy, w, x.shape)
        return fp.batch_norm_backward(dy, x, mean, mean)

    x, w, _ = operands("float16", 8, 64, 56, 64, 1)
    graph, _ = trace(gradient, x, w, x, normal((64,)))
    assert graph.candidates("sm_90")[0].workspace_size < 1.2 * x.nbytes
