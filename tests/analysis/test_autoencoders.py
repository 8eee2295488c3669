"""Autoencoders' files, against what their own libraries made of them. `make_autoencoders.py` wrote those."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import EXACT, HIDDEN, saved_autoencoder, tiny

import hookscope
from hookscope import HookscopeError

ARCHIVE = Path(__file__).parents[1] / "data" / "autoencoders.zip"
with zipfile.ZipFile(ARCHIVE) as archive:
    MADE = sorted(name.removesuffix("/expected") for name in archive.namelist() if name.endswith("/expected"))
PLACES = {
    "blocks.1.hook_resid_post": ("resid", 2),
    "blocks.2.hook_resid_pre": ("resid", 2),
    "blocks.1.hook_mlp_out": ("mlp", 2),
    "blocks.1.hook_attn_out": ("attn", 2),
    "blocks.1.attn.hook_z": ("heads", 2),
    "blocks.1.mlp.hook_post": ("neurons", 2),
    "model.layers.1": ("resid", 2),
    "transformer.h.1.mlp": ("h.*.mlp", 2),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("made"))
    return folder


@pytest.mark.parametrize("name", MADE)
def test_features_and_outputs_are_their_librarys(made, name):
    sae = hookscope.load_autoencoder(made / name, scale=0.3 if "expected_average" in name else None)
    states, features, output = map(load_file(made / name / "expected").get, ("states", "features", "output"))
    assert features.any() and not features.all()
    assert sae.encode(states).numpy() == pytest.approx(features.numpy(), abs=EXACT)
    assert sae.decode(features, states).numpy() == pytest.approx(output.numpy(), abs=EXACT, rel=EXACT)
    assert (sae.output_site is not None) == ("transcoder" in name)
    if "transcoder" in name:
        with pytest.raises(HookscopeError, match="cannot stand in for its input"):
            sae.reconstruct(states)
    else:
        assert sae.reconstruct(states.view(4, 5, -1)).flatten(0, 1).numpy() == pytest.approx(
            output.numpy(), abs=EXACT, rel=EXACT
        )
    if (made / name / "hook").exists():
        others = {"hook_embed": ("resid", 0), "blocks.1.mlp.hook_in": ("layers.*.pre_feedforward_layernorm", 2)}
        assert (sae.site, sae.layer) == (PLACES | others)[(made / name / "hook").read_text()]


@pytest.mark.parametrize("hook", PLACES)
def test_a_hooks_place_and_centring(hook, tmp_path):
    loading = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    weights = saved_autoencoder(tmp_path, hook, metadata=loading)
    sae, states = hookscope.load_autoencoder(tmp_path / "cfg.json"), torch.randn(5, HIDDEN) + 3
    assert (sae.site, sae.layer) == PLACES[hook]
    mean = states.mean(1, keepdim=True) * (sae.site in ("resid", "attn", "mlp"))
    features = ((states - mean - weights["b_dec"]) @ weights["W_enc"] + weights["b_enc"]).relu()
    assert torch.allclose(sae.encode(states), features, atol=1e-5)
    assert torch.allclose(sae.reconstruct(states), features @ weights["W_dec"] + weights["b_dec"] + mean, atol=1e-5)
    assert torch.equal(sae.direction(3)[2], weights["W_dec"][3]) and sae.direction(3).site == sae.site


def test_few_active_features_decode_as_many_do(tmp_path):
    weights, features = saved_autoencoder(tmp_path, features=64), torch.zeros(2, 9, 64)
    features[0, 1, [3, 60]], features[1, 8, 63] = 2.0, -1.0
    assert torch.allclose(
        hookscope.load_autoencoder(tmp_path).decode(features), features @ weights["W_dec"] + weights["b_dec"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "temporal"}, "architecture = 'temporal'"),
        ({"normalize_activations": "covariance_whitening"}, "normalize_activations"),
        ({"normalize_activations": "expected_average_only_in"}, "scale="),
        ({"mystery": 1}, "mystery = 1"),
        ({"apply_b_dec_to_input": "no"}, "apply_b_dec_to_input"),
        ({"architecture": "topk", "k": 49}, "k = 49"),
        ({"architecture": "jumprelu"}, "'threshold' is missing"),
        ({"metadata": {"hook_head_index": 2}}, "hook_head_index"),
        ({"metadata": {"model_from_pretrained_kwargs": {"first_n_layers": 2}}}, "first_n_layers"),
        (
            {"hook": "blocks.1.attn.hook_z", "metadata": {"model_from_pretrained_kwargs": {"fold_value_biases": True}}},
            "fold_value",
        ),
        ({"hook": "blocks.1.hook_resid_mid"}, "hook_resid_mid.*site= and layer="),
        ({"hook": None}, "site= and layer="),
        ({"tensors": {"scaling_factor": torch.full((48,), 2.0)}}, "scaling_factor"),
        ({"tensors": {"b_enc": torch.zeros(47)}}, "does not fit its encoder"),
        ({"tensors": {"b_enc": torch.full((48,), torch.nan)}}, "NaN"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(settings, message, tmp_path):
    saved_autoencoder(tmp_path, **settings)
    with pytest.raises(HookscopeError, match=message):
        hookscope.load_autoencoder(tmp_path)


def test_what_the_files_leave_open_is_asked_for(made, tmp_path):
    saved_autoencoder(tmp_path / "old")
    (tmp_path / "old" / "cfg.json").write_text(json.dumps({"hook_point": "blocks.8.hook_resid_pre"}))
    with pytest.raises(HookscopeError, match="centre=True"):
        hookscope.load_autoencoder(tmp_path / "old")
    assert hookscope.load_autoencoder(tmp_path / "old", centre=True).centre
    for name in "google/gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_7", "sparsify/topk/layers.1.mlp":
        moved = shutil.copytree(made / name, tmp_path / name[:3])
        with pytest.raises(HookscopeError, match="site= and layer="):
            hookscope.load_autoencoder(moved, layer=3)
        assert hookscope.load_autoencoder(moved, site="mlp", layer=3).layer == 3
    with pytest.raises(HookscopeError, match="one of its folders: 'layers.1.mlp'"):
        hookscope.load_autoencoder(made / "sparsify" / "topk")


def test_a_gemma_scope_file_in_a_folder_of_your_own(made, tmp_path):
    """A folder's name scales nothing, and the embeddings' scale is asked for."""
    name = "google/gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_7"
    moved, expected = (
        shutil.copytree(made / name, tmp_path / "embedding" / "layer_4"),
        load_file(made / name / "expected"),
    )
    sae = hookscope.load_autoencoder(moved, site="resid")
    assert sae.layer == 5 and torch.allclose(sae.encode(expected["states"]), expected["features"], atol=EXACT)
    with pytest.raises(HookscopeError, match="scale="):
        hookscope.load_autoencoder(moved, site="resid", layer=0)


def test_transformer_lens_centres_only_models_with_layer_norm(tmp_path):
    asked = {"model_class_name": "TransformerBridge", "model_from_pretrained_kwargs": {"center_writing_weights": True}}
    saved_autoencoder(tmp_path, metadata=asked)
    assert hookscope.read(tiny("gpt2"), [[5, 6]], hookscope.load_autoencoder(tmp_path)).values.any()
    with pytest.raises(HookscopeError, match="centre=False"):
        hookscope.read(tiny(), [[5, 6]], hookscope.load_autoencoder(tmp_path))


def test_nothing_is_unpickled_and_damage_is_named(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "params.npz", W_enc=np.array([Trap()]))
    saved_autoencoder(tmp_path / "cut")
    (tmp_path / "cut" / "sae_weights.safetensors").write_bytes(b"\x10" * 30)
    for path in tmp_path / "params.npz", tmp_path / "cut":
        with pytest.raises(HookscopeError, match="missing or damaged"):
            hookscope.load_autoencoder(path, site="resid", layer=1)
    assert not (tmp_path / "ran").exists()


def test_a_name_on_the_hub_fetches_only_its_subfolder(made, monkeypatch):
    asked = []

    def download(repository, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(made / repository)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    sae = hookscope.load_autoencoder("google/gemma-scope-2b-pt-mlp/layer_1/width_16k/average_l0_7")
    assert (sae.site, sae.layer) == ("mlp", 2)
    assert {Path(name).parent.as_posix() for name in asked} == {"layer_1/width_16k/average_l0_7"}
