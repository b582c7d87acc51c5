"""Attention as users meet it: errors, autograd, stored graphs, and forms written by hand."""

import math

import numpy as np
import pytest
import torch
from attention_reference import assert_close, attention, dropout_mask, operands, splitmix
from support import assert_within, check_exactly, each_result, exact, normal, run, trace

import fuseplan as fp

Q, K, V = operands("float32", 2, 4, 2, 5, 7, 8)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"q": normal((2, 5, 5, 8))}, "2 heads of k and v must divide the 5"),
        ({"q_lengths": np.int32([1, 2]), "q_offsets": np.int32([0, 2])}, "exclude each other"),
        ({"page_table": np.int32([[0], [1]])}, "needs kv_lengths"),
        ({"kv_lengths": np.int32([1])}, "number of sequences"),
        ({"dropout": 0.5}, "needs a seed"),
        ({"mask": normal((5, 7))}, "must be bool"),
        ({"bias": normal((7, 5))}, "does not broadcast"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else 0}, "cannot be traced"),
        ({"mask_mod": lambda b, h, i, j: i > fp.arange(3)}, "one value for each score"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(fp.GraphError, match=words):
        fp.attention(**{"q": Q, "k": K, "v": V} | options)


@pytest.mark.parametrize("lengths, page", [([8, 1], 0), ([-1, 1], 0), ([1, 1], 2), ([1, 1], -1)])
def test_a_length_or_a_page_out_of_range(lengths, page):
    with pytest.raises(fp.IndexRangeError, match=r"kv_lengths|page_table"):
        fp.attention(Q, K, V, kv_lengths=np.int32(lengths), page_table=np.int32([[page], [0]]))


def test_autograd():
    def loss(attend, q, k, v, bias, sinks):
        mod = {"score_mod": lambda s, b, h, i, j: s * s / 8 + (i - j) / 4}
        y, lse = attend(q, k, v, bias=bias, sinks=sinks, causal=True, **mod)
        return (y * y).sum() + lse.sum()

    def ours(*args, **options):
        return fp.attention(*args, return_lse=True, **options)

    leaves = [exact(x).requires_grad_() for x in (Q, K, V, normal((4, 5, 7)), normal((4,)))]
    found = torch.autograd.grad(fp.fuse(lambda *xs: loss(ours, *xs))(*leaves), leaves)
    torch.testing.assert_close(found, torch.autograd.grad(loss(attention, *leaves), leaves))


def test_a_stored_graph_keeps_its_mods():
    def ours(q, k, v, table):
        mods = {"score_mod": lambda s, b, h, i, j: s + table[h][i - j]}
        return fp.attention(q, k, v, mask_mod=lambda b, h, i, j: j <= i + b, **mods)

    table = normal((4, 9))
    graph, values = trace(ours, Q, K, V, table)
    expected, _ = attention(
        *map(exact, (Q, K, V)),
        score_mod=lambda s, b, h, i, j: s + exact(table)[h, i - j],
        mask_mod=lambda b, h, i, j: j <= i + b,
    )
    loaded = fp.Graph.from_json(graph.to_json())
    plan = fp.Plan.from_bytes(loaded.build("cpu").to_bytes())
    assert_close(run(plan, graph, values, "cpu")["y0"], expected, "float32", "the plan")
    assert_within(fp.reference(loaded, values)["y0"], expected, 1e-6)


BY_HAND = {
    "added": lambda s, mask: s * 0.25 + fp.where(mask, 0, -math.inf),
    "selected": lambda s, mask: fp.where(mask, s / 4, -math.inf),
    "hidden": lambda s, mask: fp.where(~mask, -math.inf, 0.25 * s),
}


@pytest.mark.parametrize("form", BY_HAND)
@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (2, 1, 3)])
def test_written_by_hand(device, form, lead):
    def ours(q, k, v, mask):
        scores = BY_HAND[form](q @ k.mT, mask).astype("float32")
        return fp.softmax(scores).astype(v.dtype) @ v

    q = normal((*lead, 40, 32), "bfloat16")
    k, v = (normal((*lead[:-1], 1, 300, 32)[-q.ndim :], "bfloat16", seed) for seed in (1, 2))
    mask = (normal((40, 300)) > 0) & (np.arange(40)[:, None] > 0)
    scores = (exact(q) @ exact(k).mT / 4).masked_fill(~exact(mask), -math.inf)
    expected = scores.softmax(-1) @ exact(v)
    assert expected[..., 0, :].isnan().all()
    assert ".attention" in trace(ours, q, k, v, mask)[0].candidates("sm_90")[0].name
    for name, (y,) in each_result(device, ours, q, k, v, mask, kernels=1):
        assert_close(y, expected, "bfloat16", name)


