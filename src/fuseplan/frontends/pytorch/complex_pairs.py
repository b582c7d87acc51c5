"""Rotary embeddings are often a product of complex numbers, for which we have no type.

It would cut every layer in two. So where the result is viewed as pairs of floats, it is made of
such pairs.
"""

import functools
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowerings, aten
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute

# These work on pairs too, given the axis from the front, or a shape with one more.
BY_AXIS = (aten.unsqueeze.default, aten.slice.Tensor, aten.select.int)
BY_SHAPE = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


def complex_mul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.complex(*a.unbind(-1)) * torch.complex(*b.unbind(-1)))


def polar(length: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.polar(length, angle))


def _paired(real: Tensor, imaginary: Tensor) -> Tensor:
    return fp.where(fp.arange(2) == 0, real[..., None], imaginary[..., None])


def _product(a: Tensor, b: Tensor) -> Tensor:
    real = a[..., 0] * b[..., 0] - a[..., 1] * b[..., 1]
    return _paired(real, a[..., 0] * b[..., 1] + a[..., 1] * b[..., 0])


COMPLEX: Lowerings = {
    complex_mul: _product,
    polar: lambda length, angle: _paired(length * fp.cos(angle), length * fp.sin(angle)),
}


def rewrite(graph: Graph) -> None:
    @functools.cache
    def pairs(node: Node) -> Node:
        if node.target is aten.view_as_complex.default:
            return node.args[0]
        target, args = _on_pairs(node, pairs) or (aten.view_as_real.default, (node,))
        made = graph.call_function(target, args)
        made.meta = node.meta | {"val": torch.view_as_real(node.meta["val"])}
        return made

    views = graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    products = [view for view in views if _on_pairs(view.args[0], lambda x: x)]
    for view in products:
        with graph.inserting_before(view):
            view.replace_all_uses_with(pairs(view.args[0]))
    if products:
        graph.eliminate_dead_code()


def _on_pairs(node: Node, pairs: Callable[[Node], Node]) -> tuple[Attribute, Attribute] | None:
    """The call that gives a node's result as pairs, if there is one."""
    example, (first, *rest) = node.meta["val"], node.args or [None]
    if node.target is aten.polar.default:
        return polar, node.args
    if not _is_like(first, example):
        return None
    if node.target is aten.mul.Tensor and _is_like(rest[0], example):
        return complex_mul, (pairs(first), pairs(rest[0]))
    is_scaling = node.target is aten.mul.Tensor and type(rest[0]) in (int, float)
    if is_scaling or node.target is aten.index.Tensor:
        return node.target, (pairs(first), *rest)
    if node.target in BY_AXIS and rest:
        rank = max(example.ndim, first.meta["val"].ndim)
        return node.target, (pairs(first), rest[0] % rank, *rest[1:])
    if node.target in BY_SHAPE:
        return node.target, (pairs(first), [*rest[0], 2])
    return None


def _is_like(operand: object, example: torch.Tensor) -> bool:
    """Whether it has pairs of the same type, on the same device."""
    value = operand.meta.get("val") if isinstance(operand, Node) else None
    if not isinstance(value, torch.Tensor) or value.is_conj():
        return False
    return (value.dtype, value.device) == (example.dtype, example.device)
