"""The user's own conditions: templates that are filled with a task's values."""

import re
from collections.abc import Mapping
from typing import Any

from hookscope.apps.study.tasks.tasks import Task
from hookscope.chats.messages import Messages
from hookscope.core.errors import HookscopeError, listing
from hookscope.data.templates import Template, as_chat, checked_template, fields_of, fill


def check_templates(templates: Any, reserved: tuple[str, ...], tasks: list[Task]) -> None:
    if not isinstance(templates, Mapping):
        raise HookscopeError(f"conditions is a dict from names to templates, not {templates!r:.60}.")
    columns = {column for task in tasks for column in _values(task)}
    for name, template in templates.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]*", name) or name in reserved:
            raise HookscopeError(f"A condition cannot be called {name!r}. Use a word other than {listing(reserved)}.")
        fields = fields_of(checked_template(template, f"The condition {name!r}"))
        if not columns.intersection([*fields, *(field.partition(".")[0] for field in fields)]) - {"context"}:
            raise HookscopeError(
                f"The condition {name!r} has no {{prompt}}. Write it where the task's prompt goes, as in "
                "'{prompt} Think step by step.'; {context} stands for its context, and {column} for any column."
            )
        for task in tasks:
            fill(template, dict.fromkeys(columns) | _values(task), task.place, f"the condition {name!r}")


def messages_for(template: Template, task: Task) -> Messages:
    return as_chat(fill(template, _values(task), task.place, "the condition"))


def _values(task: Task) -> dict[str, Any]:
    roles = {"prompt": task.prompt, "context": task.context, "answer": task.answer}
    as_in_the_file = {getattr(task.found_in, role): value for role, value in roles.items()}
    values = {"task": task.name, "topic": task.topic} | task.columns | as_in_the_file | roles
    return {name: value for name, value in values.items() if name is not None and value is not None}
