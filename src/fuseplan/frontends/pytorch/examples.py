"""The tensors that a node of a captured graph gave when it was traced. They have no data."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuseplan.layout import Order, Shape, Strides, memory_order


def examples(node: Node) -> list[torch.Tensor]:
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


def traced(example: torch.Tensor) -> tuple[Shape, Strides]:
    return tuple(map(hint, example.shape)), tuple(map(hint, example.stride()))


def order_of(example: torch.Tensor) -> Order:
    return memory_order(*traced(example)) or tuple(range(example.ndim))
