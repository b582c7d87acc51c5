"""The fuser's part for a matmul's operand that is computed from narrower values, and the forms in
which such a matmul can run: with the operand stored first, or with a prologue in place of its load.

The operand's nodes are lowered as usual too. What that stores is dropped if nothing reads it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fuseplan.fusion import describe, factored, fp8, picks
from fuseplan.fusion.alternatives import Alternative
from fuseplan.fusion.anchors import Computed
from fuseplan.fusion.factored import Factored, Irregular, flat
from fuseplan.fusion.groups import MAX_TERMS, Provenance, Value
from fuseplan.fusion.layouts import natural_order
from fuseplan.fusion.problems import (
    Access,
    Contraction,
    Pointwise,
    Prologue,
    distinct_bytes,
    regroup,
    temporary,
)
from fuseplan.fusion.terms import body_of, formulas_of, tables, walk
from fuseplan.graph.node import Kind, Node
from fuseplan.graph.ops.contractions import CONV, is_convolution
from fuseplan.graph.ops.experts import GROUPED
from fuseplan.graph.ops.views import CONCATENATE, RESHAPE, SLICE, TRANSPOSE
from fuseplan.layout import restride

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser


class Operand(NamedTuple):
    value: Value  # for what it reads, and the calls that made it
    access: Access
    computed: Computed | None = None

    @staticmethod
    def loaded(value: Value) -> Operand:
        return Operand(value, value.term.value)


class Prologues:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._schedule, self._terms = fuser, fuser.schedule, fuser.terms
        self._widening = fuser.widening

    def of(self, node: Node, user: Node) -> Operand | None:
        """None for an operand that is better loaded."""
        fuser, lead = self._fuser, self._widening.narrow_source(node)
        leads = map(self._widening.narrow_source, user.inputs[:2])
        is_fp8 = all(each and each.dtype.is_fp8 for each in leads)
        if is_convolution(user) and not (is_fp8 and user.op is CONV):
            return None
        if lead and fuser.values.keys() >= self._widening.shares[node].keys():
            sources = {x: self._source(x, x is lead, is_fp8) for x in self._widening.shares[node]}
        elif user.op is GROUPED and node is user.inputs[0] and self._is_gathered(node):
            sources = {node: fuser.values[node]}
        else:
            return None
        made = {x: self._factored(value) for x, value in sources.items()}
        try:
            result = self._formula(node, made)
        except Irregular:
            return None
        if len(walk([result.term])) > MAX_TERMS // 2:
            return None
        calls = (Provenance(x.call) for x in made if x not in sources)
        earlier = (*calls, *(value.provenance for value in sources.values()))
        after = max(value.after for value in sources.values())
        value = Value(result.term, node.shape, Provenance(None, earlier), after)
        order = natural_order(user) if user.op is CONV else _order(result)
        operand = self._schedule.allocate(node.shape, node.dtype, order, value)
        return Operand(
            value, operand, Computed(operand, flat(result.axes), node.shape, result.term)
        )

    def _is_gathered(self, node: Node) -> bool:
        value = self._fuser.values[node]
        return not value.group and bool(tables(walk([value.term])))

    def _source(self, node: Node, is_lead: bool, is_fp8: bool) -> Value:
        """Tensor cores take two FP8 operands, and their scales, from memory alone."""
        if (is_fp8 and not node.weak) or (is_lead and not self._is_gathered(node)):
            return self._fuser.stored(node)
        is_constant = self._schedule.is_constant(self._fuser.values[node])
        return self._fuser.folded(node) if is_constant else self._fuser.free(node)

    def _factored(self, value: Value) -> Factored:
        plain = Factored(self._terms, value.term, tuple((size,) for size in value.shape))
        return plain.cut(factored.whole_axes(value.shape))

    def _formula(self, node: Node, made: dict[Node, Factored]) -> Factored:
        if node not in made:
            made[node] = self._applied(node, [self._formula(x, made) for x in node.inputs])
        return made[node]

    def _applied(self, node: Node, operands: list[Factored]) -> Factored:
        first = operands[0]
        if node.op is CONCATENATE:
            return factored.concatenated(operands, node.attrs["axis"])
        if node.op is RESHAPE:
            return first.reshaped(node.shape)
        if node.op is TRANSPOSE:
            return first.transposed(node.attrs["axes"])
        if node.op is SLICE:
            for axis, span in enumerate(node.attrs["spans"]):
                first = first.sliced(axis, span)
            return first
        operands = factored.alike([operand.broadcast(node.shape) for operand in operands])
        if node.op.kind is Kind.VIEW:
            return operands[0]
        return operands[0]._replace(term=self._fuser.term_of(node, [x.term for x in operands]))


def _order(operand: Factored) -> tuple[int, ...]:
    """Stored, the operand would run along the same axis as the largest of its loads."""
    shape, (*batch, rows, columns) = flat(operand.axes), range(len(operand.axes))
    lead = max(operand.loads, key=lambda load: distinct_bytes(load, shape))
    runs_down = any(lead.strides[place] == 1 for place in operand.places(rows))
    runs_down = runs_down and not tables(walk([operand.term]))  # or that load is the indices
    return (*batch, columns, rows) if runs_down else (*batch, rows, columns)


def _places(computed: Computed) -> Access:
    """Where each point of the factors lies in the operand's buffer."""
    strides = restride(computed.shape, computed.operand.strides, computed.factors)
    assert strides is not None
    return computed.operand.moved(strides)


