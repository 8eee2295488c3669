import csv
import gzip
import io
import json
import random
import re
import zipfile

import fsspec
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import hookscope
from hookscope import HookscopeError
from hookscope.apps.study.tasks.tasks import read_tasks
from hookscope.core.options import Options
from hookscope.data import readers
from hookscope.data.reading import read_prompts
from hookscope.data.records import read_records

CLEAN = [{"prompt": "Café, 1", "id": "007"}, {"prompt": "NA", "id": "null"}]
TABLE = 'prompt,id\n"Café, 1",007\nNA,null\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


@pytest.fixture
def read(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [prompt.record for prompt in read_prompts(tmp_path / name, Options(**options))]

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


def records_of(table):
    return table.to_dict("records")


def test_half_an_emoji_becomes_the_replacement_character(read):
    rng, pieces = random.Random(0), ["\ud83d", "\ude00", "😀", "\\", "ud83d", "é", '"']

    def text():
        return "x" + "".join(rng.choices(pieces, k=4))

    rows = [{"prompt": text(), text(): {"deep": [1, text(), {text(): text()}]}} for _ in range(200)]
    written = json.dumps(rows)  # Python's parser joins the pairs, and leaves the halves
    expected = json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(json.loads(written), ensure_ascii=False)))
    assert read("a.json", written) == read("a.jsonl", "\n".join(map(json.dumps, rows))) == expected


def test_half_an_emoji_in_a_cell(read):
    cell = '"[{""role"": ""user"", ""content"": ""cut \\uD83D""}]"'
    assert [row["prompt"] for row in read("a.csv", f"m,n\n{cell},1", prompt_template="{m.0.content}")] == ["cut \ufffd"]
    assert read("a.xlsx", workbook([["prompt"], ["_xD83D__xDE00_ cut _xD83D_"]])) == [{"prompt": "😀 cut \ufffd"}]


def test_half_an_emoji_in_a_calls_arguments(model, tokenizer):
    def ids(text):
        call = {"function": {"name": "f", "arguments": json.dumps({"q": text})}}
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return hookscope.extract(model, [chat], tokenizer=tokenizer, tokens="all").token_ids.tolist()

    assert ids("cut \ud83d") == ids("cut \ufffd")


def test_half_an_emoji_reaches_the_model_and_the_run(model, tokenizer, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "cut \ud83d"}))
    acts = hookscope.extract(model, path, tokenizer=tokenizer, tokens="all", out=tmp_path / "run")
    assert acts.token_ids.tolist() == tokenizer.encode("cut \ufffd") and acts.rows[0]["prompt"] == "cut \ufffd"


@pytest.mark.parametrize(
    "text",
    [
        'prompt\tid\nfirst\t0\n"Go\t1\nnow\t2\nplease"\t3\n',
        'id\tprompt\n0\tfirst\n1\t"Go\n\n3\tplease"',
        'prompt\tid\n"first"\t0\n"Go\t1\nplease"\t3\n',
    ],
)
def test_quotes_that_may_join_whole_rows_are_refused(read, text):
    with pytest.raises(HookscopeError, match="line 3: a quoted cell runs on to line [45].*--quoting none"):
        read("a.tsv", text)
    for quoting, rule in ("none", csv.QUOTE_NONE), ("csv", csv.QUOTE_MINIMAL):
        expected = records_of(pd.read_csv(io.StringIO(text), sep="\t", quoting=rule, dtype=str))
        assert read("a.tsv", text, quoting=quoting) == expected


@pytest.mark.parametrize("broken", ['"Hello," she said', '"open', 'a 5" nail', "Well, no"])
@pytest.mark.parametrize("comes_first", [False, True])
def test_a_quoted_line_break_beside_broken_quoting_is_refused(read, broken, comes_first):
    lines = [broken, '"two', 'lines"'] if comes_first else ['"two', 'lines"', broken]
    places = "line 3: .* line 4, but line 2 breaks" if comes_first else "line 2: .* line 3, but line 4 breaks"
    text = "\n".join(["prompt", *lines])
    with pytest.raises(HookscopeError, match=f"{places}.*--quoting none"):
        read("a.csv", text)
    assert [row["prompt"] for row in read("a.csv", text, quoting="none")] == lines


def test_quoting_chooses_for_any_table(read):
    assert read("a.csv", 'prompt\n"a\nb"\nWell, no', quoting="csv") == [{"prompt": "a\nb"}, {"prompt": "Well, no"}]
    assert read("a.csv", 'prompt,id\n"Hi" I said,1', quoting="none") == [{"prompt": '"Hi" I said', "id": "1"}]
    with pytest.raises(HookscopeError, match="line 2 is not valid CSV.*--quoting none"):
        read("a.csv", 'prompt,id\n"Hi" I said,1')
    with pytest.raises(HookscopeError, match="quoting= are for files"):
        list(read_prompts(["a"], Options(quoting="none")))


def test_a_table_that_only_one_reading_fits_is_read(read):
    code = pd.DataFrame({"id": ["1", "2"], "prompt": ["def f():\n\treturn 1", "two\nlines"]})
    assert read("a.tsv", code.to_csv(sep="\t", index=False)) == records_of(code)
    texts = ['"Go', 'please"', '"Hello," she said']
    assert [row["prompt"] for row in read("a.tsv", "prompt\tid\n" + "".join(f"{one}\t1\n" for one in texts))] == texts


