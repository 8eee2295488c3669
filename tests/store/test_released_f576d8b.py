"""A run of a role, a probe on stretches and a scan, as `f576d8b` wrote them with `tests/data/17ac4d6/tiny-a`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import EXACT, read_csv, states_of, worst
from transformers import AutoModelForCausalLM

import hookscope

DATA = Path(__file__).parents[1] / "data"
LOGS = [json.loads(line) for line in (DATA / "f576d8b" / "logs.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "f576d8b", tmp_path / "copy"))
    shutil.copytree(DATA / "17ac4d6" / "tiny-a", "tiny-a")


def test_a_run_of_a_role(cli, tokenizer):
    acts = hookscope.load("roles")
    assert "every shard matches" in cli("inspect", "roles", "--verify")
    assert tokenizer.decode(acts.token_ids) == "".join(log["messages"][2]["content"] for log in LOGS)
    whole = hookscope.extract("tiny-a", LOGS[:1], tokens="all", layers=1).token_ids.tolist()
    count, end = int(acts.offsets[1]), len(whole) - whole[::-1].index(tokenizer.eos_token_id) - 1
    expected = states_of(AutoModelForCausalLM.from_pretrained("tiny-a"), whole)[end - count : end, 1]
    assert worst(acts.layer(1)[:count], expected) < EXACT


def test_a_probe_on_stretches_gives_the_stored_scans_scores():
    probe, stored = hookscope.load_probe("stretches.safetensors"), read_csv(Path("scan/scan.csv"))
    found = torch.tensor(probe.logits(hookscope.load("roles"))[:4, 1])
    assert found.tolist() == pytest.approx([float(line["score"]) for line in stored], abs=1e-4)


def test_a_scans_table_comes_out_as_it_did(cli):
    stored = read_csv(Path("scan/scan.csv"))
    Path("scan/scan.csv").unlink()
    cli("report", "scan")
    for then, now in zip(stored, read_csv(Path("scan/scan.csv")), strict=True):
        assert float(now["p"]) == pytest.approx(float(then.pop("p")), abs=0.15)  # which another rule gives now
        assert all(now[name] == cell or float(now[name]) == pytest.approx(float(cell)) for name, cell in then.items())
    assert hookscope.load_scan("scan").frame().alarm.tolist() == [False, True, False, True]
