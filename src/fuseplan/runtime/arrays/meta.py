"""What an adapter says of an array, and what it must be able to do."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fuseplan.dtypes import UINT8, DType, find_dtype, type_name
from fuseplan.errors import BindError
from fuseplan.layout import Shape, Strides, reach
from fuseplan.runtime.devices import Device
from fuseplan.runtime.native import unpack

Array: TypeAlias = Any  # of any framework


@dataclass(frozen=True, eq=False, slots=True)
class ArrayMeta:
    """All about an array but its address. Equal ones are usually one object, so that a check
    once passed can be remembered by identity."""

    framework: "Framework"
    shape: Shape
    strides: Strides
    dtype: DType
    device: Device
    writable: bool
    stream: int | None  # where its producer's work is queued, if the framework has no current one
    low: int  # bytes from the address to the lowest element
    high: int  # and to just past the highest


@functools.lru_cache(4096)
def make_meta(
    framework: "Framework",
    shape: Sequence[int],
    strides: Strides,
    dtype: Hashable,
    device: Device,
    writable: bool = True,
    stream: int | None = None,
    in_bytes: bool = False,
) -> ArrayMeta:
    # Two 4-bit values a byte, for `unpack`.
    known = UINT8 if type_name(dtype) == "float4_e2m1fn_x2" else find_dtype(dtype)
    if known is None:
        raise BindError(f"its dtype is {dtype}. Convert it to one of: {', '.join(DType)}.")
    shape = tuple(shape)
    if in_bytes:
        if any(
            stride % known.size for size, stride in zip(shape, strides, strict=True) if size > 1
        ):
            raise BindError(f"its byte strides {strides} split {known} elements. Pass a copy.")
        strides = tuple(stride // known.size for stride in strides)
    low, high = (offset * known.size for offset in reach(shape, strides))
    return ArrayMeta(framework, shape, strides, known, device, writable, stream, low, high)


Seen = tuple[int, ArrayMeta]  # an array's address and metadata


@dataclass(frozen=True, eq=False, slots=True)
class PackMeta:
    """All about a call's arrays but their addresses. Equal ones are usually one object too."""

    each: tuple[ArrayMeta, ...]
    alignments: tuple[int, ...]


class Pack(NamedTuple):
    """A call's arrays, as they have been read."""

    metas: PackMeta
    addresses: bytes
    arrays: tuple[Array, ...]
    lent: object = None  # whatever else must live for the addresses to be valid

    def seen(self) -> list[Seen]:
        return list(zip(unpack(self.addresses), self.metas.each, strict=True))


class Lent(int):
    """An address that is valid only while its `owner` lives, as a DLPack capsule's is."""

    owner: object


class Framework(ABC):
    """An adapter. Results are of the kind of the call's first array."""

    name: str
    is_immutable = False
    has_streams = True  # a current one, in whose order it reuses the memory that is freed

    @abstractmethod
    def read(self, array: Array) -> tuple[int, ArrayMeta]:
        """The address of the first element, and the metadata."""

    def describe(self, arrays: tuple[Array, ...]) -> tuple[Hashable, bytes] | None:
        """If quicker than `read`: a key that decides their `PackMeta`, and the addresses."""
        return None

    @abstractmethod
    def empty(
        self, shape: Shape, strides: Strides, dtype: DType, device: Device
    ) -> tuple[Array, int]:
        """A new array for the current stream, and its address."""

    def workspace(self, size: int, device: Device, stream: int | None) -> tuple[Array, int]:
        """Memory that stays valid, in this stream's order, while its owner lives. With no
        stream, it may be used on any."""
        return self.empty((size,), (1,), UINT8, device)

    def current_stream(self, device: Device) -> int:
        return 0

    def will_write(self, array: Array) -> None:
        """Called for each of the caller's outputs, just before the launch."""
        return None

    def finish(self, results: list[Array], device: Device) -> list[Array]:
        """The arrays from `empty` as the caller gets them, once their kernels are launched."""
        return results
