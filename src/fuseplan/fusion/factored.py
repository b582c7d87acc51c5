"""Formulas whose axes are cut into factors, so that strides can say which block an element is in.

Weights in groups of 128, two to a byte, have K as (K / 128, 64, 2). A plain term would have to be
stored at each reshape on the way.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuseplan.dtypes import BOOL, INT64
from fuseplan.fusion.problems import POSITION, Access, regroup
from fuseplan.fusion.terms import Term, Terms, tidy, walk
from fuseplan.graph.ops.views import Span
from fuseplan.layout import Shape, common_factors, restride

Axes = tuple[Shape, ...]  # the factors of each axis, from the outermost; none of them is 1


class Irregular(Exception):
    """The blocks of two values do not nest."""


def flat(axes: Axes) -> Shape:
    return tuple(itertools.chain.from_iterable(axes))


def whole_axes(shape: Shape) -> Axes:
    return tuple(() if size == 1 else (size,) for size in shape)


def _common(first: Shape, second: Shape) -> Shape:
    factors = common_factors(first, second)
    if factors is None:
        raise Irregular
    return factors


class Factored(NamedTuple):
    terms: Terms
    term: Term  # its loads run over all the factors
    axes: Axes

    @property
    def loads(self) -> list[Access]:
        return [term.value for term in walk([self.term]) if term.op == "load"]

    def places(self, axis: int) -> range:
        """Those of an axis's factors among all."""
        start = len(flat(self.axes[:axis]))
        return range(start, start + len(self.axes[axis]))

    def _moved(self, axes: Axes, move: Callable[[Access], Access | None]) -> "Factored":
        term = self.terms.move(self.term, move)
        if term is None:
            raise Irregular
        return Factored(self.terms, term, axes)

    def cut(self, axes: Axes) -> "Factored":
        """The same elements in the same order, under other factors."""

        def move(access: Access) -> Access | None:
            strides = restride(flat(self.axes), access.strides, flat(axes))
            return None if strides is None else access.moved(strides)

        return self._moved(axes, move)

    def reshaped(self, shape: Shape) -> "Factored":
        (runs,), _ = regroup(flat(self.axes), self.loads, range(len(flat(self.axes))))
        factors, axes = list(_common(runs, shape)), []
        for size in shape:
            own: list[int] = []
            while math.prod(own) != size:
                own.append(factors.pop(0))
            axes.append(tuple(own))
        return self.cut(tuple(axes))

    def transposed(self, order: Sequence[int]) -> "Factored":
        places = [place for axis in order for place in self.places(axis)]
        axes = tuple(self.axes[axis] for axis in order)
        return self._moved(axes, lambda x: x.moved([x.strides[place] for place in places]))

    def spread(self, axis: int, size: int) -> "Factored":
        """With copies of itself, as the outermost factor of an axis."""
        at, axes = self.places(axis).start, list(self.axes)
        axes[axis] = (size, *axes[axis])
        return self._moved(tuple(axes), lambda x: x.moved([*x.strides[:at], 0, *x.strides[at:]]))

    def broadcast(self, shape: Shape) -> "Factored":
        result = self._replace(axes=((),) * (len(shape) - len(self.axes)) + self.axes)
        for axis, size in enumerate(shape):
            if size != 1 and not result.axes[axis]:
                result = result.spread(axis, size)
        return result

    def sliced(self, axis: int, span: Span) -> "Factored":
        """For a span with a step of 1."""
        if not self.axes[axis]:
            return self
        at, inner = self.places(axis).start, self.axes[axis][1:]
        block = math.prod(inner)
        if span.start % block or span.length % block:
            raise Irregular
        start, axes = span.start // block, list(self.axes)
        axes[axis] = (span.length // block, *inner)
        shape = flat(tuple(axes))
        part = self._moved(
            tuple(axes), lambda x: tidy(x.moved(x.strides, start * x.strides[at]), shape)
        )
        return part.cut(tuple(tuple(n for n in factors if n != 1) for factors in axes))


def alike(values: Sequence[Factored]) -> list[Factored]:
    """Values of one shape, under the same factors."""
    axes = values[0].axes
    for value in values[1:]:
        axes = tuple(map(_common, axes, value.axes))
    return [value.cut(axes) for value in values]


def concatenated(parts: Sequence[Factored], axis: int) -> Factored:
    """Equal parts. The coordinate on a new factor selects among them."""
    if len(parts) == 1:
        return parts[0]
    result, *others = (part.spread(axis, len(parts)) for part in alike(parts))
    terms, term, at = result.terms, result.term, result.places(axis).start
    strides = tuple(int(place == at) for place in range(len(flat(result.axes))))
    coordinate = terms.load(Access(POSITION, INT64, 0, strides))
    for number, part in enumerate(others, 1):
        pair = (coordinate, terms.number(number, INT64))
        is_own = terms.make("equal", BOOL, pair, (), (INT64, INT64))
        types = (BOOL, term.dtype, term.dtype)
        term = terms.make("where", term.dtype, (is_own, part.term, term), (), types)
    return result._replace(term=term)
