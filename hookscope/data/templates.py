"""Prompts with `{column}` for a row's values: a text, or a list of messages."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from hookscope.chats.messages import Messages
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.values import plain
from hookscope.data.records import value_at

Template = str | Messages
_FIELD = re.compile(r"\{([^{}\n]+)\}")
# What looks meant as a column, unlike JSON or the 2 of x^{2}.
_NAME = re.compile(r"(?=.*[^\W\d])\s*\w[\w .!?:/<>\[\]-]*")


def checked_template(template: Any, what: str) -> Template:
    is_messages = template and isinstance(template, list | tuple) and all(map(_is_plain_message, template))
    if not isinstance(template, str) and not is_messages:
        raise HookscopeError(
            f"{what} is {template!r:.60}. Give a text, or a list of messages with 'role' and 'content'."
        )
    return template


def as_chat(template: Template) -> Messages:
    return [{"role": "user", "content": template}] if isinstance(template, str) else list(template)


def fields_of(template: Template) -> list[str]:
    return [piece for turn in as_chat(template) for piece, is_field in _pieces(turn["content"]) if is_field]


def fill(template: Template, row: Mapping[str, Any], place: str, what: str) -> Template:
    """A value is never read as a template. Braces around what cannot be a column's name, as in JSON, stay."""

    def value(field: str) -> str:
        try:
            found = plain(value_at(row, field))
        except LookupError:
            if not _NAME.fullmatch(field):
                return f"{{{field}}}"
            raise HookscopeError(
                f"{place}: in {what}, {{{field}}} is no column. Choose from {listing(sorted(row))}, or write "
                f"{{{{{field}}}}} for the braces themselves."
            ) from None
        if found is None:
            raise HookscopeError(f"{place}: {what} needs {field!r}, which is empty. Fill it in.")
        return json.dumps(found, ensure_ascii=False, default=str) if isinstance(found, list | dict) else str(found)

    def filled(text: str) -> str:
        return "".join(value(piece) if is_field else piece for piece, is_field in _cut(text))

    if isinstance(template, str):
        return filled(template)
    return [turn | {"content": filled(turn["content"])} for turn in template]


@lru_cache(64)
def _cut(text: str) -> list[tuple[str, bool]]:
    return list(_pieces(text))


def _pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a field's name. A doubled brace is one, but where "}}" closes single ones, as in JSON."""
    at, open_are_single = 0, list[bool]()
    while at < len(text):
        closes_single = text[at] == "}" and bool(open_are_single) and open_are_single.pop()
        doubled = text.startswith(("{{", "}}"), at) and not closes_single
        if not doubled and (field := _FIELD.match(text, at)):
            yield field[1], True
            at = field.end()
            continue
        if text[at] == "{":
            open_are_single.append(not doubled)
        yield text[at], False
        at += 1 + doubled


def _is_plain_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str)
