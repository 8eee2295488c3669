"""Read messages and tools as OpenAI, Anthropic, OpenTelemetry and ShareGPT write them, for a chat template.

Nothing that a model was given is dropped. What is no text, such as an image, is refused.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hookscope.core.errors import first_line, listing
from hookscope.core.values import as_list, parsed, plain

Message = dict[str, Any]  # has `role`, and `content` as text; a tool call's `arguments` are a dict
Messages = list[Message]

IMAGE_MARK = "\U000f0001image\U000f0001"  # stands in a message's text for an image
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "function_call")}
_ROLES |= {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response"), "tool")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text", "compaction")
_DOCUMENT_PARTS = ("document", "search_result")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
_MEDIA = ("image", "audio", "video", "file", "document", "screenshot", "blob")
_PAYLOADS = ("source", "url", "uri", "data", "content", "image_url", "file_id", "file_data", "file_url")
# Fields that instruct a server or keep its books. No model sees them.
_SERVER_FIELDS = ("cache_control", "defer_loading", "allowed_callers", "eager_input_streaming")
_TEXT_NOTES = ("annotations", "citations", "logprobs", "meta", "_meta")
_ITEM_FIELDS = ("type", "id", "call_id", "status", "name", "caller", "fingerprint", "container_id")
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")


class Malformed(Exception):
    """Its message follows the words "message 3"."""


def add_message(messages: Messages, given: Any) -> None:
    """One that is given may become several, or join the one before it."""
    given = plain(given)
    if not isinstance(given, Mapping):
        raise Malformed(f"is {given!r:.60}. Give an object with 'role' and 'content'.")
    is_item = "type" in given and not given.get("role") and not given.get("from")
    for message in _from_item(given) if is_item else _from_message(given):
        before = messages[-1] if messages else {}
        if before.get("role") == message["role"] == "assistant" and _is_one_turn(before, message, is_item):
            messages[-1] = joined(before, message)
        else:
            messages.append(message)


def _is_one_turn(before: Message, message: Message, is_item: bool) -> bool:
    """The Responses API has an item each for a turn's thought, its text and its calls."""
    only_thinks = "reasoning_content" in before and not before["content"] and "tool_calls" not in before
    return only_thinks or (is_item and ("tool_calls" in message or "tool_calls" in before))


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


def _from_item(item: Mapping[str, Any]) -> Iterator[Message]:
    """An item of OpenAI's Responses API that is no message. A call of a built-in tool holds its own result."""
    item = {name: plain(value) for name, value in item.items() if value is not None}
    kind, id = str(item.get("type")), item.get("call_id") or item.get("id")
    if kind == "reasoning":
        yield {"role": "assistant", "content": "", "reasoning_content": _thought(item)}
    elif kind.endswith("_output"):
        yield _result(id, item.get("output", _without(item, _ITEM_FIELDS) or ""))
    elif (kind.endswith("_call") or kind == "program") and not kind.startswith("image"):
        arguments = item.get("arguments", _without(item, _ITEM_FIELDS + _RESULT_FIELDS))
        call = {"id": id, "name": item.get("name", kind.removesuffix("_call")), "arguments": arguments}
        yield {"role": "assistant", "content": "", "tool_calls": [_call(call)]}
        if results := {name: item[name] for name in _RESULT_FIELDS if name in item}:
            yield _result(id, next(iter(results.values())) if len(results) == 1 else results)
    elif kind in ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"):
        yield _result(id, _without(item, ("id",)))
    else:
        raise Malformed(
            f"has no 'role', and is an item of the type {kind!r:.40}, whose text is not in the log. Put the messages "
            "that it stands for in its place, or remove it."
        )


def _from_message(given: Mapping[str, Any]) -> Iterator[Message]:
    """Anthropic and OpenTelemetry put tools' results among a message's parts. Each becomes a message, in its place."""
    if len(given) == 2 and type(given.get("content")) is str and given.get("role") in ("system", "user", "assistant"):
        yield {"role": given["role"], "content": given["content"]}  # as most are, which saves a tenth of the encoding
        return
    fields = {name: plain(value) for name, value in _without(given, _SERVER_FIELDS).items()}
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
        yield _result(None, content) | fields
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
        if _kind(part).endswith(("tool_use", "tool_call")):
            calls.append(part)
        elif _kind(part) in _THOUGHT_PARTS:
            more["reasoning_content"] = paragraphs(more.get("reasoning_content"), _thought(part))
        else:
            texts.append(part)
    called = {"tool_calls": list(map(_call, calls))} if calls else {}
    return {"role": role, "content": text_of_parts(texts)} | called | more


def _thought(part: Mapping[str, Any]) -> str:
    """Its own text, or else its summary. An encrypted one has neither."""
    given = next((part[name] for name in ("thinking", "content", "text", "summary") if part.get(name)), None)
    return text_of_parts(given, "\n\n")


def _is_result(part: Any) -> bool:
    return _kind(part).endswith(("tool_result", "tool_call_response"))


