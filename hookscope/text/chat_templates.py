"""Put all of a conversation into a tokenizer's chat template, and find the user's own text in the result."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from hookscope.chats import thoughts
from hookscope.chats.conversations import Conversation, Said
from hookscope.chats.messages import IMAGE_MARK, Message
from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.options import Options
from hookscope.core.positions import Range
from hookscope.model.compat import transformers_api
from hookscope.model.tokenizers import encodes_chats_itself
from hookscope.text.rewrites import OPTIONAL, SPELLINGS, Rewrite, rewritten, with_thinking, written_as_text
from hookscope.text.tokenizing import TextTokenizer

Place = tuple[int, int, int]  # a message's number, and a start and stop among the characters of its text
_OPEN, _CLOSE = "\U000f0001", "\U000f0002"  # private-use characters, to mark text on its way through a template
# A mark is also found as JSON escapes it, and as Python's `repr` does.
_MARK = re.compile(rf"(?:{_OPEN}|\\udb80\\udc01|\\U000f0001)(\d+)(?:{_CLOSE}|\\udb80\\udc02|\\U000f0002)")
_OURS = {"tokenize", "add_generation_prompt", "continue_final_message", "return_dict", "return_tensors", "conversation"}
_REFUSALS = jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError
_WITH_NULLS = (
    "{%- set given = namespace(messages=[]) %}{%- for one in messages %}{%- set given.messages = given.messages + "
    "[dict(one, content=none) if one.tool_calls and not one.content else one] %}{%- endfor %}"
    "{%- set messages = given.messages %}"
)
_FORMS_KEPT = 1024


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or encodes_chats_itself(tokenizer)


class _Refused(Exception):
    """Its message follows the words "the chat template"."""


@dataclass
class _Form:
    """What is known of all conversations that differ only in their texts."""

    sample: Conversation  # with a word of its own for each text
    rewrites: frozenset[Rewrite]
    lead: str | None = None  # what stands between the prompt and an answer, once that is known


class ChatTemplate:
    """A tokenizer's chat template with one run's settings. A template that asks for the time gets `date`.

    The conversations that it takes have been through `TextTokenizer.escaped`.
    """

    def __init__(self, tokenizer: TextTokenizer, options: Options, date: datetime) -> None:
        self._text, self._tokenizer, self._options, self._date = tokenizer, tokenizer.inner, options, date
        self.asked_for_date = False
        self._forms: dict[tuple, _Form] = {}
        if taken := _OURS.intersection(options.template_args or {}):
            raise HookscopeError(
                f"template_args cannot set {listing(taken)}. Use generation_prompt= or continue_message=."
            )
        self._arguments = {  # a list, such as `documents`, holds the user's text
            name: value if isinstance(value, str) else tokenizer.escaped(value, "template_args")
            for name, value in (options.template_args or {}).items()
        }

    def render(self, conversation: Conversation, place: str) -> tuple[str | list[int], tuple[str, ...]]:
        """The text to tokenise, or the ids where the tokenizer gives no text; and what was written as plain text."""
        if not has_template(self._tokenizer):
            raise HookscopeError(
                f"{place} is a chat, and this tokenizer has no chat template. Give one that has, such as that of the "
                "model's instruct version, with tokenizer= (--tokenizer). Or give plain text, without chat=True."
            )
        try:
            rewrites = self._form(conversation).rewrites
            return self._rendered(conversation, rewrites), written_as_text(rewrites)
        except _Refused as reason:
            raise HookscopeError(f"{place}: the chat template {reason}.") from reason.__cause__

    def leaves_open(self, conversation: Conversation) -> bool:
        return self._options.continue_message and conversation.messages[-1]["role"] == "assistant"

    @cached_property
    def opening(self) -> str:
        """How the template ends a prompt that is to be answered, if it opens a thought there. Else nothing."""
        if thoughts.mentions_thought(str(getattr(self._tokenizer, "chat_template", ""))):
            with suppress(_Refused):
                text = str(self._apply(Conversation([{"role": "user", "content": "a"}]), add_generation_prompt=True))
                return text if thoughts.closing_tag(text) else ""
        return ""

    def lead_to_answer(self, conversation: Conversation) -> str:
        """What the template writes between this prompt and an answer without a thought, such as a space."""
        if conversation.messages[-1]["role"] == "assistant" and not self._has_header(conversation):
            return ""
        form = self._form(conversation)
        if form.lead is None:
            form.lead = self._lead(form)
        return form.lead

    def locate(self, conversation: Conversation, places: Sequence[Place], text: str) -> list[list[Range]]:
        """For each place, the characters of `text` that come from it, without outer white space.

        `places` are in order and apart. One has no range if it is in a thought that the template removes, and two if
        it has a thought.
        """
        texts = conversation.texts
        contents = {said.message: n for n, said in enumerate(texts) if said.part == "content"}
        pieces = [
            (owner, (contents[message], start + low, start + high))
            for owner, (message, start, stop) in enumerate(places)
            for low, high in thoughts.between_tags(conversation.messages[message]["content"][start:stop])
        ]
        found: list[list[Range]] = [[] for _ in places]
        for (owner, _), characters in zip(pieces, self.find(conversation, [piece for _, piece in pieces], text)):
            found[owner] += [characters] if characters else []
        return found

    def find(self, conversation: Conversation, pieces: Sequence[Place], text: str) -> list[Range | None]:
        """Where each piece is in `text`, if it is there. Here a piece starts with a number in `conversation.texts`."""
        texts = conversation.texts
        is_name = [texts[number].is_name for number, *_ in pieces]
        for with_names in (True, False) if any(is_name) else (False,):  # marks may change how a template sorts names
            if (marks := self._marks(conversation, pieces, text, with_names)) is not None:
                for n, (_, start, stop) in enumerate(pieces):
                    if is_name[n] and 2 * n + 1 in marks:
                        marks[2 * n] = marks[2 * n + 1] - (stop - start)
                pairs = ((marks.get(2 * n), marks.get(2 * n + 1)) for n in range(len(pieces)))
                return [None if start is None or stop is None else (start, stop) for start, stop in pairs]
        found, done = list[Range | None](), 0
        for number, start, stop in pieces:
            first = -1 if texts[number].is_name else text.find(texts[number].text[start:stop], done)
            found.append(None if first < 0 else (first, done := first + stop - start))
        return found

    def _marks(
        self, conversation: Conversation, pieces: Sequence[Place], text: str, with_names: bool
    ) -> dict[int, int] | None:
        """Where piece n starts (2n) and stops (2n + 1) in `text`. None if marks change what the template does.

        An argument's name is marked only at its end, so that names mostly keep their order.
        """
        texts = conversation.texts
        ends: list[list[Range]] = [[] for _ in texts]  # each mark's character and number
        for n, (number, start, stop) in enumerate(pieces):
            if not texts[number].is_name:
                ends[number].append((start, 2 * n))
            if not texts[number].is_name or with_names:
                ends[number].append((stop, 2 * n + 1))
        ends_of_next = iter(ends)

        def with_marks(said: Said) -> str:
            parts, done = [], 0
            for character, number in next(ends_of_next):
                parts += [said.text[done:character], _mark(number)]
                done = character
            return "".join(parts) + said.text[done:]

        marked, marks, added = str(self.render(conversation.mapped(with_marks), "A row")[0]), {}, 0
        for found in _MARK.finditer(marked):
            marks[int(found[1])] = found.start() - added
            added += len(found[0])
        return marks if _MARK.sub("", marked) == text else None

    def _form(self, conversation: Conversation) -> _Form:
        thinks = self._has_thought(conversation.messages[-1])
        key = (*map(_outline, conversation.messages), thinks, conversation.tools and repr(conversation.tools))
        if key not in self._forms:
            if len(self._forms) == _FORMS_KEPT:
                self._forms.clear()
            sample, words = _sample(conversation, thinks)
            self._forms[key] = _Form(sample, self._fewest_rewrites(sample, words))
        return self._forms[key]

    def _fewest_rewrites(self, sample: Conversation, words: dict[str, str]) -> frozenset[Rewrite]:
        """With which every one of the words comes out of the template. From all of them, one after another goes."""
        tried: dict[str, _Refused | None] = {}

        def objection(rewrites: frozenset[Rewrite]) -> _Refused | None:
            try:
                rendered = self._rendered(sample, rewrites)
            except _Refused as refusal:
                return refusal
            text = rendered if isinstance(rendered, str) else self._tokenizer.decode(rendered)
            shown = set(re.findall(r"hookscope\d+x", text.lower()))
            lost = next((what for word, what in words.items() if word not in shown), None)
            return _Refused(f"leaves {lost} out, wherever that is written. Use another template") if lost else None

        def working(rewrites: frozenset[Rewrite]) -> frozenset[Rewrite] | None:
            for spelt in (rewrites | spelling for spelling in SPELLINGS):
                key = repr((rewritten(sample, spelt), spelt & {Rewrite.NULL_BESIDE_CALL, Rewrite.THOUGHT}))
                if key not in tried:
                    tried[key] = objection(spelt)
                if tried[key] is None:
                    return spelt
            return None

        if (best := working(frozenset())) is not None:
            return best
        chosen = frozenset[Rewrite]().union(*OPTIONAL)
        if (best := working(chosen)) is None:
            raise next(filter(None, tried.values()))
        for spared in OPTIONAL:
            if (fewer := working(chosen - spared)) is not None:
                chosen, best = chosen - spared, fewer
        return best

    def _lead(self, form: _Form) -> str:
        """Only what follows the last text is compared, since a template may write earlier turns anew for an answer."""
        *earlier, last = form.sample.messages
        asked = Conversation([*earlier, last | {"content": _OPEN}], form.sample.tools)
        answered = Conversation([*asked.messages, {"role": "assistant", "content": _CLOSE}], asked.tools)
        ending = str(self._rendered(asked, form.rewrites)).rpartition(_OPEN)[2]
        with suppress(_Refused):
            whole = str(self._rendered(answered, form.rewrites - {Rewrite.THOUGHT}, header=False))
            between, found, _ = whole.rpartition(_OPEN)[2].partition(_CLOSE)
            lead = between.removeprefix(ending)
            fits = found and between.startswith(ending) and self._has_header(asked)
            if fits and not thoughts.closing_tag(between):
                return lead
        closing = thoughts.closing_tag(ending)
        return f"\n{closing}\n\n" if closing else ""

    def _has_header(self, conversation: Conversation) -> bool:
        if self._options.generation_prompt is None or self.leaves_open(conversation):
            return conversation.messages[-1]["role"] != "assistant"
        return self._options.generation_prompt

    def _has_thought(self, message: Message) -> bool:
        if message["role"] != "assistant" or not thoughts.CLOSING.search(message["content"]):
            return False
        split = thoughts.split_thought(message["content"], self.opening)
        return split is not None and not split.unfinished

    def _rendered(
        self, conversation: Conversation, rewrites: Collection[Rewrite], header: bool | None = None
    ) -> str | list[int]:
        """Templates remove all that stands before a closing tag. So they see only the tags that do end a thought."""
        settings: dict[str, Any] = {
            "add_generation_prompt": self._has_header(conversation) if header is None else header,
            "continue_final_message": header is None and self.leaves_open(conversation),
        }
        if encodes_chats_itself(self._tokenizer):
            return self._apply(rewritten(conversation, rewrites) if rewrites else conversation, **settings)
        if Rewrite.NULL_BESIDE_CALL in rewrites:
            settings["chat_template"] = _WITH_NULLS + self._tokenizer.get_chat_template(None, conversation.tools)
        conversation, texts = rewritten(conversation, rewrites) if rewrites else conversation, {}
        for n, message in enumerate(conversation.messages):
            if closing := thoughts.CLOSING.search(text := message["content"]):
                stays = Rewrite.THOUGHT in rewrites and n == len(conversation.messages) - 1
                end = closing.end() if self._has_thought(message) and not stays else 0
                texts[n] = text[:end] + thoughts.CLOSING.sub(lambda tag: self._text.hidden(tag[0]), text[end:])
        text = str(self._apply(conversation.with_texts(texts) if texts else conversation, **settings))
        text = self._text.after_ascii_json(text) if self._writes_ascii_json else text
        for tag in thoughts.TAGS.values() if texts else ():
            text = text.replace(self._text.hidden(tag), tag)
        return text

    def _apply(self, conversation: Conversation, **settings: Any) -> str | list[int]:
        settings |= self._arguments | ({"tools": conversation.tools} if conversation.tools else {})
        messages, apply = conversation.messages, self._tokenizer.apply_chat_template
        try:
            if encodes_chats_itself(self._tokenizer):
                return apply(messages, tokenize=True, return_dict=False, **settings)
            messages = with_thinking(messages) if self._needs_thinking(messages) else messages
            in_parts = self._needs_parts or any(IMAGE_MARK in (message["content"] or "") for message in messages)
            messages = list(map(_in_parts, messages)) if in_parts else messages
            with transformers_api.template_clock(self._now):
                with suppress(TypeError):  # some templates add a call's arguments to a text
                    return apply(messages, tokenize=False, **settings)
                return apply(list(_with_json_arguments(messages)), tokenize=False, **settings)
        except Exception as error:
            if not isinstance(error, _REFUSALS) and not encodes_chats_itself(self._tokenizer):  # which has its own
                raise
            raise _Refused(f"refuses these messages ({self._text.unescaped(first_line(error))})") from error

    @cached_property
    def _writes_ascii_json(self) -> bool:
        return bool(re.search(r"ensure_ascii\s*=\s*true", str(self._tokenizer.chat_template), re.IGNORECASE))

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that also see images take content in parts only."""

        def shows(message: Message) -> bool:
            with suppress(*_REFUSALS):
                return _OPEN in self._tokenizer.apply_chat_template([message], tokenize=False)
            return False

        message = {"role": "user", "content": f"a{_OPEN}"}
        return not shows(message) and shows(_in_parts(message))

    def _needs_thinking(self, messages: Sequence[Message]) -> bool:
        return any(message.get("reasoning_content") for message in messages) and self._has_one_channel

    @cached_property
    def _has_one_channel(self) -> bool:
        """gpt-oss's template reads a thought from `thinking`, and takes either that or a text beside a call."""
        call = {"type": "function", "function": {"name": "a", "arguments": {}}}

        def shows(text: str) -> bool:
            step = {"role": "assistant", "thinking": _OPEN, "content": text, "tool_calls": [call]}
            with suppress(*_REFUSALS):
                return _OPEN in self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": "a"}, step], tokenize=False
                )
            return False

        return shows("") and not shows("a")

    def _now(self) -> datetime:
        self.asked_for_date = True
        return self._date


