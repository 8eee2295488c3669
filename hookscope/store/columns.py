"""Read a column of a run's rows."""

import json
from collections.abc import Sequence

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.records import Record


def column_name(records: Sequence[Record], name: str) -> str:
    """As the rows spell it."""
    names = list(dict.fromkeys(name for record in records for name in record))
    if not isinstance(name, str):
        raise HookscopeError(
            f"Give a column's name here, not a {type(name).__name__}. The run has {listing(names)}; extract's "
            "records= adds more."
        )
    alike = [name] if name in names else [other for other in names if other.casefold() == name.casefold()]
    if len(alike) != 1:
        raise HookscopeError(f"The run has no column {name!r}. Choose from {listing(names)}.")
    return alike[0]


def as_text(value: object) -> str | None:
    """None for an empty cell."""
    if value is None or value != value:
        return None
    return (value.strip() if isinstance(value, str) else json.dumps(value)) or None


def column(records: Sequence[Record], name: str) -> list[str | None]:
    name = column_name(records, name)
    return [as_text(record.get(name)) for record in records]
