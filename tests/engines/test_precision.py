"""No accuracy is lost in silence: to a default type, a long sum or a thread's float mode."""

import functools

import numpy as np
import pytest
import torch
from support import channels_last, check, python, trace

import fuseplan as fp

U = np.linspace(-1, 1, 1000)
COUNT = np.arange(1000)
DEFAULTED = {
    "where": (lambda u, dx: u * fp.where(u > 0, 0.1, dx), U * np.where(U > 0, 0.1, 0.001)),
    "arange": (lambda u, dx: u + fp.arange(1000) * dx, U + COUNT * 0.001),
    "arange of floats": (lambda u, dx: u + fp.arange(0, 100, 0.1), U + COUNT * 0.1),
    "full": (lambda u, dx: u * fp.full((1000,), 0.1), U * 0.1),
    "a mask": (lambda u, dx: u + (u > 0) * 0.1, U + (U > 0) * 0.1),
    "functions": (lambda u, dx: u * fp.sin(fp.arange(1000) / 7), U * np.sin(COUNT / 7)),
    "a mean": (lambda u, dx: u + fp.mean(u > 0.3), U + np.mean(U > 0.3)),
    "a product": (lambda u, dx: u @ (fp.arange(1000) * 1e-5), U @ (COUNT * 1e-5)),
    "views": (
        lambda u, dx: u + fp.pad((fp.arange(998) * dx)[::-1], 1, 0.1),
        U + np.pad(COUNT[997::-1] * 0.001, 1, constant_values=0.1),
    ),
    "a join": (
        lambda u, dx: fp.concatenate([u, fp.arange(1000) * dx]),
        np.concatenate([U, COUNT * 0.001]),
    ),
    "a cast": (lambda u, dx: (fp.arange(1000) * dx).astype("float64"), COUNT * 0.001),
}


@pytest.mark.parametrize("name", DEFAULTED)
def test_numbers_and_integers_meet_float64_in_float64(device, name):
    function, expected = DEFAULTED[name]
    check(device, function, [U, 0.001], expected, slack=1e-14)


def test_a_default_float32_stays_so_by_itself_and_a_cast_still_rounds():
    def function(u):
        steps = fp.where(u > 0, 0.1, 0.2)
        return steps, u * steps, u * steps.astype("float32")

    alone, wide, rounded = fp.fuse(function)(np.ones(2))
    assert (alone.dtype, wide[0], rounded[0]) == ("float32", 0.1, np.float32(0.1))


def test_an_op_on_numpy_scalars_gives_one():
    assert repr(fp.exp(np.float64(1))) == repr(np.exp(np.float64(1)))
    assert repr(fp.maximum(np.float32(2), 3)) == repr(np.float32(3))
    assert repr(fp.cast(np.float64(2.7), "int32")) == repr(np.int32(2))
    assert fp.sqrt(np.ones(2, "int64").sum()) == np.sqrt(2)

    g = fp.Graph()
    g.output("y", g.input("x", (2,)) * fp.sqrt(np.float64(4)) + fp.full((2,), np.float32(1)))
    g.output("e", fp.exp(np.float64(0)))
    assert [y.tolist() for y in g.build("cpu")(x=np.ones(2, "float32"))] == [[3, 3], 1]


