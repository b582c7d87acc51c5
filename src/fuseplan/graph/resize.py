"""A graph with `Dim`s at the sizes of one call: its recorded calls are made again."""

from collections.abc import Mapping
from typing import Any

from fuseplan.errors import BindError, GraphError
from fuseplan.graph.calls import Tensor, call_again
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import Call
from fuseplan.graph.sizes import Dim, evaluated
from fuseplan.layout import Shape

Sizes = Mapping[str, int]  # by the name of a Dim


def sizes_of(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """What each Dim is, given the shapes of the inputs that have one."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        declared = graph.inputs[name].tensor.shape
        if len(shape) != len(declared):
            raise BindError(f"{name!r} has shape {shape}, but the graph declares {declared}.")
        for dim, size in zip(declared, shape, strict=True):
            if not isinstance(dim, Dim):
                continue
            if size > dim.max:
                raise BindError(
                    f"{name!r} has shape {shape}, and {size} is beyond {dim!r}."
                    " Build with a larger max, or split the call."
                )
            if sizes.setdefault(dim.name, size) != size:
                raise BindError(
                    f"{name!r} has shape {shape}, which makes {dim.name!r} {size}, but it is"
                    f" {sizes[dim.name]} elsewhere. A Dim has one size in a call."
                )
    return sizes


def resized(graph: Graph, sizes: Sizes) -> Graph:
    """A BindError if the graph is not valid at these sizes."""
    try:
        return _resized(graph, sizes)
    except GraphError as error:
        raise BindError(f"the graph is not valid for the sizes {dict(sizes)}: {error}") from None


def _resized(graph: Graph, sizes: Sizes) -> Graph:
    new = Graph()
    results: dict[Call, tuple[Tensor, ...]] = {}
    declared = {name: new.scalar(name, tensor.dtype) for name, tensor in graph.scalars.items()}

    def counterpart(tensor: Tensor) -> Tensor:
        if tensor.call is None:
            return declared[tensor.node.attrs["name"]]
        return results[tensor.call][tensor.port]

    for name, port in graph.inputs.items():
        shape = evaluated(port.tensor.shape, sizes, counterpart)
        declared[name] = new.input(name, shape, port.dtype, **_memory(port))
    new.constants = graph.constants
    for call in graph.call_names():
        results[call] = call_again(call, sizes, counterpart)
    for name, port in graph.outputs.items():
        dtype = None if port.node is port.tensor.node else port.dtype
        new.output(name, counterpart(port.tensor), dtype, **_memory(port))
    return new


def _memory(port: Port) -> dict[str, Any]:
    strides = port.strides if port.layout is None else None
    return {"layout": port.layout, "strides": strides, "alignment": port.alignment}
