"""Finds what is written by hand: attention as softmax(q @ k.mT * s + m) @ v, a mask as a bias, and
grouped heads as repeated ones."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuseplan.dtypes import BOOL, DType
from fuseplan.graph.attention import mods
from fuseplan.graph.attention.arguments import LONGEST
from fuseplan.graph.attention.nodes import Attending, Band
from fuseplan.graph.calls import Tensor, tensor_of
from fuseplan.graph.graph import Graph
from fuseplan.graph.node import NUMBER, Kind, Node, Users, ancestors, calling, users_of
from fuseplan.graph.ops.contractions import MATMUL
from fuseplan.graph.ops.conversion import CAST, RETYPE, cast, retype
from fuseplan.graph.ops.sources import number_in
from fuseplan.graph.ops.views import BROADCAST, CONCATENATE, RESHAPE, SLICE, TRANSPOSE, broadcast_to
from fuseplan.layout import Shape

LARGEST_HEAD = 256  # no engine takes more, so the user's own ops had best stay


def with_attention(graph: Graph) -> Graph:
    """The graph with one node for each such stretch."""
    roots = [port.node for port in graph.outputs.values()]
    nodes = ancestors(roots)
    products = [node for node in nodes if node.op is MATMUL]
    if len(products) < 2:
        return graph
    users = users_of(nodes, roots)
    matches = {node: match for node in products if (match := Match.at(node, users))}
    if not matches:
        return graph
    return graph.rewritten(lambda node, made: node in matches and matches[node].node(made))


def _regroups(node: Node) -> bool:
    """Whether it only views a batch of matrices in other batch axes."""
    return node.op is RESHAPE and node.shape[-2:] == node.inputs[0].shape[-2:]


def _bare(node: Node, dtype: DType | None = None) -> Node:
    """Without changes of type; and with `dtype`, without casts that lose no more than it does."""
    while True:
        is_harmless = dtype and node.op is CAST and node.dtype in (dtype, dtype.compute)
        is_float = (node.op is RETYPE or is_harmless) and node.inputs[0].dtype.is_float
        if not is_float and not (dtype and _regroups(node)):
            return node
        node = node.inputs[0]


def _operands(node: Node, op: str) -> list[Node]:
    return [_bare(x) for x in node.inputs] if node.op.name == op else []


def as_mask(bias: Tensor) -> Tensor | None:
    """What a bias keeps, if it is selected from 0 and -inf."""
    node = bias.node
    while node.op is BROADCAST or (node.op in (CAST, RETYPE) and node.inputs[0].dtype.is_float):
        node = node.inputs[0]
    if node.op.name != "where" or not node.dtype.is_float:
        return None
    condition, numbers = retype(node.inputs[0], BOOL), [*map(number_in, node.inputs[1:])]
    if numbers == [0, -math.inf]:
        return condition
    return ~condition if numbers == [-math.inf, 0] else None


def without_repeats(attending: Attending) -> Attending:
    """With one head for each group, if k and v both have each of theirs several times in a row."""

    def unrepeated(x: Node) -> Tensor:
        if x.op in (CAST, RETYPE) and (narrow := unrepeated(x.inputs[0])).shape != x.shape:
            return cast(narrow, x.dtype) if x.op is CAST else retype(narrow, x.dtype)
        repeated = x.inputs[0] if _regroups(x) else x
        if (
            repeated.op is BROADCAST
            and len(repeated.shape) == 5
            and repeated.shape[0] == x.shape[0]
        ):
            (source,), (batch, heads, _, *matrix) = repeated.inputs, repeated.shape
            if source.shape == (batch, heads, 1, *matrix):
                return Tensor(source).reshape(batch, heads, *matrix)
        return Tensor(x)

    k, v = (unrepeated(attending.arrays[name].node) for name in "kv")
    arrays = attending.arrays | {"k": k, "v": v}
    return dataclasses.replace(attending, arrays=arrays) if k.shape[1] == v.shape[1] else attending


def _folds(node: Node, combiner: str, x: Node, dtype: DType | None = None) -> bool:
    wanted = {"combiner": combiner, "axes": (len(x.shape) - 1,)}
    folded = [_bare(each, dtype) for each in _operands(node, "reduce") if each.shape == x.shape]
    return folded == [_bare(x, dtype)] and wanted.items() <= node.attrs.items()


def _softmax_operand(p: Node) -> Node | None:
    """x, if p is exp(x - max(x)) over its sum, along the last axis."""
    grown, total = _operands(p, "divide") or _operands(p, "multiply") or (p, p)
    if p.op.name == "multiply":
        one, total = _operands(total, "divide") or (p, p)
        if number_in(one) != 1:
            return None
    (shifted,) = _operands(grown, "exp") or (p,)
    x, largest = _operands(shifted, "subtract") or (p, p)
    return x if _folds(total, "sum", grown) and _folds(largest, "max", x) else None


def _without_last(x: Node) -> Node | None:
    """What it is cut from, if it lacks just that one's last column."""
    if x.op is not SLICE or x.inputs[0].shape != (*x.shape[:-1], x.shape[-1] + 1):
        return None
    is_in_order = all((span.start, span.step) == (0, 1) for span in x.attrs["spans"])
    return x.inputs[0] if is_in_order else None


