"""A lowering is an ATen op, written with ours. The modules beside this one each hold a family.

It has its op's own parameters. It raises GraphError for a form that it does not take, which PyTorch
then runs. Results are brought to PyTorch's type and shape afterwards.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import torch

from fuseplan.frontends.pytorch.promotion import Value
from fuseplan.graph.calls import Tensor, as_one_call
from fuseplan.graph.node import Attribute

aten = torch.ops.aten
Lowered: TypeAlias = Value | Sequence[Value | None]
Lowering = Callable[..., Lowered]
# By ATen op, with all its overloads; or by name, for the op of a library that may not be imported.
Lowerings: TypeAlias = dict[Hashable, Lowering]
Sizes: TypeAlias = Sequence[int]
COMPOSITES: dict[Lowering, Lowering] = {}  # what each of them wraps


def composite(lower: Lowering) -> Lowering:
    """One that makes nodes itself, and not by public ops alone."""

    def as_call(*args: object, **kwargs: object) -> Lowered:
        is_single = []

        def results() -> Sequence[Tensor]:
            found: Attribute = lower(*args, **kwargs)
            is_single.append(isinstance(found, Tensor))
            return [found] if is_single[0] else found

        name = lower.__name__.strip("_").replace("<lambda>", "index")
        found = as_one_call(name, (*args, *kwargs.values()), results)
        return found[0] if is_single[0] else found

    COMPOSITES[as_call] = lower
    return as_call


def batched(function: Lowering, rank: int, *images: Tensor) -> Attribute:
    """ATen's pools also take one image, with no batch."""
    if images[0].ndim == rank + 2:
        return function(*images)
    found: Attribute = function(*(x[None] for x in images))
    return [x[0] for x in found] if isinstance(found, tuple) else found[0]
