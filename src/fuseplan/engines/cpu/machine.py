"""What the CPU engines need to know of a target."""

import functools
from typing import NamedTuple

from fuseplan.runtime.steps import Target

CLOCK = 3e9  # for estimates
BYTES_PER_SECOND = 20e9
CALL = 1e-6

NOTES = frozenset({"runtime_compilation"})


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    has_masks: bool  # masked loads and stores cost no more than plain ones
    converts_float16: bool
    has_fma: bool
    # AMD's cores miss the cache slowly on masked loads, and read one stream faster than several.
    is_zen: bool = False

    def lanes(self, size: int = 4) -> int:
        return self.vector_bytes // max(size, 4)


@functools.cache
def machine_of(target: Target) -> Machine:
    if target.triple.startswith(("aarch64", "arm64")):
        return Machine(16, 32, has_masks=False, converts_float16=True, has_fma=True)
    is_zen = target.arch.startswith("znver")
    if all(target.has(f"avx512{part}") for part in ("f", "bw", "vl", "dq")):
        return Machine(
            64, 32, has_masks=not is_zen, converts_float16=True, has_fma=True, is_zen=is_zen
        )
    width = 32 if target.has("avx2") else 16
    return Machine(width, 16, False, target.has("f16c"), target.has("fma"), is_zen)
