"""Tasks: read, checked by row, and sampled."""

import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookscope.apps.study.grading.graders import GRADERS, Outcome, default_grader, final_answer, grade, objection
from hookscope.apps.study.tasks.columns import NAMES, Columns, answers_of, passages_of, rivals_of, text_of, value_in
from hookscope.core.errors import HookscopeError, listing
from hookscope.core.records import Record, check_columns
from hookscope.data.images import images_refused, in_column
from hookscope.data.limits import MAX_QUESTIONS, size_of
from hookscope.data.records import Placed, read_records

DATA = Path(__file__).parent / "data"
DEFAULT_CONTEXT = (
    "You are a careful assistant. Read the question closely, think it through and give an accurate answer."
)
_TASK_BYTES = 1024  # that a task takes beside its record, roughly
_OWN_COLUMNS = ("task", "grader", "topic")
_OPTIONAL_COLUMNS = ("kind", "control", "rivals")  # they also travel along
KNOWN_COLUMNS = ("context", "answer", *_OWN_COLUMNS, *_OPTIONAL_COLUMNS)

TaskSource = str | Path | Iterable[Record] | None


@dataclass
class Task:
    name: str
    prompt: str
    context: str
    passages: list[str] | None  # where the context came as a list; a blank one keeps its place
    answers: list[str]  # any one is right
    rivals: list[str]  # wrong answers that a reply might give
    grader: str | None  # None where each answer gets its own default
    topic: str | None
    kind: str | None
    control: str | None
    place: str
    columns: Record  # the file's others
    found_in: Columns
    as_given: Record  # the file's own values in the columns that were found
    cluster: int = 0  # tasks that are not independent of each other have the same number

    @property
    def answer(self) -> str | None:
        """The one that is scored."""
        return self.answers[0] if self.answers else None

    @property
    def gold(self) -> str | None:
        """The answer as a text that the model could say."""
        return None if self.grader == "regex" else self.answer

    @property
    def question(self) -> str:
        """What a reply is graded against."""
        return self.prompt

    def outcome(self, reply: str, cut_off: bool = False) -> Outcome | None:
        """None for a task without an answer."""
        return grade(reply, self.answers, self.grader, self.question, self.rivals, cut_off) if self.answers else None


def read_tasks(
    source: TaskSource,
    format: str | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
    quoting: str | None = None,
) -> list[Task]:
    """From any data that `read_records` takes, or the built-in suite for None."""
    columns = columns or Columns()
    needed, data = (
        [columns.prompt] if columns.prompt else NAMES["prompt"],
        DATA / "suite.json" if source is None else source,
    )
    records = read_records(data, needed, KNOWN_COLUMNS, format, "--prompt-column", encoding, quoting)
    if isinstance(data, str | Path):
        return tasks_of(held(records), columns, source is None)
    return tasks_of([(f"Task {n}", record) for n, (_, record) in enumerate(records, 1)], columns)


def held(records: Iterable[Placed]) -> list[Placed]:
    """Gather a file's records in a list, unless they would take too much memory."""
    gathered, size = [], 0
    for place, record in records:
        gathered.append((place, record))
        if (size := size + size_of(record, sys.getsizeof) + _TASK_BYTES) > MAX_QUESTIONS:
            raise HookscopeError(
                f"{place}: the rows up to here take more than the limit of {MAX_QUESTIONS:,} bytes for a question "
                "file, which is held in memory. Save a part of it."
            )
    return gathered


def tasks_of(records: list[tuple[str, Record]], columns: Columns, built_in: bool = False) -> list[Task]:
    """From records, each with its place."""
    if not records:
        raise HookscopeError("There are no tasks. Give at least one.")
    present = list(dict.fromkeys(column for place, record in records for column in check_columns(record, place)))
    columns = columns.found_among(present, records[0][0])
    tasks: dict[str, Task] = {}
    for number, (place, record) in enumerate(records, 1):
        task = _task(record, columns, place, number)
        if task.name in tasks:
            raise HookscopeError(f"{place}: the name {task.name!r} is taken by {tasks[task.name].place}. Rename one.")
        if built_in:
            task.kind = task.topic  # the suite's topics are its kinds
            del task.columns["rivals"]  # no column of the user's, to be copied into the tables
        tasks[task.name] = task
    _assign_clusters(list(tasks.values()))
    return list(tasks.values())


