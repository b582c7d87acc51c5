"""Plan files. docs/formats.md describes the format.

A file holds no steps: those are planned again from the graph and the choices. A stored binary is
found by the hash of its source, so it can only ever stand for the kernel that it was made from.
"""

import functools
import hashlib
import json
import operator
import struct
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from fuseplan import settings
from fuseplan.engines.contract import NUMERIC_NOTES
from fuseplan.errors import GraphError, PlanFileError, UnsupportedError
from fuseplan.graph import decode, encode
from fuseplan.graph.graph import Graph
from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.deferred import DeferredBuckets
from fuseplan.planning.filters import Filters
from fuseplan.planning.planner import Planner, specializer_of
from fuseplan.planning.variants import Sketch
from fuseplan.runtime import devices, native
from fuseplan.runtime.devices import Device
from fuseplan.runtime.steps import Target
from fuseplan.symbolic import Sizes
from fuseplan.version import VERSION as RELEASE

MAGIC = b"FUSEPLAN"
VERSION = 1
HEAD = struct.Struct("<8sIQ")  # the magic, the version, and the length of the index
CHECKSUM_BYTES = 32


@functools.lru_cache(1024)
def _hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def pack(buckets: ShapeBuckets, binaries: Mapping[str, bytes]) -> bytes:
    planner, blobs = buckets.planner, bytearray()

    def add(blob: bytes) -> list[int]:
        blobs.extend(blob)
        return [len(blobs) - len(blob), len(blobs)]

    code = {source: binaries[source] for source in buckets.sources}
    code[native.source()] = native.binary(binaries)
    index = {
        "graph": encode.encode(planner.graph, with_data=False),
        "constants": {k: add(encode.constant_bytes(a)) for k, a in planner.graph.constants.items()},
        "target": asdict(planner.target),
        "filters": asdict(planner.filters),
        "choices": buckets.names,
        "sizes": buckets.landmarks,
        "release": RELEASE,
        "variants": planner.specializer.sketches(),
        "workspace": buckets.workspace_size,
        "binaries": {_hash(source): add(blob) for source, blob in code.items()},
    }
    text = json.dumps(index, allow_nan=False).encode()
    body = HEAD.pack(MAGIC, VERSION, len(text)) + text + blobs
    return body + hashlib.sha256(body).digest()


@dataclass
class Stored:
    graph: Graph
    target: Target
    filters: Filters
    choices: list[str]
    sizes: list[Sizes]
    binaries: dict[str, memoryview]  # by the hash of the source
    variants: list[Sketch]  # none if it has no Dim, or comes from another release
    workspace_size: int

    def binary(self, source: str) -> bytes | None:
        found = self.binaries.get(_hash(source))
        return None if found is None else bytes(found)

    def deferred(self, name: object) -> DeferredBuckets | None:
        """None unless it has Dims, and its binaries are all that the named device needs."""
        target, device = self._resolved(name)
        if (
            not self.variants
            or device is None
            or replace(target, cores=self.target.cores) != self.target
        ):
            return None
        target = self.target if target.kind == "cuda" else target
        specializer = specializer_of(self.graph, target, self.filters)
        specializer.expect(self.variants)
        whole = functools.partial(self.replanned, str(device))
        return DeferredBuckets(
            self.graph, device, specializer, self.binary, self.workspace_size, whole
        )

    def _resolved(self, name: object) -> tuple[Target, Device | None]:
        default = "cpu" if self.target.kind == "cpu" else "auto"
        return devices.resolve(default if name is None else name)

    def replanned(self, name: object) -> ShapeBuckets:
        """The plan for the named device: the stored one, as far as that can run there."""
        target, device = self._resolved(name)
        if target.kind != self.target.kind:
            settings.log.warning(
                "a plan for %s is planned again for %s", self.target.arch, target.arch
            )
        elif target.kind == "cuda" and self._fits(target):
            target = self.target  # another count of multiprocessors might choose other kernels
        planner = self._planner(target, device)
        chosen = planner.named(self.choices)
        buckets = ShapeBuckets(planner, chosen, self.sizes)
        is_unchanged = all(_hash(source) in self.binaries for source in buckets.sources)
        return buckets if is_unchanged else ShapeBuckets(planner, chosen)

    def own_target(self) -> str | Target:
        """What to plan for, to see the plan as it was built."""
        return self.target.arch if self.target.kind == "cuda" else self.target

    def binaries_for(self, buckets: ShapeBuckets) -> dict[str, bytes]:
        """By source, those that are still wanted and that the device can run."""
        target = buckets.planner.target
        sources = [*buckets.sources] * self._fits(target) + [native.source()]
        return {s: bytes(self.binaries[_hash(s)]) for s in sources if _hash(s) in self.binaries}

    def _fits(self, target: Target) -> bool:
        built = self.target
        if target.kind == "cuda":
            return built.arch == target.arch and built.shared_memory == target.shared_memory
        needed = (word[1:] for word in built.features.split(",") if word.startswith("+"))
        is_known = bool(built.features) or built.arch == target.arch
        return built.triple == target.triple and is_known and all(map(target.has, needed))

    def _planner(self, target: Target, device: Device | None) -> Planner:
        """Filters that ask for engines which this target lacks are dropped. Limits stay."""
        filters = self.filters
        planner = Planner(self.graph, target, device, filters)
        if all(ranking.choices for ranking in planner.rankings):
            return planner
        allow = filters.allow + tuple(note for note in filters.require if note in NUMERIC_NOTES)
        loose = replace(filters, require=(), allow=allow, engines=None, exclude_engines=())
        return Planner(self.graph, target, device, loose)


