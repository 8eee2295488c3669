"""Read the messages and samples of Inspect (UK AI Security Institute), as its own classes dump them.

A model saw a message's content, its calls, a tool's error, and the tools of the events in which it wrote a message.
A message's id, source, model and metadata, and a call's view, only keep books.
"""

from collections.abc import Mapping
from typing import Any

from hookscope.chats.content_parts import on_own_lines
from hookscope.core.values import as_list

_BOOKS = ("id", "source", "metadata", "model", "function", "execution_id")
_SOURCES = ("input", "generate", "operator")


def is_message(given: Mapping[str, Any]) -> bool:
    is_dumped = given.keys() >= {"source", "metadata"} and given["source"] is None
    return given.keys() >= {"role", "content", "id"} and (given.get("source") in _SOURCES or is_dumped)


def as_message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if name not in _BOOKS and value is not None}
    if isinstance(given["content"], list):
        parts = [_without_books(part) for part in as_list(given["content"])]
        message["content"] = parts if given["role"] == "tool" else on_own_lines(parts)
    if given["role"] == "user":  # where it lists the calls whose images this message carries
        message.pop("tool_call_id", None)
    if isinstance(given.get("tool_calls"), list):
        message["tool_calls"] = list(map(_without_view, as_list(given["tool_calls"])))
    return message


def as_row(sample: Any, log: str) -> dict[str, Any]:
    """Turn an `EvalSample` of the named file into a row. One that failed before any message has only its input."""
    given = sample.messages or sample.input
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else as_list(given)
    ids, tools = {message.get("id") for message in messages}, {}
    for event in sample.events:
        if event.event == "model" and event.output.choices and event.output.message.id in ids:  # so not a scorer's
            for tool in event.tools:
                tools[tool.name] = tool.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
    return {
        "id": sample.id,
        "epoch": sample.epoch,
        "log": log,
        "messages": list(map(as_message, messages)),
        "tools": list(tools.values()) or None,
        "metadata": sample.metadata,
        "scores": {name: score.value for name, score in (sample.scores or {}).items()},
    }


def _without_view(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    return {name: value for name, value in call.items() if name not in ("view", "parse_error")}


def _without_books(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    if part.get("type") == "text" and "text" in part:
        return {"type": "text", "text": part["text"]}
    return {name: value for name, value in part.items() if name not in ("internal", "signature") and value is not None}
