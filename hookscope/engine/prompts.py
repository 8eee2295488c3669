"""Turn prompts into rows of token ids, and check every one before any work starts."""

import hashlib
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jinja2
import numpy as np

from hookscope.engine.loading import Source
from hookscope.engine.options import Options
from hookscope.errors import HookscopeError, first_line
from hookscope.hooks.passes import rope_threshold
from hookscope.hooks.tokens import Tokens
from hookscope.progress import bar
from hookscope.store.shards import PREFIX, Record, check_columns, encode_rows

_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1 << 16


@dataclass
class Prompt:
    value: Any  # text, chat messages or token ids
    place: str  # for messages
    record: Record = field(default_factory=dict)
    span: Any = None  # text, or a pair of token positions
    anchor: int | None = None  # the token that edits take as the prompt's last, if others follow it


@dataclass
class Row:
    number: int
    ids: np.ndarray
    wanted: tuple[int, int]  # the tokens to read
    anchor: int
    record: Record = field(default_factory=dict)


class Rows:
    """The whole input, checked and spooled to a private temporary file, so that memory does not grow with it."""

    def __init__(self, prompts: Iterable[Prompt], source: Source, options: Options) -> None:
        self._source, self._options, self._tokens = source, options, Tokens.parse(options.tokens)
        self._spool = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        self._limit = min(filter(None, (options.max_length, context_length(source.outline.config))), default=None)
        self.vocabulary = vocabulary_size(source.outline.model)
        self.count = self.tokens = self.vectors = self._batches = 0
        digest = hashlib.sha256()
        with bar(options.progress, "Reading", None, "rows") as advance:
            for batch in self._rendered(prompts):
                rows = [self._row(*found) for found in self._tokenised(batch)]
                digest.update(encode_rows(row.record for row in rows) + ids_digest(rows).encode())
                digest.update(np.array([row.wanted for row in rows], "<i8").tobytes())
                self._write(rows)
                advance(len(rows))
        if not self.count:
            raise HookscopeError("There are no prompts. Give at least one.")
        self.sha256 = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        self._spool.seek(0)
        for _ in range(self._batches):
            yield from pickle.load(self._spool)

    def close(self) -> None:
        self._spool.close()

    def _write(self, rows: list[Row]) -> None:
        try:
            pickle.dump(rows, self._spool)
        except OSError as error:
            raise HookscopeError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error
        self._batches += 1

    def _rendered(self, prompts: Iterable[Prompt]) -> Iterator[list[tuple[Prompt, Any, bool]]]:
        batch, size = [], 0
        for prompt in prompts:
            batch.append((prompt, *self._render(prompt)))
            size += len(batch[-1][1])
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _render(self, prompt: Prompt) -> tuple[str | np.ndarray, bool]:
        """Text or ids, and whether the tokenizer is to add its special tokens."""
        value = prompt.value.tolist() if hasattr(prompt.value, "tolist") else prompt.value
        if value is None or (isinstance(value, str | list | tuple) and not len(value)):
            raise HookscopeError(f"{prompt.place}: the prompt is empty. Fill it in, or remove the row.")
        if isinstance(value, str) and self._options.chat:
            value = [{"role": "user", "content": value}]
        if isinstance(value, list | tuple) and all(type(id) is int or isinstance(id, np.integer) for id in value):
            if min(value) < 0 or max(value) >= (self.vocabulary or 2**31):
                raise HookscopeError(f"{prompt.place}: a token id is outside the model's {self.vocabulary} tokens.")
            return np.array(value, np.int32), False
        if isinstance(value, list | tuple) and all(isinstance(turn, dict) and "role" in turn for turn in value):
            text = render_chat(self._source.tokenizer, list(value), self._options.generation_prompt, prompt.place)
        elif isinstance(value, str):
            text = value
        else:
            raise HookscopeError(
                f"{prompt.place}: {value!r:.60} is not a prompt. A prompt is text (in JSON, within quotes), a list "
                "of messages with 'role' and 'content', or a list of token ids."
            )
        if re.search("[\ud800-\udfff]", text):
            raise HookscopeError(f"{prompt.place}: the text holds half a character (a lone surrogate). Remove it.")
        return text, isinstance(value, str)

    def _tokenised(self, batch: list[tuple[Prompt, Any, bool]]) -> Iterator[tuple[Prompt, np.ndarray, Any]]:
        encoded: dict[int, tuple[Any, Any]] = {}
        for special in (True, False):
            texts = {n: text for n, (_, text, add) in enumerate(batch) if isinstance(text, str) and add == special}
            if texts:
                spans = self._tokens.needs_span and self._source.tokenizer.is_fast
                found = self._source.tokenizer(
                    list(texts.values()),
                    add_special_tokens=special,
                    return_offsets_mapping=spans,
                    return_attention_mask=False,
                    verbose=False,
                )
                encoded |= zip(
                    texts, zip(found["input_ids"], found["offset_mapping"] if spans else [None] * len(texts))
                )
        for n, (prompt, text, _) in enumerate(batch):
            ids, offsets = encoded.get(n, (text, None))
            if not len(ids) or (n in encoded and max(ids) >= (self.vocabulary or 2**31)):
                raise HookscopeError(f"{prompt.place}: the tokenizer gives no token, or one that the model lacks.")
            span = _find_span(prompt, text, offsets) if isinstance(prompt.span, str) else prompt.span
            yield prompt, np.asarray(ids, np.int32), span

    def _row(self, prompt: Prompt, ids: np.ndarray, span: Any) -> Row:
        ours, side = {f"{PREFIX}row": self.count}, self._options.truncate
        if self._limit and len(ids) > self._limit:
            if side is None:
                raise HookscopeError(
                    f"{prompt.place}: the prompt has {len(ids):,} tokens, and the limit is {self._limit:,}. Shorten "
                    "it, or cut its start with --truncate left (truncate='left'), which keeps the last token."
                )
            cut = ours[f"{PREFIX}truncated"] = len(ids) - self._limit
            if side == "left" and span is not None:
                self._tokens.range(len(ids), span, prompt.place)
                span = (span[0] - cut, span[1] - cut)
            ids = ids[cut:] if side == "left" else ids[:-cut]
        start, stop = self._tokens.range(len(ids), span, prompt.place)
        ours[f"{PREFIX}tokens"] = len(ids)
        record = json.loads(encode_rows([check_columns(prompt.record, prompt.place)])) | ours  # as it will be stored
        self.count, self.tokens = self.count + 1, self.tokens + len(ids)
        self.vectors += 1 if self._tokens.pooled else stop - start
        return Row(self.count - 1, ids, (start, stop), len(ids) - 1 if prompt.anchor is None else prompt.anchor, record)


