"""Gates, groups, FP8 and narrow weights in the GPU's tensor-core kernels.

Operands are small multiples of powers of two, so every order of summation gives the same bits.
Without a GPU, each case is planned, and must come to the kernel that it is for.
"""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from attention_reference import attention
from quantized import E4M3, E5M2, FP4, scales_for, small, unpacked, weights
from support import (
    assert_within,
    candidates_of,
    channels_last,
    column_major,
    each_result,
    exact,
    normal,
    numpy_type,
    rounding,
    run,
    trace,
)

import fuseplan as fp
from fuseplan.engines.cuda.wgmma_tiles import WgmmaTile
from fuseplan.runtime import devices
from fuseplan.runtime.cuda import compiler

REDUCED = ["reduced_precision_reduction"]
CASES = {}


def case(mark, *variants):
    """Its maker gives a function, its arrays and its result. Its candidates' names match `mark`."""

    def register(maker):
        for given in variants or [()]:
            CASES["-".join([maker.__name__, *map(str, given)])] = mark, lambda x=given: maker(*x)
        return maker

    return register


def wide(*arrays):
    return [x.astype(float) for x in arrays]


def gated(y, ops=np, step=1):
    half = y.shape[-1] // 2
    a, b = (y[..., :half], y[..., half:]) if step == 1 else (y[..., ::2], y[..., 1::2])
    return ops.maximum(a, 0) * b


def by_group(x, w, ends):
    y, start = np.zeros((len(x), w.shape[2])), 0
    for group, end in enumerate(ends):
        rows = slice(start, start := max(start, min(end, len(x))))
        y[rows] = x[rows] @ w[group]
    return y


@case("accumulators=2", (300, True), (700, False))
def two_products(rows, is_k_last):
    def gate(x, a, b, bias):
        first = fp.matmul(x, a, "float32") + bias
        return fp.relu(first) * fp.matmul(x, b, "float32")

    x, bias = small((rows, 200), "bfloat16"), small((1000,))
    a, b = (small((200, 1000), "bfloat16", seed) for seed in (1, 2))
    a, b = map(column_major, (a, b)) if is_k_last else (a, b)
    x64, a64, b64 = wide(x, a, b)
    return gate, [x, a, b, bias], np.maximum(x64 @ a64 + bias, 0) * (x64 @ b64)


@case("accumulators=2", (1,), (2,))
def halves_of_a_product(step):
    def gate(x, w, bias):
        return gated(fp.matmul(x, w.T, "float32") + bias, fp, step)

    x, w, bias = small((2, 130, 72), "float16"), small((592, 72), "float16"), small((592,))
    return gate, [x, w, bias], gated(x.astype(float) @ w.T.astype(float) + bias, step=step)


# With empty groups, and rows past the last end; then ends that fall, and that pass the rows.
ENDS = {"even": [3, 3, 700, 701, 1000, 1000, 9000], "wild": [-5, 300, 100, 2000, 2**31 - 1, 7]}


@case("cuda.wgmma", ("even", True), ("wild", False))
def groups_of_rows(ends, is_k_last):
    ends = np.array(ENDS[ends], "int32")
    x, w = small((9300, 136), "bfloat16"), small((len(ends), 136, 520), "bfloat16")
    x[max(ends) :], w = np.nan, column_major(w) if is_k_last else w

    def layer(x, w, ends):
        return fp.grouped_matmul(x, w, ends, dtype="float32") + 1

    return layer, [x, w, ends], by_group(*wide(x, w), ends) + 1


@case("cuda.wgmma", ("even",), ("wild",))
def groups_along_k(ends):
    ends = np.array(ENDS[ends], "int64")
    x, dy = small((9300, 776), "float16"), small((9300, 520), "float16")
    x[max(ends) :] = dy[max(ends) :] = np.nan
    bounds = np.maximum.accumulate(np.clip([0, *ends], 0, len(x)))
    expected = [
        np.einsum("mk,mn", *wide(x[a:b], dy[a:b]), optimize=True)
        for a, b in itertools.pairwise(bounds)
    ]
    return lambda *given: fp.grouped_matmul_wgrad(*given, dtype="float32"), [x, dy, ends], expected


