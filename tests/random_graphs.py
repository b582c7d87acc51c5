"""Draws random graphs, each with its results from PyTorch in float64 and a bound on their error.

Inputs are small multiples of 1/4, so that many values are exact. An inexact value carries
*shadows*: copies that were disturbed by one rounding at each step. How far they drift is the bound.
Ops with jumps, such as floor and argmax, are applied only to exact values.
"""

import math
import random
from typing import NamedTuple

import attention_reference
import numpy as np
import torch
import torch.nn.functional as F
from support import EPSILON, FLOATS, numpy_type

import fuseplan as fp

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 8, 9, 16, 16, 17, 24, 32, 33, 64, 65, 130)
MOST_ELEMENTS = 60_000
SHADOWS = 3

SMOOTH = [
    (fp.tanh, torch.tanh),
    (fp.sigmoid, torch.sigmoid),
    (fp.gelu, F.gelu),
    (fp.elu, F.elu),
    (fp.silu, F.silu),
    (fp.erf, torch.erf),
    (fp.sin, torch.sin),
    (fp.softplus, lambda x: F.softplus(x, threshold=100)),
    (lambda x: fp.log1p(abs(x)), lambda x: torch.log1p(abs(x))),
    (lambda x: fp.rsqrt(x * x + 1), lambda x: torch.rsqrt(x * x + 1)),
]
PLAIN = [(fp.relu, F.relu), (fp.abs, torch.abs), (lambda x: x * 2,) * 2, (lambda x: 1 - x,) * 2]
BINARY = [
    (fp.add, torch.add),
    (fp.subtract, torch.sub),
    (fp.multiply, torch.mul),
    (fp.maximum, torch.maximum),
]
CONVS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class Value(NamedTuple):
    tensor: fp.Tensor
    data: torch.Tensor  # float64, whatever the tensor's type
    shadows: list | None = None

    @property
    def shape(self):
        return self.tensor.shape


class Unsuitable(Exception):
    """This op makes no sense for the value drawn; draw again."""


def require(condition):
    if not condition:
        raise Unsuitable


def gradient(function, shape, dy):
    x = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x), x, dy)[0]


