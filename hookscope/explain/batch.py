"""Attribution for a file of questions: each finished task is saved, and the same command goes on from there."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hookscope.core.errors import HookscopeError, listing
from hookscope.core.options import Options
from hookscope.core.progress import bar
from hookscope.explain.attribute import Explainer, NothingToExplain
from hookscope.explain.question import Question
from hookscope.explain.result import Attribution
from hookscope.model.loading import Source
from hookscope.store.files import PARTIAL, DamagedFile, names_in, read_json, reading, write_json
from hookscope.store.names import ATTRIBUTION, ATTRIBUTION_FILES, LOCK
from hookscope.store.writer import START_ANEW, RunWriter
from hookscope.text.sources import Sources
from hookscope.text.tasks import DEFAULT_CONTEXT, Task

_ARRAYS = {"per_token": float, "measured": bool, "ranking": int, "by_layer": float}


class Settings(msgspec.Struct, kw_only=True):
    """All that changes the results, beside the model and the tasks."""

    explain: str  # "reply" or "answer"
    method: str
    by_layer: bool
    max_new_tokens: int
    system: str | None


class Setup(msgspec.Struct, kw_only=True):
    """attribution.json."""

    format_version: int = 1
    model: dict[str, Any]
    dtype: str | None
    template_args: dict[str, Any] | None
    settings: Settings
    tasks_sha256: str
    tasks: int
    date: str  # that chat templates get
    command: str | None

    def identity(self) -> dict[str, Any]:
        own = {"model": self.model, "dtype": self.dtype, "template_args": self.template_args}
        return own | msgspec.structs.asdict(self.settings) | {"the tasks": self.tasks_sha256}


class _Saved(msgspec.Struct):
    """attribution-000000.json."""

    setup_sha256: str
    task: str
    question: str
    expected: list[str]
    reply: str
    cut_off: bool
    correct: bool | None
    found: dict[str, Any] | None
    why_not: str | None


@dataclass
class Explained:
    task: str
    question: str
    expected: list[str]
    reply: str
    cut_off: bool
    correct: bool | None
    found: Attribution | None
    why_not: str | None  # where there is nothing to explain


def attribute_tasks(
    source: Source, tasks: Sequence[Task], settings: Settings, options: Options, writer: RunWriter, command: str | None
) -> None:
    """Fill the writer's folder, whose lock the caller keeps for the report."""
    folder = writer.folder
    earlier = _earlier_setup(folder, options.overwrite)
    date = datetime.fromisoformat(earlier.date) if earlier else None
    explainer = Explainer(
        source, options, settings.method, settings.by_layer, settings.max_new_tokens, None, settings.system, date
    )
    for task in tasks:
        _question(explainer, task, settings)  # every task is checked before the weights are loaded
    texts = [(task.name, task.prompt, task.passages or task.context, task.answers, task.grader) for task in tasks]
    setup = Setup(
        model=source.exact_about,
        dtype=options.dtype,
        template_args=options.template_args,
        settings=settings,
        tasks_sha256=_digest(texts),
        tasks=len(tasks),
        date=explainer.encoder.date.isoformat(),
        command=command,
    )
    if earlier and (changed := [name for name, now in setup.identity().items() if earlier.identity()[name] != now]):
        raise HookscopeError(f"{folder} holds a different run: {', '.join(changed)} changed. {START_ANEW}")
    writer.lock()
    for name in names_in(folder):
        if PARTIAL.fullmatch(name) or (options.overwrite and ATTRIBUTION_FILES.fullmatch(name)):
            (folder / name).unlink()
    write_json(folder / ATTRIBUTION, msgspec.to_builtins(setup))

    todo = [number for number in range(len(tasks)) if not _is_done(folder, number, setup)]
    if todo:
        done = len(tasks) - len(todo)
        with explainer.running(), bar(options.progress, "Attributing", len(tasks), "tasks", done) as advance:
            for number in todo:
                saved = _explain(explainer, tasks[number], setup)
                write_json(_path(folder, number), msgspec.to_builtins(saved))
                advance(1)


