"""What each task's prompt is under each condition. No model has a say in it, so all models see the same texts."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hookscope.core.rows import Record
from hookscope.study.controls import ContextPool, Controls, FirstReleasePool, choose_controls, choose_distractors
from hookscope.study.templates import Template, as_chat, check_templates, fill
from hookscope.text.conversations import Messages
from hookscope.text.tasks import DEFAULT_CONTEXT, Task

BUILT_IN = ("bare", "context", "control", "control2")
PLACES = ("first", "middle", "last")  # of the context among its distractors


@dataclass
class Trial:
    """One task under one condition."""

    task: Task
    condition: str
    messages: Messages

    @property
    def text(self) -> str:
        """For a model without a chat template, this is the prompt."""
        return "\n\n".join(turn["content"] for turn in self.messages)

    @property
    def key(self) -> tuple[str, str]:
        return self.task.name, self.condition

    def record(self) -> Record:
        task = self.task
        ours: Record = {"task": task.name, "condition": self.condition, "prompt": task.prompt, "text": self.text}
        ours |= {"expected": task.answer, "grader": task.grader, "topic": task.topic, "cluster": task.cluster}
        return ours | {own_column(column): value for column, value in task.columns.items()}


def own_column(column: str) -> str:
    """The name under which a column of the file travels along."""
    taken = ("task", "condition", "prompt", "text", "expected", "grader", "topic", "cluster")
    return f"task_{column}" if column in taken else column


@dataclass
class Design:
    tasks: list[Task]
    pool: list[Task]  # all of the file, from which controls and distractors come
    templates: dict[str, Template] = field(default_factory=dict)
    system: str | None = None
    distractors: int = 0
    seed: int = 0
    origin: str | None = None  # of the tasks, for the report
    # Given only to go on with a study of the first release, which measured controls in tokens and sorted rows by text.
    token_length: Callable[[str], int] | None = None

    def check(self) -> None:
        check_templates(self.templates, BUILT_IN + PLACES if self.distractors else BUILT_IN, self.tasks)

    @cached_property
    def trials(self) -> list[Trial]:
        """Task by task, so that every condition has its tasks in the same order. Those on one context are together."""
        by_context: dict[str, list[Task]] = {}
        for task in self.tasks:
            by_context.setdefault(task.context, []).append(task)
        others = choose_distractors(self.tasks, self.pool, self.distractors, self.seed) if self.distractors else {}
        ordered = self.tasks if self.token_length else [task for tasks in by_context.values() for task in tasks]
        trials = [trial for task in ordered for trial in self._trials_of(task, others.get(task.context))]
        if self.token_length:
            trials.sort(key=lambda trial: (trial.condition != "bare", trial.text))
        return trials

    @property
    def conditions(self) -> list[str]:
        return [*BUILT_IN, *(PLACES if self.distractors else ()), *self.templates]

    def about(self) -> dict[str, Any]:
        """Its part of study.json."""
        return {
            "tasks": [task.name for task in self.tasks],
            "conditions": self.conditions,
            "templates": self.templates,
            "seed": self.seed,
            "default_context": DEFAULT_CONTEXT if DEFAULT_CONTEXT in self._controls else None,
            "shipped_controls": sum(self._controls[task.context].shipped and not task.control for task in self.tasks),
            "own_controls": sum(task.control is not None for task in self.tasks),
            "kinds": [task.kind for task in self.tasks] if any(task.kind for task in self.tasks) else None,
            "system": self.system,
            "origin": self.origin,
            "distractors": self.distractors,
            "columns": list(dict.fromkeys(own_column(column) for task in self.tasks for column in task.columns)),
        }

    def digest(self) -> str:
        texts = [(*trial.key, trial.messages, trial.task.answers, trial.task.grader) for trial in self.trials]
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()

    @cached_property
    def _controls(self) -> dict[str, Controls]:
        if self.token_length:
            return choose_controls(self.tasks, self.pool, self.token_length, self.seed, FirstReleasePool)
        return choose_controls(
            self.tasks, self.pool, lambda text: len(text.encode(errors="replace")), self.seed, ContextPool
        )

    def _trials_of(self, task: Task, distractors: list[str] | None) -> list[Trial]:
        control, control2 = self._controls[task.context].texts
        if task.control and not self.token_length:
            control = task.control
        before = {"bare": [], "context": [task.context], "control": [control], "control2": [control2]}
        if distractors:
            for place, at in zip(PLACES, (0, len(distractors) // 2, len(distractors))):
                before[place] = [*distractors[:at], task.context, *distractors[at:]]
        chats = {name: as_chat("\n\n".join([*texts, task.prompt])) for name, texts in before.items()}
        fields = ("prompt", "context") if self.token_length else None
        chats |= {name: fill(template, task, fields) for name, template in self.templates.items()}
        return [Trial(task, name, self._with_system(chat)) for name, chat in chats.items()]

    def _with_system(self, chat: Messages) -> Messages:
        if self.system is None or chat[0]["role"] == "system":
            return chat
        return [{"role": "system", "content": self.system}, *chat]
