"""Turn prompts into rows of token ids, and check every one before any work starts."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import xxhash

from hookscope.chats.conversations import Conversation, is_conversation
from hookscope.core.errors import HookscopeError
from hookscope.core.options import Options
from hookscope.core.positions import NO_TOKENS, Range, RoleText, RowInfo, Span, Tokens, checked_span
from hookscope.core.records import PASSAGES, PREFIX
from hookscope.core.rows import Row
from hookscope.core.sites import ATTENTION, site_names
from hookscope.data import images
from hookscope.data.prompts import Prompt
from hookscope.data.reading import MASK
from hookscope.model.loading import ModelSource
from hookscope.text.answers import joined_tokens, refuse_missing_space, tokens_after_ids
from hookscope.text.chat_templates import ChatTemplate
from hookscope.text.image_prompts import ImagePrompts
from hookscope.text.padding import PaddingCheck
from hookscope.text.passages import count_thoughts, passages_of
from hookscope.text.texts import Ids, Text, common_end
from hookscope.text.tokenizing import TextTokenizer, checked_text

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1 << 16
_CUT_IT = "Shorten it, or cut its start with --truncate left (truncate='left'), which keeps the last token."


class RowCheck(Protocol):
    """An intervention, as far as it concerns the rows."""

    @property
    def needs_roles(self) -> bool: ...
    def given_span(self, number: int) -> Span | None: ...
    def check_row(self, row: RowInfo, length: int, place: str) -> None: ...
    def check_count(self, rows: int) -> None: ...


class Encoder:
    """Numbers its rows from 0. It checks them against `interventions`, and finds the spans of text that those name."""

    def __init__(
        self,
        source: ModelSource,
        options: Options,
        interventions: Sequence[RowCheck] = (),
        date: datetime | None = None,
        remedy_for_length: str = _CUT_IT,
        takes_images: bool = False,
        names_roles: bool = False,
    ) -> None:
        """With `names_roles`, a conversation's row knows its texts even where no token is chosen by them."""
        self._takes_images, self._image_token = takes_images, source.image_token
        self._source, self._options, self._interventions = source, options, interventions
        self._remedy_for_length = remedy_for_length
        self.date = date or datetime.now().replace(microsecond=0)
        self.tokens = Tokens.parse(options.tokens)
        self._needs_span = self.tokens.needs_span or ATTENTION in site_names(options.sites)
        self._needs_roles = bool(self.tokens.roles) or any(one.needs_roles for one in interventions)
        self._names_roles = names_roles or self.tokens.whole_row  # a probe keeps the texts of a row apart
        self.limit = min(filter(None, (options.max_length, source.spec.context_length)), default=None)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self._source.tokenizer, self._options.control_tokens)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._options, self.date)

    @property
    def processor(self) -> Any:
        return self._source.processor

    @cached_property
    def _image_prompts(self) -> ImagePrompts:
        return ImagePrompts(self.processor, self._options, self.date)

    @property
    def date_used(self) -> str | None:
        """The date, if a chat template has asked for it."""
        return self.date.isoformat() if "template" in vars(self) and self.template.asked_for_date else None

    def rows(self, prompts: Iterable[Prompt]) -> list[Row]:
        return [row for batch in self.batches(prompts) for row in batch]

    def batches(self, prompts: Iterable[Prompt]) -> Iterator[list[Row]]:
        """Some rows at a time, since tokenizers are faster on many texts."""
        batch: list[tuple[Prompt, Text | Ids]] = []
        count = size = 0
        padding = PaddingCheck(self._source)
        for prompt in prompts:
            batch.append((prompt, rendered := self.render(prompt)))
            size += len(rendered.text if isinstance(rendered, Text) else rendered.ids)
            size += rendered.images.size >> 10 if rendered.images else 0
            if (
                isinstance(rendered, Ids)
                and not (rendered.chat or rendered.images)
                and prompt.settings.get(MASK) is None
            ):
                padding.note(rendered.ids, prompt.place)
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield self._rows(batch, count)
                count, batch, size = count + len(batch), [], 0
        padding.refuse_if_padded(rows=count + len(batch))
        if batch:
            yield self._rows(batch, count)
        if not count + len(batch):
            raise HookscopeError("There are no prompts. Give at least one.")
        for intervention in self._interventions:
            intervention.check_count(count + len(batch))

    def conversation(self, prompt: Prompt) -> Conversation | None:
        """The prompt as one, unless it is plain text or ids."""
        value = prompt.value.tolist() if hasattr(prompt.value, "tolist") else prompt.value
        if isinstance(value, Conversation):
            return value
        if isinstance(value, str) and self._options.chat:
            tools = prompt.settings.get("tools")  # beside a text, such a column may mean anything
            row = {"tools": tools} if is_conversation(tools) else None
            return Conversation.of([{"role": "user", "content": value}], prompt.place, row)
        return Conversation.of(value, prompt.place, prompt.settings) if is_conversation(value) else None

    def render(self, prompt: Prompt) -> Text | Ids:
        """The text to tokenise, or ids."""
        value, place = prompt.value.tolist() if hasattr(prompt.value, "tolist") else prompt.value, prompt.place
        closed = prompt.answer is None and not prompt.goes_on
        if (
            type(value) is str
            and value
            and not (self._options.chat or prompt.assembled or self._image_token is not None)
        ):
            return Text(checked_text(value, place), place, self.tokenizer, closed=closed)  # as most are
        if self._image_token is not None and (seen := self._with_images(prompt, value)):
            return seen
        if value is None or (isinstance(value, str | list | tuple) and not len(value)):
            raise HookscopeError(f"{place}: the prompt is empty. Fill it in, or remove the row.")
        if _is_ids(value):
            return Ids(self._checked_ids(value, place))
        if (conversation := self.conversation(prompt)) is None:
            if not isinstance(value, str):
                raise HookscopeError(
                    f"{place}: {value!r:.60} is not a prompt. A prompt is text (in JSON, within quotes), a list "
                    "of messages with 'role' and 'content', or a list of token ids."
                )
            text = self.tokenizer.escaped(value, place) if prompt.assembled else checked_text(value, place)
            return Text(text, place, self.tokenizer, escaped=prompt.assembled, closed=closed)
        conversation = Conversation(*self.tokenizer.escaped([conversation.messages, conversation.tools], place))
        rendered, as_text = self.template.render(conversation, place)
        chat = self.template, conversation
        if not isinstance(rendered, str):
            return Ids(self._checked_ids(rendered, place), chat, as_text)
        return Text(rendered, place, self.tokenizer, chat, escaped=True, as_text=as_text)

    def _with_images(self, prompt: Prompt, value: Any) -> Text | Ids | None:
        """For a model that sees. None for a prompt without images."""
        inline, beside = list[Any](), images.in_column(prompt.settings)
        marked = images.with_marks(value, inline) if is_conversation(value) else value
        if not inline and not beside:
            return None
        if not self._takes_images:
            raise images.images_refused(prompt.place)
        if _is_ids(value):
            raise HookscopeError(f"{prompt.place}: token ids have no place for an image. Give the prompt as text.")
        if conversation := self.conversation(replace(prompt, value=marked or "")):
            return self._image_prompts.chat(conversation, inline, beside, prompt)
        return self._image_prompts.plain(str(value or ""), beside, prompt)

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

    def _tokens(self, prompt: Prompt) -> tuple[Text | Ids, np.ndarray, np.ndarray]:
        """One prompt as it is rendered, its ids and its answer's, however long they are."""
        text = self.render(prompt)
        ids = np.asarray(text.encode(text.text) if isinstance(text, Text) else text.ids, np.int32)
        return text, *self._with_answer(prompt, text, ids)

    def _rows(self, batch: list[tuple[Prompt, Text | Ids]], first: int) -> list[Row]:
        encoded: dict[int, Any] = {n: one.ids for n, (_, one) in enumerate(batch) if isinstance(one, Ids)}
        texts = {n: one for n, (_, one) in enumerate(batch) if isinstance(one, Text) and not one.images}
        encoded |= {n: one.encode(one.text) for n, (_, one) in enumerate(batch) if isinstance(one, Text) and one.images}
        by_kind: dict[tuple, dict[int, str]] = {}
        for n, one in texts.items():
            by_kind.setdefault(tuple(one.kind.items()), {})[n] = one.text
        for kind, own in by_kind.items():
            encoded |= zip(own, (found.ids for found in self.tokenizer.encode(list(own.values()), **dict(kind))))
        rows = []
        for n, (prompt, text) in enumerate(batch):
            if not len(encoded[n]) or max(encoded[n]) >= (self._source.spec.vocabulary or 2**31):
                raise HookscopeError(f"{prompt.place}: the tokenizer gives no token, or one that the model lacks.")
            ids = np.asarray(encoded[n], np.int32)
            rows.append(self._row(first + n, prompt, text, ids))
            if prompt.rival is not None:
                against = replace(prompt, answer=prompt.rival, place=f"{prompt.place}, with its rival")
                rows[-1].rival = self._row(first + n, against, text, ids)
                if self._options.gradients:
                    require_one_prompt(rows[-1], prompt.place)
        return rows

    def _row(self, number: int, prompt: Prompt, text: Text | Ids, ids: np.ndarray) -> Row:
        ids, answer = self._with_answer(prompt, text, ids)
        if isinstance(text, Text) and isinstance(prompt.answer, str):
            refuse_missing_space(text, prompt.answer, prompt.place)
        if text.images and self._excess(ids, answer) > 0:
            raise HookscopeError(
                f"{prompt.place}: with its images the row has {len(ids) + len(answer):,} tokens, and the limit is "
                f"{self.limit:,}. Such a row is never cut: use fewer or smaller images, or less text."
            )
        given, numbers, cut, whole, messages = len(ids), None, None, "", None
        if self._excess(ids, answer) > 0:
            whole = prompt_hash(text, ids)
            if self._options.truncate == "left" and (turns := self.conversation(prompt)):
                messages = self.fitting(turns, prompt)
                prompt = replace(prompt, value=turns.only(messages))
            text, ids, answer, numbers, cut = self._truncated(prompt, text, ids, answer, bool(messages))
        row = Row.of(number, ids, answer)
        row.record, row.as_text, row.images = prompt.record, text.as_text, text.images
        row.starts_message = text.chat is not None and not text.chat[0].leaves_open(text.chat[1])
        row.whole, row.added_columns = whole, {f"{PREFIX}row": number}
        if cut is not None:
            row.cut, row.added_columns[f"{PREFIX}truncated"] = cut, len(cut)
        row.added_columns[f"{PREFIX}tokens"] = len(ids)
        if row.as_text:
            row.added_columns[f"{PREFIX}as_text"] = ", ".join(row.as_text)
        if text.chat and self.tokens.whole_row:
            row.added_columns[f"{PREFIX}chat"] = True

        def located(span: Any) -> Range:
            if isinstance(span, str) and isinstance(text, Ids):
                raise HookscopeError(f"{prompt.place}: a span of text needs a prompt that is text. Give (start, stop).")
            if isinstance(span, str) and isinstance(text, Text):
                start, stop = text.find(span)
                own = np.arange(given + len(answer)) if numbers is None else numbers
                start, stop = int(own[start]), int(own[min(stop, len(own)) - 1]) + 1
            else:
                start, stop = checked_span(span, given + len(answer), prompt.place)
            low, high = row.after_cut(start), row.after_cut(stop)
            if high - low < stop - start:
                raise HookscopeError(f"{prompt.place}: the span {span!r:.80} is not in this row once it is truncated.")
            return low, high

        row.span = located(prompt.span) if self._needs_span else None
        if self._needs_roles or self._names_roles:
            self._find_roles(row, text, np.arange(given) if numbers is None else numbers, prompt.place)
        if row.roles and messages:
            row.roles = [said._replace(message=messages[said.message]) for said in row.roles]
        if (prompt.answer is None and self.tokens.name != "last") or self._options.gradients:  # else as `Row.of` has it
            self._choose_tokens(row, prompt.place)
        row.remarks = self._remarks(row, text) if text.chat or cut is not None else ()
        for intervention in self._interventions:
            if (span := intervention.given_span(number)) is not None:
                row.located_spans[span] = located(span)
            intervention.check_row(row, len(ids) + len(answer), prompt.place)
        return row

    def _remarks(self, row: Row, text: Text | Ids) -> tuple[str, ...]:
        """Say what of a row the model does not see, or may not."""
        fields = text.chat[1].unknown_fields if text.chat else []
        remarks = [f"had messages with the field {name!r:.40}, which hookscope does not read" for name in fields]
        if "thought" in self.tokens.roles and isinstance(text, Text):
            seen = sum(said.role == "thought" for said in row.roles or ())
            remarks += ["had thoughts that the chat template drops"] * (seen < count_thoughts(text))
        return *remarks, *["had to be truncated"] * (f"{PREFIX}truncated" in row.added_columns)

    def _find_roles(self, row: Row, text: Text | Ids, numbers: np.ndarray, place: str) -> None:
        if isinstance(text, Text) and text.chat and not text.images:
            with nullcontext() if self._needs_roles else suppress(HookscopeError):
                row.roles = _roles(text, row, numbers)
        elif self._needs_roles:
            raise HookscopeError(
                f"{place}: tokens by role need a conversation without images, and a tokenizer that writes it as text. "
                "Give messages, or make each text a user's message with --chat (chat=True)."
            )

    def _choose_tokens(self, row: Row, place: str) -> None:
        if self.tokens.roles:
            row.want(np.concatenate([NO_TOKENS, *(np.arange(*tokens) for tokens in self.tokens.of_roles(row))]))
        elif self.tokens.name == "image":
            row.want(np.flatnonzero(row.ids == self._image_token) if row.images else NO_TOKENS)
        else:
            row.wanted = self.tokens.range_in_prompt(row.prompt_length, row.span)
        if row.wanted[0] == row.wanted[1] and not self._options.skip_empty:
            self._without_tokens(place)
        if self.tokens.by_turns:
            messages = row.messages_at(row.wanted_positions)
            row.turns = np.diff(np.flatnonzero(np.diff(messages, prepend=-1, append=-1)))
        elif row.roles is not None and self.tokens.ragged:
            # A row's first token is unlike all others, so it is in no passage.
            ranges = np.maximum(np.reshape([said.tokens for said in row.roles], (-1, 2)), 1)
            ends = np.searchsorted(row.wanted_positions, ranges)
            row.added_columns[PASSAGES] = [pair for pair in ends.tolist() if pair[0] < pair[1]]

    def _without_tokens(self, place: str) -> None:
        what = "no second token" if self.tokens.skips_first else "no image"
        what = "no text of that role which the model sees" if self.tokens.roles else what
        raise HookscopeError(
            f"{place} has {what}, and tokens={self.tokens.name!r} needs one. Leave such rows out, with "
            "--skip-empty (skip_empty=True)."
        )

    def _truncated(
        self, prompt: Prompt, text: Text | Ids, ids: np.ndarray, answer: np.ndarray, lost_turns: bool
    ) -> tuple[Text | Ids, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """What is left; the numbers that the new text's tokens had before any turn went; and those of the cut ones."""
        given, gone = len(ids), np.empty(0, int)  # `gone` are the tokens of whole turns
        if lost_turns:  # which `prompt` no longer has
            before = ids
            text, ids, answer = self._tokens(prompt)
            gone = len(ids) - common_end(before, ids) + np.arange(given - len(ids))
        kept = self._kept_tokens(prompt.place, text, ids, answer)
        numbers = np.delete(np.arange(given + len(answer)), gone)
        return text, ids[kept], answer, numbers, np.setdiff1d(np.arange(given), numbers[kept])

    def _with_answer(self, prompt: Prompt, text: Text | Ids, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prompt's tokens and the answer's, as they are in the two texts joined."""
        if prompt.answer is None:
            return ids, NO_TOKENS
        answer = prompt.answer.tolist() if hasattr(prompt.answer, "tolist") else prompt.answer
        if not isinstance(answer, str) and not _is_ids(answer):
            raise HookscopeError(f"{prompt.place}: the answer {answer!r:.60} is neither text nor a list of token ids.")
        if not len(answer):
            raise HookscopeError(f"{prompt.place}: the answer is empty. Give at least one token.")
        if not isinstance(answer, str):
            return ids, self._checked_ids(answer, prompt.place)
        if isinstance(text, Ids):
            own = tokens_after_ids(self._source.tokenizer, text, checked_text(answer, prompt.place))
        else:
            before, own = joined_tokens(text, ids.tolist(), answer, prompt.place)
            ids = np.array(before, np.int32)
        if not own:
            raise HookscopeError(f"{prompt.place}: the answer is empty to this tokenizer. Give at least one token.")
        return ids, self._checked_ids(own, prompt.place)

    def _excess(self, ids: np.ndarray, answer: np.ndarray) -> int:
        return len(ids) + len(answer) - (self.limit or 1 << 62)

    def _kept_tokens(self, place: str, text: Text | Ids, ids: np.ndarray, answer: np.ndarray) -> np.ndarray:
        """The indices of the prompt's tokens that stay. Special tokens and a chat template's frame always do."""
        if (excess := self._excess(ids, answer)) <= 0:
            return np.arange(len(ids))
        what = "prompt and answer have" if len(answer) else "the prompt has"
        size = f"{place}: {what} {len(ids) + len(answer):,} tokens, and the limit is {self.limit:,}."
        if self._options.truncate is None:
            raise HookscopeError(f"{size} {self._remedy_for_length}")
        spared = "system" if self._options.truncate == "left" else None
        own = np.flatnonzero(text.own_tokens(ids, spared) if isinstance(text, Text) else self._ordinary_ids(ids))
        if excess >= len(own):
            raise HookscopeError(f"{size} Cutting would leave nothing of the prompt's own text. Allow more tokens.")
        return np.delete(np.arange(len(ids)), own[:excess] if self._options.truncate == "left" else own[-excess:])

    def _ordinary_ids(self, ids: np.ndarray) -> np.ndarray:
        """True but at the tokens that the config, or a tokenizer that came with the call, names as special."""
        return ~np.isin(ids, self._source.known_special_ids)

    def _checked_ids(self, ids: Sequence[int], place: str) -> np.ndarray:
        vocabulary = self._source.spec.vocabulary
        if min(ids) < 0 or max(ids) >= (vocabulary or 2**31):
            raise HookscopeError(f"{place}: a token id is outside the model's {vocabulary} tokens.")
        return np.array(ids, np.int32)


def prompt_hash(text: Text | Ids, ids: np.ndarray) -> str:
    """Hash a whole prompt: a conversation by its messages, and anything else by its tokens."""
    return xxhash.xxh3_64_hexdigest(ascii(text.chat[1].messages).encode() if text.chat else ids.astype("<i4").tobytes())


def _roles(text: Text, row: Row, numbers: np.ndarray) -> list[RoleText]:
    """What truncation and an answer have left of each passage. `numbers` are the text's tokens before the cut."""
    found = []
    for passage in passages_of(text):
        first, last = (int(numbers[min(token, len(numbers) - 1)]) for token in np.subtract(passage.tokens, (0, 1)))
        start, stop = row.after_cut(first), min(row.after_cut(last + 1), row.prompt_length)
        if start < stop and passage.tokens[0] < len(numbers):
            found.append(RoleText(passage.role, (start, stop), passage.message))
    return found


def require_one_prompt(row: Row, place: str) -> None:
    """For whoever reads or changes a prompt's states to learn of an answer and its rival together."""
    if row.rival and row.rival.prompt_length != row.prompt_length:
        raise HookscopeError(
            f"{place}: the prompt has other tokens before the rival than before the answer, since one joins its last "
            "word or cuts it shorter. Start both with a space, or give them as ids."
        )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(id) is int or isinstance(id, np.integer) for id in value)
