"""Scans, sorting, adding at indices, cross-entropy and resizing, beside NumPy and PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_within, check, check_exactly, each_result, exact, normal, trace

import fuseplan as fp
from fuseplan.graph.ops import additions, scans, sorting


def whole(shape, high=9, dtype="int64", seed=0):
    return np.random.default_rng(seed).integers(-high, high, shape).astype(dtype)


@pytest.fixture(params=["at once", "in levels"])
def levels(request, monkeypatch):
    """Small arrays take the path of large ones too."""
    if request.param == "in levels":
        monkeypatch.setattr(scans, "MOST_AT_ONCE", 0)
        monkeypatch.setattr(sorting, "MOST_COUNTED", 0)
        monkeypatch.setattr(additions, "SMALL_TABLE", 0)


@pytest.mark.parametrize(
    "shape, axis", [((3, 203), 1), ((137, 5), 0), ((4, 40), None), ((2, 0), 1)]
)
def test_cumsum(device, levels, shape, axis):
    x = whole(shape, dtype="int8")
    check_exactly(device, lambda x: fp.cumsum(x, axis), (x,), np.cumsum(x, axis))


def test_a_scan_keeps_what_is_not_finite_to_later_elements(device, levels):
    x = 1 + normal((2, 150), "float64") / 8
    x[0, 70], x[1, 99] = np.inf, np.nan
    expected = np.cumsum(x, 1), np.cumprod(x, 1)
    check(device, lambda x: (fp.cumsum(x, 1), fp.cumprod(x, 1)), (x,), expected, ulps=30)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_sorting_is_stable(device, levels, dtype):
    x = whole((3, 150, 2), 20).astype(normal((), dtype).dtype if "float" in dtype else dtype)
    if "float" in dtype:
        x[0, ::7], x[1, 3], x[1, 9] = np.nan, np.inf, -np.inf
    order = np.argsort(x.astype("float64"), 1, kind="stable")
    expected = np.take_along_axis(x, order, 1), order
    check_exactly(device, lambda x: (fp.sort(x, 1), fp.argsort(x, 1)), (x,), expected)


@pytest.mark.parametrize("k", [0, 1, 5, 40, 333])
def test_topk(device, levels, k):
    x = whole((2, 333), 50, "float32")
    x[1, 200] = np.nan
    values, order = torch.from_numpy(x).sort(descending=True, stable=True)
    check_exactly(device, lambda x: fp.topk(x, k), (x,), (values[:, :k], order[:, :k]))


INDICES = {
    "rows": lambda i, j: i,
    "columns": lambda i, j: (slice(1, None), j),
    "elements": lambda i, j: (i, j),
    "a block": lambda i, j: (i[:4, None], ..., j[None, :3, 0]),
    "slices": lambda i, j: (slice(None, None, 2), 3),
}


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("count", [4, 150])
def test_adding_at_indices(device, levels, index, count):
    x, i, j = whole((30, 20, 3), dtype="float32"), whole((count, 1), 30), whole((count, 2), 20)
    i[::2] = 7
    index, expected = INDICES[index], x.copy()
    j = j % 3 if index is INDICES["a block"] else j
    values = whole(x[index(i, j)].shape, dtype="float32", seed=1)
    np.add.at(expected, index(i, j), values)
    check_exactly(device, lambda x, v, *ij: x.at[index(*ij)].add(v), (x, values, i, j), expected)


def test_adding_in_place_and_out_of_range():
    x, add = np.zeros((5, 2), "float32"), fp.fuse(lambda x, i: x.at[i].add(1))
    add(x, np.array([1, -4, 3]), out=x)
    with pytest.raises(fp.IndexRangeError, match="index 5"):
        add(x, np.array([0, 5, 0]), out=x)
    assert x[:, 0].tolist() == [0, 2, 0, 1, 0]


ROWS, FEW, LINES = (
    torch.from_numpy(whole((2, 40), 25)),
    torch.tensor([3, 3]),
    whole((25, 18), 30) % 30,
)
GRADIENTS = {
    "embedding": (lambda x, i: x[i], None, ROWS),
    "few rows": (lambda x, i: x[1:, i], None, FEW),
    "lines": (fp.take_along_axis, lambda x, i: x.gather(1, i), torch.from_numpy(LINES)),
    "one of each line": (
        fp.take_along_axis,
        lambda x, i: x.gather(1, i),
        torch.from_numpy(LINES[:, :1]),
    ),
    "set": (
        lambda x, i: x.at[i].set(x[:2] * 2),
        lambda x, i: x.index_put((i[1:],), x[1:2] * 2),
        FEW,
    ),
    "add": (lambda x, i: x.at[i].add(x[:2]), lambda x, i: x.index_add(0, i, x[:2]), FEW),
    "scans": (
        lambda x, _: fp.cumsum(fp.cumprod(x, 1), 0),
        lambda x, _: x.cumprod(1).cumsum(0),
        FEW,
    ),
    "sort": (lambda x, _: fp.sort(x, 0), lambda x, _: x.sort(0)[0], FEW),
    "topk": (lambda x, _: fp.topk(x, 3)[0], lambda x, _: x.topk(3)[0], FEW),
    "resize": (
        lambda x, _: fp.resize(x[None, None], (11, 47), "linear"),
        lambda x, _: F.interpolate(x[None, None], (11, 47), mode="bilinear"),
        FEW,
    ),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradients(device, levels, case):
    ours, theirs, index = GRADIENTS[case]
    x, index = exact(normal((25, 30), "float64")).to(device).requires_grad_(), index.to(device)
    y, expected = fp.fuse(ours)(x, index), (theirs or ours)(x, index)
    dy = torch.randn_like(y)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, dy)) for y in (y, expected)))


@pytest.mark.parametrize("reduction, smoothing", [("mean", 0), ("sum", 0.2), ("none", 0.2)])
@pytest.mark.parametrize("targets", ["classes", "probabilities"])
def test_cross_entropy(device, reduction, smoothing, targets):
    x = (exact(normal((3, 5, 301), "float64")) * 9).to(device).requires_grad_()
    t = torch.from_numpy(whole((3, 5), 301)).clamp(min=-1).to(device)
    t = t if targets == "classes" else torch.rand_like(x).softmax(-1)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    options |= {"ignore_index": -1} if targets == "classes" else {}
    expected = F.cross_entropy(x.mT, t if t.ndim == 2 else t.mT, **options)
    losses = fp.cross_entropy(x, t, **options), expected
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in losses))


def test_a_loss_with_all_targets_ignored_or_one_out_of_range():
    x, t = torch.tensor([[0.0, 1], [2, 0]], requires_grad=True), torch.tensor([-100, -100])
    mean = fp.cross_entropy(x, t)
    assert mean.isnan() and fp.cross_entropy(x, t, reduction="sum") == 0
    assert not torch.autograd.grad(mean, x)[0].any()
    for wrong in (-1, 2):
        with pytest.raises(fp.IndexRangeError, match=f"classes: the index {wrong} "):
            fp.cross_entropy(x, torch.tensor([0, wrong]))


def test_cross_entropy_stores_no_softmax():
    graph, _ = trace(fp.cross_entropy, normal((64, 5001)), whole(64, 5001) % 5001)
    assert graph.build("cpu").workspace_size < 64 * 100


@pytest.mark.parametrize(
    "mode, corners", [("nearest", 0), ("linear", 0), ("linear", 1), ("area", 0)]
)
@pytest.mark.parametrize("size", [(23, 4), (1, 30)])
def test_resize(device, mode, corners, size):
    x, more = normal((2, 3, 10, 15)), {"align_corners": bool(corners)} if mode == "linear" else {}
    expected = F.interpolate(torch.from_numpy(x), size, mode=mode.replace("li", "bili"), **more)
    for name, (y,) in each_result(device, lambda x: fp.resize(x, size, mode, **more), x):
        assert_within(y, expected, 1e-5, name)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda x: fp.topk(x, 4), "k is 4"),
        (lambda x: fp.cumsum(x, 3), "axis"),
        (lambda x: fp.resize(x, 2, "cubic"), "mode must be"),
        (lambda x: fp.resize(x, 2, align_corners=True), "only for the mode"),
        (lambda x: fp.cross_entropy(x, x[0]), "last axis"),
        (lambda x: fp.cross_entropy(x, x, reduction="max"), "reduction must be"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(fp.GraphError, match=words):
        call(normal((2, 2, 3)))


def test_they_are_stored_and_take_new_sizes():
    g = fp.Graph()
    x = g.input("x", (fp.Dim("rows", max=3000), 6), "float64")
    top, places = fp.topk(x, 1)
    y = x.at[places[:, 0] * 0].add(fp.cumsum(fp.sort(x, 0), 0) + top)
    g.output("y", fp.cross_entropy(y, fp.argsort(x)[:, 0]))
    plan = fp.Graph.from_json(g.to_json()).build("cpu")
    for rows in (1, 9, 700):
        x = exact(normal((rows, 6), "float64"))
        y = torch.cat([x[:1] + (x.sort(0)[0].cumsum(0) + x.amax(1, True)).sum(0), x[1:]])
        torch.testing.assert_close(plan(x=x), F.cross_entropy(y, x.argmin(1)))
