"""Read a conversation in OpenAI's, Anthropic's or ShareGPT's shape, and give it in the one that chat templates take."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from hookscope.core.errors import HookscopeError, listing
from hookscope.text import thoughts

Message = dict[str, Any]  # has `role`, and `content` as text; a tool call's `arguments` are a dict
Messages = list[Message]
COLUMNS = ("messages", "conversations", "conversation")  # in which a row has its conversation

_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "function_call")}
_ROLES |= {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response"), "tool")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")


class _Malformed(Exception):
    """Its message follows the words "message 3"."""


@dataclass
class Conversation:
    messages: Messages
    tools: list[Any] | None = None

    @classmethod
    def of(cls, value: Any, place: str, row: Mapping[str, Any] | None = None) -> Self:
        """From a list of messages, or an object that has one. The object, or else `row`, may add system and tools."""
        if isinstance(value, Mapping):
            row, value = value, _parsed(value[next(column for column in COLUMNS if column in value)])
        row, value, messages = row or {}, _plain(value), Messages()
        if not isinstance(value, list | tuple) or not value:
            raise HookscopeError(f"{place}: the conversation is {value!r:.60}. Give a list of messages.")
        where = ""
        try:
            for number, given in enumerate(value):
                where = f"message {number}"
                messages += _messages(_plain(given))
            where = "'system'"
            if messages[0]["role"] != "system" and (system := _text(row.get("system"))).strip():
                messages.insert(0, {"role": "system", "content": system})
            where = "'tools'"
            return cls(messages, _tools(row.get("tools")))
        except _Malformed as fault:
            raise HookscopeError(f"{place}: {where} {fault}") from None

    def with_texts(self, texts: Mapping[int, str]) -> Self:
        """With other texts in some messages, which are given by their numbers."""
        return replace(
            self, messages=[m | {"content": texts.get(n, m["content"])} for n, m in enumerate(self.messages)]
        )

    def with_tools(self, tools: Any, place: str) -> Self:
        return self if tools is None else replace(self, tools=self.of(self.messages, place, {"tools": tools}).tools)

    def before_reply(self, place: str) -> tuple[Self, str | None]:
        """Without a last message by the assistant; and that message's text without its thought, if there is one."""
        *earlier, last = self.messages
        if last["role"] != "assistant":
            return self, None
        if not earlier:
            raise HookscopeError(f"{place}: the assistant's message is the only one. Give the messages before it too.")
        split = thoughts.split_thought(last["content"])
        return replace(self, messages=earlier), split.answer if split else last["content"]

    @property
    def last_question(self) -> str:
        """The last text by a user, or else by anyone."""
        said = [message for message in self.messages if message["content"].strip()]
        return ([message for message in said if message["role"] == "user"] or said or self.messages)[-1]["content"]

    def only(self, numbers: list[int]) -> Self:
        return replace(self, messages=[self.messages[n] for n in numbers])

    def shortenings(self) -> list[list[int]]:
        """The messages that stay as ever more of the oldest go, starting with all of them.

        Whole turns go first, each from a user's message up to the next. Then the last turn loses its oldest steps, each
        an assistant's message with its tools' results. System messages, the last question and the last step stay.
        """
        roles = [message["role"] for message in self.messages]
        turns = [n for n, role in enumerate(roles) if role == "user"] or [0]
        steps = [n for n, role in enumerate(roles) if role == "assistant" and n > turns[-1]]
        return [
            [n for n, role in enumerate(roles) if n >= start or n == turns[-1] or role == "system"]
            for start in sorted({0, *turns, *steps[1:]})
        ]


def is_conversation(value: Any) -> bool:
    """Whether it is meant as one. It may yet be malformed."""
    if isinstance(value, Mapping):
        return any(column in value for column in COLUMNS)
    return isinstance(value, list | tuple) and any(isinstance(_plain(one), Mapping) for one in value)


