"""The fuser's part for outputs that replace an input which later kernels still read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fuseplan.fusion.anchors import UpdateAnchor
from fuseplan.fusion.groups import MAX_TERMS, Value
from fuseplan.fusion.problems import POSITION, Access
from fuseplan.fusion.terms import loads, tables, tidy, walk
from fuseplan.graph.node import Node
from fuseplan.layout import Shape

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

MOST_TERMS = 5  # of a value that is computed as late as it is stored


class Late(NamedTuple):
    node: Node
    target: Access
    old: Access  # the same array, as the input


class Overwriter:
    def __init__(self, fuser: Fuser, late: Sequence[Late]) -> None:
        self._fuser, self._schedule = fuser, fuser.schedule
        self._late = defaultdict[Node, list[Late]](list)
        for each in late:
            self._late[each.node].append(each)
        self._stores = defaultdict[Shape, list[tuple[Value, Access]]](list)

    def note(self, node: Node) -> None:
        """A value waits in a buffer, unless it follows from its own old element, as a counter's."""
        for _, target, old in self._late.get(node, ()):
            value = self._fuser.values[node]
            terms = walk([value.term])
            reads = {x for x in loads(terms) if x.buffer != POSITION}
            is_own = reads <= {tidy(old, node.shape)} and not tables(terms)
            if value.group or not is_own or len(terms) > MOST_TERMS:
                held = self._schedule.allocate(
                    node.shape, node.dtype, self._fuser.orders[node], value
                )
                self._schedule.write(value, held)
                value = self._schedule.load(held, node.shape)
            self._stores[node.shape].append((value, target))

    def finish(self) -> None:
        count = MAX_TERMS // (MOST_TERMS + 1)
        for stores in self._stores.values():
            for first in range(0, len(stores), count):
                self._schedule.overwrite(UpdateAnchor(), *stores[first : first + count])
