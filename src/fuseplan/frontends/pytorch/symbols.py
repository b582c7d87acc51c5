"""The sizes that Dynamo left symbolic in a region's inputs, as our Dims."""

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch.fx import Graph, Node, Proxy

from fuseplan.frontends.dynamic import Extent, Pattern, pattern_of
from fuseplan.graph.node import Attribute
from fuseplan.runtime.arrays.meta import ArrayMeta
from fuseplan.symbolic import Sizes

if TYPE_CHECKING:
    import sympy

FEWEST_TWINS = 4  # fewer may be equal by chance, which would cost a second plan
# By the names of the classes in PyTorch's expressions.
OPERATIONS = {"Add": operator.add, "Mul": operator.mul}
OPERATIONS |= dict.fromkeys(("Mod", "PythonMod"), operator.mod)
OPERATIONS |= dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv)


class Symbols:
    """A size is named by its expression. One that follows from others is no Dim by itself."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._examples = [node.meta.get("val") for node in inputs]
        sizes = [n for x in self._examples for n in (x.shape if torch.is_tensor(x) else [x])]
        expressions = {name: size.node.expr for size in sizes if (name := _name(size))}
        known = {each for each in expressions.values() if each.is_Symbol}
        self._derived = {
            name: each
            for name, each in expressions.items()
            if not each.is_Symbol and each.free_symbols <= known and _is_arithmetic(each)
        }
        tensors = filter(torch.is_tensor, self._examples)
        self.vary = bool(expressions) or any(_name(n) for x in tensors for n in x.stride())
        self._axes = [
            [*map(_name, x.shape)] if torch.is_tensor(x) else [_name(x)] for x in self._examples
        ]
        self._steps = [
            [_name(n) and f"stride {n}" for n in x.stride()] if torch.is_tensor(x) else []
            for x in self._examples
        ]
        self._twins = {
            name: first
            for name, first in _twins(self._examples).items()
            if self._derived.keys().isdisjoint((name, first))
        }

    def of_tensor(
        self, place: int, meta: ArrayMeta, alignment: int, sizes: dict[str, int]
    ) -> Pattern:
        return pattern_of(meta, alignment, self._axes[place], self._steps[place], sizes)

    def of_number(self, place: int, number: int, sizes: dict[str, int]) -> Extent:
        (name,) = self._axes[place]
        return name if name and sizes.setdefault(name, number) == number else number

    def dims(self, sizes: Sizes) -> dict[str, int]:
        """Those that no other gives."""
        equal = {x for x, first in self._twins.items() if sizes.get(x) == sizes.get(first)}
        return {x: size for x, size in sizes.items() if x not in self._derived and x not in equal}

    def with_derived(self, dims: Sizes) -> Sizes:
        dims = {**{name: dims[x] for name, x in self._twins.items() if x in dims}, **dims}
        return {**dims, **{name: _value(each, dims) for name, each in self._derived.items()}}


def compute_sizes(graph: Graph) -> None:
    """From the graph's own, in place of reading them off a result, which would end its region."""
    inputs = graph.find_nodes(op="placeholder")
    given = {name: Proxy(node) for node in inputs if (name := _name(node.meta.get("val")))}
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        expression = node.meta["val"].node.expr if _name(node.meta["val"]) else None
        if node.args[0].op == "placeholder" or expression is None:
            continue
        if _is_arithmetic(expression) and given.keys() >= {*map(str, expression.free_symbols)}:
            with graph.inserting_before(node):
                size = _value(expression, given).node
            size.meta.setdefault("val", node.meta["val"])
            node.replace_all_uses_with(size)
            graph.erase_node(node)


def _twins(examples: Sequence[object]) -> dict[str, str]:
    """Dynamo gives each layer's cache a length of its own. For each such size, the first like it:
    while the two are equal they are one Dim, so that equal layers are planned once."""
    alike = defaultdict[Hashable, dict[str, None]](dict)
    for x in examples:
        if isinstance(x, torch.Tensor):
            form = x.dtype, *(None if _name(size) else int(size) for size in x.shape)
            for axis, size in enumerate(x.shape):
                if name := _name(size):
                    alike[form, axis][name] = None
    firsts: dict[str, str] = {}
    for names in (names for names in alike.values() if len(names) >= FEWEST_TWINS):
        first = next(firsts.get(name, name) for name in names)
        firsts = dict.fromkeys(names, first) | firsts
    return {name: first for name, first in firsts.items() if name != first}


def _name(size: object) -> str | None:
    is_symbolic = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    return str(size) if is_symbolic else None


def _is_arithmetic(expression: "sympy.Expr") -> bool:
    if expression.is_Pow:
        return bool(expression.base.is_Symbol and expression.exp.is_Integer and expression.exp > 0)
    if type(expression).__name__ in OPERATIONS:
        return all(map(_is_arithmetic, expression.args))
    return bool(expression.is_Symbol or expression.is_Integer)


def _value(expression: "sympy.Expr", dims: Mapping[str, Attribute]) -> Attribute:
    """`dims` are numbers, our symbols, or proxies that write nodes."""
    if not expression.args:
        return dims[str(expression)] if expression.is_Symbol else int(expression)
    operands = [_value(each, dims) for each in expression.args]
    if expression.is_Pow:
        return functools.reduce(operator.mul, operands[:1] * operands[1])
    return functools.reduce(OPERATIONS[type(expression).__name__], operands)
