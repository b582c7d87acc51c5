"""Attention and its gradients in other primitives, with the scores stored.

This is its definition: the reference computes it, and the general engines run it. Each sequence has
whole axes of its own, even if it is packed, so that a NaN in one reaches no other.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from fuseplan.dtypes import INT64
from fuseplan.graph.attention.nodes import BYPRODUCT, Attending
from fuseplan.graph.calls import Tensor, tensor_of
from fuseplan.graph.node import INPUT, NUMBER, Node
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import maximum, minimum, where
from fuseplan.graph.ops.contractions import matmul
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.elementary import exp, log
from fuseplan.graph.ops.indexing import rows_of
from fuseplan.graph.ops.sources import full, positions
from fuseplan.graph.ops.views import broadcast_to
from fuseplan.graph.sizes import Size
from fuseplan.lazy import cached_property


class Stretch(NamedTuple):
    """Each sequence's queries, or its keys."""

    begin: Tensor
    end: Tensor
    places: Tensor  # 0, 1, 2, ... along their axis of the scores
    is_whole: bool

    @property
    def exists(self) -> Tensor:
        return (self.places >= self.begin) & (self.places < self.end)


def stretch(attending: Attending, side: str) -> Stretch:
    """Of the side "q" or "kv". Lengths and offsets that are out of range are clamped."""
    length = attending.space[2 if side == "q" else 3]
    places = positions((1, 1, length, 1) if side == "q" else (1, 1, 1, length))
    lengths, offsets = (attending.arrays.get(f"{side}_{each}") for each in ("lengths", "offsets"))

    def clamped(x: Tensor, low: Tensor) -> Tensor:
        return minimum(maximum(retype(x, INT64), low), Size(length))

    begin, end = tensor_of(0), tensor_of(Size(length))
    if lengths is not None:
        end = clamped(lengths, begin)
    elif offsets is not None:
        begin = clamped(offsets[:-1], begin)
        end = clamped(offsets[1:], begin)
    return Stretch(begin, end, places, lengths is None and offsets is None)


def unpaged(attending: Attending, name: str) -> Tensor:
    """k or v, with each sequence's pages one after another."""
    x, (sequences, *_, keys) = attending.arrays[name], attending.space
    table = attending.arrays.get("page_table")
    if table is None:
        return x
    shape = (sequences, x.shape[1], keys, x.shape[3])
    if 0 in x.shape:
        return full(shape, 0, x.dtype)
    pages = rows_of(x, table.reshape(sequences, table.shape[2]))
    return pages.transpose((0, 2, 1, 3, 4)).reshape(shape)


