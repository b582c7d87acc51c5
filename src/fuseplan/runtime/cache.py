"""A bounded cache that threads can share."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fuseplan.runtime.locks import state_lock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    is_used: bool = False


class LruCache(Generic[K, V]):
    """It forgets what has not been used lately, by the clock algorithm: a hit only sets a flag."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[K, _Entry[V]] = OrderedDict()

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.is_used = True
        return entry.value

    def put(self, key: K, value: V) -> V:
        evicted = []
        with state_lock:
            while len(self._entries) >= self._limit:
                oldest, entry = next(iter(self._entries.items()))
                if entry.is_used:
                    entry.is_used = False
                    self._entries.move_to_end(oldest)
                else:
                    evicted.append(self._entries.pop(oldest))
            self._entries[key] = _Entry(value)
        del evicted  # outside the lock: dropping loaded code calls into LLVM
        return value
