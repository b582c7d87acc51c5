"""Dropout. PyTorch's generator gives the seeds, so masks follow `torch.manual_seed`, and are fresh
on each replay of a CUDA graph. A mask is an op of ours, which backward can run again."""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowerings, aten, composite
from fuseplan.graph import checks
from fuseplan.graph.calls import Tensor
from fuseplan.graph.ops.randomness import is_kept

LIMIT = 2**62 + 1  # of a seed; it also tells our draws from a model's own


def seed(device: torch.device) -> torch.Tensor:
    return torch.randint(LIMIT, (1,), device=device)


def is_seed(state: torch.Tensor) -> bool:
    """PyTorch's kernels keep their state in tensors of other shapes."""
    return bool(state.shape == (1,))


def draws_seeds(node: Node) -> bool:
    return node.target is aten.randint.default and node.args[0] == LIMIT


def draw_at_once(graph: Graph) -> None:
    """One kernel then gives all of a device's seeds."""
    draws = [node for node in graph.nodes if draws_seeds(node)]
    for device in dict.fromkeys(node.kwargs["device"] for node in draws):
        own = [node for node in draws if node.kwargs["device"] == device]
        with graph.inserting_before(own[0]):
            every = graph.call_function(aten.randint.default, (LIMIT, [len(own)]), own[0].kwargs)
        every.meta["val"] = own[0].meta["val"].new_empty(len(own))
        for place, node in enumerate(own):
            node.target, node.args, node.kwargs = (
                aten.slice.Tensor,
                (every, 0, place, place + 1),
                {},
            )


def _keeps(seed: Tensor, size: Sequence[int], p: float) -> Tensor:
    return is_kept(checks.shape(size), p, seed)


_fused_keeps = fp.fuse(_keeps)
torch.library.define("fuseplan::keeps", "(Tensor seed, SymInt[] size, float p) -> Tensor")
torch.library.impl(
    "fuseplan::keeps",
    "default",
    lambda seed, *rest: _fused_keeps._run((seed.clone(), *rest), {}, None),
)
torch.library.register_fake(
    "fuseplan::keeps", lambda seed, size, p: seed.new_empty(size, dtype=torch.bool)
)
KEEPS = torch.ops.fuseplan.keeps
RANDOMNESS: Lowerings = {KEEPS: composite(_keeps)}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> object:
    if train is False or x.device.type not in ("cpu", "cuda") or not isinstance(p, float | int):
        return NotImplemented
    keeps = KEEPS(seed(x.device), x.shape, p)
    return x * keeps * (1 / (1 - p) if p < 1 else 0), keeps


DECOMPOSITIONS = {aten.native_dropout.default: _dropout}
