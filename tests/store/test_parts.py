"""--part I/N: processes that never meet."""

import errno
import fcntl
import re
import subprocess
import sys
from datetime import datetime, timedelta

import pytest
from support import TASKS, planted_rows, with_template, write_lines

import hookscope
from hookscope import HookscopeError
from hookscope.store.locks import FolderLocks


def files(folder):
    """An attribution's setup holds the time at which it began, and it and the page the command with its folder."""
    found = {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".lock")}
    return {name: re.sub(rb'"date": "[^"]*"|--out [^"<]*', b"", content) for name, content in found.items()}


@pytest.fixture
def commands(saved, model, tokenizer, tmp_path):
    rows = planted_rows(10)
    write_lines(tmp_path / "rows.jsonl", rows)
    write_lines(tmp_path / "usual.jsonl", planted_rows(20, seed=1)[::2])
    write_lines(tmp_path / "tasks.jsonl", TASKS[:4])
    acts = hookscope.extract(saved, rows, tokens="all", layers=1)
    hookscope.probe(acts, "label", method="mean").save(tmp_path / "probe")
    reading = tmp_path / "rows.jsonl", "--model", saved, "--shard-rows", 2
    alarms = "--harmless", tmp_path / "usual.jsonl", "--false-alarms", 0.1
    return {
        "capture": ("capture", *reading),
        "scan": ("scan", *reading, "--probe", tmp_path / "probe", *alarms),
        "attribute": ("attribute", tmp_path / "tasks.jsonl", "--model", saved, "--max-new-tokens", 2),
    }


@pytest.mark.parametrize("kind", ["capture", "scan", "attribute"])
@pytest.mark.parametrize("more", [(), ("--overwrite",)])
def test_parts_in_any_order_give_the_bytes_of_one_run(cli, commands, kind, more, tmp_path):
    words, run = (*commands[kind], *more), tmp_path / "run"
    cli(*words, "--out", tmp_path / "whole")
    for part in ("2/3", "0/3", "2/3"):
        assert f"{part} is done" in cli(*words, "--part", part, "--out", run)
    numbers = {int(found[1]) % 3 for name in files(run) if (found := re.search(r"-(\d{6})\.", name))}
    assert numbers == {0, 2}
    (run / ".shard-000001.safetensors.0123abcd.partial").write_text("of a part that was killed")
    assert "is done" not in cli(*words, "--part=1/3", "--out", run)
    assert files(run) == files(tmp_path / "whole")
    assert "is done" not in cli(*words, "--part=0/3", "--out", run)
    assert files(run) == files(tmp_path / "whole")


def test_parts_at_once(cli, commands, tmp_path):
    cli(*commands["capture"], "--out", tmp_path / "whole")
    words = [sys.executable, "-m", "hookscope", *map(str, commands["capture"]), "--out", str(tmp_path / "run")]
    parts = [subprocess.Popen([*words, "--part", f"{n}/2"]) for n in range(2)]
    assert [part.wait(200) for part in parts] == [0, 0]
    assert files(tmp_path / "run") == files(tmp_path / "whole")


def test_a_living_part_keeps_its_files_and_its_folder(cli, commands, tmp_path):
    words = *commands["capture"], "--out", (run := tmp_path / "run")
    cli(*words, "--part", "0/3")
    (locks := FolderLocks(run)).take("part-1")
    (half := run / ".shard-000001.safetensors.0123abcd.partial").touch()
    for more in (), ("--part", "1/3"), ("--part", "2/3", "--layers", 1, "--overwrite"):
        assert "Another command is writing" in cli(*words, *more, fails=True)
    assert "different run" in cli(*words, "--part", "2/3", "--layers", 1, fails=True)
    cli(*words, "--part", "2/3")
    assert half.exists() and (run / "shard-000000.safetensors").exists()
    locks.release()
    with pytest.raises(HookscopeError, match="unfinished"):
        hookscope.load(run)
    cli(*words)
    assert len(hookscope.load(run)) == 10 and not half.exists()


def test_a_file_system_without_locks(model, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    for _ in range(2):
        assert len(hookscope.extract(model, [[5]], out=tmp_path)) == 1
    (locks := FolderLocks(tmp_path)).take("0")
    with pytest.raises(HookscopeError, match=r"remove .*\.lock-0"):
        hookscope.extract(model, [[5]], out=tmp_path)
    locks.release()


def test_a_part_on_the_next_day_overwrites_nothing(cli, commands, tmp_path, monkeypatch):
    with_template("{{ strftime_now('%d') }}{{ messages[0].content }}").save_pretrained(tmp_path / "dated")
    words = *commands["capture"], "--tokenizer", tmp_path / "dated", "--chat", "--overwrite", "--out", tmp_path / "run"
    cli(*words, "--part", "0/2")
    tomorrow = type("Clock", (datetime,), {"now": lambda: datetime.now() + timedelta(1)})
    monkeypatch.setattr("hookscope.store.folder.datetime", tomorrow)
    cli(*words, "--part", "1/2")
    assert len(hookscope.load(tmp_path / "run")) == 10
