"""What autograd keeps of attention's forward pass, so that backward does not run it again."""

from collections.abc import Mapping, Sequence

from fuseplan.graph.attention.nodes import ATTENTION, BYPRODUCT, Attending
from fuseplan.graph.calls import Tensor, as_one_call, node_of
from fuseplan.graph.node import Node, ancestors, substituted


def with_saved(results: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """The results and further ones; and the places among those of each attention's y and lse."""
    nodes = [node_of(result) for result in results]
    ys = [x for x in ancestors(nodes) if x.op is ATTENTION and x.attrs["result"] == "y"]

    def further() -> list[Tensor]:
        pairs = ((y, Attending.of(y).byproduct(y)) for y in ys)
        return [Tensor(x) for pair in pairs for x in pair if x not in nodes]

    every = [*results, *as_one_call("saved", (*results,), further)]
    ys_places = [next(n for n, x in enumerate(every) if node_of(x) is y) for y in ys]
    lses = [n for n, x in enumerate(every) if n >= len(results) and x.node.op is BYPRODUCT]
    return every, [place for pair in zip(ys_places, lses, strict=True) for place in pair]


def reading(
    gradients: Sequence[Tensor], made: Sequence[Tensor], saved: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients with each saved y and lse in the place of the one that is made."""
    pairs = zip(made[::2], saved[::2], saved[1::2], strict=True)
    known = {old.node: (y.node, lse.node) for old, y, lse in pairs}

    def replacement(node: Node, _: Mapping[Node, Node]) -> Node | None:
        source = node.inputs[0] if node.op is BYPRODUCT else node
        return known[source][node is not source] if source in known else None

    def found() -> list[Tensor]:
        new = substituted((x.node for x in gradients), replacement)
        return [Tensor(new[x.node]) for x in gradients]

    return as_one_call("saved", (*gradients,), found) if saved else [*gradients]
