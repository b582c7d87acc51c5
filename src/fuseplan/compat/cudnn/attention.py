"""The parameters of sdpa and sdpa_backward. `attending` says what they mean."""

from __future__ import annotations

from collections.abc import Sequence

from fuseplan.compat.cudnn import attending, enums
from fuseplan.compat.cudnn.enums import Word
from fuseplan.compat.cudnn.operations import (
    CALLBACK_OPERAND,
    Callback,
    Context,
    Results,
    Stored,
    operation,
    row_major,
)
from fuseplan.graph.attention import mods
from fuseplan.graph.calls import Tensor, as_one_call
from fuseplan.graph.node import Attrs

TOP_LEFT, NOT_SET = enums.diagonal_alignment.TOP_LEFT, enums.data_type.NOT_SET


@operation("S", kind=CALLBACK_OPERAND, is_view=True)
def _(op: Context) -> Results:
    """What a callback is given: the scores, or their gradient."""
    users = (x for x in op.producers.values() if op.operation.results[0] in [*x.operands()])
    user = next(x for x in users if x.kind.startswith("sdpa"))
    q = op.value(user.arguments["q"])
    node = mods.argument("score", (*q.shape[:3], attending.keys_of(op, user)), q.dtype.compute)
    return as_one_call("scores", (), lambda: [Tensor(node)])[0]


def with_stats(arguments: Attrs) -> int:
    generates, infers = arguments["generate_stats"], arguments["is_inference"]
    if (generates is None) == (infers is None):
        raise RuntimeError("sdpa takes exactly one of generate_stats and is_inference.")
    return 1 + bool(not infers if generates is None else generates)


@operation(
    *("O", "Stats"),
    given=("rng_dump", "score_max", "score_sum_exp"),
    layout=row_major,
    count=with_stats,
)
def sdpa(
    op: Context,
    q: Stored,
    k: Stored,
    v: Stored,
    is_inference: bool | None = None,
    attn_scale: Stored | float | None = None,
    bias: Stored | None = None,
    block_mask: Stored | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: Stored | None = None,
    seq_len_kv: Stored | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: Word = TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: Sequence[Stored | float] | None = None,
    rng_dump: object = None,
    paged_attention_k_table: Stored | None = None,
    paged_attention_v_table: Stored | None = None,
    paged_attention_max_seq_len_kv: int | None = None,
    compute_data_type: Word = NOT_SET,
    name: str = "",
    score_mod: Callback | None = None,
    generate_stats: bool | None = None,
    implementation: Word = enums.attention_implementation.AUTO,
    score_max: object = None,
    score_sum_exp: object = None,
    sink_token: Stored | None = None,
    unfuse_fma: bool = False,
    cu_seq_len_q: Stored | None = None,
    cu_seq_len_kv: Stored | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    stats_use_log2: bool = False,
) -> Results:
    return attending.forward(locals())


@operation("dQ", "dK", "dV", given=("dBias", "dSink_token", "rng_dump"))
def sdpa_backward(
    op: Context,
    q: Stored,
    k: Stored,
    v: Stored,
    o: Stored,
    dO: Stored,
    stats: Stored,
    attn_scale: Stored | float | None = None,
    bias: Stored | None = None,
    dBias: object = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: Stored | None = None,
    seq_len_kv: Stored | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: Word = TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: Sequence[Stored | float] | None = None,
    rng_dump: object = None,
    use_deterministic_algorithm: bool = False,
    compute_data_type: Word = NOT_SET,
    name: str = "",
    score_mod: Callback | None = None,
    score_mod_bprop: Callback | None = None,
    sink_token: Stored | None = None,
    dSink_token: object = None,
    cu_seq_len_q: Stored | None = None,
    cu_seq_len_kv: Stored | None = None,
    stats_use_log2: bool = False,
) -> Results:
    given, (dbias, dsinks) = locals().copy(), op.operation.results[3:5]
    return attending.backward(given, tuple(dbias.dim) if dbias else None, dsinks is not None)
