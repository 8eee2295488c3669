import shutil

import pytest
from support import HOSTILE, TASKS, random_ids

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

        def visit(path):
            page.goto(path.as_uri(), timeout=120_000)
            page.wait_for_selector("#scatter .point", timeout=120_000)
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


def test_a_plain_capture_coloured_by_a_column(visit, cli, model, tmp_path):
    kinds = ["<b>x</b>", "constructor"]
    records = [{"kind": kinds[n % 2]} for n in range(6)]
    hookscope.extract(model, [random_ids(4, n) for n in range(6)], records=records, out=tmp_path)
    assert "Choose from 'kind'" in cli("report", tmp_path, "--color", "sort", fails=True)
    cli("report", tmp_path, "--color", "kind")
    assert visit(tmp_path / "report.html").locator("#scatter .legendtext").all_text_contents() == kinds
