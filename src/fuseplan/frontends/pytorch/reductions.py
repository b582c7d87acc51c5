"""ATen's reductions. See `lowering`."""

from collections.abc import Callable

import torch

import fuseplan as fp
from fuseplan.dtypes import as_dtype
from fuseplan.frontends.pytorch.lowering import Lowering, Lowerings, Sizes, aten
from fuseplan.frontends.pytorch.promotion import continuous, converted, rounded
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute


def _reduction(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lower(
        x: Tensor, dim: Sizes | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        x = x if dtype is None else converted(x, as_dtype(dtype, "dtype"))
        return op(x, dim if dim and x.ndim else None, keepdim)

    return lower


def _variance(
    x: Tensor, dim: Sizes | None = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return fp.var(
        x, dim if dim and x.ndim else None, keepdim, ddof=1 if correction is None else correction
    )


def _position(op: Callable[..., Tensor]) -> Lowering:
    def lower(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return op(rounded(x), dim if x.ndim else None, keepdim)

    return lower


def _extreme(name: str) -> Lowering:
    """Of all elements; along an axis, with its place; or of two tensors."""

    def lower(x: Tensor, dim: Attribute = None, keepdim: bool = False) -> Attribute:
        if isinstance(dim, Tensor):
            return continuous(getattr(fp, f"{name}imum"))(x, dim)
        value = _reduction(getattr(fp, name))(rounded(x), None if dim is None else [dim], keepdim)
        return (
            value if dim is None else (value, _position(getattr(fp, f"arg{name}"))(x, dim, keepdim))
        )

    return lower


def _truth(op: Callable[..., Tensor]) -> Lowering:
    return lambda x, dim=None, keepdim=False: op(rounded(x), dim if x.ndim else None, keepdim)


REDUCTIONS: Lowerings = {
    aten.sum: _reduction(fp.sum),
    aten.mean: _reduction(fp.mean),
    aten.amax: _reduction(fp.max),
    aten.amin: _reduction(fp.min),
    aten.prod: lambda x, dim=None, keepdim=False, dtype=None: _reduction(fp.prod)(
        x, None if dim is None else [dim], keepdim, dtype
    ),
    aten.argmax: _position(fp.argmax),
    aten.argmin: _position(fp.argmin),
    aten.max: _extreme("max"),
    aten.min: _extreme("min"),
    aten.any: _truth(fp.any),
    aten.all: _truth(fp.all),
    aten.var: _variance,
    aten.var_mean: lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim),
        _reduction(fp.mean)(x, dim, keepdim),
    ),
}
