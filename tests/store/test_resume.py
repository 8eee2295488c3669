import errno
import os
import shutil
import subprocess
import sys
import time
from collections import namedtuple

import pytest
import torch
from support import EXACT, branching, tiny, two_processes, worst

import hookscope
from hookscope import HookscopeError
from hookscope.store.distributed import Processes, Share
from hookscope.store.pieces import Piece, compute_missing
from hookscope.store.writer import RunWriter


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".lock")}


def shard_stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("shard-*")}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
@pytest.mark.parametrize("moment", range(16))
def test_a_stop_at_any_write_loses_nothing(model, tmp_path, monkeypatch, failure, moment):
    def run(name):
        hookscope.extract(model, branching(), out=tmp_path / name, shard_rows=3)

    def sync(_, calls=iter(range(99))):  # noqa: B008
        if next(calls) == moment:
            raise failure

    run("whole")
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(HookscopeError if isinstance(failure, OSError) else KeyboardInterrupt):
        run("broken")
    finished = shard_stamps(tmp_path / "broken")
    if 0 < moment < 15:
        with pytest.raises(HookscopeError, match="unfinished"):
            hookscope.load(tmp_path / "broken")
        assert len(hookscope.load(tmp_path / "broken", partial=True)) == min(7, 3 * len(finished))
    run("broken")
    assert finished.items() <= shard_stamps(tmp_path / "broken").items()
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": [[5], [7]]}, "input changed"),
        ({"model": tiny(seed=1)}, "model weights changed"),
        ({"layers": [1]}, "sites was"),
        ({"tokens": "mean"}, "tokens was 'last', now 'mean'"),
        ({"shard_rows": 1}, "shard_rows was None, now 1"),
    ],
)
def test_another_run_is_refused_by_name_and_overwrite_spares_other_files(model, tmp_path, change, message):
    call = {"model": model, "prompts": [[5], [6]], "out": tmp_path}
    hookscope.extract(**call)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(HookscopeError, match=message):
        hookscope.extract(**call | change)
    assert contents(tmp_path) == before
    anew = hookscope.extract(**call | change, overwrite=True)
    assert torch.equal(anew.tensor(), hookscope.extract(**call | change | {"out": None}).tensor())
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_that_holds_something_else_is_never_touched(model, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(HookscopeError, match="something other than a run"):
        hookscope.extract(model, [[5]], out=tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["report.html"]  # noqa: PTH208


def test_a_second_command_is_kept_out(model, tmp_path):
    with RunWriter(tmp_path) as first:
        first.lock()
        with pytest.raises(HookscopeError, match="Another command"):
            hookscope.extract(model, [[5]], out=tmp_path, overwrite=True)


def test_a_run_too_large_for_the_disk_is_refused_before_it_starts(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(20_000))
    with pytest.raises(HookscopeError, match="This run needs"):
        hookscope.extract(model, branching(), out=tmp_path / "run", tokens="all")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def command(saved, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"prompt {n}\n" for n in range(120)))
    words = ["capture", tmp_path / "in.txt", "--model", saved, "--shard-rows", 2, "--device", "cpu", "--out"]
    return list(map(str, words))


def test_a_killed_command_goes_on_with_two_processes(cli, command, tmp_path):
    cli(*command, tmp_path / "whole")
    with subprocess.Popen([sys.executable, "-m", "hookscope", *command, tmp_path / "run"]) as child:
        while not (tmp_path / "run" / "shard-000002.safetensors").exists() and child.poll() is None:
            time.sleep(0.002)
        child.kill()
    finished = shard_stamps(tmp_path / "run")
    assert 3 <= len(finished) < 60
    assert two_processes(*command, tmp_path / "run").count("Peak memory") == 1
    assert finished.items() <= shard_stamps(tmp_path / "run").items()
    assert contents(tmp_path / "run") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_fewer_windows_than_processes(cli, command, tmp_path):
    cli(*command, tmp_path / "whole", "--limit", 2)
    assert two_processes(*command, tmp_path / "run", "--limit=2").count("Peak memory") == 1
    assert worst(hookscope.load(tmp_path / "run").tensor(), hookscope.load(tmp_path / "whole").tensor()) < EXACT


def test_processes_share_the_pieces_out(tmp_path):
    done = []
    pieces = [Piece(1, lambda: False, lambda _, n=n: done.append(n)) for n in range(5)]
    assert (
        compute_missing(RunWriter(tmp_path, processes=Processes(copy=Share(1, 2))), lambda: pieces, 5, False, "", "")
        == 5
    )
    assert done == [1, 3]
