"""Read one file as a stream of values: text, JSON Lines, JSON, CSV, TSV, Parquet, Arrow, xlsx or Inspect's."""

import codecs
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyjson5

from hookscope.chats.conversations import column_of_log, is_conversation
from hookscope.chats.message_formats import is_message
from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.options import FORMATS
from hookscope.core.surrogates import without_escaped_halves
from hookscope.data import inspect_logs
from hookscope.data.arrow import read_arrow
from hookscope.data.limits import MAX_JSON, MAX_JSON_MARKS, MAX_NESTING, MAX_ROW, check_row, too_long
from hookscope.data.locations import File, are_splits, files_of, several_splits
from hookscope.data.tables import Line, read_table

# JSON5 would silently drop the backslash of "\d" or "C:\Users". Matches text up to the first such escape.
_BAD_ESCAPE = re.compile(r"""(?:[^\\]++|\\["'\\/bfnrtu\n])*+(\\.)""")
_NAME_ENCODING = "Name its encoding, as in --encoding cp1252 or utf-16 (encoding=), or save it as UTF-8."

Values = Iterator[tuple[str, Any]]  # each with its place in the file


def read_values(file: File, format: str, needed: Sequence[str], encoding: str | None, quoting: str | None) -> Values:
    """A table's header is the line that has one of the `needed` columns. Raises `NoHeader`."""
    with explained(file.name, encoding), file.opened() as raw:
        if format and format not in FORMATS:
            raise HookscopeError(
                f"Cannot tell how to read {file.name}. Save it as one of {listing(FORMATS)}, or give --format."
            )
        wanted = set(map(fold, needed))
        if format in ("parquet", "arrow"):
            yield from read_arrow(raw, file.name, format)
            return
        if format == "eval":
            yield from inspect_logs.read_eval(file)
            return
        if format == "xlsx":
            from hookscope.data.sheets import read_sheet  # openpyxl is slow to import

            yield from read_sheet(raw, file.name, lambda cell: fold(cell) in wanted)
            return
        stream = _as_text(raw, encoding)
        if format == "json":
            yield from _json(_whole_json("", stream, file.name), file.name, needed)
            return
        lines = _lines(stream, file.name)
        lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
        first = list(itertools.islice(lines, 1))
        if not first:
            return
        format = format or _unnamed_format(first[0][1], needed)
        lines = itertools.chain(first, lines)
        if format in ("csv", "tsv"):
            delimiters = "\t,;|" if format == "tsv" else ",;\t|"
            yield from read_table(lines, file.name, lambda cell: fold(cell) in wanted, delimiters, quoting)
        elif format == "json":
            number, text = first[0]
            yield from _json(_whole_json("\n" * (number - 1) + text, stream, file.name), file.name, needed)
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
    except MemoryError:
        raise HookscopeError(f"{name} unpacks to more than fits into memory. Split it, or its longest row.") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, FileNotFoundError):
            raise HookscopeError(f"Cannot read {name}: No such file or directory. Check the path.") from error
        if getattr(error, "errno", None) or not File(name, name).packing:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise HookscopeError(f"Cannot read {name}: {cause}. Check the path.") from error
        raise HookscopeError(f"Cannot unpack {name} ({first_line(error)}). Download it again, or rename it.") from error


def parse_json(text: str, place: str) -> Any:
    """JSON as people type it: comments, single quotes and trailing commas are fine."""
    if "\\" in text and (bad := _BAD_ESCAPE.match(text)):
        place = _with_line(place, text, bad.end())
        raise HookscopeError(f"{place}: {bad[1]} is not a JSON escape. Write a backslash as \\\\.")
    try:
        return pyjson5.decode(without_escaped_halves(text), maxdepth=MAX_NESTING)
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


def _lines(stream: IO[str], name: str) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: stream.readline(MAX_ROW + 2), ""), 1):
        if len(text) > MAX_ROW + 1:
            raise too_long(f"{name}, line {number}")
        if "\0" in text:
            raise _has_nul(f"{name}, line {number}")
        yield number, text


def _has_nul(place: str) -> HookscopeError:
    return HookscopeError(f"{place} has a NUL byte: it is not UTF-8 text. {_NAME_ENCODING}")


def _whole_json(start: str, stream: IO[str], name: str) -> str:
    """Read the rest of a stream after `start`, and stop as soon as it is too much to parse."""
    pieces, size, marks = [], 0, 0
    for piece in itertools.chain([start], iter(lambda: stream.read(1 << 20), "")):
        pieces.append(piece)
        size, marks = size + len(piece), marks + sum(map(piece.count, ",[{"))
        if size > MAX_JSON or marks > MAX_JSON_MARKS:
            limit = f"{MAX_JSON:,} characters" if size > MAX_JSON else f"{MAX_JSON_MARKS:,} commas and opening brackets"
            raise HookscopeError(f"{name} has more than JSON's limit of {limit}. Use JSON Lines.")
        if "\0" in piece:
            raise _has_nul(name)
    return "".join(pieces)


def _json(text: str, name: str, needed: Sequence[str]) -> Values:
    if not text or text.isspace():
        return
    if inspect_logs.JSON_START.match(text):
        yield from inspect_logs.read_json(text, name)
        return
    rows, is_long = _rows_of_json(parse_json(text, name), name, needed), len(text) > MAX_ROW
    del text  # which would stay in memory for as long as rows are read
    for number, row in enumerate(rows, 1):
        if is_long:
            check_row(row, f"{name}, row {number}")
        yield f"row {number}", row


def _rows_of_json(value: Any, name: str, needed: Sequence[str]) -> Iterable[Any]:
    if isinstance(value, dict):  # {"tasks": [...]}, or a single row
        wrapped = len(value) == 1 and isinstance(inner := next(iter(value.values())), list)
        is_row = (
            "messages" in value or column_of_log(value) or (wrapped and is_conversation(value) and _are_messages(inner))
        )
        if not is_row and are_splits(value):
            raise several_splits(name, list(value), "by saving it to a file of its own")
        names_column = not {*map(fold, value)}.isdisjoint(map(fold, needed))
        if not is_row and names_column and are_columns(value):
            return rows_of_columns(value, name)
        value = inner if wrapped and not is_row else [value]
    if not isinstance(value, list):
        raise HookscopeError(f"{name} holds {value!r:.40}, not a list of rows.")
    if "messages" in needed and _are_messages(value) and not any(fold(column) in needed for column in value[0]):
        return [{"messages": value}]  # one conversation, saved by itself
    return value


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
    return bool(items) and all(map(is_message, items))
