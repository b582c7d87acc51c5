"""One value of a variant pack: an array or an int, of which only the address counts."""

import ctypes
import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fuseplan.dtypes import UINT8, DType, find_dtype
from fuseplan.errors import BindError
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.arrays.foreign import FOREIGN
from fuseplan.runtime.arrays.meta import Array, ArrayMeta, Pack, Seen, make_meta
from fuseplan.runtime.devices import CPU, Device

SAME_SIZE = {1: "uint8", 2: "float16", 4: "int32", 8: "int64"}
LOWEST_ADDRESS = 4096  # a smaller int is a number that was passed in place of its buffer

BARE = make_meta(FOREIGN, (0,), (1,), UINT8, CPU, writable=False)  # stands in for an int's metadata


class Buffer(NamedTuple):
    address: int
    meta: ArrayMeta | None  # None for a bare address

    @property
    def size(self) -> float:
        return self.meta.high if self.meta else math.inf


def read(name: str, given: Array) -> Buffer:
    address, meta = _locate(name, given)
    return Buffer(address, None if meta is BARE else meta)


def read_all(arrays: tuple[Array, ...], names: Iterable[str]) -> Pack:
    return adapters.read_all(arrays, names, _locate)


def each_of(pack: Pack) -> list[Buffer]:
    return [Buffer(address, None if meta is BARE else meta) for address, meta in pack.seen()]


def _locate(name: str, given: Array) -> Seen:
    if isinstance(given, (int, np.integer)):
        return int(given), BARE
    if given is None:
        raise ValueError(f"the variant pack lacks {name}.")
    try:
        return adapters.read(name, given)
    except BindError:
        if not hasattr(given, "itemsize") or find_dtype(getattr(given, "dtype", "bool")):
            raise

    # Its type is none of ours, and any other will do.
    word = SAME_SIZE.get(given.itemsize, "uint8")
    readable = getattr(sys.modules["torch"], word) if hasattr(given, "is_cuda") else word
    return adapters.read(name, given.view(readable))


def number(name: str, dtype: DType, given: Array) -> float | np.floating:
    """The value of a pass-by-value tensor, whose buffer is read as the declared type."""
    if isinstance(given, (float, np.floating)):
        return given
    buffer = read(name, given)
    if buffer.meta and buffer.meta.device != CPU:
        raise ValueError(f"{name} is pass-by-value, so its buffer must be on the host.")
    if buffer.size < dtype.size or buffer.address < LOWEST_ADDRESS:
        raise ValueError(f"{name} needs a host buffer that holds one {dtype}.")
    value: float = np.frombuffer(ctypes.string_at(buffer.address, dtype.size), dtype.numpy).item()
    return value


def workspace_address(given: Array, promised: int, needed: int, device: Device) -> int | None:
    """None if the call must find its own, as when it is not the one that was planned."""
    if given is None:
        return None
    buffer = read("the workspace", given)
    if buffer.size < promised:
        raise ValueError(f"the workspace has {buffer.size} bytes, but the plan needs {promised}.")

    is_there = buffer.meta is None or buffer.meta.device == device
    fits = needed <= (buffer.size if buffer.meta else promised)
    is_aligned = buffer.address > 0 and buffer.address % 16 == 0
    return buffer.address if is_there and fits and is_aligned else None
