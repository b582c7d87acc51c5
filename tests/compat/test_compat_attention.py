"""sdpa and sdpa_backward, against attention by its definition."""

import functools
import math

import attention_reference
import pytest
import torch

from fuseplan.compat import cudnn

B, H, QUERIES, KEYS, D = 3, 6, 70, 150, 16
LENGTHS = {"q": [70, 0, 33], "kv": [90, 150, 17]}
POISON = 77.0


class Program:
    def __init__(self, device):
        types = cudnn.data_type
        self.graph = cudnn.pygraph("sdpa", types.HALF, types.FLOAT, types.FLOAT)
        self.device, self.pack, self.lengths, self.offsets = device, {}, {}, {}
        torch.manual_seed(0)

    def given(self, values):
        array = values.to(self.device)
        tensor = self.graph.tensor(array.shape, array.stride(), array.dtype)
        self.pack[tensor] = array
        return tensor

    def column(self, values, dtype=torch.int32):
        return self.given(torch.tensor(values, dtype=dtype).reshape(-1, 1, 1, 1))

    def result(self, shape, tensor=None, dtype=torch.half):
        made = self.given(
            torch.full(shape, POISON, dtype=dtype).transpose(1, 2).contiguous().transpose(1, 2)
        )
        if tensor:
            tensor.set_output(True).set_dim(shape).set_stride(made.stride).set_data_type(dtype)
            self.pack[tensor] = self.pack.pop(made)
        return tensor or made

    def make_ragged(self, tensor, side):
        """Its buffer has the rows that exist, and a tail."""
        rows, lengths = self.pack[tensor].transpose(1, 2), LENGTHS[side]
        tail = torch.full_like(rows[0, :2], POISON)
        self.pack[tensor] = torch.cat([*(x[:n] for x, n in zip(rows, lengths, strict=True)), tail])
        width = math.prod(rows.shape[2:])
        offsets = [width * sum(lengths[:n]) for n in range(B + 1)]
        tensor.set_stride(rows.contiguous().transpose(1, 2).stride())
        tensor.set_ragged_offset(self.column(offsets, torch.int64))
        self.lengths[tensor] = lengths

    def run(self):
        self.graph.build([cudnn.heur_mode.A])
        restored = cudnn.pygraph()
        restored.deserialize(self.graph.serialize())
        restored.execute({tensor.get_uid(): array for tensor, array in self.pack.items()})

    def check(self, tensor, expected, error=6e-3):
        found, expected = self.pack[tensor].cpu().double(), expected.detach().reshape(tensor.dim)
        if lengths := self.lengths.get(tensor):
            rows = [x[:n] for x, n in zip(expected.transpose(1, 2), lengths, strict=True)]
            expected = torch.cat([*rows, torch.full_like(found[:2], POISON)])
        torch.testing.assert_close(found, expected, atol=error, rtol=error)


def normal(heads, length, size=D):
    return torch.randn(B, length, heads, size).half().transpose(1, 2)


def softcap(graph, scores, cap, kept):
    kept["inner"] = graph.div(scores, cap)
    i, j = (graph.gen_index(scores, axis).set_data_type("int32") for axis in (2, 3))
    is_near = graph.cmp_lt(
        graph.sub(j, i), graph.tensor_scalar(20, cudnn.scalar_type.RUNTIME_PARAM)
    )
    hidden = graph.tensor_scalar(-math.inf, cudnn.scalar_type.RUNTIME_PARAM)
    return graph.binary_select(graph.mul(graph.tanh(kept["inner"]), cap), hidden, is_near)