def _by_heads(column: Node) -> Node | None:
    """What it is broadcast from, if all sequences and queries share that."""
    source = _bare(column)
    source = source.inputs[0] if source.op is BROADCAST else source
    shape = (1,) * (len(column.shape) - len(source.shape)) + source.shape
    return source if (shape[0], *shape[-2:]) == (1, 1, 1) else None


class Softmax(NamedTuple):
    scores: Node
    sinks: Node | None  # a further column, which is dropped from the probabilities
    others: int  # how many of its nodes are not pointwise

    @staticmethod
    def at(p: Node, dtype: DType) -> "Softmax | None":
        whole = _without_last(_bare(p, dtype))
        if (x := _softmax_operand(_bare(whole or p, dtype))) is None:
            return None
        unshifted, largest = _operands(_bare(x, dtype), "subtract") or (x, x)
        x, reductions = (unshifted, 3) if _folds(largest, "max", unshifted, dtype) else (x, 2)
        if not whole:
            return Softmax(x, None, reductions)
        x = _bare(x, dtype)
        if x.op is not CONCATENATE or x.attrs["axis"] != len(x.shape) - 1 or len(x.inputs) != 2:
            return None
        sinks = _by_heads(x.inputs[1])
        return Softmax(x.inputs[0], sinks, reductions + 2) if sinks else None


def _products_under(x: Node) -> list[Node]:
    """The matmuls that reach it by pointwise work alone."""
    found, seen = [x], {x}
    for node in found:
        if node.op.kind is Kind.POINTWISE or _regroups(node):
            alike = (each for each in node.inputs if each.shape[-2:] == x.shape[-2:])
            new = [each for each in alike if math.prod(each.shape) == math.prod(x.shape)]
            found += (each for each in new if each not in seen)
            seen.update(new)
    return [node for node in found if node.op is MATMUL]


