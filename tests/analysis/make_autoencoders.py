"""Write tests/data/autoencoders.zip: small random autoencoders, with what their own libraries make of some states.

It runs in an environment of its own, without hookscope:

    pip install sae-lens eai-sparsify && python tests/analysis/make_autoencoders.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.registry import get_sae_class, get_sae_training_class
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import load_file, save_file

WIDTH, FEATURES, K, SCALE = 8, 24, 4, 0.3
torch.manual_seed(0)
torch.set_grad_enabled(False)
STATES = 2 * torch.randn(20, WIDTH) + 1
ROOT = Path(tempfile.mkdtemp())


def randomised(module):
    for weight in module.parameters():
        weight.copy_(0.5 * torch.randn_like(weight))
    return module


def expect(folder, features, output):
    save_file({"states": STATES, "features": features.contiguous(), "output": output.contiguous()}, folder / "expected")


def expect_of(folder, sae):
    output = sae(STATES)
    expect(folder, sae.encode(STATES), output)


def of_sae_lens(name, architecture, training=False, **settings):
    kind, config = (get_sae_training_class if training else get_sae_class)(architecture)
    hooks = {"hook_name": "blocks.1.hook_resid_post"}
    if "transcoder" in architecture:
        hooks = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
        settings |= {"d_out": WIDTH, "apply_b_dec_to_input": False}
    settings |= {"k": K} if "topk" in architecture else {}
    sae = randomised(kind(config(d_in=WIDTH, d_sae=FEATURES, metadata=SAEMetadata(**hooks), **settings)))
    folder = ROOT / "sae-lens" / name
    sae.save_inference_model(folder) if training == "exported" else sae.save_model(folder)
    sae = sae_lens.SAE.load_from_disk(folder, dtype="float32")
    if settings.get("normalize_activations") == "expected_average_only_in":
        sae.fold_activation_norm_scaling_factor(SCALE)
    expect_of(folder, sae)


for architecture in "standard", "gated", "jumprelu", "topk", "abstopk":
    of_sae_lens(architecture, architecture)
    of_sae_lens(f"{architecture}-without-b_dec", architecture, apply_b_dec_to_input=False)
    of_sae_lens(f"{architecture}-in-training", architecture, training=True)
    for way in "layer_norm", "constant_norm_rescale", "expected_average_only_in":
        of_sae_lens(f"{architecture}-{way}", architecture, normalize_activations=way)
for architecture in "topk", "abstopk", "topk_transcoder", "topk_skip_transcoder":
    of_sae_lens(f"{architecture}-rescaled", architecture, rescale_acts_by_decoder_norm=True)
for start in "", "topk_", "jumprelu_":
    for skip in "", "skip_":
        of_sae_lens(f"{start}{skip}transcoder", f"{start}{skip}transcoder")
of_sae_lens("batchtopk", "batchtopk", training="exported")
of_sae_lens("bfloat16", "standard", dtype="bfloat16")

for name, more in {"relu": {}, "topk": {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": K}}}.items():
    folder = shutil.copytree(ROOT / "sae-lens" / "standard", ROOT / "sae-lens" / f"old-{name}")
    old = {"hook_point": "blocks.2.hook_resid_pre", "d_in": WIDTH, "d_sae": FEATURES, "dtype": "torch.float32", "lr": 1}
    old["model_from_pretrained_kwargs"] = {"center_writing_weights": False}
    (folder / "cfg.json").write_text(json.dumps(old | more))
    expect_of(folder, sae_lens.SAE.load_from_disk(folder))

for name, more in {
    "topk": {},
    "groupmax": {"activation": "groupmax"},
    "skip": {"skip_connection": True},
    "transcoder": {"transcode": True},
    "skip-transcoder": {"transcode": True, "skip_connection": True},
}.items():
    coder = randomised(sparsify.SparseCoder(WIDTH, sparsify.SparseCoderConfig(num_latents=FEATURES, k=K, **more)))
    coder.save_to_disk(folder := ROOT / "sparsify" / name / "layers.1.mlp")
    found = sparsify.SparseCoder.load_from_disk(folder)(STATES)
    expect(
        folder, torch.zeros(len(STATES), FEATURES).scatter(1, found.latent_indices, found.latent_acts), found.sae_out
    )


def of_gemma_scope(loader, repository, subfolder):
    def download(repo_id, filename, subfolder="", **_):
        return str(ROOT / repo_id / subfolder / filename)

    def shapes(repo_id, filename):
        return {name: list(tensor.shape) for name, tensor in load_file(ROOT / repo_id / filename).items()}

    with mock.patch.multiple(loaders, hf_hub_download=download, get_safetensors_tensor_shapes=shapes):
        settings, tensors, _ = loader(repository, subfolder, cfg_overrides={"d_in": WIDTH, "d_sae": FEATURES})
    sae = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(settings) | {"reshape_activations": "none"})
    sae.load_state_dict(tensors)
    expect_of(ROOT / repository / subfolder, sae)
    (ROOT / repository / subfolder / "hook").write_text(settings["hook_name"])


def gemma_tensors():
    shapes = {"w_enc": (WIDTH, FEATURES), "w_dec": (FEATURES, WIDTH), "b_enc": (FEATURES,), "b_dec": (WIDTH,)}
    return {name: torch.randn(shape) for name, shape in (shapes | {"threshold": (FEATURES,)}).items()}


for kind, start in ("res", "layer_1"), ("mlp", "layer_1"), ("att", "layer_1"), ("res", "embedding"):
    repository, subfolder = f"google/gemma-scope-2b-pt-{kind}", f"{start}/width_16k/average_l0_7"
    (ROOT / repository / subfolder).mkdir(parents=True)
    arrays = {name.replace("w_", "W_"): tensor.numpy() for name, tensor in gemma_tensors().items()}
    np.savez(ROOT / repository / subfolder / "params.npz", **arrays)
    of_gemma_scope(loaders.gemma_2_sae_huggingface_loader, repository, subfolder)

for kind, end in [("resid_post", ""), ("mlp_out", ""), ("attn_out", ""), ("transcoder", ""), ("transcoder", "_affine")]:
    repository, subfolder = "google/gemma-scope-2-1b-pt", f"{kind}/layer_1_width_16k_l0_small{end}"
    (folder := ROOT / repository / subfolder).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(loaders._infer_gemma_3_raw_cfg_dict(repository, subfolder)))
    skip = {"affine_skip_connection": torch.randn(WIDTH, WIDTH)} if end else {}
    save_file(gemma_tensors() | skip, folder / "params.safetensors")
    of_gemma_scope(loaders.gemma_3_sae_huggingface_loader, repository, subfolder)

shutil.make_archive(Path(__file__).parents[1] / "data" / "autoencoders", "zip", ROOT)
