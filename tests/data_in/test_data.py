"""Data as people hold it gives the rows that it means."""

import bz2
import csv
import json
import sys
from pathlib import Path

import datasets
import fsspec
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import feather
from support import EXACT, alone, chat_ids, logprobs_of, said, worst, write_lines

import hookscope
from hookscope import HookscopeError
from hookscope.core.options import Options
from hookscope.data import readers
from hookscope.data.reading import read_prompts
from hookscope.model.loading import ModelSource

TEXTS = [f'Café {n}, "quoted"\nand more' for n in range(12)]
ROWS = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(TEXTS)]
PAIRS = [
    {"question": f"Is {n} odd?", "pair": {"good": f"yes {n}", "bad": "no {question}"}, "choices": ["A", "B"]}
    for n in range(3)
]


def read(data, **options):
    return [(prompt.value, prompt.record) for prompt in read_prompts(data, Options(**options))]


def texts(data, **options):
    return [value for value, _ in read(data, **options)]


def parts(folder, suffix, write):
    for n, row in enumerate(ROWS):
        write(pd.DataFrame([row]), folder / f"part-{n}{suffix}")
    (folder / "README.md").write_text("About")
    (folder / "_SUCCESS").touch()
    return folder


def as_jsonl(frame, path):
    frame.to_json(path, orient="records", lines=True)


def packed(folder):
    with pa.output_stream(folder / "rows.jsonl.zst") as file:
        file.write(write_lines(folder / "plain", ROWS).read_bytes())
    return folder / "rows.jsonl.zst"


def in_memory_url(folder, name):
    fsspec.filesystem("memory").put(
        str(parts(folder, ".parquet", pd.DataFrame.to_parquet)), f"/{folder.name}", recursive=True
    )
    return f"memory://{folder.name}{name}"


def after(write, path):
    write(path)
    return path


