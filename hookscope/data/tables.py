"""Read CSV and TSV. The header is the first line that has a column we need."""

import csv
import itertools
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from hookscope.core.errors import HookscopeError
from hookscope.data.limits import MAX_ROW, too_long

Line = tuple[int, str]
TITLE_LINES = 20  # the header is among so many first lines
_CHOOSE = (
    'If every quote is text and each line a row, give --quoting none (quoting="none"). If quotes enclose cells, give '
    "--quoting csv"
)


class NoHeader(Exception):
    """Its argument is the cells of the line that looks most like one."""


def read_table(
    lines: Iterator[Line], name: str, is_needed: Callable[[str], bool], delimiters: str, quoting: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place and cells. `delimiters` has the likeliest first, and `quoting` is the option of that name."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    head = list(itertools.islice(lines, TITLE_LINES))
    n, delimiter = _find_header([text for _, text in head], is_needed, delimiters)
    start, text = head[n]
    spaced = f"{delimiter} " in text and text.count(f"{delimiter} ") == text.count(delimiter)
    lines = itertools.chain(head[n:], lines)
    one_column, has_quotes = delimiter not in text, '"' in text
    if not quoting and (one_column or delimiter == "\t") and not has_quotes:  # often written without quoting
        lines, again = _twice(lines)
        quoting, lines = _find_quoting(lines, name, delimiter, text), again
    line = start  # on which the row starts that is being read

    def texts() -> Iterator[str]:
        size = 0
        for number, text in lines:
            size = len(text) + (size if number > line else 0)
            if size > MAX_ROW + 1:
                raise too_long(f"{name}: the row from line {line} on", "Split it, or close its quote.")
            yield text

    rule: Any = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
    between = "\0" if one_column and not has_quotes else delimiter
    reader = csv.reader(texts(), delimiter=between, skipinitialspace=spaced, strict=True, quoting=rule)
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [column for column, count in Counter(header).items() if column and count > 1]:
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
        cause = "text follows a closing quote" if "expected after" in str(error) else error
        raise HookscopeError(
            f"{name}, line {line} is not valid CSV ({cause}). Close each quote, and write a quote inside "
            'quoted text as "". If every quote is text, give --quoting none (quoting="none").'
        ) from None


def _find_quoting(lines: Iterator[Line], name: str, delimiter: str, header: str) -> str:
    """Say "csv" if every cell keeps to the rules of quoting, and otherwise "none".

    Where quotes join lines, the two readings differ in their rows. The table is then refused unless just one fits.
    """
    one_column, inside = delimiter not in header, '(?:[^"]++|"")*+'
    cell = rf'(?: *"{inside}"|[^"\n{re.escape(delimiter)}]*+)'
    before = "" if one_column else f"(?:{cell}{re.escape(delimiter)})*+"
    valid = re.compile(rf'{before}(?:{cell}\n?|(?P<unclosed> *"{inside}))')
    least, most = header.rstrip().count(delimiter), header.count(delimiter)
    opened = broken = 0  # the line on which the open quote began, and the first line that breaks the rules
    joined, each_is_a_row = None, True
    for number, text in lines:
        if not one_column and text.strip():
            each_is_a_row &= text.count(delimiter) >= least and text.rstrip().count(delimiter) <= most
        if opened and (found := valid.fullmatch(f'"{text}')):
            if not found["unclosed"]:
                joined, opened = joined or (opened, number), 0
        elif one_column or '"' in text:
            found = valid.fullmatch(text)
            broken = broken or opened or (0 if found else number)
            opened = number if found and found["unclosed"] else 0
    broken = broken or opened
    if joined:
        doubt = f"{name}, line {joined[0]}: a quoted cell runs on to line {joined[1]}, but"
        if broken and (one_column or not each_is_a_row):
            raise HookscopeError(
                f"{doubt} line {broken} breaks the rules of quoting. {_CHOOSE}, and enclose each cell that starts "
                'with a quote, with "" for the quotes inside.'
            )
        if not broken and not one_column and each_is_a_row:
            raise HookscopeError(f"{doubt} each of those lines has the cells of a whole row. {_CHOOSE}.")
    return "none" if broken else "csv"


def _twice(lines: Iterator[Line]) -> tuple[Iterator[Line], Iterator[Line]]:
    """Give the lines, and then once more those that were taken. They wait in a file, since a pipe cannot go back."""
    file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115

    def first() -> Iterator[Line]:
        for line in lines:
            pickle.dump(line, file)
            yield line

    def again() -> Iterator[Line]:
        with file:
            end = file.tell()
            file.seek(0)
            while file.tell() < end:
                yield pickle.load(file)

    return first(), again()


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
