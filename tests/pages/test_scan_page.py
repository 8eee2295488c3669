import numpy as np
from support import HOSTILE, planted_rows, read_csv, said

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
    expect(page.locator("#rows details")).to_have_count(int(table.alarm.sum()))
    expect(page.locator(".facts .alarm")).to_have_count(int(table.alarm.sum()))

    page.fill("#search", rows[1]["planted"])
    page.click("#rows summary")
    until(page.locator(".said").all_text_contents, [HOSTILE, rows[1]["text"]])
    page.fill("#search", "row 69")
    page.click("#rows summary")
    until(page.locator(".conversation mark").all_text_contents, [table.excerpt[69]])
    gaps = [int(note.split()[1]) for note in page.locator(".conversation .note").all_inner_texts()]
    assert np.sum(gaps) + 200 == len(HOSTILE) + len(rows[69]["text"])
    until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)
