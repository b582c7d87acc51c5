"""`@fuse`, which traces a graph once for each kind of call."""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from fuseplan.errors import BindError, GraphError
from fuseplan.frontends.arguments import (
    Arguments,
    declare_output,
    declared,
    mapped,
    packed,
    unused_name,
)
from fuseplan.frontends.generalizer import Generalizer
from fuseplan.frontends.graph import Graph
from fuseplan.graph.attention.saved import reading, with_saved
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute
from fuseplan.graph.registry import Returned
from fuseplan.lazy import cached_property
from fuseplan.planning.filters import check_build_options
from fuseplan.runtime import binder, native
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, PackMeta
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Call

Function = Callable[..., Returned]
Options = dict[str, Attribute]  # of `Graph.build`

MOST_PLANS = 1024  # of one function
UNNAMED = itertools.repeat("an argument")


@dataclass(frozen=True)
class Place:
    """Stands for one of a call's arrays, which autograd saves apart from the other arguments."""

    number: int


class Traced(NamedTuple):
    call: Call
    container: type | None  # of the results, if the function returns several
    gaps: tuple[int, ...]  # the places of those that are None
    own: int  # the number of the function's own results; what follows is only for autograd
    saved: Sequence[int]  # the places of the results that backward reads


class Fused:
    """A function that runs as fused kernels. It is traced for each new shape, type or layout."""

    def __init__(self, function: Function, options: Options) -> None:
        check_build_options(options)
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._plans: LruCache[Hashable, Traced] = LruCache(MOST_PLANS)
        self._generalizer = Generalizer(options)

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
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: object, out: Array = None, **kwargs: object) -> Returned:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():  # it must not trace the planning
            return torch.compiler.disable(self._call)(args, kwargs, out)
        return self._call(args, kwargs, out)

    def _call(self, args: tuple[object, ...], kwargs: dict[str, object], out: Array) -> Returned:
        given = Arguments(args, kwargs)
        if given.has_tensors:  # inside another graph, which takes these ops in
            if out is not None:
                raise GraphError(
                    "out= takes arrays, so it has no meaning while a graph is described."
                )
            return self._function(*args, **kwargs)
        count = len(given.arrays)
        structure = given.key if out is None else (given.key, given.add(out))
        pack = adapters.read_all(tuple(given.arrays), UNNAMED)
        needs_gradients = _needs_gradients(pack.arrays)
        if needs_gradients and (out is not None or len({x.framework for x in pack.metas.each}) > 1):
            raise BindError(
                "a tensor requires a gradient, which out= or an array of another framework would"
                " lose. Pass PyTorch tensors and no out=, or call this under torch.no_grad()."
            )
        key = structure, pack.metas, needs_gradients
        call, container, gaps, own, saved = self._plans.get(key) or self._plans.put(
            key, self._trace(args, kwargs, pack.metas, count, out, needs_gradients)
        )
        scalars = native.pack(given.words) if given.words else b""
        if out is not None:
            call.into(pack, scalars)
            return out
        if needs_gradients:
            forward = functools.partial(call.allocating, pack, scalars)
            results = self._differentiably(forward, saved, pack.arrays, args, kwargs)[:own]
        else:
            results = call.allocating(pack, scalars)
        for place in gaps:
            results.insert(place, None)
        return results[0] if container is None else packed(container, results)

    def _differentiably(
        self,
        forward: Callable[[], list[Array]],
        saved: Sequence[int],
        arrays: Sequence[Array],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> list[Array]:
        from fuseplan.frontends.pytorch.autograd import Differentiable

        places = map(Place, itertools.count())
        skeleton = mapped((args, kwargs), lambda x: next(places) if adapters.framework_of(x) else x)

        def backward(*given: Sequence[Array]) -> Returned:
            return self._backward(*given, skeleton)

        return list(Differentiable.apply(forward, backward, saved, *arrays))

    @cached_property
    def _backward(self) -> "Fused":
        """The wanted inputs' gradients, given those of the results that have one."""
        from fuseplan.graph.gradients import gradients

        def backward(
            inputs: list[Tensor],
            kept: list[Tensor],
            seeds: list[Tensor],
            wanted: list[bool],
            skeleton: object,
        ) -> list[Tensor]:
            args, kwargs = mapped(skeleton, lambda x: inputs[x.number] if type(x) is Place else x)
            returned = self._function(*args, **kwargs)
            results = returned if isinstance(returned, list | tuple) else [returned]
            results, places = with_saved([x for x in results if x is not None])
            seeded = [seed is not None for seed in seeds]
            pairs = ((results, seeded), (seeds, seeded), (inputs, wanted))
            found = gradients(*(list(itertools.compress(*pair)) for pair in pairs))
            return reading(found, [results[place] for place in places], kept)

        return Fused(backward, self._options)

    def _trace(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        metas: PackMeta,
        count: int,
        out: Array,
        needs_gradients: bool,
    ) -> Traced:
        if not count:
            raise GraphError(
                f"{self._name} was called with no array, so there is no device to run on."
                " Pass a number as an array with no axes, as np.asarray gives."
            )
        graph, arrays = Graph(), zip(metas.each, metas.alignments, strict=True)
        names = self._parameter_names()
        tensors = [declared(graph, next(names), arg, arrays) for arg in args]
        returned = self._function(
            *tensors, **{k: declared(graph, k, v, arrays) for k, v in kwargs.items()}
        )
        container = type(returned) if isinstance(returned, list | tuple) else None
        results = [returned] if container is None else list(returned)
        gaps = tuple(place for place, result in enumerate(results) if result is None)
        results = [result for result in results if result is not None]
        if not results or not all(isinstance(result, Tensor | np.generic) for result in results):
            raise GraphError(
                f"{self._name} must return a tensor or a tuple of tensors, computed from its"
                f" arguments; got {returned!r:.80}."
            )

        targets = list(arrays)
        wanted = [x for x in out if x is not None] if isinstance(out, list | tuple) else [out]
        if out is not None and not len(targets) == len(wanted) == len(results):
            raise BindError(
                f"out must be {len(results)} array(s), one for each result of {self._name}."
            )
        own = len(results)
        results, saved = with_saved(results) if needs_gradients else (results, [])
        for number, result in enumerate(results):
            name = unused_name(
                graph, "out" if container is None and not number else f"out[{number}]"
            )
            declare_output(graph, name, result, targets[number] if targets else None)

        device = _device_of(graph, metas.each)
        is_plain = out is None and not saved
        executable = self._generalizer.executable(graph, metas, device) if is_plain else None
        executable = executable or graph.build(device, **self._options)._executable()
        return Traced(Call(executable, metas), container, gaps, own, saved)

    @property
    def _name(self) -> str:
        return str(getattr(self._function, "__name__", "the fused function"))

    def _parameter_names(self) -> Iterator[str]:
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        yield from code.co_varnames[: code.co_argcount] if code else ()
        while True:
            yield "argument"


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
def fuse(function: Function, /, **options: Attribute) -> Function: ...
@overload
def fuse(**options: Attribute) -> Callable[[Function], Function]: ...
def fuse(function: Function | None = None, /, **options: Attribute) -> Function:
    """Run a function of arrays as fused kernels. The options are those of `Graph.build`.

    A float argument is a run-time scalar, and any other non-array is part of the cache key.
    `out=` takes the caller's output arrays.
    """
    if function is None:
        return lambda decorated: Fused(decorated, options)
    return Fused(function, options)
