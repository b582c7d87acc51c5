"""Turns calls that were made on symbolic sizes into a graph with Dims, which can be stored.

Our own ops decide anew at each size. Whatever else has looked at a size has left a guard, which
the graph keeps: it refuses the sizes at which it might be wrong.
"""

import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

from fuseplan import symbolic
from fuseplan.errors import GraphError
from fuseplan.frontends import trees
from fuseplan.frontends.graph import Graph
from fuseplan.graph.calls import Registry, Tensor, recorded
from fuseplan.graph.graph import call_names
from fuseplan.graph.node import INPUT, NUMBER, Attribute, Call, current_call
from fuseplan.graph.ops.checking import require
from fuseplan.graph.sizes import Axis, Dim, Formula, Size, leaves
from fuseplan.layout import Order
from fuseplan.runtime.arrays.meta import Array
from fuseplan.symbolic import SymInt
from fuseplan.symbolic.integers import DIM, MAX, MIN, QUOTIENT, REMAINDER, Atom, Guard

T = TypeVar("T")

SYMBOLS = {QUOTIENT: "//", REMAINDER: "%", MAX: "max", MIN: "min"}


class _OutsideOps(symbolic.Assumptions):
    def require(self, size: SymInt, relation: str) -> None:
        if current_call.get() is None:
            super().require(size, relation)


class Lowered:
    def __init__(self) -> None:
        self._traced, self._stored = Graph(), Graph()
        self._examples: dict[str, int] = {}
        self._symbols: dict[Hashable, int] = {}
        self._dims: dict[str, Dim] = {}
        self._guards: dict[Guard, str] = {}  # and what left each
        self._checked: set[Call] = set()
        self._results: dict[Call, Sequence[Tensor]] = {}  # in the stored graph
        self._axes: dict[int, Size] = {}  # of its tensors, by the identity of their traced sizes

    def size(self, key: Hashable, name: str, example: int, least: int, most: int) -> int:
        """A symbol. It is traced as more than 1, and what holds then is taken to hold below."""
        if key not in self._symbols:
            self._symbols[key] = symbolic.symbol(name, min(max(least, 2), most - 1), most)
            self._examples[name], self._dims[name] = example, Dim(name, most)
            if least > 2:
                bound = symbolic.symbol(name, 0, most) - least
                self._guards[Guard(cast(SymInt, bound), ">=")] = "dynamic_shapes"
        return self._symbols[key]

    def input(self, name: str, shape: Sequence[int], dtype: object, order: Order) -> Tensor:
        self._stored.input(name, self._counterpart(tuple(shape)), dtype, layout=order)
        return self._traced.input(name, shape, dtype)

    def constant(self, name: str, array: Array) -> Tensor:
        stored = self._stored.constant(name, array)
        return self._traced.input(name, stored.shape, stored.dtype)

    @contextlib.contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Within it, calls are made for this place in the model."""
        try:
            with _OutsideOps(self._examples) as scope:
                yield
        except GraphError as error:
            raise GraphError(f"{place} cannot be exported: {error}") from None
        self._guards = dict.fromkeys(scope.guards.values(), place) | self._guards

    def checked(self, result: T) -> T:
        """The same, once it is certain that ops have made it, which a file can name."""
        pending: list[object] = [tuple(trees.leaves(result))]
        while pending:
            for x in (x for x in leaves(pending.pop()) if isinstance(x, Tensor)):
                if x.call.op not in Registry.ops if x.call else x.node.op not in (INPUT, NUMBER):
                    raise GraphError("this form of it has no stored one. Write it with other ops.")
                if x.call and x.call not in self._checked:
                    self._checked.add(x.call)
                    pending.append(x.call.arguments)
        return result

    def graph(self, outputs: Mapping[str, tuple[Tensor, Order]]) -> Graph:
        for call in call_names(tensor for tensor, _ in outputs.values()):
            args, values = self._counterpart(call.arguments)
            found = recorded(
                Registry.ops[call.op], args, dict(zip(call.kwargs, values, strict=True))
            )
            self._results[call] = found if isinstance(found, tuple) else (found,)
        for number, (name, (tensor, order)) in enumerate(outputs.items()):
            stored = self._counterpart(tensor)
            for (size, relation), place in () if number else self._guards.items():
                reason = f"{place} needs {symbolic.text_of(size)} {relation} 0"
                stored = require(stored, self._counterpart(size), relation, reason)
            self._stored.output(name, stored, layout=order)
        return self._stored

    def _counterpart(self, value: Attribute) -> Attribute:
        if isinstance(value, tuple):
            return tuple(map(self._counterpart, value))
        if isinstance(value, slice):
            return slice(*self._counterpart((value.start, value.stop, value.step)))
        if isinstance(value, Size | SymInt):
            return self._formula(value.value if isinstance(value, Size) else value)
        if not isinstance(value, Tensor):
            return value
        if value.call is None and value.node.op is NUMBER:
            return self._counterpart(value.node.attrs["value"])
        if value.call is None:
            return self._stored.inputs[value.node.attrs["name"]].tensor
        stored = self._results[value.call][value.port]
        for axis, size in enumerate(value.node.shape):
            if isinstance(size, SymInt):
                self._axes.setdefault(id(size), Axis(stored, axis))
        return stored

    def _formula(self, size: object) -> Attribute:
        if not isinstance(size, SymInt):
            return size
        is_plain = all(atom.op == DIM for atoms in size.terms for atom in atoms)
        if not is_plain and id(size) in self._axes:
            return self._axes[id(size)]
        products = (
            functools.reduce(operator.mul, [*map(self._atom, atoms), *[n] * (n != 1 or not atoms)])
            for atoms, n in size.terms.items()
        )
        return functools.reduce(operator.add, products)

    def _atom(self, atom: Atom) -> Size:
        if atom.op == DIM:
            return self._dims[str(atom.operands[0])]
        if atom.op not in SYMBOLS:
            raise GraphError(
                f"the size {symbolic.text_of(atom)} has no stored form. Keep it fixed."
            )
        return Formula(SYMBOLS[atom.op], *map(self._formula, atom.operands))
