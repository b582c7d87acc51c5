"""Every public op by name, for what stands below the ops: tensors, sizes and the stored form."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

# What only a call's arguments decide: one result or a tuple, of tensors or any framework's arrays.
Returned: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class PublicOp:
    name: str
    function: Callable[..., Returned]
    body: Callable[..., object]  # which adds nodes, and records no call
    signature: inspect.Signature
    operands: frozenset[str]
    ports: tuple[str, ...]  # the names of its results

    def port(self, place: int) -> str:
        """Those of an op with any number of results are numbered."""
        return self.ports[place] if place < len(self.ports) else str(place)


class Registry:
    ops: ClassVar[dict[str, PublicOp]] = {}
