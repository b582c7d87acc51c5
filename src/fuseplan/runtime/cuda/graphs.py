"""CUDA graphs: those that a user gives us to fill, and ours, which spare the host its launches."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator

from cuda.bindings import driver as cu

from fuseplan.errors import DeviceError
from fuseplan.runtime.cuda import driver, streams
from fuseplan.runtime.cuda.driver import RELAXED, check
from fuseplan.runtime.locks import state_lock
from fuseplan.runtime.steps import Launch

CAPTURES_INTO_GRAPHS = 12030  # the first driver version that has cuStreamBeginCaptureToGraph
FEWEST_STEPS = 12  # for which a replay saves the host much more than it delays the GPU
MOST_GRAPHS = 8  # of one run of steps
MOST_COUNTED = 64


@contextlib.contextmanager
def _new_stream(ordinal: int) -> Iterator[cu.CUstream]:
    with driver.using(ordinal):
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            yield stream
        finally:
            cu.cuStreamDestroy(stream)


@contextlib.contextmanager
def capturing(ordinal: int, graph: int, replaces: bool) -> Iterator[int]:
    """A stream whose work is added to a CUDA graph, or takes the place of all that it had."""
    if (have := driver.version()) < CAPTURES_INTO_GRAPHS:
        raise DeviceError(
            f"filling a given CUDA graph needs CUDA 12.3, and the NVIDIA driver supports"
            f" {have // 1000}.{have % 1000 // 10}. Update it to 545 or later, or capture the stream"
            " that `execute` runs on."
        )
    with _new_stream(ordinal) as stream:
        count = cu.cuGraphGetNodes(graph, 0)[2] if replaces else 0
        for node in check(cu.cuGraphGetNodes(graph, count)) if count else ():
            check(cu.cuGraphDestroyNode(node))
        check(cu.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, RELAXED))
        try:
            yield int(stream)
        finally:
            check(cu.cuStreamEndCapture(stream))


class CudaGraph:
    """Work that is queued once, and then runs with no pause for the host."""

    def __init__(self, ordinal: int, work: Callable[[int], None]) -> None:
        self._ordinal = ordinal
        with driver.beside_captures(), _new_stream(ordinal) as stream:
            check(cu.cuStreamBeginCapture(stream, RELAXED))
            try:
                work(int(stream))
            finally:
                graph = check(cu.cuStreamEndCapture(stream))
                weakref.finalize(self, _destroy, cu.cuGraphDestroy, graph).atexit = False
            self._instance = check(cu.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, _destroy, cu.cuGraphExecDestroy, self._instance).atexit = False

    def replay(self, stream: int) -> None:
        with driver.using(self._ordinal):
            check(cu.cuGraphLaunch(self._instance, stream))


def _destroy(destructor: Callable[[object], object], handle: object) -> None:
    with contextlib.suppress(DeviceError), driver.beside_captures():  # a forked child has no driver
        destructor(handle)


class Replayer:
    """Launches steps, or replays their graph if the same addresses and scalars keep coming.

    A graph costs as much to make as it saves in several calls. So each one that is pushed out
    doubles the repeats that the next must wait for.
    """

    def __init__(self, launch: Launch, ordinal: int) -> None:
        self._launch, self._ordinal = launch, ordinal
        self.graphs: dict[bytes, CudaGraph] = {}  # by their slots
        self._repeats = Counter[bytes]()
        self._patience = 3

    def __call__(self, words: bytes, stream: int) -> None:
        graph = self.graphs.get(words)
        if graph is None and not self._is_frequent(words):
            return self._launch(words, stream)
        with driver.using(self._ordinal):
            if streams.is_capturing(stream):  # a replay cannot be captured
                return self._launch(words, stream)
        (graph or self._captured(words)).replay(stream)

    def _is_frequent(self, words: bytes) -> bool:
        if len(self._repeats) >= MOST_COUNTED:
            self._repeats.clear()
        self._repeats[words] += 1
        return self._repeats[words] >= self._patience

    def _captured(self, words: bytes) -> CudaGraph:
        graph = CudaGraph(self._ordinal, functools.partial(self._launch, words))
        with state_lock:
            self._repeats.pop(words, None)
            self.graphs[words] = graph
            if len(self.graphs) > MOST_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
                self._patience *= 2
        return graph
