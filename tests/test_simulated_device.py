"""Run the tests of `on_device` on the simulated device, which needs a process of its own."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent


@pytest.mark.parametrize(
    "names", [["test_calls.py"], ["test_exactness.py", "test_costs.py", "test_memory.py"]], ids="+".join
)
def test_on_the_simulated_device(names):
    if missing := runpy.run_path(TESTS / "simulated" / "simulated_device.py")["missing_api"]():
        pytest.skip(f"the simulated device rests on private functions that this torch lacks: {', '.join(missing)}")
    if torch.accelerator.current_accelerator() is not None:
        pytest.skip("the simulated device needs a build of torch without an accelerator of its own")
    paths = os.pathsep.join(filter(None, [str(TESTS / "simulated"), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            *(TESTS / "on_device" / name for name in names),
        ],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": paths},
    )
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout[-20000:] + done.stderr
