"""ATen's ops that make tensors from nothing, and those that index. See `lowering`."""

from collections.abc import Sequence

import torch

import fuseplan as fp
from fuseplan.dtypes import as_dtype
from fuseplan.frontends.pytorch.lowering import Lowering, Lowerings, Sizes, aten
from fuseplan.frontends.pytorch.promotion import Value, converted
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import fail


def _full(size: Sizes, fill_value: Value, dtype: torch.dtype) -> Tensor:
    wanted = as_dtype(dtype, "dtype")
    return fp.full(size, converted(fill_value, wanted), wanted)


def _filling(value: Value) -> Lowering:
    return lambda *args, dtype: _full(args[-1], value, dtype)


def _filling_like(value: Value) -> Lowering:
    return lambda x, dtype: _full(x.shape, value, dtype)


def _arange(
    start: float, end: float | None = None, step: float = 1, *, dtype: torch.dtype
) -> Tensor:
    wanted = as_dtype(dtype, "dtype")
    return fp.arange(start, end, step, wanted if wanted.is_float else None)


# They are given their result's type, and none of their own keywords, which place it.
SOURCES: Lowerings = {
    aten.arange: _arange,
    aten.scalar_tensor: lambda value, dtype: _full((), value, dtype),
    aten.full: _full,
    aten.new_full: lambda x, size, value, dtype: _full(size, value, dtype),
    aten.full_like: lambda x, value, dtype: _full(x.shape, value, dtype),
    **dict.fromkeys((aten.zeros, aten.new_zeros), _filling(0)),
    **dict.fromkeys((aten.ones, aten.new_ones), _filling(1)),
    aten.zeros_like: _filling_like(0),
    aten.ones_like: _filling_like(1),
}


def _entries(indices: Sequence[Tensor | None]) -> tuple[Tensor | slice, ...]:
    if any(x is not None and x.dtype.bits == 8 for x in indices):
        raise fail("the shape that a mask selects depends on data.")
    return tuple(slice(None) if x is None else x for x in indices)


INDEXING: Lowerings = {
    aten.index: lambda x, indices: x[_entries(indices)],
}
