"""Whatever eager runs, runs: a region that cannot take a call leaves it to PyTorch, and says so."""

import logging

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, left_to_pytorch  # noqa: F401
from support import python
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import fuseplan as fp
import fuseplan.torch
from fuseplan.planning.loader import Loader


def unaligned(values):
    """As a weight of a mapped file may lie."""
    memory = bytearray(values.nbytes + 1)
    x = torch.frombuffer(memory, dtype=values.dtype, offset=1, count=values.numel())
    return x.view(values.shape).copy_(values)


def test_an_unaligned_tensor(caplog):
    function, x = compiled(lambda x: x * 2), torch.arange(8.0)
    assert function(x).tolist() == (2 * x).tolist() and not left_to_pytorch()
    with caplog.at_level(logging.INFO, "fuseplan"):
        for _ in range(2):
            assert function(unaligned(x)).tolist() == (2 * x).tolist()
    assert "PyTorch: 1 mul (in 2 call(s), at run time:" in fuseplan.torch.report()
    assert caplog.text.count("is not aligned to its elements") == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_unaligned_weights(freeze):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4)), torch.randn(2, 3, 8, 8)
    for parameter in model.parameters():
        parameter.data = unaligned(parameter.data)
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, freeze=freeze)(x), model(x), check_stride=True)
    assert bool(left_to_pytorch()) != freeze  # a frozen weight is copied


def test_a_declined_call_sees_the_layouts_that_were_traced():
    """The convolution is saved channels-last, which PyTorch's norm does not expect."""
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4)), torch.randn(2, 3, 8, 8)
    dy = torch.randn(2, 4, 6, 6)
    ours = torch.autograd.grad(compiled(model)(x), model.parameters(), unaligned(dy))
    theirs = torch.autograd.grad(model(x), model.parameters(), dy)
    torch.testing.assert_close(ours, theirs, check_stride=True, rtol=1e-4, atol=1e-4)
    assert "at run time" in fuseplan.torch.report()


SIZED = {
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x.sin(), 4).cos(),
    "nearest": lambda x: F.interpolate(x.sin(), size=(24, 24)).cos(),
    "nearest, by a factor": lambda x: F.interpolate(x, scale_factor=1.5),
    "nearest-exact": lambda x: F.interpolate(x, size=(24, 24), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x.sin(), scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, size=(5, 7), mode="bicubic", align_corners=True),
    "linear": lambda x: F.interpolate(x[0], scale_factor=0.6, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[None], None, 1.7, "trilinear", False, True),
    "as_strided": lambda x: x.exp().as_strided((x.shape[0], 3, 12, 12), (432, 144, 12, 1)) + 1,
}


@pytest.mark.parametrize("name", SIZED)
def test_training_at_every_size_that_the_guards_admit(device, name):
    function, sizes = compiled(SIZED[name]), (13, 12, 14) if name == "as_strided" else (8, 12, 10)
    for batch, size in enumerate(sizes, 2):
        x = torch.randn(batch, 3, size, size, device=device, dtype=torch.float64).requires_grad_()
        ours, theirs = function(x), SIZED[name](x)
        torch.testing.assert_close(ours, theirs, check_stride=True)
        dy = torch.randn_like(theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (ours, theirs)))
    assert not {"index", "_unsafe_index"} & left_to_pytorch()  # upsampling stays whole


def many_views(x):
    x = x + 1
    for _ in range(600):
        x = x.t().unsqueeze(0).squeeze(0)
    return x.cumsum(0), x * 2


ODD = {
    "a lazy sign": lambda x: torch.complex(x, x + 1).conj().imag * 2,
    "beta 0": lambda x: F.softplus(x, beta=0),
    "many views": many_views,
    "no axes": lambda x: x.sum().softmax(0).amax(-1),
    "seventeen axes": lambda x: x.reshape(*[1] * 15, 2, 3) * 2,
    "int16": lambda x: x.to(torch.int16) * 3 + x,
}


@pytest.mark.parametrize("name", ODD)
def test_odd_programs(device, name):
    x = torch.randn(2, 3, device=device) * 5
    torch.testing.assert_close(compiled(ODD[name])(x), ODD[name](x))


def test_a_dynamic_integer_of_any_size(device):
    def function(x, n):
        return x + n, x * n, x > n

    x, ours = torch.arange(-3, 3, dtype=torch.int32, device=device), compiled(function, True)
    for n in (5, 2**31 + 2, -(2**40) - 1):
        torch.testing.assert_close(ours(x, n), function(x, n))


def test_a_gradient_that_is_a_zero_tensor(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    torch.sgn(compiled(lambda x: x.sin() * 2)(x)).sum().backward()
    assert x.grad.tolist() == [[0] * 4] * 3


def test_a_forward_mode_tangent_passes_through():
    function, x = compiled(lambda x: x * 3), torch.ones(4)
    function(x)
    with forward_ad.dual_level():
        y = forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.full((4,), 2.0))))
    assert (y.primal.tolist(), y.tangent.tolist()) == ([3] * 4, [6] * 4)


def test_batched_gradients():
    x = torch.randn(3, requires_grad=True)
    y = compiled(lambda x: x.sin() * 2)(x)
    (jacobian,) = torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)
    torch.testing.assert_close(jacobian, torch.diag(2 * x.cos()))


def test_a_wrapper_subclass():
    x = TwoTensor(torch.randn(3), torch.randn(3))
    y = compiled(lambda x: x.exp() + 1)(x)
    torch.testing.assert_close((y.a, y.b), (x.a.exp() + 1, x.b.exp() + 1))


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_a_gradient_penalty_is_never_dropped(how):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4, requires_grad=True)
    loss = compiled(lambda x: model(x) * 2)(x).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    torch.testing.assert_close(slope, *torch.autograd.grad(2 * model(x).sum(), x))
    total = loss + slope.square().sum()
    with pytest.raises(RuntimeError, match="double backward"):
        total.backward() if how == "backward" else torch.autograd.grad(total, model[0].bias)


def test_a_graph_can_be_retained_after_one_that_was_not():
    function, x = compiled(lambda x: x.sin().cos().exp().sum()), torch.randn(4, requires_grad=True)
    (first,) = torch.autograd.grad(function(x), x)
    y = function(x)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(y, x, retain_graph=True)[0], first)


def test_a_broken_compiler_still_raises(monkeypatch):
    def fail(*_):
        raise fp.DeviceError("the compiler has failed")

    monkeypatch.setattr(Loader, "compile", fail)
    with pytest.raises(fp.DeviceError, match="has failed"):
        compiled(lambda x: x * 2)(torch.ones(2))


def test_an_old_pytorch_is_told_the_least_version():
    program = """
        import sys, types
        sys.modules["torch"] = types.SimpleNamespace(__version__="2.8.0+cu128")
        try:
            import fuseplan.torch
        except ImportError as error:
            print(error)
    """
    assert "needs PyTorch 2.9 or later, and this is 2.8.0" in python(program)


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "facebook/wav2vec2-base-960h"])
def test_a_model_as_from_pretrained_loads_it(name):
    import transformers

    is_text = "gpt2" in name
    kind = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForCTC
    model = kind.from_pretrained(name).eval()
    ours = torch.compile(model, backend="fuseplan")
    with torch.no_grad():
        for length in (8, 13, 21):
            x = torch.randint(999, (1, length)) if is_text else torch.randn(1, 500 * length)
            got, wanted = ours(x).logits, model(x).logits
            assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()
