"""NumPy's functions and ufuncs on tensors, as calls of our ops.

A translation has NumPy's parameters, as far as it takes them. Types promote by our rules.
"""

import functools
import inspect
import math
import operator
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseplan.errors import GraphError, callers_line
from fuseplan.graph.calls import Tensor, is_array, node_of
from fuseplan.graph.node import Attribute
from fuseplan.graph.registry import Registry, Returned

Translation: TypeAlias = Callable[..., Returned]


class _Ops:
    def __getattr__(self, name: str) -> Translation:
        return Registry.ops[name].function


fp = _Ops()

# Keywords that say how NumPy should work, and not what the result is.
IGNORED = ("optimize", "subok", "copy", "kind", "stable", "casting", "device")
DEFAULTS = {"out": (None,), "where": (True,), "order": ("C", None), "dtype": (None,)}


def ufunc(function: Any, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = function.__name__
    label = f"np.{name}" if method == "__call__" else f"np.{name}.{method}"
    # A NumPy scalar that is compared with a tensor arrives as an array with no axes.
    inputs = [x.item() if name in COMPARISONS and _is_scalar(x) else x for x in inputs]
    inputs = [x.item() if isinstance(x, np.generic) else x for x in inputs]
    plain = UFUNCS.get(name)
    methods: dict[str, Translation | None] = {
        "__call__": plain and functools.partial(_typed, plain),
        "outer": plain and functools.partial(_outer, plain),
        "reduce": FUNCTIONS.get(FOLDS.get(name, "")),
        "accumulate": FUNCTIONS.get(f"cum{FOLDS.get(name)}"),
    }
    along = {"axis": 0} if method in ("reduce", "accumulate") else {}
    return _call(label, methods.get(method), inputs, along | dict(kwargs))


def function(called: Any, args: Sequence[object], kwargs: Mapping[str, Any]) -> Any:
    name = f"{called.__module__}.{called.__name__}".removeprefix("numpy.")
    return _call(f"np.{name}", FUNCTIONS.get(name), args, kwargs)


def _is_scalar(x: object) -> bool:
    return isinstance(x, np.ndarray) and not x.shape


def _call(
    label: str, translation: Translation | None, args: Sequence[object], kwargs: Mapping[str, Any]
) -> Returned:
    if translation is None:
        raise GraphError(
            f"{label} ({callers_line()}) cannot be fused: fuseplan has no such op. Write it with"
            " others, or call it outside the fused function."
        )
    given = {key: value for key, value in kwargs.items() if not _says_nothing(key, value)}
    try:
        if "out" in given:
            raise GraphError("it cannot write into an array. Write y = f(x), or y = y + x for +=.")
        _check_arguments(translation, args, given)
        return translation(*args, **given)
    except GraphError as error:
        raise GraphError(f"{label} ({callers_line()}): {error}") from None


def _says_nothing(key: str, value: object) -> bool:
    is_plain = isinstance(value, str | bool | None)
    return key in IGNORED or (is_plain and value in DEFAULTS.get(key, ()))


def _check_arguments(
    translation: Translation, args: Sequence[object], kwargs: Mapping[str, Any]
) -> None:
    try:
        inspect.signature(translation).bind(*args, **kwargs)
    except TypeError as error:
        raise GraphError(f"this form of it cannot be fused: {error}.") from None


def _typed(translation: Translation, *inputs: Attribute, dtype: object = None) -> Returned:
    for array in filter(is_array, inputs):
        node_of(array)  # which says what to do with it
    return translation(*(inputs if dtype is None else (fp.cast(x, dtype) for x in inputs)))


def _outer(translation: Translation, a: Tensor, b: Tensor) -> Returned:
    return translation(a[(..., *[None] * len(node_of(b).shape))], b)


def _op(name: str) -> Translation:
    return lambda *inputs: getattr(fp, name)(*inputs)


def _logarithm(base: int, x: Tensor) -> Returned:
    """A power of the base gives a whole number."""
    wide = fp.cast(x, "float64")
    ratio = fp.log(wide) / math.log(base)
    whole = fp.round(ratio)
    is_power = abs(ratio - whole) <= 2**-51 * abs(whole)  # a GPU's pow would not tell exactly
    exact = fp.where(is_power, whole + (ratio - fp.stop_gradient(ratio)), ratio)
    return exact.astype(fp.log(x).dtype)


COMPARISONS = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"}
COMPARISONS |= {"greater": "gt", "greater_equal": "ge"}
# As operators, these keep a size a size.
OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "floor_divide": "floordiv"}
OPERATORS |= {"remainder": "mod", "negative": "neg", **COMPARISONS}
SAME_NAMES = """
    bitwise_and bitwise_or bitwise_xor ceil cos divide erf exp expm1 floor fmod invert isfinite
    isinf isnan log log1p logaddexp logical_and logical_not logical_or logical_xor matmul maximum
    minimum reciprocal sign sin sqrt square tan tanh
"""
RENAMED = {"absolute": "abs", "fabs": "abs", "power": "pow", "rint": "round", "expit": "sigmoid"}
UFUNCS: dict[str, Translation] = {
    **{name: getattr(operator, symbol) for name, symbol in OPERATORS.items()},
    **{name: _op(name) for name in SAME_NAMES.split()},
    **{name: _op(ours) for name, ours in RENAMED.items()},
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "exp2": lambda x: 2.0**x,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "sinh": lambda x: (fp.expm1(x) - fp.expm1(x * -1.0)) / 2,
    "cosh": lambda x: (fp.exp(x) + fp.exp(x * -1.0)) / 2,
    "arctanh": lambda x: (fp.log1p(x) - fp.log1p(x * -1.0)) / 2,
    "trunc": lambda x: fp.where(x < 0, fp.ceil(x), fp.floor(x)),
    "fmax": lambda a, b: fp.where(fp.isnan(a) | fp.less(a, b), b, a),
    "fmin": lambda a, b: fp.where(fp.isnan(a) | fp.greater(a, b), b, a),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "vecdot": lambda a, b: fp.einsum("...i,...i", a, b),
}
FOLDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
FOLDS |= {"logical_and": "all", "logical_or": "any"}


