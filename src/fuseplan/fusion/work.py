"""The result of fusion, as planning sees it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fuseplan.dtypes import DType, NumPyArray
from fuseplan.fusion import attention, crossings, describe, experts, origins, prologues
from fuseplan.fusion.alternatives import Alternative, Alternatives
from fuseplan.fusion.anchors import (
    AttentionAnchor,
    ContractionAnchor,
    ReductionAnchor,
    UpdateAnchor,
    WindowAnchor,
)
from fuseplan.fusion.contractions import contractions, grouped
from fuseplan.fusion.fuser import Fuser
from fuseplan.fusion.groups import Group
from fuseplan.fusion.merges import Merger, Pending
from fuseplan.fusion.problems import Body, Contraction, Problem, temporary
from fuseplan.fusion.terms import body_of
from fuseplan.graph.graph import Graph
from fuseplan.symbolic import dims_in, specialized


class Task(NamedTuple):
    """One fused group."""

    nodes: tuple[str, ...]
    reason: str  # why it is not part of an earlier one
    alternatives: Alternatives  # equal layers share one object
    buffers: tuple[int, ...]  # the graph's number for each of theirs
    reads: dict[int, DType]  # by the graph's numbers
    writes: dict[int, DType]
    is_skipped_in_place: bool = False  # it only copies its input to its output


class Work(NamedTuple):
    tasks: list[Task]  # in running order
    setup: list[Task]  # work on constants alone, which runs once, before any call
    temporaries: dict[int, int]  # bytes, by buffer
    kept: dict[int, int]  # the same, for what `setup` writes
    in_place: frozenset[tuple[int, int]]  # the (input, output) slots that may be one array
    literals: dict[int, NumPyArray]  # constants that ops have listed, by buffer
    labels: dict[int, str]  # of the checks of indices


def split(graph: Graph, late: frozenset[str] = frozenset()) -> Work:
    fuser = Fuser.of(graph, late)
    schedule = fuser.run()
    live, sizes = schedule.live_groups(), schedule.temporaries
    groups = [group for group in live if not group.is_constant]
    groups = _loners_first(groups, len(graph.inputs), schedule.first_temporary)
    names = graph.call_names()

    def pending(group: Group) -> Pending:
        reads = defaultdict(list)
        for access in group.reads():
            reads[access.buffer].append(access)
        writes = {access.buffer: access.dtype for _, access in group.stores}
        nodes = tuple(names[call] for call in sorted(group.calls, key=lambda call: call.serial))
        alternatives = _alternatives(group, fuser)
        is_copy = isinstance(group.anchor, UpdateAnchor) and group.anchor.is_copy
        return Pending(nodes or ("copy",), "", alternatives, dict(reads), writes, is_copy)

    known: dict[Alternatives, Alternatives] = {}

    def finished(task: Pending) -> Task:
        if len(task.alternatives) == 1:  # this comes last, so that it keeps nothing from merging
            task = task._replace(alternatives=task.alternatives + crossings.transposed(task.whole))
        alternatives, buffers = _renumbered(task, sizes)
        shared = known.setdefault(alternatives, alternatives)
        reads = {buffer: loads[0].dtype for buffer, loads in task.reads.items()}
        is_skipped = task.is_copy and (*reads, *task.writes) in in_place
        return Task(task.nodes, task.reason, shared, buffers, reads, task.writes, is_skipped)

    plain = [pending(group) for group in groups]
    in_place = _in_place(graph, groups, plain)
    pairs = {name: (fuser.slots[old], fuser.slots[name]) for name, old in graph.overwritten.items()}
    safe = in_place | _read_first(plain, pairs.values())
    if early := {name for name, pair in pairs.items() if pair not in safe} - late:
        return split(graph, late | early)
    in_place |= {*pairs.values()}
    tasks = [
        finished(task) for task in _merged(groups, plain, Merger(plain, sizes.keys(), in_place))
    ]
    setup = [finished(pending(group)) for group in live if group.is_constant]
    kept = {buffer: sizes[buffer] for each in setup for buffer in each.writes}
    temporaries = {buffer: size for buffer, size in sizes.items() if buffer not in kept}
    return Work(
        tasks,
        specialized(setup),
        temporaries,
        specialized(kept),
        in_place,
        schedule.literals,
        schedule.labels,
    )


def _loners_first(groups: list[Group], inputs: int, first_temporary: int) -> list[Group]:
    """Counters and the casts of weights need no other group. In front they share launches, and none
    stands between two groups that could merge."""
    buffers = {g: {x.buffer for x in (*g.reads(), *(to for _, to in g.stores))} for g in groups}
    read = Counter(x for g in groups for x in buffers[g] if x < inputs)
    written = Counter(x for g in groups for x in {to.buffer for _, to in g.stores})

    def rank(group: Group) -> int:
        if group.anchor or any(x.buffer >= inputs for x in group.reads()):
            return 2
        is_alone = all(read[x] + written[x] == 1 and x < first_temporary for x in buffers[group])
        return 0 if not group.shape else 1 if is_alone else 2

    return sorted(groups, key=rank)


def _merged(groups: list[Group], plain: list[Pending], merger: Merger) -> list[Pending]:
    tasks, numbers = list[Pending](), dict[int, int]()
    for group, task in zip(groups, plain, strict=True):
        tasks.append(task._replace(reason=_reason(group, numbers.get(group.after))))
        while len(tasks) > 1 and (merged := merger.merged(tasks[-2], tasks[-1])):
            tasks[-2:] = [merged]
        numbers[group.index] = len(tasks) - 1
    return tasks


def _renumbered(task: Pending, sizes: Mapping[int, int]) -> tuple[Alternatives, tuple[int, ...]]:
    """With buffers that are numbered as they appear, and the graph's number for each."""
    own: dict[int, int] = {}

    def renumbered(alternative: Alternative) -> Alternative:
        internal: dict[int, int] = {}  # they follow its own temporaries

        def number(buffer: int) -> int:
            if buffer in task.internal:
                place = internal.setdefault(buffer, len(internal))
                return temporary(len(alternative.temporaries) + place)
            return own.setdefault(buffer, len(own))

        changed = alternative.changed(lambda problem: problem.renumbered(number))
        return changed._replace(temporaries=(*changed.temporaries, *(sizes[x] for x in internal)))

    return tuple(map(renumbered, task.alternatives)), tuple(own)


