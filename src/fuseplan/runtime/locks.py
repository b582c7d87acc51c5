"""Locks that a forked child finds free."""

import contextlib
import importlib._bootstrap
import os
import sys
import threading
from typing import Any

# Held around each use of LLVM, and around brief updates of shared state.
llvm_lock = threading.RLock()
state_lock = threading.RLock()

# Forking waits for these, in this order, so that no child inherits work half done.
fork_waits_for: list[Any] = [llvm_lock, state_lock]
_forking = threading.local()


def _before_fork() -> None:
    _forking.held = contextlib.ExitStack()
    for lock in fork_waits_for:  # it may grow meanwhile
        _forking.held.enter_context(lock)


def _after_fork() -> None:
    _forking.held.close()


def _forget_unfinished_imports() -> None:
    """Much is imported on first use. A child would wait forever for an import that another thread
    of its parent had begun, so it begins those again."""
    locks = getattr(importlib._bootstrap, "_module_locks", {})
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del locks[name]
            for loaded in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                del sys.modules[loaded]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_unfinished_imports)
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
