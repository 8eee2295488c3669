"""Put a conversation into a tokenizer's chat template, and find the user's own text in the result."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from hookscope.core.errors import HookscopeError, HookscopeWarning, first_line, listing
from hookscope.core.options import Options
from hookscope.core.positions import Range
from hookscope.model import compat
from hookscope.text import thoughts
from hookscope.text.conversations import Conversation, Message

Place = tuple[int, int, int]  # a message's number, and a start and stop among the characters of its text
_OPEN, _CLOSE = "\U000f0001", "\U000f0002"  # private-use characters, to mark text on its way through a template
_MARK = re.compile(f"{_OPEN}(\\d+){_CLOSE}")
_OURS = {"tokenize", "add_generation_prompt", "continue_final_message", "return_dict", "return_tensors", "conversation"}
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_REFUSALS = jinja2.TemplateError, TypeError, ValueError


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or _encodes_chats_itself(tokenizer)


def _encodes_chats_itself(tokenizer: Any) -> bool:
    """Mistral's tokenizers have code in place of a template, and their special tokens cannot be written as text."""
    usual = PreTrainedTokenizerBase.apply_chat_template
    has_own_code = getattr(type(tokenizer), "apply_chat_template", usual) is not usual
    return has_own_code and not getattr(tokenizer, "chat_template", None)


