"""Expands a program's instructions into scalar expressions, and orders those of a reduction."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from fuseplan.dtypes import E4M3, E5M2, FLOAT32, FLOAT64, INT8, INT64, UINT8, DType
from fuseplan.fusion.problems import (
    POSITION,
    Access,
    Body,
    Given,
    Instruction,
    Program,
    Reduction,
    Windowed,
)
from fuseplan.graph.ops.declare import POINTWISE_OPS
from fuseplan.runtime.steps import Address, Argument, Scalar
from fuseplan.scalar import casts
from fuseplan.scalar.combiners import COMBINERS, State
from fuseplan.scalar.expr import Expr, constant, convert

FEATURES = frozenset({"gather"})  # of every engine whose program is generated from these
EXACT = (INT8, UINT8, E4M3, E5M2)  # in both 16-bit floats


class Mode(StrEnum):
    """How an operand moves along the axis that a kernel vectorizes."""

    BROADCAST = "BROADCAST"
    CONTIGUOUS = "CONTIGUOUS"
    STRIDED = "STRIDED"
    TRANSPOSED = "TRANSPOSED"  # strided, but contiguous along the axis before it
    PAIRED = "PAIRED"  # contiguous, and aligned to two elements only
    UNALIGNED = "UNALIGNED"  # contiguous
    LARGEST = "LARGEST"  # see `Contraction.has_amax`
    STAGED = "STAGED"  # contiguous, and the kernel brings it into shared memory beforehand


def number(step: Instruction) -> Expr:
    text = {"True": "1", "False": "0"}.get(step.value, str(step.value))
    return constant(float(text) if step.dtype.is_float else int(text), step.dtype.compute)


def word_type(step: Instruction) -> DType:
    """How a run-time scalar travels."""
    return FLOAT64 if step.dtype.is_float else INT64


def address_of(access: Access) -> Argument:
    """As a kernel takes it. A position has none, and passes its first value."""
    if access.buffer == POSITION:
        return access.offset
    return Address(access.buffer, access.offset * access.dtype.size)


def scalar_argument(source: int | Given | Access) -> Argument:
    if isinstance(source, Access):
        return address_of(source)
    return source.value if isinstance(source, Given) else Scalar(source)


def formula(
    step: Instruction, args: Sequence[Expr], approximate: bool, goal: DType | None = None
) -> Expr:
    """A pointwise instruction's value, in its compute type. A float32 one may have a `goal`."""
    if step.op in ("cast", "retype") and step.dtype.is_half and step.operand_types[0] in EXACT:
        return convert(args[0], step.dtype.compute)
    goal = goal if step.dtype is FLOAT32 else None
    goal = step.dtype if approximate and step.dtype.is_half else goal
    operands = [
        replace(convert(arg, dtype.compute), goal=goal)
        for arg, dtype in zip(args, step.operand_types, strict=True)
    ]
    lower = POINTWISE_OPS[step.op].lower
    assert lower is not None
    return casts.wrap(lower(*operands, **dict(step.value)), step.dtype)


def needed(program: Program, roots: Sequence[int]) -> list[int]:
    """These instructions and all that they depend on, in order."""
    found = set(roots)
    for index in reversed(range(len(program.instructions))):
        found.update(program.instructions[index].args if index in found else ())
    return sorted(found)


def identity(program: Program, index: int) -> State:
    """The state that a "reduce" instruction starts from."""
    step = program.instructions[index]
    return COMBINERS[step.value].identity(program.instructions[step.args[0]].dtype.compute)


def combine(program: Program, index: int, a: Sequence[Expr], b: Sequence[Expr]) -> State:
    return COMBINERS[program.instructions[index].value].combine(tuple(a), tuple(b))


class Sweep(NamedTuple):
    """One pass along a row, or over a window's taps. Entries number instructions."""

    before: tuple[int, ...]  # outer values that become known before it
    inner: tuple[int, ...]  # computed at each element
    folds: tuple[int, ...]
    stores: tuple[int, ...]  # outputs written at each element


class Sweeps(NamedTuple):
    sweeps: tuple[Sweep, ...]
    after: tuple[int, ...]  # outer values that need the last sweep
    stores: tuple[int, ...]  # outputs written once a row

    @property
    def holds_no_size(self) -> bool:
        """So `symbolic.evaluated` and its like need not go through it."""
        return True


