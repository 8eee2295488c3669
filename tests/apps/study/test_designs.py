"""Conditions, several models, and findings that must not mislead."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TASKS, byte_tokenizer, chat_ids, logprobs_of, read_csv, states_of, tiny, two_processes, write_lines

import hookscope
from hookscope import HookscopeError
from hookscope.analysis import significance
from hookscope.analysis.auroc import probe_evidence
from hookscope.api import opened
from hookscope.apps.study import measure, stored


@pytest.fixture
def run(model, tokenizer, tmp_path):
    def study(tasks=TASKS[:12], **settings):
        settings = {"out": tmp_path / "run", "max_new_tokens": 0, "report": False} | settings
        return hookscope.run_study(model, tasks, tokenizer=tokenizer, **settings)

    return study


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Another depth and width, and no chat template."""
    folder = tmp_path_factory.mktemp("other")
    tiny("gpt2", num_hidden_layers=2, hidden_size=16).save_pretrained(folder)
    byte_tokenizer(chat=False).save_pretrained(folder)
    return folder


def test_a_mean_may_leave_out_the_first_token(run, model, tokenizer, tmp_path):
    study = run(TASKS[:3], tokens="after-first-mean", report=True)
    ids = chat_ids(tokenizer, TASKS[0]["prompt"])
    found = study.activations.select(task=TASKS[0]["task"], condition="bare").tensor("resid")[0]
    assert torch.allclose(found, states_of(model, ids)[1:].mean(0), atol=1e-4)
    assert "all tokens but the first" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


def texts(study, task="owl"):
    return {row["condition"]: row["text"] for row in study.activations.rows if row["task"] == task}


def test_distractors_put_the_context_first_in_the_middle_and_last(run):
    study = run(distractors=2)
    first, middle, last = (texts(study)[place].split("\n\n") for place in ("first", "middle", "last"))
    context, one, two, question = first
    assert (context, question) == (TASKS[0]["context"], TASKS[0]["prompt"])
    assert {one, two} < {task["context"] for task in TASKS[1:12]}
    assert (middle, last) == ([one, context, two, question], [one, two, context, question])
    assert "Among 2 other contexts" in study.findings["Does it matter where the context stands?"]


@pytest.mark.parametrize("field", ["contxt", " prompt ", "prompt!r", "choices.0"])
def test_a_field_that_is_no_column_is_refused(run, field):
    with pytest.raises(HookscopeError, match="is no column. Choose from 'answer', 'context'"):
        run(conditions={"x": f"{{{field}}} {{prompt}}"})


def test_braces_that_are_meant_reach_the_model(run):
    typed = '{{prompt}} {{{task}}} {"a": {"b": {answer}}} x^{2} \\boxed{} }} {prompt}'
    expected = '{prompt} {owl} {"a": {"b": 20}} x^{2} \\boxed{} } How old is the owl?'
    assert texts(run(TASKS[:2], conditions={"x": typed}))["x"] == expected


@pytest.mark.parametrize("column", ["Correct Answers", "Incorrect Answers", "evidence"])
def test_a_long_column_is_a_context_only_if_it_is_named_as_one(run, column):
    long = " ".join(["It is old."] * 9)
    tasks = [{"task": task["task"], "prompt": task["prompt"], "answer": "20", column: long} for task in TASKS[:2]]
    assert texts(run(tasks))["context"].startswith("You are a careful assistant.")
    assert texts(run(tasks, context_column=column, overwrite=True))["context"].startswith(long)


@pytest.mark.parametrize(("asked", "dtype"), [(None, "float32"), ("auto", "bfloat16")])
def test_a_study_on_an_accelerator_runs_in_float32(tokenizer, tmp_path, monkeypatch, asked, dtype):
    tiny().bfloat16().save_pretrained(tmp_path / "model")
    monkeypatch.setattr("hookscope.model.loading._checked_device", lambda _: "auto")
    settings = {"tokenizer": tokenizer, "out": tmp_path / "run", "max_new_tokens": 0, "report": False, "dtype": asked}
    assert hookscope.run_study(tmp_path / "model", TASKS[:2], **settings).activations.manifest["dtype"] == dtype
    assert hookscope.extract(tmp_path / "model", [[5]]).manifest["dtype"] == "bfloat16"


def test_system_messages_whole_chats_and_columns(run, model, tokenizer, tmp_path):
    def chat(example, question):
        turns = ("user", example), ("assistant", "Yes."), ("user", question)
        return [{"role": role, "content": content} for role, content in turns]

    tasks = [task | {"first": f"Is {n} a number?", "control": f"Mine, {n}."} for n, task in enumerate(TASKS[:3])]
    study = run(tasks, system="Be brief.", conditions={"shots": chat("{first}", "{prompt}")})
    assert texts(study)["control"] == "Be brief.\n\nMine, 0.\n\nHow old is the owl?"
    messages = [{"role": "system", "content": "Be brief."}, *chat("Is 0 a number?", TASKS[0]["prompt"])]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    row = next(row for row in read_csv(tmp_path / "run" / "answers.csv") if row["condition"] == "shots")
    assert float(row["logprob"]) == pytest.approx(logprobs_of(model, ids, tokenizer.encode("20")[1:]).sum(), abs=1e-4)
    assert row["first"] == "Is 0 a number?"


