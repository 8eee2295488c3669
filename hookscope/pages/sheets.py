"""CSV files in which text stays text."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from hookscope.store.files import atomic


def cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        formula = re.match(r"\s*[-=+@]|[\t\r]", value) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", value)
        return f"'{value}" if formula else value
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def csv_line(values: Iterable[Any]) -> str:
    """Write one line without its end, for a page to put into a download."""
    csv.writer(line := io.StringIO()).writerow(map(cell, values))
    return line.getvalue().removesuffix("\r\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_rows(path, table.columns, table.itertuples(index=False, name=None))


def write_rows(path: Path, columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with atomic(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace"))  # Excel needs the mark
        writer.writerow(map(cell, columns))
        writer.writerows(map(cell, row) for row in rows)