@case(r"map \+ .*accumulators=2")  # the first checks the indices
def gathered_tokens():
    def layer(x, tokens, a, b, ends):
        x = x[tokens]
        first, second = (fp.grouped_matmul(x, w.mT, ends, dtype="float32") for w in (a, b))
        return fp.relu(first) * second

    x, ends = small((500, 200), "bfloat16"), np.array(ENDS["even"], "int32")
    tokens = np.random.default_rng(0).integers(-500, 500, 9100)
    a, b = (small((len(ends), 264, 200), "bfloat16", seed) for seed in (1, 2))
    first, second = (by_group(*wide(x[tokens], w.swapaxes(1, 2)), ends) for w in (a, b))
    return layer, [x, tokens, a, b, ends], np.maximum(first, 0) * second


@case(r"map \+ .*map \+ .*accumulators=2")  # the second stores a mask
def masked_tokens():
    def layer(ops, product, x, tokens, experts, w):
        is_unused = (experts[tokens] > 1)[:, None]
        y = product(ops.where(is_unused, 0, x[tokens]), w) + 1
        return gated(ops.where(is_unused, 0, y), ops) * experts[tokens][:, None]

    def ours(ends, *arrays):
        return layer(fp, lambda x, w: fp.grouped_matmul(x, w.mT, ends, dtype="float32"), *arrays)

    x, ends = small((500, 200), "bfloat16"), np.array(ENDS["even"], "int32")
    tokens, experts = np.random.default_rng(0).integers(-500, 500, 9100), small((500,))
    arrays = x, tokens, experts, small((len(ends), 528, 200), "bfloat16")
    expected = layer(np, lambda x, w: by_group(*wide(x, w.swapaxes(1, 2)), ends), *arrays)
    return ours, [ends, *arrays], expected


@case("amax=1", ("delayed",), ("quantize",), ("NaN",))
def amax(kind):
    def layer(a, b, bias):
        y = a @ b.T + bias
        return fp.quantize(y, E4M3)[1] if kind == "quantize" else abs(y).max()

    # What lies past the edges would be the largest.
    a, b, bias = abs(small((333, 64), E4M3)), abs(small((200, 64), E4M3)), np.full(200, -999, "f4")
    bias[-1] = np.nan if kind == "NaN" else bias[-1]
    largest = np.abs(np.matmul(*wide(a, b.T)) + bias).max()
    return layer, [a, b, bias], largest / 448 if kind == "quantize" else largest


def dequantized(shape, block, dtype=E4M3, seed=0):
    """Values that run along K, their scales, and what they stand for."""
    values, (scales, spread) = small(shape, dtype, seed), scales_for(shape, block)
    return values, scales, values.astype(float) * spread


BLOCKS = {
    "rows": ((1, 512), (1, 512)),
    "blocks": ((1, 128), (128, 128)),
    "strips": ((128, 256), (1, 128)),
}


@case("fp8=1", (300, "rows"), (300, "blocks"), (16, "blocks"), (256, "strips"))
def fp8(rows, kind):
    first, second = BLOCKS[kind]
    a, sa, a64 = dequantized((rows, 512), first)
    b, sb, b64 = dequantized((640, 512), second, E5M2)

    def product(a, sa, b, sb):
        return fp.dequantize(a, sa, first) @ fp.dequantize(b, sb, second).T

    return product, [a, sa, b, sb], a64 @ b64.T


@case("fp8=1")
def fp8_that_is_copied():
    a, b = small((200, 70), E4M3), small((70, 150), E4M3)
    return fp.matmul, [a, b], np.matmul(*wide(a, b))


@case("accumulators=2", ("rows",), ("blocks",))
def fp8_experts(kind):
    (first, second), ends = BLOCKS[kind], np.array([100, 100, 420], "int32")
    x, sx, x64 = dequantized((450, 512), first)
    w, sw, w64 = dequantized((3, 512, 512), second)

    def layer(x, sx, w, sw, ends):
        x, w = fp.dequantize(x, sx, first), fp.dequantize(w, sw, second)
        return gated(fp.grouped_matmul(x, w.mT, ends), fp)

    return layer, [x, sx, w, sw, ends], gated(by_group(x64, w64.swapaxes(1, 2), ends))


