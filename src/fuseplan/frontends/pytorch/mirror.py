"""PyTorch's symbolic sizes as ours, while a fused function is traced for its fake tensors."""

from collections.abc import Sequence

import torch

from fuseplan import symbolic
from fuseplan.frontends.dynamic import LARGEST
from fuseplan.frontends.graph import Graph
from fuseplan.graph.calls import Tensor
from fuseplan.graph.node import current_call
from fuseplan.graph.sizes import Dim
from fuseplan.layout import Shape

UNKNOWN = 64  # stands for a size that depends on data
SMALLEST_LIMIT = 1 << 28  # A guard with such a constant is a limit, which each call checks anyway.
# How these work depends on the sizes, but the shapes of their results never do.
SHAPE_KEEPING = frozenset({"add_at", "argsort", "cumprod", "cumsum", "gradient", "sort", "topk"})
VARYING = frozenset({Dim("a size of PyTorch's", max=1)})  # it makes `shape` give size objects


def is_symbolic(tensors: Sequence[torch.Tensor]) -> bool:
    return any(type(size) is not int for x in tensors for size in x.shape)


def example_size(size: int | torch.SymInt) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return UNKNOWN if hint is None else int(hint)


class Mirror(symbolic.Assumptions):
    """Within it, each of PyTorch's expressions is a symbol of ours."""

    def __init__(self) -> None:
        self._hints: dict[str, int] = {}
        self._theirs: dict[str, torch.SymInt] = {}
        super().__init__(self._hints)

    def require(self, size: symbolic.SymInt, relation: str) -> None:
        call = current_call.get()
        is_limit = abs(size.terms.get((), 0)) >= SMALLEST_LIMIT
        if not is_limit and not (call and call.op in SHAPE_KEEPING):
            super().require(size, relation)

    def declare(self, graph: Graph, name: str, x: torch.Tensor) -> Tensor:
        tensor = graph.input(name, [*map(self._ours, x.shape)], x.dtype)
        return Tensor(tensor.node, dims=VARYING) if is_symbolic([x]) else tensor

    def _ours(self, size: int | torch.SymInt) -> int:
        if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
            return int(size)
        name = str(size)
        self._theirs[name], self._hints[name] = size, example_size(size)
        # PyTorch has a graph of its own for the sizes 0 and 1.
        least = 2 if size.node.expr.is_Symbol and self._hints[name] > 1 else 0
        return symbolic.symbol(name, least, LARGEST)

    def theirs(self, shapes: Sequence[Shape] = ()) -> list[tuple[int | torch.SymInt, ...]]:
        """These shapes in PyTorch's terms. Our guards become its own on the way."""
        wanted = tuple(size for shape in shapes for size in shape)
        found = self.evaluator(wanted)(self._theirs)
        assert found is not None, "the guards hold at the sizes that made them"
        sizes = iter(found)
        return [tuple(next(sizes) for _ in shape) for shape in shapes]
