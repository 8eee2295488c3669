"""A row's columns. This file imports no torch, so that a bad input file shows at once."""

from typing import Any

from hookscope.core.errors import HookscopeError

PREFIX = "hookscope_"  # of the columns that hookscope adds to a row
PASSAGES = f"{PREFIX}passages"  # which of a conversation's vectors lie in one text: a [start, stop] for each
Record = dict[str, Any]


def check_columns(record: Any, place: str) -> Record:
    if not isinstance(record, dict) or not all(isinstance(column, str) for column in record):
        raise HookscopeError(f"{place}: a row's columns must be a dict with text keys, not {record!r:.80}.")
    if reserved := [column for column in record if column.startswith(PREFIX)]:
        raise HookscopeError(
            f"{place}: the column {reserved[0]!r} starts with {PREFIX!r}, which is reserved. Rename it."
        )
    return record
