"""sdpa_fp8 and its backward, on our kernels for 16 bits. bfloat16 holds every FP8 value.

The probabilities and their gradient are not rounded to FP8, so only the products of their scales
and descales count.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import fuseplan as fp
from fuseplan.compat.cudnn import attending, enums
from fuseplan.compat.cudnn.attention import NOT_SET, TOP_LEFT, with_stats
from fuseplan.compat.cudnn.enums import Word, data_type
from fuseplan.compat.cudnn.operations import (
    DECLARED,
    Callback,
    Computed,
    Context,
    Results,
    Stored,
    operation,
    row_major,
)
from fuseplan.graph.node import Attrs

RENAMED = {
    "sliding_window": "sliding_window_length",
    "left_bound": "diagonal_band_left_bound",
    "right_bound": "diagonal_band_right_bound",
    "fn": "score_mod",
}


def _as_arguments_of(kind: str, given: Attrs) -> Attrs:
    """Those of the 16-bit operation. The scores are right; v and dO are not yet descaled."""
    parameters = DECLARED[kind].signature.parameters.values()
    found = {x.name: x.default for x in parameters if x.default is not inspect.Parameter.empty}
    found |= {RENAMED.get(name, name): value for name, value in given.items()}
    found |= {
        name: fp.cast(given[name], "bfloat16") for name in ("q", "k", "v", "dO") if name in given
    }
    return found | {"attn_scale": given["descale_q"] * given["descale_k"] * _scale(given)}


def _scale(given: Attrs) -> fp.Tensor | float:
    return 1.0 if given["attn_scale"] is None else given["attn_scale"]


def _amax(op: Context, port: int, x: fp.Tensor) -> fp.Tensor:
    if (result := op.operation.results[port]) and result.data_type is NOT_SET:
        result.data_type = data_type.FLOAT
    return abs(x).max(None, True)


def _present(arguments: Attrs) -> list[int]:
    return [*range(with_stats(arguments)), 2, 3]


@operation(
    *("O", "Stats", "Amax_S", "Amax_O"),
    given=("rng_dump", "score_max", "score_sum_exp"),
    layout=row_major,
    count=_present,
)
def sdpa_fp8(
    op: Context,
    q: Stored,
    k: Stored,
    v: Stored,
    descale_q: Computed,
    descale_k: Computed,
    descale_v: Computed,
    descale_s: Computed,
    scale_s: Computed,
    scale_o: Computed,
    is_inference: bool | None = None,
    attn_scale: Stored | float | None = None,
    bias: Stored | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: Stored | None = None,
    seq_len_kv: Stored | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window: int | None = None,
    diagonal_alignment: Word = TOP_LEFT,
    left_bound: int | None = None,
    right_bound: int | None = None,
    dropout: Sequence[Stored | float] | None = None,
    rng_dump: object = None,
    paged_attention_k_table: Stored | None = None,
    paged_attention_v_table: Stored | None = None,
    paged_attention_max_seq_len_kv: int | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    compute_data_type: Word = NOT_SET,
    name: str = "",
    fn: Callback | None = None,
    generate_stats: bool | None = None,
    score_max: object = None,
    score_sum_exp: object = None,
    sink_token: Stored | None = None,
    unfuse_fma: bool = False,
    implementation: Word = enums.attention_implementation.AUTO,
    cu_seq_len_q: Stored | None = None,
    cu_seq_len_kv: Stored | None = None,
    stats_use_log2: bool = False,
) -> Results:
    y, stats, dump, largest, total = attending.forward(_as_arguments_of("sdpa", locals()))
    y = y * (descale_v * descale_s * scale_s)
    likeliest = fp.where(total == 0, 0, 1 / total)
    return y * scale_o, stats, _amax(op, 2, likeliest), _amax(op, 3, y), dump, largest, total


@operation(*("dQ", "dK", "dV", "amax_dQ", "amax_dK", "amax_dV", "amax_dP"), given=("dSink_token",))
def sdpa_fp8_backward(
    op: Context,
    q: Stored,
    k: Stored,
    v: Stored,
    o: Computed,
    dO: Stored,
    stats: Stored,
    descale_q: Computed,
    descale_k: Computed,
    descale_v: Computed,
    descale_o: Computed,
    descale_dO: Computed,
    descale_s: Computed,
    descale_dP: Computed,
    scale_s: Computed,
    scale_dQ: Computed,
    scale_dK: Computed,
    scale_dV: Computed,
    scale_dP: Computed,
    attn_scale: Stored | float | None = None,
    use_padding_mask: bool = False,
    seq_len_q: Stored | None = None,
    seq_len_kv: Stored | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    diagonal_alignment: Word = TOP_LEFT,
    left_bound: int | None = None,
    right_bound: int | None = None,
    use_deterministic_algorithm: bool = False,
    dropout: Sequence[Stored | float] | None = None,
    compute_data_type: Word = NOT_SET,
    name: str = "",
    sink_token: Stored | None = None,
    dSink_token: object = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
) -> Results:
    given = locals().copy()
    plain = _as_arguments_of("sdpa_backward", given) | {"o": o * (descale_o / descale_v)}
    scores, has_dsinks = (*q.shape[:3], k.shape[2]), op.operation.results[7] is not None
    dq, dk, dv, dscores, dsinks, _ = attending.backward(plain, scores, has_dsinks)
    of_scores = descale_dO * descale_v
    rescaled = of_scores * scale_dP * descale_dP
    dq, dk = dq * (rescaled / descale_q), dk * (rescaled / descale_k)
    dv = dv * (descale_dO * scale_s * descale_s)
    unscaled = enumerate((dq, dk, dv, dscores * (of_scores * _scale(given))), 3)
    maxima = [_amax(op, port, x) for port, x in unscaled]
    return dq * scale_dQ, dk * scale_dK, dv * scale_dV, *maxima, dsinks * of_scores
