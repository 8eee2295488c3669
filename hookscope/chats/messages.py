"""A message as hookscope holds it, whichever format it came in."""

from collections.abc import Collection, Mapping
from typing import Any

from hookscope.core.values import plain

Message = dict[str, Any]  # has `role`, and `content` as text; a tool call's `arguments` are a dict
Messages = list[Message]
IMAGE_MARK = "\U000f0001image\U000f0001"  # stands in a message's text for an image
# Fields that instruct a server or keep its books. No model sees them.
SERVER_FIELDS = (
    "cache_control",
    "defer_loading",
    "allowed_callers",
    "eager_input_streaming",
    "prompt_cache_breakpoint",
)


# Fields of a typed part that keep books, or hold what a server has encrypted.
_PART_BOOKS = {"type", "id", "call_id", "tool_use_id", "name", "server_name", "status", "index", "format", "caller"}
_PART_BOOKS |= {"signature", "encrypted_content", "internal", "extras", "metadata", "annotations", "citations"}
_PART_BOOKS |= {"logprobs", "meta", "_meta", "provider_specific_fields", "toolset_name", *SERVER_FIELDS}
_PART_BOOKS |= {"state", "provider", "created_by", "created_at", "timestamp"}


class Malformed(Exception):
    """Its message follows the words "message 3"."""


def joined(first: Message, second: Message) -> Message:
    """Two messages of one speaker as one."""
    both = first | second
    for name in {"content", "reasoning_content"} & both.keys():
        both[name] = paragraphs(first.get(name), second.get(name))
    if "tool_calls" in both:
        both["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return both


def paragraphs(*texts: Any) -> str:
    return "\n\n".join(str(text) for text in texts if text)


def kind_of(part: Any) -> str:
    return str(part.get("type") or "") if isinstance(part, Mapping) else ""


def without_fields(fields: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Also without the empty ones, which the APIs' clients write as null."""
    if not isinstance(fields, Mapping):
        raise Malformed(f"has {fields!r:.60}. Give an object there.")
    return {name: value for name, value in fields.items() if name not in names and plain(value) is not None}


def refuse_unread_text(part: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """Refuse a typed part that has come out empty, if it holds text in a field that is not `known` to keep books."""
    for name, value in part.items():
        if name not in _PART_BOOKS and name not in known and holds_text(value):
            raise Malformed(
                f"has a part of the type {kind_of(part)!r:.40} with text in {name!r:.40}, a field that no known format "
                "has. The model would not see it. Rename the field, or remove it."
            )


def holds_text(value: Any) -> bool:
    value = plain(value)
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return bool(value.strip()) if isinstance(value, str) else any(map(holds_text, inner))
