"""Which CUDA extra fits this environment. It imports nothing of ours, so that `make` can run it.

NVIDIA's packages for CUDA 12 and 13 share names and files, so the extra must be of the version that
PyTorch is built for, whatever the driver supports.
"""

import importlib.util
import runpy
from pathlib import Path


def of_pytorch() -> str | None:
    """The extra that the installed PyTorch needs; None if there is no CUDA build of it."""
    spec = importlib.util.find_spec("torch")
    facts = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    cuda = runpy.run_path(str(facts)).get("cuda") if facts and facts.exists() else None
    return f"cu{cuda.split('.')[0]}" if cuda else None


def remedy(prefix: str = "") -> str:
    """How to install the CUDA extra, or with a prefix such as "vendors-", NVIDIA's libraries."""
    start = "In fuseplan's checkout, run: pip install"
    if extra := of_pytorch():
        return f"{start} '.[{prefix}{extra}]', which fits this PyTorch."
    return f"{start} '.[{prefix}cu13]' (or '.[{prefix}cu12]' with a driver older than 580)."


if __name__ == "__main__":
    print(of_pytorch() or "")
