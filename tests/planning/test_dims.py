"""Sizes that vary from call to call."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_within, exact, normal

import fuseplan as fp
from fuseplan import symbolic

BATCH = fp.Dim("batch", max=40)


def graph_of(function, dtype="float32", layout=None, **shapes):
    g = fp.Graph()
    g.output(
        "y", function(*(g.input(k, shape, dtype, layout=layout) for k, shape in shapes.items()))
    )
    return g


def assert_serves(plan, device, theirs, shapes, bound=1e-5):
    before = fp.stats().compiles
    for each in shapes:
        arrays = {name: normal(shape, seed=len(name)) for name, shape in each.items()}
        y = plan({name: torch.from_numpy(array).to(device) for name, array in arrays.items()})
        assert_within(y.cpu().numpy(), theirs(*map(exact, arrays.values())), bound, str(each))
    assert fp.stats().compiles == before


@pytest.mark.quick
def test_one_plan_serves_every_batch(device):
    def ours(x, w):
        return fp.softmax(fp.gelu(x @ w) @ w.T)

    graph = graph_of(ours, x=(BATCH, 24), w=(24, 48))
    shapes = [{"x": (n, 24), "w": (24, 48)} for n in range(41)]
    assert_serves(
        graph.build(device), device, lambda x, w: (F.gelu(x @ w) @ w.T).softmax(-1), shapes, 1e-4
    )


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (lambda x: x - x.mean(0), lambda x: x - x.mean(0)),
        (lambda x: fp.var(x, ddof=1), lambda x: x.var()),
        (lambda x: x.reshape(x.shape[0], -1), lambda x: x.flatten(1)),
        (lambda x: x.reshape(BATCH * 2, 6) + 1, lambda x: x.reshape(-1, 6) + 1),
        (lambda x: x.reshape(math.prod(x.shape)), lambda x: x.flatten()),
        (lambda x: x.sum(0) / x.shape[0], lambda x: x.mean(0)),
        (lambda x: x * x.shape[0] ** -0.5, lambda x: x / math.sqrt(len(x))),
        (lambda x: 0.5 * BATCH * x / math.sqrt(x.shape[2]), lambda x: len(x) * x / 4),
        (lambda x: x[: x.shape[0] // 2 + 1], lambda x: x[: len(x) // 2 + 1]),
        (lambda x: x[-1] + x[0], lambda x: x[-1] + x[0]),
        (lambda x: (y := x[::3]).reshape(y.shape[0], 12), lambda x: x[::3].flatten(1)),
        (lambda x: x.T + fp.arange(BATCH), lambda x: x.permute(2, 1, 0) + torch.arange(len(x))),
        (lambda x: fp.pad(x, [(1, 0), (0, 0), (0, 0)]), lambda x: F.pad(x, (0, 0, 0, 0, 1, 0))),
    ],
)
def test_sizes_follow_the_call(device, ours, theirs):
    text = graph_of(ours, x=(BATCH, 3, 4)).to_json()
    graph = fp.Graph.from_json(text)
    assert graph.to_json() == text
    assert_serves(
        graph.build(device), device, theirs, [{"x": (n, 3, 4)} for n in (40, 1, 2, 7, 32)]
    )
    x = normal((5, 3, 4))
    assert_within(fp.reference(graph, {"x": x})["y"], theirs(exact(x)), 1e-12)


def test_an_image_of_any_size(device):
    def ours(x, w):
        return fp.avg_pool(fp.relu(fp.conv(x, w, stride=2)), 3, 2, 1, count_padding=False)

    def theirs(x, w):
        return F.avg_pool2d(F.conv2d(x, w, stride=2).relu(), 3, 2, 1, count_include_pad=False)

    graph = graph_of(ours, x=(2, 4, fp.Dim("h", 20), fp.Dim("w", 18)), w=(8, 4, 3, 3))
    plan = graph.build(device)
    sizes = [(3, 3), (3, 18), (20, 4), (9, 9), (17, 12), (20, 18)]
    assert_serves(plan, device, theirs, [{"x": (2, 4, *s), "w": (8, 4, 3, 3)} for s in sizes])
    with pytest.raises(fp.BindError, match=r"sizes \{'h': 2, 'w': 9\}: conv: a window"):
        plan(x=torch.ones(2, 4, 2, 9, device=device), w=torch.ones(8, 4, 3, 3, device=device))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_sampled_range_leaves_no_gaps(target):
    def ours(x, w):
        return fp.softmax(fp.layer_norm(x @ w) @ fp.transpose(x, (0, 2, 1))).mean(1)

    batch, tokens = fp.Dim("batch", 64), fp.Dim("tokens", 2048)
    planner = graph_of(ours, "float16", x=(batch, tokens, 64), w=(64, 64))._planner(target, {})
    buckets, numbers = fp.planning.buckets.ShapeBuckets(planner, planner.best()), random.Random(1)
    for _ in range(300):
        sizes = {"batch": numbers.randint(1, 64), "tokens": round(2 ** numbers.uniform(0, 11))}
        draft = buckets.draft_at(sizes)
        assert set(draft.sources) <= buckets.sources.keys(), sizes
        assert symbolic.evaluated(draft.workspace_size, sizes) <= buckets.workspace_size


def test_one_workspace_and_fixed_strides_serve_views_of_one_buffer(device):
    g = fp.Graph()
    x = g.input("x", (8, BATCH), strides=(40, 1))
    g.output("y", x @ x.T @ x, strides=(40, 1))
    plan, xs = g.build(device), torch.ones(8, 40, device=device)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    for n in (1, 17, 40):
        ys = torch.zeros_like(xs)
        plan.bind({"x": xs[:, :n], "y": ys[:, :n]}, workspace)()
        assert ys[3].tolist() == [8 * n] * n + [0] * (40 - n)


def test_shapes_say_what_varies():
    g = fp.Graph()
    y = fp.conv(g.input("x", (BATCH, 4, fp.Dim("t", 30))), g.input("w", (8, 4, 3)))
    assert y.shape == (40, 8, 28) and repr(y.shape[:2]) == "(Dim('batch', max=40), 8)"
    assert g.input("z", y.shape[:2]).shape[0].name == "batch"
    for misuse in (lambda: math.sqrt(y.shape[0]), lambda: y.shape[2] > 3):
        with pytest.raises(fp.GraphError, match="varies from call to call"):
            misuse()
    with pytest.raises(fp.GraphError, match="Dim of its own"):
        g.input("r", y.shape)
    with pytest.raises(fp.GraphError, match="is not Dim"):
        g.input("r", (fp.Dim("batch", 41),))
    with pytest.raises(fp.GraphError, match="an input's shape must have it"):
        g.output("r", fp.arange(fp.Dim("other", 5)))
    assert fp.Dim("batch", 40) == BATCH != fp.Dim("other", 40)
    with pytest.raises(fp.GraphError, match="steps of arithmetic"):
        sum([BATCH] * 1000)
    with pytest.raises(fp.GraphError, match="1 or more"):
        fp.Dim("batch", max=0)


@pytest.mark.parametrize(
    "shapes, message",
    [
        ({"a": (41, 2), "b": (41, 2)}, "41 is beyond Dim"),
        ({"a": (3, 2), "b": (1, 2)}, "makes 'batch' 1, but it is 3"),
        ({"a": (3, 5), "b": (3, 2)}, r"'a' has shape \(3, 5\)"),
        ({"a": (3,), "b": (3, 2)}, r"'a' has shape \(3,\)"),
        ({"a": (3, 2)}, "missing 'b'"),
    ],
)
def test_sizes_that_do_not_fit(shapes, message):
    plan = graph_of(fp.add, a=(BATCH, 2), b=(BATCH, 2)).build("cpu")
    with pytest.raises(fp.BindError, match=message):
        plan({name: np.ones(shape, "float32") for name, shape in shapes.items()})


@pytest.mark.parametrize("engine", ["cuda.wgmma", "cuda.mma"])
def test_whole_and_ragged_tiles_share_a_kernel(engine):
    pytest.importorskip("cuda.bindings")

    def kernel(columns, name):
        g = fp.Graph()
        g.output("y", g.input("a", (512, 64), "float16") @ g.input("b", (64, columns), "float16"))
        found = g.candidates("sm_90", engines=[name])[0]
        return found.name, found.build().kernels[0].source

    name, source = kernel(512, engine)
    assert kernel(504, name) == (name, source)


def test_a_new_width_of_a_norm_compiles_nothing():
    fp.layer_norm(normal((4, 100)))
    before = fp.stats().compiles
    fp.layer_norm(normal((5, 101)))
    assert fp.stats().compiles == before


def test_a_size_that_varies_only_below_a_bound(device):
    def mean_of_the_first_eight(x):
        c = fp.conv(x, fp.full((1, 1, 3), 1.0))[..., :8]
        return c.sum() / c.shape[-1]

    plan = graph_of(mean_of_the_first_eight, x=(1, 1, fp.Dim("n", max=64))).build(device)
    for n in (3, 6, 9, 10, 11, 64):
        assert plan(x=torch.ones(1, 1, n, device=device)).item() == 3


def test_each_pass_can_be_printed(caplog):
    g = graph_of(lambda x, w: fp.softmax(x[1:] @ w), x=(BATCH, 8), w=(8, 4))
    passes = g.passes("cpu")
    assert [*passes] == ["calls", "primitives", "layouts", "groups", "problems", "steps"]
    assert "float32(batch - 1, 4) = matmul" in passes["primitives"]
    assert "matmul of x[8, 1] + 8 and w[4, 1]" in passes["groups"]
    assert "Contraction(m=batch - 1, n=4, k=8)" in passes["problems"]
    with caplog.at_level("DEBUG", "fuseplan"):
        g.build("cpu")
    assert all(text in caplog.text for text in passes.values())
