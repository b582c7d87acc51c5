"""The arguments of a fused function: as a cache key, and as the inputs and outputs of a graph."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseplan.dtypes import FLOAT64
from fuseplan.errors import BindError, GraphError
from fuseplan.frontends.graph import Graph, declare_like
from fuseplan.graph.calls import Tensor
from fuseplan.runtime import binder
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, ArrayMeta

# Arrays and other values, alone or in lists, tuples and dicts, as a user's function has them.
Tree: TypeAlias = Any

PLAIN_TYPES = frozenset({int, bool, str, type(None)})


class Fixed(NamedTuple):
    """Wraps an argument that is part of the cache key, even if it is a float."""

    value: object


class Arguments:
    """A call's arguments, parted into arrays, run-time scalars and a key for all the rest."""

    __slots__ = ("arrays", "has_tensors", "key", "words")

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.arrays: list[Array] = []
        self.words: list[int] = []
        self.has_tensors = False
        self.key = tuple([self.add(arg) for arg in args]), self.add(kwargs) if kwargs else None

    def add(self, value: Tree) -> Hashable:
        kind: object = type(value)
        if kind in PLAIN_TYPES:
            return kind, value
        if adapters.framework_of(value) is not None:
            self.arrays.append(value)
            return None
        if _is_float(value):
            self.words.append(binder.scalar_word("an argument", FLOAT64, value))
            return float
        if kind is Fixed:
            return _fixed_key(value.value)
        if isinstance(value, list | tuple):
            return kind, *map(self.add, value)
        if kind is dict:
            return kind, *((name, self.add(item)) for name, item in value.items())
        self.has_tensors |= kind is Tensor
        return _fixed_key(value)


def _is_float(value: object) -> bool:
    return isinstance(value, float) or (
        isinstance(value, np.generic) and isinstance(value.item(), float)
    )


def _fixed_key(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return type(value), *map(_fixed_key, value)
    if isinstance(value, slice) or _is_float(value):
        return repr(value)  # which tells -0.0 from 0.0
    if not isinstance(value, Hashable):
        raise GraphError(
            f"an argument is a {type(value).__name__}, which cannot be part of a cache key."
            " Pass arrays, numbers, hashable objects, or lists, tuples and dicts of those."
        )
    return type(value), value


def unused_name(graph: Graph, name: str) -> str:
    taken = len(graph.inputs) + len(graph.scalars) + len(graph.outputs)
    is_free = name not in graph.inputs and name not in graph.scalars
    return name if is_free else f"{name}#{taken}"


def declared(graph: Graph, name: str, value: Tree, arrays: Iterator[tuple[ArrayMeta, int]]) -> Tree:
    """An argument with tensors in place of its arrays and floats, in the order of `Arguments`."""
    if type(value) is Fixed:
        return value.value
    if adapters.framework_of(value) is not None:
        meta, alignment = next(arrays)
        try:
            return declare_like(graph, unused_name(graph, name), meta, alignment)
        except GraphError as error:  # an array that is not even aligned to its elements
            raise BindError(f"{error} Pass a copy.") from None
    if _is_float(value):
        return graph.scalar(unused_name(graph, name))
    if isinstance(value, list | tuple):
        return packed(
            type(value), [declared(graph, f"{name}[{i}]", x, arrays) for i, x in enumerate(value)]
        )
    if type(value) is dict:
        return {key: declared(graph, f"{name}[{key!r}]", x, arrays) for key, x in value.items()}
    return value


def declare_output(
    graph: Graph, name: str, result: Tensor, target: tuple[ArrayMeta, int] | None
) -> None:
    if target is None:
        return graph.output(name, result)
    meta, alignment = target
    if (meta.shape, meta.dtype) != (result.shape, result.dtype):
        raise BindError(
            f"{name} is {meta.dtype} of shape {meta.shape}, but the result is {result.dtype} of"
            f" shape {result.shape}. Pass an array like that, or cast the result."
        )
    try:
        return graph.output(name, result, strides=meta.strides, alignment=alignment)
    except GraphError as error:
        raise BindError(str(error)) from None


def packed(container: type, items: list[object]) -> Tree:
    return container(*items) if hasattr(container, "_fields") else container(items)


def mapped(value: Tree, change: Callable[[Array], object]) -> Tree:
    """Arguments with each item changed, in the order of `Arguments`."""
    if isinstance(value, list | tuple) and type(value) is not Fixed:
        return packed(type(value), [mapped(item, change) for item in value])
    if type(value) is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    return change(value)
