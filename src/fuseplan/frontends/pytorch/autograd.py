"""Makes a call of a fused function a node of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Only the inputs are saved. The backward function computes again what else it needs."""

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[[], Sequence[Any]], backward: Callable[..., Any], *inputs: Any
    ) -> tuple[Any, ...]:
        results = tuple(forward())
        ctx.backward_function = backward
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*(y for y in results if not y.is_floating_point()))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[2:]
        found = iter(ctx.backward_function(ctx.saved_tensors, seeds, wanted))
        return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)