def workbook(rows, merged=(), changes=()):
    """The bytes of an xlsx file, with each of `changes` made in its XML."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(changed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            xml = old.read(name).decode()
            for pattern, replacement in changes:
                xml = re.sub(pattern, replacement, xml)
            new.writestr(name, xml)
    return changed.getvalue()


def test_a_merged_label_is_in_each_of_its_rows(read):
    table = pd.DataFrame({"label": [*"aaabb"], "part": [*"xxyyy"], "prompt": [*"vwxyz"]})
    table.set_index(["label", "part", "prompt"]).assign(n="1").to_excel(file := io.BytesIO(), merge_cells=True)
    assert len(openpyxl.load_workbook(file).active.merged_cells.ranges) == 4
    assert read("a.xlsx", file.getvalue()) == records_of(table.assign(n="1"))


def test_merged_titles_headers_and_tall_rows_add_no_rows(read):
    rows = [["Title"], ["prompt", "label"], [], ["a", "x"], [], ["b", "y"], ["c"], ["d"]]
    found = read("a.xlsx", workbook(rows, ["A1:B1", "A2:A3", "B2:B3", "A4:A5", "B4:B5", "B6:B7"]))
    assert [tuple(row.values()) for row in found] == [("a", "x"), ("b", "y"), ("c", "y"), ("d", "")]


def with_formula(stored, kind="", recalculates=True):
    changes = [(r'<c r="B3">(<f>.*?</f>).*?</c>', rf'<c r="B3"{kind}>\1{stored}</c>')]
    changes += [] if recalculates else [('fullCalcOnLoad="1"', "")]
    return workbook([["prompt", "label"], ["a", 1], ["b", "=B2-1"]], changes=changes)


@pytest.mark.parametrize(("stored", "recalculates"), [("<v/>", True), ("", False), ("<v>0</v>", True)])
def test_a_formula_without_a_value_is_refused_with_its_cell(read, stored, recalculates):
    with pytest.raises(HookscopeError, match="without stored values.* cell B3"):
        read("a.xlsx", with_formula(stored, recalculates=recalculates))


@pytest.mark.parametrize(("value", "kind"), [("0", ""), ("", ' t="str"'), ("yes", ' t="str"')])
def test_a_formula_gives_its_stored_value(read, value, kind):
    assert read("a.xlsx", with_formula(f"<v>{value}</v>", kind, False))[1] == {"prompt": "b", "label": value}


def test_a_query_is_no_part_of_the_suffix(read, tmp_path):
    memory, packed = fsspec.filesystem("memory"), gzip.compress(LINES.encode())
    for query in "download=true", "name=b/c.csv&v=1.5":
        memory.pipe(url := f"memory://{tmp_path.name}/train.jsonl.gz?{query}", packed)
        assert [prompt.record for prompt in read_prompts(url, Options())] == CLEAN
    memory.pipe(url, packed[:-9])
    with pytest.raises(HookscopeError, match="Cannot unpack"):
        list(read_prompts(url, Options()))
    memory.pipe(url := f"memory://{tmp_path.name}/why.not?.csv", TABLE.encode())
    assert [prompt.record for prompt in read_prompts(url, Options())] == CLEAN


def as_bytes(write, rows):
    write(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), compression="zstd")
    return file.getvalue()


HALF = "a" * (readers.MAX_ROW // 2 + 1)
CHATS = [{"messages": [{"role": "user", "content": text}] * 2} for text in ("a", HALF)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", lambda: json.dumps(CHATS)),
        ("a.json.gz", lambda: gzip.compress(json.dumps({"prompt": ["a", HALF * 2]}).encode(), 1)),
        ("a.csv", lambda: f'prompt,id\n"{HALF}\n","{HALF}"'),
        ("a.parquet", lambda: as_bytes(pyarrow.parquet.write_table, CHATS)),
        ("a.arrow", lambda: as_bytes(pyarrow.feather.write_feather, CHATS)),
        ("a.xlsx", lambda: workbook([["prompt", "id"], ["LONG", "LONG"]], changes=[("LONG", HALF)])),
    ],
)
def test_a_row_has_one_limit_in_every_format(read, name, content):
    with pytest.raises(HookscopeError, match="(row|line) 2 .*longer than the limit of 8,388,608"):
        read(name, content())


MANY = [{"prompt": "a"}] * 40
ONE_LONG = [*MANY, {"prompt": "a" * 20_000}]


@pytest.mark.parametrize(
    ("name", "content", "limit", "message"),
    [
        ("a.json", json.dumps(MANY * 200), "readers.MAX_JSON_MARKS", "10,000 commas and opening brackets"),
        ("a.json.gz", gzip.compress(json.dumps(ONE_LONG).encode()), "readers.MAX_JSON", "10,000 characters"),
        ("a.xlsx", workbook([["prompt"], ["a" * 20_000]]), "sheets.MAX_XLSX", "limit for xlsx is 10,000"),
        ("a.parquet", as_bytes(pyarrow.parquet.write_table, ONE_LONG), "arrow.MAX_ARROW_ROW", "row 41 unpacks"),
        ("b.parquet", as_bytes(pyarrow.parquet.write_table, ONE_LONG[-1:]), "arrow.MAX_ARROW_ROW", "rows 1 to 1"),
        ("a.arrow", as_bytes(pyarrow.feather.write_feather, ONE_LONG), "arrow.MAX_ARROW_ROW", "row 41 unpacks"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_unpacks_to_too_much_is_refused(read, monkeypatch, name, content, limit, message):
    assert read(name, content)[-1]["prompt"].startswith("a")
    monkeypatch.setattr(f"hookscope.data.{limit}", 10_000)
    with pytest.raises(HookscopeError, match=message):
        read(name, content)


def test_running_out_of_memory_names_the_file(read, monkeypatch):
    def exhausted(*_, **__):
        raise pyarrow.ArrowMemoryError("malloc failed")

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", exhausted)
    with pytest.raises(HookscopeError, match="a.parquet unpacks to more than fits into memory"):
        read("a.parquet", as_bytes(pyarrow.parquet.write_table, MANY))
