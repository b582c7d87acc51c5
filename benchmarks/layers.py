"""Forward and gradient problems of real networks, beside the vendor's bare contraction.

A line of a file has a network's name, a pass, and either `matmul`: [m, k, n], or `conv`:
[n, c, h, w, filters, r, s, stride, pad_h, pad_w, dilation, groups]. Our forward pass also adds a
bias and takes a SiLU. Nothing may be fitted to the held-out layers.
"""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from cases import Case, blank

import fuseplan as fp

FILES = {"layers": "layers.jsonl", "held-out": "held_out_layers.jsonl"}
OPERANDS = {"forward": ("x", "w", "b"), "dgrad": ("dy", "w"), "wgrad": ("x", "dy")}


def conv(n, c, h, w, k, r, s, stride, pad_h, pad_w, dilation, groups):
    """The shapes by name, our function for each pass, and PyTorch's."""
    geometry = {"stride": stride, "padding": (pad_h, pad_w), "dilation": dilation, "groups": groups}
    image, weights = (n, c, h, w), (k, c // groups, r, s)
    result = F.conv2d(*(torch.empty(x, device="meta") for x in (image, weights)), **geometry).shape

    def backward(dy, x, w, which):
        wanted = [which == 0, which == 1, False]
        steps = [stride] * 2, [pad_h, pad_w], [dilation] * 2
        return torch.ops.aten.convolution_backward(
            dy, x, w, None, *steps, False, [0, 0], groups, wanted
        )[which]

    ours = {
        "forward": lambda x, w: fp.conv(x, w, **geometry),
        "dgrad": lambda dy, w: fp.conv_dgrad(dy, w, image, **geometry),
        "wgrad": lambda x, dy: fp.conv_wgrad(x, dy, weights, **geometry),
    }
    theirs = {
        "forward": lambda x, w: F.conv2d(x, w, **geometry),
        "dgrad": lambda dy, w: backward(dy, blank(image, dy), w, 0),
        "wgrad": lambda x, dy: backward(dy, x, blank(weights, x), 1),
    }
    return {"x": image, "w": weights, "b": (k, 1, 1), "dy": tuple(result)}, ours, theirs


def matmul(m, k, n):
    passes = {
        "forward": lambda x, w: x @ w.T,
        "dgrad": lambda dy, w: dy @ w,
        "wgrad": lambda x, dy: dy.T @ x,
    }
    return {"x": (m, k), "w": (n, k), "b": (n,), "dy": (m, n)}, passes, passes


def case_of(row, dtype):
    shapes, ours, theirs = conv(*row["conv"]) if "conv" in row else matmul(*row["matmul"])
    ours, theirs, depth = ours[row["pass"]], theirs[row["pass"]], math.prod(shapes["w"][1:])
    given = {name: shapes[name] for name in OPERANDS[row["pass"]]}
    sizes = dtype, 2 * math.prod(shapes["dy"]) * depth, {"w": depth**-0.5}
    if row["pass"] != "forward":
        return Case(given, ours, theirs, *sizes, bare=theirs)
    return Case(
        given,
        lambda x, w, b: fp.silu(ours(x, w) + b),
        lambda x, w, b: F.silu(theirs(x, w) + b),
        *sizes,
        bare=lambda x, w, b: theirs(x, w),
    )


def cases(suite, device):
    dtype, found = torch.bfloat16 if device == "cuda" else torch.float32, {}
    for line in (Path(__file__).parent / FILES[suite]).read_text().splitlines():
        row = json.loads(line)
        sizes = "x".join(map(str, row.get("conv") or row["matmul"]))
        found[f"{row['model'].replace('-', '_')}-{sizes}-{row['pass']}"] = case_of(row, dtype)
    return found
