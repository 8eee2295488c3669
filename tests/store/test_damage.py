"""A damaged run is noticed by whatever reads it, and its own command mends it."""

import json
import shutil
from pathlib import Path

import pytest
from support import TASKS, branching, read_csv

import hookscope
from hookscope import HookscopeError


def swapped(run):
    first, second = (run / f"shard-00000{n}.safetensors" for n in (0, 1))
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


def zeroed_tail(run):
    path = run / "shard-000001.safetensors"
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))


def unlisted_shard(run):
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["shards"].pop()
    (run / "manifest.json").write_text(json.dumps(manifest, indent=1))


def cut_manifest(run):
    (run / "manifest.json").write_bytes((run / "manifest.json").read_bytes()[:200])


def lost_manifest(run):
    (run / "manifest.json").unlink()


def other_rows(run):
    path = run / "rows-000001.jsonl"
    path.write_text(path.read_text().replace("3", "4"))


@pytest.mark.parametrize("damage", [swapped, zeroed_tail, unlisted_shard, cut_manifest, lost_manifest, other_rows])
def test_damage_is_noticed_and_mended(cli, model, tmp_path, damage):
    run = tmp_path / "run"
    whole = hookscope.extract(model, branching(), out=run, shard_rows=3).tensor()
    untouched = (run / "shard-000002.safetensors").stat().st_mtime_ns
    (run / "notes.txt").write_text("mine")
    damage(run)
    with pytest.raises(HookscopeError, match="again"):
        acts = hookscope.load(run)
        assert damage in (zeroed_tail, other_rows)  # the others are cheap to see
        _ = acts.layer(3), acts.rows
    assert "again" in cli("report", run, fails=True)
    assert "again" in cli("export", run, "--out", tmp_path / "all.safetensors", fails=True)
    assert hookscope.extract(model, branching(), out=run, shard_rows=3).tensor().equal(whole)
    assert (run / "shard-000002.safetensors").stat().st_mtime_ns == untouched
    assert (run / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("damage", [cut_manifest, lost_manifest])
def test_without_its_manifest_a_run_is_not_mixed_with_another(model, tmp_path, damage):
    hookscope.extract(model, branching(), out=tmp_path, shard_rows=3)
    damage(tmp_path)
    with pytest.raises(HookscopeError, match="--overwrite"):
        hookscope.extract(model, [[5]], out=tmp_path)
    assert len(hookscope.extract(model, [[5]], out=tmp_path, overwrite=True)) == 1


def test_a_shard_of_the_first_release_is_checked_too(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "data" / "format-1", tmp_path / "run")
    path = run / "shard-000001.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(HookscopeError, match="checksum"):
        hookscope.load(run).tensor()


@pytest.mark.parametrize("name", ["answers.json", "causal.json", "study.json"])
@pytest.mark.parametrize("content", ['{"rows": [', "{}", "[]"])
def test_a_studys_files_are_mended(cli, saved, tmp_path, name, content):
    def run():
        hookscope.run_study(saved, TASKS[:2], out=tmp_path, max_new_tokens=2, causal=True, report=False, device="cpu")
        return read_csv(tmp_path / "answers.csv"), read_csv(tmp_path / "causal.csv")

    whole = run()
    (tmp_path / name).write_text(content)
    assert f"{name} is damaged" in cli("report", tmp_path, fails=True)
    assert run() == whole


def test_a_folder_that_cannot_be_read(cli, tmp_path, monkeypatch):
    def refuse(_path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert "Check its permissions" in cli("inspect", tmp_path, fails=True)
