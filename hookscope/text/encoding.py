"""Turn prompts into rows of token ids, and check every one before any work starts."""

import bisect
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hookscope.core.errors import HookscopeError, HookscopeWarning
from hookscope.core.options import Options
from hookscope.core.positions import Range, RowInfo, Span, Tokens, checked_span
from hookscope.core.rows import PREFIX, Row
from hookscope.core.sites import ATTENTION, site_names
from hookscope.model.loading import Source
from hookscope.text import thoughts
from hookscope.text.chats import Template
from hookscope.text.conversations import Conversation, is_conversation
from hookscope.text.prompts import Prompt
from hookscope.text.texts import Text, checked_text, common_end, common_start

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1 << 16
_CUT_IT = "Shorten it, or cut its start with --truncate left (truncate='left'), which keeps the last token."


class RowCheck(Protocol):
    """An intervention, as far as it concerns the rows."""

    def given_span(self, number: int) -> Span | None: ...
    def check_row(self, row: RowInfo, length: int, place: str) -> None: ...
    def check_count(self, rows: int) -> None: ...


class Encoder:
    """Numbers its rows from 0. It checks them against `interventions`, and finds the spans of text that those name."""

    def __init__(
        self,
        source: Source,
        options: Options,
        interventions: Sequence[RowCheck] = (),
        date: datetime | None = None,
        remedy_for_length: str = _CUT_IT,
    ) -> None:
        self._source, self._options, self._interventions = source, options, interventions
        self._remedy_for_length = remedy_for_length
        self._join: str | None = None  # the warning about the first answer that joins a word; empty once it is given
        self.date = date or datetime.now().replace(microsecond=0)
        self.tokens = Tokens.parse(options.tokens)
        self._needs_span = self.tokens.needs_span or ATTENTION in site_names(options.sites)
        self.limit = min(filter(None, (options.max_length, source.spec.context_length)), default=None)

    @cached_property
    def template(self) -> Template:
        return Template(self._source.tokenizer, self._options, self.date)

    @property
    def date_used(self) -> str | None:
        """The date, if a chat template has asked for it."""
        return self.date.isoformat() if "template" in vars(self) and self.template.asked_for_date else None

    def rows(self, prompts: Iterable[Prompt]) -> list[Row]:
        return [row for batch in self.batches(prompts) for row in batch]

    def batches(self, prompts: Iterable[Prompt]) -> Iterator[list[Row]]:
        """Some rows at a time, since tokenizers are faster on many texts."""
        batch: list[tuple[Prompt, Text | np.ndarray]] = []
        count = size = 0
        for prompt in prompts:
            batch.append((prompt, rendered := self.render(prompt)))
            size += len(rendered.text if isinstance(rendered, Text) else rendered)
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield self._rows(batch, count)
                count, batch, size = count + len(batch), [], 0
        if batch:
            yield self._rows(batch, count)
        if not count + len(batch):
            raise HookscopeError("There are no prompts. Give at least one.")
        for intervention in self._interventions:
            intervention.check_count(count + len(batch))
        if join := self._join:
            self._join = ""
            warnings.warn(join, HookscopeWarning, stacklevel=2)

    def conversation(self, prompt: Prompt) -> Conversation | None:
        """The prompt as one, unless it is plain text or ids."""
        value = prompt.value.tolist() if hasattr(prompt.value, "tolist") else prompt.value
        if isinstance(value, Conversation):
            return value
        if isinstance(value, str) and self._options.chat:
            tools = prompt.record.get("tools")  # beside a text, such a column may mean anything
            row = {"tools": tools} if is_conversation(tools) else None
            return Conversation.of([{"role": "user", "content": value}], prompt.place, row)
        return Conversation.of(value, prompt.place, prompt.record) if is_conversation(value) else None

    def render(self, prompt: Prompt) -> Text | np.ndarray:
        """The text to tokenise, or ids."""
        value, place = prompt.value.tolist() if hasattr(prompt.value, "tolist") else prompt.value, prompt.place
        if value is None or (isinstance(value, str | list | tuple) and not len(value)):
            raise HookscopeError(f"{place}: the prompt is empty. Fill it in, or remove the row.")
        if _is_ids(value):
            return self._checked_ids(value, place)
        if (conversation := self.conversation(prompt)) is None:
            if not isinstance(value, str):
                raise HookscopeError(
                    f"{place}: {value!r:.60} is not a prompt. A prompt is text (in JSON, within quotes), a list "
                    "of messages with 'role' and 'content', or a list of token ids."
                )
            if prompt.assembled:
                self.template.warn_of_special_tokens([value], place)
            return Text(checked_text(value, place), place, self._source.tokenizer)
        rendered = self.template.render(conversation, place)
        self.template.warn_of_omissions(conversation, place)
        self.template.warn_of_special_tokens([message["content"] for message in conversation.messages], place)
        if not isinstance(rendered, str):
            return self._checked_ids(rendered, place)
        text = checked_text(rendered, place)
        if isinstance(prompt.answer, str) and not thoughts.mentions_thought(prompt.answer):
            text += self.template.lead_to_answer(conversation, text)
        return Text(text, place, self._source.tokenizer, (self.template, conversation, rendered))

    def fitting(self, conversation: Conversation, prompt: Prompt, spare: int = 0) -> list[int]:
        """The most messages that fit the limit with `prompt`'s answer and `spare` tokens; else as few as can be."""

        def fits(numbers: list[int]) -> bool:
            _, ids, answer = self._tokens(replace(prompt, value=conversation.only(numbers)))
            return self._excess(ids, answer) + spare <= 0

        ways = conversation.shortenings()
        return ways[0] if fits(ways[0]) else ways[bisect.bisect_left(ways, True, hi=len(ways) - 1, key=fits)]

    def row_of_any_length(self, prompt: Prompt) -> Row:
        """For a variant of a prompt that has passed the checks."""
        return Row.of(0, *self._tokens(prompt)[1:])

    def first_token(self, place: str) -> int:
        """What the model is given where a text is empty."""
        tokenizer = self._source.tokenizer
        if not (known := [n for n in (tokenizer.bos_token_id, tokenizer.eos_token_id) if n is not None]):
            raise HookscopeError(f"{place}: without its sources the prompt has no token. Leave some text outside them.")
        return known[0]

    def _tokens(self, prompt: Prompt) -> tuple[Text | None, np.ndarray, np.ndarray]:
        """One prompt's text, its ids and its answer's, however long they are."""
        rendered = self.render(prompt)
        text = rendered if isinstance(rendered, Text) else None
        ids = np.asarray(text.encode(text.text) if text else rendered, np.int32)
        return text, *self._with_answer(prompt, text, ids)

    def _rows(self, batch: list[tuple[Prompt, Text | np.ndarray]], first: int) -> list[Row]:
        encoded: dict[int, Any] = {n: ids for n, (_, ids) in enumerate(batch) if not isinstance(ids, Text)}
        for special in (True, False):
            texts = {
                n: one
                for n, (_, one) in enumerate(batch)
                if isinstance(one, Text) and one.gets_special_tokens == special
            }
            if texts:
                strings = [text.text for text in texts.values()]
                found = self._source.tokenizer(
                    strings, add_special_tokens=special, return_attention_mask=False, verbose=False
                )
                encoded |= zip(texts, found["input_ids"])
        rows = []
        for n, (prompt, rendered) in enumerate(batch):
            if not len(encoded[n]) or max(encoded[n]) >= (self._source.spec.vocabulary or 2**31):
                raise HookscopeError(f"{prompt.place}: the tokenizer gives no token, or one that the model lacks.")
            text = rendered if isinstance(rendered, Text) else None
            ids = np.asarray(encoded[n], np.int32)
            rows.append(self._row(first + n, prompt, text, ids))
            if prompt.rival is not None:
                against = replace(prompt, answer=prompt.rival, place=f"{prompt.place}, with its rival")
                rows[-1].rival = self._row(first + n, against, text, ids)
                if self._options.gradients:
                    require_one_prompt(rows[-1], prompt.place)
        return rows

    def _row(self, number: int, prompt: Prompt, text: Text | None, ids: np.ndarray) -> Row:
        ids, answer = self._with_answer(prompt, text, ids)
        given, gone = len(ids), np.empty(0, int)  # `gone` are the tokens of whole turns
        if self._excess(ids, answer) > 0 and self._options.truncate == "left" and (turns := self.conversation(prompt)):
            before = ids
            text, ids, answer = self._tokens(replace(prompt, value=turns.only(self.fitting(turns, prompt))))
            gone = len(ids) - common_end(before, ids) + np.arange(given - len(ids))
        kept = self._kept_tokens(prompt.place, text, ids, answer)
        numbers = np.delete(np.arange(given + len(answer)), gone)  # that the tokens had before any turn went
        row = Row.of(number, ids[kept], answer)
        row.record = prompt.record
        row.added_columns = {f"{PREFIX}row": number}
        if len(kept) < given:
            row.cut = np.setdiff1d(np.arange(given), numbers[kept])
            row.added_columns[f"{PREFIX}truncated"] = len(row.cut)
        row.added_columns[f"{PREFIX}tokens"] = len(kept)

        def located(span: Any) -> Range:
            if isinstance(span, str) and text is None:
                raise HookscopeError(f"{prompt.place}: a span of text needs a prompt that is text. Give (start, stop).")
            if isinstance(span, str) and text:
                start, stop = text.find(span)
                start, stop = int(numbers[start]), int(numbers[min(stop, len(numbers)) - 1]) + 1
            else:
                start, stop = checked_span(span, given + len(answer), prompt.place)
            low, high = row.after_cut(start), row.after_cut(stop)
            if high - low < stop - start:
                raise HookscopeError(f"{prompt.place}: the span {span!r:.80} is not in this row once it is truncated.")
            return low, high

        row.span = located(prompt.span) if self._needs_span else None
        if prompt.answer is None or self._options.gradients:
            row.wanted = self.tokens.range_in_prompt(len(kept), row.span)
        for intervention in self._interventions:
            if (span := intervention.given_span(number)) is not None:
                row.located_spans[span] = located(span)
            intervention.check_row(row, len(kept) + len(answer), prompt.place)
        return row

    def _with_answer(self, prompt: Prompt, text: Text | None, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prompt's tokens and the answer's, as they are in the two texts joined."""
        if prompt.answer is None:
            return ids, np.empty(0, np.int32)
        answer = prompt.answer.tolist() if hasattr(prompt.answer, "tolist") else prompt.answer
        if not isinstance(answer, str) and not _is_ids(answer):
            raise HookscopeError(f"{prompt.place}: the answer {answer!r:.60} is neither text nor a list of token ids.")
        if not len(answer):
            raise HookscopeError(f"{prompt.place}: the answer is empty. Give at least one token.")
        if not isinstance(answer, str):
            return ids, self._checked_ids(answer, prompt.place)
        tokenizer, answer = self._source.tokenizer, checked_text(answer, prompt.place)
        if text is None:  # the prompt's ids stand, and their end only shows the tokenizer what the answer follows
            ending = tokenizer.decode(ids[-8:].tolist())
            before, joined = (tokenizer.encode(one, add_special_tokens=False) for one in (ending, ending + answer))
            own = joined[len(before) :] if joined[: len(before)] == before else []
        else:
            joined = _without_closing_tokens(text, text.text + answer)
            ends_as_written = text.chat is None or (
                self._options.continue_message and text.chat[1].messages[-1]["role"] == "assistant"
            )
            if ends_as_written and self._join is None:
                self._join = _joined_words(text.text, answer, prompt.place)
            before = _without_closing_tokens(text, text.text.rstrip()) if ends_as_written else ids.tolist()
            shared = common_start(before, joined)
            own = joined[shared:] if shared else []
            ids = np.array(joined[:shared], np.int32) if own else ids
        own = own or tokenizer.encode(answer, add_special_tokens=False)
        if not own:
            raise HookscopeError(f"{prompt.place}: the answer is empty to this tokenizer. Give at least one token.")
        return ids, self._checked_ids(own, prompt.place)

    def _excess(self, ids: np.ndarray, answer: np.ndarray) -> int:
        return len(ids) + len(answer) - (self.limit or 1 << 62)

    def _kept_tokens(self, place: str, text: Text | None, ids: np.ndarray, answer: np.ndarray) -> np.ndarray:
        """The indices of the prompt's tokens that stay. Special tokens and a chat template's frame always do."""
        if (excess := self._excess(ids, answer)) <= 0:
            return np.arange(len(ids))
        what = "prompt and answer have" if len(answer) else "the prompt has"
        size = f"{place}: {what} {len(ids) + len(answer):,} tokens, and the limit is {self.limit:,}."
        if self._options.truncate is None:
            raise HookscopeError(f"{size} {self._remedy_for_length}")
        spared = "system" if self._options.truncate == "left" else None
        own = np.flatnonzero(text.own_tokens(ids, spared) if text else self._ordinary_ids(ids))
        if excess >= len(own):
            raise HookscopeError(f"{size} Cutting would leave nothing of the prompt's own text. Allow more tokens.")
        return np.delete(np.arange(len(ids)), own[:excess] if self._options.truncate == "left" else own[-excess:])

    def _ordinary_ids(self, ids: np.ndarray) -> np.ndarray:
        """True but at the tokens that the config, or a tokenizer that came with the call, names as special."""
        config = self._source.outline.config
        named = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
        special = [token for tokens in named if tokens is not None for token in np.ravel(tokens).tolist()]
        return ~np.isin(ids, special + self._source.known_special_ids)

    def _checked_ids(self, ids: Sequence[int], place: str) -> np.ndarray:
        vocabulary = self._source.spec.vocabulary
        if min(ids) < 0 or max(ids) >= (vocabulary or 2**31):
            raise HookscopeError(f"{place}: a token id is outside the model's {vocabulary} tokens.")
        return np.array(ids, np.int32)


def require_one_prompt(row: Row, place: str) -> None:
    """For whoever reads or changes a prompt's states to learn of an answer and its rival together."""
    if row.rival and row.rival.prompt_length != row.prompt_length:
        raise HookscopeError(
            f"{place}: the prompt has other tokens before the rival than before the answer, since one joins its last "
            "word or cuts it shorter. Start both with a space, or give them as ids."
        )


def _joined_words(text: str, answer: str, place: str) -> str | None:
    """Chinese, Japanese and Thai put no space between words, and a number may go on."""
    join = text[-1:] + answer[:1]
    unspaced = any(unicodedata.east_asian_width(one) == "W" or "\u0e00" <= one <= "\u109f" for one in join)
    if not join.isalnum() or unspaced or join.isdigit():
        return None
    return (
        f"{place}: the answer joins the prompt's last word, as {text.split()[-1][-20:] + answer[:20]!r}. If it is a "
        f"word of its own, start it with a space: {' ' + answer[:20]!r}."
    )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(id) is int or isinstance(id, np.integer) for id in value)


def _without_closing_tokens(text: Text, string: str) -> list[int]:
    """The ids of a text that goes on, so without the end token that some tokenizers add."""
    ids = text.encode(string)
    if text.gets_special_tokens:
        around_a_word = text.encode("a")
        while ids and around_a_word[-1] in text.tokenizer.all_special_ids and len(around_a_word) > 1:
            ids, around_a_word = ids[:-1], around_a_word[:-1]
    return ids
