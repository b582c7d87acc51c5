"""ATen's negative log likelihood, which is cross-entropy after log_softmax. See `lowering`."""

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowered, Lowerings, aten, composite
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import Attribute
from fuseplan.graph.ops.indexing import along_lines, checked, rows_of
from fuseplan.graph.ops.sources import coordinate
from fuseplan.graph.ops.views import along
from fuseplan.graph.sizes import Size

NONE, MEAN = 0, 1  # of ATen's reductions; the third is the sum


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, ...]:
    """Each one's class, whether it counts, and its weight. They keep the axis of the classes."""
    axis = min(x.ndim - 1, 1)
    target = along(target, axis, None) if target.ndim < x.ndim else target
    counts = target.astype("int64") != Size(ignored)
    classes = checked(fp.where(counts, target, 0), x.shape[axis], "among the classes")
    weights = fp.where(counts, 1 if weight is None else rows_of(weight, classes), 0)
    return classes, counts, weights.astype(x.dtype.compute)


def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Lowered:
    classes, counts, weights = _targets(x, target, weight, ignored)
    losses = fp.where(counts, -along_lines(x, classes, min(x.ndim - 1, 1)) * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses.reshape(target.shape), fp.full((), 0)
    return losses.sum() / weights.sum() if reduction == MEAN else losses.sum(), weights.sum()


def _at_targets(
    dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Attribute
) -> tuple[Tensor, Tensor]:
    """Each one's class, and the gradient there."""
    reduction, ignored, total = rest
    classes, counts, weights = _targets(x, target, weight, ignored)
    dy = dy / total if reduction == MEAN else dy.reshape(classes.shape) if dy.ndim else dy
    return classes, fp.where(counts, -dy * weights, 0)


def _nll_loss_backward(dy: Tensor, x: Tensor, *rest: Attribute) -> Tensor:
    (classes, gradient), axis = _at_targets(dy, x, *rest), min(x.ndim - 1, 1)
    return fp.where(coordinate(x.shape[axis], axis, x.ndim) == classes, gradient, 0)


def _only_element(dy: Tensor) -> Tensor | None:
    """Of each row, if this is a loss's gradient. Under autocast, that has been cast."""
    if dy.call and dy.call.op == "cast":
        element = _only_element(dy.call.args[0])
        return None if element is None else fp.cast(element, dy.dtype)
    is_of_loss = dy.call and dy.call.op == "nll_loss_backward"
    return _at_targets(*dy.call.args)[1] if dy.call and is_of_loss else None


def _log_softmax_backward(dy: Tensor, y: Tensor, axis: int, dtype: object) -> Tensor:
    """The sum of a loss's gradient is its one element, which spares a pass over the row."""
    total = _only_element(dy) if y.ndim and axis % y.ndim == min(y.ndim - 1, 1) else None
    if total is None:
        total = dy.sum(axis if dy.ndim else None, keepdims=True, dtype=dy.dtype.compute)
    return dy - fp.exp(y.astype(y.dtype.compute) if y.dtype.is_half else y) * total


LOSSES: Lowerings = {
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward), composite(_nll_loss)),
    **dict.fromkeys(
        (aten.nll_loss_backward, aten.nll_loss2d_backward), composite(_nll_loss_backward)
    ),
    aten._log_softmax_backward_data: composite(_log_softmax_backward),
}
