"""A graph with Dims, traced and fused for all the sizes at which that takes the same course."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fuseplan import symbolic
from fuseplan.errors import GraphError
from fuseplan.graph.graph import Graph
from fuseplan.layout import next_power_of_two, round_up
from fuseplan.planning.drafts import Fusion, fused
from fuseplan.symbolic import Assumptions, Sizes, SymInt

Trace = Callable[[Sizes], Graph]  # given a number or a symbol for each Dim

LEAST = 2  # 0 and 1 change what there is to do, so each has variants of its own
VECTOR = 16  # elements; no kernel asks for more alignment


class Domain:
    """The sizes for which tracing and fusion take one course."""

    def __init__(self, maxima: Mapping[str, int], fixed: Sizes, assumed: Assumptions) -> None:
        self.maxima, self._fixed = maxima, list(fixed.items())
        self.origin, self.guards = assumed.sizes, tuple(assumed.guards.values())
        self.free = [name for name in maxima if name not in fixed]
        self._guards = assumed.evaluator()
        self.key = (tuple(maxima.items()), tuple(self._fixed), self.guards)

    def holds(self, sizes: Sizes) -> bool:
        for name, size in self._fixed:
            if sizes[name] != size:
                return False
        for name in self.free:
            if not LEAST <= sizes[name] <= self.maxima[name]:
                return False
        return self._guards(sizes) is not None


class Sketch(NamedTuple):
    """A domain as a plan file has it, with only those guards that tell it from the file's others.
    It holds wherever the domain does."""

    origin: Sizes  # at which it was traced
    fixed: list[str]
    guards: list[tuple[object, str]]

    @staticmethod
    def of(domain: Domain, others: Sequence[Domain]) -> "Sketch":
        fixed = [name for name in domain.maxima if name not in domain.free]
        sketch = Sketch(domain.origin, fixed, [])
        for other in others:
            if sketch.holds(other.origin):
                every = ((symbolic.as_data(size), relation) for size, relation in domain.guards)
                failing = (x for x in every if not symbolic.holds(*x, other.origin))
                sketch.guards.extend(itertools.islice(failing, 1))
        return sketch

    def holds(self, sizes: Sizes) -> bool:
        pairs = ((size, sizes[name], name in self.fixed) for name, size in self.origin.items())
        if not all(new == old if is_fixed else new >= LEAST for old, new, is_fixed in pairs):
            return False
        return all(symbolic.holds(*guard, sizes) for guard in self.guards)


def traced(trace: Trace, maxima: Mapping[str, int], sizes: Sizes) -> tuple[Domain, Fusion | None]:
    """None where the graph is not valid."""
    fixed = {name: size for name, size in sizes.items() if not LEAST <= size <= maxima[name]}
    domain, fusion = _attempt(trace, maxima, sizes, fixed)
    if fusion is None and len(fixed) < len(sizes):  # some op may take numbers alone
        alone, fusion = _attempt(trace, maxima, sizes, sizes)
        return alone if fusion else domain, fusion
    return domain, fusion


def _attempt(
    trace: Trace, maxima: Mapping[str, int], sizes: Sizes, fixed: Sizes
) -> tuple[Domain, Fusion | None]:
    symbols = {
        name: symbolic.symbol(name, LEAST, maxima[name]) for name in sizes if name not in fixed
    }
    fusion = None
    with Assumptions(sizes) as assumed, contextlib.suppress(GraphError):
        fusion = fused(trace({**fixed, **symbols}))
    return Domain(maxima, fixed, assumed), fusion


class Bucketing:
    """Sorts a domain's sizes into those that share their rankings."""

    def __init__(self, domain: Domain, fusion: Fusion, minds_alignment: bool) -> None:
        distinct = {id(task.alternatives): task.alternatives[0] for task in fusion.work.tasks}
        problems = (problem for each in distinct.values() for problem in each.problems)
        accesses = (access for problem in problems for access in problem.accesses)
        steps = (n for access in accesses for n in (access.offset, *access.strides))
        rests = (
            {n % VECTOR: None for n in steps if isinstance(n, SymInt)} if minds_alignment else {}
        )
        misalignments = tuple(rest for rest in rests if isinstance(rest, SymInt))
        self.domain, self._misalignments = domain, symbolic.compiled(misalignments)
        self.key = domain.key, misalignments

    def nominal(self, sizes: Sizes) -> Sizes:
        """The sizes that stand for these in a ranking: the end of their bucket, of which an octave
        has two. Where the domain, or a stride's alignment, ends sooner, buckets are narrower."""
        wanted = self._alignments(sizes)
        for rounded in self._roundings(sizes):
            if self.domain.holds(rounded) and self._alignments(rounded) == wanted:
                return rounded
        return sizes

    def _alignments(self, sizes: Sizes) -> list[int]:
        return [rest & -rest for rest in self._misalignments(sizes) or ()]

    def _roundings(self, sizes: Sizes) -> Iterator[Sizes]:
        widths = {name: next_power_of_two(sizes[name]) // 4 for name in self.domain.free}
        while any(width > 1 for width in widths.values()):
            ends = {
                name: min(round_up(sizes[name], max(width, 1)), self.domain.maxima[name])
                for name, width in widths.items()
            }
            yield {**sizes, **ends}
            yield {**sizes, **{k: end - (end - sizes[k]) % VECTOR for k, end in ends.items()}}
            widths = {name: width // 2 for name, width in widths.items()}
