"""Whose states the lens takes, and how it runs."""

import pytest
import torch
from support import branching, tiny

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
