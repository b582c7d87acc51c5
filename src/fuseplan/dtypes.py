"""Element types and how they promote."""

import contextlib
import re
from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np

from fuseplan.errors import GraphError, suggest

NumPyArray: TypeAlias = np.ndarray[Any, Any]  # its shape and element type show only at run time
DTypeLike: TypeAlias = object  # a name or any framework's dtype, which have no type in common


class DType(StrEnum):
    """An element type. It compares equal to its name, and to NumPy's type of that name."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT16 = "int16"
    UINT16 = "uint16"
    UINT32 = "uint32"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E8M0FNU = "float8_e8m0fnu"  # a power of two, for scales

    def __init__(self, name: str) -> None:
        self.bits = 8 if name == "bool" else int(re.findall("[0-9]+", name)[0])
        self.size = self.bits // 8
        self.is_float = "float" in name
        self.is_integer = "int" in name
        self.is_unsigned = name.startswith("uint")
        self.is_half = self.is_float and self.bits == 16
        self.is_fp8 = self.is_float and self.bits == 8
        self.category = 2 if self.is_float else int(self.is_integer)

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: object) -> bool:
        is_class = type(other) is type and issubclass(other, np.generic)
        return str.__eq__(self, other.__name__ if is_class else other)  # type: ignore[attr-defined]

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def compute(self) -> "DType":
        """The type that holds such a value in a register."""
        if self.bits < 32 and self is not BOOL:
            return FLOAT32 if self.is_float else INT32
        return INT64 if self is UINT32 else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self.is_unsigned:
            return 0, (1 << self.bits) - 1
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    @property
    def numpy(self) -> np.dtype[np.generic]:
        if self is BFLOAT16 or self.is_fp8:
            import ml_dtypes

            extension: np.dtype[np.generic] = np.dtype(getattr(ml_dtypes, self))
            return extension
        return np.dtype(self.value)


BOOL, INT8, INT32, INT64 = DType.BOOL, DType.INT8, DType.INT32, DType.INT64
UINT8, UINT32 = DType.UINT8, DType.UINT32
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64
E4M3, E5M2, E8M0 = DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2, DType.FLOAT8_E8M0FNU

_BY_NAME = {dtype.value: dtype for dtype in DType} | {
    "half": FLOAT16,
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "fp32": FLOAT32,
    "double": FLOAT64,
    "fp64": FLOAT64,
}


def type_name(named: object) -> str:
    """Of a string or of any framework's dtype."""
    if isinstance(named, str):
        return named.strip().lower()
    if isinstance(named, type):
        with contextlib.suppress(TypeError):
            named = np.dtype(named)
    return str(named).removeprefix("torch.")


def find_dtype(named: object) -> DType | None:
    """The type that is meant, if fuseplan has it."""
    return _BY_NAME.get(type_name(named))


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
    narrow, wide = sorted((a, b), key=lambda dtype: (dtype.bits, dtype.is_unsigned))
    if narrow.bits < wide.bits and (narrow.is_unsigned or not wide.is_unsigned):
        return wide
    # float16 with bfloat16, or int8 with uint8: neither holds the other.
    return wide.compute
