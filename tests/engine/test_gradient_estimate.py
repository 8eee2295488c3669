"""The gradient screen and the kept keys and values, against the model's own forward and autograd."""

import numpy as np
import pytest
import torch
from scipy.special import logit
from support import blinded, blocks_of, footprint, gemma4, logprobs_of, random_ids, tiny, tokens_through

import hookscope
from hookscope.core.options import Options
from hookscope.core.rows import Row
from hookscope.engine import gradient_estimate, spill
from hookscope.engine.engine import Engine
from hookscope.engine.logprobs import score_rows
from hookscope.hooks import attention_call
from hookscope.model.loading import ModelSource

PROMPT, ANSWER, SPANS = random_ids(30), random_ids(7), np.array([[2, 9], [22, 26], [26, 29], [0, 0]])
CONTEXT = " ".join(f"Fact {n} holds." for n in range(9))


def engine_on(model):
    return Engine.on(ModelSource(model, None, Options()).stack)


def by_autograd(model, gates):
    """The log-odds, and each head's gradient at its own mask, scaled by 1 / (1 - the span's share)."""
    masks, first = [], len(PROMPT) - 1

    def gate(_block, args, kwargs):
        mask = kwargs["attention_mask"].expand(1, 4, -1, -1).clone()
        for (start, stop), own in zip(SPANS, gates.T):
            mask[..., first:, start:stop] += torch.tensor(own, dtype=torch.float32)[:, None]
        masks.append(mask.requires_grad_())
        return args, kwargs | {"attention_mask": mask}

    hooks = [block.register_forward_pre_hook(gate, with_kwargs=True) for block in blocks_of(model)]
    output = model(torch.tensor([PROMPT + ANSWER[:-1]]), use_cache=False, output_attentions=True)
    for hook in hooks:
        hook.remove()
    odds = output.logits[0, first:].double().softmax(-1)[range(len(ANSWER)), ANSWER].logit()
    gradients, shares = (
        torch.cat(own)[:, :, first:] for own in (torch.autograd.grad(odds.sum(), masks), output.attentions)
    )
    drops = [gradients[..., a:b].sum(-1) / (1 - shares[..., a:b].sum(-1)).clamp(min=0.05) for a, b in SPANS]
    return odds.detach().numpy(), torch.stack(drops).sum((1, 2)).detach().numpy()


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mistral", "gemma2", "gpt_oss", "qwen3_moe"])
def test_the_screen_is_autograds(family, monkeypatch):
    monkeypatch.setattr(attention_call, "SCORES_AT_ONCE", 2000)
    model, row = tiny(family, "eager"), Row.of(0, PROMPT, ANSWER)
    gates = -np.random.default_rng(0).uniform(0, 2, (2, len(ANSWER), len(SPANS)))
    gates[1, 3:, 1] = -np.inf
    with engine_on(model) as engine:
        assert gradient_estimate.obstacle(engine, ()) is None
        with engine.keeping(row) as past:
            engine.last_states([row])
            found = gradient_estimate.estimate(engine, past, SPANS, gates)
    for variant in range(2):
        odds, drops = by_autograd(tiny(family, "eager"), gates[variant])
        assert found.odds[variant] == pytest.approx(odds, abs=1e-4)
        assert found.drops[variant] == pytest.approx(drops, abs=1e-3) and np.abs(drops).max() > 0.05


