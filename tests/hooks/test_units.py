"""The sites `heads` and `neurons`, against plain hooks on projections that are named by hand."""

import pytest
import torch
from support import EXACT, FAMILIES, HIDDEN, alone, blocks_of, branching, changed_input, padded, tiny, worst

import hookscope
from hookscope import HookscopeError

PROMPTS = branching()[:3]
PROJECTIONS = {
    "gpt2": ("attn.c_proj", "mlp.c_proj"),
    "gpt_neox": ("attention.dense", "mlp.dense_4h_to_h"),
    "opt": ("self_attn.out_proj", "fc2"),
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "falcon": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "lfm2": ("self_attn.out_proj", "feed_forward.w2"),
}
MIXTURES = ("qwen3_moe", "qwen2_moe", "gpt_oss")


def last_inputs(model, module):
    found = []
    with module.register_forward_pre_hook(lambda _, args: found.append(args[0].flatten(0, -2)[-1].clone())):
        alone(model, PROMPTS)
    return torch.stack(found)


@pytest.mark.parametrize("family", [*sorted(FAMILIES.keys() - {"mamba"}), "granite", "olmo2"])
def test_they_are_the_projections_inputs(family):
    model, sites = tiny(family), ("heads",) if family in MIXTURES else ("heads", "neurons")
    acts = hookscope.extract(model, PROMPTS, sites=sites)
    assert acts.sites["heads"] == ([2] if family in ("lfm2", "qwen3_5_text") else [1, 2, 3])
    assert acts.layer(2, "heads").shape == (3, 4, 8)
    for site, name in zip(sites, PROJECTIONS.get(family, ("self_attn.o_proj", "mlp.down_proj"))):
        assert (
            worst(acts.layer(2, site).flatten(1), last_inputs(model, blocks_of(model)[1].get_submodule(name))) < EXACT
        )


def test_through_its_projection_a_site_gives_the_branch_in_capture_and_on_disk(tmp_path):
    model, sites = tiny(head_dim=6), ("heads", "neurons", "attn", "mlp")
    with hookscope.capture(model, sites=sites, out=tmp_path):
        model(**padded(PROMPTS))
    acts, block = hookscope.load(tmp_path), model.model.layers[2]
    assert acts.tensor("heads").shape == (3, 3, 4, 6)
    assert worst(block.self_attn.o_proj(acts.layer(3, "heads").flatten(1)).detach(), acts.layer(3, "attn")) < EXACT
    assert worst(block.mlp.down_proj(acts.layer(3, "neurons")).detach(), acts.layer(3, "mlp")) < EXACT
    assert torch.equal(acts.unit("2.1"), acts.layer(3, "heads")[:, 1])
    assert torch.equal(acts.unit("0.10", "neurons"), acts.layer(1, "neurons")[:, 10])


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        *((family, {"sites": "neurons"}, "mixture of experts") for family in MIXTURES),
        ("mamba", {"sites": "heads"}, "no attention"),
        ("lfm2", {"sites": "heads", "layers": [1, 2]}, r"block 0 \(layer 1\) has no attention"),
        ("llama", {"sites": "heads", "layers": 0}, "one higher than blocks"),
    ],
)
def test_what_does_not_exist_is_refused_with_the_reason(family, options, reason):
    with pytest.raises(HookscopeError, match=reason):
        hookscope.extract(tiny(family), PROMPTS, **options)


def test_a_module_that_does_more_after_its_projection_is_refused(model):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda state, real=mlp.forward: real(state).tanh()
    with pytest.raises(HookscopeError, match="block 1.*not that of its last projection"):
        hookscope.extract(model, PROMPTS, sites="neurons")


def test_a_layer_that_is_off_by_one_is_called_that(model):
    acts = hookscope.extract(model, PROMPTS, sites="heads", layers=2)
    with pytest.raises(HookscopeError, match="block 1 is at layer 2"):
        acts.layer(1, "heads")
    for name, message in ("2.0", "is at layer 3"), ("3.0", "last is 2"), ("1.4", "0 to 3"), (1.1, "by a text"):
        with pytest.raises(HookscopeError, match=message):
            acts.unit(name)


@pytest.mark.parametrize("to", ["zero", "mean"])
@pytest.mark.parametrize(("site", "name", "size"), [("heads", "self_attn.o_proj", 8), ("neurons", "mlp.down_proj", 1)])
def test_ablate(model, site, name, size, to):
    modules, acts = (
        [block.get_submodule(name) for block in model.model.layers],
        hookscope.extract(model, PROMPTS, sites=site),
    )
    means = [last_inputs(model, module).mean(0) * (to == "mean") for module in modules]

    def taken_out(block, units):
        chosen = torch.isin(torch.arange(len(means[block])) // size, torch.tensor(units))
        return changed_input(modules[block], 0, None, lambda state: torch.where(chosen, means[block], state))

    with taken_out(0, [1, 3]), taken_out(2, [0]):
        expected = alone(model, PROMPTS)
    with hookscope.ablate(model, ["0.3", "2.0", "0.1"], site=site, to=acts if to == "mean" else to):
        assert worst(hookscope.extract(model, PROMPTS).tensor(), expected) < EXACT
        with hookscope.capture(model) as cap:
            model(**padded(PROMPTS))
    assert worst(cap.activations.tensor(), expected) < EXACT
    with pytest.raises(HookscopeError, match="no unit '0.99'"), hookscope.ablate(model, "0.99", site=site):
        hookscope.extract(model, PROMPTS)


def test_edits_take_heads_in_their_own_shape(model):
    def heads(edit, tokens="last"):
        with edit:
            return hookscope.extract(model, PROMPTS, sites="heads", tokens=tokens).layer(2, "heads")

    plain, new = heads(hookscope.ablate(model, [])), torch.randn(3, 4, 8)
    at = {"layer": 2, "site": "heads"}
    for state in new, list(new), new.view(3, HIDDEN):
        assert torch.equal(heads(hookscope.patch(model, state=state, **at)), new)
    by_token = [torch.randn(2, 4, 8) for _ in PROMPTS]
    assert torch.equal(heads(hookscope.patch(model, state=by_token, tokens="last:2", **at), 2), torch.cat(by_token))
    assert worst(heads(hookscope.steer(model, vector=new[0], **at)), plain + new[0]) < EXACT
    assert worst(heads(hookscope.edit(model, lambda states: states.flip(1), **at)), plain.flip(1)) < EXACT
