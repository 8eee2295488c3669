"""Read what `hookscope attribute` takes: a file of questions, or a log whose rows are conversations."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hookscope.apps.study.grading.statements import without_documents
from hookscope.apps.study.tasks.columns import NAMES, Columns
from hookscope.apps.study.tasks.tasks import KNOWN_COLUMNS, Task, held, tasks_of
from hookscope.chats.conversations import COLUMNS, Conversation, column_of_log, is_conversation
from hookscope.core.errors import HookscopeError
from hookscope.data.readers import fold
from hookscope.data.records import messages_in, missing_column, read_records

_FLAG = "--prompt-column"


@dataclass(kw_only=True)
class Log(Task):
    """A conversation. Its `prompt` is what the user said last, and an `answer` grades its reply."""

    conversation: Conversation

    @property
    def question(self) -> str:
        return without_documents(self.prompt)


def read_tasks_or_logs(
    path: str | Path, format: str | None, columns: Columns, encoding: str | None = None, quoting: str | None = None
) -> list[Task]:
    needed = [columns.prompt] if columns.prompt else [*NAMES["prompt"], *COLUMNS]
    known = (*KNOWN_COLUMNS, "id", "tools", "system")
    records = held(read_records(path, needed, known, format, _FLAG, encoding, quoting))
    column = _conversations_column(records[0][1], needed, columns)
    if column is None:
        return tasks_of(records, columns)
    ids = [str(record.get("id") or "").strip() for _, record in records]
    ids_are_names = all(ids) and len(set(ids)) == len(ids)
    conversations, rows = [], []
    for (place, record), name in zip(records, ids):
        if column not in record:
            raise missing_column(place, [column], list(record), _FLAG)
        given = record if column == column_of_log(record) else messages_in(record[column], place)
        conversations.append(Conversation.of(given, place, record))
        if not (asked := conversations[-1].last_question).strip():
            raise HookscopeError(f"{place}: no message has any text. Fill one in, or remove the row.")
        rows.append((place, record | {column: asked, "task": record.get("task") or (name if ids_are_names else None)}))
    tasks = tasks_of(rows, replace(columns, prompt=column, context=""))
    return [Log(**vars(task), conversation=conversation) for task, conversation in zip(tasks, conversations)]


def _conversations_column(first: dict[str, Any], needed: list[str], columns: Columns) -> str | None:
    """A file that has a question and a context too is one of questions."""
    names = {fold(column) for column in first}
    if not columns.prompt and names & {*NAMES["prompt"]} and (columns.context or names & {*NAMES["context"]}):
        return None
    if not columns.prompt and (column := column_of_log(first)):
        return column
    named = [column for column in COLUMNS if column in first and column in needed]
    return next(iter(named or [column for column in needed if is_conversation(first.get(column))]), None)
