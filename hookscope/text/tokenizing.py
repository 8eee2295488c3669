"""Tokenise text in which only a chat template may write control tokens.

Where the user's text spells a control token, such as `<|im_end|>`, `escaped` puts a lone surrogate in the place of its
first character. No real text has one, and every character keeps its position. Such text goes to a copy of the tokenizer
in which the control tokens have other names. So the user's spelling is tokenised in its context, as any other text is.
"""

import json
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from transformers import PreTrainedTokenizerFast

from hookscope.chats import thoughts
from hookscope.core.errors import HookscopeError
from hookscope.core.positions import Range
from hookscope.model.tokenizers import encodes_chats_itself, special_ids

_SURROGATE = re.compile("[\ud800-\udfff]")
_LAST_STAND_IN, _PRIVATE_USE = 0xDBFF, 0xF0000
_copies: weakref.WeakKeyDictionary[Any, tuple[object, tokenizers.Tokenizer]] = weakref.WeakKeyDictionary()


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[Range] | None  # each token's characters, where they were asked for and the tokenizer knows them


def checked_text(text: str, place: str) -> str:
    if _has_surrogate(text):
        raise HookscopeError(f"{place}: the text holds half a character (a lone surrogate). Remove it.")
    return text


def _has_surrogate(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


class TextTokenizer:
    """A transformers tokenizer, for text that may be `escaped`. With `control_tokens`, nothing is."""

    def __init__(self, tokenizer: Any, control_tokens: bool = False) -> None:
        self.inner, self._control_tokens = tokenizer, control_tokens

    def escaped(self, value: Any, place: str) -> Any:
        """A text, or any nesting of lists and dicts, with every control token in it made ordinary characters."""
        if isinstance(value, str):
            value = checked_text(value, place)
            return self._control_starts.sub(lambda found: self.hidden(found[0]), value) if self._controls else value
        if type(value) is dict:
            with suppress(TypeError):  # unless it holds only texts, as most messages do
                whole = checked_text("\0".join([*value, *value.values()]), place)
                if not (self._controls and self._control_starts.search(whole)):
                    return value
        if isinstance(value, Mapping):
            return {self.escaped(key, place): self.escaped(inner, place) for key, inner in value.items()}
        return [self.escaped(inner, place) for inner in value] if isinstance(value, list | tuple) else value

    def hidden(self, name: str) -> str:
        """A control token or a thought's tag, so that neither a template nor the tokenizer knows it."""
        return self._stand_ins[name[0]] + name[1:]

    def unescaped(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items() if _has_surrogate(text) else ():
            text = text.replace(stand_in, character)
        return text

    def after_ascii_json(self, text: str) -> str:
        """Put back the stand-ins that `tojson(ensure_ascii=True)` has spelt out."""
        for stand_in in self._stand_ins.values():
            text = re.sub(rf"(?<!\\)((?:\\\\)*)\\u{ord(stand_in):x}(?!\\ud[c-f])", rf"\1{stand_in}", text)
        return text

    def encode(
        self, texts: Sequence[str], framed: bool, escaped: bool, *, closed: bool = True, offsets: bool = False
    ) -> list[Encoded]:
        """`framed` texts get the tokens that the tokenizer puts around a text, but for those that they have already.

        A text that is not `closed` goes on, and so gets none at its end.
        """
        always = escaped and self._normalises_to_controls
        apart = {n: text for n, text in enumerate(texts) if escaped and (always or _has_surrogate(text))}
        usual = {n: text for n, text in enumerate(texts) if n not in apart}
        found = dict(zip(apart, self._as_text(list(apart.values()), framed, offsets))) if apart else {}
        found |= zip(usual, self._as_given(list(usual.values()), framed, offsets)) if usual else ()
        return [self._framed_once(found[n], closed) if framed else found[n] for n in range(len(texts))]

    def _as_given(self, texts: list[str], framed: bool, offsets: bool) -> list[Encoded]:
        if len(texts) > 1 and not offsets and self._is_only_its_backend:
            self.inner("a")  # which turns off any truncation and padding that the backend was left with
            quick = self.inner.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=framed)
            return [Encoded(one.ids, None) for one in quick]
        more = {"return_offsets_mapping": True} if offsets and getattr(self.inner, "is_fast", False) else {}
        found = self.inner(texts, add_special_tokens=framed, return_attention_mask=False, verbose=False, **more)
        return list(map(Encoded, found["input_ids"], found["offset_mapping"] if more else [None] * len(texts)))

    @cached_property
    def _is_only_its_backend(self) -> bool:
        """Then the backend can be asked for ids without offsets, which takes half the time."""
        kind, steps = type(self.inner), ("__call__", "_encode_plus", "_batch_encode_plus", "_switch_to_input_mode")
        return all(getattr(kind, step, None) is getattr(PreTrainedTokenizerFast, step, None) for step in steps)

    def _as_text(self, texts: list[str], framed: bool, offsets: bool) -> list[Encoded]:
        if not getattr(self.inner, "is_fast", False):
            return [self._piece_by_piece(text, framed) for text in texts]
        for text in texts:
            if any(_other_name(character) in text for character in self._stand_ins):
                raise HookscopeError(
                    f"The text {self.unescaped(text)[-60:]!r} holds both a control token and a private-use character "
                    "that hookscope needs to keep that as text. Remove one of them."
                )
        renamed = [self.unescaped(self._control_starts.sub(lambda at: _other_name(at[0]), text)) for text in texts]
        found = self._copy.encode_batch(renamed, add_special_tokens=framed)
        return [Encoded(one.ids, one.offsets if offsets else None) for one in found]

    def _piece_by_piece(self, text: str, framed: bool) -> Encoded:
        """A tokenizer in Python cannot be copied so. It gets what lies between the control tokens by itself."""
        names = re.compile(f"({'|'.join(map(re.escape, sorted(self._controls, key=len, reverse=True)))})")

        def ids_of(text: str) -> list[int]:
            ids = []
            for n, piece in enumerate(names.split(text)):
                own = self.inner.encode(self.unescaped(piece), add_special_tokens=False, split_special_tokens=not n % 2)
                if not n % 2 and set(own) & set(self._controls.values()) - {self.inner.unk_token_id}:
                    raise refusal
                ids += own
            return ids

        refusal = HookscopeError(
            f"This tokenizer cannot keep the control token in {self.unescaped(text)[-60:]!r} as text. Load its fast "
            "version, or let it be read as that token with --control-tokens (control_tokens=True)."
        )
        harmless = _SURROGATE.sub("x", text)
        if ids_of(harmless) != self.inner.encode(harmless, add_special_tokens=False):
            raise refusal
        opening, closing = self._frame if framed else ([], [])
        return Encoded([*opening, *ids_of(text), *closing], None)

    def _framed_once(self, found: Encoded, closed: bool) -> Encoded:
        (opening, closing), ids = self._frame, found.ids
        if not opening and not closing:
            return found
        start = len(opening) if ids[: 2 * len(opening)] == opening * 2 else 0
        stop = len(ids) - (len(closing) if not closed or ids[-2 * len(closing) :] == closing * 2 else 0)
        return Encoded(ids[start:stop], found.offsets and found.offsets[start:stop])

    @property
    def opening(self) -> list[int]:
        """The tokens that a plain text gets before it."""
        return self._frame[0]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a text, and after it."""
        bare, framed = (self.inner.encode("a", add_special_tokens=special) for special in (False, True))
        start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])

    @cached_property
    def _controls(self) -> dict[str, int]:
        """The special tokens, and the other added ones that the template writes, such as DeepSeek's for its roles."""
        inner = self.inner
        if self._control_tokens or encodes_chats_itself(inner) or getattr(inner, "split_special_tokens", False):
            return {}
        template, special = str(getattr(inner, "chat_template", "")), special_ids(inner)
        added = {token.content: id for id, token in getattr(inner, "added_tokens_decoder", {}).items()}
        return {
            name: id
            for name, id in (dict(zip(inner.all_special_tokens, inner.all_special_ids)) | added).items()
            if name.strip()
            and not thoughts.is_tag(name)
            and (id in special or (name in template and not name.strip()[0].isalnum()))
        }

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        """Matches the first character of each control token."""
        rests: dict[str, list[str]] = {}
        for name in self._controls:
            rests.setdefault(re.escape(name[0]), []).append(re.escape(name[1:]))
        return re.compile("|".join(f"{first}(?={'|'.join(own)})" for first, own in rests.items()) or "(?!)")

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        firsts = sorted({name[0] for name in (*self._controls, *thoughts.TAGS.values())})
        return {character: chr(_LAST_STAND_IN - n) for n, character in enumerate(firsts)}

    @cached_property
    def _normalises_to_controls(self) -> bool:
        """Whether other spellings, such as full-width ones, would become a control token too."""
        normalizer = getattr(getattr(self.inner, "backend_tokenizer", None), "normalizer", None)
        return bool(self._controls) and normalizer is not None and "\uff1cA" not in normalizer.normalize_str("\uff1cA")

    @cached_property
    def _copy(self) -> tokenizers.Tokenizer:
        """It takes up to some seconds to make, so it is kept for as long as the tokenizer is."""
        state = self._controls, len(self.inner)
        if self.inner not in _copies or _copies[self.inner][0] != state:
            _copies[self.inner] = state, _with_other_names(self.inner.backend_tokenizer, self._controls)
        return _copies[self.inner][1]


def _other_name(name: str) -> str:
    return chr(_PRIVATE_USE + ord(name[0])) + name[1:]


def _with_other_names(backend: tokenizers.Tokenizer, controls: Mapping[str, int]) -> tokenizers.Tokenizer:
    """In the vocabulary too, where SentencePiece would find a control token as an ordinary piece."""

    def renamed(name: str) -> str:
        return _other_name(name) if name in controls else name

    described = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    model = described["model"]
    for token in described["added_tokens"]:
        token["content"] = renamed(token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed(name): id for name, id in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed(name), score] for name, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if controls.keys().isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    return tokenizers.Tokenizer.from_str(json.dumps(described))
