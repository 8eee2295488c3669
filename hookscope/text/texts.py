"""A prompt as the tokenizer gets it, and the way from its characters to its tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.text.chats import Messages, Template


def common_start(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.asarray(first[:length]) != np.asarray(second[:length])
    return int(differs.argmax()) if differs.any() else length


@dataclass
class Text:
    text: str
    place: str
    tokenizer: Any
    chat: tuple[Template, Messages, str] | None = None  # what it was made from, and what the template gave

    @property
    def gets_special_tokens(self) -> bool:
        """A template writes its own."""
        return self.chat is None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=self.gets_special_tokens, verbose=False)["input_ids"]

    @cached_property
    def own_ranges(self) -> list[Range]:
        """The characters that the user wrote, as against the template."""
        if self.chat is None:
            return [(0, len(self.text))]
        template, messages, rendered = self.chat
        return template.own_ranges(messages, rendered, self.place)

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
        escaped = re.escape(piece.strip())
        for pattern in (rf"(?<!\w)(?={escaped}(?!\w))", f"(?={escaped})") if escaped else ():
            starts = [
                low + found.start()
                for low, high in self.own_ranges
                for found in re.finditer(pattern, self.text[low:high])
            ]
            if starts and (tokens := self.tokens(starts[-1], starts[-1] + len(piece.strip()))):
                return tokens
        raise HookscopeError(f"{self.place}: the span {piece!r:.80} is not in this row's text. Copy it exactly.")

    def own_tokens(self, ids: np.ndarray) -> np.ndarray:
        """True at the tokens that are neither the template's nor special ones around the text."""
        if self.chat is None:
            ordinary = np.flatnonzero(~np.isin(ids, self.tokenizer.all_special_ids))
            ranges = [(ordinary[0], ordinary[-1] + 1)] if len(ordinary) else []
        else:
            ranges = list(filter(None, (self.tokens(*characters) for characters in self.own_ranges)))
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
