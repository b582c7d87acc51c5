"""Fused functions and ops on tensors that require gradients."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import fuseplan as fp
from fuseplan.graph import derivatives
from fuseplan.graph.ops.declare import POINTWISE_OPS

ACTIVATIONS = ["elu", "gelu", "leaky_relu", "relu", "relu6", "sigmoid", "silu", "softplus", "tanh"]
UNARY = ["abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "negative", "round", "sin", "tan"]
POSITIVE = ["log", "log1p", "rsqrt", "sqrt"]
BINARY = ["add", "subtract", "multiply", "divide", "floor_divide", "fmod", "remainder"]
BINARY += ["maximum", "minimum", "leaky_relu"]
REDUCTIONS = ["max", "mean", "min", "prod", "std", "sum", "var"]
IMAGE, ROWS = (2, 4, 5, 6), (3, 5)
GEOMETRY = {"stride": 2, "padding": [(1, 0), (1, 1)], "groups": 2}

CASES = {
    **{name: (getattr(fp, name), ROWS) for name in UNARY + ACTIVATIONS},
    **{name: (lambda x, op=name: getattr(fp, op)(x * x + 0.5), ROWS) for name in POSITIVE},
    **{f"{name} of two": (getattr(fp, name), ROWS, (5,)) for name in BINARY},
    **{f"{name}_backward": (getattr(fp, f"{name}_backward"), ROWS, ROWS) for name in ACTIVATIONS},
    **{name: (lambda x, op=name: getattr(fp, op)(x, (0, 2)), (2, 3, 4)) for name in REDUCTIONS},
    "gelu, tanh": (lambda x: fp.gelu(x, "tanh"), ROWS),
    "gelu_backward, tanh": (lambda dy, x: fp.gelu_backward(dy, x, "tanh"), ROWS, ROWS),
    "max_pool_backward": (
        lambda dy, x: fp.max_pool_backward(dy, fp.max_pool(x, 2, return_indices=True)[1], IMAGE, 2),
        (2, 4, 2, 3),
        IMAGE,
    ),
    "logarithms": (
        lambda a, b: fp.log_softmax(fp.logaddexp(a, b)) + fp.logsumexp(a, 0),
        ROWS,
        (5,),
    ),
    "pow": (lambda a, b: (a * a + 1) ** b + a**3, ROWS, (3, 1)),
    "where": (lambda a, b: fp.where(a > b, a * 2, b), ROWS, ()),
    "clip": (lambda x, high: fp.clip(x, -0.5, high), ROWS, (5,)),
    "norm": (lambda x: fp.norm(x, 3, 1) + fp.norm(x, axis=1) + fp.norm(x, np.inf), ROWS),
    "matmul": (fp.matmul, (2, 3, 4), (4, 5)),
    "matmul, batches": (fp.matmul, (2, 1, 3, 4), (3, 4, 2)),
    "matmul, vectors": (lambda a, m: a @ m @ a, (4,), (4, 4)),
    "conv": (lambda x, w: fp.conv(x, w, **GEOMETRY), IMAGE, (6, 2, 3, 2)),
    "conv_dgrad": (
        lambda dy, w: fp.conv_dgrad(dy, w, IMAGE, **GEOMETRY),
        (2, 6, 2, 4),
        (6, 2, 3, 2),
    ),
    "conv_wgrad": (
        lambda x, dy: fp.conv_wgrad(x, dy, (6, 2, 3, 2), **GEOMETRY),
        IMAGE,
        (2, 6, 2, 4),
    ),
    "conv_transpose": (
        lambda x, w: fp.conv_transpose(x, w, 2, 1, output_padding=1),
        (1, 2, 4),
        (2, 3, 3),
    ),
    "max_pool": (lambda x: fp.max_pool(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "avg_pool": (lambda x: fp.avg_pool(x, 3, 2, 1, count_padding=False), IMAGE),
    "avg_pool_backward": (lambda dy: fp.avg_pool_backward(dy, IMAGE, 3, 2, 1), (2, 4, 3, 3)),
    "pad": (lambda x, value: fp.pad(x, [(1, 0), (2, 3)], value), ROWS, ()),
    "slices": (lambda x: x[1, ::-2, 1:4, None, 1::3] * x[0, :2, -1:, None, :2], IMAGE),
    "views": (
        lambda x: fp.broadcast_to(x.transpose((2, 0, 1)).reshape(4, 1, 6), (4, 2, 6)),
        (2, 3, 4),
    ),
    "concatenate": (lambda a, b: fp.concatenate([a, b, a], 1), ROWS, (3, 2)),
    "upsample": (lambda x: fp.upsample(x, (2, 3)), (1, 2, 2, 3)),
    "softmax": (fp.softmax, ROWS),
    "softmax_backward": (fp.softmax_backward, ROWS, ROWS),
    "layer_norm": (lambda *x: fp.layer_norm(*x, return_stats=True), ROWS, (5,), (5,)),
    "rms_norm": (fp.rms_norm, ROWS, (5,)),
    "group_norm": (lambda x, s, b: fp.group_norm(x, 2, s, b), (2, 4, 3), (4,), (4,)),
    "batch_norm": (lambda x, s, b: fp.batch_norm(x, scale=s, bias=b), (2, 4, 3), (4,), (4,)),
    "layer_norm_backward": (fp.layer_norm_backward, ROWS, ROWS, (3, 1), (3, 1), (5,)),
}


def leaves(device, *shapes):
    numbers = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, dtype=torch.float64, generator=numbers) for shape in shapes)
    return [x.to(device).requires_grad_() for x in values]


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(device, case):
    function, *shapes = CASES[case]
    assert gradcheck(fp.fuse(function), leaves(device, *shapes), fast_mode=device == "cuda")


def test_every_pointwise_op_of_floats_has_a_rule():
    not_floats = ("equal", "greater", "less", "isnan", "logical", "bitwise", "invert", "uniform")
    not_floats += ("dropout_mask",)
    expected = {name for name in POINTWISE_OPS if not any(word in name for word in not_floats)}
    assert set(derivatives.RULES) == expected


def test_a_product_with_zeros():
    x = torch.tensor([[2.0, 0.0, 3.0], [0.0, 0.0, 5.0], [1.0, 2.0, 4.0]], requires_grad=True)
    fp.prod(x, 1).sum().backward()
    assert x.grad.tolist() == [[0, 6, 0], [0, 0, 0], [8, 4, 2]]


def test_the_gradients_of_a_wide_product(device):
    values = [torch.randint(-4, 5, shape).half() for shape in ((24, 40), (40, 16), (24, 16))]
    a, b, dy = (x.to(device) for x in values)
    y = fp.matmul(a.requires_grad_(), b.requires_grad_(), dtype="float32")
    y.backward(dy.float())
    assert torch.equal(a.grad, dy @ b.T) and torch.equal(b.grad, a.T @ dy)


def test_a_layer_in_half_precision_with_every_kind_of_argument(device):
    def layer(x, weights, *, gain, approximate, gelu=fp.gelu):
        y = gelu(x @ weights["w"] + weights["b"], approximate=approximate) * gain
        return y, y.argmax(1) if isinstance(y, torch.Tensor) else fp.argmax(y, 1)

    exact = leaves(device, (40, 24), (24, 16), (16,))
    x, w, b = half = [t.detach().half().requires_grad_() for t in exact]
    x.requires_grad_(False)
    y, best = fp.fuse(layer)(x, {"w": w, "b": b}, gain=0.5, approximate="tanh")
    assert y.requires_grad and not best.requires_grad
    y.sum().backward()

    x, w, b = (t.detach().double().requires_grad_() for t in half)
    options = {"gain": 0.5, "approximate": "tanh", "gelu": torch.nn.functional.gelu}
    layer(x, {"w": w, "b": b}, **options)[0].sum().backward()
    assert half[0].grad is None
    for ours, theirs in zip(half[1:], (w, b), strict=True):
        torch.testing.assert_close(ours.grad.double(), theirs.grad, rtol=2e-3, atol=5e-3)


def test_second_derivatives():
    assert gradgradcheck(fp.fuse(lambda x, w: fp.tanh(x @ w).sum(0)), leaves("cpu", ROWS, (5, 2)))


def test_a_gradient_is_never_dropped_silently():
    (x,) = leaves("cpu", (2,))
    for call in (lambda: fp.relu(x, out=torch.empty_like(x)), lambda: fp.add(np.ones(2), x)):
        with pytest.raises(fp.BindError, match="requires a gradient"):
            call()
    with torch.no_grad():
        assert not fp.relu(x).requires_grad


def test_an_input_that_changed_before_the_backward_pass_is_noticed():
    x = leaves("cpu", (2,))[0] * 2
    y = fp.sin(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
