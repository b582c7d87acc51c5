"""Run by torchrun. A model that is sharded over the ranks must train as one process does."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fuseplan.torch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.q, self.k, self.v, self.merge = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        heads = (
            f(self.norm(x)).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.merge(y.transpose(1, 2).flatten(2))


def trained(how, whole, mesh, tokens):
    model, rows = copy.deepcopy(whole), slice(None)
    for block in model[1:-1] if how else ():
        if how == "tensor parallel":
            styles = {name: ColwiseParallel() for name in "qkv"} | {"merge": RowwiseParallel()}
            parallelize_module(block, mesh, styles)
        block.compile(backend=fuseplan.torch.backend)
        if how == "fsdp":
            fully_shard(block, mesh=mesh)
    if how == "fsdp":
        fully_shard(model, mesh=mesh)
        rows = slice(dist.get_rank(), None, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[rows, :-1]).mT, tokens[rows, 1:]).backward()
        optimizer.step()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]


dist.init_process_group("gloo")
torch.manual_seed(0)
whole = nn.Sequential(nn.Embedding(20, 32), Block(), Block(), nn.Linear(32, 20))
given = whole, init_device_mesh("cpu", (2,)), torch.randint(20, (4, 9))
torch.testing.assert_close(trained(sys.argv[1], *given), trained(None, *given))
report = fuseplan.torch.report()
left = {line.split()[2] for line in report.splitlines() if "PyTorch:" in line}
assert "attention_backward" in report and left <= {"all_reduce", "wait_tensor"}, report
dist.destroy_process_group()
