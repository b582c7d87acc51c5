"""fuseplan for PyTorch models: `torch.compile(model, backend="fuseplan")`, and `export`."""

import torch

# An older one lacks some ATen ops, and the switches for TF32.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 9):
    raise ImportError(
        f"fuseplan's backend needs PyTorch 2.9 or later, and this is {torch.__version__}."
        " Run: pip install --upgrade torch"
    )

from fuseplan.frontends.pytorch.backend import backend, report
from fuseplan.frontends.pytorch.exporting import export
from fuseplan.frontends.pytorch.profiling import profile

__all__ = ["backend", "export", "profile", "report"]
