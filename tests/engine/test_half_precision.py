"""Products of queries and keys that half precision cannot hold, as Pythia has them."""

import pytest
import torch
from support import branching, tiny, tokens_through

import hookscope


def with_large_scores():
    """Queries and keys share an offset in a feature that is not rotated, which a softmax ignores."""
    model = tiny("gpt_neox")
    for block in model.gpt_neox.layers:
        projection = block.attention.query_key_value
        projection.weight.data.view(4, 3, 8, -1)[:, :2, -1] = 0
        projection.bias.data.view(4, 3, 8)[:, :2, -1] = 300
    return model


@pytest.mark.parametrize("how", ["float16", "bfloat16", "autocast"])
def test_the_site_attention(how):
    def shares(model):
        return hookscope.extract(model, branching()[:4], sites="attention", spans=[(0, 3)] * 4).tensor("attention")

    model = with_large_scores()
    expected = shares(model)
    with torch.autocast("cpu", enabled=how == "autocast"):
        found = shares(model if how == "autocast" else model.to(getattr(torch, how)))
    assert (found - expected).abs().max() < 0.03


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_fast_decoder_serves(dtype):
    model, stem = with_large_scores().to(dtype), branching()[0]
    with tokens_through(model.gpt_neox.layers[0].mlp) as seen:
        hookscope.generate(model, [stem], 2)
        seen.clear()
        hookscope.generate(model, [stem + [5], stem + [6]], 2)
    assert seen[0] == len(stem) + 2
