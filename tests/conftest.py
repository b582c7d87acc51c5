import importlib
import json
import os
import shlex
import shutil
import tempfile

import pytest

# Before fuseplan is imported. The tests neither read nor fill the user's own cache.
if "FUSEPLAN_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fuseplan-tests-")
    os.environ["FUSEPLAN_CACHE_DIR"] = _cache.name
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers fill every core, so a spinning thread only holds up another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="test only this device")
    parser.addoption("--vendors", action="store_true", help="check their engines, and not ours")
    parser.addoption("--graphs", type=int, default=90, help="random graphs to draw")
    parser.addoption("--dim-graphs", type=int, default=40, help="the same, with Dims")
    parser.addoption("--opinfo", action="store_true", help="all of PyTorch's ops, not a sample")


def pytest_configure(config):
    import support

    support.CHECKS_VENDORS = config.getoption("--vendors")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        metafunc.parametrize("device", [chosen] if chosen else ["cpu", "cuda"], indirect=True)
    for seed, option in (("graph_seed", "--graphs"), ("dims_seed", "--dim-graphs")):
        if seed in metafunc.fixturenames:
            metafunc.parametrize(seed, range(metafunc.config.getoption(option)))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cuda":
        items[:] = [item for item in items if {"device", "gpu"} & set(item.fixturenames)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """With --vendors, a test for which no library has an engine has not passed."""
    from support import CHECKED

    CHECKED.clear()
    yield
    if CHECKED["nothing"] and not CHECKED["results"]:
        pytest.skip("no vendor's engine takes it")


@pytest.fixture
def needs(request):
    """Gives a module, or a program's path. A run that asked for the GPU fails without it."""

    def find(name, is_program=False):
        if request.config.getoption("--device") != "cuda":
            if is_program and not shutil.which(name):
                pytest.skip(f"{name} is not on the PATH")
            return shutil.which(name) if is_program else pytest.importorskip(name)
        if is_program:
            return shutil.which(name) or pytest.fail(f"{name} is not on the PATH")
        return importlib.import_module(name)

    return find


@pytest.fixture
def gpu(request):
    """Skips where there is none, unless the run asked for one."""
    import torch

    if request.config.getoption("--device") != "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.config.getoption("--device") == "cpu":
        pytest.skip("CPU only")


@pytest.fixture
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def facts(capsys):
    """Runs a command line, and gives its report."""
    from fuseplan.frontends.cli.main import main

    def run(command):
        assert main([*shlex.split(command), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert found["verified"] and found["time_ms"] > 0
        return found

    return run
