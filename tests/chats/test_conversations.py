"""One conversation in every shape, and what a chat template makes of it."""

import json

import numpy as np
import pyarrow.parquet
import pytest
from support import (
    EXACT,
    alone,
    byte_tokenizer,
    logprobs_of,
    rows_of,
    said,
    states_of,
    with_template,
    worst,
    write_lines,
)

import hookscope
from hookscope import HookscopeError
from hookscope.text.chat_templates import has_template
from hookscope.text.decoding import token_labels

FULL = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function|tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SCHEMA = {"name": "tide", "description": "High water.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def call(arguments):
    return [{"id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


PLAIN = [
    said("system", "Be brief."),
    said("user", "High water?"),
    said("assistant", "", tool_calls=call({"port": "Oban"})),
    said("tool", "6:10", tool_call_id="a"),
    said("user", "So when?"),
]
SHAPES = {
    "OpenAI": {
        "messages": [
            said("developer", "Be brief."),
            said("user", parts("High ", "water?"), name=None),
            said("assistant", None, tool_calls=call('{"port":"Oban"}')),
            *PLAIN[3:],
        ],
        "tools": TOOLS,
    },
    "OpenAI's Responses": {
        "messages": [
            PLAIN[0],
            said("user", [{"type": "input_text", "text": "High water?"}]),
            {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"port": "Oban"}'},
            {"type": "function_call_output", "call_id": "a", "output": "6:10"},
            PLAIN[4],
        ],
        "tools": [{"type": "function", **SCHEMA}],
    },
    "OpenAI's older functions": {
        "messages": [
            *PLAIN[:2],
            said("assistant", None, function_call={"name": "tide", "arguments": '{"port":"Oban"}'}),
            said("function", "6:10", name="tide"),
            PLAIN[4],
        ],
        "functions": [SCHEMA],
    },
    "a request to OpenAI's Responses": {
        "instructions": "Be brief.",
        "input": [
            PLAIN[1],
            {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "xyz"},
            {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"port": "Oban"}'},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "6:10"}]},
            {"type": "message", **PLAIN[4]},
        ],
        "tools": [{"type": "function", **SCHEMA, "strict": None}],
        "text": {"verbosity": "low"},
    },
    "OpenTelemetry": {
        "gen_ai.system_instructions": '[{"type": "text", "content": "Be brief."}]',
        "gen_ai.input.messages": json.dumps(
            [
                {"role": "user", "parts": [{"type": "text", "content": "High water?"}]},
                {"role": "assistant", "parts": [{"type": "tool_call", "name": "tide", "arguments": {"port": "Oban"}}]},
                {"role": "tool", "parts": [{"type": "tool_call_response", "id": "a", "response": "6:10"}]},
                {"role": "user", "parts": [{"type": "text", "content": "So when?"}]},
            ]
        ),
        "gen_ai.tool.definitions": [{"type": "function", **SCHEMA}],
    },
    "Anthropic": {
        "system": parts("Be brief."),
        "messages": [
            PLAIN[1],
            said("assistant", [{"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}}]),
            said("user", [{"type": "tool_result", "tool_use_id": "a", "content": parts("6:10")}, *parts("So when?")]),
        ],
        "tools": [
            {
                "name": "tide",
                "description": "High water.",
                "input_schema": {"type": "object"},
                "cache_control": {"type": "ephemeral"},
            }
        ],
    },
    "ShareGPT": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "High water?"},
            {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'},
            {"from": "observation", "value": "6:10"},
            {"from": "human", "value": "So when?"},
        ],
        "tools": json.dumps([SCHEMA]),
    },
}


def ids_of(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)


@pytest.fixture
def capture(cli, saved, tmp_path):
    with_template(FULL).save_pretrained(tmp_path / "tokenizer")

    def run(path, *words, fails=False):
        words = *words, "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "run"
        printed = cli("capture", path, "--model", saved, *words, fails=fails)
        return printed if fails else hookscope.load(tmp_path / "run").tensor()

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same(model, capture, tmp_path, shape):
    tokenizer = with_template(FULL)
    ids = ids_of(tokenizer, PLAIN, TOOLS)
    score = hookscope.score(model, [SHAPES[shape]], [[9, 8]], tokenizer=tokenizer).per_token[0]
    assert score == pytest.approx(logprobs_of(model, ids, [9, 8]), abs=EXACT)
    assert worst(capture(write_lines(tmp_path / "log.jsonl", [SHAPES[shape]])), alone(model, [ids])) < EXACT


def item(kind, **fields):
    return {"type": kind, **fields}


DOCUMENT = item("document", title="Tides", source=item("text", media_type="text/plain", data="6:10"))
FOUND = item("search_result", title="Tides", source="tides.example", content=parts("6:10", "18:32"))
CALLS = [item("function_call", call_id=id, name="tide", arguments="{}") for id in "ab"]
THOUGHT = item("reasoning", summary=[item("summary_text", text="Hm."), item("summary_text", text="So.")])
CALLED = '{"name": "tide", "arguments": {}}'


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([said("assistant", None, refusal="No.")], "[assistant]No."),
        ([said("assistant", None, audio={"id": "a", "transcript": "Hi."})], "[assistant]Hi."),
        ([said("tool", parts("6", "10"))], "[tool]6\n10"),
        ([said("tool", ["6", "10"])], "[tool]6\n10"),
        (
            [said("tool", [{"type": "text", "text": "6", "port": "Ayr"}])],
            '[tool][{"type": "text", "text": "6", "port": "Ayr"}]',
        ),
        ([said("user", [item("tool_result", content="No port.", is_error=True)])], "[tool]Error: No port."),
        ([said("user", [DOCUMENT, *parts("When?")])], "[user]Tides\n6:10\n\nWhen?"),
        ([said("user", [item("tool_result", content=[FOUND])])], "[tool]Tides\ntides.example\n6:10\n18:32"),
        ([THOUGHT, said("assistant", "Wait."), *CALLS], f"[assistant](Hm.\n\nSo.)Wait.{CALLED}{CALLED}"),
        ([item("mcp_call", id="a", name="tide", arguments="{}", output="6")], f"[assistant]{CALLED}[tool]6"),
        (
            [item("custom_tool_call", call_id="a", name="sh", input="ls"), item("custom_tool_call_output", output="x")],
            '[assistant]{"name": "sh", "arguments": {"input": "ls"}}[tool]x',
        ),
        (
            [said("assistant", None, tool_calls=[item("custom", custom={"name": "sh", "input": "ls"})])],
            '[assistant]{"name": "sh", "arguments": {"input": "ls"}}',
        ),
        (
            [
                said(
                    "assistant",
                    [
                        item("server_tool_use", id="a", name="tide", input={}),
                        item("web_search_tool_result", content=[{"title": "T", "encrypted_content": "xyz"}]),
                        *parts("At 6."),
                    ],
                )
            ],
            f'[assistant]{CALLED}[tool][{{"title": "T"}}][assistant]At 6.',
        ),
    ],
)
def test_a_log_loses_nothing(messages, text):
    thought = "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content }}"
    tokenizer = with_template(FULL.replace("{{ m.content }}", thought))
    (row,) = rows_of(tokenizer, [[said("user", "Hi"), *messages]], generation_prompt=False)
    assert tokenizer.decode(row.ids) == f"[user]Hi{text}"


def test_a_request_with_its_response_is_explained(cli, saved, tmp_path):
    reply = item("message", role="assistant", content=[item("output_text", text="At six.", annotations=[])])
    log = {"instructions": "Be brief.", "input": "When?", "output": [THOUGHT, reply]}
    cli("attribute", write_lines(tmp_path / "log.jsonl", [log]), "--model", saved, "--out", tmp_path / "run")
    found = json.loads((tmp_path / "run" / "attribution-000000.json").read_bytes())["found"]
    assert (found["sources"], found["answer"]) == (["Be brief.", "When?"], "At six.")


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"input": [PLAIN[1]], "previous_response_id": "r"}, "earlier messages that are not in this row"),
        ({"input": [item("item_reference", id="a")]}, "'item_reference', whose text is not in the log"),
        ({"instruction": "Add.", "input": "2 + 2", "model": "m"}, "has no column"),
        ([said("user", [item("document", source=item("base64", data="a"))])], "the type 'document'"),
        ([{"role": "user", "parts": [item("blob", content="a")]}], "the type 'blob'"),
    ],
)
def test_what_is_not_in_a_log_as_text_is_refused(tokenizer, row, fault):
    with pytest.raises(HookscopeError, match=fault):
        rows_of(tokenizer, [row])


