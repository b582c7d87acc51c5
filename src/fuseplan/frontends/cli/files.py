"""The files that `fuseplan run` reads and writes."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fuseplan.dtypes import BFLOAT16
from fuseplan.frontends.cli.flags import UsageError
from fuseplan.frontends.cli.problems import Problem
from fuseplan.frontends.graph import at_sizes_of
from fuseplan.graph.graph import Graph
from fuseplan.runtime import binder
from fuseplan.runtime.arrays import adapters
from fuseplan.runtime.disk import read_whole, write_atomically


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


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise UsageError(
            "that format needs a library: pip install safetensors. Or use .npz."
        ) from None
    _ = BFLOAT16.numpy  # registers the type with NumPy
    return safetensors


def read_arrays(name: str) -> dict[str, np.ndarray[Any, Any]]:
    data = read_bytes(name)
    if is_safetensors(name):
        try:
            return dict(_safetensors().numpy.load_file(name))
        except (_safetensors().SafetensorError, KeyError, TypeError) as error:
            raise UsageError(
                f"{name} is not a safetensors file that can be read: {error}"
            ) from None
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            arrays = dict(archive)
    except (EOFError, OSError, TypeError, ValueError, zipfile.BadZipFile):
        raise UsageError(f"{name} is not an .npz archive of plain arrays.") from None
    # The format has no name for bfloat16, and keeps it as two opaque bytes.
    return {key: a.view(BFLOAT16.numpy) if a.dtype == "V2" else a for key, a in arrays.items()}


def write_arrays(name: str, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    compact = {key: np.array(array, order="C") for key, array in arrays.items()}
    if is_safetensors(name):
        return write_bytes(name, _safetensors().numpy.save(compact))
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
    problem.graph = graph = at_sizes_of(graph, arrays)
    for key, array in arrays.items():
        if key in graph.scalars:
            problem.given[key] = array.item() if array.size == 1 else array
            continue
        port = graph.inputs[key]
        binder.check_contents(
            binder.Parameter(key, port.shape, (), port.dtype, 1), adapters.read(key, array)[1]
        )
        problem.given[key] = array
    return problem
