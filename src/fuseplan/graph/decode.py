"""Builds a graph from plain data: a list of ops in any order, wired by name."""

import base64
import binascii
import heapq
import inspect
import json
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias, TypeGuard

import numpy as np

from fuseplan.errors import GraphError, suggest
from fuseplan.graph import values
from fuseplan.graph.calls import PublicOp, Registry, Tensor, recorded
from fuseplan.graph.encode import FORMAT, VERSION
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import MAX_NODES, Attribute

INPUT_KEYS = ("shape", "dtype", "layout", "strides", "alignment", "scalar", "data")
OP_KEYS = ("name", "op", "inputs", "attrs", "factors", "dtype")
OUTPUT_KEYS = ("tensor", "dtype", "layout", "strides", "alignment")
LONGEST_TEXT = 2**31
SHORT_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"}

Entry: TypeAlias = Mapping[str, Attribute]  # of the list of ops


def parse(text: str | bytes) -> object:
    """JSON in any Unicode encoding. A repeated key is an error, not a silent overwrite."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found:
                raise GraphError(f"the JSON has the key {key!r} twice in one object. Rename one.")
            found[key] = value
        return found

    if not isinstance(text, str | bytes | bytearray):
        raise GraphError(f"expected JSON text, got a {type(text).__name__}.")
    if len(text) > LONGEST_TEXT:
        raise GraphError(
            f"the JSON has {len(text):,} bytes; the limit is {LONGEST_TEXT:,}. Keep large constants"
            " in a plan file, or pass them as inputs."
        )
    try:
        unmarked = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(unmarked, object_pairs_hook=without_repeats)
    except UnicodeDecodeError as error:
        raise GraphError(f"the graph is not Unicode text ({error}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise GraphError(f"the graph is not valid JSON: {error}.") from None


def decode(graph: Graph, data: object) -> None:
    """Fill an empty graph from what `encode` made, or a person wrote."""
    if not isinstance(data, Mapping) or data.get("format", FORMAT) != FORMAT:
        raise GraphError("this is not a fuseplan graph: an object with inputs, ops and outputs.")
    check_version(data.get("version", VERSION))
    _check_keys(data, ("format", "version", "inputs", "ops", "outputs"), "the graph")
    build(graph, data.get("inputs", {}), data.get("ops", []), data.get("outputs", {}))


def check_version(version: object) -> None:
    if version != VERSION or version is True:
        raise GraphError(
            f"the graph has format version {version!r}, and this release reads version {VERSION}."
            " If it comes from a later release, upgrade fuseplan."
        )


def build(graph: Graph, inputs: object, ops: object, outputs: object) -> None:
    if not isinstance(inputs, Mapping) or not isinstance(outputs, Mapping) or not _is_list(ops):
        raise GraphError("inputs and outputs must be dicts by name, and ops must be a list.")
    if (count := max(map(len, (inputs, ops, outputs)))) > MAX_NODES:
        raise GraphError(
            f"it lists {count:,} entries; the limit is {MAX_NODES:,}. Split the graph."
        )
    wires = wired({name: _input(graph, name, spec) for name, spec in inputs.items()}, ops)
    for name, spec in outputs.items():
        options = dict(spec) if isinstance(spec, Mapping) else {"tensor": spec}
        _check_keys(options, OUTPUT_KEYS, f"output {name!r}")
        with _within(f"output {name!r}"):
            tensor = wires.find(options.pop("tensor", None))
        graph.output(name, tensor, **options)


def wired(inputs: Mapping[str, Attribute], ops: Sequence[object]) -> "Wires":
    """Makes the calls of a list of ops."""
    wires = Wires(inputs)
    for number, entry in enumerate(ops):
        wires.declare(number, entry)
    for entry in wires.in_order():
        with _within(f"op {entry['name']!r}"):
            wires.results[entry["name"]] = _call(entry, wires)
    return wires


class Wires:
    """The tensors that names refer to."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self.inputs = inputs
        self.entries: dict[str, Entry] = {}
        self.results: dict[str, tuple[Tensor, ...]] = {}

    def declare(self, number: int, entry: object) -> None:
        entry = entry if isinstance(entry, Mapping) else {}
        name = entry.get("name")
        if not isinstance(name, str) or not name or ":" in name:
            raise GraphError(f"entry {number} of ops needs a 'name': some text with no colon.")
        if name in self.entries or name in self.inputs:
            raise GraphError(f"op {name!r} (entry {number}) repeats a name. Give each its own.")
        _check_keys(entry, OP_KEYS, f"op {name!r}")
        self.entries[name] = entry

    def _producer(self, reference: object) -> str | None:
        """The op that a reference names; None for an input."""
        if not isinstance(reference, str):
            raise GraphError(f"expected the name of an input or an op, got {reference!r:.60}.")
        if reference in self.inputs:
            return None
        name = reference.partition(":")[0]
        if name not in self.entries:
            known = [*self.inputs, *self.entries]
            raise GraphError(f"{reference!r} names no input and no op. {suggest(name, known)}")
        return name

    def find(self, reference: object) -> Tensor:
        name = self._producer(reference)
        assert isinstance(reference, str)
        if name is None:
            return self.inputs[reference]
        results = self.results[name]
        ports = [*map(_op(self.entries[name]).port, range(len(results)))]
        port = reference.partition(":")[2]
        if port in ports and results[ports.index(port)] is not None:
            return results[ports.index(port)]
        if reference != name and port != "y":
            raise GraphError(f"op {name!r} has no result {port!r}. {suggest(port, ports)}")
        return results[0]

    def in_order(self) -> Iterator[Entry]:
        """Producers before their users, and otherwise as listed."""
        names = list(self.entries)
        waiting: dict[str, set[str]] = {}
        users = defaultdict(list)
        for number, (name, entry) in enumerate(self.entries.items()):
            with _within(f"op {name!r}"):
                sized = values.sized_tensors([entry.get("inputs"), entry.get("attrs")])
                producers = map(self._producer, [*_references(entry.get("inputs")), *sized])
                waiting[name] = {producer for producer in producers if producer}
            for producer in waiting[name]:
                users[producer].append(number)
        ready = [number for number, name in enumerate(names) if not waiting[name]]
        while ready:
            name = names[heapq.heappop(ready)]
            del waiting[name]
            yield self.entries[name]
            for user in users[name]:
                waiting[names[user]].remove(name)
                if not waiting[names[user]]:
                    heapq.heappush(ready, user)
        if waiting:
            raise GraphError(f"the ops form a cycle: {_cycle(waiting)}. No op may feed itself.")


