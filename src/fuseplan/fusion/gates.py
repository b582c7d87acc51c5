"""A gate, such as `silu(x @ a) * (x @ b)`, as one matmul with two accumulators.

It is written as two products, or as one whose columns are then cut in two.
"""

import itertools
import math
from collections.abc import Container

from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.problems import Access, Body, Contraction, Pointwise, Problem, Scale
from fuseplan.fusion.terms import Term, Terms, body_of, results_of, stores_of
from fuseplan.layout import restride


def may_be_half(problem: Contraction) -> bool:
    is_narrow = problem.a.dtype.is_half or problem.a.dtype.is_fp8
    has_more = problem.windows or problem.further
    sums_rows = problem.ends is not None and problem.ends.axis == "k"
    return is_narrow and not (has_more or sums_rows or problem.is_matrix_vector)


def are_alike(first: Contraction, then: Contraction) -> bool:
    """Whether they differ only in where their `b` and its scales lie."""

    def key(problem: Contraction) -> object:
        kinds = [(x.access.dtype, x.rows, x.depth, x.access.strides) for x in problem.scales]
        b = problem.b.dtype, problem.b.strides
        return problem.a, problem.scales[:1], problem.ends, problem.picks, b, kinds

    return key(first) == key(then)


def in_turn(first: Alternative, then: Alternative) -> Alternative:
    """The second has the first one's temporaries after it."""
    before = (*first.before, first.main, *first.after, *then.before)
    sizes = itertools.zip_longest(first.temporaries, then.temporaries, fillvalue=0)
    return then._replace(before=before, temporaries=tuple(map(max, sizes)))


def of_halves(product: Contraction, work: Problem, unused: Container[int]) -> Contraction | None:
    """If the work pairs each column of the product's left half with one of its right, or each even
    column with the next."""
    stored, *others = product.body.outputs
    if others or not isinstance(work, Pointwise) or "scatter" in work.features or product.n % 2:
        return None
    if any(isinstance(x, Access) and x.buffer == stored.buffer for x in work.body.scalars):
        return None  # it gathers from the product
    half = product._replace(columns=product.n // 2, origin=None)
    body = _over_result(work, half)
    if body is None:
        return None
    for starts, step in (((0, half.n), 1), ((0, 1), 2)):
        halves = [_columns(stored, -1, start, step) for start in starts]
        if {x for x in body.inputs if x.buffer == stored.buffer} == {*halves}:
            return _joined(half, body, starts, step, unused)
    return None


def _over_result(work: Pointwise, product: Contraction) -> Body | None:
    """The work's body over a product's axes, if it has as many elements."""
    shared = len(product.batch) if product.ends else 0
    shape, accesses = product.shape[shared:], []
    if math.prod(work.shape) != math.prod(shape):
        return None
    for access in work.body.accesses:
        strides = restride(work.shape, access.strides, shape)
        if strides is None:
            return None
        accesses.append(access.moved((0,) * shared + strides))
    return work.body.with_accesses(accesses)


def _columns(access: Access, axis: int, start: int, step: int) -> Access:
    strides = list(access.strides)
    strides[axis] *= step
    return access.moved(strides, by=start * access.strides[axis])


def _joined(
    half: Contraction, work: Body, starts: tuple[int, int], step: int, unused: Container[int]
) -> Contraction | None:
    scales = list(half.scales[:1])
    for scale, start in itertools.product(half.scales[1:], starts):
        if start % scale.rows:
            return None
        access = _columns(scale.access, -2, start // scale.rows, step)
        scales.append(Scale(access, scale.rows, scale.depth))

    terms = Terms()

    def result(number: int) -> tuple[Access, Term]:
        def numbered(term: Term) -> Term:
            is_sum = term.op == "accumulator"
            return terms.make(term.op, term.dtype, value=number or None) if is_sum else term

        body = half.body.remap(lambda access: _columns(access, -1, starts[number], step))
        return body.outputs[0], results_of(body, terms, numbered)[0]

    at_hand = dict(map(result, range(2)))
    stores = [(term, to) for to, term in at_hand.items() if to.buffer not in unused]
    stores += stores_of(work, terms, lambda x: at_hand.get(x.value, x) if x.op == "load" else x)
    first, second = (_columns(half.b, -2, start, step) for start in starts)
    return half._replace(
        b=first, further=((half.a, second),), scales=tuple(scales), body=body_of(stores)
    )
