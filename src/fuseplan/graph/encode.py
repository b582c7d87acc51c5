"""A graph as plain data. It is both the stored form and the cache key. See docs/formats.md."""

import base64
import math
from collections.abc import Mapping

import numpy as np

from fuseplan.dtypes import NumPyArray
from fuseplan.graph import checks
from fuseplan.graph.calls import Registry, Tensor
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import Call
from fuseplan.graph.ops.packing import find_kind
from fuseplan.graph.sizes import Axis, Dim, Formula, Size
from fuseplan.graph.values import Json

FORMAT = "fuseplan.graph"
VERSION = 1


def encode(graph: Graph, *, with_data: bool = True) -> dict[str, Json]:
    names = graph.call_names()
    inputs = {
        name: {"shape": plain(port.tensor.shape, names)} | _memory(port)
        for name, port in graph.inputs.items()
    }
    for name, array in graph.constants.items() if with_data else ():
        inputs[name]["data"] = base64.b64encode(constant_bytes(array)).decode()
    for name, tensor in graph.scalars.items():
        inputs[name] = {"scalar": True, "dtype": str(tensor.dtype)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "inputs": inputs,
        "ops": [entry(call, names) for call in names],
        "outputs": {
            name: {"tensor": plain(port.tensor, names)} | _memory(port)
            for name, port in graph.outputs.items()
        },
    }


def constant_bytes(array: NumPyArray) -> bytes:
    """Row-major and little-endian."""
    return array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False).tobytes()


def _memory(port: Port) -> dict[str, Json]:
    if port.tensor.varies_with and port.layout is not None:  # its strides follow the sizes
        placed = {"layout": list(port.layout)}
    else:
        placed = {"strides": list(port.strides)}
    return {"dtype": str(port.dtype), **placed, "alignment": port.alignment}


def entry(call: Call, names: Mapping[Call, str]) -> dict[str, Json]:
    op = Registry.ops[call.op]
    inputs: dict[str, Json] = {}
    attrs: dict[str, Json] = {}
    for key, value in op.signature.bind(*call.args, **call.kwargs).arguments.items():
        if key in ("dtype", "scale_dtype", "kind") and value is not None:
            value = find_kind(value) or str(checks.dtype(value))
        (inputs if key in op.operands else attrs)[key] = plain(value, names)
    return {"name": names[call], "op": call.op, "inputs": inputs, "attrs": attrs}


def plain(value: object, names: Mapping[Call, str]) -> Json:
    if isinstance(value, Tensor):
        if value.call is None:
            return str(value.node.attrs["name"])
        port = f":{Registry.ops[value.call.op].port(value.port)}" if value.port else ""
        return names[value.call] + port
    if isinstance(value, tuple):
        return [plain(item, names) for item in value]
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        if any(isinstance(bound, Size) for bound in bounds):
            return {"slice": plain(bounds, names)}
        return ":".join("" if bound is None else str(int(bound)) for bound in bounds)
    if isinstance(value, Dim):
        return {"dim": value.name, "max": value.max}
    if isinstance(value, Axis):
        return {"size_of": plain(value.tensor, names), "axis": value.axis}
    if isinstance(value, Formula):
        return {value.symbol: plain(value.operands, names)}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}  # JSON has no such numbers
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return "..." if value is ... else checks.integer(value, "an attribute")
