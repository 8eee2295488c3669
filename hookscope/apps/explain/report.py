"""Write the tables and the page of `hookscope attribute`."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hookscope.apps.explain import views
from hookscope.apps.explain.batch import Explained, read_results
from hookscope.pages.files import write_page
from hookscope.pages.sheets import cell, write_table

_NUMBERS = ["score", "measured", "joint", "first_block", "last_block"]
_SOURCES = ["task", "source", "text", *_NUMBERS]
_CITATIONS = ["task", "sentence", "reply", "source", "role", "text", *_NUMBERS]
_BLOCKS = ["task", "source", "control", "block", "score"]
_VERDICTS = ("wrong", "unclear", None, "right")  # in the page's order
_CUT_OFF = {
    "limit": "a larger --max-new-tokens lets them go on",
    "window": "the window was full, so shorten the prompts",
}


def write_attributions(folder: Path) -> list[str]:
    """Returns the sentences that the page opens with."""
    setup, results = read_results(folder)
    sources = {one.task: one.found.frame().assign(task=one.task, role=one.found.roles) for one in results if one.found}
    cited = {one.task: _citations(one) for one in results if one.found}
    blocks = {one.task: _blocks(one) for one in results if one.found and one.found.layered}
    files = [("attribution", sources, _SOURCES), ("citations", cited, _CITATIONS)]
    for name, tables, columns in files + [("blocks", blocks, _BLOCKS)] * setup.settings.by_layer:
        rows = [row for table in tables.values() for row in table[columns].itertuples(index=False)]
        write_table(folder / f"{name}.csv", pd.DataFrame(rows, columns=columns, dtype=object))
    write_page(
        folder / "report.html",
        "apps/explain/attributions.html",
        setup=setup,
        results=sorted(results, key=lambda one: _VERDICTS.index(one.outcome)),
        summary=(summary := _summary(results, setup.tasks, setup.settings.explain)),
        views=views,
        downloads={
            "citations.csv": _download(results, cited, ["sentence", "sentence_text", *_CITATIONS[3:]]),
            "sources.csv": _download(results, sources, _CITATIONS[3:]),
            **({"blocks.csv": _download(results, blocks, _BLOCKS[1:])} if blocks else {}),
        },
    )
    return summary


def _citations(one: Explained) -> pd.DataFrame:
    assert one.found
    table, sentences = one.found.sentence_frame(), one.found.sentences
    texts = [sentences[n] for n in table.sentence]
    return table.assign(task=one.task, reply=texts, sentence_text=texts)


def _blocks(one: Explained) -> pd.DataFrame:
    """The page's map: what the reply loses with a source hidden from each block on."""
    found = one.found
    assert found
    rows = [(one.task, n, n == found.control, *pair) for n in found.layered for pair in enumerate(found.by_layer[n])]
    return pd.DataFrame(rows, columns=_BLOCKS)


def _download(results: Sequence[Explained], tables: dict[str, pd.DataFrame], columns: list[str]) -> list[Any]:
    """Lines of CSV as pairs: a start, and the ends that go with it. So the page holds each task's text once."""
    lines = [(_line(["task", "question", "reply", "expected", "verdict"]), [_line(columns)])]
    for one in results:
        rows = tables[one.task][columns].itertuples(index=False) if one.task in tables else [[None] * len(columns)]
        start = one.task, one.question, one.reply, "; ".join(one.expected), one.outcome
        lines.append((_line(start), list(map(_line, rows))))
    return lines


def _line(values: Iterable[Any]) -> str:
    rounded = (round(value, 4) if isinstance(value, float) else value for value in values)
    csv.writer(text := io.StringIO()).writerow(map(cell, rounded))
    return text.getvalue().removesuffix("\r\n")


def _summary(results: Sequence[Explained], tasks: int, explained: str) -> list[str]:
    lines, count = [], len(results)
    if cited := [bool(own) for one in results if one.found for own in one.found.citations]:
        what = "replies" if explained == "reply" else "expected answers"
        lines.append(f"Sentences of the {what} that rest on a source: {sum(cited)} of {len(cited)}.")
    for outcome in _VERDICTS if any(one.outcome for one in results) else ():
        if own := [one for one in results if one.outcome == outcome]:
            used = sum(one.found.used for one in own if one.found)
            name = (outcome or "ungraded").capitalize()
            lines.append(f"{name} replies: {len(own)} of {count}. The {explained} rests on a source in {used} of them.")
    for cause, cut in Counter(one.cut_off for one in results if one.cut_off).items():
        lines.append(f"{cut} of {count} replies were cut off{f'; {_CUT_OFF[cause]}' if cause in _CUT_OFF else ''}.")
    if unexplained := [one.why_not for one in results if one.why_not]:
        lines.append(f"{len(unexplained)} of {count} had nothing to explain. {unexplained[0]}")
    if count < tasks:
        lines.append(f"Only {count} of {tasks} tasks are finished. Run the command again to go on.")
    return lines + list(dict.fromkeys(note for one in results if one.found for note in one.found.notes))
