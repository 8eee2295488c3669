"""Read users' files as a stream of records: text, JSON Lines, JSON, CSV, TSV and Parquet."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyjson5

from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.text.conversations import BESIDE, COLUMNS, REQUEST_COLUMN, is_conversation, is_request
from hookscope.text.tables import Line, NoHeader, read_table

FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "parquet")
MAX_ROW, MAX_JSON, MAX_NESTING = 8 << 20, 512 << 20, 32  # characters, characters, levels
_SUFFIXES = {"text": "txt", "ndjson": "jsonl", "json5": "json", "tab": "tsv", "pq": "parquet"}
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# JSON5 would silently drop the backslash of "\d" or "C:\Users". Matches text up to the first such escape.
_BAD_ESCAPE = re.compile(r"""(?:[^\\]++|\\["'\\/bfnrtu\n])*+(\\.)""")

Placed = tuple[str, dict[str, Any]]  # where a record is, for messages, and the record


def read_records(
    path: str | Path,
    needed: Sequence[str],
    known: Sequence[str] = (),
    format: str | None = None,
    flag: str = "--text-column",
) -> Iterator[Placed]:
    """Each row of a file, or of standard input for "-". Empty rows are skipped.

    A table's header is the line that has one of the `needed` columns; a bare value is put under the first.
    Columns in `needed` and `known` are matched in any letter case, and come out as they are spelled there.
    `flag` is the one by which the user can name another column.
    """
    name = "standard input" if str(path) == "-" else str(path)
    inner = Path(path).with_suffix("") if Path(path).suffix.lower() in _UNPACKERS else Path(path)
    suffix = inner.suffix.lower().lstrip(".")
    format = format or _SUFFIXES.get(suffix, suffix)
    spelling = {fold(column): column for column in (*known, *needed)}
    rows = 0
    try:
        with _explained(name):
            for place, value in _values(Path(path).expanduser(), name, format, needed):
                record = value if isinstance(value, dict) else {needed[0]: value}
                if any(cell is not None and cell != "" for cell in record.values()) or format in ("json", "jsonl"):
                    rows += 1
                    yield f"{name}, {place}", _respelled(record, spelling, f"{name}, {place}")
    except NoHeader as found:
        raise missing_column(name, needed, found.args[0], flag) from None
    if not rows:
        raise HookscopeError(f"{name} has no rows.")


def read_prompts(
    path: str | Path, column: str | None, span_column: str | None, format: str | None
) -> Iterator[tuple[Any, str, dict[str, Any], Any]]:
    """Each row's prompt, place, columns and span."""
    needed, looks_for_requests = [column] if column else ["prompt", "text", *COLUMNS], column is None
    for place, record in read_records(path, needed, [span_column] if span_column else [], format):
        if column is None:
            column = REQUEST_COLUMN if is_request(record) else _prompt_column(record, place)
        if column is None or column not in record:
            raise missing_column(place, [column] if column else needed[:5], list(record), "--text-column")
        if span_column and span_column not in record:
            raise HookscopeError(f"{place} has no column {span_column!r} for spans. It has {listing(record)}.")
        value = messages_in(record[column], place) if column in COLUMNS else record[column]
        if column == REQUEST_COLUMN and (looks_for_requests or (is_request(record) and is_conversation(value))):
            value = record
        yield value, place, record, record[span_column] if span_column else None


def _prompt_column(record: dict[str, Any], place: str) -> str | None:
    found: list[str] = [name for name in ("prompt", "text", "messages") if name in record]
    found = found or [name for name in COLUMNS if name in record]
    if len(found) > 1:
        raise HookscopeError(f"{place} has the columns {listing(found)}. Choose one with --text-column.")
    return next(iter(found), None)


def messages_in(cell: Any, place: str) -> Any:
    """A table's cell holds them as JSON."""
    return parse_json(cell, place) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell


def read_text(path: str | Path) -> str:
    """A whole file, or standard input for "-"."""
    name = "standard input" if str(path) == "-" else str(path)
    with _explained(name), _opened(Path(path).expanduser()) as file:
        text = file.read(MAX_ROW + 1)
    if len(text) > MAX_ROW or "\0" in text:
        raise HookscopeError(f"{name} is not UTF-8 text of at most {MAX_ROW:,} characters. Save it as that.")
    return text


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    piped = str(path) == "-"
    with ExitStack() as files:
        raw = files.enter_context(open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped))  # noqa: PTH123
        if unpack := _UNPACKERS.get(path.suffix.lower()):
            raw = files.enter_context(unpack(raw))
        yield io.TextIOWrapper(raw, encoding="utf-8-sig")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise HookscopeError(f"{name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise HookscopeError(f"Cannot unpack {name} ({first_line(error)}). Download it again, or rename it.") from error
    except OSError as error:
        raise HookscopeError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error


def parse_json(text: str, place: str) -> Any:
    """JSON as people type it: comments, single quotes and trailing commas are fine."""
    if bad := _BAD_ESCAPE.match(text):
        place = _with_line(place, text, bad.end())
        raise HookscopeError(f"{place}: {bad[1]} is not a JSON escape. Write a backslash as \\\\.")
    try:
        return pyjson5.decode(text, maxdepth=MAX_NESTING)
    except pyjson5.Json5NestingTooDeep:
        raise HookscopeError(f"{place} nests deeper than the limit of {MAX_NESTING} levels.") from None
    except pyjson5.Json5Exception as error:
        near = re.search(r"near (\d+)", str(error.message))
        place = _with_line(place, text, int(near[1]) if near else 0)
        raise HookscopeError(
            f"{place} is not valid JSON ({error.message}). Mend it, or name the right --format: "
            "json is one list, jsonl has one object a line."
        ) from None


def _with_line(place: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{place}, line {line}" if line > 1 else place


def fold(column: str) -> str:
    return column.strip().casefold()


def _respelled(record: dict[str, Any], spelling: dict[str, str], place: str) -> dict[str, Any]:
    renamed = {}
    for column, value in record.items():
        name = spelling.get(fold(column), column)
        name = column if name in record else name
        if name in renamed:
            raise HookscopeError(f"{place}: two columns could be {name!r}. Rename one.")
        renamed[name] = value
    return renamed


def _values(path: Path, name: str, format: str, needed: Sequence[str]) -> Iterator[tuple[str, Any]]:
    with _opened(path) as file:
        if format and format not in FORMATS:
            raise HookscopeError(
                f"Cannot tell how to read {name}. Save it as one of {listing(FORMATS)}, or give --format."
            )
        if format == "parquet":
            yield from _parquet(file.buffer, name, {*map(fold, needed), *BESIDE})
            return
        lines = _lines(file, name, MAX_JSON if format == "json" else MAX_ROW)
        lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
        first = list(itertools.islice(lines, 1))
        if not first:
            return
        format = format or _unnamed_format(first[0][1], needed)
        lines = itertools.chain(first, lines)
        if format in ("csv", "tsv"):
            csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
            wanted = set(map(fold, needed))
            yield from read_table(
                lines, name, lambda cell: fold(cell) in wanted, "\t,;|" if format == "tsv" else ",;\t|"
            )
        elif format == "json":
            yield from _json(lines, name, first[0][0], needed)
        else:
            for number, text in lines:
                text = text.removeprefix("\ufeff").removesuffix("\n")  # files joined by `cat` have a mark each
                if text.strip():
                    yield f"line {number}", text if format == "txt" else parse_json(text, f"{name}, line {number}")


def _unnamed_format(first: str, needed: Sequence[str]) -> str:
    """For a pipe: JSON shows in its first characters, and a table in its header."""
    if re.match(r'\s*\{\s*"', first):
        return "jsonl"
    if re.match(r'\s*\[\s*([\[{"]|$)', first):
        return "json"
    cells = {fold(cell.strip('"\n ')) for cell in re.split("[,;\t]", first)}
    return "csv" if cells & set(map(fold, needed)) else "txt"


def _lines(file: IO[str], name: str, limit: int) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(limit + 2), ""), 1):
        if len(text) > limit + 1:
            raise HookscopeError(f"{name}, line {number} is longer than the limit of {limit:,} characters. Split it.")
        if "\0" in text:
            raise HookscopeError(f"{name}, line {number} has a NUL byte: it is not UTF-8 text. Save it as UTF-8.")
        yield number, text


