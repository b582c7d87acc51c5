"""The files that `fuseplan run` reads and writes."""

import io
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from fuseplan.dtypes import BFLOAT16, FLOAT64, UINT8, DType, NumPyArray, find_dtype
from fuseplan.frontends.cli.flags import UsageError
from fuseplan.frontends.cli.problems import Problem
from fuseplan.frontends.graph import at_sizes_of
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.ops.conversion import cast_array
from fuseplan.layout import may_overlap_itself
from fuseplan.planning.trials import laid_out
from fuseplan.runtime import binder
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.disk import read_whole, write_atomically
from fuseplan.scalar.casts import NARROW_FLOATS

SAFETENSORS_NAMES = "BOOL U8 I8 I32 I64 F16 BF16 F32 F64 I16 U16 U32 F8_E4M3 F8_E5M2 F8_E8M0"
SAFETENSORS_TYPES = dict(zip(SAFETENSORS_NAMES.split(), DType, strict=True)) | {"F4": UINT8}


def read_bytes(name: str) -> bytes:
    try:
        return read_whole(Path(name))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}.") from None


def write_bytes(name: str, data: bytes) -> None:
    try:
        write_atomically(Path(name), data)
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}.") from None


def is_safetensors(name: str) -> bool:
    """Or else it is an .npz file."""
    suffix = Path(name).suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise UsageError(f"{name} must end in .npz or .safetensors.")
    if suffix == ".safetensors":
        _safetensors()
    return suffix == ".safetensors"


def _safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ImportError:
        raise UsageError(
            "that format needs a library: pip install safetensors. Or use .npz."
        ) from None
    return sys.modules[safetensors.__name__]


def read_arrays(name: str) -> dict[str, NumPyArray]:
    data = read_bytes(name)
    return _from_safetensors(name, data) if is_safetensors(name) else _from_npz(name, data)


def _from_safetensors(name: str, data: bytes) -> dict[str, NumPyArray]:
    try:
        entries = _safetensors().deserialize(data)
    except _safetensors().SafetensorError as error:
        raise UsageError(f"{name} is not a safetensors file that can be read: {error}") from None
    arrays = {}
    for key, entry in entries:
        if entry["dtype"] not in SAFETENSORS_TYPES:
            raise UsageError(
                f"{name}: {key!r} is of type {entry['dtype']}. Save it as one of:"
                f" {', '.join(SAFETENSORS_TYPES)}."
            )
        dtype = SAFETENSORS_TYPES[entry["dtype"]].numpy
        shape = [*entry["shape"]]
        if entry["dtype"] == "F4":  # its shape counts values, and ours bytes
            if not shape or shape[-1] % 2:
                raise UsageError(f"{name}: {key!r} is F4 of shape {shape}. Pad its rows to pairs.")
            shape[-1] //= 2
        arrays[key] = np.frombuffer(entry["data"], dtype).reshape(shape)
    return arrays


def _from_npz(name: str, data: bytes) -> dict[str, NumPyArray]:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            arrays = dict(archive)
    except MemoryError:
        raise
    except Exception as error:  # each compressor, and NumPy's header parser, has its own
        raise UsageError(
            f"{name} is damaged, or is not an .npz archive of plain arrays ({error})."
            " Save it again with np.savez."
        ) from None
    for key, member in arrays.items():
        if not isinstance(member, np.ndarray):
            raise UsageError(f"{name}: its member {key!r} is no array. Remove it from the archive.")
    # The format has no name for bfloat16, and keeps it as two opaque bytes.
    return {key: a.view(BFLOAT16.numpy) if a.dtype == "V2" else a for key, a in arrays.items()}


def write_arrays(name: str, arrays: Mapping[str, NumPyArray]) -> None:
    compact = {key: np.array(array, order="C") for key, array in arrays.items()}
    if is_safetensors(name):
        return write_bytes(name, _safetensors().numpy.save(compact))
    for key, array in compact.items():
        if (dtype := find_dtype(array.dtype)) and dtype.is_fp8:
            raise UsageError(f"{key!r} is {dtype}, which .npz cannot name. Write .safetensors.")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # np.savez would choke on an output named "file"
        for key, array in compact.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return write_bytes(name, buffer.getvalue())


def stored_problem(name: str, graph: Graph, inputs: str | None) -> Problem:
    problem = Problem(Path(name).stem, graph)
    if inputs is None:
        return problem
    arrays = read_arrays(inputs)
    binder.check_names(
        arrays, [key for key in (*graph.inputs, *graph.scalars) if key not in graph.constants]
    )
    for key, port in graph.inputs.items():
        if key in arrays:
            arrays[key] = _in_declared_type(port, arrays[key])
    problem.graph = graph = at_sizes_of(graph, arrays)
    for key, array in arrays.items():
        if key in graph.scalars:
            problem.given[key] = array.item() if array.size == 1 else array
            continue
        port = graph.inputs[key]
        binder.check_contents(
            binder.Parameter(key, port.shape, (), port.dtype, 1), adapters.read(key, array)[1]
        )
        _check_shared_elements(port, array)
        problem.given[key] = array
    return problem


def _in_declared_type(port: Port, array: NumPyArray) -> NumPyArray:
    """NumPy saves float64 unless told otherwise, so that is rounded to a narrower float type."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype != np.float64 or port.dtype is FLOAT64 or not port.dtype.is_float:
        return array
    with np.errstate(over="ignore"):
        converted: NumPyArray = np.asarray(cast_array(array, port.dtype)).astype(port.dtype.numpy)
    largest = NARROW_FLOATS[port.dtype].largest if port.dtype.is_fp8 else np.inf
    if (lost := (np.isinf(converted) | (abs(array) > largest)) & np.isfinite(array)).any():
        raise UsageError(
            f"{port.name!r} holds {array[lost][0]}, which the declared {port.dtype} cannot hold."
            " Declare a wider type."
        )
    print(f"fuseplan: {port.name!r} is converted from float64 to {port.dtype}.", file=sys.stderr)
    return converted


def _check_shared_elements(port: Port, array: NumPyArray) -> None:
    """With a stride of 0, or windows that overlap, several elements are one in memory."""
    if not may_overlap_itself(port.shape, port.strides):
        return
    stored = laid_out(array, port.shape, port.strides, port.dtype)
    if (differs := (stored != array) & ((stored == stored) | (array == array))).any():
        at = tuple(map(int, np.argwhere(differs)[0]))
        raise UsageError(
            f"{port.name!r} is declared with strides {port.strides}, so that elements share"
            f" memory, but the file gives those different values: {array[at]} at {at}, and"
            f" {stored[at]}. Repeat the values, or declare other strides."
        )
