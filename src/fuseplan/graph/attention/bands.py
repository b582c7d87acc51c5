"""Finds the band in a mask_mod such as `(i >= j) & (i - j < 1024) & (doc[i] == doc[j])`.

Kernels know a band's tiles from its bounds, while they have to inspect any other mask.
"""

import functools
import operator

from fuseplan.dtypes import BOOL, INT32, INT64
from fuseplan.graph.attention.nodes import Band
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import ARGUMENT, NUMBER, Node
from fuseplan.graph.ops.conversion import CAST, RETYPE

# For `a op b`: the sign s and the bound n of the same condition as s * (a - b) <= n.
COMPARISONS = {"less_equal": (1, 0), "less": (1, -1), "greater_equal": (-1, 0), "greater": (-1, -1)}
LARGEST = 1 << 28  # of a constant, so that the mod's own sums cannot wrap around

Linear = tuple[int, int, int]  # the factors of i and of j, and a constant


def narrowed(band: Band, mask: Node) -> tuple[Band, Node | None]:
    """The band with the mask's bounds too, and what remains of the mask."""
    if band.is_bottom_right or mask.shape or mask.dtype is not BOOL:
        return band, mask
    rest = []
    for condition in _conditions(mask):
        side, bound = _bound(condition) or (None, -1)
        if side:
            known = getattr(band, side)
            width = max(bound, 0) if known is None else min(max(bound, 0), known)
            band = Band(width, band.right) if side == "left" else Band(band.left, width)
        if bound < 0:  # a band always has its diagonal
            rest.append(Tensor(condition))
    return band, functools.reduce(operator.and_, rest).node if rest else None


def _conditions(mask: Node) -> list[Node]:
    is_both = mask.op.name in ("bitwise_and", "logical_and")
    if is_both and all(x.dtype is BOOL for x in mask.inputs):
        return [each for x in mask.inputs for each in _conditions(x)]
    return [mask]


def _bound(condition: Node) -> tuple[str, int] | None:
    """The side, and how far from the diagonal it lets a key be."""
    if condition.op.name not in COMPARISONS or not (difference := _combined(condition, -1)):
        return None
    sign, bound = COMPARISONS[condition.op.name]
    i, j, constant = (sign * each for each in difference)
    side = {(1, -1): "left", (-1, 1): "right"}.get((i, j))
    return (side, bound - constant) if side else None


def _combined(node: Node, sign: int) -> Linear | None:
    """Its first operand, plus or minus its second."""
    a, b = map(_linear, node.inputs)
    if not a or not b or not set(node.operand_types) <= {INT32, INT64}:
        return None
    i, j, constant = (x + sign * y for x, y in zip(a, b, strict=True))
    is_small = max(abs(i), abs(j), abs(i + j)) <= 1 and abs(constant) <= LARGEST
    return (i, j, constant) if is_small else None


def _linear(node: Node) -> Linear | None:
    if node.dtype not in (INT32, INT64):
        return None
    if node.op is ARGUMENT:
        return {"i": (1, 0, 0), "j": (0, 1, 0)}.get(node.attrs["role"])
    if node.op is NUMBER and "is_size" not in node.attrs:
        return (0, 0, node.attrs["value"]) if abs(node.attrs["value"]) <= LARGEST else None
    if node.op in (CAST, RETYPE):
        return _linear(node.inputs[0])
    if node.op.name in ("add", "subtract"):
        return _combined(node, 1 if node.op.name == "add" else -1)
    return None
