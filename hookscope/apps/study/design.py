"""What each task's prompt is under each condition. No model has a say in it, so all models see the same texts."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hookscope.apps.study.conditions import check_templates, messages_for
from hookscope.apps.study.controls import Controls, choose_controls, choose_distractors
from hookscope.apps.study.stored import Expected
from hookscope.apps.study.tasks.tasks import DEFAULT_CONTEXT, Task
from hookscope.chats.messages import Messages
from hookscope.core.records import Record
from hookscope.data.templates import Template, as_chat
from hookscope.store.shards import as_stored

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


def context_in(record: Record, system: str | None) -> str:
    """The text before the question, in the record of a context or a control."""
    text = record["text"].removesuffix(f"\n\n{record['prompt']}")
    return text if system is None else text.removeprefix(f"{system}\n\n")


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

    def check(self) -> None:
        check_templates(self.templates, BUILT_IN + PLACES if self.distractors else BUILT_IN, self.tasks)

    @cached_property
    def trials(self) -> list[Trial]:
        """Task by task, so that every condition has its tasks in the same order. Those on one context are together."""
        by_context: dict[str, list[Task]] = {}
        for task in self.tasks:
            by_context.setdefault(task.context, []).append(task)
        others = choose_distractors(self.tasks, self.pool, self.distractors, self.seed) if self.distractors else {}
        ordered = [task for tasks in by_context.values() for task in tasks]
        return [trial for task in ordered for trial in self._trials_of(task, others.get(task.context))]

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
            "expected": {task.name: Expected(task.answers, task.rivals, _as_given(task)) for task in self.tasks},
            "found_in": vars(self.tasks[0].found_in),
        }

    def digest(self) -> str:
        """Of all that the measurements depend on."""
        texts = [(*trial.key, trial.messages) for trial in self.trials]
        marks = [(task.answers, task.rivals, task.grader, task.kind) for task in self.tasks]
        return hashlib.sha256(json.dumps([texts, marks]).encode()).hexdigest()

    @cached_property
    def _controls(self) -> dict[str, Controls]:
        return choose_controls(self.tasks, self.pool, lambda text: len(text.encode(errors="replace")), self.seed)

    def _trials_of(self, task: Task, distractors: list[str] | None) -> list[Trial]:
        control, control2 = self._controls[task.context].texts
        before = {"bare": [], "context": [task.context], "control": [task.control or control], "control2": [control2]}
        if distractors:
            for place, at in zip(PLACES, (0, len(distractors) // 2, len(distractors))):
                before[place] = [*distractors[:at], task.context, *distractors[at:]]
        chats = {name: as_chat("\n\n".join([*texts, task.prompt])) for name, texts in before.items()}
        chats |= {name: messages_for(template, task) for name, template in self.templates.items()}
        return [Trial(task, name, self._with_system(chat)) for name, chat in chats.items()]

    def _with_system(self, chat: Messages) -> Messages:
        if self.system is None or chat[0]["role"] == "system":
            return chat
        return [{"role": "system", "content": self.system}, *chat]


def _as_given(task: Task) -> Record:
    plain = {task.found_in.prompt: task.prompt, task.found_in.context: task.context, task.found_in.answer: task.answer}
    return as_stored({name: value for name, value in task.as_given.items() if value != plain[name]})
