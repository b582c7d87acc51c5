"""Steps loaded on a device, and the one way in which every front end calls them."""

import functools
from collections.abc import Callable, Sequence

from fuseplan import symbolic
from fuseplan.errors import BindError
from fuseplan.runtime import binder, native, ordering
from fuseplan.runtime.arrays.foreign import FOREIGN
from fuseplan.runtime.arrays.meta import Array, Pack, PackMeta
from fuseplan.runtime.binder import Signature
from fuseplan.runtime.constants import Held
from fuseplan.runtime.devices import CPU, Device
from fuseplan.runtime.launchers import REMEMBERED, Launcher
from fuseplan.runtime.steps import Launch
from fuseplan.symbolic import Sizes


class Program:
    """Loaded steps with their constants, for all the sizes that those steps serve."""

    def __init__(
        self,
        signature: Signature,
        workspace_size: int,
        launcher: Launcher,
        held: Sequence[Held],
        device: Device,
    ) -> None:
        self.device = device
        self.launch = _keeping(launcher.launch, device, tuple(held) or None)
        self.table, self.labels = launcher.table, launcher.labels
        self._slots, self._held = launcher.slots, held
        self._addresses = native.pack([each.address for each in held])
        self._signature_at = signature.evaluator()
        self._workspace_at = symbolic.compiled((workspace_size,))

    def at(self, sizes: Sizes) -> "Executable":
        (workspace_size,) = self._workspace_at(sizes) or ()
        fixed = self._addresses + self._slots.values(sizes)
        return Executable(self, self._signature_at(sizes), workspace_size, fixed)


class Executable:
    """A program at one set of sizes. Threads can share it."""

    def __init__(self, program: Program, signature: Signature, size: int, fixed: bytes) -> None:
        self.program, self.device = program, program.device
        self.signature, self.workspace_size = signature, size
        self.fixed = fixed  # the slots that follow the workspace's
        self.tail = b"" if size else native.pack([0]) + fixed  # with that one, if it is unused


