"""Read the files of Gemma Scope: params.npz of the first, or config.json and params.safetensors of the second.

The reference is the loader of sae-lens 6.61.
"""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookscope.analysis.autoencoders.described import (
    Described,
    Open,
    Place,
    flag,
    module_place,
    not_understood,
    renamed,
    require_known,
    settings_in,
    tensors_in,
)
from hookscope.core.errors import HookscopeError
from hookscope.core.sites import HEADS, MLP, RESID

FIRST_FILES, SECOND_FILES = ("params.npz",), ("params.safetensors", "config.json")
_NAMES = {
    "w_enc": "encoder",
    "b_enc": "encoder_bias",
    "w_dec": "decoder",
    "b_dec": "decoder_bias",
    "threshold": "threshold",
}
_SETTINGS = "architecture hf_hook_point_in hf_hook_point_out affine_connection model_name width l0 type"
_SITES_BY_RELEASE = {"res": RESID, "mlp": MLP, "att": HEADS}
_SITES_BY_MODULE = {"layers.*.post_feedforward_layernorm": MLP, "layers.*.self_attn.o_proj:input": HEADS}


def first_described(folder: Path) -> Described:
    """Its place is only in its path, as in gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71."""
    with np.load(folder / FIRST_FILES[0], allow_pickle=False) as arrays, torch.inference_mode(False):
        tensors = _tensors({name.lower(): torch.from_numpy(arrays[name].astype(np.float32)) for name in arrays}, _NAMES)
    unknown = (
        "Gemma Scope has its site and layer only in its path, as in gemma-scope-2b-pt-res/layer_20, and this has not"
    )
    start = max((n for n, name in enumerate(folder.parts) if "gemma-scope" in name), default=0)
    release, *below = folder.parts[start:]
    if "transcoder" in release:
        raise HookscopeError("The first Gemma Scope's transcoders read a state inside a norm, which no site holds.")
    kind = re.search(r"gemma-scope-.*-(res|mlp|att)\b", release)
    layers = [int(name[6:]) + 1 for name in below[-3:] if re.fullmatch(r"layer_\d+", name)]
    found = Described(tensors=tensors, place=Open(unknown, *layers[-1:]), activation="jumprelu")
    found.scale_at_layer_0 = Open(
        "Gemma Scope read the embeddings before the model scales them, so they need 1 / √width"
    )
    if kind and layers:
        found.place = Place(_SITES_BY_RELEASE[kind[1]], layers[-1])
    elif kind and kind[1] == "res" and "embedding" in below:
        found.place, found.scale_at_layer_0 = Place(RESID, 0), 1 / math.sqrt(tensors["encoder"].shape[-1])
    return found


def second_described(folder: Path) -> Described:
    settings = settings_in(folder / SECOND_FILES[1])
    require_known(settings, _SETTINGS.split())
    if settings.get("architecture") != "jump_relu":
        raise not_understood("architecture", settings.get("architecture"))
    skip = {"affine_skip_connection": "skip"} if flag(settings, "affine_connection") else {}
    tensors = _tensors(tensors_in(folder / SECOND_FILES[0]), _NAMES | skip)
    reads, writes = settings.get("hf_hook_point_in"), settings.get("hf_hook_point_out")
    found = Described(tensors=tensors, place=_place(reads), activation="jumprelu")
    if writes not in (None, reads):
        output = _place(writes)
        if isinstance(output, Open) or (isinstance(found.place, Place) and output.layer != found.place.layer):
            raise not_understood("hf_hook_point_out", writes)
        found.output_site = str(output.site)
    return found


def _tensors(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    tensors = renamed(tensors, names)
    turned = {name: tensors[name].transpose(0, -1) for name in ("encoder", "skip") if name in tensors}
    return tensors | turned | {"threshold": tensors["threshold"].clamp(min=0)}


def _place(hook: Any) -> Place | Open:
    module, _, side = str(hook).rpartition(".")
    if side not in ("input", "output") or (place := module_place(module, side)) is None:
        return Open(f"hookscope does not know the place of hf_hook_point_in = {hook!r:.80}")
    return place._replace(site=_SITES_BY_MODULE.get(place.site, place.site))