def test_parquet_does_not_mix_the_rows_arguments_or_tools(model, capture, tmp_path):
    rows = [
        {"messages": [*PLAIN[:2], said("assistant", "", tool_calls=call(arguments)), PLAIN[3]], "tools": tools}
        for arguments, tools in (({"port": "Oban"}, TOOLS), ({"day": 3}, None))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "log.parquet")
    expected = alone(model, [ids_of(with_template(FULL), **row) for row in rows])
    assert worst(capture(tmp_path / "log.parquet"), expected) < EXACT


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), "has a part of the type 'image_url'"),
        (said("user", [{"type": "tool_result", "content": [{"type": "image"}]}]), "has a part of the type 'image'"),
        (said("tool", [{"type": "image", "source": {}}]), "has a part of the type 'image'"),
        ({"content": "Hi"}, "has no 'role'"),
        ({"role": "user", "text": "Hi"}, "has no 'content'"),
        (said("user", 7), "has the content 7"),
        (said("assistant", "", tool_calls=[{"id": "a"}]), "has the tool call"),
        ("Hi", "is 'Hi'"),
    ],
)
def test_a_bad_message_is_refused_with_its_line(capture, tmp_path, message, fault):
    path = write_lines(tmp_path / "log.jsonl", [{"messages": PLAIN[:2]}, {"messages": [PLAIN[0], message]}])
    assert f"line 2: message 1 {fault}" in capture(path, fails=True)


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        ("{% for part in m.content %}{{ part.text }}{% endfor %}", "{{ call.function.arguments|tojson }}"),
        ("{{ m.content }}", "{{ '' + call.function.arguments }}"),
    ],
    ids=["parts only", "arguments as text"],
)
def test_a_template_gets_the_form_that_it_takes(model, tokenizer, content, arguments):
    calls = "{% for call in m.tool_calls or [] %}" + arguments + "{% endfor %}"
    template = "{% for m in messages %}" + content + calls + "{% endfor %}"
    acts = hookscope.extract(model, [PLAIN], tokenizer=with_template(template))
    ids = tokenizer.encode('Be brief.High water?{"port": "Oban"}6:10So when?')[1:]
    assert worst(acts.tensor(), alone(model, [ids])) < EXACT