def _cycle(waiting: Mapping[str, set[str]]) -> str:
    path: dict[str, None] = {}
    name = next(iter(waiting))
    while name not in path:
        path[name] = None
        name = min(waiting[name])
    names = list(path)
    return " reads ".join(map(repr, [*names[names.index(name) :][:12], name]))


def _references(operands: object) -> Iterator[str]:
    for operand in operands.values() if isinstance(operands, Mapping) else _as_list(operands):
        yield from (item for item in _as_list(operand) if isinstance(item, str))


def _op(entry: Entry) -> PublicOp:
    name = entry.get("op")
    op = Registry.ops.get(SHORT_NAMES.get(name, name)) if isinstance(name, str) else None
    if op is None:
        raise GraphError(f"unknown op {name!r}. {suggest(name, sorted(Registry.ops))}")
    return op


def _call(entry: Entry, wires: Wires) -> tuple[Tensor, ...]:
    op = _op(entry)
    operands = {
        key: _operand(value, wires) for key, value in _by_name(op, entry.get("inputs", [])).items()
    }
    attrs = entry.get("attrs", {})
    if not isinstance(attrs, Mapping):
        raise GraphError(f"'attrs' must be a dict by name, got {attrs!r:.60}.")
    _check_keys(
        attrs, [name for name in op.signature.parameters if name not in operands], "its attrs"
    )
    arguments = _scaled(operands, values.plain(entry.get("factors"), wires.find))
    for key, value in attrs.items():
        arguments[key] = (values.index if key == "index" else values.plain)(value, wires.find)
    for name, parameter in op.signature.parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            place = "inputs" if name in op.operands else "attrs"
            raise GraphError(f"{op.name} needs {name!r} among its {place}.")

    if "operands" in arguments:  # any number of them, as in einsum
        bound = inspect.BoundArguments(op.signature, OrderedDict(arguments))
        returned = recorded(op, bound.args, bound.kwargs)
    else:
        returned = recorded(op, (), arguments)
    first, *rest = returned if isinstance(returned, tuple) else (returned,)
    assert first.call is not None
    first.call.name = entry["name"]
    if entry.get("dtype") is not None:
        first = first.astype(values.plain(entry["dtype"], wires.find))
    return first, *rest


