"""The wrapper that makes a function a public op, and the `Tensor` that ops pass around."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import (
    NoReturn,
    ParamSpec,
    Protocol,
    TypeAlias,
    cast,
)

import numpy as np

from fuseplan import symbolic
from fuseplan.dtypes import BOOL, FLOAT64, INT64, DType
from fuseplan.errors import GraphError, callers_line
from fuseplan.graph import autocast
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import (
    NUMBER,
    Attribute,
    Attrs,
    Call,
    Node,
    calling,
    current_call,
    fail,
    serials,
)
from fuseplan.graph.registry import PublicOp as PublicOp
from fuseplan.graph.registry import Registry as Registry
from fuseplan.graph.registry import Returned
from fuseplan.graph.sizes import Dim, Size, array_ufunc, axis_size, evaluated, number_of
from fuseplan.layout import Shape


class HasDLPack(Protocol):
    @property
    def __dlpack__(self) -> object: ...


class HasCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


P = ParamSpec("P")

PICK = "*"  # in a recorded index, the place of a tensor or a list of indices


def public(
    *ports: str, prepare: Callable[[Attrs], None] | None = None
) -> Callable[[Callable[P, object]], Callable[P, Returned]]:
    """Register an op. It returns a node or tensor, or a tuple of them named by `ports`.
    `prepare` turns the arguments that are no data into some, before a call is recorded."""

    def register(function: Callable[P, object]) -> Callable[P, Returned]:
        name = function.__name__.strip("_")

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor | tuple[Tensor, ...]:
            if current_call.get() is not None:
                return _as_tensors(function(*args, **kwargs), None)
            policy = autocast.current.get()
            if not (policy or prepare):
                return recorded(op, args, kwargs)
            given = signature.bind(*args, **kwargs)
            if policy:
                given.arguments.update(policy.cast(op, given.arguments))
            if prepare:
                prepare(given.arguments)
            return recorded(op, given.args, given.kwargs)

        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        operands = frozenset(p.name for p in parameters if "Operand" in str(p.annotation))
        op = PublicOp(name, wrapper, function, signature, operands, ports or ("y",))
        Registry.ops[name] = op
        return wrapper

    return register


def recorded(
    op: PublicOp, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Tensor | tuple[Tensor, ...]:
    """The results of a call, as tensors."""
    dims: set[Dim] = set()
    frozen = {key: _frozen(value, dims) for key, value in kwargs.items()}
    return _record(Call(op.name, _frozen(args, dims), frozen), frozenset(dims))


def _record(call: Call, dims: frozenset[Dim] = frozenset()) -> Tensor | tuple[Tensor, ...]:
    token = current_call.set(call)
    try:
        return _as_tensors(Registry.ops[call.op].body(*call.args, **call.kwargs), call, dims)
    finally:
        current_call.reset(token)


def as_one_call(
    name: str, operands: tuple[object, ...], function: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """Results that are made of nodes directly. Such a call has a name, but cannot be stored."""
    call = Call(name, _frozen(operands, set()), {})
    with calling(call):
        return [Tensor(tensor.node, call) for tensor in function()]


def call_again(
    call: Call, sizes: Mapping[str, int], counterpart: Callable[[Tensor], Tensor]
) -> tuple[Tensor, ...]:
    """The results of a call at other sizes."""
    args, values = evaluated(call.arguments, sizes, counterpart)
    returned = _record(Call(call.op, args, dict(zip(call.kwargs, values, strict=True)), call.name))
    return returned if isinstance(returned, tuple) else (returned,)


def _frozen(value: object, dims: set[Dim]) -> Attribute:
    """Lists as tuples, so that the record outlives a caller who reuses them. It notes the Dims."""
    if isinstance(value, list | tuple):
        return tuple([_frozen(item, dims) for item in value])
    if isinstance(value, Tensor | Size):
        dims.update(value.varies_with)
    elif isinstance(value, slice):
        _frozen((value.start, value.stop, value.step), dims)
    return value


def _as_tensors(
    result: object, call: Call | None, dims: frozenset[Dim] = frozenset()
) -> Tensor | tuple[Tensor, ...]:
    if isinstance(result, tuple):
        ports = enumerate(result)  # None stands for a result that does not apply
        tensors = (x if x is None else Tensor(node_of(x), call, at, dims) for at, x in ports)
        return cast(tuple[Tensor, ...], tuple(tensors))
    return Tensor(node_of(result), call, 0, dims)


def is_array(value: object) -> bool:
    has_memory = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return has_memory and not isinstance(value, np.generic)


def node_of(operand: object) -> Node:
    """The node behind a tensor, or a new one for a number."""
    if isinstance(operand, Tensor):
        return operand.node
    if isinstance(operand, Node):
        return operand
    if isinstance(operand, Size | symbolic.SymInt):
        return Node(
            NUMBER, (), (), INT64, {"value": number_of(operand), "is_size": True}, weak=True
        )
    if isinstance(operand, np.generic):
        operand = operand.item()
    if isinstance(operand, bool | int | float):
        dtype = BOOL if type(operand) is bool else INT64 if isinstance(operand, int) else FLOAT64
        if dtype is INT64 and not -(2**63) <= operand < 2**63:
            raise fail(f"the integer {operand} does not fit in int64. Write it as a float.")
        return Node(NUMBER, (), (), dtype, {"value": operand}, weak=True)
    if is_array(operand):
        raise fail(
            f"an array of shape {tuple(getattr(operand, 'shape', ()))} was captured from outside"
            " the graph. Pass it as an argument of the fused function, or declare it with"
            " Graph.input_like or Graph.constant. Make a new one with fp.full or fp.arange, or give"
            " np.ones and its like a tensor as like=."
        )
    raise fail(f"expected a tensor or a number, got {type(operand).__name__} {operand!r:.60}.")


def tensor_of(operand: object) -> Tensor:
    return Tensor(node_of(operand))


def _applied(op: str, /, *args: object, **kwargs: object) -> Tensor:
    result: Tensor = Registry.ops[op].function(*args, **kwargs)
    return result


def _method(op: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: object, **kwargs: object) -> Tensor:
        return _applied(op, self, *args, **kwargs)

    return method


def _binary(op: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """An operator and its reflection."""
    return _method(op), lambda self, other: _applied(op, other, self)


def _numpy_method(name: str) -> Callable[..., Tensor]:
    """One that takes what NumPy's function of this name does."""

    def method(self: Tensor, *args: object, **kwargs: object) -> Tensor:
        result: Tensor = self.__array_function__(getattr(np, name), (), (self, *args), kwargs)
        return result

    return method


