"""sdpa's arguments as the operands of our attention. They say more than `fp.attention` takes."""

import dataclasses
import math

import fuseplan as fp
from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.operations import Context, Operation
from fuseplan.dtypes import BOOL, INT64
from fuseplan.graph.attention import arguments, mods
from fuseplan.graph.attention.backward import dq_dk_dv, with_gradient
from fuseplan.graph.attention.decomposition import Decomposition
from fuseplan.graph.attention.nodes import Attending, Band
from fuseplan.graph.calls import Tensor, as_one_call, tensor_of
from fuseplan.graph.gradients import summed_to
from fuseplan.graph.node import Attrs, fail
from fuseplan.graph.ops import indexing, randomness
from fuseplan.graph.ops.conversion import retype
from fuseplan.layout import Shape

TILE = 128  # of a block mask
TABLES = {"k": "paged_attention_k_table", "v": "paged_attention_v_table"}
OVER_SCORES = ("bias", "block_mask", "dropout", "score_mod")


def keys_of(op: Context, call: Operation) -> int:
    given = call.arguments
    if given.get("paged_attention_max_seq_len_kv"):
        return int(given["paged_attention_max_seq_len_kv"])
    paged = {name: given[table] for name, table in TABLES.items() if given.get(table)}
    known = [op.value(given[name]).shape[2] for name in "kv" if name not in paged]
    known += [x.dim[3] for x in (given.get("bias"), call.results[2]) if x and x.dim[3:] > [1]]
    pools = ((op.value(given[name]), op.value(table)) for name, table in paged.items())
    return known[0] if known else min(pool.shape[2] * table.shape[2] for pool, table in pools)


def _band(given: Attrs) -> Band:
    left, right = given["diagonal_band_left_bound"], given["diagonal_band_right_bound"]
    is_causal = given["use_causal_mask"] or given["use_causal_mask_bottom_right"]
    twice = (is_causal and right is not None) or None not in (left, given["sliding_window_length"])
    if "dO" not in given and twice:  # in backward, the explicit bound wins
        raise RuntimeError("sdpa takes a diagonal band's bound or its shorthand, and not both.")
    left = given["sliding_window_length"] if left is None else left
    right = 0 if right is None and is_causal else right
    if (left is not None and left < 1) or (right is not None and right < 0):
        raise fail(f"the left bound must be at least 1 and the right 0, got {left} and {right}.")
    is_low = given["diagonal_alignment"] is enums.diagonal_alignment.BOTTOM_RIGHT
    is_low = given["use_causal_mask_bottom_right"] or (is_low and not given["use_causal_mask"])
    return Band(left and left - 1, right, bool(is_low))


def _lengths(given: Attrs) -> Attrs:
    found = {}
    for side in ("q", "kv"):
        lengths, sums = given[f"seq_len_{side}"], given[f"cu_seq_len_{side}"]
        lengths = lengths if sums is None else sums[1:] - sums[:-1]
        if given["use_padding_mask"] and lengths is None:
            raise fail(f"use_padding_mask needs seq_len_{side}.")
        if lengths is not None and not given["use_padding_mask"] and not given["score_mod"]:
            raise fail(f"seq_len_{side} has no meaning without use_padding_mask or score_mod.")
        found[f"{side}_lengths"] = lengths.reshape(-1) if given["use_padding_mask"] else None
    return found


def _keys_and_values(given: Attrs) -> Attrs:
    """Our kernels follow one table for both. Other pages are gathered first."""
    op, tables = given["op"], {name: given.get(table) for name, table in TABLES.items()}
    k, v, keys = given["k"], given["v"], keys_of(op, op.operation)
    is_paged = any(table is not None for table in tables.values())
    if is_paged and (given["seq_len_kv"] is None and given["cu_seq_len_kv"] is None):
        raise fail("a page table needs seq_len_q and seq_len_kv.")
    is_plain = given["use_padding_mask"] and all(given.get(x) is None for x in OVER_SCORES)
    if is_paged and tables["k"] is tables["v"] and k.shape[:3] == v.shape[:3] and is_plain:
        return {"k": k, "v": v, "page_table": given[TABLES["k"]][:, 0, :, 0]}

    def dense(x: Tensor, table: Tensor | None) -> Tensor:
        if table is not None:
            pages = indexing.rows_of(x, table[:, 0, :, 0]).transpose((0, 2, 1, 3, 4))
            x = pages.reshape(*pages.shape[:2], -1, x.shape[3])[:, :, :keys]
        copies = math.lcm(k.shape[1], v.shape[1]) // x.shape[1]
        repeated = fp.broadcast_to(x[:, :, None], (*x.shape[:2], copies, *x.shape[2:]))
        return repeated.reshape(x.shape[0], -1, *x.shape[2:])

    return {"k": dense(k, tables["k"]), "v": dense(v, tables["v"]), "page_table": None}


def _alibi(heads: int, queries: int, keys: int) -> Tensor:
    h, whole = fp.arange(heads)[:, None, None], 2 ** (heads.bit_length() - 1)
    exponent = fp.where(h < whole, -8 * (h + 1), -4 * (2 * (h - whole) + 1))
    distance = fp.arange(keys) - fp.arange(queries)[:, None]
    return 2.0 ** (exponent.astype("float32") / whole) * distance.astype("float32")