def _by_name(op: PublicOp, given: object) -> dict[str, object]:
    """The operands in the order of the op's parameters."""
    ports = [name for name in op.signature.parameters if name in op.operands]
    if isinstance(given, Mapping):
        _check_keys(given, ports, "its inputs")
        return {name: given[name] for name in ports if name in given}
    listed = _as_list(given)
    if ports in (["tensors"], ["operands"]) and not any(map(_is_list, listed)):
        listed = [listed]
    if len(listed) > len(ports):
        raise GraphError(f"it has {len(listed)} inputs, but {op.name} takes {ports}.")
    return dict(zip(ports, listed, strict=False))


def _operand(value: object, wires: Wires) -> object:
    def single(item: object) -> object:
        return wires.find(item) if isinstance(item, str) else values.plain(item, wires.find)

    return [single(item) for item in value] if _is_list(value) else single(value)


def _scaled(operands: dict[str, object], factors: object) -> dict[str, object]:
    if factors is None:
        return operands
    count = sum(len(value) if _is_list(value) else 1 for value in operands.values())
    if not _is_list(factors) or len(factors) > count:
        raise GraphError(
            f"'factors' must list a number for each of its {count} inputs, got {factors!r:.60}."
        )
    remaining = iter(factors)

    def scale(operand: object) -> object:
        factor = next(remaining, 1)
        is_one = isinstance(factor, int | float) and factor == 1
        return operand if is_one else recorded(Registry.ops["multiply"], (operand, factor), {})

    return {key: [*map(scale, v)] if _is_list(v) else scale(v) for key, v in operands.items()}


def _input(graph: Graph, name: str, spec: object) -> Tensor:
    where = f"input {name!r}"
    if not isinstance(spec, Mapping) or not (spec.get("scalar") or "shape" in spec):
        raise GraphError(f"{where} must be a dict with a 'shape', or with 'scalar': true.")
    if spec.get("scalar"):
        _check_keys(spec, ("scalar", "dtype"), where)
        return graph.scalar(name, spec.get("dtype"))
    _check_keys(spec, INPUT_KEYS, where)
    options = {key: value for key, value in spec.items() if key not in ("scalar", "data")}
    with _within(where):
        options["shape"] = values.plain(spec["shape"], Wires({}).find)
    tensor = graph.input(name, **options)
    if "data" in spec:
        try:
            raw = base64.b64decode(spec["data"], validate=True)
        except (binascii.Error, TypeError, ValueError):
            raise GraphError(f"{where}: 'data' must be base64 text.") from None
        hold_bytes(graph, name, raw)
    return tensor


def hold_bytes(graph: Graph, name: str, raw: bytes | memoryview) -> None:
    """Make an input the constant that `encode.constant_bytes` wrote."""
    port = graph.inputs[name]
    size = port.dtype.size
    if len(raw) != math.prod(port.shape) * size:
        raise GraphError(f"input {name!r}: {len(raw)} bytes of data do not fill {port.tensor!r}.")
    words = np.frombuffer(raw, f"<u{size}").astype(f"u{size}", copy=False)
    graph.hold(name, words.view(port.dtype.numpy).reshape(port.shape))


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, list | tuple)


def _as_list(value: object) -> list[object]:
    return list(value) if _is_list(value) else [value]


def _check_keys(given: Iterable[object], known: Sequence[str], where: str) -> None:
    for key in given:
        if key not in known:
            raise GraphError(f"{where}: unknown key {key!r}. {suggest(key, known)}")


@contextmanager
def _within(where: str) -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise GraphError(f"{where}: {error}") from None
