"""4-bit values, two to a byte."""

from __future__ import annotations

import numpy as np

from fuseplan.dtypes import FLOAT32, INT8, INT32, UINT8, DType, DTypeLike, NumPyArray, type_name
from fuseplan.errors import suggest
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.node import Node, fail
from fuseplan.graph.ops.conversion import cast_array, rounded_array
from fuseplan.graph.ops.declare import declare
from fuseplan.graph.ops.views import concatenate
from fuseplan.scalar import casts
from fuseplan.scalar.expr import Expr, bits, clamp, fma, from_bits, isnan, minimum, where

__all__ = ["pack", "unpack"]

FP4 = "float4_e2m1fn"
E2M1 = casts.FloatFormat(1, 0, 6.0)
UNPACKED = {"int4": INT8, "uint4": UINT8, FP4: FLOAT32}
LIMITS = {"int4": (-8, 7), "uint4": (0, 15), FP4: (-6, 6)}
VALUES = {  # by code
    "int4": np.array([*range(8), *range(-8, 0)]),
    "uint4": np.arange(16),
    FP4: np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel(),
}


def _decode_nibble(byte: Expr, kind: str, shift: int, as_float: bool = False) -> Expr:
    if kind == FP4:
        # Read as normal numbers, 0 and 0.5 come out as 0.5 and 0.75.
        normal = from_bits(((byte << 22 - shift) & 7 << 22) + (126 << 23))
        subnormal = fma(normal, 2, -1)
        size = where(subnormal < normal, subnormal, normal)
        return from_bits(bits(size) | (byte << 28 - shift) & -(2**31))
    if kind == "uint4":
        return (byte >> shift) & 15
    if as_float:  # the bits count units in the mantissa of 2^23, which spares two shifts
        return from_bits((byte >> shift) & 15 ^ (150 << 23 | 8)) - (2.0**23 + 8)
    return (byte << 28 - shift) >> 28


def _encode_nibble(x: Expr, kind: str) -> Expr:
    if kind != FP4:
        return clamp(casts.cast(x, INT8), *LIMITS[kind]) & 15
    x = casts.hold(x, DType.FLOAT16)
    code = casts.encode_magnitude(minimum(abs(x), E2M1.largest), E2M1) | (bits(x) >> 28) & 8
    return where(isnan(x), 0, code)


def _codes(x: NumPyArray, kind: str) -> NumPyArray:
    if kind != FP4:
        return np.clip(cast_array(x, INT32), *LIMITS[kind]) & 15
    size = rounded_array(np.minimum(np.abs(x), E2M1.largest), E2M1)
    return np.where(np.isnan(x), 0, np.searchsorted(VALUES[FP4][:8], size) + 8 * np.signbit(x))


DECODE = declare(_decode_nibble, lambda byte, kind, shift: VALUES[kind][byte >> shift & 15])
ENCODE = declare(_encode_nibble, _codes)


def find_kind(named: object) -> str | None:
    name = type_name(named).removesuffix("_x2")
    return name if name in UNPACKED else None


def _kind(named: object) -> str:
    if kind := find_kind(named):
        return kind
    raise fail(f"unknown 4-bit kind {named!r}. {suggest(named, UNPACKED)}")


def _decoded(codes: Tensor, kind: str, shift: int = 0) -> Tensor:
    attrs, types = {"kind": kind, "shift": shift}, (codes.dtype,)
    return Tensor(
        Node(DECODE, (codes.node,), codes.shape, UNPACKED[kind], attrs, operand_types=types)
    )


def _encoded(x: Tensor, kind: str) -> Tensor:
    return Tensor(Node(ENCODE, (x.node,), x.shape, UINT8, {"kind": kind}, operand_types=(x.dtype,)))


def rounded(x: Tensor, kind: str) -> Tensor:
    """As it would be after pack and unpack."""
    return _decoded(_encoded(x, kind), kind)


@public()
def pack(x: Operand, kind: DTypeLike) -> Tensor:
    """Pairs along the last axis as uint8, low half first. `kind` is "int4", "uint4" or
    "float4_e2m1fn". Values convert as in a cast, and saturate; NaN becomes 0."""
    x, kind = tensor_of(x), _kind(kind)
    if not x.ndim or x.shape[-1] % 2:
        raise fail(f"x is {x.shape}, but its last axis must have an even count. Pad it by one.")
    return _encoded(x[..., 0::2], kind) + _encoded(x[..., 1::2], kind) * 16


@public()
def unpack(x: Operand, kind: DTypeLike) -> Tensor:
    """The two values of each byte along the last axis, low half first. "int4" gives int8, "uint4"
    uint8 and "float4_e2m1fn" float32."""
    x, kind = tensor_of(x), _kind(kind)
    if not x.ndim or x.dtype not in (UINT8, INT8):
        raise fail(f"x is {x.dtype} of shape {x.shape}. Pass its bytes, as uint8 with an axis.")
    halves = [_decoded(x[..., None], kind, shift) for shift in (0, 4)]
    return concatenate(halves, -1).reshape(*x.shape[:-1], 2 * x.shape[-1])
