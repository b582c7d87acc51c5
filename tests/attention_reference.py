"""Attention by its definition in PyTorch and float64: a sequence at a time, with autograd."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from support import EPSILON, assert_within, each_result, exact, normal, rounding

import fuseplan as fp

TORCH = SimpleNamespace(where=torch.where, tanh=torch.tanh, abs=torch.abs, floor=torch.floor)


def spans(options, side, count, length):
    """Each sequence's place in the batch, and its stretch of the length axis."""
    if (offsets := options.get(f"{side}_offsets")) is not None:
        return [(0, slice(int(offsets[s]), int(offsets[s + 1]))) for s in range(count)]
    lengths = options.get(f"{side}_lengths", [length] * count)
    return [(s, slice(0, int(lengths[s]))) for s in range(count)]


def visible(options, i, j, queries, keys):
    left, right = options.get("window") or (None, None)
    distance = j - i - (keys - queries) * (options.get("causal") == "bottom_right")
    kept = (distance <= 0) if options.get("causal") else torch.ones_like(distance, dtype=bool)
    kept = kept if left is None else kept & (distance >= -left)
    return kept if right is None else kept & (distance <= right)


def attention(q, k, v, **options):
    """y and lse."""
    if (table := options.get("page_table")) is not None:
        pages = table.long().clamp(0, len(k) - 1)
        k, v = (x[pages].transpose(1, 2).flatten(2, 3) for x in (k, v))
    count = len(options["q_offsets"]) - 1 if "q_offsets" in options else len(q)
    heads, shape = q.shape[1], (*q.shape[:3], k.shape[2])
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    y, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(q.shape[:3], -math.inf)
    sides = spans(options, "q", count, shape[2]), spans(options, "kv", count, shape[3])
    for s, ((b, rows), (c, columns)) in enumerate(zip(*sides, strict=True)):
        own = q[b, :, rows], k[c, :, columns], v[c, :, columns]
        scores = own[0] @ own[1].mT * options.get("scale", q.shape[3] ** -0.5)
        h, i, j = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        kept = visible(options, i, j, *scores.shape[1:])
        if "score_mod" in options:
            scores = options["score_mod"](scores, torch.tensor(s), h, i, j).expand(scores.shape)
        if "bias" in options:
            scores = scores + options["bias"].expand(shape)[b, :, rows, columns]
        if "mask" in options:
            kept = kept & options["mask"].expand(shape)[b, :, rows, columns]
        if "mask_mod" in options:
            kept = kept & options["mask_mod"](torch.tensor(s), h, i, j)
        sinks = options.get("sinks", q.new_full((heads,), -math.inf))
        sinks = sinks[:, None, None].expand(*scores.shape[:2], 1)
        logits = torch.cat([scores.masked_fill(~kept, -math.inf), sinks], -1)
        is_empty = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(is_empty, 0)
        p = logits.softmax(-1)[..., :-1].masked_fill(is_empty, 0)
        if rate := options.get("dropout"):
            mask = torch.from_numpy(dropout_mask(shape, rate, int(options["seed"])))
            p = p * mask[b, :, rows, columns] / (1 - rate)
        y[b, :, rows] = p @ own[2]
        lse[b, :, rows] = logits.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return y, lse


def mixed(z):
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def splitmix(shape, seed, digits=24):
    counts = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    words = mixed(mixed(np.array([seed % 2**64], np.uint64)) + counts)
    return ((words >> np.uint64(64 - digits)) * 2.0**-digits).reshape(shape)


def dropout_mask(shape, p, seed, first=0):
    """Of the places from `first` on."""
    key = mixed(np.array([(seed + 0x9E3779B97F4A7C15) % 2**64], np.uint64)).view(np.uint32)
    places = first + np.arange(math.prod(shape))
    z, salt = np.array([places, (places + 2**31) >> 32]).astype(np.uint32) * np.uint32(0x9E3779B9)
    z = (z ^ z >> 16 ^ key[0] + salt) * np.uint32(0x7FEB352D)
    z = (z ^ z >> 15 ^ key[1] + salt) * np.uint32(0x846CA68B)
    return ((z ^ np.uint32(1 << 31)) >> 8 >= int(np.float32(p) * 2**24)).reshape(shape)


