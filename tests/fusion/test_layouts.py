"""Orders in memory are chosen for the whole graph, and what is read several times is stored."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import channels_last, check, exact, normal, trace

import fuseplan as fp
from fuseplan.fusion.problems import Reduction


def encoder(library, x, patches, w):
    """Planar images leave the convolution with their tokens innermost."""
    conv, norm = (fp.conv, fp.softmax) if library is fp else (F.conv2d, lambda t: t.softmax(-1))
    t = conv(x, patches, stride=4).reshape(2, 64, -1)
    t = t.transpose((0, 2, 1)) if library is fp else t.mT
    for _ in range(3):
        t = t + norm(t) @ w
    return t


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_a_residual_stream_takes_the_order_of_its_layers(device, layout):
    arrays = layout(normal((2, 3, 32, 32))), normal((64, 3, 4, 4), scale=0.1), normal((64, 64))
    graph, _ = trace(lambda *given: encoder(fp, *given), *arrays)
    problems = [task.alternatives[0].main for task in graph._planner(device, {}).work.tasks]
    assert [each.along_rows for each in problems if isinstance(each, Reduction)] == [True] * 3
    expected = encoder(F, *map(exact, arrays))
    check(device, lambda *given: encoder(fp, *given), arrays, expected, slack=1e-4)


def test_values_between_convolutions_are_channels_last():
    def ours(x, w):
        for _ in range(3):
            x = fp.max_pool(x, 3, 1, 1) + fp.conv(x, w, padding=1)
        return x

    graph, _ = trace(ours, normal((2, 64, 16, 16), "float16"), normal((64, 64, 3, 3), "float16"))
    assert graph.outputs["y0"].strides == (16384, 256, 16, 1)  # as its input, whatever is within
    assert "(0, 2, 3, 1)" in graph.passes("sm_90")["layouts"].splitlines()[len(graph.inputs) + 4]


def test_each_step_of_a_stencil_is_computed_once(device):
    def steps(u):
        for _ in range(10):
            u = u[1:-1, 1:-1] / 2 + (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 8
        return u

    u = normal((40, 50), "float64")
    check(device, steps, (u,), steps(u), slack=1e-14, kernels=10)


def rotated(library, x, w, rates, positions):
    """The angles leave their product with the positions innermost."""
    angles = (rates[:, None] @ positions[None]).T
    cos, sin = library.cos(angles)[:, None], library.sin(angles)[:, None]
    for _ in range(2):
        heads = (x @ w).reshape(-1, 8, 16)
        x = (heads * cos + (x @ w.T).reshape(-1, 8, 16) * sin).reshape(-1, 128)
    return x


def test_a_long_formula_is_not_repeated_for_each_head(device):
    def biased(x, places):
        distance = places[:, None] - places
        for step in range(12):
            distance = np.abs(distance - step) / 2
        return np.broadcast_to(distance, x.shape) + x

    arrays = normal((64, 64, 64)), normal((64,))
    check(device, biased, arrays, biased(*arrays), slack=1e-5, kernels=2)


def test_a_relative_bias_is_stored_along_the_keys():
    def layers(x, table, buckets, mask):
        bias = np.transpose(table[buckets], (2, 0, 1))
        for _ in range(2):
            x = fp.attention(x, x, x, bias=fp.where(mask, bias, -1e4))
        return x

    x, table = normal((8, 4, 96, 16), "float16"), normal((32, 4), "float16")
    graph, _ = trace(layers, x, table, np.zeros((96, 96), "int32"), np.ones((8, 1, 1, 96), bool))
    tasks = graph.candidates("sm_90")[0]._planner.work.tasks
    assert {x.strides[-1] for x in tasks[-1].alternatives[-1].main.scoring.inputs} == {1}


def test_a_table_of_sines_is_computed_once_in_its_readers_order(device):
    arrays = normal((24, 128)), normal((128, 128), scale=0.1), normal((16,)), normal((24,))
    graph, _ = trace(lambda *given: rotated(fp, *given), *arrays)
    groups = graph.passes(device)["groups"]
    assert groups.count("cos(") == groups.count("sin(") == 1
    assert "[1, 0, 24]" not in groups and "[16, 0, 1]" in groups
    expected = rotated(np, *(x.astype(np.float64) for x in arrays))
    check(device, lambda *given: rotated(fp, *given), arrays, expected, slack=1e-4)


@pytest.mark.parametrize(("has_product", "kernels"), [(False, 2), (True, 1)])
def test_a_quotient_for_each_long_row_is_stored_unless_that_ends_a_kernel(has_product, kernels):
    graph = fp.Graph()
    x, a, b = (graph.input(name, (4096, n)) for name, n in zip("xab", (4096, 1, 1), strict=True))
    graph.output("y", (x @ x if has_product else x) * (a / b))
    assert len(graph.candidates("sm_90")[0]._chosen) == kernels
