"""Locks that a forked child finds free, since forking waits for them."""

import os
import threading

# Held around each use of LLVM, and around each import that a first call on the CPU makes. A child
# would wait forever for an import that another thread of its parent had begun.
setup_lock = threading.RLock()
# Held around brief updates of shared state. Nothing takes `setup_lock` under it.
state_lock = threading.RLock()


def _acquire() -> None:
    setup_lock.acquire()
    state_lock.acquire()


def _release() -> None:
    state_lock.release()
    setup_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