def _messages(given: Any) -> Iterator[Message]:
    """Anthropic puts tools' results into a user's message, so one may become several."""
    if not isinstance(given, Mapping):
        raise _Malformed(f"is {given!r:.60}. Give an object with 'role' and 'content'.")
    message = {name: _plain(value) for name, value in given.items() if value is not None}
    if message.get("type") == "function_call":  # this and the next are items of OpenAI's Responses
        message = {"role": "assistant", "tool_calls": [message | {"id": message.get("call_id")}]}
    elif message.get("type") == "function_call_output":
        message = {"role": "tool", "tool_call_id": message.get("call_id"), "content": message.get("output", "")}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or not role.strip():
        raise _Malformed(f"has no 'role' (or 'from'). It has {listing(given)}. Say who speaks.")
    role = _ROLES.get(role.strip().lower(), role)
    content = message.pop("content" if "content" in message else "value", None)
    calls = _as_list(_parsed(message.pop("tool_calls", None) or message.pop("function_call", None)))
    if role == "function_call":
        role, content, calls = "assistant", None, _as_list(_parsed(content))
    if content is None and not calls and not (role in ("assistant", "tool") and "content" in given):
        raise _Malformed(f"has no 'content' (or 'value'). It has {listing(message)} beside its role. Fill it in.")

    texts, has_results = [], False
    for part in _as_list(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "tool_result":
            has_results = True
            yield {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": _text(part.get("content"))}
        elif kind == "tool_use":
            calls.append(part)
        elif kind in ("thinking", "redacted_thinking"):
            message["reasoning_content"] = message.get("reasoning_content", "") + str(part.get("thinking") or "")
        else:
            texts.append(part)
    if role == "tool" and not all(map(_is_part, texts)):  # a result as the tool returned it
        texts = [json.dumps(content, ensure_ascii=False, default=str)]
    if texts or not has_results:
        called = {"tool_calls": [_call(call) for call in calls]} if calls else {}
        yield {"role": role, "content": _text(texts)} | called | message


def _is_part(value: Any) -> bool:
    media = ("image", "audio", "video", "file", "document")
    if isinstance(value, Mapping):
        kind = str(value.get("type"))
        return (kind in _TEXT_PARTS and "text" in value) or any(word in kind for word in media)
    return isinstance(value, str)


def _text(content: Any) -> str:
    """Parts are joined with nothing between them, as templates that take parts do."""
    texts = []
    for part in _as_list(content):
        if isinstance(part, Mapping):
            if part.get("type") not in _TEXT_PARTS:
                raise _Malformed(
                    f"has a part of the type {part['type']!r:.40}, and hookscope takes only text and tool calls. "
                    "Remove the part, or put a description in its place."
                )
            part = next((part[name] for name in ("text", "refusal") if part.get(name) is not None), part)
        if not isinstance(part, str):
            raise _Malformed(f"has the content {part!r:.60}. Give text (in JSON, within quotes), or parts with 'text'.")
        texts.append(part)
    return "".join(texts)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _Malformed(f"has the tool call {call!r:.60}. Give an object with the function's 'name' and 'arguments'.")
    arguments = _parsed(function.get("arguments") or function.get("input") or {})
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(given: Any) -> list[Any] | None:
    tools = []
    for tool in _as_list(_parsed(given) or None if isinstance(given, str) else given):
        if isinstance(tool, Mapping) and "name" in tool:  # without OpenAI's wrapping
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            function.pop("type", None)
            tool = {"type": "function", "function": function}
        if not isinstance(tool, Mapping) and not callable(tool):
            raise _Malformed(f"has {tool!r:.60}. Give a list of the tools' JSON schemas, or rename the column.")
        tools.append(tool)
    return tools or None


def _parsed(value: Any) -> Any:
    """Logs hold arguments and tools as JSON in a text. Any other text stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _as_list(value: Any) -> list[Any]:
    value = _plain(value)
    return [] if value is None else list(map(_plain, value)) if isinstance(value, list | tuple) else [value]


def _plain(value: Any) -> Any:
    """pandas has arrays for lists and NaN for nothing, and the APIs' clients have objects for messages."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, float) and value != value:
        return None
    return value.tolist() if hasattr(value, "tolist") else value
