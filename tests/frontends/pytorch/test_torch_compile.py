"""torch.compile(model, backend="fuseplan") against the same model in eager mode."""

import copy
import subprocess
import sys

import models
import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, fresh, left_to_pytorch, plans  # noqa: F401
from support import TESTS
from torch import nn

import fuseplan as fp
import fuseplan.torch
from fuseplan.frontends.pytorch import backend


def assert_same_training(model, *inputs, tolerance=1e-9):
    """The result, every gradient and every buffer."""
    runs = []
    for wrap in (compiled, lambda module: module):
        module = copy.deepcopy(model)
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        torch.manual_seed(1)
        y = wrap(module)(*given)
        y.backward(torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().to(y.dtype))
        runs.append([y, *(x.grad for x in (*given, *module.parameters())), *module.buffers()])
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)
    assert runs[0][0].stride() == runs[1][0].stride() or 1 in y.shape


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


IMAGE = (2, 4, 6, 8)
LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2),
    "conv, 1-D": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, dilation=2)),
    "transposed": lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
    "linear": lambda: nn.Linear(8, 5),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "batch norm, stored": lambda: nn.BatchNorm2d(4).eval(),
    "batch norm, bare": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm((6, 8)),
    "rms norm": lambda: nn.RMSNorm(8),
    "pools": lambda: nn.Sequential(
        nn.MaxPool2d(2, 1), nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d((1, 2))
    ),
    "upsample": lambda: nn.Upsample(scale_factor=(2, 3)),
    "softmax": lambda: nn.Sequential(nn.Softmax(1), nn.LogSoftmax(-1)),
    "activations": lambda: nn.Sequential(
        *(nn.GELU("tanh"), nn.SiLU(), nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Tanh()),
        *(nn.Softplus(2), nn.Mish(), nn.ReLU6(), nn.Sigmoid()),
    ),
    "arithmetic": lambda: Function(
        lambda x: (1 - x).add(x.mT.amax(-1, True).mT, alpha=2) / x.var(0) ** 2
    ),
    "joins": lambda: Function(
        lambda x: torch.cat([F.pad(x, (1, 2)), x], -1) * torch.stack([x, -x]).sum()
    ),
    "resized": lambda: nn.Sequential(
        *(nn.Upsample((7, 5), mode="bilinear"), nn.Upsample(scale_factor=1.7)),
        *(
            nn.Upsample((9, 4), mode="bicubic", align_corners=True),
            nn.Upsample((20, 9), mode="nearest-exact"),
        ),
    ),
    "adaptive pools": lambda: nn.Sequential(nn.AdaptiveMaxPool2d((4, 5)), nn.AdaptiveAvgPool2d(3)),
    "a global pool, channels-last": lambda: Function(
        lambda x: F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1).sin()
    ),
    "borders": lambda: nn.Sequential(nn.ReflectionPad2d(2), nn.ReplicationPad2d((1, 0, 3, -1))),
    "shifts": lambda: Function(
        lambda x: x.roll((2, -3), (1, 3)).flip(2).tril(1)[:, 1, ::2].repeat(2, 1, 3)
    ),
    "orders": lambda: Function(lambda x: x.sort(1)[0].cumsum(2).topk(3)[0] + x.max(3, True)[0]),
    "picks": lambda: Function(
        lambda x: x[:, x[0, 0].argmax(1) % 4].gather(3, x[:, :1].argsort()[..., :2])
    ),
    "a loss": lambda: Function(
        lambda x: F.cross_entropy(x, x.argmin(1), x[0, :, 0, 0].detach().abs(), ignore_index=2)
    ),
    "attention by hand": lambda: Function(
        lambda x: (x @ x.mT).masked_fill(x[..., :6] > 1, -9).softmax(-1) @ x
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_and_its_gradients(device, layer):
    x = torch.randn(IMAGE, dtype=torch.float64, device=device)
    assert_same_training(LAYERS[layer]().to(device, torch.float64), x)
    assert not left_to_pytorch()


def test_hardswish(device):
    """On a GPU, PyTorch's has a float32 sixth in it, even for float64."""
    x = torch.randn(IMAGE, dtype=torch.float64, device=device) * 3
    assert_same_training(nn.Hardswish(), x, tolerance=1e-7 if device == "cuda" else 1e-9)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling_stays_whole_at_any_size(device, mode):
    model = nn.Upsample(scale_factor=2, mode=mode)
    forward = compiled(model)
    for size in (4, 6, 7):
        x = torch.randn(2, 3, size, 5, device=device)
        torch.testing.assert_close(forward(x), model(x))
    assert not left_to_pytorch()


def test_what_we_lack_stays_with_pytorch(device):
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3),
        nn.AvgPool2d(2, divisor_override=3),
        Function(lambda x: x.atan() * 2),
    )
    assert_same_training(
        model.to(device, torch.float64), torch.randn(IMAGE, device=device).double()
    )
    assert "avg_pool2d (it has no divisor_override)" in fuseplan.torch.report()
    assert "atan (fuseplan has no such op)" in fuseplan.torch.report()
    kernels = sum(len(plan.kernels) for plan in plans())
    totals = f"In all: {len(plans())} region(s), {kernels} kernel(s), 3 op(s) left to PyTorch ("
    assert fuseplan.torch.report().startswith(
        totals + "1 avg_pool2d, 1 atan, 1 avg_pool2d_backward"
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.quick
def test_each_convolution_takes_in_its_norm_residual_and_activation(device, layout, freeze):
    model, x = (
        models.resnet().to(device, memory_format=layout),
        torch.randn(2, 3, 16, 16, device=device),
    )
    model(x)  # for running statistics
    with torch.no_grad():
        y = torch.compile(model.eval(), backend=fuseplan.torch.backend, options={"freeze": freeze})(
            x
        )
        torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-5)
    kernels = sum(len(plan.kernels) for plan in plans())
    assert kernels == 9 and not left_to_pytorch()  # 6 convolutions, 2 poolings and a linear layer
    assert bool(plans()[0].fusion.work.setup) == freeze


