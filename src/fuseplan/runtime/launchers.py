"""Loads steps on a device."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, cast

from fuseplan.runtime import native, table
from fuseplan.runtime.devices import Device
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.steps import Launch, Step
from fuseplan.runtime.table import Record, Slots, Word

REMEMBERED = 8  # sets of addresses; a framework's allocator hands out the same ones again and again


class Launcher(NamedTuple):
    """`launch` takes the caller's slots, followed by `slots.values` at the call's sizes."""

    launch: Launch
    slots: Slots
    table: bytes | None  # of all its steps, unless one calls a library
    labels: Mapping[int, str] = MappingProxyType({})  # of its checks of indices


def load(
    steps: Sequence[Step], binaries: Mapping[str, bytes], device: Device, slot_count: int
) -> Launcher:
    native.library(binaries)
    slots, parts = Slots(slot_count), list[Launch]()
    whole = table.of([])
    for is_library, run in itertools.groupby(steps, lambda step: step.library is not None):
        if is_library:
            parts += (_library_call(step, device, slots) for step in run)
        else:
            launch, whole = _kernels(list(run), binaries, device, slots)
            parts.append(launch)

    def in_turn(words: bytes, stream: int) -> None:
        for part in parts:
            part(words, stream)

    is_native = not any(step.library for step in steps)
    return Launcher(parts[0] if len(parts) == 1 else in_turn, slots, whole if is_native else None)


def _kernels(
    steps: Sequence[Step], binaries: Mapping[str, bytes], device: Device, slots: Slots
) -> tuple[Launch, bytes]:
    if device.kind == "cpu":
        with setup_lock:
            from fuseplan.runtime.cpu import launcher as cpu

        return cpu.load(steps, binaries, slots)
    from fuseplan.runtime.cuda import launcher as cuda

    return cuda.load(steps, binaries, slots, device.ordinal)


def _library_call(step: Step, device: Device, slots: Slots) -> Launch:
    assert step.library is not None
    routine, record = step.library(step.source, device), Record(slots)
    record.add(cast(Sequence[Word], step.arguments))

    @functools.lru_cache(REMEMBERED)
    def bound(words: bytes) -> Callable[[int], None]:
        return routine.bind(record.filled(native.unpack(words)))

    return lambda words, stream: bound(words)(stream)