def row_sweeps(problem: Reduction) -> Sweeps:
    return _sweeps_beyond(problem.body, len(problem.kept))


def window_sweeps(problem: Windowed) -> Sweeps:
    return _sweeps_beyond(problem.body, len(problem.shape))


def _sweeps_beyond(body: Body, outer_axes: int) -> Sweeps:
    inputs, outputs = (
        tuple(any(access.strides[outer_axes:]) for access in accesses)
        for accesses in (body.inputs, body.outputs)
    )
    return _sweeps(body.program, inputs, outputs)


@functools.lru_cache(256)
def _sweeps(
    program: Program, inner_inputs: Sequence[bool], inner_outputs: Sequence[bool]
) -> Sweeps:
    """The fewest passes that compute a program. "Outer" values are the same all along a row."""
    steps = program.instructions
    is_inner: list[bool] = []
    stage: list[int] = []  # the sweeps that must have ended first
    for step in steps:
        varies = (
            inner_inputs[step.value] if step.op == "load" else any(is_inner[a] for a in step.args)
        )
        is_inner.append(varies and step.op != "reduce")
        stage.append(max((stage[arg] for arg in step.args), default=0) + (step.op == "reduce"))

    def outer(at: int) -> tuple[int, ...]:
        ready = (i for i in range(len(steps)) if stage[i] == at and not is_inner[i])
        return tuple(i for i in ready if steps[i].op != "reduce")

    def inner(roots: Iterable[int]) -> tuple[int, ...]:
        needed = set(roots)
        for index in reversed(range(len(steps))):
            if index in needed and is_inner[index]:
                needed.update(steps[index].args)
        return tuple(sorted(index for index in needed if is_inner[index]))

    # Elements are written in the last sweep only, so that an output may be an input's array.
    written = tuple(k for k, varies in enumerate(inner_outputs) if varies)
    count = max([*stage, *(stage[program.results[k]] + 1 for k in written)])
    found = []
    for at in range(count):
        folds = tuple(i for i, s in enumerate(steps) if s.op == "reduce" and stage[i] == at + 1)
        stores = written if at == count - 1 else ()
        roots = [arg for i in folds for arg in steps[i].args] + [program.results[k] for k in stores]
        found.append(Sweep(outer(at), inner(roots), folds, stores))
    once = tuple(k for k, varies in enumerate(inner_outputs) if not varies)
    return Sweeps(tuple(found), outer(count), once)


def summed_factors(program: Program, sweep: Sweep) -> tuple[int, ...]:
    """The two factors, if all that a sweep folds is a sum of float products. Each such step can
    be one fused multiply-add."""
    steps = program.instructions
    if len(sweep.folds) != 1 or steps[sweep.folds[0]].value != "sum":
        return ()
    (index,) = steps[sweep.folds[0]].args
    term = steps[index]
    is_product = term.op == "multiply" and term.dtype.is_float and index in sweep.inner
    is_uniform = all(steps[arg].dtype.compute is term.dtype.compute for arg in term.args)
    return term.args if is_product and is_uniform else ()


COSTLY_OPS = frozenset(
    {"exp", "expm1", "log", "log1p", "erf", "pow", "tanh", "sigmoid", "silu", "gelu"}
)


def reusing(program: Program, plan: Sweeps) -> tuple[Sweeps, frozenset[int]]:
    """Sweeps that take each costly inner value from the sweep that first computed it, and the
    values that must be kept for that."""
    steps, sweeps = program.instructions, []
    computed: set[int] = set()
    kept: set[int] = set()
    for sweep in plan.sweeps:
        needed = {arg for index in sweep.folds for arg in steps[index].args}
        needed |= {program.results[output] for output in sweep.stores}
        for index in reversed(sweep.inner):
            if index in needed and index in computed and steps[index].op in COSTLY_OPS:
                kept.add(index)
            elif index in needed:
                needed.update(steps[index].args)
        sweeps.append(sweep._replace(inner=tuple(i for i in sweep.inner if i in needed)))
        computed.update(sweeps[-1].inner)
    return plan._replace(sweeps=tuple(sweeps)), frozenset(kept)


def can_split(plan: Sweeps) -> bool:
    """Whether a row can be reduced in splits: there is one sweep, and something comes of it."""
    return len(plan.sweeps) == 1 and bool(plan.sweeps[0].folds) and bool(plan.stores)
