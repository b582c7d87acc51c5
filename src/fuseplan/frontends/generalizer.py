"""Gives a fused function one plan for all its batches or lengths, once it has met a few.

The function is still traced for each shape, since Python may do anything with one. Where it makes
the same calls as before, those are not fused again. Kernels are chosen as for that shape alone.
"""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from fuseplan.errors import GraphError
from fuseplan.frontends.dynamic import DynamicPlan, Pattern, pattern_of
from fuseplan.frontends.graph import Graph
from fuseplan.graph import resize
from fuseplan.graph.calls import Registry, Tensor
from fuseplan.runtime.arrays.meta import PackMeta
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Executable
from fuseplan.symbolic import Sizes

PATIENCE = 3  # shapes that are planned by themselves; symbols cost more to plan, once
MOST_DIMS = 2  # with more, shapes are seldom alike enough to share a plan
MOST_KEPT = 64


@dataclass
class History:
    first: PackMeta
    shapes: int = 0
    plans: LruCache[Hashable, DynamicPlan] = field(default_factory=lambda: LruCache(MOST_KEPT))


class Generalizer:
    def __init__(self, options: Mapping[str, Hashable]) -> None:
        self._is_tuned = bool(options.get("tune"))
        self._filters = {name: value for name, value in options.items() if name != "tune"}
        self._histories: LruCache[Hashable, History] = LruCache(MOST_KEPT)

    def executable(self, graph: Graph, metas: PackMeta, device: Device) -> Executable | None:
        """None if the graph is to be planned by itself."""
        program = None if self._is_tuned else _program(graph)
        if program is None:
            return None
        key = program, device, tuple(len(meta.shape) for meta in metas.each)
        history = self._histories.get(key) or self._histories.put(key, History(metas))
        history.shapes += 1
        if history.shapes <= PATIENCE:
            return None

        sizes: dict[str, int] = {}
        patterns = tuple(_patterns(history.first, metas, sizes))
        if not 0 < len(sizes) <= MOST_DIMS:
            return None
        plan = history.plans.get(patterns)
        if plan is None:
            trace = functools.partial(_trace, graph, patterns)
            plan = DynamicPlan(trace, [*sizes], device, self._filters, is_exact=True)
            history.plans.put(patterns, plan)
        with contextlib.suppress(GraphError):
            return plan.at(sizes)[1]
        return None


def _program(graph: Graph) -> str | None:
    """All that a trace has recorded, but for its inputs' sizes. None if it cannot be made again."""
    names = graph.call_names()
    if any(call.op not in Registry.ops for call in names):
        return None

    def plain(value: object) -> object:
        if isinstance(value, Tensor):
            return [names[value.call], value.port] if value.call else [value.node.attrs["name"]]
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    calls = [(call.op, plain(call.arguments), *call.kwargs) for call in names]
    outputs = {name: plain(port.tensor) for name, port in graph.outputs.items()}
    return repr(([*graph.inputs], [*graph.scalars], calls, outputs))


def _patterns(first: PackMeta, metas: PackMeta, sizes: dict[str, int]) -> list[Pattern]:
    """Axes that have changed alike, from the first shapes to these, share a Dim."""
    names: dict[tuple[int, int], str] = {}
    found = []
    for old, meta, alignment in zip(first.each, metas.each, metas.alignments, strict=True):
        axes = [
            None if pair[0] == pair[1] else names.setdefault(pair, f"d{len(names)}")
            for pair in zip(old.shape, meta.shape, strict=True)
        ]
        found.append(pattern_of(meta, alignment, axes, [None] * len(axes), sizes))
    return found


def _trace(traced: Graph, patterns: Sequence[Pattern], sizes: Sizes) -> Graph:
    graph = Graph()
    for name, pattern in zip(traced.inputs, patterns, strict=True):
        pattern.declare(graph, name, sizes)
    counterpart = resize.replayed(traced, graph, {})
    for name, port in traced.outputs.items():
        graph.output(name, counterpart(port.tensor))
    return graph
