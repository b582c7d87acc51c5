"""Merges neighbouring groups into one task, which offers them both apart and as one problem."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Set
from typing import NamedTuple

from fuseplan.dtypes import DType
from fuseplan.fusion import amax, describe, gates
from fuseplan.fusion.alternatives import DECOMPOSED, Alternative
from fuseplan.fusion.column_sums import with_column_sums
from fuseplan.fusion.groups import MAX_TERMS
from fuseplan.fusion.problems import (
    Access,
    Attention,
    Bundle,
    Contraction,
    Pointwise,
    Problem,
    Prologue,
    Reduction,
)
from fuseplan.fusion.rewrite import as_reduction
from fuseplan.fusion.statistics import MOST_FOLLOWERS, statistics_of
from fuseplan.fusion.terms import Term, Terms, body_of, stores_of, tidy
from fuseplan.layout import Shape, dense_strides, restride, same_elements

MOST_ACCUMULATORS, MOST_BUNDLED = 4, 256


class Pending(NamedTuple):
    """A task whose buffers still have the graph's numbers."""

    nodes: tuple[str, ...]
    reason: str
    alternatives: list[Alternative]  # if merged: the groups apart, and then as one problem
    reads: dict[int, list[Access]]
    writes: dict[int, DType]
    is_copy: bool = False  # see `UpdateAnchor`
    internal: tuple[int, ...] = ()  # buffers that exist only while its groups run apart

    @property
    def whole(self) -> Problem | None:
        """All of its work as one problem."""
        main, *others = self.alternatives[-1].problems
        return None if others else main

    @property
    def loading(self) -> Alternative | None:
        """The form that ends in a contraction which loads both operands, and only stores."""
        for each in reversed(self.alternatives):
            if isinstance(main := each.main, Contraction) and not each.after and not main.prologues:
                is_plain = not (main.statistics or main.has_phases or DECOMPOSED in each.knobs)
                return each if is_plain else None
        return None

    @property
    def product(self) -> Contraction | None:
        """That contraction, if it is all of its work."""
        form = self.loading
        return (
            form.main if form and not form.before and isinstance(form.main, Contraction) else None
        )


