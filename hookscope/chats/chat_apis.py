"""Read a message as OpenAI's chat API, Anthropic, OpenTelemetry and ShareGPT write it."""

from collections.abc import Iterator, Mapping
from typing import Any

from hookscope.chats.content_parts import text_of_parts, thought_of
from hookscope.chats.messages import (
    SERVER_FIELDS,
    Malformed,
    Message,
    holds_text,
    kind_of,
    paragraphs,
    refuse_unread_text,
    without_fields,
)
from hookscope.chats.tools import marked_as_error, tool_call, tool_result, with_error
from hookscope.core.errors import listing
from hookscope.core.values import as_list, parsed, plain

_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "function_call")}
_ROLES |= {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response"), "tool")
# A message's fields that are read, or that are known to keep books.
KNOWN_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "id", "type", "status"}
KNOWN_FIELDS |= {"annotations", "finish_reason", "model", "phase", "stop_reason", "stop_sequence", "usage", "weight"}
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")


def role_of(given: Mapping[str, Any]) -> str | None:
    """Give the usual name of a message's role, or None if it has none."""
    role = plain(given.get("role")) or plain(given.get("from"))
    return _ROLES.get(role.strip().lower(), role) if isinstance(role, str) and role.strip() else None


def from_message(given: Mapping[str, Any]) -> Iterator[Message]:
    """Anthropic and OpenTelemetry put tools' results among a message's parts. Each becomes a message, in its place."""
    if len(given) == 2 and type(given.get("content")) is str and given.get("role") in ("system", "user", "assistant"):
        yield {"role": given["role"], "content": given["content"]}  # as most are, which saves a tenth of the encoding
        return
    fields = {name: plain(value) for name, value in without_fields(given, SERVER_FIELDS).items()}
    if (role := role_of(given)) is None:
        raise Malformed(f"has no 'role' (or 'from'). It has {listing(given)}. Say who speaks.")
    fields.pop("role" if fields.get("role") else "from")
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
    listed = as_list(parsed(fields.pop("reasoning_details", None)))  # which repeat any other thought
    details = paragraphs(*(thought_of(one) if isinstance(one, Mapping) else one for one in listed))
    if details and not fields.get("reasoning_content"):
        fields["reasoning_content"] = details
    observation = fields.pop("observation", None)
    is_empty = role in ("assistant", "tool") and ("content" in given or fields.keys() <= KNOWN_FIELDS | {"error"})
    if content is None and not parts and not calls and not is_empty:
        raise Malformed(f"has no 'content' (or 'value'). It has {listing(fields)} beside its role. Fill it in.")
    if role == "tool" and not any(map(_is_result, parts)):
        yield with_error(tool_result(None, content), fields.pop("error", None)) | fields
        return

    parts = [one for part in parts for one in (part, *(_own_result(part) if _is_call(part) else ()))]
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
    for call in calls:
        yield from map(_result_of_part, _own_result(call))
    if observation:
        results = observation.get("results") if isinstance(observation, Mapping) else None
        for result in as_list(results) if results is not None else [{"content": observation}]:
            result = result if isinstance(result, Mapping) and "content" in result else {"content": result}
            yield tool_result(result.get("source_call_id"), result["content"])


def _own_result(call: Any) -> list[Any]:
    """A call may hold its result. Give that as a part of its own, or nothing."""
    if not isinstance(call, Mapping) or (call.get("result") is None and not holds_text(call.get("error"))):
        return []
    text = with_error(tool_result(None, call.get("result")), call.get("error"))["content"]
    return [{"type": "tool_result", "id": call.get("id"), "content": text}]


def _is_call(part: Any) -> bool:
    return kind_of(part).endswith(("tool_use", "tool_call"))


def _message(role: str, parts: list[Any], calls: list[Any], fields: Message) -> Message:
    texts, calls, more = [], list(calls), dict(fields)
    for part in parts:
        if _is_call(part):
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
    names = ("content", "response", "result", "output", "server_tool_call_response")
    given = next((part[name] for name in names if name in part), None)
    result = tool_result(part.get("tool_use_id") or part.get("id") or part.get("tool_call_id"), given)
    result = with_error(result, part.get("error"))
    if not result["content"]:
        refuse_unread_text(part, ["tool_call_id"])
    return marked_as_error(result) if part.get("is_error") else result
