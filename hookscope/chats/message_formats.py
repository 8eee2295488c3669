"""Tell which format a logged message has, and add it to a conversation.

Nothing that a model was given is dropped. What is no text, such as an image, is refused.
"""

from collections.abc import Mapping
from typing import Any

from hookscope.chats import atif, gemini, inspect_ai, langchain
from hookscope.chats.chat_apis import from_message
from hookscope.chats.messages import Malformed, Message, Messages, joined
from hookscope.chats.responses_api import from_item
from hookscope.core.values import plain

# Each of these knows its messages (`is_message`), and spells them as the chat APIs do (`as_message`).
_OF_MESSAGES: tuple[Any, ...] = (langchain, atif, gemini, inspect_ai)
# Each of these knows a row that is one log (`is_log`), and gives its messages, system message and tools (`as_chat`).
_OF_LOGS: tuple[Any, ...] = (gemini, atif)


def log_format(row: Mapping[str, Any]) -> Any:
    """Give the module that reads this row as a whole, or None."""
    return next((format for format in _OF_LOGS if format.COLUMN in row and format.is_log(row)), None)


def is_message(given: Any) -> bool:
    """Whether an object is meant as a message, in any format."""
    if not isinstance(given, Mapping):
        return False
    return "role" in given or "from" in given or any(format.is_message(given) for format in _OF_MESSAGES)


def add_message(messages: Messages, given: Any) -> None:
    """Append a logged message. It may become several messages, or join the one before it."""
    given = plain(given)
    if not isinstance(given, Mapping):
        raise Malformed(f"is {given!r:.60}. Give an object with 'role' and 'content'.")
    if given.keys() != {"role", "content"}:
        given = next((format.as_message(given) for format in _OF_MESSAGES if format.is_message(given)), given)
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
