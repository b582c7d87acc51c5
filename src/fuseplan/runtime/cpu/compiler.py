"""LLVM IR to object code, and object code into this process."""

import contextlib
import ctypes
import ctypes.util
import functools
import itertools
import weakref
from collections.abc import Mapping

import llvmlite.binding as llvm

from fuseplan.errors import DeviceError
from fuseplan.runtime.locks import setup_lock
from fuseplan.runtime.steps import Target

PIPELINE = "sroa, instcombine, simplifycfg, loop-rotate"  # part of each binary's cache key

# All that a kernel may call. The last five serve processors that lack the instruction.
MATH_FUNCTIONS = ("sin", "cos", "tan", "pow", "fmod", "floor", "ceil", "rint", "trunc", "fma")
LIBRARY_SYMBOLS = (
    *(name + suffix for name in (*MATH_FUNCTIONS, "sincos") for suffix in ("", "f")),
    "memcpy",
    "memmove",
    "memset",
)

_library_numbers = itertools.count()
_unused: list[llvm.ResourceTracker] = []


def host(threads: int) -> Target:
    with setup_lock:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on some systems
            features = ""
        name, triple = llvm.get_host_cpu_name(), llvm.get_process_triple()
    return Target("cpu", name, threads, triple=triple, features=features)


def identity(target: Target) -> str:
    return (
        f"LLVM {llvm.llvm_version_info} {PIPELINE} {target.triple} {target.arch} {target.features}"
    )


@functools.cache
def _start() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    _start()
    family = llvm.Target.from_triple(triple)
    return family.create_target_machine(cpu=cpu, features=features, reloc="pic", codemodel="small")


def compile_source(source: str, target: Target) -> bytes:
    """Freeing an object of llvmlite's takes its own lock, so that too is done under ours."""
    with setup_lock, contextlib.ExitStack() as owned:
        machine = _machine(target.triple, target.arch, target.features)
        own = owned.enter_context
        try:
            module = own(llvm.parse_assembly(source, own(llvm.create_context())))
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            module.verify()
        except RuntimeError as error:
            raise DeviceError(f"LLVM rejected a kernel: {error}") from None
        # The IR is vectorized and blocked already, so a few cheap passes are enough.
        passes = own(llvm.create_new_module_pass_manager())
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        tuning = own(llvm.create_pipeline_tuning_options(speed_level=2))
        passes.run(module, own(llvm.create_pass_builder(machine, tuning)))
        return bytes(machine.emit_object(module))


@functools.cache
def _linker() -> llvm.LLJIT:
    _start()
    # JITLink maps an object in one piece. The default linker maps code and constants apart, and
    # aborts the process if they land more than 2 GB from each other.
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    # Worker threads run its code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))
    return linker


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.cache
def _library_symbols() -> dict[str, int]:
    process = ctypes.CDLL(None)  # CPython itself links the C and math libraries
    return {name: address_of(process, name) for name in LIBRARY_SYMBOLS if hasattr(process, name)}


class Library(dict[str, int]):
    """The address of each export. Its code stays mapped while it lives."""


def link(
    code: bytes, exports: tuple[str, ...], imports: Mapping[str, int] | None = None
) -> Library:
    """Load object code with ORC, which refuses a missing symbol."""
    with setup_lock:
        while _unused:  # not where they were collected, which may be under any lock
            _unused.pop().close()
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or _library_symbols()).items():
            builder.import_symbol(name, address)
        try:
            tracker = builder.link(_linker(), f"fuseplan{next(_library_numbers)}")
        except RuntimeError as error:
            raise DeviceError(f"a CPU kernel could not be loaded: {error}") from None
    library = Library({name: tracker[name] for name in exports})
    weakref.finalize(library, _unused.append, tracker).atexit = False
    return library
