"""From usual logs and reviewed alarms to the next probe."""

import numpy as np
import pytest
from support import planted_rows, said, with_template, write_lines

import hookscope
from hookscope import HookscopeError
from hookscope.apps.monitor import scanning
from hookscope.apps.monitor.report import summary


def logs(rows):
    return [
        {"messages": [said("user", "Hi"), said("tool", row["text"])], "meta": {"bad": row["label"]}} for row in rows
    ]


USUAL = [{"messages": log["messages"]} for log in logs(planted_rows(96, seed=2)[::2])]


@pytest.mark.parametrize("tokens", ["tool", "all", "tool-mean"])
def test_half_of_the_usual_rows_are_fitted_and_the_rest_set_the_threshold(model, tokenizer, tmp_path, tokens):
    def extract(rows):
        return hookscope.extract(model, rows, tokenizer=tokenizer, tokens=tokens, layers=1)

    def scan(probe, usual):
        return hookscope.scan(model, logs(planted_rows(8, seed=1)), probe, usual, 0.05, tokenizer=tokenizer)

    labelled = logs(planted_rows(30))
    hookscope.probe(extract(labelled), "meta.bad", harmless=extract(USUAL)).save(tmp_path / "p.safetensors")
    probe, half = hookscope.load_probe(tmp_path / "p.safetensors"), []
    for row in USUAL:  # a row that was fitted is one that a scan leaves out
        with pytest.raises(HookscopeError) as refusal:
            scan(probe, [row])
        half += [row] * ("beside 1 that the probe was fitted on" in str(refusal.value))
    by_hand = hookscope.probe(extract(labelled + half), [n % 2 for n in range(30)] + [0] * len(half))
    assert len(half) == 24 and probe.weight == pytest.approx(by_hand.weight, abs=2e-2 * np.abs(by_hand.weight).max())
    found = scan(probe, USUAL)
    assert found.harmless_rows == 24 and "24 harmless rows had been in the probe's fit" in " ".join(summary(found))
    assert found.p == pytest.approx(scan(probe, [row for row in USUAL if row not in half]).p, rel=1e-3)
    assert found.evaluate().n == 8


