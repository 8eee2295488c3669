"""Put U+FFFD in the place of half a character, which is what remains where a program cut a text within an emoji."""

import re
from typing import Any

from hookscope.text.limits import MAX_NESTING

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash and a whole pair are matched too, so that no part of them is taken for a half.
_ESCAPES = re.compile(r"\\(?:\\|ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(ud[89a-f][\da-f]{2}))", re.IGNORECASE)


def without_halves(value: Any, levels: int = MAX_NESTING) -> Any:
    """Mend a text, or the texts and keys within dicts, lists and tuples. The value that is given stays as it is."""
    if isinstance(value, str):
        is_whole = value.isascii() or not _SURROGATE.search(value)
        return value if is_whole else value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if levels and isinstance(value, dict):
        return {without_halves(key): without_halves(inner, levels - 1) for key, inner in value.items()}
    if levels and type(value) in (list, tuple) and not {*map(type, value)} <= {int, float}:
        return type(value)(without_halves(inner, levels - 1) for inner in value)
    return value


def without_escaped_halves(json: str) -> str:
    """Mend JSON before it is parsed. Its length stays, and so do the places that a parser's errors name."""
    if not _ESCAPED_SURROGATE.search(json):
        return json
    return _ESCAPES.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], json)
