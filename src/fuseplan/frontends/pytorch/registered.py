"""`torch.ops.fuseplan.fused`: any fused function as an op of PyTorch's.

Its first argument is the function's op list, so a graph that holds a call needs nothing else. Its
derivatives and its batched form are calls of the same op.
"""

import contextlib
import functools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from fuseplan.errors import BindError
from fuseplan.frontends import trees
from fuseplan.frontends.fuse import LOST_GRADIENT, Args, Fused, Kwargs
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.hosted import HostedCall
from fuseplan.frontends.op_lists import OpList, spread
from fuseplan.frontends.pytorch.mirror import Mirror, example_size, is_symbolic
from fuseplan.frontends.results import Results, check_target
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute, fail
from fuseplan.graph.registry import Returned
from fuseplan.runtime.arrays import torch_internals
from fuseplan.runtime.arrays.meta import Array

Tensors: TypeAlias = Sequence[torch.Tensor]
Optionals: TypeAlias = Sequence[torch.Tensor | None]

NAME = "fuseplan::fused"
CONTRACTIONS = re.compile("matmul|conv|einsum|attention")  # in the names of ops

_parsed = functools.lru_cache(1024)(OpList)


def call(fused: Fused, args: Args, kwargs: Kwargs, out: Array) -> Returned:
    given = HostedCall(fused, args, kwargs)
    tensors = given.arrays
    if not all(map(torch.is_tensor, tensors)):
        raise BindError("a fake or meta tensor stands beside an array of another framework.")
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if is_training and out is not None:
        raise BindError(LOST_GRADIENT)
    ops, results = _traced(given)
    if is_training and not torch.compiler.is_exporting():
        ops = ops.saving(results.tensors)
    found = Bound(ops, given.scalars)(tensors)
    if out is None:
        return trees.filled(results.skeleton, found)
    targets = [x for x in trees.leaves(out) if x is not None]
    pairs = list(zip(targets, (found[place] for place in results.places_of(out)), strict=True))
    for target, y in pairs:
        check_target("out", tuple(target.shape), target.dtype, tuple(y.shape), y.dtype)
    for target, y in pairs:
        target.copy_(y)
    return out


def _traced(given: HostedCall) -> tuple[OpList, Results]:
    tensors = given.arrays
    if is_symbolic(tensors):
        with contextlib.suppress(Exception), Mirror() as mirror:
            found = given.traced(mirror.declare)
            mirror.theirs()
            return found
    # A function that needs plain numbers for its sizes gets them. Any other error comes again.
    shapes = tuple((tuple(map(int, x.shape)), x.dtype) for x in tensors)
    return given.cached(_declare, shapes)


def _declare(graph: Graph, name: str, x: torch.Tensor) -> Tensor:
    shape, strides = ([*map(example_size, sizes)] for sizes in (x.shape, x.stride()))
    return graph.input(name, shape, x.dtype, strides=strides)


@dataclass(frozen=True)
class Bound:
    """The op with all its arguments but the tensors."""

    ops: OpList
    scalars: tuple[float, ...]

    def __call__(self, inputs: Tensors) -> Tensors:
        # The gradient that an op registers serves neither torch.func nor forward mode.
        if torch_internals.is_differentiating():
            return list(Transformable.apply(self, *inputs))
        return list(OP(self.ops.text, list(inputs), self.scalars))

    def save(self, ctx: FunctionCtx, inputs: Tensors, results: Tensors) -> None:
        ctx.bound, ctx.are_floats = self, [y.is_floating_point() for y in results]
        ctx.save_for_backward(*inputs, *(results[place] for place in self.ops.saved))
        ctx.mark_non_differentiable(*(y for y in results if not y.is_floating_point()))
        ctx.set_materialize_grads(False)

    def gradients(self, saved: Tensors, wanted: Sequence[bool], seeds: Optionals) -> Optionals:
        backward = self.ops.derivative("gradient", wanted, [x is not None for x in seeds])
        return spread(Bound(backward, self.scalars)([*saved, *_present(seeds)]), wanted)

    def vmapped(self, inputs: Tensors, axes: Sequence[int | None]) -> Tensors:
        batched = self.ops.then("vmap", [axis is not None for axis in axes])
        pairs = zip(inputs, axes, strict=True)
        return Bound(batched, self.scalars)([x if a is None else x.movedim(a, 0) for x, a in pairs])


def _present(tensors: Optionals) -> Tensors:
    return [x for x in tensors if x is not None]


