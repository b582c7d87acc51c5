"""Attention and its gradients, as users call them. docs/attention.md has the meaning."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fuseplan.dtypes import BOOL, INT32, DType, DTypeLike, promote
from fuseplan.errors import Error
from fuseplan.graph import checks
from fuseplan.graph.attention import backward, bands, mods, patterns
from fuseplan.graph.attention.arguments import arrays_of, band_of, completed, over_scores
from fuseplan.graph.attention.decomposition import Decomposition, stretch
from fuseplan.graph.attention.nodes import Attending
from fuseplan.graph.calls import Operand, Tensor, node_of, public, tensor_of
from fuseplan.graph.gradients import summed_to
from fuseplan.graph.node import Attrs, Node, fail
from fuseplan.graph.ops import randomness
from fuseplan.graph.ops.arithmetic import maximum, minimum, where
from fuseplan.graph.ops.conversion import CAST, retype
from fuseplan.graph.ops.sources import positions

__all__ = ["attention", "attention_backward"]

# A function; or what it gave when it was traced, which is how a call is recorded.
ModOperand: TypeAlias = Callable[..., object] | Tensor
Window: TypeAlias = Sequence[int | None]

MOD_ARGUMENTS = {"score_mod": ("score", *mods.INDICES), "mask_mod": mods.INDICES}


@public()
def _argument(role: str, dtype: DTypeLike = "int32") -> Node:
    """An argument of attention's score_mod or mask_mod: "score", "b", "h", "i" or "j"."""
    if role not in MOD_ARGUMENTS["score_mod"]:
        raise fail(f"role must be one of {', '.join(MOD_ARGUMENTS['score_mod'])}; got {role!r}.")
    return mods.argument(role, (), checks.dtype(dtype) if role == "score" else INT32)


def _trace_mods(given: Attrs) -> None:
    for name, roles in MOD_ARGUMENTS.items():
        if not callable(given.get(name)):
            continue
        dtype = functools.reduce(promote, (node_of(given[x]).dtype for x in "qkv")).compute
        arguments = [_argument(r, dtype) if r == "score" else _argument(r) for r in roles]
        try:
            given[name] = given[name](*arguments)
            node_of(given[name])
        except Exception as error:  # the user's function may do anything
            cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}."
            raise fail(
                f"attention's {name}({', '.join(roles)}) cannot be traced. {cause} It must give a"
                " value from fuseplan's ops. An array that it indexes must be a tensor of the"
                " graph, such as an argument of a fused function."
            ) from error


def _indices(attending: Attending) -> dict[str, Tensor]:
    """A mod's: the sequence, the head, and the places within the sequence."""
    sequences, heads, _, _ = attending.space
    found = {"b": positions((sequences, 1, 1, 1)), "h": positions((1, heads, 1, 1))}
    for role, side in (("i", "q"), ("j", "kv")):
        begin, end, found[role], _ = stretch(attending, side)
        if f"{side}_offsets" in attending.arrays:  # another sequence's places must index no further
            found[role] = maximum(minimum(found[role], end - 1) - begin, 0)
    return {role: _as_int32(index.node) for role, index in found.items()}


def _as_int32(index: Node) -> Tensor:
    """It fits, so it is read as one. A saturating cast would cost more than most mods do."""
    attrs = {"dtype": INT32}
    return Tensor(Node(CAST, (index,), index.shape, INT32, attrs, operand_types=(INT32,)))


def _scale(given: object, size: int, wide: DType) -> Tensor:
    scale = tensor_of(1 / math.sqrt(int(size) or 1) if given is None else given)
    if any(each != 1 for each in scale.shape) or scale.dtype is BOOL:
        raise fail(f"scale must be one number, got {scale!r}. Use score_mod for any other.")
    return scale if scale.node.weak else retype(scale.reshape(()), wide)


def _dropout_factor(attending: Attending, p: float, seed: Operand | None) -> dict[str, Tensor]:
    if not isinstance(p, numbers.Real):
        raise fail(
            f"dropout must be a number that is known when the graph is described, got {p!r}."
            " A float argument of a fused function is not; take it from outside the function."
        )
    if not (p := float(p)):
        return {}
    if seed is None:
        raise fail(f"dropout={p} needs a seed: an integer, or an int64 tensor.")
    _, _, queries, keys = attending.space
    shape = (*attending.arrays["q"].shape[:2], queries, keys)
    gain = retype(1 / (1 - p) if p < 1 else 0.0, attending.dtype.compute)
    return {"factor": where(randomness.is_kept(shape, p, seed), gain, 0)}


