"""What a group is built around. A group of pointwise work alone has no anchor."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fuseplan.fusion.problems import Access
from fuseplan.fusion.terms import Term
from fuseplan.graph.node import Node
from fuseplan.graph.windows import Window
from fuseplan.layout import Shape

if TYPE_CHECKING:
    from fuseplan.fusion.groups import Value


@dataclass(frozen=True)
class Computed:
    """An operand that no group stores."""

    operand: Access  # over `shape`, in a buffer that stands for it
    factors: Shape  # of the axes of `shape`, one after another
    shape: Shape
    term: Term  # over `factors`


@dataclass(frozen=True)
class ContractionAnchor:
    node: Node
    a: Access
    b: Access
    ends: Access | None = None
    computed: tuple[Computed, ...] = ()


@dataclass(frozen=True, eq=False)
class AttentionAnchor:
    node: Node
    arrays: dict[str, Access]
    formulas: dict[str, Term]  # over the scores
    values: dict[Node, "Value"]  # of the node's operands, all free
    computed: tuple[Computed, ...] = ()  # q, k and v, if they are widened from FP8


@dataclass(frozen=True)
class ReductionAnchor:
    axes: tuple[int, ...]


@dataclass(frozen=True)
class WindowAnchor:
    sliding: dict[int, Window]  # by axis
    transposed: bool


@dataclass(frozen=True, eq=False)
class UpdateAnchor:
    """Stores that must follow the earlier ones to their buffer, so nothing joins them."""

    # It only copies an input to the output that is updated, and is skipped if those are one array.
    is_copy: bool = False


Anchor = ContractionAnchor | AttentionAnchor | ReductionAnchor | WindowAnchor | UpdateAnchor | None


def can_share(first: Anchor, second: Anchor) -> bool:
    """Whether work on one shape, with these anchors, can be done by one kernel."""
    if first is None or second is None:
        return isinstance(first or second, ReductionAnchor | None)
    return first == second
