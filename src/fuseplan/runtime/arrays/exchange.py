"""DLPack's C exchange interface, which tells of an array several times faster than Python can."""

import ctypes
from collections.abc import Callable
from ctypes import c_uint32, c_void_p
from typing import cast

from fuseplan.runtime import native
from fuseplan.runtime.arrays import dlpack

# From arrays to bytes that tell all of them but their addresses, and bytes that hold those.
Describe = Callable[[tuple[object, ...]], tuple[bytes, bytes] | None]


class Interface(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("allocate", c_void_p),
        ("export", c_void_p),
        ("adopt", c_void_p),
        ("describe", c_void_p),
    )


def describer(kind: type, subclass: type) -> Describe | None:
    """For arrays of exactly these classes; None if their library does not offer the interface."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    interface = Interface.from_address(dlpack.pointer_in(capsule, b"dlpack_exchange_api"))
    if interface.version[0] != dlpack.VERSION[0] or not interface.describe:
        return None
    reader = native.pack([interface.describe, id(kind), id(subclass)])
    return cast(Describe, native.builtin("describe", native.METH_O, reader))
