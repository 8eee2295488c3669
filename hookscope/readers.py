"""Read users' files as a stream of records: text, JSON Lines, JSON, CSV, TSV and Parquet."""

import csv
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyjson5

from hookscope.errors import HookscopeError, first_line, listing

FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "parquet")
MAX_ROW, MAX_JSON, MAX_NESTING = 8 << 20, 512 << 20, 32  # characters, characters, levels
_SUFFIXES = {"text": "txt", "ndjson": "jsonl", "json5": "json", "tab": "tsv", "pq": "parquet"}
_TITLE_LINES = 20
# JSON5 would silently drop the backslash of "\d" or "C:\Users". Matches text up to the first such escape.
_BAD_ESCAPE = re.compile(r"""(?:[^\\]++|\\["'\\/bfnrtu\n])*+(\\.)""")

Line = tuple[int, str]
Placed = tuple[str, dict[str, Any]]  # where a record is, for messages, and the record


def read_records(
    path: str | Path, needed: Sequence[str], known: Sequence[str] = (), format: str | None = None
) -> Iterator[Placed]:
    """Each row of a file, or of standard input for "-". Empty rows are skipped.

    A table's header is the line that has one of the `needed` columns; a bare value is put under the first.
    Columns in `needed` and `known` are matched in any letter case, and come out as they are spelled there.
    """
    name = "standard input" if str(path) == "-" else str(path)
    suffix = Path(path).suffix.lower().lstrip(".")
    format = format or _SUFFIXES.get(suffix, suffix)
    spelling = {_fold(column): column for column in (*known, *needed)}
    rows = 0
    try:
        for place, value in _values(Path(path).expanduser(), name, format, needed):
            record = value if isinstance(value, dict) else {needed[0]: value}
            if any(cell is not None and cell != "" for cell in record.values()) or format in ("json", "jsonl"):
                rows += 1
                yield f"{name}, {place}", _respelled(record, spelling, f"{name}, {place}")
    except UnicodeDecodeError:
        raise HookscopeError(f"{name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except OSError as error:
        raise HookscopeError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error
    if not rows:
        raise HookscopeError(f"{name} has no rows.")


def read_prompts(
    path: str | Path, column: str | None, span_column: str | None, format: str | None
) -> Iterator[tuple[Any, str, dict[str, Any], Any]]:
    """Each row's prompt, place, columns and span."""
    needed = [column] if column else ["prompt", "text", "messages"]
    for place, record in read_records(path, needed, [span_column] if span_column else [], format):
        if column is None:
            found = [name for name in needed if name in record]
            if len(found) > 1:
                raise HookscopeError(f"{place} has the columns {listing(found)}. Choose one with --text-column.")
            column = next(iter(found), None)
        if column is None or column not in record:
            raise missing_column(place, [column] if column else needed, list(record))
        if span_column and span_column not in record:
            raise HookscopeError(f"{place} has no column {span_column!r} for spans. It has {listing(record)}.")
        value = record[column]
        if column == "messages" and isinstance(value, str) and value.lstrip().startswith("["):  # in a table's cell
            value = parse_json(value, place)
        yield value, place, record, record[span_column] if span_column else None


def parse_json(text: str, place: str) -> Any:
    """JSON as people type it: comments, single quotes and trailing commas are fine."""
    if bad := _BAD_ESCAPE.match(text):
        line = text.count("\n", 0, bad.end())
        place += f", line {line + 1}" * bool(line)
        raise HookscopeError(f"{place}: {bad[1]} is not a JSON escape. Write a backslash as \\\\.")
    try:
        return pyjson5.decode(text, maxdepth=MAX_NESTING)
    except pyjson5.Json5NestingTooDeep:
        raise HookscopeError(f"{place} nests deeper than the limit of {MAX_NESTING} levels.") from None
    except pyjson5.Json5Exception as error:
        near = re.search(r"near (\d+)", str(error.message))
        line = text.count("\n", 0, int(near[1])) if near else 0
        place += f", line {line + 1}" * bool(line)
        raise HookscopeError(
            f"{place} is not valid JSON ({error.message}). Mend it, or name the right --format: "
            "json is one list, jsonl has one object a line."
        ) from None


def _fold(column: str) -> str:
    return column.strip().casefold()


def _respelled(record: dict[str, Any], spelling: dict[str, str], place: str) -> dict[str, Any]:
    renamed = {}
    for column, value in record.items():
        name = spelling.get(_fold(column), column)
        name = column if name in record else name
        if name in renamed:
            raise HookscopeError(f"{place}: two columns could be {name!r}. Rename one.")
        renamed[name] = value
    return renamed


def _values(path: Path, name: str, format: str, needed: Sequence[str]) -> Iterator[tuple[str, Any]]:
    piped = str(path) == "-"
    with open(sys.stdin.fileno() if piped else path, encoding="utf-8-sig", closefd=not piped) as file:
        if format and format not in FORMATS:
            raise HookscopeError(
                f"Cannot tell how to read {name}. Save it as one of {listing(FORMATS)}, or give --format."
            )
        if format == "parquet":
            yield from _parquet(file.buffer, name)
            return
        lines = _lines(file, name, MAX_JSON if format == "json" else MAX_ROW)
        lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
        first = list(itertools.islice(lines, 1))
        if not first:
            return
        format = format or _unnamed_format(first[0][1], needed)
        lines = itertools.chain(first, lines)
        if format in ("csv", "tsv"):
            yield from _table(lines, name, needed, "\t,;|" if format == "tsv" else ",;\t|")
        elif format == "json":
            yield from _json(lines, name, first[0][0])
        else:
            for number, text in (line for line in lines if line[1].strip()):
                text = text.removesuffix("\n")
                yield f"line {number}", text if format == "txt" else parse_json(text, f"{name}, line {number}")


def _unnamed_format(first: str, needed: Sequence[str]) -> str:
    """For a pipe: JSON shows in its first characters, and a table in its header."""
    if re.match(r'\s*\{\s*"', first):
        return "jsonl"
    if re.match(r'\s*\[\s*([\[{"]|$)', first):
        return "json"
    cells = {_fold(cell.strip('"\n ')) for cell in re.split("[,;\t]", first)}
    return "csv" if cells & set(map(_fold, needed)) else "txt"


def _lines(file: IO[str], name: str, limit: int) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(limit + 2), ""), 1):
        if len(text) > limit + 1:
            raise HookscopeError(f"{name}, line {number} is longer than the limit of {limit:,} characters. Split it.")
        if "\0" in text:
            raise HookscopeError(f"{name}, line {number} has a NUL byte: it is not UTF-8 text. Save it as UTF-8.")
        yield number, text.removeprefix("\ufeff")  # files joined by `cat` have a mark each


