from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    EXACT,
    FAMILIES,
    PADDED,
    branching,
    byte_tokenizer,
    chat_ids,
    greedy_by_hand,
    logprobs_of,
    random_ids,
    tiny,
    tokens_through,
    with_template,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import hookscope
from hookscope import HookscopeError

HEADS = {
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 3.0},
    "gemma2": {"final_logit_softcapping": 1.0},
}


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("family", [*FAMILIES, "granite", "cohere"])
def test_each_token_matches_the_plain_forward(family, plan):
    model, prompts = tiny(family, **HEADS.get(family, {})), branching()
    answers = [random_ids(1 + n % 4, n) for n in range(len(prompts))]
    answers[0] = greedy_by_hand(model, prompts[0], 3, ends=())
    scores = hookscope.score(model, prompts, answers, plan=plan, chunk_tokens=16)
    assert scores.plan == ("padded" if plan == "padded" or family in PADDED else "block-wise")
    for n, (prompt, answer) in enumerate(zip(prompts, answers)):
        expected = logprobs_of(model, prompt, answer)
        assert scores.per_token[n] == pytest.approx(expected, abs=EXACT)
        assert scores.logprob[n] == pytest.approx(expected.sum(), abs=4 * EXACT)
        assert scores.greedy[n] == (greedy_by_hand(model, prompt, len(answer), ends=()) == answer)


def test_answers_to_one_prompt_share_it(model):
    prompt, answers = random_ids(100), [[n, 5, 6] for n in range(10, 14)]
    with tokens_through(model.model.layers[0].mlp) as seen:
        hookscope.score(model, [[5]], [[6]])
        seen.clear()
        hookscope.score(model, [prompt] * 4, answers)
    assert sum(seen) == 100 + 4 * 2


def test_white_space_at_the_join_belongs_to_the_answer(model):
    tokenizer = byte_tokenizer(chat=False)
    scores = hookscope.score(model, ["It is ", "It is"], ["Paris", " Paris"], tokenizer=tokenizer)
    expected = logprobs_of(model, tokenizer.encode("It is"), tokenizer.encode(" Paris")[1:])
    assert scores.logprob == pytest.approx([expected.sum()] * 2, abs=EXACT)


def test_an_answer_follows_the_chat_template(model, tokenizer):
    expected = logprobs_of(model, chat_ids(tokenizer, "Why?"), tokenizer.encode("So.")[1:])
    scores = hookscope.score(model, ["Why?"], ["So."], tokenizer=tokenizer, chat=True)
    assert scores.per_token[0] == pytest.approx(expected, abs=EXACT)


def test_a_long_answer_never_has_all_its_logits_at_once(monkeypatch):
    monkeypatch.setattr("hookscope.model.head._LOGITS_ON_CPU", 1)
    model, answer = tiny(), random_ids(100)
    with tokens_through(model.lm_head) as seen:
        found = hookscope.score(model, [[5]], [answer]).per_token[0]
    assert max(seen) == 32
    assert found == pytest.approx(logprobs_of(model, [5], answer), abs=EXACT)


def test_streamed_weights(saved, model):
    found = hookscope.score(saved, [[5, 6]], [[7, 8]], stream_weights=True, device="cpu")
    assert found.per_token[0] == pytest.approx(logprobs_of(model, [5, 6], [7, 8]), abs=EXACT)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (["x"], "Row 1: answers ends"),
        (["x", "y", "z"], "Row 2: prompts ends"),
        (["x", ""], "Row 1: the answer is empty"),
        (["x", None], "Row 1: the answer is empty"),
        ([[5], [9999]], "Row 1: a token id is outside"),
        (["x", 1.5], "Row 1: the answer 1.5 is neither"),
        (["x", "y" * 3000], "Row 1: prompt and answer have 3,002 tokens"),
    ],
)
def test_bad_answers_are_named_by_row(model, tokenizer, answers, message):
    with pytest.raises(HookscopeError, match=message):
        hookscope.score(model, ["a", "b"], answers, tokenizer=tokenizer)


def test_a_model_without_a_head_is_refused(model):
    with pytest.raises(HookscopeError, match="no head"):
        hookscope.score(model.model, [[5]], [[6]])


