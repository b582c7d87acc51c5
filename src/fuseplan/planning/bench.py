"""Runs the choices of one group on private buffers, and compares them with a general engine."""

from collections import defaultdict
from collections.abc import Callable

from fuseplan.dtypes import DType, NumPyArray
from fuseplan.fusion.fuser import slot_names
from fuseplan.fusion.problems import FAULT, KEPT, SCRATCH
from fuseplan.layout import reach, round_up
from fuseplan.lazy import cached_property
from fuseplan.planning import trials
from fuseplan.planning.choices import Choice
from fuseplan.planning.filters import Filters
from fuseplan.planning.launches import placed
from fuseplan.planning.planner import Planner
from fuseplan.runtime import binder, faults, launchers, native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array
from fuseplan.runtime.binaries import binaries
from fuseplan.runtime.devices import Device
from fuseplan.runtime.steps import Address

GENERAL = Filters(heuristic="fallback")
POISON = 0xFF  # NaN in every float type
SLACK = 4  # over the tolerance against an exact result: here both sides round


def general_choice(planner: Planner, task: int) -> Choice:
    return planner.rank(task, GENERAL).choices[0]


class Bench:
    def __init__(self, planner: Planner, task: int, device: Device, is_exact: bool = True) -> None:
        """Exact values make results comparable, and others make the GPU draw its usual power."""
        self._planner, self._number, self._device = planner, task, device
        self._task = planner.work.tasks[task]
        self._writes = {to: dtype for to, dtype in self._task.writes.items() if to != FAULT}
        graph = planner.graph
        self._ports = [*graph.inputs.values(), *graph.outputs.values()]
        self._slots: dict[int, int] = defaultdict(int)
        for slot, name in enumerate(slot_names(graph)):
            if name in graph.scalars:
                self._slots[slot] = binder.scalar_word(name, graph.scalars[name].dtype, 1)
        self._arrays: dict[int, Array] = {}
        for buffer, dtype in self._task.reads.items():
            count = self._extent(buffer, dtype)[1]
            if is_exact:
                values = trials.exact_values(count, dtype, buffer)
            else:
                values = trials.random_values((count,), dtype, buffer, scale=0.25)
            self._place(buffer, dtype, adapters.from_numpy(values, device))
        self._poison()

    @property
    def size(self) -> int:
        """The bytes of its arrays."""
        return sum(adapters.read("a trial's array", x)[1].high for x in self._arrays.values())

    def _extent(self, buffer: int, dtype: DType) -> tuple[int, int]:
        """A buffer's elements before its address, and in all."""
        if buffer >= len(self._ports):
            work = self._planner.work
            return 0, (work.temporaries.get(buffer) or work.kept[buffer]) // dtype.size
        low, high = reach(self._ports[buffer].shape, self._ports[buffer].strides)
        before = round_up(-low, 64)
        return before, before + high

    def _place(self, buffer: int, dtype: DType, array: Array) -> None:
        self._arrays[buffer] = array
        before = self._extent(buffer, dtype)[0] * dtype.size
        self._slots[buffer] = adapters.read("a trial's array", array)[0] + before

    def _poison(self) -> None:
        for buffer, dtype in self._writes.items():
            size = self._extent(buffer, dtype)[1] * dtype.size
            self._place(buffer, dtype, adapters.filled(size, POISON, self._device))

    def load(self, choice: Choice) -> Callable[..., None]:
        """A function that runs the choice, with its constants packed."""
        target, device = self._planner.target, self._device
        launches = self._planner.launches(self._number, choice)
        owners = [adapters.filled(n, POISON, device) for n in (launches.scratch, faults.BYTES)]
        owners += [adapters.filled(size, 0, device) for size in launches.kept]
        own = [SCRATCH, FAULT, *range(KEPT, KEPT + len(launches.kept))]
        slots = [self._slots[buffer] for buffer in self._task.buffers]
        places = {buffer: Address(slot) for slot, buffer in enumerate(own, len(slots))}
        words = native.pack(slots + [adapters.read("a trial's array", x)[0] for x in owners])
        code = binaries(launches.sources, target)
        pack, launch = (
            launchers.load([*placed(steps, places)], code, device, len(words) // 8).launch
            for steps in (launches.packing, launches.steps)
        )
        pack(words, 0)

        def run(stream: int = 0) -> None:
            launch(words, stream)

        run.__dict__["keeps_alive"] = (owners, dict(self._arrays))
        return run

    def _results(self, choice: Choice) -> list[NumPyArray]:
        self._poison()
        run = self.load(choice)
        run()
        return [
            adapters.to_numpy("a trial's result", self._arrays[buffer]).view(dtype.numpy)
            for buffer, dtype in self._writes.items()
        ]

    @cached_property
    def _general(self) -> Choice:
        return general_choice(self._planner, self._number)

    @cached_property
    def _expected(self) -> list[NumPyArray]:
        return self._results(self._general)

    def matches(self, choice: Choice) -> bool:
        """Whether it writes what a general engine does, and nothing else, over poison."""
        if choice.name == self._general.name:
            return True
        triples = zip(self._results(choice), self._expected, self._writes.values(), strict=True)
        return all(
            trials.agree(result, expected, SLACK * trials.TOLERANCES.get(dtype, 0))
            for result, expected, dtype in triples
        )
