"""Each pointwise op to its promised accuracy, in every float type, and the rules of types."""

import math

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    assert_within,
    check,
    check_exactly,
    each_result,
    exact,
    hard_angles,
    normal,
    numpy_type,
    rounding,
    trace,
)

import fuseplan as fp

SPECIAL = [0.0, -0.0, 1.0, -1.0, 6.0, math.inf, -math.inf, math.nan]
GELU_ALLOWANCE = 2.0**-21

FUNCTIONS = {  # in PyTorch, and in mpmath
    "exp": (torch.exp, mpmath.exp),
    "expm1": (torch.expm1, mpmath.expm1),
    "log": (torch.log, mpmath.log),
    "log1p": (torch.log1p, mpmath.log1p),
    "erf": (torch.erf, mpmath.erf),
    "sqrt": (torch.sqrt, mpmath.sqrt),
    "rsqrt": (torch.rsqrt, lambda x: 1 / mpmath.sqrt(x)),
    "sin": (torch.sin, mpmath.sin),
    "cos": (torch.cos, mpmath.cos),
    "tan": (torch.tan, mpmath.tan),
    "tanh": (torch.tanh, mpmath.tanh),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
    "silu": (F.silu, lambda x: x / (1 + mpmath.exp(-x))),
    "elu": (F.elu, lambda x: x if x > 0 else mpmath.expm1(x)),
    "softplus": (lambda x: F.softplus(x, threshold=50), lambda x: mpmath.log1p(mpmath.exp(x))),
    "gelu": (
        lambda x: x.clamp(min=-50) * torch.erfc(-x / math.sqrt(2)) / 2,
        lambda x: x * mpmath.ncdf(x),
    ),
}


