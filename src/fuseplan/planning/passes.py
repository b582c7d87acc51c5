"""A graph as text, after each pass. Sizes that vary are expressions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fuseplan import symbolic
from fuseplan.fusion import problems
from fuseplan.fusion.anchors import (
    Anchor,
    AttentionAnchor,
    ContractionAnchor,
    ReductionAnchor,
    WindowAnchor,
)
from fuseplan.fusion.fuser import Fuser, slot_names
from fuseplan.fusion.groups import Group
from fuseplan.fusion.problems import (
    Access,
    Attention,
    Bundle,
    Contraction,
    Given,
    Problem,
    Reduction,
)
from fuseplan.fusion.terms import loads, walk
from fuseplan.fusion.work import Task, split
from fuseplan.graph import resize
from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import Node
from fuseplan.planning.choices import Choice
from fuseplan.planning.planner import Planner
from fuseplan.planning.variants import LEAST

STAND_INS = {problems.POSITION: "position", problems.FAULT: "fault"}


def passes(planner: Planner, chosen: Sequence[Choice]) -> dict[str, str]:
    """With Dims, it follows the course that their maximum takes."""
    graph, maxima = planner.graph, {name: dim.max for name, dim in planner.graph.dims.items()}
    sizes = {name: symbolic.symbol(name, LEAST, n) if n > 1 else n for name, n in maxima.items()}
    with symbolic.Assumptions(maxima):
        traced = resize.resized(graph, sizes) if sizes else graph
        fuser = Fuser.of(traced)
        printer = Printer(traced, fuser.nodes)
        stages = {
            "calls": _calls(graph),
            "primitives": map(printer.node, fuser.nodes),
            "layouts": (
                f"{printer.value(node)} {order}" for node, order in fuser.orders.items() if order
            ),
            "groups": (line for g in fuser.run().live_groups() for line in printer.group(g)),
            "problems": (line for pair in enumerate(split(traced).tasks) for line in _task(*pair)),
            "steps": _steps(planner, chosen),
        }
        return {name: "\n".join(lines) for name, lines in stages.items()}


def _text(value: object) -> str:
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, tuple):
        return f"{type(value).__name__}{_text(tuple(value))}"
    return " ".join(symbolic.text_of(value).split())


def _applied(op: str, operands: Iterable[str], attrs: Mapping[str, object]) -> str:
    return f"{op}({', '.join([*operands, *(f'{k}={_text(v)}' for k, v in attrs.items())])})"


def _calls(graph: Graph) -> Iterator[str]:
    names = graph.call_names()

    def named(value: object) -> object:
        if isinstance(value, Tensor) and value.call:
            return names[value.call] + (f"[{value.port}]" if value.port else "")
        if isinstance(value, Tensor):
            return value.node.attrs.get("name", value)
        return tuple(map(named, value)) if isinstance(value, tuple) else value

    for call, name in names.items():
        attrs = {key: named(value) for key, value in call.kwargs.items()}
        yield f"{name} = {_applied(call.op, (_text(named(arg)) for arg in call.args), attrs)}"
    yield from (f"output {name} = {named(port.tensor)}" for name, port in graph.outputs.items())


class Printer:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self._numbers = {node: number for number, node in enumerate(nodes)}
        self._buffers = dict(enumerate(slot_names(graph))) | STAND_INS

    def value(self, node: Node) -> str:
        return f"%{self._numbers[node]}"

    def node(self, node: Node) -> str:
        attrs = {k: repr(v) if k == "mod" else v for k, v in node.attrs.items() if k != "calls"}
        formula = _applied(node.op.name, map(self.value, node.inputs), attrs)
        return f"{self.value(node)}: {node.dtype}{_text(node.shape)} = {formula}"

    def group(self, group: Group) -> Iterator[str]:
        once = ", once" if group.is_constant else ""
        yield f"group {group.index} over {_text(group.shape)}{once}: {self._anchor(group.anchor)}"
        names = {term: f"t{n}" for n, term in enumerate(walk(term for term, _ in group.stores))}
        for term, name in names.items():
            if term.op in ("load", "scalar"):
                formula = self._source(term.value)
            else:
                attrs = dict(term.value) if isinstance(term.value, tuple) else {}
                own = [term.value] if isinstance(term.value, str) else []
                formula = _applied(term.op, [*own, *(names[arg] for arg in term.args)], attrs)
            yield f"  {name} = {formula}"
        yield from (f"  {self._source(to)} = {names[term]}" for term, to in group.stores)

    def _anchor(self, anchor: Anchor) -> str:
        match anchor:
            case ContractionAnchor(node, a, b, ends, computed):
                read = {
                    x.operand: ", ".join(map(self._source, loads(walk([x.term])))) for x in computed
                }
                a_text, b_text = (f"f({read[x]})" if x in read else self._source(x) for x in (a, b))
                groups = f" by {self._source(ends)}" if ends else ""
                return f"{node.op.name} of {a_text} and {b_text}{groups}"
            case AttentionAnchor(node, arrays):
                sources = ", ".join(map(self._source, arrays.values()))
                return f"attention's {node.attrs['result']} of {sources}"
            case ReductionAnchor(axes):
                return f"reduction of axes {_text(axes)}"
            case WindowAnchor(sliding):
                return f"window on axes {_text(tuple(sliding))}"
            case _:
                return "update" if anchor else "pointwise"

    def _source(self, source: Access | Given | int) -> str:
        """An access shows its strides, and then its offset."""
        if isinstance(source, Given):
            return _text(source.value)
        if not isinstance(source, Access):
            return self._buffers[source]
        name = self._buffers.get(source.buffer, f"buffer{source.buffer}")
        is_at_start = symbolic.are_identical([source.offset], [0])
        offset = "" if is_at_start else f" + {_text(source.offset)}"
        return f"{name}[{_text(source.strides)[1:-1]}]{offset}"


def _task(number: int, task: Task) -> Iterator[str]:
    yield f"kernel {number}: {', '.join(task.nodes)}"
    for place, each in enumerate(task.alternatives):
        stated = (_problem(each.problems[index]) for index in each.order)
        yield f"  {'or ' if place else ''}{', then '.join(stated)}"


def _problem(problem: Problem) -> str:
    if isinstance(problem, Contraction):
        sizes: dict[str, object] = {"m": problem.m, "n": problem.n, "k": problem.k}
        sizes |= {"batch": problem.batch} if problem.batch else {}
    elif isinstance(problem, Attention):
        sizes = {"results": problem.results, "space": problem.space, "size": problem.size}
    elif isinstance(problem, Reduction):
        sizes = {"kept": problem.kept, "reduced": problem.reduced}
    elif isinstance(problem, Bundle):
        sizes = {"shapes": tuple(part.shape for part in problem.parts)}
    else:
        sizes = {"shape": problem.shape}
    stated = _applied(type(problem).__name__, (), sizes)
    return f"{stated} with {' and '.join(sorted(problem.features))}" if problem.features else stated


def _steps(planner: Planner, chosen: Sequence[Choice]) -> Iterator[str]:
    for number, (choice, kernel) in enumerate(zip(chosen, planner.kernels(chosen), strict=True)):
        yield f"kernel {number}: {choice.name}"
        yield from (f"  {step!r}" for step in kernel.steps)
