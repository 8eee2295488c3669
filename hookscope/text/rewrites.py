"""Ways to write a conversation for a chat template that has no place for a part of it, or refuses it as it is.

Each keeps all texts as they are and in their order. `chat_templates.py` finds the fewest that a template needs.
"""

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from enum import Enum
from typing import Any

from hookscope.chats.conversations import Conversation
from hookscope.chats.messages import Message, Messages, joined, paragraphs

_USUAL_ROLES = ("user", "assistant", "tool")


class Rewrite(Enum):
    # These write something as plain text. The value is what a result records.
    THOUGHT = "the last thought"
    CALLS = "tool calls"
    RESULTS = "tool results"
    TOOLS = "the tools"
    SYSTEM = "the system message"
    OTHER_ROLES = "later system messages and other roles"
    # These only spell it in another way.
    ONE_SYSTEM_MESSAGE = 1
    ALTERNATE = 2
    ONE_CALL_EACH = 3
    TEXT_BEFORE_CALL = 4
    NULL_BESIDE_CALL = 5  # which the template has to be told: transformers removes None from messages
    SHORT_IDS = 6
    NO_EMPTY_TEXT = 7


# Ways to spell a tool call, to be tried in turn.
SPELLINGS = [
    frozenset[Rewrite](),
    frozenset({Rewrite.NULL_BESIDE_CALL}),
    frozenset({Rewrite.ONE_CALL_EACH}),
    frozenset({Rewrite.ONE_CALL_EACH, Rewrite.TEXT_BEFORE_CALL}),
    frozenset({Rewrite.TEXT_BEFORE_CALL, Rewrite.NULL_BESIDE_CALL}),
]
# All others, in the order in which we would most like to do without them.
OPTIONAL = [
    {Rewrite.CALLS, Rewrite.RESULTS},
    *({one} for one in Rewrite if not any(one in spelling for spelling in SPELLINGS)),
]


def written_as_text(rewrites: Collection[Rewrite]) -> tuple[str, ...]:
    return tuple(one.value for one in Rewrite if one in rewrites and isinstance(one.value, str))


def rewritten(conversation: Conversation, rewrites: Collection[Rewrite]) -> Conversation:
    if Rewrite.TOOLS in rewrites and conversation.tools:
        conversation = _tools_in_system_message(conversation)
    for rewrite, change in _CHANGES.items():
        if rewrite in rewrites:
            conversation = replace(conversation, messages=change(conversation.messages))
    return conversation


def with_thinking(messages: Messages) -> Messages:
    """Spell thoughts for a template that reads `thinking`, and has room for only one text beside a call."""
    found = Messages()
    for given in messages:
        message, thought = _but(given, "reasoning_content"), given.get("reasoning_content")
        if "tool_calls" in message and not thought and found and "tool_calls" not in found[-1]:
            thought = found[-1].pop("thinking", None)  # of the text that was parted from this call
        if thought and message["content"] and "tool_calls" in message:
            message["content"] = paragraphs(thought, message["content"])
        elif thought:
            message["thinking"] = thought
        found.append(message)
    return found


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _leading_system(messages: Messages) -> int:
    return next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _but(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}


def _tools_in_system_message(conversation: Conversation) -> Conversation:
    messages, count = list(conversation.messages), _leading_system(conversation.messages)
    tools = [_json(tool["function"]) for tool in conversation.tools or ()]
    listed = {"role": "system", "content": "\n".join(["You can call these tools:", *tools])}
    messages[max(count - 1, 0) : count] = [joined(messages[count - 1], listed) if count else listed]
    return Conversation(messages)


def _thought_in_text(messages: Messages) -> Messages:
    *earlier, last = messages
    if not last.get("reasoning_content"):
        return messages
    text = f"<think>\n{last['reasoning_content']}\n</think>\n\n{last['content']}"
    return [*earlier, _but(last, "reasoning_content") | {"content": text}]


def _calls_in_text(messages: Messages) -> Messages:
    def changed(message: Message) -> Message:
        calls = [f"Tool call: {_json(call['function'])}" for call in message["tool_calls"]]
        return _but(message, "tool_calls") | {"content": paragraphs(message["content"], "\n".join(calls))}

    return [changed(message) if "tool_calls" in message else message for message in messages]


