"""Checks a call's arrays and numbers against a plan, before anything is written."""

import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, SupportsInt, cast

import numpy as np

from fuseplan import symbolic
from fuseplan.dtypes import BOOL, DType
from fuseplan.errors import BindError, suggest
from fuseplan.layout import Shape, Strides, alignment_of, dense_strides, same_elements
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.host import view_of
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Pack, PackMeta, Seen
from fuseplan.runtime.devices import Device

OVERLAP_EFFORT = 100_000  # steps that NumPy may spend on proving interleaved arrays disjoint

_pack_float, _unpack_word = struct.Struct("d").pack, struct.Struct("q").unpack


class Parameter(NamedTuple):
    """An array that a plan expects."""

    name: str
    shape: Shape
    strides: Strides
    dtype: DType
    alignment: int
    is_output: bool = False


class Signature(NamedTuple):
    """What a call gives. Slots are numbered: inputs, outputs, scalars, then the workspace."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    scalars: tuple[tuple[str, DType], ...]
    in_place: frozenset[tuple[int, int]]  # the (input, output) slots that may be one array
    overwritten: tuple[tuple[int, int], ...] = ()  # those that always are

    @property
    def workspace_slot(self) -> int:
        return len(self.inputs) + len(self.outputs) + len(self.scalars)

    def evaluator(self) -> Callable[[symbolic.Sizes], "Signature"]:
        """A function that gives it with numbers for its symbolic sizes."""
        parameters, count = self.inputs + self.outputs, len(self.inputs)
        varying = [
            (slot, each, len(each.shape))
            for slot, each in enumerate(parameters)
            if symbolic.dims_in(each.shape + each.strides)
        ]
        evaluate = symbolic.compiled(tuple(n for _, p, _ in varying for n in p.shape + p.strides))

        def at(sizes: symbolic.Sizes) -> Signature:
            numbers, found, start = evaluate(sizes) or (), list(parameters), 0
            for slot, each, rank in varying:
                middle, end = start + rank, start + 2 * rank
                found[slot] = Parameter(
                    each[0], numbers[start:middle], numbers[middle:end], *each[3:]
                )
                start = end
            return Signature(tuple(found[:count]), tuple(found[count:]), *self[2:])

        return at


def picker(keys: Sequence[Hashable]) -> Callable[[Array], tuple[Array, ...]]:
    """A quick function that takes these items of a dict or a list, as a tuple."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return (lambda given: (given[keys[0]],)) if keys else (lambda given: ())


def check_names(given: object, expected: Sequence[str]) -> None:
    if not isinstance(given, Mapping):
        raise BindError(f"pass arrays by name, as in {{'x': x}}; got a {type(given).__name__}.")
    for name in given:
        if name not in expected:
            raise BindError(
                f"{name!r} is not among the names that this call takes. {suggest(name, expected)}"
            )
    missing = [name for name in expected if name not in given]
    if missing:
        raise BindError(
            f"missing {', '.join(map(repr, missing))}; this call takes {list(expected)}."
        )


def check_contents(parameter: Parameter, meta: ArrayMeta) -> None:
    name = parameter.name
    if meta.dtype is not parameter.dtype:
        raise BindError(
            f"{name!r} is {meta.dtype}, but the graph declares {parameter.dtype}."
            " Convert the array, or declare that type."
        )
    if meta.shape != parameter.shape:
        raise BindError(
            f"{name!r} has shape {meta.shape}, but the graph declares {parameter.shape}."
            " Build for that shape, or use @fuse, which adapts to each call."
        )


def check_meta(parameter: Parameter, meta: ArrayMeta, device: Device) -> None:
    name = parameter.name
    if meta.device != device:
        raise BindError(
            f"{name!r} is on {meta.device}, but the plan runs on {device}."
            f" Move the array, or build for '{meta.device}'."
        )
    check_contents(parameter, meta)
    if parameter.is_output and not meta.writable:
        why = "JAX arrays are immutable" if meta.framework.is_immutable else "it is read-only"
        raise BindError(f"{name!r} cannot be an output: {why}. Let the call allocate its results.")
    if not same_elements(meta.shape, meta.strides, parameter.strides):
        raise BindError(
            f"{name!r} has strides {meta.strides}, but the plan was built for {parameter.strides}"
            " (in elements). Declare the array's strides or layout, or pass a copy that has these."
        )


