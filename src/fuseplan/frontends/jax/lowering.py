"""Plans an op list when XLA's program is written, and makes it a call of our FFI handler."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from fuseplan.dtypes import FLOAT64
from fuseplan.engines.contract import vendors_for
from fuseplan.errors import DeviceError
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.op_lists import OpList
from fuseplan.layout import Shape
from fuseplan.planning.filters import Filters
from fuseplan.planning.plan import Plan
from fuseplan.runtime import binder, native, xla
from fuseplan.runtime.arrays.meta import Array

TARGET = "fuseplan"
PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # as lowering names them, and as the FFI does


class Offered(NamedTuple):
    key: int
    memory: int  # bytes
    aliases: dict[int, int]  # the inputs that a result updates in place


def ffi_call(
    platform: str, *arrays: Array, ops: OpList, scalars: Sequence[float], results: Sequence[Array]
) -> list[Array]:
    _register(platform)
    words = native.pack([binder.scalar_word("an argument", FLOAT64, x) for x in scalars])
    key, memory, aliases = _offered(platform, ops, tuple((x.shape, x.dtype) for x in arrays), words)
    shapes = [jax.ShapeDtypeStruct(shape, dtype.numpy) for shape, dtype in results]
    shapes.append(jax.ShapeDtypeStruct((memory,), np.uint8))
    call = jax.ffi.ffi_call(TARGET, shapes, input_output_aliases=aliases)
    return list(call(*arrays, key=np.int64(key))[:-1])


@functools.cache
def _register(platform: str) -> None:
    """The handler reads only what each major version keeps in place."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    if major:
        raise DeviceError(
            f"JAX {jax.__version__} has version {major} of XLA's FFI, and fuseplan knows version 0."
            " Upgrade fuseplan."
        )
    capsule = jax.ffi.pycapsule(xla.handler(major, minor))
    jax.ffi.register_ffi_target(TARGET, capsule, platform=PLATFORMS[platform])


@functools.cache
def _offered(
    platform: str, ops: OpList, inputs: tuple[tuple[Shape, object], ...], scalars: bytes
) -> Offered:
    """The key is made of all that decides the call, so that it outlasts the process in XLA's
    cache of programs."""
    plans = _plans(platform, ops, inputs, len(scalars) // 8)
    executables = [plan._executable() for plan in plans]
    memory = max(map(xla.memory_size, executables))
    aliases = dict(sorted(set.intersection(*map(_updated_in_place, plans))))
    text = repr((platform, ops.text, inputs, scalars, memory, aliases))
    key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
    xla.offer(key, executables, scalars)
    return Offered(key, memory, aliases)


@functools.cache
def _plans(
    platform: str, ops: OpList, inputs: tuple[tuple[Shape, object], ...], scalar_count: int
) -> list[Plan]:
    """One for each of the platform's devices, since XLA places a program later."""
    graph = Graph()
    tensors = [graph.input(f"x{n}", shape, dtype) for n, (shape, dtype) in enumerate(inputs)]
    scalars = [graph.scalar(f"s{n}") for n in range(scalar_count)]
    for number, result in enumerate(ops(tensors, scalars)):
        graph.output(f"y{number}", result, layout="row_major")
    if platform == "cpu":
        return [graph.build("cpu", **ops.options)]
    # A vendor's library is called through Python.
    barred = Filters.parse({"exclude_engines": ops.options.get("exclude_engines")}).exclude_engines
    options = ops.options
    options["exclude_engines"] = [*barred, *(vendor.name for vendor in vendors_for("cuda"))]
    gpus = jax.local_devices(backend=platform)
    return [graph.build(f"cuda:{gpu.local_hardware_id}", **options) for gpu in gpus]


def _updated_in_place(plan: Plan) -> set[tuple[int, int]]:
    """Each input with the result that starts as its copy. XLA makes that copy only if it must."""
    signature = plan._executable().signature
    copies = (step.skipped_if_same for step in plan.steps if step.skipped_if_same)
    pairs = {(source.slot, target.slot) for source, target in copies} & signature.in_place
    return {(source, target - len(signature.inputs)) for source, target in pairs}
