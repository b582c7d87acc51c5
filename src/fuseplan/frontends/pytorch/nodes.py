"""One node of a captured graph: whether we can run it, and what it is in our ops."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

import fuseplan as fp
from fuseplan.dtypes import as_dtype
from fuseplan.frontends.pytorch.internals import is_mutating
from fuseplan.frontends.pytorch.lowering import (
    CONVOLUTIONS,
    MATMULS,
    OTHERS,
    POINTWISE,
    VIEWS,
    Lowerings,
)
from fuseplan.frontends.pytorch.norms import NORMS
from fuseplan.frontends.pytorch.promotion import converted
from fuseplan.graph.calls import Tensor
from fuseplan.graph.sizes import Size
from fuseplan.symbolic import SymInt

# What a node is in our terms: a tensor, a size or a list of tensors, as its op has it.
Translated: TypeAlias = Any

LOWERINGS: Lowerings = VIEWS | POINTWISE | CONVOLUTIONS | MATMULS | NORMS | OTHERS


def op_of(node: Node) -> torch.fx.node.Target:
    return getattr(node.target, "overloadpacket", node.target)


def is_view(node: Node) -> bool:
    return op_of(node) in VIEWS or (node.target is operator.getitem and is_view(node.args[0]))


def examples(node: Node) -> list[torch.Tensor]:
    """The tensors that a node gave when it was traced. They have no data."""
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, torch.Tensor)]


def hint(size: int | torch.SymInt) -> int:
    """A size as it was when traced. Reading it so adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_plain(example: torch.Tensor) -> bool:
    """Whether it has strides, and sizes that do not depend on data."""
    if example.layout is not torch.strided or example.is_nested:
        return False
    return all(hint(size) is not None for size in (*example.shape, *example.stride()))


def is_static(node: Node) -> bool:
    """Whether it is one tensor, of the same shape in every call."""
    example = node.meta.get("val")
    return torch.is_tensor(example) and all(type(size) is int for size in example.shape)


def is_filler(example: torch.Tensor) -> bool:
    """Whether it is empty at every size, as the batch statistics of a norm that uses none are."""
    return example.ndim == 1 and bool(statically_known_true(example.shape[0] == 0))


def lower(node: Node, find: Callable[[Node], Translated]) -> Translated:
    """A node's results as our tensors, given those of its inputs. A GraphError if it has none."""
    if node.target is operator.getitem:
        return find(node.args[0])[node.args[1]]
    try:
        return _lowered(node, find)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        # An overload with other parameters, or values that its lowering has no form for.
        raise fp.GraphError(f"fuseplan has no such form of it: {error}") from error


def _lowered(node: Node, find: Callable[[Node], Translated]) -> Translated:
    def operand(other: Node) -> Translated:
        value = find(other)  # a size that is computed with must not end up in the binary
        return Size(value) if type(value) in (int, SymInt) and op_of(node) in POINTWISE else value

    args, kwargs = map_arg(node.args, operand), map_arg(node.kwargs, operand)
    results: Translated = LOWERINGS[op_of(node)](*args, **kwargs)
    expected = node.meta["val"]
    if not isinstance(expected, list | tuple):
        return _like(results, expected)
    return [_like(result, example) for result, example in zip(results, expected, strict=False)]


def _like(result: Tensor | None, example: torch.Tensor | None) -> Tensor | None:
    """PyTorch keeps some results in a narrower type, or flat. One that it leaves empty is None."""
    if example is None or result is None:
        return None
    if is_filler(example) and 0 not in result.shape:
        return None
    dtype = as_dtype(example.dtype, "a result")
    result = converted(result, dtype)
    if result.node.is_defaulted:  # PyTorch's float32 stays so beside float64
        result = result.astype(dtype)
    return result.reshape(-1) if example.ndim == 1 != result.ndim else result


def objection(node: Node) -> str | None:
    """Why PyTorch must run a node, if so. To find out, it is lowered at the traced sizes.

    At other sizes, its region finds out for itself.
    """
    if op_of(node) not in LOWERINGS:
        return "fuseplan has no such op"
    if is_mutating(node):
        return "it changes an input"
    tensors = [each for source in (node, *node.all_input_nodes) for each in examples(source)]
    if len({each.device for each in tensors}) != 1 or tensors[0].device.type not in ("cpu", "cuda"):
        return "its tensors are not all on one CPU or CUDA device"
    if not all(map(is_plain, tensors)):
        return "a tensor is sparse, or its shape depends on data"
    graph = fp.Graph()

    def stand_in(source: Node) -> Tensor | int:
        value = source.meta.get("val")
        if isinstance(value, torch.Tensor):
            return graph.input(f"x{len(graph.inputs)}", [*map(hint, value.shape)], value.dtype)
        if not isinstance(hint(value), int):
            raise fp.GraphError(f"{source.name} is neither a tensor nor a size.")
        return hint(value)

    try:
        results = lower(node, stand_in)
    except fp.GraphError as error:
        return str(error).rstrip(".")
    is_single = not isinstance(results, list)
    for user in [node] if is_single else node.users:
        result = results if is_single else results[user.args[1]]
        shape = tuple(hint(size) for each in examples(user) for size in each.shape)
        if (math.prod(shape) and examples(user)) if result is None else result.shape != shape:
            return f"PyTorch's result has shape {shape}, and ours would not"
    return None
