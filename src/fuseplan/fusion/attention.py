"""The fuser's part for attention, and the two forms in which its group can run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fuseplan.dtypes import E4M3, E5M2
from fuseplan.fusion import fp8, index_terms, truths
from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.anchors import AttentionAnchor, Computed
from fuseplan.fusion.decompositions import ProblemsOf, apart
from fuseplan.fusion.destinations import Destinations
from fuseplan.fusion.groups import Group, Provenance, Value, made_by, row_major
from fuseplan.fusion.problems import Attention
from fuseplan.fusion.prologues import Operand, Prologues, after_storing
from fuseplan.fusion.reuse import LEAST_REPEATS
from fuseplan.fusion.terms import Term, body_of, formulas_of, loads, walk
from fuseplan.graph.attention.decomposition import decomposed
from fuseplan.graph.attention.nodes import BYPRODUCT, Attending
from fuseplan.graph.node import Node
from fuseplan.graph.ops.conversion import RETYPE
from fuseplan.layout import Shape, present_count
from fuseplan.symbolic import dims_in, value_of

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

MOST_STORED = 1 << 26  # elements of a mask
FEWEST_STORED = 1 << 20  # elements of a bias; fewer are not worth a launch
LSE = "lse"  # the `value` of its accumulator, which is only ever stored as it is


class Attender:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._schedule, self._terms = fuser, fuser.schedule, fuser.terms
        self._groups: dict[Node, Group] = {}
        self._lses: dict[Node, Value] = {}

    def lower(self, node: Node) -> Value:
        if node.op is not BYPRODUCT:
            return self._begin(node)
        (main,) = node.inputs
        group = self._groups[main]
        if node.attrs["result"] == "dv":
            return made_by(node, self._accumulator(node, group, 1))
        if main not in self._lses:
            target = Destinations(self._fuser).of(node, [self._accumulator(main, group, None)])
            self._schedule.write(made_by(node, self._accumulator(node, group, LSE)), target)
            self._lses[main] = self._schedule.load(target, node.shape)
        return self._lses[main]

    def _accumulator(self, node: Node, group: Group, which: object) -> Value:
        term = self._terms.make("accumulator", node.dtype, value=which)
        return Value(term, node.shape, group=group, place=row_major(node.shape), space=node.shape)

    def _is_shared(self, mask: Node) -> bool:
        """A model's layers have one mask. If that takes gathers, reading it costs less."""
        users = (x for x in self._fuser.users[mask] if x and x.attrs.get("result") in ("y", "dq"))
        is_small = present_count(mask.shape) <= MOST_STORED
        is_costly = any(term.op == "gather" for term in walk([self._fuser.values[mask].term]))
        return is_small and is_costly and len([*users]) > 1

    def _is_gathered_first(self, operand: Node, space: Shape) -> bool:
        """Attention has too few warps to hide gathers. Storing them takes little more memory if
        their table is about as large as the scores, or many sequences share a matrix of indices."""
        scores, value = present_count(space), self._fuser.values[operand]
        terms = walk([value.term])
        gathers = [term for term in terms if term.op == "gather"]
        if scores < FEWEST_STORED or dims_in(space) or not gathers or value.group:
            return False
        if any(2 * (value_of(index_terms.last_index(x)) + 1) >= scores for x in gathers):
            return True
        has_matrix = len(value.shape) > 1 and any(all(x.strides[-2:]) for x in loads(terms))
        return has_matrix and LEAST_REPEATS * present_count(value.unrepeated) <= scores

    def _widened(self, user: Node, attending: Attending) -> dict[Node, Operand]:
        """q, k and v, if all three are FP8 values as they are."""
        nodes = [attending.arrays[name].node for name in "qkv"]
        is_fp8 = all(x.op is RETYPE and x.inputs[0].dtype in (E4M3, E5M2) for x in nodes)
        if not is_fp8 or "dy" in attending.arrays or not attending.dtype.is_half:
            return {}
        found = {x: Prologues(self._fuser).of(x, user) for x in dict.fromkeys(nodes)}
        return {x: each for x, each in found.items() if each} if all(found.values()) else {}

    def _loaded(self, node: Node, widened: Operand | None) -> Value:
        if widened is None:
            return self._fuser.stored(node)
        return widened.value._replace(term=self._terms.load(widened.access))

    def _begin(self, node: Node) -> Value:
        fuser, attending = self._fuser, Attending.of(node)
        count, space = len(attending.arrays), attending.space
        widened = self._widened(node, attending)
        stored = {x: self._loaded(x, widened.get(x)) for x in node.inputs[:count]}
        if (keeps := attending.formulas.get("keeps")) is not None and self._is_shared(keeps.node):
            stored[keeps.node] = fuser.stored_once(keeps.node)
        for x in attending.captured:
            if self._is_gathered_first(x.node, space):
                stored[x.node] = fuser.stored_once(x.node)
        values = {x: fuser.free(x) for x in node.inputs[count:]} | stored

        def over_scores(x: Node) -> Term:
            return fuser.free_broadcast(values[x], x, space).term

        formulas = {name: over_scores(x.node) for name, x in attending.formulas.items()}
        if "keeps" in formulas and truths.is_true(formulas["keeps"]):
            del formulas["keeps"]
        if mod := attending.mod:
            pairs = zip(mod.captured, attending.captured, strict=True)
            made = {old: over_scores(new.node) for old, new in pairs}
            made[mod.scores] = self._terms.make("accumulator", mod.scores.dtype)
            for step in mod.steps:
                made[step] = fuser.term_of(step, [made[operand] for operand in step.inputs])
            formulas |= zip(("score", "slope"), map(made.__getitem__, mod.results), strict=False)

        arrays = {name: stored[x.node].term.value for name, x in attending.arrays.items()}
        computed = tuple(x.computed for x in widened.values() if x.computed)
        anchor = AttentionAnchor(node, arrays, formulas, values, computed)
        after = max(value.after for value in values.values())
        is_constant = not computed and fuser.runs_once(space, [*values.values()])
        group = self._groups[node] = self._schedule.begin(node.shape, anchor, after, is_constant)
        calls = Provenance(None, tuple(map(Provenance, attending.calls)))
        value = self._accumulator(node, group, None)._replace(provenance=calls)
        return made_by(node, value, *values.values())


