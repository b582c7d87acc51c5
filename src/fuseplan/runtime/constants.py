"""Constants on a device, and the buffers that are computed from them once.

A buffer is known by how it is made. So all sizes of a graph, and all plans of it, share each one
for as long as any of them lives, and whatever only the setup reads is freed.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseplan.dtypes import NumPyArray
from fuseplan.runtime import launchers, native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.steps import Step


class Setup(NamedTuple):
    """Steps that write buffers, which start as zeros. Their slots are `reads`, then `writes`."""

    steps: tuple[Step, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    sizes: tuple[int, ...]  # of `writes`, in bytes


@dataclass(eq=False)
class _Origin:
    """How a buffer is made. It keeps what it is made from, whose identity its key relies on."""

    sources: object
    held: "weakref.ref[Held] | None" = field(default=None)


@dataclass(eq=False)
class Held:
    array: Array
    address: int
    origin: _Origin


_origins: weakref.WeakValueDictionary[Hashable, _Origin] = weakref.WeakValueDictionary()


def prepare(
    wanted: Sequence[int],
    values: Mapping[int, NumPyArray],
    setups: Sequence[Setup],
    binaries: Mapping[str, bytes],
    device: Device,
) -> list[Held]:
    """These buffers, ready for a call on any stream. `values` has those that are constants."""
    origins = {buffer: _origin((id(array), device), array) for buffer, array in values.items()}
    for setup in setups:
        # Several setups may write parts of one buffer.
        sources = tuple(origins[each] for each in setup.reads + setup.writes if each in origins)
        for number, buffer in enumerate(setup.writes):
            key = (setup.steps, setup.sizes, *map(id, sources), number, device)
            origins[buffer] = _origin(key, sources)
    found = {buffer: each.held and each.held() for buffer, each in origins.items()}
    held = {buffer: each for buffer, each in found.items() if each}

    missing = _missing(set(wanted), set(held), setups)
    if not missing:
        return [held[buffer] for buffer in wanted]

    def hold(buffer: int, array: Array) -> None:
        held[buffer] = Held(array, adapters.read("a constant", array)[0], origins[buffer])

    for buffer in missing & values.keys():
        hold(buffer, adapters.from_numpy(values[buffer], device))
    pending = [setup for setup in setups if not missing.isdisjoint(setup.writes)]
    sizes = {
        each: n for setup in pending for each, n in zip(setup.writes, setup.sizes, strict=True)
    }
    for buffer, size in sizes.items():
        hold(buffer, adapters.filled(size, 0, device))
    for setup in pending:
        slots = [held[buffer].address for buffer in setup.reads + setup.writes]
        launchers.load(setup.steps, binaries, device, len(slots)).launch(native.pack(slots), 0)
    _finish(device)
    for each in held.values():  # only now may another thread find them
        each.origin.held = weakref.ref(each)
    return [held[buffer] for buffer in wanted]


def _missing(wanted: set[int], held: set[int], setups: Sequence[Setup]) -> set[int]:
    """The buffers to make. A setup that runs makes all of its own anew."""
    missing, count = wanted - held, 0
    while len(missing) > count:
        count = len(missing)
        for setup in reversed(setups):
            if not missing.isdisjoint(setup.writes):
                missing |= {*setup.writes, *(set(setup.reads) - held)}
    return missing


def _origin(key: Hashable, sources: object) -> _Origin:
    return _origins.setdefault(key, _Origin(sources))


def _finish(device: Device) -> None:
    if device != CPU:
        from fuseplan.runtime.cuda import driver, streams

        driver.finish(device.ordinal)
        streams.release_finished()  # such as the constants of graphs that are gone
