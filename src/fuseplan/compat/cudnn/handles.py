"""Handles, kernel caches and device properties."""

import itertools
import json
from dataclasses import asdict

from fuseplan.compat.cudnn.errors import translated
from fuseplan.runtime import binder, devices


class Handle(int):
    """It only carries a stream."""


_numbers = itertools.count(1)
_streams: dict[int, int] = {}  # by handle


def create_handle() -> Handle:
    handle = Handle(next(_numbers))
    _streams[handle] = 0
    return handle


def get_stream(handle: int) -> int:
    if handle not in _streams:
        raise RuntimeError(f"{handle!r} is no live handle. Make one with create_handle().")
    return _streams[handle]


def set_stream(handle: int, stream: object) -> None:
    get_stream(handle)
    with translated("set_stream"):
        _streams[handle] = binder.stream_handle(stream or 0)


def destroy_handle(handle: int) -> None:
    get_stream(handle)
    del _streams[handle]


class KernelCache:
    """The plans that were built for each graph, whatever its sizes. Another size prefers one of
    those, whose binary is then in fuseplan's own cache."""

    def __init__(self) -> None:
        self.plans: dict[str, list[str]] = {}
        self._is_fresh = True

    def note(self, key: int, name: str) -> None:
        known = self.plans.setdefault(str(key), [])
        known += [name] if name not in known else []
        self._is_fresh = False

    def serialize(self) -> str:
        return json.dumps({"plans": self.plans})

    def deserialize(self, text: str) -> None:
        if not self._is_fresh:
            raise RuntimeError("this kernel cache is in use. Deserialize into a fresh one.")
        try:
            self.plans = {key: list(names) for key, names in json.loads(text)["plans"].items()}
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise RuntimeError(f"this is no kernel cache of fuseplan's: {error!r}.") from None
        self._is_fresh = False


def create_kernel_cache() -> KernelCache:
    return KernelCache()


class DeviceProperties:
    """Only a record: a graph is always planned for the device that runs it."""

    def __init__(self, text: str) -> None:
        self._text = text

    def serialize(self) -> str:
        return self._text


def create_device_properties(device: int | str = 0) -> DeviceProperties:
    """From a GPU's number, or from what `serialize` gave."""
    if isinstance(device, str):
        return DeviceProperties(device)
    with translated("create_device_properties"):
        target, _ = devices.resolve("cpu" if devices.why_no_gpu() else f"cuda:{device}")
    return DeviceProperties(json.dumps(asdict(target)))
