"""ATen's ops that pick, place and order elements. See `lowering`.

Only plain indexing wraps negative indices. Of those that repeat in a store, PyTorch lets any win
unless it is asked to be deterministic.
"""

import math
from collections.abc import Callable, Sequence

import torch

import fuseplan as fp
from fuseplan.dtypes import BOOL, as_dtype
from fuseplan.frontends.pytorch.lowering import Lowered, Lowerings, Sizes, aten, composite
from fuseplan.frontends.pytorch.promotion import Value, converted, rounded
from fuseplan.graph import gradients
from fuseplan.graph.calls import PICK, Tensor, tensor_of
from fuseplan.graph.node import EMPTY, Node, fail
from fuseplan.graph.ops import additions, indexing, scans, sorting
from fuseplan.graph.ops.indexing import Pick, Selection, along_lines
from fuseplan.graph.ops.pooling import continued
from fuseplan.graph.ops.sources import coordinate
from fuseplan.graph.ops.views import along
from fuseplan.graph.sizes import Size
from fuseplan.layout import Order, is_dense, memory_order

# Beyond these, PyTorch's own sorting is much faster.
MOST_SORTED, LONGEST_SORTED = 1 << 15, 256  # in all; or on any number of lines
SHORTEST_ROW = 32  # which is worth sorting for, however many there are

Selected = tuple[Selection, list[Pick]]


def _pattern(indices: Sequence[Tensor | None]) -> tuple[tuple[object, ...], list[Tensor]]:
    if any(x is not None and x.dtype.bits == 8 for x in indices):
        raise fail("the shape that a mask selects depends on data.")
    entries = tuple(slice(None) if x is None else PICK for x in indices)
    return entries, [x for x in indices if x is not None]


def _plainly(x: Tensor, indices: Sequence[Tensor | None]) -> Selected:
    return indexing.selected(x.shape, *_pattern(indices))


def _slices(x: Tensor, dim: int, index: Tensor) -> Selected:
    entries = (*[slice(None)] * (dim % x.ndim), PICK)
    return indexing.selected(x.shape, entries, [index], wraps=False)


def _lines(x: Tensor, dim: int, index: Tensor) -> Selected:
    """The index may be smaller than x on the other axes."""
    axis = dim % x.ndim
    if index.ndim != x.ndim:
        raise fail("its index has another rank.")
    source = (*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :])
    return indexing.lines(index.shape, axis, source), [indexing.pick(index, axis, x.shape, False)]


def _read(x: Tensor, selected: Selected) -> Tensor:
    return Tensor(indexing.gathered(x.node, *selected))


def _check_sorting(length: int, lines: int) -> None:
    if length > LONGEST_SORTED and length * lines > MOST_SORTED:
        raise fail("it would sort too many elements.")


def _written(x: Tensor, selected: Selected, values: Value, adds: bool = False) -> Tensor:
    selection, picks = selected
    new = indexing.fitted(tensor_of(converted(values, x.dtype)), selection)
    if not adds:
        is_ordered = torch.are_deterministic_algorithms_enabled()
        return Tensor(indexing.replaced(x.node, selection, picks, new, is_ordered))
    addends = additions.Addends(selection, picks, new)
    if math.prod(addends.values.shape) < SHORTEST_ROW * math.prod(addends.keys.shape):
        _check_sorting(addends.count, math.prod(addends.keys.shape[1:]))
    return Tensor(additions.added(x.node, selection, picks, new))


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype is not BOOL or math.prod(values.shape) != 1:
        return _written(x, _plainly(x, indices), values, accumulate)
    value = converted(values.reshape(()), x.dtype)
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
    return fp.where(mask, x + value if accumulate else value, x)


def _scatter(x: Tensor, dim: int, index: Tensor, src: Value, reduce: str | None = None) -> Tensor:
    if reduce not in (None, "add"):
        raise fail(f"it cannot {reduce}.")
    values = src[tuple(map(slice, index.shape))] if isinstance(src, Tensor) and src.ndim else src
    return _written(x, _lines(x, dim, index), values, bool(reduce))


