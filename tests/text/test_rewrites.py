"""The model sees all of a conversation, whatever its template has a place for; and an answer as the template has it."""

import copy
import json

import pytest
from support import EXACT, TASKS, logprobs_of, real_tokenizer, rows_of, said, with_template, write_lines

import hookscope
from hookscope import HookscopeError

TOOLS = [{"name": "tide"}]
LISTED = 'You can call these tools:\n{"name": "tide"}'
ANY_ROLE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
# As gpt-oss's: one call a message, its text as a thought that goes once an answer follows, results by the last call.
CHANNELS = (
    "{% set last = namespace(call='') %}{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.content and not messages[loop.index:]|selectattr('role', '==', 'assistant')|list %}"
    "[assistant]<|channel|>analysis<|message|>{{ m.content }}{% endif %}"
    "{% set last.call = m.tool_calls[0].function.arguments.values()|first %}[call]{{ last.call }}"
    "{% elif m.role == 'tool' %}[{{ last.call }}]{{ m.content }}"
    "{% elif m.role == 'assistant' %}[assistant]<|channel|>final<|message|>{{ m.content }}"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SPACED = (
    "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content }}"
    "{% endfor %}"
)
STRIPS = "{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}"


def calls(*ports, text=None):
    made = [{"id": f"call_{port}", "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return said("assistant", text, tool_calls=made)


def result(port, text):
    return said("tool", text, tool_call_id=f"call_{port}")


def seen(template, messages, answer=None, **row):
    tokenizer = with_template(template)
    (found,) = rows_of(tokenizer, [{"messages": messages, **row}], answer and [answer])
    texts = tokenizer.decode(found.ids[: found.prompt_length]), tokenizer.decode(found.answer)
    return texts if answer else (texts[0], found.as_text)


CHAT = [said("system", "Be brief."), said("user", "When?"), calls("Oban", text="Wait."), result("Oban", "6:10")]
CALL = 'Wait.\n\nTool call: {"name": "tide", "arguments": {"port": "Oban"}}'


def test_what_has_no_place_is_written_as_text():
    assert seen(ANY_ROLE, CHAT, tools=TOOLS) == (
        f"[system]Be brief.\n\n{LISTED}[user]When?[assistant]{CALL}[tool]6:10",
        ("tool calls", "the tools"),
    )
    assert seen(ALTERNATING, [*CHAT, said("system", "Hurry.")], tools=TOOLS) == (
        f"[user]Be brief.\n\n{LISTED}\n\nWhen?[assistant]{CALL}[user]Tool result: 6:10\n\nSystem: Hurry.",
        ("tool calls", "tool results", "the tools", "the system message", "later system messages and other roles"),
    )
    no_system = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert seen(no_system, CHAT[:2]) == ("[user]Be brief.\n\nWhen?", ("the system message",))


def test_smollm2_sees_a_tool_call():
    tokenizer = real_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = tokenizer.apply_chat_template([*CHAT[:2], said("assistant", CALL), CHAT[3]], add_generation_prompt=True)
    assert rows_of(tokenizer, [CHAT])[0].ids.tolist() == getattr(expected, "input_ids", expected)


def test_a_system_and_a_developer_message_share_one_place():
    template = "({{ messages[0].content }}){% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    messages = [said("developer", "Two."), said("user", "Hi")]
    for chat, row in ([said("system", "One."), *messages], {}), (messages, {"system": "One."}):
        assert seen(template, chat, **row) == ("(One.\n\nTwo.)Hi", ())
    assert seen(template, messages, system="Two.") == ("(Two.)Hi", ())


def test_a_template_that_can_show_no_text_is_refused():
    with pytest.raises(HookscopeError, match="leaves the text of a user message out"):
        seen("{{ messages[-1].content }}", [said("user", "a"), said("assistant", "b"), said("user", "c")])
    with pytest.raises(HookscopeError, match=r"refuses these messages \(Never\)"):
        seen("{{ raise_exception('Never') }}", CHAT)


def test_templates_that_want_another_spelling():
    no_empty = "{% for m in messages %}{{ m.content or raise_exception('Empty') }}|{% endfor %}"
    assert seen(no_empty, [said("user", "a"), said("assistant", ""), said("user", "b")]) == ("a| |b|", ())

    ids = (
        "{% for m in messages %}{{ m.content }}{% for id in m.tool_calls|default([])|map(attribute='id')|list + "
        "([m.tool_call_id] if m.role == 'tool' else []) %}{{ raise_exception('Nine') if id|length != 9 }}#{{ id }}#"
        "{% endfor %}{{ m.tool_calls|default([])|map(attribute='function.arguments')|join }}{% endfor %}"
    )
    text, as_text = seen(ids, [CHAT[1], calls("Oban", "Ayr"), result("Ayr", "7"), result("Oban", "6")])
    oban, ayr, first, second = text.split("#")[1::2]
    assert (first, second, as_text) == (ayr, oban, ()) and oban != ayr

    nulls = (
        "{% for m in messages %}{% if m.content is none %}{% for call in m.tool_calls %}"
        "{{ '<call>' + call.function.arguments }}{% endfor %}{% else %}{{ '|' + m.content }}{% endif %}{% endfor %}"
    )
    assert seen(nulls, [CHAT[1], calls("Oban"), CHAT[3]]) == ('|When?<call>{"port": "Oban"}|6:10', ())
    assert seen(nulls, CHAT[1:]) == ('|When?|Wait.<call>{"port": "Oban"}|6:10', ())

    two = [CHAT[1], calls("Oban", "Ayr"), result("Ayr", "7"), result("Oban", "6")]
    assert seen(CHANNELS, two) == ("[user]When?[call]Oban[Oban]6[call]Ayr[Ayr]7[assistant]", ())


def test_only_earlier_thoughts_go():
    asked, thinks = said("user", "Hi"), said("assistant", "<think>Hm.</think>Yes")
    assert seen(STRIPS, [asked, thinks, asked]) == ("[Hi][Yes][Hi]", ())
    assert seen(STRIPS, [asked, thinks]) == ("[Hi][<think>Hm.</think>Yes]", ("the last thought",))
    assert seen(STRIPS, [asked, said("assistant", "Yes", reasoning_content="Hm.")])[0].count("Hm.") == 1
    for text, kept in ("End it with </think> as shown.",) * 2, ("<think>Hm.</think>Use </think>.", "Use </think>."):
        assert seen(STRIPS, [asked, said("assistant", text), asked]) == (f"[Hi][{kept}][Hi]", ())
    opens = STRIPS + "{% if add_generation_prompt %}<think>{% endif %}"
    assert seen(opens, [asked, said("assistant", "Hm.</think>Yes"), asked])[0] == "[Hi][Yes][Hi]<think>"


def test_a_logged_reply_that_speaks_of_a_tag_is_explained_whole(model, tokenizer):
    chat = [said("user", "How?"), said("assistant", "End it with </think> as shown.")]
    assert hookscope.attribute(model, chat, method="delete", tokenizer=tokenizer).answer == chat[1]["content"]


def test_an_answer_is_the_templates_own_message():
    for answer in "Paris", " Paris":
        assert seen(SPACED, CHAT[1:2], answer) == ("[INST] When? [/INST]", " Paris")
    prompt = "[user]When?[assistant]<|channel|>analysis<|message|>Wait.[call]Oban[Oban]6:10[assistant]"
    assert seen(CHANNELS, CHAT[1:], "At 6") == (f"{prompt}<|channel|>final<|message|>", "At 6")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>At 6"
    assert seen(CHANNELS, CHAT[1:], thought) == (prompt, thought)
    opens = ANY_ROLE + "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
    for answer in "Hm.</think>At 6", "<think>\nHm.</think>At 6":
        assert "".join(seen(opens, CHAT[1:2], answer)) == "[user]When?[assistant]<think>\nHm.</think>At 6"


def test_an_answer_has_the_templates_tokens_on_sentencepiece():
    tokenizer = copy.copy(real_tokenizer("google-t5/t5-small"))
    tokenizer.chat_template = SPACED
    (row,) = rows_of(tokenizer, [CHAT[1:2]], ["Paris"])
    whole = tokenizer.apply_chat_template([CHAT[1], said("assistant", "Paris")], return_dict=False)
    assert [*row.ids, *row.answer] == whole and tokenizer.convert_ids_to_tokens(row.answer) == ["▁Paris"]


def test_an_answer_may_finish_a_word_but_not_lose_its_space():
    tokenizer = real_tokenizer("openai-community/gpt2")
    for prompt, answer in ("It is Par", "is"), ("It is unbeliev", "able"):
        (row,) = rows_of(tokenizer, [prompt], [answer])
        assert [*row.ids, *row.answer[-1:]] == tokenizer.encode(prompt + answer)
    with pytest.raises(HookscopeError, match="as 'isblue'.*' blue'"):
        rows_of(tokenizer, ["The sky is"], ["blue"])


def test_each_result_records_it(model, cli, saved, tokenizer, tmp_path):
    given = {"model": model, "tokenizer": tokenizer}
    ids = tokenizer.encode(f"[s]Be brief.</s>[u]When?</s>[a]{CALL}</s>[t]6:10</s>[a]")
    scores = hookscope.score(prompts=[CHAT, CHAT[:2]], answers=[[9]] * 2, **given)
    assert scores.logprob[0] == pytest.approx(logprobs_of(model, ids, [9])[0], abs=EXACT)
    assert scores.as_text == [("tool calls",), ()]
    assert hookscope.generate(prompts=[CHAT], max_new_tokens=1, **given)[0].as_text == ("tool calls",)
    assert hookscope.trace(source=CHAT, target=CHAT, answer="a", tokens="last", **given).as_text == ("tool calls",)
    found = hookscope.attribute(question=CHAT, answer="a", **given)
    assert "no place for: tool calls" in str(found) and found.sources == ["Be brief.", "When?", "Wait.", "6:10"]
    path = write_lines(tmp_path / "log.jsonl", [{"messages": CHAT}, {"messages": CHAT[:2]}])
    assert "As text      tool calls" in cli("capture", path, "--model", saved, "--out", tmp_path / "run")
    assert [row.get("hookscope_as_text") for row in hookscope.load(tmp_path / "run").rows] == ["tool calls", None]
    given["tokenizer"] = with_template(ALTERNATING)
    study = hookscope.run_study(
        tasks=TASKS[:2], system="S", out=tmp_path / "s", max_new_tokens=0, report=False, **given
    )
    assert {row["hookscope_as_text"] for row in study.activations.rows} == {"the system message"}


def test_records_never_change_a_prompt_and_rows_keep_theirs(model, tokenizer):
    prompts, records = [CHAT[1:2], "When?"], [{"system": "baseline", "tools": TOOLS}] * 2
    plain, recorded = (
        hookscope.extract(model, prompts, tokenizer=tokenizer, chat=True, records=one) for one in (None, records)
    )
    assert recorded.tensor().equal(plain.tensor())
    assert recorded.rows == [row | json.loads(json.dumps(records[0])) for row in plain.rows]
    assert (recorded.rows[0]["messages"], recorded.rows[1]["prompt"]) == tuple(prompts)
