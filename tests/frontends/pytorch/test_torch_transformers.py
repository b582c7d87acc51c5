"""Whole transformers as one plan: caches that change in place, dropout, losses and optimizers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from compiling import compiled, fresh, left_to_pytorch, plans  # noqa: F401
from torch import nn

import fuseplan as fp
import fuseplan.torch

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}


def test_decoding_with_a_static_cache(device):
    config = T.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **SIZES)
    model = T.LlamaForCausalLM(config).to(device).eval()
    tokens, ours = torch.randint(99, (2, 9), device=device), compiled(model, freeze=True)
    caches = [T.StaticCache(config=config, max_cache_len=40) for _ in range(2)]
    with torch.no_grad():
        for cache in caches:
            model(tokens[:, :5], past_key_values=cache)
        for token in tokens[:, 5:, None].unbind(1):
            pairs = zip((ours, model), caches, strict=True)
            logits = [f(token.contiguous(), past_key_values=cache).logits for f, cache in pairs]
            torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(cache.layers[1].values for cache in caches), atol=1e-4, rtol=1e-4)
    (plan,) = plans()
    assert not left_to_pytorch() and len(plan.kernels) < 45


@pytest.mark.parametrize("learns", [False, True])
def test_experts_in_float32(device, learns):
    """transformers has ops of its own for them."""
    config = T.MixtralConfig(num_attention_heads=4, num_key_value_heads=2, **SIZES)
    model = T.MixtralForCausalLM(config).to(device).eval().requires_grad_(learns)
    if learns and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("no backend can compile this release's backward pass")
    tokens = torch.randint(99, (2, 9), device=device)

    def step(function):
        loss = function(tokens, labels=tokens, use_cache=False).loss
        return loss, torch.autograd.grad(loss, [*model.parameters()]) if learns else ()

    torch.testing.assert_close(step(compiled(model)), step(model))
    assert not left_to_pytorch() and len(plans()) == 1 + learns


def test_a_padding_mask_is_stored_once_for_all_queries(device):
    model = T.BertModel(T.BertConfig(num_attention_heads=2, **SIZES)).to(device).eval()
    tokens = torch.randint(99, (3, 200), device=device)
    mask = torch.arange(200, device=device) < torch.tensor([[200], [9], [130]], device=device)
    with torch.no_grad():
        both = (f(tokens, attention_mask=mask.long())[0] for f in (compiled(model), model))
        torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    (plan,) = plans()
    assert 3 * 200 * 200 not in plan.fusion.work.temporaries.values()


CUTS = {  # and the concatenations that their gradients make
    "halves": ([(None, 4), (-4, None)], 1),
    "thirds": ([(5, 99), (0, 2), (2, 5)], 1),
    "a gap": ([(0, 3), (4, 8)], 0),
    "an overlap": ([(0, 5), (3, 6)], 0),
    "twice": ([(0, 4), (0, 4), (4, 8), (4, 8)], 0),
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in CUTS), ("halves", True), ("thirds", True)]
)
def test_the_gradients_of_slices_that_tile_an_axis(device, name, dynamic):
    def loss(x):
        return sum((x[..., a:b] * (n + 1)).sin().sum() for n, (a, b) in enumerate(cuts))

    (cuts, count), x = CUTS[name], torch.randn(3, 5, 8, device=device, requires_grad=True)
    gradients = (torch.autograd.grad(f(x), x) for f in (compiled(loss, dynamic), loss))
    torch.testing.assert_close(*gradients)
    nodes = {node for kernel in plans()[-1].kernels for node in kernel.nodes}
    assert dynamic or sum(node.startswith("concatenate") for node in nodes) == count


def rotated(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


TURNS = {
    "made": lambda table, at: (torch.polar(at[:, None] / 4, table.real[:5]) * 1.5).unsqueeze(-2),
    "sliced": lambda table, at: table[2:7].view(1, 5, 1, -1),
    "picked": lambda table, at: table[at][:, None].expand(-1, 3, -1),
    "selected": lambda table, at: table.T.select(-1, 1),
    "conjugated": lambda table, at: table[:5, None].conj(),
}


@pytest.mark.parametrize(("turns", "dynamic"), [*((each, False) for each in TURNS), ("made", True)])
def test_a_rotary_embedding_in_complex_numbers(device, turns, dynamic):
    def layers(x, w, table, at):
        each = TURNS[turns](table, at)
        return rotated(rotated(x @ w, each) @ w, each)

    x, w = torch.randn(2, 5, 3, 8, device=device), torch.randn(8, 8, device=device) / 3
    table = torch.randn(9, 4, dtype=torch.complex64, device=device)
    args = x.requires_grad_(), w, table, torch.tensor([3, 0, 8, 8, 1], device=device)
    ours = compiled(layers, dynamic)
    with torch.no_grad():
        torch.testing.assert_close(ours(*args), layers(*args))
    assert len(plans()) == 1 and "mul" not in left_to_pytorch()
    torch.testing.assert_close(*(torch.autograd.grad(f(*args).sum(), x) for f in (ours, layers)))


def test_projections_of_one_input_are_one_product(device):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.ModuleList(nn.Linear(32, 32, bias=each != 1) for each in range(3))

        def forward(self, x):
            heads = (f(x).unflatten(2, (2, 16)).transpose(1, 2) for f in self.qkv)
            return F.scaled_dot_product_attention(*heads)

    model, x = Attention().to(device), torch.randn(2, 20, 32, device=device)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, freeze=True)(x), model(x))
    assert [len(plan.kernels) for plan in plans()] == [2]


def test_a_residual_stream_is_not_summed_anew(device):
    def layers(x, w):
        for _ in range(8):
            x = x + (F.layer_norm(x, [64]).bfloat16() @ w)
        return x

    x, w = torch.randn(50, 64, device=device), torch.randn(64, 64, device=device).bfloat16() / 8
    torch.testing.assert_close(compiled(layers)(x, w), layers(x, w), atol=0.3, rtol=0)
    adds = [sum(name.startswith("add") for name in x.nodes) for x in plans()[0].kernels]
    assert sum(adds) == 8


CHANGES = {
    "rows": lambda x, y, i: (x.index_copy_(0, i, y[:2] * 2), x.sum(0)),
    "a counter that is read later": lambda x, y, i: (y @ y.mT * i[0] * i.sum(), i.add_(1) * 2),
    "a swap": lambda x, y, i: [(z := x.clone()), x.copy_(y), y.copy_(z)][0] + 1,
    "its own transpose": lambda x, y, i: x.copy_(x.mT + y) * 2,
    "a slice": lambda x, y, i: x[1:, ::2].mul_(y[:-1, ::2]).sum(),
    "after a product": lambda x, y, i: x.copy_(x @ y).relu(),
    "beside PyTorch": lambda x, y, i: (x.atan(), x.add_(y), y.atan_()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_change(device, change, dynamic):
    ours = [*torch.randn(2, 6, 6, device=device).unbind(), torch.tensor([4, 1], device=device)]
    ours, theirs = ([x.clone() for x in ours] for _ in range(2))
    function, version = compiled(CHANGES[change], dynamic), ours[0]._version
    for _ in range(2 if change != "a counter that is read later" else 3):
        torch.testing.assert_close(function(*ours), CHANGES[change](*theirs))
        torch.testing.assert_close(ours, theirs)
    assert left_to_pytorch() <= {"atan"}
    assert (ours[0]._version > version) == (theirs[0]._version > version)


def test_a_changed_input_that_overlaps_another():
    def function(x, y):
        return x.add_(y.flip(0)) * 2

    ours, memory = compiled(function), torch.arange(12.0)
    ours(torch.zeros(8), torch.zeros(8))
    expected = function(*((copy := memory.clone())[:8], copy[4:]))
    torch.testing.assert_close((ours(memory[:8], memory[4:]), memory), (expected, copy))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_embedding_does_not_wrap(index):
    table, places = torch.tensor([[10.0], [20], [30]]), torch.tensor([index])
    with pytest.raises(fp.IndexRangeError, match=f"index {index} is out of range"):
        compiled(F.embedding)(places, table)
    assert compiled(lambda x, i: x[i])(table, torch.tensor([-1])).item() == 30


def saved_bytes(function, *args):
    """Of what autograd keeps besides the arguments; and the result."""
    sizes, given = [], {x.data_ptr() for x in args}

    def note(x):
        sizes.append(x.nbytes * (x.data_ptr() not in given))
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        y = function(*args)
    return sum(sizes), y


@pytest.mark.parametrize("ignored", [3, 64])
def test_cross_entropy_saves_no_softmax(device, ignored):
    def loss(logits, targets):
        return F.cross_entropy(logits.float(), targets)

    x = torch.randn(64, 5003, device=device).bfloat16().requires_grad_()
    targets = torch.randint(5003, (64,), device=device)
    targets[:ignored] = -100
    (size, ours), theirs = saved_bytes(compiled(loss), x, targets), loss(x, targets)
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, x)) for y in (ours, theirs)), equal_nan=True
    )
    assert (
        size < 2000
        and not left_to_pytorch()
        and all(plan.workspace_size < 9000 for plan in plans())
    )


def test_a_loss_under_autocast_sums_no_rows(device):
    """On a GPU, autocast widens between the logarithms and the loss."""

    def loss(logits, targets):
        return F.nll_loss(F.log_softmax(logits, 1).float(), targets)

    x = torch.randn(64, 5003, device=device).bfloat16().requires_grad_()
    targets = torch.randint(5003, (64,), device=device)
    both = (torch.autograd.grad(f(x, targets), x) for f in (compiled(loss), loss))
    torch.testing.assert_close(*both, atol=1e-6, rtol=0.1)
    assert {kernel.engine for kernel in plans()[1].kernels} == {f"{device}.map"}


@pytest.mark.parametrize(("shape", "size"), [((2, 8, 40, 40), 2), ((1, 2, 190, 190), 4)])
def test_a_pool_saves_narrow_indices(device, shape, size):
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1)

    x = torch.randn(shape, device=device, requires_grad=True)
    (saved, ours), theirs = saved_bytes(compiled(pool), x), pool(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, theirs)) for y in (ours, theirs)))
    assert saved == size * ours.numel()


def test_dropout_follows_the_seed_and_saves_no_mask(device):
    x = torch.ones(100, 300, device=device, requires_grad=True)
    function = compiled(lambda x: F.dropout(F.dropout(x, 0.5), 0.5))
    torch.manual_seed(5)
    (size, y), second = saved_bytes(function, x), function(x)
    assert y.unique().tolist() == [0, 4] and 0.95 < y.mean() < 1.05 and not torch.equal(y, second)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and size < 100
    torch.manual_seed(5)
    assert torch.equal(function(x), y) and not left_to_pytorch()


def test_dropout_is_fresh_on_each_replay(gpu):
    function, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(1000, device="cuda")
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x)
    first, second = (graph.replay() or y.clone() for _ in range(2))
    assert 0.4 < (first == second).float().mean() < 0.6


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_is_a_few_kernels(device, foreach):
    model = nn.Sequential(*(nn.Linear(8 + n, 9 + n) for n in range(20))).to(device)
    models = model, copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(each.parameters(), 0.01, foreach=foreach) for each in models)
    step = torch.compile(ours.step, backend=fuseplan.torch.backend)
    for _ in range(3):
        for a, b in zip(*(each.parameters() for each in models), strict=True):
            a.grad = b.grad = torch.randn_like(a)
        step(), theirs.step()
    torch.testing.assert_close(*([*each.parameters()] for each in models))
    assert not left_to_pytorch() and len(plans()[-1].kernels) <= 4


def test_training_gpt2(device):
    config = T.GPT2Config(
        vocab_size=99, n_embd=32, n_layer=2, n_head=2, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0
    )
    model, tokens = T.GPT2LMHeadModel(config).to(device), torch.randint(99, (3, 20), device=device)
    ours = torch.compile(model, backend=fuseplan.torch.backend)
    losses = (f(tokens, labels=tokens, use_cache=False).loss for f in (ours, model))
    torch.testing.assert_close(*((y, torch.autograd.grad(y, model.parameters())) for y in losses))
    assert not left_to_pytorch()