def test_frozen_weights_are_each_models_own():
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4)
    with torch.no_grad():
        for model in (first, second, first):
            torch.testing.assert_close(compiled(model, freeze=True)(x), model(x))
            model.weight.mul_(2)


def test_twenty_training_steps_follow_eager(device):
    x, labels = torch.randn(8, 3, 16, 16, device=device), torch.arange(8, device=device)
    start, losses = models.resnet().to(device), []
    for wrap in (compiled, lambda module: module):
        model = copy.deepcopy(start)
        optimizer, forward = torch.optim.SGD(model.parameters(), 0.02), wrap(model)
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(forward(x), labels))
            losses[-1].backward()
            optimizer.step()
    torch.testing.assert_close(losses[:20], losses[20:], rtol=5e-3, atol=0)
    assert losses[19] < 0.8 * losses[0] and not left_to_pytorch()


def test_a_transformer(device):
    tokens = torch.randint(50, (2, 7), device=device)
    assert_same_training(models.Encoder().to(device), tokens, tolerance=1e-4)
    assert not left_to_pytorch()


def test_other_lengths_compile_nothing_twice(device):
    model = models.Encoder().to(device).eval()
    forward = compiled(model)
    with torch.no_grad():
        for shape in [(2, 9), (3, 11), (2, 10), (4, 13)]:
            before, tokens = fp.stats().compiles, torch.randint(50, shape, device=device)
            torch.testing.assert_close(forward(tokens), model(tokens), rtol=1e-4, atol=1e-4)
    assert fp.stats().compiles == before and len(backend._compiled) == 2


@pytest.mark.quick
def test_equal_layers_share_the_plan_of_each_length():
    def layers(x, weights):
        for w, gain in zip(weights, (2, 2, 2, 3), strict=True):
            x = (x @ w * gain).tanh().atan()
        return x

    model, weights = compiled(layers, dynamic=True), list(torch.randn(4, 8, 8).double())
    for length in (5, 9, 40):
        x = torch.randn(length, 8).double()
        torch.testing.assert_close(model(x, weights), layers(x, weights))
        _, second, third, last = plans()
        assert second is third is not last


def test_the_size_of_a_result_ends_no_region(device):
    def function(x, w):
        return F.linear(F.conv1d(x, w, stride=3).mT, w[:, 0].T).relu()

    model, w = compiled(function, dynamic=True), torch.randn(6, 5, 7, device=device).double()
    for length in (40, 41, 57, 100):
        x = torch.randn(2, 5, length, device=device).double()
        torch.testing.assert_close(model(x, w), function(x, w))
    assert len(plans()) == len(backend._compiled) and not left_to_pytorch()


