"""Element types and how they promote."""

from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np

from fuseplan.errors import GraphError, suggest

NumPyArray: TypeAlias = np.ndarray[Any, Any]  # its shape and element type show only at run time
DTypeLike: TypeAlias = object  # a name or any framework's dtype, which have no type in common


class DType(StrEnum):
    """An element type. It compares equal to its name."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, name: str) -> None:
        self.bits = 8 if name == "bool" else int("".join(filter(str.isdigit, name)))
        self.size = self.bits // 8
        self.is_float = "float" in name
        self.is_integer = "int" in name
        self.is_half = self.is_float and self.bits == 16
        self.category = 2 if self.is_float else int(self.is_integer)

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def compute(self) -> "DType":
        """The type that holds such a value in a register."""
        if self.is_half:
            return FLOAT32
        return INT32 if self.is_integer and self.bits == 8 else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self is UINT8:
            return 0, 255
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    @property
    def numpy(self) -> np.dtype[np.generic]:
        if self is BFLOAT16:
            import ml_dtypes

            extension: np.dtype[np.generic] = np.dtype(ml_dtypes.bfloat16)
            return extension
        return np.dtype(self.value)


BOOL, UINT8, INT8, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DType

_BY_NAME = {dtype.value: dtype for dtype in DType} | {
    "half": FLOAT16,
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "fp32": FLOAT32,
    "double": FLOAT64,
    "fp64": FLOAT64,
}


def find_dtype(named: object) -> DType | None:
    """The type meant by a string or by any framework's dtype, if fuseplan has it."""
    if isinstance(named, str):
        return _BY_NAME.get(named.strip().lower())
    if isinstance(named, type):
        try:
            named = np.dtype(named)
        except TypeError:
            return None
    return _BY_NAME.get(str(named).removeprefix("torch."))


def as_dtype(named: object, where: str) -> DType:
    dtype = find_dtype(named)
    if dtype is None:
        raise GraphError(f"{where}: unknown dtype {named!r}. {suggest(named, map(str, DType))}")
    return dtype


def promote(a: DType, b: DType) -> DType:
    """The common type of two arrays, as in PyTorch."""
    if a is b:
        return a
    if a.category != b.category:
        return a if a.category > b.category else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    # float16 with bfloat16, or int8 with uint8: neither holds the other.
    return a.compute
