"""Read a trajectory in Harbor's Agent Trajectory Interchange Format.

A model saw the agent's tool definitions, and each step's message, thought, calls and observation. Times, metrics,
notes and every `extra` only keep books. A subagent's trajectory is another conversation, and no part of this one.
"""

from collections.abc import Mapping
from typing import Any

from hookscope.chats.content_parts import on_own_lines
from hookscope.core.values import as_list, parsed, plain

COLUMN = "steps"
_ROLES = {"system": "system", "user": "user", "agent": "assistant"}


def is_log(row: Mapping[str, Any]) -> bool:
    steps = as_list(parsed(row.get(COLUMN)))
    return bool(steps) and all(isinstance(step, Mapping) and is_message(step) for step in steps)


def as_chat(row: Mapping[str, Any]) -> dict[str, Any]:
    agent = plain(parsed(row.get("agent")))
    tools = agent.get("tool_definitions") if isinstance(agent, Mapping) else None
    return {"messages": as_list(parsed(row[COLUMN])), "tools": tools}


def is_message(given: Mapping[str, Any]) -> bool:
    return "step_id" in given and str(given.get("source")) in _ROLES and not given.get("role")


def as_message(step: Mapping[str, Any]) -> dict[str, Any]:
    calls = [
        {"id": call.get("tool_call_id"), "name": call.get("function_name"), "arguments": call.get("arguments")}
        for call in as_list(step.get("tool_calls"))
    ]
    results = [{"content": None, **result} for result in as_list((step.get("observation") or {}).get("results"))]
    return {
        "role": _ROLES[step["source"]],
        "content": on_own_lines(step.get("message") or ""),
        "reasoning_content": step.get("reasoning_content"),
        "tool_calls": calls,
        "observation": {"results": results},
    }
