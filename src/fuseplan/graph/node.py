"""Primitive ops, and the nodes that apply them."""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, TypeAlias

import numpy.typing as npt

from fuseplan.dtypes import FLOAT32, DType
from fuseplan.errors import GraphError
from fuseplan.layout import Shape

MAX_RANK = 16
MAX_NODES = 100_000
MAX_ELEMENTS = 2**62

# An argument that is kept as data. Its type follows from the op and the parameter's name.
Attribute: TypeAlias = Any
Attrs: TypeAlias = dict[str, Attribute]
Reference: TypeAlias = Callable[..., npt.ArrayLike]


class Kind(Enum):
    """How fusion treats an op."""

    SOURCE = auto()
    POINTWISE = auto()
    VIEW = auto()
    ASSEMBLY = auto()  # its operands are written into parts of one buffer
    CONTRACTION = auto()
    REDUCTION = auto()
    WINDOW = auto()
    INDEXING = auto()
    ATTENTION = auto()


@dataclass(frozen=True, eq=False)
class Op:
    """A primitive. `reference` takes NumPy arrays and the node's attributes.

    `lower` is what fusion needs: a pointwise op's scalar formula, or a view's map of strides.
    A `variant` computes the same values as the op of its name, and has a derivative of its own.
    """

    name: str
    kind: Kind
    reference: Reference | None = None
    lower: Callable[..., Any] | None = None
    variant: str = ""

    def __post_init__(self) -> None:
        _ops[self.name, self.variant] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _op_named, (self.name, self.variant)  # ops are compared by identity


_ops: dict[tuple[str, str], Op] = {}


def _op_named(name: str, variant: str) -> Op:
    return _ops[name, variant]


class Serials:
    """Numbers nodes and calls as they are made, which puts each after its operands."""

    def __init__(self) -> None:
        self.take = itertools.count().__next__

    def skip_past(self, serial: int) -> None:
        """For what another process has numbered."""
        if serial >= self.take():
            self.take = itertools.count(serial + 1).__next__


serials = Serials()


@dataclass(eq=False, slots=True)
class Call:
    """One call of a public op, as the user wrote it."""

    op: str
    args: tuple[Attribute, ...]
    kwargs: Attrs
    name: str | None = None
    serial: int = field(default_factory=lambda: serials.take())

    @property
    def arguments(self) -> tuple[tuple[Attribute, ...], tuple[Attribute, ...]]:
        return self.args, tuple(self.kwargs.values())


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


@contextlib.contextmanager
def calling(call: Call | None) -> Iterator[None]:
    """Within it, ops add their nodes to this call, and record none of their own."""
    token = current_call.set(call)
    try:
        yield
    finally:
        current_call.reset(token)


def fail(problem: str) -> GraphError:
    """The error for bad arguments to the op that is being called."""
    call = current_call.get()
    return GraphError(problem if call is None else f"{call.op}: {problem}")


class Owner:
    """Stands for a graph in its nodes. With the graph itself they would form a cycle, and its
    constants would wait for the collector."""

    def __init__(self, graph: object) -> None:
        self._graph = weakref.ref(graph)

    def __getstate__(self) -> tuple[object]:
        return (self._graph(),)

    def __setstate__(self, state: tuple[object]) -> None:
        self._graph = weakref.ref(state[0] or self)


class Node:
    """One primitive with one result."""

    __slots__ = (
        "after_matmul",
        "attrs",
        "call",
        "dtype",
        "graph",
        "in_float64",
        "inputs",
        "is_defaulted",
        "op",
        "operand_types",
        "serial",
        "shape",
        "weak",
    )

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: DType,
        attrs: Attrs | None = None,
        *,
        weak: bool = False,
        operand_types: tuple[DType, ...] = (),
    ) -> None:
        if len(shape) > MAX_RANK:
            raise fail(f"shape {shape} has {len(shape)} axes; the limit is {MAX_RANK}.")
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.attrs = attrs or {}
        self.weak = weak  # a number, which takes the type of the array beside it
        self.operand_types = operand_types  # what a pointwise op converts its operands to
        self.after_matmul: bool = "matmul" in op.name
        self.graph: Owner | None = None  # None as long as no input or scalar takes part
        self.call = current_call.get()
        self.serial = serials.take()
        # See `precision`.
        self.is_defaulted: bool = dtype is FLOAT32 and bool(inputs) and op.name != "cast"
        self.in_float64: Node | None = None
        for operand in inputs:
            self._inherit(operand)

    def _inherit(self, operand: Node) -> None:
        if self.graph is None:
            self.graph = operand.graph
        elif operand.graph is not None and operand.graph is not self.graph:
            raise fail("its operands belong to different graphs. Declare each input in one graph.")
        if operand.after_matmul and self.op.kind is not Kind.CONTRACTION:
            self.after_matmul = True
        if self.is_defaulted and operand.dtype.is_float:
            self.is_defaulted = operand.weak or operand.is_defaulted


def unbound(argument: Node) -> GraphError:
    return GraphError(
        f"the argument {argument.attrs['role']!r} of a score_mod or mask_mod is used outside it."
        " It has a value only within attention."
    )


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, in the order they were made."""
    found = set(roots)
    pending = list(found)
    while pending:
        for operand in pending.pop().inputs:
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda node: node.serial)


Users = Mapping[Node, list[Node | None]]  # None stands for an output


def users_of(nodes: Iterable[Node], roots: Iterable[Node]) -> Users:
    users = defaultdict[Node, list[Node | None]](list)
    for node in nodes:
        for operand in dict.fromkeys(node.inputs):
            users[operand].append(node)
    for root in roots:
        users[root].append(None)
    return users


def substituted(
    roots: Iterable[Node],
    replacement: Callable[[Node, Mapping[Node, Node]], Node | Literal[False] | None],
) -> dict[Node, Node]:
    """For these nodes and their ancestors, what takes the place of each. `replacement` is given
    that for the earlier ones. All others are copied, so that they keep their order."""
    made: dict[Node, Node] = {}
    for node in ancestors(roots):
        made[node] = replacement(node, made) or (copy.copy(node) if node.inputs else node)
        if made[node].serial == node.serial and node.inputs:
            made[node].inputs = tuple(made[operand] for operand in node.inputs)
            made[node].serial, made[node].in_float64 = serials.take(), None
    return made


# Leaves. The reference and fusion know each by name.
INPUT = Op("input", Kind.SOURCE)
SCALAR = Op("scalar", Kind.SOURCE)
NUMBER = Op("number", Kind.SOURCE)
INDEX = Op("index", Kind.SOURCE)  # each element's position in row-major order
LITERAL = Op("literal", Kind.SOURCE, lambda values: values)  # a list of indices
ARGUMENT = Op("argument", Kind.SOURCE)  # of a mod of attention, which binds it
EMPTY = Op("empty", Kind.SOURCE)  # memory that is only read where an update has written it
