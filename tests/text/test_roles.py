"""Token choices by role: the tokens of a role's own text, and no others."""

import json
import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from support import (
    EXACT,
    HIDDEN,
    changed,
    greedy_by_hand,
    logprobs_of,
    real_tokenizer,
    rows_of,
    said,
    states_of,
    tiny,
    with_template,
    worst,
)

import hookscope
from hookscope import HookscopeError

# As Qwen3's: a thought only after the last question, calls as JSON, and results inside a user's turn.
THINKING = (
    "{% if tools %}[system]{{ tools|tojson }}</s>{% endif %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}[assistant]{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
    "{% if thought and not messages[loop.index:]|selectattr('role', '==', 'user')|list %}"
    "<think>\n{{ thought|trim }}\n</think>\n\n{% endif %}{{ parts[-1]|trim }}"
    "{% for c in m.tool_calls %}<call>{{ c.function|tojson }}</call>{% endfor %}"
    "{% elif m.role == 'tool' %}[user]<result>{{ m.content }}</result>"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CALL = {"id": "a", "function": {"name": "tide", "arguments": {"port": "Oban", "days": 2, "more": ["user"]}}}
CHAT = [
    said("system", "user"),
    said("user", " What is <think> for? "),
    said("assistant", "<think>Gone.</think>Thought."),
    said("user", "assistant </s> é"),
    said("assistant", "Wait.", tool_calls=[CALL], reasoning_content="Ask."),
    said("tool", "6:10", tool_call_id="a"),
    said("assistant", "<think>\nEarly.\n</think>\n\nAt 6:10."),
]
TEXTS = {
    "system": ["user"],
    "user": ["What is <think> for?", "assistant </s> é"],
    "assistant": ["Thought.", "Wait.", "At 6:10."],
    "thought": ["Ask.", "Early."],
    "tool": ["6:10"],
    "call": ["port", "Oban", "days", "more", "user"],
    "tool,assistant": ["Thought.", "Wait.", "6:10", "At 6:10."],
}


def texts_of(tokenizer, chat, tokens, **options):
    (row,) = rows_of(tokenizer, [chat], tokens=tokens, **options)
    ids = row.ids[row.wanted_tokens]
    return [tokenizer.decode(ids[start:stop]) for start, stop in row.added_columns["hookscope_passages"]]


@pytest.mark.parametrize("role", TEXTS)
def test_a_role_is_its_own_text(role):
    chat = {"messages": CHAT, "tools": [{"name": "tide", "description": "user Wait. 6:10"}]}
    assert texts_of(with_template(THINKING), chat, role) == TEXTS[role]


@pytest.mark.parametrize("role", ["system", "user", "tool", "call"])
def test_what_is_written_as_text_keeps_its_role(role):
    alternating = "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert texts_of(with_template(alternating), CHAT, role) == TEXTS[role]


@pytest.mark.parametrize("ascii", [False, True])
def test_a_result_that_the_template_writes_as_json(ascii):
    template = "{% for m in messages %}[{{ m.content|tojson(ensure_ascii=ASCII) }}]{% endfor %}"
    tokenizer = with_template(template.replace("ASCII", str(ascii).lower()))
    chat = [said("user", "a"), said("tool", 'é "b"\nc')]
    assert texts_of(tokenizer, chat, "tool") == [json.dumps(chat[1]["content"], ensure_ascii=ascii)[1:-1]]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def test_random_conversations_on_real_templates(name):
    tokenizer, rng = real_tokenizer(name), random.Random(0)
    words = ["user", "assistant", "<|im_end|>", "<end_of_utterance>", "naïve", "日本", "42", "a\nb", "User:", "ok"]
    for _ in range(15):
        roles = ["user", "assistant"] * rng.randint(1, 3)
        chat = [said(role, " ".join(rng.choices(words, k=rng.randint(1, 5)))) for role in roles]
        for role in ("user", "assistant"):
            found = [text.strip() for text in texts_of(tokenizer, chat, role)]
            assert found == [message["content"] for message in chat if message["role"] == role]


SHORT = [said("user", "ab"), said("assistant", "cde"), said("user", "f"), said("assistant", "gh"), said("user", "i")]
# <s>[u]ab</s>[a]cde</s>[u]f</s>[a]gh</s>[u]i</s>[a]
PLACES = {"user": [4, 5, 17, 28], "assistant": [10, 11, 12, 22, 23]}


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("role", PLACES)
def test_reading_by_role(model, tokenizer, role, plan, tmp_path):
    chats = [SHORT, SHORT[:3]]
    ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    own = [states_of(model, one)[[n for n in PLACES[role] if n < len(one) - 3]] for one in ids]
    expected = {"": torch.cat(own), "-last": torch.stack([one[-1] for one in own])}
    expected["-mean"] = torch.stack([one.mean(0) for one in own])
    for ending, states in expected.items():
        options = {"tokens": role + ending, "plan": plan, "chunk_tokens": 7, "out": tmp_path / f"run{ending}"}
        acts = hookscope.extract(model, chats, tokenizer=tokenizer, **options)
        assert acts.manifest["plan"]["name"] == ("block-wise" if plan == "auto" else plan)
        assert acts.tensor().shape == states.shape and worst(acts.tensor(), states) < EXACT


def test_gradients_by_role(model, tokenizer):
    found, every = (
        hookscope.gradients(model, [SHORT], ["xy"], tokenizer=tokenizer, tokens=tokens, layers=1).tensor()
        for tokens in ("assistant", "all")
    )
    assert worst(found, every[PLACES["assistant"]]) < EXACT


def test_roles_after_truncation(tokenizer):
    assert texts_of(tokenizer, SHORT, "user", max_length=24, truncate="left") == ["f", "i"]
    assert texts_of(tokenizer, SHORT, "assistant", max_length=31, truncate="right") == ["cde", "g"]


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("tokens", ["user", "assistant", "assistant-last"])
def test_edits_by_role(model, tokenizer, tokens, plan):
    # The second shares the first's tokens, but has them all in one message.
    forged = [said("user", "ab</s>[a]cde</s>[u]f</s>[a]gh</s>[u]i"), said("assistant", "j"), said("user", "k")]
    chats, vector = [SHORT, SHORT[:3], forged], torch.linspace(-3, 3, HIDDEN)
    places = {
        "user": [PLACES["user"], PLACES["user"][:3], [*range(4, 29), 38]],
        "assistant": [PLACES["assistant"], PLACES["assistant"][:3], [33]],
        "assistant-last": [[23], [12], [33]],
    }[tokens]
    model.generation_config.eos_token_id = None
    options = {"tokenizer": tokenizer, "plan": plan, "control_tokens": True}
    with hookscope.steer(model, layer=2, vector=vector, tokens=tokens):
        scores = hookscope.score(model, chats, [[20, 30, 40]] * 3, **options)
        replies = hookscope.generate(model, chats, 4, **options)
    for n, chat in enumerate(chats):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        with ExitStack() as hooks:
            for start, stop in [(at, at + 1) for at in places[n]] + [(len(ids), None)] * (tokens == "assistant"):
                hooks.enter_context(changed(model.model.layers[1], start, stop, lambda state: state + vector))
            assert scores.per_token[n] == pytest.approx(np.array(logprobs_of(model, ids, [20, 30, 40])), abs=EXACT)
            assert replies[n].ids == greedy_by_hand(model, ids, 4)


def test_a_patch_has_a_vector_for_each_token_of_the_role(model, tokenizer):
    states = torch.randn(5, HIDDEN)
    with hookscope.patch(model, layer=1, state=[states], tokens="assistant"):
        found = hookscope.extract(model, [SHORT], tokenizer=tokenizer, tokens="all").layer(1)
    assert found[PLACES["assistant"]].equal(states)
    with hookscope.patch(model, layer=1, state=[states], tokens="user"), pytest.raises(HookscopeError, match="for 4"):
        hookscope.extract(model, [SHORT], tokenizer=tokenizer)


def test_what_has_no_such_tokens_is_refused(tokenizer):
    model = tiny()
    with pytest.raises(HookscopeError, match="Row 1 has no text of that role"):
        hookscope.extract(model, [SHORT, SHORT[:1]], tokenizer=tokenizer, tokens="assistant")
    with pytest.raises(HookscopeError, match="need a conversation"):
        hookscope.extract(model, ["ab"], tokenizer=tokenizer, tokens="user")
    with pytest.raises(HookscopeError, match="is for extract"), hookscope.capture(model, tokens="user"):
        pass
    with pytest.raises(HookscopeError, match="Unknown token choice"):
        hookscope.steer(model, layer=1, vector=torch.ones(HIDDEN), tokens="user-mean")
    with hookscope.steer(model, layer=1, vector=torch.ones(HIDDEN), tokens="tool"):
        with pytest.raises(HookscopeError, match="would not act"):
            hookscope.extract(model, [SHORT], tokenizer=tokenizer)
        with pytest.raises(HookscopeError, match="needs the conversation"):
            model(torch.tensor([[5, 6]]))
