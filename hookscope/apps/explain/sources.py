"""The sources of a prompt: where they are in its messages, and the prompt with some of them deleted."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from hookscope.apps.explain import sentences
from hookscope.chats import thoughts
from hookscope.chats.conversations import Conversation
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.text.chat_templates import Place
from hookscope.text.tokenizing import checked_text

BLANK_LINE = "\n\n"
SENTENCES, MESSAGES = "sentences", "messages"


@dataclass
class Sources:
    """Deleting a source cuts out its characters and nothing else. An emptied message stays."""

    conversation: Conversation
    places: list[Place]  # they do not overlap

    @classmethod
    def of(
        cls,
        conversation: Conversation,
        kind: str | Sequence[str],
        language: str | None,
        shown: Sequence[int],
        place: str,
    ) -> Self:
        """`kind` is "sentences", "messages", or pieces of the text. The model gets the messages in `shown`."""
        texts = {n: checked_text(conversation.messages[n]["content"], place) for n in shown}
        if isinstance(kind, list | tuple) and all(isinstance(piece, str) for piece in kind):
            places = _find(kind, texts)
        elif kind == MESSAGES:
            places = [(n, 0, len(text)) for n, text in texts.items()]
        elif kind == SENTENCES:
            places = [(n, *found) for n, text in texts.items() for found in _sentences(text, language)]
        else:
            raise HookscopeError(f"sources is 'sentences', 'messages' or a list of texts, not {kind!r:.60}.")
        if not any(texts[n][start:stop].strip() for n, start, stop in places):
            raise HookscopeError(f"{place}: no source has any text, so there is nothing to attribute the answer to.")
        return cls(conversation, places)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def texts(self) -> list[str]:
        return [self.conversation.messages[n]["content"][start:stop] for n, start, stop in self.places]

    @property
    def gaps(self) -> list[str]:
        """What stands before each source in its message, back to the source before; and what follows the last."""
        gaps, done = [""] * len(self), dict[int, int]()
        for source in sorted(range(len(self)), key=self.places.__getitem__):
            n, start, stop = self.places[source]
            gaps[source], done[n] = self.conversation.messages[n]["content"][done.get(n, 0) : start], stop
        return [*gaps, self.conversation.messages[n]["content"][stop:]]

    def follows(self, source: int, others: Collection[int]) -> bool:
        """Whether only white space parts a source from the one before it, which is among `others`."""
        if source - 1 not in others:
            return False
        (before, low, high), (n, start, _) = self.places[source - 1 : source + 1]
        return before == n and low < high <= start and not self.conversation.messages[n]["content"][high:start].strip()

    def without(self, deleted: Collection[int]) -> tuple[Conversation, dict[int, Place]]:
        """The conversation that is left, and where the other sources are in it."""
        cuts, texts = sorted(self._cuts(deleted)), dict[int, str]()
        for n, start, stop in reversed(cuts):
            text: str = texts[n] if n in texts else self.conversation.messages[n]["content"]
            texts[n] = text[:start] + text[stop:]
        places = {}
        for source, (n, start, stop) in enumerate(self.places):
            if source not in deleted and start < stop:
                gone = sum(high - low for message, low, high in cuts if message == n and high <= start)
                places[source] = n, start - gone, stop - gone
        return self.conversation.with_texts(texts), places

    def _cuts(self, deleted: Collection[int]) -> Iterator[Place]:
        return (self.places[source] for source in deleted)


@dataclass
class Context(Sources):
    """A user's message of a context, a blank line and a question. Only the context has sources.

    Where sources are deleted, the widest gap around them stays, so that paragraphs remain paragraphs.
    """

    question: str

    @classmethod
    def before(
        cls,
        question: str,
        context: str | Sequence[str],
        place: str = "The question",
        system: str | None = None,
        language: str | None = None,
        tools: Any = None,
    ) -> Self:
        """The sentences of a text, or the documents of a list. A blank document has a number and no characters."""
        if not isinstance(question, str) or not question.strip():
            raise HookscopeError(
                f"{place}: the question is {question!r:.60}. Give a text that is not empty. A conversation goes "
                "without a context, and its reply as answer=."
            )
        documents = [context] if isinstance(context, str) else context
        if not isinstance(documents, list | tuple) or not all(isinstance(text, str) for text in documents):
            raise HookscopeError(f"The context is {context!r:.60}. Give a text, or a list of texts.")
        if not any(text.strip() for text in documents):
            raise HookscopeError("The context is empty, so there is nothing to attribute the answer to. Give a text.")
        text, ranges = "", []
        for document in documents:
            text += BLANK_LINE * bool(text and document.strip())
            ranges.append((len(text), len(text := text + document * bool(document.strip()))))
        if isinstance(context, str):
            ranges = sentences.split(checked_text(context, place), language)
        asked = Conversation([{"role": "user", "content": f"{text}{BLANK_LINE}{question}"}])
        asked = with_system(asked, system, place).with_tools(tools, place)
        return cls(asked, [(len(asked.messages) - 1, *found) for found in ranges], question)

    @property
    def gaps(self) -> list[str]:
        *gaps, last = super().gaps
        return [*gaps, last.removesuffix(BLANK_LINE + self.question)]

    def _cuts(self, deleted: Collection[int]) -> Iterator[Place]:
        message, text = self.places[0][0], self.conversation.messages[-1]["content"]
        real = [(start, stop, n in deleted) for n, (_, start, stop) in enumerate(self.places) if start < stop]
        kept = [n for n, (*_, is_deleted) in enumerate(real) if not is_deleted]
        if not kept:
            yield message, 0, len(text) - len(self.question)
            return
        yield message, real[0][0], real[kept[0]][0]
        yield message, real[kept[-1]][1], real[-1][1]
        for before, after in itertools.pairwise(kept):
            if after > before + 1:
                gaps = [(real[n][1], real[n + 1][0]) for n in range(before, after)]
                start, stop = max(gaps, key=lambda gap: (text.count("\n", *gap), gap[1] - gap[0]))
                yield message, real[before][1], start
                yield message, stop, real[after][0]


def with_system(conversation: Conversation, system: str | None, place: str) -> Conversation:
    if system is None:
        return conversation
    if not isinstance(system, str):
        raise HookscopeError(f"system is the text of a system message, not {system!r:.60}.")
    if conversation.messages[0]["role"] == "system":
        raise HookscopeError(f"{place} has a system message of its own. Leave out --system (system=).")
    return Conversation([{"role": "system", "content": system}, *conversation.messages], conversation.tools)


def _sentences(text: str, language: str | None) -> Iterator[Range]:
    """A thought's tags belong to no sentence, so that no deletion changes what a template takes for a thought."""
    for start, stop in thoughts.between_tags(text) if thoughts.mentions_thought(text) else [(0, len(text))]:
        yield from ((start + low, start + high) for low, high in sentences.split(text[start:stop], language))


def _find(pieces: Sequence[str], texts: dict[int, str]) -> list[Place]:
    """Each piece's first occurrence after the piece before it; or else its first that no other piece has taken."""
    places: list[Place] = []
    for number, piece in enumerate(pieces):
        if not piece.strip():
            raise HookscopeError(f"Source {number} is empty. Fill it in, or remove it.")
        found = []
        for n, text in texts.items():
            start = -1
            while (start := text.find(piece, start + 1)) >= 0:
                found.append((n, start, start + len(piece)))
        free = [(n, a, b) for n, a, b in found if not any(n == m and a < high and low < b for m, low, high in places)]
        if not free:
            fault = "overlaps another. Give pieces that are apart" if found else "is not in the prompt. Copy it exactly"
            raise HookscopeError(f"Source {number}, {piece!r:.60}, {fault}.")
        places.append(next((place for place in free if places and place > places[-1]), free[0]))
    return places