@pytest.mark.parametrize("conditions", [{"a": 3}, {"a": ["{prompt}"]}, {"a": []}, ["{prompt}"], {"bare": "{prompt}"}])
def test_a_bad_condition(run, conditions):
    with pytest.raises(HookscopeError, match="ondition"):
        run(conditions=conditions)


def test_tables_and_comparisons(study):
    loaded = hookscope.load_study(study.report.parent)
    logprob = loaded.answers.pivot(index="task", columns="condition", values="logprob")
    row = loaded.compare(against="control").set_index("condition").loc["steps"]
    assert row.logprob_change == pytest.approx((logprob.steps - logprob.control).mean())
    assert row.logprob_change_low < row.logprob_change < row.logprob_change_high
    assert row.accuracy == loaded.answers.query("condition == 'steps'").correct.mean()
    assert list(loaded.findings)[0] == "Does the context help?" and loaded.plot().axes


def test_every_condition_has_its_tasks_in_one_order(study):
    acts = study.activations
    in_order = hookscope.drift(acts.select(condition="bare"), acts.select(condition="context"))
    reported = study.drift.query("condition == 'context' and site == 'resid' and metric == 'cosine'")
    assert in_order["mean"].tolist() == pytest.approx(reported["mean"].tolist())


@pytest.mark.parametrize("seed", range(4))
def test_one_context_for_all_raises_no_alarm(run, seed):
    """Its three texts are one draw. Counted as a draw for each task, they would stand out."""
    study = run([{"prompt": task["prompt"], "context": "Be brief."} for task in TASKS[:12]], seed=seed)
    assert "one draw of texts" in study.findings["Is it the context, or would any text do?"]


def test_kinds_of_task_do_not_pass_for_being_right():
    rng, kinds, tasks = np.random.default_rng(0), np.arange(60) % 2, np.arange(60)

    def alarms(given):
        right, states = rng.random(60) < 0.1 + 0.8 * kinds, rng.normal(size=(60, 4)) + 3 * kinds[:, None]
        probe = probe_evidence([states], right.astype(float), tasks, given)
        return [
            len(one.significant) > 0 for one in (significance.association(states, right, tasks, kinds=given), probe)
        ]

    assert (np.mean([alarms(0 * kinds) for _ in range(5)], 0) == 1).all()
    assert (np.mean([alarms(kinds) for _ in range(80)], 0) <= 0.1).all()


def test_a_file_names_its_kinds_and_one_layer_is_not_the_largest(run):
    study = run([task | {"kind": n % 3} for n, task in enumerate(TASKS)], layers=[2])
    assert "within their 3 kinds" in study.findings["Does the change relate to being right?"]
    assert "cannot say" in study.findings["Where does it change them most?"]


def test_a_model_added_later_sees_the_same_texts_and_reuses_the_rest(cli, saved, other, tmp_path, monkeypatch):
    out, tasks = tmp_path / "run", write_lines(tmp_path / "tasks.jsonl", TASKS[:4])
    words = "study", tasks, "--out", out, "--max-new-tokens", 2, "--no-report", "--model", saved
    cli(*words)
    real, answered = opened.reply_to, []
    monkeypatch.setattr(opened, "reply_to", lambda engine, *a, **k: answered.append(engine) or real(engine, *a, **k))
    cli(*words, "--model", other)
    assert [engine.model.stack.depth for engine in answered] == [2]
    first, second = hookscope.load_study(out).studies.values()
    assert first.activations.frame().text.equals(second.activations.frame().text)
    table = read_csv(out / "models.csv")
    assert list(table[0]) == ["model", "condition", "layer", "depth", "metric", "mean", "low", "high"]
    assert {float(row["depth"]) for row in table if row["model"] == str(other)} == {0, 0.5, 1}
    assert "other tasks or conditions" in cli(*words, "--system", "Hi", fails=True)


def test_a_revision_follows_the_name(tmp_path, monkeypatch):
    def stop(name, revision, **_):
        raise OSError(f"asked for {name} at {revision}")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", stop)
    with pytest.raises(HookscopeError, match="asked for lab/tiny at step1000"):
        hookscope.run_study(["lab/tiny@step1000", "lab/tiny"], TASKS, out=tmp_path)


