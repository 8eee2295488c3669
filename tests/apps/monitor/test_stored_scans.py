"""A scan on disk: resuming, growing, other rates, damage and processes."""

import pandas as pd
import pytest
from support import planted_rows, read_csv, tokens_through, two_processes, write_lines

import hookscope
from hookscope import HookscopeError
from hookscope.model.loading import ModelSource

ROWS = planted_rows(14, seed=3)


@pytest.fixture
def scan(model, tokenizer, digits, tmp_path):
    def run(rows=ROWS, *more, **options):
        options = {"out": tmp_path / "run", "shard_rows": 4, "probe": digits} | options
        with tokens_through(model.model.layers[0].mlp) as seen:
            found = hookscope.scan(model, rows, options.pop("probe"), *more, tokenizer=tokenizer, **options)
        found.computed = sum(count for count in seen if count > 55)  # the proof's rows are shorter
        return found

    return run


def about(rows):
    """Their tokens, but for those that they share."""
    return pytest.approx(sum(len(row["text"]) for row in rows), abs=len(rows))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def test_a_stored_scan_is_the_one_in_memory(scan, usual, tmp_path):
    expected = scan(ROWS, usual, 0.05, out=None)
    scan(ROWS, usual, 0.05)
    found = hookscope.load_scan(tmp_path / "run")
    pd.testing.assert_frame_equal(found.frame(), expected.frame())
    assert [one.tolist() for one in found.readings[::-1]] == [one.tolist() for one in expected.readings[::-1]]
    lines = read_csv(tmp_path / "run" / "scan.csv")
    assert [(float(line["p"]), line["excerpt"]) for line in lines] == list(zip(found.p, found.frame().excerpt))
    with pytest.raises(HookscopeError, match="load_scan"):
        hookscope.load(tmp_path / "run")


def test_only_what_is_missing_or_damaged_is_computed_again(scan, usual, tmp_path):
    scan(ROWS, usual, 0.05)
    whole, piece = files(tmp_path / "run"), tmp_path / "run" / "scan-000001.safetensors"
    piece.write_bytes(whole[piece.name][:-300] + b"x" + whole[piece.name][-299:])
    with pytest.raises(HookscopeError, match=r"scan-000001\.safetensors is damaged"):
        hookscope.load_scan(tmp_path / "run")
    first = hookscope.apps.monitor.stored.read_setup(tmp_path / "run")["pieces"]["harmless"][0]
    (tmp_path / "run" / f"harmless-{first[:16]}.safetensors").unlink()
    assert scan(ROWS, usual).computed == about(ROWS[4:8] + usual[:4])
    assert files(tmp_path / "run") == whole


def test_a_grown_log_keeps_its_work_and_its_harmless_rows(scan, usual):
    scan(ROWS[:6], usual, 0.05)
    grown = scan()
    assert grown.computed == about(ROWS[6:])
    assert grown.p == pytest.approx(scan(ROWS, usual, 0.05, out=None).p, rel=1e-3)
    assert scan().computed == 0
    with pytest.raises(HookscopeError, match="different run: input"):
        scan(ROWS[1:] + usual)


def test_harmless_rows_may_come_later_and_change(scan, usual):
    scan()
    assert scan(ROWS, usual[:20], 0.1).computed == about(usual[:20])
    found = scan(ROWS, usual[20:32])
    assert found.computed == about(usual[20:32])
    assert found.p.tolist() == scan(ROWS, usual[20:32], 0.1, out=None).p.tolist()


def test_harmless_rows_that_fail_leave_the_scan_whole(scan, usual, tmp_path, monkeypatch):
    found = scan(ROWS, usual * 3, 0.1)
    with pytest.raises(HookscopeError, match="needs 100 different"):
        found.at_rate(0.01)
    with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
        failing.setattr("hookscope.apps.monitor.result.HarmlessScores", lambda *_: 1 / 0)
        scan(ROWS, usual[::-1])
    assert hookscope.load_scan(tmp_path / "run").p.tolist() == found.p.tolist()
    with pytest.raises(HookscopeError, match="In the harmless rows: Row 1"):
        scan(ROWS, ["a", ""])


def test_another_probe_is_another_scan(scan, model, tokenizer):
    scan()
    other = hookscope.probe(hookscope.extract(model, ROWS, tokenizer=tokenizer, tokens="all", layers=1), "label")
    with pytest.raises(HookscopeError, match="different run: probe"):
        scan(probe=other)
    assert scan(probe=other, overwrite=True).computed == about(ROWS)


def test_the_commands(cli, saved, usual, tmp_path, monkeypatch):
    for name, rows in ("train", planted_rows(200)), ("logs", ROWS), ("usual", usual):
        write_lines(tmp_path / f"{name}.jsonl", rows)
    monkeypatch.chdir(tmp_path)
    cli("capture", "train.jsonl", "--model", saved, "--tokens", "user", "--chat", "--layers", 1, "--out", "train")
    assert "label = 1, in stretches" in cli("probe", "train", "--label", "label")
    words = "scan", "logs.jsonl", "--probe", "train/probe-label-resid.safetensors", "--model", saved, "--shard-rows", 4
    words += "--harmless", "usual.jsonl", "--false-alarms"
    said = cli(*words, 0.025, "--out", "run")
    found = hookscope.load_scan("run")
    assert said.startswith(f"{found.alarms.sum()} of 14 rows raised an alarm.") and found.alarms[1::2].all()
    assert two_processes(*words, 0.025, "--out", tmp_path / "shared").count("raised an alarm") == 1
    assert files(tmp_path / "shared") == files(tmp_path / "run")

    monkeypatch.setattr(ModelSource, "stack", None)  # no weights from here on
    for command in (*words, 0.9, "--out", "run"), ("report", "shared", "--false-alarms", 0.9):
        assert cli(*command).startswith(f"{(found.p < 0.9).sum()} of 14") and (found.p < 0.9).sum() > found.alarms.sum()
    assert files(tmp_path / "shared") == files(tmp_path / "run")
    assert "90%" in cli("inspect", "run")
    assert "needs 1,000" in cli("report", "run", "--false-alarms", 0.001, fails=True)
    assert hookscope.load_scan("run").false_alarms == 0.9
