"""Runs steps on the CPU."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import cast

from fuseplan.runtime import native, table
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.cpu import compiler
from fuseplan.runtime.cpu.pool import shared_pool
from fuseplan.runtime.steps import Launch, Step
from fuseplan.runtime.table import STREAM, Record, Slots, Word
from fuseplan.symbolic import are_identical

_loaded: LruCache[bytes, Mapping[str, int]] = LruCache(1024)


def load(
    steps: Sequence[Step], binaries: Mapping[str, bytes], slots: Slots
) -> tuple[Launch, bytes]:
    """In the place of a stream, the pool is told of its caller."""
    pool, libraries, records = shared_pool(), [], []
    for step in steps:
        code = binaries[step.source]
        libraries.append(_loaded.get(code) or _loaded.put(code, compiler.link(code, ("kernel",))))
        record = Record(slots)
        arguments = record.add(cast(Sequence[Word], step.arguments))
        job = record.add([libraries[-1]["kernel"], arguments, step.blocks])
        record.skip_if_same(step.skipped_if_same)
        record.call(native.library()["run"], STREAM, job)
        if step.fault:
            record.call(native.library()["stop_if_set"], step.fault)
        records.append(record)
    encoded = table.of(records)
    run = table.runner(encoded)
    wants_help = not are_identical([step.blocks for step in steps], [1] * len(steps))

    def launch(words: bytes, stream: int) -> None:
        run(words, ctypes.addressof(pool.caller(wants_help)))

    launch.__dict__["keeps_mapped"] = libraries
    return launch, encoded
