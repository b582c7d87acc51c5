"""Other ways to state a problem, which engines may choose: in stages, or as another kind."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuseplan.dtypes import BOOL, DType
from fuseplan.fusion import describe
from fuseplan.fusion.factored import Factored, Irregular, alike, flat
from fuseplan.fusion.problems import (
    Access,
    Attention,
    Body,
    Bundle,
    Contraction,
    Pointwise,
    Problem,
    Reduction,
    Windowed,
)
from fuseplan.fusion.terms import Term, Terms, body_of, results_of, stores_of, tidy
from fuseplan.layout import dense_strides, restride, round_up


class Stages(NamedTuple):
    """Each split of a long sum stores its own result; a reduction then joins them in order."""

    first: Body  # its strides have one more axis, the splits, in front
    second: Reduction
    workspace: int


def _behind(body: Body, axes: int = 1) -> Body:
    return body.remap(lambda access: access.moved((0,) * axes + access.strides))


def _with_accumulators(body: Body, terms: Terms, *totals: Term) -> Body:
    def replaced(term: Term) -> Term:
        return totals[term.value or 0] if term.op == "accumulator" else term

    return body_of(stores_of(body, terms, replaced))


def after_load(body: Body, accumulators: Access) -> Body:
    """An epilogue that reads its accumulators from memory."""
    terms = Terms()
    return _with_accumulators(body, terms, terms.load(accumulators))


def split_contraction(
    problem: Contraction, splits: int, workspace: int, order: Sequence[int] | None = None
) -> Stages:
    """`order` lays out each split's partial sums, by the axes of the problem's shape."""
    terms, dtype = Terms(), problem.accumulator
    shape = (splits, *problem.shape)
    layout = None if order is None else (0, *(axis + 1 for axis in order))
    partial = tidy(Access(workspace, dtype, 0, dense_strides(shape, layout)), shape)
    first = body_of([(terms.make("accumulator", dtype), partial)])
    total = terms.make("reduce", dtype, (terms.load(partial),), "sum")
    second = describe.reduction(
        shape, (0,), _with_accumulators(_behind(problem.body), terms, total)
    )
    return Stages(first, second, math.prod(shape) * dtype.size)


def split_attention(problem: Attention, splits: int, workspace: int) -> tuple[Attention, Reduction]:
    """Each split streams its own stretch. The body of the first has the splits as its first axis,
    and its lse has them in front of the batch."""
    terms, dtype, shape = Terms(), problem.dtype.compute, (splits, *problem.shape)
    count, size = len(problem.results), math.prod(shape)
    partials = [
        tidy(Access(workspace, dtype, n * size, dense_strides(shape)), shape) for n in range(count)
    ]
    sums = (terms.make("accumulator", dtype, value=n or None) for n in range(count))
    first = replace(problem, body=body_of([*zip(sums, partials, strict=True)]), is_strict=False)

    def applied(op: str, *args: Term) -> Term:
        types = tuple(arg.dtype for arg in args)
        return terms.make(op, BOOL if op == "equal" else dtype, args, (), types)

    def folded(combiner: str, term: Term) -> Term:
        return terms.make("reduce", dtype, (term,), combiner)

    def unless(a: Term, b: float, otherwise: Term) -> Term:
        """0 where a is b, as in a row that sees no key."""
        is_empty, zero = applied("equal", a, terms.number(b, dtype)), terms.number(0, dtype)
        return otherwise if problem.is_strict else applied("where", is_empty, zero, otherwise)

    totals, more = [folded("sum", terms.load(partial)) for partial in partials], []
    if problem.results == ("y",):
        rows = (splits * shape[1], *shape[2:4], 1)
        lse = tidy(Access(workspace, dtype, size, dense_strides(rows)), rows)
        first = first.with_operand("lse", lse)
        each = terms.load(tidy(lse.moved([shape[1] * lse.strides[0], *lse.strides]), shape))
        largest = folded("max", each)
        shift = unless(largest, -math.inf, largest)
        weight = applied("exp", applied("subtract", each, shift))
        total = folded("sum", weight)
        weighed = folded("sum", applied("multiply", weight, terms.load(partials[0])))
        totals = [unless(total, 0, applied("divide", weighed, total))]
        if problem.has("lse"):
            to = problem.operand("lse")[0]
            more = [(applied("add", shift, applied("log", total)), to.moved([0, *to.strides]))]
    stores = stores_of(_with_accumulators(_behind(problem.body), terms, *totals), terms)
    return first, describe.reduction(shape, (0,), body_of(stores + more))


def split_reduction(problem: Reduction, splits: int, workspace: int) -> Stages:
    """For a problem whose reductions do not depend on one another."""
    terms = Terms()
    kept, rank = (splits, *problem.kept), len(problem.kept) + 1
    # Splits lie side by side when the rows are few, so that the second stage reads runs too.
    order = (*range(1, rank), 0) if problem.along_rows else None
    strides = dense_strides(kept, order) + (0,) * len(problem.reduced)
    partials: list[tuple[Term, Access]] = []
    size = 0

    def partial(term: Term) -> Term:
        nonlocal size
        dtype = term.dtype.compute
        access = Access(workspace, dtype, size // dtype.size, strides)
        size += round_up(math.prod(kept) * dtype.size, 16)
        partials.append((term, access))
        return terms.load(access)

    def join(term: Term) -> Term:
        if term.op != "reduce":
            return term
        states = [term]
        if len(term.args) == 2:  # a position travels with the value that it belongs to
            value = term.args[0]
            states.insert(0, terms.make("reduce", value.dtype, (value,), term.value[3:]))
        return terms.make("reduce", term.dtype, tuple(map(partial, states)), term.value)

    stores = stores_of(_behind(problem.body), terms, join)
    first = body_of(partials + [(term, to) for term, to in stores if any(to.strides[rank:])])
    second = body_of([(term, to) for term, to in stores if not any(to.strides[rank:])])
    second = second.remap(lambda access: access.moved(access.strides[:rank]))
    return Stages(first, describe.reduction(kept, (0,), second), size)


def in_two_stages(problem: Reduction, splits: int, workspace: int) -> tuple[Reduction, Reduction]:
    """Both stages of `split_reduction`. The first one's first kept axis numbers the splits."""
    stages = split_reduction(problem, splits, workspace)
    return replace(problem, kept=(splits, *problem.kept), body=stages.first), stages.second


