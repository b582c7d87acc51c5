"""The fuser's part for buffers that are written in parts.

Pointwise work on a concatenation of equal parts is done on each part, if its result has to be
stored anyway. Then only that is assembled, by one kernel, as in a rotary embedding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fuseplan.fusion.groups import Value, made_by
from fuseplan.fusion.problems import Access
from fuseplan.fusion.terms import tidy, walk
from fuseplan.graph.node import Kind, Node
from fuseplan.graph.ops.views import CONCATENATE
from fuseplan.layout import restride

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

MOST_PART_TERMS = 64  # of all parts together, which are to share a kernel
FUSING = (Kind.POINTWISE, Kind.REDUCTION, Kind.WINDOW)  # these compute their operands


class Parts(NamedTuple):
    axis: int
    values: list[Value]


class Assembler:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._schedule = fuser, fuser.schedule
        self.apart: dict[Node, Parts] = {}  # each has one user, which has yet to be lowered

    def lower(self, node: Node) -> Value | None:
        """None for a node that stays in parts."""
        if node.op is not CONCATENATE:
            return self._repeat(node)
        values = [self._fuser.values[x] for x in node.inputs if 0 not in x.shape]
        if len(values) == 1:
            return made_by(node, values[0])
        parts = Parts(node.attrs["axis"], values)
        is_even = all(not x.group and x.shape == parts.values[0].shape for x in parts.values)
        if is_even and not self._schedule.is_constant(*parts.values) and self._ends_stored(node):
            return self._continued(node, parts)
        return self._assembled(node, parts)

    def pointwise(self, node: Node) -> Value | None:
        """The same, for a node that has an operand in parts."""
        first, *others = (x for x in dict.fromkeys(node.inputs) if x in self.apart)
        parts = self.apart.pop(first)
        for other in others:
            self._fuser.values[other] = self._assembled(other, self.apart.pop(other))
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

    def _next(self, node: Node) -> Node | None:
        """Its only user, if that is pointwise and no larger."""
        user, *others = self._fuser.users[node]
        if others or user is None or user.op.kind is not Kind.POINTWISE:
            return None
        return user if user.shape == node.shape and user.dtype.size <= node.dtype.size else None

    def _ends_stored(self, node: Node) -> bool:
        while following := self._next(node):
            node = following
        return not any(user and user.op.kind in FUSING for user in self._fuser.users[node])

    def _continued(self, node: Node, parts: Parts) -> Value | None:
        if self._next(node) and len(walk(x.term for x in parts.values)) <= MOST_PART_TERMS:
            self.apart[node] = Parts(parts.axis, [made_by(node, x) for x in parts.values])
            return None
        return self._assembled(node, parts)

    def _cut(self, operand: Node, node: Node, like: Parts) -> list[Value]:
        value = self._fuser.values[operand]
        value = self._fuser.folded(operand) if self._schedule.is_constant(value) else value
        whole, shape = self._fuser.free_broadcast(value, operand, node.shape), like.values[0].shape

        def part(start: int) -> Value:
            term = self._schedule.terms.move(
                whole.term, lambda access: tidy(_from(access, like.axis, start), shape)
            )
            assert term is not None
            return whole._replace(term=term, shape=shape)

        return [part(number * shape[like.axis]) for number in range(len(like.values))]

    def _assembled(self, node: Node, parts: Parts) -> Value:
        target, start = self._fuser.destination(node, parts.values), 0
        for value in parts.values:
            self._schedule.write(made_by(node, value), _from(target, parts.axis, start))
            start += value.shape[parts.axis]
        return self._schedule.load(target, node.shape)

    def _repeat(self, node: Node) -> Value:
        """Split each axis into (element, copy), and write the source with no step over copies."""
        target = self._fuser.destination(node, [self._fuser.values[node.inputs[0]]])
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


def _from(access: Access, axis: int, start: int) -> Access:
    return access.moved(access.strides, by=start * access.strides[axis])


def _interleaved(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(n for pair in zip(first, second, strict=True) for n in pair)
