"""Rows for a scan: of any length, perhaps without a token to read, and with the way back from tokens to text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hookscope.analysis.stretches import scored_passages
from hookscope.api.opened import OpenModel
from hookscope.apps.monitor.stored import Excerpt, ShownText
from hookscope.chats.conversations import Conversation, Said
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.core.rows import Row
from hookscope.data.prompts import Prompt
from hookscope.text.decoding import decoded
from hookscope.text.encoding import Encoder
from hookscope.text.passages import passages_of, source_characters
from hookscope.text.texts import Ids, Text

_SHORTEST_SECTION = 8


@dataclass(kw_only=True)
class ScannedRow(Row):
    given: Conversation | str | None  # None for token ids
    place: str


class ScanEncoder(Encoder):
    def __init__(self, opened: OpenModel) -> None:
        super().__init__(opened, opened.options, opened.edits, opened.date)
        self._edits, self.conversations = opened.edits, 0
        self._section_tokens, self.limit = self.limit or 1 << 62, None
        if self._section_tokens < _SHORTEST_SECTION:
            raise HookscopeError(f"max_length is the length of a scan's sections. Give {_SHORTEST_SECTION} or more.")

    def sections(self, row: Row) -> Iterator[Row]:
        """As the engine runs it. The wanted tokens of one section after another are the row's.

        A later section repeats at least a quarter of its length as context, after the row's start token if it has one.
        """
        wanted, size = np.arange(len(row.ids))[row.wanted_tokens], self._section_tokens
        if len(row.ids) <= size:
            yield from [row] * bool(len(wanted))
            return
        lead, done = int(row.ids[0] in self._special_ids), 0
        for stop in [*range(size, len(row.ids), size - size // 4 - lead), len(row.ids)]:
            ids = np.append(row.ids[:lead], row.ids[stop - size + lead : stop])
            section = replace(row, ids=ids, prompt_length=size)
            section.want(wanted[(wanted >= done) & (wanted < stop)] - (stop - size))
            yield from [section] * (section.wanted[0] < section.wanted[1])
            done = stop

    def scored_passages(self, row: Row) -> np.ndarray:
        """Among a row's readings. The row has been through a `Spool`, which adds hookscope's columns."""
        if not self.tokens.ragged:
            return np.array([[0, 1]] * (row.wanted[0] < row.wanted[1]), np.int64).reshape(-1, 2)
        return scored_passages(row.record, self.tokens.name, row.ids[row.wanted_tokens], self._special_ids)

    @cached_property
    def _special_ids(self) -> list[int]:
        """Asked for once the rows are encoded, and so any tokenizer is loaded."""
        return self._source.known_special_ids

    def shown(self, row: ScannedRow, tokens: Range | None) -> tuple[list[ShownText], Excerpt | None]:
        """The row's texts, and where these of its tokens are in them: in the last text, if they reach over several."""
        text = None if row.given is None else self.render(Prompt(row.given, row.place))
        if not isinstance(text, Text):
            return self._shown_ids(row, tokens)
        if isinstance(row.given, Conversation):
            texts, origins = row.given.texts, row.given.origins
            shown = [ShownText(origins.get((said.message, said.part)), said.role, said.text) for said in texts]
        else:
            texts, shown = [Said(0, "text", text.text)], [ShownText(0, "text", text.text)]
        for passage in reversed(passages_of(text) if tokens else []):
            start, stop = np.clip(tokens or 0, *passage.tokens)
            if start < stop:
                characters = source_characters(text, passage, texts[passage.text].text, (start, stop))
                return shown, Excerpt(passage.text, passage.role, *characters)
        return shown, None

    def _shown_ids(self, row: Row, tokens: Range | None) -> tuple[list[ShownText], Excerpt | None]:
        """Decoded if a tokenizer is at hand, else as numbers."""
        tokenizer, pieces = self._source.tokenizer_at_hand, list[str]()
        for ids in np.split(row.ids, tokens or (0, 0)):
            after_text = any(pieces)
            numbers = " " * (after_text and len(ids) > 0) + " ".join(map(str, ids.tolist()))
            pieces.append(numbers if tokenizer is None else decoded(tokenizer, ids.tolist(), False, after_text))
        stop = len(pieces[0]) + len(pieces[1])
        return [ShownText(0, "text", "".join(pieces))], tokens and Excerpt(
            0, "text", stop - len(pieces[1].lstrip()), stop
        )

    def _row(self, number: int, prompt: Prompt, text: Text | Ids, ids: np.ndarray) -> Row:
        row = super()._row(number, prompt, text, ids)
        if len(row.ids) > self._section_tokens and any(edit.fork(row) for edit in self._edits):
            raise HookscopeError(
                f"{prompt.place} has {len(row.ids):,} tokens and is read in sections of {self._section_tokens:,}, "
                "which only an edit of all tokens can follow. Scan it outside this edit."
            )
        given: Any = self.conversation(prompt) if text.chat else text.text if isinstance(text, Text) else None
        self.conversations += text.chat is not None
        return ScannedRow(**vars(row), given=given, place=prompt.place)

    def _find_roles(self, row: Row, text: Text | Ids, numbers: np.ndarray, place: str) -> None:
        if text.chat is None and self.tokens.roles and not any(edit.needs_roles for edit in self._edits):
            row.roles = []
        elif isinstance(text, Text) and text.chat:  # a row whose texts cannot be found has no excerpt, so it is refused
            row.roles = [(passage.role, passage.tokens) for passage in passages_of(text)]
        else:
            super()._find_roles(row, text, numbers, place)

    def _without_tokens(self, place: str) -> None:
        """Such a row gets no score."""
