"""The result of fusion, as planning sees it."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from fuseplan.dtypes import DType
from fuseplan.fusion import describe, origins
from fuseplan.fusion.alternatives import Alternative, Alternatives
from fuseplan.fusion.contractions import contractions
from fuseplan.fusion.fuser import Fuser
from fuseplan.fusion.groups import Group
from fuseplan.fusion.problems import Access, Body, Contraction, Problem
from fuseplan.fusion.statistics import MOST_FOLLOWERS, statistics_of
from fuseplan.fusion.terms import body_of
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import Kind
from fuseplan.symbolic import dims_in, specialized


class Task(NamedTuple):
    """One fused group."""

    nodes: tuple[str, ...]
    reason: str  # why it is not part of an earlier one
    alternatives: Alternatives  # equal layers share one object
    buffers: tuple[int, ...]  # the graph's number for each of theirs
    reads: dict[int, DType]  # by the graph's numbers
    writes: dict[int, DType]


class _Draft(NamedTuple):
    """A task whose buffers still have the graph's numbers."""

    nodes: tuple[str, ...]
    reason: str
    alternatives: list[Alternative]
    reads: dict[int, list[Access]]
    writes: dict[int, DType]


class Work(NamedTuple):
    tasks: list[Task]  # in running order
    setup: list[Task]  # work on constants alone, which runs once, before any call
    temporaries: dict[int, int]  # bytes, by buffer
    kept: dict[int, int]  # the same, for what `setup` writes
    in_place: frozenset[tuple[int, int]]  # the (input, output) slots that may be one array


def split(graph: Graph) -> Work:
    schedule = Fuser(graph).run()
    live = schedule.live_groups()
    groups = [group for group in live if not group.is_constant]
    # Counters go first, so that none stands between a contraction and its statistics.
    inputs = len(graph.inputs)
    groups.sort(key=lambda g: bool(g.shape) or any(x.buffer >= inputs for x in g.reads()))
    names = graph.call_names()

    def task(group: Group, after: int | None = None) -> _Draft:
        reads = defaultdict(list)
        for access in group.reads():
            reads[access.buffer].append(access)
        writes = {access.buffer: access.dtype for _, access in group.stores}
        nodes = tuple(names[call] for call in sorted(group.calls, key=lambda call: call.serial))
        alternatives = _alternatives(group, schedule.constants)
        return _Draft(nodes or ("copy",), _reason(group, after), alternatives, dict(reads), writes)

    known: dict[Alternatives, Alternatives] = {}

    def finished(draft: _Draft) -> Task:
        own: dict[int, int] = {}

        def renumbered(problem: Problem) -> Problem:
            return problem.renumbered(lambda buffer: own.setdefault(buffer, len(own)))

        found = tuple(each.changed(renumbered) for each in draft.alternatives)
        reads = {buffer: loads[0].dtype for buffer, loads in draft.reads.items()}
        return Task(*draft[:2], known.setdefault(found, found), tuple(own), reads, draft.writes)

    plain: list[_Draft] = []
    tasks: list[_Draft] = []
    numbers: dict[int, int] = {}
    for group in groups:
        plain.append(task(group, numbers.get(group.after)))
        if joined := tasks and _with_statistics(tasks[-1], plain[-1]):
            tasks[-1] = joined
        else:
            tasks.append(plain[-1])
        numbers[group.index] = len(tasks) - 1

    setup = [finished(task(group)) for group in live if group.is_constant]
    sizes = schedule.temporaries
    kept = {buffer: sizes[buffer] for each in setup for buffer in each.writes}
    temporaries = {buffer: size for buffer, size in sizes.items() if buffer not in kept}
    in_place = _in_place(graph, groups, plain)
    return Work(
        [*map(finished, tasks)], specialized(setup), temporaries, specialized(kept), in_place
    )


def _with_statistics(first: _Draft, then: _Draft) -> _Draft | None:
    """The two as one, if the second sums what the first one's contraction stores."""
    head, *followers = first.alternatives[0].problems + then.alternatives[0].problems
    if len(followers) > MOST_FOLLOWERS or not isinstance(head, Contraction):
        return None
    statistics = statistics_of(head, followers)
    if statistics is None:
        return None
    apart = Alternative(head, after=tuple(followers))
    together = Alternative(head._replace(statistics=statistics), knobs=(("statistics", 1),))
    reads = {buffer: loads for buffer, loads in then.reads.items() if buffer not in first.writes}
    nodes = tuple(dict.fromkeys(first.nodes + then.nodes))
    writes = first.writes | then.writes
    return _Draft(nodes, first.reason, [apart, together], reads | first.reads, writes)


def _reason(group: Group, after: int | None) -> str:
    if group.kind is Kind.CONTRACTION:
        return "a contraction begins a kernel, and reads both operands from memory"
    if after is not None:
        return f"it reads a result of kernel {after} in an order which that kernel cannot feed"
    if group.kind is Kind.POINTWISE:
        return "no earlier kernel sweeps the same shape and has room for it"
    return f"no earlier kernel makes the same {group.kind.name.lower()}"


def _alternatives(group: Group, constants: set[int]) -> list[Alternative]:
    body = body_of(group.stores)
    if group.kind is Kind.CONTRACTION:
        return _of_contraction(group, body, constants)
    if group.kind is Kind.REDUCTION:
        return [Alternative(describe.reduction(group.shape, group.anchor, body))]
    if group.kind is Kind.WINDOW:
        sliding, transposed = group.anchor
        window = describe.windowed(group.shape, sliding, transposed, body)
        return [Alternative(replace(window, origin=origins.of_window(group, body)))]
    return [Alternative(describe.pointwise(group.shape, body))]


def _of_contraction(group: Group, body: Body, constants: set[int]) -> list[Alternative]:
    """A strided data gradient is a problem for each phase, or one for a library."""
    node, a, b = group.anchor
    operands = zip("ab", (a, b), node.inputs, strict=True)
    fixed = tuple(
        name
        for name, access, operand in operands
        if access.buffer in constants and not dims_in((*operand.shape, access.offset))
    )
    first, *phases = (
        problem._replace(constants=fixed) if isinstance(problem, Contraction) else problem
        for problem in contractions(node, a, b, body)
    )
    if not isinstance(first, Contraction):
        return [Alternative(first, after=tuple(phases))]
    whole = first._replace(origin=origins.of_contraction(group, body), has_phases=bool(phases))
    return (
        [Alternative(first, after=tuple(phases)), Alternative(whole)]
        if phases
        else [Alternative(whole)]
    )


def _in_place(graph: Graph, groups: list[Group], tasks: list[_Draft]) -> frozenset[tuple[int, int]]:
    """An output may overwrite an input that its kernel is the last to read, element by element."""
    last_reader = {buffer: task for task in tasks for buffer in task.reads}
    writers = Counter(access.buffer for group in groups for _, access in group.stores)
    inputs, outputs = len(graph.inputs), len(graph.inputs) + len(graph.outputs)
    pairs: set[tuple[int, int]] = set()
    for group, task in zip(groups, tasks, strict=True):
        targets = [to for _, to in group.stores if to.buffer < outputs and writers[to.buffer] == 1]
        for buffer, (load, *others) in task.reads.items():
            is_last_use = buffer < inputs and last_reader[buffer] is task
            if is_last_use and not others and load not in group.operands:
                place = (load.offset, load.strides)
                pairs.update(
                    (buffer, to.buffer) for to in targets if (to.offset, to.strides) == place
                )
    return frozenset(pairs)
