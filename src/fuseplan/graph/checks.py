"""Checks of the attributes that many ops share. Each returns the attribute in one plain form."""

import math
from collections.abc import Sequence
from typing import SupportsIndex, TypeAlias, cast

from fuseplan import symbolic
from fuseplan.dtypes import DType, find_dtype
from fuseplan.errors import suggest
from fuseplan.graph.node import MAX_ELEMENTS, fail
from fuseplan.graph.sizes import number_of
from fuseplan.layout import Shape

# One or several. Type checkers take a list of ints and Dims for a list of objects.
Integers: TypeAlias = SupportsIndex | Sequence[object]


def integer(value: object, what: str, least: int | None = None) -> int:
    try:
        number = number_of(cast(SupportsIndex, value))
    except TypeError:
        raise fail(f"{what} must be an integer, got {value!r}.") from None
    if least is not None and number < least:
        raise fail(f"{what} must be at least {least}, got {number}.")
    if abs(number) > MAX_ELEMENTS:
        raise fail(f"{what} is {number}; the limit is 2^62.")
    return number


def integers(values: object, what: str, least: int | None = None) -> tuple[int, ...]:
    """A sequence of integers, or a single one."""
    items = values if isinstance(values, list | tuple) else (values,)
    for item in items:
        if type(item) is not int or not (least or 0) <= item <= MAX_ELEMENTS:
            return tuple(integer(item, f"each entry of {what} {values!r}", least) for item in items)
    return tuple(items)


def shape(values: object, what: str = "shape") -> Shape:
    if isinstance(values, str):
        raise fail(f"{what} must be a list of whole numbers, such as [8, 64]; got {values!r:.60}.")
    sizes = integers(values, what, least=0)
    if math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise fail(f"{what} {sizes} has more than 2^62 elements.")
    return sizes


def per_axis(values: object, count: int, what: str, least: int) -> tuple[int, ...]:
    """One integer for each of `count` axes; a single one serves them all."""
    items = integers(values, what, least)
    if len(items) not in (1, count):
        raise fail(f"{what} {values!r} has {len(items)} entries for {count} spatial axes.")
    return items * count if len(items) == 1 else items


def axis(value: object, of: Shape) -> int:
    number = int(integer(value, "axis"))
    if not -len(of) <= number < len(of):
        raise fail(f"axis {number} is out of range for shape {of}.")
    return number % len(of)


def axes(values: object, of: Shape) -> tuple[int, ...]:
    """Distinct axes in ascending order; None means all."""
    if values is None:
        return tuple(range(len(of)))
    found = [axis(value, of) for value in integers(values, "axis")]
    if len(set(found)) < len(found):
        raise fail(f"axis {values!r} names an axis of shape {of} twice.")
    return tuple(sorted(found))


def flag(value: object, what: str) -> bool:
    if not isinstance(value, int) and type(value).__name__ != "bool":
        raise fail(f"{what} must be True or False, got {value!r}.")
    return bool(value)


def dtype(named: object) -> DType:
    found = find_dtype(named)
    if found is None:
        raise fail(f"unknown dtype {named!r}. {suggest(named, map(str, DType))}")
    return found


def broadcast(shapes: Sequence[Shape], what: str = "shapes") -> Shape:
    """The shape that these broadcast to, as in NumPy."""
    longest = max(shapes, key=len)
    result = list(longest)
    for other in shapes:
        for position, size in enumerate(other, len(result) - len(other)):
            old = result[position]
            if size is old:
                continue
            if old != 1 and size not in (old, 1):
                raise fail(
                    f"{what} {' and '.join(map(str, shapes))} do not broadcast: axis"
                    f" {position - len(result)} has sizes {old} and {size}."
                    " Shapes line up from the right, and sizes must be equal or 1."
                )
            if type(old) is int and type(size) is int:
                result[position] = size if old == 1 else old
            else:
                result[position] = symbolic.broadcast(old, size)
    return tuple(result)
