"""`cached_property` as Python 3.12 has it. That of 3.11 holds one lock for all instances, which a
child that is forked meanwhile waits for forever."""

from collections.abc import Callable
from typing import Generic, TypeVar

Owner = TypeVar("Owner")
T = TypeVar("T")


class cached_property(Generic[Owner, T]):
    def __init__(self, compute: Callable[[Owner], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type[Owner], name: str) -> None:
        self._name = name

    def __get__(self, instance: Owner | None, owner: type[Owner] | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        # Of threads that compute it at once, all get the first one's value.
        value: T = vars(instance).setdefault(self._name, self._compute(instance))
        return value
