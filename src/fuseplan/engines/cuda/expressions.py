"""Renders the scalar language as CUDA C++."""

import math
import struct

from fuseplan.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from fuseplan.scalar.expr import Expr, render

TYPES = {BOOL: "bool", INT32: "int", INT64: "i64", FLOAT32: "float", FLOAT64: "double"}
STORED_TYPES = (
    {
        DType.UINT8: "u8",
        DType.INT8: "i8",
        DType.INT16: "i16",
        DType.UINT16: "u16",
        DType.UINT32: "u32",
        DType.FLOAT8_E4M3FN: "e4m3",
        DType.FLOAT8_E5M2: "e5m2",
        DType.FLOAT8_E8M0FNU: "e8m0",
        DType.FLOAT16: "f16",
        DType.BFLOAT16: "bf16",
    }
    | TYPES
    | {BOOL: "flag"}
)
UNSIGNED = {INT32: "u32", INT64: "u64"}
OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
BITCASTS = {
    INT32: "__float_as_int",
    INT64: "__double_as_longlong",
    FLOAT32: "__int_as_float",
    FLOAT64: "__longlong_as_double",
}
RENAMED = {"abs": "fabs", "round": "rint", "max": "maximum", "min": "minimum"}


def literal(expr: Expr) -> str:
    value, dtype = expr.value, expr.dtype
    if dtype is BOOL:
        return str(value).lower()
    if dtype.is_integer:
        return (
            f"{TYPES[dtype]}({value % 2**dtype.bits}ull)"
            if value < 0
            else f"{TYPES[dtype]}({value})"
        )
    if math.isfinite(value):
        return f"({value:.9e}f)" if dtype is FLOAT32 else f"({value!r})"
    (pattern,) = struct.unpack("Q", struct.pack("d", value))
    return f"{TYPES[dtype]}(__longlong_as_double({pattern:#x}ull))"


def _is_moderate(expr: Expr) -> bool:
    return expr.is_constant and 2**-20 < abs(expr.value) < 2**20


def _text(expr: Expr, args: list[str]) -> str:
    op, dtype = expr.op, expr.dtype
    if op in ("add", "sub", "mul", "shl") and dtype.is_integer:  # signed overflow is undefined
        return f"{UNSIGNED[dtype]}({args[0]}) {OPERATORS[op]} {UNSIGNED[dtype]}({args[1]})"
    if op == "div" and expr.is_rough and dtype is FLOAT32 and _is_moderate(expr.args[1]):
        return f"divide_by_constant({args[0]}, {args[1]})"
    if op in OPERATORS:
        return f"{args[0]} {OPERATORS[op]} {args[1]}"
    if op == "neg":
        return f"-{args[0]}"
    if op == "select":
        return f"{args[0]} ? {args[1]} : {args[2]}"
    if op == "convert":
        return f"{TYPES[dtype]}({args[0]})"
    function = BITCASTS[dtype] if op == "bitcast" else RENAMED.get(op, op)
    return f"{function}({', '.join(args)})"


class Statements:
    """Lines of C++. Each primitive gets a line, so both sides of a select are computed first."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0

    def value(self, root: Expr, comment: str = "") -> str:
        """Add the lines that compute an expression, and return its name."""
        start = len(self.lines)
        name = render(root, self._emit)
        if comment and len(self.lines) > start:
            self.lines[-1] += f"  // {comment}"
        return name

    def _emit(self, expr: Expr, args: list[str]) -> str:
        if expr.is_constant:
            return literal(expr)
        return self.define(expr.dtype, _text(expr, args))

    def define(self, dtype: DType, text: str) -> str:
        self._count += 1
        self.lines.append(f"const {TYPES[dtype]} t{self._count} = {text};")
        return f"t{self._count}"
