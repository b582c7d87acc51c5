"""One problem for each of our CUDA engines, so that the quick tier leaves none out."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import channels_last, check_exactly, exact

import fuseplan as fp
from fuseplan.engines.contract import engines_for


def conv(x, w):
    return fp.conv(x, w, padding=1)


CONV = (conv, lambda x, w: F.conv2d(x, w, padding=1))
# Each query sees just one key.
ATTENTION = (lambda q, k, v: fp.attention(q, k, v, window=(0, 0)), lambda q, k, v: v)
NARROW = (lambda x, w: x @ w.astype("float16").T, lambda x, w: x @ w.double().T, (9, 96), (70, 96))
PROBLEMS = {
    "cuda.wgmma.narrow": NARROW,
    "cuda.mma.narrow": NARROW,
    "cuda.wgmma.attention": (*ATTENTION, *[(2, 3, 150, 40)] * 3),
    "cuda.mma.attention": (*ATTENTION, *[(2, 3, 150, 40)] * 3),
    "cuda.grouped": (*CONV, (2, 18, 9, 11), (40, 18, 3, 3)),
    "cuda.depthwise": (
        lambda x, w: fp.conv(x, w, groups=24),
        lambda x, w: F.conv2d(x, w, groups=24),
        (2, 24, 9, 11),
        (24, 1, 3, 3),
    ),
    "cuda.wgmma": (fp.matmul, torch.matmul, (200, 136), (136, 264)),
    "cuda.mma": (*CONV, (2, 24, 9, 11), (40, 24, 3, 3)),
    "cuda.simt": (*CONV, (2, 5, 9, 11), (7, 5, 3, 3)),
    "cuda.halo": (*CONV, (2, 64, 32, 32), (32, 64, 3, 3)),
    "cuda.stem": (*CONV, (2, 3, 40, 40), (32, 3, 3, 3)),
    "cuda.map": (lambda a, b: a * b + 1, lambda a, b: a * b + 1, (33, 65), (65,)),
    "cuda.reduce": (lambda x: x.sum(1), lambda x: x.sum(1), (33, 700)),
    "cuda.window": (lambda x: fp.max_pool(x, 3, 2), lambda x: F.max_pool2d(x, 3, 2), (2, 8, 9, 9)),
}


def test_every_engine_has_a_problem():
    assert {each.name for each in engines_for("cuda") if each.name.startswith("cuda.")} == {
        *PROBLEMS
    }


@pytest.mark.quick
@pytest.mark.parametrize("engine", PROBLEMS)
def test_an_engine_sums_whole_numbers_exactly(gpu, engine):
    if engine.startswith(("cuda.wgmma", "cuda.halo")) and torch.cuda.get_device_capability() != (
        9,
        0,
    ):
        pytest.skip("it needs Hopper")
    ours, theirs, *shapes = PROBLEMS[engine]
    arrays = [np.random.default_rng(0).integers(-2, 3, shape).astype("float16") for shape in shapes]
    arrays = [channels_last(x) if x.ndim == 4 else x for x in arrays]
    arrays[-1] = arrays[-1].astype("int8") if engine.endswith("narrow") else arrays[-1]
    check_exactly("cuda", ours, arrays, theirs(*map(exact, arrays)), filters={"engines": [engine]})