HOLDERS = {
    "dicts": lambda _: ROWS,
    "columns": lambda _: pd.DataFrame(ROWS).to_dict("list"),
    "DataFrame": lambda _: pd.DataFrame(ROWS, index=range(12, 0, -1)),
    "Arrow table": lambda _: pa.Table.from_pylist(ROWS),
    "Dataset": lambda _: datasets.Dataset.from_list(ROWS),
    "IterableDataset": lambda _: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
    "string": lambda folder: str(write_lines(folder / "rows.jsonl", ROWS)),
    "Parquet parts": lambda folder: parts(folder, ".parquet", pd.DataFrame.to_parquet),
    "JSONL parts": lambda folder: parts(folder, ".jsonl.gz", as_jsonl),
    "glob": lambda folder: parts(folder, ".jsonl", as_jsonl) / "part-*",
    "save_to_disk": lambda folder: after(
        lambda path: datasets.Dataset.from_list(ROWS).save_to_disk(path, num_shards=3), folder
    ),
    "feather": lambda folder: after(lambda path: feather.write_feather(pd.DataFrame(ROWS), path), folder / "a.arrow"),
    "xlsx": lambda folder: after(
        lambda path: pd.DataFrame(ROWS).to_excel(path, index=False, startrow=2), folder / "a.xlsx"
    ),
    "zst": packed,
    "bz2": lambda folder: after(
        lambda path: path.write_bytes(bz2.compress(json.dumps(ROWS).encode())), folder / "a[1].json.bz2"
    ),
    "URL of a folder": lambda folder: in_memory_url(folder, ""),
    "URL of a glob": lambda folder: in_memory_url(folder, "/*.parquet"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_gives_the_same_rows(holder, tmp_path):
    assert read(HOLDERS[holder](tmp_path)) == list(zip(TEXTS, ROWS))


def test_every_call_takes_a_table(model, tokenizer, tmp_path):
    data = pd.DataFrame(
        {"q": ["One?", "Two?", "Three?"], "a": [" x", " y", " z"], "b": [1, 2, 3], "s": ["ne", "wo", "ee"]}
    )
    asked, ids = {"tokenizer": tokenizer, "text_column": "q", "limit": 2}, [tokenizer.encode(q) for q in data.q[:2]]
    acts = hookscope.extract(model, data, tokens="span-last", span_column="s", **asked)
    assert worst(acts.tensor(), alone(model, [one[:-1] for one in ids])) < EXACT and acts.frame().b.tolist() == [1, 2]

    def logprob(n, answer):
        return logprobs_of(model, ids[n], tokenizer.encode(answer, add_special_tokens=False)).sum()

    scores = hookscope.score(model, data, answer_column="a", against_column="b", **asked)
    assert scores.difference == pytest.approx(
        [logprob(n, data.a[n]) - logprob(n, str(data.b[n])) for n in (0, 1)], abs=1e-3
    )
    assert [one.ids for one in hookscope.generate(model, data, 3, **asked)] == [
        one.ids for one in hookscope.generate(model, ids, 3)
    ]
    grads = hookscope.gradients(model, data, answer_column="a", **asked)
    assert torch.equal(grads.tensor(), hookscope.gradients(model, data.q[:2], data.a[:2], tokenizer=tokenizer).tensor())
    tasks = datasets.Dataset.from_dict(
        {"question": list(data.q), "context": ["A.", "B.", "C."], "answer": list(data.b)}
    )
    study = hookscope.run_study(model, tasks, tokenizer=tokenizer, out=tmp_path, max_new_tokens=0, report=False)
    assert sorted(set(study.answers.expected)) == ["1", "2", "3"]


def test_contrast_pairs_go_from_a_dataset_to_a_run(model, tokenizer, tmp_path):
    templates = {"yes": "{question} Yes", "no": [said("user", "{question} {choices.1}")]}
    hookscope.extract(
        model, datasets.Dataset.from_list(PAIRS), tokenizer=tokenizer, prompt_template=templates, out=tmp_path
    )
    acts = hookscope.load(tmp_path)
    ids = [
        one
        for row in PAIRS
        for one in (tokenizer.encode(f"{row['question']} Yes"), chat_ids(tokenizer, f"{row['question']} B"))
    ]
    assert worst(acts.tensor(), alone(model, ids)) < EXACT
    assert [(row["item"], row["variant"]) for row in acts.rows] == [(n, name) for n in range(3) for name in templates]
    assert hookscope.drift(acts.select(variant="yes"), acts.select(variant="no"), on="item").n[0] == 3


def test_columns_as_variants(tmp_path, cli, saved):
    expected = [text for row in PAIRS for text in row["pair"].values()]
    path = write_lines(tmp_path / "pairs.jsonl", [row | {"item": "mine"} for row in PAIRS])
    cli(
        "capture",
        path,
        "--model",
        saved,
        "--out",
        tmp_path / "run",
        "--text-column",
        "pair.good",
        "--text-column",
        "pair.bad",
    )
    rows = hookscope.load(tmp_path / "run").rows
    assert [row["hookscope_tokens"] - 1 for row in rows] == list(map(len, expected))
    assert (rows[3]["variant"], rows[3]["item"], rows[3]["input_item"]) == ("pair.bad", 1, "mine")
    (tmp_path / "lists.json").write_text(json.dumps({"good": expected[::2], "bad": expected[1::2]}))
    assert texts(tmp_path / "lists.json", text_column=["good", "bad"]) == expected
    cli(
        "capture",
        path,
        "--model",
        saved,
        "--out",
        tmp_path / "two",
        "--prompt-template",
        "a={question}",
        "--prompt-template",
        r"b=x\n{pair.bad}",
    )
    assert [row["prompt"] for row in hookscope.load(tmp_path / "two").rows[:2]] == ["Is 0 odd?", "x\nno {question}"]


def test_braces_that_are_no_field_stay():
    assert texts(PAIRS[:1], prompt_template='{{question}} {"k": {"q": "{question}"}}') == [
        '{question} {"k": {"q": "Is 0 odd?"}}'
    ]


@pytest.mark.parametrize(
    "data, options, message",
    [
        (PAIRS, {"prompt_template": "{questoin}"}, "Row 0: in the template, {questoin} is no column"),
        (PAIRS, {"prompt_template": "{choices.2}"}, "{choices.2} is no column"),
        (PAIRS, {"prompt_template": "question"}, "names no column"),
        (pd.DataFrame({"q": ["a", None]}), {"prompt_template": "{q}?"}, "Row 1: the template needs 'q'"),
        (pd.DataFrame({"text": ["a", None]}), {}, "Row 1: the prompt is empty"),
        (pd.DataFrame({"statement": ["a"]}), {}, "Row 0 has no column 'prompt'.*'statement'"),
        (["a"], {"text_column": "q"}, "has no columns"),
        (PAIRS, {"text_column": "pair.ugly"}, "no column 'pair.ugly'"),
        ({"text": ["a", "b"], "n": [1]}, {}, "differ in length"),
        (
            datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS)),
            {},
            "splits",
        ),
        (Path("no-such-file.csv"), {}, "No such file"),
        ([[5, 6, 7, 8], [5, 6, 0, 0]], {}, "Row 1: all rows of ids have one length"),
        ([[0, 0, 7, 8], [5, 6, 7, 8]], {}, "Row 0: all rows of ids have one length"),
    ],
)
def test_bad_data_is_refused_before_the_weights_load(data, options, message, saved, monkeypatch):
    monkeypatch.setattr(ModelSource, "stack", property(lambda _: pytest.fail("the weights were loaded")))
    with pytest.raises(HookscopeError, match=message):
        hookscope.extract(saved, data, **options)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("holder", [lambda batch: batch, dict, lambda batch: datasets.Dataset.from_dict(dict(batch))])
