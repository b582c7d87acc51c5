"""The suite. Each case is written twice: with fuseplan, and with PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F

import fuseplan as fp

ACTIVATIONS = {
    None: (lambda x: x, lambda x: x),
    "relu": (fp.relu, F.relu_),
    "relu6": (fp.relu6, lambda x: F.relu6(x, inplace=True)),
    "elu": (fp.elu, F.elu_),
    "silu": (fp.silu, lambda x: F.silu(x, inplace=True)),
    "gelu": (fp.gelu, F.gelu),
    "tanh": (fp.tanh, torch.tanh_),
    "sigmoid": (fp.sigmoid, torch.sigmoid_),
}


@dataclass
class Case:
    shapes: dict[str, tuple[int, ...]]
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    dtype: torch.dtype
    operations: int = 0
    scales: dict[str, float] = field(default_factory=dict)
    derived: dict[str, Callable[[str], torch.Tensor]] = field(default_factory=dict)
    cudnn: dict[str, Any] | None = None  # what the cuDNN peer needs to build the same graph
    cupy: bool = False  # `eager` takes CuPy arrays too
    reference: Callable[..., Any] | None = None  # in place of `eager`, for the expected result
    bare: Callable[..., Any] | None = None  # `eager` without its epilogue
    allow: tuple[str, ...] = ()
    channels_last: bool = True  # of the arrays with 4 or 5 axes

    def inputs(self, device: str) -> dict[str, torch.Tensor]:
        found = {}
        for name, shape in self.shapes.items():
            values = (torch.randn(shape, device=device) * self.scales.get(name, 1)).to(self.dtype)
            if self.channels_last and len(shape) > 3:
                values = values.movedim(1, -1).contiguous().movedim(-1, 1)
            found[name] = values
        return found | {name: make(device) for name, make in self.derived.items()}


def conv(n, c, size, k, taps, activation, stride=1, groups=1, residual=False, rank=2, **options):
    geometry = {"stride": stride, "padding": taps // 2 if taps % 2 else 0, "groups": groups}
    out = (size + 2 * geometry["padding"] - taps) // stride + 1
    shapes = {"x": (n, c, *[size] * rank), "w": (k, c // groups, *[taps] * rank)}
    shapes |= {"b": (k,)} if activation else {}
    shapes |= {"z": (n, k, *[out] * rank)} if residual else {}
    fused, plain = ACTIVATIONS[activation]

    def ours(x, w, b=None, z=None):
        y = fp.conv(x, w, **geometry)
        y = y if z is None else y + z
        return fused(y if b is None else y + b.reshape(-1, *[1] * rank))

    def eager(x, w, b=None, z=None):
        y = getattr(F, f"conv{rank}d")(x, w, b, **geometry)
        return plain(y if z is None else y.add_(z))

    depth = math.prod(shapes["w"][1:])
    case = Case(shapes, ours, eager, torch.float16, 2 * n * k * out**rank * depth)
    case = replace(case, scales={"w": depth**-0.5}, **options)
    return with_cudnn(case, geometry | {"activation": activation}) if rank > 1 else case


def matmul(m, k, n, activation, row_major=False, **options):
    """With an activation there is a bias. The weights are [N, K] unless `row_major`."""
    fused, plain = ACTIVATIONS[activation]
    shapes = {"x": (m, k), "w": (k, n) if row_major else (n, k)}
    shapes |= {"b": (n,)} if activation else {}

    def ours(x, w, b=None):
        y = x @ (w if row_major else w.T)
        return fused(y if b is None else y + b)

    def eager(x, w, b=None):
        return plain(F.linear(x, w.T if row_major else w, b))

    case = Case(shapes, ours, eager, torch.float16, 2 * m * n * k, {"w": k**-0.5})
    case = replace(case, **options)
    return with_cudnn(case, {"activation": activation, "row_major": row_major})


def with_cudnn(case, options):
    return replace(case, cudnn=options) if case.dtype.itemsize == 2 else case


def blank(shape, like):
    """An operand of which a gradient op reads only the shape and the layout."""
    kind = {"dtype": like.dtype, "device": like.device}
    return torch.empty(shape, memory_format=torch.channels_last, **kind)


def conv_gradient(n, c, size, k, of):
    x, w, dy = (n, c, size, size), (k, c, 3, 3), (n, k, size, size)
    operations = 2 * math.prod(dy) * c * 9

    def backward(dy, x, w):
        wanted = [of == "data", of == "filter", False]
        results = torch.ops.aten.convolution_backward(
            dy, x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, wanted
        )
        return results[wanted.index(True)]

    if of == "data":
        return Case(
            {"dy": dy, "w": w},
            lambda dy, w: fp.conv_dgrad(dy, w, x, padding=1),
            lambda dy, w: backward(dy, blank(x, dy), w),
            torch.float16,
            operations,
            {"w": 0.05},
        )
    return Case(
        {"x": x, "dy": dy},
        lambda x, dy: fp.conv_wgrad(x, dy, w, padding=1),
        lambda x, dy: backward(dy, x, blank(w, x)),
        torch.float16,
        operations,
        {"dy": 0.01},
    )


def total(axis):
    return Case(
        {"x": (256, 256, 256)},
        lambda x: fp.sum(x, axis),
        lambda x: x.sum(axis),
        torch.float32,
        cupy=True,
    )


def pool(kind, n, dtype):
    ours, eager = getattr(fp, f"{kind}_pool"), getattr(F, f"{kind}_pool2d")
    return Case(
        {"x": (n, 64, 112, 112)}, lambda x: ours(x, 3, 2, 1), lambda x: eager(x, 3, 2, 1), dtype
    )


def pool_gradient(kind):
    shape, geometry, aten = (64, 64, 112, 112), ([3, 3], [2, 2], [1, 1]), torch.ops.aten

    def indices(device):
        return F.max_pool2d(
            pool("max", 64, torch.float16).inputs(device)["x"], *geometry, return_indices=True
        )[1]

    def spread(dy):
        ninths = torch.full((64, 1, 3, 3), 1 / 9, device=dy.device)
        return F.conv_transpose2d(dy, ninths, None, 2, 1, output_padding=1, groups=64)

    dy = {"dy": (64, 64, 56, 56)}
    if kind == "avg":
        return Case(
            dy,
            lambda dy: fp.avg_pool_backward(dy, shape, *geometry),
            lambda dy: aten.avg_pool2d_backward(dy, blank(shape, dy), *geometry, False, True, None),
            torch.float16,
            reference=spread,
        )
    return Case(
        dy,
        lambda dy, at: fp.max_pool_backward(dy, at, shape, *geometry),
        lambda dy, at: aten.max_pool2d_with_indices_backward(
            dy, blank(shape, dy), *geometry, [1, 1], False, at
        ),
        torch.float16,
        derived={"at": indices},
    )


def rows(kind, count, dtype):
    x, row = {"x": (count, 4096)}, (4096,)
    if kind == "softmax":
        return Case(x, lambda x: fp.softmax(x), lambda x: x.softmax(-1), dtype)
    if kind == "rms":
        return Case(
            x | {"s": row},
            lambda x, s: fp.rms_norm(x, s),
            lambda x, s: F.rms_norm(x, row, s, 1e-5),
            dtype,
        )
    return Case(
        x | {"s": row, "b": row},
        lambda x, s, b: fp.layer_norm(x, s, b),
        lambda x, s, b: F.layer_norm(x, row, s, b),
        dtype,
    )


SUMS = {"sum-all": total(None), "sum-0": total(0), "sum-1": total(1), "sum-2": total(2)}
GPU = {
    "conv3x3-128": conv(8, 64, 128, 32, 3, None),
    "conv3x3-128-elu": conv(8, 64, 128, 32, 3, "elu"),
    "conv3x3-128-relu6": conv(8, 64, 128, 32, 3, "relu6"),
    "conv3x3-128-add-relu": conv(8, 64, 128, 32, 3, "relu", residual=True),
    "r50-stem": conv(64, 3, 224, 64, 7, "relu", stride=2),
    "r50-3x3-56": conv(64, 64, 56, 64, 3, "relu"),
    "r50-3x3-28": conv(64, 128, 28, 128, 3, "relu"),
    "r50-3x3-14": conv(64, 256, 14, 256, 3, "relu"),
    "r50-3x3-7": conv(64, 512, 7, 512, 3, "relu"),
    "r50-3x3-s2": conv(64, 128, 56, 128, 3, "relu", stride=2),
    "r50-1x1-add": conv(64, 64, 56, 256, 1, "relu", residual=True),
    "vae-3x3-silu": conv(4, 256, 128, 256, 3, "silu"),
    "mbv2-depthwise": conv(64, 144, 56, 144, 3, "relu6", groups=144),
    "bert-gelu": matmul(4096, 768, 3072, "gelu"),
    "vit-s-gelu": matmul(25216, 384, 1536, "gelu"),
    "square-tanh": matmul(4096, 4096, 4096, "tanh"),
    "dlrm-sigmoid": matmul(8192, 1024, 1024, "sigmoid"),
    "decode-silu": matmul(16, 4096, 14336, "silu"),
    "conv3x3-128-dgrad": conv_gradient(8, 64, 128, 32, "data"),
    "conv3x3-128-wgrad": conv_gradient(8, 64, 128, 32, "filter"),
    "r50-28-dgrad": conv_gradient(64, 128, 28, 128, "data"),
    "r50-28-wgrad": conv_gradient(64, 128, 28, 128, "filter"),
    "float32-tanh": matmul(2048, 2048, 2048, "tanh", dtype=torch.float32),
    "tf32-tanh": matmul(2048, 2048, 2048, "tanh", dtype=torch.float32, allow=("tf32",)),
    "float64-tanh": matmul(2048, 2048, 2048, "tanh", dtype=torch.float64),
    **SUMS,
    "max-pool": pool("max", 64, torch.float16),
    "max-pool-backward": pool_gradient("max"),
    "avg-pool": pool("avg", 64, torch.float16),
    "avg-pool-backward": pool_gradient("avg"),
    "layer-norm": rows("layer", 16384, torch.float16),
    "rms-norm": rows("rms", 16384, torch.float16),
    "softmax": rows("softmax", 16384, torch.float16),
}
CPU = {
    "conv3x3-128-elu": conv(8, 64, 128, 32, 3, "elu", dtype=torch.float32),
    "r50-3x3-28": conv(8, 128, 28, 128, 3, "relu", dtype=torch.float32),
    "r50-1x1-56": conv(8, 256, 56, 64, 1, "relu", dtype=torch.float32),
    "bert-gelu": matmul(512, 768, 3072, "gelu", dtype=torch.float32),
    "tiny-gelu": matmul(8, 16, 32, "gelu", dtype=torch.float32),
    **SUMS,
    "max-pool": pool("max", 8, torch.float32),
    "avg-pool": pool("avg", 8, torch.float32),
    "layer-norm": rows("layer", 1024, torch.float32),
    "rms-norm": rows("rms", 1024, torch.float32),
    "softmax": rows("softmax", 1024, torch.float32),
}
