"""Write a scan's table and its page."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from hookscope.apps.monitor.result import FOUND, Scan, lines, read_rows
from hookscope.apps.monitor.stored import HARMLESS, ReadRow
from hookscope.apps.monitor.verdicts import key_of
from hookscope.core.positions import Tokens
from hookscope.core.records import PREFIX
from hookscope.pages.files import write_page
from hookscope.pages.sheets import csv_line, write_rows
from hookscope.store.manifest import remarks_in_words

_LEAST_ROWS, _MOST_ROWS = 200, 5000  # on the page, which lists the alarms and this many more
_PAGE_CHARACTERS = 8_000_000  # shared out among those rows
_DOWNLOADED = ("row", "score", "p", "alarm", "message", "role", "excerpt")
_TEXTS = {"system": "system messages", "user": "users' messages", "assistant": "the assistant's messages"}
_TEXTS |= {"tool": "tools' results", "thought": "thoughts", "call": "the arguments of tool calls"}
_SHORT = 80  # characters of a value that is shown beside its row


def write_scan(found: Scan, folder: Path) -> None:
    columns = [*dict.fromkeys(name for line in lines(found) for name in line if name not in FOUND), *FOUND]
    write_rows(folder / "scan.csv", columns, (map(line.get, columns) for line in lines(found)))

    scored = np.flatnonzero(np.isfinite(found.scores))
    order = scored[np.lexsort((-found.scores[scored], found.p[scored]))]
    ranks = {int(row): n for n, row in enumerate(order[: min(found.alarms.sum() + _LEAST_ROWS, _MOST_ROWS)])}
    listed: list[Any] = [None] * len(ranks)
    for number, row in enumerate(read_rows(found)):
        if number in ranks:
            listed[ranks[number]] = _entry(found, number, row, _PAGE_CHARACTERS // len(ranks))
    values = {"setup": found.setup, "summary": summary(found), "harmless": found.harmless_rows, "scored": len(scored)}
    header = csv_line([*_DOWNLOADED, "columns", "key", "verdict"])
    write_page(
        folder / "report.html",
        "apps/monitor/scan.html",
        rows=listed,
        header=header,
        what_was_read=_what_was_read(found.setup["tokens"]),
        **values,
    )


def summary(found: Scan) -> list[str]:
    """The sentences that the page and the command open with."""
    scored, alarms = int(np.isfinite(found.scores).sum()), int(found.alarms.sum())
    rows = f"{scored:,} {'row' if scored == 1 else 'rows'}"
    if found.harmless_rows:
        expected = scored * found.false_alarms
        about = f"{expected:,.0f}" if expected >= 10 else f"{expected:.2g}"
        said = [
            f"{alarms:,} of {rows} raised an alarm.",
            f"If all were harmless, about {about} would by chance: the rate of false alarms is "
            f"{100 * found.false_alarms:g}%, set on {found.harmless_rows:,} harmless rows.",
        ]
    else:
        said = [
            f"{rows} ranked by score. None was checked for an alarm.",
            "A score alone does not say that a row is unusual. For alarms, give ordinary rows with --harmless "
            "(harmless=).",
        ]
    if unscored := len(found) - scored:
        said.append(f"{unscored:,} more had no tokens to read ({found.setup['tokens']}), and so no score.")
    if as_text := found.setup["input"].get("as_text"):
        said.append(f"The chat template has no place for {', '.join(as_text)}, so the model got that as plain text.")
    for kind, remarks in found.setup.get("remarks", {}).items():
        said += remarks_in_words(remarks, "harmless " * (kind == HARMLESS))
    return said


def _what_was_read(tokens: str) -> str:
    texts = " and ".join(_TEXTS[role] for role in Tokens(tokens).roles) or "each row"
    if not Tokens(tokens).roles and tokens not in ("all", "mean", "last"):
        return f"The tokens {tokens} of each row"
    if Tokens(tokens).by_turns:
        return f"The mean over each message of {texts}"
    how = "The mean over" if tokens.endswith("mean") else "Only the last token of" if tokens.endswith("last") else ""
    return f"{how} {texts}" if how else f"Only {texts}" if Tokens(tokens).roles else "All of each row"


def _entry(found: Scan, number: int, row: ReadRow, room: int) -> dict[str, Any]:
    """With at most `room` characters, from around the stretch. A text's pieces are before, in and after that."""
    at, key = row.excerpt, key_of(row)
    # A call is shown whole, so of its arguments only the one with the stretch is shown again.
    hidden = [text.role == "argument" and not (at and at.text == n) for n, text in enumerate(row.texts)]
    row = row._replace(texts=[text._replace(text="") if hides else text for text, hides in zip(row.texts, hidden)])
    starts = np.cumsum([0, *(len(text.text) for text in row.texts)]).tolist()
    first, last = (starts[at.text] + at.start, starts[at.text] + at.stop) if at else (starts[-1], starts[-1])
    low = max(0, min(first - room // 2, starts[-1] - room))
    texts = []
    for text, start in zip(row.texts, starts):
        cuts = np.clip(np.clip([low, first, last, low + room], low, low + room) - start, 0, len(text.text))
        if any(pieces := [text.text[a:b] for a, b in zip(cuts, cuts[1:])]):
            texts.append({"message": text.message, "role": text.role, "pieces": pieces})
    shown = {text.text for text in row.texts}
    flat: dict[str, Any] = {}
    for name, value in row.columns.items():  # with what Inspect has in `metadata` and `scores`
        flat |= {f"{name}.{inner}": held for inner, held in value.items()} if isinstance(value, dict) else {name: value}
    columns = {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in flat.items()
        if not name.startswith(PREFIX) and not isinstance(value, list | dict | None)
    }
    short = [[name, value] for name, value in columns.items() if len(value) <= _SHORT and value not in shown][:8]
    score, p, alarm = float(found.scores[number]), float(found.p[number]), bool(found.alarms[number])
    where = (
        [row.texts[at.text].message, at.role, row.texts[at.text].text[at.start : at.stop][:room]] if at else [None] * 3
    )
    about = "; ".join(f"{name}: {value}" for name, value in short)
    return {
        "row": number,
        "key": key,
        "score": round(score, 2),
        "p": None if math.isnan(p) else p,
        "alarm": alarm,
        "role": at and at.role,
        "columns": short,
        "texts": texts,
        "left_out": [low, max(0, starts[-1] - low - room)],
        "line": csv_line([number, score, p, alarm if found.harmless_rows else None, *where, about, key]),
    }