def unpack(data: bytes) -> Stored:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise PlanFileError(f"expected the bytes of a plan file, got a {type(data).__name__}.")
    view = memoryview(data)
    if view[: len(MAGIC)] != MAGIC or len(view) < HEAD.size:
        raise PlanFileError("this is not a plan file. Graph.from_json reads a graph's JSON.")
    _, version, length = HEAD.unpack_from(view)
    if version != VERSION:
        raise PlanFileError(
            f"the plan has format version {version}, and this release reads version {VERSION}."
            " If it comes from a later release, upgrade fuseplan."
        )
    body = view[:-CHECKSUM_BYTES]
    if hashlib.sha256(body).digest() != view[-CHECKSUM_BYTES:]:
        raise PlanFileError("its checksum is wrong: it was cut short or altered. Copy it again.")
    try:
        index = decode.parse(bytes(body[HEAD.size : HEAD.size + length]))
        return _read_index(index, body[HEAD.size + length :])
    except (GraphError, UnsupportedError) as error:
        raise PlanFileError(f"its contents are not valid: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise PlanFileError(f"its index is not valid: {error!r}.") from None


def _read_index(index: Any, blobs: memoryview) -> Stored:
    graph = Graph()
    decode.decode(graph, index["graph"])
    for name, (start, stop) in index["constants"].items():
        decode.hold_bytes(graph, name, blobs[start:stop])

    target = Target(**index["target"])
    types = [type(value) for value in asdict(target).values()]
    if (
        types != [str, str, int, int, str, str]
        or not 1 <= target.cores <= 1024
        or target.kind not in ("cpu", "cuda")
    ):
        raise ValueError(target)
    sizes: list[Sizes] = [{name: each[name] for name in graph.dims} for each in index["sizes"]]
    if not graph.outputs or any(type(n) is not int or n < 0 for s in sizes for n in s.values()):
        raise ValueError("a graph with no output, or a size that is no whole number")

    binaries = {key: blobs[start:stop] for key, (start, stop) in index["binaries"].items()}
    filters = Filters.parse(index["filters"])
    is_current = bool(graph.dims) and index.get("release") == RELEASE
    variants = [Sketch(*each) for each in index["variants"]] if is_current else []
    if any(each.origin.keys() != graph.dims.keys() for each in variants):
        raise ValueError("a variant of other Dims")
    choices, workspace_size = list(index["choices"]), operator.index(index.get("workspace", 0))
    return Stored(graph, target, filters, choices, sizes, binaries, variants, workspace_size)
