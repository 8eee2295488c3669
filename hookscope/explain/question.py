"""A question after its context, as tokens: with all of the sources, or with some of them deleted."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.core.rows import Row
from hookscope.text.asking import ask
from hookscope.text.encoding import Encoder
from hookscope.text.prompts import Prompt
from hookscope.text.sources import BLANK_LINE, Sources
from hookscope.text.texts import Text


@dataclass
class Layout:
    """Where the parts of a prompt are among its tokens."""

    spans: dict[int, Range]  # of each source that it has
    question_start: int


class Question:
    """`answer` is text or ids, or None until the model has replied."""

    def __init__(
        self, encoder: Encoder, chat: bool, system: str | None, text: str, sources: Sources, answer: Any, place: str
    ) -> None:
        if not isinstance(text, str) or not text.strip():
            raise HookscopeError(f"{place}: the question is {text!r:.60}. Give a text that is not empty.")
        self.text, self.sources, self.answer, self.place = text, sources, answer, place
        self._encoder, self._chat, self._system = encoder, chat, system
        self._rows: dict[frozenset[int], Row] = {}
        self._layouts: dict[frozenset[int], Layout] = {}

    def answered(self, answer: Any) -> "Question":
        return Question(self._encoder, self._chat, self._system, self.text, self.sources, answer, self.place)

    def row(self, deleted: frozenset[int] = frozenset()) -> Row:
        if deleted not in self._rows:
            (row,) = self._encoder.rows([self._prompt(deleted)])
            if deleted and not np.array_equal(row.answer, self.row().answer):
                raise HookscopeError(f"{self.place}: the answer's tokens depend on the context. Give it as ids.")
            self._rows[deleted] = row
        return self._rows[deleted]

    def layout(self, deleted: frozenset[int] = frozenset()) -> Layout:
        if deleted not in self._layouts:
            self._layouts[deleted] = self._find_layout(deleted)
        return self._layouts[deleted]

    def _message(self, deleted: frozenset[int]) -> str:
        context = self.sources.text(deleted)
        return f"{context}{BLANK_LINE}{self.text}" if context else self.text

    def _prompt(self, deleted: frozenset[int]) -> Prompt:
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        return ask(
            [*messages, {"role": "user", "content": self._message(deleted)}], self._chat, self.place, self.answer
        )

    def _find_layout(self, deleted: frozenset[int]) -> Layout:
        text, message = self._encoder.render(self._prompt(deleted)), self._message(deleted).strip()
        if not isinstance(text, Text) or message not in text.text:
            raise HookscopeError(f"{self.place}: the chat template does not keep the message as text")
        done, spans = text.text.rindex(message), {}
        question_end = done + len(message)
        for number, source in enumerate(self.sources.texts):
            if number not in deleted:
                start = text.text.index(source.strip(), done)
                done = start + len(source.strip())
                spans[number] = self._tokens(text, start, done)
        question_start = self._tokens(text, question_end - len(self.text.strip()), question_end)[0]
        # Models park their spare attention on the first token, and break down without it whatever it says.
        spans = {number: (max(start, 1), max(stop, 1)) for number, (start, stop) in spans.items()}
        return Layout(spans, question_start)

    def _tokens(self, text: Text, start: int, stop: int) -> Range:
        if (tokens := text.tokens(start, stop)) is None:
            raise HookscopeError(f"{self.place}: the tokenizer has no token for {text.text[start:stop]!r:.60}")
        return tokens
