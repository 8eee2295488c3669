"""Weights that stay on disk are read once for many windows, and ahead of their turn."""

import threading
from collections import Counter

import pytest
from accelerate.utils import OffloadedWeightsLoader
from support import EXACT, alone, planted_rows, random_ids, worst

import hookscope
from hookscope.engine import spill

PROMPTS = [random_ids(20, n) for n in range(24)]


@pytest.fixture
def reads(monkeypatch):
    """How often each weight is read, and by which threads."""
    counts, threads, real = Counter(), [], OffloadedWeightsLoader.__getitem__

    def counted(loader, name):
        counts[name] += 1
        threads.append(threading.current_thread())
        return real(loader, name)

    monkeypatch.setattr(OffloadedWeightsLoader, "__getitem__", counted)
    monkeypatch.setattr(spill, "_ON_CPU", 20_000)  # so that most streams go to disk
    return counts, threads


@pytest.mark.parametrize(("tokens", "stored"), [("last", False), ("last", True), ("mean", True), ("all", True)])
def test_many_windows_read_no_more_than_one(saved, model, reads, tokens, stored, tmp_path):
    (counts, threads), seen = reads, []
    for count in (2, 24):
        options = {"tokens": tokens, "shard_rows": 2}
        found = hookscope.extract(
            saved, PROMPTS[:count], stream_weights=True, out=tmp_path / str(count) if stored else None, **options
        )
        seen.append(dict(counts))
        counts.clear()
    assert seen[0] == seen[1] and threads[-1] is not threading.main_thread()
    assert found.tensor().equal(hookscope.extract(model, PROMPTS, **options).tensor())
    assert tokens != "last" or worst(found.tensor(), alone(model, PROMPTS)) < EXACT


def test_a_scan_too(saved, reads):
    rows = planted_rows(12)
    probe = hookscope.probe(acts := hookscope.extract(saved, rows, tokens="all", layers=2), "label", method="mean")
    seen = []
    for count in (2, 12):
        found = hookscope.scan(saved, rows[:count], probe, stream_weights=True, shard_rows=2)
        seen.append(dict(reads[0]))
        reads[0].clear()
    assert seen[0] == seen[1] and found.scores == pytest.approx(probe.logits(acts)[:, 1], abs=1e-2)


def test_a_stop_loses_one_pass_at_most(saved, monkeypatch, tmp_path):
    monkeypatch.setattr("hookscope.model.streaming.TOKENS_AT_ONCE", 160)
    real, passes = hookscope.engine.engine.run_together, []

    def stopping(model, runs):
        if len(passes) == 2:
            raise KeyboardInterrupt
        passes.append(len(runs))
        real(model, runs)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("hookscope.engine.engine.run_together", stopping)
        hookscope.extract(saved, PROMPTS, stream_weights=True, shard_rows=2, out=tmp_path)
    assert passes == [4, 4] and len(hookscope.load(tmp_path, partial=True)) == 16
    assert not list(tmp_path.glob(".*.partial"))