def refuse_images(source: Any, tasks: Iterable[Task]) -> None:
    """A model that sees would be asked about a picture that it does not get."""
    for task in tasks if source.image_token is not None else ():
        if in_column(task.columns):
            raise images_refused(task.place)


def sample(tasks: list[Task], limit: int | None, seed: int) -> list[Task]:
    """One task from each cluster in turn, kept in the file's order."""
    if limit is None or limit >= len(tasks):
        return tasks
    clusters: dict[int, list[Task]] = {}
    for task in random.Random(seed).sample(tasks, len(tasks)):
        clusters.setdefault(task.cluster, []).append(task)
    rounds: Iterator[Task] = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*clusters.values())))
    chosen = {task.name for task in itertools.islice(rounds, limit)}
    return [task for task in tasks if task.name in chosen]


def _assign_clusters(tasks: list[Task]) -> None:
    """Questions on one passage are one cluster. An instruction given to all does not join its tasks."""
    one_for_all = len({task.context for task in tasks}) == 1
    clusters: dict[tuple[str, str], int] = {}
    for task in tasks:
        instructed = one_for_all or task.context == DEFAULT_CONTEXT
        key = ("prompt", task.prompt) if instructed else ("context", task.context)
        task.cluster = clusters.setdefault(key, len(clusters))


def _task(record: Record, columns: Columns, place: str, number: int) -> Task:
    def text(column: str | None) -> str | None:
        return text_of(value_in(record, column, place), column, place)

    prompt = text(columns.prompt)
    if prompt is None:
        raise HookscopeError(
            f"{place}: the task has no {columns.prompt!r} (its columns are {listing(record)}). Fill it in."
        )
    context: Any = value_in(record, columns.context, place)
    passages = passages_of(context, columns.context, place, keep_blank=True)
    grader = (text("grader") or "").strip().lower() or None
    if grader and grader not in GRADERS:
        raise HookscopeError(f"{place}: the grader {grader!r} is unknown. Choose from {listing(GRADERS)}.")
    answers = answers_of(value_in(record, columns.answer, place), columns.answer, place)
    answers = answers if grader == "regex" else list(map(final_answer, answers))
    for answer in answers:
        if grader and (reason := objection(grader, answer)):
            raise HookscopeError(f"{place}: the answer {answer!r:.80} {reason}, which the grader {grader!r} needs.")
    if grader is None and len(defaults := set(map(default_grader, answers))) == 1:
        (grader,) = defaults
    used = {*_OWN_COLUMNS, columns.prompt, columns.context, columns.answer}
    kind, control = record.get("kind"), record.get("control")
    rivals = rivals_of(value_in(record, "rivals", place), place)
    if both := [rival for rival in rivals if rival.casefold() in map(str.casefold, answers)]:
        raise HookscopeError(f"{place}: {both[0]!r:.80} is both an answer and a rival. Rivals are wrong answers.")
    return Task(
        name=(text("task") or f"task-{number}").strip(),
        prompt=prompt,
        context="\n\n".join(filter(None, passages)) or DEFAULT_CONTEXT,
        passages=passages if isinstance(context, list) else None,
        answers=answers,
        rivals=rivals,
        grader=grader,
        topic=text("topic"),
        kind=None if kind is None else str(kind).strip() or None,
        control="\n\n".join(passages_of(control, "control", place)) or None
        if isinstance(control, str | list)
        else None,
        place=place,
        columns={column: value for column, value in record.items() if column not in used},
        found_in=columns,
        as_given={column: record.get(column) for column in vars(columns).values() if column in record},
    )