def _results_from_user(messages: Messages) -> Messages:
    def changed(message: Message) -> Message:
        return {"role": "user", "content": f"Tool result: {message['content']}"}

    return [changed(message) if message["role"] == "tool" else message for message in messages]


def _other_roles_from_user(messages: Messages) -> Messages:
    def changed(message: Message) -> Message:
        return {"role": "user", "content": f"{message['role'][:1].upper()}{message['role'][1:]}: {message['content']}"}

    count = _leading_system(messages)
    return [one if n < count or one["role"] in _USUAL_ROLES else changed(one) for n, one in enumerate(messages)]


def _one_system_message(messages: Messages) -> Messages:
    count = _leading_system(messages)
    system = {"role": "system", "content": paragraphs(*(message["content"] for message in messages[:count]))}
    return [system, *messages[count:]] if count > 1 else messages


def _system_from_user(messages: Messages) -> Messages:
    if not _leading_system(messages):
        return messages
    system, *rest = _one_system_message(messages)
    first = {"role": "user", "content": system["content"]}
    return [joined(first, rest[0]), *rest[1:]] if rest and rest[0]["role"] == "user" else [first, *rest]


def _alternating(messages: Messages) -> Messages:
    """The user speaks first, and nobody twice in a row."""
    found = messages[: _leading_system(messages)]
    for message in messages[len(found) :]:
        before = found[-1]["role"] if found else "system"
        if before == "system" and message["role"] == "assistant" and len(found) == _leading_system(found):
            found.append({"role": "user", "content": ""})
        if before == message["role"] != "tool":
            found[-1] = joined(found[-1], message)
        else:
            found.append(message)
    return found


def _one_call_each(messages: Messages) -> Messages:
    """Each call is followed by its own result, since such templates name a result after the latest call."""
    found, rest = Messages(), messages[::-1]
    while rest:
        message, results = rest.pop(), Messages()
        if len(calls := message.get("tool_calls", ())) < 2:
            found.append(message)
            continue
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for n, call in enumerate(calls):
            found.append(({"role": "assistant", "content": ""} if n else message) | {"tool_calls": [call]})
            ids = [result.get("tool_call_id") for result in results]
            if call.get("id") in ids or (ids and not (call.get("id") and ids[0])):
                found.append(results.pop(ids.index(call.get("id")) if call.get("id") in ids else 0))
        found += results
    return found


def _text_before_call(messages: Messages) -> Messages:
    def apart(message: Message) -> Messages:
        return [_but(message, "tool_calls"), {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]

    return [one for m in messages for one in (apart(m) if m["content"] and "tool_calls" in m else [m])]


def _short_ids(messages: Messages) -> Messages:
    """Mistral's have nine letters and digits. A result without an id gets that of the oldest call without a result."""

    def short(id: object) -> str:
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    found, waiting = Messages(), list[str]()
    for n, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [call | {"id": short(call.get("id", (n, m)))} for m, call in enumerate(message["tool_calls"])]
            message, waiting = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool":
            id = short(message["tool_call_id"]) if "tool_call_id" in message else None
            id = id if id in waiting or not waiting else waiting[0]
            message, waiting = message | {"tool_call_id": id or short(n)}, [other for other in waiting if other != id]
        found.append(message)
    return found


def _no_empty_text(messages: Messages) -> Messages:
    def is_silent(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    return [message | {"content": " "} if is_silent(message) else message for message in messages]


_CHANGES: dict[Rewrite, Callable[[Messages], Messages]] = {
    Rewrite.THOUGHT: _thought_in_text,
    Rewrite.CALLS: _calls_in_text,
    Rewrite.RESULTS: _results_from_user,
    Rewrite.OTHER_ROLES: _other_roles_from_user,
    Rewrite.ONE_SYSTEM_MESSAGE: _one_system_message,
    Rewrite.SYSTEM: _system_from_user,
    Rewrite.ALTERNATE: _alternating,
    Rewrite.SHORT_IDS: _short_ids,
    Rewrite.ONE_CALL_EACH: _one_call_each,
    Rewrite.TEXT_BEFORE_CALL: _text_before_call,
    Rewrite.NO_EMPTY_TEXT: _no_empty_text,
}
