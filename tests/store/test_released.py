"""What `17ac4d6` wrote: an attribution, a study of two models and a probe, with the models that made them."""

import shutil
from pathlib import Path

import pytest
from support import TASKS, read_csv

import hookscope

ATTRIBUTE = [
    "attribute",
    "tasks.jsonl",
    "--model",
    "tiny-a",
    "--out",
    "attribution",
    "--max-new-tokens",
    4,
    "--by-layer",
]
STUDY = ["study", "tasks.jsonl", "--out", "models", "--max-new-tokens", 2, "--no-report", "--sites", "resid"]
STORED = Path(__file__).parents[1] / "data" / "17ac4d6"


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def scores(folder):
    return {(row["task"], row["text"]): float(row["score"]) for row in read_csv(folder / "attribution.csv")}


def test_an_attribution_opens(cli):
    Path("attribution/attribution.csv").unlink()
    cli("report", "attribution")
    assert scores(Path("attribution")) == pytest.approx(scores(STORED / "attribution"))


def test_an_unfinished_attribution_is_not_resumed_and_loses_nothing(cli):
    Path("attribution/attribution-000001.json").unlink()
    assert "version changed" in cli(*ATTRIBUTE, fails=True)
    for kept in "attribution/attribution-000000.json", "attribution/attribution-000002.json":
        assert Path(kept).read_bytes() == (STORED / kept).read_bytes()


def test_a_study_of_several_models_opens():
    for name, study in hookscope.load_study("models").studies.items():
        stored = read_csv(STORED / "models" / name / "answers.csv")
        assert study.answers.logprob.tolist() == pytest.approx([float(row["logprob"]) for row in stored], rel=1e-4)
    assert name == "tiny-b"


def test_a_study_whose_rivals_are_not_on_record_is_not_added_to(cli):
    assert "--overwrite" in cli(*STUDY, "--model", "tiny-a", "--model", "tiny-b", fails=True)
    assert len(hookscope.load_study("models").studies) == 2


def test_a_probe_opens():
    acts = hookscope.extract("tiny-a", [task["prompt"] + mark for task in TASKS[:2] for mark in "!?"])
    assert list(hookscope.load_probe("probe.safetensors").predict(acts)) == ["bang", "query"] * 2
