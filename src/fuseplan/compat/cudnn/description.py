"""What a program has told its graph: plain data, with a JSON form."""

import dataclasses
import hashlib
import itertools
import json
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.operations import DECLARED, Operation
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.graph.node import Attribute

VERSION = 1
NOT_SET = enums.data_type.NOT_SET

Facts: TypeAlias = dict[str, Attribute]  # the fields of a description, by name


@dataclass
class Description:
    name: str = ""
    io_data_type: Word = NOT_SET
    intermediate_data_type: Word = NOT_SET
    compute_data_type: Word = NOT_SET
    tensors: list[Tensor] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._by_uid = {tensor.uid: tensor for tensor in self.tensors}
        self._numbers = itertools.count(1)
        for tensor in self.tensors:
            tensor.on_claim = self._claim

    def add(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        tensor.on_claim = self._claim
        return self._numbered(tensor)

    def _numbered(self, tensor: Tensor) -> Tensor:
        tensor.uid = next(uid for uid in self._numbers if uid not in self._by_uid)
        self._by_uid[tensor.uid] = tensor
        return tensor

    def _claim(self, tensor: Tensor) -> None:
        holder, self._by_uid[tensor.uid] = self._by_uid.get(tensor.uid), tensor
        if holder and holder.uid == tensor.uid and not holder.uid_assigned:
            self._numbered(holder)

    def to_json(self) -> Facts:
        places = {tensor: place for place, tensor in enumerate(self.tensors)}
        facts = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        facts["tensors"] = [tensor.facts() for tensor in self.tensors]
        facts["operations"] = [vars(operation) for operation in self.operations]
        return {"version": VERSION, **_encoded(facts, places)}

    @staticmethod
    def from_json(data: Facts) -> "Description":
        facts = dict(data)
        if (version := facts.pop("version")) != VERSION:
            raise ValueError(f"it has format version {version}; this release reads {VERSION}")
        tensors = [Tensor() for _ in facts["tensors"]]
        facts = _decoded(facts, tensors)
        for tensor, its in zip(tensors, facts["tensors"], strict=True):
            vars(tensor).update(vars(Tensor(**its)))
        operations = [Operation(**each) for each in facts["operations"]]
        if unknown := {operation.kind for operation in operations} - DECLARED.keys():
            raise ValueError(f"it has the unknown operations {sorted(unknown)}")
        return Description(**facts | {"tensors": tensors, "operations": operations})

    def copy(self) -> "Description":
        twins = {x: dataclasses.replace(x, dim=[*x.dim], stride=[*x.stride]) for x in self.tensors}

        def copied(value: Attribute) -> Attribute:
            if isinstance(value, dict):
                return {key: copied(item) for key, item in value.items()}
            if isinstance(value, list):
                return [copied(item) for item in value]
            return twins[value] if isinstance(value, Tensor) else value

        for twin in twins.values():
            twin.ragged_offset = copied(twin.ragged_offset)
        operations = [Operation(**copied(vars(operation))) for operation in self.operations]
        return dataclasses.replace(self, tensors=[*twins.values()], operations=operations)

    def fill_in(self, inferred: "Description") -> None:
        """Take the dims, strides and types of a copy that has been lowered."""
        for tensor, twin in zip(self.tensors, inferred.tensors, strict=True):
            tensor.set_dim(twin.dim).set_stride(twin.stride).set_data_type(twin.data_type)

    def key(self, with_sizes: bool) -> int:
        data = self.to_json()
        del data["name"]
        for tensor in data["tensors"] if not with_sizes else ():
            tensor["dim"], tensor["stride"] = len(tensor["dim"]), None
        return int.from_bytes(hashlib.sha256(json.dumps(data).encode()).digest()[:8])


def _encoded(value: Attribute, places: dict[Tensor, int]) -> Attribute:
    if isinstance(value, dict):
        return {key: _encoded(item, places) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encoded(item, places) for item in value]
    if isinstance(value, Tensor):
        return {"$tensor": places[value]}
    if isinstance(value, enums.Word):
        return {"$word": [type(value).__name__, value.name]}
    if isinstance(value, slice):
        return {"$slice": _encoded([value.start, value.stop, value.step], places)}
    if isinstance(value, Fraction):
        return {"$fraction": [value.numerator, value.denominator]}
    return value.item() if hasattr(value, "item") else value  # NumPy's numbers


def _decoded(value: Attribute, tensors: list[Tensor]) -> Attribute:
    match value:
        case list():
            return [_decoded(item, tensors) for item in value]
        case {"$tensor": place}:
            return tensors[place]
        case {"$word": [kind, name]}:
            return enums.KINDS[kind][name]
        case {"$slice": bounds}:
            return slice(*bounds)
        case {"$fraction": parts}:
            return Fraction(*parts)
        case dict():
            return {key: _decoded(item, tensors) for key, item in value.items()}
    return value
