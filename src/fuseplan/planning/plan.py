"""A plan: a graph's kernels, compiled and ready to run."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fuseplan import settings
from fuseplan.errors import BindError, DeviceError, PlanFileError
from fuseplan.graph import resize
from fuseplan.planning.coverage import Coverage
from fuseplan.planning.planner import Draft, Kernel
from fuseplan.runtime import devices, launchers
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.binaries import binaries
from fuseplan.runtime.binder import check_names
from fuseplan.runtime.constants import Constants
from fuseplan.runtime.devices import Device
from fuseplan.runtime.disk import read_whole, write_atomically
from fuseplan.runtime.executable import Executable
from fuseplan.runtime.locks import Recent
from fuseplan.runtime.steps import Step

MOST_SHAPES = 1024  # that a plan with Dims keeps ready


class Plan:
    """Immutable. Arrays, stream and workspace come with each call, so threads can share one."""

    def __init__(self, coverage: Coverage, trusted: Mapping[str, bytes] | None = None) -> None:
        planner = coverage.planner
        self._coverage, self._graph, self._target = coverage, planner.graph, planner.target
        self._binaries = dict(trusted or {})  # by source
        self._compile(coverage.sources)
        self._constants = Constants(self._graph.constants)
        self._varying = [name for name, port in self._graph.inputs.items() if port.tensor.probes]
        self._ready: Recent[tuple[Any, ...], Executable] = Recent(MOST_SHAPES)
        self._largest = planner.device and self._load(coverage.largest, planner.device)
        self._only = None if self._varying else self._largest

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each fused group that a call runs. With Dims, at their maximum."""
        return self._coverage.largest.kernels

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every launch of a call, layout copies included."""
        return self._coverage.largest.steps

    @property
    def workspace_size(self) -> int:
        """Bytes, enough for every size of its Dims."""
        return self._coverage.workspace_size

    @property
    def notes(self) -> frozenset[str]:
        return self._coverage.notes

    def __call__(self, arrays: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """Run on inputs and scalars, given by name. Several outputs come as a tuple."""
        if arrays is not None:
            if not isinstance(arrays, Mapping):
                check_names(arrays, ())
            if named.keys() & arrays.keys():
                raise BindError(f"{sorted(named.keys() & arrays.keys())} are given twice.")
            named.update(arrays)
        results = (self._only or self._executable(named)).call(named)
        return results[0] if len(results) == 1 else tuple(results)

    def execute(self, arrays: Mapping[str, Any], workspace: Any = None, stream: Any = None) -> None:
        """Run into the caller's outputs, which `arrays` names along with the inputs."""
        (self._only or self._executable(arrays)).execute(arrays, workspace, stream)

    def bind(self, arrays: Mapping[str, Any], workspace: Any = None) -> Callable[..., None]:
        """Check the arguments of `execute` once. The result, `run(stream=None)`, only launches."""
        return self._executable(arrays).bind(arrays, workspace)

    def explain(self) -> str:
        """Which nodes fused into which kernel, and why each cut was made."""
        from fuseplan.planning import views

        return views.text(self._coverage)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write an SVG picture of the graph, with its kernels outlined."""
        if Path(path).suffix.lower() != ".svg":
            raise PlanFileError(f"cannot draw {path}: the picture is SVG, so end the name in .svg.")
        _write(path, self._repr_svg_().encode())

    def _repr_svg_(self) -> str:
        from fuseplan.planning import views

        return views.picture(self._coverage)

    def __repr__(self) -> str:
        from fuseplan.planning import views

        return views.summary(self._coverage)

    def __deepcopy__(self, memo: Any) -> "Plan":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle can run any code, so its binaries are trusted as well."""
        device = self._coverage.planner.device
        return Plan.from_bytes, (self.to_bytes(), True, str(device or self._target.arch))

    def to_bytes(self) -> bytes:
        """The graph, the choices and the binaries, as a plan file holds them."""
        from fuseplan.planning import files

        return files.pack(self._coverage, self._binaries)

    def save(self, path: str | os.PathLike[str]) -> None:
        _write(path, self.to_bytes())

    @staticmethod
    def from_bytes(data: bytes, trust: bool = False, device: Any = None) -> "Plan":
        """As `load`, from what `to_bytes` returned."""
        from fuseplan.planning import files

        if not isinstance(trust, bool):  # "no" must not count as true
            raise PlanFileError(f"trust must be True or False, got {trust!r}.")
        stored = files.unpack(data)
        coverage = stored.replanned(device)
        if trust:
            try:
                return Plan(coverage, stored.binaries_for(coverage))
            except DeviceError as error:  # such as a driver older than their compiler
                settings.log.warning(
                    "the stored binaries do not load, so they are rebuilt: %s", error
                )
        return Plan(coverage)

    def _compile(self, sources: Any) -> None:
        self._binaries |= binaries((s for s in sources if s not in self._binaries), self._target)

    def _executable(self, arrays: Any) -> Executable:
        largest = self._largest = self._largest or self._load(self._coverage.largest, self._gpu())
        if not self._varying or not isinstance(arrays, Mapping):
            return largest
        if not all(name in arrays for name in self._varying):
            return largest  # which says what is missing
        shapes = tuple([adapters.read(name, arrays[name])[1].shape for name in self._varying])
        return self._ready.get(shapes) or self._ready.put(
            shapes, self._resize(shapes, largest.device)
        )

    def _resize(self, shapes: tuple[Any, ...], device: Device) -> Executable:
        sizes = resize.sizes_of(self._graph, dict(zip(self._varying, shapes, strict=True)))
        draft = self._coverage.draft_at(sizes)
        if not all(source in self._binaries for source in draft.sources):
            settings.log.warning("the sizes %s need a kernel that the plan did not foresee", sizes)
            self._compile(draft.sources)
        return self._load(draft, device)

    def _gpu(self) -> Device:
        """A plan built for a bare target runs on the current GPU, if that is of its kind."""
        found, device = devices.resolve("cuda")
        if found.arch != self._target.arch or device is None:
            raise DeviceError(
                f"the plan was built for {self._target.arch}, but {device} is {found.arch}."
                " Build for 'cuda'."
            )
        return device

    def _load(self, draft: Draft, device: Device) -> Executable:
        steps, signature = draft.steps, draft.signature
        launcher = launchers.load(steps, self._binaries, device)
        held = self._constants.prepare(
            signature, draft.setup, draft.kept, steps, self._binaries, device
        )
        return Executable(signature, launcher, device, draft.workspace_size, held)


def load(path: str | os.PathLike[str], trust: bool = False, device: Any = None) -> Plan:
    """Read a plan file. Its machine code runs only with `trust=True`; otherwise the same kernels
    are built through the local cache.

    The device is by default of the kind that the plan was built for, or the CPU if there is no GPU.
    """
    try:
        return Plan.from_bytes(read_whole(Path(path)), trust, device)
    except OSError as error:
        raise PlanFileError(f"cannot read {path}: {error.strerror}.") from error
    except PlanFileError as error:
        raise PlanFileError(f"{path}: {error}") from None


def _write(path: str | os.PathLike[str], data: bytes) -> None:
    try:
        write_atomically(Path(path), data)
    except OSError as error:
        raise PlanFileError(f"cannot write {path}: {error.strerror}.") from error
