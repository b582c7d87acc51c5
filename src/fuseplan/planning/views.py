"""A plan as text and as a picture."""

from collections.abc import Iterable
from typing import NamedTuple
from xml.etree import ElementTree

from fuseplan.graph.calls import Tensor
from fuseplan.graph.graph import Graph, Port
from fuseplan.graph.node import Call
from fuseplan.graph.sizes import leaves
from fuseplan.planning.buckets import ShapeBuckets
from fuseplan.planning.drafts import Kernel
from fuseplan.runtime.steps import PACKING

# Pixels. Inputs, ops and outputs have a column each.
WIDTH, HEIGHT, ROW, GAP, MARGIN = 210, 38, 54, 70, 16
LONGEST_LABEL = 30  # characters
COLUMNS = {"input": (0, "#e8f0fe"), "op": (1, "#ffffff"), "output": (2, "#e6f4ea")}


def summary(buckets: ShapeBuckets) -> str:
    target, draft = buckets.planner.target, buckets.largest
    return (
        f"Plan({target.kind} {target.arch}: {len(draft.kernels)} kernel(s),"
        f" {len(draft.steps)} step(s), {buckets.workspace_size} bytes of workspace)"
    )


def interface(graph: Graph) -> str:
    """A line for each array and number that a graph takes or gives."""
    lines = []
    for name, port in (graph.inputs | graph.outputs).items():
        given = "constant" if name in graph.constants else "input"
        kind = "output" if name in graph.outputs else given
        lines.append(f"{kind} {name}: {_typed(port.tensor, port)}, strides {port.strides}")
    lines += [f"scalar {name}: {tensor.dtype}" for name, tensor in graph.scalars.items()]
    return "\n".join(lines)


def _knobs(kernel: Kernel) -> str:
    return " ".join(f"{name}={value}" for name, value in kernel.knobs.items())


def text(buckets: ShapeBuckets) -> str:
    planner, draft = buckets.planner, buckets.largest
    lines = [summary(buckets)]
    if dims := ", ".join(map(repr, planner.graph.dims.values())):
        lines.append(f"shown at the maximum of {dims}; {len(buckets.sources)} binaries in all")
    lines += [f"folded once: {', '.join(task.nodes)}" for task in planner.work.setup]
    if packs := sum(step.purpose == PACKING for step in draft.setup):
        lines.append(f"constants are packed once, in {packs} step(s)")
    for number, kernel in enumerate(draft.kernels):
        lines.append(f"kernel {number}: {kernel.engine} {_knobs(kernel)}".rstrip())
        lines.append(f"  nodes: {', '.join(kernel.nodes)}")
        if len(kernel.steps) > 1:
            lines.append(f"  steps: {', '.join(step.purpose for step in kernel.steps)}")
        lines.append(f"  notes: {', '.join(sorted(kernel.notes))}")
        if number:
            lines.append(f"  cut: {kernel.reason}")
    return "\n".join(lines)


def picture(buckets: ShapeBuckets) -> str:
    """SVG. A node that several kernels compute is drawn in each."""
    drawing = Drawing(buckets.planner.graph)
    for task in buckets.planner.work.setup:
        drawing.add_kernel("folded once", "", task.nodes)
    for number, kernel in enumerate(buckets.largest.kernels):
        drawing.add_kernel(f"kernel {number}: {kernel.engine}", _knobs(kernel), kernel.nodes)
    return drawing.finish()


class Box(NamedTuple):
    left: int
    top: int


