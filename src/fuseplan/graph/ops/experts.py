"""Products in which each run of rows has a matrix of its own, as in a mixture of experts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from fuseplan.dtypes import INT32, INT64, DTypeLike, NumPyArray
from fuseplan.graph.calls import Operand, Tensor, node_of, public
from fuseplan.graph.node import Kind, Node, Op, fail
from fuseplan.graph.ops.contractions import contract
from fuseplan.graph.ops.conversion import retype

__all__ = ["grouped_matmul", "grouped_matmul_wgrad"]


def _runs(ends: NumPyArray, rows: int) -> Iterator[slice]:
    bounds = np.maximum.accumulate(np.clip([0, *ends], 0, rows))
    return itertools.starmap(slice, itertools.pairwise(bounds))


def _grouped(x: NumPyArray, w: NumPyArray, ends: NumPyArray) -> NumPyArray:
    y = np.zeros((len(x), w.shape[2]), x.dtype)
    for run, matrix in zip(_runs(ends, len(x)), w, strict=True):
        y[run] = x[run] @ matrix
    return y


def _wgrad(x: NumPyArray, dy: NumPyArray, ends: NumPyArray) -> NumPyArray:
    dw = np.zeros((len(ends), x.shape[1], dy.shape[1]), x.dtype)
    for group, run in enumerate(_runs(ends, len(x))):
        dw[group] = x[run].T @ dy[run]
    return dw


GROUPED = Op("grouped_matmul", Kind.CONTRACTION, _grouped)
GROUPED_WGRAD = Op("grouped_matmul_wgrad", Kind.CONTRACTION, _wgrad)


def _ends(given: Operand) -> Node:
    ends = node_of(given)
    if len(ends.shape) != 1 or not ends.dtype.is_integer:
        raise fail(
            f"ends is {ends.dtype} of shape {ends.shape}. Give one integer for each group: the"
            " running sum of the groups' rows."
        )
    return ends if ends.dtype is INT32 else retype(ends, INT64).node


@public()
def grouped_matmul(x: Operand, w: Operand, ends: Operand, dtype: DTypeLike = None) -> Tensor:
    """x (M, K) times w (groups, K, N): rows ends[g - 1] to ends[g] meet w[g]. Rows past the last
    end give zeros. An end counts as at most M, and as no less than those before it."""
    x, w, ends = node_of(x), node_of(w), _ends(ends)
    shapes = f"x is {x.shape} and w is {w.shape}"
    if len(x.shape) != 2 or len(w.shape) != 3:
        raise fail(f"{shapes}; they must be (M, K) and (groups, K, N).")
    if x.shape[1] != w.shape[1]:
        hint = " Pass w.mT." if x.shape[1] == w.shape[2] else ""
        raise fail(f"{shapes}; x's last axis must equal w's second.{hint}")
    if ends.shape[0] != w.shape[0]:
        hint = " Leave out the leading 0." if ends.shape[0] == w.shape[0] + 1 else ""
        raise fail(f"w has {w.shape[0]} groups, but there are {ends.shape[0]} ends.{hint}")
    return contract(GROUPED, x, w, (x.shape[0], w.shape[2]), dtype, {}, ends)


@public()
def grouped_matmul_wgrad(x: Operand, dy: Operand, ends: Operand, dtype: DTypeLike = None) -> Tensor:
    """The gradient of grouped_matmul with respect to w. That of x is grouped_matmul(dy, w.mT,
    ends)."""
    x, dy, ends = node_of(x), node_of(dy), _ends(ends)
    if len(x.shape) != 2 or len(dy.shape) != 2 or x.shape[0] != dy.shape[0]:
        raise fail(f"x is {x.shape} and dy is {dy.shape}; they must be (M, K) and (M, N).")
    return contract(GROUPED_WGRAD, x, dy, (*ends.shape, x.shape[1], dy.shape[1]), dtype, {}, ends)
