"""Finds the reductions that a contraction's epilogue can prepare, such as batch statistics.

Cut the rows into splits, each with a count n, a sum s and squared deviations q from its own mean.
Then the sum of (x - c)^2, for any c, is that of q + n (s / n - c)^2, and nothing in it cancels.
"""

from collections.abc import Sequence

from fuseplan.dtypes import FLOAT32
from fuseplan.fusion.problems import SUMMARIES, Access, Contraction, Problem, Reduction, Statistics
from fuseplan.fusion.terms import Term, Terms, body_of, stores_of, walk
from fuseplan.layout import dense_strides, same_elements

MOST_FOLLOWERS = 2  # the mean, and the variance about it


def statistics_of(problem: Problem, followers: Sequence[Problem]) -> Statistics | None:
    """None unless the followers only sum each column of the problem's last output, or squares."""
    if not isinstance(problem, Contraction) or problem.batch:
        return None
    output, shape = problem.body.outputs[-1], problem.shape
    if not output.dtype.is_half or not same_elements(shape, output.strides, dense_strides(shape)):
        return None

    rewrite = _Rewrite(problem)
    for follower in followers:
        if not isinstance(follower, Reduction):
            return None
        if (follower.kept, follower.reduced) != ((problem.columns,), (problem.m,)):
            return None
        rewrite.stores += stores_of(follower.body, rewrite.terms, rewrite.replacement)

    body = body_of(rewrite.stores)
    written = {access.buffer for access in (*problem.body.outputs, *body.outputs)}
    others = [access for access in body.accesses if access.buffer != SUMMARIES]
    is_whole = not any(access.strides[1] for access in others)
    is_whole &= not any(access.buffer in written for access in body.inputs)
    is_whole &= all(term.op != "reduce" or term in rewrite.totals for term in rewrite.all_terms())
    return Statistics(problem.columns, body) if is_whole and rewrite.totals else None


class _Rewrite:
    def __init__(self, problem: Contraction) -> None:
        columns, self.terms = problem.columns, Terms()
        self.stores: list[tuple[Term, Access]] = []
        self.totals: set[Term] = set()
        self._x = self.terms.load(problem.body.outputs[-1].moved((1, columns)))
        self._count, self._sum, self._squares = (
            self.terms.load(Access(SUMMARIES, FLOAT32, part * columns, (1, 3 * columns)))
            for part in range(3)
        )

    def all_terms(self) -> list[Term]:
        return walk(term for term, _ in self.stores)

    def replacement(self, term: Term) -> Term:
        if term.op == "load":  # what an earlier follower stored is at hand
            return next((made for made, to in self.stores if to == term.value), term)
        if term.op != "reduce" or term.value != "sum":
            return term
        share = self._share(term.args[0])
        if share is None:
            return term
        total = self.terms.make("reduce", term.dtype, (share,), "sum")
        self.totals.add(total)
        return total

    def _share(self, summand: Term) -> Term | None:
        """One split's part of the sum of this term."""
        if self._is_x(summand):
            return self._sum
        if summand.op != "multiply" or summand.dtype.compute is not FLOAT32:
            return None
        root, other = summand.args
        gap = self._apply("divide", self._sum, self._count)
        if root is other and root.op == "subtract" and self._is_x(root.args[0]):
            gap = self._apply("subtract", gap, root.args[1])
        elif not (self._is_x(root) and self._is_x(other)):
            return None
        between = self._apply("multiply", self._count, self._apply("multiply", gap, gap))
        return self._apply("add", self._squares, between)

    def _is_x(self, term: Term) -> bool:
        while term.op in ("retype", "cast") and term.dtype is FLOAT32:
            (term,) = term.args
        return term is self._x

    def _apply(self, op: str, a: Term, b: Term) -> Term:
        return self.terms.make(op, FLOAT32, (a, b), (), (FLOAT32, FLOAT32))
