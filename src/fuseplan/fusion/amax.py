"""The largest magnitude of a contraction's result, as FP8's scaling needs, in its epilogue."""

from collections.abc import Container

from fuseplan.dtypes import FLOAT32, FLOAT64, DType
from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.problems import (
    AMAX_SLOTS,
    Access,
    Contraction,
    Pointwise,
    Reduction,
    distinct_bytes,
    temporary,
)
from fuseplan.fusion.terms import Term, Terms, body_of, stores_of, walk
from fuseplan.layout import Shape, reach

APART = 32  # elements from one slot to the next, so that each has a cache line


def in_epilogue(
    product: Contraction, then: Reduction, unused: Container[int]
) -> Alternative | None:
    """If `then` takes the largest of all that one of the product's outputs makes of each element.
    It is left with the largest of the slots."""
    if then.rows != 1 or then.features:
        return None
    terms, space = Terms(), then.kept + then.reduced
    stores, finishing = stores_of(product.body, terms), stores_of(then.body, terms)
    folds = [term for term in walk(term for term, _ in finishing) if term.op == "reduce"]
    if len(folds) != 1 or (fold := folds[0]).value != "max" or fold.dtype is FLOAT64:
        return None
    loads = [term for term in walk(fold.args) if term.op == "load"]
    written = [(term, to) for term, to in stores if loads and to.buffer == loads[0].value.buffer]
    if len(loads) != 1 or len(written) != 1:
        return None
    ((result, to),), (load,) = written, loads
    if not _is_all_of(load.value, space, to, product.shape):
        return None
    size = terms.swap(fold.args[0], load, _converted(terms, "cast", result, to.dtype))
    slots = Access(temporary(0), FLOAT32, 0, (0, APART))
    largest = terms.make("reduce", FLOAT32, (terms.load(slots),), "max")
    largest = _converted(terms, "retype", largest, fold.dtype)
    rest = body_of([(terms.swap(term, fold, largest), to) for term, to in finishing])
    if not _is_a_magnitude(size) or any(any(x.strides) for x in rest.accesses if x != slots):
        return None

    kept = [(term, to) for term, to in stores if to.buffer not in unused]
    slot = slots.moved((0,) * len(product.shape))
    body = body_of([*kept, (_converted(terms, "retype", size, FLOAT32), slot)])
    body = body._replace(
        program=body.program._replace(approximate=product.body.program.approximate)
    )
    clearing = Pointwise(
        (AMAX_SLOTS,), body_of([(terms.number(0.0, FLOAT32), slots.moved([APART]))])
    )
    rest = rest.remap(lambda x: x if x == slots else x.moved((0, 0)))
    return Alternative(
        product._replace(body=body, has_amax=True, origin=None),
        before=(clearing,),
        after=(Reduction((1,), (AMAX_SLOTS,), rest, along_rows=True),),
        temporaries=(AMAX_SLOTS * APART * FLOAT32.size,),
        knobs=(("amax", 1),),
    )


def _converted(terms: Terms, op: str, term: Term, dtype: DType) -> Term:
    return terms.make(op, dtype, (term,), (("dtype", dtype),), (term.dtype,))


def _is_all_of(read: Access, space: Shape, written: Access, shape: Shape) -> bool:
    """Whether both fill one stretch of memory."""
    sides = (read, space), (written, shape)
    spans = [[x.offset + end for end in reach(sizes, x.strides)] for x, sizes in sides]
    size = (spans[0][1] - spans[0][0]) * read.dtype.size
    return spans[0] == spans[1] and all(distinct_bytes(*side) == size for side in sides)


def _is_a_magnitude(term: Term) -> bool:
    """Such floats are in the order of their bits, and none is less than a cleared slot."""
    if term.op in ("cast", "retype", "where"):
        return all(map(_is_a_magnitude, term.args[term.op == "where" :]))
    return (term.op == "abs" and term.dtype.is_float) or (
        term.op == "number" and float(term.value) >= 0
    )
