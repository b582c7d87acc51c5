"""An NVRTC of our own.

The optimizer's settings are global, and some outlast the call that gave them. cuDNN compiles with
the process's NVRTC, and leaves one that makes some of our kernels ten times as slow. No option
takes it back. A copy of the library's file is loaded apart, and so has settings of its own.
"""

import ctypes
import functools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuseplan.errors import DeviceError
from fuseplan.runtime.locks import setup_lock

MFD_CLOEXEC = 1


@functools.cache
def _library(version: tuple[int, int]) -> ctypes.CDLL:
    """The original is loaded first, so that all who ask for it by name get that one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = Path(load_nvidia_dynamic_lib("nvrtc").abs_path).resolve()
    for builtins in path.parent.glob("libnvrtc-builtins.so.{}.{}".format(*version)):
        ctypes.CDLL(str(builtins))  # the copy could not find it
    # Many builds of Python lack os.memfd_create. The file stays open, for its number names it.
    copy = f"/proc/self/fd/{ctypes.CDLL(None).memfd_create(b'nvrtc', MFD_CLOEXEC)}"
    try:
        return ctypes.CDLL(shutil.copyfile(path, copy))
    except OSError as error:
        raise DeviceError(
            f"a copy of {path} could not be loaded from memory: {error}. Mount /proc, and let"
            " memfd files be executed."
        ) from error


def compiled(source: str, options: Sequence[str], version: tuple[int, int]) -> tuple[bytes, str]:
    """The binary, which is empty if that failed, and the log."""
    with setup_lock:
        library = _library(version)
    program, words = ctypes.c_void_p(), [option.encode() for option in options]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        array = (ctypes.c_char_p * len(words))(*words)
        has_failed = library.nvrtcCompileProgram(program, len(words), array)
        log = _result(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog)
        binary = _result(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN)
        return b"" if has_failed else binary, log.rstrip(b"\0").decode(errors="replace").strip()
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _result(program: ctypes.c_void_p, get_size: Any, get: Any) -> bytes:
    size = ctypes.c_size_t()
    get_size(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        get(program, buffer)
    return buffer.raw
