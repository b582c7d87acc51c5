"""One primitive for every fused function. Its derivatives and its batched form are itself, with
a transform added to the op list."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fuseplan.dtypes import DType, find_dtype
from fuseplan.errors import BindError
from fuseplan.frontends import trees
from fuseplan.frontends.arguments import Weak
from fuseplan.frontends.fuse import Args, Fused, Kwargs
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.hosted import HostedCall
from fuseplan.frontends.jax import lowering
from fuseplan.frontends.op_lists import OpList, spread
from fuseplan.graph.calls import Tensor, is_array
from fuseplan.graph.node import Attribute
from fuseplan.graph.registry import Returned
from fuseplan.layout import Shape
from fuseplan.runtime.arrays.meta import Array

Arrays: TypeAlias = Sequence[Array]

NARROWED = {"int64": "int32", "float64": "float32"}  # as JAX does outside its x64 mode

fused_p = Primitive("fuseplan")
fused_p.multiple_results = True


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _spec(x: Array) -> Spec:
    dtype = find_dtype(x.dtype)
    if dtype is None:
        raise BindError(f"an argument is {x.dtype}. Convert it to one of: {', '.join(DType)}.")
    if not all(isinstance(size, int) for size in x.shape):
        raise BindError(f"an argument has the symbolic shape {x.shape}. Trace it at fixed sizes.")
    return Spec(tuple(x.shape), dtype)


def _declare(graph: Graph, name: str, x: Array) -> Tensor:
    return graph.input(name, *_spec(x))


def _as_argument(leaf: object) -> object:
    if not is_array(leaf):
        return leaf
    x = jnp.asarray(leaf)
    return Weak(x) if x.weak_type and not x.shape else x


def call(fused: Fused, args: Args, kwargs: Kwargs, out: Array) -> Returned:
    if out is not None:
        raise BindError("out= cannot be given: JAX arrays are immutable. Use the call's results.")
    given = HostedCall(fused, *trees.mapped((args, kwargs), _as_argument))
    ops, results = given.cached(_declare, tuple(map(_spec, given.arrays)))
    specs = [Spec(y.shape, y.dtype) for y in results.tensors]
    if not jax.config.jax_enable_x64 and any(spec.dtype in NARROWED for spec in specs):
        ops = ops.then("cast", NARROWED)
        specs = [Spec(shape, DType(NARROWED.get(dtype, dtype))) for shape, dtype in specs]
    return trees.filled(results.skeleton, _bind(given.arrays, ops, given.scalars, specs))


def _bind(arrays: Arrays, ops: OpList, scalars: Sequence[float], results: Sequence[Spec]) -> Arrays:
    """Within `shard_map`, all operands must vary over the same axes of the mesh."""
    if not results:
        return []
    varying = [_varying(jax.typeof(x)) for x in arrays]
    every = frozenset[str]().union(*varying)
    arrays = [
        x if own == every else jax.lax.pcast(x, tuple(every - own), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]
    texts = tuple(map(repr, scalars))  # which tell -0.0 from 0.0 in JAX's caches
    return list(fused_p.bind(*arrays, ops=ops, scalars=texts, results=tuple(results)))


def _varying(aval: Attribute) -> frozenset[str]:
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", ()))


def _with_numbers(rule: Attribute) -> Attribute:
    def called(*args: object, scalars: Sequence[str], **parameters: object) -> object:
        return rule(*args, scalars=[*map(float, scalars)], **parameters)

    return called


def _abstract(*avals: Attribute, results: Sequence[Spec], **_: object) -> list[object]:
    first = avals[0]
    if first.sharding.mesh.empty:
        return [jax.core.ShapedArray(shape, dtype.numpy) for shape, dtype in results]
    whole = functools.partial(first.update, weak_type=False)
    sharding = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return [whole(shape=shape, dtype=dtype.numpy, sharding=sharding) for shape, dtype in results]


def _run(*arrays: Array, ops: OpList, scalars: Sequence[float], results: Sequence[Spec]) -> Arrays:
    """Outside `jit`."""
    return list(_jitted(ops, tuple(map(repr, scalars)), results)(*arrays))


@functools.lru_cache(1024)
def _jitted(ops: OpList, scalars: Sequence[str], results: Sequence[Spec]) -> Attribute:
    run = jax.jit(functools.partial(fused_p.bind, ops=ops, scalars=scalars, results=results))
    return jax.disable_jit(False)(run)


def _jvp(
    primals: Arrays, moves: Arrays, ops: OpList, scalars: Sequence[float], results: Sequence[Spec]
) -> tuple[Arrays, Arrays]:
    every = list(results)
    if "attention" in ops.ops:
        ops = ops.saving(_traced(primals, ops, scalars))
        every = [Spec(y.shape, y.dtype) for y in _traced(primals, ops, scalars)]
    found = _bind(primals, ops, scalars, every)
    moving = [type(x) is not ad.Zero and x.dtype != jax.dtypes.float0 for x in moves]
    are_moved = [spec.dtype.is_float and any(moving) for spec in every]
    operands = [
        *primals,
        *(found[place] for place in ops.saved),
        *itertools.compress(moves, moving),
    ]
    specs = [*itertools.compress(every, are_moved)]
    tangents = spread(
        _bind(operands, ops.derivative("tangent", moving, are_moved), scalars, specs), are_moved
    )
    zeros = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in found)
    tangents = [zero if x is None else x for x, zero in zip(tangents, zeros, strict=True)]
    return found[: len(results)], tangents[: len(results)]


def _traced(arrays: Arrays, ops: OpList, scalars: Sequence[float]) -> list[Tensor]:
    graph = Graph()
    return ops([_declare(graph, f"x{n}", jax.typeof(x)) for n, x in enumerate(arrays)], scalars)


def _transpose(
    seeds: Arrays, *operands: Array, ops: OpList, scalars: Sequence[float], results: Sequence[Spec]
) -> Arrays:
    """It is linear in the operands that are not known."""
    wanted = [*map(ad.is_undefined_primal, operands)]
    seeded = [type(seed) is not ad.Zero for seed in seeds]
    if not any(seeded):
        return [None] * len(operands)
    specs = [_spec(x.aval) for x in itertools.compress(operands, wanted)]
    if transposed := ops.transposed(wanted, seeded):
        reverse, count = transposed
        known = operands[:count]
    else:
        reverse = ops.derivative("gradient", wanted, seeded)
        known = tuple(
            ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands
        )
    found = _bind([*known, *itertools.compress(seeds, seeded)], reverse, scalars, specs)
    return spread(found, wanted)


def _vmap(
    arrays: Arrays,
    axes: Sequence[int | None],
    ops: OpList,
    scalars: Sequence[float],
    results: Sequence[Spec],
) -> tuple[Arrays, list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    batched = ops.then("vmap", [axis is not None for axis in axes])
    specs = [Spec((size, *shape), dtype) for shape, dtype in results]
    return _bind(moved, batched, scalars, specs), [0] * len(specs)


fused_p.def_impl(_with_numbers(_run))
fused_p.def_abstract_eval(_abstract)
ad.primitive_jvps[fused_p] = _with_numbers(_jvp)
ad.primitive_transposes[fused_p] = _with_numbers(_transpose)
batching.primitive_batchers[fused_p] = _with_numbers(_vmap)
for _platform in lowering.PLATFORMS:
    _lowered = _with_numbers(functools.partial(lowering.ffi_call, _platform))
    mlir.register_lowering(fused_p, mlir.lower_fun(_lowered), platform=_platform)
