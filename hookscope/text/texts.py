"""A prompt as the tokenizer gets it, and the way from its characters to its tokens."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.text.chats import Template
from hookscope.text.conversations import Conversation


def checked_text(text: str, place: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise HookscopeError(f"{place}: the text holds half a character (a lone surrogate). Remove it.")
    return text


def common_start(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.asarray(first[:length]) != np.asarray(second[:length])
    return int(differs.argmax()) if differs.any() else length


def common_end(first: np.ndarray, second: np.ndarray) -> int:
    return common_start(first[::-1], second[::-1])


def token_ranges(tokenizer: Any, ids: Sequence[int], skip_special: bool = True) -> tuple[str, list[Range]]:
    """The decoded text, and each token's characters in it. Tokens that share a character all have it."""
    ids, ranges = list(ids), list[Range]()
    whole = tokenizer.decode(ids, skip_special_tokens=skip_special)
    done = 0
    for count in range(1, len(ids) + 1):
        start = tokenizer.decode(ids[:count], skip_special_tokens=skip_special)
        end = max(done, len(os.path.commonprefix([start, whole])))
        ranges.append((done, min(len(whole), end + (start[end:].startswith("\ufffd")))))
        done = end
    return whole, ranges


def token_labels(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token as text. One that holds a part of a character shows that character."""
    labels = []
    for broken, run in itertools.groupby(ids, lambda token: "\ufffd" in tokenizer.decode([token])):
        if broken:
            text, ranges = token_ranges(tokenizer, list(run), skip_special=False)
            labels += [text[start:stop] for start, stop in ranges]
        else:
            labels += [tokenizer.decode([token]) for token in run]
    return labels


@dataclass
class Text:
    text: str
    place: str
    tokenizer: Any
    chat: tuple[Template, Conversation, str] | None = None  # what it was made from, and what the template gave

    @property
    def gets_special_tokens(self) -> bool:
        """A template writes its own."""
        return self.chat is None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=self.gets_special_tokens, verbose=False)["input_ids"]

    def own_ranges(self, but_for_role: str | None = None) -> list[Range]:
        """The characters that the user wrote, as against the template."""
        if self.chat is None:
            return [(0, len(self.text))]
        template, conversation, rendered = self.chat
        places = [(n, 0, len(m["content"])) for n, m in enumerate(conversation.messages) if m["role"] != but_for_role]
        return sorted(found for ranges in template.locate(conversation, places, rendered) for found in ranges)

    def tokens(self, start: int, stop: int) -> Range | None:
        """The tokens that overlap these characters."""
        if self._offsets is not None:
            found = np.flatnonzero((self._offsets[:, 0] < stop) & (self._offsets[:, 1] > start))
            return (int(found[0]), int(found[-1]) + 1) if len(found) else None
        # Without offsets, the tokens of the text up to a character tell where it is.
        ids, first = self._ids, common_start(self.encode(self.text[:start]), self._ids)
        up_to_stop = self.encode(self.text[:stop])
        after = common_start(up_to_stop, ids)
        ends_inside_token = not set(up_to_stop[after:]) <= set(self.tokenizer.all_special_ids)
        return first, min(len(ids), max(first + 1, after + ends_inside_token))

    def find(self, piece: str) -> Range:
        """The tokens of the piece's last occurrence in the user's own text, as a whole word if it occurs as one."""
        escaped, own = re.escape(piece.strip()), self.own_ranges()
        for pattern in (rf"(?<!\w)(?={escaped}(?!\w))", f"(?={escaped})") if escaped else ():
            starts = [low + found.start() for low, high in own for found in re.finditer(pattern, self.text[low:high])]
            if starts and (tokens := self.tokens(starts[-1], starts[-1] + len(piece.strip()))):
                return tokens
        raise HookscopeError(f"{self.place}: the span {piece!r:.80} is not in this row's text. Copy it exactly.")

    def own_tokens(self, ids: np.ndarray, but_for_role: str | None = None) -> np.ndarray:
        """True at the tokens that are neither the template's nor special ones around the text."""
        if self.chat is None:
            ordinary = np.flatnonzero(~np.isin(ids, self.tokenizer.all_special_ids))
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
        if not getattr(self.tokenizer, "is_fast", False):
            return None
        found = self.tokenizer(
            self.text, add_special_tokens=self.gets_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return np.array(found["offset_mapping"]).reshape(-1, 2)
