"""What GPUs, Macs, Windows and other file systems do, played by mocks."""

import errno
import os
import shutil
import stat
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import accelerate
import numpy as np
import pytest
import torch
from support import EXACT, alone, branching, tiny, worst

import hookscope
from hookscope import HookscopeError
from hookscope.cli import commands
from hookscope.core.positions import Indices, Pick, Tokens
from hookscope.engine.blockwise import Blockwise
from hookscope.hooks.edits import StateEdit
from hookscope.model.compat import torch_api
from hookscope.store.distributed import launched_processes


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_tf32_set_the_new_way(precision):
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, precision
    try:
        assert torch_api.rounds_float32_products(torch.device("cuda")) == (precision == "tf32")
        assert hookscope.extract(tiny(), branching()).manifest["plan"]["name"] == "block-wise"
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("words", ["MPS backend out of memory (MPS allocated: 17.9 GiB)", "Invalid buffer size: 8 GiB"])
def test_a_mac_that_runs_out_of_memory_gets_smaller_chunks(model, words, monkeypatch):
    real, failed = Blockwise.steps, []

    def steps(self, spill):
        if self._sizes.chunk > 32:
            failed.append(self._sizes.chunk)
            raise RuntimeError(words)
        return real(self, spill)

    monkeypatch.setattr(Blockwise, "steps", steps)
    assert worst(hookscope.extract(model, branching()).tensor(), alone(model, branching())) < EXACT
    assert failed[-1] == 64


def test_float64_vectors_are_cast_before_they_move():
    moved = []

    class Watched(torch.Tensor):
        def to(self, target):
            moved.extend([self.dtype] if isinstance(target, torch.device) else [])
            return super().to(target)

    values = torch.ones(1, 4, dtype=torch.float64).as_subclass(Watched)
    StateEdit(layer=1, operation="add", values=values, tokens=Tokens("all")).values_for(torch.ones(4))
    assert moved == [torch.float32]


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_torchs_default_device_changes_nothing(saved, tokenizer, plan, tmp_path):
    """The meta device stands in for a GPU: its tensors mix with no other, and NumPy cannot read them."""

    def results(model, out):
        given = {"tokenizer": tokenizer, "plan": plan}
        acts = hookscope.extract(saved, ["a cat", "a cow"], out=out, device="cpu", plan=plan)
        replies = hookscope.generate(model, ["a cat", "a cow"], 3, temperature=1, top_p=0.9, seed=0, **given)
        with hookscope.steer(model, layer=1, vector=np.ones(32)), hookscope.knock_out(model, spans=(1, 2)):
            scores = hookscope.score(model, ["a cat"], [" sat"], **given)
        found = hookscope.attribute(model, "Who?", "A cat sat. A cow ran.", "cat", **given)
        lens = hookscope.logit_lens(model, acts, **given)
        return [acts.numpy(), acts.layer(1), [reply.ids for reply in replies], scores.logprob, found.scores, lens.rank]

    expected, model = results(tiny(), tmp_path / "first"), tiny()
    with default_device("meta"):
        found = results(model, tmp_path / "second")
    assert all(map(np.allclose, found, expected))


def test_a_macs_peak_names_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3 << 30)
    assert "3.00 GiB held on the GPU" in commands._peak_memory()


def test_processes_on_a_mac_meet_over_the_cpu(monkeypatch):
    def state(cpu, timeout):
        return mock.Mock(process_index=1 if cpu else 0, num_processes=2 if cpu else 1, device=torch.device("cpu"))

    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("accelerate.PartialState", state)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    with launched_processes("mps", "in.txt") as processes:
        assert (processes.rank, processes.size, processes.device) == (1, 2, "mps")


def test_a_launch_without_a_local_rank_is_refused(monkeypatch):
    """On an accelerator, accelerate goes by LOCAL_RANK alone."""
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(accelerate.PartialState, "_shared_state", {})
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    with pytest.raises(HookscopeError, match="no LOCAL_RANK"), launched_processes(None, "in.txt"):
        pass


def test_int32_indices_as_on_windows():
    small, cpu = np.array([2, 0], np.int32), torch.device("cpu")
    assert {one.dtype for one in (Indices(small).on(cpu), *Pick(small, small).on(cpu))} == {torch.int64}


def test_a_folder_that_cannot_be_synced(model, tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    assert worst(hookscope.extract(model, branching(), out=tmp_path).tensor(), alone(model, branching())) < EXACT


def test_streaming_experts_checks_for_room(tmp_path, monkeypatch):
    tiny("gpt_oss").save_pretrained(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(HookscopeError, match="copies its experts.*TMPDIR"):
        hookscope.extract(tmp_path, [[5]], stream_weights=True, device="cpu")