class Template:
    """A tokenizer's chat template with one run's settings. A template that asks for the time gets `date`."""

    def __init__(self, tokenizer: Any, options: Options, date: datetime) -> None:
        self._tokenizer, self._options, self._date = tokenizer, options, date
        self.asked_for_date = False
        self._checked: set[int] = set()  # hashes of the forms of conversation that were searched for omissions
        self._warned: set[str] = set()
        if taken := _OURS.intersection(options.template_args or {}):
            raise HookscopeError(
                f"template_args cannot set {listing(taken)}. Use generation_prompt= or continue_message=."
            )

    def render(self, conversation: Conversation, place: str) -> str | list[int]:
        """The text that `apply_chat_template` tokenises; or the ids, where the tokenizer gives no text."""
        if not has_template(self._tokenizer):
            raise HookscopeError(f"{place}: this tokenizer has no chat template. Use plain text, without --chat.")
        assistant_spoke, options = conversation.messages[-1]["role"] == "assistant", self._options
        leave_open = options.continue_message and assistant_spoke
        header = not assistant_spoke if options.generation_prompt is None or leave_open else options.generation_prompt
        try:
            return self._apply(conversation, add_generation_prompt=header, continue_final_message=leave_open)
        except Exception as error:
            if not isinstance(error, _REFUSALS) and not _encodes_chats_itself(self._tokenizer):  # which has its own
                raise
            raise HookscopeError(f"{place}: the chat template refuses these messages ({first_line(error)}).") from error

    def warn_of_omissions(self, conversation: Conversation, place: str) -> None:
        """Once for each kind of thing. Each is given a word of its own, which has to come out of the template."""
        form = [(m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in conversation.messages]
        if (key := hash((*form, bool(conversation.tools)))) in self._checked:
            return
        self._checked.add(key)
        kinds: dict[str, str] = {}

        def word(kind: str) -> str:
            kinds[new := f"hookscope{len(kinds)}x"] = kind
            return new

        def marked(message: Message) -> Message:
            changes: Message = {"content": message["content"] and word(f"the text of a {message['role']} message")}
            for call in message.get("tool_calls", ()):
                function = call["function"] | {"arguments": {"x": word("tool calls")}}
                changes.setdefault("tool_calls", []).append(call | {"function": function})
            return message | changes

        tools = conversation.tools and [
            {
                "type": "function",
                "function": {"name": word("the tools"), "description": "", "parameters": _NO_ARGUMENTS},
            }
        ]
        with suppress(HookscopeError):
            text = self._as_text(self.render(Conversation(list(map(marked, conversation.messages)), tools), place))
            for kind in dict.fromkeys(kind for mark, kind in kinds.items() if mark not in text):
                self._warn(
                    kind,
                    f"{place}: this chat template leaves {kind} out, so the model never sees that. Use a model whose "
                    "template has a place for it, or write it into a user's or the assistant's text.",
                )

    def warn_of_special_tokens(self, texts: Sequence[str], place: str) -> None:
        if found := next(filter(None, map(self._special_tokens.search, texts)), None):
            self._warn(
                "special tokens",
                f"{place}: the text holds {found[0]!r}, which the model reads as its special token and not as text. If "
                "you did not mean that, remove it. A prompt that has its template already needs chat=False.",
            )

    def locate(self, conversation: Conversation, places: Sequence[Place], text: str) -> list[list[Range]]:
        """For each place, the characters of `text` that come from it, without outer white space.

        `places` are in order and apart. One has no range if the template leaves it out, and two if it has a thought.
        """
        contents = [message["content"] for message in conversation.messages]
        pieces = [
            (owner, message, start + low, start + high)
            for owner, (message, start, stop) in enumerate(places)
            for low, high in thoughts.between_tags(contents[message][start:stop])
        ]
        found: list[list[Range]] = [[] for _ in places]
        marks = self._marks(conversation, [piece[1:] for piece in pieces], text)
        done = 0
        for n, (owner, message, start, stop) in enumerate(pieces):
            if marks is None and (first := text.find(contents[message][start:stop], done)) >= 0:
                found[owner].append((first, done := first + stop - start))
            elif marks and 2 * n in marks and 2 * n + 1 in marks:
                found[owner].append((marks[2 * n], marks[2 * n + 1]))
        return found

    def lead_to_answer(self, conversation: Conversation, text: str) -> str:
        """For a model that thinks first: the empty thought after which its answer starts. Else nothing."""
        messages = conversation.messages
        if messages[-1]["role"] == "assistant" or not thoughts.mentions_thought(str(self._tokenizer.chat_template)):
            return ""
        answered = str(
            self._apply(Conversation([*messages, {"role": "assistant", "content": _OPEN}], conversation.tools))
        )
        lead = answered.removeprefix(text).partition(_OPEN)[0]
        if answered.startswith(text) and thoughts.mentions_thought(lead):
            return lead
        closing = thoughts.closing_tag(text)
        return f"\n{closing}\n\n" if closing else ""

    def _marks(self, conversation: Conversation, places: Sequence[Place], text: str) -> dict[int, int] | None:
        """Where place n starts (2n) and stops (2n + 1) in `text`. None if marks change what the template does."""
        parts: dict[int, list[str]] = {}
        done: dict[int, int] = {}
        for n, (message, start, stop) in enumerate(places):
            content = conversation.messages[message]["content"]
            parts.setdefault(message, []).extend(
                [content[done.get(message, 0) : start], _mark(2 * n), content[start:stop], _mark(2 * n + 1)]
            )
            done[message] = stop
        texts = {m: "".join(own) + conversation.messages[m]["content"][done[m] :] for m, own in parts.items()}
        marked, marks, added = str(self.render(conversation.with_texts(texts), "A row")), {}, 0
        for found in _MARK.finditer(marked):
            marks[int(found[1])] = found.start() - added
            added += len(found[0])
        return marks if _MARK.sub("", marked) == text else None

    def _apply(self, conversation: Conversation, **settings: Any) -> str | list[int]:
        settings |= (self._options.template_args or {}) | ({"tools": conversation.tools} if conversation.tools else {})
        messages = conversation.messages
        if _encodes_chats_itself(self._tokenizer):
            silent = {"role": "assistant", "content": ""}  # which Mistral's refuse; they drop a space at the end
            messages = [message | {"content": " "} if message == silent else message for message in messages]
            return self._tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **settings)
        messages = list(map(_in_parts, messages)) if self._needs_parts else messages
        with compat.template_clock(self._now):
            with suppress(TypeError):  # some templates add a call's arguments to a text
                return self._tokenizer.apply_chat_template(messages, tokenize=False, **settings)
            return self._tokenizer.apply_chat_template(list(_with_json_arguments(messages)), tokenize=False, **settings)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that also see images take content in parts only."""

        def shows(message: Message) -> bool:
            with suppress(*_REFUSALS):
                return _OPEN in self._tokenizer.apply_chat_template([message], tokenize=False)
            return False

        message = {"role": "user", "content": f"a{_OPEN}"}
        return not shows(message) and shows(_in_parts(message))

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokenizer, names = self._tokenizer, set()
        if not _encodes_chats_itself(tokenizer) and not getattr(tokenizer, "split_special_tokens", False):
            added = getattr(tokenizer, "added_tokens_decoder", {}).values()
            names = {
                *getattr(tokenizer, "all_special_tokens", ()),
                *(token.content for token in added if token.special),
            }
        names = {name for name in names if name.strip() and not thoughts.mentions_thought(name)}
        return re.compile("|".join(map(re.escape, sorted(names))) or "(?!)")

    def _as_text(self, rendered: str | list[int]) -> str:
        return rendered if isinstance(rendered, str) else self._tokenizer.decode(rendered)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, HookscopeWarning, stacklevel=2)

    def _now(self) -> datetime:
        self.asked_for_date = True
        return self._date


def _mark(number: int) -> str:
    return f"{_OPEN}{number}{_CLOSE}"


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_json_arguments(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            given = call["function"]["arguments"]
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": text}})
        yield message | {"tool_calls": calls} if calls else message
