"""Renders the scalar language as LLVM vector instructions."""

import struct
from collections.abc import Callable, Sequence

from fuseplan.dtypes import (
    BFLOAT16,
    BOOL,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
)
from fuseplan.engines.cpu.ir import Function, Value, vector
from fuseplan.engines.cpu.machine import Machine
from fuseplan.scalar import casts, functions, trigonometry
from fuseplan.scalar.expr import Expr, render, variable, where

TYPES = {BOOL: "i1", INT32: "i32", INT64: "i64", FLOAT32: "float", FLOAT64: "double"}
DTYPES = {name: dtype for dtype, name in TYPES.items()}

# For integers, and for floats.
OPERATORS = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "div": ("sdiv", "fdiv"),
    "fmod": ("", "frem"),
    "and": ("and", ""),
    "or": ("or", ""),
    "xor": ("xor", ""),
    "shl": ("shl", ""),
    "shr": ("ashr", ""),
    "lt": ("icmp slt", "fcmp olt"),
    "le": ("icmp sle", "fcmp ole"),
    "gt": ("icmp sgt", "fcmp ogt"),
    "ge": ("icmp sge", "fcmp oge"),
    "eq": ("icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "fcmp une"),
}
INTRINSICS = {"abs": "fabs", "round": "rint", "fma": "fmuladd", "max": "smax", "min": "smin"}

DECODERS = {FLOAT16: casts.decode_float16, BFLOAT16: casts.decode_bfloat16, E8M0: casts.decode_e8m0}

# Primitives that a CPU has no instruction for.
EXPANSIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": functions.exp_by_polynomial,
    "tanh": functions.tanh_by_polynomial,
    "approximate_exp2": functions.exp2_by_polynomial,
    "approximate_reciprocal": lambda x: 1 / x,
    "approximate_rsqrt": lambda x: 1 / functions.sqrt(x),
}


def stored_type(dtype: DType) -> str:
    """Narrow types travel as plain integers."""
    return TYPES[dtype] if dtype.is_float and dtype.bits >= 32 else f"i{dtype.bits}"


def as_expr(value: Value) -> Expr:
    return variable(value.name, DTYPES[value.element])


class Vectors:
    """Evaluates expressions on vectors of one width."""

    def __init__(self, function: Function, machine: Machine, lanes: int) -> None:
        self.function, self.machine, self.lanes = function, machine, lanes

    def type(self, dtype: DType) -> str:
        return vector(TYPES[dtype], self.lanes)

    def value(self, root: Expr) -> Value:
        return Value(self.function, self.type(root.dtype), render(root, self._emit))

    def widen(self, stored: Value, dtype: DType) -> Value:
        """Elements as loaded, in their compute type."""
        f = self.function
        if dtype is BOOL:
            return f.binary("icmp ne", stored, 0)
        if dtype is dtype.compute:
            return stored
        if dtype.is_integer:
            return f.convert("zext" if dtype.is_unsigned else "sext", stored, TYPES[dtype.compute])
        if dtype is E5M2:  # the upper half of a float16
            return self.widen(f.binary("shl", f.convert("zext", stored, "i16"), 8), FLOAT16)
        if dtype is E4M3:
            return self._widen_e4m3(stored)
        if dtype is FLOAT16 and self.machine.converts_float16:
            return f.convert("fpext", f.convert("bitcast", stored, "half"), "float")
        return self.value(DECODERS[dtype](as_expr(f.convert("zext", stored, "i32"))))

    def _widen_e4m3(self, stored: Value) -> Value:
        """Its bits in a float16 give 2^-8 times its value, subnormal numbers included."""
        f = self.function
        half = f.binary("shl", f.convert("sext", stored, "i16"), 7) & -0x4080
        # Only NaN, whose seven bits are all set, carries into the exponent's top bit.
        half = half | ((half + 0x80) & 0x4000)
        return self.value(as_expr(self.widen(half, FLOAT16)) * 256)

    def narrow(self, value: Value, dtype: DType) -> Value:
        """The inverse of `widen`."""
        f = self.function
        if dtype is BOOL:
            return f.convert("zext", value, "i8")
        if dtype is FLOAT16 and self.machine.converts_float16:
            return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")
        if dtype in casts.NARROW_FLOATS:
            value = self.value(casts.encode(as_expr(value), dtype))
        return f.convert("trunc", value, stored_type(dtype))

    def _emit(self, expr: Expr, names: list[str]) -> str:
        if expr.is_constant:
            return self.function.constant(_literal(expr), self.type(expr.dtype)).name
        pairs = zip(expr.args, names, strict=True)
        args = [Value(self.function, self.type(arg.dtype), name) for arg, name in pairs]
        return self._primitive(expr, args).name

    def _primitive(self, expr: Expr, args: Sequence[Value]) -> Value:
        f, op, source = self.function, expr.op, expr.args[0].dtype
        if op in OPERATORS:
            return f.binary(OPERATORS[op][source.is_float], *args)
        if op in EXPANSIONS:
            return self.value(EXPANSIONS[op](as_expr(args[0])))
        if op in trigonometry.FUNCTIONS and source is FLOAT32 and self.machine.has_fma:
            return self._of_angle(trigonometry.FUNCTIONS[op], as_expr(args[0]))
        if op in ("max", "min") and source.is_float:
            return self._extreme(expr, args)
        if op == "select":
            return f.select(*args)
        if op == "neg":
            return f.emit(args[0].type, f"fneg {args[0]}")
        if op in ("convert", "bitcast"):
            how = "bitcast" if op == "bitcast" else _conversion(source, expr.dtype)
            return f.convert(how, args[0], TYPES[expr.dtype])
        if op.startswith("round_"):
            dtype = DType(op.removeprefix("round_"))
            return self.widen(self.narrow(args[0], dtype), dtype)
        return f.intrinsic(INTRINSICS.get(op, op), *args)

    def _of_angle(self, function: Callable[[trigonometry.Angle], Expr], x: Expr) -> Value:
        return self.function.either(
            self.function.all(self.value(trigonometry.is_near(x))),
            lambda: self.value(function(trigonometry.near_angle(x))),
            lambda: self.value(function(trigonometry.any_angle(x))),
        )

    def _extreme(self, expr: Expr, args: Sequence[Value]) -> Value:
        """This order of operands is one instruction on x86, and keeps a NaN in `a`."""
        a, b = map(as_expr, args)
        wins = b > a if expr.op == "max" else b < a
        bound = expr.args[1]
        if not bound.is_constant or bound.value != bound.value:
            wins = wins | b.differs(b)
        return self.value(where(wins, b, a))


def _literal(expr: Expr) -> str:
    if expr.dtype.is_float:  # LLVM spells a float as the double that equals it
        return f"0x{struct.pack('>d', expr.value).hex()}"
    return str(expr.value).lower()


def _conversion(source: DType, target: DType) -> str:
    if source is BOOL:
        return "uitofp" if target.is_float else "zext"
    if source.is_float != target.is_float:
        return "sitofp" if target.is_float else "fptosi"
    if source.is_float:
        return "fpext" if target.bits > source.bits else "fptrunc"
    return "sext" if target.bits > source.bits else "trunc"