def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """One index on each line, as in gather's gradient, needs no store of its own."""
    axis = dim % x.ndim
    if index.shape != (*x.shape[:axis], 1, *x.shape[axis + 1 :]) or src.shape != index.shape:
        return _scatter(x, dim, index, src, "add")
    place = indexing.checked(index, x.shape[axis], f"on axis {axis}")
    return fp.where(coordinate(x.shape[axis], axis, x.ndim) == place, x + src, x)


def _embedding_backward(
    dy: Tensor, index: Tensor, rows: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    if scale_grad_by_freq:
        raise fail("it does not scale by frequency.")
    shape = (rows, dy.shape[-1])
    selection, (pick,) = indexing.selected(shape, PICK, [index], wraps=False)
    pick = pick._replace(is_valid=pick.is_valid & (pick.positions != Size(padding_idx)))
    return additions.gradient_of(shape, selection, [pick], dy.astype(dy.dtype.compute))


def _slice_backward(dy: Tensor, shape: Sizes, dim: int, start: int, end: int, step: int) -> Tensor:
    axis = dim % dy.ndim
    if dy.shape[axis] == shape[axis]:
        return dy
    start = max(start + shape[axis], 0) if start < 0 else start
    past = coordinate(shape[axis], axis, dy.ndim) - Size(start)
    is_taken = (past >= 0) & (past < Size(dy.shape[axis] * step))
    is_taken, place = (
        (is_taken, past) if step == 1 else (is_taken & (past % step == 0), past // step)
    )
    return (
        fp.where(is_taken, along_lines(dy, place, axis), 0)
        if 0 not in dy.shape
        else fp.full(shape, 0)
    )


def _is_selected(shape: Sizes, dim: int, index: int) -> Tensor:
    return coordinate(shape[dim], dim, len(shape)) == Size(index % shape[dim])


def _slice_scatter(
    x: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    entry = slice(start, end if end is None else min(end, x.shape[dim]), step)
    return src if src.shape == x.shape else x.at[(*[slice(None)] * (dim % x.ndim), entry)].set(src)


def _padded(x: Tensor, widths: Sizes, reflects: bool) -> Tensor:
    for axis, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        x = continued(x, axis, before, after, "reflect" if reflects else "edge")
    return x


def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = coordinate((x.shape[dim] - size) // step + 1, dim % x.ndim, x.ndim + 1) * Size(step)
    return along_lines(x[..., None], starts + coordinate(size, -1, x.ndim + 1), dim % x.ndim)


def _order_in(x: Tensor, size: Sizes, stride: Sizes, offset: int | None) -> Order:
    """Of the axes of a view that covers all of a vector."""
    shape, strides = tuple(size), tuple(stride)
    if x.ndim != 1 or offset or math.prod(shape) != x.shape[0] or not is_dense(shape, strides):
        raise fail("it is no plain view of a whole vector.")
    return memory_order(shape, strides) or tuple(range(len(shape)))


def _as_strided(x: Tensor, size: Sizes, stride: Sizes, offset: int | None = None) -> Tensor:
    order = _order_in(x, size, stride, offset)
    return x.reshape([size[axis] for axis in order]).transpose([*map(order.index, sorted(order))])


def _transposed(linear: Callable[[Tensor], Tensor], shape: Sizes, dy: Tensor) -> Tensor:
    """A linear function's gradient."""
    x = Node(EMPTY, (), tuple(shape), dy.dtype)
    totals = gradients.propagate([linear(Tensor(x))], [dy], {x})
    return totals[x] if x in totals else fp.full(shape, 0, dy.dtype)


def _paddings(rank: int, name: str) -> Lowerings:
    def forward(x: Tensor, widths: Sizes) -> Tensor:
        return _padded(x, widths, name == "reflection")

    def backward(dy: Tensor, x: Tensor, widths: Sizes) -> Tensor:
        return _transposed(lambda x: forward(x, widths), x.shape, dy)

    prefix = f"{name}_pad{rank}d"
    return {getattr(aten, prefix): forward, getattr(aten, f"{prefix}_backward"): backward}


def _ordered(x: Tensor, dim: int, descends: bool, first: int | None = None) -> Lowered:
    axis = dim % x.ndim
    _check_sorting(x.shape[axis], math.prod(x.shape) // max(x.shape[axis], 1))
    order = sorting.order_of(x, axis, descends, first)
    return along_lines(x, order, axis), order


def _running(combiner: str) -> Callable[..., Tensor]:
    def scan(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        x = x if dtype is None else converted(x, as_dtype(dtype, "dtype"))
        return getattr(fp, f"cum{combiner}")(x, dim).reshape(x.shape)

    return scan


def _running_extreme(combiner: str) -> Callable[..., Lowered]:
    """Of equal ones, PyTorch names the last."""

    def lower(x: Tensor, dim: int) -> Lowered:
        axis, x = dim % x.ndim, rounded(x.astype("int32") if x.dtype is BOOL else x)
        best = scans.scan(combiner, x, axis)
        places = fp.where((x == best) | fp.isnan(x), coordinate(x.shape[axis], axis, x.ndim), 0)
        return best, scans.scan("max", places, axis)

    return lower


# In PyTorch these share memory, so it makes them itself where it needs them.
INDEXED_VIEWS: Lowerings = {
    aten.diagonal: fp.diagonal,
    aten.unfold: composite(_unfold),
    aten.as_strided: _as_strided,
}

_OTHERS: Lowerings = {
    **dict.fromkeys((aten.index, aten._unsafe_index), lambda x, at: _read(x, _plainly(x, at))),
    **dict.fromkeys((aten.index_put, aten._unsafe_index_put), _index_put),
    aten.embedding: lambda x, index, *_: _read(x, _slices(x, 0, index)),
    aten.embedding_dense_backward: _embedding_backward,
    aten.index_select: lambda x, dim, index: _read(x, _slices(x, dim, index.reshape(-1))),
    aten.index_copy: lambda x, dim, at, src: _written(x, _slices(x, dim, at.reshape(-1)), src),
    aten.index_add: lambda x, dim, at, src, alpha=1: _written(
        x, _slices(x, dim, at.reshape(-1)), src if alpha == 1 else src * alpha, adds=True
    ),
    aten.index_fill: lambda x, dim, at, value: _index_put(
        x, [*[None] * (dim % x.ndim), at.reshape(-1)], tensor_of(converted(value, x.dtype))
    ),
    aten.gather: lambda x, dim, index, sparse_grad=False: _read(x, _lines(x, dim, index)),
    aten.scatter: _scatter,
    aten.scatter_add: scatter_add,
    aten.take: fp.take,
    aten.slice_backward: _slice_backward,
    aten.select_backward: lambda dy, shape, dim, index: fp.where(
        _is_selected(shape, dim, index), along(dy, dim % len(shape), None), 0
    ),
    aten.slice_scatter: _slice_scatter,
    aten.select_scatter: lambda x, src, dim, at: x.at[(*[slice(None)] * (dim % x.ndim), at)].set(
        src
    ),
    aten.diagonal_backward: lambda dy, shape, *rest: _transposed(
        lambda x: fp.diagonal(x, *rest), shape, dy
    ),
    aten.unfold_backward: lambda dy, shape, *rest: _transposed(
        lambda x: _unfold(x, *rest), shape, dy
    ),
    aten.as_strided_scatter: lambda x, src, size, stride, offset=None: src.transpose(
        _order_in(x, size, stride, offset)
    ).reshape(-1),
    aten.sort: lambda x, dim=-1, descending=False, stable=True: _ordered(x, dim, descending),
    aten.topk: lambda x, k, dim=-1, largest=True, sorted=True: _ordered(x, dim, largest, k),
    aten.cumsum: _running("sum"),
    aten.cumprod: _running("prod"),
    aten.cummax: _running_extreme("max"),
    aten.cummin: _running_extreme("min"),
}
for _rank in (1, 2, 3):
    _OTHERS |= _paddings(_rank, "reflection") | _paddings(_rank, "replication")
INDEXING: Lowerings = {
    **{op: composite(lower) for op, lower in _OTHERS.items()},
    aten.roll: lambda x, shifts, dims=(): fp.roll(x, shifts, dims or None),
    aten.flip: lambda x, dims: fp.flip(x, dims) if x.ndim else x,
    aten.repeat: fp.tile,
    aten.tril: fp.tril,
    aten.triu: fp.triu,
}
