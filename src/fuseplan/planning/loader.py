"""Compiles drafts and loads them on a device."""

from collections.abc import Iterable, Mapping

from fuseplan.planning.drafts import Draft
from fuseplan.runtime.binaries import binaries
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Executable, Program
from fuseplan.runtime.steps import Target
from fuseplan.symbolic import Sizes

MOST_PROGRAMS = 256


class Loader:
    def __init__(
        self, target: Target, trusted: Mapping[str, bytes] | None = None, is_trial: bool = False
    ) -> None:
        """A trial runs on, whatever its indices are."""
        self._target, self._is_trial = target, is_trial
        self.binaries = dict(trusted or {})  # by source
        self._programs: LruCache[Draft, Program] = LruCache(MOST_PROGRAMS)

    def compile(self, sources: Iterable[str]) -> None:
        self.binaries |= binaries((s for s in sources if s not in self.binaries), self._target)

    def is_loaded(self, draft: Draft) -> bool:
        return self._programs.get(draft) is not None

    def executable(self, draft: Draft, sizes: Sizes, device: Device) -> Executable:
        program = self._programs.get(draft)
        if program is None:
            self.compile(draft.sources)
            program = self._programs.put(draft, draft.load(self.binaries, device, self._is_trial))
        return program.at(sizes)

    def kernels(self, draft: Draft, sizes: Sizes, device: Device) -> list[Executable]:
        """One for each of the draft's kernels."""
        self.compile(draft.sources)
        return [program.at(sizes) for program in draft.load_kernels(self.binaries, device)]
