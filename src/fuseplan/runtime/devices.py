"""Devices by name, and the targets that describe them."""

import functools
import re
from typing import NamedTuple

from fuseplan import extras, settings
from fuseplan.errors import DeviceError
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.steps import Target

OLDEST_CAPABILITY = 75

# For planning with no GPU: the multiprocessors of a typical card, and a block's shared memory.
KNOWN_GPUS = {
    "sm_75": (40, 64),
    "sm_80": (108, 163),
    "sm_86": (84, 99),
    "sm_87": (16, 163),
    "sm_89": (128, 99),
    "sm_90": (132, 227),
    "sm_100": (148, 227),
    "sm_103": (148, 227),
    "sm_110": (20, 227),
    "sm_120": (170, 99),
    "sm_121": (48, 99),
}


class Device(NamedTuple):
    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.ordinal}"


CPU = Device("cpu")


def resolve(name: object) -> tuple[Target, Device | None]:
    """What a device's name means. A bare target, such as "sm_90", has no device."""
    if isinstance(name, Target):
        return name, CPU if name.kind == "cpu" else None
    word = str(name).strip().lower()
    if word == "auto":
        word = "cpu" if why_no_gpu() else "cuda"
    if word == "cpu":
        return target_of(CPU), CPU
    if word in KNOWN_GPUS:
        cores, kibibytes = KNOWN_GPUS[word]
        return Target("cuda", word, cores, kibibytes << 10), None
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", word)
    if match is None:
        raise DeviceError(
            f"unknown device {name!r}. Use 'auto', 'cpu', 'cuda', 'cuda:1', or a target:"
            f" {', '.join(KNOWN_GPUS)}."
        )
    device = Device("cuda", _current_gpu() if match[1] is None else int(match[1]))
    return target_of(device), device


def target_of(device: Device) -> Target:
    if device.kind == "cpu":
        return _host()
    if reason := why_no_gpu():
        raise DeviceError(reason)
    from fuseplan.runtime.cuda import driver

    target = driver.describe(device.ordinal)
    if target.capability < OLDEST_CAPABILITY:
        raise DeviceError(f"{device} is {target.arch}; fuseplan needs sm_75 or later, or 'cpu'.")
    return target


def name_of(device: Device) -> str:
    """The model of the processor."""
    if device.kind == "cpu":
        return _host().arch
    from fuseplan.runtime.cuda import driver

    return driver.device_name(device.ordinal)


@functools.cache
def _host() -> Target:
    with setup_lock:
        from fuseplan.runtime.cpu import compiler

    return compiler.host(settings.thread_count())


def _current_gpu() -> int:
    if reason := why_no_gpu():
        raise DeviceError(reason)
    from fuseplan.runtime.cuda import driver

    return driver.current_ordinal()


@functools.cache
def why_no_gpu() -> str | None:
    """Why no GPU can be used, with the remedy; None if one can."""
    try:
        with setup_lock:
            from fuseplan.runtime.cuda import driver
    except ImportError:
        return f"the GPU needs fuseplan's CUDA extra. {extras.remedy()} Or use the device 'cpu'."
    return driver.start()
