"""Mixtures of experts. Their offsets give each group's first row, and perhaps one last end."""

from __future__ import annotations

import functools

import fuseplan as fp
from fuseplan.compat.cudnn import enums
from fuseplan.compat.cudnn.contractions import contract
from fuseplan.compat.cudnn.enums import Word, data_type, moe_grouped_matmul_mode
from fuseplan.compat.cudnn.operations import Context, Operation, Stored, operation, row_major
from fuseplan.layout import Shape, Strides, dense_strides


def _bounds(op: Context, offsets: fp.Tensor, experts: int, rows: int) -> fp.Tensor:
    """Where each group begins, and where the last one ends. Group g has expert g mod E."""
    offsets = offsets.reshape(-1)
    if offsets.shape[0] % experts == 0:
        return fp.pad(offsets, (0, 1), rows)
    if offsets.shape[0] % experts != 1 or offsets.shape[0] == 1:
        raise ValueError(
            f"{op.operation.name}: {offsets.shape[0]} offsets do not suit {experts} experts. Give"
            " each batch one for each expert, and perhaps one more at the end."
        )
    return offsets


def _rows(op: Context, x: fp.Tensor, name: str) -> fp.Tensor:
    if x.ndim != 3 or x.shape[0] != 1:
        raise ValueError(f"{op.operation.name}: {name} must have dims [1, T, H], got {x.shape}.")
    return x[0]


def _needed(op: Context, name: str) -> fp.Tensor:
    if (tensor := op.operation.arguments[name]) is None:
        raise ValueError(f"{op.operation.name}: {op.operation.arguments['mode']} needs {name}.")
    return op.value(tensor).reshape(-1)


@operation("OUT_0", layout=row_major)
def moe_grouped_matmul(
    op: Context,
    token: Stored,
    weight: Stored,
    first_token_offset: Stored,
    token_index: Stored | None = None,
    token_ks: Stored | None = None,
    mode: Word = moe_grouped_matmul_mode.NONE,
    compute_data_type: Word = data_type.FLOAT,
    top_k: int = 0,
    name: str = "",
    top_k_scores: Stored | None = None,
) -> fp.Tensor:
    enums.checked(mode, moe_grouped_matmul_mode, "mode")
    x, experts = _rows(op, token, "token"), weight.shape[0]
    x = x[_needed(op, "token_index")] if mode is moe_grouped_matmul_mode.GATHER else x
    ends = _bounds(op, first_token_offset, experts, x.shape[0])[1:]
    batches = fp.broadcast_to(weight, (ends.shape[0] // experts, *weight.shape))
    product = functools.partial(fp.grouped_matmul, ends=ends)
    y = contract(op, product, x, batches.reshape(-1, *weight.shape[1:]))
    if mode in (moe_grouped_matmul_mode.NONE, moe_grouped_matmul_mode.GATHER):
        return y[None]
    if top_k < 1:
        raise ValueError(f"{op.operation.name}: {mode} needs a top_k of at least 1, got {top_k}.")
    tokens = _needed(op, "token_index")
    places = tokens * top_k + _needed(op, "token_ks")
    if mode is moe_grouped_matmul_mode.SCATTER:
        return fp.full(y.shape, 0, y.dtype).at[places].set(y)[None]
    scores = _needed(op, "top_k_scores")
    totals = fp.full((scores.shape[0] // top_k, y.shape[1]), 0, y.dtype)
    return totals.at[tokens].add(y * scores[places][:, None])[None]


def _h_innermost(call: Operation, shape: Shape) -> Strides:
    return dense_strides(shape, (0, 2, 1))


@operation("dweight", layout=_h_innermost)
def moe_grouped_matmul_bwd(
    op: Context,
    doutput: Stored,
    token: Stored,
    first_token_offset: Stored,
    compute_data_type: Word = data_type.FLOAT,
) -> fp.Tensor:
    x, dy = _rows(op, token, "token"), _rows(op, doutput, "doutput")
    experts = (op.dims() or first_token_offset.shape)[0]
    ends = _bounds(op, first_token_offset, experts, x.shape[0])
    # The rows before the first offset make a group too, which is no expert's.
    groups = contract(op, functools.partial(fp.grouped_matmul_wgrad, ends=ends), x, dy)[1:]
    return groups.reshape(-1, experts, *groups.shape[1:]).sum(0)
