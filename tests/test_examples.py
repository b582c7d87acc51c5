"""The programs in examples/ run, and their results are right."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attention_reference import attention

import fuseplan.torch
from fuseplan.frontends.pytorch import backend

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example on the CPU, and returns its variables."""
    torch.compiler.reset()
    backend._compiled.clear()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name))

    return run


def assert_near(ours, theirs):
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def left_to_pytorch():
    return [line for line in fuseplan.torch.report().splitlines() if "PyTorch:" in line]


@pytest.mark.downloads
def test_classify_picture(run):
    from PIL import Image

    Image.effect_mandelbrot((300, 240), (-2, -1.2, 1, 1.2), 60).save("picture.png")
    found = run("classify_picture.py", "picture.png")
    assert_near(found["logits"], found["model"](found["pixels"]).logits)
    assert backend._compiled and not left_to_pytorch()


@pytest.mark.downloads
def test_embed_sentences(run):
    found = run("embed_sentences.py")
    assert_near(found["states"], found["model"](**found["tokens"]).last_hidden_state)
    assert (found["first"], found["second"]) == (0, 2)
    assert "addmm" in fuseplan.torch.report()
    assert not [line for line in left_to_pytorch() if "mm " in line or "norm" in line]


def test_train_cnn(run):
    assert run("train_cnn.py")["accuracy"] > 0.9


def test_fused_layer(run):
    found = run("fused_layer.py")
    x, (gate, up, down) = found["x"], found["block"].weights
    normed = F.rms_norm(x, [64], eps=1e-5)
    loss = (x + (F.silu(normed @ gate) * (normed @ up)) @ down).square().mean()
    expected = torch.autograd.grad(loss, [gate, up, down])
    for weight, gradient in zip((gate, up, down), expected, strict=True):
        assert_near(weight.grad, gradient)


def test_serve_plan(run):
    found = run("serve_plan.py")
    expected = torch.from_numpy(found["requests"] @ found["weights"]).softmax(1)
    np.testing.assert_allclose(found["chances"], expected, atol=1e-5)


def test_paged_decoding(run):
    found = run("paged_decoding.py")
    given = {"page_table": found["table"], "kv_lengths": found["lengths"]}
    q, k, v = map(torch.from_numpy, (found["q"], *found["caches"]))
    expected, _ = attention(q, k, v, **{name: torch.from_numpy(x) for name, x in given.items()})
    assert_near(torch.from_numpy(found["y"]), expected)
    page, place = divmod(found["lengths"][1] - 1, 16)
    assert (found["caches"][0][found["table"][1, page], :, place] == found["k"][1]).all()


@pytest.mark.downloads
def test_generate_text(run):
    found = run("generate_text.py")
    del found["model"].forward
    expected = found["model"].generate(**found["prompt"], max_new_tokens=20, do_sample=False)
    assert torch.equal(found["tokens"], expected) and "Paris" in found["answer"]
    assert backend._compiled and not left_to_pytorch()


def test_train_gpt(run):
    assert run("train_gpt.py")["loss"] < 0.3
    assert not left_to_pytorch()


@pytest.mark.downloads
def test_quantize_weights(run):
    found = run("quantize_weights.py")
    losses, head = found["losses"], found["model"].lm_head
    assert abs(losses["int8"] - losses["float32"]) < 0.05
    assert losses["int8"] < losses["int4"] < losses["float32"] + 0.6

    x, groups = torch.randn(3, 576), head.weight.detach()[:64].reshape(64, -1, 32)
    scales = groups.abs().amax(2, keepdim=True) / 7
    assert_near(head(x)[:, :64], x @ ((groups / scales).round() * scales).reshape(64, -1).T)
