"""Reads the values that JSON has no plain form for: infinities, slices and varying sizes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from fuseplan.errors import GraphError
from fuseplan.graph import checks
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute
from fuseplan.graph.sizes import OPERATORS, Axis, Dim, Formula, Size

MAX_NESTING = 48

# What the stored form is made of. A list that Python code passes may hold other values too, so
# readers take any object, and check it.
Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
Find = Callable[[object], Tensor]  # the tensor that a name refers to


def plain(value: object, find: Find, depth: int = 0) -> Attribute:
    if depth > MAX_NESTING:
        raise GraphError(f"its values are nested more than {MAX_NESTING} deep.")
    if isinstance(value, list | tuple):
        return tuple(plain(item, find, depth + 1) for item in value)
    if not isinstance(value, Mapping):
        return value
    match {key: plain(item, find, depth + 1) for key, item in value.items()}:
        case {"float": "inf" | "-inf" | "nan" as word, **rest} if not rest:
            return float(word)
        case {"slice": (start, stop, step), **rest} if not rest:
            return slice(start, stop, step)
        case {"dim": name, "max": largest, **rest} if not rest:
            return Dim(name, largest)
        case {"size_of": name, "axis": axis, **rest} if not rest:
            tensor = find(name)
            return Axis(tensor, checks.axis(axis, tensor.node.shape))
        case fields if len(fields) == 1 and fields.keys() <= OPERATORS.keys():
            ((symbol, operands),) = fields.items()
            match operands:
                case (int() | Size() as a, int() | Size() as b):
                    return Formula(symbol, a, b)
    raise GraphError(
        f'{value!r:.60} is no value. Infinity is written {{"float": "inf"}}, and a varying size'
        ' {"dim": "batch", "max": 256}.'
    )


def index(value: object, find: Find) -> object:
    """A slice's index: integers, null, "..." and "start:stop:step"."""

    def entry(item: object) -> object:
        if not isinstance(item, str):
            return item
        bounds = item.replace(" ", "").split(":")
        if 2 <= len(bounds) <= 3 and all(re.fullmatch(r"(-?[0-9]{1,19})?", b) for b in bounds):
            return slice(*(int(bound) if bound else None for bound in bounds))
        return ... if item == "..." else item

    value = plain(value, find)
    return tuple(map(entry, value)) if isinstance(value, tuple) else entry(value)


def sized_tensors(value: object) -> Iterator[object]:
    """The names of the tensors whose sizes a value refers to."""
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        if isinstance(item, Mapping) and "size_of" in item:
            yield item["size_of"]
        elif isinstance(item, Mapping | list | tuple) and depth <= MAX_NESTING + 2:
            members = item.values() if isinstance(item, Mapping) else item
            pending += ((member, depth + 1) for member in members)
