"""A fused function in code that Dynamo traces.

Dynamo must not look into planning. It is given one opaque call, which holds only tensors and
constants. Whatever traces that call in turn meets the registered op.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

import fuseplan as fp
from fuseplan.frontends import trees
from fuseplan.frontends.arguments import Weak
from fuseplan.frontends.fuse import Args, Kwargs
from fuseplan.frontends.pytorch.internals import ComptimeContext, comptime, guarded_object
from fuseplan.frontends.trees import Tree
from fuseplan.graph.registry import Returned
from fuseplan.runtime.arrays.meta import Array

CONSTANTS = (torch.Tensor, torch.dtype, torch.SymInt, torch.SymFloat, float, type(None))
HANDLE = "fuseplan object "

_objects: dict[str, Any] = {}  # that compiled graphs refer to, by their handles
_latest = threading.local()  # what the traced code has last asked for


class Deferred:
    """A fused function that compiled code makes. That is put off until the opaque call."""

    def __init__(self, maker: Callable[..., object], args: Args) -> None:
        self.maker, self.args = maker, args

    def __call__(self, *args: object, out: Array = None, **kwargs: object) -> Returned:
        return call(self, args, kwargs, out)


def call(callee: object, args: Args, kwargs: Kwargs, out: Array) -> Returned:
    """`callee` is a fused function, or the name of an op, whose floats may be attributes."""
    arguments = (args, kwargs) if type(callee) is str else _with_floats_as_tensors((args, kwargs))
    strangers: list[object] = []
    encoded = _encoded((callee, *arguments, out), strangers)
    if strangers:  # this ends the graph
        return _directly(callee, args, kwargs, out)
    found = _opaque(*encoded)
    return out if out is not None else _with_dicts(found, _answer())


def _with_floats_as_tensors(arguments: Tree) -> Tree:
    """Those that vary. As constants, they would have the graph compiled for each value."""
    devices = [x.device for x in trees.leaves(arguments) if isinstance(x, torch.Tensor)]

    def argument(leaf: object) -> object:
        if not devices or not isinstance(leaf, float) or has_static_value(leaf):
            return leaf
        return Weak(torch.ones((), dtype=torch.float64, device=devices[0]) * leaf)

    return trees.mapped(arguments, argument)


def _encoded(tree: Tree, strangers: list[object]) -> Tree:
    """With a handle for each object. `strangers` gets those that exist only in Dynamo's trace."""

    def constant(leaf: Array) -> object:
        if type(leaf) in (bool, int, str) or isinstance(leaf, CONSTANTS):
            return leaf
        if isinstance(leaf, Deferred):
            return {HANDLE: _encoded((leaf.maker, leaf.args), strangers)}
        handle = _handle(leaf)
        if handle is None:
            strangers.append(leaf)
        return handle

    return trees.mapped(tree, constant)


def _handle(value: object) -> str | None:
    if not torch.compiler.is_dynamo_compiling():
        return None
    comptime(_make_handle)
    handle: str | None = _answer()
    return handle


def _make_handle(context: ComptimeContext) -> None:
    value = guarded_object(context, "value")
    _latest.answer = None if value is None else f"{HANDLE}{id(value)}"
    if value is not None:
        _objects[_latest.answer] = value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _answer() -> Tree:
    return _latest.answer


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(callee: Tree, args: Tree, kwargs: Tree, out: Tree) -> Tree:
    return _unwatched(callee, args, kwargs, out)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _unwatched(*encoded: Tree) -> Tree:
    returned = _directly(*_decoded(encoded))
    found, _latest.answer = _without_dicts(returned)
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _directly(callee: Tree, args: Tree, kwargs: Kwargs, out: Array) -> Returned:
    callee, args = trees.mapped((callee, args), _made)
    function = getattr(fp, callee) if isinstance(callee, str) else callee
    return function(*args, **kwargs) if out is None else function(*args, **kwargs, out=out)


def _made(leaf: object) -> object:
    return leaf.maker(*trees.mapped(leaf.args, _made)) if isinstance(leaf, Deferred) else leaf


def _decoded(tree: Tree) -> Tree:
    if isinstance(tree, dict) and HANDLE in tree:
        return Deferred(*_decoded(tree[HANDLE]))
    if isinstance(tree, dict):
        return trees.keyed(tree, [(key, _decoded(item)) for key, item in tree.items()])
    if isinstance(tree, list | tuple):
        return trees.packed(list if isinstance(tree, list) else type(tree), [*map(_decoded, tree)])
    if isinstance(tree, torch.SymInt | torch.SymFloat):
        return int(tree) if isinstance(tree, torch.SymInt) else float(tree)
    return _objects.get(tree, tree) if isinstance(tree, str) else tree


def _without_dicts(tree: Tree) -> tuple[Tree, Tree]:
    """An opaque call cannot give a dict. So it gives the values, and the keys go apart."""
    if not isinstance(tree, list | tuple | dict):
        return tree, None
    is_dict = isinstance(tree, dict)
    pairs = [_without_dicts(item) for item in (tree.values() if isinstance(tree, dict) else tree)]
    items = trees.packed(tuple if is_dict else type(tree), [item for item, _ in pairs])
    keys = tuple(tree) if is_dict else None
    return items, (keys, isinstance(tree, OrderedDict), tuple(form for _, form in pairs))


def _with_dicts(tree: Tree, form: Tree) -> Tree:
    if form is None:
        return tree
    keys, is_ordered, forms = form
    items = [_with_dicts(item, each) for item, each in zip(tree, forms, strict=True)]
    if keys is None:
        return trees.packed(type(tree), items)
    return (OrderedDict if is_ordered else dict)(zip(keys, items, strict=True))
