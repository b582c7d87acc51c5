"""Elementary functions, within 4 units in the last place (1 for a 16-bit goal).

The polynomials come from tools/fit_polynomials.py. Three approximate primitives stand for a GPU's
special-function unit: good to about 2^-21, and free to flush subnormal numbers to zero.
Float32's exp and tanh are primitives too, since a GPU's library builds exact ones on that unit.
"""

import math
from typing import NamedTuple

from fuseplan.dtypes import BFLOAT16, FLOAT32, FLOAT64
from fuseplan.scalar import coefficients
from fuseplan.scalar.expr import (
    Expr,
    Term,
    bits,
    clamp,
    constant,
    convert,
    copysign,
    fma,
    from_bits,
    maximum,
    minimum,
    polynomial,
    primitive,
    where,
)

LOG2_E = math.log2(math.e)


class Format(NamedTuple):
    """What the approximations need to know of a float type."""

    fraction_bits: int
    bias: int
    ln2_high: float  # short enough that its product with any exponent is exact
    ln2_low: float
    exp_range: tuple[float, float]  # beyond it, even x * e^x is 0 or infinite
    sqrt_half_bits: int


FORMATS = {
    FLOAT32: Format(23, 127, 0.693145751953125, 1.4286068203094173e-06, (-110, 89), 0x3F3504F3),
    FLOAT64: Format(
        52, 1023, 0.6931471803691238, 1.9082149292705877e-10, (-754, 710), 0x3FE6A09E667F3BCD
    ),
}


def sqrt(x: Expr) -> Expr:
    return primitive("sqrt", x)


def rsqrt(x: Expr) -> Expr:
    return primitive("approximate_rsqrt", x) if x.is_rough else 1 / sqrt(x)


def exp(x: Expr, times: Expr | None = None, tail: Expr | None = None) -> Expr:
    """times * e^(x + tail). The factor joins before the result can underflow."""
    if x.is_rough and times is None:
        if x.goal is BFLOAT16:  # its range includes float32's subnormal numbers
            root = _rough_exp2(x * (LOG2_E / 2))
            return root * root
        return _rough_exp2(x * LOG2_E)
    if x.dtype is FLOAT32 and times is None and tail is None:
        return primitive("exp", x)
    return exp_by_polynomial(x, times, tail)


def exp_by_polynomial(x: Expr, times: Expr | None = None, tail: Expr | None = None) -> Expr:
    exponent, rest = _reduce(clamp(x, *FORMATS[x.dtype].exp_range), tail)
    result = rest + 1 if times is None else fma(rest, times, times)
    # Two factors reach the subnormal numbers and infinity, which one power of two cannot.
    half = exponent >> 1
    return result * _power_of_two(half) * _power_of_two(exponent - half)


def weight(x: Expr) -> Expr:
    """e^x for an x that is not far above 0, as in a softmax. A result that would be subnormal is 0,
    since products with those are slow."""
    lowest = (2 - FORMATS[x.dtype].bias) / LOG2_E
    exponent, rest = _reduce(minimum(x, -lowest))
    power = _power_of_two(exponent)
    return where(x < lowest, 0, fma(rest, power, power))


def expm1(x: Expr) -> Expr:
    if x.is_rough:
        return where(abs(x) < 0.02, x * fma(x, 0.5, 1), exp(x) - 1)
    exponent, rest = _reduce(clamp(x, -40, FORMATS[x.dtype].exp_range[1]))
    half = _power_of_two(exponent - 1)
    return where(exponent.equals(0), copysign(rest, x), fma(half, rest, half - 0.5) * 2)


def log(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - form.bias)
    pattern = bits(where(tiny, x * 2.0**64, x))

    # x = 2^exponent * (1 + f), with 1 + f between the square roots of 1/2 and of 2.
    shift = (pattern - form.sqrt_half_bits) >> form.fraction_bits
    f = from_bits(pattern - (shift << form.fraction_bits)) - 1
    exponent = convert(where(tiny, shift - 64, shift), x.dtype)

    # log(1 + f) = 2 atanh(s) = f - s * (f - s^2 P(s^2)), which keeps the leading term exact.
    s = f / (f + 2)
    square = s * s
    correction = s * (f - square * polynomial(square, coefficients.LOG[x.dtype]))
    result = fma(exponent, form.ln2_high, f - fma(exponent, -form.ln2_low, correction))

    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    total = x + 1
    lost = (x - (total - 1)) / total
    result = log(total) + where((total > 0) & (total < math.inf), lost, 0)
    return where(x.equals(0), x, result)


def tanh(x: Expr) -> Expr:
    if x.is_rough:
        far = fma(_rough_reciprocal(_rough_exp2(x * (2 * LOG2_E)) + 1), -2, 1)
        return where(abs(x) < 0.015, x, far)
    return primitive("tanh", x) if x.dtype is FLOAT32 else tanh_by_polynomial(x)


def tanh_by_polynomial(x: Expr) -> Expr:
    grown = expm1(minimum(abs(x), 20) * 2)
    return copysign(grown / (grown + 2), x)