class Transformable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(bound: Bound, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(OP(bound.ops.text, list(inputs), bound.scalars))

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: Sequence[Attribute], output: Tensors) -> None:
        bound, *tensors = inputs
        bound.save(ctx, tensors, output)
        ctx.save_for_forward(*tensors, *(output[place] for place in bound.ops.saved))

    @staticmethod
    def backward(ctx: FunctionCtx, *seeds: torch.Tensor | None) -> Optionals:
        return None, *ctx.bound.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], seeds)

    @staticmethod
    def jvp(ctx: FunctionCtx, _: None, *moves: torch.Tensor | None) -> Optionals:
        moving = [x is not None for x in moves]
        forward = ctx.bound.ops.derivative("tangent", moving, ctx.are_floats)
        # PyTorch has turned forward mode off, for any outer jvp too, which would then give zeros.
        with torch_internals.forward_mode_enabled():
            primals = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            found = Bound(forward, ctx.bound.scalars)([*primals, *_present(moves)])
        return tuple(spread(found, ctx.are_floats))

    @staticmethod
    def vmap(
        _: object, axes: Sequence[int | None], bound: Bound, *inputs: torch.Tensor
    ) -> tuple[Tensors, int]:
        return tuple(bound.vmapped(inputs, axes[1:])), 0


@functools.lru_cache(1024)
def _fused(text: str) -> Fused:
    ops = _parsed(text)
    return Fused(lambda inputs, scalars: ops(inputs, scalars), ops.options)


def _run(text: str, inputs: Tensors, scalars: Sequence[float]) -> Tensors:
    return list(_fused(text)._run((inputs, scalars), {}, None))


def _fake(text: str, inputs: Tensors, scalars: Sequence[float]) -> Tensors:
    def results(graph: Graph, declare: Attribute) -> list[Tensor]:
        tensors = [declare(graph, f"x{n}", x) for n, x in enumerate(inputs)]
        return _parsed(text)(tensors, [graph.scalar(f"s{n}") for n in range(len(scalars))])

    if len(devices := {x.device for x in inputs}) > 1:
        raise BindError(f"the tensors are on {' and '.join(map(str, devices))}. Move them to one.")
    graph = Graph()
    for number, result in enumerate(results(graph, _declare)):
        graph.output(f"y{number}", result)
    ports = list(graph.outputs.values())
    shapes = [port.shape for port in ports]
    if is_symbolic(inputs):
        with Mirror() as mirror:
            shapes = mirror.theirs([y.node.shape for y in results(Graph(), mirror.declare)])
    return [
        torch.empty_permuted(
            shape, x.layout, dtype=getattr(torch, x.dtype), device=inputs[0].device
        )
        for shape, x in zip(shapes, ports, strict=True)
    ]


def _save(ctx: FunctionCtx, inputs: Sequence[Attribute], output: Tensors) -> None:
    text, tensors, scalars = inputs
    Bound(_parsed(text), tuple(scalars)).save(ctx, tensors, output)


def _backward(ctx: FunctionCtx, seeds: Optionals) -> tuple[object, ...]:
    _, wanted, scalars = ctx.needs_input_grad
    found = ctx.bound.gradients(ctx.saved_tensors, wanted, seeds)
    return None, found, [None] * len(scalars) if isinstance(scalars, list) else None


def _vmap(
    _: object, axes: Sequence[Attribute], text: str, inputs: Tensors, scalars: Sequence[float]
) -> tuple[Tensors, list[int]]:
    found = Bound(_parsed(text), tuple(scalars)).vmapped(inputs, axes[1])
    return found, [0] * len(found)


def _lowered(text: str, inputs: Sequence[Tensor], scalars: Sequence[float]) -> list[Tensor]:
    ops = _parsed(text)
    if ops.options:
        raise fail("it is a fused function with options of its own, and so keeps its own plan.")
    return ops(inputs, scalars)


def contracts(node: torch.fx.Node) -> bool:
    """Whether a node of a captured graph calls a fused function that has a contraction."""
    return node.target is OP and any(map(CONTRACTIONS.search, _parsed(node.args[0]).ops))


torch.library.define(
    NAME,
    "(str ops, Tensor[] inputs, float[] scalars) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
torch.library.impl(NAME, "default", _run)
torch.library.register_fake(NAME, _fake)
torch.library.register_autograd(NAME, _backward, setup_context=_save)
torch.library.register_vmap(NAME, _vmap)
OP = torch.ops.fuseplan.fused.default
FUSED: dict[Hashable, Attribute] = {torch.ops.fuseplan.fused: _lowered}
