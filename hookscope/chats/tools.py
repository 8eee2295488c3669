"""Read tools' schemas, their calls and their results, in the shape of OpenAI's chat API."""

import json
from collections.abc import Mapping
from typing import Any

from hookscope.chats.content_parts import is_part, no_text, text_of_parts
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
from hookscope.core.errors import first_line
from hookscope.core.values import as_list, parsed, plain

_ARGUMENTS = ("arguments", "input", "args", "parameters", "server_tool_call")


def tool_result(id: Any, content: Any) -> Message:
    """Texts go on lines of their own. Anything else is what the tool returned, and becomes JSON."""
    parts = as_list(content)
    if all(map(is_part, parts)):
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
        if kind_of(value) in ("image", "input_image", "image_url", "input_file", "base64"):
            raise no_text(value)
        return {key: _readable(inner) for key, inner in value.items() if key != "encrypted_content"}
    return value


def tool_call(call: Any) -> dict[str, Any]:
    if isinstance(call, Mapping) and isinstance(call.get("function"), str):
        call = {**call, "name": call["function"], "function": None}
    function = plain(call.get("function") or call.get("custom") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Malformed(f"has the tool call {call!r:.60}. Give an object with the function's 'name' and 'arguments'.")
    given: Any = next((function[name] for name in _ARGUMENTS if function.get(name)), {})
    if all(function.get(name) is None for name in _ARGUMENTS):
        refuse_unread_text(function, ("namespace", "result", "error", "view"))
    arguments = {"input": given} if call.get("custom") else parsed(given)
    name = ".".join(filter(None, (function.get("namespace"), function["name"])))
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def with_error(result: Message, error: Any) -> Message:
    """Add a tool's error, a text or an object with a `message`, to its result."""
    if not holds_text(error := plain(error)):
        return result
    error = error.get("message") or error if isinstance(error, Mapping) else error
    error = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False, default=str)
    if error in result["content"]:
        return result
    return result | {"content": paragraphs(result["content"], f"Error: {error}")}


def marked_as_error(result: Message) -> Message:
    """Say in a result's text that it is an error, unless it does so already."""
    says_so = result["content"].lower().startswith("error")
    return result if says_so else result | {"content": f"Error: {result['content']}"}


def tools_of(given: Any) -> list[Any]:
    """In the shape of OpenAI's chat API. A Python function becomes its schema."""
    tools = []
    for tool in as_list(parsed(given) or None if isinstance(given, str) else given):
        tool = _schema_of(tool) if callable(tool) else tool
        if not isinstance(tool, Mapping):
            raise Malformed(f"has {tool!r:.60}. Give a list of the tools' JSON schemas, or rename the column.")
        tool = without_fields(tool, SERVER_FIELDS)
        if "function" in tool:
            tools.append(tool | {"function": without_fields(plain(tool["function"]), SERVER_FIELDS)})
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
