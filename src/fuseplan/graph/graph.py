"""A graph's boundary: its inputs, scalars, constants and outputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, SupportsIndex, TypeAlias

import numpy as np

from fuseplan import layout as layouts
from fuseplan import symbolic
from fuseplan.dtypes import FLOAT64, DType, DTypeLike, NumPyArray, as_dtype
from fuseplan.errors import GraphError, suggest
from fuseplan.graph import checks
from fuseplan.graph.calls import Tensor, node_of
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import INPUT, SCALAR, Call, Node, Owner, substituted
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.sources import full
from fuseplan.graph.sizes import Dim, Size, leaves
from fuseplan.layout import Order, Shape, Strides
from fuseplan.lazy import cached_property

Layout: TypeAlias = str | Sequence[SupportsIndex]  # a name, or the axes from the outermost inward
_Constants: TypeAlias = dict[str, tuple[NumPyArray, Shape, Strides]]
_State: TypeAlias = tuple[list[Call], dict[str, object], _Constants]

ROW_MAJOR_NAMES = ("row_major", "contiguous", "ncw", "nchw", "ncdhw")
CHANNELS_LAST_NAMES = ("channels_last", "nwc", "nhwc", "ndhwc")


@dataclass(frozen=True, eq=False)
class Port:
    """An array that a graph takes or gives."""

    name: str
    tensor: Tensor  # as the user holds it
    node: Node  # in the array's type
    symbolic_strides: Strides
    alignment: int  # bytes
    layout: Order | None  # in which it is dense at every size; None if the strides were given

    @property
    def shape(self) -> Shape:
        """With Dims, at their maximum; as are the strides."""
        return tuple(map(symbolic.value_of, self.node.shape))

    @property
    def strides(self) -> Strides:
        return tuple(map(symbolic.value_of, self.symbolic_strides))

    @cached_property
    def order(self) -> Order | None:
        """Of its axes in memory; None where the strides do not tell."""
        return layouts.memory_order(self.node.shape, self.symbolic_strides)

    @property
    def dtype(self) -> DType:
        return self.node.dtype


class Graph:
    """A computation, described by calling ops on the tensors that `input` and `scalar` return."""

    def __init__(self) -> None:
        self.inputs: dict[str, Port] = {}  # constants too
        self.scalars: dict[str, Tensor] = {}
        self.constants: dict[str, NumPyArray] = {}
        self.outputs: dict[str, Port] = {}
        self.overwritten: dict[str, str] = {}  # the input whose array an output always takes
        self.dims: dict[str, Dim] = {}
        self._owner = Owner(self)

    def __getstate__(self) -> _State:
        """Pickle would follow a long chain of calls by recursion, and lose an array's strides."""
        constants = {name: (x.ravel("K"), x.shape, x.strides) for name, x in self.constants.items()}
        return list(self.call_names()), vars(self) | {"constants": {}}, constants

    def __setstate__(self, state: _State) -> None:
        _, fields, constants = state
        vars(self).update({"overwritten": {}} | fields)
        for name, (memory, shape, strides) in constants.items():
            self.constants[name] = np.ndarray(shape, memory.dtype, memory, strides=strides)

    def input(
        self,
        name: str,
        shape: Integers,
        dtype: DTypeLike = "float32",
        *,
        layout: Layout | None = None,
        strides: Integers | None = None,
        alignment: int = 16,
    ) -> Tensor:
        """Declare an array that each call passes. Strides count elements; alignment, bytes."""
        where = self._claim("input", name)
        dtype = as_dtype(dtype, where)
        declared = shape if isinstance(shape, list | tuple) else (shape,)
        shape = checks.shape(shape, f"{where}: shape")
        strides, layout = _memory(where, shape, layout, strides, default=None)
        aligned = _alignment(where, alignment, dtype)
        node = Node(INPUT, (), shape, dtype, {"name": name})
        node.graph = self._owner
        tensor = Tensor(node, dims=self._adopt(where, declared))
        self.inputs[name] = Port(name, tensor, node, strides, aligned, layout)
        return tensor

    def _adopt(self, where: str, shape: Iterable[object]) -> frozenset[Dim]:
        """The Dims of an input's shape, which become the graph's."""
        known, found = dict(self.dims), []
        for size in shape:
            if isinstance(size, Dim):
                if known.setdefault(size.name, size).max != size.max:
                    raise GraphError(f"{where}: {size!r} is not {known[size.name]!r}. Rename one.")
                found.append(size)
            elif isinstance(size, Size) and type(size) is not Size:
                raise GraphError(
                    f"{where}: its size {size} is derived from a Dim. Give it a Dim of its own."
                )
        self.dims = known
        return frozenset(found)

    def scalar(self, name: str, dtype: DTypeLike = None) -> Tensor:
        """Declare a host number that each call passes. Like a Python number, it has no say in
        the width of a result."""
        where = self._claim("scalar", name)
        dtype = FLOAT64 if dtype is None else as_dtype(dtype, where)
        node = Node(SCALAR, (), (), dtype, {"name": name}, weak=True)
        node.graph = self._owner
        self.scalars[name] = Tensor(node)
        return self.scalars[name]

    def output(
        self,
        name: str,
        tensor: Tensor,
        dtype: DTypeLike = None,
        *,
        layout: Layout | None = None,
        strides: Integers | None = None,
        alignment: int = 16,
    ) -> None:
        """Declare a result. By default its layout follows the first input of its rank."""
        where = self._claim("output", name)
        if isinstance(tensor, np.generic):  # as an op on NumPy scalars gives
            tensor = full((), tensor, tensor.dtype)
        if not isinstance(tensor, Tensor):
            raise GraphError(
                f"{where} must be a tensor of this graph, got {type(tensor).__name__}."
                " Use fp.full for a number, and pass arrays in as inputs."
            )
        node = node_of(tensor)
        if node.graph not in (None, self._owner):
            raise GraphError(f"{where} was computed from the inputs of another graph.")
        if dtype is not None:
            node = retype(node, as_dtype(dtype, where)).node
        for dim in tensor.varies_with:
            if dim.name not in self.dims or self.dims[dim.name].max != dim.max:
                raise GraphError(f"{where} depends on {dim!r}, so an input's shape must have it.")
        strides, layout = _memory(where, node.shape, layout, strides, self._default_order(node))
        if layouts.may_overlap_itself(node.shape, strides):
            raise GraphError(
                f"{where}: with strides {strides}, elements of shape {node.shape} may share an"
                " address. Each stride must step over all the smaller ones."
            )
        aligned = _alignment(where, alignment, node.dtype)
        self.outputs[name] = Port(name, tensor, node, strides, aligned, layout)

    def overwrite(self, input: str, name: str, tensor: Tensor) -> None:
        """Declare a result that replaces an input, in its array."""
        self._claim("output", name)
        self.outputs[name] = replace(self.inputs[input], name=name, tensor=tensor, node=tensor.node)
        self.overwritten[name] = input

    def hold(self, name: str, values: NumPyArray) -> None:
        """Make an input a constant, with a copy of these values."""
        port = self.inputs[name]
        if port.tensor.varies_with:
            raise GraphError(f"constant {name!r}: its shape cannot have a Dim.")
        if not layouts.is_dense(port.shape, port.strides):
            raise GraphError(f"constant {name!r}: strides {port.strides} leave gaps or overlap.")
        steps = [stride * port.dtype.size for stride in port.strides]
        memory = np.empty(values.size, values.dtype)
        self.constants[name] = np.ndarray(port.shape, values.dtype, memory, strides=steps)
        self.constants[name][...] = values

    def snapshot(self) -> "Graph":
        """A copy that later declarations do not change."""
        copy = Graph()
        copy.inputs, copy.scalars = dict(self.inputs), dict(self.scalars)
        copy.constants, copy.outputs = dict(self.constants), dict(self.outputs)
        copy.dims, copy.overwritten = self.dims, dict(self.overwritten)
        return copy

    def rewritten(
        self, replacement: Callable[[Node, Mapping[Node, Node]], Node | Literal[False] | None]
    ) -> "Graph":
        """A copy for planning, with other nodes in the place of some. See `substituted`."""
        made, copy = (
            substituted((x.node for x in self.outputs.values()), replacement),
            self.snapshot(),
        )
        copy.outputs = {name: replace(x, node=made[x.node]) for name, x in self.outputs.items()}
        return copy

    def call_names(self) -> dict[Call, str]:
        results = (port.tensor for port in self.outputs.values())
        return call_names(results, (*self.inputs, *self.scalars))

    def _claim(self, kind: str, name: object) -> str:
        """Check that a name is free, and return how errors refer to it."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"{kind}: the first argument is a name, such as 'x'; got {name!r}.")
        if name in self.inputs or name in self.scalars or name in self.outputs:
            raise GraphError(f"{kind} {name!r}: the graph already has this name. Choose another.")
        return f"{kind} {name!r}"

    def _default_order(self, node: Node) -> Order | None:
        # A transposed operand says how to read a matrix, not how to write the product.
        if node.after_matmul:
            return None
        for port in self.inputs.values():
            if len(port.shape) == len(node.shape) and (order := port.order):
                return order
        return None


def call_names(results: Iterable[Tensor], inputs: Iterable[str] = ()) -> dict[Call, str]:
    """The calls that the results depend on, in the order they were made, each with the name
    it was given or else its op's: "add", "add_2" and so on."""
    found: set[Call] = set()
    pending: list[object] = [*results]
    while pending:
        for item in leaves(pending.pop()):
            if isinstance(item, Tensor) and item.call and item.call not in found:
                found.add(item.call)
                pending.append(item.call.arguments)

    taken = {*inputs, *(call.name for call in found)}
    counts: Counter[str] = Counter()
    names = {}
    for call in sorted(found, key=lambda call: call.serial):
        name = call.name
        while name is None or (name in taken and not call.name):
            counts[call.op] += 1
            name = call.op if counts[call.op] == 1 else f"{call.op}_{counts[call.op]}"
        names[call] = name
    return names


