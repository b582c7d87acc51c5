"""Writes docs/ops.md from the ops' own declarations."""

import inspect
import itertools
from pathlib import Path

import fuseplan
from fuseplan.graph.calls import Registry

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
FAMILIES = {
    "contractions": "Contractions",
    "experts": "Grouped products",
    "einsum": "Einstein summation",
    "attention": "Attention",
    "activations": "Activations",
    "arithmetic": "Arithmetic and logic",
    "elementary": "Elementary functions",
    "formulas": "Short formulas",
    "conversion": "Conversion",
    "quantization": "Quantization",
    "packing": "4-bit values",
    "reductions": "Reductions",
    "pooling": "Pooling and padding",
    "norms": "Softmax and norms",
    "views": "Views",
    "arranging": "Arranging",
    "indexing": "Indexing",
    "scans": "Scans",
    "sorting": "Sorting",
    "resizing": "Resizing",
    "losses": "Losses",
    "randomness": "Random numbers",
    "sources": "Sources",
}
HEAD = """# Ops

<!-- Written by tools/write_op_reference.py. -->

Ops follow NumPy's names and broadcasting, and PyTorch's meaning where NumPy has none. Called on
tensors, an op adds to their graph; called on arrays, it runs at once. Tensors also have Python's
operators, [`x[...]` and `.at`](guide.md#indexing), `.T`, `.mT`, `.size`, and methods such as
`.reshape`, `.astype` and `.sum`. [NumPy's own functions](guide.md#numpy-code) take them too.

The dims of a convolution or pooling are always N, C and 1 to 3 spatial axes: the layout lives in
the strides. `stride`, `padding` and `dilation` take one number, or one for each spatial axis. An
entry of `padding` may be a (before, after) pair.
"""


def row(op):
    parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    meaning = " ".join(inspect.getdoc(op.function).split())
    if len(op.ports) > 1:
        meaning += f" Results: {', '.join(op.ports)}."
    cells = (f"`{op.name}{inspect.Signature(parameters)}`", meaning.replace("*", r"\*"))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def text():
    public = [op for op in Registry.ops.values() if hasattr(fuseplan, op.name)]
    sections = []
    for module, title in FAMILIES.items():
        rows = [row(op) for op in public if op.function.__module__.endswith(f".{module}")]
        sections.append(["", f"## {title}", "", "| Call | Meaning |", "| --- | --- |", *rows])
    return HEAD + "\n".join(itertools.chain(*sections)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
