"""Mixed precision: the types to which ops cast their operands, as under `torch.autocast`."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from fuseplan.dtypes import FLOAT32, DType
from fuseplan.graph.node import Attribute
from fuseplan.graph.registry import PublicOp, Registry

# By op, the operands that are cast to the 16-bit type.
NARROWED = {
    "matmul": ("a", "b"),
    "einsum": ("operands",),
    "conv": ("x", "w"),
    "conv_transpose": ("x", "w"),
    "attention": ("q", "k", "v"),
}


class Autocast(NamedTuple):
    dtype: DType
    widened: frozenset[str]  # the ops whose operands are cast to float32

    def cast(self, op: PublicOp, arguments: Mapping[str, Attribute]) -> dict[str, Attribute]:
        """Those of a call's arguments that change."""
        if op.name in self.widened:
            names, dtype = op.operands, FLOAT32
        else:
            names, dtype = frozenset(NARROWED.get(op.name, ())), self.dtype
        return {name: _cast(value, dtype) for name, value in arguments.items() if name in names}


def _cast(value: Attribute, dtype: DType) -> Attribute:
    if isinstance(value, list | tuple):
        return tuple(_cast(item, dtype) for item in value)
    if not hasattr(value, "node") or value.dtype is dtype:
        return value
    is_eligible = value.dtype.is_half or value.dtype is FLOAT32
    return Registry.ops["cast"].function(value, dtype) if is_eligible else value


current: ContextVar[Autocast | None] = ContextVar("autocast", default=None)


@contextlib.contextmanager
def autocasting(policy: Autocast | None) -> Iterator[None]:
    """Within it, a user's calls record casts of their operands."""
    token = current.set(policy)
    try:
        yield
    finally:
        current.reset(token)
