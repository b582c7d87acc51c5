"""How the engines for narrow weights read a prologue: as a code that they can decode, and a
formula of that code.

However the unpacking was written, it depends on one byte alone. So it is told by its values on
all 256.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fuseplan.dtypes import E4M3, E5M2, FLOAT32, FLOAT64, DType, NumPyArray
from fuseplan.engines import programs
from fuseplan.fusion.problems import POSITION, Access, Body, Instruction, Prologue, distinct_bytes
from fuseplan.fusion.terms import Term, Terms, formulas_of, results_of, walk
from fuseplan.graph.ops.declare import POINTWISE_OPS
from fuseplan.graph.ops.packing import FP4, VALUES
from fuseplan.graph.reference import widened
from fuseplan.layout import Shape, restride

BYTES = np.arange(256, dtype=np.uint8)[:, None]


class Code(IntEnum):
    """As in narrow_weights.cuh."""

    INT4 = 0
    FP4 = 1
    INT8 = 2
    E4M3 = 3
    E5M2 = 4


class Weights(IntEnum):
    """As in narrow_weights.cuh."""

    PLAIN = 0
    SCALED = 1
    AFFINE = 2
    FORMULA = 3


class Decoder(NamedTuple):
    code: Code
    flip: int = 0
    is_high_first: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.code in (Code.INT4, Code.FP4) else 8

    def values(self) -> NumPyArray:
        """For each byte, a row."""
        if self.code is Code.INT8:
            return (BYTES ^ self.flip).view(np.int8)
        if self.bits == 8:
            return _loaded(E4M3 if self.code is Code.E4M3 else E5M2)
        nibbles = (BYTES >> np.array([4, 0] if self.is_high_first else [0, 4])) & 15
        return np.asarray(VALUES[FP4 if self.code is Code.FP4 else "int4"][nibbles ^ self.flip])


DECODERS = (
    *(Decoder(Code.INT4, flip, order) for flip in (0, 8) for order in (False, True)),
    *(Decoder(Code.FP4, 0, order) for order in (False, True)),
    *(Decoder(Code.INT8, flip) for flip in (0, 128)),
    Decoder(Code.E4M3),
    Decoder(Code.E5M2),
)


class NarrowForm(NamedTuple):
    decoder: Decoder
    codes: Access  # the bytes, over N and K
    weights: Weights
    # "weight" is the FORMULA of the accumulator, or else the scale; and then "offset".
    formulas: Body  # its strides run over both of the next two
    n_axes: Shape
    k_axes: Shape
    group: int  # of K, along which they read the same


def form_of(prologue: Prologue) -> NarrowForm | str:
    factors, body, terms = prologue.factors, prologue.body, Terms()
    codes = max(body.inputs, key=lambda access: distinct_bytes(access, factors))
    is_packed = codes.strides[-1] == 0 and factors[-1] == 2
    n, k = map(math.prod, prologue.axes)
    count = len(factors) - is_packed
    strides = restride(factors[:count], codes.strides[:count], (n, k // (1 + is_packed)))
    if codes.dtype.size != 1 or body.features or strides is None:
        return "it takes weights of one byte, or of two neighbours along K in a byte"
    halves = [x for x in body.inputs if x.buffer == POSITION and not any(x.strides[:count])]
    root = _of_code(results_of(body, terms)[0], terms, codes, halves, 1 + is_packed)
    if root is None:
        return "its weights are not made from int4, FP4, int8 or FP8 codes"
    decoder, term = root
    weights, results = _classified(term, terms)
    formulas = formulas_of(results, approximate=False)
    columns = len(prologue.axes[0])
    moving = (axis + 1 for x in formulas.inputs for axis, step in enumerate(x.strides) if step)
    cut = max([columns, *moving])

    def over_groups(x: Access) -> Access:
        return x.moved((x.strides[:columns] or (0,)) + (x.strides[columns:cut] or (0,)))

    axes = factors[:columns] or (1,), factors[columns:cut] or (1,)
    group = math.prod(factors[cut:])
    return NarrowForm(
        decoder, codes.moved(strides), weights, formulas.remap(over_groups), *axes, group
    )


def _loaded(dtype: DType) -> NumPyArray:
    return widened(BYTES.view(dtype.numpy), dtype)


def _tables(root: Term, codes: Access, halves: list[Access], count: int) -> dict[Term, NumPyArray]:
    """The terms that depend on nothing but the byte and the half, with their values."""
    found: dict[Term, NumPyArray] = {}
    for term in walk([root]):
        if term.op == "number":
            found[term] = np.asarray(
                programs.number(Instruction(term.op, term.dtype, (), term.value)).value
            )
        elif term.op == "load" and term.value == codes:
            found[term] = _loaded(codes.dtype)
        elif term.op == "load" and term.value in halves:
            found[term] = int(term.value.offset) + int(term.value.strides[-1]) * np.arange(count)
        elif term.args and all(arg in found for arg in term.args):
            pairs = zip(term.args, term.operand_types, strict=True)
            operands = (widened(found[arg], dtype.compute) for arg, dtype in pairs)
            reference = POINTWISE_OPS[term.op].reference
            assert reference is not None
            found[term] = widened(reference(*operands, **dict(term.value)), term.dtype)
    return found


def _of_code(
    root: Term, terms: Terms, codes: Access, halves: list[Access], count: int
) -> tuple[Decoder, Term] | None:
    """The root with an accumulator for the code, in place of as much of it as can be."""
    with np.errstate(all="ignore"):
        tables = _tables(root, codes, halves, count)
    for term, table in reversed(tables.items()):
        if table.shape != (256, count):
            continue
        for decoder in (each for each in DECODERS if each.bits * count == 8):
            values = decoder.values().astype(np.float64)
            shift = float(table[0, 0] - values[0, 0])
            if not shift.is_integer() or not np.array_equal(table, values + shift, equal_nan=True):
                continue
            code = terms.make("accumulator", FLOAT32)
            code = _apply(terms, "add", code, terms.number(shift, FLOAT32)) if shift else code
            if not term.dtype.is_float:
                code = terms.make("cast", term.dtype, (code,), (("dtype", term.dtype),), (FLOAT32,))
            swapped = terms.swap(root, term, code)
            if not any(x.op == "load" and x.value in (codes, *halves) for x in walk([swapped])):
                return decoder, swapped
    return None


def _apply(terms: Terms, op: str, *args: Term) -> Term:
    return terms.make(op, FLOAT32, args, (), (FLOAT32,) * len(args))


def _classified(root: Term, terms: Terms) -> tuple[Weights, list[Term]]:
    one, zero = terms.number(1.0, FLOAT32), terms.number(0.0, FLOAT32)

    def affine(term: Term) -> tuple[Term, Term] | None:
        """Its scale and its offset."""
        if term.op == "accumulator":
            return one, zero
        if all(each.op != "accumulator" for each in walk([term])):
            return zero, term
        parts = [part for arg in term.args if (part := affine(arg))]
        if len(parts) < len(term.args) or not term.dtype.is_float or term.dtype is FLOAT64:
            return None
        (scale, offset), (by, other) = parts[0], parts[-1]
        if (term.op == "retype" and term.dtype.size > 1) or (term.op, term.dtype) == (
            "cast",
            FLOAT32,
        ):
            return scale, offset
        if term.op in ("add", "subtract"):
            return summed(term.op, scale, by), summed(term.op, offset, other)
        if term.op == "multiply" and scale is zero:
            (scale, offset), (by, other) = parts[::-1]
        if term.op in ("multiply", "divide") and by is zero:
            moved = offset if offset is zero else _apply(terms, term.op, offset, other)
            return _apply(terms, term.op, scale, other), moved
        return None

    def summed(op: str, a: Term, b: Term) -> Term:
        return a if b is zero else _apply(terms, op, a, b)

    scale, offset = affine(root) or (root, zero)
    results = [
        terms.make("retype", FLOAT32, (x,), (("dtype", FLOAT32),), (x.dtype,))
        for x in (scale, offset)
    ]
    if not affine(root):
        return Weights.FORMULA, results
    if offset is not zero:
        return Weights.AFFINE, results
    return Weights.PLAIN if scale is one else Weights.SCALED, results
