"""Attention and its gradients on every engine, with its arguments alone and together."""

import math

import numpy as np
import pytest
import torch
from attention_reference import attention, check_backward, check_forward, operands
from support import (
    assert_within,
    candidates_of,
    each_result,
    exact,
    first_of_each_engine,
    normal,
    numpy_type,
    rounding,
    trace,
)

import fuseplan as fp

CHECKS = {"forward": check_forward, "backward": check_backward}
directions = pytest.mark.parametrize("direction", CHECKS)


def ints(*values):
    return np.array(values, "int32")


def usual_type(device):
    return "bfloat16" if device == "cuda" else "float32"


def softcap(ops, **tables):
    return lambda score, b, h, i, j: 2 * ops.tanh(score / 2)


def alibi(ops, table_of_slopes, **tables):
    return lambda score, b, h, i, j: score + table_of_slopes[h] * (j - i) + b


def relative(ops, table_of_biases, **tables):
    return lambda score, b, h, i, j: score * (1 + 0.125 * b) + table_of_biases[h, i - j]


def documents(ops, table_of_documents, **tables):
    return lambda b, h, i, j: table_of_documents[i] == table_of_documents[j]


def stripes(ops, **tables):
    return lambda b, h, i, j: (j // 130 + h + b) % 3 != i // 140 % 3


SIZES = (2, 4, 2, 300, 333, 64)
DOCUMENTS = np.repeat(range(4), [140, 3, 130, 60])
VARIANTS = {
    "plain": {},
    "causal": {"causal": True},
    "bottom right": {"causal": "bottom_right", "scale": -0.2},
    "window": {"window": (70, 3)},
    "sliding": {"window": (150, None), "causal": "bottom_right"},
    "mask": {"mask": (normal((2, 1, 300, 333)) > 0) & (np.arange(300)[:, None] % 50 > 0)},
    "padding mask": {"mask": np.arange(333) < ints(100, 333).reshape(2, 1, 1, 1)},
    "bias": {"bias": normal((4, 300, 333), "float16")},
    "softcap": {"score_mod": softcap, "causal": True},
    "alibi": {"score_mod": alibi, "table_of_slopes": np.float32([0.05, 0.03, -0.02, 0.01])},
    "relative": {"score_mod": relative, "table_of_biases": normal((4, 340))},
    "documents": {"mask_mod": documents, "table_of_documents": DOCUMENTS, "causal": True},
    "stripes": {"mask_mod": stripes},
    "sinks": {"sinks": normal((4,), scale=4), "window": (0, 0), "causal": "bottom_right"},
    "dropout": {"dropout": 0.25, "seed": 2**63 + 5, "causal": True},
    "lengths": {"q_lengths": ints(131, 300), "kv_lengths": ints(200, 0), "causal": "bottom_right"},
}


@directions
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_argument(device, variant, direction):
    CHECKS[direction](device, operands(usual_type(device), *SIZES), **VARIANTS[variant])


@directions
@pytest.mark.parametrize(
    "size, value_size",
    [(1, 1), (20, 12), (32, 32), (40, 40), (72, 72), (128, 128), (192, 128), (256, 256), (320, 8)],
)
def test_head_sizes(device, size, value_size, direction):
    qkv = operands(
        "float16" if device == "cuda" else "float32", 1, 3, 1, 210, 277, size, value_size
    )
    CHECKS[direction](device, qkv, causal="bottom_right", every=True)


BIASES = {
    "aligned": (64, {"bias": normal((2, 4, 300, 336), "bfloat16")[..., :333]}),
    "shared": (128, {"bias": normal((300, 333), "float16"), "causal": "bottom_right"}),
    "transposed": (40, {"bias": normal((333, 300), "bfloat16").T, **VARIANTS["dropout"]}),
    "with lengths": (32, {"bias": normal((300, 333), "bfloat16"), **VARIANTS["lengths"]}),
    "with a mask": (256, {"bias": normal((300, 333), "bfloat16"), **VARIANTS["mask"]}),
}


@directions
@pytest.mark.parametrize("kind", BIASES)
def test_a_bias_that_is_staged(gpu, kind, direction):
    size, options = BIASES[kind]
    CHECKS[direction]("cuda", operands("bfloat16", *SIZES[:5], size), every=True, **options)


@pytest.mark.parametrize(
    "shape, steps, is_staged",
    [((2, 4, 300, 336), 1, True), ((300, 333), 2, True), ((2, 4, 300, 333), 1, False)],
)
def test_only_a_shared_bias_is_copied_to_be_staged(shape, steps, is_staged):
    pytest.importorskip("cuda.bindings")
    arrays = *operands("bfloat16", 2, 4, 2, 300, shape[-1], 64), normal(shape, "bfloat16")
    graph, _ = trace(lambda q, k, v, bias: fp.attention(q, k, v, bias=bias), *arrays)
    plan = graph.build("sm_90", engines=["cuda.wgmma.attention"])
    assert len(plan.steps) == steps
    assert ("HAS_STAGED = 1" in plan.kernels[-1].source) == is_staged


@directions
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_types(device, dtype, direction):
    options = {"causal": True, "score_mod": softcap, "sinks": normal((2,), dtype)}
    CHECKS[direction](device, operands(dtype, 2, 2, 2, 70, 90, 32), **options)


@directions
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 8, 2, 1, 3000, 128),
        (3, 6, 2, 5, 1100, 64),
        (1, 2, 2, 2500, 77, 64),
        (150, 3, 3, 140, 49, 32),
    ],
)
def test_lopsided_lengths(device, sizes, direction):
    CHECKS[direction](device, operands(usual_type(device), *sizes), every=True)


