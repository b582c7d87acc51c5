"""What the backend needs of PyTorch, and only a private name gives.

Those of the call path are in `runtime.arrays.torch_internals`.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch._decomp import get_decompositions
from torch._dynamo import variables
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, PlainTensorMeta
from torch._guards import TracingContext
from torch._inductor import inductor_prims
from torch._prims_common import suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import TreeSpec, tree_flatten_with_path, tree_leaves

__all__ = [
    "ComptimeContext",
    "ForwardMetadata",
    "PlainTensorMeta",
    "accept_strides",
    "aot_autograd",
    "arguments_by_name",
    "comptime",
    "disable_proxy_modes_tracing",
    "forward_metadata",
    "get_decompositions",
    "guarded_object",
    "is_compiled_result",
    "is_functionalized",
    "is_mutating",
    "is_traceable_wrapper_subclass",
    "leaf_paths",
    "suggest_memory_format",
    "tree_leaves",
    "version_of",
    "without_modes",
]

FMA = inductor_prims.fma.overloadpacket  # which Dynamo makes of addcmul_ and its like
SYM_SQRT = torch._sym_sqrt

# How often a tensor has been written in place.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


class ForwardMetadata(Protocol):
    """The fields that we use of AOTAutograd's `ViewAndMutationMeta`."""

    bw_donated_idxs: list[int] | None
    mutated_inp_runtime_indices: list[int]
    static_input_indices: list[int]
    subclass_tangent_meta: list[object]
    traced_tangents: list[object]
    num_forward: int


def forward_metadata() -> ForwardMetadata | None:
    """Of the graph that is being compiled."""
    metadata: ForwardMetadata | None = TracingContext.get().fw_metadata
    return metadata


class _Either(tuple[int, ...]):
    """Strides that also pass for some others."""

    others: tuple[int, ...]

    def __eq__(self, strides: object) -> bool:
        return strides in (tuple(self), self.others)

    __hash__ = tuple.__hash__


def accept_strides(meta: PlainTensorMeta, tangent: torch.Tensor, others: tuple[int, ...]) -> None:
    """Let the gradient of a graph's result arrive with these strides too."""
    strides = _Either(tangent.stride())
    strides.others = others
    meta.memory_format = MemoryFormatMeta(tangent.shape, strides)


def is_compiled_result(x: object) -> bool:
    return type(getattr(x, "grad_fn", None)).__name__ == "CompiledFunctionBackward"


def guarded_object(context: ComptimeContext, name: str) -> object:
    """The object in a local variable of traced code. The graph then holds for it alone.

    None if the traced code has made it, for then it may lack what that code has put in it.
    """
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if isinstance(variable, variables.NestedUserFunctionVariable):
        return None if variable.closure else variable.get_function()
    if isinstance(variable, variables.UserMethodVariable):
        return None
    is_function = isinstance(variable, variables.UserFunctionVariable)
    if variable.source and (is_function or hasattr(variable, "value")):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return variable.fn if is_function else variable.value
    is_object = isinstance(variable, variables.UserDefinedObjectVariable)
    return (
        variable.as_python_constant() if variable.is_python_constant() and not is_object else None
    )


def leaf_paths(spec: TreeSpec) -> list[list[object]]:
    """The keys, fields and positions that lead to each leaf."""
    pairs, _ = tree_flatten_with_path(spec.unflatten(range(spec.num_leaves)))
    return [[dataclasses.astuple(entry)[0] for entry in path] for path, _ in pairs]


def is_mutating(node: torch.fx.Node) -> bool:
    """Whether a node's ATen op writes to an operand."""
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def arguments_by_name(
    op: torch._ops.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Of a call of an ATen op, with the defaults."""
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def is_functionalized(tensor: torch.Tensor) -> bool:
    """Whether it is the stand-in with which AOTAutograd traces a plain tensor."""
    return type(tensor) is FunctionalTensor
