"""The native thread pool of pool.ll, and its stand-in: PyTorch's OpenMP team.

OpenMP threads spin for a while after each PyTorch op. Threads of our own would have to share
cores with them, so while PyTorch is loaded our tasks run on its team.
"""

import ctypes
import mmap
import os
import sys
import threading
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

from fuseplan.runtime import devices, native
from fuseplan.runtime.cpu import compiler
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.native import immortal
from fuseplan.runtime.steps import CPU_SCRATCH

FORKED_WITHOUT_EXEC = 0x40  # a flag in Linux's /proc/self/stat


class Worker(ctypes.Structure):
    _fields_ = (
        ("asleep", c_int64),
        ("lock", c_void_p),
        ("scratch", c_void_p),
        ("team_scratch", c_void_p),
        ("number", c_int64),
        ("padding", c_int64 * 11),
    )


Share = c_int64 * 16


class State(ctypes.Structure):
    _fields_ = (
        ("native", c_int64 * 32),
        ("worker_count", c_int64),
        ("workers", c_void_p),
        ("shares", c_void_p),
    )


def _on_own_lines(kind: Any) -> Any:
    """A zeroed structure at the start of a page, so that its padding keeps cache lines apart."""
    return kind.from_buffer(_pages(ctypes.sizeof(kind)))


def _pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class Scratch:
    """One thread's working memory. Pages that no kernel touches cost nothing."""

    def __init__(self) -> None:
        self._memory = _pages(CPU_SCRATCH)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))


class Caller(threading.local):
    """What `run` of pool.ll is told of the thread that calls it."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self.words = (c_int64 * 3)(0, self._scratch.address, 0)


class Pool:
    def __init__(self, threads: int) -> None:
        self._threads, self._caller = threads, Caller()
        self._scratches = [(Scratch(), Scratch()) for _ in range(threads - 1)]
        self._openmp = 0
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Begin with no threads: a forked child has none of its parent's."""
        self._workers = immortal((Worker * len(self._scratches))())
        for number, (own, lent) in enumerate(self._scratches, 1):
            worker = self._workers[number - 1]
            worker.scratch, worker.team_scratch, worker.number = own.address, lent.address, number
        state = immortal(_on_own_lines(State))
        state.worker_count, state.workers = len(self._workers), ctypes.addressof(self._workers)
        state.shares = ctypes.addressof(immortal(_on_own_lines(Share * self._threads)))
        self._state = ctypes.addressof(state)
        self._started = False
        self._may_borrow = self._threads > 1 and not _is_forked()

    def caller(self, wants_help: bool) -> ctypes.Array[c_int64]:
        words = self._caller.words
        words[0] = self._state
        if wants_help:
            words[2] = self._helpers()
        return words

    def with_own_workers(self) -> int:
        """Its address, for a caller that brings its own scratch space and has no OpenMP team."""
        self._start()
        return self._state

    def _helpers(self) -> int:
        """The address of OpenMP's entry points; or 0, with our own workers started."""
        if self._may_borrow and _torch_threads() == self._threads:
            self._openmp = self._openmp or _find_openmp()
            if self._openmp:
                return self._openmp
            self._may_borrow = False
        if not self._started:
            self._start()
        return 0

    def _start(self) -> None:
        with setup_lock:
            if self._started:
                return
            self._started = True
            new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
            work = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(native.library()["work"])
            for worker in self._workers:
                worker.lock = new_lock()
                ctypes.pythonapi.PyThread_acquire_lock(c_void_p(worker.lock), 1)
                arguments = (self._state, ctypes.addressof(worker))
                threading.Thread(target=work, args=arguments, name="fuseplan", daemon=True).start()


def _torch_threads() -> int:
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return 0 if count is None else int(count())


def _find_openmp() -> int:
    """GOMP_parallel and omp_get_thread_num, from the library that PyTorch itself is linked to."""
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        names = ("GOMP_parallel", "omp_get_thread_num")
        entries = (c_void_p * 2)(*(compiler.address_of(library, name) for name in names))
    except (AttributeError, KeyError, OSError):
        return 0
    return ctypes.addressof(immortal(entries))


def _is_forked() -> bool:
    """OpenMP hangs in a forked child, even one that was forked before we were imported."""
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        return True
    return bool(int(flags) & FORKED_WITHOUT_EXEC)


_pools: list[Pool] = []


def shared_pool() -> Pool:
    with setup_lock:
        if not _pools:
            _pools.append(immortal(Pool(devices.target_of(devices.CPU).cores)))
    return _pools[0]
