import pytest
import torch
from support import FAMILIES, HIDDEN, PADDED, blinded, blocks_of, changed, footprint, gemma4, random_ids, tiny, worst

import hookscope
from hookscope import HookscopeError
from hookscope.engine import spill
from hookscope.engine.mixers import differentiable

CLOSE = 1e-3
PROMPTS = [random_ids(25), random_ids(4), [*random_ids(4), 9]]
ANSWERS, RIVALS = [[20, 30, 40], [7], [7]], [[21, 50], [8], [8, 9, 10]]


def by_autograd(model, modules, against=RIVALS):
    """At each module's output, for each prompt alone: a [prompt's tokens, modules, width] for each."""

    def of(prompt, answer):
        found = []
        handles = [
            one.register_forward_hook(lambda _m, _a, out: found.append(out[0] if isinstance(out, tuple) else out))
            for one in modules
        ]
        logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        for handle in handles:
            handle.remove()
        gradients = torch.autograd.grad(logits.log_softmax(-1)[range(len(answer)), answer].sum(), found)
        return torch.stack([one.flatten(0, -2)[: len(prompt)] for one in gradients], 1)

    return [
        of(prompt, answer) - (of(prompt, against[n]) if against else 0)
        for n, (prompt, answer) in enumerate(zip(PROMPTS, ANSWERS))
    ]


@pytest.mark.parametrize("family", [*FAMILIES, "gemma4"])
def test_every_family_matches_autograd(family, monkeypatch):
    monkeypatch.setattr(spill, "_ON_CPU", 5000)
    model = gemma4() if family == "gemma4" else tiny(family)
    grads = hookscope.gradients(model, PROMPTS, ANSWERS, RIVALS, tokens="all", layers="1--1", chunk_tokens=11)
    for found, expected in zip(
        grads.tensor().split(list(map(len, PROMPTS))), by_autograd(model, list(blocks_of(model)))
    ):
        assert worst(found.transpose(0, 1).flatten(1), expected.transpose(0, 1).flatten(1)) < CLOSE  # by layer
    plain = family in {*PADDED, "lfm2", "qwen3_5_text", "gemma4"}
    assert grads.manifest["plan"]["name"] == ("autograd" if plain else "block-wise")
    assert ("memory grows" in grads.manifest["plan"]["reason"]) == plain


@pytest.mark.parametrize("plan", ["block-wise", "padded"])
@pytest.mark.parametrize("tokens", ["last", "mean"])
def test_every_site(model, plan, tokens):
    block = model.model.layers[1]
    places = {("resid", 0): model.model.embed_tokens, ("attn", 2): block.self_attn, ("mlp", 2): block.mlp}
    places |= {("final", 3): model.model.norm, ("*.k_proj", 2): block.self_attn.k_proj}
    sites = [*(site for site, _ in places), "heads"]
    grads = hookscope.gradients(model, PROMPTS, ANSWERS, sites=sites, tokens=tokens, plan=plan)
    for (site, layer), module in places.items():
        expected = [own[-1, 0] if tokens == "last" else own[:, 0].mean(0) for own in by_autograd(model, [module], None)]
        assert worst(grads.layer(layer, site), torch.stack(expected)) < CLOSE
    through = grads.layer(2, "attn") @ block.self_attn.o_proj.weight.detach()
    assert worst(grads.layer(2, "heads").flatten(1), through) < CLOSE


def test_under_edits():
    model = tiny(attention="eager")
    blocks, vector = blocks_of(model), torch.linspace(-1, 1, HIDDEN)
    with (
        changed(blocks[0], 0, None, lambda state: state + vector),
        changed(blocks[1].mlp, 1, 3, lambda state: state.clone().sin()),
        changed(blocks[2], 0, None, lambda state: state.clone().tanh()),
        blinded(model, (1, 2), 3),
    ):
        expected = torch.cat(by_autograd(model, list(blocks)))
    with (
        hookscope.steer(model, layer=1, vector=vector),
        hookscope.edit(model, torch.sin, layer=2, site="mlp", tokens="span", spans=(1, 3)),
        hookscope.edit(model, torch.tanh, layer=3),
        hookscope.knock_out(model, spans=(1, 2), since=3),
    ):
        grads = hookscope.gradients(model, PROMPTS, ANSWERS, RIVALS, tokens="all", layers="1-3", chunk_tokens=11)
    assert grads.manifest["plan"]["name"] == "block-wise" and worst(grads.tensor(), expected) < CLOSE


@pytest.mark.parametrize("plan", ["auto", "padded"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_model_and_the_callers_mode_stay_as_they_are(model, saved, mode, plan):
    expected = hookscope.gradients(model, PROMPTS, ANSWERS).tensor()
    model.model.layers[0].requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    before = footprint(model), [weight.requires_grad for weight in model.parameters()]
    with mode():
        for given, options in (model, {}), (saved, {"stream_weights": True, "device": "cpu"}):
            assert worst(hookscope.gradients(given, PROMPTS, ANSWERS, plan=plan, **options).tensor(), expected) < CLOSE
            assert not torch.is_grad_enabled()
    assert (footprint(model), [weight.requires_grad for weight in model.parameters()]) == before
    assert all(weight.grad is None for weight in model.parameters())


def test_it_writes_an_ordinary_run(model, tmp_path):
    call = {"model": model, "prompts": PROMPTS, "tokens": "last:3", "shard_rows": 2}
    grads = hookscope.gradients(**call, answers=ANSWERS, against=RIVALS, out=tmp_path)
    assert torch.equal(
        hookscope.load(tmp_path).tensor(), hookscope.gradients(**call, answers=ANSWERS, against=RIVALS).tensor()
    )
    assert "gradients at" in repr(grads)
    with pytest.raises(HookscopeError, match="different run"):
        hookscope.gradients(**call, answers=ANSWERS, against=[*RIVALS[:2], [8, 9, 11]], out=tmp_path)
    with pytest.raises(HookscopeError, match="different run"):
        hookscope.extract(**call, out=tmp_path)


def test_the_proof_notices_a_wrong_gradient(model, monkeypatch):
    def own_chunk_only(context, gradient):
        return gradient[:, -context.count :], None, None

    monkeypatch.setattr(differentiable._Joined, "backward", staticmethod(own_chunk_only))
    grads = hookscope.gradients(model, PROMPTS, ANSWERS, RIVALS, tokens="all", layers=1, chunk_tokens=11)
    assert "in its gradient" in grads.manifest["plan"]["reason"]
    assert worst(grads.tensor(), torch.cat(by_autograd(model, [blocks_of(model)[0]]))) < CLOSE
