"""What is known of particular kernels, which the simulated device does not have, played on a CPU."""

import numpy as np
import pytest
import torch
from support import EXACT, alone, blinded, branching, greedy_by_hand, random_ids, tiny, worst
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hookscope
from hookscope.engine.mixers import kernels
from hookscope.hooks import attention_call
from hookscope.model.compat import torch_api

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
    assert torch.allclose(SDPA(query, keys, keys, torch_api.causal_to_the_end(3, 7)), expected)
    assert torch_api.causal_to_the_end(4096, 131072).untyped_storage().nbytes() == 0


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