@case("fp8=1")
def fp8_convolution():
    x, w = channels_last(small((3, 144, 13, 12), E4M3)), small((72, 144, 3, 3), E4M3)
    sx, sw = (2 ** small((n, 1, 1, 1)) for n in (3, 72))

    def layer(x, sx, w, sw):
        return fp.conv(fp.dequantize(x, sx), fp.dequantize(w, sw), padding=1)

    return (
        layer,
        [x, sx, w, sw],
        torch.conv2d(exact(x) * exact(sx), exact(w) * exact(sw), padding=1),
    )


@case(
    "narrow",
    (1, "int4", 128, "bfloat16", False),
    (13, "uint4", 32, "float16", True),
    (70, "uint4", 64, "bfloat16", True),
    (20, FP4, 32, "bfloat16", False),
    (5, FP4, 96, "float16", False),
    (16, "int8", 1152, "bfloat16", False),
    (9, "uint8", 384, "float16", True),
    (9, "uint8", 128, "bfloat16", True),
    (40, "int8", 128, "float16", False),
    (3, E4M3, 128, "bfloat16", False),
    (3, E5M2, 128, "float16", False),
)
def narrow_weights(rows, kind, group, dtype, has_zero_points):
    shape, block = (203, 1152), (1, group)
    stored, values = weights(shape, kind)
    if kind in ("int8", "uint8"):
        stored = np.random.default_rng(3).integers(0, 256, shape, np.uint8).view(kind)
        values = stored.astype(float)
    scales, spread = scales_for(shape, block)
    points = (small(scales.shape) + (128 if kind == "uint8" else 8)).astype(
        "uint8"
    ) * has_zero_points
    x, bias = small((rows, shape[1]), dtype), small(shape[:1])

    def layer(x, stored, scales, points, bias):
        codes = stored if kind == "uint8" else unpacked(stored, kind)
        w = fp.dequantize(codes, scales, block, points if has_zero_points else None, dtype)
        return fp.matmul(x, w.T, "float32") + bias

    w = (values - points.repeat(group, 1)) * spread
    return layer, [x, stored, scales, points, bias], x.astype(float) @ w.T + bias


