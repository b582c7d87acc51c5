"""Narrow operands that are small multiples of powers of two, so that sums of them are exact."""

import numpy as np
from support import normal, numpy_type

import fuseplan as fp

FP4, E4M3, E5M2 = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"


def small(shape, dtype="float32", seed=0):
    return normal(shape, seed=seed, scale=2).round().clip(-4, 4).astype(numpy_type(dtype))


def scales_for(shape, block, dtype="float32"):
    """And the scale of each element."""
    counts = (*shape[:-2], *(-(-n // b) for n, b in zip(shape[-2:], block, strict=True)))
    scales = 2.0 ** np.random.default_rng(1).integers(-2, 1, counts)
    spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
    return scales.astype(numpy_type(dtype)), spread


def weights(shape, kind):
    """As they are stored, and their values."""
    if kind not in ("int4", "uint4", FP4):
        return small(shape, kind, seed=1), small(shape, seed=1).astype(float)
    codes = np.random.default_rng(2).integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, codes.view(numpy_type(kind)).astype(float)


def unpacked(stored, kind):
    return fp.unpack(stored, kind) if stored.dtype == "uint8" else stored
