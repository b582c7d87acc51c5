"""Checks a variant pack against a graph, and runs a plan on it."""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping

from fuseplan.compat.cudnn import buffers
from fuseplan.compat.cudnn.buffers import Buffer
from fuseplan.compat.cudnn.datatypes import OURS
from fuseplan.compat.cudnn.lowering import Lowered, Variant
from fuseplan.compat.cudnn.overrides import Override
from fuseplan.compat.cudnn.tensors import Tensor
from fuseplan.dtypes import BOOL
from fuseplan.layout import alignment_of, ceil_div
from fuseplan.runtime import binder, native, ordering
from fuseplan.runtime.arrays.foreign import FOREIGN
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Pack, Seen, make_meta
from fuseplan.runtime.binder import Parameter
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.executable import Executable

Picker = Callable[[Array], tuple[Array, ...]]


class Ports:
    """The tensors that a pack must give. `arrays` has those that are not passed by value."""

    def __init__(self, lowered: Lowered) -> None:
        self._tensors = {tensor.uid: tensor for tensor in lowered.tensors.values()}
        self._uids: dict[object, int] = {x.name: uid for uid, x in self._tensors.items()}
        self._has_norm = any("norm" in op.kind for op in lowered.description.operations)
        self.arrays = {uid: x for uid, x in self._tensors.items() if not x.is_pass_by_value}
        self.labels = [tensor.label for tensor in self.arrays.values()]
        self._pickers: LruCache[tuple[object, ...], tuple[Picker, dict[int, object]]] = LruCache(8)

    def split(self, pack: object) -> tuple[tuple[Array, ...], dict[int, Array]]:
        """Its arrays, in the order of `arrays`; and by uid, what it passes by value."""
        if not isinstance(pack, (dict, Mapping)):
            raise TypeError(f"the variant pack must be a dict, got {type(pack).__name__}.")
        keys = tuple(pack)
        pick, by_value = self._pickers.get(keys) or self._pickers.put(keys, self._picker(pack))
        return pick(pack), {uid: pack[key] for uid, key in by_value.items()} if by_value else {}

    def _picker(self, pack: Mapping[object, Array]) -> tuple[Picker, dict[int, object]]:
        """Its keys may be tensors, uids or names."""
        keys = {
            key.uid if isinstance(key, Tensor) else self._uids.get(key, key): key
            for key, value in pack.items()
            if value is not None
        }
        if not self._tensors.keys() <= keys.keys():
            missing = [tensor.label for uid, tensor in self._tensors.items() if uid not in keys]
            raise ValueError(f"the variant pack lacks {', '.join(missing)}.")
        by_value = {uid: keys[uid] for uid in self._tensors if uid not in self.arrays}
        return binder.picker([keys[uid] for uid in self.arrays]), by_value

    def device(self, found: dict[int, Buffer], planned: Device) -> Device:
        places = {uid: buffer.meta.device for uid, buffer in found.items() if buffer.meta}
        if len(set(places.values())) > 1:
            named = {self.arrays[uid].name: str(device) for uid, device in places.items()}
            raise ValueError(
                f"the buffers are on several devices: {named}. Move them to one, or declare a"
                " host scalar with is_pass_by_value=True."
            )
        return next(iter(places.values()), planned)

    def variant(self, found: dict[int, Buffer], overrides: tuple[Override, ...]) -> Variant:
        shapes = {uid: shape for uid, shape, _ in overrides}
        alignments, packed, extents = [], [], []
        for uid, tensor in self.arrays.items():
            dtype, aligned = OURS[tensor.data_type], alignment_of(found[uid].address)
            count = math.prod(shapes.get(uid, tensor.dim))
            if aligned < dtype.size:
                raise ValueError(f"the buffer of {tensor.label} is not aligned to one {dtype}.")
            if aligned < min(16, tensor.alignment):
                alignments.append((uid, aligned))
            if dtype is BOOL and self._is_packed(found[uid], count):
                packed.append(uid)
            if tensor.ragged_offset and (meta := found[uid].meta):
                extents.append((uid, meta.high // dtype.size))
        return Variant(overrides, tuple(alignments), tuple(packed), tuple(extents))

    def _is_packed(self, buffer: Buffer, count: int) -> bool:
        """Their norms keep a mask in bits, and their other engines in bytes."""
        if buffer.meta is None:
            return self._has_norm
        return buffer.meta.dtype is not BOOL and ceil_div(count, 8) <= buffer.size < count


class Call:
    """A plan with buffers that have been checked. It holds no array, so it can be remembered."""

    def __init__(
        self, lowered: Lowered, executable: Executable, found: dict[int, Buffer], promised: int
    ) -> None:
        """`promised` is the size of workspace that the program was told to bring."""
        signature, tensors, device = executable.signature, lowered.tensors, executable.device
        self._executable, self._promised = executable, promised
        self._metas = [meta for _, meta in found.values() if meta]
        self._framework = self._metas[0].framework if self._metas else FOREIGN
        on_gpu = bool(self._metas) and device != CPU
        self._is_ordered = on_gpu and ordering.is_needed(self._framework, self._metas)
        outputs = {tensors[each.name].uid for each in signature.outputs}
        self._writes = [
            (place, meta.framework.will_write)
            for place, (uid, (_, meta)) in enumerate(found.items())
            if meta and uid in outputs
        ]
        scalars = ((tensors[name], dtype) for name, dtype in signature.scalars)
        self._scalars = [(tensor.uid, tensor.label, dtype) for tensor, dtype in scalars]

        self._seen = [
            _as_declared(tensors[each.name], found[tensors[each.name].uid], each, device)
            for each in signature.inputs + signature.outputs
        ]
        self._addresses = native.pack([address for address, _ in self._seen])
        # An input that an output overlaps is read from a copy.
        overlapped = {slot for slot, _ in binder.overlaps(signature, self._seen)}
        self._overlapped = sorted(slot for slot in overlapped if slot < len(signature.inputs))
        varies = self._scalars or self._overlapped or executable.workspace_size
        self._words = None if varies else self._addresses + executable.tail

    def run(
        self, pack: Pack, given: dict[int, Array], workspace: Array, stream: int | None
    ) -> None:
        """With no stream it takes the arrays' current one, and with no workspace its own."""
        device, is_chosen = self._executable.device, stream is not None
        if device.kind == "cpu":
            stream = 0
        elif stream is None:
            stream = self._framework.current_stream(device)
        if not self._is_ordered:
            return self._launch(pack, given, workspace, stream)
        queue = functools.partial(self._launch, pack, given, workspace, stream)
        return ordering.launch(queue, device, stream, is_chosen, self._metas, (pack, workspace))

    def _launch(self, pack: Pack, given: dict[int, Array], workspace: Array, stream: int) -> None:
        owners: list[object] = []  # of memory that must outlive the launch
        words = self._words or self._slots(given, workspace, stream, owners)
        for place, will_write in self._writes:
            will_write(pack.arrays[place])
        self._executable.program.launch(words, stream)

    def _slots(
        self, given: dict[int, Array], workspace: Array, stream: int, owners: list[object]
    ) -> bytes:
        executable, words = self._executable, []
        device, size = executable.device, executable.workspace_size
        for uid, label, dtype in self._scalars:
            words.append(binder.scalar_word(label, dtype, buffers.number(label, dtype, given[uid])))

        address = size and buffers.workspace_address(workspace, self._promised, size, device)
        if address is None:
            owner, address = FOREIGN.workspace(size, device, stream)
            owners.append(owner)
        arrays = self._with_copies(owners, stream) if self._overlapped else self._addresses
        return arrays + native.pack([*words, address]) + executable.fixed

    def _with_copies(self, owners: list[object], stream: int) -> bytes:
        addresses = [address for address, _ in self._seen]
        for slot in self._overlapped:
            owner, addresses[slot] = _copied(*self._seen[slot], stream)
            owners.append(owner)
        return native.pack(addresses)


def _as_declared(tensor: Tensor, buffer: Buffer, declared: Parameter, device: Device) -> Seen:
    """Of a buffer, only the address and the extent count."""
    meta = make_meta(FOREIGN, declared.shape, declared.strides, declared.dtype, device)
    if meta.low < 0 or (meta.high and not buffer.address):
        raise ValueError(f"{tensor.label} has a negative stride, or its address is null.")
    if buffer.size < meta.high:
        raise ValueError(
            f"{tensor.label} spans {meta.high} bytes, but its buffer has {buffer.size}."
        )
    if declared.is_output and buffer.meta and not buffer.meta.writable:
        raise ValueError(f"{tensor.label} is an output, but its buffer is read-only.")
    return buffer.address, meta


def _copied(source: int, meta: ArrayMeta, stream: int) -> tuple[object, int]:
    owner, address = FOREIGN.workspace(meta.high, meta.device, stream)
    if meta.device == CPU:
        ctypes.memmove(address, source, meta.high)
    else:
        from fuseplan.runtime.cuda import driver

        driver.copy(meta.device.ordinal, address, source, meta.high, stream)
    return owner, address
