"""Read LangChain's messages: as objects, or as `model_dump`, `dumpd` and `messages_to_dict` write them.

A model saw a message's content, its calls (the invalid ones too), a tool's status and a thought among the additional
keywords. A tool's `artifact`, the ids and all metadata only keep books.
"""

from collections.abc import Mapping
from typing import Any

from hookscope.chats.chat_apis import role_of
from hookscope.chats.content_parts import on_own_lines
from hookscope.chats.messages import kind_of
from hookscope.chats.tools import marked_as_error, tool_result
from hookscope.core.values import as_list

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool", "chat": None}


def is_message(given: Mapping[str, Any]) -> bool:
    fields = _unwrapped(given)
    return _kind(fields) in _ROLES and "content" in fields and (_kind(fields) == "chat" or not role_of(given))


def as_message(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = _unwrapped(given)
    role, more = _ROLES[_kind(fields)] or fields.get("role"), fields.get("additional_kwargs") or {}
    if role == "tool":
        result = tool_result(fields.get("tool_call_id"), list(map(_part, as_list(fields["content"]))))
        return marked_as_error(result) if fields.get("status") == "error" else result
    calls = [*as_list(fields.get("tool_calls")), *as_list(fields.get("invalid_tool_calls"))]
    calls = [{name: call.get(name) for name in ("id", "name", "args")} for call in calls]
    content, ids = fields["content"], {call.get("id") for call in calls}
    if isinstance(content, list):  # which repeats the calls in the provider's own shape
        content = [_part(part) for part in content if not _is_among(part, ids)]
    thought = more.get("reasoning_content") or more.get("reasoning")
    if isinstance(thought, Mapping):
        content, thought = [{**thought, "type": "reasoning"}, *as_list(content)], None
    return {
        "role": role,
        "content": on_own_lines(content),
        "reasoning_content": thought or fields.get("reasoning_content"),
        "reasoning_details": more.get("reasoning_details"),
        "observation": more.get("tool_outputs"),
        "refusal": more.get("refusal"),
        "tool_calls": calls or more.get("tool_calls") or more.get("function_call"),
    }


def _is_among(part: Any, ids: set[Any]) -> bool:
    is_call = kind_of(part) in ("tool_use", "tool_call", "invalid_tool_call", "function_call")
    return is_call and (part.get("call_id") or part.get("id")) in ids


def _part(part: Any) -> Any:
    if kind_of(part) == "text":
        return {name: value for name, value in part.items() if name != "id"}
    if kind_of(part) == "reasoning_content":  # as Bedrock has it
        return {**part.get("reasoning_content", {}), "type": "reasoning"}
    if kind_of(part) == "web_search_call":
        return {"type": "server_tool_call", "id": part.get("id"), "name": "web_search", "args": part.get("action")}
    if kind_of(part) == "text-plain" and part.get("text"):
        source = {"type": "text", "data": part["text"]}
        return {"type": "document", "title": part.get("title"), "context": part.get("context"), "source": source}
    return part


def _unwrapped(given: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = given.get("kwargs") if given.get("type") == "constructor" else given.get("data")
    return {"type": given.get("type"), **inner} if isinstance(inner, Mapping) else given


def _kind(fields: Mapping[str, Any]) -> str:
    """The type of a streamed message is its class's name, such as AIMessageChunk."""
    return kind_of(fields).removesuffix("MessageChunk").lower()
