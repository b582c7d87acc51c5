import dataclasses
import platform

import pytest
import support

from fuseplan.runtime import devices


@pytest.fixture(params=support.X86)
def each_x86(request, monkeypatch):
    """Plans for each kind of processor that this one can stand in for. Gives its name."""
    arch, host = request.param, devices.target_of(devices.CPU)
    if platform.machine() != "x86_64" or not all(
        host.has(f[1:]) for f in support.X86[arch].split(",")
    ):
        pytest.skip(f"this processor cannot run code for {arch}")
    older = dataclasses.replace(host, arch=arch, features=support.X86[arch])
    monkeypatch.setattr(devices, "_host", lambda: older)
    return arch
