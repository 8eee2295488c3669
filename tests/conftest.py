import os

import pytest
import torch
from support import TASKS, byte_tokenizer, tiny

import hookscope
from hookscope.cli import main
from hookscope.engine.generation import Generated
from hookscope.model.compat.other_apis import kernels_compiled_on_use

# Tiny models lose time on more threads, and only equal numbers of them give equal bits.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# These need a device. Without one, `test_simulated_device.py` runs them in a process that has the simulated one.
collect_ignore = [] if torch.accelerator.is_available() and not torch.backends.mps.is_available() else ["on_device"]


def pytest_collection_modifyitems(items):
    """Start with the two tests that take minutes, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: getattr(item, "originalname", "") != "test_on_the_simulated_device")


@pytest.fixture(scope="session", autouse=True)
def quick_umap():
    with kernels_compiled_on_use():
        yield


@pytest.fixture
def model():
    return tiny()


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def saved(tmp_path_factory, tokenizer):
    """A folder with the weights of `model`, and `tokenizer`."""
    folder = tmp_path_factory.mktemp("model")
    tiny().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def saying(monkeypatch, tokenizer):
    """Make every reply this text, or these ids."""

    def make(text, cut_off=False):
        reply = Generated(tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text, cut_off)
        monkeypatch.setattr("hookscope.api.replies.generate_rows", lambda _engine, rows, *_: [reply] * len(rows))

    return make


@pytest.fixture
def cli(capsys):
    """Run the command line in this process. Gives standard output, or standard error where it is to fail."""

    def run(*words, fails=False):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert code == int(fails), err
        return err if fails else out

    return run


@pytest.fixture(scope="session")
def study(tmp_path_factory, saved):
    """A whole study on the tiny model, with an added condition and edits. Tests must not change it."""
    out, conditions = tmp_path_factory.mktemp("study"), {"steps": "{context} {prompt} Think {{slowly}}."}
    return hookscope.run_study(
        saved, TASKS, out=out, conditions=conditions, max_new_tokens=6, causal=True, device="cpu"
    )
