"""What fuses, what is stored, and views."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import channels_last, check, check_exactly, exact, iota, normal, trace

import fuseplan as fp


def test_a_slice_feeding_a_matmul_costs_no_copy(device):
    a, b = normal((11, 23, 64), "float16"), normal((8, 64, 32), "float16")

    def ours(a, b):
        return fp.relu(fp.matmul(a[1:9, 3:19, :], b, dtype="float32"))

    plan = trace(ours, a, b, dtype="float16")[0].build(device)
    assert (len(plan.steps), plan.workspace_size) == (1, 0)
    check(device, ours, (a, b), F.relu(exact(a)[1:9, 3:19] @ exact(b)), slack=1e-4, dtype="float16")


@pytest.mark.parametrize(
    "index",
    [
        1,
        (slice(None), -1),
        (..., slice(None, None, -2)),
        (None, slice(1, 3), ..., None, 2),
        slice(3, 1),
    ],
)
def test_indexing(device, index):
    x = iota(4, 5, 6)
    check_exactly(device, lambda x: (x * 2)[index] + 1, (x,), (x * 2)[index] + 1)


def test_splitting_heads_stays_in_the_matmul(device):
    x, w = normal((2, 40, 32)), normal((32, 64), scale=0.2)
    expected = (exact(x) @ exact(w)).transpose(1, 2).reshape(2, 64, 5, 8) * 2
    check(
        device,
        lambda x, w: fp.transpose((x @ w).reshape(2, 5, 8, 64), (0, 3, 1, 2)) * 2,
        (x, w),
        expected,
        slack=1e-5,
        layout="channels_last",
        kernels=1,
    )


def test_views_of_intermediates(device):
    x, w = normal((24, 16)), normal((16, 24), scale=0.2)
    t = exact(x) @ exact(w)

    def ours(x, w):
        t = x @ w
        return t + t.T, t[::2, 3:] * 2, t.T.reshape(-1), t.T @ x

    check(
        device, ours, (x, w), (t + t.T, t[::2, 3:] * 2, t.T.reshape(-1), t.T @ exact(x)), slack=2e-5
    )


def test_joining_an_empty_part_copies_nothing(device):
    def ours(x):
        return fp.concatenate([fp.exp(x), x[:, 9:]], axis=1).sum(1)

    x = normal((5, 9))
    check(device, ours, (x,), exact(x).exp().sum(1), ulps=4, kernels=1)


def test_producers_write_their_parts_of_a_concatenation(device):
    x, w = channels_last(normal((2, 8, 9, 9))), channels_last(normal((16, 8, 3, 3), scale=0.1))

    def ours(x, w):
        return fp.concatenate([fp.relu(fp.conv(x, w, padding=1)), x], axis=1)

    assert trace(ours, x, w)[0].build(device).workspace_size == 0
    check(
        device,
        ours,
        (x, w),
        torch.cat([F.conv2d(exact(x), exact(w), padding=1).relu(), exact(x)], 1),
        slack=1e-5,
        kernels=2,
    )


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("dtype", ["float16", "int8", "bool"])
def test_pad_and_upsample(device, layout, dtype):
    x = layout((iota(2, 8, 3, 5) % 7).astype(dtype))
    widths = [(0, 0), (0, 1), (2, 0), (1, 3)]
    check_exactly(
        device,
        lambda x: fp.pad(x, widths, 1),
        (x,),
        np.pad(x, widths, constant_values=1),
        kernels=1,
    )
    check_exactly(
        device, lambda x: fp.upsample(x, (2, 3)), (x,), x.repeat(2, 2).repeat(3, 3), kernels=1
    )


def test_a_diamond_and_an_output_that_feeds_later_ops(device):
    x, w = normal((20, 16)), normal((16, 16), scale=0.2)

    def function(library, x, w):
        t = x @ w
        gated = library.tanh(t) * library.sigmoid(t)
        return gated, gated @ w + t

    check(
        device,
        lambda x, w: function(fp, x, w),
        (x, w),
        function(torch, exact(x), exact(w)),
        slack=1e-5,
        kernels=2,
    )


def test_dead_nodes_are_dropped():
    def ours(x):
        fp.sum(x @ x)
        return x + 1, (x @ x)[:0]

    assert [kernel.nodes for kernel in trace(ours, iota(4, 4))[0].build("cpu").kernels] == [
        ("add",)
    ]


def test_workspace_is_reused():
    def chain(x):
        y = x
        for _ in range(10):
            y = fp.relu(y @ x)
        return y

    plan = trace(chain, iota(64, 64))[0].build("cpu")
    assert (len(plan.kernels), plan.workspace_size) == (10, 2 * 64 * 64 * 4)


def test_a_long_chain_is_cut_into_bounded_kernels(device):
    def chain(x):
        for step in range(1500):
            x = (x + step % 3 if step % 2 else x - 1).T
        return x

    x = iota(8, 8)
    plan = trace(chain, x)[0].build(device)
    assert 1 < len(plan.kernels) < 20
    check_exactly(device, chain, (x,), chain(x))


def test_an_output_follows_the_first_input_of_its_rank():
    graph = fp.Graph()
    bias = graph.input("bias", (1, 4, 1, 1))
    x = graph.input("x", (2, 3, 5, 5), layout="channels_last")
    a = graph.input("a", (2, 3, 4), strides=(12, 1, 3))
    graph.output("y", bias + fp.conv(x, graph.input("w", (4, 3, 1, 1))))
    graph.output("product", a @ graph.input("b", (4, 5)))
    assert [port.strides for port in graph.outputs.values()] == [(100, 1, 20, 4), (15, 5, 1)]


def test_explain_names_the_nodes_and_the_cut():
    plan = trace(lambda x: fp.softmax(fp.gelu(x @ x + 1)), iota(4, 4))[0].build("cpu")
    assert [kernel.nodes for kernel in plan.kernels] == [("matmul", "add", "gelu"), ("softmax",)]
    assert "cut: it reads a result of kernel 0" in plan.explain()
    assert "; gelu" in plan.kernels[0].source


def test_a_node_is_listed_under_the_kernel_that_computes_it():
    """The softmax widens its operand, which happens after the trip through memory."""
    g = fp.Graph()
    x, w = g.input("x", (64, 256), "float16"), g.input("w", (256, 128), "float16")
    g.output("y", fp.softmax(fp.gelu(x @ w)))
    g.output("z", fp.max_pool(fp.relu(x).reshape(1, 4, 64, 64), 2).astype("float32").sum(3) * 2)
    assert [kernel.nodes for kernel in g.build("cpu").kernels] == [
        ("matmul", "gelu"),
        ("softmax",),
        ("relu", "reshape", "max_pool"),
        ("cast", "sum", "multiply"),
    ]
