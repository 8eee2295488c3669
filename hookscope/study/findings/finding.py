"""One question with its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import ParamSpec

from hookscope.analysis import stats

TOO_FEW = f"too few tasks for a test: it takes {stats.MIN_CLUSTERS} with different contexts"
P = ParamSpec("P")


@dataclass
class Finding:
    question: str
    plain: str
    detail: str = ""
    cautions: Sequence[str] = ()  # what limits the answer, and how to mend that

    @property
    def text(self) -> str:
        return " ".join(filter(None, [self.plain, self.detail, *self.cautions]))


def answering(question: str) -> Callable[[Callable[P, list[str]]], Callable[P, Finding]]:
    """For a function that gives the plain sentence first, and then any details."""

    def decorate(sentences: Callable[P, list[str]]) -> Callable[P, Finding]:
        @wraps(sentences)
        def finding(*args: P.args, **kwargs: P.kwargs) -> Finding:
            plain, *details = sentences(*args, **kwargs)
            return Finding(question, plain, " ".join(details))

        return finding

    return decorate


def in_words(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
