"""Ops on NumPy scalars, such as an array's sum, with no array beside them."""

import functools
from collections.abc import Mapping

import numpy as np

from fuseplan.dtypes import find_dtype, promote
from fuseplan.graph.calls import PublicOp, Tensor, recorded
from fuseplan.graph.reference import values_of
from fuseplan.graph.registry import Returned
from fuseplan.graph.sizes import Size, leaves


def call(op: PublicOp, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Returned:
    """A NumPy scalar, which a graph can take as a number too. Sources, such as `full`, and results
    that have axes or that vary stay tensors."""
    result = recorded(op, args, kwargs)
    is_source = next(iter(op.signature.parameters)) not in op.operands
    if is_source or not isinstance(result, Tensor) or result.shape or result.call is None:
        return result
    given = list(leaves(result.call.arguments))
    if any(isinstance(item, Tensor | Size) for item in given):
        return result

    dtype = result.dtype
    types = (find_dtype(item.dtype) for item in given if isinstance(item, np.generic))
    floats = [each for each in types if each and each.is_float]
    is_asked = op.signature.bind(*args, **kwargs).arguments.get("dtype") is not None
    if floats and dtype.is_float and not is_asked:
        dtype = functools.reduce(promote, floats)
    with np.errstate(over="ignore"):
        return values_of([result.node], {})[result.node].astype(dtype.numpy)[()]
