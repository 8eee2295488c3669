"""Read Gemini's `contents`, with the API's spelling of names or with that of its Python client.

A model saw a request's system instruction and function declarations, and each part's text, call, response, code and
code's result. Signatures, the parts' metadata and all settings only keep books.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hookscope.chats.chat_apis import role_of
from hookscope.chats.messages import Malformed, refuse_unread_text
from hookscope.core.values import as_list, parsed, plain

COLUMN = "contents"
_MEDIA = ("inline_data", "file_data")
_SEEN = {"text", "function_call", "function_response", "executable_code", "code_execution_result", "tool_call"}
_SEEN |= {"tool_response", *_MEDIA}
_BOOKS = ("thought_signature", "part_metadata", "media_resolution")


def is_log(row: Mapping[str, Any]) -> bool:
    """Whether a row is a request. Many data sets have a column `contents` too."""
    contents = as_list(parsed(row.get(COLUMN)))
    return any(isinstance(one, Mapping) and "parts" in one for one in contents)


def as_chat(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give a request's messages, system message and tools. A logged response adds its first candidate."""
    fields = _fields(row.get("config")) | _fields(row)
    if fields.get("cached_content"):
        raise Malformed("has 'cachedContent', which stands for messages on a server. Put those in its place.")
    contents = [
        {"role": "user", "content": one} if isinstance(one, str) else one for one in as_list(parsed(row[COLUMN]))
    ]
    system = plain(parsed(fields.get("system_instruction")))
    parts = as_list(system["parts"] if isinstance(system, Mapping) and "parts" in system else system)
    replies = [_fields(one).get("content") for one in as_list(fields.get("candidates"))[:1]]
    return {
        "messages": [*contents, *filter(None, replies)],
        "system": [part for given in parts for part in _parts(given)] or fields.get("system"),
        "tools": [schema for tool in as_list(parsed(fields.get("tools"))) for schema in _schemas(tool)],
    }


def is_message(given: Mapping[str, Any]) -> bool:
    """OpenTelemetry's messages have `parts` too, but those have a type."""
    parts = as_list(given.get("parts")) if "parts" in given else []
    return bool(parts) and all(
        isinstance(part, Mapping) and not (part.get("type") or "content" in part) for part in parts
    )


def as_message(given: Mapping[str, Any]) -> dict[str, Any]:
    parts = [part for one in as_list(given["parts"]) for part in _parts(one)]
    return {**given, "parts": parts} | ({} if role_of(given) else {"role": "user"})


def _parts(given: Any) -> Iterator[dict[str, Any]]:
    part = {"text": given} if isinstance(given, str) else _fields(given)
    if not any(part.get(name) for name in _SEEN):
        refuse_unread_text(part, _BOOKS)
    if media := next((name for name in _MEDIA if name in part), None):
        yield {"type": media}
    if "text" in part:
        yield {"type": "thinking" if part.get("thought") else "text", "text": part["text"]}
    if call := _fields(part.get("function_call") or part.get("tool_call")):
        name = call.get("name") or _word(call.get("tool_type"))
        yield {"type": "tool_use", "id": call.get("id"), "name": name, "input": call.get("args")}
    if result := _fields(part.get("function_response") or part.get("tool_response")):
        if result.get("parts"):
            raise Malformed("has a function's response with media in its 'parts'. Remove those.")
        yield {"type": "tool_result", "id": result.get("id"), "content": result.get("response")}
    if code := _fields(part.get("executable_code")):
        yield {"type": "tool_use", "id": code.get("id"), "name": "code_execution", "input": {"code": code.get("code")}}
    if run := _fields(part.get("code_execution_result")):
        failed = _word(run.get("outcome")) in ("OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
        yield {"type": "tool_result", "id": run.get("id"), "content": run.get("output"), "is_error": failed}


def _schemas(tool: Any) -> list[Any]:
    """A tool declares functions, or turns on some of the server's own."""
    fields = _fields(tool)
    if callable(tool) or fields.keys() & {"name", "function"}:
        return [tool]
    declared = map(_fields, as_list(fields.pop("function_declarations", None)))
    schemas = [{name.removesuffix("_json_schema"): _filled(value) for name, value in one.items()} for one in declared]
    return [*schemas, *({"name": name} for name in fields)]


def _filled(schema: Any) -> Any:
    """Drop the empty fields that the client writes into every level of a schema."""
    if isinstance(schema, Mapping):
        return {name: _filled(inner) for name, inner in schema.items() if inner is not None}
    return list(map(_filled, schema)) if isinstance(schema, list) else getattr(schema, "value", schema)


def _word(value: Any) -> str:
    return str(getattr(value, "value", value))


def _fields(value: Any) -> dict[str, Any]:
    """Give an object's fields that are set, with functionCall spelt as function_call."""
    value = plain(value)
    items = value.items() if isinstance(value, Mapping) else ()
    return {
        re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", str(name)): inner
        for name, inner in items
        if plain(inner) is not None
    }
