"""Logs that the formats' own packages write: all that a model saw is in the tokens, and nothing that keeps books."""

import itertools
import json
import random

import pytest
from support import rows_of, said, tiny, with_template, write_lines

import hookscope
from hookscope import HookscopeError

ALL = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function|tojson }}{% endfor %}{% endfor %}"
)
MODEL = tiny(max_position_embeddings=8192)
SCHEMA = {"type": "object", "properties": {}}


def text_of(data, template=ALL, **options):
    tokenizer = with_template(template)
    acts = hookscope.extract(
        MODEL, data, tokenizer=tokenizer, generation_prompt=False, tokens="all", layers=0, **options
    )
    return [tokenizer.decode(ids) for ids in acts.token_ids.split(acts.offsets.diff().tolist())]


class Markers:
    """Gives a new word for each field, and remembers those that a model saw."""

    def __init__(self, seed):
        self.rng, self._numbers, self.all_seen = random.Random(seed), itertools.count(), []

    def seen(self):
        self.all_seen.append(f"seen{next(self._numbers)}x")
        return self.all_seen[-1]

    def book(self):
        return f"book{next(self._numbers)}x"

    def turns(self, *makers):
        return [one for _ in range(self.rng.randint(3, 8)) for one in self.rng.choice(makers)()]


def inspect_messages(m):
    model, tool = pytest.importorskip("inspect_ai.model"), pytest.importorskip("inspect_ai.tool")

    def user():
        parts = [model.ContentText(text=m.seen(), internal=m.book()), model.ContentText(text=m.seen(), refusal=False)]
        return [model.ChatMessageUser(content=parts, metadata={"a": m.book()}, source=m.rng.choice([None, "input"]))]

    def step():
        parts = [model.ContentReasoning(reasoning=m.seen(), signature=m.book()), model.ContentText(text=m.seen())]
        call = tool.ToolCall("a", m.seen(), {m.seen(): m.seen()})
        said = model.ChatMessageAssistant(content=parts, tool_calls=[call], model=m.book())
        result = m.rng.choice(
            [lambda: {"content": m.seen()}, lambda: {"content": "", "error": tool.ToolCallError("unknown", m.seen())}]
        )
        return [said, model.ChatMessageTool(tool_call_id="a", **result())]

    def on_server():
        thought = model.ContentReasoning(reasoning=m.book(), summary=m.seen(), redacted=True)
        used = model.ContentToolUse(tool_type="web_search", id="b", name=m.seen(), arguments=m.seen(), result=m.seen())
        return [model.ChatMessageAssistant(content=[thought, used])]

    return [model.ChatMessageSystem(content=m.seen()), *m.turns(user, step, on_server)]


def langchain_messages(m):
    lc = pytest.importorskip("langchain_core.messages")

    def user():
        return [lc.HumanMessage([m.seen(), {"type": "text", "text": m.seen()}], id=m.book())]

    def step():
        call = {"name": m.seen(), "args": {m.seen(): m.seen()}, "id": "a"}
        again = {"type": "tool_use", "id": "a", "name": call["name"], "input": call["args"]}
        parts = [{"type": "reasoning", "reasoning": m.seen()}, {"type": "text", "text": m.seen()}, again]
        result = lc.ToolMessage(
            m.seen(), tool_call_id="a", artifact=m.book(), status=m.rng.choice(["success", "error"])
        )
        return [lc.AIMessage(parts, tool_calls=[call], response_metadata={"a": m.book()}), result]

    def broken():
        call = {"name": m.seen(), "args": m.seen(), "id": "c", "error": m.book()}
        return [lc.AIMessage(m.seen(), invalid_tool_calls=[call], additional_kwargs={"reasoning_content": m.seen()})]

    return [lc.SystemMessage(m.seen()), *m.turns(user, step, broken, lambda: [lc.AIMessageChunk(m.seen())])]


