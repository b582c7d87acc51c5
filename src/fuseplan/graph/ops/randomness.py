"""Random numbers. Each is a function of the seed and of its element's place alone, so all devices
and engines give the same, and nothing need be stored to have them again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fuseplan.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, DTypeLike, NumPyArray
from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, node_of, public, tensor_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import NUMBER, Node, fail
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.conversion import cast, retype
from fuseplan.graph.ops.declare import declare
from fuseplan.graph.ops.reductions import widened
from fuseplan.graph.ops.sources import positions
from fuseplan.graph.ops.views import reshape
from fuseplan.graph.sizes import Size
from fuseplan.layout import Shape
from fuseplan.scalar import expr
from fuseplan.scalar.expr import Expr, convert

__all__ = ["dropout", "random_uniform"]

# SplitMix64 (Steele, Lea and Flood, 2014), as signed integers. The seed is mixed once beforehand.
GAMMA = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
DIGITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}
# Dropout decides on each of attention's scores, where 64 bits would cost more than the softmax. So
# it has the 32-bit hash lowbias32 (Wellons, 2018), with a half of the mixed seed in each round.
MASK_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))

T = TypeVar("T", Expr, NumPyArray)


def _mixed(z: T) -> T:
    for shift, factor in ROUNDS:
        z = (z ^ (z >> shift) & (1 << 64 - shift) - 1) * factor
    return z


def _top_bits(place: T, seed: T, dtype: DType) -> T:
    word = _mixed(_mixed(seed) + (place + 1) * GAMMA)
    return (word >> 64 - DIGITS[dtype]) & (1 << DIGITS[dtype]) - 1


def _uniform(place: Expr, seed: Expr, dtype: DType) -> Expr:
    bits = _top_bits(place, seed, dtype)
    narrow = bits if dtype is FLOAT64 else convert(bits, INT32)
    return convert(narrow, dtype.compute) * 2.0 ** -DIGITS[dtype]


def _uniform_values(place: NumPyArray, seed: NumPyArray, dtype: DType) -> NumPyArray:
    return _top_bits(place, seed, dtype) * 2.0 ** -DIGITS[dtype]


def _hashed(place: T, seed: T, low_half: Callable[[T], T]) -> T:
    beyond = (place - (place << 32 >> 32)) >> 32  # compilers see that this is 0 for a 32-bit index
    z, salt = (low_half(x) * (GAMMA >> 32) for x in (place, beyond))
    key = _mixed(seed + GAMMA)
    for (shift, factor), half in zip(MASK_ROUNDS, (key, key >> 32), strict=True):
        top = (z >> shift) & ((1 << (32 - shift)) - 1)  # without the sign
        z = (z ^ top ^ (low_half(half) + salt)) * factor
    return z


def _dropout_mask(place: Expr, seed: Expr, p: Expr) -> Expr:
    dropped = convert(expr.where((p > 0) & (p < 1), p * 2.0**24, 0), INT32)
    z = _hashed(place, seed, lambda x: convert(x, INT32))
    return (z >= (dropped - 2**23) * 2**8) & (p < 1)


def _dropout_mask_values(place: NumPyArray, seed: NumPyArray, p: NumPyArray) -> NumPyArray:
    z = _hashed(place, seed, lambda x: x.astype(np.int32))
    return np.asarray((z >> 8) + 2**23 >= np.floor(p * 2.0**24))


UNIFORM = declare(_uniform, _uniform_values)
DROPOUT_MASK = declare(_dropout_mask, _dropout_mask_values)


def _seed(given: Operand) -> Node:
    """An integer is an argument of the kernels, so a new one compiles nothing."""
    if isinstance(given, int | np.integer) and -(2**63) <= int(given) < 2**64:
        return node_of(Size((int(given) + 2**63) % 2**64 - 2**63))
    node = node_of(given)
    if not node.dtype.is_integer or any(size != 1 for size in node.shape):
        raise fail(
            f"seed must be an integer, or an integer tensor of one element; got {Tensor(node)!r}."
        )
    return retype(reshape(node, ()), INT64).node


def is_kept(shape: Shape, p: Operand, seed: Operand) -> Tensor:
    """Dropout's mask."""
    node = node_of(p)
    if node.shape or (node.op is NUMBER and not 0 <= node.attrs["value"] <= 1):
        given = node.attrs["value"] if node.op is NUMBER else Tensor(node)
        raise fail(f"the probability of dropout must be one number from 0 to 1, got {given!r}.")
    operands = positions(shape).node, _seed(seed), cast(node, FLOAT32).node
    return Tensor(Node(DROPOUT_MASK, operands, shape, BOOL, operand_types=(INT64, INT64, FLOAT32)))


@public()
def random_uniform(shape: Integers, seed: Operand, dtype: DTypeLike = "float32") -> Tensor:
    """Numbers from 0 up to but without 1. `seed` is an integer, or a tensor of one."""
    wanted = checks.dtype(dtype)
    if wanted not in DIGITS:
        raise fail(f"dtype must be a float type of 16 bits or more, got {wanted}. Cast the result.")
    places = positions(checks.shape(shape))
    operands, types = (places.node, _seed(seed)), (INT64, INT64)
    node = Node(UNIFORM, operands, places.shape, wanted, {"dtype": wanted}, operand_types=types)
    node.is_defaulted = False  # beside float64, it is still these numbers
    return Tensor(node)


@public()
def dropout(x: Operand, p: Operand, seed: Operand) -> Tensor:
    """0 with probability p, and x / (1 - p) elsewhere. The seed and the shape decide where."""
    wide, dtype = widened(tensor_of(x))
    return retype(where(is_kept(wide.shape, p, seed), wide / (1 - tensor_of(p)), 0), dtype)
