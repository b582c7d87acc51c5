"""What a fused function returns: as the outputs of a graph, and in the form that it gave them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fuseplan.errors import BindError, GraphError
from fuseplan.frontends import trees
from fuseplan.frontends.arguments import unused_name
from fuseplan.frontends.graph import Graph
from fuseplan.frontends.trees import Path, Place, Tree
from fuseplan.graph.calls import Tensor
from fuseplan.graph.ops.sources import full
from fuseplan.runtime.arrays.meta import Array, ArrayMeta


class Results(NamedTuple):
    name: str  # of the function
    skeleton: Tree
    tensors: list[Tensor]

    def former(self) -> Callable[[list[Array]], Tree]:
        """A quick function that puts arrays in the tensors' places."""
        skeleton = self.skeleton
        if type(skeleton) is Place:
            return operator.itemgetter(0)
        if type(skeleton) in (tuple, list) and all(type(x) is Place for x in skeleton):
            return type(skeleton)
        return functools.partial(trees.filled, skeleton)

    def places_of(self, out: Tree) -> list[int]:
        """For each of the arrays in `out`, the result that it takes. Dicts match by key."""
        ours, theirs = (_leaves(tree) for tree in (self.skeleton, out))
        if ours.keys() == theirs.keys():
            return [ours[path].number for path in theirs]
        is_flat = all(len(path) < 2 and str not in map(type, path) for path in (*ours, *theirs))
        if not is_flat or len(ours) != len(theirs):
            raise BindError(
                f"out must be {len(ours)} array(s), one for each result of {self.name} and nested"
                " as those are."
            )
        return list(range(len(ours)))


def _leaves(tree: Tree) -> dict[Path, Tree]:
    return {path: leaf for path, leaf in trees.by_path(tree) if leaf is not None}


def results_of(name: str, returned: Tree) -> Results:
    skeleton, found = trees.parted(returned, lambda leaf: leaf is not None)
    if not found or not all(isinstance(x, Tensor | np.generic) for x in found):
        raise GraphError(
            f"{name} must return a tensor, or tuples, lists and dicts of tensors, computed from"
            f" its arguments; got {returned!r:.80}."
        )
    tensors = [x if isinstance(x, Tensor) else full((), x, x.dtype) for x in found]
    return Results(name, skeleton, tensors)


def declare_outputs(
    graph: Graph, results: Results, out: Tree, targets: Sequence[tuple[ArrayMeta, int]]
) -> None:
    """`targets` are the arrays of `out`, with their alignments."""
    paths = {place.number: path for path, place in _leaves(results.skeleton).items()}
    places = range(len(results.tensors)) if out is None else results.places_of(out)
    if out is not None and len(targets) != len(places):
        raise BindError(f"out must be {len(places)} array(s), but has only {len(targets)}.")
    for number, place in enumerate(places):
        keys = "".join(f"[{key!r}]" for key in paths.get(place, ["saved", place]))
        name, result = unused_name(graph, f"out{keys}"), results.tensors[place]
        if out is None:
            graph.output(name, result)
            continue
        meta, alignment = targets[number]
        check_target(name, meta.shape, meta.dtype, result.shape, result.dtype)
        try:
            graph.output(name, result, strides=meta.strides, alignment=alignment)
        except GraphError as error:
            raise BindError(str(error)) from None


def check_target(
    name: str, shape: object, dtype: object, wanted: object, its_dtype: object
) -> None:
    if (shape, dtype) != (wanted, its_dtype):
        raise BindError(
            f"{name} is {dtype} of shape {shape}, but the result is {its_dtype} of shape {wanted}."
            " Pass an array like that, or cast the result."
        )
