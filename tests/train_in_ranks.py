"""Run by torchrun. Each rank trains on half of a batch, and must match eager on all of it."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fuseplan as fp
import fuseplan.torch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Linear(288, 4)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().flatten(1))


dist.init_process_group("gloo")
torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
rank, device = dist.get_rank(), sys.argv[2]
if device == "cuda":  # ranks share a GPU where there are too few
    torch.cuda.set_device(rank % torch.cuda.device_count())
whole = Net().to(device)
x, labels = torch.randn(8, 3, 8, 8).to(device), torch.arange(8, device=device) % 4
shared = nn.parallel.DistributedDataParallel(copy.deepcopy(whole))
shared = torch.compile(shared, backend=fuseplan.torch.backend)
for model, rows in ((whole, slice(None)), (shared, slice(rank, None, 2))):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimizer.step()

torch.testing.assert_close(list(shared.parameters()), list(whole.parameters()))
Path(sys.argv[1], f"{rank}.txt").write_text(str(fp.stats().compiles))
dist.destroy_process_group()