def gemini_request(m):
    g = pytest.importorskip("google.genai.types")

    def step():
        call = g.Part(
            function_call=g.FunctionCall(name=m.seen(), args={m.seen(): m.seen()}), thought_signature=b"book0x"
        )
        result = g.Part.from_function_response(name="f", response={"output": m.seen()})
        return [g.ModelContent([g.Part(text=m.seen(), thought=True), call]), g.UserContent([result])]

    def code():
        written = g.Part.from_executable_code(code=m.seen(), language="PYTHON")
        return [g.ModelContent([written, g.Part.from_code_execution_result(outcome="OUTCOME_OK", output=m.seen())])]

    declared = g.FunctionDeclaration(name=m.seen(), description=m.seen(), parameters=g.Schema(description=m.seen()))
    return {
        "systemInstruction": g.Content(parts=[g.Part(text=m.seen())]),
        "tools": [g.Tool(function_declarations=[declared])],
        "contents": m.turns(lambda: [g.UserContent(m.seen())], step, code),
    }


def atif_trajectory(m):
    def step():
        call = {"tool_call_id": "a", "function_name": m.seen(), "arguments": {"x": m.seen()}, "extra": {"a": m.book()}}
        results = [{"source_call_id": "a", "content": m.seen()}, {"content": [{"type": "text", "text": m.seen()}]}]
        said = {"source": "agent", "message": m.seen(), "reasoning_content": m.seen(), "model_name": m.book()}
        return [said | {"tool_calls": [call], "observation": {"results": results}}]

    steps = m.turns(lambda: [{"source": m.rng.choice(["user", "system"]), "message": m.seen()}], step)
    tools = [{"type": "function", "function": {"name": m.seen(), "parameters": SCHEMA}}]
    return {
        "schema_version": "ATIF-v1.6",
        "agent": {"name": m.book(), "version": "1", "tool_definitions": tools},
        "steps": [{"step_id": n, "timestamp": "2026-01-01T00:00:00Z"} | one for n, one in enumerate(steps, 1)],
        "notes": m.book(),
    }


def dumped(value, **how):
    return json.loads(json.dumps(value, default=lambda one: one.model_dump(mode="json", **how)))


LOGS = {
    "Inspect's objects": inspect_messages,
    "Inspect's dump": lambda m: dumped(inspect_messages(m), exclude_none=True),
    "LangChain's objects": langchain_messages,
    "LangChain's dumpd": lambda m: pytest.importorskip("langchain_core.load").dumpd(langchain_messages(m)),
    "LangChain's dicts": lambda m: pytest.importorskip("langchain_core.messages").messages_to_dict(
        langchain_messages(m)
    ),
    "Gemini's objects": gemini_request,
    "Gemini's API": lambda m: dumped(gemini_request(m), by_alias=True, exclude_none=True),
    "Gemini's dump": lambda m: dumped(gemini_request(m)),
    "ATIF": atif_trajectory,
}


@pytest.mark.parametrize("format", LOGS)
def test_each_field_that_a_model_saw_is_in_the_tokens_once(format, tmp_path):
    for seed in range(8):
        log = LOGS[format](markers := Markers(seed))
        (text,) = text_of([log])
        assert [word for word in markers.all_seen if text.count(word) != 1] == [] and "book" not in text
        if "objects" not in format:
            (tmp_path / "log.json").write_text(json.dumps(log, indent=1))
            row = log if isinstance(log, dict) else {"messages": log}
            assert text_of(tmp_path / "log.json") == text_of(write_lines(tmp_path / "log.jsonl", [row])) == [text]