@directions
@pytest.mark.parametrize("heads, size", [(1, 16), (8, 64)], ids=["as a formula", "as bits"])
def test_a_mask_over_more_than_32_steps(gpu, heads, size, direction):
    lengths = (4400, 1100) if direction == "backward" else (1100, 4400)
    table = np.arange(4400) // 170 % 4 + (np.arange(4400) > 4000)
    qkv = operands("bfloat16", 1, heads, 1, *lengths, size)
    CHECKS[direction]("cuda", qkv, mask_mod=documents, table_of_documents=table)


@directions
def test_a_mods_exact_quotients_stay_whole(device, direction):
    def buckets(ops, **tables):
        return lambda score, b, h, i, j: score + ops.floor(j / 41) % 2

    CHECKS[direction](device, operands(usual_type(device), 1, 1, 1, 20, 170, 16), score_mod=buckets)


def everything(queries, keys):
    return {
        "causal": "bottom_right",
        "window": (160, None),
        "mask": normal((1, 4, queries, keys)) > -1,
        "bias": normal((queries, keys), "float16"),
        "score_mod": relative,
        "table_of_biases": normal((4, 600)),
        "mask_mod": stripes,
        "sinks": normal((4,)),
        "dropout": 0.125,
        "seed": np.array(7),
    }


def spoiled(x, kept):
    """With NaN in the rows that are not kept."""
    x = x.copy()
    x.swapaxes(1, 2)[~kept] = np.nan
    return x


