"""The fuser's part for where to build what is written in parts, or through another shape. It looks
ahead, so that no view or concatenation of that needs a copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from fuseplan.fusion.groups import Value, row_major
from fuseplan.fusion.layouts import innermost
from fuseplan.fusion.problems import Access
from fuseplan.fusion.terms import tidy
from fuseplan.graph.node import Node, Users
from fuseplan.graph.ops.views import CONCATENATE, RESHAPE, TRANSPOSE
from fuseplan.layout import Order, dense_strides, restride

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

MOST_VIEWS = 4


class Destinations:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._begun = fuser, fuser.begun

    def of(
        self, node: Node, parts: Sequence[Value], fits: Callable[[Access], bool] = lambda _: True
    ) -> Access:
        """Where to build a node from these: in an output array, or else in a new buffer."""
        fuser = self._fuser
        if node in self._begun:
            return self._begun[node]
        for chain in _chains(node, fuser.users):
            targets = fuser.unwritten.get(chain[-1], [])
            target = targets and _seen_from_first(chain, targets[-1])
            if target and fits(target):
                targets.pop()
                return target
        order = _order_for_reshape(node, fuser.users, fuser.orders[node])
        is_fit = fits(row_major(node.shape).moved(dense_strides(node.shape, order)))
        return fuser.schedule.allocate(node.shape, node.dtype, order if is_fit else None, *parts)

    def within_whole(
        self, node: Node, parts: Sequence[Value], fits: Callable[[Access], bool] = lambda _: True
    ) -> Access:
        """The same, or its place in a concatenation that alone uses it, through any views."""
        users, chain = self._fuser.users, [node]
        while node not in self._begun and (user := _only_user(chain[-1], users)):
            if user.op is CONCATENATE:
                place = self._place_in(user, chain[-1], parts)
                target = place and _seen_from_first(chain, place)
                return target if target and fits(target) else self.of(node, parts, fits)
            if user.op not in (RESHAPE, TRANSPOSE):
                break
            chain.append(user)
        return self.of(node, parts, fits)

    def _place_in(self, whole: Node, part: Node, values: Sequence[Value]) -> Access | None:
        # A buffer for constants could not take the other parts.
        if whole.inputs.count(part) > 1 or self._fuser.schedule.is_constant(*values):
            return None
        self._begun[whole], axis = self.within_whole(whole, values), whole.attrs["axis"]
        start = sum(x.shape[axis] for x in whole.inputs[: whole.inputs.index(part)])
        return from_start(self._begun[whole], axis, start)


def from_start(access: Access, axis: int, start: int) -> Access:
    return access.moved(access.strides, by=start * access.strides[axis])


def _only_user(node: Node, users: Users) -> Node | None:
    return users[node][0] if len(users[node]) == 1 else None


def _chains(node: Node, users: Users) -> Iterator[list[Node]]:
    """The node, followed by any reshapes and transposes of it, each of the one before."""
    found = [[node]]
    for chain in found:
        yield chain
        views = (x for x in users[chain[-1]] if x and x.op in (RESHAPE, TRANSPOSE))
        found += ([*chain, view] for view in views if len(chain) <= MOST_VIEWS)


def _seen_from_first(chain: Sequence[Node], access: Access) -> Access | None:
    """An access over a chain's last node as one over its first, if strides can say it."""
    for view in reversed(chain[1:]):
        source = view.inputs[0].shape
        if view.op is TRANSPOSE:
            axes = view.attrs["axes"]
            access = access.moved([access.strides[axes.index(a)] for a in range(len(axes))])
        elif (strides := restride(view.shape, access.strides, source)) is not None:
            access = tidy(access.moved(strides), source)
        else:
            return None
    return access


def _order_for_reshape(node: Node, users: Users, order: Order | None) -> Order | None:
    """This order; or one with the same innermost axis that lets the node be reshaped."""
    axes, last = tuple(range(len(node.shape))), node
    while view := _only_user(last, users):
        if view.op is RESHAPE:
            strides = dense_strides(node.shape, order)
            needs_copy = restride(last.shape, tuple(strides[a] for a in axes), view.shape) is None
            is_as_good = innermost(node.shape, axes) == innermost(node.shape, order)
            return axes if needs_copy and is_as_good else order
        if view.op is not TRANSPOSE:
            break
        axes, last = tuple(axes[axis] for axis in view.attrs["axes"]), view
    return order
