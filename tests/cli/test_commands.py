import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import EXACT, alone, chat_ids, read_csv, worst

import hookscope

EXAMPLE = Path(__file__).parents[2] / "examples" / "reviews.csv"


def test_capture_and_inspect(cli, model, tokenizer, saved, tmp_path):
    summary = cli("capture", EXAMPLE, "--model", saved, "--out", tmp_path, "--chat", "--layers", "-1,0-1", "--limit", 5)
    assert all(part in summary for part in ("resid: [5, 3, 32], layers 0-1,3", "block-wise", "Size", "Peak memory"))
    acts, rows = hookscope.load(tmp_path), read_csv(EXAMPLE)[:5]
    assert all(given.items() <= stored.items() for given, stored in zip(rows, acts.rows))
    expected = alone(model, [chat_ids(tokenizer, row["prompt"]) for row in rows])
    assert worst(acts.tensor(), expected[:, [0, 1, 3]]) < EXACT
    assert json.loads(cli("inspect", tmp_path, "--json")) == acts.manifest


def test_a_span_column(cli, saved, tmp_path):
    cli("capture", EXAMPLE, "--model", saved, "--out", tmp_path, "--tokens", "span", "--span-column", "subject")
    assert hookscope.load(tmp_path).offsets.diff().tolist() == [len(row["subject"]) for row in read_csv(EXAMPLE)]


def test_standard_input_and_a_quiet_standard_error(saved, tmp_path):
    command = [
        sys.executable,
        "-m",
        "hookscope",
        "capture",
        "-",
        "--model",
        saved,
        "--out",
        tmp_path,
        "--stream-weights",
    ]
    done = subprocess.run(command, input="one\ntwo\n", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [row["prompt"] for row in hookscope.load(tmp_path).rows] == ["one", "two"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.txt"], "Cannot read missing.txt"),
        ([EXAMPLE, "--text-column", "review"], "'prompt', 'mood', 'subject'"),
        ([EXAMPLE, "--max-length", "25"], "line 4: the prompt has 27 tokens"),
    ],
)
def test_errors_are_one_line(cli, saved, tmp_path, words, message):
    error = cli("capture", *words, "--model", saved, "--out", tmp_path / "run", fails=True)
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hookscope", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "hookscope.cli" in imported and not imported & {"torch", "transformers", "numpy", "umap", "plotly"}
