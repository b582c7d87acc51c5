"""The fuser's part for buffers that are written in parts.

Pointwise work on a concatenation is done on each part, if its result has to be stored anyway. Then
only that is assembled, as in a rotary embedding. The parts of a part go straight to their places.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fuseplan.fusion.destinations import Destinations, from_start
from fuseplan.fusion.groups import Value, made_by
from fuseplan.fusion.terms import tidy, walk
from fuseplan.graph.node import Kind, Node
from fuseplan.graph.ops.views import CONCATENATE
from fuseplan.layout import Shape, restride

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

MOST_PART_TERMS = 64  # of all parts together, which are to share a kernel
FUSING = (Kind.POINTWISE, Kind.REDUCTION, Kind.WINDOW)  # these compute their operands


class Parts(NamedTuple):
    axis: int
    values: list[Value]

    def placed(self) -> Iterator[tuple[int, Value]]:
        """Each after its start."""
        starts = itertools.accumulate((x.shape[self.axis] for x in self.values), initial=0)
        return zip(starts, self.values, strict=False)


class Assembler:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._schedule = fuser, fuser.schedule
        self._apart: dict[Node, Parts] = {}  # each has one user, which has yet to be lowered

    def has_parts(self, node: Node) -> bool:
        """Among its operands."""
        return not self._apart.keys().isdisjoint(node.inputs)

    def lower(self, node: Node) -> Value | None:
        """None for a node that stays in parts."""
        if node.op is not CONCATENATE:
            return self._repeat(node)
        inner = {x: self._apart.pop(x).values for x in {*node.inputs} if x in self._apart}
        operands = (x for x in node.inputs if 0 not in x.shape)
        values = [value for x in operands for value in inner.get(x) or [self._fuser.values[x]]]
        if node in self._fuser.begun:
            return self._assembled(node, Parts(node.attrs["axis"], values))
        if len(values) == 1:
            return made_by(node, values[0])
        return self._continued(node, Parts(node.attrs["axis"], values))

    def pointwise(self, node: Node) -> Value | None:
        """The same, for a node that has an operand in parts."""
        first, *others = (x for x in dict.fromkeys(node.inputs) if x in self._apart)
        parts = self._apart.pop(first)
        for other in others:
            self._fuser.values[other] = self._assembled(other, self._apart.pop(other))
        after = max(value.after for value in parts.values)
        groups = (self._fuser.values[x].group for x in node.inputs if x is not first)
        if any(group and group.index > after for group in groups):  # its epilogue can do the work
            self._fuser.values[first] = self._assembled(first, parts)
            return self._fuser.pointwise(node)
        operands = [parts.values if x is first else self._cut(x, node, parts) for x in node.inputs]
        values = [
            self._fuser.applied(node, each, each[0].shape) for each in zip(*operands, strict=True)
        ]
        return self._continued(node, Parts(parts.axis, values))

    def _next(self, node: Node, axis: int) -> Node | None:
        """Its only user, if that can take it in parts."""
        user, *others = self._fuser.users[node]
        if others or user is None:
            return None
        if user.op is CONCATENATE:
            return user if user.attrs["axis"] == axis else None
        return user if user.op.kind is Kind.POINTWISE and user.shape == node.shape else None

    def _ends_stored(self, node: Node, parts: Parts) -> bool:
        """And no wider, for a contraction can widen its operand by itself."""
        chain = [node]
        while following := self._next(chain[-1], parts.axis):
            if following.op is CONCATENATE:
                return True
            chain.append(following)
        # Uneven parts take a kernel each. The result could then not overwrite another operand.
        is_even = all(x.shape == parts.values[0].shape for x in parts.values)
        if not is_even and any(len(each.inputs) > 1 for each in chain[1:]):
            return False
        is_fused = any(user and user.op.kind in FUSING for user in self._fuser.users[chain[-1]])
        return not is_fused and chain[-1].dtype.size <= node.dtype.size

    def _stays_apart(self, node: Node, parts: Parts) -> bool:
        following, values = self._next(node, parts.axis), parts.values
        if following is None or self._schedule.is_constant(*values):
            return False
        if following.op is CONCATENATE:
            return True
        if any(x.group for x in values) or len(walk(x.term for x in values)) > MOST_PART_TERMS:
            return False
        return node.op is not CONCATENATE or self._ends_stored(node, parts)

    def _continued(self, node: Node, parts: Parts) -> Value | None:
        if not self._stays_apart(node, parts):
            return self._assembled(node, parts)
        self._apart[node] = Parts(parts.axis, [made_by(node, x) for x in parts.values])
        return None

    def _cut(self, operand: Node, node: Node, like: Parts) -> list[Value]:
        value = self._fuser.values[operand]
        value = self._fuser.folded(operand) if self._schedule.is_constant(value) else value
        whole = self._fuser.free_broadcast(value, operand, node.shape)

        def part(start: int, shape: Shape) -> Value:
            term = self._schedule.terms.move(
                whole.term, lambda access: tidy(from_start(access, like.axis, start), shape)
            )
            assert term is not None
            return whole._replace(term=term, shape=shape)

        return [part(start, each.shape) for start, each in like.placed()]

    def _assembled(self, node: Node, parts: Parts) -> Value:
        target = Destinations(self._fuser).within_whole(node, parts.values)
        for start, value in parts.placed():
            place = tidy(from_start(target, parts.axis, start), value.shape)
            if not value.is_in_memory or value.term.value != place:
                self._schedule.write(made_by(node, value), place)
        return self._schedule.load(target, node.shape)

    def _repeat(self, node: Node) -> Value:
        """Split each axis into (element, copy), and write the source with no step over copies."""
        target = Destinations(self._fuser).of(node, [self._fuser.values[node.inputs[0]]])
        value = self._fuser.free(node.inputs[0])
        split = _interleaved(value.shape, node.attrs["scale"])
        term = self._schedule.terms.move(
            value.term, lambda x: x.moved(_interleaved(x.strides, [0] * len(x.strides)))
        )
        strides = restride(node.shape, target.strides, split)
        assert term is not None and strides is not None
        self._schedule.write(
            made_by(node, value._replace(term=term, shape=split)), target.moved(strides)
        )
        return self._schedule.load(target, node.shape)


def _interleaved(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(n for pair in zip(first, second, strict=True) for n in pair)