def alternatives(group: Group, fuser: Fuser, problems_of: ProblemsOf) -> list[Alternative]:
    """Decomposed, and as one problem; with FP8 operands, widened first and then as they are."""
    anchor = group.anchor
    assert isinstance(anchor, AttentionAnchor)
    lses = [to for term, to in group.stores if term.op == "accumulator" and term.value == LSE]
    stores = [(term, to) for term, to in group.stores if to not in lses]
    sums = [term for term in walk(term for term, _ in stores) if term.op == "accumulator"]
    names = [anchor.node.attrs["result"], "dv"]
    results = {names[term.value or 0]: term for term in sorted(sums, key=lambda t: t.value or 0)}
    if [*results] == ["dv"]:  # it is the first accumulator then
        first = fuser.terms.make("accumulator", sums[0].dtype)
        stores = [(fuser.terms.swap(term, sums[0], first), to) for term, to in stores]
        results["dv"] = first

    attending = Attending.of(anchor.node)
    k, v = (attending.arrays[name].shape for name in "kv")
    whole = Attention(
        results=tuple(results) or ("y",),
        space=attending.space,
        key_shape=k,
        value_size=v[3],
        arrays=(*anchor.arrays.items(), *(("lse", to) for to in lses)),
        band=attending.band,
        is_strict=attending.is_strict,
        formulas=tuple(anchor.formulas),
        scoring=formulas_of([*anchor.formulas.values()], approximate=attending.dtype.is_half),
        body=body_of(stores),
    )
    originals, roots = decomposed(anchor.node, [*results, *["lse"] * len(lses)])
    known = {x: Value(anchor.values[old].term, x.shape) for x, old in originals.items()}
    totals = dict(zip(roots, results.values(), strict=False))
    targets = dict.fromkeys(roots[len(results) :], lses)
    first_form = apart(group.shape, known, totals, stores, targets, fuser, problems_of)
    wide = [after_storing(each, anchor.computed) for each in (first_form, Alternative(whole))]
    return wide + _on_fp8(whole, anchor.computed)


def _on_fp8(whole: Attention, computed: Sequence[Computed]) -> list[Alternative]:
    """For the scores alone; and for both matmuls, which rounds the probabilities to FP8."""
    narrow = {x.operand: fp8.unwidened_access(x) for x in computed}
    q, k, v = (narrow.get(whole.operand(name)[0]) for name in "qkv")
    if not q or not k or not v:
        return []
    scores = whole.with_operand("q", q).with_operand("k", k)
    values = [x for x in computed if x.operand == whole.operand("v")[0]]
    both = Alternative(scores.with_operand("v", v), knobs=(("fp8", 2),))
    return [after_storing(Alternative(scores, knobs=(("fp8", 1),)), values), both]
