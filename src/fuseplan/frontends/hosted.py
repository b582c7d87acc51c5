"""A call that a framework takes into its own graph, as one op on flat lists of arrays."""

from collections.abc import Callable, Hashable

from fuseplan.errors import GraphError
from fuseplan.frontends import trees
from fuseplan.frontends.arguments import Fixed, fixed_key, is_float
from fuseplan.frontends.fuse import Args, Fused, Kwargs
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.op_lists import OpList
from fuseplan.frontends.results import Results
from fuseplan.frontends.trees import Place, Tree
from fuseplan.graph.calls import Tensor, is_array
from fuseplan.runtime.arrays.meta import Array

Declare = Callable[[Graph, str, Array], Tensor]


class HostedCall:
    def __init__(self, fused: Fused, args: Args, kwargs: Kwargs) -> None:
        skeleton, arrays = trees.parted((args, kwargs), is_array)
        scalars: list[float] = []

        def placed(leaf: Array) -> object:
            if not is_float(leaf):
                return leaf
            scalars.append(float(leaf))
            return Place(len(arrays) + len(scalars) - 1)

        self._skeleton = trees.mapped(skeleton, placed)  # it counts the arrays, then the scalars
        self._fused, self.arrays, self.scalars = fused, arrays, tuple(scalars)

    def traced(self, declare: Declare) -> tuple[OpList, Results]:
        graph = Graph()
        inputs = [declare(graph, f"array {n}", x) for n, x in enumerate(self.arrays)]
        scalars = [graph.scalar(f"scalar {n}") for n in range(len(self.scalars))]
        results = self._fused._results(*trees.filled(self._skeleton, [*inputs, *scalars]))
        if any(y.node.graph not in (None, inputs[0].node.graph) for y in results.tensors):
            raise GraphError(f"a result of {results.name} comes from the inputs of another graph.")
        return OpList.of(inputs, scalars, results.tensors, self._fused._options), results

    def cached(self, declare: Declare, arrays: Hashable) -> tuple[OpList, Results]:
        """`arrays` is all that the trace learns of them."""
        key, known = (arrays, _key(self._skeleton)), self._fused._op_lists
        return known.get(key) or known.put(key, self.traced(declare))


def _key(tree: Tree) -> Hashable:
    if isinstance(tree, dict):
        return type(tree), *((name, _key(item)) for name, item in tree.items())
    if isinstance(tree, list | tuple):
        return type(tree), *map(_key, tree)
    return (Fixed, fixed_key(tree.value)) if type(tree) is Fixed else fixed_key(tree)
