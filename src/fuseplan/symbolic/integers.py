"""`SymInt`: a polynomial in Dims, and in the operations on them that no polynomial can state.

Equal polynomials are one object, and a constant one is a plain `int`. Annotations say `int` for
either.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

Sizes = Mapping[str, int]  # by the name of a Dim

# An atom's operation, as a function and as Python source.
OPERATIONS: dict[str, Callable[..., int]] = {
    "({} // {})": operator.floordiv,
    "({} % {})": operator.mod,
    "(1 << {})": lambda a: 1 << a,
    "({}).bit_length()": int.bit_length,
    "max({}, {})": max,
    "min({}, {})": min,
    "({1} if {0} == 1 else {0})": lambda a, b: b if a == 1 else a,
}
QUOTIENT, REMAINDER, POWER_OF_TWO, BIT_LENGTH, MAX, MIN, BROADCAST = OPERATIONS
DIM = "dim"


class Atom:
    """A Dim, whose one operand is its name, or an operation. Its value lies in [low, high]."""

    __slots__ = ("__weakref__", "dims", "high", "low", "op", "operands", "serial")

    def __init__(self, op: str, operands: tuple[int | str, ...], low: int, high: int) -> None:
        self.op, self.operands, self.low, self.high = op, operands, low, high
        self.dims = frozenset(map(str, operands)) if op == DIM else dims_in(operands)
        self.serial = next(_serials)

    def __reduce__(self) -> tuple[object, ...]:
        return _interned_atom, (self.op, self.operands, self.low, self.high)


Monomial = tuple[Atom, ...]  # by serial; the empty one is 1
Terms = dict[Monomial, int]  # coefficients, none of them 0


class Guard(NamedTuple):
    """That `size` stands in this relation to 0."""

    size: SymInt
    relation: str  # ">=", "==" or "!="


class Scope:
    """The sizes at which comparisons are decided, and the guards that those have left."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.values: dict[SymInt | Atom, int] = {}
        self.guards: dict[tuple[int, str], Guard] = {}

    def value(self, size: SymInt) -> int:
        found = self.values.get(size)
        if found is None:
            products = (n * math.prod(map(self._atom, atoms)) for atoms, n in size.terms.items())
            found = self.values[size] = sum(products)
        return found

    def _atom(self, atom: Atom) -> int:
        if atom.op == DIM:
            return self.sizes.get(str(atom.operands[0]), atom.high)
        if atom not in self.values:
            operands = (self.value(x) if isinstance(x, SymInt) else x for x in atom.operands)
            self.values[atom] = OPERATIONS[atom.op](*operands)
        return self.values[atom]

    def require(self, size: SymInt, relation: str) -> None:
        self.guards[id(size), relation] = Guard(size, relation)


# With none, as while a user describes a graph, each Dim is at its maximum and no guard is kept.
scope: ContextVar[Scope | None] = ContextVar("scope", default=None)

_serials = itertools.count()
_atoms: WeakValueDictionary[tuple[object, ...], Atom] = WeakValueDictionary()
_polynomials: WeakValueDictionary[frozenset[object], SymInt] = WeakValueDictionary()


