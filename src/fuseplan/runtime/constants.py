"""A plan's constants on its device, and the buffers that are computed from them once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fuseplan.runtime import launchers
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.binder import Signature
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.executable import Held
from fuseplan.runtime.steps import Address, Step, TensorMap

NOTHING = Held({}, (), None)


@dataclass
class _Memory:
    owners: list[Any]
    addresses: dict[int, int]  # by slot


class Constants:
    """The sizes of one plan share what they can. Whatever only the setup reads is freed."""

    def __init__(self, values: Mapping[str, np.ndarray[Any, Any]]) -> None:
        self._values = values
        if values:
            self._uploaded: WeakValueDictionary[str, Any] = WeakValueDictionary()
            self._prepared: WeakValueDictionary[Any, _Memory] = WeakValueDictionary()

    def prepare(
        self,
        signature: Signature,
        setup: Sequence[Step],
        kept: Sequence[int],
        steps: Sequence[Step],
        binaries: Mapping[str, bytes],
        device: Device,
    ) -> Held:
        """Run `setup`, which fills buffers of the sizes `kept`, for the sake of `steps`."""
        if not self._values:
            return NOTHING
        names = {i: p.name for i, p in enumerate(signature.inputs) if p.name in self._values}
        sizes = dict(enumerate(kept, signature.workspace_slot + 1))
        used = frozenset(_slots(steps)) & (names.keys() | sizes.keys())
        key = (tuple(setup), tuple(kept), frozenset(used))
        memory = self._prepared.get(key)
        if memory is None:
            arrays = {slot: self._upload(name, device) for slot, name in names.items()}
            arrays |= {slot: adapters.filled(size, 0, device) for slot, size in sizes.items()}
            addresses = {slot: adapters.read("a constant", a)[0] for slot, a in arrays.items()}
            slots = [
                addresses.get(slot, 0) for slot in range(signature.workspace_slot + 1 + len(kept))
            ]
            _run_once(launchers.load(setup, binaries, device), slots, device)
            memory = self._prepared[key] = _Memory([arrays[slot] for slot in used], addresses)
        inputs = {name: memory.addresses[slot] for slot, name in names.items()}
        return Held(inputs, tuple(memory.addresses[slot] for slot in sizes), memory)

    def _upload(self, name: str, device: Device) -> Any:
        array = self._uploaded.get(name)
        if array is None:
            array = self._uploaded[name] = adapters.from_numpy(self._values[name], device)
        return array


def _slots(steps: Sequence[Step]) -> Iterator[int]:
    for step in steps:
        for argument in step.arguments:
            if isinstance(argument, Address | TensorMap):
                yield (argument.address if isinstance(argument, TensorMap) else argument).slot


def _run_once(launcher: launchers.Launcher, slots: Sequence[int], device: Device) -> None:
    launcher.launch(launcher.prepare(slots), 0)
    if device != CPU:  # calls may come on any stream
        from fuseplan.runtime.cuda import driver, streams

        driver.finish(device.ordinal)
        streams.release_finished()  # such as the constants of graphs that are gone