def _block_keeps(bits: Tensor, queries: int, keys: int) -> Tensor:
    rows, columns = fp.arange(queries)[:, None] // TILE, fp.arange(keys) // TILE
    return bits[:, :, rows, columns // 8] // 2 ** (columns % 8) % 2 == 1


def _kept(given: Attrs, plain: Attending) -> tuple[Tensor, Tensor]:
    """Dropout's mask, and what it multiplies the rest by."""
    first, second, *rest = given["dropout"]
    if isinstance(first, Tensor):
        return first, second
    if not isinstance(first, float) or len(rest) != 1:
        raise RuntimeError("dropout is (float probability, seed, offset) or (mask, scale).")
    if not 0 <= first < 1:
        raise fail(f"the probability of dropout must be from 0 up to but without 1, got {first}.")
    seed = retype(second, INT64) + retype(rest[0], INT64) * (2**40 + 1)
    return randomness.is_kept(plain.space, first, seed), tensor_of(1 / (1 - first))


def _attending(given: Attrs) -> tuple[Attending, Tensor | None]:
    """And dropout's mask."""
    sinks, scale = given["sink_token"], given["attn_scale"]
    if isinstance(scale, int):
        raise RuntimeError(f"attn_scale takes a float or a tensor, got the int {scale}.")
    if any(given[name].ndim != 4 for name in "qkv"):
        raise fail("q, k and v must have dims [B, H, S, D].")
    named = {"q": given["q"], "sinks": sinks if sinks is None else sinks.reshape(-1)}
    named |= _lengths(given) | _keys_and_values(given) | {"q_offsets": None, "kv_offsets": None}
    plain = Attending(arguments.arrays_of(named), {}, _band(given))
    wide, space, kept = plain.dtype.compute, plain.space, None

    scale = retype(scale.reshape(()), wide) if isinstance(scale, Tensor) else scale
    formulas = {"scale": tensor_of(1.0 if scale is None else scale)}
    if given.get("block_mask") is not None:
        formulas["keeps"] = _block_keeps(given["block_mask"], *space[2:])
    if given["dropout"]:
        kept, gain = _kept(given, plain)
        formulas["factor"] = retype(kept, wide) * retype(gain, wide)

    old, new = given["score_mod"] or [Tensor(mods.argument("score", space, wide))] * 2
    if (bias := given["bias"]) is not None:
        if bias.dtype is BOOL:
            raise fail("bias is added to the scores, so it cannot be BOOLEAN.")
        new = retype(new, wide) + arguments.over_scores(plain, "bias", bias)
    new = retype(new, wide) + _alibi(*space[1:]) if given["use_alibi_mask"] else new
    return arguments.completed(plain, formulas, old, new), kept


def _unit(given: Attrs) -> float:
    return math.log(2) if given["stats_use_log2"] else 1


def _dump(kept: Tensor | None, attending: Attending) -> Tensor:
    return fp.broadcast_to(tensor_of(True) if kept is None else kept, attending.space)


def forward(given: Attrs) -> tuple[Tensor, ...]:
    if stats := given["op"].operation.results[1]:
        is_unset = stats.data_type is enums.data_type.NOT_SET
        stats.data_type = enums.data_type.FLOAT if is_unset else stats.data_type

    def results() -> list[Tensor]:
        attending, kept = _attending(given)
        y = Tensor(attending.node("y"))
        lse, largest = Tensor(attending.byproduct(y.node)), Decomposition(attending).largest
        total = fp.where(lse == -math.inf, 0, fp.exp(lse - largest))
        stats = lse / _unit(given) if given["stats_use_log2"] else lse
        return [y, stats, _dump(kept, attending), largest, total]

    return tuple(as_one_call("sdpa", (*given.values(),), results))


def _through_bprop(given: Attrs, apart: Decomposition) -> list[Tensor]:
    """It may be any function of dS, and may use what score_mod has computed."""
    old, new = given["score_mod_bprop"]
    bprop = mods.ScoreMod.between(old.node, [new.node])
    captured = [*map(Tensor, bprop.captured)]
    if given["score_mod"]:
        mod = mods.ScoreMod.between(given["score_mod"][0].node, bprop.captured)
        captured = mod.applied(apart.scaled, [*map(Tensor, mod.captured)])
    (gradient,) = bprop.applied(apart.dscores, captured)
    return [apart.through_products(name, gradient) for name in ("dq", "dk")]


def backward(given: Attrs, dbias_dims: Shape | None, has_dsinks: bool) -> tuple[Tensor, ...]:
    call = given["op"].operation
    for result, name in zip(call.results, "qkv", strict=False):
        result.stride = result.stride or call.arguments[name].stride

    def results() -> list[Tensor]:
        attending, kept = _attending(given)
        # Nothing differentiates score_mod.
        bare, lse = dataclasses.replace(attending, mod=None), given["stats"] * _unit(given)
        reverse = with_gradient(bare, given["dO"], given["o"], lse, None)
        reverse = dataclasses.replace(reverse, mod=attending.mod)
        (dq, dk, dv), apart = dq_dk_dv(attending, reverse), Decomposition(reverse)
        if given["score_mod_bprop"]:
            (dq, dk), dv = _through_bprop(given, apart), apart.result("dv")
        dk, dv = (
            x.reshape(x.shape[0], given[name].shape[1], -1, *x.shape[2:]).sum(2)
            for x, name in ((dk, "k"), (dv, "v"))
        )
        dbias = dq if dbias_dims is None else summed_to(apart.dscores, dbias_dims)
        if has_dsinks and given["sink_token"] is None:
            raise fail("dSink_token needs sink_token.")
        dsinks = apart.dsinks() if has_dsinks else dq
        return [dq, dk, dv, dbias, dsinks, _dump(kept, attending)]

    return tuple(as_one_call("sdpa_backward", (*given.values(),), results))
