import itertools
import json
import shutil

import pytest
from support import HOSTILE, TASKS, random_ids, tiny

import hookscope

PHONE = {"width": 390, "height": 800}
MAP = "document.getElementById('scatter').data"


def test_a_study(visit, study):
    page = visit(study.report)
    cards = [" ".join(text.split()) for text in page.locator(".card p:not(.probe)").all_inner_texts()]
    cards[0] = " ".join([cards[0], *page.locator(".cautions li").all_inner_texts()])
    assert cards == list(study.findings.values())[:3]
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


def tap(page, element, across=0.5, down=0.5):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] * across, box["y"] + box["height"] * down)


def swipe_scrolls(page, plot):
    page.locator(plot).first.evaluate("(plot) => plot.scrollIntoView({block: 'center'})")
    before, finger = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 450), *(("touchMove", y) for y in range(420, 299, -30)), ("touchEnd", None)]:
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}] if y else []})
    page.wait_for_function(f"scrollY > {before + 50}")
    page.wait_for_function("new Promise((done) => { const y = scrollY; setTimeout(() => done(y === scrollY), 200); })")


def test_a_readers_jobs_on_a_phone(visit, study):
    page = visit(study.report, size=PHONE)
    first = page.locator(".card b").first.bounding_box()
    assert first["y"] + first["height"] < 600
    for point, title in (4, "final"), (1, "Layer 1"):
        tap(page, page.locator("#drift .js-plotly-plot").first.locator(".point").nth(point))
        page.locator("#drift .hoverlayer .legendtitletext").get_by_text(title, exact=True).wait_for()
    assert page.locator("#drift .js-plotly-plot").first.locator(".xtick").all_text_contents() == [*"0123", "final"]
    tap(page, page.locator("#heat .hm image"), 0.3, 2.5 / len(TASKS))
    page.wait_for_function("document.getElementById('task').value === '2'")
    assert page.inner_text("#layer-name") == "1" and "drift at layer 1" in page.locator(".chosen").first.inner_text()
    page.select_option("#task", "")

    row = study.drift.query("condition == 'context' and site == 'resid' and metric == 'cosine' and layer == 2").iloc[0]
    tap(page, page.locator("#drift .js-plotly-plot").first.locator(".point").nth(2))
    tip = page.locator("#drift .hoverlayer .legendtext").first.text_content()
    assert tip == "context: {:.3g} ({:.3g} to {:.3g})".format(*row[["mean", "low", "high"]])

    page.locator("#layer").fill("3")
    tap(page, page.locator("#scatter .point").nth(len(TASKS) + 1))
    page.wait_for_function(f"{MAP}.at(-1).name === 'chosen'")
    chosen = int(page.input_value("#task"))
    page.locator("#layer").fill("2")
    assert page.evaluate(f"{MAP}.at(-1).x") == [trace["x"][chosen] for trace in page.evaluate(f"{MAP}.slice(1, 5)")]
    tap(page, page.locator("#scatter .legendtoggle").nth(2))
    page.wait_for_function(f"{MAP}[0].x.length === {3 * 2 * len(TASKS)}")  # two of three lines, of three entries each
    assert page.evaluate(f"{MAP}.at(-1).text") == ["bare", "context", "steps"]

    for plot in "#drift .js-plotly-plot", "#heat", "#scatter":
        swipe_scrolls(page, plot)
    page.select_option("#view", "PCA 3D")
    page.select_option("#task", "0")
    assert page.evaluate(f"[{MAP}.at(-1).type, {MAP}.at(-1).customdata]") == ["scatter3d", [0, 1, 3]]
    swipe_scrolls(page, "#scatter")

    page.locator("#map").get_by_text("Read its replies").tap()
    assert page.locator("#task-0 mark:not(.control)").all_inner_texts() == [TASKS[0]["context"]] * 2
    boxes = [reply.bounding_box() for reply in page.locator("#task-0 .reply").all()]
    assert len(boxes) == 4 and all(box["x"] + box["width"] <= 390 for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_tasks_are_filtered_by_their_outcomes(visit, cli, study, tmp_path):
    run = shutil.copytree(study.folder, tmp_path / "run")
    answers = json.loads((run / "answers.json").read_text())
    for row in answers["rows"]:
        planted = {("fox", "bare"): "wrong", ("fox", "context"): "right", ("eel", "context"): "right"}
        row["outcome"] = planted.get((row["task"], row["condition"]), "unclear")
        row["correct"] = row["outcome"] == "right"
    (run / "answers.json").write_text(json.dumps(answers))
    cli("report", run)
    page = visit(run / "report.html")
    page.locator("nav").get_by_text("Tasks").click()
    page.get_by_text("Wrong bare, right with context (1)").click()
    assert page.locator("summary .prompt:visible").all_inner_texts() == ["How old is the fox?"]
    page.locator("select.outcome").first.select_option("not right")
    assert page.inner_text("#count") == f"Showing 2 of {len(TASKS)} tasks."

    def agree():
        """With the controls as they stand, the view is what a fresh choice of them gives."""
        view = f"[{MAP}.map((one) => one.x), ...['count', 'layer-name'].map((id) => byId(id).textContent)]"
        before = page.evaluate(view)
        page.evaluate(
            "async () => { filterTasks(); byId('task').dispatchEvent(new Event('change')); await showView(); }"
        )
        return page.evaluate(view) == before

    page.locator("#layer").fill("1")
    page.locator("nav").get_by_text("Map").click()
    page.locator("#layer").fill("2")
    page.select_option("#task", "0")
    page.fill("#search", "eel")
    page.go_back()
    assert agree()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("#scatter .point")
    assert agree()


@pytest.mark.parametrize("width", [400, 1200])
def test_an_axis_title_lies_between_its_ticks_and_the_legend(visit, study, width):
    page = visit(study.report, size={"width": width, "height": 800})
    plots = page.locator("#drift .js-plotly-plot, #controls .js-plotly-plot").all()
    assert plots
    for plot in plots:
        boxes = [plot.locator(part).first.bounding_box() for part in (".xtick", ".xtitle", ".legend")]
        assert all(upper["y"] + upper["height"] <= lower["y"] + 1 for upper, lower in itertools.pairwise(boxes))


def test_a_plain_capture_coloured_by_a_column(visit, cli, model, tmp_path):
    kinds = ["<b>x</b>", "constructor"]
    text = {"text": f"It begins here {'and goes on ' * 50}until its end."}
    records = [{"kind": kinds[n % 2], **{f"column {k}": k for k in range(9)}, **text} for n in range(6)]
    hookscope.extract(model, [random_ids(4, n) for n in range(6)], records=records, out=tmp_path)
    assert "Choose from 'kind'" in cli("report", tmp_path, "--color", "sort", fails=True)
    cli("report", tmp_path, "--color", "kind")
    page = visit(tmp_path / "report.html")
    assert page.locator("#scatter .legendtext").all_text_contents() == kinds
    tap(page, page.locator("#scatter .point").first)
    tip = " ".join(
        page.locator("#scatter .hovertext").first.locator(".line").all_text_contents()
        or [page.text_content("#scatter .hovertext")]
    )
    assert tip.startswith("text: It begins here") and "until its end." in tip


def test_several_models(visit, tokenizer, tmp_path):
    models = [tiny(), tiny(num_hidden_layers=2)]
    comparison = hookscope.run_study(models, TASKS[-2:], out=tmp_path, tokenizer=tokenizer, max_new_tokens=1)
    page = visit(comparison.report, "#standardised .point")
    assert page.evaluate("document.querySelector('#cosine > div').data.map((line) => line.x.length)") == [4, 3]
    ranges = page.locator("#standardised > div").evaluate_all("(all) => all.map((plot) => plot.layout.yaxis.range)")
    assert len(ranges) == 2 and ranges[0] == ranges[1]
    page.set_viewport_size(PHONE)
    assert page.locator(".card b").first.bounding_box()["y"] < 600
    assert all(box["x"] + box["width"] <= 390 for cell in page.locator("td").all() if (box := cell.bounding_box()))
    page.locator("header a.model").last.click()
    assert "2 blocks" in page.inner_text("header")
    page.get_by_text("All models").click()
    assert "2 models" in page.inner_text("h1")
