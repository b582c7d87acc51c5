"""Releases of the frontend differ on the names of some parameters."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])


def also_named(**aliases: str) -> Callable[[F], F]:
    """Each keyword is another name for the parameter that is its value."""
    names = frozenset(aliases)

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def renamed(*args: object, **kwargs: object) -> object:
            if not kwargs:
                return function(*args)
            if names.isdisjoint(kwargs):
                return function(*args, **kwargs)
            others = {aliases[key]: kwargs.pop(key) for key in names.intersection(kwargs)}
            return function(*args, **kwargs, **others)

        return cast(F, renamed)

    return decorate
