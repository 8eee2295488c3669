"""Read one file as a stream of values: text, JSON Lines, JSON, CSV, TSV, Parquet, Arrow or xlsx."""

import codecs
import csv
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyjson5

from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.options import FORMATS
from hookscope.text.conversations import is_conversation, is_request
from hookscope.text.locations import File, are_splits, files_of, several_splits
from hookscope.text.tables import Line, read_table

MAX_ROW, MAX_JSON, MAX_NESTING = 8 << 20, 512 << 20, 32  # characters, characters, levels
# JSON5 would silently drop the backslash of "\d" or "C:\Users". Matches text up to the first such escape.
_BAD_ESCAPE = re.compile(r"""(?:[^\\]++|\\["'\\/bfnrtu\n])*+(\\.)""")
_NAME_ENCODING = "Name its encoding, as in --encoding cp1252 or utf-16 (encoding=), or save it as UTF-8."

Values = Iterator[tuple[str, Any]]  # each with its place in the file


def read_values(file: File, format: str, needed: Sequence[str], encoding: str | None) -> Values:
    """A table's header is the line that has one of the `needed` columns. Raises `NoHeader`."""
    with explained(file.name, encoding), file.opened() as raw:
        if format and format not in FORMATS:
            raise HookscopeError(
                f"Cannot tell how to read {file.name}. Save it as one of {listing(FORMATS)}, or give --format."
            )
        wanted = set(map(fold, needed))
        if format in ("parquet", "arrow"):
            yield from _arrow(raw, file.name, format)
            return
        if format == "xlsx":
            yield from _sheet(raw, file.name, lambda cell: fold(cell) in wanted)
            return
        if format == "json" and file.system:  # which is read whole
            _require_json_fits(file, encoding)
        lines = _lines(_as_text(raw, encoding), file.name, MAX_JSON if format == "json" else MAX_ROW)
        lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
        first = list(itertools.islice(lines, 1))
        if not first:
            return
        format = format or _unnamed_format(first[0][1], needed)
        lines = itertools.chain(first, lines)
        if format in ("csv", "tsv"):
            csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
            delimiters = "\t,;|" if format == "tsv" else ",;\t|"
            yield from read_table(lines, file.name, lambda cell: fold(cell) in wanted, delimiters)
        elif format == "json":
            yield from _json(lines, file.name, first[0][0], needed)
        else:
            for number, text in lines:
                text = text.removeprefix("\ufeff").removesuffix("\n")  # files joined by `cat` have a mark each
                if text.strip():
                    yield f"line {number}", text if format == "txt" else parse_json(text, f"{file.name}, line {number}")


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A whole file, or standard input for "-"."""
    with explained(str(path), encoding):
        file, *more = files_of(path)
        if more:
            raise HookscopeError(f"{path} stands for several files. Name one.")
        with file.opened() as raw:
            text = _as_text(raw, encoding).read(MAX_ROW + 1)
    if len(text) > MAX_ROW or "\0" in text:
        raise HookscopeError(f"{file.name} is not UTF-8 text of at most {MAX_ROW:,} characters. Save it as that.")
    return text


def _as_text(raw: Any, encoding: str | None) -> io.TextIOWrapper:
    try:
        name = codecs.lookup(encoding or "utf-8").name
        return io.TextIOWrapper(raw, encoding="utf-8-sig" if name == "utf-8" else name)
    except LookupError:
        raise HookscopeError(f"The encoding {encoding!r} is unknown. Give one such as cp1252 or utf-16.") from None


@contextmanager
def explained(name: str, encoding: str | None = None) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise HookscopeError(f"{name} is not {encoding or 'UTF-8'} text. {_NAME_ENCODING}") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, FileNotFoundError):
            raise HookscopeError(f"Cannot read {name}: No such file or directory. Check the path.") from error
        if getattr(error, "errno", None) or not name.lower().endswith((".gz", ".bz2", ".xz", ".zst")):
            cause = getattr(error, "strerror", None) or first_line(error)
            raise HookscopeError(f"Cannot read {name}: {cause}. Check the path.") from error
        raise HookscopeError(f"Cannot unpack {name} ({first_line(error)}). Download it again, or rename it.") from error


def parse_json(text: str, place: str) -> Any:
    """JSON as people type it: comments, single quotes and trailing commas are fine."""
    if "\\" in text and (bad := _BAD_ESCAPE.match(text)):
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
            raise HookscopeError(f"{name}, line {number} has a NUL byte: it is not UTF-8 text. {_NAME_ENCODING}")
        yield number, text


def _require_json_fits(file: File, encoding: str | None) -> None:
    """By a pass that holds nothing."""
    with file.opened() as raw:
        text = _as_text(raw, encoding)
        if any(size > MAX_JSON for size in itertools.accumulate(map(len, iter(lambda: text.read(1 << 20), "")))):
            raise _too_long(file.name)


def _too_long(name: str) -> HookscopeError:
    return HookscopeError(f"{name} is longer than JSON's limit of {MAX_JSON:,} characters. Use JSON Lines.")


def _json(lines: Iterator[Line], name: str, start: int, needed: Sequence[str]) -> Iterator[tuple[str, Any]]:
    pieces, size = ["\n" * (start - 1)], 0
    for _, text in lines:
        pieces.append(text)
        if (size := size + len(text)) > MAX_JSON:
            raise _too_long(name)
    value = parse_json("".join(pieces), name)
    if isinstance(value, dict):  # {"tasks": [...]}, or a single row
        wrapped = len(value) == 1 and isinstance(inner := next(iter(value.values())), list)
        is_row = (
            "messages" in value or is_request(value) or (wrapped and is_conversation(value) and _are_messages(inner))
        )
        if not is_row and are_splits(value):
            raise several_splits(name, list(value), "by saving it to a file of its own")
        names_column = not {*map(fold, value)}.isdisjoint(map(fold, needed))
        if not is_row and names_column and are_columns(value):
            value = list(rows_of_columns(value, name))
        else:
            value = inner if wrapped and not is_row else [value]
    if not isinstance(value, list):
        raise HookscopeError(f"{name} holds {value!r:.40}, not a list of rows.")
    if "messages" in needed and _are_messages(value) and not any(fold(column) in needed for column in value[0]):
        value = [{"messages": value}]  # one conversation, saved by itself
    for number, row in enumerate(value, 1):
        yield f"row {number}", row


def are_columns(value: Mapping[Any, Any]) -> bool:
    """Whether each entry is a list with a value for each row, and so neither a conversation nor one row's ids."""
    lists = [own for own in value.values() if isinstance(own, list | tuple | range) or _has_axes(own)]
    if not lists or len(lists) < len(value) or any(isinstance(own, list) and _are_messages(own) for own in lists):
        return False
    firsts = [next(iter(own), None) for own in lists]
    may_be_ids = not value.keys().isdisjoint(("input_ids", "prompt", "text"))
    return not may_be_ids or any(
        isinstance(first, str | list | tuple | Mapping) or _has_axes(first) for first in firsts
    )