class Merger:
    def __init__(
        self, tasks: Iterable[Pending], temporaries: Set[int], in_place: Set[tuple[int, int]]
    ) -> None:
        """`in_place` are the inputs and outputs that may be one array."""
        uses = Counter(buffer for task in tasks for buffer in (*task.reads, *task.writes))
        self._private = {each for each in temporaries if uses[each] == 2}  # a writer and a reader
        self._temporaries, self._in_place = temporaries, in_place
        self._overwritten = defaultdict[int, list[int]](list)  # the inputs that each output may be
        for old, to in in_place:
            self._overwritten[to].append(old)

    def merged(self, first: Pending, then: Pending) -> Pending | None:
        if isinstance(first.whole, Attention) or isinstance(then.whole, Attention):
            return None
        if joined := self._with_amax(first, then) or self._as_gate(first, then):
            return joined
        if any(each.alternatives[0].temporaries for each in (first, then)):
            return self._with_product(_unstored(first), _unstored(then))
        if isinstance(first.whole, Bundle) or isinstance(then.whole, Bundle):
            return self._bundled(first, then)
        if with_sums := _with_statistics(first, then) or _with_column_sums(first, then):
            return with_sums
        # Autograd gives a hand-written norm's sums before its rows.
        may_swap = first.writes.keys().isdisjoint(then.reads) and not self._overwrites(first, then)
        if may_swap and (with_sums := _with_column_sums(then, first)):
            return with_sums._replace(reason=first.reason)
        if bundle := self._bundled(first, then):
            return bundle
        return self._with_product(first, then)

    def _with_product(self, first: Pending, then: Pending) -> Pending | None:
        """No engine takes the rest but for a product with a vector."""
        earlier, product = first.whole, then.whole
        if earlier is None or not _is_plain_matrix_vector(product):
            return None
        assert isinstance(product, Contraction)
        if _instructions(earlier) + _instructions(product) > MAX_TERMS:
            return None
        if self._overwrites(first, then):
            return None
        # Nor may it need more workspace: the second could have reused what only the first reads.
        freed = any(each in self._temporaries and each not in then.reads for each in first.reads)
        if freed and any(each in self._temporaries for each in then.writes):
            return None
        passed = {buffer: then.reads[buffer] for buffer in first.writes if buffer in then.reads}
        internal = tuple(buffer for buffer in passed if buffer in self._private)
        whole = None
        if isinstance(earlier, Pointwise) and [*first.writes] == [*internal]:
            whole = _with_prologue(product, earlier, passed)
        elif isinstance(earlier, Contraction) and _is_plain_matrix_vector(earlier):
            whole = _with_accumulators(earlier, product, passed, internal)
        return whole and _as_one(first, then, whole, internal)

    def _with_amax(self, first: Pending, then: Pending) -> Pending | None:
        if not isinstance(reduction := then.whole, Reduction) or not (product := first.product):
            return None
        internal = tuple(x for x in first.writes if x in then.reads and x in self._private)
        together = amax.in_epilogue(product, reduction, internal)
        if not together or _instructions(together.main) > MAX_TERMS:
            return None
        return _without(_joined(first, then, [*_followed(first, reduction), together]), internal)

    def _as_gate(self, first: Pending, then: Pending) -> Pending | None:
        form, second = first.loading, then.product
        passed = {buffer: then.reads[buffer] for buffer in first.writes if buffer in then.reads}
        if not form or not passed or self._overwrites(first, then):
            return None
        if not isinstance(product := form.main, Contraction) or not gates.may_be_half(product):
            return None
        internal = tuple(buffer for buffer in passed if buffer in self._private)
        forms = [[x.knobs for x in task.alternatives] for task in (first, then)]
        if (
            second
            and not form.before
            and gates.may_be_half(second)
            and forms[0] == forms[1]
            and gates.are_alike(product, second)
        ):
            whole = _with_accumulators(product, second, passed, internal)
            whole = whole and whole._replace(scales=product.scales + second.scales[1:])
            apart = [*map(gates.in_turn, first.alternatives, then.alternatives)]
        elif then.whole and not then.is_copy:
            whole = gates.of_halves(product, then.whole, internal)
            apart = _followed(first, then.whole)
        else:
            return None
        if not whole or _instructions(whole) > MAX_TERMS:
            return None
        together = form._replace(main=whole._replace(origin=None), knobs=(("accumulators", 2),))
        return _without(_joined(first, then, [*apart, together]), internal)

    def _overwrites(self, first: Pending, then: Pending) -> bool:
        """Whether, in one kernel, the first could read what the second has overwritten."""
        return any((read, to) in self._in_place for read in first.reads for to in then.writes)

    def _bundled(self, first: Pending, then: Pending) -> Pending | None:
        """Only results, so that no workspace is held longer."""
        earlier, part = first.whole, then.whole
        if not isinstance(earlier, Pointwise | Bundle) or not isinstance(part, Pointwise):
            return None
        parts = (*earlier.parts, part) if isinstance(earlier, Bundle) else (earlier, part)
        if earlier.body.program != part.body.program or part.features or len(parts) > MOST_BUNDLED:
            return None
        written = {*parts[0].body.outputs, *part.body.outputs}
        if first.is_copy or then.is_copy or any(x.buffer in self._temporaries for x in written):
            return None
        overwritten = (old for to in then.writes for old in self._overwritten[to])
        if first.writes.keys() & {*then.reads, *then.writes} or first.reads.keys() & overwritten:
            return None
        bundle = Alternative(Bundle(parts), knobs=(("parts", len(parts)),))
        return _joined(first, then, [Alternative(parts[0], after=parts[1:]), bundle])


def _followed(task: Pending, problem: Problem) -> list[Alternative]:
    return [each._replace(after=(*each.after, problem)) for each in task.alternatives]


def _unstored(task: Pending) -> Pending:
    """With only the alternative that computes its operands in prologues, if it has any."""
    if not task.alternatives[0].temporaries:
        return task
    return task._replace(alternatives=task.alternatives[-1:])


def _is_plain_matrix_vector(problem: Problem | None) -> bool:
    if not isinstance(problem, Contraction) or problem.statistics or problem.has_phases:
        return False
    return problem.is_matrix_vector and (len(problem.prologues) < 2 or bool(as_reduction(problem)))


def _instructions(problem: Problem) -> int:
    prologues = [x.body for x in problem.prologues] if isinstance(problem, Contraction) else []
    return sum(len(body.program.instructions) for body in (problem.body, *prologues))


def _joined(first: Pending, then: Pending, alternatives: list[Alternative]) -> Pending:
    reads = {buffer: list(loads) for buffer, loads in first.reads.items()}
    for buffer, loads in then.reads.items():
        if buffer not in first.writes:
            reads.setdefault(buffer, []).extend(loads)
    nodes = tuple(dict.fromkeys(first.nodes + then.nodes))
    internal = first.internal + then.internal
    return Pending(
        nodes, first.reason, alternatives, reads, first.writes | then.writes, internal=internal
    )