CALL = '{"name": "tide", "arguments": {"at": 6}}'
ERROR = {"message": "Shut."}


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (said("assistant", [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "So."}]), "(Hm.)So."),
        (said("assistant", "So.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]), "(Hm.)So."),
        (
            said("assistant", "So.", reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]),
            "(Hm.)So.",
        ),
        (said("assistant", "", tool_calls=[{"function": "tide", "args": {"at": 6}}]), CALL),
        (said("assistant", "So.", observation="6:10"), "So.[tool]6:10"),
        ({"role": "assistant"}, ""),
        (said("assistant", "So.", reasoning_details="Hm."), "(Hm.)So."),
        (said("assistant", "So.", id="a", source="generate", reasoning_content="Hm."), "(Hm.)So."),
        ({"from": "gpt", "type": "ai", "content": "So.", "reasoning_content": "Hm."}, "(Hm.)So."),
        ({"from": "gpt", "parts": [{"text": "So."}]}, "So."),
        ({"role": "assistant", "parts": [{"content": "So."}]}, "So."),
        ({"type": "ai", "content": [{"type": "reasoning_content", "reasoning_content": {"text": "Hm."}}]}, "(Hm.)"),
        (said("assistant", "", tool_calls=[json.loads(CALL) | {"result": "6:10"}]), f"{CALL}[tool]6:10"),
        ({"role": "assistant", "parts": [{"type": "compaction"}, {"type": "text", "content": "So."}]}, "So."),
        ({"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "So."}]}, "(Hm.)So."),
        ({"type": "ai", "content": ["the", "asks"]}, "the\nasks"),
        (
            said("assistant", [{"type": "text", "text": text} for text in ("the", "asks")], id="a", source="generate"),
            "the\nasks",
        ),
        (
            {"type": "function_call", "namespace": "sea", "name": "tide", "arguments": {"at": 6}},
            CALL.replace("tide", "sea.tide"),
        ),
    ],
)
def test_an_assistants_message(message, text):
    assert text_of([[said("user", "Hi"), message]]) == [f"[user]Hi[assistant]{text}"]


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (said("tool", "", error=ERROR), "Error: Shut."),
        (said("tool", "6:10", error={"message": None}), "6:10"),
        (said("tool", "", error=["Shut."]), 'Error: ["Shut."]'),
        (said("tool", [{"type": "text", "text": "6:10", "source": None}]), "6:10"),
        ({"type": "tool", "content": [{"type": "text", "text": "6:10", "id": "lc_1"}]}, "6:10"),
        (said("tool", "6:10", error="Shut."), "6:10\n\nError: Shut."),
        (said("tool", [{"type": "text", "text": "6:10", "prompt_cache_breakpoint": {"mode": "explicit"}}]), "6:10"),
        ({"type": "tool", "content": "Shut.", "tool_call_id": "a", "status": "error"}, "Error: Shut."),
    ],
)
def test_a_tools_result(message, text):
    assert text_of([[said("user", "Hi"), message]]) == [f"[user]Hi[tool]{text}"]


@pytest.mark.parametrize("kind", ["text", "reasoning", "tool_use", "tool_result"])
def test_a_part_with_its_text_in_an_unknown_field_is_refused(kind):
    with pytest.raises(HookscopeError, match="with text in 'body'"):
        text_of([[said("assistant", [{"type": kind, "name": "tide", "body": {"a": "Lost."}}])]])


def test_a_messages_unknown_field_refuses_nothing_and_is_named(cli, saved, tmp_path):
    path = write_lines(tmp_path / "log.jsonl", [{"messages": [said("user", "Hi", timestamp="noon")]}])
    assert "'timestamp'" in cli("capture", path, "--model", saved, "--out", tmp_path / "run")


def test_a_chosen_conversation_keeps_what_stands_beside_it():
    body = {"messages": [said("user", "Hi")], "system": "Be brief.", "tools": [{"name": "tide"}]}
    assert text_of([{"body": body}], text_column="body.messages") == text_of([body])
    request = {"contents": [{"parts": [{"text": "Hi"}]}], "systemInstruction": {"parts": [{"text": "Be brief."}]}}
    for column in "request", "request.contents":
        assert text_of([{"request": request}], text_column=column) == ["[system]Be brief.[user]Hi"]


def test_replies_get_their_prompt_once():
    asked, yes = [said("user", "Hi")], [said("assistant", "Yes")]
    row = {"prompt": asked, "chosen": yes, "rejected": [*asked, said("assistant", "No")]}
    assert text_of([row], text_column=["chosen", "rejected"]) == ["[user]Hi[assistant]Yes", "[user]Hi[assistant]No"]
    assert text_of([row]) == ["[user]Hi"]


