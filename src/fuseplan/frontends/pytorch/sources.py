"""ATen's ops that make tensors from nothing. See `lowering`."""

import torch

import fuseplan as fp
from fuseplan.dtypes import as_dtype
from fuseplan.frontends.pytorch.lowering import Lowering, Lowerings, Sizes, aten
from fuseplan.frontends.pytorch.promotion import Value, converted
from fuseplan.graph.calls import Tensor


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


def _eye(rows: int, columns: int | None = None, *, dtype: torch.dtype) -> Tensor:
    diagonal = fp.arange(rows)[:, None] == fp.arange(rows if columns is None else columns)
    return converted(diagonal, as_dtype(dtype, "dtype"))


# They are given their result's type, and none of their own keywords, which place it.
SOURCES: Lowerings = {
    aten.arange: _arange,
    aten.scalar_tensor: lambda value, dtype: _full((), value, dtype),
    aten.full: _full,
    aten.new_full: lambda x, size, value, dtype: _full(size, value, dtype),
    aten.full_like: lambda x, value, dtype: _full(x.shape, value, dtype),
    aten.eye: _eye,
    aten.new_empty_strided: lambda x, size, strides, dtype: _full(size, 0, dtype),
    aten.empty_permuted: lambda size, order, dtype: _full(size, 0, dtype),
    **dict.fromkeys((aten.empty, aten.zeros, aten.new_zeros), _filling(0)),
    **dict.fromkeys((aten.ones, aten.new_ones), _filling(1)),
    aten.zeros_like: _filling_like(0),
    aten.ones_like: _filling_like(1),
}