def features(p, name):
    """cuDNN's keywords, and the reference's."""
    bias, sinks = torch.randn(1, H, QUERIES, KEYS).half(), torch.randn(H)
    slopes = 2 ** -torch.tensor([2, 4, 6, 8, 1, 3.0])
    lengths = {f"{side}_lengths": x for side, x in LENGTHS.items()}
    padded = {f"seq_len_{side}": p.column(x) for side, x in LENGTHS.items()}
    sums = {
        f"cu_seq_len_{s}": p.column([sum(x[:n]) for n in range(B + 1)]) for s, x in LENGTHS.items()
    }
    cap, kept = p.column([2.0], torch.float32), {}
    low = cudnn.diagonal_alignment.BOTTOM_RIGHT
    return {
        "plain": ({}, {}),
        "causal": ({"use_causal_mask": True, "sliding_window_length": 9}, {"window": (8, 0)}),
        "band": (
            {
                "diagonal_alignment": low,
                "diagonal_band_left_bound": 5,
                "diagonal_band_right_bound": 2,
            },
            {"mask_mod": lambda b, h, i, j: (i + 80 - 5 < j) & (j <= i + 80 + 2)},
        ),
        "bias and sinks": (
            {"bias": p.given(bias), "sink_token": p.given(sinks.reshape(1, H, 1, 1))},
            {"bias": bias.double().requires_grad_(), "sinks": sinks.double().requires_grad_()},
        ),
        "alibi": (
            {"use_alibi_mask": True, "use_causal_mask": True},
            {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i), "causal": True},
        ),
        "padded": (
            {"use_padding_mask": True, "use_causal_mask_bottom_right": True, **padded},
            {"causal": "bottom_right", **lengths},
        ),
        "ragged": ({"use_padding_mask": True, **sums}, lengths),
        "score_mod": (
            {
                "score_mod": functools.partial(softcap, cap=cap, kept=kept),
                "score_mod_bprop": lambda graph, ds: graph.tanh_backward(ds, kept["inner"]),
            },
            {
                "score_mod": lambda s, *_: 2 * (s / 2).tanh(),
                "mask_mod": lambda b, h, i, j: j - i < 20,
            },
        ),
    }[name]


def reference(q, k, v, **options):
    k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    return attention_reference.attention(q, k, v, scale=0.3, **options)


FEATURES = ["plain", "causal", "band", "bias and sinks", "alibi", "padded", "ragged", "score_mod"]


@pytest.mark.parametrize("feature", FEATURES)
def test_forward(device, feature):
    p, qkv = Program(device), (normal(H, QUERIES), normal(2, KEYS), normal(3, KEYS, 24))
    (keywords, options), (q, k, v) = features(p, feature), map(p.given, qkv)
    keywords.pop("score_mod_bprop", None)
    y, lse = reference(*(x.double() for x in qkv), **options)
    o, stats = p.graph.sdpa(q, k, v, attn_scale=0.3, generate_stats=True, **keywords)
    p.result(y.shape, o), p.result((*lse.shape, 1), stats, torch.float32)
    for tensor, side in zip((q, o, stats, k, v), ["q"] * 3 + ["kv"] * 2, strict=True):
        if feature == "ragged":
            p.make_ragged(tensor, side)
    p.run()
    p.check(o, y)
    p.check(stats, lse, 1e-4)


@pytest.mark.parametrize("feature", FEATURES)
def test_backward(device, feature):
    p, qkv = Program(device), (normal(H, QUERIES), normal(2, KEYS), normal(3, KEYS))
    (keywords, options), leaves = features(p, feature), [x.double().requires_grad_() for x in qkv]
    (y, lse), dy = reference(*leaves, **options), normal(H, QUERIES)
    operands = [*map(p.given, (*qkv, y.detach().half(), dy, lse.detach().float()[..., None]))]
    extra = {}
    if "bias" in options:
        extra = {"dBias": p.result(options["bias"].shape), "dSink_token": p.result((1, H, 1, 1))}
        leaves += [options["bias"], options["sinks"]]
    results = p.graph.sdpa_backward(
        *operands, attn_scale=p.column([0.3], torch.float32), **keywords, **extra
    )
    for tensor, x in zip(results, qkv, strict=True):
        p.result(x.shape, tensor)
    for tensor, side in zip(
        operands + results, ["q", "kv", "kv", *"qqqq", "kv", "kv"], strict=True
    ):
        if feature == "ragged":
            p.make_ragged(tensor, side)
    p.run()
    gradients = torch.autograd.grad(y, leaves, dy.double())
    for tensor, expected in zip((*results, *extra.values()), gradients, strict=True):
        p.check(tensor, expected, 2e-2)