def test_a_bias_from_a_large_table_is_gathered_first(device):
    def attend(q, k, v, table, places):
        bias = np.take_along_axis(table, np.broadcast_to(places, (2, 3, 400, 500)), -1)
        return fp.attention(q, k, v, bias=bias)

    qkv, table = operands("float16", 2, 3, 3, 400, 500, 32), normal((2, 3, 400, 256), "float16")
    places = (np.arange(400)[:, None] - np.arange(500)) % 256
    expected, _ = attention(*map(exact, qkv), bias=exact(table[..., np.c_[:400], places]))
    for name, (y,) in each_result(device, attend, *qkv, table, places, kernels=3):
        assert_close(y, expected, "float16", name)
    groups = trace(attend, *qkv, table, places)[0].passes(device)["groups"]
    assert "over (1, 1, 400, 500)" in groups  # each index is checked once


def test_a_bias_by_a_shared_matrix_of_indices_is_gathered_first(device):
    def attend(q, k, v, table, places):
        return fp.attention(q, k, v, bias=table[places].transpose((2, 0, 1)))

    qkv, table = operands("float16", 16, 3, 3, 150, 150, 32), normal((299, 3), "float16")
    places = np.arange(150)[:, None] - np.arange(150)
    expected, _ = attention(*map(exact, qkv), bias=exact(table[places].transpose(2, 0, 1)))
    for name, (y,) in each_result(device, attend, *qkv, table, places, kernels=3):
        assert_close(y, expected, "float16", name)


@pytest.mark.parametrize("offset", [0, 3, -3])
def test_a_mask_that_keeps_all_is_left_out(device, offset):
    def attend(q, k, v):
        return fp.attention(q, k, v, mask=fp.full((), True) & (fp.arange(70) + offset >= 0))

    qkv = operands("float16", 2, 2, 2, 40, 70, 32)
    expected, _ = attention(*map(exact, qkv), mask=torch.arange(70) + offset >= 0)
    for name, (y,) in each_result(device, attend, *qkv):
        assert_close(y, expected, "float16", name)
    planner = trace(attend, *qkv)[0]._planner("sm_90", {})
    assert planner.work.tasks[0].alternatives[-1].main.has("keeps") == (offset < 0)


def test_heads_that_are_repeated_by_hand_are_not_copied(device):
    def attend(q, k, v):
        spread = (np.broadcast_to(x[:, :, None], (2, 2, 3, 70, 32)) for x in (k, v))
        k, v = (x.reshape(2, 6, 70, 32) for x in spread)
        return fp.softmax(q @ k.swapaxes(2, 3) / 8) @ v

    arrays = operands("float16", 2, 6, 2, 40, 70, 32)
    expected, _ = attention(*map(exact, arrays), scale=1 / 8)
    for name, (y,) in each_result(device, attend, *arrays, kernels=1):
        assert_close(y, expected, "float16", name)


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize(
    "shape, kept, is_found",
    [
        ((3, 1, 1), slice(-1), True),
        ((), slice(-1), True),
        ((2, 1, 1, 1), slice(-1), False),
        ((3, 40, 1), slice(-1), False),
        ((3, 1, 1), slice(1, None), False),
    ],
)
def test_sinks_written_by_hand(device, shape, kept, is_found, is_shifted):
    def attend(q, k, v, mask, sinks):
        scores = np.where(mask, q @ k.swapaxes(2, 3) / 4, -math.inf)
        logits = np.concatenate([scores, np.broadcast_to(sinks, (2, 3, 40, 1))], -1)
        logits = logits - logits.max(-1, keepdims=True) if is_shifted else logits
        grown = np.exp(logits - logits.max(-1, keepdims=True))
        return (grown / grown.sum(-1, keepdims=True))[..., kept] @ v

    q, k, v = (normal((2, 3, n, 32), "float16", seed) for seed, n in enumerate((40, 200, 200)))
    mask = (normal((40, 200)) > 0) & (np.arange(40)[:, None] > 0)
    arrays = q, k, v, mask, normal(shape, "float16", scale=4)
    expected = exact(attend(*(exact(x).numpy() for x in arrays)))
    assert (".attention" in trace(attend, *arrays)[0].candidates("sm_90")[0].name) == is_found
    for name, (y,) in each_result(device, attend, *arrays):
        assert_close(y, expected, "float16", name)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_the_kernels_compile(arch):
    pytest.importorskip("cuda.bindings")

    def ours(q, k, v, lengths):
        options = {"kv_lengths": lengths, "mask_mod": lambda b, h, i, j: i % 7 != j % 5}
        y, lse = fp.attention(q, k, v, return_lse=True, **options)
        return fp.attention_backward(y, q, k, v, y, lse, **options)

    graph, _ = trace(ours, *operands("float16", 2, 8, 2, 1000, 1000, 64), np.int32([9, 9]))
    assert sum(k.engine.endswith(".attention") for k in graph.build(arch).kernels) == 3


def test_workspace_is_linear_in_the_length():
    g = fp.Graph()
    q, k, v = (g.input(name, (1, 8, 131072, 128), "bfloat16") for name in "qkv")
    y, lse = fp.attention(q, k, v, causal=True, return_lse=True)
    for name, gradient in zip(
        "abc", fp.attention_backward(y, q, k, v, y, lse, causal=True), strict=True
    ):
        g.output(name, gradient)
    assert g.candidates("sm_90")[0].workspace_size < 2 * math.prod(q.shape) * 2


