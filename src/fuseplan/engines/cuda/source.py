"""Puts a launch together: constants, the argument structure, the program and the kernel's files."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from fuseplan.engines import programs
from fuseplan.engines.cuda.expressions import STORED_TYPES, TYPES
from fuseplan.engines.cuda.structs import Struct, StructLayout
from fuseplan.engines.programs import Mode, address_of
from fuseplan.fusion.problems import POSITION, Access, Body
from fuseplan.layout import Shape, reach
from fuseplan.runtime.steps import Argument, Step, by_source

# Kernels index with 32 bits below this. The margin covers tiles that hang over an edge.
NARROW_LIMIT = 2**31 - 2**27

BLOCK_RESERVE = 1024  # bytes of shared memory that the hardware takes for each block

ALONE = "alone.cuh"
MOST_ARGUMENTS = 500  # words, which every driver passes to a kernel
NOTES = frozenset({"runtime_compilation", "graph_capture"})


def fast_divmod(size: int) -> Struct:
    """A divisor, with the multiplier and shift that divide any number below 2^31 by it."""
    shift = (size - 1).bit_length()
    multiplier = -(-(1 << 31 + shift) // size)
    return Struct("FastDivmod", divisor=[size], multiplier=[multiplier], shift=[shift])


def cluster_dims(blocks: int) -> str:
    """Defines the attribute of a kernel whose clusters have so many blocks."""
    return f"#define CLUSTER_DIMS {f'__cluster_dims__({blocks})' if blocks > 1 else ''}\n"


def mode_of(access: Access, axis: int, width: int) -> Mode:
    """How an operand can be moved in vectors of `width` elements along an axis."""
    if not access.strides[axis]:
        return Mode.BROADCAST
    is_aligned = access.run_alignment(axis) >= min(16, width * access.dtype.size)
    return Mode.CONTIGUOUS if is_aligned else Mode.STRIDED


def widest_vector(body: Body, axis: int) -> int:
    """The elements in 16 bytes of the widest floats that move along an axis, or of any type."""
    moving = [a.dtype for a in body.accesses if a.strides[axis] and a.buffer != POSITION]
    floats = [dtype for dtype in moving if dtype.is_float]
    return min(8, 16 // max((dtype.size for dtype in floats or moving), default=4))


class Launch:
    """Collects a kernel's constants and its arguments, in the order of its Params structure."""

    def __init__(self, **constants: int | Sequence[int]) -> None:
        self.constants = constants
        self._fields: list[str] = []
        self._params = Struct("Params")
        self._extents: list[int] = []

    def field(self, type: str, name: str, value: Argument | Struct) -> None:
        self._fields.append(f"{type} {name}")
        self._params.add(name, [value])

    def array(self, type: str, name: str, items: Sequence[Argument | Struct]) -> None:
        self._fields.append(f"{type} {name}[{len(items)}]")
        self._params.add(name, items)

    def covers(self, *extents: int) -> None:
        """Note sizes or offsets that the kernel's index type must hold."""
        self._extents += extents

    def numbers(self, **values: int | Sequence[int]) -> None:
        for name, value in values.items():
            if isinstance(value, Sequence):
                self.array("i64", name, value or [0])
                self.covers(*value)
            else:
                self.field("i64", name, value)
                self.covers(value)

    def divisors(self, **values: int | Sequence[int]) -> None:
        for name, value in values.items():
            if isinstance(value, Sequence):
                self.array("FastDivmod", name, [fast_divmod(size) for size in value or [1]])
                self.covers(*value)
            else:
                self.field("FastDivmod", name, fast_divmod(value))
                self.covers(value)

    def body(self, body: Body, space: Shape, modes: Sequence[Mode]) -> None:
        """The operands that `evaluate` refers to."""
        self.constants["RANK"] = len(space)
        self.operands(body, space, modes)

    def operands(self, body: Body, space: Shape, modes: Sequence[Mode], prefix: str = "") -> None:
        names = [f"in{i}" for i in range(len(body.inputs))]
        names += [f"out{i}" for i in range(len(body.outputs))]
        for name, access, mode in zip(names, body.accesses, modes, strict=True):
            self.operand(prefix + name, access, space, mode)
        for step in body.program.instructions if body.scalars else ():
            if step.op == "scalar":
                word = programs.scalar_argument(body.scalars[step.value])
                self.field(TYPES[programs.word_type(step)], f"{prefix}scalar{step.value}", word)

    def operand(
        self, name: str, access: Access, space: Shape, mode: Mode = Mode.STRIDED, stored: str = ""
    ) -> None:
        struct = self._operand(access, space, mode, stored)
        self.field(struct.name, name, struct)

    def alike(self, name: str, accesses: Sequence[Access], space: Shape) -> None:
        """An array of operands, which differ only in where they start."""
        structs = [self._operand(access, space, Mode.STRIDED) for access in accesses]
        self.array(structs[0].name, name, structs)

    def _operand(self, access: Access, space: Shape, mode: Mode, stored: str = "") -> Struct:
        stored = stored or ("position" if access.buffer == POSITION else STORED_TYPES[access.dtype])
        moves = sum(1 << axis for axis, stride in enumerate(access.strides) if stride)
        self.covers(*reach(space, access.strides))
        if access.buffer == POSITION:  # its values are computed as offsets are
            self.covers(*(access.offset + end for end in reach(space, access.strides)))
        type = f"Operand<{stored}, {mode}, {moves:#b}, {len(space)}>"
        return Struct(type, base=[address_of(access)], strides=access.strides)

    def step(
        self, engine: str, parts: tuple[str, ...], blocks: int, threads: int, shared_memory: int = 0
    ) -> Step:
        """`parts` are file names and generated code, with "Params" where that structure goes."""
        self.covers(blocks * threads)
        constants = tuple(
            (name, tuple(map(int, value)) if isinstance(value, Sequence) else int(value))
            for name, value in self.constants.items()
        )
        is_wide = not all(
            -NARROW_LIMIT < extent < NARROW_LIMIT for extent in dict.fromkeys(self._extents)
        )
        source = _source(is_wide, constants, tuple(self._fields), self._params.layouts(), parts)
        return Step(engine, source, tuple(self._params.arguments), blocks, threads, shared_memory)


