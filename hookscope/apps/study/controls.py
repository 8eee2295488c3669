"""Choose, for each context, whole texts that have nothing to do with it."""

import itertools
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hookscope.apps.study.grading.wording import contains
from hookscope.apps.study.tasks.tasks import DEFAULT_CONTEXT, Task
from hookscope.core.errors import HookscopeError

_NEAREST = 6  # a control is drawn from this many texts, the nearest in length
_MOST_TRIED = 1000  # for one context, so that the time grows no faster than the file


@dataclass
class Controls:
    texts: tuple[str, str]
    shipped: bool  # else they are other tasks' contexts


class ContextPool:
    """A file's contexts, to be searched by length."""

    def __init__(self, tasks: list[Task], pool: list[Task], length: Callable[[str], int], seed: int) -> None:
        self.topics: dict[str, set[str]] = {}
        self.answers: dict[str, set[str]] = {}  # for the contexts of `tasks`
        for task in pool:
            self.topics.setdefault(task.context, set()).update(filter(None, [task.topic]))
        for task in tasks:
            self.answers.setdefault(task.context, set()).update([] if task.grader == "choice" else task.answers)
        self.lengths = {text: length(text) for text in self.topics}
        texts = [text for text in self.topics if text != DEFAULT_CONTEXT]
        self._by_length = sorted(random.Random(seed).sample(texts, len(texts)), key=self.lengths.__getitem__)
        self._places = {text: n for n, text in enumerate(self._by_length)}

    def nearest(self, context: str) -> Iterable[str]:
        """The other contexts, by how near they are in length."""
        return itertools.islice(self._outwards(context), _MOST_TRIED)

    def gives_away(self, text: str, context: str) -> bool:
        return any(contains(text, answer) for answer in self.answers[context])

    def related(self, text: str, others: Iterable[str]) -> bool:
        return any(text == other or self.topics[text] & self.topics[other] for other in others)

    def _outwards(self, context: str) -> Iterator[str]:
        texts, length = self._by_length, self.lengths[context]
        below, above = self._places[context] - 1, self._places[context] + 1
        while below >= 0 or above < len(texts):
            if above == len(texts) or (
                below >= 0 and length - self.lengths[texts[below]] <= self.lengths[texts[above]] - length
            ):
                yield texts[below]
                below -= 1
            else:
                yield texts[above]
                above += 1


def choose_controls(
    tasks: list[Task], pool: list[Task], length: Callable[[str], int], seed: int
) -> dict[str, Controls]:
    """Two texts for each context of `tasks`: from the contexts of `pool` if it has enough, else shipped ones."""
    contexts, rng, used = ContextPool(tasks, pool, length, seed), random.Random(seed), Counter[str]()
    neutral = {
        text: length(text) for text in json.loads((Path(__file__).parent / "data" / "neutral.json").read_bytes())
    }
    controls = {}
    for context in contexts.answers:
        chosen = [] if context == DEFAULT_CONTEXT else _from_pool(contexts, context, used, rng)
        shipped = len(chosen) < 2
        if shipped:
            first = _from_neutral(contexts, context, neutral, [], rng)
            chosen = [first, _from_neutral(contexts, context, neutral, [first], rng)]
        used.update(chosen)
        controls[context] = Controls((chosen[0], chosen[1]), shipped)
    return controls


def choose_distractors(tasks: list[Task], pool: list[Task], count: int, seed: int) -> dict[str, list[str]]:
    """For each context, `count` others without its answers: on other topics, as far as there are enough of those."""
    contexts, rng, distractors = ContextPool(tasks, pool, len, seed), random.Random(seed), {}
    texts = [text for text in contexts.topics if text != DEFAULT_CONTEXT]
    for task in tasks:
        if task.context == DEFAULT_CONTEXT:
            raise HookscopeError(f"{task.place}: --distractors puts a task's context among others, and this has none.")
        if task.context not in distractors:
            tried = [text for text in rng.sample(texts, min(len(texts), 50 + 10 * count)) if text != task.context]
            tried.sort(key=lambda text: contexts.related(text, [task.context]))
            fitting = (text for text in tried if not contexts.gives_away(text, task.context))
            distractors[task.context] = found = list(itertools.islice(fitting, count))
            if len(found) < count:
                raise HookscopeError(
                    f"{task.place}: --distractors needs {count} other contexts without this task's answer, and "
                    f"{len(found)} were found. Ask for fewer, or add tasks."
                )
    return distractors


def _from_pool(contexts: ContextPool, context: str, used: Counter[str], rng: random.Random) -> list[str]:
    """The two controls are as unrelated to each other as to the context, or the three are not exchangeable."""
    chosen: list[str] = []
    for _ in range(2):
        fitting = (
            text
            for text in contexts.nearest(context)
            if 0.5 <= contexts.lengths[text] / contexts.lengths[context] <= 2
            and not contexts.related(text, [context, *chosen])
            and not contexts.gives_away(text, context)
        )
        if nearest := list(itertools.islice(fitting, _NEAREST)):
            chosen.append(min(rng.sample(nearest, len(nearest)), key=used.__getitem__))
    return chosen


def _from_neutral(
    contexts: ContextPool, context: str, neutral: dict[str, int], taken: list[str], rng: random.Random
) -> str:
    """Whole texts, joined until one more would lead away from the context's length."""
    free = [text for text in neutral if not any(text in other for other in taken)] or list(neutral)
    free = [text for text in free if not contexts.gives_away(text, context)] or free
    parts, missing = list[str](), contexts.lengths[context]
    while not parts or missing > max(min(neutral.values()), contexts.lengths[context] // 10):
        left = [text for text in free if text not in parts] or free
        parts.append(rng.choice(sorted(left, key=lambda text: abs(neutral[text] - missing))[:3]))
        missing -= neutral[parts[-1]]
    return " ".join(parts)
