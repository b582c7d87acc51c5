"""Losses."""

from __future__ import annotations

import numbers

from fuseplan.graph import checks
from fuseplan.graph.calls import Operand, Tensor, public, tensor_of
from fuseplan.graph.node import fail
from fuseplan.graph.ops import reductions
from fuseplan.graph.ops.arithmetic import where
from fuseplan.graph.ops.conversion import retype
from fuseplan.graph.ops.elementary import exp, log
from fuseplan.graph.ops.indexing import along_lines, checked
from fuseplan.graph.ops.views import broadcast_to
from fuseplan.graph.sizes import Size

__all__ = ["cross_entropy"]

REDUCTIONS = ("mean", "sum", "none")


@public()
def cross_entropy(
    logits: Operand,
    targets: Operand,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As in PyTorch, with the classes along the last axis. `targets` are classes, or probabilities
    of the logits' shape. No softmax is stored."""
    (x, dtype), targets = reductions.widened(tensor_of(logits)), tensor_of(targets)
    if reduction not in REDUCTIONS:
        raise fail(f"reduction must be one of {REDUCTIONS}, got {reduction!r}.")
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= float(label_smoothing) <= 1:
        raise fail(f"label_smoothing must be a known number from 0 to 1, got {label_smoothing!r}.")
    wanted = x.shape if targets.dtype.is_float else x.shape[:-1]
    if not x.ndim or targets.shape != wanted or not (targets.dtype.is_integer or wanted == x.shape):
        raise fail(
            f"logits of shape {x.shape} take integer targets of shape {x.shape[:-1]}, or"
            f" probabilities of their own; got {targets!r}. The classes are the last axis."
        )
    last, smoothing = x.ndim - 1, float(label_smoothing)
    shifted = x - (shift := reductions.shift(x, (last,)))
    log_total = log(reductions.sum(exp(shifted), last, keepdims=True))
    if targets.dtype.is_float:
        chances = retype(targets, x.dtype) * (1 - smoothing) + smoothing / Size(x.shape[last])
        losses = reductions.sum(chances * (log_total - shifted), last)
        counts = tensor_of(True)
    else:
        counts = targets != Size(checks.integer(ignore_index, "ignore_index"))
        classes = checked(where(counts, targets, 0), x.shape[last], "among the classes")
        losses = log_total - (along_lines(x, classes[..., None], last) - shift)
        if smoothing:
            uniform = log_total - reductions.mean(shifted, last, keepdims=True)
            losses = losses * (1 - smoothing) + uniform * smoothing
        losses = losses[..., 0]
    if reduction == "none":
        return retype(where(counts, losses, 0), dtype)
    total = reductions.sum(where(counts, losses, 0))
    count = reductions.sum(broadcast_to(counts, losses.shape))
    return retype(total if reduction == "sum" else total / retype(count, x.dtype), dtype)
