"""Rows for a scan: of any length, perhaps without a token to read, and with the way back from tokens to text."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hookscope.analysis.stretches import scored_passages
from hookscope.api.opened import OpenModel
from hookscope.apps.monitor.stored import Excerpt, ReadRow, ShownText
from hookscope.chats.conversations import Conversation, Said
from hookscope.chats.messages import Messages
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range, RoleText
from hookscope.core.records import PREFIX, Record
from hookscope.core.rows import Row
from hookscope.data.prompts import Prompt
from hookscope.text.decoding import decoded
from hookscope.text.encoding import Encoder, prompt_hash
from hookscope.text.passages import Passage, passages_of, source_characters
from hookscope.text.texts import Ids, Text

_SHORTEST_SECTION = 8
_ONLY_THE_END = (
    "This probe reads only a row's end. To read all of a long row, fit a probe on stretches, with tokens='all' or a "
    "role. Or cut the row's start with --truncate left (truncate='left'); such rows are counted."
)


@dataclass(kw_only=True)
class ScannedRow(Row):
    given: Conversation | str | None  # None for token ids
    place: str
    value: str | None  # the prompt, if it came as a text


class ScanEncoder(Encoder):
    def __init__(self, opened: OpenModel) -> None:
        super().__init__(opened, opened.options, opened.edits, opened.date, _ONLY_THE_END)
        self._edits, self.conversations = opened.edits, 0
        reads_the_end = "last" in self.tokens.name
        if opened.options.truncate not in (None, "left" if reads_the_end else None):
            raise HookscopeError(
                "A scan cuts rows only for a probe of their last tokens, and only with truncate='left'. Any other "
                "probe reads a long row in sections. Leave truncate (--truncate) out."
            )
        self._section_tokens, self.limit = self.limit or 1 << 62, self.limit if reads_the_end else None
        if self._section_tokens < _SHORTEST_SECTION:
            raise HookscopeError(f"max_length is the length of a scan's sections. Give {_SHORTEST_SECTION} or more.")

    def sections(self, row: Row) -> Iterator[Row]:
        """As the engine runs it. The wanted tokens of one section after another are the row's.

        A later section repeats at least a quarter of its length as context, after the row's start token if it has one.
        """
        wanted, size = row.wanted_positions, self._section_tokens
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
        if not self.tokens.token_by_token:
            return np.array([[0, len(row.mean_sizes)]] * (row.wanted[0] < row.wanted[1]), np.int64).reshape(-1, 2)
        return scored_passages(row.record, self.tokens.name, row.ids[row.wanted_tokens], self._special_ids)

    @cached_property
    def _special_ids(self) -> list[int]:
        """Asked for once the rows are encoded, and so any tokenizer is loaded."""
        return self._source.known_special_ids

    def read_row(self, row: ScannedRow, columns: Record, tokens: Range | None) -> ReadRow:
        """Give the row's texts, and where these of its tokens are in them: in the last, if they reach over several."""
        text = None if row.given is None else self.render(Prompt(row.given, row.place))
        whole: Record = (
            {"messages": row.given.messages, "tools": row.given.tools} if isinstance(row.given, Conversation) else {}
        )
        prompt: Record = whole if row.value is None else {"text": row.value}
        near = self._around(row, tokens)
        if not isinstance(text, Text):
            ids = row.ids if near is None else row.ids[slice(*near)]
            return ReadRow(columns, *self._shown_ids(row, tokens), prompt or {"input_ids": ids.tolist()})
        texts = row.given.texts if isinstance(row.given, Conversation) else [Said(0, "text", text.text)]
        shown, places = (
            _with_calls(row.given) if isinstance(row.given, Conversation) else ([ShownText(0, "text", text.text)], [0])
        )
        passages = passages_of(text) if tokens and f"{PREFIX}truncated" not in row.record else []

        def within(wanted: Range) -> Iterator[tuple[Passage, Range]]:
            for passage in passages:
                start, stop = np.clip(wanted, *passage.tokens)
                if start < stop:
                    yield passage, source_characters(text, passage, texts[passage.text].text, (start, stop))

        excerpt = None
        if (held := list(within(tokens or (0, 0)))) and not (self.tokens.pooled and len(held) > 1):
            passage, characters = held[-1]
            excerpt = Excerpt(places[passage.text], passage.role, *characters)
        kept = dict[int, Range]()
        for passage, (start, stop) in within(near) if near else ():
            kept[passage.text] = kept.get(passage.text, (start,))[0], stop  # a thought and its answer share a text
        if kept and row.value:
            prompt = {"text": row.value[slice(*next(iter(kept.values())))]}
        elif kept and isinstance(row.given, Conversation):
            prompt = {"messages": _cut(row.given, kept)}
        return ReadRow(columns, shown, excerpt, prompt)

    def _around(self, row: Row, tokens: Range | None) -> Range | None:
        """Choose the tokens near a stretch that stand for a row of several sections. They fill half of one."""
        if len(row.ids) <= self._section_tokens or tokens is None:
            return None
        start = max(0, min(sum(tokens) // 2 - self._section_tokens // 4, len(row.ids) - self._section_tokens // 2))
        return start, start + self._section_tokens // 2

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
        row.whole = row.whole or prompt_hash(text, ids)  # since a probe may have been fitted on this row, truncated
        return ScannedRow(
            **vars(row), given=given, place=prompt.place, value=prompt.value if isinstance(prompt.value, str) else None
        )

    def _find_roles(self, row: Row, text: Text | Ids, numbers: np.ndarray, place: str) -> None:
        if text.chat is None and self.tokens.roles and not any(edit.needs_roles for edit in self._edits):
            row.roles = []
        elif isinstance(text, Text) and text.chat:  # a row whose texts cannot be found has no excerpt, so it is refused
            row.roles = [RoleText(passage.role, passage.tokens, passage.message) for passage in passages_of(text)]
        else:
            super()._find_roles(row, text, numbers, place)

    def _without_tokens(self, place: str) -> None:
        """Such a row gets no score."""


def _with_calls(conversation: Conversation) -> tuple[list[ShownText], list[int]]:
    """List a conversation's texts, with each call written out before its own. Give each text's place in that list."""
    shown, places, origins = list[ShownText](), list[int](), conversation.origins
    by_part = defaultdict(list)
    for said in conversation.texts:
        by_part[said.message, said.part].append(said)
    for number, message in enumerate(conversation.messages):
        calls = message.get("tool_calls", [])
        for part in ("reasoning_content", "content", *range(len(calls))):
            origin = origins.get((number, part))
            if isinstance(part, int):
                name, arguments = calls[part]["function"]["name"], calls[part]["function"]["arguments"]
                shown.append(
                    ShownText(origin, "call", f"{name}({json.dumps(arguments, ensure_ascii=False, default=str)})")
                )
            for said in by_part[number, part]:
                places.append(len(shown))
                shown.append(ShownText(origin, "argument" if said.role == "call" else said.role, said.text))
    return shown, places


def _cut(conversation: Conversation, kept: dict[int, Range]) -> Messages:
    """Keep these characters of some of a conversation's `texts`, and the messages from the first of them to the last.

    The other texts of those messages become empty, but for the names of arguments.
    """
    numbers, texts = itertools.count(), conversation.texts

    def shortened(said: Said) -> str:
        characters = kept.get(next(numbers), (0, 0))
        return said.text if said.is_name else said.text[slice(*characters)]

    return conversation.mapped(shortened).messages[texts[min(kept)].message : texts[max(kept)].message + 1]
