"""Which tokens a prompt becomes: template arguments, thoughts, dates, truncation and spans."""

import datetime
import json

import numpy as np
import pytest
from support import EXACT, TASKS, alone, byte_tokenizer, chat_ids, logprobs_of, states_of, tiny, with_template, worst

import hookscope
from hookscope import HookscopeError
from hookscope.text import encoding

TURNS = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
THINKS = TURNS + (
    "{% if add_generation_prompt %}assistant: <think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]


def test_template_arguments_reach_the_template(cli, model, saved, tmp_path):
    tokenizer = with_template(THINKS)
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, enable_thinking=False, return_dict=False)
    acts = hookscope.extract(model, ["Hello"], tokenizer=tokenizer, chat=True, template_args={"enable_thinking": False})
    assert worst(acts.tensor(), alone(model, [ids])) < EXACT
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "in.txt").write_text("Hello")
    words = "capture", tmp_path / "in.txt", "--model", saved, "--tokenizer", tmp_path / "tokenizer", "--chat"
    cli(*words, "--out", tmp_path / "run", "--template-arg", "enable_thinking=False")
    assert worst(hookscope.load(tmp_path / "run").tensor(), acts.tensor()) < EXACT


def test_a_last_message_can_stay_open(model, tokenizer):
    chat = [*HELLO, {"role": "assistant", "content": "Well,"}]
    ids = tokenizer.apply_chat_template(chat, continue_final_message=True, return_dict=False)
    acts = hookscope.extract(model, [chat], tokenizer=tokenizer, continue_message=True)
    assert worst(acts.tensor(), alone(model, [ids])) < EXACT


@pytest.mark.parametrize(
    ("template", "said", "thought", "text"),
    [
        (TURNS, "<think>Lyon? no.</think> Paris", "Lyon? no.", "Paris"),
        (THINKS, "Lyon? no.\n</think>\n\nParis", "Lyon? no.", "Paris"),
        (THINKS, "Perhaps Lyon", "Perhaps Lyon", ""),
        (TURNS, "<think>Perhaps Lyon", "Perhaps Lyon", ""),
        (
            TURNS,
            "<|channel|>analysis<|message|>Lyon?<|end|><|start|>a<|channel|>final<|message|>Paris",
            "Lyon?",
            "Paris",
        ),
        (TURNS, "<|channel|>analysis<|message|>Lyon?", "Lyon?", ""),
        (TURNS, "Paris", "", "Paris"),
        (TURNS, "End it with </think> as shown.", "", "End it with </think> as shown."),
        (TURNS, "Use <think> and </think>.", "", "Use <think> and </think>."),
    ],
)
def test_a_thought_is_kept_apart(model, saying, template, said, thought, text):
    saying(said)
    (reply,) = hookscope.generate(model, [HELLO], tokenizer=with_template(template))
    assert (reply.thought, reply.text, reply.still_thinking) == (thought, text, not text)


@pytest.mark.parametrize(
    ("prompt", "said", "thought", "text"),
    [
        ("Hi\n<think>Let me", " see.</think>Paris", "see.", "Paris"),
        ("Hi\n<think>Let me", " see", "see", ""),
        ("What is <think> for?", " Thought.", "", " Thought."),
        ([{"role": "user", "content": "What ends <think> here?"}], "It is </think>.", "", "It is </think>."),
    ],
)
def test_a_thought_that_the_prompt_has_begun(model, tokenizer, saying, prompt, said, thought, text):
    saying(said)
    (reply,) = hookscope.generate(model, [prompt], tokenizer=tokenizer)
    assert (reply.thought, reply.text) == (thought, text)


def test_a_study_counts_unfinished_thoughts_and_scores_where_the_answer_starts(model, saying, tmp_path):
    saying("It may be 20", cut_off=True)
    tokenizer = with_template(THINKS)
    study = hookscope.run_study(model, TASKS[:2], out=tmp_path, tokenizer=tokenizer, report=False)
    assert not study.answers.correct.any()
    said = study.findings["Does the context help?"]
    assert "6 of 6 ended inside their thought" in said and "enable_thinking=false" in said
    prompt, answer = tokenizer(["user: How old is the owl?\nassistant: <think>\n</think>\n\n", "20"])["input_ids"]
    assert study.answers.logprob[0] == pytest.approx(logprobs_of(model, prompt[1:], answer[1:]).sum(), abs=EXACT)
    with pytest.raises(HookscopeError, match="inside its thought"):
        hookscope.attribute(model, "Age?", "It is 20.", tokenizer=tokenizer)


def test_a_dated_template_resumes_after_midnight(model, tmp_path, monkeypatch):
    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return datetime.datetime.now() + datetime.timedelta(days=1)

    def run(out):
        tokenizer = with_template("Today is {{ strftime_now('%d %b %Y') }}.\n" + TURNS)
        return hookscope.extract(model, ["a", "b"], tokenizer=tokenizer, chat=True, out=out, shard_rows=1).tensor()

    today = run(tmp_path)
    (tmp_path / "shard-000001.safetensors").unlink()
    monkeypatch.setattr(encoding, "datetime", Tomorrow)
    monkeypatch.setattr("hookscope.store.folder.datetime", Tomorrow)
    assert run(tmp_path).equal(today)
    assert not run(None).equal(today)
    assert json.loads((tmp_path / "manifest.json").read_text())["options"]["date"]


@pytest.mark.parametrize(("side", "kept"), [("left", "ghij"), ("right", "abcd")])
@pytest.mark.parametrize("form", ["text", "chat", "ids"])
def test_truncation_keeps_the_frame(model, tokenizer, side, kept, form):
    ids = chat_ids(tokenizer, kept) if form == "chat" else tokenizer.encode(kept)
    prompt = tokenizer.encode("abcdefghij") if form == "ids" else "abcdefghij"
    acts = hookscope.extract(
        model, [prompt], tokenizer=tokenizer, chat=form == "chat", max_length=len(ids), truncate=side
    )
    assert worst(acts.tensor(), alone(model, [ids])) < EXACT


@pytest.mark.parametrize(
    ("text", "span", "start"), [("my assistant is here", "assistant", 3), ("ha ha ha", "ha ha", 3)]
)
def test_a_span_is_the_last_occurrence_in_the_users_own_text(model, text, span, start):
    tokenizer = with_template(TURNS + "assistant:")
    acts = hookscope.extract(model, [text], tokenizer=tokenizer, chat=True, tokens="span", spans=[span])
    expected = states_of(model, chat_ids(tokenizer, text))[len("user: ") + start :][: len(span)]
    assert worst(acts.tensor(), expected) < EXACT


def test_a_tokenizer_like_mistrals_without_template_or_added_vocabulary(saved, monkeypatch):
    inner = byte_tokenizer()

    class Backend:
        encode, decode, all_special_ids, eos_token_id = inner.encode, inner.decode, inner.all_special_ids, 2

        def __len__(self):
            return len(inner)

        def apply_chat_template(self, messages, tokenize, return_dict, add_generation_prompt, continue_final_message):
            assert tokenize
            return inner.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, return_dict=False)

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: Backend())
    ids = chat_ids(inner, "Hello")
    assert worst(hookscope.extract(saved, [HELLO], device="cpu").tensor(), alone(tiny(), [ids])) < EXACT
    scores = hookscope.score(saved, [HELLO], ["Hi"], device="cpu")
    assert np.allclose(scores.per_token[0], logprobs_of(tiny(), ids, inner.encode("Hi")[1:]), atol=EXACT)
