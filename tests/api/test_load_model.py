import gc
import shutil
import weakref

import pytest
import torch
from support import byte_tokenizer, tiny
from transformers import AutoModelForCausalLM

import hookscope
from hookscope import HookscopeError

TEXTS = ["The owl is 20.", "A fox"]


def test_it_is_the_plain_model_and_gives_what_its_name_gives(saved):
    model, plain = hookscope.load_model(saved, "cpu"), AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    ids = torch.tensor([[5, 6, 7]])
    assert type(model) is type(plain) and not model.training and model(ids).logits.equal(plain(ids).logits)
    assert hookscope.extract(model, TEXTS).tensor().equal(hookscope.extract(saved, TEXTS, device="cpu").tensor())
    assert hookscope.load_model(saved, dtype="bfloat16").dtype == torch.bfloat16


def test_the_tokenizer_outlasts_its_folder_and_goes_with_the_model(saved, tmp_path):
    model = hookscope.load_model(shutil.copytree(saved, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    found = hookscope.extract(model, TEXTS, tokens="all", layers=0).token_ids.tolist()
    assert found == [token for text in TEXTS for token in byte_tokenizer().encode(text)]
    block = weakref.ref(model.model.layers[0])
    del model
    gc.collect()
    assert block() is None


def test_an_adapter_keeps_its_own_tokenizer_and_its_name(tmp_path):
    peft = pytest.importorskip("peft")
    tiny().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings).save_pretrained(
        tmp_path / "a"
    )
    byte_tokenizer().save_pretrained(tmp_path / "a")
    model = hookscope.load_model(tmp_path / "a")
    assert hookscope.extract(model, TEXTS).tensor().equal(hookscope.extract(tmp_path / "a", TEXTS).tensor())
    with hookscope.steer(model, layer=1, vector=torch.ones(32)):
        with pytest.raises(HookscopeError, match="An edit is active"):
            hookscope.extract(tmp_path / "a", TEXTS)
        assert hookscope.load_model(tmp_path / "a") is not model  # who asks for another model gets one


def test_a_model_loaded_in_inference_mode_has_gradients(saved):
    with torch.inference_mode():
        model = hookscope.load_model(saved)
    assert hookscope.gradients(model, [[5, 6]], [[7]]).tensor().abs().sum() > 0


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = hookscope.load_model(tmp_path)
    assert len(hookscope.extract(model, [[5, 6]])) == 1
    with pytest.raises(HookscopeError, match="tokenizer"):
        hookscope.extract(model, TEXTS)
    with pytest.raises(HookscopeError, match="hub name or a path"):
        hookscope.load_model(model)
