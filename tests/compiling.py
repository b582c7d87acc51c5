"""What the tests of the torch.compile backend share."""

import pytest
import torch

import fuseplan.torch
from fuseplan.frontends.pytorch import backend


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    backend._compiled.clear()
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = True


def compiled(model, dynamic=None, **options):
    ours = fuseplan.torch.backend
    return torch.compile(model, backend=ours, fullgraph=True, dynamic=dynamic, options=options)


def left_to_pytorch():
    lines = fuseplan.torch.report().splitlines()
    return {line.split()[2] for line in lines if line.startswith("  PyTorch:")}


def plans():
    return [region.latest for _, graph in backend._compiled for region in graph.regions]
