"""Memory-bound work that takes few passes, however it lies in memory."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_within,
    channels_last,
    check,
    each_result,
    exact,
    normal,
    rounding,
    run,
    sum_slack,
    trace,
)

import fuseplan as fp


def norm_backward(dy, x, mean, rstd, scale):
    dx, dscale, dbias = fp.layer_norm_backward(dy, x, mean, rstd, scale)
    return dx, dscale, dbias, dx.sum(0)


def norm_operands(shape, dtype):
    x, dy, scale = normal(shape, dtype), normal(shape, dtype, seed=1), normal(shape[1:], dtype)
    wide = x.astype("float32")
    return dy, x, wide.mean(1, keepdims=True), 1 / wide.std(1, keepdims=True), scale


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(9001, 96), (1300, 768), (700, 4096), (33, 250), (3, 5)])
def test_a_norms_gradients(device, shape, dtype):
    arrays = norm_operands(shape, dtype)
    dy, x, mean, rstd, scale = map(exact, arrays)
    normed, g = (x - mean) * rstd, dy * scale
    dx = rstd * (g - g.mean(1, True) - normed * (g * normed).mean(1, True))
    graph, values = trace(norm_backward, *arrays)
    expected = dx, (dy * normed).sum(0), dy.sum(0)
    slacks = 2e-5 * rstd, *[sum_slack(4 * dy.abs().sum(0), dtype)] * 2
    found = graph.candidates(device)
    assert device == "cpu" or any("column_sums" in each.name for each in found)
    for candidate in found[: 2 if device == "cpu" else None]:
        *results, total = run(candidate.build(), graph, values, device).values()
        for result, wanted, slack in zip(results, expected, slacks, strict=True):
            assert_within(
                result, wanted, rounding(wanted, dtype) + np.asarray(slack), candidate.name
            )
        # The last sum may be of dx as it is stored.
        bound = (rounding(dx, dtype) + np.asarray(slacks[0])).sum(0) + rounding(dx.sum(0), dtype)
        assert_within(total, dx.sum(0), bound, candidate.name)


def test_a_norms_gradients_read_their_operands_once():
    pytest.importorskip("cuda.bindings")
    graph, _ = trace(norm_backward, *norm_operands((4096, 768), "bfloat16"))
    (kernel,) = graph.build("sm_90").kernels
    assert "SUMS = 3" in kernel.source


def test_the_sums_may_come_before_the_rows(device):
    def work(dy, x):
        return (dy * x).sum(0), (x * (dy * x).mean(1, keepdims=True)).max(1)

    dy, x = normal((600, 96)), normal((600, 96), seed=1)
    products = exact(dy) * exact(x)
    expected = products.sum(0), (exact(x) * products.mean(1, keepdim=True)).amax(1)
    check(device, work, (dy, x), expected, slack=1e-4, every=True)
    assert any("column_sums" in each.name for each in trace(work, dy, x)[0].candidates("sm_90"))


def test_sums_of_what_the_rows_have_changed_stay_apart():
    def work(x):
        centred = x - x.mean(1, keepdims=True)
        return centred, centred[::-1].sum(0)

    found = trace(work, normal((512, 64)))[0].candidates("sm_90")
    assert not any("column_sums" in candidate.name for candidate in found)


@pytest.mark.parametrize("shape, dtype", [((5, 128256), "bfloat16"), ((140, 300001), "float32")])
def test_every_way_along_long_rows(gpu, shape, dtype):
    x = normal(shape, dtype, scale=3)
    x[1, : shape[1] // 2] = -np.inf
    expected = exact(x).softmax(1)
    check("cuda", fp.softmax, (x,), expected, 4e-6 * expected, ulps=2, kernels=1, every=True)


def test_long_rows_go_to_clusters():
    pytest.importorskip("cuda.bindings")
    graph, _ = trace(fp.softmax, normal((4, 50000), "float16"))
    assert "__cluster_dims__" in graph.build("sm_90").kernels[0].source


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_group_norm_with_channels_last(device, dtype):
    x = channels_last(normal((2, 80, 120, 110), dtype) + 3)
    scale = normal((80,), dtype)

    def ours(x, scale):
        return fp.silu(fp.group_norm(x, 8, scale))

    check(device, ours, (x, scale), F.silu(F.group_norm(exact(x), 8, exact(scale))), slack=2e-5)
    assert trace(ours, x, scale)[0].candidates(device)[0].workspace_size < x.nbytes / 4


@pytest.mark.parametrize("shape", [(2, 9, 5, 3), (1, 40, 31, 10), (3, 17, 4, 64), (1, 3, 900, 7)])
def test_rows_that_interleave_in_short_runs(device, shape):
    x, axes = normal(shape) + 3, (1, 3)

    def function(x):
        each = {"axis": axes, "keepdims": True}
        return x - x.mean(**each), x.max(**each) - x, (x > 5.5).any(**each) & (x > 3)

    check(device, function, (x,), function(x.astype(np.float64)), slack=1e-6)


def test_short_runs_are_reduced_last(device):
    x = np.random.default_rng(0).integers(-99, 99, (700, 600, 6)).astype("int8")

    def ours(x):
        return x.sum((0, 2)), x.max((0, 2)), fp.any(x > 97, (0, 2))

    check(device, ours, (x,), (x.sum((0, 2)), x.max((0, 2)), (x > 97).any((0, 2))))


def rotary(x, cos, sin, cat=fp.concatenate):
    half = x.shape[-1] // 2
    return x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("width", [2, 26, 128])
def test_a_rotary_embedding_is_one_kernel(device, width, dtype):
    arrays = normal((2, 37, 3, width), dtype), *(normal((37, 1, width), dtype, s) for s in (1, 2))
    expected = rotary(*map(exact, arrays), cat=torch.cat)
    check(device, rotary, arrays, expected, sum_slack(16, dtype), kernels=1)


def test_a_rotary_embedding_runs_in_place(device):
    arrays = normal((300, 4, 64)), normal((300, 1, 64), seed=1), normal((300, 1, 64), seed=2)
    expected = rotary(*map(exact, arrays), cat=torch.cat)
    x, cos, sin = (torch.from_numpy(array).to(device) for array in arrays)
    trace(rotary, *arrays)[0].build(device).execute({"x0": x, "x1": cos, "x2": sin, "y0": x})
    assert_within(x.cpu().numpy(), expected, 1e-5)


def test_work_on_parts_meets_every_kind_of_operand(device):
    def work(x, w, cat=fp.concatenate):
        swapped, doubled = cat([x[8:], x[:8]]), cat([x[:, :12], x[:, :12] * 2], 1)
        return swapped * swapped + doubled, cat([x[:8] + 1, x[8:]]) * 3 + x @ w

    x, w = normal((16, 24)), normal((24, 24))
    check(device, work, (x, w), work(exact(x), exact(w), torch.cat), slack=2e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(3, 40, 49), (1, 1000, 3), (5, 8, 1001)])
def test_rows_that_are_no_whole_vectors(device, shape, dtype):
    x, by_row, by_column = normal(shape, dtype), normal((shape[1], 1)), normal(shape[2:], dtype)

    def ours(x, by_row, by_column):
        return fp.cast(x * by_row + by_column + fp.arange(shape[2]), dtype)

    expected = exact(x) * exact(by_row) + exact(by_column) + torch.arange(shape[2])
    check(device, ours, (x, by_row, by_column), expected, slack=2e-4, kernels=1)


@pytest.mark.parametrize(
    "dtype, length", [("bfloat16", 50257), ("float16", 1027), ("float32", 9001)]
)
def test_long_rows_that_are_no_whole_vectors(device, dtype, length):
    x, w = normal((11, length), dtype, scale=3), normal((length,), dtype, seed=1)
    x[range(8), [0, 1, 3, 6, -1, -2, -5, -7]] = 13  # the edges count most
    expected = (exact(x) + exact(w)).softmax(1).numpy()
    for name, (y,) in each_result(device, lambda x, w: fp.softmax(x + w), x, w, every=True):
        assert_within(y, expected, rounding(expected, dtype, 40 if dtype == "float32" else 2), name)


def test_a_bundle_of_equal_programs(device):
    arrays = [normal((n,), seed=n) for n in (1, 70001, *range(5, 130))]
    expected = [x * 2 + 1 for x in arrays]
    names = []
    for name, results in each_result(
        device, lambda *xs: tuple(x * 2 + 1 for x in xs), *arrays, kernels=1
    ):
        assert all(np.array_equal(*pair) for pair in zip(results, expected, strict=True))
        names.append(name)
    assert "parts=127" in names[0]