class Drawing:
    """Kernels from top to bottom, with inputs on their left and outputs on their right."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._calls = {name: call for call, name in graph.call_names().items()}
        self._boxes: dict[Call | str, Box] = {}  # the latest of each call, and of each input
        self._bottoms = dict.fromkeys(COLUMNS, MARGIN)
        style = {"font-family": "sans-serif", "font-size": "12", "text-anchor": "middle"}
        self._root = ElementTree.Element("svg", style, xmlns="http://www.w3.org/2000/svg")
        _add(self._root, "rect", width="100%", height="100%", fill="white")
        self._outlines = _add(self._root, "g", fill="#fff8e6", stroke="#c77700")
        self._arrows = _add(self._root, "g", fill="none", stroke="#5f6368")

    def add_kernel(self, title: str, detail: str, nodes: Iterable[str]) -> None:
        top = self._bottoms["op"]
        left = MARGIN + WIDTH + GAP
        heading = _add(self._root, "text", title, x=left + WIDTH // 2, y=top + 18)
        _add(heading, "title", detail)
        self._bottoms["op"] += 30
        for name in nodes:
            if call := self._calls.get(name):
                box = self._box("op", name, call.op, self._bottoms["op"])
                self._connect(call.arguments, box)
                self._boxes[call] = box
        height = self._bottoms["op"] - top
        _add(self._outlines, "rect", x=left - 14, y=top, width=WIDTH + 28, height=height, rx=10)
        self._bottoms["op"] += MARGIN

    def finish(self) -> str:
        for name, port in self._graph.outputs.items():
            near = self._boxes.get(port.tensor.call or "", Box(0, MARGIN))
            self._connect(
                port.tensor, self._box("output", name, _typed(port.tensor, port), near.top)
            )
        width, height = 2 * MARGIN + 3 * WIDTH + 2 * GAP, max(self._bottoms.values())
        self._root.attrib |= {"width": str(width), "height": str(height)}
        self._root.set("viewBox", f"0 0 {width} {height}")
        return ElementTree.tostring(self._root, encoding="unicode")

    def _box(self, kind: str, name: str, detail: str, top: int) -> Box:
        column, color = COLUMNS[kind]
        box = Box(MARGIN + column * (WIDTH + GAP), max(top, self._bottoms[kind]))
        self._bottoms[kind] = box.top + ROW
        group, middle = _add(self._root, "g"), box.left + WIDTH // 2
        _add(group, "title", f"{name}: {detail}")
        size = {"width": WIDTH, "height": HEIGHT, "rx": 6}
        _add(group, "rect", "", x=box.left, y=box.top, fill=color, stroke="#5f6368", **size)
        _add(group, "text", _short(name), x=middle, y=box.top + 16)
        _add(group, "text", _short(detail), x=middle, y=box.top + 31, fill="#5f6368")
        return box

    def _connect(self, arguments: object, target: Box) -> None:
        """Arrows from the boxes of these tensors. One with no box, a mere view, is seen through."""
        pending, seen = [arguments], set()
        while pending:
            for tensor in (item for item in leaves(pending.pop()) if isinstance(item, Tensor)):
                key = tensor.call or tensor.node.attrs["name"]
                if key in seen:
                    continue
                seen.add(key)
                if tensor.call is None and key not in self._boxes:
                    self._boxes[key] = self._box(
                        "input", str(key), _typed(tensor, tensor), target.top
                    )
                if key in self._boxes:
                    _add(self._arrows, "path", d=_arrow(self._boxes[key], target))
                else:
                    pending.append(key.arguments)


def _arrow(source: Box, target: Box) -> str:
    """A path with its head: straight down to a neighbour, or else a curve."""
    x0, y0 = source.left + WIDTH, source.top + HEIGHT // 2
    x1, y1 = target.left, target.top + HEIGHT // 2
    if source.left != target.left:
        return f"M{x0} {y0} C{x0 + 40} {y0} {x1 - 40} {y1} {x1} {y1} m-6 -4 l6 4 l-6 4"
    if target.top - source.top == ROW:
        return f"M{x1 + WIDTH // 2} {source.top + HEIGHT} V{target.top} m-4 -6 l4 6 l4 -6"
    return f"M{x0} {y0} C{x0 + 50} {y0} {x0 + 50} {y1} {x0} {y1} m6 -4 l-6 4 l6 4"


def _typed(tensor: Tensor, stored: Tensor | Port) -> str:
    return f"{stored.dtype} {'×'.join(getattr(n, 'name', str(n)) for n in tensor.shape)}"


def _short(label: str) -> str:
    return label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"


def _add(
    parent: ElementTree.Element, tag: str, content: str = "", **attributes: object
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {k: str(v) for k, v in attributes.items()})
    element.text = "".join(c if c.isprintable() else "�" for c in content)  # XML bars the others
    return element
