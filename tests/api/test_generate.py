from collections import Counter

import pytest
import torch
from support import (
    FAMILIES,
    PADDED,
    branching,
    byte_tokenizer,
    greedy_by_hand,
    logprobs_of,
    random_ids,
    tiny,
    tokens_through,
)
from tokenizers.processors import TemplateProcessing

import hookscope
from hookscope import HookscopeError
from hookscope.engine import generation, tree_decoder


def ids_of(replies):
    return [reply.ids for reply in replies]


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_those_of_each_prompt_alone(family, plan):
    model, prompts = tiny(family), branching()
    ends = [greedy_by_hand(model, prompts[n], n + 2, ends=())[-1] for n in (0, 3)]  # so that rows leave the batch
    model.generation_config.eos_token_id = ends
    expected = [greedy_by_hand(model, prompt, 12, ends) for prompt in prompts]
    replies = hookscope.generate(model, prompts, 12, plan=plan)
    assert ids_of(replies) == expected
    assert [reply.cut_off for reply in replies] == [len(ids) == 12 for ids in expected]
    (ran,) = {(reply.plan, reply.decoder) for reply in replies}
    if plan == "auto" and family not in PADDED:
        assert ran == ("block-wise", "tree")
    elif family in ("mamba", "lfm2", "qwen3_5_text"):  # their caches fail after one token in some transformers
        assert ran in [("padded", "cache-alone"), ("padded", "rerun")]
    else:
        assert ran == ("padded", "cache")


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - PADDED))
def test_a_broken_fast_decoder_is_noticed_in_every_family(family, monkeypatch):
    """Warnings are errors in the tests, so the test above would fail."""
    model, real = tiny(family), tree_decoder.TreeDecoder._attend
    monkeypatch.setattr(tree_decoder.TreeDecoder, "_attend", lambda *args, **more: 0 * real(*args, **more))
    with pytest.warns(hookscope.HookscopeWarning, match="fast decoder"):
        (reply,) = hookscope.generate(model, [[5, 6]], 3)
    assert reply.decoder != "tree" and reply.ids == greedy_by_hand(model, [5, 6], 3)


@pytest.mark.parametrize("way", generation.Way)
def test_every_decoder_gives_what_transformers_does(model, monkeypatch, way):
    monkeypatch.setattr(generation, "_works", lambda _engine, tried: tried is way)
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist() for ids in branching()]
    replies = hookscope.generate(model, branching(), 5)
    assert ids_of(replies) == [[n for n in ids if n != 2] for ids in expected] and replies[0].decoder == way.value


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_shared_context_is_prefilled_once_and_finished_rows_leave(family):
    model = tiny(family)
    if family == "lfm2" and hookscope.extract(model, [[5]]).manifest["plan"]["name"] == "padded":
        pytest.skip("this transformers has no cache for recurrent state")
    prompts = [[*random_ids(100), n] for n in range(10, 14)]
    model.generation_config.eos_token_id = end = greedy_by_hand(model, prompts[0], 2, ends=())[-1]
    block = model.model.layers[0]
    with tokens_through(getattr(block, "mlp", None) or block.feed_forward) as seen:
        hookscope.generate(model, [[5]], 1)
        seen.clear()
        replies = hookscope.generate(model, prompts, 6)
    assert ids_of(replies) == [greedy_by_hand(model, prompt, 6, [end]) for prompt in prompts]
    assert sum(seen) == 104 + sum(min(5, len(reply.ids)) for reply in replies)


def test_the_checkpoints_settings_change_nothing(model):
    expected = greedy_by_hand(model, [5, 6, 7], 4)
    settings = {"suppress_tokens": expected, "forced_eos_token_id": 2, "encoder_repetition_penalty": 9.0}
    vars(model.generation_config).update(settings, num_return_sequences=2, do_sample=True, repetition_penalty=5.0)
    assert ids_of(hookscope.generate(model, [[5, 6, 7]], 4)) == [expected]


def test_a_stop_string_ends_a_reply(model, tokenizer):
    (whole,) = hookscope.generate(model, ["Hello"], 30, tokenizer=tokenizer)
    stop = next(letter for letter in whole.text[3:] if letter.isascii() and letter not in whole.text[:3])
    (reply,) = hookscope.generate(model, ["Hello"], 30, ["never said", stop], tokenizer=tokenizer)
    assert (reply.text, reply.cut_off) == (whole.text.split(stop)[0], False)
    assert len(reply.ids) < 30


def test_a_reply_ends_at_the_models_limit():
    model = tiny("gpt2", n_positions=20)
    (reply,) = hookscope.generate(model, [random_ids(17)], 10)
    assert (reply.ids, reply.cut_off) == (greedy_by_hand(model, random_ids(17), 3), True)


def test_sampling_is_seeded_and_follows_the_model(model):
    def sample(seed, rows=3, count=6, **settings):
        return ids_of(hookscope.generate(model, [[5, 6]] * rows, count, temperature=0.5, seed=seed, **settings))

    assert sample(0) == sample(0) != sample(1)
    assert sample(0, rows=5)[:3] == sample(0)
    top = (model(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).topk(3)
    counts = Counter(token for ids in sample(0, 2000, 1, top_k=3) for token in ids or [2])
    assert [counts[n] / 2000 for n in top.indices.tolist()] == pytest.approx(top.values.softmax(0).tolist(), abs=0.04)


@pytest.mark.parametrize("settings", [{"max_new_tokens": 0}, {"stop": ""}, {"top_k": 3}, {"temperature": -1}])
def test_bad_settings(model, settings):
    with pytest.raises(HookscopeError, match=next(iter(settings))):
        hookscope.generate(model, [[5]], **settings)


@pytest.mark.parametrize("temperature", [1e-45, 1e-320])
def test_a_temperature_next_to_zero_is_greedy(model, temperature):
    (reply,) = hookscope.generate(model, [[5, 6]], 4, temperature=temperature)
    assert reply.ids == greedy_by_hand(model, [5, 6], 4)


@pytest.mark.parametrize(
    "prompt", ["Tags:\n<think> opens a thought.\nA:", "<start_of_turn>user\n<think>Hi<end_of_turn>\n"]
)
def test_a_prompt_that_only_speaks_of_a_thought_opens_none(model, tokenizer, saying, prompt):
    saying("Four.")
    assert hookscope.generate(model, [prompt], tokenizer=tokenizer)[0].text == "Four."


def test_a_prompt_goes_on_where_its_tokenizer_would_end_it(model):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode("Hello")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    expected = greedy_by_hand(model, ids, 6)
    assert tokenizer.encode("Hello") == [*ids, 2] and expected != greedy_by_hand(model, [*ids, 2], 6)
    assert ids_of(hookscope.generate(model, ["Hello"], 6, tokenizer=tokenizer)) == [expected]
    scores = hookscope.score(model, ["Hello"], [expected], tokenizer=tokenizer)
    assert scores.per_token[0] == pytest.approx(logprobs_of(model, ids, expected), abs=1e-4)
    assert hookscope.extract(model, ["Hello"], tokenizer=tokenizer).rows[0]["hookscope_tokens"] == len(ids) + 1
