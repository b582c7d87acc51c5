"""Runs steps on the CPU."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from fuseplan.runtime.arguments import Template
from fuseplan.runtime.cpu import compiler
from fuseplan.runtime.cpu.pool import shared_pool
from fuseplan.runtime.locks import Recent
from fuseplan.runtime.steps import Step

JOB_WORDS = 3  # the kernel, its arguments and its number of tasks, as pool.ll reads them

_loaded: Recent[bytes, Any] = Recent(1024)


class CpuLauncher:
    def __init__(self, steps: Sequence[Step], binaries: Mapping[str, bytes]) -> None:
        self._pool = shared_pool(binaries)
        self._libraries = []  # keeps the code mapped
        self._templates = []
        for step in steps:
            code = binaries[step.source]
            library = _loaded.get(code) or _loaded.put(code, compiler.link(code, ("kernel",)))
            template = Template(step.arguments, spare=JOB_WORDS)
            template.words[-3], template.words[-1] = library["kernel"], step.blocks
            self._libraries.append(library)
            self._templates.append((template, step.blocks))

    def prepare(self, slots: Sequence[int]) -> list[Any]:
        jobs = []
        for template, tasks in self._templates:
            words = template.fill(slots)
            words[-2] = address = ctypes.addressof(words)
            jobs.append((address + 8 * (len(words) - JOB_WORDS), tasks, words))
        return jobs

    def launch(self, jobs: list[Any], stream: int) -> None:
        for job, tasks, _ in jobs:
            self._pool.run(job, tasks)
