"""The alternative in which a matmul reads the rows of `a` from where a gather would take them."""

from fuseplan.fusion.index_terms import last_index
from fuseplan.fusion.problems import POSITION, Contraction, Given, Picks
from fuseplan.fusion.terms import Terms, formulas_of, results_of, walk


def as_picked(problem: Contraction) -> Contraction | None:
    """If its one prologue gathers whole runs along K, by one index. See `index_terms`."""
    prologue = problem.prologue(problem.a)
    if not prologue or len(problem.prologues) > 1 or [*map(len, prologue.axes[-2:])] != [1, 1]:
        return None
    (root,) = results_of(prologue.body, Terms())
    if root.op != "gather":
        return None
    table, clamped = root.args
    start, row = clamped.args[0].args[0].args
    if row.op != "multiply" or not isinstance(pitch := row.args[1].value, Given):
        return None
    along_k = start.value
    indices = (term.value for term in walk([row]) if term.op == "load")
    if (
        along_k.buffer != POSITION
        or any(along_k.strides[:-1])
        or any(x.strides[-1] for x in indices)
    ):
        return None
    strides = (*[0] * len(problem.batch), pitch.value, along_k.strides[-1])
    offsets = formulas_of([row], approximate=False).remap(lambda x: x.moved(x.strides[-2:-1]))
    picks = Picks(offsets, reach=last_index(root))
    return problem._replace(a=table.value.moved(strides, along_k.offset), prologues=(), picks=picks)
