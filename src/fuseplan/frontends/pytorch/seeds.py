"""The seeds of our random numbers. PyTorch's generator gives them, so they follow
`torch.manual_seed`, and are fresh on each replay of a CUDA graph."""

import torch

LIMIT = 2**62 + 1  # also tells our draws from a model's own


def drawn(device: torch.device) -> torch.Tensor:
    return torch.randint(LIMIT, (1,), device=device)


def is_ours(seed: torch.Tensor) -> bool:
    """PyTorch's kernels keep their state in tensors of other shapes."""
    return bool(seed.shape == (1,))
