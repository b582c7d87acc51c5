"""Einstein summation, as a chain of matmuls."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuseplan.dtypes import INT32, promote
from fuseplan.graph.calls import Operand, Tensor, public
from fuseplan.graph.node import fail
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arranging import diagonal
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.views import array_of, reshape

__all__ = ["einsum"]

TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Labels = Sequence[str]  # a letter for each axis; those of an ellipsis are numbered from the right


class Factor(NamedTuple):
    tensor: Tensor
    labels: Labels

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, groups: Sequence[Labels]) -> Tensor:
        """With one axis for each group of labels. One that it lacks counts as size 1."""
        order = [self.labels.index(x) for group in groups for x in group if x in self.labels]
        turned = self.tensor if order == sorted(order) else self.tensor.transpose(order)
        return reshape(turned, [math.prod(self.sizes.get(x, 1) for x in group) for group in groups])


@public()
def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """The sum of products that the subscripts describe, as in NumPy: "bij,bjk->bik"."""
    tensors = [Tensor(array_of(x)) for x in operands]
    terms, output = _parsed(subscripts, tensors)
    dtype = functools.reduce(promote, (x.dtype for x in tensors))
    factors = [_distinct(retype(x, dtype), term) for x, term in zip(tensors, terms, strict=True)]
    sizes = _sizes(subscripts, factors)
    factors = [_unbroadcast(factor, sizes) for factor in factors]
    only_moves = len(factors) == 1 and len(factors[0].labels) == len(output)
    while len(factors) > 1:
        pairs = itertools.combinations(range(len(factors)), 2)
        pair = min(pairs, key=lambda pair: _cost(factors, pair, output, sizes))
        product = _product(factors[pair[0]], factors[pair[1]], _needed(factors, pair, output))
        factors = [product, *(x for number, x in enumerate(factors) if number not in pair)]
    result = _summed(factors[0], set(output)).arranged([[label] for label in output])
    return retype(result, dtype if dtype.is_float or only_moves else promote(dtype, INT32))


def _parsed(subscripts: object, tensors: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    left, arrow, right = str(subscripts).replace(" ", "").partition("->")
    *inputs, result = matches = [TERM.fullmatch(term) for term in (*left.split(","), right)]
    if not isinstance(subscripts, str) or not all(matches) or len(inputs) != len(tensors):
        raise fail(
            f"subscripts must have letters for each of the {len(tensors)} operand(s), as in"
            f" 'ij,jk->ik'; got {subscripts!r:.60}."
        )
    terms = []
    for match, tensor in zip(filter(None, inputs), tensors, strict=True):
        before, dots, after = match.groups()
        spare = tensor.ndim - len(before) - len(after)
        if spare < 0 or (spare and not dots):
            raise fail(f"{match[0]!r} must have a letter for each axis of shape {tensor.shape}.")
        terms.append([*before, *map(str, range(spare)[::-1]), *after])
    counts = Counter(label for term in terms for label in term)
    dotted = sorted(filter(str.isdigit, counts), key=int, reverse=True)
    if not arrow:
        return [*terms], dotted + sorted(x for x in counts if x.isalpha() and counts[x] == 1)
    assert result
    before, dots, after = result.groups()
    output = [*before, *(dotted if dots else ()), *after]
    if len(set(output)) < len(output) or not counts.keys() >= set(output) or (dotted and not dots):
        raise fail(
            f"the result {right!r} of {subscripts!r} must have distinct letters of the operands,"
            " and their '...' if that stands for any axis."
        )
    return [*terms], output


def _distinct(x: Tensor, labels: Labels) -> Factor:
    """A label that repeats takes a diagonal."""
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            if x.shape[first] != x.shape[second]:
                raise fail(f"{labels[first]!r} names axes of unequal sizes in shape {x.shape}.")
            others = [label for axis, label in enumerate(labels) if axis not in (first, second)]
            return _distinct(diagonal(x, 0, first, second), [*others, labels[first]])
    return Factor(x, labels)


def _sizes(subscripts: str, factors: Sequence[Factor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for label, size in (pair for factor in factors for pair in factor.sizes.items()):
        old = sizes.setdefault(label, size)
        if old is not size and old != size and size != 1:
            if old != 1:
                shapes = ", ".join(str(factor.tensor.shape) for factor in factors)
                name = label if label.isalpha() else "..."
                raise fail(f"{name!r} of {subscripts!r} is both {old} and {size} in {shapes}.")
            sizes[label] = size
    return sizes


def _unbroadcast(factor: Factor, sizes: Mapping[str, int]) -> Factor:
    """Without the axes of size 1 that stretch to another operand's."""
    kept = {label: size for label, size in factor.sizes.items() if size == sizes[label]}
    return Factor(reshape(factor.tensor, [*kept.values()]), [*kept])


def _needed(factors: Sequence[Factor], pair: Sequence[int], output: Labels) -> set[str]:
    others = (factor for number, factor in enumerate(factors) if number not in pair)
    return {*output, *(label for factor in others for label in factor.labels)}


def _cost(
    factors: Sequence[Factor], pair: Sequence[int], output: Labels, sizes: Mapping[str, int]
) -> float:
    """The elements of a pair's product."""
    labels = {label for number in pair for label in factors[number].labels}
    return math.prod(float(sizes[x]) for x in sorted(labels & _needed(factors, pair, output)))


def _summed(factor: Factor, kept: set[str]) -> Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    total = reductions.sum(factor.tensor, axes) if axes else factor.tensor
    return Factor(total, [label for label in factor.labels if label in kept])


def _product(a: Factor, b: Factor, needed: set[str]) -> Factor:
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, depth = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([x for x in each.labels if x not in shared] for each in (a, b))
    labels, lead = [*batch, *rows, *columns], [[label] for label in batch]
    if not depth:
        axes, dtype = [[label] for label in labels], a.tensor.dtype
        wide = promote(dtype, INT32)  # as a matmul's is
        return Factor(retype(a.arranged(axes), wide) * b.arranged(axes), labels)
    product = a.arranged([*lead, rows, depth]) @ b.arranged([*lead, depth, columns])
    return Factor(reshape(product, [(a.sizes | b.sizes)[label] for label in labels]), labels)
