"""`fuseplan cache` and `fuseplan doctor`."""

import importlib.metadata
import platform
import tempfile
from collections.abc import Iterator

import fuseplan as fp
from fuseplan import extras, settings
from fuseplan.engines.contract import vendors_for
from fuseplan.planning import records
from fuseplan.runtime import binaries, devices
from fuseplan.runtime.devices import CPU, Device

FOLDERS = (binaries.folder, records.folder)
OPTIONAL = {  # by the name to import
    "torch": ("PyTorch tensors", "torch"),
    "cupy": ("CuPy arrays", "cupy-cuda13x (or cupy-cuda12x, to match the CUDA extra)"),
    "jax": ("JAX arrays", "jax"),
    "safetensors": (".safetensors files", "safetensors"),
}


def cache(action: str) -> None:
    if action == "clear":
        for folder in FOLDERS:
            folder.prune(0)
    _print(_cache())
    if action == "clear" and any(folder.entries() for folder in FOLDERS):
        raise fp.Error(
            f"some entries of {settings.cache_dir()} could not be deleted. Check its rights."
        )


def doctor() -> None:
    _print(iter([("fuseplan", f"{fp.__version__} on Python {platform.python_version()}")]))
    for section in (_devices, _compilers, _vendors, _libraries, _conflicts, _cache):
        _print(section())


def _print(rows: Iterator[tuple[str, str]]) -> None:
    for subject, finding in rows:
        print(f"{subject:12} {finding}")


def _devices() -> Iterator[tuple[str, str]]:
    from fuseplan.engines.cpu.machine import machine_of

    host = devices.target_of(CPU)
    yield (
        "cpu",
        f"{host.arch}, {host.cores} thread(s), {8 * machine_of(host).vector_bytes}-bit vectors",
    )
    if reason := devices.why_no_gpu():
        yield "cuda", f"missing: {reason}"
        return
    from fuseplan.runtime.cuda import driver

    for device in (Device("cuda", ordinal) for ordinal in range(driver.device_count())):
        try:
            gpu = devices.target_of(device)
            yield str(device), f"{devices.name_of(device)}, {gpu.arch}, {gpu.cores} multiprocessors"
        except fp.DeviceError as error:
            yield str(device), f"unusable: {error}"


def _compilers() -> Iterator[tuple[str, str]]:
    import llvmlite.binding as llvm

    from fuseplan.runtime.cuda import compiler

    yield "LLVM", ".".join(map(str, llvm.llvm_version_info))
    try:
        yield "NVRTC", ".".join(map(str, compiler.version()))
    except fp.DeviceError as error:
        yield "NVRTC", f"missing: {error}"


def _vendors() -> Iterator[tuple[str, str]]:
    for vendor in vendors_for("cuda"):
        try:
            yield vendor.name, vendor.version()
        except fp.DeviceError as error:
            yield vendor.name, f"unusable, and needed only for its engines: {error}"


def _libraries() -> Iterator[tuple[str, str]]:
    installed = importlib.metadata.packages_distributions()
    for module, (purpose, package) in OPTIONAL.items():
        if module in installed:
            yield module, importlib.metadata.version(installed[module][0])
        else:
            yield module, f"missing, and needed only for {purpose}: pip install {package}"


def _conflicts() -> Iterator[tuple[str, str]]:
    """Both builds of cuDNN install the same files, so the later one replaces the other's."""
    names = {
        each.name.replace("_", "-") for each in importlib.metadata.distributions() if each.name
    }
    if {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= names:
        kept = extras.of_pytorch() or "cu13"
        other = "cu12" if kept == "cu13" else "cu13"
        repair = f"pip uninstall nvidia-cudnn-{other}, then reinstall nvidia-cudnn-{kept}"
        yield "conflict", f"cuDNN is installed for both CUDA 12 and 13, in the same files: {repair}"


def _cache() -> Iterator[tuple[str, str]]:
    path = settings.cache_dir()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        yield "cache", str(path)
    except OSError as error:
        yield "cache", f"{path} is not writable ({error.strerror}): set FUSEPLAN_CACHE_DIR"
    for folder in FOLDERS:
        sizes = [status.st_size for _, status in folder.entries()]
        used = f"{sum(sizes) / 2**20:.1f} of at most {folder.limit >> 20} MiB"
        yield folder.name, f"{len(sizes)} entries, {used}"
