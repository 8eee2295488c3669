"""The text of the tokens that a model has generated after a prompt."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from hookscope.chats import thoughts
from hookscope.core.rows import Row
from hookscope.text.decoding import decoded, token_pieces, token_ranges

_END = 4  # tokens, of which the last may complete a character that the first began


class ReplyReader:
    """For one row. Without a tokenizer there is no text."""

    def __init__(self, tokenizer: Any, row: Row) -> None:
        self._tokenizer, self._row = tokenizer, row

    def read(self, ids: list[int]) -> thoughts.Split:
        """Thoughts may be marked by special tokens, so those go only after the split."""
        if (tokenizer := self._tokenizer) is None:
            return thoughts.Split("", "")
        opening, after_text = self._prompt
        split = thoughts.split_thought(decoded(tokenizer, ids, False, after_text), opening)
        if split is None:
            return thoughts.Split("", decoded(tokenizer, ids, True, after_text))
        for token in set(ids):
            if not decoded(tokenizer, [token], True, True) and (special := decoded(tokenizer, [token], False)):
                split.thought, split.answer = split.thought.replace(special, ""), split.answer.replace(special, "")
        return split

    def has_reached(self, stops: Sequence[str], ids: list[int]) -> bool:
        """Whether the last token completes one of these in the answer. All is decoded only if the end holds one."""
        count, needed = _END, max(map(len, stops)) + len(decoded(self._tokenizer, ids[-_END:], True, True)) + _END
        while len(end := decoded(self._tokenizer, ids[-count:], True, True)) < needed and count < len(ids):
            count *= 2
        return any(stop in end for stop in stops) and any(map(self.read(ids).answer.__contains__, stops))

    def tokens(self, ids: list[int]) -> list[str]:
        """What each token adds to the text."""
        if self._tokenizer is None:
            return [f"{token} " for token in ids]
        return token_pieces(*token_ranges(self._tokenizer, ids, False, self._prompt[1]))

    @cached_property
    def _prompt(self) -> tuple[str, bool]:
        """Its text as far as that may open a thought, and whether the reply goes on with some text of it."""
        ids = self._row.ids.tolist()
        if self._row.starts_message:  # so a tag that is further back is in somebody's message
            ending = decoded(self._tokenizer, ids[-16:], False)
            return ending if thoughts.closing_tag(ending) else "", False
        text = decoded(self._tokenizer, ids, False)
        return text if thoughts.mentions_thought(text) else "", bool(decoded(self._tokenizer, ids[-16:]))
