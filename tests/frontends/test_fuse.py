"""`@fuse`, and ops called directly on arrays."""

import numpy as np
import pytest
from support import iota

import fuseplan as fp


def counting(function):
    """A fused function, and a list that grows each time it is traced."""
    traces = []
    return fp.fuse(lambda *args, **kwargs: traces.append(1) or function(*args, **kwargs)), traces


def test_floats_are_scalars_and_other_arguments_are_keys():
    scale, traces = counting(lambda x, k, axis=0: fp.sum(x * k, axis))
    x = iota(2, 2)
    assert [scale(x, k).tolist() for k in (0.5, np.float32(2))] == [[1, 2], [4, 8]]
    assert len(traces) == 1
    assert [scale(x, 1, axis=axis).tolist() for axis in (0, 1, 1)] == [[2, 4], [1, 5], [1, 5]]
    assert len(traces) == 3


def test_true_and_one_are_different_keys():
    ints = np.array([True, False])
    assert (fp.multiply(ints, True).dtype, fp.multiply(ints, 1).dtype) == (np.bool_, np.int64)


def test_containers_in_and_out():
    @fp.fuse
    def step(weights, options):
        return [weights[0] * options["rate"], weights[1] + options["shift"]]

    results = step((iota(2), iota(3)), {"rate": 0.5, "shift": iota(1) + 1})
    assert [y.tolist() for y in results] == [[0, 0.5], [1, 2, 3]] and type(results) is list


def test_out_takes_the_callers_arrays():
    x, out = iota(2, 3), (np.zeros((3, 2), "float32").T, np.zeros(3, "float32"))
    assert fp.fuse(lambda x: (-x, x.sum(0)))(x, out=out) is out
    assert (out[0].tolist(), out[1].tolist()) == ((-x).tolist(), [3, 5, 7])
    with pytest.raises(fp.BindError, match=r"out is float32 of shape \(3,\)"):
        fp.negative(x, out=out[1])


def test_fused_functions_nest_and_are_methods():
    class Layer:
        @fp.fuse
        def twice(self, x):
            return x * 2

    assert fp.fuse(lambda x: Layer().twice(x) + 1)(iota(2)).tolist() == [1, 3]


def test_an_attribute_of_a_direct_call_may_be_a_float():
    assert fp.norm(np.array([3, -4], "float32"), 1.0) == 7
    assert fp.concatenate([iota(1), iota(2)]).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + iota(2), "captured from outside"),
        (lambda x: x if x.sum() > 0 else -x, "fp.where"),
        (lambda x: None, "must return a tensor"),
    ],
)
def test_what_cannot_be_traced(function, message):
    with pytest.raises(fp.GraphError, match=message):
        fp.fuse(function)(iota(2))


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(fp.UnsupportedError, match="Did you mean 'max_workspace'"):
        fp.fuse(max_workspce=0)(lambda x: x)


def test_results_nest_and_out_matches_them_by_key():
    @fp.fuse
    def parts(x):
        return {"low": x - 1, "more": [None, {"high": x + 1}]}

    x, low, high = iota(1), iota(1), iota(1)
    assert parts(x) == {"low": -1, "more": [None, {"high": 1}]}
    parts(x, out={"more": [None, {"high": high}], "low": low})
    assert (low, high) == (-1, 1)
    with pytest.raises(fp.BindError, match="nested as those are"):
        parts(x, out=(low, high))


def test_a_function_shows_its_plan():
    @fp.fuse(heuristic="fallback")
    def layer(x, w, gain):
        return fp.relu(x @ w) * gain

    x, w = iota(2, 3), iota(3, 2)
    plan = layer.plan(x, w, 0.5)
    assert [kernel.nodes for kernel in plan.kernels] == [("matmul", "relu", "multiply")]
    assert plan(x=x, w=w, gain=2.0).tolist() == (x @ w * 2).tolist()
