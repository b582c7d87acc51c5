"""Runs a plan on a variant pack, in which only each buffer's address counts."""

import ctypes
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fuseplan.compat.cudnn.datatypes import OURS
from fuseplan.compat.cudnn.lowering import Lowered, Override, Variant
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import BOOL, find_dtype
from fuseplan.layout import alignment_of, ceil_div, reach
from fuseplan.runtime import binder
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.foreign import FOREIGN
from fuseplan.runtime.arrays.form import Form
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.executable import Executable

SAME_SIZE = {1: "uint8", 2: "float16", 4: "int32", 8: "int64"}


class Buffer(NamedTuple):
    address: int
    form: Form | None  # None for a bare address

    @property
    def size(self) -> float:
        return self.form.high if self.form else math.inf


def read(name: str, given: Any) -> Buffer:
    if isinstance(given, int | np.integer):
        return Buffer(int(given), None)
    if find_dtype(getattr(given, "dtype", "bool")) is None and hasattr(given, "itemsize"):
        word = SAME_SIZE.get(given.itemsize, "uint8")  # any type will do that we can read
        given = given.view(
            getattr(sys.modules["torch"], word) if hasattr(given, "is_cuda") else word
        )
    return Buffer(*adapters.read(name, given))


class Pack:
    """A call's buffers, by uid."""

    def __init__(self, given: Any, lowered: Lowered) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"the variant pack must be a dict, got {type(given).__name__}.")
        tensors = {tensor.uid: tensor for tensor in lowered.tensors.values()}
        names = {tensor.name: uid for uid, tensor in tensors.items()}
        found = {
            key.uid if isinstance(key, Tensor) else names.get(key, key): value
            for key, value in given.items()
            if value is not None
        }
        if missing := [tensor.label for uid, tensor in tensors.items() if uid not in found]:
            raise ValueError(f"the variant pack lacks {', '.join(missing)}.")

        self._tensors = {uid: x for uid, x in tensors.items() if not x.is_pass_by_value}
        self._buffers = {uid: read(x.label, found[uid]) for uid, x in self._tensors.items()}
        self._numbers = {
            uid: _number(x, found[uid]) for uid, x in tensors.items() if x.is_pass_by_value
        }
        self._has_norm = any("norm" in op.kind for op in lowered.description.operations)

    def device(self, planned: Device) -> Device:
        found = {each.form.device for each in self._buffers.values() if each.form}
        if len(found) > 1:
            places = {x.name: b.form and str(b.form.device) for x, b in self._pairs()}
            raise ValueError(
                f"the buffers are on several devices: {places}. Move them to one, or declare a"
                " host scalar with is_pass_by_value=True."
            )
        return found.pop() if found else planned

    def _pairs(self) -> list[tuple[Tensor, Buffer]]:
        return list(zip(self._tensors.values(), self._buffers.values(), strict=True))

    def variant(self, overrides: tuple[Override, ...]) -> Variant:
        shapes = {uid: shape for uid, shape, _ in overrides}
        alignments, packed = [], []
        for tensor, buffer in self._pairs():
            dtype, aligned = OURS[tensor.data_type], alignment_of(buffer.address)
            if aligned < dtype.size:
                raise ValueError(f"the buffer of {tensor.label} is not aligned to one {dtype}.")
            if aligned < min(16, tensor.alignment):
                alignments.append((tensor.uid, aligned))
            if dtype is BOOL and self._is_packed(
                buffer, math.prod(shapes.get(tensor.uid, tensor.dim))
            ):
                packed.append(tensor.uid)
        return Variant(overrides, tuple(alignments), tuple(packed))

    def _is_packed(self, buffer: Buffer, count: int) -> bool:
        """Their norms keep a mask in bits, and their other engines in bytes."""
        if buffer.form is None:
            return self._has_norm
        return buffer.form.dtype is not BOOL and ceil_div(count, 8) <= buffer.size < count

    def run(
        self, lowered: Lowered, executable: Executable, workspace: int | None, stream: int
    ) -> None:
        """With no workspace, it takes its own."""
        signature, device = executable.signature, executable.device
        spans = [self._span(lowered, each) for each in signature.inputs + signature.outputs]
        addresses, owners = [span.start for span in spans], []

        # An input that an output overlaps is read from a copy.
        for slot, span in enumerate(spans[: len(signature.inputs)]):
            pairs = enumerate(spans[len(signature.inputs) :], len(signature.inputs))
            if any(_clashes(span, out, (slot, at) in signature.in_place) for at, out in pairs):
                owner, addresses[slot] = _copied(span, device, stream)
                owners.append(owner)
        if workspace is None and executable.workspace_size:
            owner, workspace = FOREIGN.workspace(executable.workspace_size, device, stream)
            owners.append(owner)

        numbers = (
            (n, dtype, self._numbers[lowered.tensors[n].uid]) for n, dtype in signature.scalars
        )
        words = [binder.scalar_word(*each) for each in numbers]
        executable.run_at((*addresses, *words, workspace or 0), stream)

    def _span(self, lowered: Lowered, parameter: binder.Parameter) -> range:
        """Its step is the size of an element."""
        tensor, size = lowered.tensors[parameter.name], parameter.dtype.size
        buffer, (low, high) = self._buffers[tensor.uid], reach(parameter.shape, parameter.strides)
        if low < 0 or (high and not buffer.address):
            raise ValueError(f"{tensor.label} has a negative stride, or its address is null.")
        if buffer.size < high * size:
            raise ValueError(
                f"{tensor.label} spans {high * size} bytes, but its buffer has {buffer.size}."
            )
        if parameter.is_output and buffer.form and not buffer.form.writable:
            raise ValueError(f"{tensor.label} is an output, but its buffer is read-only.")
        return range(buffer.address, buffer.address + high * size, size)


def _clashes(read: range, written: range, may_be_one: bool) -> bool:
    if may_be_one and (read.start, read.step) == (written.start, written.step):
        return False
    return read.start < written.stop and written.start < read.stop


def _copied(span: range, device: Device, stream: int) -> tuple[Any, int]:
    size = span.stop - span.start
    owner, address = FOREIGN.workspace(size, device, stream)
    if device == CPU:
        ctypes.memmove(address, span.start, size)
    else:
        from fuseplan.runtime.cuda import driver

        driver.copy(device.ordinal, address, span.start, size, stream)
    return owner, address


def _number(tensor: Tensor, given: Any) -> Any:
    """The value of a pass-by-value tensor, whose buffer is read as the declared type."""
    if isinstance(given, float | np.floating):
        return given
    buffer, dtype = read(tensor.label, given), OURS[tensor.data_type]
    if buffer.form and buffer.form.device != CPU:
        raise ValueError(f"{tensor.label} is pass-by-value, so its buffer must be on the host.")
    if buffer.size < dtype.size or buffer.address < 4096:
        raise ValueError(f"{tensor.label} needs a host buffer that holds one {dtype}.")
    return np.frombuffer(ctypes.string_at(buffer.address, dtype.size), dtype.numpy)[0].item()


def workspace_address(given: Any, promised: int, needed: int, device: Device) -> int | None:
    """None if the call must find its own, as when it is not the one that was planned."""
    if given is None or not needed:
        return None
    buffer = read("the workspace", given)
    if buffer.size < promised:
        raise ValueError(f"the workspace has {buffer.size} bytes, but the plan needs {promised}.")
    is_there = buffer.form is None or buffer.form.device == device
    fits = needed <= (buffer.size if buffer.form else promised)
    return (
        buffer.address if is_there and fits and buffer.address % 16 == 0 < buffer.address else None
    )
