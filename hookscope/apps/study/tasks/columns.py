"""Find the question, the context and the answers in files as they are published."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from hookscope.core.errors import HookscopeError, listing
from hookscope.data.readers import fold, parse_json

# For each role: its own name, which wins, and then the names that data sets have for it.
NAMES = {
    "prompt": ("prompt", "question", "query", "problem"),
    "context": (
        "context",
        "contexts",
        "ctxs",
        "passage",
        "passages",
        "paragraph",
        "paragraphs",
        "document",
        "documents",
        "docs",
        "article",
    ),
    "answer": (
        "answer",
        "answers",
        "gold",
        "gold_answer",
        "gold_answers",
        "golden_answers",
        "best_answer",
        "correct_answer",
        "correct_answers",
        "short_answers",
        "solution",
        "target",
    ),
}


@dataclass
class Columns:
    """Which column has each role. Before they are found, None means "look for it", and "" means "there is none"."""

    prompt: str | None = None
    context: str | None = None
    answer: str | None = None

    def found_among(self, present: Sequence[str], place: str) -> "Columns":
        named = {getattr(self, role.name) for role in fields(self)}
        free = [column for column in present if column not in named]
        return Columns(*(_find(role.name, getattr(self, role.name), present, free, place) for role in fields(self)))

    def __str__(self) -> str:
        return ", ".join(f"{role}: {repr(column) if column else 'none'}" for role, column in vars(self).items())


def _find(role: str, given: str | None, present: Sequence[str], free: Sequence[str], place: str) -> str | None:
    choice = f"Its columns are {listing(present)}. Choose one with --{role}-column ({role}_column=)."
    if given == "" and role != "prompt":
        return None
    if given is not None:
        outer, dot, inner = given.partition(".")
        matches = [column for column in present if column == given] or [c for c in present if fold(c) == fold(given)]
        matches = matches or [f"{column}.{inner}" for column in present if dot and fold(column) == fold(outer)]
        if not matches:
            raise HookscopeError(f"{place} has no column {given!r}. {choice}")
        return matches[0]
    own = [column for column in free if column == role] or [column for column in free if fold(column) == role]
    candidates = own or [column for column in free if fold(column).replace(" ", "_") in NAMES[role]]
    if len(candidates) > 1:
        raise HookscopeError(f"{place}: each of {listing(candidates)} could be the {role}. {choice}")
    if not candidates and role == "prompt":
        raise HookscopeError(f"{place}: the task has no 'prompt'. {choice}")
    return next(iter(candidates), None)


def value_in(record: dict[str, Any], column: str | None, place: str) -> Any:
    """A name such as `answers.text` reaches into an object. In a table, a column of lists holds them as JSON."""
    if column is None:
        return None
    value: Any = record
    for name in [column] if column in record else column.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if fold(column).endswith("s") and isinstance(value, str) and value.lstrip().startswith(('["', "['", "[{", "{")):
        return parse_json(value, f"{place}, column {column!r}")
    return value


def text_of(value: Any, column: str | None, place: str) -> str | None:
    """None for an empty cell."""
    if isinstance(value, list | dict):
        raise HookscopeError(f"{place}: {column!r} is {value!r:.60}. Give text or a number.")
    return None if value is None or not str(value).strip() else str(value)


def answers_of(value: Any, column: str | None, place: str) -> list[str]:
    """From one answer, a list of them, or SQuAD's object with a list under `text`."""

    def flat(inner: Any) -> Iterable[Any]:
        if isinstance(inner, dict) and "text" in inner:
            return flat(inner["text"])
        return [leaf for item in inner for leaf in flat(item)] if isinstance(inner, list) else [inner]

    return list(dict.fromkeys(text.strip() for item in flat(value) if (text := text_of(item, column, place))))


def rivals_of(value: Any, place: str) -> list[str]:
    """From a list, or from a cell that has them as JSON or between semicolons, bars or line breaks."""
    if isinstance(value, str):
        listed = re.fullmatch(r"\s*\[[-\d\s].*\]\s*|\s*\[\]\s*", value, re.DOTALL)
        value = parse_json(value, f"{place}, column 'rivals'") if listed else re.split(r"[;|\n]", value)
    return answers_of(value, "rivals", place)


def passages_of(value: Any, column: str | None, place: str, keep_blank: bool = False) -> list[str]:
    """From a list of texts, or of objects with `text` and perhaps `title`, which goes on a line before it."""
    passages = []
    for item in value if isinstance(value, list) else [value]:
        title = None
        if isinstance(item, dict):
            if "text" not in item:
                raise HookscopeError(f"{place}: a passage in {column!r} has no 'text'. It has {listing(item)}.")
            item, title = item["text"], text_of(item.get("title"), "title", place)
        if text := text_of(item, column, place):
            passages.append(f"{title}\n{text}" if title else text)
        elif keep_blank:
            passages.append("")
    return passages