@pytest.mark.parametrize("tensors", [None, "pt"])
def test_a_tokenizers_mask_counts(model, tokenizer, side, holder, tensors):
    batch = tokenizer(words := ["a", "bcde"], padding=True, padding_side=side, return_tensors=tensors)
    assert (
        worst(hookscope.extract(model, holder(batch)).tensor(), alone(model, list(map(tokenizer.encode, words))))
        < EXACT
    )


def test_a_bare_string_is_a_prompt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("x")
    for text in "rows.csv", "notes", "*.csv", "https://example.org is a site", "~nobody/a.csv", "a" * 5000 + ".txt":
        assert texts(text) == [text]


def test_splits_are_named(tmp_path):
    for split in "train", "test":
        write_lines(tmp_path / f"{split}-00000.jsonl", [{"text": split}])
    for where in tmp_path, tmp_path / "*.jsonl":
        with pytest.raises(HookscopeError, match="splits 'test', 'train'"):
            read(where)
    assert texts(tmp_path / "train-*") == ["train"]


def test_a_conversation_in_a_table_keeps_its_system_message_and_tools(model, tokenizer):
    called = said("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": {"a": 1}}}])
    rows = [
        {"messages": [said("user", "Hi"), called], "system": "Be brief."},
        {"messages": [said("user", "Ho")], "system": None},
    ]
    expected = hookscope.extract(model, rows, tokenizer=tokenizer, tokens="all").token_ids
    assert "Be brief." in tokenizer.decode(expected)
    for data in datasets.Dataset.from_list(rows), datasets.Dataset.from_list(rows).to_pandas():
        assert torch.equal(hookscope.extract(model, data, tokenizer=tokenizer, tokens="all").token_ids, expected)


@pytest.mark.parametrize(
    "name, lines",
    [
        ("a.tsv", ['"Stop," she said', "plain", '"Hello"']),
        ("a.tsv", ['"open', "plain", 'a 5" nail']),
        ("a.tsv", ['a 5" nail', '"Hello"']),
        ("a.csv", ["Well,", "Well, no", '"Hello"']),
    ],
)
def test_a_table_without_quoting_has_a_row_a_line(name, lines, tmp_path):
    more = "\tx" * name.endswith("tsv")
    (tmp_path / name).write_text("".join(f"{line}{more}\n" for line in ["text", *lines]))
    assert texts(tmp_path / name) == lines


