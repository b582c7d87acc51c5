"""Float32 sine, cosine and tangent, for a CPU. They need an `fma` that rounds only once."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32, FLOAT64, INT32
from fuseplan.scalar import coefficients
from fuseplan.scalar.expr import (
    Expr,
    bits,
    constant,
    convert,
    fma,
    from_bits,
    polynomial,
    primitive,
    where,
)
from fuseplan.scalar.functions import nearest

NEAR = 2.0**17  # below it, float32 finds the nearest multiple of pi / 2 well enough


class Angle(NamedTuple):
    """`quadrant` times pi / 2, modulo whole turns, plus a `rest` of at most pi / 4."""

    quadrant: Expr
    rest: Expr


def is_near(x: Expr) -> Expr:
    return abs(x) < NEAR


def near_angle(x: Expr) -> Angle:
    """Cody and Waite's reduction."""
    quadrant, count = nearest(x * (2 / math.pi))
    rest = x
    for part in coefficients.HALF_PI:
        rest = fma(count, -part, rest)
    return Angle(quadrant, rest)


def any_angle(x: Expr) -> Angle:
    """A near one is reduced as ever, so that a result does not depend on its vector's others."""
    pairs = zip(near_angle(x), _far_angle(x), strict=True)
    return Angle(*(where(is_near(x), near, far) for near, far in pairs))


def _far_angle(x: Expr) -> Angle:
    """Payne and Hanek's reduction, with no table: the parts that give whole turns add zero.
    In float64, each product is exact."""
    wide = convert(x, FLOAT64)
    count = fraction = constant(0, FLOAT64)
    for part in coefficients.TWO_OVER_PI:
        turns = wide * (part / 4)
        fraction = fma(turns - primitive("round", turns), 4, fraction)
        whole = primitive("round", fraction)
        count, fraction = count + whole, fraction - whole
    return Angle(convert(nearest(count)[0], INT32), convert(fraction * (math.pi / 2), FLOAT32))


def sin(angle: Angle) -> Expr:
    sine, cosine = _of_rest(angle.rest)
    size = where(_is_odd(angle), cosine, sine)
    return from_bits(bits(size) ^ ((angle.quadrant & 2) << 30))


def cos(angle: Angle) -> Expr:
    return sin(Angle(angle.quadrant + 1, angle.rest))


def tan(angle: Angle) -> Expr:
    sine, cosine = _of_rest(angle.rest)
    return where(_is_odd(angle), -cosine, sine) / where(_is_odd(angle), sine, cosine)


def _is_odd(angle: Angle) -> Expr:
    return (angle.quadrant & 1).differs(0)


def _of_rest(rest: Expr) -> tuple[Expr, Expr]:
    square = rest * rest
    return rest * polynomial(square, coefficients.SIN), polynomial(square, coefficients.COS)


FUNCTIONS: dict[str, Callable[[Angle], Expr]] = {"sin": sin, "cos": cos, "tan": tan}
