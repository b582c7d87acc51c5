"""The tuning cache: one readable JSON file for each group that was timed."""

import functools
import importlib.util
import json
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict

from fuseplan.engines.contract import vendors_for
from fuseplan.planning.choices import Choice
from fuseplan.planning.planner import Planner
from fuseplan.runtime import devices
from fuseplan.runtime.binaries import compiler_for
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.disk import Folder, digest
from fuseplan.version import VERSION

folder = Folder("tuning", ".json", limit=64 << 20)
_memory: LruCache[str, str] = LruCache(4096)  # winners, in case the folder cannot be written


class Key:
    """All that a group's timings depend on."""

    def __init__(self, planner: Planner, task: int, device: Device) -> None:
        target, problems = planner.target, planner.work.tasks[task].alternatives[0].problems
        self._planner, self._task = planner, task
        self._nodes = planner.work.tasks[task].nodes
        self._fields = {
            "fuseplan": VERSION,
            "device": devices.name_of(device),
            "cores": target.cores,
            "compiler": compiler_for(target).identity(target),
            "libraries": {each.name: _installed(each.package) for each in vendors_for(target.kind)},
            "filters": asdict(planner.filters),
            "problems": list(map(repr, problems)),
            "offered": [choice.name for choice in planner.rankings[task].choices],
        }
        self.digest = digest(json.dumps(self._fields))

    def locked(self) -> AbstractContextManager[None]:
        return folder.locked(self.digest)

    def winner(self) -> Choice | None:
        """None if there is no record, or if it is damaged."""
        try:
            name = json.loads(folder.read(self.digest) or b"")["winner"]
        except (KeyError, RecursionError, TypeError, ValueError):
            name = None
        find = functools.partial(self._planner.find, self._task)
        return find(name) or find(_memory.get(self.digest))

    def record(self, times: Mapping[str, float]) -> None:
        """The winner comes first."""
        if not times:
            return
        winner = next(iter(times))
        seconds = {name: time for name, time in times.items() if math.isfinite(time)}
        entry = {"nodes": self._nodes, "winner": winner, "seconds": seconds, "key": self._fields}
        if not folder.write(self.digest, json.dumps(entry, indent=1).encode()):
            _memory.put(self.digest, winner)


@functools.cache
def _installed(package: str) -> float | None:
    """When a package was installed. To ask its library for a version would take far longer."""
    try:
        spec = importlib.util.find_spec(package)
        return max(map(os.path.getmtime, (spec and spec.submodule_search_locations) or ()))
    except (ImportError, OSError, ValueError):
        return None
