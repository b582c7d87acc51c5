import numpy as np
import pytest
import torch.nn.functional as F
from random_graphs import gradient
from support import channels_last, check, exact, normal, sum_slack

import fuseplan as fp
from fuseplan.runtime import devices
from fuseplan.runtime.cuda import compiler

POOLS = {  # input, window, stride, padding, ceil_mode
    "3x3": ((2, 24, 17, 35), 3, 2, 1, False),
    "default stride": ((2, 5, 9, 40), 2, None, 0, True),
    "overlapping": ((1, 16, 12, 21), (5, 3), 1, (2, 1), False),
    "global": ((3, 32, 14, 14), 14, None, 0, False),
    "1-D": ((3, 7, 101), 4, 3, 2, True),
    "3-D": ((2, 8, 6, 7, 19), (2, 3, 3), (1, 2, 3), (1, 0, 1), True),
}
VARIANTS = [("float16", channels_last), ("float32", np.asarray), ("float64", channels_last)]


@pytest.mark.parametrize("dtype, layout", VARIANTS)
@pytest.mark.parametrize("case", POOLS)
@pytest.mark.quick
def test_max_pool(device, case, dtype, layout):
    shape, window, stride, padding, ceil = POOLS[case]
    geometry = (window, stride, padding, 2 if case == "overlapping" else 1, ceil)
    x = layout(normal(shape, dtype).round(1))  # with ties
    pool = getattr(F, f"max_pool{len(shape) - 2}d")
    y, indices = pool(exact(x).abs(), *geometry, return_indices=True)

    def forward(x):
        y, indices = fp.max_pool(abs(x), *geometry, return_indices=True)
        return y * 2, indices

    check(device, forward, (x,), (y * 2, indices), ulps=0, kernels=1)

    dy = layout(normal(y.shape, dtype, seed=1))
    dx = gradient(lambda z: pool(z + exact(x).abs(), *geometry), shape, exact(dy)) * (exact(x) > 0)
    arrays = (dy, layout(indices.numpy()), x)
    check(
        device,
        lambda dy, at, x: fp.relu_backward(fp.max_pool_backward(dy, at, shape, *geometry), x),
        arrays,
        dx,
        sum_slack(4, dtype),
        kernels=1,
    )


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("dtype, layout", VARIANTS[:2])
@pytest.mark.parametrize("case", POOLS)
def test_avg_pool(device, case, dtype, layout, counts):
    shape, *geometry = POOLS[case]
    x = layout(normal(shape, dtype))

    def theirs(x):
        return getattr(F, f"avg_pool{len(shape) - 2}d")(x, *geometry, counts)

    y = theirs(exact(x) + 1)
    check(
        device,
        lambda x: fp.relu(fp.avg_pool(x + 1, *geometry, counts)),
        (x,),
        y.relu(),
        sum_slack(2, dtype),
        kernels=1,
    )
    dy = layout(normal(y.shape, dtype, seed=1))
    check(
        device,
        lambda dy: fp.avg_pool_backward(dy, shape, *geometry, counts),
        (dy,),
        gradient(theirs, shape, exact(dy)),
        sum_slack(2, dtype),
        kernels=1,
    )


@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_a_pool_with_indices_stays_in_registers(dtype):
    pytest.importorskip("cuda.bindings")
    graph = fp.Graph()
    x = graph.input("x", (8, 64, 112, 112), "bfloat16", layout="channels_last")
    y, indices = fp.max_pool(x, 3, 2, 1, return_indices=True)
    graph.output("y", y)
    graph.output("indices", fp.cast(indices, dtype))
    (kernel,) = graph.build("sm_90").kernels
    _, report = compiler.compile_with_report(kernel.source, devices.resolve("sm_90")[0])
    assert " 0 bytes stack frame" in report
