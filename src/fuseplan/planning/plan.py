"""A plan: a graph's kernels, compiled and ready to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuseplan.errors import BindError, DeviceError
from fuseplan.graph.graph import Graph
from fuseplan.runtime import devices, executable
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.binder import Signature, check_names
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Executable
from fuseplan.runtime.steps import Step, Target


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
        """CUDA C++ or LLVM IR."""
        return next(step.source for step in self.steps if step.purpose != "layout copy")


class Plan:
    """Immutable. Arrays, stream and workspace come with each call, so threads can share one."""

    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        target: Target,
        device: Device | None,
        kernels: Sequence[Kernel],
        workspace_size: int,
        binaries: Mapping[str, bytes],
    ) -> None:
        self._graph, self._signature, self._target = graph, signature, target
        self._kernels, self._workspace_size, self._binaries = (
            tuple(kernels),
            workspace_size,
            binaries,
        )
        self._loaded = None if device is None else self._load(device)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each fused group."""
        return self._kernels

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every launch, layout copies included."""
        return tuple(step for kernel in self._kernels for step in kernel.steps)

    @property
    def workspace_size(self) -> int:
        """Bytes."""
        return self._workspace_size

    @property
    def notes(self) -> frozenset[str]:
        return frozenset().union(*(kernel.notes for kernel in self._kernels))

    def __call__(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """Run on inputs and scalars, given by name. Several outputs come as a tuple."""
        if arrays is not None:
            if not isinstance(arrays, Mapping):
                check_names(arrays, ())
            if named.keys() & arrays.keys():
                raise BindError(f"{sorted(named.keys() & arrays.keys())} are given twice.")
            named.update(arrays)
        results = (self._loaded or self._executable()).call(named)
        return results[0] if len(results) == 1 else tuple(results)

    def execute(self, arrays: Mapping[str, Any], workspace: Any = None, stream: Any = None) -> None:
        """Run into the caller's outputs, which `arrays` names along with the inputs."""
        (self._loaded or self._executable()).execute(arrays, workspace, stream)

    def bind(self, arrays: Mapping[str, Any], workspace: Any = None) -> Callable[..., None]:
        """Check the arguments of `execute` once. The result, `run(stream=None)`, only launches."""
        return self._executable().bind(arrays, workspace)

    def explain(self) -> str:
        """Which nodes fused into which kernel, and why each cut was made."""
        lines = [f"{self!r}"]
        for number, kernel in enumerate(self._kernels):
            knobs = " ".join(f"{name}={value}" for name, value in kernel.knobs.items())
            lines += [
                f"kernel {number}: {kernel.engine} {knobs}".rstrip(),
                f"  nodes: {', '.join(kernel.nodes)}",
            ]
            if len(kernel.steps) > 1:
                lines.append(f"  steps: {', '.join(step.purpose for step in kernel.steps)}")
            lines.append(f"  notes: {', '.join(sorted(kernel.notes))}")
            if number:
                lines.append(f"  cut: {kernel.reason}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return (
            f"Plan({self._target.kind} {self._target.arch}: {len(self._kernels)} kernel(s),"
            f" {len(self.steps)} step(s), {self._workspace_size} bytes of workspace)"
        )

    def _executable(self) -> Executable:
        """A plan built for a bare target runs on the current GPU, if that is of its kind."""
        if self._loaded is None:
            found, device = devices.resolve("cuda")
            if found.arch != self._target.arch or device is None:
                raise DeviceError(
                    f"the plan was built for {self._target.arch}, but {device} is {found.arch}."
                    " Build for 'cuda'."
                )
            self._loaded = self._load(device)
        return self._loaded

    def _load(self, device: Device) -> Executable:
        launcher = executable.load(self.steps, self._binaries, device)
        constants = {
            name: adapters.from_numpy(a, device) for name, a in self._graph.constants.items()
        }
        return Executable(self._signature, launcher, device, self._workspace_size, constants)
