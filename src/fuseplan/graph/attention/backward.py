"""Attention's gradients, for `attention_backward` and for automatic differentiation."""

import dataclasses
from collections.abc import Sequence

from fuseplan.graph import gradients
from fuseplan.graph.attention.decomposition import Decomposition, stretch, unpaged
from fuseplan.graph.attention.mods import ScoreMod
from fuseplan.graph.attention.nodes import ATTENTION, Attending
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Node, fail
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.conversion import RETYPE, retype
from fuseplan.graph.ops.sources import full, positions
from fuseplan.graph.sizes import Size

MOST_SHARED = 128  # channels; dk and dv of more would not fit in registers together


def with_gradient(
    forward: Attending, dy: Tensor, y: Tensor, lse: Tensor, dlse: Tensor | None
) -> Attending:
    """The operands of the gradients' kernels. Pages are gathered first."""
    wide = forward.dtype.compute
    delta = reductions.sum(retype(dy, wide) * retype(y, wide), 3, keepdims=True)
    arrays = {name: x for name, x in forward.arrays.items() if name != "page_table"}
    arrays |= {name: unpaged(forward, name) for name in "kv"}
    arrays |= {"dy": retype(dy, forward.dtype), "lse": retype(lse, wide)}
    arrays["delta"] = delta if dlse is None else retype(delta - dlse, wide)
    backward = dataclasses.replace(forward, arrays=arrays)
    if forward.mod is None:
        return backward
    scores = Tensor(forward.mod.scores)
    (new,) = forward.mod.applied(scores, forward.captured)
    ones = full(new.shape, 1, wide)
    totals = gradients.propagate([new], [ones], {scores.node})
    slope = totals[scores.node] if scores.node in totals else full((), 0, wide)
    mod = ScoreMod.between(scores.node, [new.node, slope.node])
    return dataclasses.replace(backward, mod=mod, captured=tuple(map(Tensor, mod.captured)))


def dq_dk_dv(forward: Attending, backward: Attending) -> list[Tensor]:
    if backward.is_empty:
        found = [retype(Decomposition(backward).result(f"d{x}"), forward.dtype) for x in "qkv"]
    else:
        dk, size = backward.node("dk"), backward.shape_of("dk")[3]
        shares = size == backward.shape_of("dv")[3] and size <= MOST_SHARED
        dv = backward.byproduct(dk) if shares else backward.node("dv")
        found = [Tensor(node) for node in (backward.node("dq"), dk, dv)]
    if "page_table" in forward.arrays:
        found[1:] = [_into_pages(forward, gradient) for gradient in found[1:]]
    return found


def _into_pages(forward: Attending, gradient: Tensor) -> Tensor:
    """A product with a one-hot matrix, since sequences may share a page."""
    table, (pages, heads, size, _) = forward.arrays["page_table"], forward.arrays["k"].shape
    sequences, slots, channels = table.shape[0], table.shape[2], gradient.shape[3]
    is_used = positions((1, 1, slots, 1)) * Size(size) < stretch(forward, "kv").end
    one_hot = (positions((pages, 1, 1, 1, 1)) == table) & is_used
    by_slot = gradient.reshape(sequences, heads, slots, size, channels).transpose((0, 2, 1, 3, 4))
    a = retype(one_hot, gradient.dtype).reshape(pages, sequences * slots)
    product = a @ by_slot.reshape(sequences * slots, heads * size * channels)
    return product.reshape(pages, heads, size, channels)


def _of_formulas(backward: Attending, wanted: Sequence[Tensor]) -> dict[Node, Tensor]:
    """The gradients of the scale, and of what the mod captures. They store the scores."""
    floats = (x.node for x in wanted if x.dtype.is_float and not x.node.weak)
    # Stand-ins keep the gradient of one from flowing on into another.
    own = {
        x: Node(RETYPE, (x,), x.shape, x.dtype, {"dtype": x.dtype}, operand_types=(x.dtype,))
        for x in floats
    }
    if not own:
        return {}

    def stand_in(x: Tensor) -> Tensor:
        return Tensor(own.get(x.node, x.node))

    formulas = backward.formulas | {"scale": stand_in(backward.formulas["scale"])}
    captured = tuple(map(stand_in, backward.captured))
    apart = Decomposition(dataclasses.replace(backward, formulas=formulas, captured=captured))
    totals = gradients.propagate([apart.scores], [apart.dscores], {*own.values()})
    return {old: totals[new] for old, new in own.items() if new in totals}


def _rule(g: Tensor, node: Node, dlse: Tensor | None) -> list[Tensor | None]:
    if node.attrs["result"] != "y":
        raise fail("attention_backward has no gradient. Detach its operands.")
    forward = Attending.of(node)
    backward = with_gradient(forward, g, Tensor(node), Tensor(forward.byproduct(node)), dlse)
    arrays = dict(zip("qkv", dq_dk_dv(forward, backward), strict=True))
    if "sinks" in forward.arrays:
        arrays["sinks"] = Decomposition(backward).dsinks()
    others = _of_formulas(backward, [forward.formulas["scale"], *forward.captured])
    rest = node.inputs[len(forward.arrays) :]
    return [*map(arrays.get, forward.arrays), *(others.pop(x, None) for x in rest)]


gradients.RULES[ATTENTION] = _rule
