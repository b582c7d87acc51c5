"""Loads and stores that take an index term."""

from collections.abc import Sequence

from fuseplan.dtypes import BOOL, INT64
from fuseplan.fusion.problems import FAULT, POSITION, Access, Given
from fuseplan.fusion.terms import Term, Terms, tidy, walk
from fuseplan.graph.ops.indexing import PICKED, Selection
from fuseplan.layout import Shape, reach
from fuseplan.symbolic import are_identical


def gathered(
    terms: Terms, root: Term, source: Shape, selection: Selection, indices: Sequence[Term]
) -> Term:
    """A term over the source's shape as one over the selection's. Each of its loads is indexed."""
    made: dict[Term, Term] = {}
    for term in walk([root]):
        if term.op == "load":
            made[term] = _load(terms, term.value, source, selection, indices)
        elif _is_place(term) and made[term.args[0]].op == "add":
            # A second gather's index joins the first one's, so that engines still see a position.
            position, index = made[term.args[0]].args
            both = _apply(terms, "add", index, made[term.args[1]])
            made[term] = _apply(terms, "add", position, both)
        else:
            args = tuple(made[arg] for arg in term.args)
            made[term] = terms.make(term.op, term.dtype, args, term.value, term.operand_types)
    return made[root]


def _is_place(term: Term) -> bool:
    """Whether it is a position and an index, as `_load` adds them."""
    is_sum = term.op == "add" and term.operand_types == (INT64, INT64)
    return is_sum and term.args[0].op == "load" and term.args[0].value.buffer == POSITION


def scattered(
    terms: Terms,
    target: Access,
    selection: Selection,
    operands: Sequence[Term],
    combiner: str | None,
) -> tuple[Term, Access]:
    """The store of an update, given its values, whether each is kept, and its indices."""
    value, is_kept, *indices = operands
    access, index = _selected(terms, target, selection, indices)
    if not indices:
        return value, access
    args = (value, index or terms.number(0, INT64), is_kept)
    return terms.make("scatter", value.dtype, args, combiner), access


def reports(
    terms: Terms, index: Term, size: int, wraps: bool, label: int, rank: int
) -> list[tuple[Term, Access]]:
    """The stores that fill the words of a fault, if an index is out of range."""
    given = _given(terms, size)
    is_below = _apply(terms, "less", _apply(terms, "add", index, given), terms.number(0, INT64))
    is_negative = _apply(terms, "less", index, terms.number(0, INT64))
    is_above = _apply(terms, "greater_equal", index, given)
    cases = (is_negative, is_below if wraps else is_negative, is_above)
    is_wrong = terms.make("where", BOOL, cases, (), (BOOL,) * 3)
    words = (index, given if wraps else _given(terms, -1 - size), _given(terms, label))
    stores = (terms.make("scatter", INT64, (w, terms.number(0, INT64), is_wrong)) for w in words)
    return [(store, Access(FAULT, INT64, at, (0,) * rank)) for at, store in enumerate(stores)]


def last_index(gather: Term) -> int:
    """Of its table, to which `_load` clamps it."""
    last: Given = gather.args[1].args[1].value
    return last.value


def _load(
    terms: Terms, whole: Access, source: Shape, selection: Selection, indices: Sequence[Term]
) -> Term:
    access, index = _selected(terms, whole, selection, indices)
    if index is None:
        return terms.load(access)
    position = Access(POSITION, INT64, access.offset, access.strides)
    index = _apply(terms, "add", terms.load(position), index)
    if whole.buffer == POSITION:
        return index
    # A kernel also computes lanes past the edge of its space, whose positions mean nothing.
    low, high = (whole.offset + end for end in reach(source, whole.strides))
    index = _apply(terms, "maximum", index, _given(terms, low))
    index = _apply(terms, "minimum", index, _given(terms, high - 1))
    table = terms.make("scalar", INT64, value=whole._replace(offset=0, strides=()))
    return terms.make("gather", whole.dtype, (table, index))


def _selected(
    terms: Terms, whole: Access, selection: Selection, indices: Sequence[Term]
) -> tuple[Access, Term | None]:
    """The part of each element's place that strides can say, and the rest."""
    strides, start, picks = [0] * len(selection.shape), 0, iter(indices)
    index = None
    for span, axis, stride in zip(selection.spans, selection.axes, whole.strides, strict=True):
        start += span.start * stride
        if axis >= 0:
            strides[axis] = span.step * stride
        elif axis == PICKED and (pick := next(picks)) and not are_identical([stride], [0]):
            part = _apply(terms, "multiply", pick, _given(terms, stride))
            index = _apply(terms, "add", index, part) if index else part
    return tidy(whole.moved(strides, by=start), selection.shape), index


def _given(terms: Terms, value: int) -> Term:
    return terms.make("scalar", INT64, value=Given(value))


def _apply(terms: Terms, op: str, a: Term, b: Term) -> Term:
    dtype = BOOL if op in ("less", "greater_equal") else INT64
    return terms.make(op, dtype, (a, b), (), (INT64, INT64))
