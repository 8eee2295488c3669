"""The tasks of docs/findings.md: the 60 built-in ones, and two questions on each of 45 short passages.

python benchmarks/study_tasks.py reading.jsonl > tasks.jsonl
"""

import json
import random
import sys

from hookscope.grading.wording import contains
from hookscope.tasks.tasks import Task, read_tasks

PASSAGES = 45


def rivals(task: Task, neighbours: list[Task]) -> list[str]:
    """Up to three answers to other questions on the passage, which stand apart from this question and its answer."""
    assert task.answer
    near = [task.prompt, *(sentence for sentence in task.context.split(". ") if contains(sentence, task.answer))]
    others = dict.fromkeys(other.answer for other in neighbours if other.answer)
    return [one for one in others if not contains(one, task.answer) and not any(contains(n, one) for n in near)][:3]


def write(task: Task, kind: str | None, wrong: list[str]) -> None:
    row = {"task": task.name, "kind": kind, "topic": task.topic, "prompt": task.prompt, "context": task.context}
    print(json.dumps(row | {"answer": task.answer, "grader": task.grader, "rivals": wrong}))


for built_in in read_tasks(None):
    write(built_in, built_in.kind, built_in.rivals)

by_passage: dict[str, list[Task]] = {}
for question in read_tasks(sys.argv[1]):
    by_passage.setdefault(question.context, []).append(question)
rng = random.Random(1)
for passage in sorted((text for text in by_passage if len(by_passage[text]) > 1), key=len)[:PASSAGES]:
    for question in rng.sample(by_passage[passage], 2):
        write(question, "wikipedia", rivals(question, by_passage[passage]))
