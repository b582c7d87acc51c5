"""Rotary embeddings, of tensors with dims [B, H, S, D]."""

from __future__ import annotations

import fuseplan as fp
from fuseplan.compat.cudnn.operations import Computed, Context, operation


def _turned(op: Context, x: fp.Tensor, freqs: fp.Tensor, sign: int) -> fp.Tensor:
    name, given = op.operation.name, op.operation.arguments
    half, is_odd = divmod(given["rope_dim"] or x.shape[-1], 2)
    if x.ndim != 4 or is_odd or not 0 < 2 * half <= x.shape[3]:
        raise ValueError(
            f"{name}: the input has dims {x.shape} and rope_dim is {given['rope_dim']}. It takes"
            " [B, H, S, D], and turns an even number of channels, up to D."
        )
    length, first = x.shape[2], x.shape[3] - 2 * half
    if freqs.shape[1:-1] != (1, 1) or freqs.shape[0] < length or freqs.shape[3] < half:
        raise ValueError(
            f"{name}: freqs has dims {freqs.shape}, and needs {(length, 1, 1, 2 * half)}."
        )
    angles = freqs[:length, 0, 0, :half]
    cos, sin = fp.cos(angles), sign * fp.sin(angles)
    kept, a, b = x[..., :first], x[..., first : first + half], x[..., first + half :]
    parts = [a * cos - b * sin, b * cos + a * sin]
    return fp.concatenate([kept, *parts] if first else parts, 3) * given["output_scale"]


@operation("OUT_0")
def rope(
    op: Context, input: Computed, freqs: Computed, output_scale: float = 1.0, rope_dim: int = 0
) -> fp.Tensor:
    return _turned(op, input, freqs, 1)


@operation("OUT_0")
def rope_backward(
    op: Context, dY: Computed, freqs: Computed, output_scale: float = 1.0, rope_dim: int = 0
) -> fp.Tensor:
    return _turned(op, dY, freqs, -1)