def test_logits_that_are_not_finite_are_an_error(model):
    with torch.no_grad():
        model.model.embed_tokens.weight[7] = np.nan
    with pytest.raises(HookscopeError, match="Row 0 has logits that are not finite"):
        hookscope.score(model, [[7]], [[6]])


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_rivals_give_the_difference(model, plan):
    prompts = branching()[:4]
    answers, rivals = [[9], [9, 10], [9, 10], [9]], [[11], [9, 12], [12, 13, 14], [9]]
    scores = hookscope.score(model, prompts, answers, against=rivals, plan=plan)
    own, theirs = ([logprobs_of(model, *pair).sum() for pair in zip(prompts, side)] for side in (answers, rivals))
    assert scores.logprob == pytest.approx(own, abs=EXACT) and list(map(len, scores.per_token)) == [1, 2, 2, 1]
    assert scores.difference == pytest.approx(np.subtract(own, theirs), abs=EXACT)
    assert hookscope.score(model, prompts, answers).difference is None
    with pytest.raises(HookscopeError, match="against ends after 1 rows"):
        hookscope.score(model, prompts, answers, against=rivals[:1])


def test_a_rival_shares_its_prompt_and_its_rows_edit(model):
    prompts, vectors = [random_ids(30), random_ids(20)], torch.randn(2, 32)
    with tokens_through(model.model.layers[0].mlp) as seen, hookscope.steer(model, layer=0, vector=vectors):
        own, theirs = (hookscope.score(model, prompts, [answer] * 2).logprob for answer in ([7], [8, 9]))
        seen.clear()
        assert hookscope.score(model, prompts, [[7]] * 2, against=[[8, 9]] * 2).difference == pytest.approx(
            own - theirs, abs=EXACT
        )
    assert sum(seen) == 30 + 20 + 2


def test_an_answer_that_joins_the_last_word_is_refused(model, tokenizer):
    with pytest.raises(hookscope.HookscopeError, match="rival: .* as 'toJohn'.* ' John'"):
        hookscope.score(model, ["gave it to"], [" Mary"], against=["John"], tokenizer=tokenizer)
    hookscope.score(model, ["to ", "to:", "首都是", "in 19"], ["Mary", "Mary", "北京", "84"], tokenizer=tokenizer)
    hookscope.score(model, ["to"], ["Mary"], chat=True, tokenizer=tokenizer)


def test_one_text_serves_all_rows(model, tokenizer):
    def by_hand(answer):
        ids = tokenizer.encode(answer, add_special_tokens=False)
        return np.array([logprobs_of(model, tokenizer.encode(prompt), ids).sum() for prompt in "ab"])

    scores = hookscope.score(model, ["a", "b"], " c", against=" d", tokenizer=tokenizer)
    assert scores.logprob == pytest.approx(by_hand(" c"), abs=EXACT)
    assert scores.difference == pytest.approx(by_hand(" c") - by_hand(" d"), abs=EXACT)
    for span in "c", (2, 3):
        acts = hookscope.extract(model, ["ac", "bcd"], tokens="span", spans=span, tokenizer=tokenizer)
        assert tokenizer.decode(acts.token_ids) == "cc"


def test_a_loaded_models_tokenizer_is_looked_up_once(saved, tokenizer):
    model, real = AutoModelForCausalLM.from_pretrained(saved), AutoTokenizer.from_pretrained
    expected = logprobs_of(model, tokenizer.encode("a"), tokenizer.encode(" c", add_special_tokens=False))
    with mock.patch.object(AutoTokenizer, "from_pretrained", wraps=real) as looked_up:
        for _ in range(2):
            assert hookscope.score(model, ["a"], [" c"]).per_token[0] == pytest.approx(expected, abs=EXACT)
    assert looked_up.call_count == 1


def test_a_tokenizers_folder_that_has_changed_is_read_again(model, tmp_path):
    for template in "{{ messages[0].content }}", "A: {{ messages[0].content }}":
        (tokenizer := with_template(template)).save_pretrained(tmp_path)
        found = hookscope.score(model, ["a"], [[20]], tokenizer=tmp_path, chat=True).per_token[0]
        assert found == pytest.approx(logprobs_of(model, chat_ids(tokenizer, "a"), [20]), abs=EXACT)


def test_a_chat_for_a_base_model_names_the_remedy(model):
    with pytest.raises(HookscopeError, match="no chat template.*tokenizer="):
        hookscope.score(model, [[{"role": "user", "content": "a"}]], ["b"], tokenizer=byte_tokenizer(chat=False))
