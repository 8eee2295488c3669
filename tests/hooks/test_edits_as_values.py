"""An edit can be kept and entered again, and whoever looks at the model meanwhile sees it."""

import pytest
import torch
import transformers
from support import EXACT, HIDDEN, alone, changed, footprint, outputs_of, random_ids, states_of, worst

import hookscope
from hookscope import HookscopeError

IDS, VECTOR = random_ids(9), torch.linspace(-2, 2, HIDDEN)


def adding(module, scale=1):
    return changed(module, 0, None, lambda state: state + scale * VECTOR)


def test_an_edit_is_entered_again_and_within_itself(model):
    expected, before, vector = [], footprint(model), VECTOR.clone()
    for scale in 1, 2, 1, 0, 1:
        with adding(model.model.layers[0], scale):
            expected.append(alone(model, [IDS]))

    def states():
        return hookscope.extract(model, [IDS]).tensor()

    edit = hookscope.steer(model, layer=1, vector=vector)
    vector.zero_()
    with edit:
        found = [states()]
        with edit:
            found.append(states())
        found.append(states())
    found += [states(), edit(states)()]
    assert worst(torch.cat(found), torch.cat(expected)) < EXACT and footprint(model) == before
    assert repr(edit) == "<Edit: steer resid.1, tokens all>"


@pytest.mark.parametrize("edited, other", [("attn", "mlp"), ("mlp", "attn")])
def test_one_branch_is_edited_and_the_other_read_or_edited(model, edited, other):
    block = model.model.layers[1]
    modules = {"attn": block.self_attn, "mlp": block.mlp}
    with adding(modules[edited]):
        read = outputs_of(model, IDS, [modules[other]])[-1]
        with adding(modules[other]):
            both = alone(model, [IDS])
    first, second = (hookscope.steer(model, layer=2, site=site, vector=VECTOR) for site in (edited, other))
    with first:
        assert worst(hookscope.extract(model, [IDS], sites=other).layer(2, other), read) < EXACT
    with first, second:
        assert worst(hookscope.extract(model, [IDS]).tensor(), both) < EXACT


@pytest.mark.skipif(transformers.__version__ < "5", reason="it records within a block's forward, before any hook")
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_output_hidden_states_shows_an_edit(model, layer):
    with adding([model.model.embed_tokens, *model.model.layers][layer]):
        expected = states_of(model, IDS)[:, :-1]
    model(torch.tensor([IDS]), output_hidden_states=True)  # which leaves transformers' hooks on the blocks
    before = footprint(model)
    with hookscope.steer(model, layer=layer, vector=VECTOR), torch.no_grad():
        found = model(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    assert worst(torch.stack(found[:-1], 2)[0], expected) < EXACT and footprint(model) == before


def test_the_edited_models_name_is_refused(saved, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved)
    monkeypatch.chdir(saved.parent)
    with hookscope.steer(model, layer=1, vector=VECTOR):
        for name in saved, saved.name:
            with pytest.raises(HookscopeError, match="Pass the model itself"):
                hookscope.score(name, [IDS], [[20]])
    assert worst(hookscope.extract(saved, [IDS], device="cpu").tensor(), alone(model, [IDS])) < EXACT


def test_joined_runs_say_which_edits_each_had(model, tmp_path):
    plain = hookscope.extract(model, [IDS] * 2)
    with hookscope.steer(model, layer=1, vector=VECTOR):
        steered = hookscope.extract(model, [IDS], out=tmp_path / "steered")
    with hookscope.capture(model) as cap, hookscope.knock_out(model, spans=(1, 2), layers=[2, 3]):
        model(torch.tensor([IDS]))
    hookscope.concat([plain, steered, cap.activations]).save(tmp_path / "joined")
    manifest = hookscope.load(tmp_path / "joined").manifest
    edits = ["steer resid.1, tokens all", "knock_out in layers 2-3"]
    assert [(run["rows"], run["edits"]) for run in manifest["joined"]] == [(2, []), (1, edits[:1]), (1, edits[1:])]
    assert manifest["edits"] == edits and manifest["options"]["edits_sha256"][0] is None
    assert manifest["options"]["edits_sha256"][1] == steered.manifest["options"]["edits_sha256"]
