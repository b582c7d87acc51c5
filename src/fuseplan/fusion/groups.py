"""Groups, and the values that live in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseplan.dtypes import INT64
from fuseplan.fusion.anchors import Anchor, AttentionAnchor, ContractionAnchor, ReductionAnchor
from fuseplan.fusion.describe import outermost_first
from fuseplan.fusion.problems import POSITION, Access, distinct_bytes
from fuseplan.fusion.terms import Term, loads, tables, tidy, walk
from fuseplan.graph.node import Call, Node
from fuseplan.layout import Order, Shape, dense_strides, restride

MAX_TERMS = 192  # with its stores; it bounds a kernel's compile time and its arguments


@dataclass(eq=False, slots=True)
class Provenance:
    """The calls that made a value. A set in each value would grow with the square of a chain."""

    call: Call | None = None
    earlier: tuple[Provenance, ...] = ()
    term: Term | None = None  # the value's, as it was then

    def history(self, known: Container[Provenance] = ()) -> list[Provenance]:
        """This one and the earlier ones, the latest first. It stops at those that are known."""
        found, seen = [self], {self}
        for provenance in found:
            new = [each for each in dict.fromkeys(provenance.earlier) if each not in seen]
            seen.update(new)
            found += (each for each in new if each not in known)
        return found

    def split(self, cut: Term) -> tuple[Provenance, Provenance]:
        """What made a term that this value passes through, and all else that made the value."""
        before = next(provenance for provenance in self.history() if provenance.term is cut)
        others = (each for each in self.history({before}) if each is not before)
        return before, Provenance(None, tuple(Provenance(each.call) for each in others))


@dataclass(eq=False)
class Group:
    """One kernel's work: an anchor, and the terms to store at each point of `shape`.

    Groups run in the order of `index`, and each loads only what earlier ones stored.
    """

    index: int
    shape: Shape
    anchor: Anchor
    after: int  # the last group whose stores its first work needed, or -1
    is_constant: bool = False  # it touches constants alone, and runs once, before all others
    stores: list[tuple[Term, Access]] = field(default_factory=list)
    terms: set[Term] = field(default_factory=set)
    provenances: set[Provenance] = field(default_factory=set)

    @property
    def calls(self) -> set[Call]:
        return {provenance.call for provenance in self.provenances if provenance.call}

    def take_provenance(self, value: Value) -> None:
        self.provenances.update(value.provenance.history(self.provenances))

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return self.anchor.axes if isinstance(self.anchor, ReductionAnchor) else ()

    @property
    def kept(self) -> Shape:
        """The shape of a reduction's results."""
        axes = self.reduced_axes
        return tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))

    @property
    def unswept(self) -> list[Access]:
        """What it reads otherwise than point by point: its anchor's operands, and tables."""
        anchor, operands = self.anchor, []
        if isinstance(anchor, ContractionAnchor | AttentionAnchor):
            roots, unstored = (
                [x.term for x in anchor.computed],
                [x.operand for x in anchor.computed],
            )
            if isinstance(anchor, ContractionAnchor):
                given = [anchor.a, anchor.b, anchor.ends]
            else:
                given, roots = [*anchor.arrays.values()], [*roots, *anchor.formulas.values()]
            terms, stored = walk(roots), (x for x in given if x and x not in unstored)
            operands = [*stored, *loads(terms), *tables(terms)]
        return [*operands, *tables(walk(term for term, _ in self.stores))]

    def reads(self) -> list[Access]:
        return [*self.unswept, *loads(walk(term for term, _ in self.stores))]

    def admit(self, *roots: Term) -> bool:
        """Take on these terms, if there is room."""
        new = [term for term in walk(roots) if term not in self.terms]
        if self.terms and len(self.terms) + len(self.stores) + len(new) > MAX_TERMS:
            return False
        self.terms.update(new)
        return True

    def rows_fit_one_kernel(self) -> bool:
        """Whether a kernel should finish each row and then sweep it again.

        A few very long rows would leave most cores idle. Those are better reduced in splits, and
        used by a later kernel.
        """
        rows = math.prod(self.kept)
        length = math.prod(self.shape) // rows
        accesses = [term.value for term in self.terms if term.op == "load"]
        strides = [[load.strides[axis] for axis in self.reduced_axes] for load in accesses]
        if all(1 in map(abs, steps) for steps in strides if all(steps)):
            return length <= 2**18 or rows >= 128
        if length <= 2**8 or rows * length <= 2**16:
            return True
        return length <= 2**14 and rows >= 2**13  # side by side, many rows share one core