@case("narrow", ("rounded",), ("high first",), ("plain",))
def narrow_weights_by_hand(kind):
    def weights_of(ops, stored, scales):
        if kind == "plain":
            return stored.astype(half)
        codes = ops.concatenate([(stored // 16)[..., None], (stored & 15)[..., None]], -1)
        scaled = (codes.astype("float32") - 8).reshape(72, -1, 64) * scales[..., None]
        return (scaled * (1 + 2**-9 * (kind == "rounded"))).astype(half).reshape(72, -1)

    half, stored = numpy_type("bfloat16"), weights((72, 640), "uint4")[0]
    scales = scales_for((72, 640), (1, 64))[0]
    w = weights_of(np, stored, scales).astype(float)
    x = small((10, w.shape[1]), "bfloat16")

    def layer(x, stored, scales):
        return fp.matmul(weights_of(fp, stored, scales), x.T, "float32")

    return layer, [x, stored, scales], w @ x.astype(float).T


def marked(graph, mark, device):
    """One candidate for each structure of its kernel, whatever the tile's size."""
    found = {}
    for each in candidates_of(graph, device, allow=REDUCED):
        is_whole = each.name.count("+") == mark.count("+") and "decomposed" not in each.name
        if is_whole and re.search(mark, each.name):
            knobs = dict(x.rsplit("=", 1) for x in re.findall(r"[a-z][a-z0-9_]*?=\d+", each.name))
            sizes = knobs.pop("columns", None) if "narrow" not in each.name else None
            parts = int(sizes) // int(knobs.pop("promoted")) if "promoted" in knobs else 0
            found.setdefault((*list(knobs.items())[1:], parts), each)
    return list(found.values())


@pytest.mark.parametrize("name", CASES)
def test_each_structure_of_its_kernel(gpu, name):
    mark, make = CASES[name]
    function, arrays, expected = make()
    graph, values = trace(function, *arrays)
    for candidate in marked(graph, mark, "cuda")[:12]:
        (result,) = run(candidate.build(), graph, values, "cuda").values()
        assert_within(
            result, expected, rounding(np.asarray(expected), result.dtype), candidate.name
        )


def large_tiles(dtype, device):
    """They have least room for an epilogue's operands, and each makes do in its own way."""

    def layer(x, w, residual):
        y = fp.matmul(x, w.T, "float32")
        return (y + residual).astype(dtype), *[y * residual] * (dtype == "float32")

    arrays = small((5001, 72), "bfloat16"), small((760, 72), "bfloat16"), small((5001, 760), dtype)
    graph, values = trace(layer, *arrays)
    found = {}
    for each in candidates_of(graph, device, engines=["cuda.wgmma"]):
        knobs = {name: int(n) for name, n in re.findall(r"_([a-z_]+)=(\d+)", each.name)}
        tile = WgmmaTile.from_knobs(knobs)
        if tile.accumulators > 64:
            found.setdefault((tile.accumulators, tile.ping_pong, tile.consumers), each)
    return graph, values, list(found.values())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_residual_beside_many_accumulators(gpu, dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs Hopper")
    graph, values, candidates = large_tiles(dtype, "cuda")
    x, w, residual = wide(*values.values())
    expected = x @ w.T + residual, x @ w.T * residual
    for candidate in candidates:
        results = run(candidate.build(), graph, values, "cuda").values()
        for result, wanted in zip(results, expected, strict=False):
            assert_within(result, wanted, rounding(wanted, dtype), candidate.name)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_chosen_tile_does_not_spill(dtype):
    pytest.importorskip("cuda.bindings")
    (kernel,) = large_tiles(dtype, "sm_90")[2][0].build().kernels
    _, report = compiler.compile_with_report(kernel.source, devices.resolve("sm_90")[0])
    assert " 0 bytes spill stores" in report


@pytest.mark.parametrize("name", CASES)
def test_it_is_one_kernel_on_hopper(name):
    mark, make = CASES[name]
    function, arrays, _ = make()
    assert marked(trace(function, *arrays)[0], mark, "sm_90")


@pytest.mark.parametrize(
    "name",
    [
        "two_products-300-True",
        "halves_of_a_product-2",
        "fp8_experts-rows",
        "masked_tokens",
        "amax-quantize",
        "fp8_convolution",
    ],
)
def test_the_other_forms_agree(device, name):
    function, arrays, expected = CASES[name][1]()
    for label, (result,) in each_result(device, function, *arrays):
        assert_within(result, expected, rounding(np.asarray(expected), result.dtype), label)


@pytest.mark.parametrize(
    "target, name",
    [
        ("sm_80", "narrow_weights-3-float8_e4m3fn-128-bfloat16-False"),
        ("sm_90", "fp8_experts-blocks"),
    ],
)
def test_they_compile(target, name):
    pytest.importorskip("cuda.bindings")
    mark, make = CASES[name]
    function, arrays, _ = make()
    (kernel,) = marked(trace(function, *arrays)[0], mark, target)[0].build().kernels
    assert "mma" in kernel.source


def drawn_gate(seed):
    """A graph with a gate, or with what only looks like one; and its inputs."""
    pick, graph, values = random.Random(seed).choice, fp.Graph(), {}
    lead, k, n = pick([(70,), (3, 50), (2,), (300,)]), pick([24, 72, 45]), pick([16, 40, 136, 7])
    has_dim = len(lead) == 1 and pick([False, True])

    def given(*shape, dtype="bfloat16", is_turned=False):
        name = f"x{len(values)}"
        values[name] = small(shape[::-1] if is_turned else shape, dtype, len(values))
        sizes = values[name].shape
        sizes = (fp.Dim("m", max=400), *sizes[1:]) if has_dim and shape[:-1] == lead else sizes
        x = graph.input(name, sizes, dtype)
        return x.T if is_turned else x

    def product(columns, is_turned):
        y = fp.matmul(x, given(k, columns, is_turned=is_turned), "float32")
        shape = pick([(columns,), (*lead, 1), (*lead, columns), None])
        return y + given(*shape) if shape else y

    x, is_turned, cut = given(*lead, k), pick([False, True]), pick(["none", "halves", "pairs"])
    if cut == "none":
        y, b = product(n, is_turned), product(n, pick([is_turned, is_turned, False]))
        a = y
    else:
        y = product(2 * n + pick([0, 0, 0, 8]), is_turned)
        parts = {"halves": (y[..., :n], y[..., n : 2 * n]), "pairs": (y[..., ::2], y[..., 1::2])}
        a, b = parts[cut][:: pick([1, -1])]
    picked = (y if pick([False, True]) else given(*y.shape[-1:]))[..., fp.arange(a.shape[-1]) // 2]
    gate = fp.relu(a) * pick([b, b, b, b[..., ::-1], b * picked])
    graph.output("gate", pick([gate, gate, gate.mT, abs(gate).max(), gate + given(gate.shape[-1])]))
    if pick([False, True]):
        graph.output("saved", y)
    return graph, values


@pytest.mark.parametrize("seed", range(40))
def test_drawn_gates(device, seed):
    graph, values = drawn_gate(seed)
    assert graph.passes("sm_90")["steps"]
    if device == "cpu" and seed % 4:
        return
    expected, forms = fp.reference(graph, values), {}
    for candidate in candidates_of(graph, device):
        forms.setdefault((*re.findall("accumulators|amax", candidate.name),), candidate)
    arrays = {name: exact(x).to(device, torch.bfloat16) for name, x in values.items()}
    for candidate in forms.values():
        results = candidate.build()(**arrays)
        results = results if isinstance(results, tuple) else [results]
        for result, wanted in zip(results, expected.values(), strict=True):
            assert_within(result.cpu().numpy(), wanted, label=candidate.name)


def test_fp8_sums_stay_in_the_tensor_cores_only_if_allowed():
    function, arrays, _ = fp8(300, "rows")
    graph = trace(function, *arrays)[0]
    for filters in ({}, {"allow": REDUCED}):
        names = [x.name for x in candidates_of(graph, "sm_90", **filters) if "fp8=1" in x.name]
        assert names and all("promoted" in name for name in names) == (not filters)


# Attention

ATTENDING = {
    "by tensor": ((), {"causal": True}),
    "by head": ((2, 2, 1, 1), {"sinks": normal((4,))}),
    "with lengths": ((), {"kv_lengths": np.array([77, 330], "int32")}),
}


@pytest.mark.parametrize("size", [64, 144])
@pytest.mark.parametrize("kind", ATTENDING)
def test_attention_on_fp8(device, kind, size):
    shape, options = ATTENDING[kind]
    q, k, v = (normal((2, n, m, size), E4M3, n + m) for n, m in ((4, 150), (2, 333), (2, 333)))
    v, scales = v[:, ::-1].copy(), 0.6 + abs(normal(shape, scale=0.3))
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    def layer(q, k, v, scales, *given):
        qkv = q.astype("float32") * 0.75, fp.dequantize(k, scales), fp.dequantize(v, scales)
        return fp.attention(
            *qkv, return_lse=True, **options | dict(zip(arrays, given, strict=True))
        )

    given = options | {name: exact(x) for name, x in arrays.items()}
    y, lse = attention(exact(q) * 0.75, exact(k) * exact(scales), exact(v) * exact(scales), **given)
    spread = attention(exact(q) * 0.75, exact(k) * exact(scales), exact(v).abs(), **given)[0]
    graph, values = trace(layer, q, k, v, np.asarray(scales, "float32"), *arrays.values())
    found = {
        x.name.partition("fp8=")[2][:1]: x
        for x in candidates_of(graph, device, allow=REDUCED)[::-1]
    }
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert {*found} == ({"", "1"} if kind == "with lengths" else {"", "1", "2"})
    for form, candidate in found.items():
        results = [*run(candidate.build(), graph, values, device).values()]
        step = {"": 2**-9, "1": 2**-7, "2": 2**-4}[form]
        assert_within(results[0], y, step * spread.numpy(), candidate.name)
        assert (exact(results[0]) - y).norm() <= 0.6 * step * y.norm(), candidate.name
        assert_within(results[1], lse, 0.01 if form else 1e-4, candidate.name)
