"""Our kernels as nodes of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import torch
from torch.autograd.function import FunctionCtx

from fuseplan.frontends.op_lists import spread
from fuseplan.runtime.arrays.torch_internals import current_autograd_node, is_zero_tensor

Gradients: TypeAlias = Sequence[torch.Tensor | None]


def in_memory(x: torch.Tensor) -> torch.Tensor:
    """Autograd may pass a gradient whose zeros, or whose sign, are only a flag."""
    if is_zero_tensor(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg()


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """It saves the inputs, and the results at `saved`. Backward computes the rest anew."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        forward: Callable[[], Sequence[torch.Tensor]],
        backward: Callable[..., Gradients],
        saved: Sequence[int],
        *inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        results = tuple(forward())
        ctx.backward_function = backward
        ctx.save_for_backward(*inputs, *(results[place] for place in saved))
        ctx.mark_non_differentiable(*(y for y in results if not y.is_floating_point()))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: FunctionCtx, *seeds: torch.Tensor | None) -> Gradients:
        wanted, seeded = ctx.needs_input_grad[3:], [seed is not None for seed in seeds]
        tensors = [*ctx.saved_tensors, *(in_memory(seed) for seed in seeds if seed is not None)]
        return None, None, None, *spread(ctx.backward_function(wanted, seeded, tensors), wanted)


def once_differentiable(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """A compiled backward graph, whose results raise an error if they are differentiated.

    PyTorch sees to that only for saved tensors that require a gradient. As to all others, what
    comes of the results under `create_graph=True` would count as constant.
    """

    def run(*args: object) -> Gradients:
        def finalize(gradients: Gradients, _: object) -> Gradients | None:
            hook.remove()
            if not torch.is_grad_enabled():  # in a hook, that tells of `create_graph`
                return None
            leaves = _leaves(current_autograd_node())
            return tuple(x if x is None else _Final.apply(x, *leaves) for x in gradients)

        if node := current_autograd_node():
            hook = node.register_hook(finalize)
        return backward(*args)

    return run


def _leaves(node: torch.autograd.graph.Node) -> list[torch.Tensor]:
    """The tensors that a node's gradients may depend on."""
    found, seen = [node], {node, None}
    for each in found:
        new = {earlier for earlier, _ in each.next_functions} - seen
        seen |= new
        found += new
    return [each.variable for each in found if hasattr(each, "variable")]


class _Final(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: FunctionCtx, gradient: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, *seeds: torch.Tensor | None) -> NoReturn:
        raise RuntimeError(
            "torch.compile with aot_autograd does not support double backward. Run the part of the"
            " model whose gradient is differentiated without torch.compile."
        )