def _result_of_part(part: Mapping[str, Any]) -> Message:
    names = ("content", "response", "result", "server_tool_call_response")
    result = _result(part.get("tool_use_id") or part.get("id"), next((part[n] for n in names if n in part), None))
    if part.get("is_error") and not result["content"].lower().startswith("error"):
        result["content"] = f"Error: {result['content']}"
    return result


def _result(id: Any, content: Any) -> Message:
    """Texts go on lines of their own. Anything else is what the tool returned, and becomes JSON."""
    parts = as_list(content)
    if all(map(_is_part, parts)):
        text = text_of_parts(parts, "\n")
    else:
        text = json.dumps(_readable(content), ensure_ascii=False, default=str)
    return {"role": "tool", "content": text} | ({"tool_call_id": id} if id else {})


def _readable(value: Any) -> Any:
    """A tool's result without what a server has encrypted. Media in it are refused."""
    value = plain(value)
    if isinstance(value, list | tuple):
        return list(map(_readable, value))
    if isinstance(value, Mapping):
        if _kind(value) in ("image", "input_image", "image_url", "input_file", "base64"):
            raise _no_text(value)
        return {key: _readable(inner) for key, inner in value.items() if key != "encrypted_content"}
    return value


def _is_part(value: Any) -> bool:
    kind = _kind(value)
    if kind in _TEXT_PARTS:
        return isinstance(value.get("text"), str) and set(value) <= {"type", "text", *_SERVER_FIELDS, *_TEXT_NOTES}
    is_media = not set(kind.split("_")).isdisjoint(_MEDIA) and not value.keys().isdisjoint((kind, *_PAYLOADS))
    return isinstance(value, str) or kind in _DOCUMENT_PARTS or is_media


def text_of_parts(content: Any, between: str = "") -> str:
    """A message's parts are joined with nothing between them, as templates do. A document is a paragraph."""
    text, after_document = "", False
    for part in as_list(content):
        is_document = _kind(part) in _DOCUMENT_PARTS
        if own := _document(part) if is_document else _text(part):
            text += ("\n\n" if is_document or after_document else between) * bool(text) + own
            after_document = is_document
    return text


def _text(part: Any) -> str:
    if isinstance(part, Mapping):
        if part.get("type") not in _TEXT_PARTS:
            raise _no_text(part)
        part = next((part[name] for name in ("text", "refusal", "content") if part.get(name) is not None), part)
    if not isinstance(part, str):
        raise Malformed(f"has the content {part!r:.60}. Give text (in JSON, within quotes), or parts with 'text'.")
    return part


def _document(part: Mapping[str, Any]) -> str:
    """Its title, where it is from and its text, each on a line. A search result's source is an address."""
    source = plain(part.get("source"))
    if part["type"] == "search_result":
        origin, body = source, part.get("content")
    elif _kind(source) in ("text", "content"):
        origin, body = part.get("context"), source.get("data", source.get("content"))
    else:
        raise _no_text(part)
    return "\n".join(str(line) for line in (part.get("title"), origin, text_of_parts(body, "\n")) if line)


def _no_text(part: Mapping[str, Any]) -> Malformed:
    return Malformed(
        f"has a part of the type {part['type']!r:.40}, and hookscope takes only text and tool calls. Remove the part, "
        "or put a description in its place."
    )


def _call(call: Any) -> dict[str, Any]:
    function = plain(call.get("function") or call.get("custom") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Malformed(f"has the tool call {call!r:.60}. Give an object with the function's 'name' and 'arguments'.")
    names = ("arguments", "input", "args", "parameters", "server_tool_call")
    given: Any = next((function[name] for name in names if function.get(name)), {})
    arguments = {"input": given} if call.get("custom") else parsed(given)
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools_of(given: Any) -> list[Any]:
    """In the shape of OpenAI's chat API. A Python function becomes its schema."""
    tools = []
    for tool in as_list(parsed(given) or None if isinstance(given, str) else given):
        tool = _schema_of(tool) if callable(tool) else tool
        if not isinstance(tool, Mapping):
            raise Malformed(f"has {tool!r:.60}. Give a list of the tools' JSON schemas, or rename the column.")
        tool = _without(tool, _SERVER_FIELDS)
        if "function" in tool:
            tools.append(tool | {"function": _without(plain(tool["function"]), _SERVER_FIELDS)})
            continue
        function = {
            "parameters" if key == "input_schema" else key: one for key, one in tool.get("custom", tool).items()
        }
        kind = function.pop("type", "tool")
        tools.append({"type": "function", "function": function if "name" in function else {"name": kind} | function})
    return tools


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has a kind for each thing that a docstring may lack
        raise Malformed(f"has a function that gives no schema ({first_line(error)}).") from error


def _kind(part: Any) -> str:
    return str(part.get("type") or "") if isinstance(part, Mapping) else ""


def _without(fields: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Also without the empty ones, which the APIs' clients write as null."""
    if not isinstance(fields, Mapping):
        raise Malformed(f"has {fields!r:.60}. Give an object there.")
    return {name: value for name, value in fields.items() if name not in names and plain(value) is not None}
