"""A study's tasks: read, checked by row, and sampled."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookscope.errors import HookscopeError, listing
from hookscope.readers import read_records
from hookscope.store.shards import Record, check_columns
from hookscope.study.graders import GRADERS, default_grader, objection

DATA = Path(__file__).parent / "data"
DEFAULT_CONTEXT = (
    "You are a careful assistant. Read the question closely, think it through and give an accurate answer."
)
_COLUMNS = ("task", "prompt", "context", "answer", "grader", "topic")


@dataclass
class Task:
    name: str
    prompt: str
    context: str
    answer: str | None
    grader: str | None
    topic: str | None
    place: str
    columns: Record  # the file's others
    cluster: int = 0  # tasks that are not independent of each other have the same number


def read_tasks(source: str | Path | Iterable[Record] | None, format: str | None = None) -> list[Task]:
    """From a file, from dicts, or the built-in suite for None."""
    records: Iterable[tuple[str, Any]]
    if source is None or isinstance(source, str | Path):
        records = read_records(DATA / "suite.json" if source is None else source, ["prompt"], _COLUMNS, format)
    else:
        records = ((f"Task {n}", record) for n, record in enumerate(source, 1))
    tasks: dict[str, Task] = {}
    for number, (place, record) in enumerate(records, 1):
        task = _task(check_columns(record, place), place, number)
        if task.name in tasks:
            raise HookscopeError(f"{place}: the name {task.name!r} is taken by {tasks[task.name].place}. Rename one.")
        tasks[task.name] = task
    if not tasks:
        raise HookscopeError("There are no tasks. Give at least one.")
    # Questions on one passage are one cluster. An instruction given to all does not join its tasks.
    instructions = {DEFAULT_CONTEXT, *(contexts if len(contexts := {t.context for t in tasks.values()}) == 1 else ())}
    clusters: dict[tuple[bool, str], int] = {}
    for task in tasks.values():
        alone = task.context in instructions
        task.cluster = clusters.setdefault((alone, task.prompt if alone else task.context), len(clusters))
    return list(tasks.values())


def sample(tasks: list[Task], limit: int | None, seed: int) -> list[Task]:
    """One task from each cluster in turn, kept in the file's order."""
    clusters: dict[int, list[Task]] = {}
    for task in random.Random(seed).sample(tasks, len(tasks)):
        clusters.setdefault(task.cluster, []).append(task)
    rounds: Iterator[Task] = filter(None, itertools.chain(*itertools.zip_longest(*clusters.values())))
    chosen = {task.name for task in itertools.islice(rounds, limit)}
    return [task for task in tasks if task.name in chosen]


def _task(record: Record, place: str, number: int) -> Task:
    def text(column: str) -> str | None:
        value = record.get(column)
        if isinstance(value, list | dict):
            raise HookscopeError(f"{place}: {column!r} is {value!r:.60}. Give text or a number.")
        return None if value is None or not str(value).strip() else str(value)

    name, prompt, context, answer, grader, topic = map(text, _COLUMNS)
    if prompt is None:
        raise HookscopeError(f"{place}: the task has no 'prompt' (its columns are {listing(record)}). Fill it in.")
    grader = grader.strip().lower() if grader else answer and default_grader(answer)
    if grader and grader not in GRADERS:
        raise HookscopeError(f"{place}: the grader {grader!r} is unknown. Choose from {listing(GRADERS)}.")
    if grader and answer and (reason := objection(grader, answer)):
        raise HookscopeError(f"{place}: the answer {answer!r:.80} {reason}, which the grader {grader!r} needs.")
    others = {column: value for column, value in record.items() if column not in _COLUMNS}
    name = (name or f"task-{number}").strip()
    return Task(name, prompt, context or DEFAULT_CONTEXT, answer and answer.strip(), grader, topic, place, others)
