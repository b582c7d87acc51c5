"""A region's weights as constants, and how a change to them is noticed.

Most writes raise a tensor's version. A fused optimizer's do not, nor do a batch norm's to its
running statistics, and a tensor that was made under `inference_mode` has no version.
"""

import ctypes
import functools
import gc
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fuseplan.dtypes import NumPyArray
from fuseplan.frontends.dynamic import DynamicPlan
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.pytorch.internals import version_of
from fuseplan.planning.drafts import Draft
from fuseplan.runtime.arrays.meta import Array
from fuseplan.runtime.binder import picker
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.executable import Call
from fuseplan.runtime.locks import state_lock
from fuseplan.symbolic import Sizes

MOST_CALLS = 256  # kinds of call that are kept ready


_watchers: weakref.WeakSet["Weights"] = weakref.WeakSet()


class Planned(NamedTuple):
    call: Call
    draft: Draft
    sizes: Sizes


class Snapshot:
    """Some weights as they were at one time, with the plans that hold a copy of those."""

    def __init__(self, args: Sequence[Array], weights: Sequence[int], statistics: set[int]) -> None:
        """`weights` are places among a region's arguments, and `statistics` some of those."""
        self.calls: LruCache[Hashable, Planned | str] = LruCache(MOST_CALLS)
        self.plans: LruCache[Hashable, DynamicPlan] = LruCache(MOST_CALLS)
        self.storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}  # by their ids
        watched = [place for place in weights if not args[place].is_inference()]
        witnesses = _witnesses({place: args[place] for place in watched if place in statistics})
        frozen = {place for place in watched if place not in statistics or place in witnesses}
        if all(place in frozen or not torch.is_tensor(arg) for place, arg in enumerate(args)):
            frozen = (
                set()
            )  # results take their kind, and their stream, from a tensor that is passed

        varying = [place for place in range(len(args)) if place not in frozen]
        self.tensors = [place for place in varying if torch.is_tensor(args[place])]
        self.others = [place for place in varying if not torch.is_tensor(args[place])]
        self.passed, self.numbers = picker(self.tensors), picker(self.others)
        self._frozen, self._weights = sorted(frozen), picker(sorted(frozen))
        self._copies: dict[int, NumPyArray] | None = None
        self.unwatched = len(weights) - len(watched) + len(statistics & set(watched) - {*witnesses})
        kept = [witness for place, witness in witnesses.items() if place in frozen]
        self._counters = [each for each in kept if not isinstance(each, memoryview)]
        self._memories = [each for each in kept if isinstance(each, memoryview)]
        self._stamps = self._read(args)

    def is_current(self, args: Sequence[Array]) -> bool:
        return self._read(args) == self._stamps

    def copies(self, args: Sequence[Array]) -> dict[int, NumPyArray]:
        """Of the frozen weights, by place. All its plans share them."""
        if self._copies is None:
            graph = Graph()
            for place in self._frozen:
                graph.constant(f"weight {place}", args[place])
            self._copies = dict(zip(self._frozen, graph.constants.values(), strict=True))
        return self._copies

    def _read(self, args: Sequence[Array]) -> list[int | bytes]:
        versions = map(version_of, (*self._weights(args), *self._counters))
        return [*versions, b"".join(self._memories)]


def _witnesses(statistics: dict[int, torch.Tensor]) -> dict[int, memoryview | torch.Tensor]:
    """For running statistics, what changes with them. Reading a GPU's would wait for the device."""
    if all(x.is_cpu and x.is_contiguous() for x in statistics.values()):
        return {at: _memory_of(x) for at, x in statistics.items()}
    counters = batch_counters(list(statistics.values()))
    pairs = ((place, counters.get(id(x))) for place, x in statistics.items())
    return {at: counter for at, counter in pairs if counter is not None}


def _memory_of(x: torch.Tensor) -> memoryview:
    """It does not keep the tensor alive."""
    return memoryview((ctypes.c_char * x.nbytes).from_address(x.data_ptr()))


def batch_counters(statistics: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By the id of a buffer, its module's count of training passes. A tensor has no link to its
    module, so only the collector can find that."""
    tables = [each for each in gc.get_referrers(*statistics) if isinstance(each, dict)]
    found: dict[int, torch.Tensor] = {}
    for buffers in tables:
        counter = buffers.get("num_batches_tracked")
        if isinstance(counter, torch.Tensor) and not counter.is_inference():
            found |= {id(buffer): counter for buffer in buffers.values()}
    return found


class Weights:
    """One snapshot for each instance of a model. It goes when a weight changes, or is freed."""

    def __init__(self, places: Sequence[int], statistics: set[int]) -> None:
        self.places, self._pick, self._statistics = places, picker(places), statistics
        self._snapshots: dict[tuple[int, ...], Snapshot] = {}  # by the weights' addresses
        if places:
            _watch_optimizers()
            with state_lock:
                _watchers.add(self)

    def snapshot(self, args: Sequence[Array]) -> Snapshot:
        addresses = tuple(map(torch.Tensor.data_ptr, self._pick(args)))
        found = self._snapshots.get(addresses)
        if found is not None and (not addresses or found.is_current(args)):
            return found
        snapshots = self._snapshots
        found = snapshots[addresses] = Snapshot(args, self.places, self._statistics)
        for place in self.places:  # other weights may take the address of one that is freed
            storage = args[place].untyped_storage()
            found.storages[id(storage)] = weakref.ref(
                storage, lambda _: snapshots.pop(addresses, None)
            )
        return found

    def forget(self, storages: set[int]) -> None:
        for addresses, snapshot in list(self._snapshots.items()):
            if not storages.isdisjoint(snapshot.storages):
                self._snapshots.pop(addresses, None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():  # a compiled step raises the versions
        return
    _forget([parameter for group in optimizer.param_groups for parameter in group["params"]])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forget(parameters: Sequence[torch.Tensor]) -> None:
    with state_lock:
        watchers = list(_watchers)
    if watchers:
        storages = {id(x.untyped_storage()) for x in parameters if x.layout is torch.strided}
        for weights in watchers:
            weights.forget(storages)