def sigmoid(x: Expr, times: Expr | None = None) -> Expr:
    """times / (1 + e^-x), with no overflow on either side."""
    if x.is_rough:
        # A scale keeps bfloat16's smallest results clear of the flush to zero.
        shift = 16 if x.goal is BFLOAT16 else 0
        result = _rough_reciprocal(_rough_exp2(fma(x, -LOG2_E, -shift)) + 2.0**-shift)
        result = result * 2.0**-shift if shift else result
        return result if times is None else result * times
    small = exp(-abs(x))
    if times is None:
        return where(x < 0, small, 1) / (small + 1)
    # Far to the left e^x alone is subnormal or zero, while its product with `times` is not.
    low = FORMATS[x.dtype].exp_range[0]
    product = where(x < low, times * 0, exp(-abs(x), times=times))
    return where(x < 0, product, times) / (small + 1)


def erf(x: Expr) -> Expr:
    near = fma(x, polynomial(x * x, coefficients.ERF_NEAR[x.dtype]), x)
    size = minimum(abs(x), coefficients.ERF_LIMIT[x.dtype])
    far = 1 - exp(polynomial(size - 1, coefficients.ERF_FAR[x.dtype]))
    return where(abs(x) < 1, near, copysign(far, x))


def normal_tail(a: Expr, times: Term = 1) -> Expr:
    """times * Phi(-a) for 0 <= a <= 40. Below float64, the error is small only absolutely."""
    if a.dtype is FLOAT32:
        return _rough_exp2(polynomial(a, coefficients.NORMAL_TAIL_LOG2)) * times
    # The square of a's leading half is exact, so e^(-a^2/2) stays accurate far out.
    high = from_bits(bits(a) & -(1 << 27))
    scaled = polynomial((a - 4) / (a + 4), coefficients.NORMAL_TAIL_SCALED) * (times / (a + 1))
    return exp(high * high * -0.5, times=scaled, tail=(a - high) * (a + high) * -0.5)


def fast_normal_tail(a: Expr) -> Expr:
    """Phi(-a) in float32, only as accurate as GELU's own result must be."""
    fit = coefficients.NORMAL_TAIL_LOG2_ROUGH if a.is_rough else coefficients.NORMAL_TAIL_LOG2
    return _rough_exp2(polynomial(a, fit))


def exp2_by_polynomial(x: Expr) -> Expr:
    """The "approximate_exp2" primitive, for a processor with no instruction for it."""
    x = clamp(x, -127, 128)
    exponent, whole = nearest(x)
    return polynomial(x - whole, coefficients.EXP2) * _power_of_two(exponent)


def power(x: Expr, y: Expr) -> Expr:
    if not x.dtype.is_float:
        return _integer_power(x, y)
    if y.is_constant and y.value in (1, 2, 3):
        return x if y.value == 1 else x * x if y.value == 2 else x * x * x
    if y.is_constant and y.value in (0.5, -0.5, -1):
        return sqrt(x) if y.value == 0.5 else rsqrt(x) if y.value == -0.5 else 1 / x
    return primitive("pow", x, y)


def _integer_power(x: Expr, y: Expr) -> Expr:
    result, square = constant(1, x.dtype), x
    for bit in range(max(y.value, 0).bit_length() if y.is_constant else x.dtype.bits - 1):
        result = where(((y >> bit) & 1).equals(1), result * square, result)
        square = square * square
    # A negative power is a fraction, which truncates to 0 unless x is 1 or -1.
    unit = where((y & 1).equals(1), x, 1)
    return where(y < 0, where(abs(x).equals(1), unit, 0), result)


def truncated_remainder(x: Expr, y: Expr) -> Expr:
    """C's remainder, with the sign of x. An integer divided by zero gives 0."""
    if x.dtype.is_float:
        return primitive("fmod", x, y)
    return where(y.equals(0), 0, x - truncated_quotient(x, y) * y)


def truncated_quotient(x: Expr, y: Expr) -> Expr:
    """C's integer division, without its two traps: dividing by zero gives 0, and by -1 wraps."""
    traps = y.equals(0) | y.equals(-1)
    return where(traps, x * y, x / where(traps, 1, y))


def needs_floor(remainder: Expr, y: Expr) -> Expr:
    """Whether truncating a quotient moved it up: the remainder's sign is not the divisor's."""
    return remainder.differs(0) & (remainder < 0).differs(y < 0)


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _reduce(x: Expr, tail: Expr | None = None) -> tuple[Expr, Expr]:
    """n and e^r - 1, where x + tail = n ln 2 + r."""
    form = FORMATS[x.dtype]
    exponent, whole = nearest(x * LOG2_E)
    r = fma(whole, -form.ln2_low, fma(whole, -form.ln2_high, x))
    r = r if tail is None else r + tail
    return exponent, fma(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)


def nearest(x: Expr) -> tuple[Expr, Expr]:
    """The nearest whole number, as an integer and as a float. The adder does the rounding."""
    magic = constant(1.5 * 2 ** FORMATS[x.dtype].fraction_bits, x.dtype)
    shifted = x + magic
    return bits(shifted) - bits(magic), shifted - magic


def _power_of_two(exponent: Expr) -> Expr:
    form = FORMATS[FLOAT32 if exponent.dtype.bits == 32 else FLOAT64]
    return from_bits((exponent + form.bias) << form.fraction_bits)


def _rough_exp2(x: Expr) -> Expr:
    return primitive("approximate_exp2", x)


def moderate_quotient(x: Expr, y: Expr) -> Expr:
    """x / y, for a y near 1. An exact division would take a branch on a GPU."""
    return x * _rough_reciprocal(y) if y.is_rough else x / y


def _rough_reciprocal(x: Expr) -> Expr:
    return primitive("approximate_reciprocal", x)
