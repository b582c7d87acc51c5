"""`@pointwise`, which turns a scalar formula into a public op, and the rules of promotion."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace

from fuseplan.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, promote
from fuseplan.graph import checks, precision
from fuseplan.graph.calls import Tensor, node_of, public
from fuseplan.graph.node import NUMBER, Attrs, Kind, Node, Op, Reference, fail
from fuseplan.graph.registry import Returned
from fuseplan.scalar.expr import Expr

# From the operands: the types that they are converted to, and the type of the result.
Rule = Callable[[Sequence[Node]], tuple[tuple[DType, ...], DType]]

POINTWISE_OPS: dict[str, Op] = {}


def check_fp8(dtypes: Sequence[DType]) -> None:
    if any(dtype.is_fp8 for dtype in dtypes) and len(set(dtypes)) > 1:
        raise fail(
            f"its operands are {' and '.join(dtypes)}, and FP8 never promotes unasked."
            " Cast or dequantize it to a wider type."
        )


def common_type(nodes: Sequence[Node], *, weak: bool = False) -> DType:
    """PyTorch's promotion: arrays outrank 0-d arrays, which outrank numbers.

    A lower tier matters only if its category (bool, integer, float) is higher. `weak` says
    that the result is itself a number, and so keeps 64 bits.
    """
    check_fp8([node.dtype for node in nodes if not node.weak])
    tiers: list[DType | None] = [None, None, None]
    for node in nodes:
        dtype = node.dtype
        if node.weak:
            dtype = (BOOL, INT64, FLOAT64 if weak else FLOAT32)[dtype.category]
        tier = 2 if node.weak else 0 if node.shape else 1
        tiers[tier] = promote(tiers[tier] or dtype, dtype)
    return max((dtype for dtype in tiers if dtype), key=lambda dtype: dtype.category)


def _common(nodes: Sequence[Node]) -> DType:
    return common_type(nodes, weak=all(node.weak for node in nodes))


def same(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    """The common type. Booleans are computed as integers, and any nonzero result is true."""
    dtype = _common(nodes)
    return (INT32 if dtype is BOOL else dtype,) * len(nodes), dtype


def numeric(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    if _common(nodes) is BOOL:
        raise fail("it is not defined for bool. Use a logical op, or cast to a number type.")
    return same(nodes)


def floating(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    dtype = _common(nodes)
    if not dtype.is_float:
        dtype = FLOAT64 if all(node.weak for node in nodes) else FLOAT32
    return (dtype,) * len(nodes), dtype


def comparison(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    return same(nodes)[0], BOOL


def logical(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    return (BOOL,) * len(nodes), BOOL


def bitwise(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    dtype = _common(nodes)
    if dtype.is_float:
        raise fail(f"it takes bool or integers, got {dtype}. Compare or cast the operands first.")
    return (dtype,) * len(nodes), dtype


def selection(nodes: Sequence[Node]) -> tuple[tuple[DType, ...], DType]:
    dtype = common_type(nodes[1:], weak=all(node.weak for node in nodes))
    return (BOOL, dtype, dtype), dtype


def declare(formula: Callable[..., Expr], reference: Reference) -> Op:
    name = formula.__name__.strip("_")
    POINTWISE_OPS[name] = Op(name, Kind.POINTWISE, reference, formula)
    return POINTWISE_OPS[name]


def variant(name: str, of: str, rule: Rule) -> Callable[..., Tensor]:
    """The pointwise op `of`, with the derivative that `derivatives.VARIANTS` has under `name`."""
    op = replace(POINTWISE_OPS[of], variant=name)
    return lambda *operands: Tensor(apply(op, rule, operands, {}))


def pointwise(
    reference: Reference, rule: Rule = floating, **choices: tuple[str, ...]
) -> Callable[[Callable[..., Expr]], Callable[..., Returned]]:
    """Declare a public op by its scalar formula and its NumPy reference.

    The formula's parameters are the op's. Those named in `choices` are attributes that take
    one of the given words, the first by default. The others are operands, which broadcast and
    promote by `rule`.
    """

    def register(formula: Callable[..., Expr]) -> Callable[..., Returned]:
        op = declare(formula, reference)
        signature = inspect.signature(formula)

        def function(*args: object, **kwargs: object) -> Node:
            if kwargs or len(args) != len(signature.parameters) - len(choices):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                attrs = {key: _chosen(key, bound.arguments.pop(key), choices) for key in choices}
                return apply(op, rule, list(bound.arguments.values()), attrs)
            return apply(op, rule, args, {key: words[0] for key, words in choices.items()})

        parameters = [
            parameter.replace(annotation="str" if name in choices else "Operand")
            for name, parameter in signature.parameters.items()
        ]
        function.__dict__["__signature__"] = inspect.Signature(parameters)
        function.__name__ = function.__qualname__ = op.name
        function.__doc__ = formula.__doc__
        function.__module__ = formula.__module__
        return public()(function)

    return register


def _chosen(key: str, word: object, choices: dict[str, tuple[str, ...]]) -> object:
    if not isinstance(word, str) or word not in choices[key]:
        raise fail(f"{key} must be {' or '.join(map(repr, choices[key]))}, got {word!r}.")
    return word


def apply(op: Op, rule: Rule, operands: Sequence[object], attrs: Attrs) -> Node:
    nodes = tuple(map(node_of, operands))
    shape = checks.broadcast([node.shape for node in nodes])
    types, dtype = rule(nodes)
    for node, held in zip(nodes, types, strict=True):
        if node.op is NUMBER and held.compute is INT32:
            low, high = INT32.limits
            if not low <= node.attrs["value"] <= high:
                raise fail(
                    f"the number {node.attrs['value']} does not fit beside {held}."
                    " Cast the tensor to int64."
                )
    if FLOAT64 in types:
        nodes = tuple(map(precision.as_operand, nodes, types))
    weak = all(node.weak for node in nodes)
    return Node(op, nodes, shape, dtype, attrs, weak=weak, operand_types=types)
