"""The one reader: data as people hold it in, rows with their columns out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from hookscope.chats.conversations import BESIDE, COLUMNS, is_conversation
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.values import plain
from hookscope.data.arrow import rows_of_batches
from hookscope.data.locations import File, files_of, several_splits
from hookscope.data.readers import are_columns, explained, fold, parse_json, read_values, rows_of_columns
from hookscope.data.tables import NoHeader

Placed = tuple[str, dict[str, Any]]  # where a record is, for messages, and the record


def read_records(
    data: Any,
    needed: Sequence[str],
    known: Sequence[str] = (),
    format: str | None = None,
    flag: str = "--text-column",
    encoding: str | None = None,
    quoting: str | None = None,
    on_file: Callable[[File], Any] = lambda _file: None,
) -> Iterator[Placed]:
    """Each row of files, which a text or a path names, or of any data in memory. A file's empty rows are skipped.

    A table's header is the line that has one of the `needed` columns; a file's bare value is put under the first.
    Columns in `needed` and `known` are matched in any letter case, and come out as they are spelled there.
    `flag` is the one by which the user can name another column.
    """
    if not isinstance(data, str | Path):
        for number, row in enumerate(rows_in(data)):
            row = plain(row) if hasattr(row, "model_dump") else row
            yield f"Row {number}", respelled(row, needed, known, f"Row {number}") if isinstance(row, Mapping) else row
        return
    needed, rows = [*needed, *(name.partition(".")[0] for name in needed if "." in name and name not in COLUMNS)], 0
    with explained(str(data)):
        files = files_of(data, format)
    for file in files:
        own = format or file.format
        on_file(file)
        try:
            for where, value in read_values(file, own, needed, encoding, quoting):
                record, place = value if isinstance(value, dict) else {needed[0]: value}, f"{file.name}, {where}"
                if own in ("json", "jsonl") or any(cell is not None and cell != "" for cell in record.values()):
                    rows += 1
                    record = _without_nulls(record, needed) if own in ("parquet", "arrow") else record
                    yield place, respelled(file.columns | record if file.columns else record, needed, known, place)
        except NoHeader as found:
            raise missing_column(file.name, needed[:5], found.args[0], flag) from None
    if not rows:
        raise HookscopeError(f"{files[0].name if len(files) == 1 else data} has no rows.")


def rows_in(data: Any, name: str = "prompts") -> Iterable[Any]:
    """A table in memory as dicts. A list's items stay as they are."""
    if isinstance(data, Mapping):
        if any(hasattr(own, "column_names") for own in data.values()):
            raise several_splits("This DatasetDict", list(data), f"as in data[{next(iter(data))!r}]")
        several = "messages" not in data or not is_conversation(data["messages"])
        return rows_of_columns(data, name) if several and are_columns(data) else [data]
    if hasattr(data, "itertuples"):  # pandas
        frame = data.reset_index() if all(data.index.names) and not {*data.index.names} & {*data.columns} else data
        if frame.columns.has_duplicates:
            raise HookscopeError(f"{name} has the column {frame.columns[frame.columns.duplicated()][0]!r} twice.")
        return itertools.chain.from_iterable(_rows_of_frame(frame[at : at + 1024]) for at in range(0, len(frame), 1024))
    if hasattr(data, "to_arrow") and hasattr(data, "columns"):  # polars
        data = data.to_arrow()
    if hasattr(data, "column_names"):  # Arrow, and `datasets` on top of it
        data = data.with_format(None) if hasattr(data, "with_format") else data
        rows = rows_of_batches(data.to_batches()) if hasattr(data, "to_batches") else data
        return (_without_nulls(row, row) for row in rows)
    if isinstance(data, str):
        return [data]
    if not isinstance(data, Iterable):
        raise HookscopeError(f"{name} is a list with an entry for each row, not {data!r:.60}.")
    return data


def _rows_of_frame(frame: Any) -> list[dict[str, Any]]:
    frame = frame.astype(object).where(frame.notna(), None).rename(columns=str)
    return [_without_nulls(row, row) for row in frame.to_dict("records")]


def value_at(record: Mapping[str, Any], path: str) -> Any:
    """A column or, as in `choices.0` and `pair.good`, something inside one. Raises LookupError."""
    if path in record or "." not in path:
        return record[path]
    value: Any = record
    for step in path.split("."):
        value = plain(value)
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # as a table holds it
            try:
                value = parse_json(value, path)
            except HookscopeError:
                raise KeyError(path) from None
        if not isinstance(value, Mapping) and not (isinstance(value, list | tuple) and step.isdecimal()):
            raise KeyError(path)
        value = value[step] if isinstance(value, Mapping) else value[int(step)]
    return value


def messages_in(cell: Any, place: str) -> Any:
    """A table's cell holds them as JSON."""
    return parse_json(cell, place) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell


def respelled(record: Mapping[Any, Any], needed: Sequence[str], known: Sequence[str], place: str) -> dict[str, Any]:
    names = _spelling(tuple(record), (*known, *needed))
    if len(renamed := dict(zip(names, record.values()))) < len(record):
        raise HookscopeError(f"{place}: two columns could be {max(names, key=names.count)!r}. Rename one.")
    return renamed


@lru_cache(16)
def _spelling(given: tuple[Any, ...], wanted: tuple[str, ...]) -> list[Any]:
    spelling = {fold(column): column for column in wanted}
    names = [spelling.get(fold(column), column) if isinstance(column, str) else column for column in given]
    return [column if name in given else name for column, name in zip(given, names)]


def _without_nulls(record: dict[str, Any], needed: Iterable[str]) -> dict[str, Any]:
    """In conversations and tools, since Arrow gives an object the fields of all others in its column, as nulls."""
    if all(type(cell) in (str, int, float, bool) for cell in record.values()):
        return record
    conversing = {*map(fold, needed), *BESIDE}
    return {
        name: _own(plain(cell)) if fold(name) in conversing and is_conversation(plain(cell)) else cell
        for name, cell in record.items()
    }


def _own(value: Any) -> Any:
    """Parquet also gives a map as pairs."""
    value = plain(value) if getattr(value, "dtype", None) == "O" else value
    if isinstance(value, list):
        return _own(dict(value)) if value and isinstance(value[0], tuple) else list(map(_own, value))
    if isinstance(value, dict):
        return {name: _own(inner) for name, inner in value.items() if inner is not None}
    return value


def missing_column(place: str, needed: Sequence[str], columns: Sequence[str], flag: str) -> HookscopeError:
    return HookscopeError(
        f"{place} has no column {' or '.join(map(repr, needed))}. Its columns are {listing(columns)}. "
        f"Rename one, or choose one with {flag}."
    )