@pytest.mark.parametrize("budget", [0, 1 << 20], ids=["on disk", "in memory"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_rows_run_from_where_they_leave_the_kept_one(family, budget, monkeypatch):
    monkeypatch.setattr(spill, "_ON_CPU", budget)
    model, prompts = tiny(family), [PROMPT[:20] + PROMPT[25:], PROMPT[:4] + PROMPT[6:], PROMPT[1:], PROMPT[:20], PROMPT]
    with engine_on(model) as engine:
        score_rows(engine, [row := Row.of(0, PROMPT, ANSWER)])
        with engine.keeping(row):
            score_rows(engine, [row])
            with tokens_through(blocks_of(model)[0].mlp) as seen:
                found = score_rows(engine, [Row.of(0, prompt, ANSWER) for prompt in prompts])
    assert sum(seen) == 5 + 24 + 29 + 1 + 1 + 5 * (len(ANSWER) - 1)
    assert np.stack(found.per_token) == pytest.approx(
        np.stack([logprobs_of(model, p, ANSWER) for p in prompts]), abs=1e-4
    )


def estimate(model, tokenizer, context=CONTEXT, answer="Fact 3.", **options):
    return hookscope.attribute(model, "Which?", context, answer, "estimate", tokenizer=tokenizer, **options)


def test_an_estimate_costs_the_prompt_once_whatever_the_sources(model, tokenizer):
    for context in ["abcd" * 29 + "ab"] * 2, ["abcd"] * 40:
        with tokens_through(blocks_of(model)[0].mlp) as seen:
            estimate(model, tokenizer)
            seen.clear()  # of the proofs
            found = estimate(model, tokenizer, context)
        assert sum(seen) == 260 + 2 * 2 * 7  # the answer's tokens, in two variants, up and down
        assert found.method == "estimate" and not found.measured.any() and not found.notes


def test_a_long_answer_is_screened_in_chunks(model, tokenizer, monkeypatch):
    whole = estimate(model, tokenizer, answer="Fact 3 holds, and so does fact 4.")
    monkeypatch.setattr(gradient_estimate, "_CHUNK", 16)
    chunked = estimate(model, tokenizer, answer=whole.answer)
    assert np.corrcoef(chunked.per_token.ravel(), whole.per_token.ravel())[0, 1] > 0.8
    assert chunked.per_token[:, -1] == pytest.approx(whole.per_token[:, -1], abs=0.02)


def test_it_needs_no_gradient_mode_and_leaves_the_model_as_it_was(model, tokenizer, saved):
    model.lm_head.requires_grad_(False)
    before = footprint(model), [weight.requires_grad for weight in model.parameters()]
    with torch.inference_mode():
        found = estimate(model, tokenizer)
    assert before == (footprint(model), [weight.requires_grad for weight in model.parameters()])
    assert all(weight.grad is None for weight in model.parameters()) and torch.is_grad_enabled()
    streamed = estimate(saved, None, stream_weights=True, device="cpu")
    assert found.method == streamed.method == "estimate" and streamed.scores == pytest.approx(found.scores, abs=1e-4)


@pytest.mark.parametrize("tokens", ["all", "last:3", "from-last"])
def test_an_edit_reaches_the_kept_rows_and_the_screen(model, tokenizer, tokens):
    plain = estimate(model, tokenizer)
    with hookscope.steer(model, vector=torch.linspace(-1, 1, 32), layer=1, tokens=tokens):
        auto, exact, edited = (
            hookscope.attribute(model, "Which?", CONTEXT, "Fact 3.", method, tokenizer=tokenizer)
            for method in ("auto", "delete", "estimate")
        )
    assert auto.scores[auto.measured] == pytest.approx(exact.scores[auto.measured], abs=1e-4) and not auto.notes
    assert np.abs(edited.scores - plain.scores).max() > 1e-2


def test_other_models_keep_the_other_ways(tokenizer, monkeypatch):
    assert estimate(tiny("lfm2"), tokenizer).method == "coarse to fine"
    assert estimate(gemma4(), tokenizer).method == "knock-out"
    real = gradient_estimate.GatedAttention.__call__
    monkeypatch.setattr(gradient_estimate.GatedAttention, "__call__", lambda *args: 1.01 * real(*args))
    found = estimate(tiny(), tokenizer)
    assert found.method == "knock-out" and "in its gradient" in found.notes[0]


def test_an_estimate_is_near_the_real_knock_out_of_a_small_span():
    """No gradient is in the expected value."""
    model, row, span = tiny(attention="eager", initializer_range=0.03), Row.of(0, PROMPT, ANSWER[:1]), (3, 4)
    with engine_on(model) as engine, engine.keeping(row) as past:
        engine.last_states([row])
        found = gradient_estimate.estimate(engine, past, np.array([span]), np.zeros((1, 1, 1))).drops.item()
    plain = logprobs_of(model, PROMPT, ANSWER[:1])
    with blinded(model, span, len(PROMPT) - 1):
        closed = logprobs_of(model, PROMPT, ANSWER[:1])
    assert found == pytest.approx(float(logit(np.exp(plain[0])) - logit(np.exp(closed[0]))), rel=0.15)
