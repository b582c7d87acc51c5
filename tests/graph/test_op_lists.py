"""Graphs as plain lists, and their JSON."""

import json
import math

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_within, exact, iota, normal, run, trace

import fuseplan as fp

INPUTS = {
    "x": {"shape": [2, 8, 6, 6], "dtype": "float16", "layout": "channels_last"},
    "w": {"shape": [4, 8, 3, 3], "dtype": "float16"},
    "b": {"shape": [1, 4, 1, 1], "dtype": "float16"},
}
OPS = [
    {"name": "c", "op": "conv", "inputs": {"x": "x", "w": "w"}, "attrs": {"padding": 1}},
    {"name": "s", "op": "add", "inputs": ["c:y", "b"], "factors": [1.0, 0.5]},
    {"name": "e", "op": "elu", "inputs": ["s"], "dtype": "float32"},
]


@pytest.mark.parametrize("step", [1, -1])
def test_ops_in_any_order_are_one_kernel(device, step):
    graph = fp.Graph.from_ops(INPUTS, OPS[::step], {"y": "e"})
    values = {name: normal(spec["shape"], "float16", scale=0.5) for name, spec in INPUTS.items()}
    x, w, b = map(exact, values.values())
    plan = graph.build(device)
    y = run(plan, graph, values, device)["y"]
    assert (len(plan.kernels), y.dtype) == (1, np.float32)
    assert {"c", "s", "e"} <= set(plan.kernels[0].nodes)
    assert_within(y, F.elu(F.conv2d(x, w, padding=1) + 0.5 * b), 1e-4)


def test_further_results_have_names():
    attrs = {"window": 2, "return_indices": True}
    ops = [{"name": "p", "op": "max_pool", "inputs": ["x"], "attrs": attrs}]
    graph = fp.Graph.from_ops({"x": {"shape": [1, 1, 4]}}, ops, {"y": "p", "at": "p:indices"})
    y, at = graph.build("cpu")(x=np.array([[[1, 5, 7, 2]]], "float32"))
    assert (y.tolist(), at.tolist()) == ([[[5, 7]]], [[[1, 2]]])


@pytest.mark.parametrize(
    "number, change, message",
    [
        (0, {"inputs": ["e", "w"]}, "cycle: 'c' reads 'e' reads 's' reads 'c'"),
        (2, {"op": "eluu"}, "op 'e': unknown op 'eluu'. Did you mean 'elu'"),
        (2, {"inputs": ["ss"]}, "op 'e': 'ss' names no input and no op. Did you mean 's'"),
        (1, {"inputs": ["c:yy", "b"]}, "op 's': op 'c' has no result 'yy'. Did you mean 'y'"),
        (0, {"inputs": {"x": "x", "ww": "w"}}, "op 'c': .*'ww'. Did you mean 'w'"),
        (0, {"attrs": {"pading": 1}}, "op 'c': .*Did you mean 'padding'"),
        (0, {"inputs": ["x"]}, "op 'c': conv needs 'w'"),
        (0, {"inputs": ["x", "b"]}, r"op 'c': conv: .*\(1, 4, 1, 1\)"),
        (1, {"name": "c"}, r"op 'c' \(entry 1\) repeats a name"),
        (1, {"factors": [1, 2, 3]}, "op 's': 'factors'"),
        (1, {"factor": [1]}, "op 's': .*Did you mean 'factors'"),
    ],
)
def test_a_bad_entry_is_named(number, change, message):
    ops = [entry | change if i == number else entry for i, entry in enumerate(OPS)]
    with pytest.raises(fp.GraphError, match=message):
        fp.Graph.from_ops(INPUTS, ops, {"y": "e"})


def test_json_keeps_constants_and_special_numbers():
    graph = fp.Graph()
    x, k = graph.input("x", (2, 3), "float64"), graph.scalar("k", "int32")
    c = graph.constant("c", iota(3, 2, dtype="bfloat16").T)
    graph.output("y", 1 / (fp.maximum(x, -math.inf) * -0.0)[::-1, None, ..., 1:] + c[0, 1] * k)
    text = graph.to_json()
    copy = fp.Graph.from_json(text)
    assert copy.to_json() == text
    assert copy.build("cpu")(x=np.ones((2, 3)), k=2).tolist() == [[[-math.inf] * 2]] * 2
    assert (copy.constants["c"] == iota(3, 2).T).all()


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda text: text[:-9], "not valid JSON"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2.*upgrade"),
        (lambda text: "[]", "not a fuseplan graph"),
        (lambda text: text.replace('"outputs"', '"inputs"'), "'inputs' twice"),
    ],
)
def test_bad_json(spoil, message):
    with pytest.raises(fp.GraphError, match=message):
        fp.Graph.from_json(spoil(trace(fp.relu, iota(2))[0].to_json()))
