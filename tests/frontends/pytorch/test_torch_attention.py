"""scaled_dot_product_attention and flex_attention under torch.compile."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, left_to_pytorch, plans  # noqa: F401
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

import fuseplan.torch
from fuseplan.frontends.pytorch import attention
from fuseplan.planning import variants

FORMS = {
    "cpu": [SDPBackend.FLASH_ATTENTION],
    "cuda": [
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
    ],
}


def operands(device, heads=4, key_heads=4, queries=70, keys=70):
    dtype = torch.float16 if device == "cuda" else torch.float32
    shapes = (2, queries, heads, 32), *[(2, keys, key_heads, 32)] * 2
    return [torch.randn(shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]


def with_gradients(function, *arrays):
    leaves = [x.detach().requires_grad_() for x in arrays]
    y = function(*leaves)
    dy = torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().half().to(y.dtype)
    return y, *torch.autograd.grad(y, leaves, dy)


def assert_close(results, expected):
    for result, exact in zip(results, expected, strict=True):
        error = 1e-2 if result.dtype is torch.float16 else 2e-5
        torch.testing.assert_close(result.double(), exact.double(), atol=error, rtol=error)


def check(function, *arrays, form=None):
    expected = with_gradients(function, *(x.double() for x in arrays))
    with sdpa_kernel(form or [*FORMS["cuda"], SDPBackend.MATH]):
        assert_close(with_gradients(compiled(function), *arrays), expected)


def engines():
    return {kernel.engine for plan in plans() for kernel in plan.kernels}


@pytest.mark.parametrize("causal", [False, True])
def test_every_form_reaches_our_kernels(device, causal):
    def merged(q, k, v):
        y = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.2)
        return y.transpose(1, 2).reshape(2, 70, -1) * 2

    for form in FORMS[device]:
        torch.compiler.reset()
        check(merged, *operands(device), form=form)
        assert not left_to_pytorch() and any("attention" in name for name in engines())


def test_masks_and_grouped_heads(device):
    mask = torch.rand(2, 1, 70, 96, device=device) < 0.6

    def masked(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    check(masked, *operands(device, key_heads=2, keys=96))
    assert not left_to_pytorch()


def test_a_boolean_mask_is_a_mask_in_every_form(device):
    mask = torch.ones(70, 96, dtype=torch.bool, device=device).tril(-1)  # a row sees nothing

    def masked(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    for form in FORMS[device][-2:]:
        torch.compiler.reset()
        check(masked, *operands(device, keys=96), form=form)
        assert not left_to_pytorch()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_of_positions_is_not_saved(device, dynamic):
    def attend(q, k, v):
        i = torch.arange(q.shape[2], device=device)
        return F.scaled_dot_product_attention(q, k, v, (i[:, None] - i).abs()[None, None] < 9)

    arrays = operands(device)
    expected = with_gradients(attend, *(x.double() for x in arrays))
    assert_close(with_gradients(compiled(attend, dynamic), *arrays), expected)
    assert all(x.dtype.is_float for x in plans()[1].signature.inputs)


def test_a_bias_has_a_gradient(device):
    q, k, v = operands(device, keys=96)
    check(F.scaled_dot_product_attention, q, k, v, q.new_empty(4, 70, 96).normal_())


@pytest.mark.parametrize("kind", ["a relative bias", "three axes", "keys by columns"])
def test_operands_that_pytorch_has_no_kernel_for(device, kind):
    q, k, v = operands(device)
    places = torch.arange(70, device=device)
    table = torch.randn(70, 4, device=device, dtype=q.dtype)

    def attend(q, k, v):
        if kind == "three axes":
            return F.scaled_dot_product_attention(q[0], k[1], v[1], places[:, None] >= places)
        if kind == "keys by columns":
            return F.scaled_dot_product_attention(q, k.mT.contiguous().mT, v)
        bias = table.to(q.dtype)[(places[:, None] - places).abs()].permute(2, 0, 1)[None]
        return F.scaled_dot_product_attention(q, k, v, bias)

    check(attend, q, k, v)
    assert not left_to_pytorch() and any("attention" in name for name in engines())


def test_repeated_heads_are_not_copied(device):
    def repeated(q, k, v, mask):
        k, v = (x[:, :, None].expand(2, 2, 3, 70, 32).reshape(2, 6, 70, 32) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    q, k, v = operands(device, heads=6, key_heads=2, queries=1)
    mask = torch.arange(70, device=device).expand(2, 1, 1, 70) < 40
    assert_close([compiled(repeated)(q, k, v, mask)], [repeated(q, k, v, mask)])
    assert [len(plan.kernels) for plan in plans()] == [1]


def repeat(x, times):
    batch, heads, *matrix = x.shape
    return x[:, :, None].expand(batch, heads, times, *matrix).reshape(batch, -1, *matrix)


@pytest.mark.parametrize(("key_heads", "dynamic"), [(1, False), (2, False), (2, True)])
def test_repeated_heads_are_not_copied_in_training(device, key_heads, dynamic):
    def repeated(q, k, v):
        k, v = repeat(k.double(), 6 // key_heads).to(q.dtype), repeat(v, 6 // key_heads)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    arrays = operands(device, heads=6, key_heads=key_heads)
    expected = with_gradients(repeated, *(x.double() for x in arrays))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert_close(with_gradients(compiled(repeated, dynamic), *arrays), expected)
    assert sum(x.shape[1:] == (key_heads, 70, 32) for x in saved) == 2


@pytest.mark.parametrize("kind", ["read again", "k alone", "other groups", "tiled"])
def test_repeats_that_must_stay(device, kind):
    def attend(q, k, v):
        keys, values = repeat(k, 3), repeat(v, 3)
        if kind in ("k alone", "other groups"):
            values = values + 1 if kind == "k alone" else repeat(v[:, :1], 6)
        if kind == "tiled":
            keys, values = (x[:, None].expand(2, 3, 2, 70, 32).flatten(1, 2) for x in (k, v))
        y = F.scaled_dot_product_attention(q, keys, values)
        return y + keys if kind == "read again" else y

    check(attend, *operands(device, heads=6, key_heads=2))


def test_a_module_with_new_lengths(device):
    layer = nn.MultiheadAttention(64, 2, batch_first=True).to(device)
    ours = compiled(layer, dynamic=True)
    for length in (9, 50, 131):
        x = torch.randn(3, length, 64, device=device)
        found, expected = (
            with_gradients(lambda x, f=f: f(x, x, x, need_weights=False)[0], x)
            for f in (ours, layer)
        )
        assert_close(found, expected)
    assert "attention" not in str(left_to_pytorch())


def test_dropout_is_the_same_in_backward(device):
    """With the identity as v, y shows the probabilities, of which dv is the transpose."""
    q, k, _ = operands(device, queries=32, keys=32)
    v = torch.eye(32, device=device, dtype=q.dtype).repeat(2, 4, 1, 1).requires_grad_()
    ours = compiled(lambda v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.25))
    torch.manual_seed(3)
    y, second = ours(v), ours(v)
    assert_close(torch.autograd.grad(y, v, v.detach()), [y.mT])
    assert 0.2 < (y == 0).float().mean() < 0.3 and not torch.equal(y, second)
    torch.manual_seed(3)
    assert torch.equal(ours(v), y)


def test_our_ops_run_outside_a_region_too(device):
    q, k, v = operands(device)
    rest = None, None, 0.0, "top_left", None
    y, lse = attention.FORWARD(q, k, v, [0, 2, 1, 3], *rest)
    expected = with_gradients(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v
    )
    dy = torch.arange(y.numel(), device=device).reshape(y.shape).sin().half().to(y.dtype)
    assert_close([y, *attention.BACKWARD(dy, q, k, v, y, lse, False, *rest)], expected)
    assert y.stride() == q.stride()


@pytest.fixture
def with_flex_gradients(monkeypatch):
    """PyTorch has no kernel for them on the CPU, and so refuses them."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def dense(q, k, v, score_mod, keeps):
    h, i, j = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in (4, 200, 300)), indexing="ij"
    )
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = score_mod(q @ k.mT * 32**-0.5, 0, h, i, j).masked_fill(~keeps(0, h, i, j), -math.inf)
    return scores.softmax(-1) @ v * scores.logsumexp(-1)[..., None].tanh()


