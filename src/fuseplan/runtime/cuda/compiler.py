"""CUDA C++ to machine code. It needs NVRTC, and no GPU."""

import functools
import re
from pathlib import Path
from typing import Any

from fuseplan import extras, settings
from fuseplan.errors import DeviceError
from fuseplan.runtime.cuda import nvrtc
from fuseplan.runtime.steps import Target

FIRST_NVRTC = {"sm_103": "12.9", "sm_110": "13.0", "sm_121": "12.9"}  # where 12.8 is not enough
OLDEST_CUB = 200800


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc as bindings

        bindings.nvrtcVersion()
    except Exception as error:  # the loader's exceptions vary with its version
        raise DeviceError(f"NVRTC, the GPU compiler, is missing. {extras.remedy()}") from error
    return bindings


def version() -> tuple[int, int]:
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


@functools.cache
def cccl() -> tuple[tuple[str, ...], str]:
    """The folders of the headers that CUB needs, and CUB's version."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory

        folders = tuple(map(find_nvidia_header_directory, ("cccl", "cudart")))
        text = Path(folders[0], "cub", "version.cuh").read_text()
        (number,) = re.findall(r"#define CUB_VERSION (\d+)", text)
    except Exception as error:  # the finder's exceptions vary with its version
        raise DeviceError(f"CCCL's headers were not found. {extras.remedy('vendors-')}") from error
    if None in folders or int(number) < OLDEST_CUB:
        raise DeviceError(
            f"CUB needs CCCL 2.8 and the CUDA runtime's headers. {extras.remedy('vendors-')}"
        )
    return folders, number


def _options(target: Target) -> list[str]:
    arch = "sm_90a" if target.arch == "sm_90" else target.arch  # wgmma needs the suffix
    # Contracting a * b + c on its own could make x * x - x * x negative.
    common = ["-std=c++17", "--minimal", "-default-device", "--ptxas-options=-v"]
    return [f"-arch={arch}", "--fmad=false", *common]


def _check_target(target: Target) -> None:
    if target.capability not in _bindings().nvrtcGetSupportedArchs()[1]:
        major, minor = version()
        needed = FIRST_NVRTC.get(target.arch, "a later one")
        package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
        raise DeviceError(
            f"NVRTC {major}.{minor} cannot compile for {target.arch}, which needs {needed}."
            f" Run: pip install --upgrade {package}. For CUDA 13, install fuseplan's extra 'cu13',"
            " with a PyTorch that is built for it if you use one."
        )


def identity(target: Target) -> str:
    return f"private NVRTC {version()} {_options(target)}"


def compile_source(source: str, target: Target) -> bytes:
    code, report = compile_with_report(source, target)
    settings.log.debug("%s", report)
    return code


def compile_with_report(source: str, target: Target) -> tuple[bytes, str]:
    """The binary, and the compiler's report on registers and spills."""
    _check_target(target)
    words = _options(target)
    if "#include <cub/" in source:  # it needs the runtime's types, which --minimal leaves out
        words = [word for word in words if word != "--minimal"] + [f"-I{f}" for f in cccl()[0]]
    code, report = nvrtc.compiled(source, words, version())
    if not code:
        raise DeviceError(f"NVRTC {version()} failed for {target.arch}:\n{report[:4000]}")
    return code, report
