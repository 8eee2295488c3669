"""The manual's examples, run as a reader would run them, but on a tiny model."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from huggingface_hub import constants
from support import real_tokenizer, tiny
from transformers import AutoModelForCausalLM

import hookscope

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|openai-community|EleutherAI|Qwen)/([\w.-]+)")
# Their commands repeat measurements, on real models and on data that is not in the repository.
MEASUREMENTS = ("benchmarks.md", "findings.md")
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in MEASUREMENTS and re.search("^(```python|hookscope )", page.read_text("utf-8"), re.MULTILINE)
]
SHORTER = {"study": ["--limit", "3", "--max-new-tokens", "2"], "attribute": ["--max-new-tokens", "4"]}


def run_commands(block, cli, monkeypatch):
    """Run each line that starts `hookscope` or a recipe. One with a placeholder in capitals is only a pattern."""
    for line in re.findall("^(?:hookscope |python (?=recipes/auto))(.*)", block.replace("\\\n", " "), re.MULTILINE):
        words = shlex.split(line, comments=True)
        if words[0].startswith("recipes/"):
            monkeypatch.setattr("sys.argv", words)
            runpy.run_path(str(ROOT / words[0]))
        elif not any(re.fullmatch(r"[A-Z]{3,}(\.\w+)?", word) for word in words):
            cli(*words, *SHORTER.get(words[0], []))


@pytest.mark.filterwarnings("ignore::hookscope.HookscopeWarning")  # a random model gives odd replies
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tokenizer, cli, capsys, tmp_path, monkeypatch):
    """In order, in one namespace and one folder. Each name on the hub becomes a folder with a tiny model."""

    def tiny_folder(name):
        if not (folder := tmp_path / "hub" / name).exists():
            tiny(num_hidden_layers=4, max_position_embeddings=8192).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return folder.as_posix()

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples").parent)
    text = page.read_text("utf-8")
    names = {"model": AutoModelForCausalLM.from_pretrained(tiny_folder("model")), "tokenizer": tokenizer}
    for block in BLOCK.finditer(text):
        source = HUB_NAME.sub(lambda name: tiny_folder(name[1]), block[2])
        source = re.sub(r"(layers?\W+|range\(|\[)15\b", r"\g<1>2", source).replace("8, 14, 20, 26", "2, 3")
        source = source.replace('answers=[" Paris"]', 'answers=["P"]')  # a space is a token of the tiny tokenizer
        source = (
            re.sub(r"max_kl=[\d.]+", "max_kl=99", source)
            .replace("--epochs 100", "--epochs 2")
            .replace('["9.9", "10.0"]', '["1.1", "2.0"]')
        )
        if block[1] == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback shows the page's line
            capsys.readouterr()
            exec(compile(lines_before + source, page, "exec"), names)
            if re.match(r"\s*```text", text[block.end() :]):  # whose numbers the test with real models compares
                assert (printed := capsys.readouterr().out).strip() and not re.search(r"\b(nan|inf)\b", printed)
        else:
            run_commands(source, cli, monkeypatch)
    plt.close("all")


NUMBER = re.compile(r"(-?\d+(?:\.\d*)?)")


def same_output(printed, shown):
    """Word for word, but that a number with decimals may be off by two in its last place."""
    ours, theirs = (NUMBER.split(" ".join(text.split())) for text in (printed, shown))
    if printed.split() and shown.split() and len(ours) == len(theirs):
        slack = [2.01 * 10.0 ** -len(one.partition(".")[2]) * ("." in one) for one in theirs[1::2]]
        near = (abs(float(a) - float(b)) <= most for a, b, most in zip(ours[1::2], theirs[1::2], slack))
        return [one.strip() for one in ours[::2]] == [one.strip() for one in theirs[::2]] and all(near)
    return False


def test_outputs_that_differ_are_told():
    assert same_output("a  -9.30\n'b' 3", "a -9.29 'b' 3")
    assert not any(
        same_output(text, "a -9.29 'b' 3") for text in ("a -9.39 'b' 3", "a -9.29 'c' 3", "a -9.29 'b' 4", "")
    )


SLOW = ("own-code", "analysis", "monitors", "attribution", "heads", "directions", "autoencoders", "../README")


@pytest.mark.parametrize(
    "name",
    ["capture", "running", "edits", "input", "tokens", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)],
)
def test_a_pages_examples_print_what_it_shows(name, cli, capsys, tmp_path, monkeypatch):
    """With the real models."""
    text, names, compared = (ROOT / "docs" / f"{name}.md").read_text("utf-8"), {}, 0
    for model in {found[0] for block in BLOCK.finditer(text) for found in HUB_NAME.finditer(block[2])}:
        real_tokenizer(model)  # which skips where nothing downloads
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples").parent)
    for block in BLOCK.finditer(text):
        if block[1] == "sh":
            run_commands(block[2], cli, monkeypatch)
            continue
        capsys.readouterr()
        exec(block[2], names)
        if shown := re.match(r"\s*```text\n(.*?)```", text[block.end() :], re.DOTALL):
            assert same_output(printed := capsys.readouterr().out, shown[1]), f"{printed}\nis not\n{shown[1]}"
            compared += 1
    plt.close("all")
    assert compared


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = [
        f"{page.name}: {name}#{anchor}"
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
        if not (target := page.parent / (name or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_tutorial_runs_on_a_tiny_model(saved, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    cells, names = json.loads(Path("tutorial.ipynb").read_bytes())["cells"], {}
    for source in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
        exec(source, names)
        names["MODEL"] = saved
    assert names["drift"].n.tolist() == [12] * 4
    assert names["probe"].classes == ["bad", "good"]
    assert isinstance(names["found"], hookscope.Attribution) and len(names["found"].sources) == 6


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
