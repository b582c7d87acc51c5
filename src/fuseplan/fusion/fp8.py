"""The alternative in which FP8 operands are multiplied as they are, and their scales go on the
sums."""

import math

from fuseplan.dtypes import E8M0, FLOAT32, FLOAT64, INT64
from fuseplan.fusion.anchors import Computed
from fuseplan.fusion.problems import POSITION, Access, Contraction, Prologue, Scale
from fuseplan.fusion.terms import Term, Terms, results_of
from fuseplan.layout import Shape, restride


def as_stored(problem: Contraction) -> Contraction | None:
    """If each operand's prologue only widens FP8 values, and perhaps scales them."""
    if len(problem.prologues) < 2 or problem.accumulator is FLOAT64:
        return None
    direct, scales = problem._replace(prologues=()), []
    for name in "ab":
        operand, shape = problem.operand(name)
        prologue = problem.prologue(operand)
        factors = prologue and _factors(results_of(prologue.body, Terms())[0])
        if not prologue or not factors:
            return None
        strides = restride(prologue.factors, factors[0].strides, shape)
        scale = _scale(problem, name, prologue, factors[1]) if factors[1:] else _one(problem)
        if strides is None or scale is None:
            return None
        direct = direct.with_operand(name, factors[0].moved(strides))
        scales.append(scale)
    return direct._replace(scales=() if scales == [_one(problem)] * 2 else tuple(scales))


def unwidened_access(computed: Computed) -> Access | None:
    """Of an operand that is FP8 values with no scale."""
    factors = _factors(computed.term)
    strides = len(factors) == 1 and restride(computed.factors, factors[0].strides, computed.shape)
    return factors[0].moved(strides) if strides else None


def _unwidened(term: Term) -> Term:
    """Without conversions that change no value, or that may be left out."""
    if term.op not in ("retype", "cast") or not term.dtype.is_float or term.dtype.is_fp8:
        return term
    source = _unwidened(term.args[0])
    is_exact = term.dtype is FLOAT32 or (source.op == "load" and _holds_values(source))
    return source if term.op == "retype" or is_exact else term


def _holds_values(load: Term) -> bool:
    return load.dtype.is_fp8 and load.dtype is not E8M0


def _factors(root: Term) -> list[Access]:
    """The values, and their scales if any; or nothing."""
    root = _unwidened(root)
    terms = [*map(_unwidened, root.args)] if root.op == "multiply" else [root]
    values, *scales = sorted(terms, key=lambda term: not _holds_values(term))
    is_plain = all(x.op == "load" and x.dtype.is_float and x.dtype is not FLOAT64 for x in terms)
    return [x.value for x in (values, *scales)] if is_plain and _holds_values(values) else []


def _one(problem: Contraction) -> Scale:
    return Scale(Access(POSITION, INT64, 1, (0,) * (len(problem.batch) + 2)), 1, 1)


def _block(factors: Shape, strides: Shape) -> tuple[int, int] | None:
    """Along one axis: the step from one scale to the next, and the elements that each is for."""
    if any(strides[1:]):
        return None
    return (strides[0], math.prod(factors[1:])) if any(strides) else (0, 1)


def _scale(problem: Contraction, name: str, prologue: Prologue, access: Access) -> Scale | None:
    steps = iter(access.strides)
    found = [_block(factors, tuple(next(steps) for _ in factors)) for factors in prologue.axes]
    blocks, rank = [block for block in found if block], len(problem.batch)
    if len(blocks) < len(found) or any(size != 1 for _, size in blocks[:rank]):
        return None
    (down, rows), *along_k = blocks[rank:]
    if problem.windows and any(step for step, _ in along_k):
        return None
    rows *= problem.m // problem.images if name == "a" else 1
    across, depth = along_k[-1]
    return Scale(access.moved([*(step for step, _ in blocks[:rank]), down, across]), rows, depth)