@pytest.mark.parametrize("dtype, digits", [("bfloat16", 8), ("float32", 24), ("float64", 53)])
def test_random_numbers_are_splitmix64s(device, dtype, digits):
    def ours(seed):
        return fp.random_uniform((33, 50), seed, dtype)

    check_exactly(device, ours, (np.array(-5),), splitmix((33, 50), -5, digits))


def test_dropout(device):
    x = normal((40, 70))
    expected = np.where(dropout_mask(x.shape, 0.75, 3), 4 * x, 0)
    check_exactly(device, lambda x: fp.dropout(x, 0.75, 3), (x,), expected)


@pytest.mark.parametrize("p", [0, 1])
def test_dropout_of_nothing_and_of_everything(device, p):
    x = normal((40, 70))
    check_exactly(device, lambda x: fp.dropout(x, p, 3), (x,), x * (1 - p))


def test_dropout_past_32_bits(device):
    def ours(seed):
        return fp.dropout(fp.full((3, 2**32), 1.0), 0.5, seed)[:, 5:1005]

    rows = [dropout_mask((1000,), 0.5, 3, first=5 + row * 2**32) for row in range(3)]
    check_exactly(device, ours, (np.array(3),), 2 * np.float32(rows))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropouts_masks_are_independent(p):
    """Of other seeds', and of themselves a row or a head further on."""
    count = 1 << 20
    masks = np.array([dropout_mask((count,), p, seed) for seed in (0, 1, 2, 2**32)])
    units = (masks - (1 - p)) / math.sqrt(p * (1 - p))
    others = [np.roll(units[0], lag) for lag in (*range(1, 9), 197, *(2 ** np.arange(4, 19)))]
    means = [units.mean(1), [(units[0] * other).mean() for other in (*units[1:], *others)]]
    assert abs(np.concatenate(means)).max() < 4 / math.sqrt(count)


def test_autograd_runs_forward_once(device, monkeypatch):
    engines, build = [], fp.Graph.build

    def noted(*args, **options):
        plan = build(*args, **options)
        engines.extend(kernel.engine for kernel in plan.kernels)
        return plan

    monkeypatch.setattr(fp.Graph, "build", noted)
    qkv = [exact(x).requires_grad_() for x in operands("float16", 2, 4, 2, 50, 70, 32)]
    leaves = [x.detach().to(device, torch.half).requires_grad_() for x in qkv]
    y = fp.fuse(lambda *qkv: fp.attention(*qkv, causal=True))(*leaves)
    expected = torch.autograd.grad(attention(*qkv, causal=True)[0].square().sum(), qkv)
    for found, gradient in zip(torch.autograd.grad(y, leaves, 2 * y), expected, strict=True):
        torch.testing.assert_close(found.cpu().double(), gradient, atol=1e-2, rtol=1e-2)
    assert sum(name.endswith(".attention") for name in engines) == 3


def test_second_gradients():
    q, w = exact(Q).requires_grad_(), torch.ones(8, dtype=torch.double, requires_grad=True)
    y = fp.fuse(lambda q, w: fp.attention(q, q, q) * w)(q, w)
    (dw,) = torch.autograd.grad(y.sum(), w, create_graph=True)
    (found,), (expected,) = (torch.autograd.grad(x.sum(), q) for x in (dw, attention(q, q, q)[0]))
    torch.testing.assert_close(found, expected)
    (dq,) = torch.autograd.grad(fp.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(fp.GraphError, match="attention_backward has no gradient"):
        dq.sum().backward()


def test_a_new_length_compiles_nothing(device):
    g, queries, keys = fp.Graph(), fp.Dim("queries", max=500), fp.Dim("keys", max=4000)
    q = g.input("q", (2, 4, queries, 32), "float16")
    k, v = (g.input(name, (2, 2, keys, 32), "float16") for name in "kv")
    g.output("y", fp.attention(q, k, v, causal="bottom_right"))
    plan, compiles = g.build(device), []
    for lengths in ((300, 3000), (411, 2222), (290, 3999)):
        qkv = [np.ascontiguousarray(x) for x in operands("float16", 2, 4, 2, *lengths, 32)]
        y = plan({name: torch.from_numpy(x).to(device) for name, x in zip("qkv", qkv, strict=True)})
        expected, _ = attention(*map(exact, qkv), causal="bottom_right")
        assert_close(y.cpu().numpy(), expected, "float16", lengths)
        compiles.append(fp.stats().compiles)
    assert len(set(compiles)) == 1


def test_a_tuned_plan_is_saved_and_loaded(device, tmp_path):
    qkv = operands("float16", 2, 4, 2, 90, 140, 32)
    graph, values = trace(lambda *qkv: fp.attention(*qkv, causal=True), *qkv)
    graph.build(device, tune=True).save(tmp_path / "attention.plan")
    (y,) = run(fp.load(tmp_path / "attention.plan"), graph, values, device).values()
    assert_close(y, attention(*map(exact, qkv), causal=True)[0], "float16", "the loaded plan")
