"""The public `Graph`: a graph that can also read arrays and be planned for a device."""

import json
import logging
from collections.abc import Mapping
from typing import Self

from fuseplan import settings
from fuseplan.dtypes import NumPyArray
from fuseplan.errors import BindError, GraphError
from fuseplan.graph import decode, encode, resize
from fuseplan.graph import graph as core
from fuseplan.graph.calls import Tensor
from fuseplan.graph.reference import evaluate
from fuseplan.layout import alignment_of, dense_strides, memory_order
from fuseplan.planning import tuning
from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.candidates import Candidate, candidates, explain
from fuseplan.planning.drafts import check_outputs
from fuseplan.planning.filters import Filters
from fuseplan.planning.passes import passes
from fuseplan.planning.plan import Plan
from fuseplan.planning.planner import Planner
from fuseplan.planning.vendors import Asking
from fuseplan.runtime import binder, devices
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, ArrayMeta


class Graph(core.Graph):
    """A computation: declare inputs, call ops on them, declare outputs, then `build`.

    A device is "auto", "cpu", "cuda", "cuda:1" or a target such as "sm_90". The filters are the
    keywords require, exclude, allow, engines, exclude_engines, max_workspace and heuristic.
    """

    def input_like(self, name: str, array: Array) -> Tensor:
        """Declare an input with an array's shape, type, strides and alignment."""
        address, meta = _read("input", name, array)
        return declare_like(self, name, meta, alignment_of(address) if meta.high else 16)

    def constant(self, name: str, array: Array) -> Tensor:
        """Declare an array whose values never change. It is copied now."""
        _, meta = _read("constant", name, array)
        strides = dense_strides(meta.shape, memory_order(meta.shape, meta.strides))
        tensor = self.input(name, meta.shape, meta.dtype, strides=strides)
        self.hold(name, adapters.to_numpy(name, array))
        return tensor

    @classmethod
    def from_ops(cls, inputs: object, ops: object, outputs: object) -> Self:
        """A graph from a plain list of ops, in any order. docs/formats.md has the details."""
        graph = cls()
        decode.build(graph, inputs, ops, outputs)
        return graph

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote: the arguments of `from_ops`, with a format version."""
        graph = cls()
        decode.decode(graph, decode.parse(text))
        return graph

    def to_json(self) -> str:
        return json.dumps(encode.encode(self), indent=1, allow_nan=False)

    def check_support(self, device: object = "auto", **filters: object) -> None:
        """Raise UnsupportedError, with each engine's reason, if the filters leave no way to run."""
        if filters:
            return self._planner(device, filters, Asking.NONE).check()
        devices.resolve(device)
        return check_outputs(self)  # the general engines take every valid graph

    def candidates(self, device: object = "auto", **filters: object) -> list[Candidate]:
        """The ways to run the graph, the most promising first. Nothing is compiled."""
        return candidates(self._planner(device, filters, Asking.ALL))

    def explain(self, device: object = "auto", **filters: object) -> str:
        """Every candidate, and for each engine that is left out, why."""
        return explain(self._planner(device, filters, Asking.ALL))

    def passes(self, device: object = "auto", **filters: object) -> dict[str, str]:
        """The graph as text after each pass of an untuned build, by name. Nothing is compiled."""
        planner = self._planner(device, filters)
        return passes(planner, planner.best())

    def build(self, device: object = "auto", *, tune: bool = False, **filters: object) -> Plan:
        """Compile the first candidate; or with `tune`, each kernel's fastest config."""
        planner = self._planner(device, filters, Asking.NONE if tune else Asking.FAVOURED)
        chosen = tuning.tune(planner) if tune else planner.best()
        if settings.log.isEnabledFor(logging.DEBUG):
            for name, text in passes(planner, chosen).items():
                settings.log.debug("%s:\n%s", name, text)
        return Plan(ShapeBuckets(planner, chosen))

    def _planner(
        self, device: object, filters: Mapping[str, object], asking: Asking = Asking.FAVOURED
    ) -> Planner:
        return Planner(self, *devices.resolve(device), Filters.parse(filters), asking)


def declare_like(graph: core.Graph, name: str, meta: ArrayMeta, alignment: int = 16) -> Tensor:
    return graph.input(name, meta.shape, meta.dtype, strides=meta.strides, alignment=alignment)


def share_constant(graph: core.Graph, name: str, array: NumPyArray) -> Tensor:
    """Declare another graph's constant with no copy. Their plans then share what is made of it."""
    tensor = declare_like(graph, name, adapters.read(name, array)[1])
    graph.constants[name] = array
    return tensor


def _read(kind: str, name: str, array: Array) -> tuple[int, ArrayMeta]:
    try:
        return adapters.read(name, array)
    except BindError as error:
        raise GraphError(f"{kind} {error}") from error.__cause__


def at_sizes_of(graph: core.Graph, arrays: Mapping[str, Array]) -> core.Graph:
    """The graph with each Dim as these inputs have it."""
    varying = [name for name, port in graph.inputs.items() if port.tensor.varies_with]
    shapes = {name: adapters.read(name, arrays[name])[1].shape for name in varying}
    if not varying:
        return graph
    sizes = resize.sizes_of(graph, shapes)
    with resize.checking(sizes):
        return resize.resized(graph, sizes)


def reference(graph: core.Graph, values: Mapping[str, Array]) -> dict[str, NumPyArray]:
    """The graph's outputs by plain NumPy: float64, exact integers, and rounding only at casts."""
    if isinstance(values, Mapping):
        values = {name: value for name, value in values.items() if name not in graph.outputs}
    arrays = [name for name in graph.inputs if name not in graph.constants]
    binder.check_names(values, [*arrays, *graph.scalars])
    graph = at_sizes_of(graph, values)
    known: dict[str, NumPyArray | float] = dict(graph.constants)
    for name in arrays:
        port, meta = graph.inputs[name], adapters.read(name, values[name])[1]
        # Any type of the same category will do, so that exact inputs can be given in float64.
        dtype = meta.dtype if meta.dtype.category == port.dtype.category else port.dtype
        binder.check_contents(binder.Parameter(name, port.shape, port.strides, dtype, 1), meta)
        known[name] = adapters.to_numpy(name, values[name])
    for name, tensor in graph.scalars.items():
        binder.scalar_word(name, tensor.dtype, values[name])
        known[name] = float(values[name]) if tensor.dtype.is_float else int(values[name])
    return evaluate(graph, known)
