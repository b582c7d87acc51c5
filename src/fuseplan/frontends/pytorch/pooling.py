"""ATen's pooling. See `lowering`."""

import fuseplan as fp
from fuseplan.frontends.pytorch.lowering import Lowered, Lowering, Lowerings, Sizes, aten, batched
from fuseplan.graph.calls import Tensor
from fuseplan.graph.checks import Integers
from fuseplan.graph.node import Attribute, fail
from fuseplan.graph.ops.pooling import integer_avg_pool


def _pooling(rank: int) -> Lowerings:
    def largest(
        x: Tensor,
        window: Sizes,
        stride: Sizes = (),
        padding: Integers = 0,
        dilation: Integers = 1,
        ceil_mode: bool = False,
    ) -> Lowered:
        geometry = window, stride or None, padding, dilation, ceil_mode
        return batched(lambda x: fp.max_pool(x, *geometry, return_indices=True), rank, x)

    def largest_backward(
        dy: Tensor, x: Tensor, window: Sizes, stride: Sizes, *rest: Attribute
    ) -> Tensor:
        def spread(dy: Tensor, indices: Tensor, x: Tensor) -> Tensor:
            return fp.max_pool_backward(dy, indices, x.shape, window, stride or None, *rest[:-1])

        return batched(spread, rank, dy, rest[-1], x)

    def geometry(window: Sizes, stride: Sizes = (), *rest: Attribute) -> tuple[Attribute, ...]:
        if rest[3:] not in ((), (None,)):
            raise fail("it has no divisor_override.")
        return window, stride or None, *rest[:3]

    def average(x: Tensor, *rest: Attribute) -> Tensor:
        pool = fp.avg_pool if x.dtype.is_float else integer_avg_pool
        return batched(lambda x: pool(x, *geometry(*rest)), rank, x)

    def average_backward(dy: Tensor, x: Tensor, *rest: Attribute) -> Tensor:
        return batched(
            lambda dy, x: fp.avg_pool_backward(dy, x.shape, *geometry(*rest)), rank, dy, x
        )

    found: dict[str, Lowering] = {
        "max_pool{}d_with_indices": largest,
        "max_pool{}d_with_indices_backward": largest_backward,
        "avg_pool{}d": average,
        "avg_pool{}d_backward": average_backward,
    }
    return {getattr(aten, name.format(rank)): lower for name, lower in found.items()}


POOLING = _pooling(2) | _pooling(3)
