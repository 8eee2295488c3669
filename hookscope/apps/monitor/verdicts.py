"""A reader's verdicts on a scan's rows, and the labelled rows that they make for the next fit."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from hookscope.apps.monitor.stored import ReadRow, ScanningProbe
from hookscope.chats.conversations import BESIDE
from hookscope.core.errors import HookscopeError
from hookscope.core.records import PREFIX, Record
from hookscope.data.reading import MASK, USUAL_COLUMNS
from hookscope.data.records import missing_column, read_records
from hookscope.store.columns import as_text
from hookscope.store.files import write_bytes

_OF_PROMPTS = {*USUAL_COLUMNS, MASK}


def key_of(row: ReadRow) -> str:
    """Hash a row's texts, so that a verdict cannot reach another row. The letter keeps it text in a spreadsheet."""
    return "k" + xxhash.xxh3_64_hexdigest(json.dumps([text.text for text in row.texts]).encode())


def reviewed_rows(rows: Iterable[ReadRow], verdicts: Any, probe: ScanningProbe) -> list[Record]:
    given, reviewed = _read(verdicts), []
    others = [label for label in probe["classes"] if label != probe["watched"]]
    # With several other classes, the first stands for them all.
    labels = {"real": probe["watched"], "false": others[0]}
    for number, row in enumerate(rows):
        if number in given:
            place, verdict, key = given.pop(number)
            if key and key != key_of(row):
                raise HookscopeError(f"{place}: row {number} of this scan has another text. Give that scan's verdicts.")
            columns = {name: value for name, value in row.columns.items() if not name.startswith(PREFIX)}
            if row.prompt is not None:
                replaced = _OF_PROMPTS | set(BESIDE if "messages" in row.prompt else ())
                columns = {name: value for name, value in columns.items() if name.casefold() not in replaced}
                columns |= {name: value for name, value in row.prompt.items() if value is not None}
            reviewed.append(columns | {probe["label"]: labels[verdict]})
    for number, (place, *_) in given.items():
        raise HookscopeError(f"{place}: this scan has no row {number}. Give the verdicts from its own page.")
    return reviewed


def write_lines(path: Path, rows: list[Record], overwrite: bool) -> None:
    if path.suffix != ".jsonl":
        raise HookscopeError(f"Reviewed rows are written as JSON Lines. Name the file {path.with_suffix('.jsonl')}.")
    if path.exists() and not overwrite:
        raise HookscopeError(f"{path} exists. Choose another name, or replace it with --overwrite.")
    write_bytes(path, "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def _read(verdicts: Any) -> dict[int, tuple[str, str, str | None]]:
    """Give the place, the verdict and the key for each row that has a verdict."""
    given: dict[int, tuple[str, str, str | None]] = {}
    for place, line in read_records(verdicts, ["verdict"], ["row", "key"], flag="a header"):
        if not isinstance(line, dict) or not line.keys() >= {"row", "verdict"}:
            raise missing_column(place, ["row", "verdict"], list(line) if isinstance(line, dict) else [], "a header")
        number, verdict = (as_text(line["row"]) or "").removesuffix(".0"), (as_text(line["verdict"]) or "").casefold()
        if not verdict:
            continue
        if not number.isdecimal() or verdict not in ("real", "false"):
            raise HookscopeError(f"{place}: give a row's number, and the verdict 'real' or 'false'.")
        if given.setdefault(int(number), (place, verdict, as_text(line.get("key"))))[1] != verdict:
            raise HookscopeError(f"{place}: row {number} has both verdicts. Remove one.")
    if not given:
        raise HookscopeError("No row has a verdict. Mark some as real or false on the scan's page.")
    return given
