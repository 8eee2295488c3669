"""The text of each task under each condition, and the choice of controls."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from hookscope.errors import HookscopeError, listing
from hookscope.study.graders import contains
from hookscope.study.tasks import DATA, DEFAULT_CONTEXT, Task

BUILT_IN = ("bare", "context", "control", "control2")
_NEAREST = 6  # a control is drawn from this many texts, the nearest in length


@dataclass
class Controls:
    texts: tuple[str, str]
    shipped: bool  # else they are other tasks' contexts


def check_templates(templates: dict[str, str]) -> None:
    for name, template in templates.items():
        if not re.fullmatch(r"\w[\w .-]*", name) or name in BUILT_IN:
            raise HookscopeError(f"A condition cannot be called {name!r}. Use a word other than {listing(BUILT_IN)}.")
        if "{prompt}" not in template:
            raise HookscopeError(
                f"The condition {name!r} has no {{prompt}}. Write it where the task's prompt goes, as in "
                "'{prompt} Think step by step.'; {context} stands for its context."
            )


def texts(task: Task, controls: Controls, templates: dict[str, str]) -> dict[str, str]:
    """The user's message under each condition. Braces other than the two fields stay as they are."""
    before = dict(zip(BUILT_IN[1:], (task.context, *controls.texts)))
    found = {"bare": task.prompt} | {name: f"{text}\n\n{task.prompt}" for name, text in before.items()}
    for name, template in templates.items():
        found[name] = re.sub(r"\{(prompt|context)\}", lambda field: getattr(task, field[1]), template)
    return found


def choose_controls(
    tasks: list[Task], pool: list[Task], length: Callable[[str], int], seed: int
) -> dict[str, Controls]:
    """Two whole, unrelated texts for each context of `tasks`, from the contexts of `pool` where it has enough."""
    rng, used = random.Random(seed), Counter[str]()
    topics: dict[str, set[str]] = {}
    answers: dict[str, set[str]] = {}
    for task in pool:
        topics.setdefault(task.context, set()).update(filter(None, [task.topic]))
    for task in tasks:
        answers.setdefault(task.context, set()).update(filter(None, [task.answer] * (task.grader != "choice")))
    lengths = {text: length(text) for text in topics}
    neutral = {text: length(text) for text in json.loads((DATA / "neutral.json").read_bytes())}

    def fits(text: str, context: str) -> bool:
        return not any(contains(text, answer) for answer in answers[context])

    def from_pool(context: str) -> list[str]:
        chosen: list[str] = []
        near = [text for text in lengths if text != DEFAULT_CONTEXT and 0.5 <= lengths[text] / lengths[context] <= 2]
        near.sort(key=lambda text: abs(lengths[text] - lengths[context]))
        for _ in range(2):
            # The two controls are as unrelated to each other as to the context, or the three are not exchangeable.
            taken, nearest = [context, *chosen], list[str]()
            for text in near:
                if text not in taken and not any(topics[text] & topics[t] for t in taken) and fits(text, context):
                    nearest.append(text)
                    if len(nearest) == _NEAREST:
                        break
            chosen += [min(rng.sample(nearest, len(nearest)), key=used.__getitem__)] if nearest else []
        return chosen

    def from_neutral(context: str, taken: list[str]) -> str:
        """Whole texts, joined until one more would lead away from the context's length."""
        free = [text for text in neutral if not any(text in other for other in taken)] or list(neutral)
        free = [text for text in free if fits(text, context)] or free
        parts, missing = list[str](), lengths[context]
        while not parts or missing > max(min(neutral.values()), lengths[context] // 10):
            left = [text for text in free if text not in parts] or free
            parts.append(rng.choice(sorted(left, key=lambda text: abs(neutral[text] - missing))[:3]))
            missing -= neutral[parts[-1]]
        return " ".join(parts)

    controls = {}
    for context in answers:
        chosen = [] if context == DEFAULT_CONTEXT else from_pool(context)
        if shipped := len(chosen) < 2:
            chosen = [first := from_neutral(context, []), from_neutral(context, [first])]
        used.update(chosen)
        controls[context] = Controls((chosen[0], chosen[1]), shipped)
    return controls