class Decomposition:
    """Its results have the type that sums are made in."""

    def __init__(self, attending: Attending) -> None:
        self._attending, self._space = attending, attending.space
        self._arrays, self._factor = attending.arrays, attending.formulas.get("factor")
        self._queries, self._keys = stretch(attending, "q"), stretch(attending, "kv")
        self._wide, self._key_heads = attending.dtype.compute, attending.arrays["k"].shape[1]
        self._group = self._space[1] // (self._key_heads or 1)

    def result(self, name: str) -> Tensor:
        if name == "lse":
            lse = self._only(self._softmax[1], self._queries, -math.inf)
            return _largest(lse, 0) if "q_offsets" in self._arrays else lse
        if name == "y":
            probabilities, lse = self._softmax
            y = self._by_queries(self._dropped(probabilities), self._operand("v"))
            return self._of_queries(where(lse == -math.inf, 0, y))
        if name == "dv":
            return self._of_keys(self._by_keys(self._dropped(self._recomputed), "dy"))
        return self.through_products(name, math.prod(self._modified[1:], start=self.dscores))

    def through_products(self, name: str, gradient: Tensor) -> Tensor:
        """dq or dk, from the gradient of the scaled products."""
        if gradient is not self.dscores:  # a slope may be NaN under a mask
            gradient = where(self._recomputed == 0, 0, gradient)
        if name == "dq":
            product = self._of_queries(self._by_queries(gradient, self._operand("k")))
        else:
            product = self._of_keys(self._by_keys(gradient, "q"))
        return product * self._attending.formulas["scale"]

    @property
    def scores(self) -> Tensor:
        """After the mod, and before the masks."""
        return self._modified[0]

    @cached_property
    def dscores(self) -> Tensor:
        dprobabilities = self._dropped(self._by_queries(self._operand("dy"), self._operand("v").mT))
        p = self._recomputed
        return where(p == 0, 0, p * (dprobabilities - self._arrays["delta"]))

    def dsinks(self) -> Tensor:
        lse = self._arrays["lse"]
        each = where(lse == -math.inf, 0, exp(self._arrays["sinks"] - lse) * self._arrays["delta"])
        return -reductions.sum(self._only(each, self._queries), (0, 2), keepdims=True)

    @cached_property
    def scaled(self) -> Tensor:
        products = self._by_queries(self._operand("q"), self._operand("k").mT)
        return products * self._attending.formulas["scale"]

    @cached_property
    def largest(self) -> Tensor:
        """Of each row's logits."""
        sinks, largest = self._arrays.get("sinks"), _largest(self._masked, 3)
        return largest if sinks is None else maximum(largest, sinks)

    @cached_property
    def _modified(self) -> list[Tensor]:
        attending, scaled = self._attending, self.scaled
        return attending.mod.applied(scaled, attending.captured) if attending.mod else [scaled]

    @cached_property
    def _masked(self) -> Tensor:
        queries, keys, (left, right, is_bottom_right) = (
            self._queries,
            self._keys,
            self._attending.band,
        )
        masks = [side.exists for side in (queries, keys) if not side.is_whole]
        diagonal = keys.end - queries.end if is_bottom_right else keys.begin - queries.begin
        distance = keys.places - queries.places - diagonal
        masks += [] if left is None else [distance >= Size(-left)]
        masks += [] if right is None else [distance <= Size(right)]
        masks += [x for name, x in self._attending.formulas.items() if name == "keeps"]
        scores = broadcast_to(self.scores, self._space)
        return where(functools.reduce(operator.and_, masks), scores, -math.inf) if masks else scores

    @cached_property
    def _softmax(self) -> tuple[Tensor, Tensor]:
        """The probabilities, and the lse."""
        sinks, is_strict = self._arrays.get("sinks"), self._attending.is_strict
        largest = self.largest
        shift = largest if is_strict else where(largest == -math.inf, 0, largest)
        grown = exp(self._masked - shift)
        total = reductions.sum(grown, 3, keepdims=True)
        total = total if sinks is None else total + exp(sinks - shift)
        return grown * where(total == 0, 0, 1 / total), shift + log(total)

    @cached_property
    def _recomputed(self) -> Tensor:
        """The probabilities, from the lse."""
        lse = self._arrays["lse"]
        return where((self._masked == -math.inf) | (lse == -math.inf), 0, exp(self._masked - lse))

    def _dropped(self, x: Tensor) -> Tensor:
        return x if self._factor is None else x * self._factor

    def _operand(self, name: str) -> Tensor:
        """For each sequence, with zeros for what is not its own."""
        is_keys = name in ("k", "v")
        x = unpaged(self._attending, name) if is_keys else self._arrays[name]
        x = broadcast_to(x, (self._space[0], *x.shape[1:]))
        return self._only(x, self._keys if is_keys else self._queries)

    def _only(self, x: Tensor, side: Stretch, other: float = 0) -> Tensor:
        """The rows of x that exist."""
        if side.is_whole:
            return x
        return where(side.exists.mT if side is self._keys else side.exists, x, other)

    def _by_queries(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b, where a group of a's heads shares one of b's."""
        sequences, heads, queries, depth = a.shape
        grouped = retype(a, b.dtype).reshape(
            sequences, self._key_heads, self._group, queries, depth
        )
        product = matmul(grouped, b[:, :, None], self._wide)
        return product.reshape(sequences, heads, queries, b.shape[3])

    def _by_keys(self, weights: Tensor, name: str) -> Tensor:
        """weights.mT @ an operand, summed over each group of heads."""
        b, (sequences, _, queries, _) = self._operand(name), self._space
        lead = (sequences, self._key_heads, self._group * queries)
        a = retype(weights, b.dtype).reshape(*lead, weights.shape[3])
        return matmul(a.mT, b.reshape(*lead, b.shape[3]), self._wide)

    def _of_queries(self, x: Tensor) -> Tensor:
        x = self._only(x, self._queries)
        return reductions.sum(x, 0, keepdims=True) if "q_offsets" in self._arrays else x

    def _of_keys(self, x: Tensor) -> Tensor:
        x = self._only(x, self._keys)
        return reductions.sum(x, 0, keepdims=True) if "kv_offsets" in self._arrays else x


def _largest(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] == 0:
        return full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), -math.inf, x.dtype)
    return reductions.max(x, axis, keepdims=True)


def decomposed(node: Node, results: Sequence[str]) -> tuple[dict[Node, Node], list[Node]]:
    """Results of an attention node, or of a byproduct's, in a graph of their own. That starts from
    inputs that stand in for the node's, and these are given too, each with its original."""
    node = node.inputs[0] if node.op is BYPRODUCT else node
    inputs = [
        x if x.op is NUMBER else Node(INPUT, (), x.shape, x.dtype, {"name": str(n)}, weak=x.weak)
        for n, x in enumerate(node.inputs)
    ]
    decomposition = Decomposition(Attending.of(node, inputs))
    originals = {x: old for x, old in zip(inputs, node.inputs, strict=True) if x is not old}
    return originals, [decomposition.result(name).node for name in results]
