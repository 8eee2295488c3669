"""Tiny quantised models on a CPU. Each test skips without its package: pip install 'hookscope[quantisers]'."""

import pytest
import torch
import transformers
from support import EXACT, alone, branching, byte_tokenizer, tiny, worst, write_gguf
from transformers import AutoModelForCausalLM

import hookscope
from hookscope import HookscopeError
from hookscope.model import quantisers

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="these need transformers 5")
WIDE = {"hidden_size": 128, "intermediate_size": 256}  # since weights are quantised in groups


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny(**WIDE).save_pretrained(folder)
    return folder


def loaded(folder, config, dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=config, device_map="cpu")


def bitsandbytes(base, dtype=torch.bfloat16, **settings):
    pytest.importorskip("bitsandbytes")
    return loaded(base, transformers.BitsAndBytesConfig(**settings), dtype)


def torchao(base, name):
    return loaded(base, transformers.TorchAoConfig(getattr(pytest.importorskip("torchao.quantization"), name)()))


def compressed_tensors(base, scheme):
    package = pytest.importorskip("compressed_tensors")
    model, folder = loaded(base, None), base.parent / scheme
    config = package.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    package.quantization.apply_quantization_config(model, config)
    for layer in filter(quantisers.is_quantised, model.modules()):
        groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
        ranges = groups.amin(2), groups.amax(2), layer.quantization_scheme.weights
        layer.weight_scale.data.copy_(package.quantization.utils.calculate_qparams(*ranges)[0])
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


QUANTISED = {
    "bitsandbytes 4-bit": lambda base: bitsandbytes(base, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "bitsandbytes 8-bit without outliers": lambda base: bitsandbytes(base, load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao int8": lambda base: torchao(base, "Int8WeightOnlyConfig"),
    "torchao int8 activations": lambda base: torchao(base, "Int8DynamicActivationInt8WeightConfig"),
    "torchao FP8": lambda base: torchao(base, "Float8WeightOnlyConfig"),
    "compressed-tensors W4A16": lambda base: compressed_tensors(base, "W4A16"),
    "compressed-tensors W8A8": lambda base: compressed_tensors(base, "W8A8"),
    "compressed-tensors FP8": lambda base: compressed_tensors(base, "FP8_DYNAMIC"),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_the_same_call_twice_is_the_same_run(name, base, tmp_path):
    model = QUANTISED[name](base)
    first, second = (hookscope.extract(model, branching(), out=tmp_path) for _ in range(2))
    assert first.manifest["plan"]["name"] == "block-wise"
    assert torch.equal(first.tensor(), second.tensor())
    assert worst(first.tensor(), alone(model, branching())) < 0.05


def one_scale_for_a_call(base):
    """Needs no package."""

    class Int8(torch.nn.Linear):
        def forward(self, states):
            step = states.abs().max() / 127
            return (states / step).round() @ self.weight.to(states).T * step / 200

    model = loaded(base, None)
    for block in model.model.layers:
        block.mlp.up_proj.__class__ = Int8
        block.mlp.up_proj.weight = torch.nn.Parameter((200 * block.mlp.up_proj.weight).clamp(-127, 127).char(), False)
    return model


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, None], ids=["8-bit bfloat16", "8-bit float16", "scale"]
)
def test_layers_that_couple_tokens_get_one_row_at_a_time_and_keep_the_cache(base, dtype):
    model = bitsandbytes(base, dtype, load_in_8bit=True) if dtype else one_scale_for_a_call(base)
    with pytest.warns(hookscope.HookscopeWarning, match="one row at a time.*over all the tokens of a call"):
        acts = hookscope.extract(model, branching())
    assert acts.manifest["plan"]["name"] == "padded" and torch.equal(acts.tensor(), alone(model, branching()))
    for ids, reply in zip(branching(), hookscope.generate(model, branching()[:2], 4)):
        own = model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, len(ids) :].tolist()
        assert (reply.ids, reply.decoder) == (own, "cache-alone")


def dequantised(model, base):
    """A float32 model with the weights that the quantised layers apply, which an identity matrix brings out."""
    plain = loaded(base, None, torch.float32)
    for name, layer in plain.model.layers.named_modules():
        if isinstance(layer, torch.nn.Linear):
            with torch.no_grad():
                own = model.model.layers.get_submodule(name)(torch.eye(layer.in_features, dtype=model.dtype)[None])
            layer.weight.data = own[0].T.float()
    return plain


def gradient_by_autograd(model, prompts, answers):
    """At the last token, [layers, hidden]."""
    states, embedded = [], model.model.embed_tokens(torch.tensor(prompts))
    for block in model.model.layers:
        block.register_forward_hook(lambda _block, _args, out: states.append(out[0] if isinstance(out, tuple) else out))
    logprob = model(inputs_embeds=embedded).logits[0, -1].log_softmax(-1)[answers[0][0]]
    return torch.stack([one[0, -1] for one in torch.autograd.grad(logprob, [embedded, *states])])


@pytest.mark.parametrize("name", [name for name in QUANTISED if "FP8" not in name])
def test_a_gradient_is_right_or_refused(name, base):
    """Whether 4 bits have a backward pass depends on the kernel that bitsandbytes picks for the CPU."""
    model, asked = QUANTISED[name](base), ([[5, 6, 7, 8, 9]], [[10]])
    try:
        found = hookscope.gradients(model, *asked).tensor()
    except HookscopeError as refusal:
        assert "pass no gradient" in str(refusal) and name not in ("torchao int8", "compressed-tensors W4A16")
        explained = hookscope.attribute(model, "Who?", "A cat sat. A cow ran.", " x", tokenizer=byte_tokenizer())
        assert "pass no gradient" in " ".join(explained.notes)
    else:
        expected = gradient_by_autograd(dequantised(model, base), *asked)
        assert worst(found[0].flatten()[None], expected.flatten()[None]) < 0.1


def test_a_changed_weight_inside_a_tensor_subclass_is_another_run(base, tmp_path):
    model = torchao(base, "Int8WeightOnlyConfig")
    hookscope.extract(model, branching(), layers=[1], out=tmp_path)
    model.model.layers[2].mlp.up_proj.weight.qdata[3, 3] ^= 1
    with pytest.raises(HookscopeError, match="weights changed"):
        hookscope.extract(model, branching(), layers=[1], out=tmp_path)


def test_an_fp8_folder_keeps_its_dtype_on_a_cpu(base, tmp_path):
    model = torchao(base, "Float8WeightOnlyConfig")
    model.save_pretrained(tmp_path)
    found = hookscope.extract(tmp_path, branching(), device="cpu").tensor()
    assert found.dtype == torch.bfloat16 and worst(found, alone(model, branching())) < 0.05
    with pytest.raises(HookscopeError, match="the checkpoint's own dtype"):
        hookscope.extract(tmp_path, branching(), device="cpu", dtype="float32")


def test_a_gguf_file(tmp_path):
    model, path = tiny(**WIDE), tmp_path / "tiny.gguf"
    write_gguf(model, path)
    acts = hookscope.extract(path, branching(), device="cpu", out=tmp_path / "run")
    assert acts.manifest["model"]["name"] == str(path)
    assert worst(acts.tensor(), alone(model, branching())) < EXACT
    with pytest.raises(HookscopeError, match=r"path of the \.gguf file itself"):
        hookscope.extract(tmp_path, branching())
    write_gguf(tiny(seed=1, **WIDE), path)
    with pytest.raises(HookscopeError, match="weights changed"):
        hookscope.extract(path, branching(), device="cpu", out=tmp_path / "run")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(HookscopeError, match="Download the file again"):
        hookscope.extract(path, branching())