def samples(dtype, count=60_000):
    """Every 16-bit value; or else values of every size, and many of ordinary size."""
    if dtype in ("float16", "bfloat16"):
        return np.arange(2**16, dtype=np.uint16).view(numpy_type(dtype))
    numbers = np.random.default_rng(0)
    patterns = numbers.integers(0, 256, count // 3 * numpy_type(dtype).itemsize, np.uint8).view(
        dtype
    )
    reach = 120 if dtype == "float32" else 760
    ordinary = [
        numbers.normal(0, 2, count // 3),
        numbers.uniform(-reach, reach, count // 6),
        numbers.uniform(-40, 40, count // 6),
    ]
    return np.concatenate([patterns, np.concatenate([*ordinary, SPECIAL]).astype(dtype)])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(device, name, dtype):
    x = samples(dtype)
    expected = FUNCTIONS[name][0](exact(x))
    check(
        device,
        getattr(fp, name),
        (x,),
        expected,
        GELU_ALLOWANCE * (name == "gelu"),
        ulps=4 if dtype == "float32" else 1,
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_accuracy(device, name):
    x = samples("float64", count=2400)
    expected = FUNCTIONS[name][0](exact(x)).numpy()
    with mpmath.workprec(100):
        for i in np.flatnonzero(np.isfinite(expected) & (abs(x) < 1000) & (x != 0)):
            expected[i] = float(FUNCTIONS[name][1](mpmath.mpf(x[i])))
    check(device, getattr(fp, name), (x,), expected, ulps=4)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_of_any_size(device, name):
    x = hard_angles()
    check(device, getattr(fp, name), (x,), getattr(np, name)(x.astype(np.float64)), ulps=4)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_an_angle_is_not_swayed_by_its_neighbours(name):
    x, function = normal((4000,), scale=1000), fp.fuse(getattr(fp, name))
    mixed = np.stack([x, np.full_like(x, 1e30)], axis=1)
    assert (function(mixed)[:, 0] == function(x)).all()


def tanh_gelu(x, approximate):
    """PyTorch's own adds 1 to a tanh, which cancels on the left even in float64."""
    return x * F.logsigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).exp()


ACTIVATIONS = {
    "relu": (F.relu, {}),
    "relu6": (F.relu6, {}),
    "leaky_relu": (F.leaky_relu, {}),
    "elu": (F.elu, {}),
    "gelu": (F.gelu, {}),
    "gelu tanh": (tanh_gelu, {"approximate": "tanh"}),
    "silu": (F.silu, {}),
    "tanh": (torch.tanh, {}),
    "sigmoid": (torch.sigmoid, {}),
    "softplus": (lambda x: F.softplus(x, threshold=500), {}),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", ACTIVATIONS)
def test_activation_and_its_derivative(device, case, dtype):
    (theirs, options), name = ACTIVATIONS[case], case.split()[0]
    x = np.concatenate([np.linspace(-12, 12, 4001), [-100, 0, 6, 100]]).astype(numpy_type(dtype))
    leaf = exact(x).requires_grad_()
    y = theirs(leaf, **options)
    expected = (y.detach(), torch.autograd.grad(y, leaf, torch.ones_like(y))[0])

    def ours(x, dy):
        return getattr(fp, name)(x, **options), getattr(fp, f"{name}_backward")(dy, x, **options)

    slack = 2.0**-48 if dtype == "float64" else GELU_ALLOWANCE
    check(
        device,
        ours,
        (x, np.ones_like(x)),
        expected,
        slack,
        ulps=1 if "16" in dtype else 4,
        kernels=1,
    )


OPERATORS = [
    "a + b",
    "a - b",
    "a * b",
    "a // b",
    "a % b",
    "-a",
    "abs(a)",
    "a < b",
    "a <= b",
    "a > b",
    "a >= b",
    "a == b",
    "a != b",
]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int32", "int64"])
def test_operators_match_numpy(device, dtype):
    values = (
        [*SPECIAL, 2.5, -2.5, 3.5, 7, -0.3]
        if "float" in dtype
        else [0, 1, -1, 2, -7, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    a = np.array(values).astype(dtype)[:, None]
    b = a.T.copy()

    def every(library):
        names = ["fmod", "maximum", "minimum", "logical_and", "logical_or", "logical_xor"]
        unary = ["floor", "ceil", "round", "isnan", "logical_not"]
        return lambda a, b: (
            *(eval(text, {"a": a, "b": b}) for text in OPERATORS),
            *(getattr(library, name)(a, b) for name in names),
            *(getattr(library, name)(a) for name in unary),
            library.where(a, b, 3),
            library.clip(a, 1, 5),
        )

    with np.errstate(all="ignore"):
        check_exactly(device, every(fp), (a, b), every(np)(a, b))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow(device, dtype):
    a = np.array([*SPECIAL, 2.5, -3, 0.3, 1e-3], dtype)[:, None]
    with np.errstate(all="ignore"):
        expected = (
            a.astype(float) ** a.T.astype(float),
            *(exact(a) ** e for e in (2, 3, 0.5, -1, 1.5)),
        )
    check(
        device,
        lambda a, b: (a**b, *(a**e for e in (2, 3, 0.5, -1, 1.5))),
        (a, a.T.copy()),
        expected,
        ulps=4,
    )


def test_integer_pow_and_bits(device):
    a, b = (
        np.array([[0], [1], [-1], [3], [-7]], "int32"),
        np.array([0, 1, 2, 9, 33, -1, -2], "int32"),
    )
    ta, tb = exact(a), exact(b)
    check_exactly(
        device,
        lambda a, b: (a**b, a**3, a & b, a | b, a ^ b, ~a),
        (a, b),
        (ta**tb, ta**3, ta & tb, ta | tb, ta ^ tb, ~ta),
    )


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_casts_to_integers_truncate_and_saturate(device, source):
    x = np.array(
        [math.nan, -math.inf, -3e9, -200.5, -1.9, 0.9, 127.9, 255.5, 2.0**31, 1e30], source
    )
    low, high = -(2**31), 2**31 - 1
    expected = (
        [0, -128, -128, -128, -1, 0, 127, 127, 127, 127],
        [0, 0, 0, 0, 0, 0, 127, 255, 255, 255],
        [0, low, low, -200, -1, 0, 127, 255, high, high],
        [0, -(2**63), -3 * 10**9, -200, -1, 0, 127, 255, 2**31, 2**63 - 1],
        [True] * 10,
        [0, -128, -128, -128, -1, 0, 127, 127, 127, 127],
    )

    def ours(x):
        return *(fp.cast(x, t) for t in ("int8", "uint8", "int32", "int64", "bool")), fp.cast(
            fp.cast(x, "int64"), "int8"
        )

    check_exactly(device, ours, (x,), expected)
    assert [y.tolist() for y in fp.reference(*trace(ours, x)).values()] == list(expected)


@pytest.mark.parametrize("dtype, step", [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
def test_casts_round_once_to_nearest_even(device, dtype, step):
    # Just above a tie: rounding to float32 first would make it a tie, and go down.
    x = np.array(
        [
            1 + step / 2,
            1 + 1.5 * step,
            1 + step / 2 + 2.0**-40,
            -1 - step / 2 - 2.0**-40,
            1e300,
            math.nan,
        ]
    )
    expected = [1, 1 + 2 * step, 1 + step, -1 - step, math.inf, math.nan]
    check_exactly(device, lambda x: fp.cast(fp.cast(x, dtype), "float64"), (x,), expected)
    check_exactly(device, lambda x: x, (x,), expected, dtype=dtype)
    assert_within(fp.reference(*trace(lambda x: fp.cast(x, dtype), x))["y0"], expected)


def test_numbers_and_scalars_are_held_wide(device):
    x = np.array([0, 2], "float16")
    for _, (a, b) in each_result(
        device, lambda x, k: (fp.rsqrt(x + 1e-9), fp.rsqrt(x + k)), x, 1e-9
    ):
        expected = [1e-9**-0.5, 0.5**0.5]
        assert a.dtype == b.dtype == np.float16
        assert_within(a, expected, rounding(expected, "float16"))
        assert_within(b, expected, rounding(expected, "float16"))


TYPES = ["bool", "uint8", "int8", "int32", "int64", *FLOATS]


def test_types_promote_as_in_pytorch():
    for left in TYPES:
        theirs = torch.ones(2, dtype=getattr(torch, left))
        others = [(shape, right) for right in TYPES for shape in ((2,), ())]
        for other in [*others, True, 2, 0.5]:
            graph = fp.Graph()
            is_number = not isinstance(other, tuple)
            ours = graph.input("a", (2,), left) * (other if is_number else graph.input("b", *other))
            expected = theirs * (
                other if is_number else torch.ones(other[0], dtype=getattr(torch, other[1]))
            )
            assert f"torch.{ours.dtype}" == str(expected.dtype).replace("int16", "int32"), (
                left,
                other,
            )


def test_sources(device):
    x = normal((3, 5))
    expected = (
        exact(x) + torch.arange(2, 12, 2),
        torch.arange(0, 1, 0.25),
        torch.full((2, 3), 0.5),
        torch.full((2,), 7),
    )
    check(
        device,
        lambda x, k: (
            x + fp.arange(2, 12, 2),
            fp.arange(0, 1, 0.25),
            fp.full((2, 3), k),
            fp.full(2, 7, "int8"),
        ),
        (x, 0.5),
        expected,
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("shape", [(), (1,), (4099,), (37, 24), (130, 67), (3, 40, 5, 72)])
def test_any_shape_and_a_transposed_operand(device, dtype, shape):
    a, b = normal(shape, dtype, scale=4), normal(shape[::-1], dtype, seed=1, scale=4)
    expected = exact(a) + exact(b.T)
    check(device, lambda a, b: a + b.T, (a, b), expected, kernels=1)