@pytest.mark.parametrize("blocks", ["derived", "listed", "none"])
def test_flex_attention(device, blocks, with_flex_gradients):
    documents, slopes = torch.arange(300, device=device) // 90, torch.rand(4, device=device) / 50

    def score_mod(score, b, h, i, j):
        return torch.where(i > j, 3 * torch.tanh(score / 3), 0.5) + slopes[h] * (j - i)

    masks = {
        "derived": lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]) | (j >= 256),
        "listed": lambda b, h, i, j: j // 128 == 2 - i // 128,
        "none": lambda b, h, i, j: j >= 0,
    }
    block_mask = flex.create_block_mask(masks[blocks], None, None, 200, 300, device)
    if blocks == "listed":  # with no function, the lists alone tell
        counts = torch.ones(1, 1, 2, dtype=torch.int32, device=device)
        indices = torch.tensor([[[[2, 0, 0], [1, 0, 0]]]], dtype=torch.int32, device=device)
        block_mask = flex.BlockMask.from_kv_blocks(counts, indices, seq_lengths=(200, 300))

    def function(q, k, v):
        given = None if blocks == "none" else block_mask
        y, lse = flex.flex_attention(q, k, v, score_mod, given, enable_gqa=True, return_lse=True)
        return (y * lse[..., None].tanh()).to(y.dtype)

    qkv = operands(device, key_heads=2, queries=200, keys=300)
    expected = with_gradients(
        lambda *x: dense(*x, score_mod, masks[blocks]), *(x.double() for x in qkv)
    )
    assert_close(with_gradients(compiled(function), *qkv), expected)
    assert "flex" not in str(left_to_pytorch()), fuseplan.torch.report()


def test_a_mod_that_we_cannot_take_is_left_to_pytorch():
    def function(q, k, v):
        return flex.flex_attention(q, k, v, lambda score, b, h, i, j: score.lgamma().clamp(max=3))

    qkv = operands("cpu")
    assert_close([compiled(function)(*qkv)], [function(*qkv)])
    assert left_to_pytorch() >= {"flex_attention"}


def test_growing_caches_are_fused_once(device, monkeypatch):
    """Each has a length of its own, which passes the head's size, and need not equal the others."""

    def layers(q, caches):
        for cache in caches:
            q = F.scaled_dot_product_attention(q, cache, cache)
        return q

    traces, traced = [], variants.traced
    monkeypatch.setattr(variants, "traced", lambda *given: traces.append(given) or traced(*given))
    ours = compiled(layers)
    for lengths in [[30] * 4, [31] * 4, [32] * 4, [33] * 4, [40, 40, 9, 40], [41] * 4]:
        q, caches = operands(device, queries=1)[0], [operands(device, keys=n)[1] for n in lengths]
        caches = [cache.contiguous() for cache in caches]
        for cache in caches:
            torch._dynamo.mark_dynamic(cache, 2)
        assert_close([ours(q, caches)], [layers(q, caches)])
    assert [len(sizes) for *_, sizes in traces] == [1, 2]
