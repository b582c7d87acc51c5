"""The interface of NVIDIA's Python frontend, over fuseplan's graph. docs/migration.md has more.

A `pygraph` records operations on `tensor`s. `lowering` writes those as our graph, by the
declarations in `pointwise`, `contractions`, `norms` and `views`. `plans` lists our candidates, and
`packs` runs one on a variant pack.
"""

import sys
from types import ModuleType
from typing import Any, NoReturn

from fuseplan.compat.cudnn import datatypes
from fuseplan.compat.cudnn.datatypes import _library_type as _library_type
from fuseplan.compat.cudnn.enums import (
    attention_implementation,
    behavior_note,
    build_plan_policy,
    convolution_mode,
    cuda_graph_retention,
    data_type,
    diagonal_alignment,
    heur_mode,
    knob_type,
    moe_grouped_matmul_mode,
    norm_forward_phase,
    numerical_note,
    padding_mode,
    reduction_mode,
    resample_mode,
    reshape_mode,
    scalar_type,
    tensor_reordering,
)
from fuseplan.compat.cudnn.errors import cudnnGraphNotSupportedError, get_last_error_string
from fuseplan.compat.cudnn.graphs import pygraph
from fuseplan.compat.cudnn.handles import (
    Handle,
    create_device_properties,
    create_handle,
    create_kernel_cache,
    destroy_handle,
    get_stream,
    set_stream,
)
from fuseplan.compat.cudnn.plans import knob
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.compat.cudnn.wrappers import Graph, graph, graph_cache, jit

__all__ = [
    "Graph",
    "Handle",
    "Tensor",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cuda_graph_retention",
    "cudnnGraphNotSupportedError",
    "data_type",
    "datatypes",
    "destroy_handle",
    "diagonal_alignment",
    "experimental",
    "get_last_error_string",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "install",
    "jit",
    "knob",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "ops",
    "padding_mode",
    "pygraph",
    "reduction_mode",
    "resample_mode",
    "reshape_mode",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
]
__version__ = "1.32.0"  # of the interface

tensor = Tensor


def backend_version() -> int:
    """The cuDNN whose features this offers, for programs that ask before they use one."""
    return 92200


def backend_version_string() -> str:
    return "9.22.0"


class _Uncovered(ModuleType):
    """Its functions can be imported, and raise when they are called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise cudnnGraphNotSupportedError.about(f"{self.__name__}.{name}")

        return refuse


ops, experimental = _Uncovered("cudnn.ops"), _Uncovered("cudnn.experimental")
vars(experimental)["ops"] = _Uncovered("cudnn.experimental.ops")
_compiled_module = sys.modules[__name__]
_MODULES = {
    "": _compiled_module,
    "._compiled_module": _compiled_module,
    ".wrapper": _compiled_module,
    ".datatypes": datatypes,
    ".ops": ops,
    ".experimental": experimental,
    ".experimental.ops": experimental.ops,
}
sys.modules.update({__name__ + suffix: module for suffix, module in _MODULES.items()})


def install() -> None:
    """Make `import cudnn` give this module. Call it before the code that imports cudnn."""
    if sys.modules.get("cudnn", _compiled_module) is not _compiled_module:
        raise RuntimeError(
            "NVIDIA's cudnn is imported already, and its users would keep it. Call install() first."
        )
    sys.modules.update({"cudnn" + suffix: module for suffix, module in _MODULES.items()})
