"""Question files in the shapes of published data sets."""

import bz2
import csv
import gzip
import json
import lzma
import random

import pandas as pd
import pytest
from support import write_lines

from hookscope import HookscopeError
from hookscope.apps.study.grading.graders import grade
from hookscope.apps.study.tasks.columns import Columns
from hookscope.apps.study.tasks.logs import read_tasks_or_logs
from hookscope.apps.study.tasks.tasks import read_tasks
from hookscope.core.options import Options
from hookscope.data import readers
from hookscope.data.reading import read_prompts
from hookscope.data.records import read_records

RETRIEVED = {
    "question": "Who runs the mill?",
    "answers": ["Ada Voss", "Voss"],
    "ctxs": [{"title": "Mill", "text": "Ada Voss runs it.", "score": 3}, {"title": "", "text": "The pond is cold."}],
}


def prompts_in(path):
    return [prompt.value for prompt in read_prompts(path, Options())]


def test_a_worked_solution_means_its_last_line(tmp_path):
    row = {"question": "What do 25 crates of 50 hold?", "answer": "25*50=<<25*50=1250>>1250 pears.\n#### 1,250"}
    (task,) = read_tasks(write_lines(tmp_path / "a.jsonl", [row]))
    assert task.grader == "number"
    assert task.outcome("They hold 1250 pears.") == "right" != task.outcome("25 crates")


@pytest.mark.parametrize(("suffix", "packer"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_retrieved_passages_in_a_compressed_file(tmp_path, suffix, packer):
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(packer.compress(json.dumps(RETRIEVED).encode()))
    (task,) = read_tasks(path)
    assert task.passages == ["Mill\nAda Voss runs it.", "The pond is cold."]
    assert task.outcome("Mrs Voss") == "right" != task.outcome("Ada")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(HookscopeError, match="Cannot unpack"):
        read_tasks(path)


def test_limits_count_after_unpacking(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 2 * readers.MAX_ROW, 1))
    with pytest.raises(HookscopeError, match="longer than the limit"):
        prompts_in(tmp_path / "a.txt.gz")


@pytest.mark.parametrize("column", [None, "answers.text"])
def test_squads_answers(column):
    row = {"question": "When?", "context": "In May.", "answers": {"text": ["May", "In May"], "answer_start": [3, 0]}}
    assert read_tasks([row], columns=Columns(answer=column))[0].answers == ["May", "In May"]


def test_several_candidates_are_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_text("Question,Best Answer,Correct Answers\nWhy?,So,So; Thus\n")
    with pytest.raises(HookscopeError, match="'Best Answer', 'Correct Answers'.*--answer-column"):
        read_tasks(tmp_path / "a.csv")
    assert read_tasks(tmp_path / "a.csv", columns=Columns(answer="best answer"))[0].answers == ["So"]


def test_the_command_takes_column_flags_and_says_what_it_used(cli, saved, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"input": "up", "output": "down"}, {"input": "in", "output": "out"}]))
    words = (
        "study",
        tmp_path / "a.json",
        "--model",
        saved,
        "--out",
        tmp_path / "run",
        "--no-report",
        "--max-new-tokens",
        0,
    )
    assert "Its columns are 'input', 'output'. Choose one with --prompt-column" in cli(*words, fails=True)
    said = cli(*words, "--prompt-column", "input", "--answer-column", "output")
    assert "prompt: 'input', context: none, answer: 'output'" in said and "general instruction" in said
    assert not (tmp_path / "run" / "report.html").exists()