def side(kind, name, arrays):
    """Three sequences of queries or keys, in this form."""
    lengths, length = ints(150, 0, 70) if name == "q" else ints(170, 9, 81), arrays[0].shape[2]
    if kind == "whole":
        return arrays, {}
    if kind == "lengths":
        kept = np.arange(length) < lengths[:, None]
        return [spoiled(x, kept) for x in arrays], {f"{name}_lengths": lengths}
    if kind == "offsets":
        offsets = 3 + np.cumsum([0, *lengths])
        kept = (np.arange(length) >= 3) & (np.arange(length) < offsets[-1])
        return [spoiled(x[:1], kept[None]) for x in arrays], {f"{name}_offsets": offsets}
    table = np.random.default_rng(0).permutation(3 * length // kind).reshape(3, -1)
    pages = []
    for x in side("lengths", name, arrays)[0]:
        in_order = x.reshape(3, x.shape[1], -1, kind, x.shape[3]).swapaxes(1, 2)
        pages.append(np.concatenate(in_order)[np.argsort(table.ravel())])
    table[np.arange(table.shape[1]) * kind >= lengths[:, None]] = -7  # these are never read
    return pages, {"kv_lengths": lengths, "page_table": table}


@directions
@pytest.mark.parametrize(
    "queries, keys",
    [
        ("whole", "whole"),
        ("lengths", "lengths"),
        ("offsets", "offsets"),
        ("offsets", "lengths"),
        ("whole", "offsets"),
        ("offsets", 16),
        ("lengths", 3),
    ],
)
@pytest.mark.parametrize("with_all", [False, True])
def test_sequences(device, queries, keys, with_all, direction):
    """A number of keys is a page's."""
    q, k, v = operands(usual_type(device), 3, 4, 2, 230, 288, 32)
    (q,), of_queries = side(queries, "q", [q])
    (k, v), of_keys = side(keys, "kv", [k, v])
    options = everything(230, 288) if with_all else {"causal": "bottom_right"}
    CHECKS[direction](device, (q, k, v), **options, **of_queries, **of_keys)


@pytest.mark.parametrize("page", [1, 16, 256])
def test_paged_decoding(device, page):
    q, _, _ = operands(usual_type(device), 3, 8, 2, 1, 1, 128)
    _, k, v = operands(usual_type(device), 2048 // page, 8, 2, 1, page, 128)
    table = np.random.default_rng(0).integers(0, len(k), (3, 1536 // page), "int32")
    options = {"kv_lengths": ints(1536, 0, 700), "page_table": table, "sinks": normal((8,))}
    check_forward(device, (q, k, v), every=True, **options)


@directions
@pytest.mark.parametrize("size", [1, 5])
def test_few_rows_whose_channels_are_one_number(device, size, direction):
    qkv = operands(usual_type(device), 2, 2, 2, 3, 4, 1)
    CHECKS[direction](device, [np.broadcast_to(x, (*x.shape[:3], size)) for x in qkv])


@directions
def test_any_strides(device, direction):
    q, k, v = operands(usual_type(device), 2, 2, 2, 70, 140, 48)
    k = np.broadcast_to(np.ascontiguousarray(k[:1].swapaxes(2, 3)).swapaxes(2, 3), k.shape)
    CHECKS[direction](device, (q[:, ::-1, ::-1], k, np.broadcast_to(v[:, :1], v.shape)))


@directions
@pytest.mark.parametrize("sizes", [(0, 2, 2, 3, 4, 8), (2, 2, 2, 0, 4, 8), (2, 2, 1, 3, 0, 8)])
def test_empty_operands(device, sizes, direction):
    CHECKS[direction](device, operands("float32", *sizes), sinks=normal((2,)))


def test_the_work_that_follows_joins_it(device):
    def ours(q, k, v, gate):
        y = fp.attention(q, k, v, causal=True).transpose((0, 2, 1, 3))
        return (y * fp.sigmoid(gate)).reshape(2, 90, 128)

    dtype = usual_type(device)
    qkv, gate = operands(dtype, 2, 4, 4, 90, 90, 32), normal((2, 90, 4, 32), dtype)
    y, _ = attention(*map(exact, qkv), causal=True)
    expected = (y.transpose(1, 2) * exact(gate).sigmoid()).flatten(2)
    for name, (y,) in each_result(device, ours, *qkv, gate, kernels=1):
        assert_within(y, expected, 4 * rounding(1.0, dtype), name)


# Cases that have broken other libraries. Each has one channel, which is padded to reach a kernel.


def column(values, dtype):
    x = np.zeros((*np.shape(values), 16), numpy_type(dtype))
    x[..., 0] = values
    return x if x.ndim > 3 else x.reshape((1,) * (4 - x.ndim) + x.shape)


def each_hazard(device, q, k, v, dtype=None, **options):
    """y, lse and the gradients of the sum of y, by name."""
    dtype = dtype or usual_type(device)
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    def ours(q, k, v, *values):
        given = options | dict(zip(arrays, values, strict=True)) | {"scale": 1}
        y, lse = fp.attention(q, k, v, return_lse=True, **given)
        dy = fp.broadcast_to((fp.arange(16) == 0).astype(y.dtype), y.shape)
        return y, lse, *fp.attention_backward(dy, q, k, v, y, lse, **given)

    qkv = (column(x, dtype) for x in (q, k, v))
    for _, (y, lse, *gradients) in each_result(device, ours, *qkv, *arrays.values()):
        firsts = (x[..., 0].ravel().astype(float) for x in (y, lse[..., None], *gradients))
        yield dict(zip(("y", "lse", "dq", "dk", "dv"), firsts, strict=True))


NAN = math.nan
HAZARDS = {
    "a row that sees no key": (
        ([1, 1], [0, 1], [2, 4], {"mask": np.array([[True, True], [False, False]])}),
        {"y": [3.462117, 0], "dq": [0.393224, 0], "dk": [-0.393224, 0.393224]}
        | {"dv": [0.268941, 0.731059], "lse": [1.313262, -math.inf]},
    ),
    "more keys, from the bottom right": (
        ([0, 0], [0] * 4, [1, 2, 3, 4], {"causal": "bottom_right"}),
        {"y": [2, 2.5]},
    ),
    "more keys, from the top left": (
        ([0, 0], [0] * 4, [1, 2, 3, 4], {"causal": True}),
        {"y": [1, 1.5]},
    ),
    "NaN past the length": (
        (
            [0],
            [[[0, NAN]], [[NAN, NAN]], [[0, 0]]],
            [[[6, NAN]], [[NAN, NAN]], [[1, 2]]],
            {"page_table": ints([2, 0]), "kv_lengths": ints(3)},
        ),
        {"y": [3], "dv": [1 / 3, 0, 0, 0, 1 / 3, 1 / 3]},
    ),
    "a tile's padding in backward": (
        ([1], [-128, -129, -130], [1, 2, 3], {"mask": np.ones(3, bool)}),
        {"y": [1.424790], "lse": [-127.592394], "dv": [0.665241, 0.244728, 0.090031]}
        | {"dk": [-0.282587, 0.140770, 0.141817]},
    ),
    "rows past the last offset": (
        (
            [0, 0, NAN],
            [0, 0, NAN],
            [2, 4, NAN],
            {"q_offsets": ints(0, 2), "kv_offsets": ints(0, 2)},
        ),
        {"y": [3, 3, 0], "dv": [1, 1, 0], "dq": [0, 0, 0], "dk": [0, 0, 0]},
    ),
    "dropout comes after the sum": (
        ([0, 0], [0, 0], [2, 4], {"causal": True, "dropout": 0.5, "seed": 2}),
        {"y": [0, 2], "dv": [1, 0]},
    ),
    "a bias of another type": (
        ([0], [0, 0], [0, 4], {"bias": np.float32([0, math.log(3)]), "dtype": "float16"}),
        {"y": [3]},
    ),
    "the least float as a mask": (
        ([1], [0, 1], [2, 4], {"bias": np.full(2, np.finfo("float32").min)}),
        {"y": [3]},
    ),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards(device, hazard):
    (q, k, v, options), expected = HAZARDS[hazard]
    error = 1e-2 if device == "cuda" or "dtype" in options else 2e-5
    for found in each_hazard(device, q, k, v, **options):
        for name, values in expected.items():
            assert_within(found[name], np.array(values, float), error, name)


@pytest.mark.parametrize("keys", [3, 64, 192])
def test_scores_far_below_zero(device, keys):
    j, dtype = np.arange(keys), "float16" if device == "cuda" else "float32"
    y, lse, dq = (
        (1.424790, -127.592394, -0.424405) if keys == 3 else (1.581977, -127.541325, -0.920674)
    )
    for found in each_hazard(device, [1], -128 - j, j + 1, dtype, mask=np.ones(keys, bool)):
        assert_within(found["y"], [y], 2e-3)
        assert_within(found["lse"], [lse], 1e-4)
        assert_within(found["dq"], [dq], 0.2 if device == "cuda" else 2e-3)
        assert np.isfinite(found["dk"]).all() and np.isfinite(found["dv"]).all()


def test_backward_is_repeatable(device):
    k, v = np.zeros((2, 1024))
    k[[0, 512, 1023]], v[[0, 1023, 512, 1]] = (2**34, 2**34, 1024), (1, 1, -1, -1)
    first, *others = ([x["dq"][0] for x in each_hazard(device, [0], k, v)] for _ in range(4))
    assert all(each == first for each in others) and set(first) <= {0, 1}


def test_offsets_past_int32(device):
    """Three sequences of one token. The rows of dy lie 2^30 elements apart."""
    memory = torch.empty(2**31 + 16, dtype=torch.half, device=device)
    dy = memory.as_strided((1, 1, 3, 16), (0, 0, 2**30, 1))
    dy.copy_(torch.tensor([1, 2, 3]).reshape(3, 1))
    x, offsets = torch.zeros_like(dy), torch.arange(4, device=device)
    g = fp.Graph()
    named = {"dy": dy, "x": x, "lse": x[..., 0].float(), "offsets": offsets}
    dy_, x_, lse, ends = (g.input_like(name, array) for name, array in named.items())
    g.output("dv", fp.attention_backward(dy_, *[x_] * 4, lse, q_offsets=ends, kv_offsets=ends)[2])
    for candidate in first_of_each_engine(candidates_of(g, device)):
        assert torch.equal(candidate.build()(named), dy), candidate.name
