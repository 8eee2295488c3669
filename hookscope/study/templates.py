"""The user's own conditions: a message or a whole chat, with `{column}` for a task's values."""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from hookscope.core.errors import HookscopeError, HookscopeWarning, listing
from hookscope.text.conversations import Messages
from hookscope.text.tasks import Task

Template = str | Messages
_FIELD = re.compile(r"\{([^{}\n]+)\}")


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
        fields = [field for turn in as_chat(template) for field in _FIELD.findall(turn["content"])]
        if not columns.intersection(fields) - {"context"}:
            raise HookscopeError(
                f"The condition {name!r} has no {{prompt}}. Write it where the task's prompt goes, as in "
                "'{prompt} Think step by step.'; {context} stands for its context, and {column} for any column."
            )
        if unknown := [field for field in fields if field.isidentifier() and field not in columns]:
            warnings.warn(
                f"In the condition {name!r}, {{{unknown[0]}}} is no column, so the model gets it as typed. "
                f"The columns are {listing(sorted(columns))}.",
                HookscopeWarning,
                stacklevel=2,
            )
        for task in tasks:
            if lacking := columns.intersection(fields) - _values(task).keys():
                raise HookscopeError(f"{task.place}: the condition {name!r} needs {listing(lacking)}. Fill it in.")


def as_chat(template: Template) -> Messages:
    return [{"role": "user", "content": template}] if isinstance(template, str) else list(template)


def fill(template: Template, task: Task, only: tuple[str, ...] | None = None) -> Messages:
    """Braces around anything but a column stay as they are."""
    values = {name: value for name, value in _values(task).items() if only is None or name in only}
    return [
        turn | {"content": _FIELD.sub(lambda field: values.get(field[1], field[0]), turn["content"])}
        for turn in as_chat(template)
    ]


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
