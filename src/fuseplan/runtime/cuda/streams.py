"""Keeps a queued kernel safe from what other streams, and Python's collector, do meanwhile."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from fuseplan.runtime.cuda import driver
from fuseplan.runtime.cuda.driver import check
from fuseplan.runtime.locks import state_lock
from fuseplan.runtime.steps import LEGACY_STREAM, Launch

_queued: deque[tuple[driver.Event, object]] = deque()  # what kernels use, and an event after them
_captured: list[tuple["GraphLifetime", object]] = []


def is_capturing(stream: int) -> bool:
    # A default stream cannot capture, and asking one is an error while another stream does.
    return stream > LEGACY_STREAM and bool(check(cu.cuStreamIsCapturing(stream)))


@contextlib.contextmanager
def ordered(ordinal: int, stream: int, others: Iterable[int]) -> Iterator[None]:
    """Work on `stream` comes after what the others have queued, and before what they queue next."""
    rivals = {other or LEGACY_STREAM for other in others} - {stream or LEGACY_STREAM}
    if rivals:
        with driver.using(ordinal):
            if is_capturing(stream):  # a graph cannot wait for work outside it
                rivals = set(filter(is_capturing, rivals))
    for other in rivals:
        driver.order(ordinal, other, stream)
    yield
    for other in rivals:
        driver.order(ordinal, stream, other)


def keep_until_done(ordinal: int, stream: int, memory: object) -> None:
    """Hold an object while the work that is queued so far may run. A later call lets go of it."""
    release_finished()
    with driver.using(ordinal):
        if is_capturing(stream):
            _keep_for_graph(stream, memory)
        else:
            _queued.append((driver.Event(ordinal).record(stream), memory))


def keeping(launch: Launch, ordinal: int, memory: object) -> Launch:
    """`launch`, for kernels that use memory of ours. A graph that captures them keeps that."""

    def launch_and_keep(words: bytes, stream: int) -> None:
        launch(words, stream)
        if stream > LEGACY_STREAM and cu.cuStreamIsCapturing(stream)[1]:
            keep_until_done(ordinal, stream, memory)

    return launch_and_keep


def release_finished() -> None:
    """Let go of what no kernel can use any more."""
    done: list[object] = []  # freed outside the lock
    with state_lock:
        while _queued and _queued[0][0].is_reached():
            done.append(_queued.popleft())
        done += _captured
        _captured[:] = [entry for entry in _captured if not entry[0].has_ended()]


def _keep_for_graph(stream: int, memory: object) -> None:
    graph = cu.cuStreamGetCaptureInfo(stream)[3]
    entry = GraphLifetime(graph), memory
    with state_lock:
        _captured.append(entry)


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)
_free_lock = _python_function("PyThread_free_lock", None, ctypes.c_void_p)


class GraphLifetime:
    """Ends when a graph, its copies and its launches are all gone.

    The driver tells of that on a thread of its own, where no Python may run. It releases a lock.
    """

    def __init__(self, graph: cu.CUgraph) -> None:
        self._lock = _new_lock()
        _acquire(self._lock, 0)
        on_end = ctypes.cast(_release, ctypes.c_void_p).value
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        token = check(cu.cuUserObjectCreate(self._lock, on_end, 1, flags))
        move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        check(cu.cuGraphRetainUserObject(graph, token, 1, move))

    def has_ended(self) -> bool:
        """True just once."""
        if not _acquire(self._lock, 0):
            return False
        _free_lock(self._lock)
        return True