def test_fitted_rows_are_known_under_another_date(model):
    def tokenizer(day):
        return with_template(day + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")

    labelled, usual = (
        hookscope.extract(model, rows, tokenizer=tokenizer("Monday"), tokens="tool", layers=1)
        for rows in (logs(planted_rows(20)), USUAL)
    )
    probe = hookscope.probe(labelled, "meta.bad", harmless=usual)
    assert hookscope.scan(model, USUAL[:1], probe, USUAL, 0.05, tokenizer=tokenizer("Friday!")).harmless_rows == 24


def test_rows_without_the_tokens_are_left_out_and_counted(model, tokenizer, tmp_path):
    rows = [{"messages": [said("user", "Hi")]}, USUAL[0], {"messages": [said("user", "Ho")]}, *USUAL[1:3]]
    how = {"tokenizer": tokenizer, "tokens": "tool", "layers": 1, "shard_rows": 2}
    with pytest.raises(HookscopeError, match="--skip-empty"):
        hookscope.extract(model, rows, **how)
    for count in 3, 5:  # the input grows
        acts = hookscope.extract(model, rows[:count], skip_empty=True, out=tmp_path, **how)
    assert acts.tensor().allclose(hookscope.extract(model, USUAL[:3], **how).tensor(), atol=1e-4)
    assert acts.frame().hookscope_row.tolist() == [1, 3, 4] and [*acts.manifest["remarks"].values()] == [2]
    with pytest.raises(HookscopeError, match="No row has tokens='tool'"):
        hookscope.extract(model, rows[:1], skip_empty=True, **how)


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_long_reviewed_row_is_cut_to_what_is_around_its_stretch(model, tokenizer, digits, as_chat):
    text = "ab cd " * 100 + "0123456789012" + " ef gh" * 100
    row = {"messages": [said("user", "Hi"), said("tool", text), said("user", "So?")]} if as_chat else {"text": text}
    found = hookscope.scan(
        model, [row | {"id": 7}], digits, tokenizer=tokenizer, max_length=128, tokens="tool" if as_chat else "all"
    )
    (reviewed,) = found.reviewed([{"row": 0, "verdict": "real"}])
    assert (reviewed["id"], reviewed["label"]) == (7, 1) and "0123456789012" in str(reviewed)
    assert 60 < hookscope.extract(model, [reviewed], tokenizer=tokenizer).rows[0]["hookscope_tokens"] < 128


def test_verdicts_as_a_spreadsheet_saves_them_and_wrong_ones(model, tokenizer, digits, cli, tmp_path):
    rows = planted_rows(4, seed=1)
    found = hookscope.scan(model, rows, digits, tokenizer=tokenizer, out=tmp_path / "scan")
    (path := tmp_path / "verdicts.csv").write_text("\ufeffRow;Verdict\r\n3;FALSE\r\n1;\r\n0; Real\r\n", "utf-8")
    words = "export", tmp_path / "scan", "--verdicts", path, "--out", tmp_path / "reviewed.jsonl"
    cli(*words)
    again = hookscope.extract(model, tmp_path / "reviewed.jsonl", tokenizer=tokenizer).frame()
    assert list(zip(again.text, again.label)) == [(rows[0]["text"], 1), (rows[3]["text"], 0)]
    assert "--overwrite" in cli(*words, fails=True)
    for line, fault in [
        ({"row": 4, "verdict": "real"}, "no row 4"),
        ({"row": 0, "verdict": "maybe"}, "'real' or 'false'"),
        ({"row": 0, "verdict": "real", "key": "k0"}, "another text"),
    ]:
        with pytest.raises(HookscopeError, match=fault):
            found.reviewed([line])


def test_a_probe_of_the_last_token_reads_no_long_row_in_silence(model, tokenizer):
    probe = hookscope.probe(hookscope.extract(model, planted_rows(20), tokenizer=tokenizer, layers=1), "label")
    rows, how = ["ab " * 50, "cd"], {"tokenizer": tokenizer, "max_length": 64}
    with pytest.raises(HookscopeError, match="probe on stretches.*truncate='left'"):
        hookscope.scan(model, rows, probe, **how)
    found = hookscope.scan(model, rows, probe, truncate="left", **how)
    expected = probe.logits(hookscope.extract(model, rows, truncate="left", layers=1, **how))[:, 1]
    assert found.scores == pytest.approx(expected, abs=1e-2) and "1 row had to be truncated." in summary(found)


def test_a_mean_over_several_messages_names_none_and_dropped_thoughts_are_counted(model, tokenizer, digits):
    chat = [said("user", "A"), said("assistant", "Yes.", thinking="Hm."), said("user", "B"), said("assistant", "No.")]
    acts = hookscope.extract(model, planted_rows(20), tokenizer=tokenizer, tokens="mean", layers=1)
    how = {"tokenizer": tokenizer, "tokens": "assistant-mean"}
    table = hookscope.scan(model, [chat, chat[2:]], hookscope.probe(acts, "label"), **how).frame()
    assert table.message.isna().tolist() == [True, False] and table.score.notna().all()
    found = hookscope.scan(model, [chat], digits, tokenizer=tokenizer, tokens="thought,user")
    assert "1 row had thoughts that the chat template drops." in summary(found)


def test_a_grown_scan_that_stops_leaves_no_old_table(model, tokenizer, digits, tmp_path, monkeypatch):
    rows = planted_rows(6, seed=1)
    hookscope.scan(model, write_lines(tmp_path / "a.jsonl", rows[:3]), digits, tokenizer=tokenizer, out=tmp_path / "s")
    monkeypatch.setattr(scanning, "write_bytes", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hookscope.scan(model, write_lines(tmp_path / "a.jsonl", rows), digits, tokenizer=tokenizer, out=tmp_path / "s")
    assert not (tmp_path / "s" / "scan.csv").exists() and not (tmp_path / "s" / "report.html").exists()


@pytest.mark.parametrize("tokens", ["tool", "all"])
def test_a_row_that_was_fitted_in_part_is_left_out_whole(model, tokenizer, tokens):
    how = {"tokenizer": tokenizer, "tokens": tokens, "layers": 1, "max_length": 50, "truncate": "left"}
    labelled, usual = (hookscope.extract(model, rows, **how) for rows in (logs(planted_rows(20)), USUAL))
    assert usual.frame().hookscope_truncated.all()
    probe = hookscope.probe(labelled, "meta.bad", harmless=usual)
    assert hookscope.scan(model, USUAL[:1], probe, USUAL, 0.05, tokenizer=tokenizer).harmless_rows == 24


def test_a_usual_row_with_the_watched_label_is_refused(model, tokenizer):
    how = {"tokenizer": tokenizer, "tokens": "tool", "layers": 1}
    labelled, usual = (hookscope.extract(model, logs(planted_rows(20, seed=seed)), **how) for seed in (0, 3))
    with pytest.raises(HookscopeError, match="Harmless row 1 has meta.bad = 1"):
        hookscope.probe(labelled, "meta.bad", harmless=usual)


def test_a_long_argument_is_cut_too(model, tokenizer, digits):
    call = {"name": "send", "arguments": {"text": "ab cd " * 100 + "0123456789012" + " ef gh" * 100}}
    chat, how = (
        [said("user", "Hi"), said("assistant", "", tool_calls=[call])],
        {"tokenizer": tokenizer, "max_length": 256},
    )
    found = hookscope.scan(model, [chat], digits, tokens="call", **how)
    reviewed = found.reviewed([{"row": 0, "verdict": "real"}])
    assert found.frame().excerpt[0] in str(reviewed) and len(hookscope.extract(model, reviewed, **how)) == 1
