"""Whose states the lens takes, and how it runs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import EXACT, branching, states_of, tiny

import hookscope
from hookscope import HookscopeError


def captured(model):
    with torch.no_grad(), hookscope.capture(model.model) as cap:
        model.model(torch.tensor([[5, 6, 7]]))
    return cap.activations


@pytest.mark.parametrize("way", ["loaded", "folder", "streamed", "captured", "bfloat16"])
def test_a_model_is_known_again_and_told_from_its_twin(way, model, saved):
    acts = {
        "loaded": lambda: hookscope.extract(model, branching()).select([0]),
        "folder": lambda: hookscope.extract(saved, branching()),
        "streamed": lambda: hookscope.extract(saved, branching(), stream_weights=True),
        "captured": lambda: captured(model),
        "bfloat16": lambda: hookscope.extract(saved, branching(), dtype="bfloat16"),
    }[way]()
    assert (hookscope.logit_lens(model, acts).top_ids == hookscope.logit_lens(saved, acts).top_ids).all()
    with pytest.raises(HookscopeError, match="another model"):
        hookscope.logit_lens(tiny(seed=1), acts)


def test_an_earlier_run_is_judged_by_what_it_says(model):
    acts = hookscope.extract(model, branching())
    del acts.manifest["weight_samples"]
    hookscope.logit_lens(model, acts)
    with pytest.raises(HookscopeError, match="differ in their weights"):
        hookscope.logit_lens(tiny(seed=1), acts)
    with pytest.raises(HookscopeError, match="another model"):
        hookscope.logit_lens(tiny("qwen2"), acts)


def test_the_plan_is_obeyed():
    model = tiny("bloom")
    with pytest.raises(HookscopeError, match="cannot take the block-wise plan"):
        hookscope.logit_lens(model, hookscope.extract(model, branching()), plan="block-wise")


def test_states_without_the_stream(model):
    with pytest.raises(HookscopeError, match="Extract them again with sites='resid'"):
        hookscope.logit_lens(model, hookscope.extract(model, branching(), sites="mlp"))


def by_hand(model, ids):
    """[tokens, layers, vocabulary], with Gemma's cap."""
    with torch.no_grad():
        return (1.5 * torch.tanh(model.lm_head(model.model.norm(states_of(model, ids))) / 1.5)).log_softmax(-1)


@pytest.mark.parametrize("way", ["auto", "padded", "run", "on disk"])
def test_every_token_of_prompts_or_of_a_run(way, monkeypatch):
    model, prompts = tiny("gemma2", "eager", final_logit_softcapping=1.5), branching()
    monkeypatch.setattr("hookscope.engine.spill._ON_CPU", 0 if way == "on disk" else 1 << 20)
    monkeypatch.setattr("hookscope.api.lens.SHARD_BYTES", 4000)
    if way == "run":
        lens = hookscope.logit_lens(model, hookscope.extract(model, prompts, tokens="all"), tokens="all")
    else:
        lens = hookscope.logit_lens(model, prompts, plan="padded" if way == "padded" else "auto", chunk_tokens=16)
    expected = torch.cat([by_hand(model, ids) for ids in prompts])
    answers = expected[:, -1].argmax(1)
    followed = expected[range(len(answers)), :, answers]
    assert lens.offsets.tolist() == np.cumsum([0, *map(len, prompts)]).tolist()
    assert lens.answer_ids.tolist() == answers.tolist() and lens.logprob == pytest.approx(followed.numpy(), abs=EXACT)
    assert lens.top_logprobs == pytest.approx(expected.topk(5).values.numpy(), abs=EXACT)
    low, high = (1 + (expected > followed[..., None] + slack).sum(2).numpy() for slack in (1e-5, -1e-5))
    assert ((low <= lens.rank) & (lens.rank <= high)).all()
    assert lens.frame().query("layer == 0").token.tolist() == sum(prompts, [])


def test_a_run_says_what_is_left_out_and_answers_serve_all_of_a_rows_tokens(model, tokenizer):
    acts = hookscope.extract(model, ["Hi", "So é"], tokens="all", tokenizer=tokenizer)
    last = hookscope.logit_lens(model, acts)
    assert last.rank.shape == (2, 4) and "7 vectors left out, which tokens='all' reads" in repr(last)
    of_run = hookscope.logit_lens(model, acts, [7, 8], tokens="after-first", layers=[1, 2], tokenizer=tokenizer)
    how = {"tokens": "after-first", "layers": [1, 2], "keep_logits": True, "tokenizer": tokenizer}
    lens = hookscope.logit_lens(model, ["Hi", "So é"], [7, 8], **how)
    assert lens.answer_ids.tolist() == [7] * 2 + [8] * 5 and of_run.logprob == pytest.approx(lens.logprob, abs=EXACT)
    assert lens.logits.log_softmax(-1)[2:, :, 8].numpy() == pytest.approx(lens.logprob[2:], abs=EXACT)
    assert lens.frame().position[::2].tolist() == of_run.frame().position[::2].tolist() == [1, 2, 1, 2, 3, 4, 5]
    cells = lens.plot(row=1, positions=range(2, 4)).axes[0]
    assert cells.images[0].get_array().data == pytest.approx(np.exp(lens.top_logprobs[3:5, :, 0]).T)
    assert len(cells.texts) == 4 and lens._repr_html_().count("<details") == 2
    with pytest.raises(HookscopeError, match="extract with that choice"):
        hookscope.logit_lens(model, acts, tokens="user")


def test_a_runs_folder_is_not_taken_for_a_prompt(model, tmp_path):
    hookscope.extract(model, [[5]], out=tmp_path)
    with pytest.raises(HookscopeError, match="hookscope.load"):
        hookscope.logit_lens(model, str(tmp_path))


def test_logits_that_cannot_fit_are_refused(model, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000))
    with pytest.raises(HookscopeError, match="leave out keep_logits"):
        hookscope.logit_lens(model, branching(), keep_logits=True)