LONG = 1 << 20
SUMS = {
    "a filter gradient": (
        lambda x, dy: fp.conv_wgrad(x, dy, (1, 1, 3)),
        (1, 1, LONG + 2),
        (1, 1, LONG),
    ),
    "a tall one": (
        lambda x, dy: fp.conv_wgrad(x, dy, (1, 1, 3, 1)),
        (1, 1, LONG // 2 + 2, 2),
        (1, 1, LONG // 2, 2),
    ),
    "a long filter": (fp.conv, (1, 1, LONG + 7), (1, 1, LONG)),
    "a pool": (lambda x: fp.avg_pool(x, LONG, 1) * LONG, (1, 2, LONG + 1)),
    "a matmul": (fp.matmul, (4, LONG), (LONG, 4)),
}


@pytest.mark.parametrize("filters", [{}, {"max_workspace": 0}], ids=["split", "whole"])
@pytest.mark.parametrize("name", SUMS)
def test_a_million_equal_terms(device, name, filters):
    """One accumulator would be off by 1%."""
    function, first, *others = SUMS[name]
    arrays = [np.full(first, 0.1, "float32"), *(np.ones(shape, "float32") for shape in others)]
    arrays = [channels_last(x) if x.ndim > 2 else x for x in arrays]
    expected = np.full(trace(function, *arrays)[0].outputs["y0"].shape, 0.1 * LONG)
    check(device, function, arrays, expected, slack=5e-5 * expected, filters=filters)


def test_a_million_terms_of_16_bits_with_no_room_to_split_them(device):
    a, b = np.full((64, LONG), 0.1, "float16"), np.ones((LONG, 64), "float16")
    expected = np.full((64, 64), float(a[0, 0]) * LONG)
    product = functools.partial(fp.matmul, dtype="float32")
    check(device, product, [a, b], expected, slack=1e-4 * expected, filters={"max_workspace": 0})


@pytest.mark.parametrize("threads", [2, 3], ids=["OpenMP's threads", "our own"])
def test_kernels_keep_subnormals_whatever_the_callers_float_mode(threads):
    program = """
        import numpy as np, torch, fuseplan as fp
        torch.set_num_threads(2)
        x = np.arange(1, 1 << 21, dtype="int32")
        double = lambda x: fp.multiply(x.view("float32"), 2.0).view("int32")
        double(x)  # the threads start
        torch.set_flush_denormal(True)
        print(all((double(each) == 2 * each).all() for each in [x] * 6 + [x[:4]]))
        print((x[:1].view("float32") * 2).view("int32")[0])  # the caller's mode is as it was
    """
    assert python(program, FUSEPLAN_NUM_THREADS=threads).split() == ["True", "0"]


CORNERS = {
    "std": (fp.std, lambda x: x.std(correction=0), [1, 1, 1]),
    **{
        f"norm {order}": (lambda x, p=order: fp.norm(x, p), lambda x, p=order: x.norm(p), values)
        for order, values in [
            (2, [0, 0]),
            (3, [0, 0]),
            (1, [0, 2]),
            (0.5, [0, 2]),
            (np.inf, [0, 0]),
        ]
    },
    "clip": (lambda x: fp.clip(x, 0, 1), lambda x: x.clamp(0, 1), [-1, 0, 0.5, 1, 2, np.nan]),
    "clip, one side": (lambda x: fp.clip(x, max=1), lambda x: x.clamp(max=1), [0, 1, 2]),
    "clip's bounds": (
        lambda x: fp.clip(x[:3], x[3], x[4]),
        lambda x: x[:3].clamp(x[3], x[4]),
        [-1, 0, 1, 0, 1],
    ),
    "maximum": (
        lambda x: fp.maximum(x[:3], x[3:]),
        lambda x: x[:3].maximum(x[3:]),
        [1, np.nan, 2, 1, 0, 3],
    ),
    "abs": (fp.abs, torch.abs, [0, -1]),
    "relu6": (fp.relu6, torch.nn.functional.relu6, [0, 6, 3]),
    "pow": (lambda x: x[:2] ** x[2:], lambda x: x[:2] ** x[2:], [0, 0, 0, 2]),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_gradient_at_a_corner_is_pytorchs(device, name):
    ours, theirs, values = CORNERS[name]
    x = torch.tensor(values, dtype=torch.float64, device=device, requires_grad=True)
    gradients = (torch.autograd.grad(f(x).sum(), x) for f in (fp.fuse(ours), theirs))
    torch.testing.assert_close(*gradients)
