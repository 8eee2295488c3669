"""The attention code for accelerators, run on a CPU, with what is known of their kernels emulated."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import EXACT, alone, blinded, branching, greedy_by_hand, random_ids, states_of, tiny, tokens_through, worst
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hookscope
from hookscope import HookscopeWarning
from hookscope.engine import spot_checks
from hookscope.engine.mixers import kernels
from hookscope.hooks import attention_call
from hookscope.model import compat

SDPA = kernels.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(kernels, "on_cpu", lambda _: False)


@pytest.fixture
def calls(monkeypatch):
    seen = []

    def watched(*tensors, scale):
        seen.append(tensors)
        return SDPA(*tensors, scale=scale)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", watched)
    return seen


def test_a_block_with_one_query_reads_its_own_row_of_the_mask(model, monkeypatch):
    def memory_efficient(query, keys, values, mask, scale):
        """torch 2.13's kernel takes such a block's heads for its queries, if they all have the same keys in memory."""
        if query.shape[2] % 64 == 1 and keys.stride(1) == values.stride(1) == 0:
            mask = mask.clone()
            mask[..., -1, :] = mask[..., 0, :]
        return SDPA(query, keys, values, mask, scale=scale)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", memory_efficient)
    prompts = [[5] * 20 + [7] * 20, [5] * 20 + [9] * 25]
    assert worst(hookscope.extract(model, prompts, plan="block-wise").tensor(), alone(model, prompts)) < EXACT


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_kernels_get_the_layouts_of_transformers(key_heads, calls):
    hookscope.extract(tiny(num_key_value_heads=key_heads), branching(), plan="block-wise", chunk_tokens=16)
    assert calls
    for query, keys, values, mask in calls:
        assert query.shape[:2] == keys.shape[:2] == values.shape[:2] == (1, 4)
        assert mask.shape == (1, 1, query.shape[2], keys.shape[2])
        assert all(one.is_contiguous() for one in (query, keys, values, mask))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_call_is_bounded_whatever_the_prompt(family, calls, monkeypatch):
    monkeypatch.setattr(attention_call, "SCORES_AT_ONCE", 6000)
    model, prompts = tiny(family), [random_ids(300), random_ids(300)[:200] + random_ids(30)]
    assert worst(hookscope.extract(model, prompts, plan="block-wise").tensor(), alone(model, prompts)) < EXACT
    assert max(max(query.shape[1] * mask.numel(), keys.numel()) for query, keys, _, mask in calls) <= 6000


def test_the_causal_bias_for_cuda_reserves_no_memory():
    query, keys = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    expected = SDPA(query, keys, keys, torch.ones(3, 7, dtype=torch.bool).tril(4))
    assert torch.allclose(SDPA(query, keys, keys, compat.causal_to_the_end(3, 7)), expected)
    assert compat.causal_to_the_end(4096, 131072).untyped_storage().nbytes() == 0


FAULTY = [[5] * 20 + [7] * 20, [5] * 20 + [9] * 25]  # one tile of 65 queries


@pytest.fixture
def unknown_fault(monkeypatch):
    """Which no tile of the proof meets."""

    def kernel(query, keys, values, mask, scale):
        output = SDPA(query, keys, values, mask, scale=scale)
        return output.flip(2) if query.shape[2] == 65 else output

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", kernel)


@pytest.mark.usefixtures("unknown_fault")
class TestAFaultThatOnlyRealWorkShows:
    def test_would_be_silently_wrong(self, model, monkeypatch):
        monkeypatch.setattr(spot_checks, "_PROVEN_TOKENS", 1000)
        assert worst(hookscope.extract(model, FAULTY).tensor(), alone(model, FAULTY)) > 0.1

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("tokens", ["last", "all", "mean"])
    def test_is_caught_and_mended(self, model, tokens, dtype, tmp_path):
        with pytest.warns(HookscopeWarning, match="differed from the plain forward .* padded plan"):
            acts = hookscope.extract(model.to(dtype), FAULTY, tokens=tokens, out=tmp_path if tokens == "all" else None)
        states = [states_of(model, ids) for ids in FAULTY]
        expected = {"last": [one[-1:] for one in states], "all": states, "mean": [one.mean(0)[None] for one in states]}
        assert worst(acts.tensor(), torch.cat(expected[tokens])) < (EXACT if dtype == torch.float32 else 0.05)
        for found in (acts, hookscope.extract(model, FAULTY)):
            assert found.manifest["plan"]["name"] == "padded" and "real work" in found.manifest["plan"]["reason"]

    def test_in_a_prefill(self, model):
        with pytest.warns(HookscopeWarning, match="real work"):
            replies = hookscope.generate(model, FAULTY, 3)
        assert [(one.ids, one.decoder) for one in replies] == [
            (greedy_by_hand(model, ids, 3), "cache") for ids in FAULTY
        ]

    def test_where_the_plan_was_asked_for(self, model):
        with pytest.warns(HookscopeWarning), pytest.raises(hookscope.HookscopeError, match="real work"):
            hookscope.extract(model, FAULTY, plan="block-wise")


def test_checks_take_a_twentieth_of_the_time(model, monkeypatch):
    """On a clock that counts the tokens through a block."""
    prompts, checked, real = [random_ids(40, n) for n in range(400)], [], spot_checks.plain_states
    monkeypatch.setattr(spot_checks, "plain_states", lambda *args: checked.extend(args[1]) or real(*args))
    with tokens_through(model.model.layers[0].mlp) as seen:
        monkeypatch.setattr(spot_checks, "time", SimpleNamespace(perf_counter=lambda: sum(seen)))
        hookscope.extract(model, prompts, shard_rows=20)
    assert 10 <= len(checked) <= 0.05 * len(prompts)


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_knock_out_under_flash_attention(plan, tokenizer, monkeypatch):
    def flash(module, query, key, value, attention_mask, **more):
        assert attention_mask is None, "flash attention takes no mask for pairs of tokens"
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, None, **more)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "maskless", flash)
    model, eager, ids = tiny(attention="maskless"), tiny(attention="eager"), random_ids(12)
    with blinded(eager, (2, 5), 5):
        expected, reply = alone(eager, [ids]), greedy_by_hand(eager, ids, 3)
    with hookscope.knock_out(model, spans=(2, 5)):
        assert worst(hookscope.extract(model, [ids], plan=plan).tensor(), expected) < EXACT
        assert hookscope.generate(model, [ids], 3, plan=plan)[0].ids == reply
        assert worst(alone(model, [ids]), expected) < EXACT  # the caller's own pass
    assert model.config._attn_implementation == "maskless"
    if plan == "auto":
        asked = "Who?", "A cat sat. A cow ran.", "cat"
        found, wanted = (hookscope.attribute(one, *asked, by_layer=True, tokenizer=tokenizer) for one in (model, eager))
        assert np.isfinite(found.by_layer).any() and np.allclose(
            found.by_layer, wanted.by_layer, atol=1e-3, equal_nan=True
        )


@pytest.mark.parametrize(("capability", "most"), [(7, 6000), (8, 4 * 100 * 100)])
def test_bfloat16_without_a_fused_kernel_is_bounded(capability, most, calls, monkeypatch):
    monkeypatch.setattr(attention_call, "SCORES_AT_ONCE", 6000)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 5))
    query, mask = torch.randn(1, 4, 100, 8).bfloat16(), torch.full((100, 100), -torch.inf).triu(1).bfloat16()
    kernels._in_bounded_calls(query, query, query, mask.__getitem__, True, 1.0)
    assert max(4 * asking.shape[2] * 100 for asking, *_ in calls) == most


def test_the_gradients_check_asks_no_kernel_for_the_masks_gradient_alone(model, tokenizer, calls):
    hookscope.attribute(model, "Why?", "It is old. It is red.", "Old.", "estimate", tokenizer=tokenizer)
    assert (with_gradient := [query.requires_grad for query, _, _, mask in calls if mask.requires_grad])
    assert all(with_gradient)