def _summing(name: str) -> Translation:
    return lambda a, axis=None, dtype=None, *, keepdims=False: _op(name)(a, axis, keepdims, dtype)


def _picking(name: str) -> Translation:
    return lambda a, axis=None, *, keepdims=False: _op(name)(a, axis, keepdims)


def _spread(name: str) -> Translation:
    def translation(
        a: Tensor,
        axis: object = None,
        dtype: object = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float = 0,
    ) -> Returned:
        return _op(name)(a, axis, keepdims, dtype, ddof or correction)

    return translation


def _listed(value: object) -> object:
    """NumPy takes arrays for shapes, axes and widths."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def _tensordot(a: Tensor, b: Tensor, axes: Attribute = 2) -> Returned:
    left, right = (
        list(string.ascii_letters[at:][: len(node_of(x).shape)]) for at, x in ((0, a), (26, b))
    )
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    try:
        for first, second in zip(*pairs, strict=True):
            if a.shape[first] != b.shape[second]:
                raise ValueError
            right[second] = left[first]
    except (IndexError, ValueError):
        raise GraphError(f"axes {axes!r} must pair equal axes of {a!r} and {b!r}.") from None
    kept = [label for label in (*left, *right) if (label in left) != (label in right)]
    return fp.einsum("{},{}->{}".format(*map("".join, (left, right, kept))), a, b)


def _dot(a: Tensor, b: Tensor) -> Returned:
    ranks = [len(node_of(x).shape) for x in (a, b)]
    return a * b if 0 in ranks else a @ b if ranks[1] <= 2 else _tensordot(a, b, (-1, -2))


def _norm(x: Tensor, ord: Attribute = None, axis: Attribute = None, keepdims: bool = False) -> Any:
    count = x.ndim if axis is None else np.size(axis)
    if ord is not None and count != 1 and (ord, count) != ("fro", 2):
        raise GraphError(f"ord={ord!r} over {count} axes is a matrix norm, and only 'fro' fuses.")
    return fp.norm(x, 2 if ord in (None, "fro") else ord, axis, keepdims)


def _pad(
    array: Tensor, pad_width: object, mode: str = "constant", *, constant_values: object = 0
) -> Any:
    return fp.pad(array, _listed(pad_width), constant_values, mode)


def _round(a: Tensor, decimals: int = 0) -> Returned:
    if decimals and not a.dtype.is_float:
        raise GraphError("decimals takes floats. Cast the integers first.")
    return fp.round(a * 10.0**decimals) / 10.0**decimals if decimals else fp.round(a)


def _nan_to_num(x: Tensor, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not x.dtype.is_float:
        return x
    largest = float(np.nextafter(np.array(np.inf, x.dtype.numpy), np.zeros((), x.dtype.numpy)))
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    finite = fp.where(x == math.inf, ends[0], fp.where(x == -math.inf, ends[1], x))
    return fp.where(fp.isnan(x), nan, finite)


def _diag(v: Tensor) -> Returned:
    if v.ndim == 1:
        return fp.where(_eye(v.shape[0], dtype=bool), v, False)
    if v.ndim != 2:
        raise GraphError(f"it takes a vector or a matrix, got {v!r}.")
    return fp.diagonal(v)


def _eye(N: int, M: int | None = None, k: int = 0, dtype: object = float) -> Returned:
    return fp.cast(fp.arange(N)[:, None] + k == fp.arange(N if M is None else M), dtype)


def _at_least(rank: int, x: Tensor) -> Tensor:
    return x[(None,) * (rank - len(node_of(x).shape))]


def _filling(value: int) -> Translation:
    return lambda shape, dtype=float: fp.full(shape, value, dtype)


def _clip(
    a: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    return fp.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


FUNCTIONS: dict[str, Translation] = {
    **{name: _summing(name) for name in ("sum", "prod", "mean")},
    **{name: _picking(name) for name in ("max", "min", "argmax", "argmin", "any", "all")},
    **{name: _spread(name) for name in ("var", "std")},
    "amax": _picking("max"),
    "amin": _picking("min"),
    "count_nonzero": lambda a, axis=None, *, keepdims=False: fp.sum(a != 0, axis, keepdims),
    "cumsum": lambda a, axis=None, dtype=None: fp.cumsum(a, axis, dtype),
    "cumprod": lambda a, axis=None, dtype=None: fp.cumprod(a, axis, dtype),
    "diff": lambda a, n=1, axis=-1: fp.diff(a, n, axis),
    "sort": lambda a, axis=-1: fp.sort(a, axis),
    "argsort": lambda a, axis=-1: fp.argsort(a, axis),
    "linalg.norm": _norm,
    "where": lambda condition, x, y: fp.where(condition, x, y),
    "clip": _clip,
    "round": _round,
    "around": _round,
    "nan_to_num": _nan_to_num,
    "astype": lambda x, dtype: fp.cast(x, dtype),
    # Products
    "einsum": lambda subscripts, *operands: fp.einsum(subscripts, *operands),
    "dot": _dot,
    "tensordot": _tensordot,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)),
    "outer": lambda a, b: fp.reshape(a, (-1, 1)) * fp.reshape(b, -1),
    "trace": lambda a, offset=0, axis1=0, axis2=1: fp.diagonal(a, offset, axis1, axis2).sum(-1),
    # Shapes
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "copy": lambda a: a,
    "ravel": lambda a: fp.reshape(a, -1),
    "reshape": lambda a, shape: fp.reshape(a, _listed(shape)),
    "transpose": lambda a, axes=None: fp.transpose(a, _listed(axes)),
    "matrix_transpose": lambda x: x.mT,
    "swapaxes": lambda a, axis1, axis2: fp.swapaxes(a, axis1, axis2),
    "moveaxis": lambda a, source, destination: fp.moveaxis(a, source, destination),
    "expand_dims": lambda a, axis: fp.expand_dims(a, axis),
    "squeeze": lambda a, axis=None: fp.squeeze(a, axis),
    "atleast_1d": functools.partial(_at_least, 1),
    "atleast_2d": functools.partial(_at_least, 2),
    "broadcast_to": lambda array, shape: fp.broadcast_to(array, shape),
    # Arranging
    "concatenate": lambda arrays, axis=0: fp.concatenate(
        [fp.reshape(x, -1) for x in arrays] if axis is None else arrays, axis or 0
    ),
    "stack": lambda arrays, axis=0: fp.stack(arrays, axis),
    "vstack": lambda tup: fp.concatenate([_at_least(2, x) for x in tup]),
    "hstack": lambda tup: fp.concatenate([_at_least(1, x) for x in tup], int(np.ndim(tup[0]) > 1)),
    "unstack": lambda x, *, axis=0: fp.unstack(x, axis),
    "split": lambda ary, indices_or_sections, axis=0: [
        *fp.split(ary, _listed(indices_or_sections), axis)
    ],
    "flip": lambda m, axis=None: fp.flip(m, axis),
    "flipud": lambda m: fp.flip(m, 0),
    "fliplr": lambda m: fp.flip(m, 1),
    "roll": lambda a, shift, axis=None: fp.roll(a, _listed(shift), axis),
    "tile": lambda A, reps: fp.tile(A, _listed(reps)),
    "repeat": lambda a, repeats, axis=None: fp.repeat(a, repeats, axis),
    "tril": lambda m, k=0: fp.tril(m, k),
    "triu": lambda m, k=0: fp.triu(m, k),
    "diagonal": lambda a, offset=0, axis1=0, axis2=1: fp.diagonal(a, offset, axis1, axis2),
    "diag": _diag,
    "pad": _pad,
    "take": lambda a, indices, axis=None: fp.take(a, indices, axis),
    "take_along_axis": lambda arr, indices, axis=-1: fp.take_along_axis(arr, indices, axis),
    # Sources. Those with no operand come here with like=.
    "zeros_like": lambda a, dtype=None: fp.zeros_like(a, dtype),
    "empty_like": lambda a, dtype=None: fp.zeros_like(a, dtype),
    "ones_like": lambda a, dtype=None: fp.ones_like(a, dtype),
    "full_like": lambda a, fill_value, dtype=None: fp.full_like(a, fill_value, dtype),
    "zeros": _filling(0),
    "ones": _filling(1),
    "full": lambda shape, fill_value, dtype=None: fp.full(shape, fill_value, dtype),
    "arange": lambda start, stop=None, step=1, dtype=None: fp.arange(start, stop, step, dtype),
    "eye": _eye,
    "tri": lambda N, M=None, k=0, dtype=float: fp.tril(
        fp.full((N, N if M is None else M), 1, dtype), k
    ),
}
