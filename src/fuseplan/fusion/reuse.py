"""The fuser's part for a formula that several kernels need, as a residual stream's layers do.

The kernel that is at hand computes it, and stores it too. Later ones load that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fuseplan.dtypes import BOOL
from fuseplan.fusion.groups import Value
from fuseplan.fusion.problems import distinct_bytes
from fuseplan.fusion.terms import loads, walk
from fuseplan.graph.node import Kind, Node
from fuseplan.graph.ops.indexing import GATHER
from fuseplan.graph.ops.views import BROADCAST
from fuseplan.layout import present_count

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

WAVES = ("sin", "cos", "tan")
LEAST_REPEATS = 4
SHORT_FORMULA = 8  # terms
LONG_FORMULA, MOST_CACHED = 32, 1 << 22  # terms; and elements, which then stay in the L2 cache
LEAST_COUNT = 1 << 18  # of one reader's elements; fewer take less time than a launch
# Of a reader that is large enough for a few instructions a thread to outweigh a launch.
HUGE_COUNT, MANY_REPEATS = 1 << 24, 1024


def _bytes_read(value: Value) -> float:
    """For each element."""
    terms, count = walk([value.term]), present_count(value.shape)
    gathered = sum(term.dtype.size for term in terms if term.op == "gather")
    return gathered + sum(float(distinct_bytes(x, value.shape)) for x in loads(terms)) / count


class Reuse:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._schedule = fuser, fuser.schedule
        self._copies: dict[Node, Value] = {}

    def note(self, node: Node, value: Value) -> None:
        """When a node has been lowered."""
        fuser = self._fuser
        if value.group or node.op.kind is not Kind.POINTWISE or len(fuser.users[node]) < 2:
            return
        if 0 in node.shape or self._schedule.is_constant(value):
            return
        # A store and a load would cost twice its size; and each further part saves half of that.
        is_written = node in fuser.written
        if is_written and fuser.written[node].buffer in self._schedule.state:
            return  # its users can still join the kernel that writes it
        if _bytes_read(value) > node.dtype.size * (1.1 if is_written else 2.1):
            self._copies[node] = fuser.stored_once(node)
            fuser.values[node] = value

    def _repeats_work(self, node: Node, operand: Node) -> bool:
        """Whether it broadcasts or gathers what costs more than a kernel of its own."""
        value = self._fuser.values.get(operand)
        if value is None or value.group or not operand.shape:
            return False
        is_table = node.op is GATHER and operand is node.inputs[0]
        if node.op.kind is not Kind.POINTWISE and node.op is not BROADCAST and not is_table:
            return False
        count, own = present_count(node.shape), present_count(operand.shape)
        if not 0 < LEAST_REPEATS * own <= count:
            return False
        is_large, is_shared = count >= LEAST_COUNT, len(self._fuser.users[operand]) > 1
        if not is_large and not is_shared:
            return False
        ops = [term.op for term in walk([value.term])]
        if is_table:
            return count >= MOST_CACHED and len(ops) > SHORT_FORMULA
        is_mask = operand.dtype is BOOL  # it stays a formula, in which attention finds its bounds
        if is_large and len(ops) > LONG_FORMULA and own <= MOST_CACHED and not is_mask:
            return True
        if node.op is BROADCAST:
            return False
        if is_large and is_shared and "gather" in ops:
            return True
        # A store now would come after the kernel that has another operand at hand.
        is_free = not any(x.group for x in map(self._fuser.values.get, node.inputs) if x)
        if is_free and count >= max(HUGE_COUNT, MANY_REPEATS * own) and "divide" in ops:
            return True
        return any(op in WAVES for op in ops)

    def prepare(self, node: Node) -> None:
        """When it is about to be."""
        for operand in node.inputs:
            is_at_hand = node.op.kind is Kind.WINDOW and operand in self._fuser.written
            if is_at_hand or self._repeats_work(node, operand):
                self._fuser.stored_once(operand)
            copy = self._copies.get(operand)
            if copy and copy.after < len(self._schedule.groups) - 1:
                self._fuser.values[operand] = self._copies.pop(operand)
