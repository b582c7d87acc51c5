"""The fuser's part for indexing. A gather is a free value, which its reader computes. An update
fills a buffer with the old value, and then overwrites a part of it."""

from __future__ import annotations

import zlib
from collections import Counter
from typing import TYPE_CHECKING

from fuseplan.fusion import index_terms
from fuseplan.fusion.anchors import UpdateAnchor
from fuseplan.fusion.destinations import Destinations
from fuseplan.fusion.groups import Value, made_by
from fuseplan.fusion.problems import Access
from fuseplan.fusion.terms import Term, sources
from fuseplan.graph.node import EMPTY, INPUT, Call, Node
from fuseplan.graph.ops.indexing import CHECK_INDEX, GATHER, UPDATE
from fuseplan.layout import Shape, present_count
from fuseplan.lazy import cached_property

if TYPE_CHECKING:
    from fuseplan.fusion.fuser import Fuser

SPARSE = 4  # elements for each that is picked, from which they are computed again and not stored


class Indexer:
    def __init__(self, fuser: Fuser) -> None:
        self._fuser, self._schedule, self._terms = fuser, fuser.schedule, fuser.terms
        self._checked: set[tuple[Term, Shape, int, bool]] = set()

    @cached_property
    def _names(self) -> dict[Call, str]:
        return self._fuser.graph.call_names()

    @cached_property
    def _links(self) -> set[Node]:
        """The updates that are only updated further. A chain of them shares one buffer."""
        nodes = self._fuser.nodes
        uses = Counter(operand for node in nodes for operand in node.inputs)
        uses.update(self._fuser.roots)
        bases = (node.inputs[0] for node in nodes if node.op is UPDATE)
        return {base for base in bases if base.op is UPDATE and uses[base] == 1}

    def lower(self, node: Node) -> Value:
        if node.op is CHECK_INDEX:
            return self._check(node)
        if node.op is GATHER:
            return self._gather(node)
        if node in self._links:  # the last of the chain does it all
            return Value(self._terms.number(0, node.dtype), node.shape)
        return self._update(node)

    def _over(self, shape: Shape, operand: Node) -> Value:
        return self._fuser.free_broadcast(self._fuser.values[operand], operand, shape)

    def _check(self, node: Node) -> Value:
        index, size = made_by(node, self._fuser.free(node.inputs[0])), node.attrs["size"]
        wraps = node.attrs["wraps"]
        if (key := (index.term, node.shape, size, wraps)) not in self._checked:
            self._checked.add(key)
            name = self._names.get(node.call) if node.call else None
            label = f"{name}, {node.attrs['place']}"
            number = zlib.crc32(label.encode(errors="replace")) + 1
            self._schedule.labels[number] = label
            stores = index_terms.reports(
                self._terms, index.term, size, wraps, number, len(node.shape)
            )
            distinct = index._replace(shape=index.unrepeated)
            self._schedule.check(*((distinct._replace(term=term), to) for term, to in stores))
        return index

    def _gather(self, node: Node) -> Value:
        x, *indices = node.inputs
        is_sparse = present_count(node.shape) * SPARSE < present_count(x.shape)
        source = self._fuser.formula(x) if is_sparse else self._fuser.free(x)
        picks = [self._over(node.shape, index) for index in indices]
        terms = [pick.term for pick in picks]
        term = index_terms.gathered(
            self._terms, source.term, x.shape, node.attrs["selection"], terms
        )
        return made_by(node, Value(term, node.shape), source, *picks)

    def _update(self, last: Node) -> Value:
        chain = [last]
        while chain[-1].inputs[0] in self._links:
            chain.append(chain[-1].inputs[0])
        chain.reverse()
        base = chain[0].inputs[0]
        old = self._fuser.values[base]
        operands = [[self._operand(node, x, base) for x in node.inputs[1:]] for node in chain]
        target = Destinations(self._fuser).of(last, [old, *(x for each in operands for x in each)])
        self._schedule.updated.add(target.buffer)
        if base.op is not EMPTY:
            self._fill(target, made_by(last, old), is_input=base.op is INPUT)
        for node, values in zip(chain, operands, strict=True):
            term, access = index_terms.scattered(
                self._terms, target, operands=[value.term for value in values], **node.attrs
            )
            stored = made_by(node, Value(term, values[0].shape), *values)
            self._schedule.overwrite(UpdateAnchor(), (stored, access))
        return self._schedule.load(target, last.shape)

    def _operand(self, update: Node, operand: Node, base: Node) -> Value:
        """What is computed from an input is stored before that input may be overwritten."""
        shape = update.attrs["selection"].shape
        if 0 in shape:
            return Value(self._terms.number(0, operand.dtype), shape)
        value = self._fuser.free(operand)
        if base.op is INPUT and self._fuser.slots[base.attrs["name"]] in sources([value.term]):
            copy = self._schedule.allocate(value.shape, operand.dtype, None, value)
            self._schedule.write(value, copy)
            value = self._schedule.load(copy, value.shape)
        return self._fuser.free_broadcast(value, operand, shape)

    def _fill(self, target: Access, old: Value, is_input: bool) -> None:
        if is_input:
            self._schedule.overwrite(UpdateAnchor(is_copy=True), (old, target))
        else:
            self._schedule.write(old, target)
