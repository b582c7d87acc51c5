"""What the two Hopper engines share: operands that the TMA can read, and the MMA instruction."""

import functools

from fuseplan.dtypes import DType
from fuseplan.engines.cuda.expressions import STORED_TYPES
from fuseplan.fusion.problems import Access, Contraction, Problem
from fuseplan.layout import Shape, Strides, collapse, dense_strides, round_up
from fuseplan.runtime.steps import Address, Target, TensorMap

ROW_BYTES = 128
OVERHEAD = 1024 + 512  # bytes of shared memory: for aligning the tiles, and for barriers
MAP_LIMIT = 2**31 - 256  # on any one size; coordinates are 32-bit, and a tile may overhang


def threads(consumers: int) -> int:
    """A warpgroup for each, and the producer."""
    return 128 * consumers + (128 if consumers > 1 else 32)


def objection(problem: Problem, target: Target) -> str | None:
    """Why neither engine can take a problem, if so."""
    if not isinstance(problem, Contraction):
        return "it takes contractions only"
    if target.arch != "sm_90":
        return f"it needs sm_90, and the target is {target.arch}"
    if max(problem.m, problem.n, problem.k, *problem.operand("a")[1]) >= MAP_LIMIT:
        return "a size is too large for a tensor map"
    return None


def is_mappable(access: Access, shape: Shape, run: int, may_repeat: int = 0) -> bool:
    """Whether the TMA can read an operand in runs along this axis. Only its first `may_repeat`
    axes may be broadcast."""
    unit = 16 // access.dtype.size
    is_aligned = access.base_alignment >= 16 and access.offset % unit == 0
    if not is_aligned or (shape[run] > 1 and access.strides[run] != 1):
        return False
    return all(
        size == 1 or (step % unit == 0 and int(axis >= may_repeat) <= step < 2**38)
        for axis, (size, step) in enumerate(zip(shape, access.strides, strict=True))
        if axis != run % len(shape)
    )


def mappable_strides(access: Access, shape: Shape, run: int, may_repeat: int = 0) -> Strides:
    """The strides of a copy that the TMA can read. It never reads the gaps that align its runs."""
    run %= len(shape)
    sizes = [size if a >= may_repeat or access.strides[a] else 1 for a, size in enumerate(shape)]
    sizes[run] = round_up(sizes[run], 16 // access.dtype.size)
    strides = dense_strides(tuple(sizes), [*(a for a in range(len(shape)) if a != run), run])
    return tuple(step if size > 1 else 0 for size, step in zip(sizes, strides, strict=True))


def tensor_map(
    access: Access,
    axes: list[tuple[int, int]],
    box: tuple[int, ...],
    corners: tuple[tuple[int, int, int], ...] = (),
) -> TensorMap:
    """`axes` are (size, stride) from the innermost. One that is never stepped along has size 1."""
    sizes = (axes[0][0], *(size if stride else 1 for size, stride in axes[1:]))
    width = access.dtype.size
    strides = tuple(width * stride if size > 1 and stride else 16 for size, stride in axes[1:])
    address = Address(access.buffer, width * access.offset)
    return TensorMap(address, width, sizes, strides, box, corners)


def filter_taps(problem: Contraction) -> tuple[int, int] | None:
    """A filter's taps as one axis, (size, stride), if they make one."""
    strides = problem.b.strides[len(problem.batch) + 1 : -1]
    sizes, (steps,) = collapse(tuple(w.taps for w in problem.windows), [strides])
    return None if len(sizes) > 1 else (sizes[0], steps[0]) if sizes else (1, 0)


def convolution_copies(problem: Contraction, filter_runs: tuple[int, ...]) -> dict[str, Strides]:
    """The copies that a convolution needs: channels last, and a filter that runs along one of
    these axes."""
    copies, rank = {}, len(problem.batch)
    if not is_mappable(*problem.operand("a"), -1, rank):
        copies["a"] = mappable_strides(*problem.operand("a"), -1, rank)
    if not filter_taps(problem) or not any(
        is_mappable(*problem.operand("b"), run, rank) for run in filter_runs
    ):
        copies["b"] = mappable_strides(*problem.operand("b"), -1, rank)
    return copies


@functools.cache
def wgmma(
    dtype: DType,
    n: int,
    a_k_major: bool = True,
    b_k_major: bool = True,
    b_dtype: DType | None = None,
) -> str:
    """The wgmma with an M of 64 and this N. It lists each register, so it has to be generated."""
    types = ".".join("tf32" if x.size == 4 else STORED_TYPES[x] for x in (dtype, b_dtype or dtype))
    count, shape = n // 2, f"m64n{n}k{32 // dtype.size}"
    registers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(accum[{i}])' for i in range(count))
    transposes = f", {int(not a_k_major)}, {int(not b_k_major)}" if dtype.is_half else ""
    return f"""// accum = a times b over 32 bytes of K, plus the old accum unless `add` is 0.
DEV void wgmma(float (&accum)[{count}], u64 a, u64 b, int add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"
               " wgmma.mma_async.sync.aligned.{shape}.f32.{types}"
               " {{{registers}}}, %{count}, %{count + 1}, add, 1, 1{transposes}; }}"
               : {operands}
               : "l"(a), "l"(b), "r"(add));
}}
"""


@functools.cache
def wgmma_from_registers(dtype: DType, n: int, b_k_major: bool) -> str:
    """The same with `a` in registers. Beside a `b` of FP8, that is e4m3."""
    count, stored = n // 2, STORED_TYPES[dtype]
    form = f"k32.f32.e4m3.{stored}" if dtype.is_fp8 else f"k16.f32.{stored}.{stored}"
    registers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(accum[{i}])' for i in range(count))
    a = ", ".join(f"%{count + i}" for i in range(4))
    transposes = f", {int(not b_k_major)}" if dtype.is_half else ""
    return f"""// accum = a times b over 32 bytes of K, plus the old accum unless `add` is 0.
DEV void wgmma(float (&accum)[{count}], const u32 (&a)[4], u64 b, int add = 1) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 5}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{n}{form}"
               " {{{registers}}}, {{{a}}}, %{count + 4}, add, 1, 1{transposes}; }}"
               : {operands}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}}
"""


def wgmma_cycles(n: int) -> float:
    """Of one such wgmma. With an N below 64 it waits for shared memory."""
    return max(n / 2, 16 + n / 4)
