"""Tell which format a logged message has, and add it to a conversation.

Nothing that a model was given is dropped. What is no text, such as an image, is refused.
"""

from collections.abc import Mapping
from typing import Any

from hookscope.chats.chat_apis import _ROLES, from_message
from hookscope.chats.messages import (
    Malformed,
    Message,
    Messages,
    joined,
)
from hookscope.chats.responses_api import from_item
from hookscope.core.values import plain

_ROLES |= {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response"), "tool")


def add_message(messages: Messages, given: Any) -> None:
    """Append a logged message. It may become several messages, or join the one before it."""
    given = plain(given)
    if not isinstance(given, Mapping):
        raise Malformed(f"is {given!r:.60}. Give an object with 'role' and 'content'.")
    is_item = "type" in given and not given.get("role") and not given.get("from")
    for message in from_item(given) if is_item else from_message(given):
        before = messages[-1] if messages else {}
        if before.get("role") == message["role"] == "assistant" and _is_one_turn(before, message, is_item):
            messages[-1] = joined(before, message)
        else:
            messages.append(message)


def _is_one_turn(before: Message, message: Message, is_item: bool) -> bool:
    """The Responses API has an item each for a turn's thought, its text and its calls."""
    only_thinks = "reasoning_content" in before and not before["content"] and "tool_calls" not in before
    return only_thinks or (is_item and ("tool_calls" in message or "tool_calls" in before))
