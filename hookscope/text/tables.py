"""Read CSV and TSV. The header is the first line that has a column we need."""

import csv
import itertools
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from hookscope.core.errors import HookscopeError

Line = tuple[int, str]
_TITLE_LINES = 20


class NoHeader(Exception):
    """Its argument is the cells of the line that looks most like one."""


def read_table(
    lines: Iterator[Line], name: str, is_needed: Callable[[str], bool], delimiters: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place and cells. `delimiters` has the likeliest first."""
    head = list(itertools.islice(lines, _TITLE_LINES))
    n, delimiter = _find_header([text for _, text in head], is_needed, delimiters)
    start, text = head[n]
    spaced = f"{delimiter} " in text and text.count(f"{delimiter} ") == text.count(delimiter)
    texts: Iterator[str] = (text for _, text in itertools.chain(head[n:], lines))
    one_column, quoted = delimiter not in text, True
    if (one_column or delimiter == "\t") and '"' not in text:  # these are often written without quoting
        quoted, texts = _follows_quoting(texts, delimiter, one_column)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    between = "\0" if one_column and not quoted else delimiter
    reader = csv.reader(texts, delimiter=between, skipinitialspace=spaced, strict=True, quoting=quoting)
    line = start
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [column for column in header if column and header.count(column) > 1]:
            raise HookscopeError(f"{name}, line {start}: the header has {twice[0]!r} twice. Rename one.")
        width = max(n for n, column in enumerate(header, 1) if column)
        line = start + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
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


def _follows_quoting(texts: Iterator[str], delimiter: str, one_column: bool) -> tuple[bool, Iterator[str]]:
    """Whether every cell keeps to the rules. If one does not, every quote is text. The lines wait in a file."""
    cell = rf"""(?:\ *"(?:[^"]|"")*+"|[^"\n{re.escape(delimiter)}]*+)"""
    row = re.compile(rf"{cell}\n?" if one_column else rf"{cell}(?:{re.escape(delimiter)}{cell})*+\n?")
    file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
    follows, begun, size, quotes = True, list[str](), 0, 0
    for text in texts:
        pickle.dump(text, file)
        if follows and (begun or '"' in text or one_column):
            begun.append(text)
            size, quotes = size + len(text), quotes + text.count('"')
            if quotes % 2 == 0 or size > csv.field_size_limit():
                follows, begun, size, quotes = bool(row.fullmatch("".join(begun))), [], 0, 0

    def again() -> Iterator[str]:
        with file:
            end = file.tell()
            file.seek(0)
            while file.tell() < end:
                yield pickle.load(file)

    return follows and not begun, again()


def _find_header(head: list[str], is_needed: Callable[[str], bool], delimiters: str) -> tuple[int, str]:
    """The header's place and delimiter. Lines above it, such as a title, have one cell or fewer than it."""
    for n, text in enumerate(head):
        for delimiter in delimiters:
            cells = _cells(text, delimiter)
            if any(map(is_needed, cells)):
                above = max((_cells(line, delimiter) for line in head[:n]), key=len, default=[])
                if len(above) >= max(2, len(cells)):  # that was the header, and this is a row
                    raise NoHeader(above)
                return n, delimiter
    splits = [_cells(text, delimiter) for text in head for delimiter in delimiters]
    raise NoHeader(next((cells for cells in splits if len(cells) > 1), splits[0]))


def _cells(text: str, delimiter: str) -> list[str]:
    row = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell for cell in row if cell.strip()]
