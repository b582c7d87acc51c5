"""A buffer that is written in parts looks ahead, so that no view of it needs a copy."""

from collections.abc import Iterator, Sequence

from fuseplan.fusion.layouts import innermost
from fuseplan.fusion.problems import Access
from fuseplan.fusion.terms import tidy
from fuseplan.graph.node import Node, Users
from fuseplan.graph.ops.views import RESHAPE, TRANSPOSE
from fuseplan.layout import Order, dense_strides, restride

MOST_VIEWS = 4


def chains(node: Node, users: Users) -> Iterator[list[Node]]:
    """The node, followed by any reshapes and transposes of it, each of the one before."""
    found = [[node]]
    for chain in found:
        yield chain
        views = (x for x in users[chain[-1]] if x and x.op in (RESHAPE, TRANSPOSE))
        found += ([*chain, view] for view in views if len(chain) <= MOST_VIEWS)


def seen_from_first(chain: Sequence[Node], access: Access) -> Access | None:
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


def order_for_reshape(node: Node, users: Users, order: Order | None) -> Order | None:
    """This order; or one with the same innermost axis that lets the node be reshaped."""
    axes, last = tuple(range(len(node.shape))), node
    while len(users[last]) == 1 and (view := users[last][0]):
        if view.op is RESHAPE:
            strides = dense_strides(node.shape, order)
            needs_copy = restride(last.shape, tuple(strides[a] for a in axes), view.shape) is None
            is_as_good = innermost(node.shape, axes) == innermost(node.shape, order)
            return axes if needs_copy and is_as_good else order
        if view.op is not TRANSPOSE:
            break
        axes, last = tuple(axes[axis] for axis in view.attrs["axes"]), view
    return order
