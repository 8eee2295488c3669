"""Put messages into a tokenizer's chat template, and find the user's own text in the result."""

import re
from datetime import datetime
from typing import Any

import jinja2

from hookscope.core.errors import HookscopeError, first_line, listing
from hookscope.core.options import Options
from hookscope.core.positions import Range
from hookscope.model import compat
from hookscope.text import thoughts

Messages = list[dict[str, Any]]
_OPEN, _CLOSE = "\U000f0001", "\U000f0002"  # private-use characters, to mark text on its way through a template
_OURS = {"tokenize", "add_generation_prompt", "continue_final_message", "return_dict", "return_tensors", "conversation"}


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) or _encodes_chats_itself(tokenizer)


def _encodes_chats_itself(tokenizer: Any) -> bool:
    """Mistral's tokenizers have no template, and their special tokens cannot be written as text."""
    return hasattr(tokenizer, "apply_chat_template") and not hasattr(tokenizer, "chat_template")


class Template:
    """A tokenizer's chat template with one run's settings. A template that asks for the time gets `date`."""

    def __init__(self, tokenizer: Any, options: Options, date: datetime) -> None:
        self._tokenizer, self._options, self._date = tokenizer, options, date
        self.asked_for_date = False
        if taken := _OURS.intersection(options.template_args or {}):
            raise HookscopeError(
                f"template_args cannot set {listing(taken)}. Use generation_prompt= or continue_message=."
            )

    def render(self, messages: Messages, place: str) -> str | list[int]:
        """The text that `apply_chat_template` tokenises; or the ids, where the tokenizer gives no text."""
        if not has_template(self._tokenizer):
            raise HookscopeError(f"{place}: this tokenizer has no chat template. Use plain text, without --chat.")
        assistant_spoke, options = messages[-1]["role"] == "assistant", self._options
        leave_open = options.continue_message and assistant_spoke
        header = not assistant_spoke if options.generation_prompt is None or leave_open else options.generation_prompt
        try:
            if any(turn.get("content") is None and not turn.get("tool_calls") for turn in messages):
                raise ValueError("a message has no 'content'")
            return self._apply(messages, add_generation_prompt=header, continue_final_message=leave_open)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise HookscopeError(f"{place}: the chat template refuses these messages ({first_line(error)}).") from error

    def own_ranges(self, messages: Messages, text: str, place: str) -> list[Range]:
        """The characters of `text` that come from the messages, without their outer white space."""
        marked = str(self.render([turn | {"content": _marked(turn.get("content"))} for turn in messages], place))
        if re.sub(f"[{_OPEN}{_CLOSE}]", "", marked) == text:
            ranges = []
            for found in re.finditer(f"{_OPEN}([^{_OPEN}]*?){_CLOSE}", marked):
                start = found.start() - len(re.findall(f"[{_OPEN}{_CLOSE}]", marked[: found.start()]))
                ranges.append((start, start + len(found[1])))
            return ranges
        contents = [turn["content"].strip() for turn in messages if isinstance(turn.get("content"), str)]
        return sorted((text.rindex(own), text.rindex(own) + len(own)) for own in contents if own and own in text)

    def lead_to_answer(self, messages: Messages, text: str) -> str:
        """For a model that thinks first: the empty thought after which its answer starts. Else nothing."""
        if messages[-1]["role"] == "assistant" or not thoughts.mentions_thought(str(self._tokenizer.chat_template)):
            return ""
        answered = str(self._apply([*messages, {"role": "assistant", "content": _OPEN}]))
        lead = answered.removeprefix(text).partition(_OPEN)[0]
        if answered.startswith(text) and thoughts.mentions_thought(lead):
            return lead
        closing = thoughts.closing_tag(text)
        return f"\n{closing}\n\n" if closing else ""

    def _apply(self, messages: Messages, **settings: Any) -> str | list[int]:
        settings |= self._options.template_args or {}
        if _encodes_chats_itself(self._tokenizer):
            return self._tokenizer.apply_chat_template(messages, tokenize=True, return_dict=False, **settings)
        with compat.template_clock(self._now):
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **settings)

    def _now(self) -> datetime:
        self.asked_for_date = True
        return self._date


def _marked(content: Any) -> Any:
    if isinstance(content, list):
        return [
            part | {"text": _marked(part["text"])} if isinstance(part, dict) and "text" in part else part
            for part in content
        ]
    if isinstance(content, str) and content.strip():
        return content.replace(content.strip(), f"{_OPEN}{content.strip()}{_CLOSE}", 1)
    return content
