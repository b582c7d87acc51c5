"""Compiles kernels, through a cache in memory and one on disk."""

import importlib
import time
from collections.abc import Iterable
from typing import Protocol, cast

from fuseplan import settings
from fuseplan.runtime import stats
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.disk import Folder, digest
from fuseplan.runtime.steps import Target

folder = Folder("binaries", ".bin", limit=1 << 30)
_memory: LruCache[tuple[str, str, str], bytes] = LruCache(1024)


class Compiler(Protocol):
    def identity(self, target: Target) -> str:
        """All that decides the binary besides the source: version, options and target."""

    def compile_source(self, source: str, target: Target) -> bytes: ...


def compiler_for(target: Target) -> Compiler:
    return cast(Compiler, importlib.import_module(f"fuseplan.runtime.{target.kind}.compiler"))


def binary(source: str, target: Target, *, counted: bool = True) -> bytes:
    """The machine code for this source. The runtime's own helpers are not `counted`."""
    found, event = _memory.get((source, target.arch, target.features)), "memory_hits"
    if found is None:
        found, event = _from_disk_or_compiler(source, target)
        _memory.put((source, target.arch, target.features), found)
    if counted:
        stats.count(event)
    return found


def binaries(sources: Iterable[str], target: Target) -> dict[str, bytes]:
    """Many at once: NVRTC compiles in parallel, while LLVM has one lock."""
    distinct = list(dict.fromkeys(sources))
    missing = [s for s in distinct if _memory.get((s, target.arch, target.features)) is None]
    found = {}
    if target.kind == "cuda" and len(missing) > 1:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(settings.thread_count()) as pool:
            found = dict(zip(missing, pool.map(lambda s: binary(s, target), missing), strict=True))
    return {source: found.get(source) or binary(source, target) for source in distinct}


def _from_disk_or_compiler(source: str, target: Target) -> tuple[bytes, str]:
    compiler = compiler_for(target)
    key = digest(compiler.identity(target), source)
    if found := _read(key):
        return found, "disk_hits"
    with folder.locked(key):
        if found := _read(key):
            return found, "disk_hits"
        start = time.perf_counter()
        found = compiler.compile_source(source, target)
        settings.log.info("compiled for %s in %.2f s", target.arch, time.perf_counter() - start)
        folder.write(key, digest(key, found).encode() + found)
    return found, "compiles"


def _read(key: str) -> bytes | None:
    """An entry, unless it is missing or fails its checksum."""
    data = folder.read(key) or b""
    checksum, code = data[:64], data[64:]
    return code if checksum == digest(key, code).encode() else None
