"""Bad input gets a clear error at the call that made it, and nothing is written."""

import numpy as np
import pytest
import torch
from support import iota, trace

import fuseplan as fp


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda t: t(32, 768) @ t(512, 768), ["matmul", "(32, 768)", "(512, 768)", "transposed"]),
        (lambda t: t(2, 3, 4) @ t(5, 4, 3), ["matmul", "(2, 3, 4)", "(5, 4, 3)", "batch"]),
        (lambda t: t(4, 3) + t(4), ["add", "(4, 3) and (4,)", "broadcast"]),
        (lambda t: fp.conv(t(1, 8, 5, 5), t(4, 2, 3, 3)), ["conv", "(4, 2, 3, 3)", "groups=4"]),
        (lambda t: fp.conv(t(8, 5), t(4, 5)), ["conv", "(8, 5)", "spatial"]),
        (lambda t: fp.conv(t(1, 1, 5), t(1, 1, 3), stride=1.5), ["stride", "1.5"]),
        (lambda t: fp.conv(t(1, 1, 5), t(1, 1, 3), padding=(1, 2)), ["[(1, 2)]"]),
        (lambda t: fp.conv_dgrad(t(1, 1, 2), t(1, 1, 3), (1, 1, 5)), ["(1, 1, 2)", "(1, 1, 3)"]),
        (lambda t: fp.max_pool(t(1, 1, 5), 2, padding=2), ["max_pool", "nothing but padding"]),
        (lambda t: fp.sum(t(2, 3), axis=2), ["sum", "axis 2", "(2, 3)"]),
        (lambda t: fp.sum(t(2, 3), axis=(1, -1)), ["twice"]),
        (lambda t: t(2, 3).reshape(4, -1), ["reshape", "(2, 3)", "(4, -1)"]),
        (lambda t: t(2, 3)[2], ["index 2", "(2, 3)"]),
        (lambda t: fp.concatenate([t(2, 3), t(2, 4)]), ["(2, 3), (2, 4)"]),
        (lambda t: fp.layer_norm(t(2, 3), t(2)), ["layer_norm", "scale is (2,)", "(3,)"]),
        (lambda t: fp.cast(t(2), "flaot16"), ["Did you mean 'float16'?"]),
        (lambda t: fp.gelu(t(2), approximate=True), ["'none' or 'tanh'"]),
        (lambda t: t(2) & t(2), ["bitwise_and", "float32"]),
        (lambda t: t(2) + np.ones(2), ["captured", "Graph.constant"]),
        (lambda t: t(2) + fp.Graph().input("other", (2,)), ["different graphs"]),
        (lambda t: 1 if t(1) > 0 else 0, ["fp.where"]),
        (lambda t: t(2, -1), ["input 'x0'", "at least 0"]),
    ],
)
def test_a_bad_node_is_refused_where_it_is_made(call, words):
    graph = fp.Graph()
    with pytest.raises(fp.GraphError) as caught:
        call(lambda *shape: graph.input(f"x{len(graph.inputs)}", shape))
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    "declare, message",
    [
        (lambda g, x: g.input("x", (2,)), "already has this name"),
        (lambda g, x: g.input("z", (2,), layout="nwhc"), "Did you mean"),
        (lambda g, x: g.input("z", (2,), strides=(1, 1)), "do not fit"),
        (lambda g, x: g.input("z", (2,), alignment=2), "at least the 4 bytes"),
        (lambda g, x: g.input_like("z", [1.0]), "it is a list"),
        (lambda g, x: g.output("y", x, strides=(1, 1)), "share an address"),
        (lambda g, x: g.output("y", 3), "fp.full"),
        (lambda g, x: g.build("cpu"), "no output"),
    ],
)
def test_a_bad_declaration(declare, message):
    graph = fp.Graph()
    with pytest.raises(fp.GraphError, match=message):
        declare(graph, graph.input("x", (2, 3)))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda a: a.update(x0=a["x0"].double()), "'x0' is float64"),
        (lambda a: a.update(x0=a["x0"][:2]), r"shape \(2, 8\).*\(8, 8\)"),
        (lambda a: a.update(x0=a["x0"].T), r"strides \(1, 8\)"),
        (lambda a: a.update(x0=a["x0"].tolist()), "it is a list"),
        (lambda a: a.update(x0=a["x0"].to(torch.complex64)), "its dtype is torch.complex64"),
        (lambda a: a.update(x0=a["x0"].to("meta")), "device meta"),
        (lambda a: a.update(x1="half"), "takes a number"),
        (lambda a: a.update(y1=a["y1"][:, :4]), "'y1' has shape"),
        (lambda a: a.update(y1=a["y0"]), "overlaps 'y0'"),
        (lambda a: a.update(y1=a["x0"]), "overlaps 'x0'"),
        (lambda a: a.pop("x1"), "missing 'x1'"),
        (lambda a: a.update(xx0=a.pop("x0")), "Did you mean 'x0'"),
    ],
)
def test_a_wrong_array_writes_nothing(device, spoil, message):
    x, first, second = (torch.full((8, 8), 7.0, device=device) for _ in range(3))
    plan = trace(lambda x, k: (x * k, x @ x), x, 0.5)[0].build(device)
    arrays = {"x0": x, "x1": 0.5, "y0": first, "y1": second}
    spoil(arrays)
    for call in (plan.execute, plan.bind):
        with pytest.raises(fp.BindError, match=message):
            call(arrays)
    assert all((array == 7).all() for array in (x, first, second))


def test_a_read_only_output():
    y = iota(4)
    y.flags.writeable = False
    with pytest.raises(fp.BindError, match="read-only"):
        fp.negative(iota(4), out=y)


def test_an_array_on_the_other_device(gpu):
    with pytest.raises(fp.BindError, match="is on cpu, but the plan runs on cuda:0"):
        trace(fp.relu, iota(4))[0].build("cuda")(x0=iota(4))
    with pytest.raises(fp.BindError, match="Move one"):
        fp.add(torch.ones(4), torch.ones(4, device="cuda"))


@pytest.mark.parametrize(
    "index", [[0, 2], [1], ([0, 2], 1), (slice(None), [0]), ((0, 2), 1), np.array([1])], ids=str
)
def test_an_index_that_picks_several_elements_is_never_read_as_another(index):
    x = np.arange(60.0).reshape(3, 4, 5)
    np.testing.assert_array_equal(fp.fuse(lambda x: x[index])(x), x[index], strict=True)


@pytest.mark.parametrize("index", [torch.tensor([1]), torch.tensor(True)], ids=str)
def test_a_captured_tensor_is_no_index(index):
    with pytest.raises(fp.GraphError, match=r"captured from outside|must not be a bool"):
        fp.fuse(lambda x: x[index])(np.ones((3, 4, 5)))
