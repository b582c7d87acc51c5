"""Checks a variant pack against a graph, and runs a plan on it."""

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fuseplan.compat.cudnn import buffers
from fuseplan.compat.cudnn.buffers import Buffer, Place
from fuseplan.compat.cudnn.datatypes import OURS
from fuseplan.compat.cudnn.lowering import Lowered, Variant
from fuseplan.compat.cudnn.overrides import Override
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import BOOL
from fuseplan.layout import alignment_of, ceil_div, reach
from fuseplan.runtime import binder, ordering
from fuseplan.runtime.arrays.foreign import FOREIGN
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.executable import Executable


class Ports:
    """The tensors that a pack must give. `arrays` has those that are not passed by value."""

    def __init__(self, lowered: Lowered) -> None:
        self._tensors = {tensor.uid: tensor for tensor in lowered.tensors.values()}
        self._uids: dict[Any, int] = {x.name: uid for uid, x in self._tensors.items()}
        self._has_norm = any("norm" in op.kind for op in lowered.description.operations)
        self.arrays = {uid: x for uid, x in self._tensors.items() if not x.is_pass_by_value}
        self._labels = {uid: tensor.label for uid, tensor in self.arrays.items()}

    def by_uid(self, pack: Any) -> dict[int, Any]:
        """Its keys may be tensors, uids or names."""
        if not isinstance(pack, (dict, Mapping)):
            raise TypeError(f"the variant pack must be a dict, got {type(pack).__name__}.")
        given: dict[Any, Any] = {
            key.uid if isinstance(key, Tensor) else self._uids.get(key, key): value
            for key, value in pack.items()
            if value is not None
        }
        if not self._tensors.keys() <= given.keys():
            missing = [tensor.label for uid, tensor in self._tensors.items() if uid not in given]
            raise ValueError(f"the variant pack lacks {', '.join(missing)}.")
        return given

    def locate(self, given: dict[int, Any]) -> tuple[Place, ...]:
        """In the order of `arrays`."""
        return tuple([buffers.locate(label, given[uid]) for uid, label in self._labels.items()])

    def device(self, found: dict[int, Buffer], planned: Device) -> Device:
        places = {uid: buffer.form.device for uid, buffer in found.items() if buffer.form}
        if len(set(places.values())) > 1:
            named = {self.arrays[uid].name: str(device) for uid, device in places.items()}
            raise ValueError(
                f"the buffers are on several devices: {named}. Move them to one, or declare a"
                " host scalar with is_pass_by_value=True."
            )
        return next(iter(places.values()), planned)

    def variant(self, found: dict[int, Buffer], overrides: tuple[Override, ...]) -> Variant:
        shapes = {uid: shape for uid, shape, _ in overrides}
        alignments, packed = [], []
        for uid, tensor in self.arrays.items():
            dtype, aligned = OURS[tensor.data_type], alignment_of(found[uid].address)
            count = math.prod(shapes.get(uid, tensor.dim))
            if aligned < dtype.size:
                raise ValueError(f"the buffer of {tensor.label} is not aligned to one {dtype}.")
            if aligned < min(16, tensor.alignment):
                alignments.append((uid, aligned))
            if dtype is BOOL and self._is_packed(found[uid], count):
                packed.append(uid)
        return Variant(overrides, tuple(alignments), tuple(packed))

    def _is_packed(self, buffer: Buffer, count: int) -> bool:
        """Their norms keep a mask in bits, and their other engines in bytes."""
        if buffer.form is None:
            return self._has_norm
        return buffer.form.dtype is not BOOL and ceil_div(count, 8) <= buffer.size < count


class Call:
    """A plan with buffers that have been checked. It holds no array, so it can be remembered."""

    def __init__(
        self, lowered: Lowered, executable: Executable, found: dict[int, Buffer], promised: int
    ) -> None:
        """`promised` is the size of workspace that the program was told to bring."""
        signature, tensors = executable.signature, lowered.tensors
        self._executable, self._promised = executable, promised
        seen = [(address, form) for address, form in found.values() if form]
        self.framework = next((form.framework for _, form in seen), FOREIGN)
        on_gpu = executable.device != CPU
        self._is_ordered = bool(seen) and on_gpu and ordering.is_needed(self.framework, seen)
        outputs = (tensors[each.name].uid for each in signature.outputs)
        self._written = [(uid, form.framework) for uid in outputs if (form := found[uid].form)]

        scalars = ((tensors[name], dtype) for name, dtype in signature.scalars)
        self._scalars = [(tensor.uid, tensor.label, dtype) for tensor, dtype in scalars]
        spans = [
            _span(tensors[each.name], found[tensors[each.name].uid], each)
            for each in signature.inputs + signature.outputs
        ]
        self._addresses = [span.start for span in spans]

        # An input that an output overlaps is read from a copy.
        count = len(signature.inputs)
        written = list(enumerate(spans[count:], count))
        self._overlapped = [
            (slot, span)
            for slot, span in enumerate(spans[:count])
            if any(_clashes(span, out, (slot, at) in signature.in_place) for at, out in written)
        ]

    def run(
        self, given: dict[int, Any], places: Sequence[Place], workspace: Any, stream: int | None
    ) -> None:
        """With no stream it takes the arrays' current one, and with no workspace its own."""
        device, is_chosen = self._executable.device, stream is not None
        if device == CPU:
            stream = 0
        elif stream is None:
            stream = self.framework.current_stream(device)
        if not self._is_ordered:
            return self._launch(given, workspace, stream)
        seen = [(address, form) for address, form in places if form]
        queue = functools.partial(self._launch, given, workspace, stream)
        return ordering.launch(queue, device, stream, is_chosen, seen, (given, workspace))

    def _launch(self, given: dict[int, Any], workspace: Any, stream: int) -> None:
        device, size = self._executable.device, self._executable.workspace_size
        slots = self._addresses.copy()
        for uid, label, dtype in self._scalars:
            slots.append(binder.scalar_word(label, dtype, buffers.number(label, dtype, given[uid])))

        owners = []  # of memory that must outlive the launch
        address = size and buffers.workspace_address(workspace, self._promised, size, device)
        if address is None:
            owner, address = FOREIGN.workspace(size, device, stream)
            owners.append(owner)
        for slot, span in self._overlapped:
            owner, slots[slot] = _copied(span, device, stream)
            owners.append(owner)
        for uid, framework in self._written:
            framework.will_write(given[uid])
        self._executable.run_at((*slots, address), stream)


def _span(tensor: Tensor, buffer: Buffer, parameter: binder.Parameter) -> range:
    """The addresses of a tensor. The step is the size of an element."""
    size = parameter.dtype.size
    low, high = reach(parameter.shape, parameter.strides)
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
