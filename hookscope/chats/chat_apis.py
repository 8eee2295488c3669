"""Read a message as OpenAI's chat API, Anthropic, OpenTelemetry and ShareGPT write it."""

from collections.abc import Iterator, Mapping
from typing import Any

from hookscope.chats.content_parts import text_of_parts, thought_of
from hookscope.chats.messages import SERVER_FIELDS, Malformed, Message, kind_of, paragraphs, without_fields
from hookscope.chats.tools import tool_call, tool_result
from hookscope.core.errors import listing
from hookscope.core.values import as_list, parsed, plain

_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "function_call")}
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")


def from_message(given: Mapping[str, Any]) -> Iterator[Message]:
    """Anthropic and OpenTelemetry put tools' results among a message's parts. Each becomes a message, in its place."""
    if len(given) == 2 and type(given.get("content")) is str and given.get("role") in ("system", "user", "assistant"):
        yield {"role": given["role"], "content": given["content"]}  # as most are, which saves a tenth of the encoding
        return
    fields = {name: plain(value) for name, value in without_fields(given, SERVER_FIELDS).items()}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str) or not role.strip():
        raise Malformed(f"has no 'role' (or 'from'). It has {listing(given)}. Say who speaks.")
    role = _ROLES.get(role.strip().lower(), role)
    content = fields.pop(next((name for name in ("content", "parts") if name in fields), "value"), None)
    calls = [call for name in ("tool_calls", "function_call") for call in as_list(parsed(fields.pop(name, 0) or None))]
    if role == "function_call":
        role, content, calls = "assistant", None, as_list(parsed(content))
    parts = as_list(content) + [{"type": "image"}] * bool(fields.pop("images", None))
    for name in ("refusal", "audio"):
        if value := fields.pop(name, None):
            spoken = value if name == "refusal" else isinstance(value, Mapping) and value.get("transcript")
            parts.append("\n\n" * any(parts) + spoken if isinstance(spoken, str) else {"type": name})
    for name in ("thinking", "reasoning"):
        if isinstance(fields.get(name), str):
            fields.setdefault("reasoning_content", fields.pop(name))
    if content is None and not parts and not calls and not (role in ("assistant", "tool") and "content" in given):
        raise Malformed(f"has no 'content' (or 'value'). It has {listing(fields)} beside its role. Fill it in.")
    if role == "tool" and not any(map(_is_result, parts)):
        yield tool_result(None, content) | fields
        return

    stretch: list[Any] = []
    for part in parts:
        if _is_result(part):
            yield from [_message(role, stretch, [], fields)] if stretch else []
            yield _result_of_part(part)
            stretch = []
        else:
            stretch.append(part)
    if stretch or calls or not parts:
        yield _message(role, stretch, calls, fields)


def _message(role: str, parts: list[Any], calls: list[Any], fields: Message) -> Message:
    texts, calls, more = [], list(calls), dict(fields)
    for part in parts:
        if kind_of(part).endswith(("tool_use", "tool_call")):
            calls.append(part)
        elif kind_of(part) in _THOUGHT_PARTS:
            more["reasoning_content"] = paragraphs(more.get("reasoning_content"), thought_of(part))
        else:
            texts.append(part)
    called = {"tool_calls": list(map(tool_call, calls))} if calls else {}
    return {"role": role, "content": text_of_parts(texts)} | called | more


def _is_result(part: Any) -> bool:
    return kind_of(part).endswith(("tool_result", "tool_call_response"))


def _result_of_part(part: Mapping[str, Any]) -> Message:
    names = ("content", "response", "result", "server_tool_call_response")
    result = tool_result(part.get("tool_use_id") or part.get("id"), next((part[n] for n in names if n in part), None))
    if part.get("is_error") and not result["content"].lower().startswith("error"):
        result["content"] = f"Error: {result['content']}"
    return result
