"""A fused function that is called under autocast, a transform, a mode or a tracer."""

import torch

from fuseplan.dtypes import as_dtype
from fuseplan.frontends import trees
from fuseplan.frontends.fuse import Args, Fused, Kwargs
from fuseplan.graph.autocast import Autocast
from fuseplan.graph.calls import Tensor, is_array
from fuseplan.graph.registry import Returned
from fuseplan.runtime.arrays import torch_internals
from fuseplan.runtime.arrays.meta import Array

# By device, the ops whose counterparts PyTorch's autocast runs in float32.
WIDENED = {
    "cpu": frozenset({"cross_entropy", "prod"}),
    "cuda": frozenset(
        """
        cross_entropy cumprod cumsum exp expm1 group_norm layer_norm log log1p log_softmax
        logsumexp norm pow prod reciprocal rsqrt softmax softplus sum tan
        """.split()  # noqa: SIM905
    ),
}


def call(fused: Fused, args: Args, kwargs: Kwargs, out: Array) -> Returned:
    fused = variant(fused, args, kwargs, out)
    if torch_internals.needs_op() and not torch.jit.is_tracing() and _tensors(args, kwargs):
        from fuseplan.frontends.pytorch import registered

        return registered.call(fused, args, kwargs, out)
    return fused._run(args, kwargs, out)


def variant(fused: Fused, args: Args, kwargs: Kwargs, out: Array) -> Fused:
    """What autocast makes of it. As in PyTorch, a call with out= keeps its types."""
    if out is not None or not fused._autocasts or not torch_internals.is_autocasting():
        return fused
    kind = next((x.device.type for x in _tensors(args, kwargs)), None)
    if kind not in WIDENED or not torch.is_autocast_enabled(kind):
        return fused
    dtype = as_dtype(torch.get_autocast_dtype(kind), "autocast")
    return fused._under(Autocast(dtype, WIDENED[kind]))


def _tensors(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """A call's arrays, if they are all PyTorch's."""
    found = [x for x in trees.leaves((args, kwargs)) if is_array(x) or type(x) is Tensor]
    return found if all(map(torch.is_tensor, found)) else []
