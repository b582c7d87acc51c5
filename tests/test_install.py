"""The package works away from its checkout, with no framework."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import CONV, MATMUL

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    clean = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "src", folder / "src", ignore=clean)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        call("git", *step.split(), cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_both_commands_run_once_installed(source, tmp_path):
    site = tmp_path / "site"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    call(sys.executable, "-m", "pip", "install", *offline, "-t", site, source(tmp_path / "source"))
    for framework in ("torch", "jax", "cupy"):
        (site / f"{framework}.py").write_text("raise ImportError")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    where = call(sys.executable, "-c", "import fuseplan; print(fuseplan.__file__)", **options)
    assert where.startswith(str(site))
    assert (site / "fuseplan/py.typed").exists()
    assert (site / "fuseplan/engines/cuda/kernels/wgmma.cuh").exists()
    for command in (CONV, MATMUL):
        report = call(site / "bin/fuseplan", *shlex.split(command), "--json", **options)
        assert json.loads(report)["verified"]
