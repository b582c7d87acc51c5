"""The ops as the package exports them. On tensors they describe, and on arrays they run at once."""

import functools
from collections.abc import Callable

import numpy as np

from fuseplan.frontends import numbers
from fuseplan.frontends.arguments import Fixed
from fuseplan.frontends.fuse import Fused, is_compiling
from fuseplan.graph.calls import PublicOp, Tensor, is_array
from fuseplan.graph.registry import Returned


def exported(op: PublicOp) -> Callable[..., Returned]:
    @functools.wraps(op.function)
    def function(*args: object, **kwargs: object) -> Returned:
        if is_compiling():
            from fuseplan.frontends.pytorch import dynamo

            out = kwargs.pop("out", None)
            return dynamo.call(op.name, args, kwargs, out)
        has_arrays = has_scalars = False
        for value in (*args, *kwargs.values()):
            for item in value if isinstance(value, (list, tuple)) else (value,):
                if isinstance(item, Tensor):
                    return op.function(*args, **kwargs)
                if not has_arrays:
                    has_arrays = is_array(item)
                    has_scalars = has_scalars or isinstance(item, np.generic)
        if has_arrays:
            return _run_on_arrays(op, args, kwargs)
        return numbers.call(op, args, kwargs) if has_scalars else op.function(*args, **kwargs)

    function.__module__ = "fuseplan"  # where pickle finds it
    return function


@functools.cache
def _fused(op: PublicOp) -> tuple[Fused, list[bool]]:
    return Fused(op.function, {}), [name in op.operands for name in op.signature.parameters]


def _run_on_arrays(op: PublicOp, args: tuple[object, ...], kwargs: dict[str, object]) -> Returned:
    """An attribute is never a run-time scalar, even if it is a float."""
    fused, is_operand = _fused(op)
    if not all(is_operand[: len(args)]):
        args = tuple(a if all(is_operand[i : i + 1]) else Fixed(a) for i, a in enumerate(args))
    out = kwargs.pop("out", None)
    if kwargs:
        kwargs = {k: v if k in op.operands else Fixed(v) for k, v in kwargs.items()}
    return fused(*args, out=out, **kwargs)
