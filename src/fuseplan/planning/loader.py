"""Compiles drafts and loads them on a device."""

from collections.abc import Callable, Iterable, Mapping

from fuseplan import settings
from fuseplan.errors import DeviceError
from fuseplan.planning.drafts import Draft
from fuseplan.runtime import native
from fuseplan.runtime.binaries import binaries
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Executable, Program
from fuseplan.runtime.steps import Target
from fuseplan.symbolic import Sizes

MOST_PROGRAMS = 256
REBUILT = "the stored binaries do not load, so they are rebuilt: %s"


class Loader:
    def __init__(
        self, target: Target, trusted: Mapping[str, bytes] | None = None, is_trial: bool = False
    ) -> None:
        """A trial runs on, whatever its indices are."""
        self._target, self._is_trial = target, is_trial
        self.binaries = dict(trusted or {})  # by source
        self.stored: Callable[[str], bytes | None] | None = None  # finds more that are trusted
        self._programs: LruCache[Draft, Program] = LruCache(MOST_PROGRAMS)

    def has(self, source: str) -> bool:
        if source not in self.binaries and self.stored and (found := self.stored(source)):
            self.binaries[source] = found
        return source in self.binaries

    def compile(self, sources: Iterable[str]) -> None:
        if self.stored:
            self.has(native.source())
        self.binaries |= binaries([s for s in sources if not self.has(s)], self._target)

    def is_loaded(self, draft: Draft) -> bool:
        return self._programs.get(draft) is not None

    def executable(self, draft: Draft, sizes: Sizes, device: Device) -> Executable:
        program = self._programs.get(draft)
        if program is None:
            program = self._programs.put(draft, self._loaded(draft, device))
        return program.at(sizes)

    def _loaded(self, draft: Draft, device: Device) -> Program:
        self.compile(draft.sources)
        try:
            return draft.load(self.binaries, device, self._is_trial)
        except DeviceError as error:  # such as a driver older than their compiler
            if self.stored is None:
                raise
            settings.log.warning(REBUILT, error)
        self.binaries, self.stored = {}, None
        return self._loaded(draft, device)

    def kernels(self, draft: Draft, sizes: Sizes, device: Device) -> list[Executable]:
        """One for each of the draft's kernels."""
        self.compile(draft.sources)
        return [program.at(sizes) for program in draft.load_kernels(self.binaries, device)]
