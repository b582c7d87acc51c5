"""vmap beside a loop, tangents beside differences, and `fp.grad`."""

import itertools

import numpy as np
import pytest
import torch
from support import normal, trace

import fuseplan as fp
from fuseplan.graph import batching, gradients

BATCH, IMAGE, FILTER, HEADS = 3, (2, 4, 5, 6), (6, 2, 3, 2), (2, 2, 5, 4)


def order(x):
    return fp.argsort(x.reshape(-1))


def attention(q, k, bias):
    lengths = fp.argmax(bias, 1)[:2] + 1
    options = {"kv_lengths": lengths, "mask": bias > -1, "causal": True, "return_lse": True}
    y, lse = fp.attention(
        q, k, k, score_mod=lambda s, b, h, i, j: s * bias[b + i // 2, j], **options
    )
    return y * fp.maximum(lse, -9)[..., None]


CASES = {
    "pointwise": (lambda a, b: fp.where(a > b, fp.gelu(a) * b, 2), (4, 5), (5,)),
    "views": (lambda a, b: fp.concatenate([a.T[::-2], fp.broadcast_to(b, (2, 4))]), (4, 5), ()),
    "reductions": (
        lambda a, b: fp.softmax(a, 0).max(1) + fp.argmin(b) + fp.cumsum(b),
        (4, 5),
        (4,),
    ),
    "matmul": (lambda a, b, c: a @ b @ c, (2, 4, 5), (5, 6), (6,)),
    "conv": (lambda x, w: fp.conv(x, w, 2, 1, groups=2), IMAGE, FILTER),
    "experts": (lambda x, w: fp.grouped_matmul(x, w, fp.arange(2) * 2 + 1), (4, 5), (2, 5, 3)),
    "narrow": (
        lambda x: fp.dequantize(*fp.quantize(fp.stop_gradient(x), "int8"), dtype="float64") * x,
        (4, 5),
    ),
    "pools": (lambda x: fp.max_pool(fp.upsample(x, 2), 3) * fp.pad(x, 1).sum(), IMAGE),
    "take": (lambda x, i: x[:, order(i)] + fp.take_along_axis(x, order(i)[None], 1), (4, 5), (5,)),
    "updates": (
        lambda x, i, v: x.at[order(i) // 2].set(v).at[order(i) % 2, 1:].add(v[0]),
        (4, 5),
        (3,),
        (5,),
    ),
    "loss": (lambda x, t: fp.cross_entropy(fp.dropout(x, 0.5, 7), order(t)), (4, 5), (4,)),
    "attention": (attention, HEADS, (2, 1, 5, 4), (5, 5)),
    "sinks": (lambda q, s: fp.attention(q, q, q, s[0], sinks=s), HEADS, (2,)),
}


def with_gradient(function):
    def both(*inputs):
        y = function(*inputs)
        return y, *gradients.gradient([y], [fp.cos(y)], inputs)

    return both


def reference(function, *arrays):
    return list(fp.reference(*trace(function, *arrays)).values())


def operands(shapes, is_batched):
    pairs = enumerate(zip(shapes, is_batched, strict=True))
    return [normal((BATCH,) * flag + shape, "float64", seed) for seed, (shape, flag) in pairs]


def looped(function, arrays, is_batched):
    pairs = list(zip(arrays, is_batched, strict=True))
    examples = ([x[n, ...] if flag else x for x, flag in pairs] for n in range(BATCH))
    return [*map(np.stack, zip(*(reference(function, *each) for each in examples), strict=True))]


@pytest.mark.parametrize("name", CASES)
def test_vmap_agrees_with_a_loop(name):
    function, shapes = with_gradient(CASES[name][0]), CASES[name][1:]
    for flags in filter(any, itertools.product((False, True), repeat=len(shapes))):
        arrays = operands(shapes, flags)
        found = reference(
            lambda *xs, flags=flags: tuple(batching.vmapped(lambda xs: function(*xs), xs, flags)),
            *arrays,
        )
        for ours, expected in zip(found, looped(function, arrays, flags), strict=True):
            np.testing.assert_allclose(ours, expected, 1e-10, 1e-12, err_msg=str(flags))


@pytest.mark.parametrize("name", ["conv", "updates", "attention"])
def test_batched_kernels(device, name):
    function, *shapes = CASES[name]
    arrays = operands(shapes, [True] * len(shapes))
    found = torch.vmap(fp.fuse(function))(*(torch.tensor(x, device=device) for x in arrays))
    np.testing.assert_allclose(
        found.cpu(), *looped(function, arrays, [True] * len(shapes)), 1e-10, 1e-12
    )


def test_an_empty_batch():
    assert torch.vmap(fp.fuse(lambda x: x.max()))(torch.ones(0, 3)).shape == (0,)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("attention", "sinks", "narrow")]
)
def test_tangents_agree_with_differences(name):
    function, *shapes = CASES[name]
    arrays, step = operands(shapes, [False] * len(shapes)), 1e-6
    (found,) = reference(
        lambda *xs: gradients.tangents([function(*xs)], xs, [fp.cos(x) for x in xs]), *arrays
    )
    ahead, behind = (
        reference(function, *(np.asarray(x + h * np.cos(x)) for x in arrays))[0]
        for h in (step, -step)
    )
    np.testing.assert_allclose(found, (ahead - behind) / (2 * step), 1e-5, 1e-6)


def loss(weights, x, scale):
    y = fp.tanh(x @ weights["w"] + weights["b"][0])
    return (y * fp.stop_gradient(y)).sum() * scale


def test_grad_of_nested_arguments(device):
    w, b, x = (torch.randn(s, device=device, requires_grad=True) for s in ((3, 2), (2,), (4, 3)))
    y = (x @ w + b).tanh()
    expected = (y * y.detach()).sum() * 0.5
    dw, db, dx = torch.autograd.grad(expected, (w, b, x))
    found = fp.value_and_grad(loss, (0, 1))({"w": w, "b": [b, None]}, x, 0.5)
    torch.testing.assert_close(found, (expected, ({"w": dw, "b": [db, None]}, dx)))


def test_grad_composes():
    x = np.array(2.0)
    assert fp.grad(fp.grad(lambda x: x**3))(x) == 12
    assert fp.fuse(lambda x: fp.grad(lambda a, b: a * b * x)(x, x))(x) == 4
    assert fp.grad(lambda x, rate: (x * rate**2, x), 1, has_aux=True)(x, 3.0) == (12, 2)
    graph, values = trace(fp.grad(lambda x: (x @ x).sum()), np.eye(2))
    assert fp.Graph.from_json(graph.to_json()).build("cpu")(values).tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "function, argnums, message",
    [
        (lambda x, n: x * 2, 0, "one float with no axes"),
        (lambda x, n: x.sum(), 1, "only floats have one"),
        (lambda x, n: x.sum(), 2, "distinct ones of the 2"),
    ],
)
def test_what_has_no_gradient(function, argnums, message):
    with pytest.raises(fp.GraphError, match=message):
        fp.grad(function, argnums)(np.ones(2), np.arange(2))