class Tensor:
    """A value in a graph. It has a shape and a type, and no data until a plan runs."""

    __slots__ = ("call", "node", "port", "varies_with")

    def __init__(
        self,
        node: Node,
        call: Call | None = None,
        port: int = 0,
        dims: frozenset[Dim] = frozenset(),
    ) -> None:
        self.node = node
        self.call = call
        self.port = port
        self.varies_with = dims  # known only where a user holds it

    @property
    def shape(self) -> Shape:
        """An axis that depends on a `Dim` is a `Size`: ops follow it, and it equals its maximum."""
        if self.varies_with and current_call.get() is None:
            return cast(Shape, tuple(axis_size(self, axis) for axis in range(self.ndim)))
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """With the last two axes exchanged."""
        if self.ndim < 2:
            raise GraphError(f".mT needs at least two axes, and {self!r} has fewer.")
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def reshape(self, *shape: Integers) -> Tensor:
        return _applied("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *args: object, **kwargs: object) -> Tensor:
        return _applied("transpose", self, *([args] if len(args) > 1 else args), **kwargs)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{self!r} has no axes, and so no length.")
        if self.node.shape[0] is not self.shape[0] and not symbolic.is_assuming():
            raise GraphError(f"len() cannot follow the size {self.shape[0]!r}. Use x.shape[0].")
        return int(self.shape[0])

    __array_ufunc__ = array_ufunc

    def __array_function__(
        self, function: object, types: object, args: Sequence[object], kwargs: Attrs
    ) -> Returned:
        from fuseplan.graph import numpy_calls

        return numpy_calls.function(function, args, kwargs)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise GraphError(
            f"np.asarray ({callers_line()}), or a call that uses it, cannot be fused: {self!r} has"
            " no value while a graph is described. Use the tensor as it is."
        )

    def __repr__(self) -> str:
        return f"Tensor(shape={self.node.shape}, dtype={self.dtype!r})"

    def __getstate__(self) -> tuple[object, ...]:
        # The graph goes first, since it lists its calls in an order that needs no deep recursion.
        return self.node.graph, serials.take(), self.node, self.call, self.port, self.varies_with

    def __setstate__(
        self, state: tuple[object, int, Node, Call | None, int, frozenset[Dim]]
    ) -> None:
        _, serial, self.node, self.call, self.port, self.varies_with = state
        serials.skip_past(serial)

    def _has_no_value(self, *args: object, **kwargs: object) -> NoReturn:
        raise GraphError(
            f"{self!r} has no value while a graph is described, so Python cannot test, convert"
            " or loop over it. Use fp.where to choose between values, and fuseplan's ops to"
            " compute. (A float argument of a fused function is such a tensor too.)"
        )

    __bool__ = __float__ = __int__ = _has_no_value

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            self._has_no_value()
        rows: tuple[Tensor, ...] = Registry.ops["unstack"].function(self)
        return iter(rows)

    def __getitem__(self, index: object) -> Tensor:
        indices, pattern = _parted(index)
        return (
            _applied("gather", self, indices, pattern)
            if indices
            else _applied("slice", self, index)
        )

    def __setitem__(self, index: object, values: object) -> NoReturn:
        raise GraphError(
            f"a tensor cannot be assigned to ({callers_line()}). Write x = x.at[index].set(values)."
        )

    @property
    def at(self) -> At:
        """`x.at[index].set(values)` is x with those elements replaced, and `.add` adds to them."""
        return At(self)

    def __pos__(self) -> Tensor:
        return self

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = _binary("pow")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__ = _method("equal")  # type: ignore[assignment]
    __ne__ = _method("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = _method("negative"), _method("abs"), _method("invert")
    astype = _method("cast")
    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    all, any, argmax, argmin, prod, std, var = map(
        _numpy_method, ("all", "any", "argmax", "argmin", "prod", "std", "var")
    )
    clip, copy, cumsum, dot, round = map(_numpy_method, ("clip", "copy", "cumsum", "dot", "round"))
    flatten, ravel, squeeze, swapaxes = map(
        _numpy_method, ("ravel", "ravel", "squeeze", "swapaxes")
    )


class At:
    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, index: object) -> Indexed:
        return Indexed(self._x, index)


class Indexed:
    def __init__(self, x: Tensor, index: object) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: object) -> NoReturn:
        raise GraphError("x.at takes one index. Write x.at[i, j], and not x.at[i][j].")

    def set(self, values: Operand) -> Tensor:
        return _applied("update", self._x, values, *_parted(self._index))

    def add(self, values: Operand) -> Tensor:
        return _applied("add_at", self._x, values, *_parted(self._index))


def _parted(index: object) -> tuple[list[object], tuple[object, ...]]:
    """The tensors, arrays and lists in an index, and the index with PICK in their places."""

    def picks(entry: object) -> bool:
        return isinstance(entry, Tensor | list | tuple) or bool(getattr(entry, "shape", None))

    entries = index if isinstance(index, tuple) else (index,)
    return [*filter(picks, entries)], tuple(PICK if picks(entry) else entry for entry in entries)


Number: TypeAlias = float | np.generic | Size
# Parameters that carry this annotation are an op's operands, and all others are its attributes.
# Only the ops that the package exports take arrays.
Operand: TypeAlias = Tensor | Node | Number | HasDLPack | HasCudaArrayInterface
IndexOperand: TypeAlias = Operand | Sequence[object]  # or a list of integers, or of such lists
