"""Values that are float32 only by default, because no float array has a say in their type.

`arange(n) * dx` and `where(mask, 0.1, 0.2)` are such. Where one meets float64, it is computed in
float64 from the start, as a program written for NumPy expects.
"""

import copy

from fuseplan.dtypes import FLOAT32, FLOAT64, DType
from fuseplan.graph.node import Node, serials


def as_operand(node: Node, dtype: DType) -> Node:
    """The node to convert to this type."""
    if dtype is not FLOAT64 or not node.is_defaulted:
        return node
    pending = [node]
    while pending:
        missing = [x for x in pending[-1].inputs if x.is_defaulted and x.in_float64 is None]
        if missing:
            pending += missing
        else:
            last = pending.pop()
            last.in_float64 = last.in_float64 or _widened(last)
    assert node.in_float64 is not None
    return node.in_float64


def mark_defaulted(node: Node, in_float64: Node) -> None:
    """For a float32 value that an op has rounded from float64 for want of a type."""
    node.is_defaulted, node.in_float64 = True, in_float64


def _widened(node: Node) -> Node:
    wide = copy.copy(node)
    wide.serial, wide.dtype, wide.is_defaulted = serials.take(), FLOAT64, False
    wide.inputs = tuple(x.in_float64 or x for x in node.inputs)
    wide.operand_types = tuple(FLOAT64 if each is FLOAT32 else each for each in node.operand_types)
    wide.attrs = node.attrs | {"dtype": FLOAT64} if "dtype" in node.attrs else node.attrs
    return wide
