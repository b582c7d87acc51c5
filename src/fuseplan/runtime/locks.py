"""Locks that a forked child finds free, and the bounded cache built on them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# Held around brief updates of shared state, and around each use of LLVM, which has one lock of
# its own. Forking waits for both, so that no child inherits work half done.
llvm_lock = threading.RLock()
state_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    for _lock in (state_lock, llvm_lock):  # taken in reverse order
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


class Recent(Generic[K, V]):
    """A thread-safe map that forgets its least recently used entries."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        with state_lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
            return value

    def put(self, key: K, value: V) -> V:
        with state_lock:
            self._entries[key] = value
            evicted = (
                self._entries.popitem(last=False) if len(self._entries) > self._limit else None
            )
        del evicted  # outside the lock: dropping loaded code calls into LLVM
        return value

    def clear(self) -> None:
        with state_lock:
            evicted, self._entries = self._entries, OrderedDict()
        del evicted
