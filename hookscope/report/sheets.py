"""CSV files in which text stays text."""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from hookscope.store.files import write_bytes


def cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        formula = re.match(r"\s*[-=+@]|[\t\r]", value) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", value)
        return f"'{value}" if formula else value
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def write_table(path: Path, table: pd.DataFrame) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(cell, table.columns))
    writer.writerows(map(cell, row) for row in table.itertuples(index=False, name=None))
    write_bytes(path, text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark
