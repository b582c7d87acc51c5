"""Puts the launches of a graph's groups together, and loads the result on a device."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseplan.dtypes import NumPyArray
from fuseplan.errors import GraphError
from fuseplan.fusion.fuser import slot_names
from fuseplan.fusion.problems import FAULT, KEPT, SCRATCH
from fuseplan.fusion.work import Task, Work, split
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import MAX_NODES, ancestors
from fuseplan.lazy import cached_property
from fuseplan.planning import ranking, workspace
from fuseplan.planning.filters import Filters
from fuseplan.planning.hazards import Hazards, Span
from fuseplan.planning.launches import Launches, concrete_launches, placed, slots_of
from fuseplan.planning.workspace import Layout
from fuseplan.runtime import constants, faults, launchers
from fuseplan.runtime.binder import Parameter, Signature
from fuseplan.runtime.constants import Held, Setup
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Program
from fuseplan.runtime.steps import Address, Step, Target, sources_of
from fuseplan.symbolic import dims_in

SETUP_FILTERS = Filters(max_workspace=0)  # the user's speak of what each call runs


@dataclass(frozen=True)
class Kernel:
    """One fused group, as an engine runs it."""

    engine: str
    knobs: Mapping[str, int]
    nodes: tuple[str, ...]
    notes: frozenset[str]
    steps: tuple[Step, ...] = field(repr=False)
    reason: str = field(repr=False)  # why it is not part of an earlier kernel

    @property
    def source(self) -> str:
        """CUDA C++, LLVM IR, or what a library is told."""
        own = (step for step in self.steps if step.purpose == self.engine)
        others = (step for step in self.steps if step.purpose != "layout copy")
        return next(itertools.chain(own, others)).source


class Fusion(NamedTuple):
    """A graph as groups, with places for the buffers between them. No engine has had a say."""

    work: Work
    layout: Layout
    signature: Signature
    slots: dict[int, int]  # of the buffers that a call gives
    constants: dict[int, NumPyArray]  # by buffer


def check_outputs(graph: Graph) -> None:
    if not graph.outputs:
        raise GraphError("the graph has no output. Declare one with g.output(name, tensor).")
    if (count := len(ancestors(port.node for port in graph.outputs.values()))) > MAX_NODES:
        raise GraphError(f"the graph has {count:,} nodes; the limit is {MAX_NODES:,}. Split it.")


def fused(graph: Graph) -> Fusion:
    check_outputs(graph)
    work, buffers = split(graph), {name: i for i, name in enumerate(slot_names(graph))}
    given = [buffer for name, buffer in buffers.items() if name not in graph.constants]
    slots = {buffer: slot for slot, buffer in enumerate(given)}
    inputs = (port for name, port in graph.inputs.items() if name not in graph.constants)
    signature = Signature(
        tuple(_parameter(port, False) for port in inputs),
        tuple(_parameter(port, True) for port in graph.outputs.values()),
        tuple((name, tensor.dtype) for name, tensor in graph.scalars.items()),
        frozenset((slots[read], slots[to]) for read, to in work.in_place if read in slots),
        tuple((slots[buffers[old]], slots[buffers[new]]) for new, old in graph.overwritten.items()),
    )
    values = {buffers[name]: array for name, array in graph.constants.items()} | work.literals
    return Fusion(work, workspace.lay_out(work), signature, slots, values)


def _parameter(port: Port, is_output: bool) -> Parameter:
    shape = port.node.shape
    return Parameter(port.name, shape, port.symbolic_strides, port.dtype, port.alignment, is_output)


def setup_launches(task: Task, target: Target) -> Launches:
    best = ranking.rank(task.alternatives, target, SETUP_FILTERS, ranking.Room()).choices[0]
    return concrete_launches(task.alternatives[best.alternative], best, target)


class Draft:
    """All of a plan but its binaries, for one set of sizes or for all that its launches serve."""

    def __init__(self, fusion: Fusion, launches: Sequence[Launches], target: Target) -> None:
        self.fusion, self.signature = fusion, fusion.signature
        self.setups: list[Setup] = []
        self._held: dict[int, int] = {}  # the slot of each constant buffer that a call reads
        # The slots after the workspace's: the fault's, if indices are checked, and the constants'.
        self._fault_slot = self.signature.workspace_slot + 1
        self._first_held = self._fault_slot + bool(fusion.work.labels)
        self._packed = itertools.count(KEPT)
        for task in fusion.work.setup:
            found = setup_launches(task, target)
            written = {buffer: fusion.work.kept[buffer] for buffer in task.writes}
            self._add_setup(found.steps, self._buffers(task, found), written)
        sizes, layout = [found.scratch for found in launches], fusion.layout
        self.workspace_size = workspace.largest(itertools.starmap(layout.needs, enumerate(sizes)))
        self._hazards = Hazards(self.signature.in_place)
        starts: Iterator[int] = map(layout.scratch_start, range(len(sizes)))
        if not dims_in([*sizes, *layout.tops]):
            starts = layout.spread_scratch(sizes, self.workspace_size)
        each = zip(fusion.work.tasks, launches, starts, strict=True)
        self.kernels = tuple(itertools.starmap(self._kernel, each))

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for kernel in self.kernels for step in kernel.steps)

    @property
    def setup(self) -> tuple[Step, ...]:
        """The steps that run once, when the plan is loaded."""
        return tuple(step for setup in self.setups for step in setup.steps)

    @property
    def sources(self) -> Iterator[str]:
        return sources_of(self.setup + self.steps)

    @property
    def notes(self) -> frozenset[str]:
        return frozenset().union(*(kernel.notes for kernel in self.kernels))

    def load(self, binaries: Mapping[str, bytes], device: Device, is_trial: bool) -> Program:
        return self._program(
            self.steps, self._prepared(binaries, device), binaries, device, is_trial
        )

    def load_kernels(self, binaries: Mapping[str, bytes], device: Device) -> list[Program]:
        """A trial of each kernel by itself. All take the arrays and the workspace of the whole."""
        held = self._prepared(binaries, device)
        return [self._program(each.steps, held, binaries, device, True) for each in self.kernels]

    def _prepared(self, binaries: Mapping[str, bytes], device: Device) -> list[Held]:
        return constants.prepare(
            [*self._held], self.fusion.constants, self.setups, binaries, device
        )

    def _program(
        self,
        steps: Sequence[Step],
        held: Sequence[Held],
        binaries: Mapping[str, bytes],
        device: Device,
        is_trial: bool,
    ) -> Program:
        steps = [step._replace(fault=None) for step in steps] if is_trial else steps
        launcher = launchers.load(steps, binaries, device, self._first_held + len(self._held))
        if labels := self.fusion.work.labels:
            given = launcher.launch, device, self._fault_slot
            launch = faults.ignoring(*given) if is_trial else faults.watching(*given, labels)
            launcher = launcher._replace(launch=launch, labels=labels)
        return Program(self.signature, self.workspace_size, launcher, held, device)

    def _buffers(self, task: Task, found: Launches) -> dict[int, int]:
        """By the numbers in its launches. What they pack becomes part of the setup."""
        packed = {KEPT + number: next(self._packed) for number in range(len(found.kept))}
        buffers = dict(enumerate(task.buffers)) | packed
        if packed:
            self._add_setup(
                found.packing, buffers, dict(zip(packed.values(), found.kept, strict=True))
            )
        return buffers

    def _add_setup(
        self, steps: Sequence[Step], buffers: Mapping[int, int], written: Mapping[int, int]
    ) -> None:
        used = [own for own in slots_of(steps) if own != SCRATCH]
        reads = tuple(buffers[own] for own in used if buffers[own] not in written)
        slots = {buffer: slot for slot, buffer in enumerate((*reads, *written))}
        moved = placed(steps, {own: Address(slots[buffers[own]]) for own in used})
        self.setups.append(Setup(tuple(moved), reads, tuple(written), tuple(written.values())))

    def _kernel(self, task: Task, found: Launches, scratch_start: int) -> Kernel:
        fusion, slot = self.fusion, self.signature.workspace_slot
        places = {SCRATCH: Address(slot, scratch_start), FAULT: Address(self._fault_slot)}
        buffers = self._buffers(task, found)
        for own, buffer in buffers.items():
            if buffer in fusion.slots:
                places[own] = Address(fusion.slots[buffer])
            elif buffer in fusion.layout.offsets:
                places[own] = Address(slot, fusion.layout.offsets[buffer])
            elif own in found.slots:
                places[own] = Address(
                    self._held.setdefault(buffer, self._first_held + len(self._held))
                )
        part, steps = found.choice.parts[0], tuple(placed(found.steps, places))
        if task.is_skipped_in_place:
            steps = tuple(step._replace(skipped_if_same=(places[0], places[1])) for step in steps)
        if FAULT in task.writes:
            label = Address(self._fault_slot, 8 * faults.LABEL)
            steps = (*steps[:-1], steps[-1]._replace(fault=label))
        spans = self._spans(task, found, buffers, places)
        touched = ([spans[own] for own in slots_of([step])] for step in found.steps)
        steps = tuple(map(self._hazards.marked, steps, touched))
        knobs = dict(part.config.knobs)
        return Kernel(part.engine_name, knobs, task.nodes, found.choice.notes, steps, task.reason)

    def _spans(
        self, task: Task, found: Launches, buffers: Mapping[int, int], places: Mapping[int, Address]
    ) -> dict[int, Span]:
        """All by the numbers in its launches."""
        sizes = {own: self.fusion.work.temporaries.get(buffer) for own, buffer in buffers.items()}
        sizes[SCRATCH] = found.scratch
        written = {SCRATCH, FAULT, *(own for own in buffers if buffers[own] in task.writes)}
        return {own: Span.of(at, sizes.get(own), own in written) for own, at in places.items()}
