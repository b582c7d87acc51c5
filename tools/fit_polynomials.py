"""Fit the polynomials of the elementary functions, and rewrite scalar/coefficients.py.

Run: python tools/fit_polynomials.py && ruff format
"""

from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
OUTPUT = Path(__file__).parent.parent / "src/fuseplan/scalar/coefficients.py"
ERF_LIMIT = {"FLOAT32": 4.0, "FLOAT64": 6.0}  # from here on, erf rounds to 1


def fit(function, low, high, degree, weight=lambda x: 1, first=None):
    """Nearly minimax coefficients, by reweighted least squares. `first` fixes the constant."""
    count = 4 * degree + 20
    angles = [mp.pi * (i + 0.5) / count for i in range(count)]
    points = [low + (high - low) * (1 + mp.cos(angle)) / 2 for angle in angles]
    powers = range(first is not None, degree + 1)
    rows = mp.matrix([[weight(x) * x**k for k in powers] for x in points])
    goal = mp.matrix([weight(x) * (function(x) - (first or 0)) for x in points])
    emphasis = [mp.mpf(1)] * count
    for _ in range(8):
        weighted = mp.matrix([[e * v for v in rows[i, :]] for i, e in enumerate(emphasis)]).T
        solution = mp.lu_solve(weighted * rows, weighted * goal)
        errors = [abs(error) for error in rows * solution - goal]
        emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    print(f"degree {degree}: weighted error {mp.nstr(max(errors), 3)}")
    return tuple(([] if first is None else [float(first)]) + [float(c) for c in solution])


def expm1(degree):
    return fit(lambda r: (mp.expm1(r) - r) / r**2, -0.35, 0.35, degree)


def log(degree):
    return fit(lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z, 0, 0.0295, degree)


def erf_near(degree):
    return fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, degree)


def erf_far(degree, limit):
    def tail(t):
        return mp.erfc(t + 1)

    return fit(lambda t: mp.log(tail(t)), 0, limit - 1, degree, tail)


def normal_tail_log2(degree, relative, absolute):
    """Weighted so that an error of 1 uses up GELU's allowance of relative plus absolute error."""

    def weight(a):
        size = a * mp.ncdf(-a)
        return mp.log(2) * size / (relative * size + absolute)

    found = fit(lambda a: mp.log(mp.ncdf(-a), 2), 0, 6, degree, weight, first=-1)
    assert found[-1] < 0, "the polynomial must keep falling beyond the fitted range"
    return found


def normal_tail_scaled(u):
    a = 4 * (1 + u) / (1 - u)
    return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + 1)


def in_square(function, degree):
    """An even function that is 1 at 0, over an eighth of a turn."""
    return fit(lambda z: function(mp.sqrt(z)), 0, 0.62, degree, first=1)


def parts(number, *widths):
    """Floats with so many bits each, in turn, whose sum is nearly the number."""
    found, place = [], int(mp.floor(mp.log(number, 2))) + 1
    for width in widths:
        place -= width
        found.append(float(mp.ldexp(mp.floor(mp.ldexp(number, -place)), place)))
        number -= found[-1]
    return tuple(found)


def main():
    tables = {
        "EXPM1": ("(e^r - 1 - r) / r^2 in r", expm1(5), expm1(10)),
        "LOG": ("(2 atanh(s) / s - 2) / s^2 in s^2", log(2), log(6)),
        "ERF_NEAR": ("erf(x) / x - 1 in x^2", erf_near(6), erf_near(12)),
        "ERF_FAR": (
            "log erfc(x) in x - 1",
            erf_far(6, ERF_LIMIT["FLOAT32"]),
            erf_far(17, ERF_LIMIT["FLOAT64"]),
        ),
        "ERF_LIMIT": ("where the fit above ends", *ERF_LIMIT.values()),
    }
    singles = {
        "EXP2": ("2^r in r", fit(lambda r: 2**r, -0.5, 0.5, 5, lambda r: 2**-r, first=1)),
        "SIN": ("sin(r) / r in r^2", in_square(mp.sinc, 3)),
        "COS": ("cos(r) in r^2", in_square(mp.cos, 4)),
        "HALF_PI": ("no polynomial: the parts of pi / 2", parts(mp.pi / 2, 24, 24, 24)),
        "TWO_OVER_PI": ("likewise, to beyond any float32's reach", parts(2 / mp.pi, *[27] * 7)),
        "NORMAL_TAIL_LOG2": ("log2 Phi(-a) in a", normal_tail_log2(8, 2**-20, 2**-24)),
        "NORMAL_TAIL_LOG2_ROUGH": (
            "the same, for a 16-bit result",
            normal_tail_log2(5, 2**-12, 2**-21),
        ),
        "NORMAL_TAIL_SCALED": (
            "Phi(-a) e^(a^2 / 2) (a + 1) in (a - 4) / (a + 4)",
            fit(normal_tail_scaled, -1, mp.mpf(36) / 44, 24),
        ),
    }
    lines = [
        '"""Polynomials, constant term first. Written by tools/fit_polynomials.py."""\n',
        "from fuseplan.dtypes import FLOAT32, FLOAT64",
    ]
    for name, (meaning, single, double) in tables.items():
        lines.append(f"\n# {meaning}\n{name} = {{FLOAT32: {single}, FLOAT64: {double}}}")
    for name, (meaning, values) in singles.items():
        lines.append(f"\n# {meaning}\n{name} = {values}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