def _memory(
    where: str, shape: Shape, layout: Layout | None, strides: Integers | None, default: Order | None
) -> tuple[Strides, Order | None]:
    if strides is None:
        order = _order(where, len(shape), default if layout is None else layout)
        return layouts.dense_strides(shape, order), order
    if layout is not None:
        raise GraphError(f"{where}: give a layout or strides, not both.")
    given = checks.integers(strides, f"{where}: strides")
    if not symbolic.is_assuming():  # a size that a user gives as a stride stands for its maximum
        given = symbolic.evaluated(given)
    low, high = layouts.reach(shape, given) if len(given) == len(shape) else (0, 2**63)
    if high - low > 2**59:
        raise GraphError(f"{where}: strides {given} do not fit shape {shape}.")
    return given, None


def _order(where: str, rank: int, layout: Layout | None) -> Order:
    if isinstance(layout, list | tuple):
        order = checks.integers(layout, f"{where}: layout")
        if sorted(order) != list(range(rank)):
            raise GraphError(f"{where}: layout {order} must name each of the {rank} axes once.")
        return order
    word = str(layout).strip().lower().replace("-", "_")
    if layout is None or word in ROW_MAJOR_NAMES:
        return tuple(range(rank))
    if word in CHANNELS_LAST_NAMES:
        return layouts.channels_last(rank)
    known = ROW_MAJOR_NAMES + CHANNELS_LAST_NAMES
    raise GraphError(f"{where}: unknown layout {layout!r}. {suggest(word, known)}")


def _alignment(where: str, given: object, dtype: DType) -> int:
    alignment = checks.integer(given, f"{where}: alignment", least=1)
    if alignment & (alignment - 1) or alignment < dtype.size:
        raise GraphError(
            f"{where}: alignment {alignment} must be a power of two, and at least the"
            f" {dtype.size} bytes of one {dtype}."
        )
    return alignment
