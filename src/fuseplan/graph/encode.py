"""A graph as plain data. It is both the stored form and the cache key. See docs/formats.md."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuseplan.graph import checks
from fuseplan.graph.calls import Registry, Tensor
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import Call

FORMAT = "fuseplan.graph"
VERSION = 1


def encode(graph: Graph) -> dict[str, Any]:
    names = graph.call_names()
    inputs = {
        name: {"shape": list(port.shape)} | _memory(port) for name, port in graph.inputs.items()
    }
    for name, array in graph.constants.items():
        little_endian = array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}")
        inputs[name]["data"] = base64.b64encode(little_endian.tobytes()).decode()
    for name, tensor in graph.scalars.items():
        inputs[name] = {"scalar": True, "dtype": str(tensor.dtype)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "inputs": inputs,
        "ops": [_entry(call, names) for call in names],
        "outputs": {
            name: {"tensor": _value(port.tensor, names)} | _memory(port)
            for name, port in graph.outputs.items()
        },
    }


def _memory(port: Port) -> dict[str, Any]:
    return {"dtype": str(port.dtype), "strides": list(port.strides), "alignment": port.alignment}


def _entry(call: Call, names: Mapping[Call, str]) -> dict[str, Any]:
    op = Registry.ops[call.op]
    entry: dict[str, Any] = {"name": names[call], "op": call.op, "inputs": {}, "attrs": {}}
    for key, value in op.signature.bind(*call.args, **call.kwargs).arguments.items():
        if key == "dtype" and value is not None:
            value = str(checks.dtype(value))
        entry["inputs" if key in op.operands else "attrs"][key] = _value(value, names)
    return entry


def _value(value: Any, names: Mapping[Call, str]) -> Any:
    if isinstance(value, Tensor):
        if value.call is None:
            return value.node.attrs["name"]
        port = f":{Registry.ops[value.call.op].ports[value.port]}" if value.port else ""
        return names[value.call] + port
    if isinstance(value, tuple):
        return [_value(item, names) for item in value]
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return ":".join("" if bound is None else str(int(bound)) for bound in bounds)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}  # JSON has no such numbers
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return "..." if value is ... else checks.integer(value, "an attribute")