def row_major(shape: Shape) -> Access:
    """Each element's position in row-major order."""
    return tidy(Access(POSITION, INT64, 0, dense_strides(shape)), shape)


class Value(NamedTuple):
    """How to get a tensor's elements.

    A free value has no group: its loads run over its own shape, and any kernel can compute it.
    A bound value depends on a group's anchor. Its loads run over the group's shape, and `place`
    says which point of `space` gives each of its elements; every point gives just one.
    """

    term: Term
    shape: Shape
    provenance: Provenance = Provenance()
    after: int = -1  # the last group whose stores it loads
    group: Group | None = None
    place: Access = row_major(())
    space: Shape = ()  # the group's shape, or that of its reduced results

    @property
    def is_in_memory(self) -> bool:
        return not self.group and self.term.op == "load" and self.term.value.buffer != POSITION

    @property
    def unrepeated(self) -> Shape:
        """A free value's shape, without the axes along which it is only broadcast."""
        moving = [term.value.strides for term in walk([self.term]) if term.op == "load"]
        return tuple(n if any(s[a] for s in moving) else 1 for a, n in enumerate(self.shape))

    def is_colocated_with(self, other: Value) -> bool:
        return (self.group, self.place, self.space) == (other.group, other.place, other.space)

    @property
    def order(self) -> Order:
        """This value's axes in the order in which they tile the space."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.place.strides[axis]))

    def to_group(self, access: Access) -> Access | None:
        """An access over this value's shape as one over the group's, if strides can say it."""
        order = self.order
        shape = tuple([self.shape[axis] for axis in order])
        strides = restride(shape, tuple([access.strides[axis] for axis in order]), self.space)
        return None if strides is None else tidy(access.moved(strides), self.space)

    def from_group(self, access: Access) -> Access | None:
        order = self.order
        strides = restride(self.space, access.strides, tuple([self.shape[axis] for axis in order]))
        if strides is None:
            return None
        return tidy(access.moved([strides[order.index(a)] for a in range(len(order))]), self.shape)


def short_run(value: Value, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Of the axes that a large value is reduced along, the innermost, if they are too short for a
    kernel to follow, as a group's channels are in channels-last memory. They are reduced last."""
    shape = value.shape
    if len(axes) < 2 or math.prod(shape) < 2**21:
        return ()
    accesses = [term.value for term in walk([value.term]) if term.op == "load"]
    lead = max(accesses, key=lambda load: distinct_bytes(load, shape), default=row_major(shape))
    inner_first = (a for a in reversed(outermost_first(range(len(shape)), lead)) if shape[a] > 1)
    run = tuple(sorted(itertools.takewhile(axes.__contains__, inner_first)))
    length, others = math.prod(shape[a] for a in run), (shape[a] for a in axes if a not in run)
    return run if length * lead.dtype.size < 128 and math.prod(others) >= 256 else ()


def made_by(node: Node, value: Value, *operands: Value) -> Value:
    """The value, credited with the node's call and with all that its operands depend on."""
    sources = (value, *operands)
    provenance = Provenance(node.call, tuple([each.provenance for each in sources]), value.term)
    return value._replace(provenance=provenance, after=max(each.after for each in sources))