class SymInt:
    __slots__ = ("__weakref__", "dims", "high", "low", "terms")
    __array_ufunc__ = None  # NumPy's scalars defer to the reflected operators

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.dims = frozenset[str]().union(*(atom.dims for atoms in terms for atom in atoms))
        self.low, self.high = _bounds(terms)

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (list(self.terms.items()),)

    def __hash__(self) -> int:
        return id(self) >> 4

    def __repr__(self) -> str:
        """Its present value, for messages."""
        return str(value_of(self))

    def __format__(self, spec: str) -> str:
        return format(value_of(self), spec)

    def __index__(self) -> int:
        """Specializes: what follows holds for this one value."""
        value = value_of(self)
        _is_zero(self - value)
        return value

    def __float__(self) -> float:
        """For estimates. It leaves no guard, so no result may depend on it."""
        return float(value_of(self))

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            return other.is_integer() and self == int(other)
        if not isinstance(other, int | SymInt):
            return NotImplemented
        if isinstance(other, int) and not self.low <= other <= self.high:
            return False
        return self is other or _is_zero(self - other)

    def __ge__(self, other: int) -> bool:
        return _at_least(self, other, 0)

    def __gt__(self, other: int) -> bool:
        return _at_least(self, other, 1)

    def __le__(self, other: int) -> bool:
        return _at_least(other, self, 0)

    def __lt__(self, other: int) -> bool:
        return _at_least(other, self, 1)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self * (1 if self >= 0 else -1)

    def __add__(self, other: int | SymInt) -> int:
        return _apply(_add, operator.add, self, other)

    def __sub__(self, other: int | SymInt) -> int:
        return _apply(_subtract, operator.sub, self, other)

    def __rsub__(self, other: int) -> int:
        return _apply(_subtract, operator.sub, other, self)

    def __mul__(self, other: int | SymInt) -> int:
        return _apply(_multiply, operator.mul, self, other)

    def __floordiv__(self, other: int) -> int:
        return _apply(_quotient, operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _apply(_quotient, operator.floordiv, other, self)

    def __mod__(self, other: int) -> int:
        return _apply(_remainder, operator.mod, self, other)

    def __rmod__(self, other: int) -> int:
        return _apply(_remainder, operator.mod, other, self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __truediv__(self, other: float) -> float:
        return float(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / float(self)

    def __pow__(self, exponent: int) -> int:
        return math.prod([_number(self)] * exponent)

    def __rlshift__(self, other: int) -> int:
        return other * _atom(POWER_OF_TWO, (self,), 1 << max(self.low, 0), 1 << self.high)

    def bit_length(self) -> int:
        longest = max(self.high.bit_length(), self.low.bit_length())
        return _atom(BIT_LENGTH, (self,), max(self.low, 0).bit_length(), longest)

    __radd__, __rmul__ = __add__, __mul__


def symbol(name: str, low: int, high: int) -> int:
    return _atom(DIM, (name,), low, high)


def is_assuming() -> bool:
    return scope.get() is not None


def value_of(size: int | SymInt) -> int:
    """At the sizes that are being assumed. It leaves no guard."""
    return (scope.get() or Scope({})).value(size) if isinstance(size, SymInt) else size


def dims_in(sizes: Iterable[object]) -> frozenset[str]:
    return frozenset[str]().union(*(size.dims for size in sizes if isinstance(size, SymInt)))


def are_identical(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are equal at every size. Unlike `==`, it assumes nothing."""
    return len(first) == len(second) and all(map(_is_identical, first, second))


def maximum(a: int, b: int) -> int:
    """Unlike `max`, it assumes nothing."""
    (low, high), (a_low, a_high), (b_low, b_high) = map(_range, (a - b, a, b))
    if low >= 0 or high <= 0:
        return a if low >= 0 else b
    return _atom(MAX, (a, b), max(a_low, b_low), max(a_high, b_high))


def minimum(a: int, b: int) -> int:
    (low, high), (a_low, a_high), (b_low, b_high) = map(_range, (a - b, a, b))
    if low >= 0 or high <= 0:
        return b if low >= 0 else a
    return _atom(MIN, (a, b), min(a_low, b_low), min(a_high, b_high))


def broadcast(a: int, b: int) -> int:
    """The size that two broadcast to, wherever they do."""
    (a_low, a_high), (b_low, b_high) = _range(a), _range(b)
    if _is_identical(a, b) or _is_identical(b, 1) or not a_low <= 1 <= a_high:
        return a
    if _is_identical(a, 1) or not b_low <= 1 <= b_high:
        return b
    return _atom(BROADCAST, (a, b), min(a_low, b_low), max(a_high, b_high))


# Comparisons


def _is_identical(a: object, b: object) -> bool:
    return a is b or (type(a) is int and type(b) is int and a == b)


def _range(size: int | SymInt) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, SymInt) else (size, size)


def _is_zero(size: int | SymInt) -> bool:
    if not isinstance(size, SymInt):
        return size == 0
    if not size.low <= 0 <= size.high:
        return False
    holds = value_of(size) == 0
    if current := scope.get():
        current.require(size, "==" if holds else "!=")
    return holds


def _at_least(a: object, b: object, margin: int) -> bool:
    """Whether a >= b + margin."""
    if not isinstance(a, int | SymInt) or not isinstance(b, int | SymInt):
        if not isinstance(a, float) and not isinstance(b, float):
            return cast(bool, NotImplemented)
        first, second = (float(cast(float, x)) for x in (a, b))
        return first > second if margin else first >= second
    (a_low, a_high), (b_low, b_high) = _range(a), _range(b)
    if a_low >= b_high + margin or a_high < b_low + margin:
        return a_low >= b_high + margin
    gap = _number(a) - _number(b) - margin
    low, high = _range(gap)
    if low >= 0 or high < 0:
        return low >= 0
    holds = value_of(gap) >= 0
    if current := scope.get():
        current.require(cast(SymInt, gap if holds else -1 - gap), ">=")
    return holds


# Polynomials


def _number(size: object) -> int:
    return cast(int, size)


def _terms(size: int | SymInt) -> Terms:
    return size.terms if isinstance(size, SymInt) else {(): size} if size else {}


def _polynomial(terms: Terms) -> int:
    terms = {atoms: n for atoms, n in terms.items() if n}
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    found = _polynomials.get(key)
    return _number(_polynomials.setdefault(key, SymInt(terms)) if found is None else found)


def _restored(terms: list[tuple[Monomial, int]]) -> int:
    """In another process, atoms may be numbered otherwise."""
    return _polynomial({_sorted(atoms): n for atoms, n in terms})


def _sorted(atoms: Monomial) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.serial))


def _interned_atom(op: str, operands: tuple[int | str, ...], low: int, high: int) -> Atom:
    key = (op, *(id(x) if isinstance(x, SymInt) else (x,) for x in operands), low, high)
    return _atoms.get(key) or _atoms.setdefault(key, Atom(op, operands, low, high))


def _atom(op: str, operands: tuple[object, ...], low: int, high: int) -> int:
    if low == high:
        return low
    return _polynomial({(_interned_atom(op, cast(tuple[int, ...], operands), low, high),): 1})


def _bounds(terms: Terms) -> tuple[int, int]:
    low = high = 0
    for atoms, coefficient in terms.items():
        least = most = coefficient
        for atom in atoms:
            ends = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
            least, most = min(ends), max(ends)
        low, high = low + least, high + most
    return low, high


def _apply(
    exact: Callable[[int, int], int],
    approximate: Callable[[float, float], float],
    a: object,
    b: object,
) -> int:
    """Integers give an expression, and a float gives an estimate."""
    if isinstance(a, int | SymInt) and isinstance(b, int | SymInt):
        return exact(_number(a), _number(b))
    if isinstance(a, float) or isinstance(b, float):
        return _number(approximate(float(_number(a)), float(_number(b))))
    return _number(NotImplemented)


def _add(a: int, b: int, sign: int = 1) -> int:
    if _is_identical(b, 0):
        return a
    total = dict(_terms(a))
    for atoms, n in _terms(b).items():
        total[atoms] = total.get(atoms, 0) + sign * n
    return _polynomial(total)


def _subtract(a: int, b: int) -> int:
    return _add(a, b, -1)


def _multiply(a: int, b: int) -> int:
    if _is_identical(b, 1):
        return a
    total: Terms = {}
    for (left, m), (right, n) in itertools.product(_terms(a).items(), _terms(b).items()):
        atoms = _sorted(left + right) if left and right else left or right
        total[atoms] = total.get(atoms, 0) + m * n
    return _polynomial(total)


def _leading(size: int) -> tuple[Monomial, int]:
    def degree(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
        return len(term[0]), [-atom.serial for atom in term[0]]

    return max(_terms(size).items(), key=degree)


def _exact_quotient(a: int, b: int) -> int | None:
    """By long division; None if that leaves a remainder."""
    (divisor, factor), quotient = _leading(b), 0
    while not _is_identical(a, 0):
        atoms, coefficient = _leading(a)
        left = list(atoms)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % factor:
            return None
        term = _polynomial({tuple(left): coefficient // factor})
        a, quotient = a - term * b, quotient + term
    return quotient


def _split(a: int, divisor: int) -> tuple[int, int]:
    """(q, r) with a = q * divisor + r, where q takes the terms that divide."""
    terms = _terms(a)
    whole = _polynomial({k: n // divisor for k, n in terms.items() if not k or n % divisor == 0})
    return whole, a - whole * divisor


def _quotient(a: int, b: int) -> int:
    if type(b) is not int:
        if (exact := _exact_quotient(a, b)) is not None:
            return exact
        if value_of(b) == 0:
            raise ZeroDivisionError("a size is divided by zero")
        (a_low, a_high), (b_low, b_high) = _range(a), _range(b)
        if b_low < 0:
            return _atom(QUOTIENT, (a, b), -max(-a_low, a_high), max(-a_low, a_high))
        ends = [x // y for x in (a_low, a_high) for y in (max(b_low, 1), b_high)]
        return _atom(QUOTIENT, (a, b), min(ends), max(ends))
    if b < 0:
        return -a // -b
    whole, rest = _split(a, b)
    common = math.gcd(b, *(n for atoms, n in _terms(rest).items() if atoms))
    rest, b = _polynomial({k: n // common for k, n in _terms(rest).items()}), b // common
    low, high = _range(rest)
    return whole + _atom(QUOTIENT, (rest, b), low // b, high // b)


def _remainder(a: int, b: int) -> int:
    if type(b) is not int and _exact_quotient(a, b) is not None:
        return 0
    if type(b) is not int or b < 0:
        low, high = _range(b)
        return _atom(REMAINDER, (a, b), min(low + 1, 0), max(high - 1, 0))
    rest = _split(a, b)[1]
    low, high = _range(rest)
    return rest - low // b * b if low // b == high // b else _atom(REMAINDER, (rest, b), 0, b - 1)
