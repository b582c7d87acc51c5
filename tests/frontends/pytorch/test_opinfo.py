"""PyTorch's own samples of its ops, through torch.compile. `--opinfo` takes every op."""

import random
import subprocess
import sys

import pytest
import torch
from support import TESTS

# The ops that run wholly on our kernels, with static sizes, as PyTorch 2.13 captures them.
OURS = (TESTS / "opinfo_ours.txt").read_text().split()
SHARED = ["nn.functional.interpolate.bilinear", "nn.functional.adaptive_avg_pool2d", "sum", "to"]
SHARDS = 8

pytestmark = pytest.mark.slow


def judged(device, sizes, *arguments):
    command = [sys.executable, TESTS / "opinfo.py", "--device", device, *arguments]
    done = subprocess.run(
        command + ["--symbolic"] * (sizes == "symbolic"), capture_output=True, text=True
    )
    assert done.returncode == 0, f"{done.stdout[-200:]}\n{done.stderr[-3000:]}"
    rows = [line.split("\t") for line in done.stdout.splitlines() if "\t" in line]
    assert not [row for row in rows if row[2:]]
    is_ours = {row[0].split()[0]: row[1] == "ours" for row in rows}
    if (device, sizes) == ("cpu", "static") and torch.__version__ >= "2.13":
        assert not [name for name in OURS if not is_ours.get(name, True)]
    return is_ours


@pytest.mark.parametrize("sizes", ["static", "symbolic"])
def test_a_sample_of_ops(device, sizes):
    names = {*random.Random(sizes).sample(OURS, 16 if sizes == "static" else 6), *SHARED}
    assert judged(device, sizes, "--samples", "5", *names).keys() == names


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("sizes", ["static", "symbolic"])
def test_every_op(device, sizes, shard, request):
    if not request.config.getoption("--opinfo"):
        pytest.skip("it takes --opinfo, and an hour")
    assert len(judged(device, sizes, "--shard", str(shard), str(SHARDS))) > 600 // SHARDS
