"""Kernels from the hub may lack a backward pass, and autograd does not notice."""

from unittest import mock

import pytest
import torch
import transformers
from support import EXACT, FAMILIES, alone, random_ids, tiny, tokens_through, worst
from transformers.models.llama import modeling_llama

import hookscope
from hookscope import HookscopeError
from hookscope.engine.backward import passes_gradients
from hookscope.engine.engine import Engine
from hookscope.model.blocks import find_stack

IDS = random_ids(12)


def rotated_unseen(q, k, cos, sin, unsqueeze_dim=1):
    """As a kernel that rotates in place: the gradient passes, but is not rotated back."""
    rotated = q.clone(), k.clone()
    for one in rotated:
        one.data.copy_(one * cos[:, None] + modeling_llama.rotate_half(one) * sin[:, None])
    return rotated


class Rotary(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return rotated_unseen(q, k, cos, sin)


class Activation(torch.nn.Module):
    def forward(self, input):
        return torch.nn.functional.silu(input.detach())


@pytest.fixture
def kernelised(model):
    """By the package that transformers uses for it."""
    kernels = pytest.importorskip("kernels")
    mapping = {"rotary_pos_emb": Rotary, "SiLU": Activation}
    mapping = {
        name: {"cpu": mock.Mock(spec=["load", "layer_name"], load=lambda kind=kind: kind)}
        for name, kind in mapping.items()
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


def by_autograd(model):
    embedded = model.model.embed_tokens(torch.tensor([IDS]))
    return torch.autograd.grad(model(inputs_embeds=embedded).logits[0, -1].log_softmax(-1)[20], embedded)[0][0]


def gradients(model, **options):
    return hookscope.gradients(model, [IDS], [[20]], layers=0, tokens="all", **options).layer(0)


def test_hookscope_loads_without_them(saved):
    real = transformers.LlamaForCausalLM.from_pretrained
    with mock.patch.object(transformers.LlamaForCausalLM, "from_pretrained", wraps=real) as load:
        hookscope.extract(saved, [IDS], device="cpu")
    assert load.call_args.kwargs["use_kernels"] is False


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_gradients_are_right_on_a_model_that_came_with_them(kernelised, plan):
    wrong, expected = by_autograd(kernelised), by_autograd(tiny())
    assert worst(gradients(kernelised, plan=plan), expected) < 1e-3 and worst(wrong, expected) > 0.3
    assert torch.equal(by_autograd(kernelised), wrong)  # the kernels are back


def test_its_proofs_are_kept(kernelised):
    with tokens_through(kernelised.model.layers[0].mlp) as seen:
        for _ in range(2):
            seen.clear()
            hookscope.generate(kernelised, [IDS], 2)
    assert worst(hookscope.extract(kernelised, [IDS]).tensor(), alone(tiny(), [IDS])) < EXACT
    assert seen == [len(IDS), 1]


@pytest.mark.parametrize("plan", ["auto", "padded"])
def test_a_finite_difference_shows_any_other_such_kernel(model, plan, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotated_unseen)
    assert worst(hookscope.extract(model, [IDS]).tensor(), alone(tiny(), [IDS])) < EXACT
    with pytest.raises(HookscopeError, match="kernel without a backward pass"):
        gradients(model, plan=plan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_refuses_no_model_whose_gradients_are_right(family, dtype):
    with Engine.on(find_stack(tiny(family).to(dtype))) as engine:
        assert passes_gradients(engine)


def test_a_gradient_that_is_not_finite_is_in_no_result(model, tokenizer, monkeypatch):
    """As cuDNN's attention gives them, at a length that no proof meets."""
    real = type(model.model.layers[0].mlp).forward

    def forward(mlp, states):
        if states.requires_grad and states.shape[1] >= 20:
            states.register_hook(lambda gradient: gradient * torch.nan)
        return real(mlp, states)

    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", forward)
    for call in (
        lambda: hookscope.trace(model, random_ids(30), random_ids(30, 1), [20], method="gradient"),
        lambda: hookscope.gradients(model, [random_ids(30)], [[20]]),
        lambda: hookscope.attribute(
            model, "Why?", "It is old. It is red.", "0123456789", "estimate", tokenizer=tokenizer, chat=True
        ),
    ):
        with pytest.raises(HookscopeError, match="not finite"):
            call()


def test_the_lens_gives_no_nan(model):
    with torch.no_grad():
        model.lm_head.weight[200] = torch.nan
    with pytest.raises(HookscopeError, match="not finite"):
        hookscope.logit_lens(model, hookscope.extract(model, [IDS]))
