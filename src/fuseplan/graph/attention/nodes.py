"""Attention's operands, and the nodes that hold them.

Its scores lie over (sequence, head, query, key). Queries and keys are counted as they are stored,
so a packed sequence has only a stretch of each axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuseplan.dtypes import DType
from fuseplan.graph.attention.mods import ScoreMod
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Call, Kind, Node, Op
from fuseplan.layout import Shape

# Its attribute "result" is "y", "dq", "dk" or "dv".
ATTENTION = Op("attention", Kind.ATTENTION)
# What the kernel of its operand gives besides: "lse" with "y", or "dv" with "dk".
BYPRODUCT = Op("byproduct", Kind.ATTENTION)


class Band(NamedTuple):
    """The keys within so many places of a diagonal, inclusive. None leaves a side open."""

    left: int | None = None
    right: int | None = None
    is_bottom_right: bool = False


@dataclass(frozen=True, eq=False)
class Attending:
    """`arrays` are read from memory, and `formulas` are computed at each score.

    Arrays have four axes: q, k, v and dy; lse and delta, with one channel; sinks, over the heads;
    q_lengths, q_offsets, kv_lengths and kv_offsets, over the sequences; and page_table, over the
    sequences and the positions. Formulas broadcast to the scores: scale, which is one number;
    keeps, a mask; and factor, by which dropout multiplies a probability.
    """

    arrays: dict[str, Tensor]
    formulas: dict[str, Tensor]
    band: Band
    mod: ScoreMod | None = None
    captured: tuple[Tensor, ...] = ()  # by the mod
    checks: tuple[Tensor, ...] = ()  # of lengths, offsets and pages
    is_strict: bool = False  # a row that sees no key gives NaN, as a plain softmax does
    calls: tuple[Call, ...] = ()  # that it stands for, if it was written by hand

    @staticmethod
    def of(node: Node, inputs: Sequence[Node] | None = None) -> Attending:
        attrs, given = node.attrs, iter(map(Tensor, inputs or node.inputs))
        arrays, formulas = (
            {name: next(given) for name in attrs[k]} for k in ("arrays", "formulas")
        )
        captured = tuple(next(given) for _ in (attrs["mod"].captured if attrs["mod"] else ()))
        rest = attrs["band"], attrs["mod"], captured, tuple(given), attrs["is_strict"]
        return Attending(arrays, formulas, *rest, attrs["calls"])

    def node(self, result: str, dtype: DType | None = None) -> Node:
        tensors = (*self.arrays.values(), *self.formulas.values(), *self.captured, *self.checks)
        attrs = {
            "result": result,
            "arrays": tuple(self.arrays),
            "formulas": tuple(self.formulas),
            "band": self.band,
            "mod": self.mod,
            "is_strict": self.is_strict,
            "calls": self.calls,
        }
        inputs = tuple(tensor.node for tensor in tensors)
        return Node(ATTENTION, inputs, self.shape_of(result), dtype or self.dtype, attrs)

    def byproduct(self, of: Node) -> Node:
        result = "lse" if of.attrs["result"] == "y" else "dv"
        dtype = self.dtype.compute if result == "lse" else self.dtype
        return Node(BYPRODUCT, (of,), self.shape_of(result), dtype, {"result": result})

    def shape_of(self, result: str) -> Shape:
        q, k, v = (self.arrays[name].node.shape for name in "qkv")
        return {"y": (*q[:3], v[3]), "lse": (*q[:3], 1), "dq": q, "dk": k, "dv": v}[result]

    @property
    def dtype(self) -> DType:
        return self.arrays["q"].dtype

    @property
    def space(self) -> Shape:
        """Of the scores."""
        shapes = {name: array.node.shape for name, array in self.arrays.items()}
        sequences = shapes["q_offsets"][0] - 1 if "q_offsets" in shapes else shapes["q"][0]
        pages = shapes["page_table"][2] if "page_table" in shapes else 1
        return sequences, *shapes["q"][1:3], pages * shapes["k"][2]

    @property
    def is_empty(self) -> bool:
        return 0 in self.space or any(0 in self.arrays[name].node.shape for name in "qkv")