def _json(lines: Iterator[Line], name: str, start: int) -> Iterator[tuple[str, Any]]:
    pieces, size = ["\n" * (start - 1)], 0
    for _, text in lines:
        pieces.append(text)
        if (size := size + len(text)) > MAX_JSON:
            raise HookscopeError(f"{name} is longer than JSON's limit of {MAX_JSON:,} characters. Use JSON Lines.")
    value = parse_json("".join(pieces), name)
    if isinstance(value, dict):  # {"tasks": [...]}, or a single row
        wrapped = len(value) == 1 and "messages" not in value and isinstance(next(iter(value.values())), list)
        value = next(iter(value.values())) if wrapped else [value]
    if not isinstance(value, list):
        raise HookscopeError(f"{name} holds {value!r:.40}, not a list of rows.")
    for number, row in enumerate(value, 1):
        yield f"row {number}", row


def _parquet(file: Any, name: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=64, use_threads=False)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            if sum(len(cell) for cell in record.values() if isinstance(cell, str | bytes)) > MAX_ROW:
                raise HookscopeError(f"{name}, row {number} is longer than the limit of {MAX_ROW:,} characters.")
            yield f"row {number}", record
    except pyarrow.ArrowException as error:
        raise HookscopeError(f"{name} cannot be read as Parquet ({first_line(error)}).") from error


def _find_header(head: list[Line], name: str, needed: Sequence[str], delimiters: str) -> tuple[int, str]:
    """The header's place in `head`, and its delimiter. Only narrower lines, such as a title, may come before."""
    wanted, found, widest = set(map(_fold, needed)), [], list[str]()
    for delimiter in delimiters:
        above = 0
        for n, (_, text) in enumerate(head):
            row = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            cells = [cell for cell in row if cell.strip()]
            if wanted & set(map(_fold, cells)) and (above < len(cells) or above == 1):
                found.append((-len(cells), n, delimiters.index(delimiter)))
            above = max(above, len(cells))
            widest = cells if len(cells) > len(widest) and (n == 0 or len(widest) == 1) else widest
    if not found:
        raise missing_column(name, needed, widest)
    _, n, delimiter_number = min(found)
    return n, delimiters[delimiter_number]


def missing_column(place: str, needed: Sequence[str], columns: Sequence[str]) -> HookscopeError:
    return HookscopeError(
        f"{place} has no column {' or '.join(map(repr, needed))}. Its columns are {listing(columns)}. "
        "Rename one, or choose one with capture's --text-column."
    )


def _table(lines: Iterator[Line], name: str, needed: Sequence[str], delimiters: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    head = list(itertools.islice(lines, _TITLE_LINES))
    n, delimiter = _find_header(head, name, needed, delimiters)
    start, text = head[n]
    spaced = f"{delimiter} " in text and text.count(f"{delimiter} ") == text.count(delimiter)
    texts = (text for _, text in itertools.chain(head[n:], lines))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start
    try:
        header = [cell.strip() for cell in next(reader)]
        for column in (column for column in header if column and header.count(column) > 1):
            raise HookscopeError(f"{name}, line {start}: the header has {column!r} twice. Rename one.")
        width = max(n for n, column in enumerate(header, 1) if column)
        line = start + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    raise HookscopeError(
                        f"{name}, line {line} has {len(cells)} cells, and the header has {width}. Fill the row, "
                        f"or put quotes around text that holds {delimiter!r} or a line break."
                    )
                columns = enumerate(zip(header, cells), 1)
                yield f"line {line}", {column or f"column {n}": cell for n, (column, cell) in columns if column or cell}
            line = start + reader.line_num
    except csv.Error as error:
        raise HookscopeError(
            f"{name}, line {line} is not valid CSV ({error}). Close each quote, and write a quote inside "
            'quoted text as "".'
        ) from None
