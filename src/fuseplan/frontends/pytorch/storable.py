"""The lowerings of an exported model. Its graph is stored, so they may call public ops only."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

import fuseplan as fp
from fuseplan.dtypes import BOOL, as_dtype
from fuseplan.frontends.op_lists import OpList
from fuseplan.frontends.pytorch import decompositions as compiled
from fuseplan.frontends.pytorch import internals, registered
from fuseplan.frontends.pytorch.lowering import (
    COMPOSITES,
    Lowered,
    Lowering,
    Lowerings,
    Sizes,
    aten,
    batched,
)
from fuseplan.frontends.pytorch.nodes import LOWERINGS
from fuseplan.frontends.pytorch.promotion import Value, converted, rounded
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import MAX_ELEMENTS, Attribute, fail
from fuseplan.graph.ops.checking import check_index
from fuseplan.graph.ops.views import along

# Ours make nodes of their own, and PyTorch can spell these out with indexing.
SPELLED_OUT = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d nll_loss_forward nll_loss2d_forward index_add index_copy index_fill
"""


def _along(x: Tensor, dim: int, index: Tensor) -> tuple[object, ...]:
    return *[slice(None)] * (dim % x.ndim), check_index(index, x.shape[dim])


def _lines(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, ...]:
    """An index for each axis. PyTorch's may be smaller than x."""
    places = [fp.arange(n)[(..., *[None] * (x.ndim - 1 - a))] for a, n in enumerate(index.shape)]
    places[dim] = check_index(index, x.shape[dim])
    return tuple(places)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    within = x[tuple(slice(None if a == dim % x.ndim else n) for a, n in enumerate(index.shape))]
    return fp.take_along_axis(within, check_index(index, x.shape[dim]), dim)


def _scatter(x: Tensor, dim: int, index: Tensor, src: Value, reduce: str | None = None) -> Tensor:
    if reduce not in (None, "add"):
        raise fail(f"it cannot {reduce}.")
    values = src[tuple(map(slice, index.shape))] if isinstance(src, Tensor) and src.ndim else src
    places = x.at[_lines(x, dim, index)]
    return (places.add if reduce else places.set)(converted(values, x.dtype))


def _entries(indices: Sequence[Tensor | None]) -> tuple[object, ...]:
    if any(x is not None and x.dtype.bits == 8 for x in indices):
        raise fail("the shape that a mask selects depends on data.")
    return tuple(slice(None) if x is None else x for x in indices)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Attribute:
    if len(indices) == 1 and indices[0] is not None and indices[0].dtype is BOOL:
        return _as_in_a_region(aten.index_put)(x, indices, values, accumulate)
    places = x.at[_entries(indices)]
    return (places.add if accumulate else places.set)(converted(values, x.dtype))


def _sliced(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    is_open = isinstance(end, int) and end > MAX_ELEMENTS
    return along(x, dim % x.ndim, slice(start, None if is_open else end, step))


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    places = fp.arange(0, x.shape[dim] - size + 1, step)[:, None] + fp.arange(size)
    return fp.moveaxis(fp.take(x, places, dim), dim % x.ndim + 1, -1)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Lowered:
    order = fp.topk(x, k, dim)[1] if largest else along(fp.argsort(x, dim), dim % x.ndim, slice(k))
    return fp.take_along_axis(x, order, dim), order


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Lowered:
    return _topk(x, x.shape[dim], dim, descending)


def _padding(mode: str) -> Lowering:
    def lower(x: Tensor, widths: Sizes) -> Tensor:
        pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
        return fp.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode=mode)

    return lower


def _averaged(rank: int, x: Tensor, size: Sizes) -> Attribute:
    if all(type(count) is int and count == 1 for count in size):
        return x.mean(tuple(range(-rank, 0)), keepdims=True)
    return batched(lambda x: fp.resize(x, size, "area"), rank, x)


def _to_copy(x: Tensor, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    """No one else could run it. Out of range, where ours saturates, PyTorch's is undefined."""
    wanted = as_dtype(dtype or x.dtype, "_to_copy")
    if x.dtype.is_float and wanted.is_integer:
        x = fp.cast(rounded(x), "int64")
    return converted(x, wanted)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise fail("it has dropout. Call model.eval().")
    batch = q.shape[:-3]

    def folded(x: Tensor) -> Tensor:
        """With one axis before the heads."""
        x = x[(None,) * (max(q.ndim, 4) - x.ndim)]
        if x.ndim == 4:
            return x
        return fp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(math.prod(batch), *x.shape[-3:])

    role = "mask" if attn_mask is not None and attn_mask.dtype is BOOL else "bias"
    masks: dict[str, Attribute] = {} if attn_mask is None else {role: folded(attn_mask)}
    keys, values = (
        fp.broadcast_to(folded(x), (math.prod(batch), *folded(x).shape[1:])) for x in (k, v)
    )
    y = fp.attention(folded(q), keys, values, scale, is_causal, **masks)
    return y.reshape(*q.shape[:-1], v.shape[-1])


def _as_in_a_region(op: object) -> Lowering:
    """Without the one call that stands for a composite's own."""
    return COMPOSITES[LOWERINGS[op]]


STORABLE: Lowerings = {
    **{op: lower for op, lower in LOWERINGS.items() if lower not in COMPOSITES},
    **{
        op: _as_in_a_region(op)
        for op in (aten.cumsum, aten.cumprod, aten.take, aten.slice_scatter, aten.select_scatter)
    },
    **dict.fromkeys((aten.index, aten._unsafe_index), lambda x, at: x[_entries(at)]),
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put), _index_put),
    **dict.fromkeys((aten._to_copy, torch.ops.prims.convert_element_type), _to_copy),
    aten.embedding: lambda x, index, *_: x[_along(x, 0, index)],
    aten.index_select: lambda x, dim, index: x[_along(x, dim, index.reshape(-1))],
    aten.gather: _gather,
    aten.scatter: _scatter,
    aten.scatter_add: functools.partial(_scatter, reduce="add"),
    aten.slice: _sliced,
    aten.unfold: _unfold,
    aten.topk: _topk,
    aten.sort: _sort,
    aten.scaled_dot_product_attention: _attention,
    registered.OP.overloadpacket: lambda text, *operands: OpList(text)(*operands),
}
for _rank in (1, 2, 3):
    STORABLE[getattr(aten, f"adaptive_avg_pool{_rank}d")] = functools.partial(_averaged, _rank)
    STORABLE[getattr(aten, f"reflection_pad{_rank}d")] = _padding("reflect")
    STORABLE[getattr(aten, f"replication_pad{_rank}d")] = _padding("edge")
del STORABLE[aten.as_strided]  # it depends on how a tensor lies in memory


def decompositions() -> dict[object, Callable[..., object]]:
    """PyTorch's own, for every op but those that we have."""
    names = [*compiled.THEIRS.split(), *SPELLED_OUT.split()]
    found = torch.export.default_decompositions().materialize()
    found |= internals.get_decompositions([getattr(aten, name) for name in names])
    kept = {*STORABLE, aten.view, aten._unsafe_view} - {aten.reshape}
    return {op: rule for op, rule in found.items() if getattr(op, "overloadpacket", 0) not in kept}
