"""Put U+FFFD in the place of half a character, which is what remains where a program cut a text within an emoji."""

import re

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# An escaped backslash and a whole pair are matched too, so that no part of them is taken for a half.
_ESCAPES = re.compile(r"\\(?:\\|ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(ud[89a-f][\da-f]{2}))", re.IGNORECASE)


def without_halves(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def without_escaped_halves(json: str) -> str:
    """Mend JSON before it is parsed. Its length stays, and so do the places that a parser's errors name."""
    if not _ESCAPED_SURROGATE.search(json):
        return json
    return _ESCAPES.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], json)