@pytest.mark.parametrize(
    ("grader", "reply", "answer", "right"),
    [
        ("contains", "<think>Bern? No.</think>\n\nVienna", "Bern", False),
        ("number", "<think>The answer is 12. No.</think> 15", "15", True),
        ("choice", "<think>The answer is B. No.</think> D", "D", True),
        ("exact", "<think>Maybe Bern.\n</think>\n\nVienna", "Vienna", True),
        ("number", "2*4=8\n#### 8\n\nQuestion: And 3 more?\nAnswer: 8+3=11\n#### 11", "8", True),
        ("contains", "Bern\nQ: And of Austria?\nA: Vienna", "Vienna", False),
        ("contains", "It is in Bogota.", "Bogotá", True),
        ("contains", "Zürich", "zurich", True),
    ],
)
def test_a_reply_is_graded_on_its_first_answer(grader, reply, answer, right):
    assert (grade(reply, [answer], grader) == "right") == right


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.tsv", "prompt\tid\nA word, text, or song?\tred\nWhy?\tblue\n", ["A word, text, or song?", "Why?"]),
        ("a.csv", 'prompt,id\n"| text | b |\n|---|---|\n| 1 | 2 |",1\n', ["| text | b |\n|---|---|\n| 1 | 2 |"]),
        ("a.csv", "prompt\nup\nprompt\ndown\n", ["up", "prompt", "down"]),
    ],
)
def test_rows_that_look_like_a_header(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert prompts_in(tmp_path / name) == prompts


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_csv_writes_reads_back(tmp_path, delimiter, quoting):
    rng, pieces = random.Random(0), ["prompt", "text", "id", "sep=", "\r", "\r\n", *" ,;|\t\n\"'\\#é\u2028\ufeff"]
    path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
    for _ in range(300):
        header = rng.sample(["prompt", *["id", "a, b", "note"][: rng.randint(delimiter not in ",\t", 3)]], k=1)
        header = list(dict.fromkeys([*header, "prompt", *["id"][: delimiter not in ",\t"]]))
        rows = [["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in header] for _ in range(4)] + [header]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        written = [
            [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in row] for row in rows if "".join(row).strip()
        ]
        with path.open(encoding="utf-8") as file:
            unquoted = [row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if "".join(row).strip()]
        fits_both = len(header) > 1 and len(unquoted) > 1 + len(written) and {*map(len, unquoted)} == {len(header)}
        records = read_records(path, ["prompt"], quoting="csv" if fits_both else None)
        assert [list(record.values()) for _, record in records] == written


UNQUOTED = 'question\tanswer\n"Who is it?\tAda\nWhere?\tBern\nIs it 5"\tyes\nWhen?\tMay\n'


@pytest.mark.parametrize("command", ["study", "attribute"])
def test_the_commands_for_questions_take_quoting(cli, saved, tmp_path, command):
    (path := tmp_path / "a.tsv").write_text(UNQUOTED.replace("\n", "\tSo.\n").replace("So.", "context", 1))
    words = command, path, "--model", saved, "--out", tmp_path / "run", "--max-new-tokens"
    words += (0, "--no-report") if command == "study" else (2, "--explain", "answer")
    assert "--quoting none" in cli(*words, fails=True)
    cli(*words, "--quoting", "none")
    table = pd.read_csv(tmp_path / "run" / ("answers.csv" if command == "study" else "attribution.csv"))
    assert table.task.nunique() == len(pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE)) == 4


@pytest.mark.parametrize("read", [read_tasks, lambda path: read_tasks_or_logs(path, None, Columns())])
def test_a_question_file_is_held_only_up_to_a_limit(tmp_path, monkeypatch, read):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"question": "Why?"}\n' * 100))
    assert len(read(path)) == 100
    monkeypatch.setattr("hookscope.apps.study.tasks.tasks.MAX_QUESTIONS", 50_000)
    with pytest.raises(HookscopeError, match=r"line \d\d: .*limit of 50,000 bytes"):
        read(path)


def test_half_an_emoji_in_a_task(tmp_path):
    rows = [{"question": "Why \ud83d", "ctxs": [{"text": "So \ud83d"}], "answers": '["\\ude00 A"]'}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (task,) = read_tasks(tmp_path / "a.json")
    assert (task.prompt, task.context, task.answers) == ("Why \ufffd", "So \ufffd", ["\ufffd A"])
