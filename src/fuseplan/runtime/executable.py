"""Steps loaded on a device, with the three ways to call them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fuseplan.errors import BindError
from fuseplan.runtime import binder, ordering
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.foreign import FOREIGN, HIDDEN
from fuseplan.runtime.arrays.form import Form, Framework
from fuseplan.runtime.binder import Parameter, Seen, Signature
from fuseplan.runtime.devices import Device
from fuseplan.runtime.launchers import Launch, Launcher
from fuseplan.runtime.repeats import Repeat

REMEMBERED = 8  # sets of addresses; a framework's allocator hands out the same ones again and again


class Held(NamedTuple):
    """The addresses that a plan itself supplies."""

    inputs: Mapping[str, int]
    kept: tuple[int, ...]  # their slots follow the workspace's
    owner: Any


class Executable:
    """Threads can share it: what it remembers of a call is only ever read."""

    def __init__(
        self,
        signature: Signature,
        launcher: Launcher,
        device: Device,
        workspace_size: int,
        held: Held,
    ) -> None:
        self.signature = signature
        self.device = device
        self._launcher, self._held = launcher, held
        self._on_gpu = device.kind == "cuda"
        self._launch = self._keeping(launcher.launch, held.owner)
        self.workspace_size = workspace_size
        self._constants = {name: (address, HIDDEN) for name, address in held.inputs.items()}
        self._arrays = signature.inputs + signature.outputs
        given = [slot for slot, p in enumerate(self._arrays) if p.name not in held.inputs]
        self._lead = given[0] if given else 0  # the array whose framework the call follows
        scalars = [name for name, _ in signature.scalars]
        self._call_names = [p.name for p in signature.inputs if p.name not in held.inputs] + scalars
        self._output_names = [p.name for p in signature.outputs]
        self._first_output = len(signature.inputs)
        self._execute_names = self._call_names + self._output_names
        # The last form that passed each parameter's checks, and recent launches by their slots.
        self._passed: dict[str, Form] = dict.fromkeys(held.inputs, HIDDEN)
        self._prepared: dict[tuple[int, ...], list[Any]] = {}
        self._last: Any = None
        self._repeat: Repeat | None = None

    def call(self, given: Mapping[str, Any]) -> list[Any]:
        """Run on these inputs, and return new outputs."""
        seen, words = self._read(given, self._call_names, self.signature.inputs)
        return self.run_new(seen, words, given)

    def execute(self, given: Mapping[str, Any], workspace: Any, stream: Any) -> None:
        repeat = self._repeat
        if repeat and repeat.matches(given):
            framework = repeat.framework
            if stream is None:
                handle = framework.current_stream(self.device)
            else:
                handle = binder.stream_handle(stream)
            for name in self._output_names:
                framework.will_write(given[name])
            return self._launch(repeat.prepared, handle)
        seen, words = self._read(given, self._execute_names, self._arrays)
        outputs = [given[name] for name in self._output_names]
        prepared = self.run_into(seen, words, [*given.values()], outputs, workspace, stream)
        if self._on_gpu and not words and not self.workspace_size and prepared is self._last:
            self._repeat = Repeat.of(given, self._framework(seen), prepared)
        self._last = prepared

    def bind(self, given: Mapping[str, Any], workspace: Any) -> Callable[..., None]:
        seen, words = self._read(given, self._execute_names, self._arrays)
        framework, device, arrays = self._framework(seen), self.device, (dict(given), workspace)
        writes = [
            functools.partial(form.framework.will_write, given[name])
            for name, (_, form) in zip(self._output_names, seen[self._first_output :], strict=True)
        ]
        is_ordered = self._on_gpu and ordering.is_needed(framework, seen)

        @functools.lru_cache(REMEMBERED)
        def launch_on(stream: int | None) -> Callable[[int], None]:
            owner, address = self._workspace(workspace, framework, stream, seen)
            prepared = self._prepare((*(address for address, _ in seen), *words, address), seen)
            launch = self._keeping(self._launch, owner if workspace is None else None)
            bound = functools.partial(launch, prepared)
            bound.__dict__["keeps_alive"] = owner
            return bound

        # A framework reuses freed memory in one stream's order, so each stream takes its own.
        is_per_stream = self._on_gpu and framework.has_streams and self.workspace_size
        is_per_stream = is_per_stream and workspace is None
        first = launch_on(framework.current_stream(device) if is_per_stream else None)
        current, choose = framework.current_stream, self._stream
        on_gpu = self._on_gpu

        def run(stream: Any = None) -> None:
            if stream is None:
                handle = current(device) if on_gpu else 0
            else:
                handle = choose(stream, framework)
            launch = launch_on(handle) if is_per_stream else first
            for will_write in writes:
                will_write()
            if not is_ordered:
                return launch(handle)
            queue = functools.partial(launch, handle)
            return ordering.launch(queue, device, handle, stream is not None, seen, arrays)

        return run

    def run_new(self, seen: list[Seen], words: list[int], arrays: Any) -> list[Any]:
        """Allocate the outputs and run. The inputs are known to fit."""
        framework, device = self._framework(seen), self.device
        addresses = [address for address, _ in seen]
        results = []
        for output in self.signature.outputs:
            array, address = framework.empty(output.shape, output.strides, output.dtype, device)
            results.append(array)
            addresses.append(address)
        stream = framework.current_stream(device) if self._on_gpu else 0
        _keeps_alive, address = self._workspace(None, framework, stream, seen)
        slots = (*addresses, *words, address)
        prepared = self._prepared.get(slots) or self._prepare(slots, ())
        self._queue(prepared, stream, False, framework, seen, (arrays, results))
        return framework.finish(results, device)

    def run_into(
        self,
        seen: list[Seen],
        words: list[int],
        arrays: Any,
        outputs: Sequence[Any],
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """Run into the caller's outputs. Each array is known to fit."""
        framework = self._framework(seen)
        handle = self._stream(stream, framework)
        _keeps_alive, address = self._workspace(workspace, framework, handle, seen)
        slots = (*[address for address, _ in seen], *words, address)
        prepared = self._prepared.get(slots) or self._prepare(slots, seen)
        for slot, output in enumerate(outputs, self._first_output):
            seen[slot][1].framework.will_write(output)
        self._queue(prepared, handle, stream is not None, framework, seen, (arrays, workspace))
        return prepared

    def run_at(self, slots: tuple[int, ...], stream: int) -> None:
        """Run on bare addresses, which the caller has checked."""
        self._launch(self._prepared.get(slots) or self._prepare(slots, ()), stream)

    def _queue(
        self,
        prepared: list[Any],
        stream: int,
        is_chosen: bool,
        framework: Framework,
        seen: Sequence[Seen],
        arrays: Any,
    ) -> None:
        if not self._on_gpu or not ordering.is_needed(framework, seen):
            return self._launch(prepared, stream)
        queue = functools.partial(self._launch, prepared, stream)
        return ordering.launch(queue, self.device, stream, is_chosen, seen, arrays)

    def _prepare(self, slots: tuple[int, ...], seen: Sequence[Seen]) -> list[Any]:
        """Shapes and strides are the plan's, so any overlap depends on the slots alone."""
        binder.check_overlap(self.signature, seen)
        if len(self._prepared) >= REMEMBERED:
            self._prepared.clear()
        slots = tuple(map(int, slots))  # a lent address would keep its array
        prepared = self._prepared[slots] = self._launcher.prepare(slots + self._held.kept)
        return prepared

    def _keeping(self, launch: Launch, memory: Any) -> Launch:
        if memory is None or not self._on_gpu:
            return launch
        from fuseplan.runtime.cuda import streams

        return streams.keeping(launch, self.device.ordinal, memory)

    def _read(
        self, given: Mapping[str, Any], names: list[str], parameters: Sequence[Parameter]
    ) -> tuple[list[Seen], list[int]]:
        if type(given) is not dict or len(given) != len(names):
            binder.check_names(given, names)
        passed, constants, read = self._passed, self._constants, adapters.read
        seen = []
        try:
            for parameter in parameters:
                name = parameter.name
                address, form = item = (
                    constants[name] if name in constants else read(name, given[name])
                )
                if passed.get(name) is not form:
                    binder.check_form(parameter, form, self.device)
                    passed[name] = form
                if address % parameter.alignment and form.high:
                    raise binder.misaligned(parameter, address)
                seen.append(item)
            if not (scalars := self.signature.scalars):
                return seen, []
            return seen, [binder.scalar_word(name, dtype, given[name]) for name, dtype in scalars]
        except KeyError:
            binder.check_names(given, names)
            raise

    def _framework(self, seen: Sequence[Seen]) -> Framework:
        return seen[self._lead][1].framework if self._lead < len(seen) else FOREIGN

    def _stream(self, given: Any, framework: Framework) -> int:
        if not self._on_gpu:
            if given is not None and given != 0:
                raise BindError(f"the plan runs on the CPU, which has no stream; got {given!r}.")
            return 0
        if given is None:
            return framework.current_stream(self.device)
        return binder.stream_handle(given)

    def _workspace(
        self, given: Any, framework: Framework, stream: int | None, seen: Sequence[Seen]
    ) -> tuple[Any, int]:
        size = self.workspace_size
        if given is not None:
            return given, binder.check_workspace(given, size, self.device, self.signature, seen)
        return framework.workspace(size, self.device, stream) if size else (None, 0)