def _json(lines: Iterator[Line], name: str, start: int, needed: Sequence[str]) -> Iterator[tuple[str, Any]]:
    pieces, size = ["\n" * (start - 1)], 0
    for _, text in lines:
        pieces.append(text)
        if (size := size + len(text)) > MAX_JSON:
            raise HookscopeError(f"{name} is longer than JSON's limit of {MAX_JSON:,} characters. Use JSON Lines.")
    value = parse_json("".join(pieces), name)
    if isinstance(value, dict):  # {"tasks": [...]}, or a single row
        wrapped = len(value) == 1 and isinstance(inner := next(iter(value.values())), list)
        is_row = (
            "messages" in value or is_request(value) or (wrapped and is_conversation(value) and _are_messages(inner))
        )
        value = inner if wrapped and not is_row else [value]
    if not isinstance(value, list):
        raise HookscopeError(f"{name} holds {value!r:.40}, not a list of rows.")
    if "messages" in needed and _are_messages(value) and not any(fold(column) in needed for column in value[0]):
        value = [{"messages": value}]  # one conversation, saved by itself
    for number, row in enumerate(value, 1):
        yield f"row {number}", row


def _are_messages(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def _parquet(file: Any, name: str, conversing: set[str]) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=64, use_threads=False)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            if sum(len(cell) for cell in record.values() if isinstance(cell, str | bytes)) > MAX_ROW:
                raise HookscopeError(f"{name}, row {number} is longer than the limit of {MAX_ROW:,} characters.")
            yield f"row {number}", {c: _own(cell) if fold(c) in conversing else cell for c, cell in record.items()}
    except pyarrow.ArrowException as error:
        raise HookscopeError(f"{name} cannot be read as Parquet ({first_line(error)}).") from error


def _own(value: Any) -> Any:
    """Parquet gives an object the fields of all others in its column, as nulls; and it gives a map as pairs."""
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