def storing(computed: Computed) -> Pointwise:
    return describe.pointwise(computed.factors, body_of([(computed.term, _places(computed))]))


def _prologue(computed: Computed, problem: Contraction) -> Prologue:
    """The problem's axes may have merged, so each factor finds its own by its stride."""
    name = "a" if problem.a.buffer == computed.operand.buffer else "b"
    operand, sizes = problem.operand(name)
    body = formulas_of([computed.term], approximate=False)
    shape, places = list(computed.factors), _places(computed)
    falling = describe.outermost_first(range(len(shape)), places)
    parts = []
    for size, step in zip(sizes, operand.strides, strict=True):
        parts.append([at for at in falling if step <= places.strides[at] < step * size])
        if not parts[-1]:  # it is broadcast, or has one element
            parts[-1].append(len(shape))
            shape.append(size)
    added = (0,) * (len(shape) - len(computed.factors))
    inputs = [x.moved(x.strides + added) for x in body.inputs]
    axes, inputs = regroup(tuple(shape), inputs, *parts)
    return Prologue(operand, tuple(axes), body.with_accesses(inputs))


def with_prologues(problem: Contraction, computed: Sequence[Computed]) -> list[Alternative]:
    """With every computed operand stored first; then with ever more of them as prologues, the
    weights first. Before the last may come one that reads FP8 values, or picked rows, directly."""
    found = []
    for count in range(len(computed), -1, -1):
        stored, prologues = computed[:count], tuple(_prologue(x, problem) for x in computed[count:])
        knobs = (("prologues", len(prologues)),) if prologues else ()
        alternative = Alternative(problem._replace(prologues=prologues), knobs=knobs)
        found.append(after_storing(alternative, stored))
    whole = found[-1].main
    assert isinstance(whole, Contraction)
    forms = {"fp8": fp8.as_stored(whole), "picks": picks.as_picked(whole)}
    direct = [Alternative(each, knobs=((knob, 1),)) for knob, each in forms.items() if each]
    # No engine takes a convolution with prologues.
    return found[:1] + direct if problem.windows else found[:-1] + direct + found[-1:]


def after_storing(alternative: Alternative, stored: Sequence[Computed]) -> Alternative:
    first = len(alternative.temporaries)
    numbers = {x.operand.buffer: temporary(number) for number, x in enumerate(stored, first)}
    sizes = (math.prod(x.shape) * x.operand.dtype.size for x in stored)
    longer = alternative._replace(
        before=(*map(storing, stored), *alternative.before),
        temporaries=(*alternative.temporaries, *sizes),
    )
    return longer.changed(lambda problem: problem.renumbered(lambda n: numbers.get(n, n)))
