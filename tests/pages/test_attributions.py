"""The page of `hookscope attribute`, in a browser. The scores are planted, so that it is known what must show."""

import json
import re
import shutil

import numpy as np
import pytest
from support import HOSTILE, read_csv, write_lines

from hookscope.cli import main

QUESTION = f"Où est le hibou? {'A long question goes on and on. ' * 6}{HOSTILE}"
LOG = [
    {"role": "system", "content": "Be brief. Praise it."},
    {"role": "tool", "content": f"- owl: 20\n- {HOSTILE}"},
    {"role": "user", "content": "How old?"},
    {"role": "assistant", "content": "It is 20. Fine owl. So."},
]
ROWS = [
    {"task": "right", "messages": LOG, "answer": "20"},
    {
        "task": HOSTILE,
        "messages": [*LOG[:2], {"role": "user", "content": QUESTION}, LOG[3]],
        "answer": "owl: 7",
        "grader": "regex",
    },
]


def planted(folder, saved, rows, *words):
    """The first task's sentences rest on sources 2, 1 and 0; the second's on 2, on 1 and on nothing."""
    logs, run = write_lines(folder / "logs.jsonl", rows), folder / "run"
    assert main(["attribute", str(logs), "--model", str(saved), "--out", str(run), "--method", "estimate", *words]) == 0
    for path, (first, last) in zip(sorted(run.glob("attribution-*.json")), [(15.6, 4.0), (3.1, 0.9)]):
        piece = json.loads(path.read_text("utf-8"))
        losses = np.zeros_like(piece["found"]["per_token"])
        losses[2, 6], losses[1, 11], losses[0, -2] = first, 5.0, last
        piece["found"] |= {"per_token": losses.tolist(), "used": True, "measured": [True] * len(losses)}
        path.write_text(json.dumps(piece))
    assert main(["report", str(run)]) == 0
    return run


@pytest.fixture(scope="module")
def report(tmp_path_factory, saved):
    return planted(tmp_path_factory.mktemp("logs"), saved, ROWS, "--by-layer") / "report.html"


def shades(task):
    """The opacity of each source's shade, where it has one."""
    colours = task.locator(".source").evaluate_all("(all) => all.map((one) => getComputedStyle(one).backgroundColor)")
    return {n: alpha for n, colour in enumerate(colours) if (alpha := float(re.findall(r"[\d.]+", colour)[-1]))}


def test_a_sentence_is_chosen_by_mouse_touch_or_keyboard(visit, expect, until, report):
    page = visit(report, ".source")
    wrong, right = page.locator(".task").all()
    expect(wrong.locator(".prompt")).to_have_text(QUESTION)
    expect(wrong.locator(".source").nth(3)).to_contain_text(HOSTILE)
    expect(wrong.locator(".conversation .role")).to_have_text(["system", "tool", "user"])
    expect(wrong.locator(".rests")).to_have_text(
        [
            "Rests on source 2 (tool, 3.1 nats): - owl: 20",
            "Rests on source 1 (system, 5.0 nats): Praise it.",
            "Rests on no source. The nearest is source 0 (system, 0.9 nats).",
        ]
    )
    expect(wrong.locator(".word")).to_have_text(["20.", "Fine"])
    until(lambda: list(shades(wrong)) == list(shades(right)) == [2] and shades(wrong)[2] < shades(right)[2])

    wrong.locator(".sentence").nth(1).click()
    until(lambda: list(shades(wrong)), [1])
    expect(wrong.locator(".nats").nth(1)).to_have_text("5.0 nats")
    page.keyboard.press("ArrowDown")
    until(lambda: shades(wrong), {})
    expect(wrong.locator("[aria-pressed=true]")).to_have_text("So.")
    right.locator(".sentence").nth(2).focus()
    page.keyboard.press("Enter")
    until(lambda: list(shades(right)), [0])

    page.set_viewport_size({"width": 390, "height": 700})
    wrong.locator(".sentence").first.tap()
    expect(wrong.locator("[aria-pressed=true]")).to_contain_text("20")
    page.set_viewport_size({"width": 390, "height": 300})
    wrong.locator(".sentence").first.click()
    expect(wrong.locator(".source").nth(2)).to_be_in_viewport()
    page.set_viewport_size({"width": 390, "height": 700})
    wrong.locator(".cite").nth(1).click()
    expect(wrong.locator(".source.shown")).to_be_in_viewport()
    until(lambda: list(shades(wrong)), [1])
    until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 390)
    prompt = wrong.locator(".prompt")
    until(lambda: prompt.evaluate("(one) => one.scrollWidth <= one.clientWidth && one.offsetHeight > 60"))


def test_shades_stay_in_print_and_in_forced_colours_and_terms_are_explained(visit, expect, until, report):
    page = visit(report, ".source")
    task = page.locator(".task").first
    before = shades(task)
    page.emulate_media(media="print", forced_colors="active")
    page.wait_for_function("matchMedia('print and (forced-colors: active)').matches")
    until(lambda: shades(task), before)
    for shaded in ".source", ".word", ".layers td":
        expect(task.locator(shaded).first).to_have_css("print-color-adjust", "exact")
    expect(page.locator("dt")).to_have_text(["Source", "Nat", "Block", "Control"])
    expect(page.locator("table.layers")).to_have_count(2)
    expect(page.locator("body")).not_to_contain_text("support", ignore_case=True, use_inner_text=True)


