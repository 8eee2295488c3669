import csv
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from hookscope import HookscopeError
from hookscope.core.options import Options
from hookscope.tasks.tasks import read_tasks
from hookscope.text import readers
from hookscope.text.reading import read_prompts
from hookscope.text.records import read_records

CLEAN = [{"prompt": "Café, 1", "id": "007"}, {"prompt": "NA", "id": "null"}]
TABLE = 'prompt,id\n"Café, 1",007\nNA,null\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


@pytest.fixture
def read(tmp_path):
    def run(name, content, column=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [prompt.record for prompt in read_prompts(tmp_path / name, Options(text_column=column))]

    return run


@pytest.mark.parametrize(
    "saved_as",
    [str, "\ufeff{}".format, "\n\n{}\n\n".format, str.rstrip, lambda text: text.replace("\n", "\r\n")],
    ids=["clean", "mark", "empty lines", "no last break", "CRLF"],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", TABLE),
        ("a.CSV", TABLE.replace("prompt", " Prompt ")),
        ("a.csv", "prompt;id\nCafé, 1;007\n;\nNA;null\n"),
        ("a.csv", "My prompts,\n,\n" + TABLE),
        ("a.csv", "sep=,\n" + TABLE),
        ("a.csv", TABLE.replace("\n", ",,\n")),
        ("a.csv", 'prompt, id\n"Café, 1", 007\nNA, null\n'),
        ("a.tsv", "prompt\tid\nCafé, 1\t007\nNA\tnull\n"),
        ("a.jsonl", LINES),
        ("a.json", json.dumps(CLEAN, indent=1)),
        ("a.json", "// mine\n[" + LINES.replace("}", ",},") + "]"),
        ("a.json", json.dumps({"rows": CLEAN})),
        ("piped", TABLE),
        ("piped", LINES),
    ],
)
def test_files_as_people_save_them(read, tmp_path, name, text, saved_as):
    assert read(name, saved_as(text)) == CLEAN
    assert [(task.prompt, task.columns["id"]) for task in read_tasks(tmp_path / name)] == [
        ("Café, 1", "007"),
        ("NA", "null"),
    ]


def test_plain_text_keeps_its_spaces(read):
    assert [row["prompt"] for row in read("a.txt", "\ufeff a \r\n\r\n007\r\nb\u2028c")] == [" a ", "007", "b\u2028c"]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_table_that_csv_writes_comes_back(tmp_path, delimiter):
    rng = random.Random(0)
    rows = [{name: "x" + "".join(rng.choices("a ,;\t\n\"'é\\", k=8)) for name in ("id", "prompt")} for _ in range(200)]
    rows.append({"id": "long", "prompt": "word " * 200_000})
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([rows[0].keys(), *(row.values() for row in rows)])
    assert [record for _, record in read_records(tmp_path / "a.csv", ["prompt"])] == rows


def test_parquet_with_messages(tmp_path):
    rows = [{"messages": [{"role": "user", "content": f"Hi {n}"}], "n": n} for n in range(100)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = [(one.value, one.place, one.record, one.span) for one in read_prompts(tmp_path / "a.parquet", Options())]
    assert [(prompt, record) for prompt, _, record, _ in found] == [(row["messages"], row) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TABLE.encode("cp1252"), "not UTF-8"),
        ("a.csv", TABLE.encode("utf-16"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "question,id\na,1\n", "Its columns are 'question', 'id'"),
        ("a.csv", "prompt,id\na, b,1\n", "line 2 has 3 cells"),
        ("a.csv", 'prompt,id\n"a,1\nb,2\n', "line 2 is not valid CSV"),
        ("a.csv", "prompt,prompt\na,b\n", "twice"),
        ("a.csv", "prompt,text\na,b\n", "Choose one with --text-column"),
        ("a.csv", "prompt\n", "has no rows"),
        ("a.jsonl", LINES + '{"prompt": "cut', "line 3 is not valid JSON"),
        ("a.jsonl", LINES + '{"id": 1}', "line 3 has no column 'prompt'"),
        ("a.jsonl", r'{"prompt": "C:\Users"}', "not a JSON escape"),
        ("a.json", "[" * 100_000, "nests deeper"),
        ("a.txt", "a" * (readers.MAX_ROW + 2), "longer than the limit"),
        ("a.parquet", "prompt\na\n", "cannot be read as Parquet"),
        ("a.xlsx", "PK", "cannot be read as xlsx"),
        ("a.doc", "PK", "Cannot tell how to read"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_what_is_ambiguous_or_too_large_is_named(read, name, content, message):
    with pytest.raises(HookscopeError, match=message):
        read(name, content)
