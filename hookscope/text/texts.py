"""A prompt as the tokenizer gets it, and the way from its characters to its tokens."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hookscope.chats.conversations import Conversation
from hookscope.core.errors import HookscopeError
from hookscope.core.images import Images
from hookscope.core.positions import Range
from hookscope.text.chat_templates import ChatTemplate
from hookscope.text.tokenizing import TextTokenizer

Chat = tuple[ChatTemplate, Conversation]  # what a prompt was made from


def common_start(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.asarray(first[:length]) != np.asarray(second[:length])
    return int(differs.argmax()) if differs.any() else length


def common_end(first: np.ndarray, second: np.ndarray) -> int:
    return common_start(first[::-1], second[::-1])


@dataclass
class Ids:
    """A prompt that came as token ids, or from a tokenizer that gives no text."""

    ids: np.ndarray
    chat: Chat | None = None
    as_text: tuple[str, ...] = ()
    images: Images | None = None


@dataclass
class Text:
    text: str
    place: str
    tokenizer: TextTokenizer
    chat: Chat | None = None
    escaped: bool = False  # whether the user's part of it has been through `TextTokenizer.escaped`
    as_text: tuple[str, ...] = ()  # what the template had no place for
    images: Images | None = None  # whose tokens the text spells out
    closed: bool = True  # whether it gets the tokens that its tokenizer puts after a text

    @property
    def kind(self) -> dict[str, bool]:
        """How `TextTokenizer.encode` is to take it. A template writes its own start token."""
        return {"framed": self.chat is None, "escaped": self.escaped, "closed": self.closed}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text], **self.kind)[0].ids

    def own_ranges(self, but_for_role: str | None = None) -> list[Range]:
        """The characters that the user wrote, as against the template."""
        if self.chat is None or self.images:
            return [(0, len(self.text))]
        template, conversation = self.chat
        places = [(n, 0, len(m["content"])) for n, m in enumerate(conversation.messages) if m["role"] != but_for_role]
        return sorted(found for ranges in template.locate(conversation, places, self.text) for found in ranges)

    def tokens(self, start: int, stop: int) -> Range | None:
        """The tokens that overlap these characters."""
        if self._offsets is not None:
            found = np.flatnonzero((self._offsets[:, 0] < stop) & (self._offsets[:, 1] > start))
            return (int(found[0]), int(found[-1]) + 1) if len(found) else None
        # Without offsets, the tokens of the text up to a character tell where it is.
        ids, first = self._ids, common_start(self.encode(self.text[:start]), self._ids)
        up_to_stop = self.encode(self.text[:stop])
        after = common_start(up_to_stop, ids)
        ends_inside_token = not set(up_to_stop[after:]) <= set(self.tokenizer.inner.all_special_ids)
        return first, min(len(ids), max(first + 1, after + ends_inside_token))

    def characters(self, start: int, stop: int) -> Range:
        """The reverse: the characters that these tokens overlap."""
        if self._offsets is not None:
            return int(self._offsets[start, 0]), int(self._offsets[start:stop, 1].max())

        def tokens_at(character: int) -> Range:
            return self.tokens(character, character + 1) or (0, 0)

        every = range(len(self.text))
        first = bisect.bisect_right(every, start, key=lambda character: tokens_at(character)[1])
        return first, bisect.bisect_left(every, stop, key=lambda character: tokens_at(character)[0])

    def find(self, piece: str) -> Range:
        """The tokens of the piece's last occurrence in the user's own text, as a whole word if it occurs as one."""
        escaped, own, text = re.escape(piece.strip()), self.own_ranges(), self.tokenizer.unescaped(self.text)
        for pattern in (rf"(?<!\w)(?={escaped}(?!\w))", f"(?={escaped})") if escaped else ():
            starts = [low + found.start() for low, high in own for found in re.finditer(pattern, text[low:high])]
            if starts and (tokens := self.tokens(starts[-1], starts[-1] + len(piece.strip()))):
                return tokens
        raise HookscopeError(f"{self.place}: the span {piece!r:.80} is not in this row's text. Copy it exactly.")

    def own_tokens(self, ids: np.ndarray, but_for_role: str | None = None) -> np.ndarray:
        """True at the tokens that are neither the template's nor special ones around the text."""
        if self.chat is None:
            ordinary = np.flatnonzero(~np.isin(ids, self.tokenizer.inner.all_special_ids))
            ranges = [(ordinary[0], ordinary[-1] + 1)] if len(ordinary) else []
        else:
            ranges = list(filter(None, (self.tokens(*characters) for characters in self.own_ranges(but_for_role))))
        own = np.zeros(len(ids), bool)
        for start, stop in ranges:
            own[start:stop] = True
        return own

    @cached_property
    def _ids(self) -> list[int]:
        return self.encode(self.text)

    @cached_property
    def _offsets(self) -> np.ndarray | None:
        offsets = self.tokenizer.encode([self.text], offsets=True, **self.kind)[0].offsets
        return None if offsets is None else np.array(offsets).reshape(-1, 2)
