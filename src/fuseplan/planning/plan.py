"""A plan: a graph's kernels, compiled and ready to run."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fuseplan import settings
from fuseplan.errors import BindError, DeviceError, PlanFileError
from fuseplan.graph import resize
from fuseplan.lazy import cached_property
from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.deferred import DeferredBuckets
from fuseplan.planning.drafts import Draft, Kernel
from fuseplan.planning.loader import REBUILT, Loader
from fuseplan.runtime import binder, devices, native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, Pack, PackMeta
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.disk import read_whole, write_atomically
from fuseplan.runtime.executable import Call, Executable
from fuseplan.runtime.steps import Step
from fuseplan.symbolic import Sizes

if TYPE_CHECKING:
    from fuseplan.planning.profiles import Profile

MOST_CALLS = 1024  # kinds of call, such as sizes of its Dims, that a plan keeps ready


class Names:
    """What one way of calling a plan takes."""

    def __init__(self, arrays: Sequence[str], scalars: Sequence[str]) -> None:
        self.arrays, self.all = arrays, [*arrays, *scalars]
        self.count, self.pick = len(self.all), binder.picker(arrays)


class Plan:
    """Immutable. Arrays, stream and workspace come with each call, so threads can share one."""

    def __init__(
        self,
        buckets: ShapeBuckets | DeferredBuckets,
        trusted: Mapping[str, bytes] | None = None,
        is_trial: bool = False,
    ) -> None:
        graph = self._graph = buckets.graph
        self._given, self._target = buckets, buckets.target
        self._loader = Loader(self._target, trusted, is_trial)
        inputs = [name for name in graph.inputs if name not in graph.constants]
        outputs, scalars = [*graph.outputs], [*graph.scalars]
        self._scalars = [(name, tensor.dtype) for name, tensor in graph.scalars.items()]
        self._allocating, self._into = Names(inputs, scalars), Names(inputs + outputs, scalars)
        self._varying = {
            n: i for i, n in enumerate(inputs) if self._graph.inputs[n].tensor.varies_with
        }
        self._calls: LruCache[PackMeta, Call] = LruCache(MOST_CALLS)
        self._largest: Executable | None = None
        if isinstance(buckets, ShapeBuckets):
            self._loader.compile(buckets.sources)
            if buckets.device:
                self._executable()
        else:
            self._loader.stored = buckets.binary

    @cached_property
    def _buckets(self) -> ShapeBuckets:
        return self._given if isinstance(self._given, ShapeBuckets) else self._given.whole

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each fused group that a call runs. With Dims, at their maximum."""
        return self._buckets.largest.kernels

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every launch of a call, layout copies included."""
        return self._buckets.largest.steps

    @property
    def workspace_size(self) -> int:
        """Bytes, enough for every size of its Dims."""
        return self._given.workspace_size

    @property
    def notes(self) -> frozenset[str]:
        return self._buckets.notes

    def __call__(self, arrays: Mapping[str, Array] | None = None, /, **named: Array) -> Array:
        """Run on inputs and scalars, given by name. Several outputs come as a tuple."""
        if arrays is not None:
            if not isinstance(arrays, Mapping):
                binder.check_names(arrays, ())
            if named.keys() & arrays.keys():
                raise BindError(f"{sorted(named.keys() & arrays.keys())} are given twice.")
            named.update(arrays)
        call, pack, scalars = self._read(named, self._allocating)
        results = call.allocating(pack, scalars)
        return results[0] if len(results) == 1 else tuple(results)

    def execute(
        self, arrays: Mapping[str, Array], workspace: Array = None, stream: object = None
    ) -> None:
        """Run into the caller's outputs, which `arrays` names along with the inputs."""
        call, pack, scalars = self._read(arrays, self._into)
        call.into(pack, scalars, workspace, stream)

    def bind(self, arrays: Mapping[str, Array], workspace: Array = None) -> Callable[..., None]:
        """Check the arguments of `execute` once. The result, `run(stream=None)`, only launches."""
        call, pack, scalars = self._read(arrays, self._into)
        return call.bound(pack, scalars, workspace)

    def profile(self, arrays: Mapping[str, Array] | None = None) -> "Profile":
        """Each kernel's time beside its floor, the largest first. `arrays` are those of a call or
        of `execute`, and none is written. By default they are random, and Dims at their maximum."""
        from fuseplan.planning import profiles, trials

        device = self._executable().device
        given = trials.private_arrays(self._graph, device) if arrays is None else arrays
        if isinstance(given, Mapping):
            given = {name: x for name, x in given.items() if name not in self._graph.outputs}
        _, pack, scalars = self._read(given, self._allocating)
        return profiles.measure(self._loader, *self._draft_for(pack.metas), device, pack, scalars)

    def explain(self) -> str:
        """Which nodes fused into which kernel, and why each cut was made."""
        from fuseplan.planning import views

        return views.text(self._buckets)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write an SVG picture of the graph, with its kernels outlined."""
        if Path(path).suffix.lower() != ".svg":
            raise PlanFileError(f"cannot draw {path}: the picture is SVG, so end the name in .svg.")
        _write(path, self._repr_svg_().encode())

    def _repr_svg_(self) -> str:
        from fuseplan.planning import views

        return views.picture(self._buckets)

    def __repr__(self) -> str:
        from fuseplan.planning import views

        return views.summary(self._buckets)

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle can run any code, so its binaries are trusted as well."""
        device = self._buckets.planner.device
        return Plan.from_bytes, (self.to_bytes(), True, str(device or self._target.arch))

    def to_bytes(self) -> bytes:
        """The graph, the choices and the binaries, as a plan file holds them."""
        from fuseplan.planning import files

        self._loader.compile(self._buckets.sources)
        return files.pack(self._buckets, self._loader.binaries)

    def save(self, path: str | os.PathLike[str]) -> None:
        _write(path, self.to_bytes())

    @staticmethod
    def from_bytes(data: bytes, trust: bool = False, device: object = None) -> "Plan":
        """As `load`, from what `to_bytes` returned."""
        from fuseplan.planning import files

        if not isinstance(trust, bool):  # "no" must not count as true
            raise PlanFileError(f"trust must be True or False, got {trust!r}.")
        stored = files.unpack(data)
        if trust and (deferred := stored.deferred(device)):
            return Plan(deferred)
        buckets = stored.replanned(device)
        if trust:
            try:
                return Plan(buckets, stored.binaries_for(buckets))
            except DeviceError as error:  # such as a driver older than their compiler
                settings.log.warning(REBUILT, error)
        return Plan(buckets)

    def _for_trials(self) -> "Plan":
        checks_indices = self._buckets.planner.work.labels
        return Plan(self._buckets, self._loader.binaries, is_trial=True) if checks_indices else self

    def _read(self, given: Mapping[str, Array], names: Names) -> tuple[Call, Pack, bytes]:
        if type(given) is not dict or len(given) != names.count:
            binder.check_names(given, names.all)
        try:
            pack = adapters.read_all(names.pick(given), names.arrays)
            scalars = self._scalar_words(given) if self._scalars else b""
        except KeyError:
            binder.check_names(given, names.all)
            raise
        return self._calls.get(pack.metas) or self._new_call(pack.metas), pack, scalars

    def _scalar_words(self, given: Mapping[str, object]) -> bytes:
        return native.pack([binder.scalar_word(n, dtype, given[n]) for n, dtype in self._scalars])

    def _new_call(self, metas: PackMeta) -> Call:
        if not self._varying:
            return self._calls.put(metas, Call(self._executable(), metas))
        device = self._given.device or self._executable().device
        draft, sizes = self._draft_for(metas)
        if not self._loader.is_loaded(draft) and not all(map(self._loader.has, draft.sources)):
            settings.log.warning("the sizes %s need a kernel that the plan did not foresee", sizes)
        return self._calls.put(metas, Call(self._loader.executable(draft, sizes, device), metas))

    def _draft_for(self, metas: PackMeta) -> tuple[Draft, Sizes]:
        if not self._varying:
            return self._buckets.largest, {}
        shapes = {name: metas.each[slot].shape for name, slot in self._varying.items()}
        sizes = resize.sizes_of(self._graph, shapes)
        with resize.checking(sizes):
            return self._given.draft_at(sizes), sizes

    def _executable(self) -> Executable:
        """With Dims, at their maximum."""
        if self._largest is None:
            device = self._given.device or self._gpu()
            self._largest = self._loader.executable(self._buckets.largest, {}, device)
        return self._largest

    def _gpu(self) -> Device:
        """A plan built for a bare target runs on the current GPU, if that is of its kind."""
        found, device = devices.resolve("cuda")
        if found.arch != self._target.arch or device is None:
            raise DeviceError(
                f"the plan was built for {self._target.arch}, but {device} is {found.arch}."
                " Build for 'cuda'."
            )
        return device


def load(path: str | os.PathLike[str], trust: bool = False, device: object = None) -> Plan:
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