class Call:
    """An executable with arrays like these: its inputs, or its inputs and outputs.

    Making one checks all but their addresses, so a front end keeps it for the next such call.
    """

    def __init__(self, executable: Executable, metas: PackMeta) -> None:
        signature, device = executable.signature, executable.device
        binder.check_metas(signature, metas, device)
        self._executable, self._signature, self._device = executable, signature, device
        self._launch = executable.program.launch
        self._metas, self._on_gpu = metas, device != CPU
        self._framework = metas.each[0].framework if metas.each else FOREIGN
        self._is_ordered = self._on_gpu and ordering.is_needed(self._framework, metas.each)
        outputs = list(enumerate(metas.each))[len(signature.inputs) :]
        self._writes = [(slot, meta.framework.will_write) for slot, meta in outputs]
        self._apart: set[bytes] = set()  # addresses at which nothing overlaps
        self._tail = executable.tail
        self._overwritten = {to - len(signature.inputs): old for old, to in signature.overwritten}

    def allocating(self, pack: Pack, scalars: bytes = b"") -> list[Array]:
        """Run into new outputs, and into the inputs that some replace."""
        framework, device = self._framework, self._device
        results, addresses = [], []
        if self._overwritten:
            given = [address for address, _ in pack.seen()]
            self._check_overwritten(pack)
        for place, output in enumerate(self._signature.outputs):
            if (old := self._overwritten.get(place)) is None:
                array, address = framework.empty(output.shape, output.strides, output.dtype, device)
            else:
                array, address = pack.arrays[old], given[old]
            results.append(array)
            addresses.append(address)
        stream = framework.current_stream(device) if self._on_gpu else 0
        if not (tail := self._tail):
            _keeps_alive, tail = self._with_workspace(pack, None, stream)
        words = pack.addresses + native.pack(addresses) + scalars + tail
        if self._is_ordered:
            self._in_order(self._launch, words, stream, False, (pack, results))
        else:
            self._launch(words, stream)
        return framework.finish(results, device)

    def into(
        self, pack: Pack, scalars: bytes = b"", workspace: Array = None, stream: object = None
    ) -> None:
        """Run into the caller's outputs."""
        if pack.addresses not in self._apart:
            self._check_overlap(pack)
        if stream is None:
            handle = self._framework.current_stream(self._device) if self._on_gpu else 0
        else:
            handle = self._handle(stream)
        if workspace is not None or not (tail := self._tail):
            _keeps_alive, tail = self._with_workspace(pack, workspace, handle)
        for slot, will_write in self._writes:
            will_write(pack.arrays[slot])
        words = pack.addresses + scalars + tail
        if self._is_ordered:
            self._in_order(self._launch, words, handle, stream is not None, (pack, workspace))
        else:
            self._launch(words, handle)

    def bound(self, pack: Pack, scalars: bytes, workspace: Array) -> Callable[..., None]:
        """`into`, with all but the stream settled."""
        self._check_overlap(pack)
        framework, device, on_gpu = self._framework, self._device, self._on_gpu
        writes = [(will_write, pack.arrays[slot]) for slot, will_write in self._writes]

        @functools.lru_cache(REMEMBERED)
        def ready_for(stream: int | None) -> tuple[Launch, bytes, object]:
            owner, tail = self._with_workspace(pack, workspace, stream)
            launch = _keeping(self._launch, device, owner)
            return launch, pack.addresses + scalars + tail, owner

        # A framework reuses freed memory in one stream's order, so each stream takes its own.
        is_hidden = workspace is None and self._executable.workspace_size > 0
        is_per_stream = is_hidden and on_gpu and framework.has_streams
        ready = ready_for(framework.current_stream(device) if is_per_stream else None)

        def run(stream: object = None) -> None:
            if stream is None:
                handle = framework.current_stream(device) if on_gpu else 0
            else:
                handle = self._handle(stream)
            launch, words, _ = ready_for(handle) if is_per_stream else ready
            for will_write, output in writes:
                will_write(output)
            if self._is_ordered:
                self._in_order(launch, words, handle, stream is not None, (pack, workspace))
            else:
                launch(words, handle)

        return run

    def _check_overwritten(self, pack: Pack) -> None:
        if pack.addresses not in self._apart:
            binder.check_overwritten(self._signature, pack.seen())
            self._note_apart(pack)

    def _check_overlap(self, pack: Pack) -> None:
        binder.check_overlap(self._signature, pack.seen())
        self._note_apart(pack)

    def _note_apart(self, pack: Pack) -> None:
        if len(self._apart) >= REMEMBERED:
            self._apart.clear()
        self._apart.add(pack.addresses)

    def _in_order(
        self, launch: Launch, words: bytes, stream: int, is_chosen: bool, used: object
    ) -> None:
        queue = functools.partial(launch, words, stream)
        ordering.launch(queue, self._device, stream, is_chosen, self._metas.each, used)

    def _handle(self, stream: object) -> int:
        if self._on_gpu:
            return binder.stream_handle(stream)
        if stream != 0:
            raise BindError(f"the plan runs on the CPU, which has no stream; got {stream!r}.")
        return 0

    def _with_workspace(self, pack: Pack, given: Array, stream: int | None) -> tuple[object, bytes]:
        """Memory that we have taken for it, if any, and the slots from the workspace's on."""
        size, owner, address = self._executable.workspace_size, None, 0
        if given is not None:
            address = binder.check_workspace(given, size, self._device, self._signature, pack)
        elif size:
            owner, address = self._framework.workspace(size, self._device, stream)
        return owner, native.pack([address]) + self._executable.fixed


def _keeping(launch: Launch, device: Device, memory: object) -> Launch:
    if memory is None or device == CPU:
        return launch
    from fuseplan.runtime.cuda import streams

    return streams.keeping(launch, device.ordinal, memory)
