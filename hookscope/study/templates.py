"""The user's own conditions: a message or a whole chat, with `{column}` for a task's values."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hookscope.core.errors import HookscopeError, listing
from hookscope.tasks.tasks import Task
from hookscope.text.message_formats import Messages

Template = str | Messages
_FIELD = re.compile(r"\{([^{}\n]+)\}")
_NAME = re.compile(r"\s*[^\W\d][\w .!:\[\]-]*")  # what looks meant as a column, unlike JSON or the 2 of x^{2}


def check_templates(templates: Any, reserved: tuple[str, ...], tasks: list[Task]) -> None:
    if not isinstance(templates, Mapping):
        raise HookscopeError(f"conditions is a dict from names to templates, not {templates!r:.60}.")
    columns = {column for task in tasks for column in _values(task)}
    for name, template in templates.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]*", name) or name in reserved:
            raise HookscopeError(f"A condition cannot be called {name!r}. Use a word other than {listing(reserved)}.")
        is_messages = template and isinstance(template, list | tuple) and all(map(_is_plain_message, template))
        if not isinstance(template, str) and not is_messages:
            raise HookscopeError(
                f"The condition {name!r} is {template!r:.60}. Give a text, or a list of messages with 'role' and "
                "'content'."
            )
        fields = fields_of(template)
        if not columns.intersection(fields) - {"context"}:
            raise HookscopeError(
                f"The condition {name!r} has no {{prompt}}. Write it where the task's prompt goes, as in "
                "'{prompt} Think step by step.'; {context} stands for its context, and {column} for any column."
            )
        if unknown := [field for field in fields if _NAME.fullmatch(field) and field not in columns]:
            raise HookscopeError(
                f"In the condition {name!r}, {{{unknown[0]}}} is no column. Choose from {listing(sorted(columns))}, or "
                f"write {{{{{unknown[0]}}}}} for the braces themselves."
            )
        for task in tasks:
            if lacking := columns.intersection(fields) - _values(task).keys():
                raise HookscopeError(f"{task.place}: the condition {name!r} needs {listing(lacking)}. Fill it in.")


def as_chat(template: Template) -> Messages:
    return [{"role": "user", "content": template}] if isinstance(template, str) else list(template)


def fields_of(template: Template) -> list[str]:
    return [piece for turn in as_chat(template) for piece, is_field in _pieces(turn["content"]) if is_field]


def fill(template: Template, task: Task) -> Messages:
    """Braces around anything but a column stay as they are."""
    values = _values(task)

    def filled(text: str) -> str:
        return "".join(values.get(piece, f"{{{piece}}}") if is_field else piece for piece, is_field in _pieces(text))

    return [turn | {"content": filled(turn["content"])} for turn in as_chat(template)]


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


def _values(task: Task) -> dict[str, str]:
    roles = {"prompt": task.prompt, "context": task.context, "answer": task.answer}
    as_in_the_file = {getattr(task.found_in, role): value for role, value in roles.items()}
    values = {"task": task.name, "topic": task.topic} | task.columns | as_in_the_file | roles
    return {
        name: json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
        for name, value in values.items()
        if name is not None and value is not None
    }


def _is_plain_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str)
