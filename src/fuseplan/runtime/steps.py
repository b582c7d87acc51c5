"""What a plan is made of: kernels, and launches whose arguments come from a closed set."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


@dataclass(frozen=True)
class Target:
    """A kind of processor, as plain data: engines plan for it with no device at hand."""

    kind: str  # "cpu" or "cuda"
    arch: str  # LLVM's name for a CPU, or "sm_90"
    cores: int  # threads, or multiprocessors
    shared_memory: int = 0  # bytes that one GPU block may have
    triple: str = ""
    features: str = ""  # of a CPU, as LLVM lists them

    @property
    def capability(self) -> int:
        """90 for compute capability 9.0."""
        return int(self.arch.removeprefix("sm_"))

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","


class Address(NamedTuple):
    """A pointer into the array or workspace that a call puts in this slot."""

    slot: int
    offset: int = 0  # bytes


class Scalar(NamedTuple):
    """The 64 bits of the number that a call puts in this slot."""

    slot: int


class TensorMap(NamedTuple):
    """The recipe of a Hopper tensor map. Axes run from the innermost."""

    address: Address
    width: int  # bytes of an element; the TMA rounds those of 4 to TF32
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # bytes, of all axes but the first
    box: tuple[int, ...]  # a tile's sizes; for im2col, its channels and pixels
    # For im2col, on each spatial axis: the lower and upper corner, and the stride.
    corners: tuple[tuple[int, int, int], ...] = ()


# Each fills 64 bits of the one structure that a kernel takes; a tensor map fills MAP_BYTES.
# Any integer in it, as in a launch's geometry, may be symbolic.
Argument = int | Address | Scalar | TensorMap

MAP_BYTES = 128
Launch = Callable[[bytes, int], None]  # queues steps, given the words of their slots and a stream

LEGACY_STREAM = 1  # the default stream, as DLPack and the CUDA array interface number it
CPU_SCRATCH = 2 << 20  # bytes that each CPU thread's task may use
PACKING = "packing"  # the purpose of a step that reads constants alone, and so runs just once


class Routine(Protocol):
    """A library's work, ready on one device."""

    def bind(self, words: Sequence[int], /) -> Callable[[int], None]:
        """From a step's arguments, as 64-bit words, to what queues the work on a stream."""


class Step(NamedTuple):
    """One launch: of a kernel, or of what `library(source, device)` makes."""

    purpose: str  # such as "cuda.wgmma", or "layout copy"
    source: str  # CUDA C++ or LLVM IR, with a function named `kernel`; or a library's JSON
    arguments: tuple[Argument, ...]
    blocks: int = 1  # GPU blocks, or CPU tasks
    threads: int = 1
    shared_memory: int = 0
    library: Callable[[str, Any], Routine] | None = None
    skipped_if_same: tuple[Address, Address] | None = None
    fault: Address | None = None  # a word that it may set; a CPU then runs no further step
    is_independent: bool = False  # on a GPU, it need not wait for the steps that may still run
    entry: str = "kernel"  # the function's name, once planning has given it one for profilers

    def __repr__(self) -> str:
        geometry = "" if self.library else f", blocks={self.blocks}, threads={self.threads}"
        return f"Step({self.purpose!r}{geometry})"


def sources_of(steps: Iterable[Step]) -> Iterator[str]:
    """What must be compiled for these steps."""
    return (step.source for step in steps if not step.library)


def by_source(steps: Iterable[Step]) -> dict[str, list[Step]]:
    found: dict[str, list[Step]] = {}
    for step in steps:
        found.setdefault(step.source, []).append(step)
    return found
