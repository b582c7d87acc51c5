"""scaled_dot_product_attention, which ATen has in a form for each of its kernels.

Each form is decomposed into one pair of ops of ours. Those run on our kernels even where a region
does not, so backward always meets the mask that dropout had in forward.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

import fuseplan as fp
from fuseplan.frontends.fuse import Fused
from fuseplan.frontends.pytorch import internals, randomness
from fuseplan.frontends.pytorch.examples import hint, is_plain, order_of
from fuseplan.frontends.pytorch.lowering import Lowered, Lowerings, aten
from fuseplan.graph.attention import patterns
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute, Attrs

# By form: the place of the seed among forward's results, and their number.
FORMS = {"flash_attention_for_cpu": (2, 2), "flash_attention": (6, 9)}
FORMS |= {"efficient_attention": (2, 4), "cudnn_attention": (6, 9)}
MOST_STORED = 1 << 26  # scores; where we have no kernel for more, PyTorch's saves the memory
LSE_MULTIPLE = 32  # of the efficient form's length


def _keywords(
    bias: Tensor | None, seed: Tensor | None, dropout: float, causal: str, scale: float | None
) -> Attrs:
    return {
        "bias": bias,
        "seed": seed,
        "dropout": dropout,
        "causal": causal or False,
        "scale": scale,
    }


def _forward(q: Tensor, k: Tensor, v: Tensor, order: object, *rest: Attribute) -> Lowered:
    return fp.attention(q, k, v, return_lse=True, **_keywords(*rest))


def _backward(*args: Attribute) -> Lowered:
    dy, q, k, v, y, lse, needs_dbias, *rest = args
    keywords = _keywords(*rest)
    return fp.attention_backward(dy, q, k, v, y, lse, return_extra=needs_dbias, **keywords)[:4]


@functools.cache
def _fused(lowering: Callable[..., Lowered], numbers: tuple[object, ...]) -> Attribute:
    """Its floats must be known when it is traced."""
    return Fused(lambda *operands: lowering(*operands, *numbers), {})


def _run(lowering: Callable[..., Lowered], example: Attribute, *args: Attribute) -> Attribute:
    """A copy is plain, aligned memory."""
    operands = tuple(x.detach().clone() if torch.is_tensor(x) else x for x in args[:-3])
    pairs = zip(example(*args), _fused(lowering, args[-3:])._run(operands, {}, None), strict=False)
    return [to.copy_(result) for to, result in pairs]


def _forward_example(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, order: Sequence[int], *_: object
) -> list[torch.Tensor]:
    y = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)
    return [y, q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))]


def _backward_example(*args: Attribute) -> list[torch.Tensor]:
    _, q, k, v, _, _, needs_dbias, bias, *_ = args
    return [*map(torch.empty_like, (q, k, v, bias)[: 3 + needs_dbias])]


def _defined(name: str, operands: str, lowering: Attribute, example: Attribute) -> Attribute:
    rest = "Tensor? bias, Tensor? seed, float dropout, str causal, float? scale"
    torch.library.define(f"fuseplan::{name}", f"({operands}, {rest}) -> Tensor[]")
    torch.library.impl(f"fuseplan::{name}", "default", functools.partial(_run, lowering, example))
    torch.library.register_fake(f"fuseplan::{name}", example)
    return getattr(torch.ops.fuseplan, name)


QKV = "Tensor q, Tensor k, Tensor v"
FORWARD = _defined("attention", f"{QKV}, int[] order", _forward, _forward_example)
BACKWARD = _defined(
    "attention_backward",
    f"Tensor dy, {QKV}, Tensor y, Tensor lse, bool needs_dbias",
    _backward,
    _backward_example,
)
ATTENTION: Lowerings = {FORWARD: _forward, BACKWARD: _backward}


def _respelled(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    """PyTorch would spell out all of attention for operands with three axes, or with
    gaps in the last. For cuDNN it would fill a boolean mask with -65504, which skips no tile."""
    query, key, value, attn_mask = map(_without_gaps, (query, key, value, attn_mask))
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        removed = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
        attn_mask = torch.where(attn_mask, 0.0, removed)
    if not all(x.ndim == 3 and is_plain(x) for x in (query, key, value)):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    mask = attn_mask if attn_mask is None or attn_mask.ndim != 3 else attn_mask[None]
    batched = query[None], key[None], value[None], mask
    return F.scaled_dot_product_attention(*batched, *args, **kwargs).squeeze(0)


def _without_gaps(x: Attribute) -> Attribute:
    has_gaps = x is not None and is_plain(x) and x.ndim and hint(x.stride(-1)) > 1
    return x.contiguous() if has_gaps else x


SPELLINGS = {F.scaled_dot_product_attention: _respelled}


def _is_better_left(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    scores = math.prod(map(hint, (*q.shape[:3], k.shape[2])))
    fits = max(hint(q.shape[3]), hint(v.shape[3])) <= patterns.LARGEST_HEAD
    has_kernel = not q.is_cuda or (q.dtype.itemsize == 2 and fits)
    return not has_kernel and scores > MOST_STORED


def _operands(form: str, given: Attrs, seed: torch.Tensor | None) -> Attribute:
    """q, k and v, and those that follow a direction's own. None if PyTorch is to keep it."""
    qkv = q, k, v = given["query"], given["key"], given["value"]
    fits = all(x.ndim == 4 and is_plain(x) for x in qkv)
    if not fits or q.shape[0] != k.shape[0] or k.shape[1] != v.shape[1] or _is_better_left(*qkv):
        return None
    causal = "bottom_right" if form == "flash_attention" else "top_left"
    bias = given.get("attn_bias", given.get("attn_mask"))
    return qkv, (bias, seed, given["dropout_p"], causal * given["is_causal"], given["scale"])