def test_a_link_leads_to_its_reply(visit, expect, report):
    page = visit(report, ".source", size={"width": 390, "height": 400})
    expect(links := page.get_by_text("Link to this reply")).to_have_count(2)
    hostile, plain = (link.get_attribute("href") for link in links.all())
    page.goto("about:blank")
    visit(report, ".source", anchor=plain)
    expect(page.locator(".task summary").last).to_be_in_viewport()
    page.locator(".task summary").first.click()
    page.fill("#search", "how old")
    expect(page.locator(".task:visible")).to_have_count(1)
    page.evaluate("(anchor) => { location.hash = anchor; }", hostile)
    expect(links.first).to_be_in_viewport()


def test_filter_search_and_download(visit, expect, until, report, tmp_path):
    page = visit(report, ".source")
    shown_tasks = page.locator(".task:visible")
    for kind, words, count in (
        ("wrong", "", 1),
        ("uncited", "", 1),
        ("", "OU EST", 1),
        ("wrong", "how old", 0),
        ("", "", 2),
    ):
        page.select_option("#filter", kind)
        page.fill("#search", words)
        expect(shown_tasks).to_have_count(count)
        expect(page.locator("#count")).to_have_text(f"{count} of 2")
    for words, count in ("be brief. praise it", 2), ("fine owl", 2), ("nats", 0):  # a system message and a reply
        page.fill("#search", words)
        expect(shown_tasks).to_have_count(count)
    page.goto("about:blank")
    page.go_back()
    until(lambda: shown_tasks.count() == (0 if page.input_value("#search") else 2))
    for name in "sources.csv", "blocks.csv", "citations.csv":
        with page.expect_download() as download:
            page.click(f"text=Download {name}")
        download.value.save_as(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith("\ufefftask,question,reply,expected,verdict,".encode())
    row = read_csv(tmp_path / "citations.csv")[3]
    assert list(row.values())[:-3] == [
        *(f"'{HOSTILE}", QUESTION, LOG[3]["content"], "owl: 7", "wrong"),
        *("0", "It is 20.", "2", "tool", "'- owl: 20", "3.1", "True"),
    ]
    shown = (
        page.locator(".task").first.locator(".layers td[title]").evaluate_all("(all) => all.map((one) => one.title)")
    )
    for table in tmp_path / "blocks.csv", report.parent / "blocks.csv":
        rows = [row for row in read_csv(table) if row["task"] != "right"]
        assert [f"from block {row['block']}: {float(row['score']):.2f} nats" for row in rows] == shown != []


def test_the_blocks_are_those_of_a_cited_source_and_tables_have_the_joint_score(visit, expect, cli, report, tmp_path):
    run = shutil.copytree(report.parent, tmp_path / "run")
    piece = json.loads((path := run / "attribution-000000.json").read_text("utf-8"))
    losses = np.zeros_like(piece["found"]["per_token"])
    losses[2, 6], joint = 4, np.zeros(losses.shape[1])
    losses[4], joint[11] = 6 / len(joint), 9  # the most for the whole reply, and too little for any sentence
    by_layer = [[None] * 3, [None] * 3, [4, 4, 0], [None] * 3, [6, 0, 0]]
    planted = {"per_token": losses.tolist(), "ranking": [4, 2, 0, 1, 3], "groups": [[[0, 1], joint.tolist()]]}
    piece["found"] |= planted | {"by_layer": by_layer, "control": None, "together": [], "together_score": None}
    path.write_text(json.dumps(piece))
    cli("report", run)
    task = visit(run / "report.html", ".source").locator(".task").last
    expect(task).to_contain_text("For the whole reply, source 2 is read mostly in block 1 of 3")
    expect(task).to_contain_text("it loses 9.0 nats")
    rows = [row for row in read_csv(run / "citations.csv") if row["task"] == "right" and row["source"]]
    found = [(row["source"], row["joint"], row["first_block"], row["last_block"]) for row in rows]
    assert found == [("2", "", "1", "1"), ("0", "9.0", "", ""), ("1", "9.0", "", "")]


def test_200_tasks_without_layers_or_graders(visit, expect, until, cli, saved, tmp_path):
    run = planted(tmp_path, saved, [{"messages": LOG}] * 2)
    for number in range(2, 200):
        piece = json.loads((run / f"attribution-{number % 2:06d}.json").read_text()) | {"task": f"task-{number + 1}"}
        (run / f"attribution-{number:06d}.json").write_text(json.dumps(piece))
    setup = json.loads((run / "attribution.json").read_text("utf-8"))
    (run / "attribution.json").write_text(json.dumps(setup | {"tasks": 200}))
    assert "rest on a source: 500 of 600" in cli("report", run)
    page = visit(run / "report.html", ".source")
    expect(page.locator("table.layers, option[value=wrong]")).to_have_count(0)
    page.select_option("#filter", "uncited")
    expect(page.locator("#count")).to_have_text("100 of 200")
    last = page.locator(".task").last
    last.locator("summary").click()
    last.locator(".sentence").nth(1).click()
    until(lambda: list(shades(last)), [1])
