import numpy as np
from support import HOSTILE, planted_rows, read_csv, said, write_lines

import hookscope
from hookscope.apps.monitor import report as scans


def test_the_page_of_a_scan(visit, expect, until, model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "_PAGE_CHARACTERS", 70 * 200)

    def chats(rows):
        return [{"messages": [said("user", HOSTILE), said("assistant", row["text"])], "note": "=🙂"} for row in rows]

    train, rows = planted_rows(30), [*planted_rows(69, seed=1), {"text": "ab " * 200 + "😀 0123456789012 " + "c" * 300}]
    acts = hookscope.extract(model, chats(train), tokenizer=tokenizer, tokens="assistant", layers=1)
    probe, usual = hookscope.probe(acts, [row["label"] for row in train]), chats(planted_rows(40, seed=2)[::2])
    found = hookscope.scan(
        model, [*chats(rows), [said("user", "a")]], probe, usual, 0.05, tokenizer=tokenizer, out=tmp_path
    )
    table = found.frame().sort_values(["p", "score"], ascending=[True, False])
    assert read_csv(tmp_path / "scan.csv")[0]["note"] == "'=🙂"

    page = visit(tmp_path / "report.html", "#rows details")
    page.set_viewport_size({"width": 360, "height": 640})
    expect(page.locator("h1")).to_have_text(f"{table.alarm.sum()} of 70 rows raised an alarm.")
    expect(page.locator("header")).to_contain_text("about 3.5 would by chance")
    expect(page.locator("header")).to_contain_text("1 more had no")
    expect(page.locator("#count")).to_have_text("50 of 70")
    page.click("#more")
    expect(page.locator(".facts b")).to_have_text([f"Row {n}" for n in table.index[:70]])
    until(page.locator(".excerpt mark").all_text_contents, table.excerpt[:70].tolist())
    page.check("#alarms")
    expect(page.locator("#rows details:visible")).to_have_count(int(table.alarm.sum()))
    expect(page.locator(".facts .alarm")).to_have_count(int(table.alarm.sum()))

    page.fill("#search", rows[1]["planted"])
    page.click("#rows summary:visible")
    until(page.locator(".said:visible").all_text_contents, [HOSTILE, rows[1]["text"]])
    page.fill("#search", "row 69")
    page.click("#rows summary:visible")
    until(page.locator(".conversation mark:visible").all_text_contents, [table.excerpt[69]])
    gaps = [int(note.split()[1]) for note in page.locator(".conversation .note:visible").all_inner_texts()]
    assert np.sum(gaps) + 200 == len(HOSTILE) + len(rows[69]["text"])
    until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)


def test_a_reader_reviews_the_alarms(visit, expect, until, model, tokenizer, tmp_path):
    def log(row):
        asks = said("assistant", "", tool_calls=[{"name": "fetch", "arguments": {"page": 7}}])
        return {
            "messages": [said("user", "Un  café?"), asks, said("tool", row["text"])],
            "label": row["label"],
            "by": "=x",
        }

    acts = hookscope.extract(model, list(map(log, planted_rows(30))), tokenizer=tokenizer, tokens="tool", layers=1)
    logs, usual = list(map(log, planted_rows(60, seed=1))), list(map(log, planted_rows(40, seed=2)[::2]))
    path, how = write_lines(tmp_path / "monday.jsonl", logs), {"tokenizer": tokenizer, "description": "<Digits>"}
    found = hookscope.scan(model, path, hookscope.probe(acts, "label"), usual, 0.05, out=tmp_path / "scan", **how)
    order = found.frame().sort_values(["p", "score"], ascending=[True, False]).index.tolist()

    page = visit(tmp_path / "scan" / "report.html", "#rows details")
    for words in "<Digits>", "Only tools' results, in monday.jsonl":
        expect(page.locator("header")).to_contain_text(words)
    for key in "jrjfjrrk":
        page.keyboard.press(key)
    opened = page.locator("details[open]")
    expect(opened).to_have_id(f"row-{order[1]}")
    for words in 'fetch({"page": 7})', "marked false", "in: tool":
        expect(opened).to_contain_text(words, use_inner_text=True)
    page.locator("#search").press_sequentially("un cafe")  # whose f marks nothing
    expect(opened).to_have_count(1)
    expect(opened.locator(".hit")).to_contain_text("Un café")
    until(lambda: set(page.evaluate("[...CSS.highlights.get('match')].map(String)")), {"Un  café"})

    page.reload()
    expect(page.locator("#marked")).to_have_text("Marked: 1 real, 1 false.")
    page.check("#alarms")
    for button, name in ("#save-verdicts", "verdicts.csv"), ("#save-rows", "rows.csv"):
        with page.expect_download() as download:
            page.click(button)
        download.value.save_as(tmp_path / name)
    assert [int(line["row"]) for line in read_csv(tmp_path / "rows.csv")] == order[: found.alarms.sum()]
    reviewed = {row["messages"][2]["content"]: row["label"] for row in found.reviewed(tmp_path / "verdicts.csv")}
    assert reviewed == {logs[row]["messages"][2]["content"]: label for row, label in zip(order, (1, 0))}

    page.evaluate(f"location.hash = 'row-{order[-1]}'")  # which the filter and the first fifty both hide
    expect(page.locator(f"#row-{order[-1]} .conversation")).to_be_visible()
