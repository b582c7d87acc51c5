"""The groups of a graph in running order, and the buffers that pass values between them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fuseplan.dtypes import DType
from fuseplan.fusion.groups import Group, Value
from fuseplan.fusion.problems import POSITION, Access
from fuseplan.fusion.terms import Term, Terms, tidy, walk
from fuseplan.graph.node import Kind
from fuseplan.layout import Order, Shape, dense_strides

SIBLINGS_TRIED = 4  # of the groups that read one buffer; keeps planning linear


class Schedule:
    """Places work in groups. Buffers are numbered; those from `first_temporary` on are ours."""

    def __init__(self, first_temporary: int) -> None:
        self.terms = Terms()
        self.groups: list[Group] = []
        self.first_temporary = first_temporary
        self.temporaries: dict[int, int] = {}  # bytes, by buffer
        self._last_writer: dict[int, int] = defaultdict(lambda: -1)
        self._readers: dict[int, list[Group]] = defaultdict(list)

    def allocate(self, shape: Shape, dtype: DType, order: Order | None) -> Access:
        buffer = self.first_temporary + len(self.temporaries)
        self.temporaries[buffer] = math.prod(shape) * dtype.size
        return tidy(Access(buffer, dtype, 0, dense_strides(shape, order)), shape)

    def load(self, access: Access, shape: Shape) -> Value:
        term = self.terms.load(tidy(access, shape))
        return Value(term, shape, after=self._last_writer[access.buffer])

    def begin(self, shape: Shape, kind: Kind, anchor: Any, after: int) -> Group:
        self.groups.append(Group(len(self.groups), shape, kind, anchor, after))
        return self.groups[-1]

    def place(self, term: Term, after: int, shape: Shape, kind: Kind, anchor: Any = None) -> Group:
        """A group for this term: a sibling that sweeps the same space, or else a new one."""
        loads = {found.value.buffer for found in walk([term]) if found.op == "load"} - {POSITION}
        nearby = {group for buffer in loads for group in self._readers[buffer][-SIBLINGS_TRIED:]}
        for group in sorted(nearby.union(self.groups[-1:]), key=lambda group: -group.index):
            fits = group.index > after and group.shape == shape and _mixes(group, kind, anchor)
            if fits and group.admit(term):
                break
        else:
            group = self.begin(shape, kind, anchor, after)
            group.admit(term)
        if kind is not Kind.POINTWISE:
            group.kind, group.anchor = kind, anchor
        for buffer in loads:
            if self._readers[buffer][-1:] != [group]:
                self._readers[buffer].append(group)
        return group

    def write(self, value: Value, target: Access) -> None:
        """Store a value through an access over its own shape."""
        if 0 in value.shape:
            return
        access = tidy(target, value.shape)
        if value.group is None:
            group = self.place(value.term, value.after, value.shape, Kind.POINTWISE)
        elif (moved := value.to_group(access)) is not None:
            group, access = value.group, moved
        else:
            return self.write(self.free(value, None), target)
        group.stores.append((value.term, access))
        group.calls |= value.calls
        self._last_writer[access.buffer] = max(self._last_writer[access.buffer], group.index)

    def store(self, value: Value, order: Order | None) -> Value:
        """The value as a plain load. A new buffer gets this order of axes if it can."""
        if value.group is None:
            if value.term.op == "load" and value.term.value.buffer != POSITION:
                return value
        else:
            for term, access in value.group.stores:
                if term is value.term and (moved := value.from_group(access)):
                    return self.load(moved, value.shape)
            wanted = Access(POSITION, value.term.dtype, 0, dense_strides(value.shape, order))
            if value.to_group(wanted) is None:
                order = value.order
        target = self.allocate(value.shape, value.term.dtype, order)
        self.write(value, target)
        return self.load(target, value.shape)

    def free(self, value: Value, order: Order | None) -> Value:
        """The value in a form that any later group can compute."""
        if value.group is None:
            return value
        term = value.term
        if term.op != "retype" or term.args[0].dtype.bits >= term.dtype.bits:
            return self.store(value, order)
        # Widen after the trip through memory, not before it.
        narrow = self.store(value._replace(term=term.args[0]), order)
        wide = self.terms.make(term.op, term.dtype, (narrow.term,), term.value, term.operand_types)
        return narrow._replace(term=wide)

    def live_groups(self) -> list[Group]:
        """Without the stores that nothing reads, as happens upstream of an empty tensor."""
        read: set[int] = set()
        for group in reversed(self.groups):
            group.stores = [
                (term, to)
                for term, to in group.stores
                if to.buffer < self.first_temporary or to.buffer in read
            ]
            if group.stores:
                read.update(access.buffer for access in group.reads())
        return [group for group in self.groups if group.stores]


def _mixes(group: Group, kind: Kind, anchor: Sequence[Any] | None) -> bool:
    if Kind.POINTWISE in (kind, group.kind):
        return {kind, group.kind} <= {Kind.POINTWISE, Kind.REDUCTION}
    return (kind, anchor) == (group.kind, group.anchor)
