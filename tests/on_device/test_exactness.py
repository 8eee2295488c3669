"""The ways that only an accelerator takes, in float32 against the plain forward on a CPU."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    EXACT,
    alone,
    blinded,
    greedy_by_hand,
    logprobs_of,
    random_ids,
    states_of,
    tiny,
    tokens_through,
    worst,
)

import hookscope
from hookscope import HookscopeError, HookscopeWarning
from hookscope.engine import spot_checks
from hookscope.engine.mixers import kernels
from hookscope.hooks import attention_call


def forest(seed, count=14):
    """Rows that branch off each other anywhere, lie within one another, or share nothing."""
    rng, rows = np.random.default_rng(seed), [random_ids(90, seed)]
    for n in range(count):
        stem = rows[rng.integers(len(rows))][: rng.choice([0, 1, 2, 5, 40, 85])]
        rows.append(stem + random_ids(int(rng.choice([0, 1, 3, 20, 70])), 100 * seed + n) or [5])
    return rows


@pytest.mark.usefixtures("unchecked")
class TestTrees:
    @pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "lfm2", "qwen3_5_text"])
    def test_any_tree_in_any_chunks(self, family, device):
        on_cpu = tiny(family, "eager" if family == "gemma2" else None)
        model = copy.deepcopy(on_cpu).to(device)
        for seed, (chunk, tokens) in enumerate([(None, "all"), (100, "all"), (48, "last")]):
            states = [states_of(on_cpu, ids)[-1 if tokens == "last" else 0 :] for ids in forest(seed)]
            acts = hookscope.extract(model, forest(seed), tokens=tokens, chunk_tokens=chunk, plan="block-wise")
            assert worst(acts.tensor(), torch.cat(states)) < EXACT

    @pytest.mark.parametrize("family", ["llama", "gpt_oss"])
    def test_a_knock_out_for_each_row_without_a_fused_kernel(self, family, device, monkeypatch):
        monkeypatch.setattr(kernels, "is_fused", lambda _: False)
        monkeypatch.setattr(attention_call, "SCORES_AT_ONCE", 2000)
        prompts, on_cpu = [random_ids(40, n) for n in range(12)], tiny(family, "eager")
        expected, model = [], tiny(family).to(device)
        for n, ids in enumerate(prompts):
            with blinded(on_cpu, (24 + n, 26 + n), 26 + n):
                expected.append(alone(on_cpu, [ids]))
        with hookscope.knock_out(model, spans=[(24 + n, 26 + n) for n in range(12)]):
            assert worst(hookscope.extract(model, prompts, plan="block-wise").tensor(), torch.cat(expected)) < EXACT

    @pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
    def test_replies_and_scores(self, family, device):
        on_cpu, model, prompts = tiny(family), tiny(family).to(device), forest(3, 6)
        replies = hookscope.generate(model, prompts, 4)
        assert [reply.ids for reply in replies] == [greedy_by_hand(on_cpu, ids, 4) for ids in prompts]
        found = hookscope.score(model, prompts, [[20, 30]] * 7).logprob
        assert found == pytest.approx([logprobs_of(on_cpu, ids, [20, 30]).sum() for ids in prompts], abs=EXACT)

    def test_a_function_of_scores_gets_only_those_of_its_span(self, model):
        def results(model):
            def function(scores):
                seen.update(scores.detach().cpu().double().round(decimals=2).tolist())
                return 2 * scores + 1

            seen = set()
            with hookscope.edit_attention(model, function, spans=(2, 4), heads=["0.1", "0.2"], tokens="last:2"):
                seen.clear()
                states, scores = hookscope.extract(model, [random_ids(9)]).tensor(), set(seen)
                return states, hookscope.gradients(model, [random_ids(9)], [[20]], layers=0).tensor(), scores

        found, expected = results(model), results(tiny())
        assert worst(found[0], expected[0]) < EXACT and worst(found[1], expected[1]) < 1e-3 and found[2] == expected[2]


FAULTY = [[5] * 20 + [7] * 20, [5] * 20 + [9] * 25]


@pytest.fixture
def unknown_fault(monkeypatch):
    """A kernel that is wrong at a length which the proof does not meet."""
    real = kernels.scaled_dot_product_attention

    def kernel(query, *args, **more):
        output = real(query, *args, **more)
        return output.flip(2) if query.shape[2] == 45 else output

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", kernel)


@pytest.mark.usefixtures("unknown_fault")
class TestAFaultThatOnlyRealWorkShows:
    def test_would_be_silently_wrong(self, model, unchecked):
        assert worst(hookscope.extract(model, FAULTY).tensor(), alone(tiny(), FAULTY)) > 0.1

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("tokens", ["last", "all", "mean"])
    def test_is_caught_and_mended(self, model, tokens, dtype):
        with pytest.warns(HookscopeWarning, match="differed from the plain forward .* padded plan"):
            acts = hookscope.extract(model.to(dtype), FAULTY, tokens=tokens)
        states = [states_of(model, ids) for ids in FAULTY]
        expected = {"last": [one[-1:] for one in states], "all": states, "mean": [one.mean(0)[None] for one in states]}
        assert worst(acts.tensor(), torch.cat(expected[tokens])) < (EXACT if dtype == torch.float32 else 0.05)
        for found in (acts, hookscope.extract(model, FAULTY)):
            assert found.manifest["plan"]["name"] == "padded" and "real work" in found.manifest["plan"]["reason"]

    def test_is_not_taken_for_the_rounding_of_experts(self, device):
        with pytest.warns(HookscopeWarning, match="differed from the plain forward"):
            hookscope.extract(tiny("qwen3_moe").to(device, torch.bfloat16), FAULTY)

    def test_stops_a_stored_run_with_streamed_weights(self, saved, device, tmp_path):
        with pytest.raises(HookscopeError, match="in doubt"):
            hookscope.extract(saved, FAULTY, out=tmp_path, device=str(device), stream_weights=True)

    def test_in_a_prefill(self, model):
        with pytest.warns(HookscopeWarning, match="real work"):
            replies = hookscope.generate(model, FAULTY, 3)
        expected = [(greedy_by_hand(tiny(), ids, 3), "cache") for ids in FAULTY]
        assert [(one.ids, one.decoder) for one in replies] == expected

    def test_where_the_plan_was_asked_for(self, model):
        with pytest.warns(HookscopeWarning), pytest.raises(HookscopeError, match="real work"):
            hookscope.extract(model, FAULTY, plan="block-wise")


def test_checks_take_a_twentieth_of_the_time(model, monkeypatch):
    """On a clock that counts the tokens through a block."""
    prompts, checked, real = [random_ids(40, n) for n in range(400)], [], spot_checks.plain_states
    monkeypatch.setattr(spot_checks, "plain_states", lambda *args: checked.extend(args[1]) or real(*args))
    with tokens_through(model.model.layers[0].mlp) as seen:
        monkeypatch.setattr(spot_checks, "time", SimpleNamespace(perf_counter=lambda: sum(seen)))
        hookscope.extract(model, prompts, shard_rows=20)
    assert 10 <= len(checked) <= 0.05 * len(prompts)


def test_a_function_gets_its_states_on_the_device_in_generate_too(device):
    model, vector = tiny().to(device), torch.ones(32, device=device)
    (reply,) = hookscope.generate(model, [[5, 6, 7]], 2, probes={"sum": lambda states: states @ vector})
    assert reply.readings["sum"] == pytest.approx(
        states_of(model, [5, 6, 7, *reply.ids])[2:-1].sum(2).numpy(), abs=1e-3
    )
