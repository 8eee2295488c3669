import shutil

import pytest
from support import HOSTILE, TASKS, chat_ids, read_csv, two_processes, write_lines

import hookscope
from hookscope.apps.explain import batch

ROWS = [task | {"context": f"Rain fell. {task['context']} {HOSTILE}"} for task in TASKS[-3:]]


@pytest.fixture
def attribute(cli, saved, tmp_path):
    def run(*words, rows=ROWS, out="run", **options):
        tasks = write_lines(tmp_path / "tasks.jsonl", rows)
        return cli(
            "attribute", tasks, "--model", saved, "--out", tmp_path / out, "--max-new-tokens", 4, *words, **options
        )

    return run


def test_the_table_has_the_functions_scores(attribute, saved, tmp_path):
    assert "context: 'context'" in attribute("--explain", "answer", "--by-layer")
    rows = read_csv(tmp_path / "run" / "attribution.csv")
    expected = hookscope.attribute(saved, ROWS[0]["prompt"], ROWS[0]["context"], "30")
    assert list(rows[0]) == ["task", "source", "text", "score", "measured", "joint", "first_block", "last_block"]
    assert [float(row["score"]) for row in rows if row["task"] == "gnu"] == pytest.approx(expected.scores, abs=1e-4)
    assert rows[-1]["task"] == f"'{HOSTILE}"
    assert "<img" not in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


def test_it_goes_on_after_a_stop_and_mends_damage(attribute, cli, tmp_path, monkeypatch):
    attribute()
    run, done, real = tmp_path / "run", [], batch._explain
    whole = (run / "attribution.csv").read_bytes()
    (run / "attribution-000002.json").unlink()
    assert "Only 2 of 3" in cli("report", run)
    (run / "attribution-000000.json").write_text("{")
    (run / "attribution.json").write_text("")
    monkeypatch.setattr(batch, "_explain", lambda *args: done.append(args[1].name) or real(*args))
    attribute()
    assert done == ["gnu", HOSTILE] and (run / "attribution.csv").read_bytes() == whole


def test_another_run_is_not_mixed_in_and_other_files_stay(attribute, tmp_path):
    attribute()
    (tmp_path / "run" / "notes.txt").write_text("mine")
    assert "method changed" in attribute("--method", "delete", fails=True)
    attribute("--overwrite", rows=ROWS[:1])
    assert {row["task"] for row in read_csv(tmp_path / "run" / "attribution.csv")} == {"gnu"}
    assert (tmp_path / "run" / "notes.txt").exists()
    assert "something other" in attribute("--overwrite", out=".", fails=True)


def test_passages_are_sources(attribute, tmp_path):
    attribute(rows=[{"question": "Who?", "ctxs": [{"title": "Owl", "text": "One. Two."}, {"text": "Three."}]}])
    assert [row["text"] for row in read_csv(tmp_path / "run" / "attribution.csv")] == ["Owl\nOne. Two.", "Three."]


def test_bad_tasks_are_named_before_any_work(attribute, tmp_path):
    assert "line 2: the context is empty" in attribute(rows=[ROWS[0], {"prompt": "Why?"}], fails=True)
    assert "needs an answer" in attribute("--explain", "answer", rows=[{"prompt": "a", "context": "b"}], fails=True)
    assert not (tmp_path / "run").exists()


def test_one_question(cli, saved, tmp_path):
    (tmp_path / "c.txt").write_bytes("\ufeffOne.\r\nTwo \x1b[31m.\r\n".encode())
    words = "attribute", "--model", saved, "--question", "Why?", "--context", tmp_path / "c.txt", "--answer", "So"
    expected = hookscope.attribute(saved, "Why?", "One.\nTwo \x1b[31m.", "So")
    assert cli(*words).strip() == repr(expected).replace("\x1b", "\\x1b")
    assert "Give either" in cli(*words[:5], fails=True)


@pytest.mark.parametrize(
    ("flags", "cause"), [(("--max-length", 500), "max_length was None, now 500"), (("--plan", "padded"), "plan was")]
)
def test_all_that_changes_a_result_is_refused_on_resuming(attribute, tmp_path, flags, cause):
    attribute(rows=ROWS[:2])
    (tmp_path / "run" / "attribution-000001.json").unlink()
    assert cause in attribute(*flags, rows=ROWS[:2], fails=True)
    (tmp_path / "run" / "attribution.json").unlink()
    assert "do not show that this command made them" in attribute(*flags, rows=ROWS[:2], fails=True)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("chat_template.jinja", "[a]", "[b]", "chat template"),
        ("generation_config.json", '"eos_token_id": 2', '"eos_token_id": 9', "end tokens"),
    ],
)
def test_an_edit_beside_the_weights_is_refused_on_resuming(attribute, saved, tmp_path, file, old, new, cause):
    own = shutil.copytree(saved, tmp_path / "model")
    attribute("--model", own, rows=ROWS[:1])
    (own / file).write_text((own / file).read_text().replace(old, new))
    assert cause in attribute("--model", own, rows=ROWS[:1], fails=True)


def test_a_prompt_that_leaves_no_room_to_reply_is_found_at_the_start(attribute, tokenizer, tmp_path):
    full = len(chat_ids(tokenizer, f"{ROWS[2]['context']}\n\n{ROWS[2]['prompt']}"))
    assert "line 3: the prompt fills all" in attribute("--max-length", full, fails=True)
    assert not (tmp_path / "run").exists()
    attribute("--max-length", full + 1)


@pytest.mark.slow
def test_two_processes_write_what_one_does(attribute, saved, tmp_path):
    attribute()
    words = "attribute", tmp_path / "tasks.jsonl", "--model", saved, "--max-new-tokens", 4, "--device", "cpu"
    assert two_processes(*words, "--out", tmp_path / "two").count("Columns") == 1
    assert read_csv(tmp_path / "two" / "attribution.csv") == read_csv(tmp_path / "run" / "attribution.csv")
