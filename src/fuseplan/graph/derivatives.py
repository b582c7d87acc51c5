"""The derivative of each pointwise op.

A rule takes the result's gradient g, the result y, the operands and the attributes. It gives the
gradient of each operand, or None where that is zero.
"""

import math
from collections.abc import Callable

from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Op
from fuseplan.graph.ops import activations
from fuseplan.graph.ops.activations import CUBIC, DENSITY_AT_ZERO, LINEAR, sigmoid, sigmoid_backward
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.elementary import cos, exp, log, sin

Rule = Callable[..., tuple[Tensor | None, ...]]


def clip_backward(
    dy: Tensor, x: Tensor, low: float, high: float | None = None, slope: float | None = None
) -> Tensor:
    """For an activation that is linear between two corners, and has `slope` below them."""
    dx = where(x <= low, dy * slope if slope else 0, dy)
    return dx if high is None else where(x >= high, 0, dx)


def sigmoid_backward_from_result(dy: Tensor, y: Tensor) -> Tensor:
    return dy * y * (1 - y)


def tanh_backward_from_result(dy: Tensor, y: Tensor) -> Tensor:
    return dy * (1 - y * y)


def _chosen(
    g: Tensor, first_wins: Tensor, second_wins: Tensor, ties: Tensor
) -> tuple[Tensor, Tensor]:
    share = where(ties, g / 2, g)
    return where(second_wins, 0, share), where(first_wins, 0, share)


def _power(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return where(b == 0, 0, g * b * a ** (b - 1)), where((a == 0) & (b >= 0), 0, g * y * log(a))


def _gelu_curvature(g: Tensor, x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return g * DENSITY_AT_ZERO * exp(x * x / -2) * (2 - x * x)
    inner, slope = x * (LINEAR + CUBIC * x * x), LINEAR + 3 * CUBIC * x * x
    bend = 6 * CUBIC * x + slope * slope * (1 - 2 * sigmoid(inner))
    return sigmoid_backward(g, inner) * (2 * slope + x * bend)


# g times the second derivative of each activation.
CURVATURES: dict[str, Callable[..., Tensor | None]] = {
    "relu": lambda g, x: None,
    "relu6": lambda g, x: None,
    "elu": lambda g, x: where(x > 0, 0, g * exp(x)),
    "sigmoid": lambda g, x: sigmoid_backward(g, x) * (1 - 2 * sigmoid(x)),
    "tanh": lambda g, x: activations.tanh_backward(g, x) * -2 * activations.tanh(x),
    "silu": lambda g, x: sigmoid_backward(g, x) * (2 + x * (1 - 2 * sigmoid(x))),
    "softplus": sigmoid_backward,
    "gelu": _gelu_curvature,
}


def _activation(name: str) -> dict[str, Rule]:
    backward, curvature = getattr(activations, f"{name}_backward"), CURVATURES[name]
    return {
        name: lambda g, y, x, **attrs: (backward(g, x, **attrs),),
        f"{name}_backward": lambda g, y, dy, x, **attrs: (
            backward(g, x, **attrs),
            curvature(g * dy, x, **attrs),
        ),
    }


RULES: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * y / b),
    "negative": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (where(x > 0, g, where(x < 0, -g, 0)),),
    "remainder": lambda g, y, a, b: (g, -g * (a // b)),
    "fmod": lambda g, y, a, b: (g, g * (y - a) / b),
    "pow": _power,
    "maximum": lambda g, y, a, b: _chosen(g, a > b, a < b, a == b),
    "minimum": lambda g, y, a, b: _chosen(g, a < b, a > b, a == b),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "floor_divide": lambda g, y, a, b: (None, None),
    "floor": lambda g, y, x: (None,),
    "ceil": lambda g, y, x: (None,),
    "round": lambda g, y, x: (None,),
    "decode_nibble": lambda g, y, x, kind, shift: (None,),
    "encode_nibble": lambda g, y, x, kind: (None,),
    "cast": lambda g, y, x, dtype: (g,),
    "retype": lambda g, y, x, dtype: (g,),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * exp(x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * exp(-x * x),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "rsqrt": lambda g, y, x: (g * -0.5 * y * y * y,),
    "sin": lambda g, y, x: (g * cos(x),),
    "cos": lambda g, y, x: (-g * sin(x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "leaky_relu": lambda g, y, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, g * x)),
    "leaky_relu_backward": lambda g, y, dy, x, slope: (
        where(x > 0, g, g * slope),
        None,
        where(x > 0, 0, g * dy),
    ),
    **{op: rule for name in CURVATURES for op, rule in _activation(name).items()},
}

# At a corner, these take the subgradient that PyTorch takes.
VARIANTS: dict[str, Rule] = {
    "at_least": lambda g, y, x, low: (where(x >= low, g, 0), where(x < low, g, 0)),
    "at_most": lambda g, y, x, high: (where(x <= high, g, 0), where(x > high, g, 0)),
    "detached": lambda g, y, x, one: (None, None),
    "norm_sqrt": lambda g, y, x: (where(y == 0, 0, g / (2 * y)),),
    "norm_root": lambda g, y, x, power: (where(y == 0, 0, g * power * y / x), None),
}


def rule_of(op: Op) -> Rule:
    return VARIANTS[op.variant] if op.variant else RULES[op.name]
