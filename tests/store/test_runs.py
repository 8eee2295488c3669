import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import branching, read_csv

import hookscope
from hookscope import HookscopeError
from hookscope.store.shards import Shard

STORED = Path(__file__).parents[1] / "data"


@pytest.fixture
def run(model, tmp_path):
    hookscope.extract(model, branching(), out=tmp_path / "run", shard_rows=3, sites="resid,final")
    return tmp_path / "run"


def edit_manifest(run, change):
    change(manifest := json.loads((run / "manifest.json").read_text()))
    (run / "manifest.json").write_text(json.dumps(manifest))


def test_a_run_stored_in_format_1_opens_whole(cli):
    """Two blocks that each add 1, over embeddings of (id, -id). Never write this fixture again."""
    acts = hookscope.load(STORED / "format-1")
    assert acts.tensor().tolist() == [[[id + k, k - id] for k in range(3)] for id in (2, 3, 4, 5, 6)]
    assert (acts.layers, acts.offsets.tolist()) == ([0, 1, 2], [0, 2, 3, 5])
    assert [row["name"] for row in acts.rows] == ["a", "b", "ç"]
    assert "matches its checksum" in cli("inspect", STORED / "format-1", "--verify")


def test_a_study_stored_in_format_1_gives_its_tables_again(cli, tmp_path):
    run = shutil.copytree(STORED / "format-1-study", tmp_path / "run")
    cli("report", run)
    for name, column in {"drift.csv": "mean", "answers.csv": "logprob", "causal.csv": "restored"}.items():
        then, now = ([float(row[column]) for row in read_csv(at / name)] for at in (STORED / "format-1-study", run))
        assert now == pytest.approx(then, abs=1e-6)


def test_plain_safetensors_opens_a_shard(run, model):
    tensors = load_file(run / "shard-000001.safetensors")
    assert sorted(tensors) == ["final.3", "resid.0", "resid.1", "resid.2", "resid.3"]
    assert torch.allclose(tensors["resid.2"], hookscope.extract(model, branching()).layer(2)[3:6], atol=1e-4)


def test_one_layer_is_read_alone(run, monkeypatch):
    real, names = Shard.read, set()
    monkeypatch.setattr(Shard, "read", lambda shard, name: (names.add(name), real(shard, name))[1])
    acts = hookscope.load(run)
    assert not names
    acts.layer(-2)
    assert names == {"resid.2"}


def test_negative_layers_count_from_the_models_end(model):
    acts = hookscope.extract(model, branching(), layers=[1, 2])
    assert torch.equal(acts.layer(-2), acts.tensor()[:, 1])
    with pytest.raises(HookscopeError, match="Layer 3 of 'resid' was not captured. This run has 1-2"):
        acts.layer(-1)


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, "last"), (torch.float32, "all")])
def test_save_and_export_keep_every_bit(cli, model, tmp_path, dtype, tokens):
    acts = hookscope.extract(model.to(dtype), branching(), tokens=tokens, shard_rows=3)
    acts.save(tmp_path / "run")
    loaded = hookscope.load(tmp_path / "run")
    assert torch.equal(loaded.tensor(), acts.tensor()) and loaded.rows == acts.rows
    cli("export", tmp_path / "run", "--out", tmp_path / "all.safetensors")
    joined = load_file(tmp_path / "all.safetensors")
    assert torch.equal(torch.stack([joined[f"resid.{n}"] for n in range(4)], 1), acts.tensor())
    assert tokens == "last" or torch.equal(joined["offsets"], acts.offsets)
    assert list(map(json.loads, (tmp_path / "all.rows.jsonl").read_text().splitlines())) == acts.rows
    assert "exists" in cli("export", tmp_path / "run", "--out", tmp_path / "all.safetensors", fails=True)
    with pytest.raises(HookscopeError, match="read from it"):
        loaded.save(tmp_path / "run", overwrite=True)


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
def test_a_shard_follows_the_umask_and_is_synced_before_it_appears(model, tmp_path, monkeypatch):
    shard, synced, before = tmp_path / "shard-000000.safetensors", {}, os.umask(0o027)
    monkeypatch.setattr(os, "fsync", lambda file: synced.setdefault(os.fstat(file).st_ino, shard.exists()))
    try:
        hookscope.extract(model, branching(), out=tmp_path)
    finally:
        os.umask(before)
    assert shard.stat().st_mode & 0o777 == 0o640
    assert synced[shard.stat().st_ino] is False


@pytest.mark.parametrize("name", ["shard-000001.safetensors", "rows-000001.jsonl"])
@pytest.mark.parametrize("damage", [None, lambda data: data[:-9], lambda data: data[:-3] + b"9" + data[-2:]])
def test_verify_finds_damage_and_the_same_call_mends_it(cli, run, model, name, damage):
    whole = (run / name).read_bytes()
    (run / name).write_bytes(damage(whole)) if damage else (run / name).unlink()
    assert name in cli("inspect", run, "--verify", fails=True)
    hookscope.extract(model, branching(), out=run, shard_rows=3, sites="resid,final")
    assert (run / name).read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=2), "format version 2.*Upgrade"),
        (lambda manifest: manifest.update(dtype="load"), "damaged"),
        (lambda manifest: manifest.pop("sites"), "damaged"),
        (lambda manifest: manifest["shards"][0].update(rows=10**12, vectors=10**12), "cut short"),
    ],
)
def test_a_manifest_is_not_trusted(run, change, message):
    edit_manifest(run, change)
    with pytest.raises(HookscopeError, match=message):
        hookscope.load(run)


def test_links_in_a_run_never_lead_outside(cli, run, model, tmp_path):
    outside = shutil.copy(run / "shard-000000.safetensors", tmp_path / "outside")
    before = outside.read_bytes()
    (run / "report.html").symlink_to(outside)
    cli("report", run)
    (run / "shard-000000.safetensors").unlink()
    (run / "shard-000000.safetensors").symlink_to(outside)
    with pytest.raises(HookscopeError, match="is a link"):
        hookscope.load(run)
    hookscope.extract(model, [[5]], out=run, overwrite=True)
    assert outside.read_bytes() == before
