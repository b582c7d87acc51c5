"""Times a plan's kernels one by one, in the order of a call."""

import statistics
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuseplan import symbolic
from fuseplan.planning import floors, trials
from fuseplan.planning.drafts import Draft, Kernel
from fuseplan.planning.loader import Loader
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.meta import Pack
from fuseplan.runtime.devices import Device
from fuseplan.runtime.executable import Call
from fuseplan.symbolic import Sizes

FEWEST_ROUNDS, MOST_ROUNDS = 5, 50
PATIENCE = 0.3  # seconds, after which the fewest rounds are enough
MOST_NODES = 4  # that a line of the table names


class KernelTime(NamedTuple):
    kernel: Kernel
    seconds: float
    floor: float  # seconds too


class Profile(tuple[KernelTime, ...]):
    """Kernels with their times, the largest first. It prints as a table."""

    def __new__(cls, times: Iterable[KernelTime]) -> "Profile":
        return super().__new__(cls, sorted(times, key=lambda each: -each.seconds))

    def __repr__(self) -> str:
        total, floor = sum(each.seconds for each in self), sum(each.floor for each in self)
        width = max(map(len, ["engine", *(each.kernel.engine for each in self)]))

        def line(seconds: float, floor: float, engine: str, nodes: str) -> str:
            share = seconds / total if total else 1
            return (
                f"{seconds * 1e6:10.1f} {floor * 1e6:10.1f} {share:6.1%}  {engine:{width}}  {nodes}"
            )

        lines = [f"{'time, us':>10} {'floor, us':>10} {'share':>6}  {'engine':{width}}  nodes"]
        lines += [line(x.seconds, x.floor, x.kernel.engine, _named(x.kernel.nodes)) for x in self]
        lines.append(line(total, floor, "", f"in all, {len(self)} kernel(s)"))
        return "\n".join(lines)


def _named(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - MOST_NODES} more" if len(nodes) > MOST_NODES else ""
    return ", ".join(nodes[:MOST_NODES]) + more


def measure(
    loader: Loader, draft: Draft, sizes: Sizes, device: Device, inputs: Pack, scalars: bytes = b""
) -> Profile:
    """The outputs and the workspace are its own."""
    parts = loader.kernels(draft, sizes, device)
    if not parts:
        return Profile(())
    signature = parts[0].signature
    outputs = [trials.poisoned(each.shape, each.strides, each.dtype) for each in signature.outputs]
    arrays = (*inputs.arrays, *(adapters.from_numpy(each, device) for each in outputs))
    pack = adapters.read_all(arrays, [each.name for each in signature.inputs + signature.outputs])
    workspace = adapters.filled(parts[0].workspace_size, 0, device)
    runs = [Call(part, pack.metas).bound(pack, scalars, workspace) for part in parts]

    watch, deadline = trials.Stopwatch(device, is_cold=False), time.monotonic() + PATIENCE
    rounds: list[list[float]] = []
    while len(rounds) < (MOST_ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
        rounds.append([watch.seconds(run) for run in runs])

    tasks = symbolic.evaluated(draft.fusion.work.tasks, sizes)
    found = []
    for kernel, task, times in zip(draft.kernels, tasks, zip(*rounds, strict=True), strict=True):
        # A busy machine may have slowed the rates, but no floor lies above a time that was seen.
        floor = min(floors.floor(task, kernel.notes, device), *times)
        found.append(KernelTime(kernel, statistics.median(times), floor))
    return Profile(found)
