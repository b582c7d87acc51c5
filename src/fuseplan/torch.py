"""fuseplan for PyTorch models: `torch.compile(model, backend="fuseplan")`."""

from fuseplan.frontends.pytorch.backend import backend, report

__all__ = ["backend", "report"]