def _with_statistics(first: Pending, then: Pending) -> Pending | None:
    """If the second sums what the first one's contraction stores."""
    head, *followers = first.alternatives[0].problems + then.alternatives[0].problems
    if len(followers) > MOST_FOLLOWERS or not isinstance(head, Contraction):
        return None
    statistics = statistics_of(head, followers)
    if statistics is None:
        return None
    apart = Alternative(head, after=tuple(followers))
    together = Alternative(head._replace(statistics=statistics), knobs=(("statistics", 1),))
    return _joined(first, then, [apart, together])


def _with_column_sums(first: Pending, then: Pending) -> Pending | None:
    """If the second sums the columns of what the first one's rows read or store."""
    head, *followers = first.alternatives[0].problems + then.alternatives[0].problems
    if then.reads.keys().isdisjoint([*first.reads, *first.writes]):
        return None
    whole = with_column_sums(head, *followers)
    if whole is None or _instructions(whole) > MAX_TERMS:
        return None
    apart = Alternative(head, after=tuple(followers))
    return _joined(first, then, [apart, Alternative(whole, knobs=(("column_sums", 1),))])


def _as_one(first: Pending, then: Pending, whole: Contraction, unused: tuple[int, ...]) -> Pending:
    earlier, later = first.alternatives[0], then.alternatives[0]
    apart = later._replace(before=(*earlier.before, earlier.main, *later.before))
    counts = {"accumulators": len(whole.pairs), "prologues": len(whole.prologues)}
    together = Alternative(whole._replace(origin=None), knobs=tuple(counts.items()))
    return _without(_joined(first, then, [apart, together]), unused)


def _without(joined: Pending, unused: tuple[int, ...]) -> Pending:
    """Buffers that only pass between its groups are its own."""
    writes = {buffer: dtype for buffer, dtype in joined.writes.items() if buffer not in unused}
    return joined._replace(writes=writes, internal=joined.internal + unused)


def _with_prologue(
    product: Contraction, work: Pointwise, passed: Mapping[int, list[Access]]
) -> Contraction | None:
    """If the work gives an operand whose elements are each used once, and nothing else."""
    stored, *others = work.body.outputs
    is_dense = same_elements(work.shape, stored.strides, dense_strides(work.shape))
    if others or not work.body.inputs:
        return None
    if not is_dense or stored.offset or len(passed[stored.buffer]) > 1:
        return None
    for name, uses in (("a", product.n), ("b", product.m)):
        operand, shape = product.operand(name)
        if operand.buffer == stored.buffer and uses == 1:
            prologue = _over_operand(work, operand, shape)
            return prologue and product._replace(prologues=(*product.prologues, prologue))
    return None


def _over_operand(work: Pointwise, operand: Access, shape: Shape) -> Prologue | None:
    """The work's body over the axes of an operand that reads all of its output."""
    order = tuple(describe.outermost_first(range(len(shape)), operand))
    is_dense = same_elements(shape, operand.strides, dense_strides(shape, order))
    if not is_dense or operand.offset or math.prod(shape) != math.prod(work.shape):
        return None
    inputs = []
    for access in work.body.inputs:
        strides = restride(work.shape, access.strides, tuple(shape[axis] for axis in order))
        if strides is None:
            return None
        inputs.append(tidy(access.moved([strides[order.index(a)] for a in sorted(order)]), shape))
    return Prologue(operand, tuple((size,) for size in shape), work.body.with_accesses(inputs))


def _with_accumulators(
    first: Contraction,
    then: Contraction,
    passed: Mapping[int, list[Access]],
    unused: Container[int],
) -> Contraction | None:
    """If they share an operand, and the second reads the first only element by element."""
    if not any(then.a == a or then.b == b for a, b in first.pairs):
        return None
    pairs = first.pairs + then.pairs
    if (first.shape, first.k) != (then.shape, then.k) or len(pairs) > MOST_ACCUMULATORS:
        return None
    elementwise = [x for x in then.body.inputs if x in first.body.outputs]
    if len(elementwise) < sum(map(len, passed.values())):
        return None

    terms = Terms()
    stores = stores_of(first.body, terms)
    at_hand = {access: term for term, access in stores}

    def replaced(term: Term) -> Term:
        if term.op == "accumulator":
            return terms.make(term.op, term.dtype, value=len(first.pairs) + (term.value or 0))
        return at_hand.get(term.value, term) if term.op == "load" else term

    stores = [(term, to) for term, to in stores if to.buffer not in unused]
    body = body_of(stores + stores_of(then.body, terms, replaced))
    return first._replace(body=body, further=pairs[1:], prologues=first.prologues + then.prologues)