def render_chat(tokenizer: Any, messages: list[dict[str, Any]], generation_prompt: bool | None, place: str) -> str:
    """The text that `apply_chat_template` tokenises, without further special tokens."""
    if not getattr(tokenizer, "chat_template", None):
        raise HookscopeError(f"{place}: this tokenizer has no chat template. Use plain text, without --chat.")
    if generation_prompt is None:
        generation_prompt = messages[-1]["role"] != "assistant"
    try:
        if any(turn.get("content") is None and not turn.get("tool_calls") for turn in messages):
            raise ValueError("a message has no 'content'")
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generation_prompt)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise HookscopeError(f"{place}: the chat template refuses these messages ({first_line(error)}).") from error


def ids_digest(rows: list[Row]) -> str:
    lengths = np.array([len(row.ids) for row in rows])
    return hashlib.sha256(np.concatenate([lengths, *(row.ids for row in rows)]).astype("<i4").tobytes()).hexdigest()


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, with what its RoPE scaling adds."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    length = next((n for name in names if isinstance(n := getattr(config, name, None), int) and n > 0), None)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    original = rope.get("original_max_position_embeddings") or rope_threshold(config)
    if length and original and rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic"):
        return max(length, int(original * (rope.get("factor") or 1)))
    return length


def vocabulary_size(model: Any) -> int | None:
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return None


def _find_span(prompt: Prompt, text: Any, offsets: Any) -> tuple[int, int]:
    """The tokens that overlap the span's last occurrence, as a whole word if it occurs as one."""
    if offsets is None:
        raise HookscopeError(f"{prompt.place}: a span of text needs a text and a fast tokenizer. Give (start, stop).")
    low, high = 0, len(text)
    if isinstance(prompt.value, str) and prompt.value.strip() in text:  # not in the chat template's own words
        low = text.rindex(prompt.value.strip())
        high = low + len(prompt.value.strip())
    span = re.escape(prompt.span.strip())
    matches = list(re.compile(rf"(?<!\w){span}(?!\w)").finditer(text, low, high))
    matches = matches or list(re.compile(span).finditer(text, low, high))
    start, stop = matches[-1].span() if span and matches else (0, 0)
    tokens = [n for n, (first, last) in enumerate(offsets) if first < stop and last > start]
    if not tokens:
        raise HookscopeError(
            f"{prompt.place}: the span {prompt.span!r:.80} is not in this row's text. Copy it exactly."
        )
    return tokens[0], tokens[-1] + 1
