"""The structures inside a DLPack capsule."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from fuseplan.dtypes import BFLOAT16, BOOL, E4M3, E5M2, E8M0, DType

VERSION = (1, 0)
HOST_DEVICES = (1, 3)  # plain and pinned memory
CUDA_DEVICES = (2, 13)  # plain and managed memory
TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
FP8_CODES = {E4M3: 10, E5M2: 12, E8M0: 14}
FP4_CODE = 17
READ_ONLY, COPIED = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def contents(capsule: object) -> tuple[Tensor, int]:
    """The tensor and its flags. The capsule stays unconsumed, so it frees them itself."""
    name = _name_of(capsule)
    address = pointer_in(capsule, name)
    if name == b"dltensor":
        return Tensor.from_address(address), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"its capsule is named {name!r}, so it is used up or holds no tensor.")
    versioned = Versioned.from_address(address)
    if versioned.version[0] != VERSION[0]:  # the other fields may have moved
        raise BufferError(
            f"it is of version {versioned.version[0]}, and fuseplan reads version {VERSION[0]}."
            " Convert it to a NumPy, PyTorch or CuPy array."
        )
    return versioned.tensor, versioned.flags


def mark_copied(capsule: object) -> None:
    """Only a versioned capsule has flags."""
    if (name := _name_of(capsule)) == b"dltensor_versioned":
        Versioned.from_address(pointer_in(capsule, name)).flags |= COPIED


def type_name(tensor: Tensor) -> str:
    if (tensor.code, tensor.bits, tensor.lanes) == (FP4_CODE, 4, 2):
        return "float4_e2m1fn_x2"
    kind = TYPE_CODES.get(tensor.code, f"DLPack type {tensor.code} of width ")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    name = next((dtype for dtype, code in FP8_CODES.items() if code == tensor.code), name)
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"


def type_code(dtype: DType) -> int:
    plain = 2 if dtype.is_float else int(dtype.is_unsigned)
    return {BOOL: 6, BFLOAT16: 4, **FP8_CODES}.get(dtype, plain)
