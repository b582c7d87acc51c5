"""A graph's list of execution plans, which are our candidates."""

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseplan.compat.cudnn import buffers
from fuseplan.compat.cudnn.enums import Word, behavior_note, heur_mode, knob_type, numerical_note
from fuseplan.compat.cudnn.lowering import Lowered, Variant
from fuseplan.compat.cudnn.overrides import Override
from fuseplan.compat.cudnn.packs import Call, Ports
from fuseplan.engines.contract import vendors_for
from fuseplan.planning.candidates import Candidate
from fuseplan.runtime.arrays.meta import Array, Pack
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.executable import Executable

MOST_LISTED = 6  # of the ranked candidates; programs build all that are listed
MOST_VARIANTS = 64
MOST_CALLS = 256  # sets of buffers that need no checking again
NOTES = {
    "tensor_core": numerical_note.TENSOR_CORE,
    "tf32": numerical_note.DOWN_CONVERT_INPUTS,
    "runtime_compilation": behavior_note.RUNTIME_COMPILATION,
    "graph_capture": behavior_note.SUPPORTS_CUDA_GRAPH_NATIVE_API,
}


class knob(NamedTuple):
    type: Word
    min_value: int
    max_value: int
    stride: int


class Plan:
    """One entry. Once built, it runs whatever variants of the graph its calls turn out to need."""

    def __init__(self, candidate: Candidate, lowered: Lowered, device: Device) -> None:
        self.name, self.workspace_size = candidate.name, candidate.workspace_size
        self.notes = {NOTES[note] for note in candidate.notes if note in NOTES}
        self.notes.add(numerical_note.STRICT_NAN_PROP)
        self.is_built = False
        self._candidate, self._lowered, self._device = candidate, lowered, device
        self._ready: LruCache[Hashable, tuple[Lowered, Executable]] = LruCache(MOST_VARIANTS)
        self._calls: LruCache[Hashable, Call] = LruCache(MOST_CALLS)
        self._ports = Ports(lowered)

    @property
    def engine(self) -> str:
        return self.name.split(" + ")[0].split("_")[0]

    def build(self) -> None:
        self.variant(Variant(), self._device)
        self.is_built = True

    def variant(self, variant: Variant, device: Device) -> tuple[Lowered, Executable]:
        key = (variant, device)
        return self._ready.get(key) or self._ready.put(key, self._planned(variant, device))

    def _planned(self, variant: Variant, device: Device) -> tuple[Lowered, Executable]:
        lowered, candidate = self._lowered, self._candidate
        if (variant, device) != (Variant(), self._device):
            lowered = lowered.varied(variant)
            found = ranked(lowered, device, allow=sorted(candidate.notes & {"tf32"}))
            # Like this one if it can be, and above all with no notes that this one lacks.
            alike = (each for each in found if each.name == self.name)
            plain = (each for each in found if each.notes <= candidate.notes)
            candidate = next(alike, None) or next(plain, found[0])
        return lowered, candidate.build()._executable()

    def run(
        self,
        pack: object,
        workspace: Array,
        stream: int | None,
        overrides: tuple[Override, ...] = (),
    ) -> None:
        arrays, scalars = self._ports.split(pack)
        found = buffers.read_all(arrays, self._ports.labels)
        key = (found.metas, found.addresses, overrides)
        call = self._calls.get(key) or self._calls.put(key, self._checked(found, overrides))
        call.run(found, scalars, workspace, stream)

    def _checked(self, pack: Pack, overrides: tuple[Override, ...]) -> Call:
        found = dict(zip(self._ports.arrays, buffers.each_of(pack), strict=True))
        device = self._ports.device(found, self._device)
        lowered, executable = self.variant(self._ports.variant(found, overrides), device)
        promised = self.workspace_size if not overrides and device == self._device else 0
        return Call(lowered, executable, found, promised)


def ranked(lowered: Lowered, device: Device, **filters: object) -> list[Candidate]:
    vendors = [vendor.name for vendor in vendors_for(device.kind)]
    return lowered.graph.candidates(str(device), exclude_engines=vendors, **filters)


def listed(lowered: Lowered, device: Device, mode: Word, known: Sequence[str]) -> list[Candidate]:
    """The best few, and one of each kind that a program may select. Those that a kernel cache
    knows come first."""

    def cached(candidates: list[Candidate]) -> list[Candidate]:
        return [each for each in candidates if each.name in known][:1]

    general = ranked(lowered, device, heuristic="fallback")
    lean = [next((each for each in general if not each.workspace_size), general[0])]
    if mode is heur_mode.FALLBACK:
        return _distinct([*cached(general), general[0], *lean])

    # As in cuDNN, FLOAT runs in TF32 unless the program or the environment bars that.
    rounds = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    found = ranked(lowered, device, allow=["tf32"] if rounds else [])
    best = [*cached(found), *found[:MOST_LISTED]]
    if any("tf32" in each.notes for each in best):
        best += ranked(lowered, device)[:1]
    no_workspace = [each for each in found if not each.workspace_size][:1]
    return _distinct([*best, *no_workspace, *lean])


def _distinct(candidates: Iterable[Candidate]) -> list[Candidate]:
    return list({candidate.name: candidate for candidate in candidates}.values())


def by_engine(lowered: Lowered, device: Device) -> list[list[Plan]]:
    """For programs that choose by hand. An engine's one knob numbers its plans."""
    engines: dict[str, list[Plan]] = {}
    for plan in (Plan(each, lowered, device) for each in ranked(lowered, device)):
        engines.setdefault(plan.engine, []).append(plan)
    return list(engines.values())


def knobs_of(plans: Sequence[Plan]) -> list[knob]:
    return [knob(knob_type.KERNEL_CFG, 0, len(plans) - 1, 1)]


@dataclass
class Selection:
    """What the program has barred."""

    required: set[Word] = field(default_factory=set)
    barred: set[Word] = field(default_factory=set)
    names: list[str] = field(default_factory=list)
    workspace: float = float("inf")

    def objection(self, plan: Plan, device: Device) -> str | None:
        # A CPU has no tensor cores and no graphs, and the same program should run there.
        excused = {NOTES["tensor_core"], NOTES["graph_capture"]} if device == CPU else set()
        if lacking := self.required - plan.notes - excused:
            return f"it lacks the notes {sorted(map(str, lacking))}"
        if found := self.barred & plan.notes:
            return f"it has the notes {sorted(map(str, found))}"
        if any(text in plan.name for text in self.names):
            return f"its name has one of {self.names}"
        if plan.workspace_size > self.workspace:
            return f"it needs {plan.workspace_size} bytes of workspace"
        return None