def check_metas(signature: Signature, metas: PackMeta, device: Device) -> None:
    """Those of the inputs, and of the outputs if they follow."""
    parameters = signature.inputs + signature.outputs
    for parameter, meta, alignment in zip(parameters, metas.each, metas.alignments, strict=False):
        check_meta(parameter, meta, device)
        if alignment < min(parameter.alignment, 16):
            raise BindError(
                f"{parameter.name!r} starts at an address aligned to {alignment} bytes, but the"
                f" plan was built for {parameter.alignment}. Declare a smaller alignment, or pass"
                " a copy."
            )


def scalar_word(name: str, dtype: DType, value: object) -> int:
    """A number's 64 bits: a float as a double, anything else as an integer."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.shape):
        value = value.item()
    if not isinstance(value, int | float):
        raise BindError(f"{name!r} is a scalar and takes a number, got {type(value).__name__}.")
    if dtype.is_float:
        if isinstance(value, int) and value.bit_length() > 1023:
            raise BindError(f"{name!r} is too large for a float.")
        word: int = _unpack_word(_pack_float(value))[0]
        return word
    low, high = (0, 1) if dtype is BOOL else dtype.limits
    if not (low <= value <= high and value == int(value)):
        raise BindError(f"{name!r} is declared {dtype}, which cannot hold {value!r}.")
    return int(value)


def overlaps(signature: Signature, seen: Sequence[Seen]) -> Iterator[tuple[int, int]]:
    """Each array that shares memory with a later output, unless the plan allows that pair."""
    for target in range(len(signature.inputs), len(seen)):
        address, meta = seen[target]
        low, high = address + meta.low, address + meta.high
        for slot in range(target):
            other, its = seen[slot]
            if other + its.low < high and low < other + its.high:
                is_one = other == address and its.dtype.size == meta.dtype.size
                is_allowed = is_one and (slot, target) in signature.in_place
                if not is_allowed and _share_memory(seen[slot], seen[target]):
                    yield slot, target


def _share_memory(a: Seen, b: Seen) -> bool:
    try:
        return np.shares_memory(view_of(*a), view_of(*b), max_work=OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_overlap(signature: Signature, seen: Sequence[Seen]) -> None:
    parameters = signature.inputs + signature.outputs
    for slot, target in overlaps(signature, seen):
        raise BindError(
            f"the output {parameters[target].name!r} overlaps {parameters[slot].name!r}. An output"
            " may only be the very array that its own kernel reads element by element. Pass a"
            " separate one."
        )


def check_overwritten(signature: Signature, inputs: Sequence[Seen]) -> None:
    """An optimizer has hundreds, so they are swept in the order of their addresses."""
    changing = {old for old, _ in signature.overwritten}
    spans = sorted((at + meta.low, at + meta.high, slot) for slot, (at, meta) in enumerate(inputs))
    unended: list[tuple[int, int]] = []
    for low, high, slot in spans:
        unended = [(end, other) for end, other in unended if end > low]
        for _, other in unended:
            if {slot, other} & changing and _share_memory(inputs[slot], inputs[other]):
                first, second = (signature.inputs[each].name for each in (slot, other))
                raise BindError(f"{first!r} overlaps {second!r}, and one of them is changed.")
        unended.append((high, slot))


def check_workspace(
    workspace: Array, size: int, device: Device, signature: Signature, pack: Pack
) -> int:
    """The address of a caller's workspace."""
    address, meta = adapters.read("workspace", workspace)
    if not size:
        return address
    remedy = f"Pass {size} contiguous, writable bytes on {device}, aligned to 16; or None."
    if meta.device != device:
        raise BindError(f"the workspace is on {meta.device}. {remedy}")
    if not meta.writable or not same_elements(meta.shape, meta.strides, dense_strides(meta.shape)):
        raise BindError(f"the workspace is read-only or has gaps. {remedy}")
    if meta.high < size or address % 16:
        raise BindError(
            f"the workspace has {meta.high} bytes, aligned to {alignment_of(address)}. {remedy}"
        )
    for parameter, (other, its) in zip(
        signature.inputs + signature.outputs, pack.seen(), strict=True
    ):
        if its.high and other + its.low < address + size and address < other + its.high:
            raise BindError(f"the workspace overlaps {parameter.name!r}. Give it its own memory.")
    return address


def stream_handle(stream: object) -> int:
    """A raw handle, from any framework's stream."""
    if type(stream) is int and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(cast(SupportsInt, stream))
    raise BindError(f"stream must be a CUDA stream or its handle, got {stream!r}.")
