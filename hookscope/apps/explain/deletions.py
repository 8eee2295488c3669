"""What an answer loses when sources are deleted from the prompt, or hidden from the question's attention."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hookscope.api.opened import OpenModel
from hookscope.apps.explain.question import Question
from hookscope.chats.conversations import Conversation
from hookscope.core.positions import Range
from hookscope.core.rows import Row
from hookscope.hooks.attention_edits import KnockOut


@dataclass(frozen=True)
class SourceDeletion:
    """Sources by their numbers. Those that are hidden stay in the prompt, and are knocked out from `block` on."""

    deleted: frozenset[int] = frozenset()
    hidden: frozenset[int] = frozenset()
    block: int = 0


def deleting(*sources: int) -> SourceDeletion:
    return SourceDeletion(deleted=frozenset(sources))


def hiding(*sources: int) -> SourceDeletion:
    return SourceDeletion(hidden=frozenset(sources))


class Deletions:
    """Each is computed once. Those that are asked for together share their text, so ask for many at a time."""

    def __init__(self, opened: OpenModel, question: Question) -> None:
        self._opened, self._question = opened, question
        self._logprobs: dict[SourceDeletion, np.ndarray] = {}

    @property
    def logprob(self) -> float:
        """Of the answer, with the whole context."""
        self.compute([])
        return float(self._logprobs[SourceDeletion()].sum())

    def compute(self, deletions: Iterable[SourceDeletion]) -> None:
        new = [one for one in dict.fromkeys([SourceDeletion(), *deletions]) if one not in self._logprobs]
        if new:
            closed = {one: self._closed_ranges(one) for one in new}
            new.sort(key=lambda one: (one.block, -len(closed[one])))
            rows = [self._question.row(one.deleted).variant(number) for number, one in enumerate(new)]
            knock_outs = self._knock_outs(new, closed)
            self._logprobs |= zip(new, self._scored(rows, knock_outs))

    def by_token(self, deletions: Sequence[SourceDeletion]) -> np.ndarray:
        """The nats that each deletion takes from each of the answer's tokens, [deletions, tokens]."""
        self.compute(deletions)
        return self._logprobs[SourceDeletion()] - np.stack([self._logprobs[one] for one in deletions])

    def loss(self, deletion: SourceDeletion) -> float:
        return float(self.by_token([deletion]).sum())

    def losses_in(self, conversation: Conversation) -> np.ndarray:
        """The same for another prompt altogether, [tokens]."""
        self.compute([])
        return self._logprobs[SourceDeletion()] - self._scored([self._question.row_of(conversation)], [])[0]

    def _scored(self, rows: list[Row], knock_outs: list[KnockOut]) -> list[np.ndarray]:
        return self._opened.score(rows, knock_outs).per_token

    def _closed_ranges(self, deletion: SourceDeletion) -> list[Range]:
        """The hidden sources' tokens. Neighbours become one range."""
        if not deletion.hidden:
            return []
        spans, ranges = self._question.layout(deletion.deleted).spans, list[Range]()
        for source in sorted(deletion.hidden, key=spans.__getitem__):
            start, stop = spans[source]
            if start < stop:
                joins = ranges and (start <= ranges[-1][1] or self._question.sources.follows(source, deletion.hidden))
                ranges.append((ranges.pop()[0] if joins else start, stop))
        return ranges

    def _knock_outs(self, deletions: list[SourceDeletion], closed: dict[SourceDeletion, list[Range]]) -> list[KnockOut]:
        """A knock-out closes one range in each of some consecutive rows, which the deletions' order provides."""
        served: dict[tuple[int, int], list[int]] = {}  # by the block and the range's place in its row
        for number, deletion in enumerate(deletions):
            for place in range(len(closed[deletion])):
                served.setdefault((deletion.block, place), []).append(number)
        return [
            KnockOut(
                spans=[closed[deletions[n]][place] for n in numbers],
                since=[self._question.layout(deletions[n].deleted).question_start for n in numbers],
                heads=dict.fromkeys(range(block + 1, self._opened.stack.depth + 1)),
                rows=range(numbers[0], numbers[-1] + 1),
            )
            for (block, place), numbers in served.items()
        ]
