"""Makes a graph's recorded calls again, at other sizes or with symbols for them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

from fuseplan.errors import BindError, GraphError
from fuseplan.graph.calls import Tensor, call_again
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import Call
from fuseplan.graph.sizes import Dim, evaluated
from fuseplan.layout import Order, Shape, Strides
from fuseplan.symbolic import Sizes


class _Memory(TypedDict):
    layout: Order | None
    strides: Strides | None
    alignment: int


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


@contextlib.contextmanager
def checking(sizes: Sizes) -> Iterator[None]:
    """A graph that is not valid at the sizes of a call is the call's fault."""
    try:
        yield
    except GraphError as error:
        raise BindError(f"the graph is not valid for the sizes {dict(sizes)}: {error}") from None


def resized(graph: Graph, sizes: Sizes) -> Graph:
    """With a number or a symbol for each Dim."""
    new = Graph()
    for name, port in graph.inputs.items():
        shape = evaluated(port.tensor.shape, sizes, lambda tensor: tensor)
        new.input(name, shape, port.dtype, **_memory(port))
    new.constants = graph.constants
    counterpart = replayed(graph, new, sizes)
    for name, port in graph.outputs.items():
        dtype = None if port.node is port.tensor.node else port.dtype
        new.output(name, counterpart(port.tensor), dtype, **_memory(port))
    return new


def replayed(graph: Graph, new: Graph, sizes: Sizes) -> Callable[[Tensor], Tensor]:
    """Makes the calls of `graph` on the inputs of `new`. Gives each tensor's counterpart there."""
    results: dict[Call, tuple[Tensor, ...]] = {}
    declared = {name: new.scalar(name, tensor.dtype) for name, tensor in graph.scalars.items()}
    declared |= {name: port.tensor for name, port in new.inputs.items()}

    def counterpart(tensor: Tensor) -> Tensor:
        if tensor.call is None:
            return declared[tensor.node.attrs["name"]]
        return results[tensor.call][tensor.port]

    for call in graph.call_names():
        results[call] = call_again(call, sizes, counterpart)
    return counterpart


def _memory(port: Port) -> _Memory:
    strides = port.strides if port.layout is None else None
    return {"layout": port.layout, "strides": strides, "alignment": port.alignment}
