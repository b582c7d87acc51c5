"""cuda.depthwise and cuda.grouped: every tile, in all three directions."""

import numpy as np
import pytest
from random_graphs import CONVS, gradient
from support import channels_last, check, exact, normal, sum_slack, trace

import fuseplan as fp

DEPTHWISE = {  # input, filter, and the geometry
    "3x3": ((3, 136, 19, 30), (136, 1, 3, 3), {"padding": 1}),
    "7x7": ((2, 96, 28, 15), (96, 1, 7, 7), {"padding": 3}),
    "strided": ((3, 72, 23, 29), (72, 1, 5, 5), {"padding": 2, "stride": 2}),
    "dilated pairs": ((5, 54, 9, 13), (54, 1, 3, 2), {"padding": (2, 0), "dilation": (2, 3)}),
    "large window": ((2, 20, 17, 19), (20, 1, 9, 17), {"padding": (4, 8)}),
    "1-D": ((3, 80, 301), (80, 1, 4), {"padding": 3}),
    "many tiles": ((40, 32, 65, 66), (32, 1, 3, 3), {}),
}
GROUPED = {
    "of 2": ((3, 32, 19, 17), (32, 2, 3, 3), {"padding": 1, "stride": 2}),
    "of 4": ((2, 104, 14, 30), (104, 4, 3, 3), {"padding": 1}),
    "of 8": ((3, 88, 17, 9), (88, 8, 3, 3), {"padding": 1}),
    "16 to 32": ((4, 48, 15, 16), (96, 16, 2, 3), {"padding": (0, 2), "dilation": 2}),
    "of 24": ((4, 72, 29, 23), (72, 24, 3, 3), {"padding": 1, "stride": 2}),
    "64 to 128": ((5, 128, 14, 14), (256, 64, 3, 3), {"padding": 1}),
    "one, ragged": ((3, 18, 20, 21), (74, 18, 3, 3), {"padding": 1}),
    "1-D": ((3, 64, 301), (64, 16, 5), {"padding": 2}),
    "many tiles": ((40, 16, 65, 66), (16, 8, 3, 3), {}),
}
CASES = {
    **{f"depthwise {name}": ("cuda.depthwise", *case) for name, case in DEPTHWISE.items()},
    **{f"grouped {name}": ("cuda.grouped", *case) for name, case in GROUPED.items()},
}
PASSES = ("forward", "dgrad", "wgrad")


def problem(case, direction, dtype):
    """Our function, PyTorch's, and their operands."""
    _, shape, filters, geometry = CASES[case]
    geometry = geometry | {"groups": shape[1] // filters[1]}

    def conv(x, w):
        return CONVS[len(shape) - 2](x, w, **geometry)

    x, w = normal(shape, dtype), normal(filters, dtype, seed=1, scale=0.1)
    dy = normal(conv(exact(x), exact(w)).shape, dtype, seed=2)
    x, w, dy = map(channels_last, (x, w, dy))
    return {
        "forward": (lambda x, w: fp.conv(x, w, **geometry), conv, (x, w)),
        "dgrad": (
            lambda dy, w: fp.conv_dgrad(dy, w, shape, **geometry),
            lambda dy, w: gradient(lambda x: conv(x, w), shape, dy),
            (dy, w),
        ),
        "wgrad": (
            lambda x, dy: fp.conv_wgrad(x, dy, filters, **geometry),
            lambda x, dy: gradient(lambda w: conv(x, w), filters, dy),
            (x, dy),
        ),
    }[direction]


def runs_on(engine, function, arrays):
    found = trace(function, *arrays)[0].candidates("sm_90")
    return [candidate for candidate in found if candidate.name.startswith(engine)]


def check_all(engine, ours, theirs, arrays):
    a, b = map(exact, arrays)
    slack = sum_slack(theirs(a.nan_to_num(0, 0, 0).abs(), b.abs()), "float32")
    others = [name for name in ("cuda.wgmma", "cuda.halo", "cuda.simt") if name != engine]
    filters = {"exclude_engines": others}
    check("cuda", ours, arrays, theirs(a, b), slack, every=True, filters=filters)


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("case", CASES)
def test_every_tile(gpu, case, direction):
    check_all(CASES[case][0], *problem(case, direction, "float16"))


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    "case, dtype", [("depthwise 3x3", "float32"), ("grouped of 4", "bfloat16")]
)
def test_other_types(gpu, case, dtype, direction):
    check_all(CASES[case][0], *problem(case, direction, dtype))


@pytest.mark.parametrize("direction", ["forward", "wgrad"])
@pytest.mark.parametrize("case", ["depthwise 3x3", "grouped of 4", "grouped of 8"])
def test_an_infinity_stays_in_its_group_and_its_taps(gpu, case, direction):
    ours, theirs, (x, other) = problem(case, direction, "float16")
    x[0, 5, -1, -1] = np.inf
    check_all(CASES[case][0], ours, theirs, (x, other))


@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("case", ["depthwise dilated pairs", "grouped of 4", "grouped 16 to 32"])
def test_it_compiles(case, direction):
    pytest.importorskip("cuda.bindings")
    ours, _, arrays = problem(case, direction, "bfloat16")
    engine = CASES[case][0]
    assert runs_on(engine, ours, arrays)[0].build().kernels[0].engine == engine


@pytest.mark.parametrize("direction", ["forward", "wgrad"])
@pytest.mark.parametrize("case", CASES)
def test_each_case_is_on_offer(case, direction):
    ours, _, arrays = problem(case, direction, "float16")
    assert runs_on(CASES[case][0], ours, arrays)
