"""Loads steps on a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fuseplan.runtime.arguments import Template
from fuseplan.runtime.devices import Device
from fuseplan.runtime.steps import Step, Target

Launch = Callable[[list[Any], int], None]  # as `Launcher.launch`


class Launcher(Protocol):
    def prepare(self, slots: Sequence[int]) -> list[Any]:
        """The steps with these addresses and numbers filled in. Launching does not change them."""

    def launch(self, prepared: list[Any], stream: int, /) -> None: ...


def load(steps: Sequence[Step], binaries: Mapping[str, bytes], device: Device) -> Launcher:
    if any(step.library for step in steps):
        return MixedLauncher(steps, binaries, device)
    if device.kind == "cpu":
        from fuseplan.runtime.cpu.launcher import CpuLauncher

        return CpuLauncher(steps, binaries)
    from fuseplan.runtime.cuda.launcher import CudaLauncher

    return CudaLauncher(steps, binaries, device.ordinal)


class MixedLauncher:
    """For steps of which some call a library."""

    def __init__(
        self, steps: Sequence[Step], binaries: Mapping[str, bytes], device: Device
    ) -> None:
        self._parts: list[Launcher] = [
            LibraryLauncher(step, device) if step.library else load([step], binaries, device)
            for step in steps
        ]

    def prepare(self, slots: Sequence[int]) -> list[Any]:
        return [(part.launch, part.prepare(slots)) for part in self._parts]

    def launch(self, prepared: list[Any], stream: int) -> None:
        for launch, its in prepared:
            launch(its, stream)


class LibraryLauncher:
    def __init__(self, step: Step, device: Device) -> None:
        assert step.library is not None
        self._routine = step.library(step.source, device)
        self._template = Template(step.arguments, spare=0)

    def prepare(self, slots: Sequence[int]) -> list[Any]:
        return [self._routine.bind(list(self._template.fill(slots)))]

    def launch(self, prepared: list[Any], stream: int) -> None:
        prepared[0](stream)


def helper_sources(target: Target) -> list[str]:
    """Of the code that launching needs, besides the kernels."""
    if target.kind != "cpu":
        return []
    from fuseplan.runtime.cpu import pool

    return [pool.source(target.triple)]
