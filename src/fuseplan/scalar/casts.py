"""Conversions between types. Results are held in the target's compute type."""

from typing import NamedTuple

from fuseplan.dtypes import (
    BFLOAT16,
    BOOL,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
)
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


class FloatFormat(NamedTuple):
    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.least_exponent - self.mantissa_bits)


NARROW_FLOATS = {
    FLOAT16: FloatFormat(10, -14, 65504.0),
    BFLOAT16: FloatFormat(7, -126, 255 * 2.0**120),
    E4M3: FloatFormat(3, -6, 448.0),
    E5M2: FloatFormat(2, -14, 57344.0),
    E8M0: FloatFormat(0, -127, 2.0**127),
}


def cast(x: Expr, dtype: DType) -> Expr:
    """Round to nearest even for a float type; truncate and saturate for an integer type."""
    if dtype in NARROW_FLOATS:
        return primitive(f"round_{dtype}", hold(x, dtype))
    if not dtype.is_integer or x.dtype is BOOL:
        return convert(x, dtype.compute)
    if x.dtype.is_float:
        return _float_to_integer(x, dtype)
    if dtype.bits < x.dtype.bits:
        x = clamp(x, *dtype.limits)
    elif dtype.is_unsigned:
        x = maximum(x, 0)
    return convert(x, dtype.compute)


def hold(x: Expr, dtype: DType) -> Expr:
    """Move `x` to the compute type of `dtype`, such that a later rounding to `dtype` is right."""
    if dtype not in NARROW_FLOATS or x.dtype in (FLOAT32, BOOL):
        return convert(x, dtype.compute)
    # Rounding to nearest twice can cross a tie. Rounding to odd first cannot.
    wide = convert(x, FLOAT64)
    near = convert(wide, FLOAT32)
    back = convert(near, FLOAT64)
    toward_zero = bits(near) - convert(abs(back) > abs(wide), INT32)
    return from_bits(toward_zero | convert(back.differs(wide), INT32))


def wrap(x: Expr, dtype: DType) -> Expr:
    """Bring a result back into its own type: an integer as its overflow would. FP8 is rounded at
    once, since a value that stayed wide would differ too much from one that was stored."""
    if dtype.is_fp8:
        return x if x.op == f"round_{dtype}" else cast(x, dtype)
    x, spare = convert(x, dtype.compute), dtype.compute.bits - dtype.bits
    if not dtype.is_integer or not spare:
        return x
    return x & dtype.limits[1] if dtype.is_unsigned else (x << spare) >> spare


def _float_to_integer(x: Expr, dtype: DType) -> Expr:
    low, high = dtype.limits
    x = maximum(where(isnan(x), 0, x), low)
    if dtype.bits < 32:
        return convert(minimum(x, high), INT32)
    # The greatest integer is no float, but the one after it is.
    too_large, held = x >= high + 1, dtype.compute
    return where(too_large, constant(high, held), convert(where(too_large, 0, x), held))


# For processors without narrow conversions. The bits travel at the low end of an int32.


def _encode_bfloat16(x: Expr) -> Expr:
    pattern = bits(x)
    rounded = pattern + 0x7FFF + ((pattern >> 16) & 1)
    return where(isnan(x), 0x7FC0, (rounded >> 16) & 0xFFFF)


def decode_bfloat16(pattern: Expr) -> Expr:
    return from_bits(pattern << 16)


def encode_magnitude(size: Expr, form: FloatFormat) -> Expr:
    """The exponent and mantissa of a float32 that is not negative, rounded to nearest even."""
    pattern, dropped = bits(size), 23 - form.mantissa_bits
    rebased = pattern - (126 + form.least_exponent << 23)
    normal = (rebased + ((1 << dropped - 1) - 1) + ((pattern >> dropped) & 1)) >> dropped
    # Adding this power of two makes the float32 adder round to the format's finest step.
    exponent = form.least_exponent + dropped
    subnormal = bits(size + 2.0**exponent) - (127 + exponent << 23)
    return where(size < 2.0**form.least_exponent, subnormal, normal)


def encode(x: Expr, dtype: DType) -> Expr:
    if dtype is BFLOAT16:
        return _encode_bfloat16(x)
    if dtype is E8M0:
        return _encode_e8m0(x)
    form, sign = NARROW_FLOATS[dtype], 1 << dtype.bits - 1
    # The others have infinity where 2^16 would be.
    size = minimum(abs(x), form.largest if dtype is E4M3 else 65536.0)
    magnitude = where(isnan(x), 0x7E00 if dtype is FLOAT16 else 0x7F, encode_magnitude(size, form))
    return magnitude | ((bits(x) >> 32 - dtype.bits) & sign)


def _encode_e8m0(x: Expr) -> Expr:
    """As in PyTorch: the sign is dropped, and a tie goes up."""
    pattern = bits(abs(x))
    nearest = where(pattern <= 1 << 22, 0, (pattern + (1 << 22)) >> 23)
    return where(isnan(x), 0xFF, nearest)


def decode_e8m0(pattern: Expr) -> Expr:
    is_end = pattern.equals(0) | pattern.equals(0xFF)  # 2^-127, which is subnormal, and NaN
    return from_bits(where(is_end, (pattern << 23) | 1 << 22, pattern << 23))


def decode_float16(pattern: Expr) -> Expr:
    magnitude = pattern & 0x7FFF
    normal = (magnitude << 13) + (112 << 23)
    special = (magnitude << 13) | (255 << 23)
    subnormal = bits(convert(magnitude, FLOAT32) * 2.0**-24)
    wide = where(magnitude >= 0x7C00, special, where(magnitude < 0x400, subnormal, normal))
    return from_bits(wide | ((pattern & 0x8000) << 16))