# As gpt-oss's: beside a call it takes a thought or a text, and shows that until an answer follows.
ONE_CHANNEL = (
    "{% for m in messages %}{% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('Both') }}"
    "{% elif not messages[loop.index:]|selectattr('role', '==', 'assistant')|rejectattr('tool_calls')|list %}"
    "({{ m.content or m.thinking }}){% endif %}{{ m.tool_calls[0].function.arguments|tojson }}"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("content", ["Wait.", ""])
@pytest.mark.parametrize("earlier_turns", [0, 1])
def test_a_thought_beside_a_call_is_seen_where_the_template_has_one_channel(content, earlier_turns):
    def turn(thought):
        step = said("assistant", content, thinking=thought, tool_calls=[json.loads(CALL)])
        return [said("user", "Hi"), step, said("tool", "6:10")]

    chat = [*turn("Old."), said("assistant", "At six.")] * earlier_turns + turn("Hm.")
    (text,) = text_of([chat], ONE_CHANNEL)
    assert "Hm." in text and (not content or text.count(content) == 1 + earlier_turns)


@pytest.mark.parametrize("written", ["arguments|string", "arguments|dictsort|string", "arguments|tojson"])
def test_arguments_and_their_names_are_found_however_they_are_written(written):
    tokenizer = with_template(ALL.replace("call.function|tojson", f"call.function.{written}"))
    chat = [
        said("user", "Hi"),
        said("assistant", "", tool_calls=[{"name": "f", "args": {"to": ["two\nlines"], "at": 6}}]),
    ]
    (row,) = rows_of(tokenizer, [chat], tokens="call")
    assert sorted(tokenizer.decode(row.ids[slice(*tokens)]) for role, tokens, _ in row.roles if role == "call") == [
        "at",
        "to",
        "two\\nlines",
    ]


@pytest.mark.parametrize("format", ["eval", "json"])
def test_a_log_of_inspects_mock_model(format, model, tmp_path, monkeypatch):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, system_message, use_tools
    from inspect_ai.tool import tool

    @tool
    def tide():
        async def execute(port: str):
            """High water.

            Args:
                port: Where.
            """
            return f"At {port}, 6:10. " * 20  # which is long enough to become an attachment

        return execute

    def reply(messages, *_):
        asks = messages[-1].role == "user"
        made = (
            ModelOutput.for_tool_call("m", "tide", {"port": "Oban"}) if asks else ModelOutput.from_content("m", "Six.")
        )
        made.usage = ModelUsage()  # or Inspect would download a tokenizer to count
        return made

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    samples = [Sample(f"When {n}?", target="Six", id=n, metadata={"odd": n % 2}) for n in (10, 9)]
    task = inspect_ai.Task(
        samples, solver=[system_message("Be brief."), use_tools(tide()), generate()], scorer=includes()
    )
    how = {"log_dir": str(tmp_path / "logs"), "log_format": format, "display": "none", "epochs": 2}
    (log,) = inspect_ai.eval(task, get_model("mockllm/model", custom_outputs=reply), **how)
    assert log.status == "success"
    (path,) = (tmp_path / "logs").glob(f"*.{format}")
    text = text_of(path)[0]
    assert "High water." in text and "[system]Be brief.[user]When 9?[assistant]" in text
    assert text.endswith('{"port": "Oban"}}[tool]' + "At Oban, 6:10. " * 20 + "[assistant]Six.")
    rows = hookscope.extract(model, path, tokenizer=with_template(ALL), layers=0).frame()
    assert list(zip(rows.id, rows.epoch)) == [(9, 1), (10, 1), (9, 2), (10, 2)]
    assert (rows.metadata[0], rows.scores[0]) == ({"odd": 1}, {"includes": "C"})
    if format == "eval":
        (path.parent / "logs.json").write_text("{}")
        assert text_of(path.parent)[0] == text and set(rows.log) == {path.name}
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(HookscopeError, match="Inspect cannot read"):
        text_of(path)
