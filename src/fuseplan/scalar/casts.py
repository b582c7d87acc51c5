"""Conversions between types. Results are held in the target's compute type."""

from fuseplan.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from fuseplan.scalar.expr import (
    Expr,
    bits,
    clamp,
    constant,
    convert,
    from_bits,
    isnan,
    maximum,
    minimum,
    primitive,
    where,
)


def cast(x: Expr, dtype: DType) -> Expr:
    """Round to nearest even for a float type; truncate and saturate for an integer type."""
    if dtype.is_half:
        return primitive(f"round_{dtype}", hold(x, dtype))
    if not dtype.is_integer or x.dtype is BOOL:
        return convert(x, dtype.compute)
    if x.dtype.is_float:
        return _float_to_integer(x, dtype)
    if dtype.bits < x.dtype.bits:
        x = clamp(x, *dtype.limits)
    return convert(x, dtype.compute)


def hold(x: Expr, dtype: DType) -> Expr:
    """Move `x` to the compute type of `dtype`, such that a later rounding to `dtype` is right."""
    if not dtype.is_half or x.dtype in (FLOAT32, BOOL):
        return convert(x, dtype.compute)
    # Rounding to nearest twice can cross a tie. Rounding to odd first cannot.
    wide = convert(x, FLOAT64)
    near = convert(wide, FLOAT32)
    back = convert(near, FLOAT64)
    toward_zero = bits(near) - convert(abs(back) > abs(wide), INT32)
    return from_bits(toward_zero | convert(back.differs(wide), INT32))


def wrap(x: Expr, dtype: DType) -> Expr:
    """Bring a result computed in 32 bits back into a narrow type, as its overflow would."""
    if dtype is INT8:
        return (x << 24) >> 24
    if dtype is UINT8:
        return x & 255
    return convert(x, dtype.compute)


def _float_to_integer(x: Expr, dtype: DType) -> Expr:
    low, high = dtype.limits
    x = maximum(where(isnan(x), 0, x), low)
    if dtype.bits == 8:
        return convert(minimum(x, high), INT32)
    # The greatest integer is no float, but the one after it is.
    too_large = x >= high + 1
    return where(too_large, constant(high, dtype), convert(where(too_large, 0, x), dtype))


# For processors without 16-bit conversions. The 16 bits travel in the low half of an int32.


def encode_bfloat16(x: Expr) -> Expr:
    pattern = bits(x)
    rounded = pattern + 0x7FFF + ((pattern >> 16) & 1)
    return where(isnan(x), 0x7FC0, (rounded >> 16) & 0xFFFF)


def decode_bfloat16(pattern: Expr) -> Expr:
    return from_bits(pattern << 16)


def encode_float16(x: Expr) -> Expr:
    size = minimum(abs(x), 65536.0)
    pattern = bits(size)
    normal = (pattern - (112 << 23) + 0xFFF + ((pattern >> 13) & 1)) >> 13
    # Adding 0.5 makes the float32 adder round to multiples of 2^-24, float16's finest step.
    subnormal = bits(size + 0.5) - (126 << 23)
    magnitude = where(isnan(x), 0x7E00, where(size < 2.0**-14, subnormal, normal))
    return magnitude | ((bits(x) >> 16) & 0x8000)


def decode_float16(pattern: Expr) -> Expr:
    magnitude = pattern & 0x7FFF
    normal = (magnitude << 13) + (112 << 23)
    special = (magnitude << 13) | (255 << 23)
    subnormal = bits(convert(magnitude, FLOAT32) * 2.0**-24)
    wide = where(magnitude >= 0x7C00, special, where(magnitude < 0x400, subnormal, normal))
    return from_bits(wide | ((pattern & 0x8000) << 16))
