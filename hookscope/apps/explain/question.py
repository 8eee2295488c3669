"""A prompt and its answer as tokens: with all of the sources, or with some of them deleted."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hookscope.apps.explain.sources import BLANK_LINE, Context, Sources
from hookscope.apps.study.asking import ask
from hookscope.chats.conversations import Conversation
from hookscope.core.positions import Range
from hookscope.core.rows import Row
from hookscope.data.prompts import Prompt
from hookscope.text.chat_templates import Place
from hookscope.text.encoding import Encoder
from hookscope.text.texts import Text, common_end, common_start

# How a conversation reaches the model.
CHAT, JOINED, AS_WRITTEN = "through the chat template", "as paragraphs of a plain text", "as the text that it is"
_QUESTION = -1  # among the numbers of the sources


@dataclass
class Layout:
    """Where the parts of a prompt are among its tokens."""

    spans: dict[int, Range]  # of each source that it has; empty for one that the model does not see
    question_start: int  # of the question after a context, or else of what follows the last source


@dataclass
class Question:
    encoder: Encoder
    form: str
    sources: Sources
    shown: list[int]  # the messages that fit the window
    answer: Any  # text or ids, or None until the model has replied
    place: str
    cut_off: str | None = None  # why the model's own reply ended early
    _rows: dict[frozenset[int], Row] = field(default_factory=dict, init=False)
    _layouts: dict[frozenset[int], Layout] = field(default_factory=dict, init=False)

    @property
    def text(self) -> str:
        """What was asked last."""
        if isinstance(self.sources, Context):
            return self.sources.question
        return self.sources.conversation.last_question

    def answered(self, answer: Any, cut_off: str | None = None) -> "Question":
        return replace(self, answer=answer, cut_off=cut_off)

    def row(self, deleted: frozenset[int] = frozenset()) -> Row:
        if deleted not in self._rows:
            left = self.sources.without(deleted)[0]
            self._rows[deleted] = self.row_of(left) if deleted else self.encoder.rows([self._prompt(left)])[0]
        return self._rows[deleted]

    def row_of(self, conversation: Conversation) -> Row:
        """The answer keeps its tokens, even where it would join the end of this prompt in another way."""
        prompt, answer = self._prompt(conversation), self.row().answer
        if isinstance(prompt.value, str) and not prompt.value.strip():
            return Row.of(0, [self.encoder.first_token(self.place)], answer)
        row = self.encoder.row_of_any_length(prompt)
        if not np.array_equal(row.answer, answer):
            return self.encoder.row_of_any_length(replace(prompt, answer=answer))
        return row

    def layout(self, deleted: frozenset[int] = frozenset()) -> Layout:
        if deleted not in self._layouts:
            self._layouts[deleted] = self._find_layout(deleted)
        return self._layouts[deleted]

    def _prompt(self, conversation: Conversation) -> Prompt:
        conversation = conversation.only(self.shown)
        if self.form == JOINED:
            return ask(conversation.messages, False, self.place, self.answer)
        return Prompt(
            conversation if self.form == CHAT else conversation.messages[0]["content"], self.place, answer=self.answer
        )

    def _find_layout(self, deleted: frozenset[int]) -> Layout:
        conversation, places = self.sources.without(deleted)
        text, last = self.encoder.render(self._prompt(conversation)), self.row(deleted).prompt_length - 1
        if not isinstance(text, Text):
            spans = {source: self._tokens_lost(deleted, source) for source in places}
        else:
            if isinstance(self.sources, Context):
                end = len(conversation.messages[-1]["content"])
                places[_QUESTION] = len(conversation.messages) - 1, end - len(self.text), end
            spans = self._tokens_at(places, conversation, text)
        asked = spans.pop(_QUESTION, None)
        # Models park their spare attention on the first token, and break down without it whatever it says.
        spans = {n: (max(start, 1), min(stop, last)) for n, (start, stop) in spans.items()}
        spans = {n: (start, stop) for n, (start, stop) in spans.items() if start < stop}
        question_start = min(asked[0], last) if asked else max((stop for _, stop in spans.values()), default=last)
        return Layout({n: spans.get(n, (0, 0)) for n in range(len(self.sources)) if n not in deleted}, question_start)

    def _tokens_at(self, places: dict[int, Place], conversation: Conversation, text: Text) -> dict[int, Range]:
        order = sorted(places, key=places.__getitem__)
        shown = [(self.shown.index(n), start, stop) for n, start, stop in map(places.__getitem__, order)]
        if text.chat:
            template, conversation = text.chat
            found = template.locate(conversation, shown, text.text)
        else:
            starts = np.cumsum([0, *(len(conversation.messages[n]["content"] + BLANK_LINE) for n in self.shown)])
            found = [[(starts[n] + start, starts[n] + stop)] for n, start, stop in shown]
        return {n: span for n, own in zip(order, found) if own and (span := text.tokens(own[0][0], own[-1][1]))}

    def _tokens_lost(self, deleted: frozenset[int], source: int) -> Range:
        """Where a tokenizer gives no text, a source is the tokens that its deletion changes."""
        whole, left = self.row(deleted).ids, self.row(deleted | {source}).ids
        start = common_start(whole, left)
        return start, len(whole) - common_end(whole[start:], left[start:])
