"""Assumes sizes, and turns expressions and guards back into numbers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from fuseplan.symbolic.integers import (
    DIM,
    OPERATIONS,
    Atom,
    Guard,
    Scope,
    Sizes,
    SymInt,
    scope,
    value_of,
)

T = TypeVar("T")
Evaluator = Callable[[Sizes], tuple[int, ...] | None]

RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}  # of a guard
FOLDS: dict[str, Callable[[list[int]], int]] = {"+": sum, "*": math.prod}


class Assumptions(Scope):
    """Within it, comparisons are decided at these sizes."""

    def __enter__(self) -> Self:
        self._token = scope.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        scope.reset(self._token)

    def evaluator(self, sizes: Iterable[int] = ()) -> Evaluator:
        """A function that gives these expressions' values, or None where a guard fails."""
        return compiled(tuple(sizes), tuple(self.guards.values()))


def evaluated(value: T, sizes: Sizes | None = None) -> T:
    """Plain data with a number in place of each expression. It leaves no guard."""
    return _mapped(value, value_of if sizes is None else Scope(sizes).value)


def specialized(value: T) -> T:
    """The same, for what must be known when compiling. It guards each value."""
    return _mapped(value, operator.index)


def dims_within(value: object) -> frozenset[str]:
    """The names of the Dims that plain data depends on."""
    found: set[str] = set()

    def note(size: SymInt) -> int:
        found.update(size.dims)
        return 0

    _mapped(value, note)
    return frozenset(found)


def _mapped(value: T, change: Callable[[SymInt], int]) -> T:
    """What is one object before is one object after."""
    done: dict[int, object] = {}

    def visit(item: object) -> object:
        if type(item) is SymInt:
            return change(item)
        if isinstance(item, int | str) or getattr(item, "holds_no_size", False):
            return item
        if id(item) not in done:
            done[id(item)] = rebuilt(item)
        return done[id(item)]

    def rebuilt(item: object) -> object:
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return tuple.__new__(type(item), map(visit, item))
        if isinstance(item, tuple | list):
            return type(item)(map(visit, item))
        if isinstance(item, Mapping):
            return {key: visit(each) for key, each in item.items()}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.replace(item, **{k: visit(v) for k, v in vars(item).items()})
        return item

    return cast(T, visit(value))


def compiled(sizes: tuple[int, ...], guards: tuple[Guard, ...] = ()) -> Evaluator:
    """Straight-line Python that computes each part once, and tests the guards in their order."""
    if not guards and not any(isinstance(size, SymInt) for size in sizes):
        return lambda _: sizes
    return _compiled(sizes, guards)


@functools.lru_cache(4096)
def _compiled(sizes: Sequence[int], guards: Sequence[Guard]) -> Evaluator:
    lines: list[str] = []
    names: dict[SymInt | Atom, str] = {}

    def name(part: object) -> str:
        if not isinstance(part, SymInt | Atom):
            return repr(part)
        if part not in names:
            if isinstance(part, Atom) and part.op == DIM:
                formula = f"sizes[{part.operands[0]!r}]"
            else:
                formula = _formula(part, name)
            names[part] = f"v{len(names)}"
            lines.append(f"{names[part]} = {formula}")
        return names[part]

    for size, relation in guards:
        lines.append(f"if not {name(size)} {relation} 0: return None")
    lines.append(f"return ({''.join(f'{name(size)}, ' for size in sizes)})")
    namespace: dict[str, Evaluator] = {}
    exec("\n    ".join(["def evaluate(sizes):", *lines]), namespace)
    return namespace["evaluate"]


def as_data(size: int | SymInt | Atom) -> Any:
    """An expression for JSON: a number, a Dim's name, or a list of an operation and operands."""
    if isinstance(size, Atom):
        operands = cast(Sequence[int], size.operands)
        return operands[0] if size.op == DIM else [size.op, *map(as_data, operands)]
    if not isinstance(size, SymInt):
        return size
    return ["+", *(["*", n, *map(as_data, atoms)] for atoms, n in size.terms.items())]


def holds(data: Any, relation: str, sizes: Sizes) -> bool:
    """Whether an expression in that form stands in this relation to 0."""

    def value(part: Any) -> int:
        if not isinstance(part, list):
            return sizes[part] if isinstance(part, str) else int(part)
        op, operands = part[0], [*map(value, part[1:])]
        return FOLDS[op](operands) if op in FOLDS else OPERATIONS[op](*operands)

    try:
        return bool(RELATIONS[relation](value(data), 0))
    except (ValueError, ZeroDivisionError):  # where a guard that came before it fails
        return False


def text_of(size: object) -> str:
    """An expression as a person would write it."""
    if isinstance(size, Atom) and size.op == DIM:
        return str(size.operands[0])
    if not isinstance(size, SymInt | Atom):
        return str(size)

    def operand(part: object) -> str:
        is_sum = isinstance(size, Atom) and isinstance(part, SymInt) and len(part.terms) > 1
        return f"({text_of(part)})" if is_sum else text_of(part)

    return _formula(size, operand).replace("+ -", "- ")


def _formula(part: SymInt | Atom, name: Callable[[object], str]) -> str:
    if isinstance(part, Atom):
        return part.op.format(*map(name, part.operands))
    products = []
    for atoms, coefficient in sorted(part.terms.items(), key=lambda term: -len(term[0])):
        factors = [] if atoms and coefficient == 1 else [str(coefficient)]
        products.append("*".join([*factors, *map(name, atoms)]))
    return " + ".join(products)
