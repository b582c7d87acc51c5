"""Random cudnn-frontend graphs: each tensor is rounded to its own type, and to no narrower one.

The values are integers that float32 adds exactly, so every bit of a result is known.
"""

import random

import torch
import torch.nn.functional as F
from cudnn_programs import BRAIN, FLOAT, HALF, SAME, Case

import fuseplan.compat.cudnn as cudnn

TYPES = [HALF, BRAIN, FLOAT, FLOAT, FLOAT]
GREATEST = 2**15  # so that float16 holds it, and float32 a sum of 2^9 of them
SIZES = [3, 8, 16, 24]


class Chain:
    """Each step takes a tensor and its values, and returns the next."""

    def __init__(self, case, seed):
        self.case, self.graph, self.random = case, case.graph, random.Random(seed)
        self.narrow = self.random.choice([HALF, BRAIN])

    def fresh(self, shape, greatest=3):
        values = torch.randint(-greatest, greatest + 1, shape, generator=self.case.random)
        return self.case.given(values, self.narrow)

    def unary(self, x, values):
        name = self.random.choice(["relu", "neg", "abs"])
        return getattr(self.graph, name)(x), getattr(torch, name)(values)

    def binary(self, x, values):
        name = self.random.choice(["add", "sub", "mul", "max"])
        y, other = self.fresh([self.random.choice([1, size]) for size in values.shape])
        return getattr(self.graph, name)(x, y), getattr(torch, name)(values, other)

    def matmul(self, x, values):
        b, right = self.fresh([1, 1, values.shape[3], self.random.choice(SIZES)])
        return self.graph.matmul(x, b), values @ right

    def conv(self, x, values):
        w, weight = self.fresh([self.random.choice(SIZES), values.shape[1], 3, 3])
        return self.graph.conv_fprop(x, w, **SAME), F.conv2d(values, weight, padding=1)

    def dgrad(self, x, values):
        w, weight = self.fresh([values.shape[1], self.random.choice(SIZES), 3, 3])
        return self.graph.conv_dgrad(x, w, **SAME), F.conv_transpose2d(values, weight, padding=1)

    def reduction(self, x, values):
        mode, function = self.random.choice([("ADD", torch.sum), ("MAX", torch.amax)])
        expected = function(values, self.random.randrange(4), keepdim=True)
        return self.graph.reduction(x, cudnn.reduction_mode[mode]), expected

    def transpose(self, x, values):
        order = self.random.sample(range(4), 4)
        return self.graph.transpose(x, order), values.permute(order)

    def slice(self, x, values):
        steps = [slice(None, None, self.random.choice([1, 2])) for _ in range(4)]
        return self.graph.slice(x, steps), values[tuple(steps)]


STEPS = ["unary", "binary", "matmul", "conv", "dgrad", "reduction", "transpose", "slice"]


def test_a_chain_is_rounded_as_it_is_declared(device, graph_seed, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    case = Case(cudnn, device)
    chain = Chain(case, graph_seed)
    draw = chain.random
    x, values = chain.fresh([2, *draw.choices(SIZES, k=3)], greatest=250)

    for step in draw.choices(STEPS, k=5):
        y, exact = getattr(chain, step)(x, values)
        y.set_dim(exact.shape)
        dtype = draw.choice(TYPES) if exact.abs().max() <= GREATEST else FLOAT
        x, values = y.set_data_type(dtype), exact.to(dtype).double()
        if draw.random() < 0.2:
            case.output(x, values, dtype)
        if values.abs().max() > GREATEST // 2:
            break
    case.output(x, values, dtype)

    for result, expected in case.run():
        assert torch.equal(result.double(), expected)
