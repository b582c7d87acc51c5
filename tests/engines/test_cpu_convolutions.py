"""The CPU's special paths for convolutions, on seeded shapes around their edges."""

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_within, channels_last, exact, normal, rounding, run, sum_slack

import fuseplan as fp

KINDS = ("first layer", "depthwise", "long weights")
EPILOGUES = ((fp.relu6, F.relu6), (fp.tanh, F.tanh))  # one is unrolled, and one is not


def draw(kind, numbers):
    """The shapes of an image and a filter, and their geometry."""

    def between(low, high, count=None):
        return numbers.integers(low, high + 1, count).tolist()

    rank = between(1, 3 if kind == "first layer" else 2)
    channels, filters, longest = {
        "first layer": (between(2, 8), between(1, 70), 60 // rank),
        "depthwise": (count := between(8, 50), count, 30),
        "long weights": (between(200, 1300), between(1, 150), 8),
    }[kind]
    groups = channels if kind == "depthwise" else 1
    taps = between(1 + (kind == "depthwise"), 3 if kind == "long weights" else 7, rank)
    dilation, padding = between(1, 2, rank), between(0, 4, rank)
    spans = [(n - 1) * d + 1 - 2 * p for n, d, p in zip(taps, dilation, padding, strict=True)]
    sizes = [max(span, between(1, longest)) for span in spans]
    geometry = {"stride": between(1, 3, rank), "padding": padding, "dilation": dilation}
    shapes = (between(1, 2), channels, *sizes), (filters, channels // groups, *taps)
    return *shapes, geometry | {"groups": groups}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_layer(each_x86, kind, seed):
    numbers = np.random.default_rng([seed, KINDS.index(kind), *each_x86.encode()])
    image, filter, geometry = draw(kind, numbers)
    dtype = "float64" if seed % 4 == 3 else "float32"
    x, w = normal(image, dtype), normal(filter, dtype, scale=np.prod(filter[1:]) ** -0.5)
    x = x if kind == "first layer" else channels_last(x)
    conv = getattr(F, f"conv{x.ndim - 2}d")
    sums = conv(exact(x), exact(w), **geometry)
    bias = normal((filter[0], *[1] * (x.ndim - 2)), dtype, seed=1)
    z = channels_last(normal(sums.shape, dtype, seed=2))
    ours, theirs = EPILOGUES[seed % 3 == 2]

    g = fp.Graph()
    y = fp.conv(g.input_like("x", x), g.constant("w", w), **geometry) + g.constant("b", bias)
    g.output("y", ours(y + g.input_like("z", z)), layout=(0, *range(2, x.ndim), 1))
    found = g.candidates("cpu", engines=["cpu.window" if kind == "depthwise" else "cpu.gemm"])
    candidate = found[numbers.integers(len(found))]

    expected = theirs(sums + exact(bias) + exact(z))
    slack = sum_slack(conv(exact(x).abs(), exact(w).abs(), **geometry) + 8, dtype)
    result = run(candidate.build(), g, {"x": x, "z": z}, "cpu")["y"]
    assert_within(result, expected, rounding(expected, dtype, 4) + slack, candidate.name)