def bundled(steps: Sequence[Step]) -> list[Step]:
    """Independent steps that end in ALONE, in as few launches as their arguments fit in."""
    found = []
    for source, alike in by_source(steps).items():
        count = MOST_ARGUMENTS // (len(alike[0].arguments) + 1)
        if count < 2 or len(alike) < 2:
            found += alike
            continue
        entry = f"constexpr int PARTS = {count};\n{_file('bundle.cuh')}"
        for start in range(0, len(alike), count):
            parts = alike[start : start + count]
            parts += [parts[-1]._replace(blocks=0)] * (count - len(parts))
            ends = [*itertools.accumulate(part.blocks for part in parts)]
            arguments = (*ends, *(word for part in parts for word in part.arguments))
            whole = source.removesuffix(_file(ALONE)) + entry
            found.append(parts[0]._replace(source=whole, arguments=arguments, blocks=ends[-1]))
    return found


@functools.cache
def _file(name: str) -> str:
    return (Path(__file__).parent / "kernels" / name).read_text()


@functools.lru_cache(1024)
def _source(
    is_wide: bool,
    constants: tuple[tuple[str, int | tuple[int, ...]], ...],
    fields: tuple[str, ...],
    layouts: tuple[StructLayout, ...],
    parts: tuple[str, ...],
) -> str:
    lines = [f"using Index = {'i64' if is_wide else 'int'};"]
    for name, value in constants:
        if isinstance(value, int):
            lines.append(f"constexpr int {name} = {int(value)};")
        else:
            lines.append(f"constexpr i64 {name}[] = {{{', '.join(map(str, value))}}};")
    params = "".join(["struct Params {\n", *(f"  {field};\n" for field in fields), "};\n"])
    params += "".join(f"{line}\n" for layout in layouts for line in layout.assertions())
    texts = (
        params if part == "Params" else _file(part) if part.endswith(".cuh") else part
        for part in parts
    )
    return "\n".join([_file("scalar.cuh"), "\n".join(lines) + "\n", _file("memory.cuh"), *texts])
