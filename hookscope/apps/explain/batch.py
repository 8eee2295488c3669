"""Attribution for a file of questions: each finished task is saved, and the same command goes on from there."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hookscope.api.opened import OpenModel
from hookscope.api.spool import ids_digest
from hookscope.apps.explain.explainer import Explainer, NothingToExplain
from hookscope.apps.explain.question import Question
from hookscope.apps.explain.result import Attribution
from hookscope.apps.explain.sources import SENTENCES, Context
from hookscope.apps.explain.stored import (
    AttributionFolder,
    AttributionSettings,
    AttributionSetup,
    Saved,
    piece_path,
    read_setup,
)
from hookscope.apps.study.tasks.logs import Log
from hookscope.apps.study.tasks.tasks import DEFAULT_CONTEXT, Task, refuse_images
from hookscope.core.errors import HookscopeError
from hookscope.core.progress import Advance
from hookscope.model.loading import loading_dtype
from hookscope.store.failed_checks import require_trusted
from hookscope.store.files import DamagedFile, read_json, reading, write_json
from hookscope.store.pieces import Piece, compute_missing
from hookscope.store.setups import digest


@dataclass
class Explained:
    task: str
    question: str
    expected: list[str]
    reply: str
    cut_off: str | None  # why, as far as the run says
    outcome: str | None  # "right", "wrong" or "unclear", where the task has an answer
    logged: bool  # the reply came with the task
    found: Attribution | None
    why_not: str | None  # where there is nothing to explain


def attribute_tasks(
    opened: OpenModel,
    tasks: Sequence[Task],
    settings: AttributionSettings,
    run: AttributionFolder,
    command: str | None,
) -> bool:
    """Fill the folder, whose lock the caller keeps for the report. False while other parts have work."""
    refuse_images(opened, tasks)
    options = opened.options
    explainer = Explainer(opened, settings.method, settings.by_layer, settings.max_new_tokens, None, settings.language)
    # Every task is checked before the weights are loaded.
    prompts = [_digest(explainer, task, settings) for task in tasks]
    texts = [(task.name, task.prompt, _context_of(task), task.answers, task.grader) for task in tasks]
    # After a failed check the user names another plan, and it is still the same run.
    earlier = run.checked({}) if run.failed_checks.exist else None
    setup = AttributionSetup(
        model=opened.description,
        dtype=options.dtype,
        template_args=options.template_args,
        settings=settings,
        running={
            "max_length": options.max_length,
            "truncate": options.truncate,
            **({"control_tokens": True} if options.control_tokens else {}),
            "plan": earlier["running"]["plan"] if earlier else options.plan,
            "blocks": opened.outline.names[0],
            "precision": loading_dtype(options),
            "end tokens": opened.end_tokens,
        },
        tasks_sha256=digest(texts),
        prompts_sha256=digest(prompts),
        screen="gradient",
        tasks=len(tasks),
        date=explainer.encoder.date.isoformat(),
        command=command,
    )
    run.checked(msgspec.to_builtins(setup))

    def explain(number: int, advance: Advance) -> None:
        write_json(piece_path(run.folder, number), msgspec.to_builtins(_explain(explainer, tasks[number], setup)))
        advance(1)

    with opened.running(frugal=False):
        explainer.check_model()  # before the start, so that a refusal leaves the folder free
        run.start(msgspec.to_builtins(setup))
        pieces = [Piece(1, partial(_is_done, run.folder, n, setup), partial(explain, n)) for n in range(len(tasks))]
        return compute_missing(run, lambda: pieces, len(tasks), options.progress, "Attributing", "tasks") is not None


def read_results(folder: Path) -> tuple[AttributionSetup, list[Explained]]:
    """The tasks that are finished."""
    setup = read_setup(folder)
    require_trusted(folder)
    return setup, [_read(folder, n, setup) for n in range(setup.tasks) if piece_path(folder, n).exists()]


def _context_of(task: Task) -> Any:
    if isinstance(task, Log):
        return json.dumps({"messages": task.conversation.messages, "tools": task.conversation.tools}, default=str)
    return list(filter(None, task.passages or ())) or task.context


def _digest(explainer: Explainer, task: Task, settings: AttributionSettings) -> Any:
    try:
        question = _question(explainer, task, settings)
    except NothingToExplain:
        return None
    return ids_digest([question.row()]), digest(question.sources.places)


def _question(explainer: Explainer, task: Task, settings: AttributionSettings) -> Question:
    if settings.explain == "answer" and task.gold is None:
        raise HookscopeError(f"{task.place}: --explain answer needs an answer. Fill it in, or use --explain reply.")
    answer = task.gold if settings.explain == "answer" else None
    if isinstance(task, Log):
        return explainer.whole(task.conversation, answer, task.place, settings.sources, settings.system)
    if settings.sources != SENTENCES:
        raise HookscopeError(f"{task.place} is no conversation, so --sources does not apply. Leave it out.")
    if task.context == DEFAULT_CONTEXT:
        raise HookscopeError(f"{task.place}: the context is empty. Fill it in, or name its column: --context-column.")
    context = Context.before(task.prompt, task.passages or task.context, task.place, settings.system, settings.language)
    return explainer.with_context(context, answer, task.place)


def _explain(explainer: Explainer, task: Task, setup: AttributionSetup) -> Saved:
    logged = explainer.before_reply(task.conversation, task.place)[1] if isinstance(task, Log) else None
    text, cut_off, found, why_not = (logged or "").strip(), None, None, None
    try:
        question = _question(explainer, task, setup.settings)
        if logged is None:
            reply = explainer.reply(question)
            text, cut_off = reply.text.strip(), explainer.why_cut_off(reply)
            question = explainer.with_reply(question, reply) if question.answer is None else question
        found = explainer.explain(question).to_json()
    except NothingToExplain as reason:
        why_not = str(reason)
    outcome = task.outcome(text, bool(cut_off))
    own = task.name, task.prompt, task.answers, text, bool(cut_off), outcome and outcome == "right"
    return Saved(setup.digest(), *own, found, why_not, cut_off, outcome, logged is not None)


def _is_done(folder: Path, number: int, setup: AttributionSetup) -> bool:
    try:
        _read(folder, number, setup)
        return read_json(piece_path(folder, number), Saved).setup_sha256 == setup.digest()
    except DamagedFile:
        return False


def _read(folder: Path, number: int, setup: AttributionSetup) -> Explained:
    saved, found = read_json(path := piece_path(folder, number), Saved), None
    with reading(path):
        if (
            saved.logged is not None and saved.setup_sha256 != setup.digest()
        ):  # files without `logged` were hashed otherwise
            raise ValueError("it is from another run")
        if saved.found is not None:
            found = Attribution.from_json(saved.found)
    cut_off = saved.cut_off_by or ("unknown" if saved.cut_off else None)
    outcome = saved.outcome or {True: "right", False: "wrong", None: None}[saved.correct]
    own = saved.task, saved.question, saved.expected, saved.reply
    return Explained(*own, cut_off, outcome, bool(saved.logged), found, saved.why_not)
