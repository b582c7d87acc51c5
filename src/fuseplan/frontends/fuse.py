"""`@fuse`, which traces a graph once for each kind of call."""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast, overload

from fuseplan.errors import BindError, GraphError
from fuseplan.frontends import trees
from fuseplan.frontends.arguments import Arguments, declared, unwrapped
from fuseplan.frontends.generalizer import Generalizer
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.op_lists import OpList, pulled_back
from fuseplan.frontends.results import Results, declare_outputs, results_of
from fuseplan.frontends.trees import Tree
from fuseplan.graph.attention.saved import with_saved
from fuseplan.graph.autocast import Autocast, autocasting
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute
from fuseplan.graph.registry import Returned
from fuseplan.lazy import cached_property
from fuseplan.planning.filters import check_build_options
from fuseplan.planning.plan import Plan
from fuseplan.runtime import binder, native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, PackMeta
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Call

Function = Callable[..., Returned]
Options = dict[str, Attribute]  # of `Graph.build`
Args = tuple[object, ...]
Kwargs = dict[str, object]

MOST_PLANS = 1024  # of one function
UNNAMED = itertools.repeat("an argument")
LOST_GRADIENT = (
    "a tensor requires a gradient, which out= or an array of another framework would lose. Pass"
    " PyTorch tensors and no out=, or call this under torch.no_grad()."
)


class Traced(NamedTuple):
    call: Call
    returned: Callable[[list[Array]], Tree]  # gives the results the function's own form
    own: int  # the number of those; what follows is only for autograd
    saved: Sequence[int]  # the places of the results that backward reads


class Fused:
    """A function that runs as fused kernels. It is traced for each new shape, type or layout."""

    def __init__(self, function: Function, options: Options, autocasts: bool = True) -> None:
        check_build_options(options)
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._autocasts = function, options, autocasts
        self._plans: LruCache[Hashable, Traced] = LruCache(MOST_PLANS)
        self._generalizer = Generalizer(options)
        self._variants: dict[Autocast, Fused] = {}
        self._op_lists: LruCache[Hashable, tuple[OpList, Results]] = LruCache(MOST_PLANS)

    def __reduce__(self) -> str | tuple[object, ...]:
        """By name if it has taken its function's, as a function is. Plans stay behind."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return object.__new__, (Fused,), (self._function, self._options)

    def __setstate__(self, state: tuple[Function, Options]) -> None:
        Fused.__init__(self, *state)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        if instance is None:
            return self
        # Dynamo cannot make a method.
        return (functools.partial if is_compiling() else types.MethodType)(self, instance)

    def __call__(self, *args: object, out: Array = None, **kwargs: object) -> Returned:
        if is_compiling():
            from fuseplan.frontends.pytorch import dynamo

            return dynamo.call(self, args, kwargs, out)
        if _has_torch() and _torch_internals().is_intercepting():
            from fuseplan.frontends.pytorch import intercepted

            return intercepted.call(self, args, kwargs, out)
        return self._run(args, kwargs, out)

    def plan(self, *args: object, out: Array = None, **kwargs: object) -> Plan:
        """The plan that runs for these arguments. Its inputs are named as the parameters are."""
        fused = self
        if _has_torch():
            from fuseplan.frontends.pytorch import intercepted

            fused = intercepted.variant(self, args, kwargs, out)
        given = Arguments(args, kwargs)
        given.add(out)
        metas = adapters.read_all(tuple(given.arrays), UNNAMED).metas
        graph, *_ = fused._graph(args, kwargs, metas, out, _needs_gradients(given.arrays))
        return graph.build(_device_of(graph, metas.each), **self._options)

    def _run(self, args: Args, kwargs: Kwargs, out: Array) -> Returned:
        host = None
        try:
            given = Arguments(args, kwargs)
            if given.has_tensors:
                return self._inlined(args, kwargs, out)
            structure = given.key if out is None else (given.key, given.add(out))
            pack = adapters.read_all(tuple(given.arrays), UNNAMED)
        except BindError:
            if (host := _host_of(trees.leaves((args, kwargs)))) is None:
                raise
        if host:  # called out here, so that its own errors do not seem to follow from that one
            return host(self, args, kwargs, out)
        needs_gradients = _needs_gradients(pack.arrays)
        if needs_gradients and (out is not None or len({x.framework for x in pack.metas.each}) > 1):
            raise BindError(LOST_GRADIENT)
        key = structure, pack.metas, needs_gradients
        call, returned, own, saved = self._plans.get(key) or self._plans.put(
            key, self._trace(args, kwargs, pack.metas, out, needs_gradients)
        )
        scalars = native.pack(given.words) if given.words else b""
        if out is not None:
            call.into(pack, scalars)
            return out
        if not needs_gradients:
            return returned(call.allocating(pack, scalars))
        forward = functools.partial(call.allocating, pack, scalars)
        return returned(self._differentiably(forward, saved, pack.arrays, args, kwargs)[:own])

    def _inlined(self, args: Args, kwargs: Kwargs, out: Array) -> Returned:
        """Inside another graph, which takes these ops in."""
        if out is not None:
            raise GraphError("out= takes arrays, so it has no meaning while a graph is described.")
        return self._function(*args, **kwargs)

    def _under(self, policy: Autocast) -> "Fused":
        """The same function, with its ops' operands cast."""
        if policy not in self._variants:
            function = autocasting(policy)(self._function)
            self._variants[policy] = Fused(function, self._options, autocasts=False)
        return self._variants[policy]

    def _differentiably(
        self,
        forward: Callable[[], list[Array]],
        saved: Sequence[int],
        arrays: Sequence[Array],
        args: Args,
        kwargs: Kwargs,
    ) -> list[Array]:
        from fuseplan.frontends.pytorch.autograd import Differentiable

        skeleton, _ = trees.parted((args, kwargs), adapters.framework_of)
        backward = functools.partial(self._backward, skeleton, len(saved))
        return list(Differentiable.apply(forward, backward, saved, *arrays))

    @cached_property
    def _backward(self) -> "Fused":
        def backward(skeleton: Tree, *rest: Attribute) -> list[Tensor]:
            def function(inputs: list[Tensor]) -> list[Tensor]:
                args, kwargs = trees.filled(skeleton, inputs)
                return self._results(args, kwargs).tensors

            return pulled_back(function, *rest)

        return Fused(backward, self._options, autocasts=False)

    def _results(self, args: Sequence[object], kwargs: Kwargs) -> Results:
        args, kwargs = unwrapped((args, kwargs))
        return results_of(self._name, self._function(*args, **kwargs))

    def _trace(
        self, args: Args, kwargs: Kwargs, metas: PackMeta, out: Array, needs_gradients: bool
    ) -> Traced:
        graph, results, saved = self._graph(args, kwargs, metas, out, needs_gradients)
        device = _device_of(graph, metas.each)
        is_plain = out is None and not saved
        executable = self._generalizer.executable(graph, metas, device) if is_plain else None
        executable = executable or graph.build(device, **self._options)._executable()
        return Traced(Call(executable, metas), results.former(), len(results.tensors), saved)

    def _graph(
        self, args: Args, kwargs: Kwargs, metas: PackMeta, out: Array, needs_gradients: bool
    ) -> tuple[Graph, Results, list[int]]:
        graph, arrays = Graph(), zip(metas.each, metas.alignments, strict=True)
        names = self._parameter_names()
        tensors = [declared(graph, next(names), arg, arrays) for arg in args]
        keywords = {name: declared(graph, name, value, arrays) for name, value in kwargs.items()}
        if not graph.inputs:
            raise GraphError(
                f"{self._name} was called with no array, so there is no device to run on."
                " Pass a number as an array with no axes, as np.asarray gives."
            )
        results = self._results(tensors, keywords)
        every, saved = with_saved(results.tensors) if needs_gradients else (results.tensors, [])
        declare_outputs(graph, results._replace(tensors=every), out, list(arrays))
        return graph, results, saved

    @property
    def _name(self) -> str:
        return str(getattr(self._function, "__name__", "the fused function"))

    def _parameter_names(self) -> Iterator[str]:
        with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
            parameters = inspect.signature(self._function).parameters.values()
            yield from (each.name for each in parameters if each.kind < each.VAR_POSITIONAL)
        while True:
            yield "argument"


