import itertools
import json
import re
import shutil

import pytest
from support import HOSTILE, TASKS, random_ids, tiny

import hookscope

PHONE = {"width": 390, "height": 800}
MAP = "document.getElementById('scatter').data"


def test_a_study(visit, expect, until, study):
    page = visit(study.report)
    for card, (question, answer) in zip(page.locator(".card").all(), study.findings.items()):
        expect(card).to_contain_text(f"{question} {answer}", use_inner_text=True)
    for section, plots in {"drift": 3, "controls": 2, "multiples": 3, "causal": 2}.items():
        expect(page.locator(f"#{section} .js-plotly-plot")).to_have_count(plots)
    expect(page.locator("#scatter .point")).to_have_count(4 * len(TASKS))
    expect(page.locator("summary .prompt").last).to_have_text(HOSTILE)
    expect(page.locator("#heat .ytick").last).to_have_text(f"{HOSTILE[:27]}…")

    before = page.evaluate(f"{MAP}[1].x")
    page.locator("#layer").fill("4")
    expect(page.locator("#layer-name")).to_have_text("final")
    until(lambda: page.evaluate(f"{MAP}[1].x") != before)
    page.select_option("#view", "UMAP 3D")
    page.wait_for_function(f"{MAP}[1].type === 'scatter3d'")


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


def test_a_readers_jobs_on_a_phone(visit, expect, until, study):
    page = visit(study.report, size=PHONE)
    expect(page.locator(".card b").first).to_be_in_viewport(ratio=1)
    drift = page.locator("#drift .js-plotly-plot").first
    for point, title in (4, "final"), (1, "Layer 1"):
        tap(page, drift.locator(".point").nth(point))
        expect(drift.locator(".hoverlayer .legendtitletext")).to_have_text(title)
    expect(drift.locator(".xtick")).to_have_text([*"0123", "final"])
    tap(page, page.locator("#heat .hm image"), 0.3, 2.5 / len(TASKS))
    expect(page.locator("#task")).to_have_value("2")
    expect(page.locator("#layer-name")).to_have_text("1")
    expect(page.locator(".chosen").first).to_contain_text("drift at layer 1")
    page.select_option("#task", "")

    row = study.drift.query("condition == 'context' and site == 'resid' and metric == 'cosine' and layer == 2").iloc[0]
    tap(page, drift.locator(".point").nth(2))
    tip = "context: {:.3g} ({:.3g} to {:.3g})".format(*row[["mean", "low", "high"]])
    expect(drift.locator(".hoverlayer .legendtext").first).to_have_text(tip)

    def show_layer(layer):
        page.locator("#layer").fill(str(layer))
        page.wait_for_function(f"{MAP}[1].x[0] === data.scatter.views[0].layers[{layer}][0][0]")

    show_layer(3)
    tap(page, page.locator("#scatter .point").nth(len(TASKS) + 1))
    page.wait_for_function(f"{MAP}.at(-1).name === 'chosen'")
    chosen = int(page.input_value("#task"))
    show_layer(2)
    assert page.evaluate(f"{MAP}.at(-1).x") == [trace["x"][chosen] for trace in page.evaluate(f"{MAP}.slice(1, 5)")]
    tap(page, page.locator("#scatter .legendtoggle").nth(2))
    page.wait_for_function(f"{MAP}[0].x.length === {3 * 2 * len(TASKS)}")  # two of three lines, of three entries each
    until(lambda: page.evaluate(f"{MAP}.at(-1).text"), ["bare", "context", "steps"])

    for plot in "#drift .js-plotly-plot", "#heat", "#scatter":
        swipe_scrolls(page, plot)
    page.select_option("#view", "PCA 3D")
    page.select_option("#task", "0")
    until(lambda: page.evaluate(f"[{MAP}.at(-1).type, {MAP}.at(-1).customdata]"), ["scatter3d", [0, 1, 3]])
    swipe_scrolls(page, "#scatter")

    page.locator("#map").get_by_text("Read its replies").tap()
    expect(page.locator("#task-0 mark:not(.control):visible")).to_have_text([TASKS[0]["context"]] * 2)
    expect(page.locator("#task-0 .reply:visible")).to_have_count(4)
    until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 390)


def test_cut_off_replies_are_told_beside_the_answer(visit, expect, study):
    page = visit(study.report, size=PHONE)
    caution = f"{study.answers.cut_off.sum()} of {len(study.answers)} replies were cut off"
    expect(page.locator(".card").first.get_by_text(caution)).to_be_in_viewport(ratio=1)


def test_search_finds_a_task_by_its_own_context(visit, expect, study):
    page = visit(study.report)
    page.fill("#search", TASKS[3]["context"].upper().replace(" ", "  "))
    expect(page.locator("summary .prompt:visible")).to_have_text([TASKS[3]["prompt"]])


