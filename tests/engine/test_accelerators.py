"""The attention code for accelerators, run on a CPU, with what is known of their kernels emulated."""

import pytest
import torch
from support import EXACT, alone, branching, random_ids, tiny, worst

import hookscope
from hookscope.engine.mixers import kernels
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
    monkeypatch.setattr(kernels, "SCORES_AT_ONCE", 6000)
    model, prompts = tiny(family), [random_ids(300), random_ids(300)[:200] + random_ids(30)]
    assert worst(hookscope.extract(model, prompts, plan="block-wise").tensor(), alone(model, prompts)) < EXACT
    assert max(max(query.shape[1] * mask.numel(), keys.numel()) for query, keys, _, mask in calls) <= 6000


def test_the_causal_bias_for_cuda_reserves_no_memory():
    query, keys = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    expected = SDPA(query, keys, keys, torch.ones(3, 7, dtype=torch.bool).tril(4))
    assert torch.allclose(SDPA(query, keys, keys, compat.causal_to_the_end(3, 7)), expected)
    assert compat.causal_to_the_end(4096, 131072).untyped_storage().nbytes() == 0