def operands(dtype, batch, heads, key_heads, queries, keys, size, value_size=None):
    """q, k and v, with the length before the heads in memory."""
    shapes = (queries, heads, size), (keys, key_heads, size), (keys, key_heads, value_size or size)
    return [normal((batch, *each), dtype, n).swapaxes(1, 2) for n, each in enumerate(shapes)]


def parted(options):
    """The arrays among the options, and a function that gives all options for a library."""
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    def completed(library, values):
        given = options | dict(zip(arrays, values, strict=True))
        tables = {name: given.pop(name) for name in list(given) if name.startswith("table")}
        for name in ("score_mod", "mask_mod") & given.keys():
            given[name] = given[name](library, **tables)
        return given

    return arrays, completed


def assert_close(result, expected, dtype, label):
    """Probabilities are rounded to `dtype`, so the error follows a row's typical element."""
    expected = expected.detach().numpy()
    finite = np.abs(np.where(np.isfinite(expected), expected, 0))
    typical = finite.max(-1, keepdims=True, initial=0) + finite.sum() / max(finite.size, 1)
    cancelling = (
        20 * EPSILON["float64" if dtype == "float64" else "float32"] * finite.max(initial=1)
    )
    bound = rounding(expected, result.dtype) + 1.5 * EPSILON[dtype] * typical + cancelling
    assert_within(result, expected, bound, label)


def check_forward(device, qkv, every=False, filters=None, **options):
    """A mod is given as a function of a library and of the options whose names begin "table"."""
    arrays, completed = parted(options)

    def ours(q, k, v, *values):
        return fp.attention(q, k, v, return_lse=True, **completed(fp, values))

    y, lse = attention(*map(exact, qkv), **completed(TORCH, map(exact, arrays.values())))
    dtype, names = str(qkv[0].dtype), []
    given = (*qkv, *arrays.values())
    for name, results in each_result(device, ours, *given, every=every, filters=filters):
        assert_close(results[0], y, dtype, f"y of {name}")
        assert_within(results[1], lse, 100 * EPSILON[str(results[1].dtype)] * (1 + lse.abs()), name)
        names.append(name)
    return names


def check_backward(device, qkv, every=False, filters=None, **options):
    arrays, completed = parted(options)
    leaves = {name: exact(x) for name, x in (dict(zip("qkv", qkv, strict=True)) | arrays).items()}
    wanted = [leaves[x].requires_grad_() for x in ("q", "k", "v", "bias", "sinks") if x in leaves]
    q, k, v, *values = leaves.values()
    y, lse = attention(q, k, v, **completed(TORCH, values))
    dtype = str(qkv[0].dtype)
    wide = "float64" if dtype == "float64" else "float32"
    dy, dlse = normal(y.shape, dtype, seed=3), normal(lse.shape, wide, seed=4)
    # The sum of dy * y is taken from y as it was rounded, which dlse makes up for.
    stored = y.detach().numpy().astype(dy.dtype)
    lost = (exact(dy) * (y.detach() - exact(stored))).sum(-1)
    total = (y * exact(dy)).sum() + (lse.nan_to_num(neginf=0) * (exact(dlse) + lost)).sum()
    expected = torch.autograd.grad(total + 0 * wanted[0][:0].sum(), wanted, materialize_grads=True)
    dy[~np.isfinite(lse.detach().numpy()) & ("q_lengths" in options)] = np.nan

    def ours(dy, dlse, q, k, v, y, lse, *values):
        more = {"dlse": dlse, "return_extra": True, **completed(fp, values)}
        found = fp.attention_backward(dy, q, k, v, y, lse, **more)
        return tuple(each for each in found if each is not None)

    given = (dy, dlse, *qkv, stored, lse.detach().numpy().astype(wide), *arrays.values())
    for name, results in each_result(device, ours, *given, every=every, filters=filters):
        for number, (result, gradient) in enumerate(zip(results, expected, strict=True)):
            assert_close(result, gradient, dtype, f"gradient {number} of {name}")