def test_autocast(device):
    model, x = models.resnet().to(device), torch.randn(16, 3, 16, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = compiled(model)(x), model(x)
    torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.02)

    # 16 bits flip some ReLUs, so each gradient is judged by float32's, beside eager's own error.
    dy = torch.randn(ours.shape, device=device)
    results = (ours, theirs, model(x))
    gradients = (torch.autograd.grad(y, model.parameters(), dy.to(y.dtype)) for y in results)
    for found, eager, exact in zip(*gradients, strict=True):
        assert found.dtype is torch.float32
        assert (found - exact).norm() <= 2 * (eager - exact).norm() + 0.02 * exact.norm()
    assert not left_to_pytorch()


def test_results_that_are_views_or_changed_inputs(device):
    def function(x, w):
        x.mul_(2)
        y = F.conv2d(x, w).relu()
        return x[0], y, y.view(2, -1), y.permute(0, 2, 3, 1), None

    x, w = torch.randn(IMAGE, device=device), torch.randn(8, 4, 3, 3, device=device)
    given = x.clone()
    ours, theirs = compiled(function)(given, w), function(x, w)
    torch.testing.assert_close(ours, theirs, check_stride=True, rtol=1e-4, atol=1e-4)
    assert torch.equal(given, x) and ours[1].data_ptr() == ours[2].data_ptr()


def test_each_tf32_switch_is_respected(gpu):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Linear(30, 256)).cuda()
    forward, x = compiled(model), torch.randn(8, 64, 32, 32, device="cuda")
    with torch.no_grad():
        for is_allowed in (True, False):
            torch.backends.cudnn.allow_tf32 = is_allowed
            forward(x)
            assert ["tf32" in plan.notes for plan in plans()[-2:]] == [is_allowed, False]


def test_options_are_the_usual_ones():
    x = torch.randn(IMAGE)
    with torch.no_grad():
        before = fp.stats().tunings
        torch.compile(nn.Linear(8, 7), backend="fuseplan", options={"tune": True})(x)
        assert fp.stats().tunings > before
        with pytest.raises(Exception, match="Did you mean 'max_workspace'"):
            compiled(nn.Linear(8, 3), max_workspce=0)(x)


@pytest.mark.parametrize("name", [fuseplan.torch.backend, "aot_eager"])
def test_a_fused_function_inside_a_compiled_model(name):
    gate = fp.fuse(lambda a, b: fp.silu(a) * b)
    x = torch.randn(4, 6, requires_grad=True)
    ours = torch.compile(lambda x: gate(x.sin(), x).sum() + fp.sum(x), backend=name)(x)
    theirs = (F.silu(x.sin()) * x).sum() + x.sum()
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (ours, theirs)))


def in_two_ranks(monkeypatch, program, *arguments):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *rendezvous, TESTS / program, *arguments], check=True, timeout=300)


@pytest.mark.parametrize("how", ["fsdp", "tensor parallel"])
def test_a_sharded_model_trains_as_one_process_does(how, monkeypatch):
    in_two_ranks(monkeypatch, "shard_in_ranks.py", how)


def test_two_ranks_train_as_one_process_does_and_compile_each_kernel_once(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("FUSEPLAN_CACHE_DIR", str(tmp_path / "cache"))
    in_two_ranks(monkeypatch, "train_in_ranks.py", str(tmp_path), device)
    compiles = sum(int((tmp_path / f"{rank}.txt").read_text()) for rank in range(2))
    helpers = 1  # the runtime's own binary is not counted
    assert compiles == len(list(tmp_path.glob("cache/binaries/*.bin"))) - helpers


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_profile_has_the_kernels_of_one_step(device, dynamic):
    model = compiled(torch.nn.Linear(8, 8).to(device), dynamic)
    x = torch.randn(5, 8, device=device)
    with torch.no_grad():
        once = fuseplan.torch.profile(model, x)
        twice = fuseplan.torch.profile(lambda: model(model(x)))
    assert (len(once), len(twice)) == (1, 2)

    step = fuseplan.torch.profile(lambda: model(x).sum().backward())
    assert len(step) == sum(len(plan.kernels) for plan in plans()[-2:]) > 1
    torch.testing.assert_close(model.bias.grad, torch.full((8,), 5.0, device=device))
    assert fuseplan.torch.profile(torch.relu, x) == ()
