"""Checks that a stored graph carries along. Each gives its operand as it is."""

from __future__ import annotations

from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.node import fail
from fuseplan.graph.ops.indexing import checked
from fuseplan.symbolic import RELATIONS


@public()
def require(x: Operand, size: int, relation: str, reason: str) -> Tensor:
    """x, in a graph that is valid only where this size stands in this relation to 0."""
    if not isinstance(relation, str) or relation not in RELATIONS:
        raise fail(f"relation must be one of {', '.join(RELATIONS)}; got {relation!r}.")
    if not RELATIONS[relation](checks.integer(size, "size"), 0):
        raise fail(f"{reason}. Export the model with sizes that keep to that, or with fixed ones.")
    return tensor_of(x)


@public()
def check_index(index: Operand, size: int) -> Tensor:
    """An index that must be from 0 up to but without the size, and so does not wrap."""
    if not (index := tensor_of(index)).dtype.is_integer:
        raise fail(f"indices must be integers, got {index.dtype}. Cast them.")
    return checked(index, checks.integer(size, "size", least=0), "on its axis")