def _decompose_forward(form: str, op: Attribute, *args: object, **kwargs: object) -> object:
    given = internals.arguments_by_name(op, args, kwargs)
    seed = randomness.seed(given["query"].device) if given["dropout_p"] else None
    if given.get("return_debug_mask") or not (operands := _operands(form, given, seed)):
        return NotImplemented
    (q, k, v), rest = operands
    with internals.disable_proxy_modes_tracing():
        order = order_of(op(*args, **kwargs)[0])
    y, lse = FORWARD(q, k, v, order, *rest)
    if form == "efficient_attention":
        padded = F.pad(lse, (0, -q.shape[2] % LSE_MULTIPLE))
        lse = padded if given["compute_log_sumexp"] else lse[..., :0]
    lse = lse[..., None] if form == "cudnn_attention" else lse
    place, count = FORMS[form]
    state = q.new_empty((), dtype=torch.int64) if seed is None else seed
    results = [y, lse, None, None, q.shape[2], k.shape[2]][:place]
    return (*results, state, torch.empty_like(state), q.new_empty(0))[:count]


def _decompose_backward(form: str, op: Attribute, *args: object, **kwargs: object) -> object:
    given = internals.arguments_by_name(op, args, kwargs)
    seed = given["philox_seed"] if given["dropout_p"] else None
    is_theirs = seed is not None and not randomness.is_seed(seed)
    if is_theirs or not (operands := _operands(form, given, seed)):
        return NotImplemented
    (q, k, v), rest = operands
    lse = given["logsumexp"][:, :, : q.shape[2]].reshape(q.shape[:3])
    needs_dbias = rest[0] is not None and given.get("grad_input_mask", [False])[-1]
    gradients = BACKWARD(args[0], q, k, v, given["out"], lse, needs_dbias, *rest)
    return (*gradients, None)[: 3 + (form == "efficient_attention")]


DECOMPOSITIONS = {
    op: functools.partial(decompose, form, op)
    for form in FORMS
    for suffix, decompose in (("", _decompose_forward), ("_backward", _decompose_backward))
    for op in [getattr(aten, f"_scaled_dot_product_{form}{suffix}").default]
}