def as_reduction(problem: Problem) -> Reduction | None:
    """A reduction itself; or a product with a vector, which reads its matrix just once."""
    if not isinstance(problem, Contraction):
        return problem if isinstance(problem, Reduction) else None
    if not problem.is_matrix_vector:
        return None
    terms, space = Terms(), (*problem.shape, problem.channels)

    def element(operand: Access, name: str) -> Factored:
        """Of the space (batch..., M, N, K), `a` lacks N and `b` lacks M."""
        if prologue := problem.prologue(operand):
            term, axes = results_of(prologue.body, terms)[0], prologue.axes
        else:
            term, axes = terms.load(operand), tuple((n,) for n in problem.operand(name)[1])
        missing = len(space) - (2 if name == "a" else 3)
        own = Factored(terms, term, (*axes[:missing], (), *axes[missing:]))
        return own.spread(missing, space[missing])

    pairs = [(element(a, "a"), element(b, "b")) for a, b in problem.pairs]
    try:
        operands = alike([operand for pair in pairs for operand in pair])
    except Irregular:
        return None
    shape, reduced = flat(operands[0].axes), operands[0].places(len(space) - 1)
    totals = (
        _sum_of_products(terms, a.term, b.term, problem.accumulator)
        for a, b in zip(operands[::2], operands[1::2], strict=True)
    )
    body = problem.body.remap(lambda x: x.moved(restride(space, (*x.strides, 0), shape) or ()))
    return describe.reduction(shape, reduced, _with_accumulators(body, terms, *totals))


def _sum_of_products(terms: Terms, a: Term, b: Term, dtype: DType) -> Term:
    product = terms.make("multiply", dtype, (a, b), (), (dtype, dtype))
    return terms.make("reduce", dtype, (product,), "sum")


def as_pointwise(problem: Problem) -> Pointwise | Bundle | None:
    """Such work itself; or a sum of one product, as in a depthwise convolution of one tap."""
    if not isinstance(problem, Contraction):
        return problem if isinstance(problem, Pointwise | Bundle) else None
    if problem.windows or problem.k != 1:
        return None
    terms, dtype = Terms(), problem.accumulator
    a = terms.load(problem.a.moved([*problem.a.strides[:-1], 0]))
    b = terms.load(problem.b.moved([*problem.b.strides[:-2], 0, problem.b.strides[-2]]))
    product = terms.make("multiply", dtype, (a, b), (), (dtype, dtype))
    return describe.pointwise(problem.shape, _with_accumulators(problem.body, terms, product))


def as_windowed(problem: Contraction, body: Body) -> Windowed:
    """A convolution as a fold over taps alone, with each channel a point of its own.

    The body's strides run over the channels, then over the problem's shape.
    """
    terms, dtype = Terms(), problem.accumulator
    rank, count = len(problem.batch), len(problem.windows)
    still = (0,) * count
    *batch, image = problem.a.strides[: rank + 1]
    *spatial, channel = problem.a.strides[rank + 1 :]
    a = problem.a.moved([channel, *batch, image, *still, 0, *spatial])
    *batch, column = problem.b.strides[: rank + 1]
    *taps, channel = problem.b.strides[rank + 1 :]
    b = problem.b.moved([channel, *batch, 0, *still, column, *still, *taps])

    total = _sum_of_products(terms, terms.load(a), terms.load(b), dtype)
    sliding = dict(enumerate(problem.windows, rank + 2))
    shape = (problem.channels, *problem.shape)
    return describe.windowed(shape, sliding, False, _with_accumulators(body, terms, total))


class Depthwise(NamedTuple):
    window: Windowed
    then: Stages | None  # a filter gradient still has to sum over the images


def depthwise(problem: Contraction, workspace: int) -> Depthwise | None:
    """A convolution with one channel a group, or its filter gradient, for the window engines."""
    if not problem.windows or problem.columns > 4:
        return None
    if problem.channels == 1:
        return Depthwise(as_windowed(problem, _behind(problem.body)), None)
    if problem.images > 1 or not problem.batch:
        return None
    order = describe.outermost_first(range(len(problem.shape)), problem.a)
    stages = split_contraction(problem, problem.channels, workspace, order)
    return Depthwise(as_windowed(problem, stages.first), stages)
