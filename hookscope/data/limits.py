"""How large an input may be. A small file can unpack to more than any machine holds, so sizes count after unpacking."""

from collections.abc import Callable
from typing import Any

from hookscope.core.errors import HookscopeError

MAX_ROW = 8 << 20  # characters in a row of any format
MAX_JSON = 512 << 20  # characters in a .json file, which is read whole
MAX_JSON_MARKS = 32 << 20  # its commas and opening brackets, each of which may become an object in memory
MAX_NESTING = 32  # levels of JSON
MAX_XLSX = 512 << 20  # bytes of an unpacked workbook
MAX_ARROW_ROW = 256 << 20  # bytes of a row of Parquet or Arrow, with its images
MAX_QUESTIONS = 2 << 30  # bytes of memory for the rows of a question file, which are all held
MAX_IMAGE_FILE = 512 << 20  # bytes
MAX_PIXELS = 178_956_970  # in all images of a row; Pillow refuses a single image from the same size on


def _characters(value: Any) -> int:
    return len(value) if isinstance(value, str) else 1


def size_of(value: Any, measure: Callable[[Any], int] = _characters) -> int:
    """Sum `measure` over a value and all that it holds. By default a text counts its characters, and all else one."""
    size = measure(value)
    if isinstance(value, dict | list | tuple):
        for inner in (*value, *value.values()) if isinstance(value, dict) else value:
            size += size_of(inner, measure)
    return size


def check_row(row: Any, place: str) -> None:
    if size_of(row) > MAX_ROW:
        raise too_long(place)


def too_long(place: str, remedy: str = "Split it.") -> HookscopeError:
    return HookscopeError(f"{place} is longer than the limit of {MAX_ROW:,} characters. {remedy}")
