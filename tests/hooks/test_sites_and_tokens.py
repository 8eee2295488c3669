import pytest
import torch
from support import EXACT, FAMILIES, blocks_of, branching, outputs_of, padded, states_of, tiny, worst

import hookscope
from hookscope import HookscopeError

PROMPTS = branching()
SPANS = [(len(ids) // 3, len(ids) // 2 + 1) for ids in PROMPTS]


@pytest.fixture(params=["block-wise", "padded", "on disk", "capture"])
def read(request, tmp_path):
    def run(model, **options):
        if request.param == "on disk":
            return hookscope.extract(model, PROMPTS, out=tmp_path, shard_rows=4, chunk_tokens=10, **options)
        if request.param != "capture":
            return hookscope.extract(model, PROMPTS, plan=request.param, **options)
        with torch.no_grad(), hookscope.capture(model, **options) as cap:
            model(**padded(PROMPTS, "left" if model.config.model_type == "llama" else "right"))
        return cap.activations

    return run


@pytest.mark.parametrize(
    ("tokens", "choose"),
    [
        ("mean", lambda states, _: states.mean(0, keepdim=True)),
        ("all", lambda states, _: states),
        (6, lambda states, _: states[-6:]),
        ("last:2", lambda states, _: states[-2:]),
        ("span", lambda states, span: states[slice(*span)]),
        ("span-last", lambda states, span: states[slice(*span)][-1:]),
        ("span-mean", lambda states, span: states[slice(*span)].mean(0, keepdim=True)),
    ],
)
def test_token_choices(model, read, tokens, choose):
    acts = read(model, tokens=tokens, spans=SPANS if "span" in str(tokens) else None)
    expected = [choose(states_of(model, ids), span) for ids, span in zip(PROMPTS, SPANS)]
    assert acts.offsets.diff().tolist() == [len(vectors) for vectors in expected]
    assert worst(acts.tensor(), torch.cat(expected)) < EXACT


@pytest.mark.parametrize("chat", [False, True])
def test_a_span_of_text(model, tokenizer, chat):
    text = "Ann met Anna"
    acts = hookscope.extract(model, [text], tokenizer=tokenizer, chat=chat, tokens="span-last", spans=["Ann"])
    assert worst(acts.tensor()[0], states_of(model, tokenizer("[u]" * chat + "Ann")["input_ids"])[-1]) < EXACT


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize("tokens", ["last", "mean"])
def test_sites_match_plain_hooks(read, family, tokens):
    model = tiny(family)
    attn, norm, inner = ("attn", "ln_f", "c_fc") if family == "gpt2" else ("self_attn", "norm", "up_proj")
    modules = {
        "attn": [block.get_submodule(attn) for block in blocks_of(model)],
        "mlp": [block.mlp for block in blocks_of(model)],
        "final": [model.base_model.get_submodule(norm)],
        f"*.mlp.{inner}": [block.mlp.get_submodule(inner) for block in blocks_of(model)],
    }
    acts = read(model, sites=list(modules), tokens=tokens)
    assert (acts.sites["attn"], acts.sites["final"]) == ([1, 2, 3], [3])
    for site, chosen in modules.items():
        outputs = [outputs_of(model, ids, chosen) for ids in PROMPTS]
        expected = torch.stack([output[-1] if tokens == "last" else output.mean(0) for output in outputs])
        assert worst(acts.tensor(site), expected) < EXACT


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2", "granite"])
def test_branches_add_up_or_are_refused(family):
    model = tiny(family, **{"residual_multiplier": 0.3} if family == "granite" else {})
    if family in ("granite", "mamba", "bloom"):  # a scaled branch, one branch, branches that add the stream themselves
        with pytest.raises(HookscopeError, match="no sites 'attn' and 'mlp'"):
            hookscope.extract(model, PROMPTS, sites="attn")
        return
    acts = hookscope.extract(model, PROMPTS, sites="resid,attn,mlp")
    assert worst(acts.tensor()[:, :-1] + acts.tensor("attn") + acts.tensor("mlp"), acts.tensor()[:, 1:]) < EXACT


def test_a_module_outside_the_blocks(model):
    acts = hookscope.extract(model, PROMPTS, sites="lm_head")
    expected = torch.stack([model(torch.tensor([ids])).logits[0, -1].detach() for ids in PROMPTS])
    assert worst(acts.layer(-1, "lm_head"), expected) < EXACT