def test_a_span_is_found_after_a_stripped_thought(model):
    tokenizer = with_template("{% for m in messages %}[{{ m.content.split('</think>')[-1].lstrip() }}]{% endfor %}")
    chat = [said("user", "Hi"), said("assistant", "<think>Ask Ada.</think>\n\nIt is Ada."), said("user", "Who?")]
    acts = hookscope.extract(model, [chat], tokenizer=tokenizer, tokens="span", spans=["Ada"])
    assert worst(acts.tensor(), states_of(model, ids_of(tokenizer, chat))[len("[Hi][It is ") :][:3]) < EXACT


def test_truncation_drops_the_oldest_turns_and_keeps_the_system_message(model, tokenizer):
    turns = [said(role, f"{role} {n}.") for n in range(4) for role in ("user", "assistant")][:-1]
    chat, kept = [PLAIN[0], *turns], ids_of(tokenizer, [PLAIN[0], *turns[4:]])
    whole, options = len(ids_of(tokenizer, chat)), {"tokenizer": tokenizer, "max_length": len(kept) + 9}
    with pytest.raises(HookscopeError, match="--truncate left"):
        hookscope.extract(model, [chat], **options)
    spans = ["brief", "user 3", (whole - 4, whole - 1)]
    acts = hookscope.extract(model, [chat] * 3, truncate="left", tokens="span-last", spans=spans, **options)
    assert worst(acts.tensor(), states_of(model, kept)[[11, -6, -2]]) < EXACT
    options["max_length"] = len(last := ids_of(tokenizer, [PLAIN[0], said("user", "3.")]))
    assert worst(hookscope.extract(model, [chat], truncate="left", **options).tensor(), alone(model, [last])) < EXACT


def test_a_tokenizer_with_code_in_place_of_a_template(model):
    inner = byte_tokenizer()

    class Backend(type(inner)):
        def apply_chat_template(self, messages, tokenize, **settings):
            assert tokenize
            return inner.apply_chat_template(messages, **settings)

    tokenizer = Backend(tokenizer_object=inner.backend_tokenizer)
    assert tokenizer.chat_template is None and has_template(tokenizer) and not has_template(byte_tokenizer(chat=False))
    for method in ("delete", "knock-out"):
        own, usual = (
            hookscope.attribute(model, "Why?", "An owl. Two eels.", "So", method, tokenizer=one)
            for one in (tokenizer, inner)
        )
        assert np.isfinite(own.scores).all() and own.logprob == pytest.approx(usual.logprob, abs=EXACT)
        assert method != "delete" or own.scores == pytest.approx(usual.scores, abs=EXACT)


def test_a_token_is_labelled_with_its_whole_character(model, tokenizer):
    assert token_labels(tokenizer, tokenizer.encode("a北京b")) == ["<s>", "a", *"北北北京京京", "b"]
    assert hookscope.trace(model, "北", "南", " a", tokenizer=tokenizer, layers=[1]).tokens == ["<s>", *"南南南"]


@pytest.mark.parametrize(
    "beside",
    [
        {"output": [said("assistant", "GOLD")]},
        {"output": [{"type": "PER", "text": "Bob"}]},
        {"input": "x", "instructions": "Rate the reply"},
        {"functions": "numpy.sum"},
    ],
)
def test_a_data_sets_own_columns_stay_out_of_the_prompt(beside, tokenizer):
    (row,) = rows_of(tokenizer, [{"messages": [said("user", "Q")], **beside}])
    assert tokenizer.decode(row.ids) == "<s>[u]Q</s>[a]"


@pytest.mark.parametrize("pointer", [{"conversation": "c"}, {"conversation": {"id": "c"}}, {"prompt": {"id": "p"}}])
def test_a_request_that_points_to_a_server_is_refused(pointer, tokenizer):
    with pytest.raises(HookscopeError, match="not in this row"):
        rows_of(tokenizer, [{"input": [said("user", "Q")], **pointer}])


@pytest.mark.parametrize("result", [{"type": "profile", "name": "Bo"}, [{"type": "file", "name": "a.py"}]])
def test_a_tools_json_is_no_medium(result, tokenizer):
    (row,) = rows_of(tokenizer, [[said("user", "Q"), said("tool", result)]])
    assert json.dumps(result) in tokenizer.decode(row.ids)
