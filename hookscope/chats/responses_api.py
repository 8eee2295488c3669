"""Read the items of OpenAI's Responses API that are no messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from hookscope.chats.content_parts import thought_of
from hookscope.chats.messages import Malformed, Message, without_fields
from hookscope.chats.tools import tool_call, tool_result
from hookscope.core.values import plain

_ITEM_FIELDS = ("type", "namespace", "id", "call_id", "status", "name", "caller", "fingerprint", "container_id")
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")


def from_item(item: Mapping[str, Any]) -> Iterator[Message]:
    """An item of OpenAI's Responses API that is no message. A call of a built-in tool holds its own result."""
    item = {name: plain(value) for name, value in item.items() if value is not None}
    kind, id = str(item.get("type")), item.get("call_id") or item.get("id")
    if kind == "reasoning":
        yield {"role": "assistant", "content": "", "reasoning_content": thought_of(item)}
    elif kind.endswith("_output"):
        yield tool_result(id, item.get("output", without_fields(item, _ITEM_FIELDS) or ""))
    elif (kind.endswith("_call") or kind == "program") and not kind.startswith("image"):
        arguments = item.get("arguments", without_fields(item, _ITEM_FIELDS + _RESULT_FIELDS))
        call = {"id": id, "name": item.get("name", kind.removesuffix("_call")), "arguments": arguments}
        call["namespace"] = item.get("namespace")
        yield {"role": "assistant", "content": "", "tool_calls": [tool_call(call)]}
        if results := {name: item[name] for name in _RESULT_FIELDS if name in item}:
            yield tool_result(id, next(iter(results.values())) if len(results) == 1 else results)
    elif kind in ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"):
        yield tool_result(id, without_fields(item, ("id",)))
    else:
        raise Malformed(
            f"has no 'role', and is an item of the type {kind!r:.40}, whose text is not in the log. Put the messages "
            "that it stands for in its place, or remove it."
        )
