"""Blocks that are not plain attention: recurrent, indexed, chunked, or with keys from another block."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support import (
    EXACT,
    alone,
    branching,
    gemma4,
    greedy_by_hand,
    logprobs_of,
    padded,
    random_ids,
    tiny,
    tokens_through,
    worst,
)

import hookscope
from hookscope.engine import proof
from hookscope.engine.mixers import recurrent

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="these need transformers 5")

DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_d_state": 4, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_chunk_size": 8}
INDEX = {"hc_lowrank": 8, "indexer_n_heads": 4, "indexer_head_dim": 16, "indexer_budget": 16}
BUILDERS = {
    "gemma4": gemma4,
    "falcon_h1": lambda: tiny("falcon_h1", **MAMBA),
    "llama4": lambda: tiny(
        "llama4_text",
        head_dim=8,
        attention_chunk_size=10,
        intermediate_size_mlp=48,
        floor_scale=6,
        no_rope_layer_interval=2,
    ),
    "qwen4": lambda: tiny(
        "qwen4_text",
        head_dim=16,
        layer_types=["linear_attention", "indexed_attention", "linear_attention"],
        **DELTA,
        **INDEX,
    ),
}
# Given several tokens, their blocks start from an empty state, whatever the cache holds.
FORGETFUL = {
    "mamba": {},
    "falcon_mamba": {"state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("name", BUILDERS)
def test_states_scores_and_replies(name):
    model, prompts = BUILDERS[name](), branching()
    acts = hookscope.extract(model, prompts, plan="block-wise", chunk_tokens=16)
    assert worst(acts.tensor(), alone(model, prompts)) < EXACT
    scores = hookscope.score(model, prompts[:3], [[5, 6]] * 3)
    assert np.allclose(scores.per_token, [logprobs_of(model, ids, [5, 6]) for ids in prompts[:3]], atol=EXACT)
    replies = hookscope.generate(model, prompts[:3], 3)
    assert [reply.ids for reply in replies] == [greedy_by_hand(model, ids, 3) for ids in prompts[:3]]


def test_an_edit_has_the_streams_width_where_that_is_not_the_configs():
    model, ids = BUILDERS["qwen4"](), random_ids(9)
    before = hookscope.extract(model, [ids]).layer(1)
    assert before.shape[1] > model.config.hidden_size
    with hookscope.steer(model, layer=1, vector=before[0]):
        assert worst(hookscope.extract(model, [ids]).layer(1), 2 * before) < EXACT


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_shared_text_passes_a_recurrent_block_once(family):
    model, stem = tiny(family), random_ids(40)
    prompts = [stem + [n, n + 1] for n in range(5, 10)]
    block = model.model.layers[0]
    with tokens_through(getattr(block, "mlp", None) or block.feed_forward) as seen:
        hookscope.extract(model, prompts[:1])
        seen.clear()
        hookscope.extract(model, prompts)
    assert sum(seen) == 40 + 5 * 2


@pytest.mark.parametrize("family", FORGETFUL)
class TestBlocksThatForgetTheirState:
    def test_would_be_silently_wrong(self, family, monkeypatch):
        monkeypatch.setattr(proof, "distance", lambda *_: mock.Mock(objection=None))
        monkeypatch.setattr(recurrent, "_call_doubting", lambda call, state: call(state))
        model = tiny(family, **FORGETFUL[family])
        acts = hookscope.extract(model, branching(), plan="block-wise")
        assert worst(acts.tensor(), alone(model, branching())) > 3 * EXACT

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_are_caught_by_the_proof(self, family, dtype):
        model = tiny(family, **FORGETFUL[family]).to(dtype)
        acts = hookscope.extract(model, branching())
        assert acts.manifest["plan"]["name"] == "padded"
        assert "ignore the state" in acts.manifest["plan"]["reason"]
        assert worst(acts.tensor(), alone(model, branching())) < (EXACT if dtype == torch.float32 else 0.1)


def test_shared_keys_under_the_callers_own_passes():
    model, prompts = gemma4(), [random_ids(12), random_ids(5)]
    batch, vector = padded(prompts, "left"), torch.ones(32)
    with torch.no_grad(), hookscope.capture(model) as cap:
        assert model(**batch, logits_to_keep=1).logits.shape[1] == 1
        model.generate(**batch, max_new_tokens=2)
    assert worst(cap.activations.tensor(), alone(model, prompts * 2)) < EXACT
    with torch.no_grad(), hookscope.steer(model, layer=3, vector=vector):
        steered = model(torch.tensor(prompts[:1]), logits_to_keep=1).logits[0]
    with torch.no_grad(), model.model.layers[2].register_forward_hook(lambda _m, _a, state: state + vector):
        assert worst(steered, model(torch.tensor(prompts[:1])).logits[0, -1:]) < EXACT


def test_a_head_that_also_reads_earlier_blocks():
    class Skipping(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **_):
            states = self.model(input_ids, attention_mask, output_hidden_states=True, use_cache=False).hidden_states
            return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(states[1] + states[-1]) / 2)

    model, prompts = Skipping(tiny().config).eval(), branching()[:3]
    scores = hookscope.score(model, prompts, [[5, 6]] * 3)
    assert np.allclose(scores.per_token, [logprobs_of(model, ids, [5, 6]) for ids in prompts], atol=EXACT)
    assert hookscope.generate(model, prompts, 3)[1].ids == greedy_by_hand(model, prompts[1], 3)
    with pytest.raises(hookscope.HookscopeError, match="no lens"):
        hookscope.logit_lens(model, hookscope.extract(model, prompts))


@pytest.mark.parametrize("family", ["falcon_h1", "qwen3_5_text"])
def test_short_branches_pass_a_recurrent_module_as_one_batch(family):
    """They go on from different forks, and are shorter than the stretch that the module scans at once."""
    model = tiny(family, **MAMBA | {"mamba_chunk_size": 256} if family == "falcon_h1" else {})
    stem = random_ids(40)
    prompts = [stem[: 30 + n % 2 * 10] + [n] + random_ids(17 + n % 3, n) for n in range(4, 10)]
    block = model.model.layers[0]
    with tokens_through((getattr(block, "mamba", None) or block.linear_attn).out_proj) as seen:
        hookscope.extract(model, prompts[:1])
        seen.clear()
        acts = hookscope.extract(model, prompts, plan="block-wise")
    assert seen == [30, 10, 6 * 20]
    assert worst(acts.tensor(), alone(model, prompts)) < EXACT
