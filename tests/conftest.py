import os
import tempfile

import pytest

# Before fuseplan is imported. The tests neither read nor fill the user's own cache.
if "FUSEPLAN_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fuseplan-tests-")
    os.environ["FUSEPLAN_CACHE_DIR"] = _cache.name
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], help="test only this device")
    parser.addoption("--vendors", action="store_true", help="check their engines, and not ours")
    parser.addoption("--graphs", type=int, default=120, help="random graphs to draw")


def pytest_configure(config):
    import support

    support.CHECKS_VENDORS = config.getoption("--vendors")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        metafunc.parametrize("device", [chosen] if chosen else ["cpu", "cuda"], indirect=True)
    if "graph_seed" in metafunc.fixturenames:
        metafunc.parametrize("graph_seed", range(metafunc.config.getoption("--graphs")))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cuda":
        items[:] = [item for item in items if {"device", "gpu"} & set(item.fixturenames)]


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
