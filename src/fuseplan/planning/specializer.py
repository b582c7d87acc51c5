"""From the sizes of a call to a draft. Dim plans, symbolic regions and fused functions all use it.

A new size costs a test of guards for each distinct group. Only where those fail is anything
planned: one group's launches or, more seldom, another variant of the graph.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fuseplan import symbolic
from fuseplan.engines.contract import engines_for
from fuseplan.errors import UnsupportedError
from fuseplan.lazy import cached_property
from fuseplan.planning import variants, workspace
from fuseplan.planning.drafts import Draft, Fusion, fused
from fuseplan.planning.families import Family, family_of
from fuseplan.planning.filters import NO_FILTERS, Filters
from fuseplan.planning.launches import Launches
from fuseplan.planning.ranking import Room
from fuseplan.planning.variants import Bucketing, Domain, Sketch, Trace
from fuseplan.planning.vendors import Asking
from fuseplan.runtime.cache import LruCache
from fuseplan.runtime.steps import Target
from fuseplan.symbolic import Evaluator, Sizes

MOST_VARIANTS = 256
MOST_DRAFTS = 256  # of one variant

Preference = Callable[[Launches, int], bool]  # given the workspace that they would need


class Members:
    """The tasks of a variant that belong to one family."""

    def __init__(self, family: Family, tasks: list[int], fusion: Fusion) -> None:
        self.family, self.tasks = family, tasks
        self.nodes = fusion.work.tasks[tasks[0]].nodes
        self.top = workspace.largest(fusion.layout.tops[task] for task in tasks)

    @cached_property
    def _top_at(self) -> Evaluator:
        return symbolic.compiled((self.top,))

    def room(self, sizes: Sizes) -> Room:
        return Room.above(*self._top_at(sizes) or ())


class Variant(NamedTuple):
    """The graph as it is fused within a domain, and the drafts that have been made of it."""

    fusion: Fusion
    bucketing: Bucketing
    members: list[Members]
    drafts: LruCache[tuple[Launches, ...], Draft]


class Specializer:
    def __init__(
        self,
        trace: Trace,
        maxima: Mapping[str, int],
        target: Target,
        filters: Filters,
        asking: Asking = Asking.NEVER,
        is_exact: bool = False,
    ) -> None:
        """If it `is_exact`, each size is ranked by itself, and chooses as a static plan would."""
        self.target, self.limit, self._is_exact = target, filters.max_workspace, is_exact
        self._trace, self.maxima, self._asking = trace, maxima, asking
        unlimited = dataclasses.replace(filters, max_workspace=None)
        self._filters = NO_FILTERS if unlimited == NO_FILTERS else unlimited
        self._known: list[tuple[Domain | Sketch, Variant | None]] = []

    def sketches(self) -> list[Sketch]:
        """Of the valid variants, for `expect`."""
        domains = [variant.bucketing.domain for _, variant in self._known if variant]
        return [Sketch.of(domain, domains[:place]) for place, domain in enumerate(domains)]

    def expect(self, sketches: Sequence[Sketch]) -> None:
        """Each is traced when a size first needs it, and where it was before, so alike."""
        self._known = [(sketch, None) for sketch in sketches]

    def variant_at(self, sizes: Sizes) -> Variant | None:
        """None if the graph is not valid at these sizes."""
        known = self._known
        for place, (domain, variant) in reversed([*enumerate(known)]):
            if isinstance(domain, Sketch) and domain.holds(sizes):
                domain, variant = known[place] = self._traced(domain.origin)
            if domain.holds(sizes):
                return variant
        _, built = latest = self._traced(sizes)
        self._known = [*known[1 - MOST_VARIANTS :], latest]
        return built

    def _traced(self, sizes: Sizes) -> tuple[Domain, Variant | None]:
        domain, fusion = variants.traced(self._trace, self.maxima, sizes)
        return domain, None if fusion is None else self._variant(domain, fusion)

    def valid_variant_at(self, sizes: Sizes) -> Variant:
        """Or the GraphError that says what is wrong at these very sizes."""
        variant = self.variant_at(sizes)
        if variant is None:
            self._known = [pair for pair in self._known if not pair[0].holds(sizes)]
            fused(self._trace(sizes))
            return self.valid_variant_at(sizes)  # so only a symbol was in the way
        return variant

    def _variant(self, domain: Domain, fusion: Fusion) -> Variant:
        tasks: dict[int, list[int]] = {}
        for number, task in enumerate(fusion.work.tasks):
            tasks.setdefault(id(task.alternatives), []).append(number)
        setting = self.target, self._filters, self._asking, engines_for(self.target.kind)
        members = [
            Members(
                family_of(fusion.work.tasks[numbers[0]].alternatives, *setting), numbers, fusion
            )
            for numbers in tasks.values()
        ]
        bucketing = Bucketing(domain, fusion, minds_alignment=self.target.kind == "cuda")
        return Variant(fusion, bucketing, members, LruCache(MOST_DRAFTS))

    def draft_at(self, sizes: Sizes, prefers: Preference | None = None) -> Draft:
        """Each group takes its best choice within the workspace's limit, of those that the caller
        `prefers` if there are any."""
        variant = self.valid_variant_at(sizes)
        nominal = sizes if self._is_exact else variant.bucketing.nominal(sizes)
        chosen = tuple([self._choose(each, sizes, nominal, prefers) for each in variant.members])
        return variant.drafts.get(chosen) or variant.drafts.put(
            chosen, self._draft(variant, chosen)
        )

    def _choose(
        self, members: Members, sizes: Sizes, nominal: Sizes, prefers: Preference | None
    ) -> Launches:
        room = members.room(sizes) if prefers or self.limit is not None else None
        best = None
        for choice in members.family.ranking(sizes, nominal).choices:
            launches = members.family.launches(choice, sizes)
            if launches is None:
                continue
            needs = room.needs(launches.scratch_at(sizes)) if room else 0
            if self.limit is None or needs <= self.limit:
                if prefers is None or prefers(launches, needs):
                    return launches
                best = best or launches
        if best is None and nominal != sizes:  # the filters may leave engines for these alone
            return self._choose(members, sizes, sizes, prefers)
        if best is None:
            left_out = members.family.ranking(sizes, nominal).left_out
            reasons = "".join(f"\n  {name}: {why}" for name, why in left_out.items())
            limit = f" within max_workspace={self.limit}" if self.limit is not None else ""
            raise UnsupportedError(
                f"the filters leave no engine on {self.target.arch} for {', '.join(members.nodes)}"
                f" at the sizes {dict(sizes)}{limit}. Relax them.{reasons}"
            )
        return best

    def _draft(self, variant: Variant, chosen: tuple[Launches, ...]) -> Draft:
        pairs = zip(variant.members, chosen, strict=True)
        by_task = {task: launches for members, launches in pairs for task in members.tasks}
        return Draft(variant.fusion, [by_task[n] for n in sorted(by_task)], self.target)
