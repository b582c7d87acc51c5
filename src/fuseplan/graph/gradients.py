"""Reverse-mode differentiation. It works on primitives, so every composite op comes with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuseplan.dtypes import INT64
from fuseplan.graph import derivatives
from fuseplan.graph.attention.nodes import ATTENTION, BYPRODUCT
from fuseplan.graph.calls import Operand, Tensor, node_of, public, tensor_of
from fuseplan.graph.node import Kind, Node, Op, ancestors, fail
from fuseplan.graph.ops import additions, reductions
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.contractions import CONV, DGRAD, MATMUL, WGRAD, contract
from fuseplan.graph.ops.conversion import as_number, retype
from fuseplan.graph.ops.experts import GROUPED, GROUPED_WGRAD, grouped_matmul, grouped_matmul_wgrad
from fuseplan.graph.ops.indexing import GATHER, PICKED, UPDATE, Pick, along_lines, gathered, updated
from fuseplan.graph.ops.pooling import WINDOW_REDUCE, WINDOW_TRANSPOSE, fold, pad_axis, spread
from fuseplan.graph.ops.sources import full, positions
from fuseplan.graph.ops.views import (
    BROADCAST,
    CONCATENATE,
    REPEAT,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    along,
    broadcast_to,
)
from fuseplan.layout import Shape


@public()
def variable(x: Operand) -> Node:
    """x, as a tensor of its own. Its gradient leaves out the other uses of x."""
    node = node_of(x)
    if node.weak:
        return node_of(as_number(node))
    return Node(RESHAPE, (node,), node.shape, node.dtype, {"shape": node.shape})


@public()
def gradient(
    results: Sequence[Operand], seeds: Sequence[Operand], inputs: Sequence[Operand]
) -> tuple[Tensor, ...]:
    """The gradient of each input, given one for each result."""
    if not all(isinstance(each, list | tuple) for each in (results, seeds, inputs)) or not inputs:
        raise fail("results, seeds and inputs must be lists, with one input or more.")
    ys, dys, xs = ([*map(tensor_of, each)] for each in (results, seeds, inputs))
    if [y.shape for y in ys] != [dy.shape for dy in dys]:
        raise fail(f"each result needs a seed of its shape, but they are {ys} and {dys}.")
    totals = propagate(ys, dys, {x.node for x in xs})
    return tuple(totals[x.node] if x.node in totals else full(x.shape, 0, x.dtype) for x in xs)


def tangents(
    results: Sequence[Tensor], inputs: Sequence[Tensor], moves: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Forward mode. A gradient is linear in its seeds, and its own gradient by those is this."""
    seeds = [variable(full(y.node.shape, 0, y.dtype)) for y in results]
    found: Sequence[Tensor] = gradient(gradient(results, seeds, inputs), moves, seeds)
    return found


def propagate(
    results: Sequence[Tensor], seeds: Sequence[Tensor], active: set[Node]
) -> dict[Node, Tensor]:
    """The gradients of the `active` nodes, and of all that lies between those and the results."""
    nodes = ancestors(result.node for result in results)
    for node in nodes:
        if node.dtype.is_float and not active.isdisjoint(node.inputs):
            active.add(node)
    totals: dict[Node, Tensor] = {}
    dlse: dict[Node, Tensor] = {}  # by attention's y, whose rule takes both gradients at once

    def add(node: Node, gradient: Tensor | None) -> None:
        if node in active and gradient is not None:
            gradient = retype(summed_to(gradient, node.shape), node.dtype)
            totals[node] = totals[node] + gradient if node in totals else gradient

    for result, seed in zip(results, seeds, strict=True):
        add(result.node, seed)
    for node in reversed(nodes):
        if node in totals and node.inputs and 0 not in node.shape:
            found: Sequence[Tensor | None]
            operands, g = map(Tensor, node.inputs), totals[node]
            if node.op.kind is Kind.CONTRACTION:  # 16-bit operands keep the tensor cores
                g = retype(g, node.inputs[0].dtype)
            if node.op.kind is Kind.POINTWISE:
                found = derivatives.rule_of(node.op)(g, Tensor(node), *operands, **node.attrs)
            elif node.op is BYPRODUCT:
                (y,) = node.inputs
                dlse[y] = dlse[y] + g if y in dlse else g
                found = (None if y in totals else full(y.shape, 0, y.dtype),)
            elif node.op is ATTENTION:
                found = RULES[ATTENTION](g, node, dlse=dlse.get(node))
            else:
                found = RULES[node.op](g, node, *operands)
            for operand, gradient in zip(node.inputs, found, strict=False):
                add(operand, gradient)
    return totals


def summed_to(g: Tensor, shape: Shape) -> Tensor:
    """The reverse of broadcasting."""
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != g.shape[axis]]
    return (reductions.sum(g, axes, keepdims=True) if axes else g).reshape(shape)


def _slice(g: Tensor, node: Node, x: Tensor) -> tuple[Tensor]:
    for axis, taken in enumerate(span.range() for span in node.attrs["spans"]):
        if taken.step < 0:
            g, taken = along(g, axis, slice(None, None, -1)), taken[::-1]
        if taken.step > 1 and len(taken) > 1:  # zeros go between the elements
            spaced = pad_axis(along(g, axis + 1, None), axis + 1, 0, taken.step - 1)
            g = spaced.reshape(*g.shape[:axis], -1, *g.shape[axis + 1 :])
            g = along(g, axis, slice(taken[-1] - taken[0] + 1))
        g = pad_axis(g, axis, taken[0], x.shape[axis] - 1 - taken[-1])
    return (g,)


