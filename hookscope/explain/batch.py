"""Attribution for a file of questions: each finished task is saved, and the same command goes on from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hookscope.api.generate import end_tokens
from hookscope.core.errors import HookscopeError
from hookscope.core.options import Options
from hookscope.core.progress import bar
from hookscope.explain.attribute import Explainer, NothingToExplain
from hookscope.explain.question import Question
from hookscope.explain.result import Attribution
from hookscope.explain.stored import AttributionFolder, Saved, Settings, Setup, piece_path, read_setup
from hookscope.model.loading import Source, loading_dtype
from hookscope.store.files import DamagedFile, read_json, reading, write_json
from hookscope.store.folder import digest
from hookscope.store.spool import ids_digest
from hookscope.text.sources import Sources
from hookscope.text.tasks import DEFAULT_CONTEXT, Task

_ARRAYS = {"per_token": float, "measured": bool, "ranking": int, "by_layer": float}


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
    source: Source,
    tasks: Sequence[Task],
    settings: Settings,
    options: Options,
    run: AttributionFolder,
    command: str | None,
) -> None:
    """Fill the folder, whose lock the caller keeps for the report."""
    date, team = run.date({}), run.team
    explainer = Explainer(
        source, options, settings.method, settings.by_layer, settings.max_new_tokens, None, settings.system, date
    )
    # Every task is checked before the weights are loaded.
    prompts = [ids_digest([_question(explainer, task, settings).row()]) for task in tasks]
    texts = [(task.name, task.prompt, task.passages or task.context, task.answers, task.grader) for task in tasks]
    setup = Setup(
        model=source.exact_about,
        dtype=options.dtype,
        template_args=options.template_args,
        settings=settings,
        running={
            "max_length": options.max_length,
            "plan": options.plan,
            "blocks": source.outline.names[0],
            "precision": loading_dtype(options),
            "end tokens": end_tokens(source.outline.model, source.tokenizer),
        },
        tasks_sha256=digest(texts),
        prompts_sha256=digest(prompts),
        tasks=len(tasks),
        date=date.isoformat(),
        command=command,
    )
    run.start(msgspec.to_builtins(setup))
    if todo := run.todo(len(tasks), lambda number: _is_done(run.folder, number, setup)):
        shown, done = options.progress and team.leads, max(0, len(tasks) - team.size * len(todo))
        with explainer.running(), bar(shown, "Attributing", len(tasks), "tasks", done) as advance:
            for number in todo:
                saved = _explain(explainer, tasks[number], setup)
                write_json(piece_path(run.folder, number), msgspec.to_builtins(saved))
                advance(team.size)
    team.wait()


def read_results(folder: Path) -> tuple[Setup, list[Explained]]:
    """The tasks that are finished."""
    setup = read_setup(folder)
    return setup, [_read(folder, n, setup) for n in range(setup.tasks) if piece_path(folder, n).exists()]


def _question(explainer: Explainer, task: Task, settings: Settings) -> Question:
    if task.context == DEFAULT_CONTEXT:
        raise HookscopeError(f"{task.place}: the context is empty. Fill it in, or name its column: --context-column.")
    if settings.explain == "answer" and task.gold is None:
        raise HookscopeError(f"{task.place}: --explain answer needs an answer. Fill it in, or use --explain reply.")
    answer = task.gold if settings.explain == "answer" else None
    return explainer.question(task.prompt, Sources.of(task.passages or task.context), answer, task.place)


def _explain(explainer: Explainer, task: Task, setup: Setup) -> Saved:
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
    return Saved(setup.digests()[0], *own, text, reply.cut_off, task.is_right(text), found, why_not)


def _is_done(folder: Path, number: int, setup: Setup) -> bool:
    try:
        _read(folder, number, setup)
    except DamagedFile:
        return False
    return True


def _read(folder: Path, number: int, setup: Setup) -> Explained:
    saved, found = read_json(path := piece_path(folder, number), Saved), None
    with reading(path):
        if saved.setup_sha256 not in setup.digests():
            raise ValueError("it is from another run")
        if saved.found is not None:
            arrays: dict[str, Any] = {name: np.array(saved.found[name], to) for name, to in _ARRAYS.items()}
            found = Attribution(**saved.found | arrays)
            if not len(found.sources) == len(found.per_token) == len(found.measured) == len(found.ranking):
                raise ValueError("a source lacks its score")
    return Explained(
        saved.task, saved.question, saved.expected, saved.reply, saved.cut_off, saved.correct, found, saved.why_not
    )
