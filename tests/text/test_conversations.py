"""One conversation in every shape, and what a chat template makes of it."""

import json
import warnings

import numpy as np
import pyarrow.parquet
import pytest
from support import EXACT, alone, byte_tokenizer, logprobs_of, states_of, worst, write_lines

import hookscope
from hookscope import HookscopeError, HookscopeWarning
from hookscope.text.chats import has_template
from hookscope.text.texts import token_labels

FULL = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function|tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SCHEMA = {"name": "tide", "description": "High water.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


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
    "Anthropic": {
        "system": parts("Be brief."),
        "messages": [
            PLAIN[1],
            said("assistant", [{"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}}]),
            said("user", [{"type": "tool_result", "tool_use_id": "a", "content": parts("6:10")}, *parts("So when?")]),
        ],
        "tools": [{"name": "tide", "description": "High water.", "input_schema": {"type": "object"}}],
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


def with_template(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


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


def test_what_a_template_leaves_out_is_said_once(model):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    with pytest.warns(HookscopeWarning) as caught:
        hookscope.score(model, [PLAIN[1:2], *SHAPES.values()], ["a"] * 5, tokenizer=with_template(template))
    assert sorted(str(one.message).partition(" out")[0] for one in caught) == [
        f"Row 1: this chat template leaves {kind}"
        for kind in ("the text of a system message", "the tools", "tool calls")
    ]


def test_a_special_token_in_the_text_warns_once(model, tokenizer):
    with pytest.warns(HookscopeWarning, match="Row 0: the text holds '</s>'") as caught:
        hookscope.score(model, ["a</s>", "b</s>"], ["a", "b"], tokenizer=tokenizer, chat=True)
    assert len(caught) == 1
    with pytest.warns(HookscopeWarning, match="holds '<s>'") as caught:
        hookscope.attribute(model, "Why?", "One <s>. Two.", "So", "delete", tokenizer=byte_tokenizer(chat=False))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        hookscope.score(model, ["[u]a</s>[a]"], [" a"], tokenizer=tokenizer)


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
