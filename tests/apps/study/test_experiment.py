import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import HOSTILE, TASKS, alone, blocks_of, byte_tokenizer, chat_ids, read_csv, tiny

import hookscope
from hookscope import HookscopeError
from hookscope.api import opened
from hookscope.apps.study import measure


def messages(condition):
    return [f"{task['context']}\n\n" * (condition == "context") + task["prompt"] for task in TASKS]


def next_tokens(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_drift_matches_one_prompt_at_a_time(study, model, tokenizer):
    bare, context = (alone(model, [chat_ids(tokenizer, text) for text in messages(c)]) for c in ("bare", "context"))
    expected = {
        "cosine": 1 - torch.cosine_similarity(bare, context, dim=-1),
        "relative_l2": (context - bare).norm(dim=-1) / bare.norm(dim=-1),
    }
    table = [row for row in read_csv(study.report.with_name("drift.csv")) if row["condition"] == "context"]
    for metric, values in expected.items():
        rows = [row for row in table if (row["site"], row["metric"]) == ("resid", metric)]
        assert [float(row["mean"]) for row in rows] == pytest.approx(values.mean(0).tolist(), abs=1e-4)
        assert all(float(row["low"]) < float(row["mean"]) < float(row["high"]) for row in rows[1:])
    assert {row["site"] for row in table} == {"resid", "final"}


def test_answers_are_greedy_and_log_probabilities_are_the_models(study, model, tokenizer):
    rows = json.loads(study.report.with_name("answers.json").read_text())["rows"]
    rows = {(row["task"], row["condition"]): row for row in rows}
    assert {condition for _, condition in rows} == {"bare", "context", "control", "steps"}
    for task, text in zip(TASKS, messages("context")):
        ids, gold = chat_ids(tokenizer, text), tokenizer.encode(str(task["answer"]), add_special_tokens=False)
        logprob = next_tokens(model, ids + gold)[len(ids) - 1 : -1][range(len(gold)), gold].sum()
        new = model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :]
        row = rows[task["task"], "context"]
        assert row["logprob"] == pytest.approx(float(logprob), rel=1e-4)
        assert (row["answer"], row["cut_off"]) == (
            tokenizer.decode(new, skip_special_tokens=True).strip(),
            2 not in new,
        )


def test_a_template_fills_only_its_two_fields(study):
    texts = [row["text"] for row in study.activations.rows if (row["task"], row["condition"]) == ("owl", "steps")]
    assert texts == ["The owl is 20. How old is the owl? Think {slowly}."]


def test_edits_match_a_plain_hook(study, model, tokenizer):
    bare, context = ([chat_ids(tokenizer, text) for text in messages(c)] for c in ("bare", "context"))
    before, after = alone(model, bare)[:, 2], alone(model, context)[:, 2]
    stored = json.loads(study.report.with_name("causal.json").read_text())["tasks"]["owl"]
    gold, target = tokenizer.encode("20", add_special_tokens=False), next_tokens(model, context[0])[-1]
    others = slice(1, -1)  # the last task is on the owl's passage
    for edit, state in enumerate([after[0], before[0] + (after - before)[others].mean(0)]):
        place = torch.tensor([len(bare[0]) - 1])
        with blocks_of(model)[1].register_forward_hook(lambda _m, _a, x: x.index_copy(1, place, state[None, None])):  # noqa: B023
            found = next_tokens(model, bare[0] + gold)[-3:-1]
        assert stored["kl"][2][edit] == pytest.approx(float((target.exp() * (target - found[0])).sum()), abs=1e-4)
        assert stored["logprob"][2][edit] == pytest.approx(float(found[[0, 1], gold].sum()), abs=1e-4)
    table = read_csv(study.report.with_name("causal.csv"))
    own = [float(row["restored"]) for row in table if (row["measure"], row["edit"]) == ("kl", "own")]
    assert [own[0], own[-1]] == pytest.approx([0, 1], abs=1e-3)


def test_text_stays_text_in_a_spreadsheet(study):
    row = read_csv(study.report.with_name("answers.csv"))[-1]
    assert row["task"] == row["expected"] == f"'{HOSTILE}"


def test_states_survive_a_failure_and_the_study_resumes(saved, tmp_path, monkeypatch):
    real, calls = opened.reply_to, []

    def failing(*args, **kwargs):
        calls.append([row.ids.tolist() for row in args[2]])
        if len(calls) == 2:
            raise RuntimeError("no more")
        return real(*args, **kwargs)

    def run(out):
        return hookscope.run_study(saved, TASKS[-3:], out=tmp_path / out, max_new_tokens=3, layers=[1], sites="resid")

    monkeypatch.setattr(measure, "_ANSWERS_AT_ONCE", 4)
    run("whole")
    monkeypatch.setattr(opened, "reply_to", failing)
    with pytest.raises(HookscopeError, match="states are safe"):
        run("broken")
    assert len(hookscope.load(tmp_path / "broken")) == 12
    run("broken")
    assert calls.count(calls[0]) == 1
    for name in ("answers.csv", "drift.csv"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_one_task_without_chat_context_or_answer_says_what_it_lacks(tmp_path, family):
    study = hookscope.run_study(
        tiny(family), [{"prompt": "Why?"}], out=tmp_path, tokenizer=byte_tokenizer(chat=False), max_new_tokens=2
    )
    assert "too few tasks" in study.findings["How much does context change the states?"]
    assert "too few rows for UMAP" in study.report.read_text(encoding="utf-8")
    assert {row["low"] for row in read_csv(tmp_path / "drift.csv")} == {""}


def test_the_command_with_mean_tokens_and_no_answers(cli, saved, tmp_path):
    words = "--limit", 2, "--tokens", "mean", "--sites", "resid,mlp", "--max-new-tokens", 0
    assert "No answers were graded" in " ".join(cli("study", "--model", saved, "--out", tmp_path, *words).split())
    rows = read_csv(tmp_path / "answers.csv")
    assert len(rows) == 6 and all(row["answer"] == "" and np.isfinite(float(row["logprob"])) for row in rows)
    assert {row["site"] for row in read_csv(tmp_path / "drift.csv")} == {"resid", "mlp"}


def test_the_report_is_rebuilt_without_the_model(cli, study, tmp_path):
    run = shutil.copytree(study.report.parent, tmp_path / "run", ignore=shutil.ignore_patterns("*.html", "*.csv"))
    cli("report", run)
    assert (run / "report.html").read_bytes() == study.report.read_bytes()


@pytest.mark.parametrize("released", [False, True])
def test_a_run_that_overwrites_a_study_is_no_study(study, model, cli, tmp_path, released):
    run = shutil.copytree(
        Path(__file__).parents[2] / "data/550ff6e/models/tiny-a" if released else study.folder, tmp_path / "a"
    )
    mine = [run / name for name in ("notes.csv", "answers-20261230.csv", "study-20261230.json", "scores.json")]
    for path in mine:
        path.write_text("mine")
    hookscope.extract(model, [[5, 6], [7, 8]], out=run, overwrite=True)
    with pytest.raises(HookscopeError, match="states but no study"):
        hookscope.load_study(run)
    assert all(map(Path.exists, mine)) and (run / "answers.json").exists() == released
