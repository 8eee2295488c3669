"""CSV files in which text stays text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hookscope.store.files import write_bytes


def cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str):
        formula = re.match(r"\s*[-=+@]|[\t\r]", value) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", value)
        return f"'{value}" if formula else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows([cell(row[column]) for column in columns] for row in rows)
    write_bytes(path, text.getvalue().encode(errors="backslashreplace"))
