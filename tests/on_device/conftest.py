"""These tests run on the process's accelerator: a GPU, or the simulated device."""

import pytest
import torch
from support import tiny

from hookscope.engine.spot_checks import SpotChecks


@pytest.fixture(scope="session")
def device():
    return torch.device(torch.accelerator.current_accelerator().type, 0)


@pytest.fixture
def simulated(device):
    if device.type != "sim":
        pytest.skip("only the simulated device counts, and runs out of memory on request")
    return pytest.importorskip("simulated_device")


@pytest.fixture
def model(device):
    """In float32, which shows a fault that bfloat16 would hide."""
    return tiny().to(device)


@pytest.fixture
def unchecked(monkeypatch):
    """Leave out the checks of real work, which go by the clock."""
    monkeypatch.setattr(SpotChecks, "run", lambda _self, _model, job, run: run(job))