def _has_axes(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def rows_of_columns(columns: Mapping[Any, Any], name: str) -> Iterator[dict[Any, Any]]:
    if len({len(own) for own in columns.values()}) > 1:
        lengths = ", ".join(f"{column!r} has {len(own)}" for column, own in columns.items())
        raise HookscopeError(f"{name}: the columns differ in length ({lengths}). Give each a value for every row.")
    return (dict(zip(columns, cells)) for cells in zip(*columns.values()))


def _are_messages(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items)


def _arrow(raw: Any, name: str, format: str) -> Values:
    import pyarrow.parquet

    try:
        if format == "parquet":
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(batch_size=64, use_threads=False)
        elif raw.read(6) == b"ARROW1":  # else a stream, as `datasets` writes
            reader = pyarrow.ipc.open_file(raw)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            raw.seek(0)
            batches = pyarrow.ipc.open_stream(raw)
        for number, record in enumerate(rows_of_batches(batches), 1):
            if sum(len(cell) for cell in record.values() if isinstance(cell, str | bytes)) > MAX_ROW:
                raise HookscopeError(f"{name}, row {number} is longer than the limit of {MAX_ROW:,} characters.")
            yield f"row {number}", record
    except (pyarrow.ArrowException, io.UnsupportedOperation) as error:
        raise HookscopeError(f"{name} cannot be read as {format.title()} ({first_line(error)}).") from error


def rows_of_batches(batches: Any) -> Iterator[dict[str, Any]]:
    return (
        row for batch in batches for start in range(0, len(batch), 64) for row in batch.slice(start, 64).to_pylist()
    )


def _sheet(raw: Any, name: str, is_needed: Callable[[str], bool]) -> Values:
    """The one sheet that has a needed column, as if it had been saved as CSV."""
    import openpyxl

    def lines(sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # which some programs write wrongly
        width = 0
        (typed := formulas[sheet.title]).reset_dimensions()
        both = zip(sheet.iter_rows(values_only=True), typed.iter_rows(values_only=True))
        for number, (cells, as_typed) in enumerate(both, 1):
            if all(cell is None for cell in cells) and any(as_typed) and book.calculation.fullCalcOnLoad:
                raise HookscopeError(f"{name}, row {number} has formulas without values. Save it from a spreadsheet.")
            width = max(width, len(cells))
            texts = [_cell_text(cell).replace('"', '""') for cell in (*cells, *[None] * (width - len(cells)))]
            yield number, ",".join(f'"{text}"' for text in texts) + "\n"

    def has_column(sheet: Any) -> bool:
        return any(is_needed(str(cell)) for cells in sheet.iter_rows(max_row=20, values_only=True) for cell in cells)

    try:
        book, formulas = (openpyxl.load_workbook(raw, read_only=True, data_only=own) for own in (True, False))
        sheets = list(filter(has_column, book.worksheets)) or book.worksheets[:1]
        if len(sheets) > 1:
            titles = listing(sheet.title for sheet in sheets)
            raise HookscopeError(f"{name} has prompts in the sheets {titles}. Save the one that you mean by itself.")
        if any(sheets[0].iter_rows(values_only=True)):
            for place, row in read_table(lines(sheets[0]), name, is_needed, ","):
                yield place.replace("line", "row"), row
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:  # the last is that of XML
        raise HookscopeError(f"{name} cannot be read as xlsx ({first_line(error)}). Save it as that again.") from error


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(cell, str):
        return re.sub(r"\r\n?", "\n", unescape(cell))
    return "" if cell is None else str(cell).upper() if isinstance(cell, bool) else str(cell).removesuffix(" 00:00:00")