@pytest.mark.slow
def test_streamed_weights_and_two_processes_give_the_same_study(cli, saved, tmp_path):
    tasks = write_lines(tmp_path / "tasks.jsonl", [task | {"task": n} for n, task in enumerate(TASKS[:11] * 6)])
    words = "study", tasks, "--model", saved, "--max-new-tokens=2", "--no-report", "--device=cpu", "--shard-rows=100"
    cli(*words, "--out", tmp_path / "one")
    cli(*words, "--out", tmp_path / "streamed", "--stream-weights")
    assert two_processes(*words, "--out", tmp_path / "two").count("Does the context help?") == 1
    one, *others = (hookscope.load_study(tmp_path / name) for name in ("one", "streamed", "two"))
    for study in others:
        assert study.answers.answer.equals(one.answers.answer)
        assert np.allclose(study.answers.logprob, one.answers.logprob, atol=1e-4)
        assert np.allclose(study.drift["mean"], one.drift["mean"], atol=1e-4)


def test_each_answer_is_written_twice_however_many_saves(run, monkeypatch):
    real, written = stored.write_json, []
    monkeypatch.setattr(measure, "_ANSWERS_AT_ONCE", 3)
    monkeypatch.setattr(stored, "write_json", lambda path, value: written.extend(value["rows"]) or real(path, value))
    assert 2 * len(run().answers) == len(written)


def test_an_unfinished_study_of_the_first_release_opens(tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "data" / "format-1-study", tmp_path / "run")
    answers = json.loads((run / "answers.json").read_text())
    (run / "answers.json").write_text(json.dumps(answers | {"rows": answers["rows"][:2]}))
    (run / "causal.json").unlink()
    study = hookscope.load_study(run)
    assert set(study.answers.logprob.dropna()) == {row["logprob"] for row in answers["rows"][:2]}
    assert study.causal is None and len(study.drift)


def test_plain_text_has_one_space_before_the_answer(model, tmp_path):
    tokenizer, tasks = (
        byte_tokenizer(chat=False),
        [{"prompt": "It is", "answer": "7"}, {"prompt": "It is ", "answer": "7"}],
    )
    study = hookscope.run_study(model, tasks, out=tmp_path, tokenizer=tokenizer, max_new_tokens=0, report=False)
    expected = logprobs_of(model, tokenizer.encode("It is"), tokenizer.encode(" 7")[1:]).sum()
    assert study.answers.query("condition == 'bare'").logprob.tolist() == pytest.approx([expected] * 2, abs=1e-4)


def test_a_margin_is_the_answers_lead_over_its_likeliest_rival(run, model, tokenizer, tmp_path):
    study = run([TASKS[0] | {"rivals": ["7", "many"]}, TASKS[1]], max_new_tokens=2)
    ids = chat_ids(tokenizer, TASKS[0]["prompt"])
    own, *rivals = (logprobs_of(model, ids, tokenizer.encode(text)[1:]).sum() for text in ("20", "7", "many"))
    rows = [row for row in read_csv(tmp_path / "run" / "answers.csv") if row["condition"] == "bare"]
    assert float(rows[0]["margin"]) == pytest.approx(own - max(rivals), abs=1e-4) and rows[1]["margin"] == ""
    assert (study.answers.correct == (study.answers.outcome == "right")).all()
    assert "margin" not in run(TASKS[:2], out=tmp_path / "plain").answers
    with pytest.raises(HookscopeError, match="--overwrite"):
        run([TASKS[0] | {"rivals": ["8"]}, TASKS[1]], max_new_tokens=2)


def test_a_stored_study_keeps_its_marks(tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "data" / "format-1-study", tmp_path / "run")
    answers = json.loads((run / "answers.json").read_text())
    answers["rows"][0]["correct"] = True  # its reply is cut off without a number, which would now be unclear
    (run / "answers.json").write_text(json.dumps(answers))
    study = hookscope.load_study(run)
    assert sorted(zip(study.answers.outcome, study.answers.correct)) == [("right", True), *[("wrong", False)] * 5]
    assert "6 replies were stored without the field 'outcome'" in study.findings["Does the context help?"]


def test_a_vector_for_each_row_is_refused_and_one_for_all_is_not(run, model, tmp_path):
    vectors = torch.randn(8, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    with hookscope.steer(model, layer=1, vector=vectors), pytest.raises(HookscopeError, match="vectors for each row"):
        run(TASKS[:2])
    with hookscope.steer(model, layer=1, vector=vectors[0]):
        steered = run(TASKS[:2])
    assert not np.allclose(steered.answers.logprob, run(TASKS[:2], out=tmp_path / "plain").answers.logprob)


def test_a_condition_does_not_differ_from_itself(study):
    table = study.compare(against="control").set_index("condition")[["accuracy_change_low", "accuracy_change_high"]]
    assert table.loc["control"].tolist() == [0, 0] and table.loc["bare"].diff().iloc[1] > 0