def _concatenate(g: Tensor, node: Node, *parts: Tensor) -> tuple[Tensor, ...]:
    axis, start, found = node.attrs["axis"], 0, []
    for part in parts:
        found.append(along(g, axis, slice(start, start + part.shape[axis])))
        start += part.shape[axis]
    return tuple(found)


def _repeat(g: Tensor, node: Node, x: Tensor) -> tuple[Tensor]:
    split = [size for pair in zip(x.shape, node.attrs["scale"], strict=True) for size in pair]
    return (reductions.sum(g.reshape(split), list(range(1, len(split), 2))),)


def _matmul(g: Tensor, node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if b.ndim == 2 and 0 not in a.shape:  # one product over all the rows, in place of a batch
        return g @ b.T, a.reshape(-1, b.shape[0]).T @ g.reshape(-1, b.shape[1])
    return g @ b.mT, a.mT @ g


def _grouped(g: Tensor, node: Node, x: Tensor, w: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    return grouped_matmul(g, w.mT, ends), grouped_matmul_wgrad(x, g, ends)


def _grouped_wgrad(
    g: Tensor, node: Node, x: Tensor, dy: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor]:
    return grouped_matmul(dy, g.mT, ends), grouped_matmul(x, g, ends)


def _convolution(g: Tensor, node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The three convolutions are one another's gradients."""
    forms = {
        CONV: ((DGRAD, g, b), (WGRAD, a, g)),
        DGRAD: ((CONV, g, b), (WGRAD, g, a)),
        WGRAD: ((DGRAD, b, g), (CONV, a, g)),
    }
    first, second = (
        contract(op, left.node, right.node, x.shape, None, node.attrs | {"shape": x.shape})
        for (op, left, right), x in zip(forms[node.op], (a, b), strict=True)
    )
    return first, second


def _reduce(g: Tensor, node: Node, x: Tensor) -> tuple[Tensor | None]:
    combiner, axes, y = node.attrs["combiner"], node.attrs["axes"], Tensor(node)
    if "is_shift" in node.attrs:
        return (None,)
    if combiner == "sum":
        return (broadcast_to(g, x.shape),)
    if combiner == "prod":  # the product of the others, without dividing by zero
        zeros = reductions.sum(x == 0, axes, keepdims=True)
        rest = reductions.prod(where(x == 0, 1, x), axes, keepdims=True)
        return (g * where(x == 0, where(zeros == 1, rest, 0), y / x),)
    # Ties share, as in PyTorch's amax. A second reading of x may be rounded otherwise, so the
    # extreme is found anew, from that same reading.
    x = x.astype(x.dtype)
    is_extreme = x == getattr(reductions, combiner)(x, axes, keepdims=True)
    return (where(is_extreme, g / reductions.sum(is_extreme, axes, keepdims=True), 0),)


def _window_reduce(g: Tensor, node: Node, x: Tensor) -> tuple[Tensor]:
    windows = node.attrs["windows"]
    if node.attrs["combiner"] == "sum" or all(window.taps == 1 for window in windows):
        return (spread(windows, x.shape, g),)
    places = broadcast_to(positions(x.shape[-len(windows) :]), x.shape)
    return (spread(windows, x.shape, g, retype(fold("argmax", windows, x, places), INT64), places),)


def _window_transpose(g: Tensor, node: Node, dy: Tensor, *indexed: Tensor) -> tuple[Tensor]:
    windows = node.attrs["windows"]
    if not indexed:
        return (fold("sum", windows, g),)
    planes = g.shape[: -len(windows)]
    picked = along_lines(g.reshape(*planes, -1), indexed[0].reshape(*planes, -1), len(planes))
    return (picked.reshape(dy.shape),)


def _picks(node: Node, indices: Sequence[Tensor], is_valid: Tensor) -> list[Pick]:
    pairs = zip(node.inputs[0].shape, node.attrs["selection"].axes, strict=True)
    sizes = (size for size, axis in pairs if axis == PICKED)
    return [Pick(index, is_valid, size) for index, size in zip(indices, sizes, strict=True)]


def _gather(g: Tensor, node: Node, x: Tensor, *indices: Tensor) -> tuple[Tensor]:
    picks = _picks(node, indices, tensor_of(True))
    return (additions.gradient_of(x.shape, node.attrs["selection"], picks, g),)


def _update(g: Tensor, node: Node, x: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    _, is_kept, *indices = operands
    selection, picks = node.attrs["selection"], _picks(node, indices, is_kept)
    cleared = updated(g.node, selection, picks, full((), 0, g.dtype), is_kept)
    return Tensor(cleared), where(is_kept, gathered(g.node, selection, picks), 0)


# Attention's rule, which differentiates its mod, is in attention/backward.py.
RULES: dict[Op, Callable[..., Sequence[Tensor | None]]] = {
    RESHAPE: lambda g, node, x: (g.reshape(x.shape),),
    TRANSPOSE: lambda g, node, x: (g.transpose([*map(node.attrs["axes"].index, range(x.ndim))]),),
    BROADCAST: lambda g, node, x: (g,),
    SLICE: _slice,
    CONCATENATE: _concatenate,
    REPEAT: _repeat,
    GATHER: _gather,
    UPDATE: _update,
    MATMUL: _matmul,
    GROUPED: _grouped,
    GROUPED_WGRAD: _grouped_wgrad,
    CONV: _convolution,
    DGRAD: _convolution,
    WGRAD: _convolution,
    reductions.REDUCE: _reduce,
    WINDOW_REDUCE: _window_reduce,
    WINDOW_TRANSPOSE: _window_transpose,
}
