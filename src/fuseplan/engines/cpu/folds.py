"""The running states of a sweep's reductions, as flat lists of vectors."""

from collections.abc import Sequence

from fuseplan.dtypes import FLOAT32, FLOAT64
from fuseplan.engines import programs
from fuseplan.engines.cpu.expressions import as_expr
from fuseplan.engines.cpu.ir import Value, Variable
from fuseplan.engines.cpu.kernel import Kernel, Values
from fuseplan.engines.programs import Sweep
from fuseplan.scalar import casts
from fuseplan.scalar.expr import Expr, convert, fma


class Folds:
    """A long float32 sum is made of short float32 sums, whose *total* is kept in float64."""

    def __init__(self, kernel: Kernel, sweep: Sweep) -> None:
        self._kernel, self._indices = kernel, sweep.folds
        self._factors = programs.summed_factors(kernel.program, sweep)
        self._steps = kernel.program.instructions

    def _each(self, parts: Sequence[Value]) -> list[list[Expr]]:
        remaining = iter(parts)
        return [[as_expr(next(remaining)) for _ in self._steps[i].args] for i in self._indices]

    def _flat(self, states: Sequence[Sequence[Expr]]) -> list[Value]:
        return [self._kernel.vectors.value(part) for state in states for part in state]

    def identity(self) -> list[Value]:
        return self._flat([programs.identity(self._kernel.program, i) for i in self._indices])

    def take(self, running: Sequence[Variable], values: Values, mask: Value | None = None) -> None:
        """Fold in one element of the sweep, in the lanes of the mask."""
        if self._factors:
            a, b = (values[factor] for factor in self._factors)
            self._update(running, self._flat([[fma(a, b, as_expr(running[0].get()))]]), mask)
        else:
            new = self._flat([[values[arg] for arg in self._steps[i].args] for i in self._indices])
            self.absorb(running, new, mask)

    def combine(self, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        triples = zip(self._indices, self._each(a), self._each(b), strict=True)
        return self._flat([programs.combine(self._kernel.program, *triple) for triple in triples])

    def as_total(self, parts: Sequence[Value]) -> list[Value]:
        states = self._each(parts)
        for index, state in zip(self._indices, states, strict=True):
            if self._steps[index].value == "sum" and state[0].dtype is FLOAT32:
                state[0] = convert(state[0], FLOAT64)
        return self._flat(states)

    def absorb(
        self, running: Sequence[Variable], new: Sequence[Value], mask: Value | None = None
    ) -> None:
        """Fold new states into running ones, in the lanes of the mask."""
        self._update(running, self.combine([variable.get() for variable in running], new), mask)

    def _update(
        self, running: Sequence[Variable], new: Sequence[Value], mask: Value | None
    ) -> None:
        for variable, value in zip(running, new, strict=True):
            variable.set(
                value if mask is None else self._kernel.f.select(mask, value, variable.get())
            )

    def across_lanes(self, parts: Sequence[Value]) -> list[Value]:
        """Every lane gets the fold of all."""
        f, lanes = self._kernel.f, self._kernel.lanes
        merged, distance = list(parts), lanes // 2
        while distance:
            picks = [lane ^ distance for lane in range(lanes)]
            merged = self.combine(merged, [f.shuffle(part, part, picks) for part in merged])
            distance //= 2
        return merged

    def results(self, parts: Sequence[Value]) -> Values:
        pairs = zip(self._indices, self._each(parts), strict=True)
        return {
            i: self._kernel.rendered(casts.wrap(state[-1], self._steps[i].dtype))
            for i, state in pairs
        }