def _outline(message: Message) -> tuple:
    """All of a message that may decide whether a template takes it."""
    calls = [(len(str(c.get("id", ""))), type(c["function"]["arguments"])) for c in message.get("tool_calls", ())]
    texts = bool(message["content"]), bool(message.get("reasoning_content"))
    return message["role"], *texts, len(str(message.get("tool_call_id", ""))), *calls


def _sample(conversation: Conversation, ends_with_thought: bool) -> tuple[Conversation, dict[str, str]]:
    """The conversation with a word for each thing that the model has to see; and what each word stands for."""
    words: dict[str, str] = {}

    def word(what: str) -> str:
        words[new := f"hookscope{len(words)}x"] = what
        return new

    def marked_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments: Any = word("a tool call")
        arguments = {"x": arguments} if isinstance(call["function"]["arguments"], dict) else arguments
        return call | {"function": call["function"] | {"arguments": arguments}}

    messages = []
    for message in conversation.messages:
        own = {"content": message["content"] and word(f"the text of a {message['role']} message")}
        calls = {"tool_calls": list(map(marked_call, message["tool_calls"]))} if "tool_calls" in message else {}
        messages.append(message | own | calls)
    if ends_with_thought:
        messages[-1]["content"] = f"<think>{word('the last thought')}</think>{messages[-1]['content']}"
    elif messages[-1].get("reasoning_content"):
        messages[-1]["reasoning_content"] = word("the last thought")
    tools = [tool | {"function": tool["function"] | {"name": word("the tools")}} for tool in conversation.tools or ()]
    return Conversation(messages, tools or None), words


def _mark(number: int) -> str:
    return f"{_OPEN}{number}{_CLOSE}"


def _in_parts(message: Message) -> Message:
    pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"] or ""))
    parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts or [{"type": "text", "text": message["content"]}]}


def _with_json_arguments(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            given = call["function"]["arguments"]
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": text}})
        yield message | {"tool_calls": calls} if calls else message
