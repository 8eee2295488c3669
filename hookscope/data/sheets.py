"""Read the sheet of an xlsx file that has the prompts, as its user sees it."""

import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any
from xml.etree import ElementTree

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHEET_MAIN_NS

from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.surrogates import without_halves
from hookscope.data.limits import MAX_XLSX, check_row
from hookscope.data.tables import TITLE_LINES, Line, read_table

Merges = dict[
    int, dict[int, int]
]  # from a merged cell's first row and its column, which counts from 0, to its last row
_ROW, _FORMULA, _VALUE, _MERGE, _CALCULATION = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "f", "v", "mergeCell", "calcPr")
)


def read_sheet(raw: IO[bytes], name: str, is_needed: Callable[[str], bool]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give each row's place and cells, from the one sheet that has a needed column."""

    def has_column(sheet: Any) -> bool:
        head = sheet.iter_rows(max_row=TITLE_LINES, values_only=True)
        return any(is_needed(str(cell)) for cells in head for cell in cells)

    try:
        reader = ExcelReader(raw, read_only=True, data_only=True, keep_links=False)
        if (size := sum(part.file_size for part in reader.archive.infolist())) > MAX_XLSX:
            raise HookscopeError(
                f"{name} unpacks to {size:,} bytes, and the limit for xlsx is {MAX_XLSX:,}. Save the sheet as CSV."
            )
        reader.read()
        sheet, *more = list(filter(has_column, reader.wb.worksheets)) or reader.wb.worksheets[:1]
        if more:
            titles = listing(one.title for one in (sheet, *more))
            raise HookscopeError(f"{name} has prompts in the sheets {titles}. Save the one that you mean by itself.")
        merges = _survey(reader, sheet.title, name)
        sheet.reset_dimensions()  # which some programs write wrongly
        if any(sheet.iter_rows(values_only=True)):
            for place, row in read_table(_as_csv(sheet, merges, name, is_needed), name, is_needed, ",", "csv"):
                yield place.replace("line", "row"), row
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError) as error:  # the last is that of XML
        raise HookscopeError(f"{name} cannot be read as xlsx ({first_line(error)}). Save it as that again.") from error


def _survey(reader: Any, title: str, name: str) -> Merges:
    """Find a sheet's merged cells, and refuse formulas without values. openpyxl shows neither while it streams."""
    calculation = ElementTree.fromstring(reader.archive.read(reader.parser.workbook_part_name)).find(_CALCULATION)
    is_uncomputed = calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true")
    no_values = ("", "0") if is_uncomputed else ("",)  # XlsxWriter stores 0 for every formula
    path = next(link.target for sheet, link in reader.parser.find_sheets() if sheet.name == title)
    merges: Merges = {}
    number = 0
    with reader.archive.open(path) as xml:
        for _, element in ElementTree.iterparse(xml):
            if element.tag == _ROW:
                number = int(float(element.get("r", number + 1)))
                for column, cell in enumerate(element, 1):
                    value = cell.findtext(_VALUE)
                    is_text = cell.get("t") == "inlineStr" or (cell.get("t") == "str" and value is not None)
                    if cell.find(_FORMULA) is not None and not is_text and (value or "") in no_values:
                        raise HookscopeError(
                            f"{name}, row {number} has formulas without stored values, first in the cell "
                            f"{cell.get('r') or f'{get_column_letter(column)}{number}'}. Open the file in a "
                            "spreadsheet, have it recalculated and save it, or write the values themselves. Text that "
                            "starts with = is a formula too: save such a table as CSV."
                        )
                element.clear()
            elif element.tag == _MERGE:
                left, top, _, bottom = range_boundaries(element.attrib["ref"])
                if top != bottom:
                    merges.setdefault(top, {})[left - 1] = bottom
    return merges


def _as_csv(sheet: Any, merges: Merges, name: str, is_needed: Callable[[str], bool]) -> Iterator[Line]:
    """Below the header, a cell that is merged over several rows gives its value to each that is not empty."""
    width, is_below_header = 0, False
    labels: dict[int, tuple[str, int]] = {}  # for a column, the text of its latest merged cell and that one's last row
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        check_row(cells, f"{name}, row {number}")
        width = max(width, len(cells))
        texts = [*map(_cell_text, cells), *[""] * (width - len(cells))]
        if any(map(str.strip, texts)):
            for column, (label, last) in labels.items():
                texts[column] = label if number <= last else texts[column]
        if is_below_header:
            labels |= {
                column: (texts[column], last) for column, last in merges.get(number, {}).items() if column < width
            }
        is_below_header = is_below_header or any(map(is_needed, texts))
        yield number, ",".join('"' + text.replace('"', '""') + '"' for text in texts) + "\n"


def _cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return re.sub(r"\r\n?", "\n", without_halves(unescape(cell)))
    return "" if cell is None else str(cell).upper() if isinstance(cell, bool) else str(cell).removesuffix(" 00:00:00")