class Drawing:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.graph, self.inputs = fp.Graph(), {}
        self.dtype = self.random.choice(
            [*FLOATS, "float16", "float32", "int8", "int32", "uint8", "int64"]
        )
        shape = self.random.choices(SIZES, k=self.random.choice([1, 2, 2, 3, 3, 4, 4, 4, 5]))
        while math.prod(shape) > MOST_ELEMENTS // 4:
            shape[shape.index(max(shape))] //= 2
        if self.random.random() < 0.02:
            shape[0] = 0
        self.values = [self.fresh(shape)]
        self.contractions, self.is_narrow = 0, seed % 6 == 5
        self.grow(self.random.randint(1, 7))

        earlier = self.random.sample(
            self.values, min(len(self.values), self.random.choice([0, 0, 1, 2]))
        )
        self.expected = {}
        for number, value in enumerate([self.values[-1], *earlier]):
            memory = self.memory(value.shape, value.tensor.dtype, is_output=True)
            self.graph.output(f"y{number}", value.tensor, **memory if self.chance(0.4) else {})
            self.expected[f"y{number}"] = value

    def chance(self, probability):
        return self.random.random() < probability

    def grow(self, steps):
        kinds = [
            self.unary,
            self.binary,
            self.binary,
            self.select,
            self.convert,
            self.view,
            self.view,
        ]
        kinds += [self.assemble, self.reduce, self.normalize, self.pool, self.matmul, self.conv]
        kinds += [self.attend, self.index, self.order]
        kinds += [self.through_fp8, self.quantized, self.grouped] * 4 * self.is_narrow
        wanted = len(self.values) + steps
        for _ in range(100):
            x = self.values[-1] if self.chance(0.7) else self.random.choice(self.values)
            declared = set(self.inputs)
            try:
                self.values.append(self.random.choice(kinds)(x))
            except Unsuitable:
                for name in set(self.inputs) - declared:
                    self.graph.inputs.pop(name, None), self.graph.scalars.pop(name, None)
                    del self.inputs[name]
            if len(self.values) == wanted:
                return

    def memory(self, shape, dtype, is_output=False):
        """Any order of axes, with gaps, reversals, repeats and poor alignment now and then."""
        order = list(range(len(shape)))
        if self.chance(0.4) and len(shape) > 2:
            order = [0, *order[2:], 1]
        elif self.chance(0.3):
            self.random.shuffle(order)
        is_odd = self.chance(0.25)
        strides, step = [0] * len(shape), self.random.choice([1, 1, 2]) if is_odd else 1
        for axis in reversed(order):
            strides[axis] = step * (-1 if is_odd and self.chance(0.2) else 1)
            step = step * max(shape[axis], 1) + (self.random.choice([0, 1, 8]) if is_odd else 0)
            if is_odd and not is_output and self.chance(0.1):
                strides[axis] = 0
        size = numpy_type(dtype).itemsize
        return {"strides": strides, "alignment": size if self.chance(0.15) else 16}

    def fresh(self, shape, dtype=None):
        dtype = str(dtype or self.dtype)
        require(math.prod(shape) <= MOST_ELEMENTS)
        memory = self.memory(shape, dtype)
        distinct = [
            size if stride else 1 for size, stride in zip(shape, memory["strides"], strict=True)
        ]
        data = self.numbers.integers(0 if dtype == "uint8" else -4, 5, distinct) / (
            4 if dtype in FLOATS else 1
        )
        data = np.broadcast_to(data, shape).copy()
        name = f"x{len(self.inputs)}"
        self.inputs[name] = data.astype(numpy_type(dtype))
        return Value(self.graph.input(name, shape, dtype, **memory), torch.from_numpy(data))

    def partner(self, x):
        """A value that broadcasts with x: an earlier one if possible, which makes diamonds."""
        fitting = [v for v in self.values if v.shape and len(v.shape) == len(x.shape)]
        fitting = [
            v
            for v in fitting
            if all(a == b or 1 in (a, b) for a, b in zip(v.shape, x.shape, strict=True))
        ]
        if fitting and self.chance(0.5):
            return self.random.choice(fitting)
        if self.chance(0.1):
            name = f"x{len(self.inputs)}"
            self.inputs[name] = 0.75
            return Value(self.graph.scalar(name), torch.tensor(0.75, dtype=torch.float64))
        shape = [size if self.chance(0.6) else 1 for size in x.shape]
        return self.fresh(
            shape[self.random.choice([0, 0, 1]) :],
            self.random.choice(FLOATS) if self.chance(0.1) else None,
        )

    def apply(self, ours, theirs, *operands, smooth=False):
        """`smooth` marks an op that rounds even when its result happens to be representable."""
        tensor = ours(*(value.tensor for value in operands))
        data = theirs(*(value.data for value in operands)).double()
        require(data.numel() <= MOST_ELEMENTS and bool((data.abs() < 2000).all()))
        dtype = str(tensor.dtype)
        fits = (
            data.numpy()
            .astype(np.int64 if dtype not in FLOATS else np.float64)
            .astype(numpy_type(dtype))
            == data.numpy()
        ).all()
        if dtype not in FLOATS:
            require(fits and not any(value.shadows for value in operands))
        if fits and not smooth and not any(value.shadows for value in operands):
            return Value(tensor, data)
        # Sums and the allowance of GELU lose in absolute terms, hence the second part.
        floor = (
            8
            * EPSILON["float64" if dtype == "float64" else "float32"]
            * (1 + data.abs().max() if data.numel() else 1)
        )
        shadows = []
        for i in range(SHADOWS):
            moved = theirs(*(v.shadows[i] if v.shadows else v.data for v in operands))
            sign = (
                torch.from_numpy(np.asarray(self.numbers.choice([-1.0, 1.0], data.shape)))
                if i
                else 1.0
            )
            shadows.append(moved + sign * (moved.abs() * EPSILON[dtype] + floor))
        return Value(tensor, data, shadows)

    def axes(self, x):
        require(x.shape)
        return tuple(
            sorted(self.random.sample(range(len(x.shape)), self.random.randint(1, len(x.shape))))
        )

    def unary(self, x):
        smooth = self.chance(0.6)
        return self.apply(*self.random.choice(SMOOTH if smooth else PLAIN), x, smooth=smooth)

    def binary(self, x):
        operands = [x, self.partner(x)]
        self.random.shuffle(operands)
        return self.apply(*self.random.choice(BINARY), *operands)

    def select(self, x):
        y = self.partner(x)
        require(not x.shadows and not y.shadows)
        return self.apply(
            lambda a, b: fp.where(a > b, a, fp.floor(b)),
            lambda a, b: torch.where(a > b, a, b.floor()),
            x,
            y,
        )

    def convert(self, x):
        dtype = self.random.choice([*FLOATS, "int32", "int8"])
        return self.apply(
            lambda a: fp.cast(a, dtype), lambda a: a if dtype in FLOATS else a.trunc(), x
        )

    def view(self, x):
        require(x.shape and 0 not in x.shape)
        rank, kind = (
            len(x.shape),
            self.random.choice(["slice", "transpose", "reshape", "broadcast"]),
        )
        if kind == "slice":
            steps = self.random.choices([1, 1, 1, 2, -1], k=rank)
            index = tuple(
                slice(self.random.randrange(n) if self.chance(0.4) else None, None, s)
                for n, s in zip(x.shape, steps, strict=True)
            )
            return self.apply(
                lambda a: a[index], lambda a: torch.from_numpy(a.numpy()[index].copy()), x
            )
        if kind == "transpose":
            order = self.random.sample(range(rank), rank)
            return self.apply(lambda a: fp.transpose(a, order), lambda a: a.permute(order), x)
        if kind == "broadcast":
            shape = [2] * (rank < 5 and self.chance(0.3)) + [3 if n == 1 else n for n in x.shape]
            return self.apply(lambda a: fp.broadcast_to(a, shape), lambda a: a.expand(shape), x)
        shape, left = [], math.prod(x.shape)
        for _ in range(self.random.randint(0, 3)):
            shape.append(
                self.random.choice([d for d in range(1, min(left, 64) + 1) if left % d == 0])
            )
            left //= shape[-1]
        shape.insert(self.random.randint(0, len(shape)), left)
        return self.apply(lambda a: a.reshape(shape), lambda a: a.reshape(shape), x)

    def assemble(self, x):
        require(x.shape)
        rank, kind = len(x.shape), self.random.choice(["concatenate", "pad", "upsample"])
        if kind == "concatenate":
            axis = self.random.randrange(rank)
            other = self.fresh(
                [self.random.choice([1, 8]) if a == axis else n for a, n in enumerate(x.shape)]
            )
            parts = self.random.choice([[x, other], [other, x], [x, other, x]])
            return self.apply(
                lambda *p: fp.concatenate(p, axis), lambda *p: torch.cat(p, axis), *parts
            )
        if kind == "pad":
            widths = [self.random.choice([(0, 0), (0, 0), (1, 1), (0, 2), (3, 0)]) for _ in x.shape]
            flat = [n for pair in reversed(widths) for n in pair]
            return self.apply(lambda a: fp.pad(a, widths, 2), lambda a: F.pad(a, flat, value=2), x)
        require(3 <= rank <= 5 and 0 not in x.shape)
        scale = self.random.choices([1, 2, 3], k=rank - 2)
        return self.apply(
            lambda a: fp.upsample(a, scale), lambda a: F.interpolate(a, scale_factor=scale), x
        )

    def index(self, x):
        require(x.shape and 0 not in x.shape and x.tensor.dtype != "bool")
        places = self.numbers.integers(-x.shape[0], x.shape[0], self.random.choice(SIZES)).tolist()
        if self.chance(0.5):
            return self.apply(lambda a: a[places], lambda a: a[places], x)
        values = self.fresh((len(places), *x.shape[1:]), x.tensor.dtype)
        at = (torch.tensor(places),)
        return self.apply(
            lambda a, b: a.at[places].add(b), lambda a, b: a.index_put(at, b, True), x, values
        )

    def order(self, x):
        require(x.shape)
        axis = self.random.randrange(len(x.shape))
        if self.chance(0.5):
            return self.apply(lambda a: fp.cumsum(a, axis), lambda a: a.cumsum(axis), x)
        return self.apply(lambda a: fp.sort(a, axis), lambda a: a.sort(axis)[0], x)

    def reduce(self, x):
        axes, keep = self.axes(x), self.chance(0.6)
        name = self.random.choice(["sum", "sum", "mean", "max", "min", "var", "norm", "argmax"])
        require(name == "sum" or 0 not in x.shape)
        theirs = {
            "max": lambda a: a.amax(axes, keep),
            "min": lambda a: a.amin(axes, keep),
            "var": lambda a: a.var(axes, correction=0, keepdim=keep),
            "norm": lambda a: torch.linalg.vector_norm(a, 2, axes, keep),
            "argmax": lambda a: a.argmax(axes[0], keep),
        }.get(name, lambda a: getattr(a, name)(axes, keep))
        axis = axes[0] if name == "argmax" else axes
        smooth = name in ("mean", "var", "norm")
        return self.apply(
            lambda a: getattr(fp, name)(a, axis=axis, keepdims=keep), theirs, x, smooth=smooth
        )

    def normalize(self, x):
        axes = self.axes(x)
        require(0 not in x.shape)
        if self.chance(0.5):
            return self.apply(
                lambda a: fp.softmax(a, axes[-1]), lambda a: a.softmax(axes[-1]), x, smooth=True
            )

        def theirs(a):
            return (a - a.mean(axes, True)) / (a.var(axes, correction=0, keepdim=True) + 0.5).sqrt()

        return self.apply(lambda a: fp.layer_norm(a, eps=0.5, axis=axes), theirs, x, smooth=True)

    def pool(self, x):
        require(3 <= len(x.shape) <= 5 and 0 not in x.shape)
        rank = len(x.shape) - 2
        window = [self.random.randint(1, min(n, 4)) for n in x.shape[2:]]
        geometry = (
            window,
            self.random.choices([1, 2, 3], k=rank),
            [self.random.randint(0, w // 2) for w in window],
        )
        ceil, counts = self.chance(0.3), self.chance(0.5)

        def average(a):
            return getattr(F, f"avg_pool{rank}d")(a, *geometry, ceil, counts)

        def largest(a):
            return getattr(F, f"max_pool{rank}d")(a, *geometry, 1, ceil, True)

        kind = self.random.choice(["max", "avg", "max_backward", "avg_backward"])
        if kind == "max":
            return self.apply(
                lambda a: fp.max_pool(a, *geometry, 1, ceil), lambda a: largest(a)[0], x
            )
        if kind == "avg":
            return self.apply(
                lambda a: fp.avg_pool(a, *geometry, ceil, counts), average, x, smooth=True
            )
        dy = self.fresh(average(x.data).shape)
        if kind == "avg_backward":
            return self.apply(
                lambda d: fp.avg_pool_backward(d, x.shape, *geometry, ceil, counts),
                lambda d: gradient(average, x.shape, d),
                dy,
                smooth=True,
            )
        require(not x.shadows)

        def ours(a, d):
            indices = fp.max_pool(a, *geometry, 1, ceil, return_indices=True)[1]
            return fp.max_pool_backward(d, indices, x.shape, *geometry, 1, ceil)

        return self.apply(
            ours, lambda a, d: gradient(lambda z: largest(z + a)[0], x.shape, d), x, dy
        )

    def contract(self, ours, theirs, *operands):
        """Each one multiplies the candidates to try, so a graph gets few."""
        require(self.contractions < 1 + self.chance(0.1))
        is_wide = operands[0].tensor.dtype.is_half and self.chance(0.3)
        dtype = "float32" if is_wide else None
        value = self.apply(lambda a, b: ours(a, b, dtype), theirs, *operands)
        self.contractions += 1
        return value

    def matmul(self, x):
        require(x.shape)
        batch = [n if self.chance(0.7) else 1 for n in x.shape[:-2]] if self.chance(0.5) else []
        other = self.fresh([*batch, x.shape[-1], self.random.choice(SIZES)], x.tensor.dtype)
        return self.contract(fp.matmul, torch.matmul, x, other)

    def through_fp8(self, x):
        require(not x.shadows and (x.data.abs() < 448).all())
        narrow, dtype = self.random.choice(["float8_e4m3fn", "float8_e5m2"]), x.tensor.dtype
        require(dtype.is_float)
        return self.apply(
            lambda a: fp.cast(fp.cast(a, narrow), dtype), lambda a: a.to(getattr(torch, narrow)), x
        )

    def dequantized(self, shape, dtype):
        """Weights of 4 bits or of 8, with scales by blocks that may be ragged."""
        block = [self.random.choice([1, 2, 8, 16, n]) for n in shape[-2:]]
        counts = [-(-n // size) for n, size in zip(shape[-2:], block, strict=True)]
        is_packed = shape[-1] % 2 == 0 and self.chance(0.7)
        stored = self.fresh([*shape[:-1], shape[-1] // (1 + is_packed)], "int8")

        def ours(w, scales):
            return fp.dequantize(
                fp.unpack(w, "int4") if is_packed else w, scales, block, None, dtype
            )

        def theirs(w, scales):
            w = torch.stack([(w + 8) % 16 - 8, w // 16], -1).reshape(shape) if is_packed else w
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            return w * scales[..., : shape[-2], : shape[-1]]

        return self.apply(ours, theirs, stored, self.fresh([*shape[:-2], *counts], dtype))

    def weights(self, lead, x):
        require(x.shape and 0 not in x.shape and x.tensor.dtype.is_float)
        k, n, dtype = x.shape[-1], self.random.choice(SIZES), x.tensor.dtype
        if self.chance(0.5):
            return self.dequantized([*lead, k, n], dtype)
        return self.apply(lambda w: w.mT, lambda w: w.mT, self.dequantized([*lead, n, k], dtype))

    def quantized(self, x):
        return self.contract(fp.matmul, torch.matmul, x, self.weights([], x))

    def grouped(self, x):
        require(len(x.shape) == 2)
        groups, rows = self.random.choice([1, 2, 5]), torch.arange(x.shape[0])[:, None]
        steps = self.fresh([groups], "int32")  # the ends may fall, or pass the rows
        scale = max(1, x.shape[0] // 3)
        owners = (steps.data.cummax(0)[0] * scale <= rows).sum(1)
        is_own = (owners == torch.arange(groups)[:, None]).double()
        ends = steps.tensor * scale
        if self.chance(0.3):
            return self.contract(
                lambda a, dy, t: fp.grouped_matmul_wgrad(a, dy, ends, t),
                lambda a, dy: torch.einsum("gm,mk,mn->gkn", is_own, a, dy),
                *(x, self.fresh([x.shape[0], self.random.choice(SIZES)], x.tensor.dtype)),
            )
        plain = self.fresh([groups, x.shape[1], 9], x.tensor.dtype) if self.chance(0.5) else None
        return self.contract(
            lambda a, w, t: fp.grouped_matmul(a, w, ends, t),
            lambda a, w: torch.einsum("gm,mk,gkn->mn", is_own, a, w),
            *(x, plain or self.weights([groups], x)),
        )

    def attend(self, x):
        require(len(x.shape) == 4 and 0 not in x.shape and x.tensor.dtype.is_float)
        require(self.contractions < 1 and x.data.abs().max() < 4)
        batch, heads, _, size = x.shape
        lead = batch, self.random.choice([1, heads]), self.random.choice(SIZES)
        k, v = (self.fresh([*lead, n], x.tensor.dtype) for n in (size, self.random.choice(SIZES)))
        options = {
            "causal": self.random.choice([False, True, "bottom_right"]),
            "window": self.random.choice([None, None, (3, None), (20, 2)]),
        }
        self.contractions += 1
        # Each probability is rounded, so the error follows the largest value and not the result.
        y = self.apply(
            lambda *qkv: fp.attention(*qkv, **options),
            lambda *qkv: attention_reference.attention(*qkv, **options)[0],
            *(x, k, v),
            smooth=True,
        )
        error = EPSILON[str(x.tensor.dtype)]
        return y._replace(shadows=[each + error * (each - y.data).sign() for each in y.shadows])

    def conv(self, x):
        require(3 <= len(x.shape) <= 5 and 0 not in x.shape)
        rank, channels = len(x.shape) - 2, x.shape[1]
        groups = self.random.choice([1, 1, 1, channels, 2 - channels % 2])
        stride, dilation = (self.random.choices([1, 1, 1, 2, 3], k=rank) for _ in range(2))
        padding = [
            self.random.choice([(0, 0), (1, 1), (1, 1), (0, 2), (2, 1)]) for _ in range(rank)
        ]
        window = self.random.choices([1, 2, 3, 3], k=rank)
        require(
            all(
                n + sum(p) > (w - 1) * d
                for n, p, w, d in zip(x.shape[2:], padding, window, dilation, strict=True)
            )
        )
        filters = (
            self.random.choice(SIZES) if groups == 1 else groups * self.random.choice([1, 1, 2, 8])
        )
        w = self.fresh([filters, channels // groups, *window], x.tensor.dtype)
        geometry = (stride, padding, dilation, groups)

        def forward(a, b):
            return CONVS[rank](
                F.pad(a, [n for pair in reversed(padding) for n in pair]),
                b,
                None,
                stride,
                0,
                dilation,
                groups,
            )

        kind = self.random.choice(["forward", "forward", "data", "filter"])
        if kind == "forward":
            return self.contract(lambda a, b, t: fp.conv(a, b, *geometry, t), forward, x, w)
        dy = self.fresh(forward(x.data, w.data).shape, x.tensor.dtype)
        if kind == "data":
            return self.contract(
                lambda d, b, t: fp.conv_dgrad(d, b, x.shape, *geometry, t),
                lambda d, b: gradient(lambda a: forward(a, b), x.shape, d),
                dy,
                w,
            )
        return self.contract(
            lambda a, d, t: fp.conv_wgrad(a, d, w.shape, *geometry, t),
            lambda a, d: gradient(lambda b: forward(a, b), w.shape, d),
            x,
            dy,
        )


def bound(value):
    if not value.shadows or not value.data.numel():
        return 0.0
    return 4 * max(float((shadow - value.data).abs().max()) for shadow in value.shadows)
