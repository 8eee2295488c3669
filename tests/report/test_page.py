import itertools
import shutil

import pytest
from support import HOSTILE, TASKS, random_ids, tiny, write_lines

import hookscope


@pytest.fixture
def visit():
    """Open a report in Chromium. It must raise no error and ask for nothing."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    faults = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program).new_page(offline=True)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request)
        )

        def visit(path, drawn="#scatter .point"):
            page.goto(path.as_uri(), timeout=120_000)
            page.wait_for_selector(drawn, timeout=120_000)
            return page

        yield visit
        assert page.evaluate("window.broken") is None
    assert not faults


def test_a_study(visit, study):
    page = visit(study.report)
    assert page.locator(".card p").all_inner_texts() == list(study.findings.values())[:3]
    for section, plots in {"drift": 3, "controls": 2, "multiples": 3, "causal": 2}.items():
        assert page.locator(f"#{section} .js-plotly-plot").count() == plots
    assert page.locator("#scatter .point").count() == 4 * len(TASKS)
    assert page.locator("summary .prompt").last.inner_text() == HOSTILE
    assert page.locator("#heat .ytick").all_text_contents().count(f"{HOSTILE[:27]}…") == 1

    places = "document.getElementById('scatter').data[1].x"
    before = page.evaluate(places)
    page.locator("#layer").fill("4")
    assert page.inner_text("#layer-name") == "final"
    assert page.evaluate(places) != before
    page.select_option("#view", "UMAP 3D")
    assert page.evaluate("document.getElementById('scatter').data[1].type") == "scatter3d"


@pytest.mark.parametrize("width", [400, 1200])
def test_an_axis_title_lies_between_its_ticks_and_the_legend(visit, study, width):
    visit(study.report).set_viewport_size({"width": width, "height": 800})
    plots = visit(study.report).locator("#drift .js-plotly-plot, #controls .js-plotly-plot").all()
    assert plots
    for plot in plots:
        boxes = [plot.locator(part).first.bounding_box() for part in (".xtick", ".xtitle", ".legend")]
        assert all(upper["y"] + upper["height"] <= lower["y"] + 1 for upper, lower in itertools.pairwise(boxes))


def test_a_plain_capture_coloured_by_a_column(visit, cli, model, tmp_path):
    kinds = ["<b>x</b>", "constructor"]
    records = [{"kind": kinds[n % 2]} for n in range(6)]
    hookscope.extract(model, [random_ids(4, n) for n in range(6)], records=records, out=tmp_path)
    assert "Choose from 'kind'" in cli("report", tmp_path, "--color", "sort", fails=True)
    cli("report", tmp_path, "--color", "kind")
    assert visit(tmp_path / "report.html").locator("#scatter .legendtext").all_text_contents() == kinds


def test_several_models(visit, tokenizer, tmp_path):
    models = [tiny(), tiny(num_hidden_layers=2)]
    comparison = hookscope.run_study(models, TASKS[-2:], out=tmp_path, tokenizer=tokenizer, max_new_tokens=1)
    page = visit(comparison.report, "#standardised .point")
    assert page.evaluate("document.querySelector('#cosine > div').data.map((line) => line.x.length)") == [4, 3]
    page.locator("header a").last.click()
    assert "2 blocks" in page.inner_text("header")


def test_attributions_show_wrong_replies_first_and_text_as_text(visit, cli, saved, tmp_path):
    right = {"prompt": "Anything?", "context": "One. Two.", "answer": ".*", "grader": "regex"}
    wrong = {"prompt": HOSTILE, "context": [HOSTILE, "The owl is 20."], "answer": HOSTILE}
    tasks = write_lines(tmp_path / "tasks.jsonl", [right, wrong])
    cli("attribute", tasks, "--model", saved, "--out", tmp_path / "run", "--by-layer", "--max-new-tokens", 4)
    page = visit(tmp_path / "run" / "report.html", ".source")
    assert page.locator("summary .prompt").all_inner_texts() == [HOSTILE, "Anything?"]
    assert HOSTILE in page.locator(".source").first.inner_text()
    assert page.locator("table.layers").count() == 2
