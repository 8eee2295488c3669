"""Whatever changes a model's numbers makes it another model: for a stored run, and for the proof."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import EXACT, alone, branching, padded, random_ids, tiny, worst

import hookscope
from hookscope import HookscopeError, HookscopeWarning
from hookscope.model import fingerprints

peft = pytest.importorskip("peft")
PROMPTS = branching()[:4]


def lora(model, **settings):
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **settings
    )
    return peft.get_peft_model(model, config).eval()


def test_a_disabled_adapter(model, tmp_path):
    adapted = lora(model)
    hookscope.extract(adapted, PROMPTS, out=tmp_path)
    with adapted.disable_adapter():
        with pytest.raises(HookscopeError, match="different run"):
            hookscope.extract(adapted, PROMPTS, out=tmp_path)
        assert worst(hookscope.extract(adapted, PROMPTS).tensor(), alone(tiny(), PROMPTS)) < EXACT
    assert worst(hookscope.extract(adapted, PROMPTS, out=tmp_path).tensor(), alone(adapted, PROMPTS)) < EXACT


def other_rope(_model):
    return tiny(rope_scaling={"rope_type": "linear", "factor": 2.0})


def one_weight(model):
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[3, 5] += 1e-3
    return model


def other_epsilon(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 1.0
    return model


@pytest.mark.parametrize("change", [other_rope, one_weight, other_epsilon])
def test_a_run_refuses_a_changed_model(model, tmp_path, change):
    hookscope.extract(model, PROMPTS, out=tmp_path)
    with pytest.raises(HookscopeError, match="different run"):
        hookscope.extract(change(model), PROMPTS, out=tmp_path)


def test_one_changed_weight_in_a_folder(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    hookscope.extract(folder, PROMPTS, out=tmp_path / "run")
    one_weight(tiny()).save_pretrained(folder)
    with pytest.raises(HookscopeError, match="model weights changed"):
        hookscope.extract(folder, PROMPTS, out=tmp_path / "run")


def test_autocast_is_recorded(model, tmp_path):
    with torch.autocast("cpu", torch.bfloat16):
        assert "under bfloat16 autocast" in repr(hookscope.extract(model, PROMPTS, out=tmp_path))
        with hookscope.capture(model) as cap:
            model(**padded(PROMPTS))
    assert cap.activations.manifest["autocast"] == "bfloat16"
    with pytest.raises(HookscopeError, match="autocast was 'bfloat16'"):
        hookscope.extract(model, PROMPTS, out=tmp_path)


def test_an_activated_lora(model):
    adapted, prompts = lora(model, alora_invocation_tokens=[7, 8]), [[5, 6, 7, 8, 9], [5, 6, 9], [7, 8, 10, 11]]
    expected = alone(adapted, prompts)
    assert worst(expected[0], alone(tiny(), prompts)[0]) > 0.01
    assert worst(hookscope.extract(adapted, prompts).tensor(), expected) < EXACT


def test_a_forward_patched_after_the_proof(model):
    hookscope.extract(model, PROMPTS)
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda states, real=mlp.forward: real(states).cumsum(1)
    assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(model, PROMPTS)) < EXACT


def test_a_global_hook_added_after_the_proof(model):
    def mix(module, _args, output):
        return output.cumsum(1) if module is model.model.layers[1].mlp else None

    hookscope.extract(model, PROMPTS)
    with torch.nn.modules.module.register_module_forward_hook(mix):
        assert worst(hookscope.extract(model, PROMPTS).tensor(), alone(model, PROMPTS)) < EXACT


def test_a_loaded_models_revision_is_stored(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    home = tmp_path / "models--lab--tiny"
    (home / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate({"main": "a" * 40, "step1000": "b" * 40}.items()):
        tiny(seed=seed).save_pretrained(home / "snapshots" / commit)
        (home / "refs" / branch).write_text(commit)
    monkeypatch.setattr(fingerprints.constants, "HF_HUB_CACHE", str(tmp_path))
    model = AutoModelForCausalLM.from_pretrained(
        "lab/tiny", revision="step1000", cache_dir=tmp_path, local_files_only=True
    )
    assert hookscope.extract(model, PROMPTS).manifest["model"]["revision"] == "b" * 40


@pytest.mark.parametrize(
    ("weight", "needs_it"),
    [
        ("model.embed_tokens.weight", lambda folder: hookscope.extract(folder, PROMPTS)),
        ("model.norm.weight", lambda folder: hookscope.extract(folder, PROMPTS, sites="final")),
        ("lm_head.weight", lambda folder: hookscope.score(folder, [[5]], [[6]])),
    ],
)
def test_a_missing_weight_is_refused_where_it_is_needed(saved, tmp_path, weight, needs_it):
    folder = shutil.copytree(saved, tmp_path / "model")
    kept = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items() if name != weight}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(HookscopeError, match=f"lacks weights.*{weight}"):
        needs_it(folder)
    if "embed" not in weight:
        assert worst(hookscope.extract(folder, PROMPTS).tensor(), alone(tiny(), PROMPTS)) < EXACT


def test_a_lora_folder_is_a_model(cli, saved, tokenizer, tmp_path):
    from transformers import AutoModelForCausalLM

    adapted = lora(AutoModelForCausalLM.from_pretrained(saved))
    adapted.save_pretrained(tmp_path / "lora")
    (tmp_path / "in.txt").write_text("Hello\n")
    cli("capture", tmp_path / "in.txt", "--model", tmp_path / "lora", "--out", tmp_path / "run", "--device", "cpu")
    assert worst(hookscope.load(tmp_path / "run").tensor(), alone(adapted, [tokenizer.encode("Hello")])) < EXACT
    assert json.loads(cli("inspect", tmp_path / "run", "--json"))["model"]["adapter"] == str(tmp_path / "lora")


@pytest.mark.parametrize(
    ("lengths", "plan"), [([8], "block-wise"), ([8, 30], "block-wise and padded"), ([30], "padded")]
)
def test_the_plan_tells_of_rows_past_the_rope_threshold(lengths, plan):
    model = tiny(max_position_embeddings=16, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    assert hookscope.extract(model, list(map(random_ids, lengths))).manifest["plan"]["name"] == plan


def test_capture_warns_of_dropout():
    model = tiny("gpt2").train()
    with pytest.warns(HookscopeWarning, match="dropout"), torch.no_grad(), hookscope.capture(model):
        model(**padded(PROMPTS))