def _attending(given: Attrs) -> Attending:
    """From the arguments that both directions take."""
    band = band_of(given["causal"], given["window"])
    if given["mask_mod"] is not None:
        band, rest = bands.narrowed(band, node_of(given["mask_mod"]))
        given = {**given, "mask_mod": rest and Tensor(rest)}
    plain = Attending(arrays_of(given), {}, band)
    wide, space = plain.dtype.compute, plain.space
    formulas = {"scale": _scale(given["scale"], plain.arrays["q"].shape[3], wide)}
    formulas |= _dropout_factor(plain, given["dropout"], given["seed"])
    indices, limits = _indices(plain), dict(zip(mods.INDICES, space, strict=True))

    def lifted(name: str, **more: Tensor) -> Tensor:
        return Tensor(mods.lifted(node_of(given[name]), name, indices | more, limits))

    masks = [] if given["mask"] is None else [over_scores(plain, "mask", given["mask"])]
    masks += [] if given["mask_mod"] is None else [lifted("mask_mod")]
    bias = None if given["bias"] is None else over_scores(plain, "bias", given["bias"])
    if bias is not None and (selected := patterns.as_mask(bias)) is not None:
        masks, bias = [*masks, selected], None
    if other := [mask.dtype for mask in masks if mask.dtype is not BOOL]:
        raise fail(f"a mask must be bool, got {other[0]}. Pass what is to be added as bias.")
    if masks:
        formulas["keeps"] = functools.reduce(operator.and_, masks)

    old = Tensor(mods.argument("score", space, wide))
    new = old if given["score_mod"] is None else lifted("score_mod", score=old)
    if bias is not None:
        if bias.dtype is BOOL:
            raise fail("bias is added to the scores, so it cannot be bool. Pass that as mask.")
        new = retype(new, wide) + bias
    return completed(plain, formulas, old, new)


@public("y", "lse", prepare=_trace_mods)
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    scale: Operand | None = None,
    causal: bool | str = False,
    window: Window | None = None,
    mask: Operand | None = None,
    bias: Operand | None = None,
    score_mod: ModOperand | None = None,
    mask_mod: ModOperand | None = None,
    sinks: Operand | None = None,
    dropout: float = 0.0,
    seed: Operand | None = None,
    q_lengths: Operand | None = None,
    kv_lengths: Operand | None = None,
    q_offsets: Operand | None = None,
    kv_offsets: Operand | None = None,
    page_table: Operand | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q @ k.mT * scale) @ v, with no scores stored. See [Attention](attention.md)."""
    attending = patterns.without_repeats(_attending(locals()))
    if attending.is_empty:
        y, lse = map(Decomposition(attending).result, ("y", "lse"))
    else:
        y = Tensor(attending.node("y"))
        lse = Tensor(attending.byproduct(y.node))
    y = retype(y, attending.dtype)
    return (y, lse.reshape(lse.shape[:3])) if checks.flag(return_lse, "return_lse") else y


@public("dq", "dk", "dv", "dbias", "dsinks", prepare=_trace_mods)
def attention_backward(
    dy: Operand,
    q: Operand,
    k: Operand,
    v: Operand,
    y: Operand,
    lse: Operand,
    scale: Operand | None = None,
    causal: bool | str = False,
    window: Window | None = None,
    mask: Operand | None = None,
    bias: Operand | None = None,
    score_mod: ModOperand | None = None,
    mask_mod: ModOperand | None = None,
    sinks: Operand | None = None,
    dropout: float = 0.0,
    seed: Operand | None = None,
    q_lengths: Operand | None = None,
    kv_lengths: Operand | None = None,
    q_offsets: Operand | None = None,
    kv_offsets: Operand | None = None,
    page_table: Operand | None = None,
    dlse: Operand | None = None,
    return_extra: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of attention, from its results. The last two come with return_extra, and are
    None where there is no such operand."""
    forward = _attending(locals())

    def like(name: str, given: Operand, rank: int) -> Tensor:
        """y has four axes, and lse the first three."""
        tensor, shape = tensor_of(given), forward.shape_of("y")[:rank]
        if tensor.shape != shape or not tensor.dtype.is_float:
            raise fail(
                f"{name} must be floats of shape {shape}, as attention gives; got {tensor!r}."
            )
        return tensor if rank == 4 else tensor.reshape(*shape, 1)

    results = like("dy", dy, 4), like("y", y, 4), like("lse", lse, 3)
    reverse = backward.with_gradient(
        forward, *results, None if dlse is None else like("dlse", dlse, 3)
    )

    def gradient_of(operand: Operand | None, found: Callable[[], Tensor]) -> Tensor | None:
        if operand is None:
            return None
        node = node_of(operand)
        return retype(
            summed_to(found(), node.shape), node.dtype if node.dtype.is_float else reverse.dtype
        )

    pairs = zip(backward.dq_dk_dv(forward, reverse), (q, k, v), strict=True)
    main = tuple(retype(gradient, node_of(x).dtype) for gradient, x in pairs)
    if not checks.flag(return_extra, "return_extra"):
        return main
    apart = Decomposition(reverse)
    dbias = gradient_of(bias, lambda: apart.dscores)
    return *main, dbias, gradient_of(sinks, lambda: apart.dsinks().reshape(forward.space[1]))
