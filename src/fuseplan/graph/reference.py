"""Runs a graph in plain NumPy: float64, exact integers, and rounding only at casts."""

from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt

from fuseplan.dtypes import BOOL, DType, NumPyArray
from fuseplan.graph.attention.decomposition import decomposed
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import (
    ARGUMENT,
    EMPTY,
    INDEX,
    INPUT,
    NUMBER,
    SCALAR,
    Kind,
    Node,
    ancestors,
    unbound,
)
from fuseplan.graph.ops.conversion import cast_array


def evaluate(graph: Graph, values: Mapping[str, npt.ArrayLike]) -> dict[str, NumPyArray]:
    """The outputs, from NumPy arrays and numbers that the caller has checked."""
    results = values_of([output.node for output in graph.outputs.values()], values)
    return {
        name: np.array(results[out.node], np.float64 if out.dtype.is_float else out.dtype.numpy)
        for name, out in graph.outputs.items()
    }


def values_of(roots: Iterable[Node], values: Mapping[str, npt.ArrayLike]) -> dict[Node, NumPyArray]:
    """Those of these nodes, and of all that they depend on."""
    results: dict[Node, NumPyArray] = {}
    with np.errstate(all="ignore"):
        for node in ancestors(roots):
            if node.op.kind is Kind.ATTENTION:
                originals, (root,) = decomposed(node, [node.attrs["result"]])
                given = {x.attrs["name"]: results[old] for x, old in originals.items()}
                results[node] = values_of([root], given)[root]
                continue
            operands = [results[operand] for operand in node.inputs]
            results[node] = widened(_compute(node, operands, values), node.dtype)
    return results


def _compute(
    node: Node, operands: list[NumPyArray], values: Mapping[str, npt.ArrayLike]
) -> npt.ArrayLike:
    if node.op is INPUT:
        return values[node.attrs["name"]]
    if node.op is SCALAR:
        return cast_array(np.asarray(values[node.attrs["name"]]), node.dtype)
    if node.op is NUMBER:
        return np.asarray(node.attrs["value"])
    if node.op is ARGUMENT:
        raise unbound(node)
    if node.op is EMPTY:
        return np.zeros(node.shape)
    if node.op is INDEX:
        return np.arange(np.prod(node.shape, dtype=np.int64)).reshape(node.shape)
    for position, dtype in enumerate(node.operand_types):
        operands[position] = widened(operands[position], dtype.compute)
        if node.dtype is BOOL and node.inputs[position].weak and dtype.is_float:
            # A comparison sees a number as the compute type holds it: float32(0.1) == 0.1.
            operands[position] = cast_array(operands[position], dtype.compute)
    assert node.op.reference is not None
    return node.op.reference(*operands, **node.attrs)


def widened(value: npt.ArrayLike, dtype: DType) -> NumPyArray:
    """Floats as float64, FP8 once rounded; integers as int64, once wrapped into their own type."""
    array = np.asarray(value)
    if dtype.is_fp8:
        return cast_array(array, dtype)
    if dtype.is_float:
        return array.astype(np.float64, copy=False)
    array = array.astype(dtype.numpy, copy=False)
    return array if dtype is BOOL else array.astype(np.int64, copy=False)
