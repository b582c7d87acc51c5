"""`fuseplan.torch.export`: a model as a graph that is stored, and runs with no PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import python
from torch import nn
from torch.export import Dim

import fuseplan as fp
import fuseplan.torch


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Parameter(torch.randn(12, 16))
        self.qkv, self.norm, self.head = nn.Linear(16, 48), nn.LayerNorm(16), nn.Linear(16, 20)
        self.head.weight = self.words.weight

    def forward(self, tokens, mask):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        x = self.norm(x + y.transpose(1, 2).flatten(2))
        return {"logits": self.head(x), "pooled": x.sum(1) / x.shape[1]}


def text(rows, length):
    return torch.randint(20, (rows, length)), torch.arange(length) <= torch.arange(rows)[:, None]


def test_a_saved_model_runs_at_other_sizes_with_no_pytorch(device, needs, tmp_path):
    module = "numpy" if device == "cpu" else needs("cupy").__name__
    model, sizes = Encoder().eval(), {0: Dim("batch", max=3), 1: fp.Dim("length", max=12)}
    graph = fuseplan.torch.export(model, text(2, 5), {"tokens": sizes, "mask": sizes})
    assert [name for name in graph.inputs if name not in graph.constants] == ["tokens", "mask"]
    assert ([*graph.outputs], [*graph.dims]) == (["logits", "pooled"], ["batch", "length"])
    assert len(graph.constants) == 7  # the tied weight is there once
    graph.build(device).save(tmp_path / "model.plan")
    for number, shape in enumerate(((1, 1), (3, 7))):
        tokens, mask = text(*shape)
        with torch.no_grad():
            arrays = {"tokens": tokens, "mask": mask, **model(tokens, mask)}
        np.savez(tmp_path / f"{number}.npz", **{name: x.numpy() for name, x in arrays.items()})
    program = f"""
        import sys, numpy as np, fuseplan as fp, {module} as xp
        plan = fp.load("{tmp_path}/model.plan", trust=True)
        for number in range(2):
            x = {{k: xp.asarray(v) for k, v in np.load(f"{tmp_path}/{{number}}.npz").items()}}
            logits, pooled = plan(tokens=x["tokens"], mask=x["mask"])
            print(max(abs(logits - x["logits"]).max(), abs(pooled - x["pooled"]).max()) < 1e-4)
        print("torch" in sys.modules, fp.stats().compiles)
    """
    assert python(program).split() == ["True", "True", "False", "0"]


def indexing(x):
    order = x.argsort(1, descending=True)
    picked = x.gather(1, order[:, :2]).cumsum(0) + x.topk(2, largest=False).values
    placed = x.scatter(1, order[:, :2], picked).index_select(1, order[0, :3]).roll(1, 0).tril()
    return picked, placed, x[:, order[0]].unfold(1, 3, 2), (x * 3).long(), x[1:] * 2


def images(x):
    x = F.interpolate(x.view(-1, 1, 2, 3), scale_factor=1.5, mode="bilinear")
    return F.adaptive_avg_pool2d(F.pad(x, (1, 2, 1, 0), "reflect"), (3, 2))


MODELS = {
    "indexing": indexing,
    "images": images,
    "floats of sizes": lambda x: x * x.shape[0] ** -0.5 + x.shape[0] // 2,
    "a fused function": fp.fuse(lambda x: fp.gelu(x) / math.sqrt(x.shape[1]) * x.shape[0]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_graph_agrees_with_eager(name):
    model = Function(MODELS[name])
    graph = fuseplan.torch.export(model, torch.randn(4, 6), [{0: Dim.DYNAMIC}])
    graph = fp.Graph.from_json(graph.to_json())
    for rows in (3, 9):
        x = torch.randn(rows, 6)
        expected = model(x) if name == "indexing" else [model(x)]
        for ours, theirs in zip(fp.reference(graph, {"x": x}).values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, 1e-5)


def test_sizes_that_the_trace_does_not_cover_are_refused():
    model = Function(lambda x: x * 2 if x.shape[0] > 3 else x)
    graph = fuseplan.torch.export(model, torch.ones(5, 2), [{0: Dim("rows", min=4, max=6)}])
    plan = graph.build("cpu")
    assert plan(x=np.ones((4, 2), "float32")).sum() == 16
    with pytest.raises(fp.BindError, match="needs rows - 4 >= 0"):
        plan(x=np.ones((3, 2), "float32"))


@pytest.mark.parametrize(
    "model, message",
    [
        (Function(lambda x: x.atan().atan()), "cannot be exported: 2 atan"),
        (nn.BatchNorm1d(2), r"changes 'running_mean'.*model.eval\(\)"),
        (nn.Sequential(nn.AvgPool2d(2, divisor_override=3)), "avg_pool2d in 0 cannot be exported"),
    ],
)
def test_what_cannot_be_exported_is_named(model, message):
    with pytest.raises(fp.GraphError, match=message):
        fuseplan.torch.export(model, (torch.ones(4, 2, 2),))