@dataclasses.dataclass(frozen=True)
class Match:
    first: Node  # the matmul that gives the scores
    steps: list[Node]  # all that lies between the two matmuls
    scores: Node  # the softmax's operand
    sinks: Node | None
    second: Node

    @staticmethod
    def at(second: Node, users: Users) -> "Match | None":
        p, v = second.inputs
        softmax = Softmax.at(p, v.dtype) if v.dtype.is_float else None
        if softmax is None or softmax.scores.dtype.compute is not v.dtype.compute:
            return None
        x = softmax.scores
        for first in _products_under(x):
            q, steps = first.inputs[0], Match._between(first, softmax, second, users)
            sizes = (q.shape[-1], v.shape[-1])
            fits = 0 not in (*p.shape, *sizes) and max(sizes) <= LARGEST_HEAD
            fits = fits and math.prod(p.shape[:-2]) == math.prod(second.shape[:-2])
            if fits and steps and q.dtype is v.dtype and max(x.shape[-2:]) <= LONGEST:
                return Match(first, steps, x, softmax.sinks, second)
        return None

    @staticmethod
    def _between(first: Node, softmax: Softmax, second: Node, users: Users) -> list[Node]:
        """Empty if anything else reads one of them."""
        found, seen = [first], {first, second}
        for node in found:
            for user in users[node]:
                if user is None or user.serial > second.serial:
                    return []
                found += [] if user in seen else [user]
                seen.add(user)
        steps = sorted(found[1:], key=lambda node: node.serial)
        others = [x for x in steps if x.op.kind is not Kind.POINTWISE and not _regroups(x)]
        is_alone = len(others) == softmax.others
        return steps if is_alone and seen.isdisjoint((second.inputs[1], softmax.sinks)) else []

    def node(self, made: Mapping[Node, Node]) -> Node:
        """`made` has what has taken the place of each earlier node."""
        with calling(self.second.call):
            batch, lengths = self.scores.shape[:-2], self.scores.shape[-2:]
            space = (math.prod(batch[:1]), math.prod(batch[1:]), *lengths)
            calls = tuple(node.call for node in (self.first, *self.steps) if node.call)
            attending = self._with_scores(self._arrays(made, space), made, space)
            attending = without_repeats(dataclasses.replace(attending, calls=calls))
            y = attending.node("y", self.second.dtype)
            return Tensor(y).reshape(self.second.shape).node

    def _arrays(self, made: Mapping[Node, Node], space: Shape) -> dict[str, Tensor]:
        (q, k), v = (_unscaled(made[x])[0] for x in self.first.inputs), made[self.second.inputs[1]]
        first, second = self.first.shape[:-2], self.second.shape[:-2]
        # Heads that both k and v are broadcast over are a group.
        shared, key_heads = len(first), space[1]
        if first == second == self.scores.shape[:-2]:
            ks, vs = ((1,) * (len(first) + 2 - len(x.shape)) + x.shape for x in (k, v))
            while shared > 1 and ks[shared - 1] == vs[shared - 1] == 1:
                shared -= 1
            key_heads = math.prod(first[1:shared])
        ones = (1,) * (len(first) - shared)
        keys = (space[0], key_heads)
        arrays = {
            "q": _regrouped(q, first, space[:2]),
            "k": _transposed(_regrouped(k, first[:shared] + ones, keys)),
            "v": _regrouped(v, second[: len(second) - len(ones)] + ones, keys),
        }
        if self.sinks:
            sinks = broadcast_to(made[self.sinks], (1, *self.scores.shape[1:-2], 1, 1))
            arrays["sinks"] = retype(sinks, q.dtype.compute).reshape(1, space[1], 1, 1)
        return arrays

    def _with_scores(
        self, arrays: dict[str, Tensor], made: Mapping[Node, Node], space: Shape
    ) -> Attending:
        wide = arrays["q"].dtype.compute
        scaled, scale = self._scaling(made)
        for factor in (_unscaled(made[x])[1] for x in self.first.inputs):
            scale = scale if factor is None else scale * factor
        scores = mods.argument("score", space, wide)
        own = {scaled: scores}

        def operand(x: Node, of: Node) -> Node:
            if x in own or (1,) * (4 - len(of.shape)) + of.shape == space or not x.shape:
                return own.get(x) or made[x]
            return _regrouped(broadcast_to(made[x], of.shape).node, of.shape[:-2], space[:2]).node

        for step in self.steps:
            if scaled.serial < step.serial <= self.scores.serial:
                operands = [operand(x, step) for x in step.inputs]
                own[step] = operands[0] if _regroups(step) else mods.with_operands(step, operands)
        result, masks = _without_masks(own[self.scores], set(own.values()))
        formulas = {"scale": scale}
        formulas |= {"keeps": functools.reduce(operator.and_, masks)} if masks else {}
        if _bare(result, wide) is scores:
            return Attending(arrays, formulas, Band(), is_strict=True)
        mod = mods.ScoreMod.between(scores, [retype(result, wide).node])
        captured = tuple(map(Tensor, mod.captured))
        return Attending(arrays, formulas, Band(), mod, captured, is_strict=True)

    def _scaling(self, made: Mapping[Node, Node]) -> tuple[Node, Tensor]:
        """The products once they are scaled, and by what. Kernels do that at no cost."""
        last = self.first
        for step in self.steps:
            if sum(last in each.inputs for each in self.steps) > 1 or last is self.scores:
                break
            others = [made[x] for x in step.inputs if x is not last and x not in self.steps]
            if len(others) == 1 and not others[0].shape:
                factor = retype(others[0], last.dtype.compute)
                if step.op.name == "multiply":
                    return step, factor
                if step.op.name == "divide" and step.inputs[0] is last:
                    return step, 1 / factor
            if step.op is not RETYPE and not _regroups(step):
                break
            last = step
        return self.first, tensor_of(1.0)


def _unscaled(x: Node) -> tuple[Node, Tensor | None]:
    """q or k without a number that it was multiplied by, and that number."""
    scaled = x
    while _regroups(scaled) or (scaled.op is BROADCAST and scaled.shape == scaled.inputs[0].shape):
        scaled = scaled.inputs[0]
    if scaled.op.name == "multiply":
        for operand, factor in (scaled.inputs, scaled.inputs[::-1]):
            if factor.op is NUMBER and (operand.shape, operand.dtype) == (scaled.shape, x.dtype):
                return Tensor(operand).reshape(x.shape).node, retype(
                    factor, x.dtype.compute
                ).reshape(())
    return x, None


def _regrouped(x: Node, batch: Shape, wanted: Sequence[int]) -> Tensor:
    """The matrices of a batch, in other batch axes. It undoes a view that would need a copy."""
    x = broadcast_to(x, batch + x.shape[-2:]).node
    while _regroups(x):
        x = x.inputs[0]
    return Tensor(x).reshape(*wanted, *x.shape[-2:])


def _transposed(x: Tensor) -> Tensor:
    """The same as `x.mT`, but it undoes one."""
    is_turned = x.node.op is TRANSPOSE and x.node.attrs["axes"] == (0, 1, 3, 2)
    return Tensor(x.node.inputs[0]) if is_turned else x.mT


def _without_masks(scores: Node, varying: set[Node]) -> tuple[Node, list[Tensor]]:
    """The scores before the selects of -inf that they end with, and what each of those keeps."""
    masks, wide = [], scores.dtype.compute
    while _bare(scores, wide).op.name == "where":
        condition, a, b = _bare(scores, wide).inputs
        kept = a if number_in(b) == -math.inf else b if number_in(a) == -math.inf else None
        if condition in varying or kept is None or kept not in varying:
            break
        mask = retype(condition, BOOL)
        masks.append(mask if kept is a else ~mask)
        scores = kept
    return scores, masks
