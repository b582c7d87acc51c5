"""A tensor's description, which a program may change until the graph is validated."""

import copy
import json
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import SupportsIndex, TypeVar

from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.datatypes import _library_type
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.keywords import also_named

T = TypeVar("T")


def integers(values: Iterable[SupportsIndex]) -> list[int]:
    return [operator.index(value) for value in values]


def _accessors(
    name: str, convert: Callable[..., T]
) -> tuple[Callable[["Tensor"], T], Callable[..., "Tensor"]]:
    def getter(self: "Tensor") -> T:
        value: T = getattr(self, name)
        return copy.copy(value) if isinstance(value, list) else value

    @also_named(**{name: "value"}, dtype="value")
    def setter(self: "Tensor", value: object) -> "Tensor":
        setattr(self, name, convert(value))
        return self

    return getter, setter


def _itself(tensor: "Tensor | None") -> "Tensor | None":
    return tensor


def _reordering(value: object) -> Word:
    given = value or enums.tensor_reordering.NONE
    return enums.checked(given, enums.tensor_reordering, "reordering_type")


@dataclass(eq=False, repr=False)
class Tensor:
    """Setters return the tensor. Empty dims or strides are inferred."""

    name: str = ""
    dim: list[int] = field(default_factory=list)
    stride: list[int] = field(default_factory=list)
    data_type: Word = enums.data_type.NOT_SET
    uid: int = 0
    uid_assigned: bool = False  # by the program
    is_virtual: bool = False
    is_pass_by_value: bool = False
    alignment: int = 16
    reordering_type: Word = enums.tensor_reordering.NONE
    ragged_offset: "Tensor | None" = None
    ragged_offset_multiplier: int = 1
    vector_count: int = 1
    value: float | None = None  # of a scalar that is stored in the graph
    scalar_type: Word | None = None
    # Its graph moves an automatic uid aside when a program claims that number.
    on_claim: Callable[["Tensor"], None] | None = None

    get_name, set_name = _accessors("name", str)
    get_dim, set_dim = _accessors("dim", integers)
    get_stride, set_stride = _accessors("stride", integers)
    get_data_type, set_data_type = _accessors("data_type", _library_type)
    get_is_virtual, set_is_virtual = _accessors("is_virtual", bool)
    get_is_pass_by_value, set_is_pass_by_value = _accessors("is_pass_by_value", bool)
    get_alignment, set_alignment = _accessors("alignment", operator.index)
    get_reordering_type, set_reordering_type = _accessors("reordering_type", _reordering)
    get_ragged_offset, set_ragged_offset = _accessors("ragged_offset", _itself)
    get_ragged_offset_multiplier, set_ragged_offset_multiplier = _accessors(
        "ragged_offset_multiplier", operator.index
    )

    def get_uid(self) -> int:
        return self.uid

    def set_uid(self, uid: int) -> "Tensor":
        self.uid, self.uid_assigned = operator.index(uid), True
        if self.on_claim:
            self.on_claim(self)
        return self

    def set_output(self, value: bool) -> "Tensor":
        self.is_virtual = not value
        return self

    def set_vector_count_and_dimension(self, count: int, dimension: int) -> "Tensor":
        self.vector_count = operator.index(count)
        return self

    def get_has_compile_time_constant(self) -> bool:
        return self.scalar_type is enums.scalar_type.COMPILE_TIME_CONST

    @property
    def label(self) -> str:
        return f"tensor {self.name!r} (uid {self.uid})"

    def facts(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "on_claim"}

    def __repr__(self) -> str:
        return json.dumps(self.facts(), default=lambda value: value.name)