@pytest.mark.parametrize("tables", ["one", "two", "v alone"])
def test_pages(device, tables):
    p, (q, k, v) = Program(device), (normal(H, QUERIES), normal(2, 160), normal(2, 160))
    keywords, options = features(p, "padded")
    orders = {"k": torch.randperm(B * 10)}
    orders["v"] = orders["k"] if tables == "one" else torch.randperm(B * 10)
    operands, made = {"k": k, "v": v}, {}
    for name in "v" if tables == "v alone" else "kv":
        pages = operands[name].unflatten(2, (10, 16)).transpose(1, 2).flatten(0, 1)
        operands[name], order = pages[orders[name].argsort()], orders[name]
        table = made.setdefault(id(order), p.given(order.int().reshape(B, 1, 10, 1)))
        keywords[f"paged_attention_{name}_table"] = table
    given = map(p.given, (q, *operands.values()))
    o, _ = p.graph.sdpa(*given, is_inference=True, attn_scale=0.3, **keywords)
    p.result(q.shape, o)
    p.run()
    p.check(o, reference(q.double(), k.double(), v.double(), **options)[0])


def test_dropout_a_block_mask_and_the_further_results(device):
    p, (q, k, v) = Program(device), (normal(H, 140), normal(H, 300), normal(H, 300))
    bits = torch.tensor([0b101, 0b010], dtype=torch.uint8).reshape(1, 1, 2, 1)
    shapes = {
        "rng_dump": (B, H, 140, 300),
        "score_max": (B, H, 140, 1),
        "score_sum_exp": (B, H, 140, 1),
    }
    more = {name: p.result(shape, dtype=torch.float32) for name, shape in shapes.items()}
    dropout = 0.25, p.column([5], torch.int64), p.column([9], torch.int64)
    o, _ = p.graph.sdpa(
        *map(p.given, (q, k, v)), True, block_mask=p.given(bits), dropout=dropout, **more
    )
    p.result(q.shape, o)
    p.run()
    kept = p.pack[more["rng_dump"]].cpu()
    assert kept.unique().tolist() == [0, 1] and abs(kept.mean() - 0.75) < 0.01
    is_seen = (torch.arange(140)[:, None] // 128 + torch.arange(300) // 128) % 2 == 0
    scores = (q.double() @ k.double().mT).masked_fill(~is_seen, -math.inf)
    p.check(o, scores.softmax(-1) * kept / 0.75 @ v.double())
    p.check(more["score_max"], scores.amax(-1), 1e-4)
    p.check(more["score_sum_exp"], (scores - scores.amax(-1, True)).exp().sum(-1), 1e-4)


@pytest.mark.parametrize(
    "keywords, error, words",
    [
        ({"generate_stats": True}, RuntimeError, "exactly one"),
        ({"attn_scale": 1}, RuntimeError, "float"),
        ({"use_padding_mask": True}, ValueError, "seq_len_q"),
        ({"use_causal_mask": True, "diagonal_band_right_bound": 0}, RuntimeError, "not both"),
        ({"sliding_window_length": 0}, ValueError, "left bound"),
        ({"score_mod": lambda graph, scores: 1}, TypeError, "must give a tensor"),
    ],
)
def test_bad_keywords(keywords, error, words):
    p = Program("cpu")
    x = p.given(normal(2, 5))
    with pytest.raises(error, match=words):
        p.graph.sdpa(x, x, x, is_inference=True, **keywords)[0].set_output(True)
        p.graph.validate()


def test_an_offset_past_the_buffer_writes_nothing():
    p = Program("cpu")
    x = p.given(normal(H, QUERIES))
    o = p.result(x.dim, p.graph.sdpa(x, x, x, is_inference=True)[0])
    p.make_ragged(o, "q")
    p.pack[o.get_ragged_offset()][2:] += 1000
    with pytest.raises(RuntimeError, match=r"in the buffer of .* is out of range"):
        p.run()
    assert (p.pack[o] == POISON).all()
