"""Products with a vector, which take prologues and several accumulators."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_within, check, column_major, exact, normal, trace

import fuseplan as fp


def quantized(shape, seed):
    return np.random.default_rng(seed).integers(-127, 128, shape).astype(np.int8)


def best(device, function, *arrays):
    return trace(function, *arrays)[0].build(device, exclude_engines=["cublaslt", "cudnn"])


@pytest.mark.quick
@pytest.mark.parametrize("layout", [np.asarray, column_major])
@pytest.mark.parametrize("shape", [(1, 96), (3, 1, 96)])
def test_a_dequantized_matrix_is_never_stored(device, layout, shape):
    x, scales = normal(shape), normal((70, 1), scale=0.01)
    w = layout(quantized((*shape[:-2], 70, 96), 0))

    def ours(x, w, scales):
        wide = w.astype("float32") * scales
        return fp.relu(x @ wide.transpose([*range(w.ndim - 2), -1, -2]))

    plan = best(device, ours, x, w, scales)
    assert (len(plan.steps), plan.workspace_size) == (1, 0)
    expected = F.relu(exact(x) @ (exact(w) * exact(scales)).mT)
    check(device, ours, (x, w, scales), expected, slack=1e-4, every=True, kernels=1)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_column", [False, True])
def test_a_gate_is_one_kernel(device, dtype, is_column):
    x, a, b = normal((200,), dtype), *(normal((90, 200), dtype, n, 0.1) for n in (1, 2))

    def ours(x, a, b):
        return fp.silu(a @ x) * (b @ x) if is_column else fp.silu(x @ a.T) * (x @ b.T)

    plan = best(device, ours, x, a, b)
    assert (len(plan.steps), plan.workspace_size) == (1, 0)
    expected = F.silu(exact(a) @ exact(x)) * (exact(b) @ exact(x))
    slack = 1e-5 if dtype == "float32" else 1e-13
    check(device, ours, (x, a, b), expected, slack=slack, every=True, kernels=1)


def test_prologues_and_accumulators_combine(device):
    arrays = normal((1, 64)), *(quantized((64, 40), seed) for seed in range(3))

    def function(x, *weights):
        q, k, v = (x @ (w * 0.01) for w in weights)
        return q, q * k + v

    expected = function(*(exact(array).double() for array in arrays))
    check(device, function, arrays, expected, slack=2e-4, every=True, kernels=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (x @ a)[:, ::-1] * (x @ b),
        lambda x, a, b: (x @ a) @ b,
        lambda x, a, b: (x @ (a * 2), a * 2 + b),
        lambda x, a, b: (lambda w: (x @ w, x @ w.T))(a * b),
        lambda x, a, b: x @ (a * b)[:, 1:],
        lambda x, a, b: x @ (a * b)[::-1],
        lambda x, a, b: (x * 2) @ a,
        lambda x, a, b: (x * 2) @ (x + 1).T,
        lambda x, a, b: x @ (a.reshape(4, 8, 32) * b[:4, None]).reshape(32, 32),
    ],
)
def test_neighbours_that_must_stay_right(device, function):
    arrays = normal((1, 32)), normal((32, 32), seed=1), normal((32, 32), seed=2)
    expected = function(*(array.astype(float) for array in arrays))
    check(device, function, arrays, expected, slack=2e-4, every=True)


def test_a_residual_may_still_be_overwritten_if_the_prologue_reads_it():
    x, w, r = normal((1, 48)), normal((48, 48)), normal((1, 48), seed=1)
    expected = exact(x) @ (exact(w) * exact(r).T) + exact(r)
    fp.fuse(lambda x, w, r: x @ (w * r.T) + r)(x, w, r, out=r)
    assert_within(r, expected, 1e-4)


def test_a_matrix_may_still_be_overwritten_by_its_sibling():
    x, v, y = normal((8, 8)), normal((8,)), np.empty(8, "float32")
    expected = x + 1, (x * 2) @ v
    fp.fuse(lambda x, v: (x + 1, (x * 2) @ v))(x, v, out=(x, y))
    assert_within(x, expected[0])
    assert_within(y, expected[1], 1e-5)


def test_with_a_dim():
    g = fp.Graph()
    a, b = (g.input(name, (fp.Dim("n", max=300), 40), "int8") for name in "ab")
    x = g.input("x", (40,))
    g.output("y", ((a * 0.5) @ x) * ((b * 0.25) @ x))
    plan, x = g.build("cpu"), np.arange(40, dtype=np.float32) % 3
    for n in (1, 2, 17, 300):
        a, b = quantized((n, 40), 1), quantized((n, 40), 2)
        assert_within(plan(a=a, b=b, x=x), (a * 0.5 @ x) * (b * 0.25 @ x), 0.5)
