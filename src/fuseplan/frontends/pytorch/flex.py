"""flex_attention. Its mods come as graphs of ATen's ops on single values, and become ours."""

import math
from collections.abc import Callable, Sequence

import torch

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowered, Lowerings
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute, Attrs
from fuseplan.graph.sizes import Size
from fuseplan.layout import ceil_div

Subgraph = Callable[..., Tensor]
LN_2 = math.log(2)  # its lse is a binary logarithm


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """For each block of the scores, whether its row lists it."""
    is_used = fp.arange(indices.shape[3]) < counts[..., None]
    matches = (indices[..., None, :] == fp.arange(columns)[:, None]) & is_used[..., None, :]
    return matches.max(-1)


def _keeps(block_mask: Sequence[Attribute], buffers: Sequence[Tensor], keys: int) -> Subgraph:
    """As in PyTorch's kernels, mask_mod decides within the partial blocks only."""
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = block_mask
    columns = ceil_div(keys, width)
    partial = _listed(counts, indices, columns).astype("int8")
    full = False if full_counts is None else _listed(full_counts, full_indices, columns)
    kinds = fp.where(full, 2, partial)

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        pairs = zip((b, h, i // Size(height), j // Size(width)), kinds.shape, strict=True)
        kind = kinds[tuple(0 if size == 1 else index for index, size in pairs)]
        return (kind == 2) | (kind == 1) & mask_mod(b, h, i, j, *buffers)

    return keeps


def _keywords(k: Tensor, score_mod: Subgraph, *rest: Attribute) -> Attrs:
    block_mask, scale, _, score_buffers, mask_buffers = rest
    return {
        "scale": scale,
        "score_mod": lambda *arguments: score_mod(*arguments, *score_buffers),
        "mask_mod": _keeps(block_mask, mask_buffers, k.shape[2]),
    }


def _for_each_sequence(q: Tensor, *shared: Tensor) -> list[Tensor]:
    return [fp.broadcast_to(x, (q.shape[0], *x.shape[1:])) for x in shared]


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Attribute) -> Lowered:
    k, v = _for_each_sequence(q, k, v)
    y, lse = fp.attention(q, k, v, return_lse=True, **_keywords(k, *rest))
    return y, lse / LN_2, None


def _backward(q: Tensor, k: Tensor, v: Tensor, y: Tensor, lse: Tensor, *rest: Attribute) -> Lowered:
    dy, dlse, score_mod, _, *rest_of_forward = rest
    keys, values = _for_each_sequence(q, k, v)
    dy = fp.full(y.shape, 0, y.dtype) if dy is None else dy
    keywords = _keywords(k, score_mod, *rest_of_forward)
    keywords["dlse"] = None if dlse is None else dlse / LN_2
    dq, dk, dv = fp.attention_backward(dy, q, keys, values, y, lse * LN_2, **keywords)
    return dq, *(x.sum(0, True) if k.shape[0] == 1 else x for x in (dk, dv)), None


FLEX: Lowerings = {
    torch.ops.higher_order.flex_attention: _forward,
    torch.ops.higher_order.flex_attention_backward: _backward,
}
