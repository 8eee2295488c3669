"""An adapter's folder gives the states of the model that was trained, or an error."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import COMMON, EXACT, FAMILIES, HIDDEN, VOCABULARY, alone, byte_tokenizer, logprobs_of, random_ids, worst
from transformers import AutoModel, AutoModelForCausalLM

import hookscope
from hookscope import HookscopeError

PROMPTS = [random_ids(9), random_ids(5)]
pytestmark = pytest.mark.filterwarnings("ignore:Found", "ignore:Setting `save_embedding_layers`")


def tuned(model, folder, task="CAUSAL_LM", **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False, task_type=task, **settings)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    return adapted


def states(folder, prompts=PROMPTS):
    return hookscope.extract(folder, prompts, device="cpu").tensor()


@pytest.mark.skipif("qwen3_5" not in transformers.CONFIG_MAPPING, reason="this transformers has no Qwen3.5")
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_a_lora_on_a_checkpoint_that_also_sees(kind, tokenizer, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN}
    text = COMMON | FAMILIES["qwen3_5_text"]
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    adapted = tuned(getattr(transformers, kind).from_pretrained(tmp_path / "base"), tmp_path / "lora")
    expected = alone(adapted, [tokenizer.encode("Hello")])
    assert worst(states(tmp_path / "lora", ["Hello"]), expected) < EXACT
    assert worst(states(tmp_path / "base", ["Hello"]), expected) > 0.01


@pytest.mark.parametrize(
    "kind, task", [(AutoModel, "FEATURE_EXTRACTION"), (transformers.AutoModelForSequenceClassification, "SEQ_CLS")]
)
@pytest.mark.parametrize("beside_its_base", [False, True])
def test_a_lora_that_was_trained_without_the_models_head(kind, task, beside_its_base, saved, tmp_path):
    if beside_its_base:
        shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    adapted = tuned(kind.from_pretrained(saved), tmp_path, task)
    assert worst(states(tmp_path), alone(adapted, PROMPTS)) < EXACT


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
@pytest.mark.parametrize("rows", [VOCABULARY + 1, VOCABULARY + 12])
def test_a_lora_with_an_added_token(rows, settings, saved, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(saved), byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    model.resize_token_embeddings(rows, mean_resizing=False)
    adapted, ids = tuned(model, tmp_path, **settings), tokenizer.encode("a<new>")
    assert ids[-1] == VOCABULARY and worst(states(tmp_path, ["a<new>"]), alone(adapted, [ids])) < EXACT
    found = hookscope.score(tmp_path, [ids], [[VOCABULARY]], device="cpu").per_token[0]
    assert found == pytest.approx(logprobs_of(adapted, ids, [VOCABULARY]), abs=EXACT)


@pytest.mark.parametrize("beside_its_base", [False, True])
@pytest.mark.parametrize("fault", ["find no module", "lacks weights"])
def test_an_adapter_that_does_not_fit_is_refused(fault, beside_its_base, saved, tmp_path):
    if beside_its_base:
        shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    adapted, path = tuned(AutoModelForCausalLM.from_pretrained(saved), tmp_path), tmp_path / "adapter_model.safetensors"
    assert worst(states(tmp_path), alone(adapted, PROMPTS)) < EXACT
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    name, weight = weights.popitem()
    save_file(weights | ({name.replace("layers.2", "layers.7"): weight} if fault == "find no module" else {}), path)
    with pytest.raises(HookscopeError, match=fault):
        states(tmp_path)
