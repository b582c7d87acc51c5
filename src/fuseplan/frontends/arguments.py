"""The arguments of a fused function: as a cache key, and as the inputs of a graph."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuseplan.dtypes import FLOAT64
from fuseplan.errors import BindError, GraphError
from fuseplan.frontends.graph import Graph, declare_like
from fuseplan.frontends.trees import Tree, keyed, mapped, packed
from fuseplan.graph.calls import Tensor
from fuseplan.graph.ops.conversion import as_number
from fuseplan.runtime import binder
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, ArrayMeta

PLAIN_TYPES = frozenset({int, bool, str, type(None)})


@dataclass(slots=True)
class Fixed:
    """Wraps an argument that is part of the cache key, even if it is a float."""

    value: object


class Weak(NamedTuple):
    """Wraps an array with no axes that stands for a Python number, and so promotes as one does."""

    array: Array


class Arguments:
    """A call's arguments, parted into arrays, run-time scalars and a key for all the rest."""

    __slots__ = ("arrays", "has_tensors", "key", "words")

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.words: list[int] = []
        self.has_tensors = False
        if not kwargs and adapters.ARRAY_TYPES.issuperset(map(type, args)):  # as in most calls
            self.arrays: list[Array] = [*args]
            self.key: Hashable = len(args)
            return
        self.arrays = []
        key = tuple([self.add(arg) for arg in args]), self.add(kwargs) if kwargs else None
        self.key = len(args) if not kwargs and not any(key[0]) else key

    def add(self, value: Tree) -> Hashable:
        kind: object = type(value)
        if kind in PLAIN_TYPES:
            return kind, value
        if adapters.framework_of(value) is not None:
            self.arrays.append(value)
            return None
        if is_float(value):
            self.words.append(binder.scalar_word("an argument", FLOAT64, value))
            return float
        if kind is Fixed:
            return fixed_key(value.value)
        if isinstance(value, list | tuple):
            return kind, *map(self.add, value)
        if isinstance(value, dict):
            return kind, *((name, self.add(item)) for name, item in value.items())
        self.has_tensors |= kind is Tensor
        return fixed_key(value)


def is_float(value: object) -> bool:
    return isinstance(value, float) or (
        isinstance(value, np.generic) and isinstance(value.item(), float)
    )


def fixed_key(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return type(value), *map(fixed_key, value)
    if isinstance(value, slice) or is_float(value):
        return repr(value)  # which tells -0.0 from 0.0
    if not isinstance(value, Hashable):
        raise GraphError(
            f"an argument is a {type(value).__name__}, which cannot be part of a cache key."
            " Pass arrays, numbers, hashable objects, or lists, tuples and dicts of those."
        )
    return type(value), value


def unwrapped(arguments: Tree) -> Tree:
    """As the function takes them, once their arrays are tensors."""

    def plain(leaf: Tree) -> Tree:
        if type(leaf) is Weak:
            return as_number(leaf.array)
        return leaf.value if type(leaf) is Fixed else leaf

    return mapped(arguments, plain, leaf_type=Weak)


def unused_name(graph: Graph, name: str) -> str:
    taken = len(graph.inputs) + len(graph.scalars) + len(graph.outputs)
    is_free = name not in graph.inputs and name not in graph.scalars
    return name if is_free else f"{name}#{taken}"


def declared(graph: Graph, name: str, value: Tree, arrays: Iterator[tuple[ArrayMeta, int]]) -> Tree:
    """An argument with tensors in place of its arrays and floats, in the order of `Arguments`."""
    if adapters.framework_of(value) is not None:
        meta, alignment = next(arrays)
        try:
            return declare_like(graph, unused_name(graph, name), meta, alignment)
        except GraphError as error:  # an array that is not even aligned to its elements
            raise BindError(f"{error} Pass a copy.") from None
    if is_float(value):
        return graph.scalar(unused_name(graph, name))
    if isinstance(value, list | tuple):
        return packed(
            type(value), [declared(graph, f"{name}[{i}]", x, arrays) for i, x in enumerate(value)]
        )
    if isinstance(value, dict):
        items = [(key, declared(graph, f"{name}[{key!r}]", x, arrays)) for key, x in value.items()]
        return keyed(value, items)
    return value