def test_a_link_opens_its_task(visit, expect, study):
    page = visit(study.report, anchor="#task-3")
    expect(page.locator("#task-3 .trial").first).to_be_in_viewport()
    expect(page.locator("#task-3").get_by_text("Link to this task")).to_have_attribute("href", "#task-3")
    page.fill("#search", "no task has this")
    page.evaluate("location.hash = 'task-5'")
    expect(page.locator("#task-5 .trial").first).to_be_in_viewport()


def test_a_zoomed_map_has_a_way_back(visit, until, study):
    page = visit(study.report)

    def shown():
        return page.evaluate("byId('scatter')._fullLayout.xaxis.range")

    whole, area = shown(), page.locator("#scatter .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 300, steps=4)
    page.mouse.up()
    until(lambda: shown() != whole)
    page.get_by_text("Reset zoom").click()
    until(shown, whole)


def test_a_click_on_the_heat_map_shows_its_task_on_the_screen(visit, expect, study):
    page = visit(study.report, size=PHONE)
    cells = page.locator("#heat .hm image")
    cells.evaluate("(cells) => scrollBy(0, cells.getBoundingClientRect().bottom - innerHeight)")
    tap(page, cells, 0.3, 0.5 / len(TASKS))
    expect(page.locator(".chosen").first).to_contain_text(TASKS[0]["prompt"])
    expect(page.locator(".chosen").first).to_be_in_viewport(ratio=0.5)
    expect(page.locator("#heat .shapelayer path")).to_have_count(1)


def test_tasks_are_filtered_by_their_outcomes(visit, expect, cli, study, tmp_path):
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
    expect(page.locator("summary .prompt:visible")).to_have_text(["How old is the fox?"])
    page.locator("select.outcome").first.select_option("not right")
    expect(page.locator("#count")).to_have_text(f"Showing 2 of {len(TASKS)} tasks.")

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
    expect(page).to_have_url(re.compile("#tasks$"))
    assert agree()
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("#scatter .point")
    assert agree()


@pytest.mark.parametrize("width", [400, 1200])
def test_an_axis_title_lies_between_its_ticks_and_the_legend(visit, expect, until, study, width):
    page = visit(study.report, size={"width": width, "height": 800})
    plots = page.locator("#drift .js-plotly-plot, #controls .js-plotly-plot")
    expect(plots).to_have_count(5)

    def in_order(plot):
        boxes = [plot.locator(part).first.bounding_box() for part in (".xtick", ".xtitle", ".legend")]
        return all(boxes) and all(a["y"] + a["height"] <= b["y"] + 1 for a, b in itertools.pairwise(boxes))

    until(lambda: all(map(in_order, plots.all())))


def test_a_plain_capture_coloured_by_a_column(visit, expect, cli, model, tmp_path):
    kinds = ["<b>x</b>", "constructor"]
    text = {"text": f"It begins here {'and goes on ' * 50}until its end."}
    records = [{"kind": kinds[n % 2], **{f"column {k}": k for k in range(9)}, **text} for n in range(6)]
    hookscope.extract(model, [random_ids(4, n) for n in range(6)], records=records, out=tmp_path)
    assert "Choose from 'kind'" in cli("report", tmp_path, "--color", "sort", fails=True)
    cli("report", tmp_path, "--color", "kind")
    page = visit(tmp_path / "report.html")
    expect(page.locator("#scatter .legendtext")).to_have_text(kinds)
    tap(page, page.locator("#scatter .point").first)
    expect(page.locator("#scatter .hovertext")).to_have_text(re.compile(r"^text: It begins here.*until ?its ?end\."))


def test_several_models(visit, expect, until, tokenizer, tmp_path):
    models = [tiny(), tiny(num_hidden_layers=2)]
    comparison = hookscope.run_study(models, TASKS[-2:], out=tmp_path, tokenizer=tokenizer, max_new_tokens=1)
    page = visit(comparison.report, "#standardised .point")
    until(lambda: page.evaluate("document.querySelector('#cosine > div').data?.map((line) => line.x.length)"), [4, 3])
    expect(plots := page.locator("#standardised > .js-plotly-plot")).to_have_count(2)
    first, second = plots.evaluate_all("(all) => all.map((plot) => plot.layout.yaxis.range)")
    assert first == second
    expect(page.locator(".card", has_text="Is it the context")).to_contain_text("neutral text stood in")
    expect(page.locator(".card", has_text="Does the context help")).to_contain_text("replies were cut off")
    page.set_viewport_size(PHONE)
    expect(page.locator(".card b").first).to_be_in_viewport()
    cells = page.locator("td")
    until(lambda: cells.evaluate_all("(all) => all.every((cell) => cell.getBoundingClientRect().right <= 390)"))
    page.locator("header a.model").last.click()
    expect(page.locator("header")).to_contain_text("2 blocks")
    page.get_by_text("All models").click()
    expect(page.locator("h1")).to_contain_text("2 models")