def _reason(group: Group, after: int | None) -> str:
    if isinstance(group.anchor, ContractionAnchor):
        return "a contraction begins a kernel, and reads both operands from memory"
    if isinstance(group.anchor, AttentionAnchor):
        return "attention begins a kernel, and reads q, k and v from memory"
    if isinstance(group.anchor, UpdateAnchor):
        return "an update, or a check of indices, is a kernel of its own"
    if after is not None:
        return f"it reads a result of kernel {after} in an order which that kernel cannot feed"
    if group.anchor is None:
        return "no earlier kernel sweeps the same shape and has room for it"
    return f"no earlier kernel makes the same {'reduction' if group.reduced_axes else 'window'}"


def _alternatives(group: Group, fuser: Fuser) -> list[Alternative]:
    def problems_of(part: Group) -> tuple[Problem, ...]:
        return _alternatives(part, fuser)[0].problems

    if isinstance(group.anchor, AttentionAnchor):
        return attention.alternatives(group, fuser, problems_of)
    body, shape = body_of(group.stores), group.shape
    match group.anchor:
        case ContractionAnchor() as anchor:
            general = [experts.decomposed(group, fuser, problems_of)] if anchor.ends else []
            return general + _of_contraction(anchor, body, fuser.schedule.constants)
        case ReductionAnchor(axes):
            return [Alternative(describe.reduction(shape, axes, body))]
        case WindowAnchor(sliding, transposed) as anchor:
            window = describe.windowed(shape, sliding, transposed, body)
            return [Alternative(replace(window, origin=origins.of_window(group, anchor, body)))]
        case _:
            return [Alternative(describe.pointwise(shape, body))]


def _of_contraction(
    anchor: ContractionAnchor, body: Body, constants: set[int]
) -> list[Alternative]:
    """A strided data gradient is a problem for each phase, or one for a library."""
    node, a, b = anchor.node, anchor.a, anchor.b
    operands = zip((a, b), node.inputs, strict=False)
    fixed = constants.intersection((a.buffer, b.buffer)).difference(
        access.buffer for access, operand in operands if dims_in((*operand.shape, access.offset))
    )
    fixed -= {each.operand.buffer for each in anchor.computed}

    def with_constants(problem: Contraction) -> Contraction:
        names = (name for name in "ab" if problem.operand(name)[0].buffer in fixed)
        return problem._replace(constants=tuple(names))

    stated = (
        [grouped(node, a, b, anchor.ends, body)] if anchor.ends else contractions(node, a, b, body)
    )
    first, *phases = (with_constants(x) if isinstance(x, Contraction) else x for x in stated)
    if not isinstance(first, Contraction):
        return [Alternative(first, after=tuple(phases))]
    if anchor.computed:
        return prologues.with_prologues(first, anchor.computed)
    whole = first._replace(origin=origins.of_contraction(anchor, body), has_phases=bool(phases))
    return (
        [Alternative(first, after=tuple(phases)), Alternative(whole)]
        if phases
        else [Alternative(whole)]
    )


def _read_first(tasks: list[Pending], pairs: Iterable[tuple[int, int]]) -> set[tuple[int, int]]:
    """The pairs whose input is done with before their output is begun."""
    last_read = {buffer: n for n, task in enumerate(tasks) for buffer in task.reads}
    first_written = {buffer: n for n, task in [*enumerate(tasks)][::-1] for buffer in task.writes}
    return {(old, new) for old, new in pairs if last_read.get(old, -1) < first_written.get(new, 0)}


def _in_place(
    graph: Graph, groups: list[Group], tasks: list[Pending]
) -> frozenset[tuple[int, int]]:
    """An output may overwrite an input that its kernel is the last to read, element by element."""
    last_reader = {buffer: task for task in tasks for buffer in task.reads}
    writers = Counter(access.buffer for group in groups for _, access in group.stores)
    inputs, outputs = len(graph.inputs), len(graph.inputs) + len(graph.outputs)
    pairs: set[tuple[int, int]] = set()
    for group, task in zip(groups, tasks, strict=True):
        is_update = isinstance(group.anchor, UpdateAnchor)
        places = defaultdict(set)
        for _, to in group.stores:
            places[to.buffer].add((to.offset, to.strides))
        targets = [
            buffer
            for buffer, own in places.items()
            if buffer < outputs
            and (task.is_copy or (writers[buffer] == len(own) and not is_update))
        ]
        for buffer, loads in task.reads.items():
            is_last_use = buffer < inputs and last_reader[buffer] is task
            if not is_last_use or any(load in group.unswept for load in loads):
                continue
            # Only pointwise work loads all the parts of a concatenation before it stores any.
            read = {(load.offset, load.strides) for load in loads}
            fitting = (to for to in targets if group.anchor is None or len(places[to]) == 1)
            pairs.update((buffer, to) for to in fitting if places[to] == read)
    return frozenset(pairs)
