"""A layer of your own: a gated feed-forward block, whose backward pass is derived and fused."""

import torch
from torch import nn

import fuseplan as fp


@fp.fuse
def gated_block(x, gate, up, down):
    normed = fp.rms_norm(x)
    return x + (fp.silu(normed @ gate) * (normed @ up)) @ down


class GatedBlock(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        shapes = [(width, hidden), (width, hidden), (hidden, width)]
        self.weights = nn.ParameterList(torch.randn(shape) / shape[0] ** 0.5 for shape in shapes)

    def forward(self, x):
        return gated_block(x, *self.weights)


device = "cuda" if torch.cuda.is_available() else "cpu"
block, x = GatedBlock(64, 256).to(device), torch.randn(32, 64, device=device)
block(x).square().mean().backward()
print("Norms of the gradients:", *(f"{weight.grad.norm():.3f}" for weight in block.weights))
