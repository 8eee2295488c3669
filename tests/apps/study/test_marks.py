"""The user's own grader, and grading stored replies again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import read_csv, tiny, write_lines

import hookscope
from hookscope import HookscopeError

ROWS = [
    {"question": "How old?", "passage": "The owl is 7.", "answers": ["7", "seven"], "level": 0, "text": "mine"},
    {"question": "Where?", "passage": " In York. ", "answers": ["York"], "level": 1, "text": "yours"},
    {"question": "Why?", "passage": ["Who knows."], "level": 2, "text": "theirs"},
]
BY_LEVEL = "def by_level(task, reply):\n    return [True, False, None][task['level']]\n"
MARKS = ["right"] * 3 + ["wrong"] * 3 + ["unclear"] * 3


def by_level(task, reply):
    return [np.True_, False, None][task["level"]]


@pytest.fixture
def run(model, tokenizer, tmp_path):
    def run(models=model, **more):
        settings = {"tokenizer": tokenizer, "max_new_tokens": 3, "report": False, "system": "Be brief."}
        return hookscope.run_study(models, ROWS, out=tmp_path / "run", **settings | more)

    return run


def test_a_grader_gets_each_task_and_reply_and_its_marks_are_stored(run):
    calls = []
    study = run(grader=lambda task, reply: calls.append((task, reply)) or by_level(task, reply))
    assert [reply for _, reply in calls] == study.answers.answer.tolist()
    own = {"prompt": "How old?", "context": "The owl is 7.", "answer": "7", "task": "task-1"}
    assert calls[0][0] == ROWS[0] | own | {"topic": None, "rivals": []}
    assert calls[3][0]["answers"] == ["York"] and calls[6][0]["passage"] == ["Who knows."]
    assert (calls[3][0]["answer"], calls[6][0]["answer"]) == ("York", None)
    assert [row["outcome"] for row in read_csv(study.folder / "answers.csv")] == MARKS
    assert "gets 1 of 3 right" in hookscope.load_study(study.folder).findings["Does the context help?"]


@pytest.mark.parametrize(
    ("grader", "cause"),
    [
        (lambda task, reply: task["level"] == 0 or task["lacking"], "'task-2'.* failed .KeyError"),
        (lambda task, reply: "wrong", "returned 'wrong', and not True"),
        (lambda task, reply: 0.2, "returned 0.2"),
    ],
)
def test_a_grader_that_fails_loses_nothing(run, grader, cause):
    before = (run(grader=by_level).folder / "answers.json").read_bytes()
    with pytest.raises(HookscopeError, match=cause):
        run(grader=grader)
    assert (run(grader=by_level).folder / "answers.json").read_bytes() == before


def test_the_rules_replace_a_users_marks_only_on_request(run):
    by_rules = run().answers.outcome.tolist()
    assert run(grader=by_level).answers.outcome.tolist() == MARKS != by_rules
    assert run().answers.outcome.tolist() == MARKS
    assert run(grader="rules").answers.outcome.tolist() == by_rules


def test_all_models_get_the_same_grader(run, tmp_path):
    for name, depth in ("a", 1), ("b", 2):
        tiny(num_hidden_layers=depth).save_pretrained(tmp_path / name)
    run([str(tmp_path / "a")])
    assert run([str(tmp_path / "b")], grader=by_level).answers.outcome.tolist() == MARKS * 2
    with pytest.raises(HookscopeError, match="were graded by by_level"):
        run([str(tmp_path / "c")])
    calls = iter(range(10))  # enough for the first model
    with pytest.raises(HookscopeError, match="failed"):
        run([str(tmp_path / name) for name in "ab"], grader=lambda task, reply: next(calls) > 0)
    with pytest.raises(HookscopeError, match="graded differently"):
        hookscope.load_study(tmp_path / "run")


def test_a_model_that_joins_is_compared_under_the_same_rules(run, saying, tmp_path):
    """The first model's marks are those that version 0.2.0 gave to such a reply."""
    saying("It is 7. To see why, we", cut_off=True)
    for name in "ab":
        tiny(num_hidden_layers=1).save_pretrained(tmp_path / name)
    answers = json.loads((path := run([str(tmp_path / "a")]).folder / "a" / "answers.json").read_text())
    answers["rows"][0] |= {"outcome": "right", "correct": True}
    path.write_text(json.dumps(answers))
    assert set(run([str(tmp_path / "b")]).answers.outcome.dropna()) == {"unclear"}


@pytest.mark.parametrize(
    ("grader", "more", "cause"),
    [
        ("by_level", {}, "MODULE:FUNCTION"),
        ("nowhere:grade", {}, "cannot be loaded .ModuleNotFoundError"),
        ("math:pi", {}, "is none"),
        (by_level, {"max_new_tokens": 0}, "needs replies"),
    ],
)
def test_a_bad_grader_is_refused_before_any_work(run, tmp_path, grader, more, cause):
    with pytest.raises(HookscopeError, match=cause):
        run(grader=grader, **more)
    assert not (tmp_path / "run").exists()


def test_the_commands_grade_again_without_the_model(cli, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_marks.py").write_text(BY_LEVEL + "def never(task, reply):\n    return False\n")
    model, tasks = shutil.copytree(saved, tmp_path / "model"), write_lines(tmp_path / "tasks.jsonl", ROWS)
    short = ["--max-new-tokens", "2", "--no-report"]
    cli("study", tasks, "--model", model, "--out", "run", *short, "--grader", "my_marks:never")
    assert {row["outcome"] for row in read_csv(Path("run/answers.csv"))} == {"wrong"}
    shutil.rmtree(model)
    assert "1 of 3 right" in " ".join(cli("report", "run", "--grader", "my_marks.py:by_level").split())
    assert [row["outcome"] for row in read_csv(Path("run/answers.csv"))] == MARKS
    assert "graded by my_marks.py:by_level" in Path("run/report.html").read_text("utf-8")
    assert "is for a study" in cli("report", tmp_path, "--grader", "rules", fails=True)


def test_a_released_study_takes_a_grader(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("always.py").write_text("def right(task, reply):\n    return bool(task['prompt'] and task['context'])\n")
    shutil.copytree(Path(__file__).parents[2] / "data" / "550ff6e" / "models", "run")
    assert "did not store all that the rules need" in cli("report", "run", "--grader", "rules", fails=True)
    cli("report", "run", "--grader", "always:right")
    assert set(hookscope.load_study("run").answers.outcome) == {"right"}
