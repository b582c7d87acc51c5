"""Gradients as fused functions, for any framework's arrays."""

import functools
from collections.abc import Sequence

from fuseplan.errors import GraphError
from fuseplan.frontends import trees
from fuseplan.frontends.fuse import Function, Fused, made
from fuseplan.frontends.trees import Tree
from fuseplan.graph.calls import Tensor
from fuseplan.graph.gradients import gradient, variable
from fuseplan.graph.ops.sources import full
from fuseplan.graph.registry import Returned


def grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Fused:
    """A fused function that gives the gradient of f, whose result is one float, as JAX's does.

    `argnums` is the position of an argument, or a tuple of several. With `has_aux`, f gives a
    pair, whose second part follows the gradient.
    """
    return made(_differentiated, f, argnums, has_aux, False)


def value_and_grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Fused:
    """The same, which gives f's result and then the gradient."""
    return made(_differentiated, f, argnums, has_aux, True)


def _differentiated(
    f: Function, argnums: int | Sequence[int], has_aux: bool, gives_value: bool
) -> Fused:
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not callable(f) or not numbers or any(type(number) is not int for number in numbers):
        raise GraphError(f"grad takes a function and positions of arguments; got {f!r}, {argnums}.")
    where = f"the gradient of {getattr(f, '__name__', 'the function')}"

    @functools.wraps(f, updated=())
    def function(*args: object, **kwargs: object) -> Returned:
        places, given = _places(where, numbers, len(args)), list(args)
        skeleton, variables = trees.parted(tuple(args[n] for n in places), lambda x: x is not None)
        variables = [_variable(where, x) for x in variables]
        for place, tree in zip(places, trees.filled(skeleton, variables), strict=True):
            given[place] = tree
        returned = f(*given, **kwargs)
        value = _value(where, returned, has_aux)
        found = trees.filled(skeleton, gradient([value], [full((), 1, value.dtype)], variables))
        found = found if isinstance(argnums, Sequence) else found[0]
        if gives_value:
            return returned, found
        return (found, returned[1]) if has_aux else found

    function.__name__ = function.__qualname__ = where
    return Fused(function, f._options if isinstance(f, Fused) else {})


def _places(where: str, numbers: Sequence[int], count: int) -> list[int]:
    places = [number % count for number in numbers if -count <= number < count]
    if len(set(places)) < len(numbers):
        raise GraphError(
            f"{where}: argnums {numbers} must name distinct ones of the {count} positional"
            " argument(s). Pass those that are differentiated by position."
        )
    return places


def _variable(where: str, x: object) -> Tensor:
    if not isinstance(x, Tensor) or not x.dtype.is_float:
        raise GraphError(
            f"{where}: only floats have one, but argnums names {x!r:.60}. Cast it, or pass it in"
            " another argument."
        )
    tensor: Tensor = variable(x)
    return tensor


def _value(where: str, returned: Tree, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(returned, list | tuple) and len(returned) == 2):
        raise GraphError(f"{where}: with has_aux it must return a pair, got {returned!r:.60}.")
    value = returned[0] if has_aux else returned
    if not isinstance(value, Tensor) or value.ndim or not value.dtype.is_float:
        raise GraphError(
            f"{where}: it must return one float with no axes, got {value!r:.60}. Sum the result,"
            " or pass has_aux=True if more follows it."
        )
    return value