@pytest.mark.parametrize("delimiter, more", [("\t", ["x"]), (",", [])])
def test_a_table_with_quoting_keeps_it(delimiter, more, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([text, *more] for text in ["text", *TEXTS])
    assert texts(tmp_path / "a.csv") == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(encoding, tmp_path):
    pd.DataFrame(ROWS).to_csv(path := tmp_path / "a.csv", index=False, encoding=encoding)
    with pytest.raises(HookscopeError, match="--encoding"):
        read(path)
    assert texts(path, encoding=encoding) == TEXTS


def test_a_json_over_the_limit_is_refused_unread(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    monkeypatch.setattr(readers, "MAX_JSON", 100)
    monkeypatch.setattr(readers, "_lines", lambda *_: pytest.fail("it was read"))
    with pytest.raises(HookscopeError, match="JSON's limit"):
        read(tmp_path / "a.json")


def test_a_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(HookscopeError, match=r"hookscope\[datasets\]"):
        hookscope.extract(model, [[5]]).to_dataset()


@pytest.mark.parametrize("name", ["my_eval_{}.jsonl", "eval/{}.jsonl"])
def test_a_word_that_all_parts_share_hides_no_split(name, tmp_path):
    (tmp_path / "eval").mkdir()
    for split in "train", "test":
        write_lines(tmp_path / name.format(split), ROWS)
    with pytest.raises(HookscopeError, match="splits 'test', 'train'"):
        read(tmp_path)


def test_what_save_to_disk_lists_counts(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.save_to_disk(tmp_path / "a", num_shards=2)
    data.select([0]).save_to_disk(tmp_path / "a")
    assert texts(tmp_path / "a") == TEXTS[:1]
    datasets.DatasetDict(train=data, unsupervised=data).save_to_disk(tmp_path / "b")
    with pytest.raises(HookscopeError, match="splits 'train', 'unsupervised'"):
        read(tmp_path / "b")
    assert texts(tmp_path / "b" / "train") == texts(data.with_format("pandas")) == TEXTS


def test_no_part_and_no_column_of_a_folder_is_lost(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "hive", partition_cols=["label"])
    assert dict(read(tmp_path / "hive")) == dict(zip(TEXTS, ROWS))
    (folder := tmp_path / "my parts").mkdir()
    for name in "cache-hits.jsonl", "license-qa.jsonl", "part-00000":
        write_lines(folder / name, [{"text": name}])
    assert texts(folder, format="jsonl") == ["cache-hits.jsonl", "license-qa.jsonl", "part-00000"]
    assert texts(f"file://{folder}/cache-hits.jsonl") == ["cache-hits.jsonl"]


def test_a_mask_counts_for_ids_in_any_column(model):
    assert texts([{"ids": [5, 6, 0], "attention_mask": [1, 1, 0]}], text_column="ids") == [[5, 6]]
    with pytest.raises(HookscopeError, match="several pads"):
        hookscope.extract(model, [{"input_ids": [5, 0, 0], "attention_mask": None}])
    assert worst(hookscope.extract(model, [[1, 1, 5, 6]]).tensor(), alone(model, [[1, 1, 5, 6]])) < EXACT


def test_templates_on_numbers_and_on_a_column_called_prompt():
    assert texts({"a": [1, 2], "b": range(2)}, prompt_template="{a}+{b}=") == ["1+0=", "2+1="]
    assert read(["hi"], prompt_template="{prompt}!") == [("hi!", {"input_prompt": "hi", "prompt": "hi!"})]
    for field in "{2nd}", "{why?}", "{a:>5}":
        with pytest.raises(HookscopeError, match="is no column"):
            read([{"a": 1}], prompt_template="{a} " + field)


def test_a_quoted_header_keeps_its_quoting(tmp_path):
    (tmp_path / "a.tsv").write_text('"text"\t"n"\n"a, b"\t1\n5" nail\t2\n')
    assert texts(tmp_path / "a.tsv") == ["a, b", '5" nail']


def test_formulas_without_values_are_refused(tmp_path):
    pd.DataFrame({"text": ["a", "=1+1", "b"]}).to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(HookscopeError, match="row 3 has formulas"):
        read(tmp_path / "a.xlsx")


def test_a_conversation_in_a_tables_cell_under_any_name(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    pd.DataFrame({"chosen": [json.dumps(chat), "[1] is text"]}).to_csv(tmp_path / "in.csv", index=False)
    found = read_prompts(tmp_path / "in.csv", Options(text_column="chosen"))
    assert [prompt.value for prompt in found] == [chat, "[1] is text"]