def read_results(folder: Path) -> tuple[Setup, list[Explained]]:
    """The tasks that are finished."""
    setup = read_json(folder / ATTRIBUTION, Setup)
    if setup.format_version != 1:
        raise HookscopeError(f"{folder} has format version {setup.format_version}. Upgrade hookscope.")
    return setup, list(_finished(folder, setup))


def _finished(folder: Path, setup: Setup) -> Iterator[Explained]:
    for number in range(setup.tasks):
        if _path(folder, number).exists():
            yield _read(folder, number, setup)


def _earlier_setup(folder: Path, overwrite: bool) -> Setup | None:
    """Refuses a folder that holds something else. A damaged setup is no loss, since each task's file names its own."""
    if folder.is_file():
        raise HookscopeError(f"{folder} is a file, and a run is a folder. Choose another name.")
    names = [name for name in names_in(folder) if not (LOCK.fullmatch(name) or PARTIAL.fullmatch(name))]
    is_ours = any(name.startswith("attribution-") and ATTRIBUTION_FILES.fullmatch(name) for name in names)
    setup = None
    with suppress(DamagedFile):
        setup = read_json(folder / ATTRIBUTION, Setup)
    if names not in ([], [".DS_Store"]) and not (setup or is_ours):
        raise HookscopeError(
            f"{folder} holds something other than an attribution ({listing(names, 3)}). Choose a new folder."
        )
    return None if overwrite else setup


def _question(explainer: Explainer, task: Task, settings: Settings) -> Question:
    if task.context == DEFAULT_CONTEXT:
        raise HookscopeError(f"{task.place}: the context is empty. Fill it in, or name its column: --context-column.")
    if settings.explain == "answer" and task.gold is None:
        raise HookscopeError(f"{task.place}: --explain answer needs an answer. Fill it in, or use --explain reply.")
    answer = task.gold if settings.explain == "answer" else None
    return explainer.question(task.prompt, Sources.of(task.passages or task.context), answer, task.place)


def _explain(explainer: Explainer, task: Task, setup: Setup) -> _Saved:
    question = _question(explainer, task, setup.settings)
    reply, found, why_not = explainer.reply(question), None, None
    try:
        result = explainer.explain(explainer.with_reply(question, reply) if question.answer is None else question)
        found = vars(result) | {name: getattr(result, name).tolist() for name in _ARRAYS}
        found["by_layer"] = np.where(np.isnan(result.by_layer), None, result.by_layer).tolist()  # type: ignore[call-overload]
    except NothingToExplain as reason:
        why_not = str(reason)
    text = reply.text.strip()
    own = task.name, task.prompt, task.answers
    return _Saved(_digest(setup.identity()), *own, text, reply.cut_off, task.is_right(text), found, why_not)


def _is_done(folder: Path, number: int, setup: Setup) -> bool:
    try:
        _read(folder, number, setup)
    except DamagedFile:
        return False
    return True


def _read(folder: Path, number: int, setup: Setup) -> Explained:
    saved, found = read_json(path := _path(folder, number), _Saved), None
    with reading(path):
        if saved.setup_sha256 != _digest(setup.identity()):
            raise ValueError("it is from another run")
        if saved.found is not None:
            arrays: dict[str, Any] = {name: np.array(saved.found[name], to) for name, to in _ARRAYS.items()}
            found = Attribution(**saved.found | arrays)
            if not len(found.sources) == len(found.per_token) == len(found.measured) == len(found.ranking):
                raise ValueError("a source lacks its score")
    return Explained(
        saved.task, saved.question, saved.expected, saved.reply, saved.cut_off, saved.correct, found, saved.why_not
    )


def _path(folder: Path, number: int) -> Path:
    return folder / f"attribution-{number:06d}.json"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