def _has_torch() -> bool:
    return bool(sys.modules.get("torch"))


# As `torch.compiler.assume_constant_result` does. Dynamo would otherwise go through all of
# sys.modules, and fail if an import changes them meanwhile.
vars(_has_torch)["_dynamo_marked_constant"] = True


def is_compiling() -> bool:
    """Whether it is Dynamo that runs this code."""
    if not _has_torch():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


@functools.cache
def _torch_internals() -> types.ModuleType:
    from fuseplan.runtime.arrays import torch_internals

    return torch_internals


def _host_of(leaves: Sequence[object]) -> Function | None:
    """What takes a call whose arrays have no memory, since they only stand for some."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax and any(isinstance(x, jax.core.Tracer) for x in leaves):
        from fuseplan.frontends.jax import primitive

        return primitive.call
    if torch and any(map(_torch_internals().is_abstract, leaves)):
        from fuseplan.frontends.pytorch import registered

        return registered.call
    return None


def _device_of(graph: Graph, metas: Sequence[ArrayMeta]) -> Device:
    """That of the first array. Every array is checked here, once for each kind of call."""
    device = metas[0].device
    for port, meta in zip((graph.inputs | graph.outputs).values(), metas, strict=False):
        if meta.device != device:
            raise BindError(
                f"{port.name!r} is on {meta.device}, but the first array is on {device}. Move one."
            )
        is_output = port.name in graph.outputs
        expected = binder.Parameter(port.name, port.shape, port.strides, port.dtype, 1, is_output)
        binder.check_meta(expected, meta, device)
    return device


def _needs_gradients(arrays: Sequence[Array]) -> bool:
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


@overload
def fuse(function: Function, /, **options: Attribute) -> Fused: ...
@overload
def fuse(**options: Attribute) -> Callable[[Function], Fused]: ...
def fuse(function: Function | None = None, /, **options: Attribute) -> Function:
    """Run a function of arrays as fused kernels. The options are those of `Graph.build`.

    A float argument is a run-time scalar, and any other non-array is part of the cache key.
    `out=` takes the caller's output arrays.
    """
    if function is None:
        return lambda decorated: fuse(decorated, **options)
    return made(Fused, function, options)


def made(maker: Callable[..., Fused], *args: object) -> Fused:
    """Dynamo must not trace the making of a fused function."""
    if is_compiling():
        from fuseplan.frontends.pytorch import dynamo

        return cast(Fused, dynamo.Deferred(maker, args))
    return maker(*args)
