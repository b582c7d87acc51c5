"""Finds the sums down the columns that a kernel along the rows can make on its way, as the
gradients of a norm's scale and bias are."""

from dataclasses import replace

from fuseplan.dtypes import FLOAT32
from fuseplan.fusion.problems import SUMMARIES, Access, Body, Problem, Reduction, Statistics
from fuseplan.fusion.terms import Term, Terms, body_of, stores_of, walk

MOST_SUMS = 4


def with_column_sums(rows: Problem, *followers: Problem) -> Reduction | None:
    """None unless the followers only sum the columns of what the first has at hand."""
    if not isinstance(rows, Reduction) or not rows.along_rows or len(rows.reduced) > 1:
        return None
    terms, rank = Terms(), len(rows.kept)
    stores = stores_of(rows.body, terms)
    at_hand = {access: term for term, access in stores}

    def own(term: Term) -> Term:
        return at_hand.get(term.value, term) if term.op == "load" else term

    later: list[tuple[Term, Access]] = []
    for follower in followers:
        if not isinstance(follower, Reduction) or follower.features:
            return None
        if (follower.kept, follower.reduced) != (rows.reduced, rows.kept):
            return None
        turned = follower.body.remap(lambda x: x.moved([*x.strides[1:], x.strides[0]]))
        later += stores_of(turned, terms)

    sums = [term for term in walk(term for term, _ in later) if term.op == "reduce"]
    if not 0 < len(sums) <= MOST_SUMS or not all(map(_is_plain_sum, sums)):
        return None
    (columns,) = rows.reduced
    places = [Access(SUMMARIES, FLOAT32, n * columns, (0,) * rank + (1,)) for n in range(len(sums))]
    summands = body_of([(total.args[0], to) for total, to in zip(sums, places, strict=True)])
    body = body_of(stores + stores_of(summands, terms, own))
    join = _join(later, dict(zip(sums, places, strict=True)), terms)

    written = {to.buffer for _, to in stores + later}
    if any(access.buffer in written for access in (*body.inputs, *join.inputs)):
        return None
    if any(any(x.strides[:rank]) for x in join.accesses):
        return None

    def over_splits(access: Access) -> Access:
        step = len(sums) * columns if access.buffer == SUMMARIES else 0
        return access.moved([access.strides[-1], step])

    approximate = all(each.body.program.approximate for each in (rows, *followers))
    body = body._replace(program=body.program._replace(approximate=approximate))
    return replace(rows, body=body, sums=Statistics(columns, join.remap(over_splits), len(sums)))


def _is_plain_sum(total: Term) -> bool:
    is_nested = any(term.op == "reduce" for term in walk(total.args))
    return total.value == "sum" and total.dtype.compute is FLOAT32 and not is_nested


def _join(stores: list[tuple[Term, Access]], places: dict[Term, Access], terms: Terms) -> Body:
    """The same stores, from sums of the splits' sums."""
    for total, place in places.items():
        joined = terms.make("reduce", total.dtype, (terms.load(place),), "sum")
        stores = [(terms.swap(term, total, joined), to) for term, to in stores]
    return body_of(stores)
