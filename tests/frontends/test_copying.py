"""`deepcopy` and `pickle` give working copies."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import channels_last, normal, python

import fuseplan as fp

COPIERS = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


@fp.fuse(max_workspace=0)
def gate(a, b):
    return fp.silu(a) * b


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.weight = 2, torch.nn.Parameter(torch.ones(3))
        self.scale, self.gate, self.relu = fp.fuse(self._scale), gate, fp.fuse(fp.relu)

    def _scale(self, x):
        return x * self.factor

    def forward(self, x):
        return self.relu(self.scale(self.gate(x, self.weight)))


@COPIERS
def test_a_module_that_holds_fused_functions(device, copied):
    model, x = Scaled().to(device), torch.ones(3, device=device)
    y = model(x)
    y.sum().backward()
    twin = copied(model)
    twin.factor = 4  # its method is bound to the copy
    torch.testing.assert_close(twin(x), 2 * y)
    torch.testing.assert_close(torch.autograd.grad(twin(x).sum(), twin.weight)[0], 2 * y.detach())
    assert twin.gate is gate and torch.equal(model(x), y)


def long_graph(batch):
    g = fp.Graph()
    x = g.input("x", (batch, 3, 5, 5))
    y = fp.conv(x, g.constant("w", channels_last(normal((4, 3, 2, 2))))) * g.scalar("gain")
    for _ in range(300):
        y = fp.clip(y + 0.01, -9, 9)
    g.output("y", y / x.shape[0])
    return g, y


@COPIERS
@pytest.mark.parametrize("batch", [2, fp.Dim("batch", max=2)], ids=["static", "with a Dim"])
def test_a_graph_and_its_tensors(copied, batch):
    graph, y = long_graph(batch)
    values = {"x": normal((2, 3, 5, 5)), "gain": 0.5}
    twin_y, twin = copied((y, graph))
    assert twin.to_json() == graph.to_json()
    twin.output("z", twin_y * 2)
    ours, doubled = twin.build("cpu")(values)
    np.testing.assert_allclose(ours, fp.reference(graph, values)["y"], atol=1e-4)
    assert (doubled == 4 * ours).all() and list(graph.outputs) == ["y"]
    with pytest.raises(fp.GraphError, match="different graphs"):
        twin_y + y


@COPIERS
def test_a_plan(device, copied):
    g = fp.Graph()
    g.output("y", g.input("x", (fp.Dim("n", max=4), 2)) @ g.constant("w", np.eye(2, dtype="f") * 3))
    plan, x = g.build(device), torch.ones(3, 2, device=device)
    plan(x=x)
    assert copied(plan)(x=x).tolist() == [[3, 3]] * 3


def test_another_process_goes_on_with_a_pickled_graph(tmp_path):
    graph, y = long_graph(fp.Dim("batch", max=2))
    (tmp_path / "graph").write_bytes(pickle.dumps((graph, y)))
    program = f"""
        import pickle, numpy as np
        graph, y = pickle.load(open({str(tmp_path / "graph")!r}, "rb"))
        graph.output("rows", (y * 0 + 1).sum(0) / y.shape[0])
        print(graph.build("cpu")(x=np.ones((1, 3, 5, 5), "f"), gain=1.0)[1].mean())
    """
    assert python(program) == "1.0\n"
