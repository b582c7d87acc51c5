"""A stretch of a captured graph that we run. It is planned anew for each shape, type or layout."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

import fuseplan as fp
from fuseplan.frontends.pytorch import nodes
from fuseplan.layout import Order, channels_last, memory_order
from fuseplan.runtime.locks import Recent

MOST_PLANS = 256


class Region:
    def __init__(
        self,
        members: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Mapping[Node, bool],  # whether it must have the layout that PyTorch would give it
        frozen: set[Node],
        precision: Any,  # PyTorch's TF32 switch for its float32 contractions, if it has any
        options: Mapping[str, Any],
    ) -> None:
        self.members, self.__name__ = members, "fuseplan"
        self.latest: fp.Plan | None = None
        self._inputs, self._outputs = inputs, outputs
        self._precision, self._options = precision, options
        self._is_frozen = [node in frozen for node in inputs]
        self._passed = {
            node.name: place
            for place, node in enumerate(inputs)
            if nodes.examples(node) and node not in frozen
        }
        self._plans: Recent[Hashable, tuple[fp.Plan, list[Any]]] = Recent(MOST_PLANS)

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        allowed = self._allowed()
        key = (allowed, *map(_key, args, self._is_frozen))
        plan, _ = self._plans.get(key) or self._plans.put(key, self._build(args, allowed))
        self.latest = plan
        results = plan({name: args[place] for name, place in self._passed.items()})
        return results if len(self._outputs) > 1 else (results,)

    def _allowed(self) -> frozenset[str]:
        given = self._options.get("allow") or ()
        notes = {given} if isinstance(given, str) else set(given)
        if self._precision is not None and self._precision.fp32_precision == "tf32":
            notes.add("tf32")
        if torch.are_deterministic_algorithms_enabled():
            notes.discard("nondeterministic")
        return frozenset(notes)

    def _build(self, args: Sequence[Any], allowed: frozenset[str]) -> tuple[fp.Plan, list[Any]]:
        """With the frozen tensors, which are held so that no others can take their addresses."""
        graph, values = fp.Graph(), {}
        for node, arg, is_frozen in zip(self._inputs, args, self._is_frozen, strict=True):
            declare = graph.constant if is_frozen else graph.input_like
            values[node] = declare(node.name, arg) if isinstance(arg, torch.Tensor) else arg
        for node in self.members:
            values[node] = nodes.lower(node, values.__getitem__)
        for node, is_pinned in self._outputs.items():
            graph.output(node.name, values[node], layout=_layout(node, values[node], is_pinned))
        device = nodes.examples(next(iter(self._outputs)))[0].device
        plan = graph.build(str(device), **{**self._options, "allow": allowed})
        return plan, list(itertools.compress(args, self._is_frozen))


def _key(arg: Any, is_frozen: bool) -> Any:
    if not isinstance(arg, torch.Tensor):
        return arg
    if is_frozen:  # another instance of the model, or new weights, get a plan of their own
        return arg.data_ptr(), 0 if arg.is_inference() else arg._version
    return arg.shape, arg.stride(), arg.data_ptr() % 16


def _layout(node: Node, value: Any, is_pinned: bool) -> Order:
    (example,) = nodes.examples(node)
    if not is_pinned and example.ndim > 2 and value.node.order == channels_last(example.ndim):
        return channels_last(example.ndim)
    shape, strides = (tuple(map(nodes.hint, sizes)) for sizes in (example.shape, example.stride()))
    return memory_order(shape, strides) or tuple(range(example.ndim))
