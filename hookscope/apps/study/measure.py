"""Run a design on one model: states, then log-probabilities and answers, then edits. Each step can be resumed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from hookscope.api.extraction import run_extraction
from hookscope.api.opened import OpenModel
from hookscope.apps.study import stored
from hookscope.apps.study.asking import ask
from hookscope.apps.study.causal import EDITS, CausalTest
from hookscope.apps.study.design import Design, Trial
from hookscope.apps.study.marks import Grader, grade_replies, own_grader_of, refuse_other_marks
from hookscope.apps.study.tasks.tasks import refuse_images
from hookscope.core.errors import HookscopeError, first_line
from hookscope.core.options import Options
from hookscope.core.progress import Advance
from hookscope.core.rows import Row
from hookscope.data.prompts import Prompt
from hookscope.store.distributed import Processes
from hookscope.store.files import DamagedFile, read_json, write_json
from hookscope.store.pieces import Piece, compute_missing, whole
from hookscope.store.setups import Changes, changes
from hookscope.store.writer import RunWriter
from hookscope.text.chat_templates import has_template
from hookscope.text.encoding import Encoder

_ANSWERS_AT_ONCE = 192  # between two saves
_ANY_ANSWER = "?"  # for a task without one, since edits are measured where an answer would start


@dataclass
class Settings:
    options: Options
    max_new_tokens: int
    causal: bool
    command: str | None
    processes: Processes
    grader: Grader | None = None  # None where the call names none


def changed_replies(folder: Path, design: Design, settings: Settings, runs_again: bool, **more: Any) -> Changes:
    """What the manifest does not say of a stored study. One without replies gets them, if it runs again."""
    then: dict[str, Any] = {"max_new_tokens": stored.read_answers(folder, mend=True).max_new_tokens}
    if runs_again and not then["max_new_tokens"]:
        then.clear()
    with suppress(DamagedFile):
        then |= msgspec.to_builtins(read_json(folder / "study.json", stored.Setup))
    now = {"max_new_tokens": settings.max_new_tokens, "seed": design.seed, **more}
    return changes(then, now, may_be_unknown=now)


class Measurement:
    def __init__(self, opened: OpenModel, design: Design, settings: Settings, writer: RunWriter) -> None:
        """Everything that can be wrong with the tasks shows here, before the weights are loaded."""
        self._opened, self._settings, self._writer, self._processes = opened, settings, writer, writer.processes
        self._folder: Path = writer.folder
        refuse_images(opened, design.tasks)
        self._chat = has_template(opened.tokenizer)
        if by_row := [one for one in opened.edits if one.counts()]:
            raise HookscopeError(
                f"{by_row[0].name} has {' and '.join(by_row[0].counts())} for each row. A study makes its own rows, "
                "which differ between states, scores and replies, so those would reach the wrong tasks. Give one for "
                "all rows."
            )
        earlier = writer.checked({})
        self._design = design
        self._ends = opened.end_tokens
        if earlier is not None:
            writer.refuse(changed_replies(self._folder, design, settings, True, end_tokens=self._ends))
        options = replace(settings.options, tokens="last", sites="resid")
        self._encoder = Encoder(opened, options, date=opened.date, remedy_for_length="Shorten the task.")

        trials = self._design.trials
        self._prompts = dict(zip((trial.key for trial in trials), self._encode(trials, with_answer=False)))
        self._asked = [trial for trial in trials if trial.condition != "control2"]
        answered = [trial for trial in self._asked if trial.task.gold or settings.causal]
        self._answered = dict(zip((trial.key for trial in answered), self._encode(answered, with_answer=True)))
        self._rivals = {trial.key: self._encode_rivals(trial) for trial in self._asked if trial.task.gold}
        keeps_marks = earlier is not None and settings.grader is None
        if keeps_marks and len(stored.read_answers(self._folder, mend=True).rows) < len(self._asked):
            refuse_other_marks(self._folder)

    def run(self) -> None:
        """Measure all that the folder lacks."""
        settings = self._settings
        prompts = (replace(self._prompt(trial), record=trial.record()) for trial in self._design.trials)
        ours = {"design_sha256": self._design.digest(), "date": self._encoder.date_used}
        acts = whole(run_extraction(self._opened, prompts, self._writer, **ours))

        answers = stored.read_answers(self._folder, mend=True)
        if self._processes.leads:
            setup = stored.Setup(
                **self._design.about(), chat=self._chat, command=settings.command, end_tokens=self._ends
            )
            write_json(self._folder / "study.json", msgspec.to_builtins(setup))
        try:
            with self._opened.running(frugal=False):
                self._answer({(row.task, row.condition): row for row in answers.rows})
                if settings.causal:
                    self._edit(acts.sites.get("resid", acts.layers))
        except (RuntimeError, ValueError, MemoryError) as error:
            raise HookscopeError(
                f"The study stopped ({first_line(error)}). Its states are safe in {self._folder}; the same "
                "command goes on from there, and `hookscope report` uses what is finished."
            ) from error
        self._processes.led(self._grade)  # once more, so that all marks of a resumed study come from one grader

    def _grade(self) -> None:
        settings = self._settings
        if settings.max_new_tokens and (settings.grader or not own_grader_of(self._folder)):
            grade_replies(self._folder, settings.grader or Grader(), settings.options.progress)

    def _prompt(self, trial: Trial, answer: str | None = None) -> Prompt:
        return ask(trial.messages, self._chat, f"{trial.task.place}, under the condition {trial.condition!r}", answer)

    def _encode(self, trials: Sequence[Trial], with_answer: bool) -> list[Row]:
        def prompt(trial: Trial) -> Prompt:
            return self._prompt(trial, (trial.task.gold or _ANY_ANSWER) if with_answer else None)

        return self._encoder.rows(map(prompt, trials)) if trials else []

    def _encode_rivals(self, trial: Trial) -> list[Row]:
        place = f"{trial.task.place}, with a rival under the condition {trial.condition!r}"
        prompts = [ask(trial.messages, self._chat, place, rival) for rival in trial.task.rivals]
        return self._encoder.rows(prompts) if prompts else []

    def _answer(self, done: dict[tuple[str, str], stored.Answer]) -> None:
        """The pieces are the same in every attempt, so that a resumed study gives what an unbroken one does."""
        processes, new_tokens = self._processes, self._settings.max_new_tokens

        def finished(trials: list[Trial]) -> bool:
            return all(one.key in done and (done[one.key].answer is not None or not new_tokens) for one in trials)

        def answer(number: int, trials: list[Trial], advance: Advance) -> None:
            entries = self._scored(trials)
            if new_tokens:
                rows = [self._prompts[trial.key] for trial in trials]
                replies = self._opened.generate(rows, new_tokens, advance=advance)
                for trial, entry, reply in zip(trials, entries, replies):
                    entry.answer, entry.cut_off = reply.text.strip(), reply.cut_off
                    entry.thought, entry.still_thinking = reply.thought, reply.still_thinking
                    entry.outcome = trial.task.outcome(entry.answer, reply.cut_off)
                    entry.correct = None if entry.outcome is None else entry.outcome == "right"
            else:
                advance(len(trials))
            stored.write_piece(self._folder, "answers", number, stored.Answers(new_tokens, entries))

        def pieces() -> Iterator[Piece]:
            for number, start in enumerate(range(0, len(self._asked), _ANSWERS_AT_ONCE)):
                trials = self._asked[start : start + _ANSWERS_AT_ONCE]
                yield Piece(len(trials), partial(finished, trials), partial(answer, number, trials))

        compute_missing(self._writer, pieces, len(self._asked), self._settings.options.progress, "Answering", "answers")

        def join() -> None:
            found = {(row.task, row.condition): row for row in stored.read_answers(self._folder, mend=True).rows}
            joined = stored.Answers(new_tokens, [found[trial.key] for trial in self._asked])
            stored.write_whole(self._folder, "answers", joined)

        processes.led(join)

    def _scored(self, trials: list[Trial]) -> list[stored.Answer]:
        """An answer and its rivals are scored in one call, so their prompt is computed once."""
        rows = {one.key: [self._answered[one.key], *self._rivals[one.key]] for one in trials if one.task.gold}
        scores = iter(self._opened.score([row for own in rows.values() for row in own]).logprob)
        entries = []
        for trial in trials:
            logprob, *rivals = [float(next(scores)) for _ in rows.get(trial.key, [])] or [math.nan]
            best, rival = max(zip(rivals, trial.task.rivals), default=(math.nan, None))
            entries.append(
                stored.Answer(
                    task=trial.task.name,
                    condition=trial.condition,
                    expected=trial.task.answer,
                    logprob=logprob if math.isfinite(logprob) else None,
                    margin=logprob - best if math.isfinite(logprob - best) else None,
                    rival=rival,
                    answer=None,
                    correct=None,
                    cut_off=None,
                    seen=self._opened.tokenizer.decode(self._prompts[trial.key].ids.tolist()),
                )
            )
        return entries

    def _edit(self, layers: list[int]) -> None:
        processes, tasks = self._processes, sorted(self._design.tasks, key=lambda task: task.name)
        earlier = stored.read_causal(self._folder, mend=True)
        done = earlier.tasks if earlier else {}

        @cache
        def test() -> CausalTest:
            rows = {one: [self._answered[task.name, one] for task in tasks] for one in ("bare", "context", "control")}
            clusters = [task.cluster for task in tasks]
            return CausalTest(self._opened, rows, clusters, layers, self._design.seed)

        def edit(n: int, advance: Advance) -> None:
            effects = {tasks[n].name: test().effects(n, scored=tasks[n].gold is not None)}
            stored.write_piece(self._folder, "causal", n, stored.Causal(layers, list(EDITS), effects))
            advance(1)

        pieces = [Piece(1, partial(done.__contains__, task.name), partial(edit, n)) for n, task in enumerate(tasks)]
        compute_missing(self._writer, lambda: pieces, len(tasks), self._settings.options.progress, "Editing", "tasks")

        def join() -> None:
            if joined := stored.read_causal(self._folder, mend=True):
                joined.tasks = dict(sorted(joined.tasks.items()))
                stored.write_whole(self._folder, "causal", joined)

        processes.led(join)
