"""Ragged rows that only compiled graphs read are padded, so no product copies them first."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, plans  # noqa: F401
from torch import nn

WIDTH, PITCH = 301, 304


def loss_of(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def gradients(model, run, x):
    module, x = copy.deepcopy(model), x.clone().requires_grad_()
    run(module, x).backward()
    return [each.grad.float() for each in (x, *module.parameters())]


def assert_near(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0.02, atol=0.02 * float(b.abs().max()))


def copies():
    return [k for plan in plans() for k in plan.kernels if {*k.nodes} <= {"copy", "reshape"}]


@pytest.fixture
def head(device):
    model = nn.Linear(32, WIDTH, bias=False).to(device, torch.bfloat16)
    x = torch.randn(2, 24, 32).to(device, torch.bfloat16)
    return model, x, torch.randint(WIDTH, (2, 24), device=device)


def test_a_gradient_between_two_graphs_has_aligned_rows(head):
    (model, x, labels), strides = head, []

    def run(module, x):
        logits = compiled(module)(x)
        logits.register_hook(lambda gradient: strides.append(gradient.stride()))
        return compiled(loss_of)(logits, labels)

    assert_near(gradients(model, run, x), gradients(model, lambda f, x: loss_of(f(x), labels), x))
    assert strides == [(24 * PITCH, PITCH, 1)]
    assert not copies()


@pytest.mark.parametrize(
    "loss",
    [loss_of, lambda y, _: y.sum(), lambda y, _: y.mT.contiguous().float().cos().sum()],
    ids=["dense", "expanded", "transposed"],
)
def test_a_gradient_from_eager_code_has_any_strides(head, loss):
    model, x, labels = head
    ours = gradients(model, lambda f, x: loss(compiled(f)(x), labels), x)
    assert_near(ours, gradients(model, lambda f, x: loss(f(x), labels), x))


def test_a_gradient_for_eager_code_is_dense(head):
    model, x, labels = head
    logits = model(x)
    (gradient,) = torch.autograd.grad(compiled(loss_of)(logits, labels), logits)
    assert gradient.is_contiguous()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("activation", [nn.GELU, nn.Tanhshrink])
def test_saved_activations_have_aligned_rows(device, dynamic, activation):
    model = nn.Sequential(nn.Linear(32, WIDTH), activation(), nn.Linear(WIDTH, 32))
    model, pitches = model.to(device, torch.bfloat16), set()

    def noted(saved):
        if saved.shape[-1:] == (WIDTH,) and saved.numel() > 32 * WIDTH:
            pitches.add(saved.stride(-2))
        return saved

    def run(module, x):
        if dynamic:
            torch._dynamo.mark_dynamic(x, 1)
        with torch.autograd.graph.saved_tensors_hooks(noted, lambda saved: saved):
            return compiled(module)(x).float().square().sum()

    for length in (24, 37)[: 1 + dynamic]:
        x = torch.randn(2, length, 32).to(device, torch.bfloat16)
        expected = gradients(model, lambda f, x: f(x).float().square().sum(), x)
        assert_near(gradients(model, run, x), expected)
    assert pitches == {PITCH}


def test_pytorchs_own_ops_read_such_rows(head):
    model, x, labels = head

    def logits(module, x):
        return module(x).atan()

    def run(module, x):
        return compiled(loss_of)(compiled(logits)(module, x), labels)

    expected = gradients(model, lambda f, x: loss_of(logits(f, x), labels), x)
    assert_near(gradients(model, run, x), expected)
